//! Reverse-mode differentiation of a formula, into another formula.

use super::{Expr, Formula, Operation, Trace};

impl Formula {
    /// Writes the formula into another one, and returns every value. `stored` gives results that are known already.
    pub(super) fn replay<'a>(&self, inputs: &[Expr<'a>], stored: &[Expr<'a>]) -> Vec<Expr<'a>> {
        let mut values = inputs.to_vec();
        for (value, operation) in self.numbered() {
            let known = self.results.iter().zip(stored).find(|(result, _)| **result == value);
            values.push(match (known, operation) {
                (Some((_, stored)), _) => *stored,
                (None, Operation::Constant(constant)) => inputs[0].constant(constant.0.into()),
                (None, Operation::Unary(function, x)) => values[x].unary(function),
                (None, Operation::Binary(function, a, b)) => values[a].binary(function, values[b]),
            });
        }
        values
    }

    /// The gradient of each input that has one, given those of the first results.
    fn backward<'a>(&self, values: &[Expr<'a>], of_results: &[Expr<'a>]) -> Vec<Option<Expr<'a>>> {
        let mut gradients = vec![None; values.len()];
        let add = |sum: &mut Option<Expr<'a>>, term| *sum = Some(sum.map_or(term, |sum| sum + term));
        self.results.iter().zip(of_results).for_each(|(result, gradient)| add(&mut gradients[*result], *gradient));
        for (value, operation) in self.numbered().rev() {
            let (Some(dy), y) = (gradients[value], values[value]) else { continue };
            let terms = match operation {
                Operation::Constant(_) => Vec::new(),
                Operation::Unary(function, x) => Vec::from_iter(function.backward(dy, values[x], y)),
                Operation::Binary(function, a, b) => function.backward(dy, values[a], values[b], y).into(),
            };
            operation.operands().zip(terms).for_each(|(operand, term)| add(&mut gradients[operand], term));
        }
        gradients.truncate(self.inputs);
        gradients
    }

    /// For use in another formula: the results at `inputs`, and the first result's derivative by each input.
    pub fn with_derivatives<'a>(&self, inputs: &[Expr<'a>]) -> (Vec<Expr<'a>>, Vec<Option<Expr<'a>>>) {
        let values = self.replay(inputs, &[]);
        let derivatives = self.backward(&values, &[inputs[0].constant(1.0)]);
        (self.results.iter().map(|result| values[*result]).collect(), derivatives)
    }

    /// The formula of the gradients of those `wanted` inputs that have one.
    pub fn gradient(&self, wanted: &[usize]) -> Gradient {
        let (results, count) = (self.results.len(), 2 * self.results.len() + self.inputs);
        let trace = Trace::new(count);
        let known = Vec::from_iter((0..count).map(|value| trace.value(value)));
        let (of_results, forward) = known.split_at(results);
        let (inputs, stored) = forward.split_at(self.inputs);
        let all = self.backward(&self.replay(inputs, stored), of_results);
        let (of, gradients): (Vec<_>, Vec<_>) = wanted.iter().filter_map(|input| Some((*input, all[*input]?))).unzip();
        let whole = trace.finish(format!("{}_grad", self.name), &gradients);
        let reads = Vec::from_iter((0..count).filter(|input| whole.reads(*input)));
        Gradient { formula: whole.pruned(&reads), reads, of }
    }
}

pub struct Gradient {
    pub formula: Formula,
    /// What each of its inputs is, counting the results' gradients, then the inputs, then the results.
    pub reads: Vec<usize>,
    /// The input that each of its results is the gradient of.
    pub of: Vec<usize>,
}
