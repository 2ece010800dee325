//! Runs a launch: block after block, and in a block, each warp in turn from one barrier to the next.

mod context;
mod flow;
mod history;
mod products;
mod program;
mod registers;
mod shared;

use std::cell::RefCell;

pub use context::{AsyncCopy, Context, resolve};
pub use history::Party;
pub use products::Touches;
pub use program::{Action, Guard, Instruction, Op, Preset, Program, Tally, op};
pub use registers::{Register, Registers, Value, WARP, each_lane, lanes};
pub use shared::{DYNAMIC_SHARED_START, MAX_SHARED_BYTES};

use crate::memory::Accessor;
use crate::{Fault, FaultKind, Memory};
use context::Copies;
use flow::{Flow, LOOP_BUDGET, Stop};
use products::Products;
use registers::Row;
use shared::Shared;

pub const MAX_THREADS: usize = 1024;

pub struct Launch<'a> {
    pub program: &'a Program,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared: usize,
    pub params: &'a [u8],
}

impl Launch<'_> {
    fn threads(&self) -> usize {
        self.block.iter().product::<u32>() as usize
    }
}

#[derive(Default)]
struct Warp {
    rows: Vec<Row>,
    local: Vec<u8>,
    copies: Copies,
    products: Products,
    flow: Flow,
}

impl Warp {
    fn registers(&mut self) -> Registers<'_> {
        Registers { rows: &mut self.rows, active: u32::MAX }
    }

    /// Readies what stays the same for all blocks of a launch.
    fn prepare(&mut self, launch: &Launch, first_thread: usize) {
        let program = launch.program;
        self.rows.resize(self.rows.len().max(program.rows as usize), Row::default());
        self.local.resize(program.local_bytes * WARP, 0);
        for &(register, preset) in &program.presets {
            let values = match preset {
                Preset::Constant(bits) => [bits; WARP],
                Preset::ThreadIndex(axis) => {
                    each_lane(|lane| coordinates((first_thread + lane) as u32, launch.block)[axis].into())
                }
                Preset::BlockSize(axis) => [launch.block[axis].into(); WARP],
                Preset::GridSize(axis) => [launch.grid[axis].into(); WARP],
                Preset::DynamicSharedBytes => [launch.dynamic_shared as u64; WARP],
                Preset::OfLane(value) => each_lane(|lane| value(lane as u32).into()),
                Preset::BlockIndex(_) => continue,
            };
            self.registers().write_bits(register, values);
        }
    }

    fn begin_block(&mut self, program: &Program, block: [u32; 3], threads: usize) {
        for &(register, preset) in &program.presets {
            if let Preset::BlockIndex(axis) = preset {
                self.registers().write(register, [block[axis]; WARP]);
            }
        }
        self.copies.in_flight.clear();
        self.copies.committed = [0; WARP];
        self.products = Products::default();
        self.flow.reset(u32::MAX >> WARP.saturating_sub(threads));
    }
}

thread_local! {
    /// Kept between launches, so that a launch allocates nothing.
    static STATE: RefCell<(Vec<Warp>, Shared)> = RefCell::default();
}

pub fn run(launch: &Launch, memory: &mut Memory) -> Result<(), Fault> {
    STATE.with_borrow_mut(|(warps, shared)| {
        let count = launch.threads().div_ceil(WARP);
        warps.resize_with(warps.len().max(count), Warp::default);
        let warps = &mut warps[..count];
        for (index, warp) in warps.iter_mut().enumerate() {
            warp.prepare(launch, index * WARP);
        }
        let blocks = launch.grid.iter().map(|&extent| u64::from(extent)).product();
        for (index, accessor) in (0..).zip(memory.begin_launch(blocks)?) {
            let block = coordinates(index, launch.grid);
            run_block(launch, block, warps, shared, memory, accessor).map_err(|mut fault| {
                fault.place.block = Some(block);
                fault
            })?;
        }
        Ok(())
    })
}

fn run_block(
    launch: &Launch,
    block: [u32; 3],
    warps: &mut [Warp],
    shared: &mut Shared,
    memory: &mut Memory,
    mut accessor: Accessor,
) -> Result<(), Fault> {
    let (program, threads) = (launch.program, launch.threads());
    let dynamic = program.dynamic_shared_start..program.dynamic_shared_start + launch.dynamic_shared;
    shared.reset(&program.shared, dynamic, threads);
    for (index, warp) in warps.iter_mut().enumerate() {
        warp.begin_block(program, block, threads - index * WARP);
    }
    let blame = |mut fault: Fault, pc: usize, thread: usize| {
        fault.place.thread = Some(coordinates(thread as u32, launch.block));
        fault.at_line(program.code[pc].line)
    };
    let mut budget = LOOP_BUDGET;
    loop {
        let mut common = Stop::Exit;
        for (index, Warp { rows, local, copies, products, flow }) in warps.iter_mut().enumerate() {
            let (registers, first_thread, accessor) = (Registers { rows, active: 0 }, index * WARP, &mut accessor);
            let mut context =
                Context { registers, launch, memory, accessor, shared, local, copies, products, first_thread, lane: 0 };
            let stop = flow.run(&mut context, &mut budget).map_err(|fault| blame(fault, flow.pc, context.thread()))?;
            if index > 0 && stop != common {
                let (pc, waiting, absent) = match common {
                    Stop::Barrier(pc) => (pc, 0, index),
                    Stop::Exit => (flow.pc, index, 0),
                };
                let message = format!("warp {waiting} waits at a barrier that warp {absent} does not reach");
                return Err(blame(Fault::new(FaultKind::Divergence, message), pc, waiting * WARP));
            }
            common = stop;
        }
        let is_apart = |group: &&[Warp]| group.iter().any(|warp| warp.products.issued != group[0].products.issued);
        if let Some(group) = warps.chunks(4).find(is_apart) {
            let fault = Fault::new(FaultKind::Divergence, "only some warps of a warpgroup reach a `wgmma`");
            return Err(fault.at_line(program.code[group[0].flow.pc].line));
        }
        let Stop::Barrier(pc) = common else { return Ok(()) };
        shared.block_barrier().map_err(|fault| blame(fault, pc, 0))?;
        if let Action::Barrier(Some(Tally { destination, predicate, result })) = program.code[pc].action {
            let votes =
                warps.iter_mut().map(|warp| (warp.registers().mask(predicate) & warp.flow.present).count_ones());
            let result = result(votes.sum(), threads as u32);
            warps.iter_mut().for_each(|warp| warp.registers().write(destination, [result; WARP]));
        }
    }
}

fn coordinates(index: u32, [x, y, _]: [u32; 3]) -> [u32; 3] {
    if index < x { [index, 0, 0] } else { [index % x, index / x % y, index / x / y] }
}
