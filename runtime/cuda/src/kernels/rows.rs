//! Launches of `rows.cu`.

use ftc_ir::op::{Dropout, Embed, Rope, Split};

use super::operands::{OpOperands, Sweep, Tensor, arguments};
use super::{Argument, Base, Step};

pub(super) fn dropout(operands: &OpOperands, op: Dropout) -> Step {
    let (x, mask, out) = (operands.inputs[0], operands.mask(Some(op), operands.inputs.get(1)), operands.outputs[0]);
    Sweep::by_rows(x).launch("dropout", arguments![x.rows, x.cols, mask, x, out], operands.bytes())
}

pub(super) fn gather(operands: &OpOperands, first: usize) -> Step {
    let (table, ids, out) = (operands.inputs[0].window(first, usize::MAX), operands.inputs[1], operands.outputs[0]);
    let arguments = arguments![out.rows, out.cols, table.rows, table, ids, out, Base::Scalars];
    Sweep::by_rows(out).launch("gather_rows", arguments, 2 * out.bytes())
}

pub(super) fn scatter(operands: &OpOperands) -> Step {
    let (x, picks, out) = (operands.inputs[0], operands.inputs[1], operands.outputs[0]);
    // Block `i` also checks pick `i`.
    let sweep = Sweep { blocks: [out.rows.room.max(x.rows.room), 1], ..Sweep::by_rows(out) };
    sweep.launch("scatter_rows", arguments![out.rows, out.cols, x.rows, x, picks, out, Base::Scalars], operands.bytes())
}

pub(super) fn embed_grad(operands: &OpOperands, op: Embed) -> Step {
    let (dy, ids, sum) = (operands.inputs[1], operands.inputs[2], operands.outputs[0].window(op.first, usize::MAX));
    let arguments =
        arguments![dy.rows, dy.cols, sum.rows.room, op.padding.unwrap_or(u32::MAX), dy, ids, sum, Base::Scalars];
    Sweep::by_rows(dy).launch("embed_grad", arguments, dy.bytes() + 2 * dy.elements() * sum.dtype.size())
}

pub(super) fn rope(operands: &OpOperands, op: Rope) -> Step {
    let (x, angles, positions, out) = (operands.inputs[0], operands.inputs[1], operands.inputs[2], operands.outputs[0]);
    let (pairs, longest, sign) = (angles.cols / 2, angles.rows.room, if op.inverse { -1.0f32 } else { 1.0 });
    let arguments = arguments![
        x.rows,
        x.cols,
        x.pitch,
        out.pitch,
        op.head_size,
        pairs,
        longest,
        sign,
        x,
        angles,
        positions,
        out,
        Base::Scalars
    ];
    let entry = if op.interleaved { "rope_interleaved" } else { "rope" };
    Sweep::by_rows(x).launch(entry, arguments, 2 * x.bytes() + angles.window(0, x.rows.room).bytes())
}

/// Each part with its `Places` in the whole and in itself.
fn places(op: &Split, whole: Tensor, parts: &[Tensor]) -> impl Iterator<Item = (Tensor, [Vec<Argument>; 2])> {
    op.places().zip(parts).map(move |((first, width), part)| {
        (*part, [arguments![whole.pitch, op.round(), first, width], arguments![part.pitch, width, 0u32, width]])
    })
}

fn move_columns(part: Tensor, source: (Vec<Argument>, Tensor), target: (Vec<Argument>, Tensor)) -> Step {
    let arguments = arguments![part.rows, part.cols, source.0, source.1, target.0, target.1];
    Sweep::by_rows(part).launch("move_columns", arguments, 2 * part.bytes())
}

pub(super) fn split(operands: &OpOperands, op: &Split) -> Vec<Step> {
    let whole = operands.inputs[0];
    places(op, whole, &operands.outputs)
        .map(|(part, [spread, own])| move_columns(part, (spread, whole), (own, part)))
        .collect()
}

pub(super) fn join(operands: &OpOperands, op: &Split) -> Vec<Step> {
    let whole = operands.outputs[0];
    places(op, whole, &operands.inputs)
        .map(|(part, [spread, own])| move_columns(part, (own, part), (spread, whole)))
        .collect()
}
