//! A decoded kernel, and the limits on its launches.

use std::sync::Arc;

use crate::machine::{self, Launch, MAX_SHARED_BYTES, MAX_THREADS, Program};
use crate::syntax::Unit;
use crate::{Fault, FaultKind, Memory, decode};

const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];

/// A parameter's place in the buffer that a launch takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Param {
    pub offset: usize,
    pub size: usize,
    pub align: usize,
}

pub struct Kernel {
    pub name: String,
    pub params: Vec<Param>,
    /// The length of the buffer that a launch takes.
    pub param_bytes: usize,
    pub static_shared_bytes: usize,
    /// The most threads in a block, from `.maxntid` or `.reqntid`.
    pub max_threads: Option<u32>,
    required_block: Option<[u32; 3]>,
    program: Program,
    unit: Arc<Unit>,
}

impl Kernel {
    pub(crate) fn new(unit: &Arc<Unit>, name: &str) -> Result<Self, Fault> {
        let function = &unit.functions[name];
        let mut param_bytes = 0usize;
        let params: Vec<_> = (function.params.iter())
            .map(|variable| {
                let offset = param_bytes.next_multiple_of(variable.align);
                param_bytes = offset + variable.size;
                Param { offset, size: variable.size, align: variable.align }
            })
            .collect();
        let program = decode::program(unit, function, &params).map_err(|fault| describe(fault, unit, name))?;
        Ok(Self {
            name: name.to_owned(),
            params,
            param_bytes,
            static_shared_bytes: program.static_shared_bytes,
            max_threads: function.required_block.or(function.max_block).map(|block| block.iter().product()),
            required_block: function.required_block,
            program,
            unit: unit.clone(),
        })
    }

    /// Runs the kernel to its end, or to its first fault.
    ///
    /// Checks the limits common to all devices. A device's own limit on shared memory is the caller's to check.
    pub fn launch(
        &self,
        grid: [u32; 3],
        block: [u32; 3],
        dynamic_shared: usize,
        params: &[u8],
        memory: &mut Memory,
    ) -> Result<(), Fault> {
        let launch = Launch { program: &self.program, grid, block, dynamic_shared, params };
        match self.broken_limit(&launch) {
            Some(limit) => Err(Fault::new(FaultKind::Launch, limit)),
            None => machine::run(&launch, memory),
        }
        .map_err(|fault| describe(fault, &self.unit, &self.name))
    }

    fn broken_limit(&self, &Launch { grid, block, dynamic_shared, params, .. }: &Launch) -> Option<String> {
        let within = |size: [u32; 3], limit: [u32; 3]| (0..3).all(|axis| (1..=limit[axis]).contains(&size[axis]));
        let max_threads = self.max_threads.unwrap_or(u32::MAX).min(MAX_THREADS as u32);
        let shared = dynamic_shared.saturating_add(self.static_shared_bytes);
        if !within(grid, MAX_GRID) {
            Some(format!("the grid {grid:?} is empty or exceeds {MAX_GRID:?}"))
        } else if !within(block, MAX_BLOCK) || block.iter().product::<u32>() > max_threads {
            Some(format!("the block {block:?} is empty or exceeds {MAX_BLOCK:?} or {max_threads} threads"))
        } else if let Some(required) = self.required_block.filter(|&required| required != block) {
            Some(format!("the block is {block:?}, but the kernel requires {required:?}"))
        } else if shared > MAX_SHARED_BYTES {
            Some(format!("{shared} bytes of shared memory exceed any device's {MAX_SHARED_BYTES}"))
        } else if params.len() != self.param_bytes {
            Some(format!("the parameters take {} bytes, but {} were given", self.param_bytes, params.len()))
        } else {
            None
        }
    }
}

fn describe(mut fault: Fault, unit: &Unit, kernel: &str) -> Fault {
    fault.place.kernel = Some(kernel.to_owned());
    unit.describe(fault)
}
