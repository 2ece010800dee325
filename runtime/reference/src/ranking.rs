//! Ranking objectives.

use ftc_ir::op::Ranking;

use crate::BadIndex;
use crate::Matrix;

/// Each record's responses, as the rows of each.
fn records(numbers: &[u32]) -> Result<Vec<Vec<Vec<usize>>>, BadIndex> {
    let mut records: Vec<Vec<Vec<usize>>> = Vec::new();
    for (row, &number) in numbers.iter().enumerate() {
        if number as usize >= Ranking::MAX_RESPONSES {
            return Err(BadIndex);
        }
        match records.last_mut().filter(|_| number >= numbers[row - 1]) {
            None => records.push(vec![vec![row]]),
            Some(record) if number > numbers[row - 1] => record.push(vec![row]),
            Some(record) => record.last_mut().into_iter().for_each(|response| response.push(row)),
        }
    }
    Ok(records)
}

/// The sums of the records' loss, margin and accuracy, and the loss's gradient.
pub(crate) fn loss_and_grad(
    op: &Ranking,
    logp: &Matrix,
    numbers: &[u32],
    scores: &Matrix,
) -> Result<(Matrix, Matrix), BadIndex> {
    let (mut totals, mut dlogp) = (Matrix::zeros(1, 3), Matrix::zeros(logp.rows(), 1));
    let sum = |rows: &[usize]| rows.iter().map(|row| logp.values()[*row]).sum::<f64>();
    let score = |rows: &[usize]| scores.values()[rows[0]];
    let mut pull = |rows: &[usize], slope: f64| rows.iter().for_each(|row| dlogp.row_mut(*row)[0] += slope);
    for record in records(numbers)? {
        let totals = totals.row_mut(0);
        match op {
            Ranking::Rrhf { weight, length_penalty } => {
                let (weight, length) =
                    (f64::from(weight.0), |rows: &[usize]| (rows.len() as f64).powf(length_penalty.0.into()));
                let pairs = record.iter().flat_map(|low| record.iter().map(move |high| (low, high)));
                let pairs: Vec<_> = pairs.filter(|(low, high)| score(low) < score(high)).collect();
                for (low, high) in &pairs {
                    let lead = sum(high) / length(high) - sum(low) / length(low);
                    totals[1] += lead / pairs.len() as f64;
                    totals[2] += f64::from(lead > 0.0) / pairs.len() as f64;
                    if lead < 0.0 || lead.is_nan() {
                        totals[0] -= weight * lead;
                        pull(low, weight / length(low));
                        pull(high, -weight / length(high));
                    }
                }
                let best =
                    record.iter().fold(&record[0], |best, next| if score(next) > score(best) { next } else { best });
                totals[0] -= sum(best) / best.len() as f64;
                pull(best, -1.0 / best.len() as f64);
            }
            Ranking::Pair(formula) => {
                let pair = <[_; 2]>::try_from(record).map_err(|_| BadIndex)?;
                let sums = pair.each_ref().map(|rows| [sum(rows), sum(rows) - score(rows), rows.len() as f64]);
                let results = Vec::from_iter(formula.evaluate(sums.as_flattened()));
                totals[0] += results[0];
                totals[1] += results[1];
                totals[2] += f64::from(results[1] > 0.0);
                pair.iter().zip(&results[2..]).for_each(|(rows, slope)| pull(rows, *slope));
            }
        }
    }
    Ok((totals, dlogp))
}
