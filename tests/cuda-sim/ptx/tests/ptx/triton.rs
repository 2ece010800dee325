//! PTX from another compiler (see `triton/make_ptx.py`), against plain Rust.

use ftc_sim_ptx::{Fault, FaultKind, Memory, Module};
use half::{bf16, f16};

use crate::harness::{upload, words};

const MATMUL: &str = include_str!("../../triton/matmul.ptx");
const ATTENTION: &str = include_str!("../../triton/attention.ptx");
const ATTENTION_SM90: &str = include_str!("../../triton/attention_sm90.ptx");
const TILE: usize = 32;

/// Multiples of 1/32 in [-2, 2), which both 16-bit types hold exactly.
fn values(count: usize, seed: u32) -> Vec<f32> {
    let states =
        std::iter::successors(Some(seed), |state| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223)));
    states.skip(2).take(count).map(|state| (state >> 25) as f32 / 32.0 - 2.0).collect()
}

/// Passes the inputs, an output of `output_len` bytes, and the scalars, and returns the output.
fn launch(
    ptx: &str,
    grid: [usize; 2],
    inputs: &[Vec<u8>],
    output_len: usize,
    scalars: &[u32],
) -> Result<Vec<u8>, Fault> {
    let module = Module::parse(ptx)?;
    let kernel = module.kernel(module.kernel_names().next().unwrap())?;
    let shared = ptx.lines().find_map(|line| line.strip_prefix("// shared: ")).unwrap().parse().unwrap();
    let mut memory = Memory::default();
    let output = memory.allocate(output_len);
    let pointers = inputs.iter().map(|input| upload(&mut memory, input)).chain([output]);
    let mut params: Vec<u8> = pointers.flat_map(u64::to_le_bytes).collect();
    params.extend(scalars.iter().flat_map(|scalar| scalar.to_le_bytes()));
    // Triton adds two pointers to scratch memory, which these kernels do not use.
    params.resize(kernel.param_bytes, 0);
    kernel.launch(
        [grid[0] as u32, grid[1] as u32, 1],
        [kernel.max_threads.unwrap(), 1, 1],
        shared,
        &params,
        &mut memory,
    )?;
    Ok(memory.read(output, output_len)?.to_vec())
}

#[test]
fn matmul() {
    let (rows, columns, depth) = (45, 64, 160);
    let (a, b) = (values(rows * depth, 1), values(depth * columns, 2));
    let inputs = [&a, &b].map(|input| input.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect());
    let sizes = [rows, columns, depth].map(|size| size as u32);
    let output = launch(MATMUL, [rows.div_ceil(TILE), columns / TILE], &inputs, 4 * rows * columns, &sizes).unwrap();
    for (at, bits) in words(&output).into_iter().enumerate() {
        let expected: f32 = (0..depth).map(|k| a[at / columns * depth + k] * b[k * columns + at % columns]).sum();
        assert_eq!(f32::from_bits(bits), expected, "element {at}");
    }
}

/// The largest difference between the kernel's attention and the plain one.
fn attention_error(ptx: &str, tile: usize) -> Result<f32, Fault> {
    let (tokens, scale) = (4 * tile, 6.4 / tile as f32);
    let [q, k, v] = [3, 4, 5].map(|seed| values(tokens * tile, seed));
    let inputs =
        [&q, &k, &v].map(|input| input.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect());
    let output = launch(ptx, [tokens / tile, 1], &inputs, 2 * tokens * tile, &[scale.to_bits()])?;
    let mut errors = Vec::new();
    for (token, (query, row)) in q.chunks(tile).zip(output.chunks(2 * tile)).enumerate() {
        let weight = |key: &[f32]| (scale * query.iter().zip(key).map(|(q, k)| q * k).sum::<f32>()).exp();
        let weights: Vec<f32> = k.chunks(tile).take(token + 1).map(weight).collect();
        for (channel, &bytes) in row.as_chunks().0.iter().enumerate() {
            let total: f32 = weights.iter().zip(v.chunks(tile)).map(|(weight, value)| weight * value[channel]).sum();
            errors.push((bf16::from_le_bytes(bytes).to_f32() - total / weights.iter().sum::<f32>()).abs());
        }
    }
    Ok(errors.into_iter().max_by(f32::total_cmp).unwrap())
}

#[test]
fn attention() {
    let error = attention_error(ATTENTION, TILE).unwrap();
    assert!(error < 0.01, "{error}");
}

#[test]
fn faults_planted_in_attention_show() {
    assert!(attention_error(&ATTENTION.replace(".trans", ""), TILE).unwrap() > 0.5);
    let fault = |from, to| attention_error(&ATTENTION.replace(from, to), TILE).unwrap_err().kind;
    assert_eq!(fault("cp.async.wait_group 2", "cp.async.wait_group 3"), FaultKind::CopyInFlight);
    assert!(matches!(fault("bar.sync 0;", ""), FaultKind::SharedRace | FaultKind::Unwritten));
}

/// Triton counts on a device to start dynamic shared memory on a multiple of 1,024 bytes.
fn warpgroup_error(from: &str, to: &str) -> Result<f32, Fault> {
    let ptx = ATTENTION_SM90.replace(".align 16 .b8", ".align 1024 .b8");
    assert!(ptx.contains(from));
    attention_error(&ptx.replace(from, to), 128)
}

#[test]
fn attention_by_warpgroups() {
    let error = warpgroup_error("", "").unwrap();
    assert!(error < 0.01, "{error}");
}

#[test]
fn faults_planted_in_attention_by_warpgroups_show() {
    assert!(warpgroup_error(".align 1024", ".align 128").unwrap() > 0.5);
    let fault = |from, to| warpgroup_error(from, to).unwrap_err();
    assert_eq!(fault("fence.proxy.async.shared::cta;", "").kind, FaultKind::Unfenced);
    assert_eq!(fault("wgmma.fence.sync.aligned;", "").kind, FaultKind::Unfenced);
    let early = fault("wgmma.wait_group.sync.aligned 0;\nbar.sync", "bar.sync");
    assert!(early.kind == FaultKind::ProductInFlight && early.message.contains("register"), "{early}");
    let store = "bar.sync 0;\nst.shared.b32 [global_smem+196608], 0;\nwgmma.wait_group.sync.aligned 0;\nbar.sync";
    let overwritten = fault("wgmma.wait_group.sync.aligned 0;\nbar.sync", store);
    assert!(overwritten.kind == FaultKind::ProductInFlight && overwritten.message.contains("tile"), "{overwritten}");
}
