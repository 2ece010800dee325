//! The one text form of plans, for `ftc explain`, snapshots and the verifier's errors.
//!
//! `{}` collapses whatever repeats with the layer number, so a deep model takes no more lines than a shallow one, and
//! leaves out addresses. `{:#}` prints everything. Neither shows a path or a fingerprint, and both take any plan,
//! however broken.

mod body;
mod layout;
mod program;
mod repeats;
mod tables;

use std::fmt;

pub use body::instruction;
pub use program::command;
pub use tables::keeping;

use crate::units::{count, plural};
use crate::{Extent, Plan};

/// `2,048 tokens, 2,047 scored`.
pub fn extent(Extent { tokens, scored }: Extent) -> String {
    format!("{}, {} scored", plural(tokens, "token"), count(scored))
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let full = f.alternate();
        let mut sections = vec![tables::target(self), tables::decisions(self), tables::units(self, full)];
        sections.push(tables::memory(self));
        sections.extend(full.then(|| tables::buffers(self)));
        sections.extend(body::sections(&self.bodies, full));
        sections.extend(self.programs.named().map(|(name, program)| program::section(self, name, program, full)));
        sections.push(tables::glossary(self));
        let sections: Vec<_> = sections.into_iter().filter(|section| !section.is_empty()).collect();
        f.write_str(&sections.join("\n"))
    }
}
