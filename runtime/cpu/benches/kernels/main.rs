//! The kernels' rates at the shapes of real models, as shares of the peak that is measured beside each.
//!
//! `cargo bench -p ftc-cpu -- [--isa ISA] [--threads N] [WORD...]` runs the workloads that have one of the words
//! in their names. One thread is timed by its CPU time, and several by the wall clock.

mod peak;
mod workloads;

use std::env;
use std::error::Error;
use std::ptr::null_mut;
use std::time::Duration;

use ftc_cpu::{Cpu, Isa, Launch, Tensor};
use ftc_ir::{DType, Extent, Rows, Scalars, Type};
use ftc_reference::Array;
use rustix::time::{ClockId, clock_gettime};
use workloads::{Workload, adamw};

/// Weights cycle through this many bytes of copies, so that they come from memory, as they do in a model.
const COLD_BYTES: usize = 96 << 20;
const TIME_PER_WORKLOAD: Duration = Duration::from_millis(400);
const LEAST_RUNS: usize = 3;

/// One of the shortest of several runs. Other work slows some runs, and a virtual machine's clock shortens a rare one.
fn seconds(clock: ClockId, budget: Duration, mut run: impl FnMut(usize)) -> f64 {
    let now = || Duration::try_from(clock_gettime(clock)).expect("a clock is not negative");
    let (start, mut times) = (now(), vec![]);
    while times.len() < LEAST_RUNS || now() - start < budget {
        let before = now();
        run(times.len());
        times.push(now() - before);
    }
    times.sort_unstable();
    times[times.len() / 8].as_secs_f64()
}

/// An operand of plausible values. Indices count up, which makes the tokens one record.
fn filled(ty: Type, extent: Extent) -> Array {
    let (rows, len) = (extent.rows(ty.rows), ty.elements(extent));
    let noise = (0..len as u32).map(|i| (i.wrapping_mul(0x9e37_79b9) >> 24) as u8);
    match ty.dtype {
        DType::Index | DType::Route => Array::from_indices(&(0..len as u32).collect::<Vec<_>>()),
        DType::U8 => Array::from_bytes(ty.dtype, rows, ty.cols, &noise.collect::<Vec<_>>()),
        DType::F32 | DType::Bf16 | DType::F16 => {
            let values: Vec<f32> = noise.map(|byte| f32::from(byte) / 512.0 - 0.249).collect();
            Array::from_f32(ty.dtype, rows, ty.cols, &values)
        }
    }
}

fn measure(cpu: &mut Cpu, clock: ClockId, Workload { op, inputs, tokens, beside_update, .. }: &Workload) -> f64 {
    let extent = Extent { tokens: *tokens, scored: *tokens };
    let types: Vec<Type> = inputs.iter().map(|input| input.ty).collect();
    let is_weight = |ty: &Type| matches!(ty.rows, Rows::Fixed(_));
    let weight_bytes: usize = types.iter().filter(|ty| is_weight(ty)).map(|ty| ty.bytes(extent)).sum();
    let copies = (COLD_BYTES / weight_bytes.max(1)).clamp(1, 256);
    let mut arrays: Vec<Vec<Array>> =
        types.iter().map(|ty| vec![filled(*ty, extent); if is_weight(ty) { copies } else { 1 }]).collect();
    let results = op.infer(&types).expect("a workload is well typed");
    let mut results: Vec<Array> = results.into_iter().map(|ty| filled(ty, extent)).collect();
    let bytes = op.workspace(&types, extent);
    let mut workspace = Array::from_bytes(DType::U8, 1, bytes, &vec![0; bytes]);
    let scalars = Scalars { extent, loss_weight: 0.01, step: 1, gradient_scale: 1.0, ..Scalars::default() };
    let weights = if *beside_update { weight_bytes / DType::Bf16.size() } else { 0 };
    let state = [DType::F32, DType::F32, DType::F32, DType::F32, DType::Bf16]
        .map(|dtype| Array::from_f32(dtype, 1, weights, &vec![1.0; weights]));
    let mut states = vec![state; copies.div_ceil(4)];

    seconds(clock, TIME_PER_WORKLOAD, |run| {
        let state = states[run % copies.div_ceil(4)].each_mut().map(Array::tensor);
        let update =
            Launch { op: &adamw().into(), inputs: &state[..4], outputs: &state, workspace: null_mut(), scalars };
        // SAFETY: the arrays are an update's state, and nothing else touches them until they are flushed below.
        unsafe { cpu.defer(adamw(), &update) };
        let operands = inputs.iter().enumerate().map(|(index, input)| {
            let first = inputs.iter().position(|other| other.is_shared_with(input)).unwrap_or(index);
            let copy = run % arrays[first].len();
            arrays[first][copy].tensor()
        });
        let inputs: Vec<Tensor> = operands.collect();
        let outputs = results.iter_mut().enumerate();
        let outputs = outputs.map(|(index, own)| op.overwrites(index).map_or(own.tensor(), |input| inputs[input]));
        let outputs: Vec<Tensor> = outputs.collect();
        let launch = Launch { op, inputs: &inputs, outputs: &outputs, workspace: workspace.tensor().data, scalars };
        // SAFETY: the tensors are aligned arrays of the op's types, and only what a result replaces is also a result.
        unsafe { cpu.run(&launch) }.expect("the indices are in range");
        cpu.flush(0..usize::MAX);
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    let (mut isa, mut threads, mut words) = (Isa::best(), 1, vec![]);
    let mut arguments = env::args().skip(1);
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--isa" => isa = arguments.next().unwrap_or_default().parse()?,
            "--threads" => threads = arguments.next().unwrap_or_default().parse()?,
            "--bench" => {}
            _ => words.push(argument),
        }
    }
    let mut cpu = Cpu::new(threads, isa)?;
    let clock = if threads == 1 { ClockId::ThreadCPUTime } else { ClockId::Monotonic };
    println!("{:44} {:>9} {:>9} {:>9} {:>6}", format!("{isa}, threads: {threads}"), "ms", "GFLOP/s", "peak", "share");
    for workload in workloads::all() {
        if !words.is_empty() && !words.iter().any(|word| workload.name.contains(word)) {
            continue;
        }
        let types: Vec<Type> = workload.inputs.iter().map(|input| input.ty).collect();
        let flops = workload.op.flops(&types, Extent { tokens: workload.tokens, scored: workload.tokens });
        let time = measure(&mut cpu, clock, &workload);
        print!("{:44} {:9.3}", workload.name, time * 1e3);
        if flops > 0.0 {
            print!(" {:9.1}", flops / time / 1e9);
            // The first operand may be an f32 sum, but the first activation has the type that is multiplied.
            let activation = types.iter().find(|ty| !matches!(ty.rows, Rows::Fixed(_))).unwrap_or(&types[0]);
            if let Some(peak) = peak::flops_per_second(isa, activation.dtype).map(|peak| peak * threads as f64) {
                print!(" {:9.1} {:5.0}%", peak / 1e9, 100.0 * flops / time / peak);
            }
        }
        println!();
    }
    Ok(())
}
