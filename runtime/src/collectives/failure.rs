//! From the failures of several ranks to the one diagnostic that the user reads.

use std::fmt::Display;
use std::time::Duration;

use ftc_ir::{Diagnostic, units};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// The rank whose own error this is, or `None` where the diagnostic names who is at fault.
    pub rank: Option<usize>,
    pub diagnostic: Diagnostic,
}

impl From<Diagnostic> for Failure {
    fn from(diagnostic: Diagnostic) -> Self {
        Self { rank: None, diagnostic }
    }
}

/// The first failure, naming the ranks that met it unless all `ranks` did.
pub fn verdict(failures: &[Failure], ranks: usize) -> Option<Diagnostic> {
    let first = &failures.first()?.diagnostic;
    let alike = failures.iter().filter(|failure| failure.diagnostic == *first);
    let mut culprits: Vec<_> = alike.filter_map(|failure| failure.rank).collect();
    culprits.sort_unstable();
    if culprits.is_empty() || culprits.len() == ranks {
        return Some(first.clone());
    }
    Some(first.clone().within(format!("{} failed", name_ranks(culprits))))
}

/// `rank 1`, `ranks 1 and 3`, `ranks 0, 1, 2 and 5 more`.
pub fn name_ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    const NAMED: usize = 4;
    let mut names: Vec<_> = ranks.into_iter().map(|rank| rank.to_string()).collect();
    if names.len() > NAMED {
        let more = names.drain(NAMED - 1..).count();
        names.push(format!("{more} more"));
    }
    match names.as_slice() {
        [others @ .., last] if !others.is_empty() => format!("ranks {} and {last}", others.join(", ")),
        _ => format!("rank {}", names.concat()),
    }
}

pub fn stall(who: &str, waited: Duration, what: impl Display) -> Diagnostic {
    Diagnostic::new(
        format!("{who} stalled: the others waited {} at {what}", units::duration(waited.as_secs_f64())),
        "check that machine's load, memory, disk and network, then continue with `ftc run --resume`",
    )
}
