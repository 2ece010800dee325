//! Launches of `codec.cu`, and the tables that the kernels take from the CPU's codec.

use ftc_ir::op::{Assemble, Codebook, Filling, Quantized, Scheme, Submatrix};
use ftc_reference::codec;

use super::operands::{OpOperands, SWEEP_THREADS, Sweep, Tensor, arguments, padded_array};
use super::{Address, Argument, Base, Float, Step};

/// The vectors that a thread decodes.
pub(super) const DECODE_BATCH: usize = 4;

/// In one launch.
pub(super) const MAX_SUBMATRICES: usize = 8;

/// In the order of their discriminants, which is how a kernel is told of one.
const CODEBOOKS: [Codebook; 3] = [Codebook::Nf4, Codebook::Fp4, Codebook::Mxfp4];

/// Rust prints the shortest decimal that reads back as the same f32.
pub(super) fn tables() -> String {
    let table = |name: &str, values: &[f32]| {
        let values: Vec<String> = values.iter().map(|value| format!("{value:e}f")).collect();
        format!("__device__ const float {name}[] = {{{}}};\n", values.join(", "))
    };
    table("CODEBOOKS", CODEBOOKS.map(|codebook| *codec::table(codebook)).as_flattened())
        + &table("SCALE_MAP", codec::scale_map())
        + &format!("constexpr int NESTED_BLOCK = {};\n", Scheme::NESTED_BLOCK)
        + &format!("constexpr unsigned MXFP4 = {};\n", Codebook::Mxfp4 as u32)
}

/// `Quantized` in `codec.cuh`.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Coded {
    /// The codes, the scales, the nested scales and their mean.
    parts: [Option<Address>; 4],
    pub block_bits: u32,
    codebook: u32,
    pub bytes: usize,
}

impl Coded {
    pub fn new(weight @ Quantized { scheme, .. }: Quantized, parts: &[Tensor]) -> Self {
        let address = |part: usize| parts.get(part).map(|part| part.address);
        let mean =
            parts.get(2).map(|nested| nested.address.plus((nested.cols / weight.matrices - 1) * size_of::<f32>()));
        Self {
            parts: [address(0), address(1), address(2), mean],
            block_bits: scheme.block.ilog2(),
            codebook: scheme.codebook as u32,
            bytes: parts.iter().map(|part| part.bytes()).sum(),
        }
    }
}

impl From<Coded> for Argument {
    fn from(Coded { parts: [codes, scales, nested, mean], block_bits, codebook, .. }: Coded) -> Self {
        arguments![codes, scales, nested, mean, block_bits, codebook].into()
    }
}

pub(super) fn dequantize(operands: &OpOperands, weight: Quantized) -> Step {
    let out = operands.outputs[0];
    let blocks = Sweep::vectors(weight.elements(), out.float().vector()).div_ceil(DECODE_BATCH * SWEEP_THREADS);
    let arguments = arguments![weight.elements() as u64, Coded::new(weight, &operands.inputs), out];
    Sweep { blocks: [blocks, weight.matrices], ..Sweep::new(out.float(), blocks) }.launch(
        "dequantize",
        arguments,
        operands.bytes(),
    )
}

pub(super) fn assemble(operands: &OpOperands, op: &Assemble) -> Vec<Step> {
    let (out, all) = (operands.outputs[0], Vec::from_iter(op.split_operands(&operands.inputs)));
    let launch = |some: &[(Submatrix, &[Tensor])]| {
        let (mut fields, mut blocks, mut bytes) = (Vec::new(), 0, 0);
        for &(Submatrix { at: [row, col], size: [rows, cols], filling }, parts) in some {
            let (coded, dense) = match filling {
                Filling::Decoded(weight) => (Coded::new(weight, parts), None),
                Filling::Zeros | Filling::Dense => (Coded::default(), parts.first().copied()),
            };
            let corner = out.address.plus((row * out.pitch + col) * out.dtype.size());
            fields.push(arguments![coded, dense, corner, rows, cols, blocks].into());
            blocks += (rows * cols / out.float().vector()).div_ceil(DECODE_BATCH * SWEEP_THREADS);
            bytes += rows * cols * out.dtype.size() + parts.iter().map(|part| part.bytes()).sum::<usize>();
        }
        let op = arguments![padded_array(fields, MAX_SUBMATRICES), some.len(), out.pitch];
        Sweep::new(out.float(), blocks).launch("assemble", arguments![op], bytes)
    };
    all.chunks(MAX_SUBMATRICES).map(launch).collect()
}

pub(super) fn quantize(scheme: Scheme, float: Float, len: usize) -> Step {
    let table = codec::table(scheme.codebook);
    let mut codes: Vec<usize> = (0..table.len()).collect();
    // The sort is stable, which puts FP4's code 0 below its code 8.
    codes.sort_by(|&a, &b| table[a].total_cmp(&table[b]));
    let midpoints = codes.windows(2).map(|pair| Argument::from((table[pair[0]] + table[pair[1]]) / 2.0));
    let ladder: Vec<Argument> = codes.iter().map(|&code| code.into()).chain(midpoints).collect();
    let blocks = len.div_ceil(scheme.block);
    let arguments = arguments![len as u64, scheme.block, ladder, Base::Input(0), Base::Output(0), Base::Output(1)];
    let bytes = len * float.size() + len.div_ceil(2) + blocks * size_of::<f32>();
    Sweep::new(float, blocks.div_ceil(SWEEP_THREADS / 32)).launch("quantize", arguments, bytes)
}
