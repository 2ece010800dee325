//! How far a result may be from the unrounded reference, and why.
//!
//! An element may be off by half a unit in the last place of its type, which is the rounding on store, plus the op's noise
//! times `|element| + size`. The size is the row's root mean square, or 1 if that is more: an error made in a sum stays
//! when its terms cancel.

use ftc_ir::DType;
use ftc_reference::moments::{BLOCK, Block};
use ftc_reference::{Array, Matrix};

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
pub const FORMULA: f64 = 4.0 * rounding(DType::F32);
/// A polynomial for `exp` or `ln`, and the formula around it.
pub const TRANSCENDENTAL: f64 = 2.0 * FORMULA;

/// An f32 sum in any order. Its errors add as a random walk, to at most `0.4·√terms` roundings; this is five times that.
pub fn sum(terms: usize) -> f64 {
    FORMULA + 2.0 * (terms as f64).sqrt() * rounding(DType::F32)
}

/// Matrix units multiply in the operands' type, so a kernel may round what it feeds them: probabilities, their gradients,
/// an operand scaled by dropout. That has a deviation of 0.4 roundings; this is five times that.
pub fn narrowing(dtype: DType) -> f64 {
    2.0 * rounding(dtype)
}

/// A softmax of `terms` scores, each a sum of `depth` products.
pub fn softmax(case: &Case, depth: usize, terms: usize) -> f64 {
    case.exponent * sum(depth) + TRANSCENDENTAL + sum(terms)
}

/// The noise of a case's result, by its number. `None` if there is one right answer.
///
/// The common ones follow. An op with a chain of errors of its own has its function beside its cases.
pub type Noise = fn(&Case, usize) -> Option<f64>;

/// The op only moves and rounds values, or does one f32 operation, which is correctly rounded.
pub const EXACT: Noise = |_, _| None;
pub const A_FORMULA: Noise = |_, _| Some(FORMULA);
pub const A_TRANSCENDENTAL: Noise = |_, _| Some(TRANSCENDENTAL);
pub const A_SUM_OF_TOKENS: Noise = |case, _| Some(sum(case.tokens()));
pub const A_SUM_OF_SCORED: Noise = |case, _| Some(sum(case.scalars.extent.scored));
/// Those of the second operand.
pub const A_SUM_OF_COLUMNS: Noise = |case, _| Some(sum(case.inputs[1].cols()));

/// Gives the first wrong block of 8-bit moments. A value that lies on the edge between two codes may get either.
fn check_moments(found: &[u8], wanted: &[u8]) -> Result<(), usize> {
    let is_near = |(found, wanted): (&Block, &Block)| {
        let [scale, due] =
            [found, wanted].map(|block| f32::from_ne_bytes(std::array::from_fn(|byte| block[BLOCK + byte])));
        let distance = |at: usize| usize::from(found[at].wrapping_sub(wanted[at]).cast_signed().unsigned_abs());
        (0..BLOCK).map(|at| distance(at).pow(2)).sum::<usize>() <= 2
            && f64::from((scale - due).abs()) <= FORMULA * f64::from(due)
    };
    found.as_chunks().0.iter().zip(wanted.as_chunks().0).position(|blocks| !is_near(blocks)).map_or(Ok(()), Err)
}

/// Describes the first element of a result that is out of tolerance.
pub fn check(
    noise: Option<f64>,
    output: usize,
    partial_stores: usize,
    found: &Array,
    wanted: &Matrix,
) -> Result<(), String> {
    if found.dtype() == DType::Route {
        let wrong =
            found.indices().iter().zip(wanted.values()).position(|(found, wanted)| f64::from(*found) != *wanted);
        return wrong.map_or(Ok(()), |entry| Err(format!("result {output} differs in entry {entry}")));
    }
    if found.dtype() == DType::U8 {
        return check_moments(found.bytes(), &Vec::from_iter(wanted.values().iter().map(|byte| *byte as u8)))
            .map_err(|block| format!("result {output} differs in block {block}"));
    }
    let (dtype, cols, found) = (found.dtype(), found.cols(), found.to_f32());
    // Each partial store rounds a value of about the result's size, and their errors add as a random walk.
    let noise = noise.map(|noise| noise + (partial_stores as f64).sqrt() * narrowing(dtype));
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
