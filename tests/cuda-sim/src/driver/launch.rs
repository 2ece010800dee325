//! Kernel launches.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use ftc_sim_ptx::{Kernel, Memory};

use super::arguments::Pointers;
use super::call;
use super::pinned::Pinned;
use crate::abi::Handle;
use crate::knobs::{Defect, KNOBS};
use crate::status::{Result, require};
use crate::world::{Clock, Footprint, Outcome, Work, World};

const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
const MAX_THREADS: u32 = 1024;

struct Launch {
    function: Handle,
    kernel: Arc<Kernel>,
    grid: [u32; 3],
    block: [u32; 3],
    shared: usize,
    parameters: Vec<u8>,
    pinned: Vec<Pinned>,
}

impl Work for Launch {
    fn name(&self) -> String {
        format!("kernel `{}`", self.kernel.name)
    }

    fn queued(&self, world: &mut World, _: &Clock) -> Result<Option<Arc<dyn Work>>> {
        require!(
            world.functions.get(self.function).is_ok(),
            InvalidHandle,
            "the module of {} is unloaded",
            self.name()
        );
        Ok(None)
    }

    fn run(&self, memory: &mut Memory) -> Outcome {
        Pinned::mapped(&self.pinned, memory, |memory| self.execute(memory))
    }

    fn can_finish(&self) -> bool {
        self.defect() != Some(Defect::Hangs)
    }
}

impl Launch {
    fn execute(&self, memory: &mut Memory) -> Outcome {
        static UNSTABLE_BIT: AtomicU8 = AtomicU8::new(0);
        let defect = self.defect();
        match defect {
            Some(Defect::Dead | Defect::Hangs) => return Ok(Footprint::default()),
            Some(Defect::Faults) => return Err("it was told to fault".into()),
            _ => {}
        }
        let (mut parameters, began) = (self.parameters.clone(), memory.clock);
        let pointers = Pointers::tag(&mut parameters, memory)?;
        self.kernel.launch(self.grid, self.block, self.shared, &parameters, memory)?;
        let accesses = memory.take_accesses();
        let mut written = accesses.iter().flat_map(|own| &own.writes);
        match defect {
            Some(Defect::Slow) => memory.clock += 100 * (memory.clock - began),
            Some(Defect::Wrong) => {
                written
                    .try_for_each(|range| memory.write(range.start, &vec![0; (range.end - range.start) as usize]))?;
            }
            Some(Defect::Unstable) if let Some(range) = written.next() => {
                let byte = memory.read(range.start, 1)?[0] ^ UNSTABLE_BIT.fetch_xor(1, Ordering::Relaxed);
                memory.write(range.start, &[byte])?;
            }
            _ => {}
        }
        pointers.check(accesses)
    }

    fn defect(&self) -> Option<Defect> {
        KNOBS.defects.iter().find(|(_, kernel)| *kernel == self.kernel.name).map(|(defect, _)| *defect)
    }
}

/// # Safety
///
/// `pointers` is null, or has a pointer for each of the kernel's parameters, to a value of its size.
unsafe fn pack(kernel: &Kernel, pointers: *const *const u8) -> Result<Vec<u8>> {
    require!(kernel.params.is_empty() || !pointers.is_null(), InvalidValue, "the parameters are missing");
    let mut packed = vec![0; kernel.param_bytes];
    for (index, parameter) in kernel.params.iter().enumerate() {
        // SAFETY: the caller's promise.
        let value = unsafe { std::slice::from_raw_parts(*pointers.add(index), parameter.size) };
        packed[parameter.offset..][..parameter.size].copy_from_slice(value);
    }
    Ok(packed)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared: u32,
    stream: Handle,
    parameters: *const *const u8,
    extra: *const c_void,
) -> u32 {
    call("cuLaunchKernel", |mut world| {
        let (grid, block, shared) = ([grid_x, grid_y, grid_z], [block_x, block_y, block_z], shared as usize);
        let (device, found) = (world.current()?, world.functions.get(function)?);
        let (kernel, allowed) = (Arc::clone(&found.kernel), found.max_dynamic_shared);
        let name = &kernel.name;
        require!(found.device == device, InvalidHandle, "`{name}` was loaded in another context");
        require!(extra.is_null(), NotSupported, "`extra` is not modelled");
        let within =
            |sizes: [u32; 3], limits: [u32; 3]| sizes.iter().zip(limits).all(|(n, most)| (1..=most).contains(n));
        require!(within(grid, MAX_GRID), InvalidValue, "`{name}` cannot have the grid {grid:?}");
        let fits =
            within(block, MAX_BLOCK) && block.iter().product::<u32>() <= kernel.max_threads.unwrap_or(MAX_THREADS);
        require!(fits, InvalidValue, "`{name}` cannot have blocks of {block:?}");
        require!(
            shared <= allowed,
            InvalidValue,
            "`{name}` asks for {shared} bytes of dynamic shared memory, but has opted in to only {allowed}"
        );
        // SAFETY: that is what the caller of a launch passes.
        let parameters = unsafe { pack(&kernel, parameters) }?;
        let pinned = Pinned::among(&world, &parameters);
        world.submit(stream, Launch { function, kernel, grid, block, shared, parameters, pinned })
    })
}
