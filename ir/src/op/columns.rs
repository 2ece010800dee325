//! Parting a matrix's columns, and putting them together.

use serde::{Deserialize, Serialize};

use super::typing::{exactly, expect, float, require};
use super::{Definition, Position, Tape, Typing, text};
use crate::Type;

/// `(x) -> (parts…)`. A row is dealt out in rounds, in each of which every part takes its next `widths[part]` columns.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Split {
    pub widths: Vec<usize>,
}

/// `(parts…) -> x`, the inverse of the split.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Join(pub Split);

text! {
    Split: |op| format!("split<{}>", op.widths.iter().map(usize::to_string).collect::<Vec<_>>().join(", "));
    Join: |_| "join";
}

impl Split {
    /// The columns dealt in one round.
    pub fn round(&self) -> usize {
        self.widths.iter().fold(0, |sum, width| sum.saturating_add(*width))
    }

    /// Each part's first column in a round, and its width.
    pub fn places(&self) -> impl Iterator<Item = (usize, usize)> {
        self.widths.iter().scan(0, |end, &width| Some((std::mem::replace(end, *end + width), width)))
    }
}

impl Definition for Split {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [x] = exactly(inputs)?;
        require(!self.widths.is_empty() && !self.widths.contains(&0), "a part is empty")?;
        require(float("the operand", x)?.cols.is_multiple_of(self.round()), "a row is not a whole number of rounds")?;
        Ok(self.widths.iter().map(|width| Type { cols: x.cols / self.round() * width, ..x }).collect())
    }

    fn is_tokenwise(&self, _inputs: &[Type]) -> bool {
        true
    }

    fn takes_view(&self, _at: Position) -> bool {
        true
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let parts: Vec<_> = (0..self.widths.len()).map(|part| tape.grad_of_output(part)).collect();
        tape.derive(0, Join(self.clone()), &parts);
        Some(())
    }
}

impl Definition for Join {
    fn infer(&self, inputs: &[Type]) -> Typing {
        require(inputs.len() == self.0.widths.len(), "has the wrong number of operands")?;
        let cols = inputs.iter().fold(0, |sum: usize, part| sum.saturating_add(part.cols));
        let whole = Type { cols, ..*inputs.first().ok_or("has no operands")? };
        let parts = self.0.infer(&[whole])?;
        inputs.iter().zip(parts).try_for_each(|(found, wanted)| expect("a part", *found, wanted))?;
        Ok(vec![whole])
    }

    fn is_tokenwise(&self, _inputs: &[Type]) -> bool {
        true
    }

    fn takes_view(&self, _at: Position) -> bool {
        true
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let parts = tape.emit(self.0.clone().into(), &[tape.grad_output()]);
        for (part, input) in tape.inputs().into_iter().enumerate() {
            tape.send(part, parts.sibling(part, input.ty));
        }
        Some(())
    }
}
