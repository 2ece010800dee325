//! The kernels, and how an op becomes launches of them. Lowering is pure, so a plan's work can be counted with no GPU.
//!
//! Launches are sized for a *bucket* of rows, and read the pass's true counts on the device, so that one graph serves
//! many passes. Our kernels never read a row beyond the count, and write zeros from there up to the bucket, which is
//! what lets a library multiply whole buckets. Sums run in a fixed order, and no float is added atomically.
//!
//! A new op is a kernel in a `.cu` file, its launch in the Rust file of that name, and an arm in [`lower`]. A new formula
//! needs nothing here.

mod attention;
mod cached;
mod codec;
mod elementwise;
mod experts;
mod formula;
mod gemm;
mod head;
mod mamba;
mod matmul;
mod module;
mod norm;
mod optimizer;
mod product;
mod ranking;
mod rows;
mod site;
mod source;
mod step;

use ftc_ir::op::{Op, Scheme};
use ftc_ir::{DType, Extent, Type};

pub use module::{Family, Float, Module, Tiling, Width};
pub use step::{
    Address, Argument, Base, DeviceScalars, Factor, Launch, LibraryGemm, MAX_SHARED_BYTES, SCRATCH_BYTES, Step, Work,
};

use site::{Site, Tensor};

/// The steps of a well-typed op, for passes of up to `bucket` rows. `block` is `Scalars::block`.
pub fn lower(op: &Op, inputs: &[Type], outputs: &[Type], bucket: Extent, block: u32) -> Vec<Step> {
    let site = &Site::new(inputs, outputs, bucket, block);
    without_empty_grids(match op {
        Op::Cast(_) => vec![elementwise::cast(site)],
        Op::Dequantize(op) => vec![codec::dequantize(site, op.weight)],
        Op::Embed(op) => vec![rows::gather(site, op.first)],
        Op::SelectRows(_) => vec![rows::gather(site, 0)],
        Op::EmbedGrad(op) => vec![rows::embed_grad(site, op.0)],
        Op::SelectRowsGrad(_) => vec![rows::scatter(site)],
        Op::MatMul(op) => matmul::matmul(site, op),
        Op::Map(op) => vec![elementwise::map(site, &op.0)],
        Op::Accumulate(_) => norm::accumulate(site),
        Op::Dropout(op) => vec![rows::dropout(site, *op)],
        Op::Norm(op) => vec![norm::forward(site, *op)],
        Op::NormGrad(op) => vec![norm::input_grad(site, op.norm)],
        Op::NormWeightGrad(op) => norm::weight_grad(site, op.0),
        Op::Split(op) => rows::split(site, op),
        Op::Join(op) => rows::join(site, &op.0),
        Op::Rope(op) => vec![rows::rope(site, *op)],
        Op::Attention(op) => attention::forward(site, *op),
        Op::AttentionGrad(op) => attention::backward(site, op.0),
        Op::Choose(op) => vec![experts::choose(site, *op)],
        Op::ChooseGrad(op) => vec![experts::choose_grad(site, op.0)],
        Op::SortRoutes(op) => vec![experts::sort(site, op.experts)],
        Op::Dispatch(op) => vec![experts::move_rows(site, "dispatch", op.k)],
        Op::Combine(op) => vec![experts::move_rows(site, "combine", op.k)],
        Op::CombineWeightGrad(op) => vec![experts::combine_weight_grad(site, op.k)],
        Op::RoutedKeys(op) => vec![experts::keys(site, op.k)],
        Op::Tally(_) => vec![experts::tally(site)],
        Op::BalanceLoss(op) => vec![experts::balance_loss(site, *op)],
        Op::Convolve(op) => vec![mamba::convolve(site, *op)],
        Op::ConvolveGrad(op) => mamba::convolve_grad(site, *op),
        Op::Scan(_) => vec![mamba::scan(site)],
        Op::ScanGrad(_) => mamba::scan_grad(site),
        Op::Cached(op) => cached::lower(site, *op),
        Op::HeadScores(op) => head::scores(site, op.chunk, op.bias),
        Op::HeadLeads(op) => head::leads(site, op.0),
        Op::HeadGrad(op) => head::gradients(site, op.chunk, op.bias),
        Op::HeadLoss(op) => head::loss(site, op.chunk, op.bias),
        Op::RankLoss(op) => vec![ranking::loss(site, &op.0)],
        Op::RankLossGrad(op) => vec![ranking::gradient(site, &op.0)],
        Op::SftLoss(_) => vec![head::sft_loss(site)],
        Op::SftLossGrad(_) => vec![head::sft_loss_grad(site)],
        Op::Zero(_) => vec![elementwise::zero(site)],
        Op::SquareSum(_) => optimizer::square_sum(site),
        Op::Update(op) => vec![optimizer::update(site, *op)],
    })
}

/// Sets the `u32` at `Output(0)` to 1 if a live row of the float tensor at `Input(0)` holds a NaN or an infinity.
pub fn not_finite(ty: Type, bucket: Extent) -> Vec<Step> {
    without_empty_grids(vec![elementwise::not_finite(Tensor::new(Base::Input(0), ty, bucket))])
}

/// `ftc_reference::codec::quantize`, bit for bit: from `len` floats at `Input(0)` to codes at `Output(0)` and scales at `Output(1)`.
pub fn quantize(scheme: Scheme, dtype: DType, len: usize) -> Vec<Step> {
    without_empty_grids(vec![codec::quantize(scheme, Float::of(dtype), len)])
}

fn without_empty_grids(mut steps: Vec<Step>) -> Vec<Step> {
    steps.retain(|step| !matches!(step, Step::Kernel(launch) if launch.grid.contains(&0)));
    steps
}
