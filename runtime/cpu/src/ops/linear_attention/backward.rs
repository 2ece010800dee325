//! The gradients, from the last chunk to the first. A task takes a key head, whose gradients sum over its value heads.

use std::ops::Range;

use ftc_ir::DType;
use ftc_ir::op::LinearAttention;

use super::{CHUNK, Operands};
use crate::Launch;
use crate::algebra::{Algebra, Matrix};
use crate::view::{View, piece};
use crate::workers::Workers;

struct Backward {
    operands: Operands,
    dy: View,
    checkpoints: View,
    /// The gradient of each state in `checkpoints`.
    dstates: View,
    dv: View,
    dlog_decay: View,
    dbeta: View,
}

pub unsafe fn backward(workers: &mut Workers, op: LinearAttention, launch: &Launch) {
    let [dy, checkpoints, operands @ ..] = std::array::from_fn::<_, 8, _>(|input| View::from(&launch.inputs[input]));
    let [dq, dk, dv, dlog_decay, dbeta] = std::array::from_fn(|output| View::from(&launch.outputs[output]));
    let (operands, dstates) =
        (Operands::new(op, operands), View::dense(launch.workspace, DType::F32, dy.rows, checkpoints.cols));
    let (task, kernels) = (Backward { operands, dy, checkpoints, dstates, dv, dlog_decay, dbeta }, workers.kernels);
    // SAFETY: the views are the op's, and a task has its own scratch memory and its own heads' columns of what it writes.
    workers.run(op.key_heads, &|key_head, scratch| unsafe {
        for tokens in (0..dy.rows.div_ceil(CHUNK)).rev().map(|chunk| piece(dy.rows, CHUNK, chunk)) {
            let (mut algebra, len) = (Algebra::new(kernels, scratch.clone()), tokens.len());
            let [both, scores] = operands.queries_and_keys(&algebra, &tokens, key_head);
            let [mut dboth, mut dscores] = [op.key_size, len].map(|cols| algebra.zeros(2 * len, cols));
            for head in piece(op.value_heads, op.group(), key_head) {
                algebra
                    .scope(|algebra| task.head(algebra, &tokens, head, [&both, &scores], [&mut dboth, &mut dscores]));
            }
            algebra.add_product(&mut dboth, 0, dscores.rows(operands.readers(len)), both.rows(len..2 * len));
            algebra.add_product(
                &mut dboth,
                len,
                dscores.rows(operands.readers(len)).t(),
                both.rows(operands.readers(len)),
            );
            dboth.scale_rows(|row| op.scales()[row / len] as f32);
            for (rows, result) in [(0..len, dq), (len..2 * len, dk)] {
                dboth.rows(rows).store(result.cut(tokens.clone(), piece(result.cols, op.key_size, key_head)));
            }
        }
    });
}

impl Backward {
    /// A head's state, or its gradient, from the checkpoint of the chunk that starts at `first`, if there is one.
    unsafe fn state<'a>(&self, algebra: &Algebra<'a>, of: View, first: Option<usize>, head: usize) -> Matrix<'a> {
        let mut state = algebra.zeros(self.operands.op.key_size, self.operands.op.value_size);
        for (rows, band) in first.into_iter().flat_map(|first| self.operands.bands(of, first, head)) {
            // SAFETY: the forward op wrote the checkpoints, and this task the gradient, for the chunk after.
            unsafe { state.load(rows.start, band) }
        }
        state
    }

    /// One value head's part: it adds to the gradients of the scaled queries and keys, and of their products.
    unsafe fn head(
        &self,
        algebra: &Algebra,
        tokens: &Range<usize>,
        head: usize,
        [both, scores]: [&Matrix; 2],
        [dboth, dscores]: [&mut Matrix; 2],
    ) {
        let (operands, len, previous) = (self.operands, tokens.len(), tokens.start.checked_sub(CHUNK));
        let (keys, own) = (both.rows(len..2 * len), |of| operands.values(of, tokens, head));
        // SAFETY: the views are the op's, and the caller lends this head's columns of what is written.
        unsafe {
            let chunk = operands.chunk(algebra, tokens, head, scores);
            let (to_end, whole_decay) = (chunk.decays.row(len - 1), chunk.from_start[len - 1]);
            let state = self.state(algebra, self.checkpoints, previous, head);
            let mut dstate =
                self.state(algebra, self.dstates, (tokens.end < self.dy.rows).then_some(tokens.start), head);
            let (delta_rule, readers) = (operands.op.delta_rule, || operands.readers(len));
            let recalled = algebra.product(both.rows(len..readers().end), state.all());
            let [errors, changes] = operands.changes(algebra, &chunk, own(operands.v), (&recalled, 0));

            // The gradients of `Y` above those of `beta · errors`, which then become those of `Q S` and of `K S`.
            let mut dread = algebra.zeros(2 * len, operands.op.value_size);
            dread.load(0, own(self.dy));
            let mut dchanges = algebra.product(keys, dstate.all());
            dchanges.scale_rows(|row| to_end[row]);
            algebra.add_product(&mut dchanges, 0, chunk.attention.all().t(), dread.rows(0..len));
            match delta_rule {
                true => algebra.add_product(&mut dread, len, chunk.inverse.all().t(), dchanges.all()),
                false => (0..len).for_each(|i| dread.row_mut(len + i).copy_from_slice(dchanges.row(i))),
            }
            let against_changes = algebra.product(dread.rows(readers()), changes.all().t());
            let mut dbeta = [0.0; CHUNK];
            dread.rows(len..2 * len).dots(errors.all(), &mut dbeta);
            dread.scale_rows(|row| if row < len { 1.0 } else { chunk.beta[row - len] });
            dread.rows(len..2 * len).store(own(self.dv));
            dread.scale_rows(|row| if row < len { chunk.from_start[row] } else { -chunk.from_start[row - len] });

            // Each product's gradient times the product is the gradient of the logarithm of the decay in it.
            let through_state = algebra.product(dread.rows(readers()), state.all().t());
            let mut into_state = algebra.product(changes.all(), dstate.all().t());
            into_state.scale_rows(|row| to_end[row]);
            let (mut of_start, mut of_end, mut of_whole) =
                ([0.0; 2 * CHUNK], [0.0; CHUNK], [0.0; LinearAttention::MAX_HEAD_SIZE]);
            through_state.all().dots(both.rows(readers()), &mut of_start);
            into_state.all().dots(keys, &mut of_end);
            dstate.all().dots(state.all(), &mut of_whole);

            // A token's decay is in every `D[i][j]` with `j` before it and `i` not. No term is added and taken off again.
            let mut dlog_decay = [whole_decay * of_whole.iter().sum::<f32>(); CHUNK];
            for i in 0..len {
                let (decays, mut before) = (chunk.decays.row(i), of_start[i] + of_start[len + i]);
                for j in 0..=i {
                    let dattention = against_changes.row(i)[j];
                    dscores.row_mut(i)[j] += dattention * decays[j];
                    dlog_decay[j] += before;
                    before += dattention * chunk.attention.row(i)[j];
                    if delta_rule && j < i {
                        let doverlap = -against_changes.row(len + i)[j];
                        dscores.row_mut(len + i)[j] += doverlap * chunk.beta[i] * decays[j];
                        dbeta[i] += doverlap * decays[j] * scores.row(len + i)[j];
                        before += doverlap * chunk.overlap.row(i)[j];
                    }
                }
                dlog_decay[i + 1..].iter_mut().for_each(|later| *later += of_end[i]);
                dboth.add_to_row(len + i, 1.0, into_state.row(i));
            }
            readers().for_each(|row| dboth.add_to_row(row, 1.0, through_state.row(row)));
            for (gradient, result) in [(dlog_decay, self.dlog_decay), (dbeta, self.dbeta)] {
                let mut column = algebra.zeros(len, 1);
                (0..len).for_each(|i| column.row_mut(i)[0] = gradient[i]);
                column.all().store(result.cut(tokens.clone(), head..head + 1));
            }

            if let Some(previous) = previous {
                dstate.scale_rows(|_| whole_decay);
                algebra.add_product(&mut dstate, 0, both.rows(readers()).t(), dread.rows(readers()));
                operands.bands(self.dstates, previous, head).for_each(|(rows, band)| dstate.rows(rows).store(band));
            }
        }
    }
}
