//! A formula applied to each element, and the sum that the gradient of a broadcast is.

use serde::{Deserialize, Serialize};

use super::typing::{exactly, float, require};
use super::{Definition, Effect, Op, Position, Sum, Tape, Typing, settings, text};
use crate::formula::{Formula, Gradient};
use crate::{DType, Rows, Type};

/// The operands are the formula's inputs. They have the type of the results, or are one row of it for every row.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Map(pub Formula);

settings! {
    /// `(sum, dy) -> sum + dy` in f32. A sum of one row takes every row of `dy`.
    pub struct Accumulate;
}

text! {
    Map: |op| op.0.name;
    Accumulate: |_| "accumulate";
}

impl From<Formula> for Op {
    fn from(formula: Formula) -> Self {
        Map(formula).into()
    }
}

impl Map {
    pub fn add() -> Self {
        Self(Formula::new("add", |[a, b]| [a + b]))
    }

    pub fn scale(factor: f64) -> Self {
        Self(Formula::new(format!("scale<{}>", factor as f32), |[x]| [factor * x]))
    }
}

fn is_row_of(row: Type, whole: Type) -> bool {
    row == Type { rows: Rows::Fixed(1), ..whole }
}

impl Definition for Map {
    fn infer(&self, inputs: &[Type]) -> Typing {
        self.0.check()?;
        require(inputs.len() == self.0.inputs, "has the wrong number of operands")?;
        let result = *inputs.iter().find(|input| input.rows != Rows::Fixed(1)).unwrap_or(&inputs[0]);
        match inputs.iter().find(|input| **input != result && !is_row_of(**input, result)) {
            Some(input) => Err(format!("an operand is {input}, not {result} or a row of that")),
            None => Ok(vec![float("an operand", result)?; self.0.results.len()]),
        }
    }

    fn is_elementwise(&self) -> bool {
        true
    }

    fn is_tokenwise(&self, _inputs: &[Type]) -> bool {
        true
    }

    fn takes_view(&self, _at: Position) -> bool {
        true
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let (inputs, first, outputs) = (tape.inputs(), tape.output(), 0..self.0.results.len());
        let mut known = Vec::from_iter(outputs.clone().map(|output| tape.grad_of_output(output)));
        known.extend(inputs.iter().copied().chain(outputs.map(|output| first.sibling(output, first.ty))));
        let deliver = |tape: &mut dyn Tape, input: usize, gradient| match inputs[input].ty == first.ty {
            true => tape.send(input, gradient),
            false => tape.accumulate(input, Accumulate, &[gradient]),
        };

        let mut computed = Vec::new();
        for input in 0..inputs.len() {
            let Gradient { formula, reads, of } = self.0.gradient(&[input]);
            match (of.is_empty() || !tape.wants(input), formula.operations.is_empty()) {
                (true, _) => tape.detach(input),
                // As for a term of a sum, which takes the result's own gradient.
                (false, true) => deliver(tape, input, known[reads[0]]),
                (false, false) => computed.push(input),
            }
        }
        if !computed.is_empty() {
            let Gradient { formula, reads, of } = self.0.gradient(&computed);
            let gradients = tape.emit(formula.into(), &Vec::from_iter(reads.iter().map(|read| known[*read])));
            for (output, input) in of.into_iter().enumerate() {
                deliver(tape, input, gradients.sibling(output, first.ty));
            }
        }
        Some(())
    }
}

impl Definition for Accumulate {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [sum, dy] = exactly(inputs)?;
        let wide = float("dy", dy)?.with_dtype(DType::F32);
        let fits = is_row_of(sum, wide) || (sum == wide && matches!(sum.rows, Rows::Fixed(_)));
        if fits { Ok(vec![sum]) } else { Err(format!("the sum is {sum}, which cannot take {dy}")) }
    }

    fn is_tokenwise(&self, _inputs: &[Type]) -> bool {
        true
    }

    fn effect(&self, _output: usize) -> Effect {
        Effect::Add(0, Sum::Gradient)
    }

    fn keeps_f32(&self, input: usize) -> bool {
        input == 0
    }
}
