//! The choice of each reply's next token.

use ftc_ir::DType;
use ftc_ir::op::Sample;

use crate::view::View;
use crate::workers::Workers;

pub unsafe fn sample(workers: &mut Workers, logits: View, draws: View, workspace: *mut u8, tokens: View) {
    let (weights, choose) =
        (View::dense(workspace, DType::F32, logits.rows, logits.cols), workers.kernels.f32.softmax.sample);
    // SAFETY: the operands are f32, and this row of the workspace and of the result is the task's alone.
    workers.run(logits.rows, &|row, _| unsafe {
        let weights = std::slice::from_raw_parts_mut(weights.row(row), weights.cols);
        let token = choose(logits.cut_row(row).elements(), *draws.row::<f32>(row).cast(), weights);
        *tokens.row(row) = token.map_or(Sample::NO_TOKEN, |token| token as u32);
    });
}
