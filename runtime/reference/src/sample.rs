//! The choice of the next token, by sorting.

use ftc_ir::op::Sample;

use crate::Matrix;

pub(crate) fn sample(logits: &Matrix, draws: &Matrix) -> Matrix {
    let token = |row| choose(logits.row(row), draws.row(row)).unwrap_or(Sample::NO_TOKEN as usize);
    Matrix::from_fn(logits.rows(), 1, |row, _| token(row) as f64)
}

fn choose(logits: &[f64], draws: &[f64]) -> Option<usize> {
    let (draw, temperature, top_p) = (draws[0], draws[1], draws[2]);
    let top = logits.iter().try_fold(f64::MIN, |top, logit| logit.is_finite().then(|| top.max(*logit)))?;
    if temperature == 0.0 {
        return logits.iter().position(|logit| *logit == top);
    }
    let mut weights = Vec::from_iter(logits.iter().map(|logit| ((logit - top) / temperature).exp()));
    let passes = |weights: &[f64], share: f64, passes: fn(&f64, &f64) -> bool| {
        let (wanted, mut sum) = (share * weights.iter().sum::<f64>(), 0.0);
        weights.iter().position(|weight| {
            sum += weight;
            passes(&sum, &wanted)
        })
    };
    let mut sorted = weights.clone();
    sorted.sort_by(|a, b| b.total_cmp(a));
    let bound = passes(&sorted, top_p, f64::ge).filter(|_| top_p < 1.0).map_or(0.0, |last| sorted[last]);
    weights.iter_mut().filter(|weight| **weight < bound).for_each(|weight| *weight = 0.0);
    passes(&weights, draw, f64::gt)
}
