//! Gives each source its `weight` in an epoch.

use ftc_ir::{Diagnostic, Result, units};

use super::split::Stored;

const MOST_SEQUENCES: f64 = 1e8;

/// `sources` has each one's training records and its weight. A whole weight repeats them, and a fraction takes those
/// whose tokens hash lowest, so that it is the same sample in every epoch and on every machine.
pub fn weighted(sources: &[(Vec<Stored>, f64)]) -> Result<Vec<Stored>> {
    let total: f64 = sources.iter().map(|(stored, weight)| stored.len() as f64 * weight).sum();
    if total > MOST_SEQUENCES && sources.iter().any(|(_, weight)| *weight > 1.0) {
        let cause = format!("with these weights an epoch has over {} sequences", units::count(MOST_SEQUENCES as usize));
        return Err(Diagnostic::new(cause, "lower them all, and train for more epochs").in_field("data.source"));
    }
    let (mut epoch, mut number) = (Vec::new(), 0);
    for (stored, weight) in sources {
        let records = Vec::from_iter(stored.chunk_by(|left, right| left.header.record == right.header.record));
        let wanted = ((records.len() as f64 * weight).round() as usize).max(1);
        let mut sample = Vec::from_iter(0..records.len());
        sample.sort_by_key(|at| records[*at][0].header.content);
        sample.truncate(wanted.checked_rem(records.len()).unwrap_or(0));
        sample.sort_unstable();
        let rounds = wanted.checked_div(records.len()).unwrap_or(0);
        for at in (0..rounds).flat_map(|_| 0..records.len()).chain(sample) {
            let start = epoch.len();
            epoch.extend_from_slice(records[at]);
            epoch[start..].iter_mut().for_each(|copy| copy.header.record = number);
            number += 1;
        }
    }
    Ok(epoch)
}
