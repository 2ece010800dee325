//! Routing to experts, and the balancing loss.

use std::slice;

use ftc_ir::Scalars;
use ftc_ir::op::{BalanceLoss, ExpertGroups, RoutedKeys, RouterTopK};

use super::norm;
use crate::BadIndex;
use crate::indices::checked_indices;
use crate::view::View;
use crate::workers::Workers;

/// # Safety
///
/// The view is valid and holds `E`, and no one else writes the row while the slice lives.
unsafe fn row<'a, E>(view: View, row: usize) -> &'a [E] {
    // SAFETY: the cut has checked that the row lies in the view.
    unsafe { view.cut_row(row).elements() }
}

/// # Safety
///
/// The view is valid and holds `E`, and no one else uses the row while the slice lives.
unsafe fn row_mut<'a, E>(view: View, row: usize) -> &'a mut [E] {
    // SAFETY: the cut has checked that the row lies in the view.
    unsafe { slice::from_raw_parts_mut(view.cut_row(row).row(0), view.cols) }
}

/// One number that orders a token's experts: by key in the total order of floats, then the lower first.
fn standing((expert, key): (usize, f32)) -> u64 {
    let bits = key.to_bits();
    let ordered = if bits >> 31 == 0 { bits | 1 << 31 } else { !bits };
    u64::from(ordered) << 32 | u64::from(!(expert as u32))
}

/// Fills `choices` with the numbers whose keys are the largest.
fn choose(keys: impl Iterator<Item = (usize, f32)> + Clone, choices: &mut [u32]) {
    let mut last = u64::MAX;
    for (number, choice) in choices.iter_mut().enumerate() {
        let rest = keys.clone().map(standing).filter(|standing| number == 0 || *standing < last);
        last = rest.fold(0, u64::max);
        *choice = !(last as u32);
    }
}

const fn nan_first(key: f32) -> f32 {
    if key.is_nan() { f32::NAN } else { key }
}

fn choose_experts(op: RouterTopK, experts: usize, key: impl Fn(usize) -> f32 + Copy, choices: &mut [u32]) {
    let keyed = move |expert| (expert, key(expert));
    let Some(ExpertGroups { count, kept }) = op.groups else { return choose((0..experts).map(keyed), choices) };
    let members = |group: usize| (group * (experts / count)..(group + 1) * (experts / count)).map(keyed);
    let (mut scores, mut best) = ([0.0; ExpertGroups::MOST], [0; ExpertGroups::MOST]);
    for (group, score) in scores[..count].iter_mut().enumerate() {
        choose(members(group), &mut best[..op.scoring.ranked_in_group()]);
        let first = key(best[0] as usize);
        *score = if op.scoring.is_sigmoid() { nan_first(first + key(best[1] as usize)) } else { first };
    }
    choose(scores[..count].iter().copied().enumerate(), &mut best[..kept]);
    choose(best[..kept].iter().flat_map(|group| members(*group as usize)), choices);
}

fn choose_for_token(
    op: RouterTopK,
    [logits, per_expert]: [&[f32]; 2],
    weights: &mut [f32],
    choices: &mut [u32],
    probabilities: &mut [f32],
) {
    let normalize = |values: &mut [f32]| {
        let factor = (values.iter().copied().map(f64::from).sum::<f64>() + f64::from(op.scoring.eps())).recip() as f32;
        values.iter_mut().for_each(|value| *value *= factor);
    };
    if op.scoring.is_sigmoid() {
        probabilities.iter_mut().zip(logits).for_each(|(p, logit)| *p = 1.0 / (1.0 + (-logit).exp()));
        choose_experts(op, logits.len(), |expert| nan_first(probabilities[expert] + per_expert[expert]), choices);
    } else {
        choose_experts(op, logits.len(), |expert| logits[expert], choices);
        let largest = logits[choices[0] as usize];
        probabilities.iter_mut().zip(logits).for_each(|(probability, logit)| *probability = (logit - largest).exp());
        normalize(probabilities);
    }
    weights.iter_mut().zip(&*choices).for_each(|(weight, choice)| *weight = probabilities[*choice as usize]);
    if op.renormalize {
        normalize(weights);
    }
    if op.scoring.has_gains() {
        weights.iter_mut().zip(choices).for_each(|(weight, choice)| *weight *= per_expert[*choice as usize]);
    }
}

pub unsafe fn router_top_k(
    workers: &mut Workers,
    op: RouterTopK,
    logits: View,
    per_expert: Option<View>,
    [weights, choices, probabilities]: [View; 3],
) {
    workers.split_rows(logits, &|tokens| {
        for at in tokens {
            // SAFETY: the views have these types and a row for each token, and this token is this task's alone.
            unsafe {
                choose_for_token(
                    op,
                    [row(logits, at), per_expert.map_or(&[], |values| row(values, 0))],
                    row_mut(weights, at),
                    row_mut(choices, at),
                    row_mut(probabilities, at),
                );
            }
        }
    });
}

/// `gains` comes with the result for its gradient.
pub unsafe fn router_top_k_grad(
    workers: &mut Workers,
    op: RouterTopK,
    [dweights, choices, probabilities]: [View; 3],
    gains: Option<[View; 2]>,
    stats_grad: Option<View>,
    dlogits: View,
) -> Result<(), BadIndex> {
    // SAFETY: both are operands, and the gradient of the statistics is f32.
    let (choices, stats_grad) =
        unsafe { (checked_indices(choices, dlogits.cols)?, stats_grad.map(|stats_grad| row(stats_grad, 0))) };
    workers.split_rows(dlogits, &|tokens| {
        for at in tokens {
            // SAFETY: the views are f32 with a row for each token, and this token is this task's alone.
            let (dweights, p, dp): (&[f32], &[f32], &mut [f32]) =
                unsafe { (row(dweights, at), row(probabilities, at), row_mut(dlogits, at)) };
            // SAFETY: so are the gains, which are one row, and their gradient.
            let gains = gains.map(|[gains, dgains]| unsafe { (row::<f32>(gains, 0), row_mut::<f32>(dgains, at)) });
            let (gains, dgains) = gains.unzip();
            let scaled = choices[at * op.k..][..op.k].iter().map(|expert| *expert as usize).zip(dweights);
            let chosen = scaled.clone().map(|(expert, dweight)| (expert, dweight * gains.map_or(1.0, |it| it[expert])));
            let (total, weighted) =
                chosen.clone().fold((op.scoring.eps(), 0.0), |(total, weighted), (expert, dweight)| {
                    (total + p[expert], weighted + p[expert] * dweight)
                });
            if let Some(dgains) = dgains {
                dgains.fill(0.0);
                let divisor = if op.renormalize { total } else { 1.0 };
                scaled.for_each(|(expert, dweight)| dgains[expert] += dweight * p[expert] / divisor);
            }
            match stats_grad {
                Some(stats_grad) => dp.copy_from_slice(stats_grad),
                None => dp.fill(0.0),
            }
            for (expert, dweight) in chosen {
                dp[expert] += if op.renormalize { (dweight - weighted / total) / total } else { dweight };
            }
            if op.scoring.is_sigmoid() {
                dp.iter_mut().zip(p).for_each(|(dp, p)| *dp *= p * (1.0 - p));
                continue;
            }
            let mean: f32 = p.iter().zip(&*dp).map(|(p, dp)| p * dp).sum();
            dp.iter_mut().zip(p).for_each(|(dp, p)| *dp = p * (*dp - mean));
        }
    });
    Ok(())
}

/// A counting sort. It moves a few bytes for each row that the experts multiply, so one thread does it.
pub unsafe fn sort(choices: View, routes: View, spans: View) -> Result<(), BadIndex> {
    // SAFETY: the choices are an operand, and the spans a result.
    let (choices, spans) = unsafe { (checked_indices(choices, spans.cols - 1)?, row_mut::<u32>(spans, 0)) };
    spans.fill(0);
    // Each expert's next row stands where its end belongs, and so ends up as that.
    let next = &mut spans[1..];
    choices.iter().for_each(|expert| next[*expert as usize] += 1);
    next.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
    for (pair, expert) in choices.iter().enumerate() {
        let row = next[*expert as usize];
        next[*expert as usize] += 1;
        // SAFETY: the routes are a result, and each slice ends with its statement.
        unsafe {
            row_mut::<u32>(routes, pair)[0] = row;
            row_mut::<u32>(routes, row as usize)[1] = pair as u32;
        }
    }
    Ok(())
}

/// Each pair's row and each row's pair, if all of them exist.
///
/// # Safety
///
/// As for [`checked_indices`].
unsafe fn checked_routes<'a>(routes: View) -> Result<&'a [[u32; 2]], BadIndex> {
    // SAFETY: the terms are the same.
    Ok(unsafe { checked_indices(routes, routes.rows) }?.as_chunks().0)
}

pub unsafe fn dispatch(
    workers: &mut Workers,
    k: usize,
    [x, routes]: [View; 2],
    weights: Option<View>,
    result: View,
) -> Result<(), BadIndex> {
    // SAFETY: both are operands, and the weights are f32.
    let (routes, weights) = unsafe { (checked_routes(routes)?, weights.map(|weights| weights.elements::<f32>())) };
    let blend = workers.kernels.of(x.dtype).typed.blend;
    workers.split_rows(result, &|rows| {
        for row in rows {
            let pair = routes[row][1] as usize;
            let (from, to) = (x.cut_row(pair / k), result.cut_row(row));
            // SAFETY: the two rows have one type and length, and the result's is this task's alone.
            unsafe {
                match weights {
                    Some(weights) => blend(from, &[[0; 2]], Some(&weights[pair..=pair]), to),
                    None => from.copy_to(to),
                }
            }
        }
    });
    Ok(())
}

pub unsafe fn combine(
    workers: &mut Workers,
    k: usize,
    [routed, routes]: [View; 2],
    weights: Option<View>,
    result: View,
) -> Result<(), BadIndex> {
    // SAFETY: both are operands, and the weights are f32.
    let (routes, weights) = unsafe { (checked_routes(routes)?, weights.map(|weights| weights.elements::<f32>())) };
    let blend = workers.kernels.of(routed.dtype).typed.blend;
    workers.split_rows(result, &|tokens| {
        for token in tokens {
            let pairs = token * k..(token + 1) * k;
            // SAFETY: the routes are checked, and the token's row is this task's alone.
            unsafe { blend(routed, &routes[pairs.clone()], weights.map(|all| &all[pairs]), result.cut_row(token)) }
        }
    });
    Ok(())
}

pub unsafe fn combine_weight_grad(
    workers: &mut Workers,
    [dy, routed, routes]: [View; 3],
    result: View,
) -> Result<(), BadIndex> {
    // SAFETY: the routes are an operand.
    let (routes, dots) = (unsafe { checked_routes(routes)? }, workers.kernels.of(dy.dtype).typed.dots);
    workers.split_rows(dy, &|tokens| {
        for token in tokens {
            // SAFETY: the rows have one type and length; the result is f32, and this token is this task's alone.
            unsafe {
                for (choice, [row, _]) in routes[token * result.cols..][..result.cols].iter().enumerate() {
                    let dweight = result.cut(token..token + 1, choice..choice + 1);
                    dots(dy.cut_row(token), routed.cut_row(*row as usize), dweight);
                }
            }
        }
    });
    Ok(())
}

pub unsafe fn keys(k: usize, keys: View, routes: View, result: View) -> Result<(), BadIndex> {
    // SAFETY: both are operands.
    let (keys, routes) = unsafe { (keys.elements::<u32>(), checked_routes(routes)?) };
    for (row, &[_, pair]) in routes.iter().enumerate() {
        // SAFETY: the result has a key for each route.
        unsafe { *result.row(row) = RoutedKeys::key(keys[pair as usize / k], pair % k as u32) };
    }
    Ok(())
}

pub unsafe fn router_stats(workers: &mut Workers, probabilities: View, spans: View, router_stats: View) {
    let experts = probabilities.cols;
    // SAFETY: the statistics are f32, with two halves as wide as the probabilities.
    unsafe {
        let counts = row_mut::<f32>(router_stats, 0).iter_mut().zip(spans.elements::<u32>().windows(2));
        counts.for_each(|(count, ends)| *count += ends[1].wrapping_sub(ends[0]) as f32);
        norm::add_column_sums(workers, probabilities, None, router_stats.cut_cols(experts..2 * experts));
    }
}

pub unsafe fn balance_loss(op: BalanceLoss, scalars: Scalars, router_stats: View, loss: View, stats_grad: View) {
    // SAFETY: all are f32 vectors, and the last two are results.
    let (router_stats, loss, stats_grad): (&[f32], &mut [f32], &mut [f32]) =
        unsafe { (row(router_stats, 0), row_mut(loss, 0), row_mut(stats_grad, 0)) };
    let (counts, sums) = router_stats.split_at(stats_grad.len());
    let tokens = counts.iter().sum::<f32>() / op.k as f32;
    let weight = op.weight.0 * scalars.loss_weight * scalars.extent.scored as f32 * counts.len() as f32;
    let factor = if tokens == 0.0 { 0.0 } else { weight / (tokens * tokens) };
    stats_grad.iter_mut().zip(counts).for_each(|(slope, count)| *slope = factor * count);
    loss[0] += stats_grad.iter().zip(sums).map(|(slope, sum)| slope * sum).sum::<f32>();
}
