//! Plain, slow kernels: the oracle for every other.
//!
//! Each reads its operands whole, computes in f64 straight from the op's definition, and rounds only to store. They share
//! nothing with the tuned kernels but the tables in [`codec`].
//!
//! Internal to `ftc`, with no stable API.

mod array;
mod attention;
mod cached;
pub mod codec;
mod columns;
mod experts;
mod head;
mod launch;
mod linear_attention;
mod mamba;
mod matmul;
mod matrix;
pub mod moments;
mod norm;
mod optimizer;
mod pointwise;
mod ranking;
mod rows;
mod sample;

use ftc_ir::op::{AttentionGrad, Op, Zero};
use ftc_ir::{Scalars, Type};

pub use array::Array;
pub use launch::{BadIndex, Launch, Tensor};
pub use matrix::Matrix;

/// Runs one op. After a [`BadIndex`], nothing has been written.
///
/// # Safety
///
/// The launch must be sound, as [`Launch`] defines it.
pub unsafe fn run(launch: &Launch) -> Result<(), BadIndex> {
    // SAFETY: each operand of a sound launch is memory of its size that no one else uses.
    let inputs: Vec<Array> = launch.inputs.iter().map(|input| unsafe { Array::copy_of(input) }).collect();
    let results = unrounded(launch.op, &inputs.iter().collect::<Vec<_>>(), launch.scalars)?;
    for (result, output) in results.iter().zip(launch.outputs) {
        // SAFETY: so is each result, and the operands that it may replace have been copied.
        unsafe { Array::rounded(output.dtype, result).copy_to(output) };
    }
    Ok(())
}

/// The results of one op, for tests. `types` are those of `inputs`, which are left as they are.
///
/// # Panics
///
/// If the op rejects the types, an input is not of its type at `scalars.extent`, or an index is bad.
pub fn evaluate(op: &Op, types: &[Type], inputs: &[&Array], scalars: Scalars) -> Vec<Array> {
    let outputs = op.infer(types).unwrap_or_else(|reason| panic!("{op}: {reason}"));
    let wanted: Vec<_> = types.iter().map(|ty| (ty.dtype, scalars.extent.rows(ty.rows), ty.cols)).collect();
    let found: Vec<_> = inputs.iter().map(|input| (input.dtype(), input.rows(), input.cols())).collect();
    assert_eq!(found, wanted, "{op}: the operands are not of their types");
    let results = unrounded(op, inputs, scalars).unwrap_or_else(|BadIndex| panic!("{op}: an index is out of range"));
    results.iter().zip(outputs).map(|(result, ty)| Array::rounded(ty.dtype, result)).collect()
}

/// The results of one op before they are stored: what a kernel's error is measured from.
///
/// # Panics
///
/// It may, if the op would reject the operands' types.
pub fn unrounded(op: &Op, inputs: &[&Array], scalars: Scalars) -> Result<Vec<Matrix>, BadIndex> {
    let x = |input: usize| inputs[input].matrix();
    let indices = |input: usize| inputs[input].indices();
    let loss_weight = f64::from(scalars.loss_weight);
    Ok(match op {
        Op::Cast(_) => vec![x(0)],
        Op::Dequantize(op) => vec![matmul::decode(op.weight, inputs, op.dtype)],
        Op::Embed(op) => vec![rows::gather(&x(0), &rows::of_ids(*op, indices(1)))?],
        Op::SelectRows(_) => vec![rows::gather(&x(0), indices(1))?],
        Op::EmbedGrad(op) => vec![rows::embedding_gradient(op.0, x(0), x(1), indices(2))?],
        Op::SelectRowsGrad(_) => {
            vec![rows::scatter(Matrix::zeros(scalars.extent.tokens, inputs[0].cols()), &x(0), indices(1))?]
        }
        Op::MatMul(op) => op
            .split_operands(inputs)
            .map(|operands| matmul::product(&operands, scalars.block))
            .collect::<Result<_, _>>()?,
        Op::Assemble(op) => vec![matmul::assemble(op, inputs)],
        Op::AdapterGrad(op) => {
            let (products, operands) = op.as_products();
            unrounded(&products.into(), &Vec::from_iter(operands.into_iter().map(|operand| inputs[operand])), scalars)?
        }
        Op::Map(op) => pointwise::map(&op.0, &Vec::from_iter((0..inputs.len()).map(x))),
        Op::Accumulate(_) => vec![x(0).plus(&if inputs[0].rows() == 1 { x(1).column_sums() } else { x(1) })],
        Op::Dropout(op) => vec![pointwise::dropout(*op, &x(0), indices(1), scalars.block)],
        Op::Norm(op) => {
            let y = norm::forward(*op, &x(0), &x(1));
            vec![if op.centered { y.plus_row(&x(2)) } else { y }]
        }
        Op::NormGrad(op) => {
            let dx = norm::input_gradient(op.norm, &x(0), &x(1), &x(2));
            vec![if op.addend { dx.plus(&x(3)) } else { dx }]
        }
        Op::NormWeightGrad(op) => vec![x(0).plus(&norm::weight_gradient(op.0, &x(1), &x(2), inputs[0].cols()))],
        Op::Split(op) => columns::split(op, &x(0)),
        Op::Join(op) => vec![columns::join(&op.0, &Vec::from_iter((0..inputs.len()).map(x)))],
        Op::Rope(op) => vec![attention::rope(*op, &x(0), &rows::gather(&x(1), indices(2))?)],
        Op::Attention(op) => attention::Pass::new(*op, inputs, scalars.block)?.forward(),
        Op::AttentionGrad(op) => attention::Pass::new(op.0, &inputs[3..], scalars.block)?.backward(&x(0), &x(1), &x(2)),
        Op::AttentionRopeGrad(op) => {
            let mut gradients = unrounded(&AttentionGrad(op.0).into(), &inputs[1..], scalars)?;
            let angles = rows::gather(&x(0), indices(7))?;
            gradients[..2].iter_mut().for_each(|gradient| *gradient = attention::rope(op.rope(), gradient, &angles));
            gradients
        }
        Op::RouterTopK(op) => experts::router_top_k(*op, inputs),
        Op::RouterTopKGrad(op) => experts::router_top_k_grad(op.0, inputs)?,
        Op::SortRoutes(op) => experts::sort(op.experts, indices(0))?,
        Op::Dispatch(op) => vec![experts::dispatch(op.k, inputs)?],
        Op::Combine(op) => vec![experts::combine(op.k, inputs)?],
        Op::CombineWeightGrad(op) => vec![experts::combine_weight_grad(op.k, &x(0), &x(1), inputs[2])?],
        Op::RoutedKeys(op) => vec![experts::keys(op.k, indices(0), inputs[1])?],
        Op::RouterStats(_) => vec![experts::router_stats(&x(0), &x(1), indices(2))],
        Op::BalanceLoss(op) => experts::balance_loss(*op, &x(0), &x(1), scalars),
        Op::Convolve(op) => vec![mamba::Convolution::new(*op, inputs)?.forward()],
        Op::ConvolveGrad(op) => mamba::Convolution::new(op.forward, &inputs[1..])?.backward(&x(0)),
        Op::Scan(_) => mamba::Scan::new(inputs).forward(),
        Op::ScanGrad(_) => mamba::Scan::new(&inputs[2..]).backward(&x(0), &x(1)),
        Op::LinearAttention(op) => linear_attention::Recurrence::new(*op, inputs).forward(),
        Op::LinearAttentionGrad(op) => linear_attention::Recurrence::new(op.0, &inputs[2..]).backward(&x(0), &x(1)),
        Op::Cached(op) => cached::run(*op, inputs)?,
        Op::HeadLogProbs(op) => head::Head::new(inputs, op.bias, op.cap)?.scores().into(),
        Op::LogitMargins(op) => head::Head::new(inputs, op.0.bias, op.0.cap)?.leads().into(),
        Op::HeadGrad(op) => head::Head::new(&inputs[2..], op.bias, op.cap)?.gradients(&x(0), &x(1)),
        Op::HeadLoss(op) => {
            let head = head::Head::new(inputs, op.bias, op.cap)?;
            let [logp, lse] = head.scores();
            let gradients = head.gradients(&logp.map(|_| -loss_weight), &lse);
            [logp].into_iter().chain(gradients).collect()
        }
        Op::SftLoss(_) => {
            let loss = -loss_weight * x(1).values().iter().sum::<f64>();
            vec![x(0).plus(&Matrix::from_fn(1, 3, |_, total| if total == 0 { loss } else { 0.0 }))]
        }
        Op::SftLossGrad(_) => vec![x(0).map(|_| -loss_weight)],
        Op::Sample(_) => vec![sample::sample(&x(0), &x(1))],
        Op::RankLoss(op) => {
            vec![x(0).plus(&ranking::loss_and_grad(&op.0, &x(1), indices(2), &x(3))?.0.map(|sum| loss_weight * sum))]
        }
        Op::RankLossGrad(op) => {
            vec![ranking::loss_and_grad(&op.0, &x(0), indices(1), &x(2))?.1.map(|slope| loss_weight * slope)]
        }
        Op::Zero(Zero(ty)) => vec![Matrix::zeros(scalars.extent.rows(ty.rows), ty.cols)],
        Op::SquareSum(_) => vec![optimizer::square_sum(&x(0), &x(1))],
        Op::Update(op) => optimizer::update(*op, inputs, scalars),
    })
}
