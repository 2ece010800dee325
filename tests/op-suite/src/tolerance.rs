//! How far a result may be from the unrounded reference, and why.
//!
//! An element may be off by half a unit in the last place of its type, which is the rounding on store, plus the op's noise
//! times `|element| + size`. The size is the row's root mean square, or 1 if that is more: an error made in a sum stays
//! when its terms cancel.

use ftc_cpu::reference::{Array, Matrix};
use ftc_ir::DType;
use ftc_ir::op::{Attention, AttentionGrad, Cached, Layout, Op, Pointwise};

use crate::case::Case;

/// The most that one rounding changes a value, relative to it.
const fn rounding(dtype: DType) -> f64 {
    match dtype {
        DType::F32 => 1.0 / (1 << 24) as f64,
        DType::Bf16 => 1.0 / (1 << 8) as f64,
        DType::F16 => 1.0 / (1 << 11) as f64,
        DType::Index | DType::Route | DType::U8 => 0.0,
    }
}

/// A short formula in f32.
const FORMULA: f64 = 4.0 * rounding(DType::F32);
/// A polynomial for `exp` or `ln`, and the formula around it.
const TRANSCENDENTAL: f64 = 2.0 * FORMULA;

/// An f32 sum in any order. Its errors add as a random walk, to at most `0.4·√terms` roundings; this is five times that.
fn sum(terms: usize) -> f64 {
    FORMULA + 2.0 * (terms as f64).sqrt() * rounding(DType::F32)
}

/// Matrix units multiply in the operands' type, so a kernel may round what it feeds them: probabilities, their gradients,
/// an operand scaled by dropout. That has a deviation of 0.4 roundings; this is five times that.
fn narrowing(dtype: DType) -> f64 {
    2.0 * rounding(dtype)
}

/// `None` if the op only moves and rounds values, so that there is one right answer.
fn noise(case: &Case, output: usize) -> Option<f64> {
    let (tokens, scored) = (case.scalars.extent.tokens, case.scalars.extent.scored);
    let softmax = |depth: usize, terms: usize| case.exponent * sum(depth) + TRANSCENDENTAL + sum(terms);
    let head = |weight: usize, gradient: bool| {
        let weight = &case.inputs[weight];
        softmax(weight.cols(), weight.rows()) + if gradient { sum(scored) + narrowing(weight.dtype()) } else { 0.0 }
    };
    Some(match &case.op {
        Op::Cast(_) | Op::Dequantize(_) | Op::Zero(_) | Op::SftLossGrad(_) => return None,
        Op::Embed(_) | Op::SelectRows(_) | Op::SelectRowsGrad(_) | Op::Split(_) | Op::Join(_) => return None,
        // One f32 operation, which is correctly rounded.
        Op::AddBias(_) | Op::Dropout(_) => return None,
        Op::Pointwise(Pointwise::Add | Pointwise::Mul | Pointwise::Scale(_)) => return None,
        Op::Pointwise(
            Pointwise::Activate(_) | Pointwise::ActivateGrad(_) | Pointwise::SwiGlu | Pointwise::SwiGluGrad,
        ) => TRANSCENDENTAL,
        Op::Rope(_) | Op::Update(_) => FORMULA,
        Op::EmbedGrad(_) | Op::BiasGrad(_) => sum(tokens),
        Op::SftLoss(_) => sum(scored),
        Op::RankLoss(_) | Op::RankLossGrad(_) => sum(scored) + TRANSCENDENTAL,
        Op::SquareSum(_) | Op::Norm(_) | Op::NormGrad(_) => sum(case.inputs[1].cols()),
        Op::NormWeightGrad(_) => sum(case.inputs[1].cols()) + sum(tokens),
        Op::MatMul(op) => {
            let (mut depth, mut narrowed) = (0, 0.0);
            for term in op.deal(&case.inputs).nth(output)?.terms() {
                depth += if term.term.layout == Layout::Tn { term.lhs.rows() } else { term.lhs.cols() };
                if term.term.dropout.is_some() && term.term.layout != Layout::Nn {
                    narrowed = narrowing(term.lhs.dtype());
                }
            }
            sum(depth) + narrowed
        }
        Op::Attention(Attention { head_size, .. }) => {
            softmax(*head_size, tokens) + if output == 0 { narrowing(case.types[0].dtype) } else { 0.0 }
        }
        // Twice the forward op's chain: the scores again, then the probabilities' gradients. A query's score gradients
        // sum to 0, so what the keys share drops out of `dq` but still multiplies its error.
        Op::AttentionGrad(AttentionGrad(op)) => {
            let largest_key = case.inputs[4].to_f32().into_iter().map(f32::abs).fold(0.0, f32::max);
            let gain = if output == 0 { f64::from(op.scale.0 * largest_key).max(1.0) } else { 1.0 };
            2.0 * gain * softmax(op.head_size, tokens) + narrowing(case.types[0].dtype)
        }
        Op::SortRoutes(_) | Op::RoutedKeys(_) | Op::Dispatch(_) => return None,
        Op::Choose(_) => softmax(1, case.types[0].cols),
        Op::ChooseGrad(_) => 2.0 * sum(case.types[2].cols),
        Op::Combine(op) => sum(op.k),
        Op::CombineWeightGrad(_) | Op::BalanceLoss(_) => sum(case.types[1].cols),
        Op::Tally(_) => sum(tokens),
        Op::Convolve(_) => FORMULA + TRANSCENDENTAL,
        Op::ConvolveGrad(_) => FORMULA + TRANSCENDENTAL + if output > 0 { sum(tokens) } else { 0.0 },
        // Each token's decay puts its own error on a state, and those add as a random walk too.
        Op::Scan(_) => TRANSCENDENTAL + 2.0 * sum(tokens),
        // The states again, then their gradients, then a sum over the channels or the tokens.
        Op::ScanGrad(_) => 2.0 * (TRANSCENDENTAL + 2.0 * sum(tokens)) + sum(tokens.max(case.types[0].cols)),
        Op::Cached(Cached::Attention(_) | Cached::Convolve(_)) if output == 1 => return None,
        Op::Cached(Cached::Attention(op)) => softmax(op.head_size, case.inputs[0].rows()),
        Op::Cached(Cached::Convolve(_)) => FORMULA + TRANSCENDENTAL,
        Op::Cached(Cached::Scan) => TRANSCENDENTAL + 2.0 * sum(tokens),
        Op::HeadScores(_) | Op::HeadLeads(_) => head(1, false),
        Op::HeadGrad(_) => head(3, true),
        Op::HeadLoss(_) => head(1, output > 0),
    })
}

/// Describes the first element of a result that is out of tolerance.
pub fn check(case: &Case, output: usize, partial_stores: usize, found: &Array, wanted: &Matrix) -> Result<(), String> {
    if found.dtype() == DType::Route {
        let wrong =
            found.indices().iter().zip(wanted.values()).position(|(found, wanted)| f64::from(*found) != *wanted);
        return wrong.map_or(Ok(()), |entry| Err(format!("result {output} differs in entry {entry}")));
    }
    let (dtype, cols, found) = (found.dtype(), found.cols(), found.to_f32());
    // Each partial store rounds a value of about the result's size, and their errors add as a random walk.
    let noise = noise(case, output).map(|noise| noise + (partial_stores as f64).sqrt() * narrowing(dtype));
    for row in 0..wanted.rows() {
        let wanted = wanted.row(row);
        let size = (wanted.iter().map(|x| x * x).sum::<f64>() / cols as f64).sqrt().max(1.0);
        let rounded = Array::from_f32(dtype, 1, cols, &wanted.iter().map(|&x| x as f32).collect::<Vec<_>>()).to_f32();
        for (col, (&found, &wanted)) in found[row * cols..].iter().zip(wanted).enumerate() {
            let allowed = noise.map(|noise| rounding(dtype) * wanted.abs() + noise * (wanted.abs() + size));
            if found != rounded[col] && !allowed.is_some_and(|allowed| (f64::from(found) - wanted).abs() <= allowed) {
                let allowed = allowed.unwrap_or(0.0);
                return Err(format!("result {output} has {found} at [{row}, {col}], not {wanted} ± {allowed:.1e}"));
            }
        }
    }
    Ok(())
}
