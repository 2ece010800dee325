//! One optimizer step.

use ftc_ir::Scalars;
use ftc_ir::op::Update;

use crate::Matrix;

/// `x` gives an operand by its number.
pub(crate) fn update(op: Update, x: impl Fn(usize) -> Matrix, scalars: Scalars) -> Vec<Matrix> {
    let (operands, formula) = (Vec::from_iter((0..op.states()).map(x)), op.optimizer.formula());
    let (len, [first, second]) = (operands[0].cols(), op.optimizer.bias_corrections(scalars.step));
    let step = |i: usize| {
        let [master, gradient, mean, variance] = [0, 1, 2, 3].map(|at| operands.get(at).map_or(0.0, |x| x[(0, i)]));
        let gradient = gradient * f64::from(scalars.gradient_scale);
        let (rate, decays) = (scalars.learning_rate.into(), f64::from(scalars.shard * len + i < op.decay_end));
        Vec::from_iter(formula.evaluate(&[master, mean, variance, gradient, rate, decays, first, second]))
    };
    let stepped = Vec::from_iter((0..len).map(step));
    let state = |number: usize| Matrix::from_fn(1, len, |_, i| stepped[i][number]);
    let moments = (1..op.states() - 1).map(state);
    [state(0), Matrix::zeros(1, len)].into_iter().chain(moments).chain(op.working.map(|_| state(0))).collect()
}
