//! Keeps what is evaluated apart from what is trained on.

use std::collections::{HashMap, HashSet};

use ftc_ir::{Diagnostic, Result, units};

use super::store::Header;

/// Records, and the parts of split texts: what can go to either side on its own.
fn units(headers: &[Header]) -> impl Iterator<Item = &[Header]> + Clone {
    headers.chunk_by(|left, right| (left.record, left.content) == (right.record, right.content))
}

/// The contents to hold out: `share` of the records, as nearly as whole sets of copies allow. They are those whose
/// first copies' numbers hash lowest with `seed`.
pub fn draw(headers: &[Header], share: f64, seed: u64) -> Result<HashSet<u64>> {
    let mut copies = HashMap::<u64, (u64, usize)>::new();
    (0..).zip(units(headers)).for_each(|(number, unit)| copies.entry(unit[0].content).or_insert((number, 0)).1 += 1);
    let (records, distinct) = (units(headers).count(), copies.len());
    let wanted = (records as f64 * share).round() as usize;
    if wanted == 0 || wanted >= records || distinct < 2 {
        let side = if wanted < records { "evaluate" } else { "train on" };
        let alike = if distinct == 1 && records > 1 { ", which are all alike," } else { "" };
        return Err(Diagnostic::new(
            format!("a share of {share} of {}{alike} leaves none to {side}", units::plural(records, "record")),
            "change `data.eval_fraction`, or name a file of evaluation records as `data.eval_source`",
        )
        .in_field("data.eval_fraction"));
    }
    let mut order = Vec::from_iter(copies);
    order.sort_by_cached_key(|(_, (first, _))| {
        let hash = blake3::hash(bytemuck::cast_slice(&[seed, *first]));
        (bytemuck::pod_read_unaligned::<u64>(&hash.as_bytes()[..8]), *first)
    });
    let (mut drawn, mut count) = (HashSet::new(), 0);
    for &(content, (_, copies)) in &order {
        if (count + copies).abs_diff(wanted) < count.abs_diff(wanted) && drawn.len() + 1 < distinct {
            drawn.insert(content);
            count += copies;
        }
    }
    // Every set of copies is far larger than the share.
    if drawn.is_empty() {
        drawn.extend(order.iter().min_by_key(|(_, (_, copies))| *copies).map(|(content, _)| *content));
    }
    Ok(drawn)
}

/// A warning, if evaluation records have copies among the training records.
pub fn leak(train: &[Header], eval: &[Header]) -> Option<Diagnostic> {
    let held_out = HashSet::<u64>::from_iter(eval.iter().map(|header| header.content));
    let leaked = HashSet::<u64>::from_iter(train.iter().map(|it| it.content).filter(|it| held_out.contains(it)));
    let count = units(eval).filter(|unit| leaked.contains(&unit[0].content)).count();
    let cause = format!("{} also among the training records", units::plural(count, "evaluation record"));
    let remedy =
        "the evaluation loss flatters the model: remove the copies, or hold records out with `data.eval_fraction`";
    (count > 0).then(|| Diagnostic::new(cause, remedy).in_field("data.eval_source"))
}
