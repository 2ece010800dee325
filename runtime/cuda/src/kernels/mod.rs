//! The kernels, and how an op becomes launches of them. Lowering is pure, so a plan's work can be counted with no GPU.
//!
//! Launches are sized for a *bucket* of rows, and read the pass's true counts on the device, so that one graph serves
//! many passes. Our kernels never read a row beyond the count, and write zeros from there up to the bucket, which is
//! what lets a library multiply whole buckets. Sums run in a fixed order, and no float is added atomically.
//!
//! A new op is a kernel in a `.cu` file, its launch in the Rust file of that name, and an arm in [`lower`]. A new formula
//! needs nothing here.

mod adapter_grad;
mod attention;
mod cached;
mod codec;
mod elementwise;
mod experts;
mod formula;
mod gemm;
mod head;
mod linear_attention;
mod mamba;
mod matmul;
mod module;
mod norm;
mod operands;
mod optimizer;
mod product;
mod ranking;
mod rows;
mod shape;
mod source;
mod step;
mod variant;

use ftc_ir::op::{Op, Scheme};
use ftc_ir::{DType, Extent};

pub use module::{Family, Float, Module, Team, Tiling, Width};
pub use shape::Shape;
pub use step::{Address, Argument, Base, DeviceScalars, Factor, Launch, LibraryGemm, SCRATCH_BYTES, Step, Work};
pub use variant::{Variant, Variants};

use operands::{OpOperands, Tensor};

/// The steps of a well-typed op, for passes of up to `bucket` rows. `block` is `Scalars::block`. It uses
/// those of the `variants` that suit the op.
pub fn lower(
    op: &Op,
    inputs: &[Shape],
    outputs: &[Shape],
    bucket: Extent,
    block: u32,
    variants: &Variants,
) -> Vec<Step> {
    let operands = &OpOperands::new(inputs, outputs, bucket, block, variants);
    without_empty_grids(match op {
        Op::Cast(_) => vec![elementwise::cast(operands)],
        Op::Dequantize(op) => vec![codec::dequantize(operands, op.weight)],
        Op::Embed(op) => vec![rows::gather(operands, op.first)],
        Op::SelectRows(_) => vec![rows::gather(operands, 0)],
        Op::EmbedGrad(op) => vec![rows::embed_grad(operands, op.0)],
        Op::SelectRowsGrad(_) => vec![rows::scatter(operands)],
        Op::MatMul(op) => matmul::lower(matmul::products(operands, op)),
        Op::Assemble(op) => codec::assemble(operands, op),
        Op::AdapterGrad(op) => adapter_grad::lower(operands, op),
        Op::Map(op) => vec![elementwise::map(operands, &op.0)],
        Op::Accumulate(_) => norm::accumulate(operands),
        Op::Dropout(op) => vec![rows::dropout(operands, *op)],
        Op::Norm(op) => vec![norm::forward(operands, *op)],
        Op::NormGrad(op) => vec![norm::input_grad(operands, op.norm)],
        Op::NormWeightGrad(op) => norm::weight_grad(operands, op.0),
        Op::Split(op) => rows::split(operands, op),
        Op::Join(op) => rows::join(operands, &op.0),
        Op::Rope(op) => vec![rows::rope(operands, *op)],
        Op::Attention(op) => attention::forward(operands, *op),
        Op::AttentionGrad(op) => attention::backward(operands, op.0, &operands.inputs, None),
        Op::AttentionRopeGrad(op) => {
            attention::backward(operands, op.0, &operands.inputs[1..], Some(operands.inputs[0]))
        }
        Op::RouterTopK(op) => vec![experts::router_top_k(operands, *op)],
        Op::RouterTopKGrad(op) => vec![experts::router_top_k_grad(operands, op.0)],
        Op::SortRoutes(op) => vec![experts::sort(operands, op.experts)],
        Op::Dispatch(op) => vec![experts::move_rows(operands, "dispatch", op.k)],
        Op::Combine(op) => vec![experts::move_rows(operands, "combine", op.k)],
        Op::CombineWeightGrad(op) => vec![experts::combine_weight_grad(operands, op.k)],
        Op::RoutedKeys(op) => vec![experts::keys(operands, op.k)],
        Op::RouterStats(_) => vec![experts::router_stats(operands)],
        Op::BalanceLoss(op) => vec![experts::balance_loss(operands, *op)],
        Op::Convolve(op) => vec![mamba::convolve(operands, *op)],
        Op::ConvolveGrad(op) => mamba::convolve_grad(operands, *op),
        Op::Scan(_) => vec![mamba::scan(operands)],
        Op::ScanGrad(_) => mamba::scan_grad(operands),
        Op::LinearAttention(op) => vec![linear_attention::forward(operands, *op)],
        Op::LinearAttentionGrad(op) => linear_attention::backward(operands, op.0),
        Op::Cached(op) => cached::lower(operands, *op),
        Op::Sample(_) => vec![head::sample(operands)],
        Op::HeadLogProbs(op) => head::scores(operands, *op),
        Op::LogitMargins(op) => head::leads(operands, op.0),
        Op::HeadGrad(op) => head::gradients(operands, op.scores()),
        Op::HeadLoss(op) => head::loss(operands, op.scores()),
        Op::RankLoss(op) => vec![ranking::loss(operands, &op.0)],
        Op::RankLossGrad(op) => vec![ranking::gradient(operands, &op.0)],
        Op::SftLoss(_) => vec![head::sft_loss(operands)],
        Op::SftLossGrad(_) => vec![head::sft_loss_grad(operands)],
        Op::Zero(_) => vec![elementwise::zero(operands)],
        Op::SquareSum(_) => optimizer::square_sum(operands),
        Op::Update(op) => vec![optimizer::update(operands, *op)],
    })
}

/// Sets the `u32` at `Output(0)` to 1 if a live row of the float tensor at `Input(0)` holds a NaN or an infinity.
pub fn not_finite(shape: Shape, bucket: Extent) -> Vec<Step> {
    without_empty_grids(vec![elementwise::not_finite(Tensor::new(Base::Input(0), shape, bucket))])
}

/// `ftc_reference::codec::quantize`, bit for bit: from `len` floats at `Input(0)` to codes at `Output(0)` and scales at `Output(1)`.
pub fn quantize(scheme: Scheme, dtype: DType, len: usize) -> Vec<Step> {
    without_empty_grids(vec![codec::quantize(scheme, Float::of(dtype), len)])
}

fn without_empty_grids(mut steps: Vec<Step>) -> Vec<Step> {
    steps.retain(|step| !matches!(step, Step::Kernel(launch) if launch.grid.contains(&0)));
    steps
}
