//! A layer: a list of steps, each of which changes the residual stream.

use ftc_ir::graph::Value;
use ftc_ir::op::Map;

use super::{Branch, Norm};
use crate::model::Builder;

/// How a branch meets the stream. The names are those of its norms.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Wiring {
    /// On what the branch reads.
    pub before: Option<&'static str>,
    /// On its result.
    pub after: Option<&'static str>,
    /// On the stream, once the result is added.
    pub on_sum: Option<&'static str>,
    /// Whether it reads the stream as the step before it did. If their norms have one name, they share that too.
    pub parallel: bool,
}

impl Wiring {
    pub fn pre_norm(name: &'static str) -> Self {
        Self { before: Some(name), ..Self::default() }
    }

    pub fn post_norm(name: &'static str) -> Self {
        Self { after: Some(name), ..Self::default() }
    }
}

pub(crate) enum Step {
    /// Adds the branch's result to the stream. The name is that of the sum.
    Add(&'static str, Wiring, Box<dyn Branch>),
    /// Puts the branch's result in place of the stream.
    Replace(Box<dyn Branch>),
}

impl Step {
    pub fn add(name: &'static str, wiring: Wiring, branch: impl Branch + 'static) -> Self {
        Self::Add(name, wiring, Box::new(branch))
    }

    pub fn replace(branch: impl Branch + 'static) -> Self {
        Self::Replace(Box::new(branch))
    }
}

/// What all the steps of a model share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Residual {
    pub norm: Norm,
    /// The dropout rate on each branch's result, if the family has one.
    pub dropout: Option<f64>,
    /// On each branch's result.
    pub factor: f64,
}

impl Residual {
    pub fn build(self, b: &mut dyn Builder, steps: &[Step], mut stream: Value) -> Value {
        let normed = |b: &mut dyn Builder, name: Option<&str>, x| name.map_or(x, |name| self.norm.build(b, name, x));
        // The stream as the last branch found it, the norm that it read that through, and what that gave.
        let (mut read, mut last_norm, mut input) = (stream, None, stream);
        for step in steps {
            stream = match step {
                Step::Replace(branch) => branch.build(b, stream),
                Step::Add(name, wiring, branch) => {
                    if !wiring.parallel {
                        read = stream;
                    }
                    if !wiring.parallel || wiring.before != last_norm {
                        (last_norm, input) = (wiring.before, normed(b, wiring.before, read));
                    }
                    let change = branch.build(b, input);
                    let change = normed(b, wiring.after, change);
                    let change = b.dropped(&format!("{name}.dropped"), change, self.dropout);
                    let change = b.scaled(&format!("{name}.scaled"), change, self.factor);
                    let sum = b.emit(name, Map::add(), &[stream, change]);
                    normed(b, wiring.on_sum, sum)
                }
            };
        }
        stream
    }
}
