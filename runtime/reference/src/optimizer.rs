//! One optimizer step.

use ftc_ir::Scalars;
use ftc_ir::op::{MomentFormat, Update};

use crate::moments::{self, Moment};
use crate::{Array, Matrix};

fn row<T: Copy + Into<f64>>(values: &[T]) -> Matrix {
    Matrix::from_fn(1, values.len(), |_, i| values[i].into())
}

pub(crate) fn square_sum(sum: &Matrix, x: &Matrix) -> Matrix {
    let total: f64 = sum.values().iter().copied().chain(x.values().iter().map(|x| x * x)).sum();
    let rounded = f64::from(total as f32);
    row(&[rounded, total - rounded])
}

pub(crate) fn update(op: Update, inputs: &[&Array], scalars: Scalars) -> Vec<Matrix> {
    let coded = |moment: usize| (op.moments == MomentFormat::EightBit).then(|| Moment::BOTH[moment]);
    let operand = |number: usize| match number.checked_sub(2).and_then(coded) {
        Some(moment) => row(&moments::decoded(moment, inputs[number].bytes())),
        None => inputs[number].matrix(),
    };
    let (operands, formula) = (Vec::from_iter((0..op.states()).map(operand)), op.optimizer.formula());
    let (len, [first, second]) = (operands[0].cols(), op.optimizer.bias_corrections(scalars.step));
    let step = |i: usize| {
        let [master, gradient, mean, variance] = [0, 1, 2, 3].map(|at| operands.get(at).map_or(0.0, |x| x[(0, i)]));
        let gradient = gradient * if op.optimizer.scales_gradient() { scalars.gradient_scale.into() } else { 1.0 };
        let (rate, decays) = (scalars.learning_rate.into(), f64::from(scalars.shard * len + i < op.decay_end));
        Vec::from_iter(formula.evaluate(&[master, mean, variance, gradient, rate, decays, first, second]))
    };
    let stepped = Vec::from_iter((0..len).map(step));
    let state = |number: usize| Matrix::from_fn(1, len, |_, i| stepped[i][number]);
    let stored = |number: usize| match coded(number - 1) {
        Some(moment) => {
            row(&moments::encoded(moment, &Vec::from_iter(stepped.iter().map(|it| it[number] as f32)), scalars.step))
        }
        None => state(number),
    };
    let moments = (1..op.states() - 1).map(stored);
    [state(0), Matrix::zeros(1, len)].into_iter().chain(moments).chain(op.working.map(|_| state(0))).collect()
}
