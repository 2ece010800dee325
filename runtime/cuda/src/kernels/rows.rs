//! Launches of `rows.cu`.

use ftc_ir::op::{Dropout, Rope};

use super::site::{Site, Sweep, arguments};
use super::{Base, Step};

pub(super) fn add_bias(site: &Site) -> Step {
    let (x, bias, out) = (site.inputs[0], site.inputs[1], site.outputs[0]);
    Sweep::by_rows(x).launch("add_bias", arguments![x.rows, x.cols, x, bias, out], site.bytes())
}

pub(super) fn dropout(site: &Site, op: Dropout) -> Step {
    let (x, mask, out) = (site.inputs[0], site.mask(Some(op), site.inputs.get(1)), site.outputs[0]);
    Sweep::by_rows(x).launch("dropout", arguments![x.rows, x.cols, mask, x, out], site.bytes())
}

pub(super) fn gather(site: &Site) -> Step {
    let (table, ids, out) = (site.inputs[0], site.inputs[1], site.outputs[0]);
    let arguments = arguments![out.rows, out.cols, table.rows, table, ids, out, Base::Scalars];
    Sweep::by_rows(out).launch("gather_rows", arguments, 2 * out.bytes())
}

pub(super) fn scatter(site: &Site) -> Step {
    let (x, picks, out) = (site.inputs[0], site.inputs[1], site.outputs[0]);
    // Block `i` also checks pick `i`.
    let sweep = Sweep { blocks: [out.rows.room.max(x.rows.room), 1], ..Sweep::by_rows(out) };
    sweep.launch("scatter_rows", arguments![out.rows, out.cols, x.rows, x, picks, out, Base::Scalars], site.bytes())
}

pub(super) fn embed_grad(site: &Site) -> Step {
    let (dy, ids, sum) = (site.inputs[1], site.inputs[2], site.outputs[0]);
    let arguments = arguments![dy.rows, dy.cols, sum.rows.room, dy, ids, sum, Base::Scalars];
    Sweep::by_rows(dy).launch("embed_grad", arguments, dy.bytes() + 2 * dy.elements() * sum.dtype.size())
}

pub(super) fn rope(site: &Site, op: Rope) -> Step {
    let (x, angles, positions, out) = (site.inputs[0], site.inputs[1], site.inputs[2], site.outputs[0]);
    let (pairs, longest, sign) = (angles.cols / 2, angles.rows.room, if op.inverse { -1.0f32 } else { 1.0 });
    let arguments =
        arguments![x.rows, x.cols, op.head_size, pairs, longest, sign, x, angles, positions, out, Base::Scalars];
    Sweep::by_rows(x).launch("rope", arguments, 2 * x.bytes() + angles.window(0, x.rows.room).bytes())
}
