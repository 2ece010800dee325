//! Modules and their functions.

use std::ffi::{CStr, c_char};
use std::sync::Arc;

use ftc_sim_ptx::{FaultKind, Kernel, ptx_of_cubin};

use super::call;
use crate::abi::{Handle, Out};
use crate::knobs::KNOBS;
use crate::status::{Code, Result, require};
use crate::world::World;

/// The shared memory that a block gets without opting in to more.
const DEFAULT_SHARED: usize = 48 << 10;
const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
const PREFERRED_SHARED_MEMORY_CARVEOUT: u32 = 9;

pub struct Module {
    pub device: usize,
    code: ftc_sim_ptx::Module,
    functions: Vec<(String, Handle)>,
}

pub struct Function {
    pub device: usize,
    pub kernel: Arc<Kernel>,
    pub max_dynamic_shared: usize,
}

/// The driver is not told a cubin's length. Its tables of sections and of segments come last.
///
/// # Safety
///
/// `image` points to a whole ELF file, or to a string of at least 4 bytes.
unsafe fn cubin<'a>(image: *const u8) -> Result<&'a [u8]> {
    // SAFETY: each use stays within the file, by what was read before.
    let prefix = |bytes| unsafe { std::slice::from_raw_parts(image, bytes) };
    require!(!image.is_null() && prefix(4) == b"\x7fELF", InvalidImage, "only cubins are modelled");
    let field = |range: std::ops::Range<usize>| prefix(64)[range].iter().rfold(0, |n, &byte| n << 8 | byte as usize);
    let segments_end = field(32..40) + field(54..56) * field(56..58);
    let sections_end = field(40..48) + field(58..60) * field(60..62);
    Ok(prefix(segments_end.max(sections_end)))
}

/// A cubin runs on devices of its major version and at least its minor one, under a driver of its CUDA or later.
fn check_target(ptx: &str) -> Result {
    let directive = |name| ptx.lines().find_map(|line| line.trim().strip_prefix(name)).unwrap_or_default().trim();
    let target = directive(".target sm_").split(',').next().unwrap_or_default();
    let number: i32 = (target.trim_end_matches(['a', 'f']).parse())
        .map_err(|_| Code::InvalidImage.because("the cubin's PTX names no target"))?;
    let (major, minor) = KNOBS.capability;
    let suits = number / 10 == major && if target.ends_with('a') { number % 10 == minor } else { number % 10 <= minor };
    require!(suits, NoBinaryForGpu, "a cubin for sm_{target} cannot run on a device of capability {major}.{minor}");
    let too_new = directive(".version ").starts_with("9.") && KNOBS.driver_version < 13000;
    require!(!too_new, InvalidImage, "a cubin of CUDA 13 needs a driver of CUDA 13");
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<Handle>, image: *const u8) -> u32 {
    call("cuModuleLoadData", |mut world| {
        let device = world.current()?;
        world.forbid_beside_collectives(device)?;
        // SAFETY: the caller passes a module's image.
        let cubin = unsafe { cubin(image) }?;
        check_target(&ptx_of_cubin(cubin).map_err(|fault| Code::InvalidImage.because(fault.message))?)?;
        let code =
            ftc_sim_ptx::Module::from_cubin(cubin).map_err(|fault| Code::InvalidPtx.because(fault.to_string()))?;
        module.set(world.modules.insert(Module { device, code, functions: Vec::new() }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> u32 {
    call("cuModuleUnload", |mut world| {
        world.forbid_during_capture()?;
        let Module { device, functions, .. } = world.modules.remove(module)?;
        functions.into_iter().try_for_each(|(_, function)| world.functions.remove(function).map(drop))?;
        let work = world.all_work(device);
        World::complete(world, &work).healthy(device)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) -> u32 {
    call("cuModuleGetFunction", |mut world| {
        let world = &mut *world;
        // A function's code is loaded when it is first asked for.
        world.forbid_beside_collectives(world.current()?)?;
        require!(!name.is_null(), InvalidValue, "the name is null");
        // SAFETY: the caller passes a C string.
        let name = unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
        let module = world.modules.get(module)?;
        if let Some(&(_, known)) = module.functions.iter().find(|(known, _)| *known == name) {
            return function.set(known);
        }
        let kernel = module.code.kernel(&name).map_err(|fault| {
            let code = if fault.kind == FaultKind::UnknownKernel { Code::NotFound } else { Code::InvalidPtx };
            code.because(fault.to_string())
        })?;
        let max_dynamic_shared = DEFAULT_SHARED.saturating_sub(kernel.static_shared_bytes);
        let handle = world.functions.insert(Function { device: module.device, kernel, max_dynamic_shared });
        module.functions.push((name, handle));
        function.set(handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) -> u32 {
    call("cuFuncSetAttribute", |mut world| {
        world.current()?;
        let function = world.functions.get(function)?;
        match attribute {
            MAX_DYNAMIC_SHARED_SIZE_BYTES => {
                let room = KNOBS.shared_memory_opt_in() - function.kernel.static_shared_bytes;
                require!(
                    (0..=room as i32).contains(&value),
                    InvalidValue,
                    "{value} bytes of shared memory exceed {room}"
                );
                function.max_dynamic_shared = value as usize;
            }
            PREFERRED_SHARED_MEMORY_CARVEOUT => {
                require!((-1..=100).contains(&value), InvalidValue, "{value} is no percentage");
            }
            _ => return Err(Code::NotSupported.because(format!("attribute {attribute} is not modelled"))),
        }
        Ok(())
    })
}
