//! Routing to experts, and the balancing loss.

use std::ops::Range;

use ftc_ir::Scalars;
use ftc_ir::op::{BalanceLoss, RoutedKeys, RouterTopK};

use crate::BadIndex;
use crate::matrix::{Matrix, add_scaled, dot, log_sum_exp};
use crate::{Array, rows};

/// The places of the keys, from the largest key down.
fn descending(keys: &[f64]) -> Vec<usize> {
    let mut order = Vec::from_iter(0..keys.len());
    order.sort_by(|a, b| keys[*b].total_cmp(&keys[*a]));
    order
}

const fn nan_first(key: f64) -> f64 {
    if key.is_nan() { f64::NAN } else { key }
}

pub(crate) fn router_top_k(op: RouterTopK, inputs: &[&Array]) -> Vec<Matrix> {
    let (logits, per_expert) = (inputs[0].matrix(), inputs.get(1).map(|values| values.matrix()));
    let (tokens, own) = (logits.rows(), |expert| per_expert.as_ref().map_or(0.0, |values| values[(0, expert)]));
    let (mut weights, mut choices) = (Matrix::zeros(tokens, op.k), Matrix::zeros(tokens, op.k));
    let mut probabilities = logits.clone();
    for token in 0..tokens {
        let (p, mut ranked) = (probabilities.row_mut(token), logits.row(token).to_vec());
        if op.scoring.is_sigmoid() {
            p.iter_mut().for_each(|logit| *logit = 1.0 / (1.0 + (-*logit).exp()));
            let biased = p.iter().enumerate().map(|(expert, p)| p + own(expert));
            ranked = biased.map(nan_first).collect();
        } else {
            let lse = log_sum_exp(p);
            p.iter_mut().for_each(|logit| *logit = (*logit - lse).exp());
        }
        let mut order = descending(&ranked);
        if let Some(groups) = op.groups {
            let size = ranked.len() / groups.count;
            let score = |group: &[f64]| match descending(group)[..] {
                [best, second, ..] if op.scoring.is_sigmoid() => nan_first(group[best] + group[second]),
                ref order => group[order[0]],
            };
            let best = descending(&Vec::from_iter(ranked.chunks(size).map(score)));
            order.retain(|expert| best[..groups.kept].contains(&(expert / size)));
        }
        let total = order[..op.k].iter().map(|expert| p[*expert]).sum::<f64>() + f64::from(op.scoring.eps());
        for (choice, &expert) in order[..op.k].iter().enumerate() {
            let gain = if op.scoring.has_gains() { own(expert) } else { 1.0 };
            weights[(token, choice)] = gain * if op.renormalize { p[expert] / total } else { p[expert] };
            choices[(token, choice)] = expert as f64;
        }
    }
    vec![weights, choices, probabilities]
}

pub(crate) fn router_top_k_grad(op: RouterTopK, inputs: &[&Array]) -> Result<Vec<Matrix>, BadIndex> {
    let (dweights, choices, probabilities) = (inputs[0].matrix(), inputs[1].indices(), inputs[2].matrix());
    rows::check(choices, probabilities.cols())?;
    let gains = op.scoring.has_gains().then(|| inputs[3].matrix());
    let stats_grad =
        if op.balanced { inputs[inputs.len() - 1].matrix() } else { Matrix::zeros(1, probabilities.cols()) };
    let (mut dlogits, mut dgains) = (probabilities.clone(), probabilities.map(|_| 0.0));
    for (token, choices) in choices.chunks(op.k).enumerate() {
        let (p, mut dp) = (probabilities.row(token), stats_grad.row(0).to_vec());
        let choices = Vec::from_iter(choices.iter().map(|expert| *expert as usize));
        let chosen: Vec<f64> = choices.iter().map(|expert| p[*expert]).collect();
        let total = chosen.iter().sum::<f64>() + f64::from(op.scoring.eps());
        let gain = |choice: usize| gains.as_ref().map_or(1.0, |gains| gains[(0, choices[choice])]);
        let dunscaled = Vec::from_iter((0..op.k).map(|choice| dweights[(token, choice)] * gain(choice)));
        for (choice, &expert) in choices.iter().enumerate() {
            let renormalized = dunscaled[choice] / total - dot(&dunscaled, &chosen) / (total * total);
            dp[expert] += if op.renormalize { renormalized } else { dunscaled[choice] };
            dgains[(token, expert)] += dweights[(token, choice)] * p[expert] / if op.renormalize { total } else { 1.0 };
        }
        for (own, slope) in dlogits.row_mut(token).iter_mut().zip(&dp) {
            *own *= if op.scoring.is_sigmoid() { slope * (1.0 - *own) } else { slope - dot(p, &dp) };
        }
    }
    Ok([dlogits].into_iter().chain(gains.map(|_| dgains)).collect())
}

pub(crate) fn sort(experts: usize, choices: &[u32]) -> Result<Vec<Matrix>, BadIndex> {
    rows::check(choices, experts)?;
    let mut pairs = Vec::from_iter(0..choices.len());
    pairs.sort_by_key(|pair| choices[*pair]);
    let mut routes = Matrix::zeros(pairs.len(), 2);
    for (row, pair) in pairs.into_iter().enumerate() {
        (routes[(pair, 0)], routes[(row, 1)]) = (row as f64, pair as f64);
    }
    let before = |_, expert| choices.iter().filter(|choice| (**choice as usize) < expert).count() as f64;
    Ok(vec![routes, Matrix::from_fn(1, experts + 1, before)])
}

/// The rows of each expert, if together they are `0..rows`.
pub(crate) fn spans(table: &Array, rows: usize) -> Result<Vec<Range<usize>>, BadIndex> {
    let table: Vec<usize> = table.indices().iter().map(|row| *row as usize).collect();
    let whole = table.first() == Some(&0) && table.last() == Some(&rows) && table.is_sorted();
    whole.then(|| table.windows(2).map(|ends| ends[0]..ends[1]).collect()).ok_or(BadIndex)
}

fn column(routes: &Array, col: usize) -> Result<Vec<usize>, BadIndex> {
    let entries: Vec<u32> = routes.indices().chunks(2).map(|route| route[col]).collect();
    rows::check(&entries, routes.rows())?;
    Ok(entries.into_iter().map(|entry| entry as usize).collect())
}

/// A weight for each pair: the third operand, or ones.
fn weights(inputs: &[&Array]) -> Vec<f64> {
    inputs.get(2).map_or(vec![1.0; inputs[1].rows()], |weights| weights.matrix().values().to_vec())
}

pub(crate) fn dispatch(k: usize, inputs: &[&Array]) -> Result<Matrix, BadIndex> {
    let (x, pairs, weights) = (inputs[0].matrix(), column(inputs[1], 1)?, weights(inputs));
    Ok(Matrix::from_fn(pairs.len(), x.cols(), |row, col| weights[pairs[row]] * x[(pairs[row] / k, col)]))
}

pub(crate) fn combine(k: usize, inputs: &[&Array]) -> Result<Matrix, BadIndex> {
    let (routed, rows, weights) = (inputs[0].matrix(), column(inputs[1], 0)?, weights(inputs));
    let mut sums = Matrix::zeros(rows.len() / k, routed.cols());
    for (pair, row) in rows.into_iter().enumerate() {
        add_scaled(sums.row_mut(pair / k), weights[pair], routed.row(row));
    }
    Ok(sums)
}

pub(crate) fn combine_weight_grad(k: usize, dy: &Matrix, routed: &Matrix, routes: &Array) -> Result<Matrix, BadIndex> {
    let rows = column(routes, 0)?;
    Ok(Matrix::from_fn(dy.rows(), k, |token, choice| dot(dy.row(token), routed.row(rows[token * k + choice]))))
}

pub(crate) fn keys(k: usize, keys: &[u32], routes: &Array) -> Result<Matrix, BadIndex> {
    let pairs = column(routes, 1)?;
    Ok(Matrix::from_fn(pairs.len(), 1, |row, _| RoutedKeys::key(keys[pairs[row] / k], (pairs[row] % k) as u32).into()))
}

pub(crate) fn router_stats(router_stats: &Matrix, probabilities: &Matrix, table: &[u32]) -> Matrix {
    let (sums, experts) = (probabilities.column_sums(), probabilities.cols());
    router_stats.plus(&Matrix::from_fn(1, 2 * experts, |_, col| match col.checked_sub(experts) {
        None => table[col + 1].wrapping_sub(table[col]).into(),
        Some(expert) => sums[(0, expert)],
    }))
}

pub(crate) fn balance_loss(op: BalanceLoss, loss: &Matrix, router_stats: &Matrix, scalars: Scalars) -> Vec<Matrix> {
    let (counts, sums) = router_stats.values().split_at(router_stats.cols() / 2);
    let tokens = counts.iter().sum::<f64>() / op.k as f64;
    let weight = f64::from(op.weight.0) * f64::from(scalars.loss_weight) * scalars.extent.scored as f64;
    let factor = if tokens == 0.0 { 0.0 } else { weight * counts.len() as f64 / (tokens * tokens) };
    let stats_grad = Matrix::from_fn(1, counts.len(), |_, expert| factor * counts[expert]);
    let mut totals = loss.clone();
    totals[(0, 0)] += dot(stats_grad.values(), sums);
    vec![totals, stats_grad]
}
