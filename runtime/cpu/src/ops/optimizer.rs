//! The gradient's norm and the optimizer step.

use ftc_ir::DType;
use ftc_ir::op::Update;

use crate::Launch;
use crate::leaf::{Moments, Step};
use crate::team::Team;
use crate::view::{View, piece};

pub unsafe fn square_sum(team: &mut Team, x: View, sum: View) {
    const PARTS: usize = 256;
    // The parts depend on the length alone, so the total does not depend on the threads.
    let size = x.cols.div_ceil(PARTS).max(1).next_multiple_of(8192);
    let (dots, mut parts) = (team.kernels.f32.typed.dots, [0.0; PARTS]);
    let squares = View::column_of(&mut parts);
    team.run(x.cols.div_ceil(size), &|part, _| {
        let x = x.cut_cols(piece(x.cols, size, part));
        // SAFETY: the operand is an f32 row, and the part's square is this task's alone.
        unsafe { dots(x, x, squares.cut_row(part)) }
    });
    let total: f64 = parts.into_iter().map(f64::from).sum();
    // SAFETY: the sum is one f32.
    unsafe { *sum.row::<f32>(0) = (f64::from(*sum.row::<f32>(0)) + total) as f32 }
}

pub unsafe fn update(team: &mut Team, op: Update, launch: &Launch) {
    let (scalars, output) = (launch.scalars, |index: usize| View::from(&launch.outputs[index]));
    let (masters, gradient) = (output(0), output(1));
    let working = op.working.map(|_| output(op.states()));
    let (rate, len) = (f64::from(scalars.learning_rate), masters.cols);
    let mut steady = Step { gradient_scale: scalars.gradient_scale, decay: 0.0, rate: scalars.learning_rate };
    let (mut decay, mut decay_end, mut moments) = (0.0, 0, None);
    if let Some(adamw) = op.adamw {
        let betas = [adamw.beta1.0, adamw.beta2.0];
        let [first_bias, second_bias] = betas.map(|beta| 1.0 - beta.powf(scalars.step as f64));
        steady.rate = (rate / first_bias) as f32;
        decay = (rate * adamw.weight_decay.0) as f32;
        decay_end = adamw.decay_end.saturating_sub(scalars.shard.saturating_mul(len));
        let correction = second_bias.sqrt().recip() as f32;
        moments = Some(Moments { first: output(2), second: output(3), betas, correction, eps: adamw.eps.0 as f32 });
    }
    let update = team.kernels.of(op.working.unwrap_or(DType::F32)).exact.update;
    team.split_cols(masters, &|cols| {
        let middle = decay_end.clamp(cols.start, cols.end);
        for (cols, step) in [(cols.start..middle, &Step { decay, ..steady }), (middle..cols.end, &steady)] {
            let cut = |view: View| view.cut_cols(cols.clone());
            let moments =
                moments.as_ref().map(|all| Moments { first: cut(all.first), second: cut(all.second), ..*all });
            // SAFETY: all are rows of one length, of which these columns are this task's alone.
            unsafe { update(step, cut(masters), cut(gradient), moments.as_ref(), working.map(cut)) }
        }
    });
}
