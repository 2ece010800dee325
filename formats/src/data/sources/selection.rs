//! What `data.split` says: splits joined by `+`, each with an optional range of records.

use std::ops::Range;

use ftc_ir::{Diagnostic, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slice([Option<Bound>; 2]);

/// From the end if it is negative.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Bound {
    Records(i64),
    Percent(i64),
}

pub fn parse(selection: &str) -> Result<Vec<(&str, Slice)>> {
    selection.split('+').map(|term| parse_term(term.trim())).collect::<Option<_>>().ok_or_else(|| {
        Diagnostic::new(
            format!("`{selection}` is not a split"),
            "write a name, as in `train`; a part of one, as in `train[:1000]` or `train[90%:]`; or several, as in `a+b`",
        )
    })
}

fn parse_term(term: &str) -> Option<(&str, Slice)> {
    let bound = |text: &str| match (text.trim(), text.trim().strip_suffix('%')) {
        ("", _) => Some(None),
        (_, Some(share)) => {
            share.parse().ok().filter(|share| (-100..=100).contains(share)).map(Bound::Percent).map(Some)
        }
        (count, None) => count.replace('_', "").parse().ok().map(Bound::Records).map(Some),
    };
    let (name, slice) = match term.split_once('[') {
        None => (term, Slice::default()),
        Some((name, range)) => {
            let (from, to) = range.strip_suffix(']')?.split_once(':')?;
            (name, Slice([bound(from)?, bound(to)?]))
        }
    };
    (!name.is_empty()).then_some((name, slice))
}

impl Slice {
    /// How many records it takes to reach its end, if that does not depend on their count.
    pub const fn end(self) -> Option<usize> {
        match self.0 {
            [None | Some(Bound::Records(0..)), Some(Bound::Records(end @ 0..))] => Some(end as usize),
            _ => None,
        }
    }

    /// The numbers of the records, from 0. It asks for their `count` only if a bound depends on that.
    pub fn range(self, count: impl FnOnce() -> Result<usize>) -> Result<Range<usize>> {
        let is_absolute = self.0.iter().flatten().all(|bound| matches!(bound, Bound::Records(0..)));
        let count = if is_absolute { usize::MAX } else { count()? };
        let position = |bound| {
            let records = match bound {
                Bound::Records(records) => records,
                // As Python rounds, so that both take the same records.
                Bound::Percent(share) => (share as f64 * count as f64 / 100.0).round_ties_even() as i64,
            };
            let distance = records.unsigned_abs() as usize;
            if records < 0 { count.saturating_sub(distance) } else { distance.min(count) }
        };
        Ok(self.0[0].map_or(0, position)..self.0[1].map_or(count, position))
    }
}
