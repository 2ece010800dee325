//! One optimizer step.

use ftc_ir::Scalars;
use ftc_ir::op::Update;

use crate::Matrix;

/// `x` gives an operand by its number.
pub(crate) fn update(op: Update, x: impl Fn(usize) -> Matrix, scalars: Scalars) -> Vec<Matrix> {
    let rate = f64::from(scalars.learning_rate);
    let (masters, gradient) = (x(0), x(1).map(|gradient| gradient * f64::from(scalars.gradient_scale)));
    let len = masters.cols();
    let (masters, moments) = match op.adamw {
        None => (masters.zip(&gradient, |master, gradient| master - rate * gradient), vec![]),
        Some(adamw) => {
            let (beta1, beta2, step) = (adamw.beta1.0, adamw.beta2.0, scalars.step as f64);
            let first = x(2).zip(&gradient, |moment, gradient| beta1 * moment + (1.0 - beta1) * gradient);
            let second = x(3).zip(&gradient, |moment, gradient| beta2 * moment + (1.0 - beta2) * gradient * gradient);
            let masters = Matrix::from_fn(1, len, |_, i| {
                let decay = if scalars.shard * len + i < adamw.decay_end { adamw.weight_decay.0 } else { 0.0 };
                let mean = first[(0, i)] / (1.0 - beta1.powf(step));
                let mean_square = second[(0, i)] / (1.0 - beta2.powf(step));
                masters[(0, i)] * (1.0 - rate * decay) - rate * mean / (mean_square.sqrt() + adamw.eps.0)
            });
            (masters, vec![first, second])
        }
    };
    let working = op.working.map(|_| masters.clone());
    [masters, Matrix::zeros(1, len)].into_iter().chain(moments).chain(working).collect()
}
