//! Variables that are some columns of another, their container.

use super::fault::{Checked, ensure, find};
use super::ranges::{Span, clash};
use crate::op::Position;
use crate::plan::{Body, Home, Instruction, Operand, Variable};
use crate::{Rows, Type};

pub(super) fn check_declaration(
    body: &Body,
    Variable { name, ty, .. }: &Variable,
    of: Operand,
    first: usize,
) -> Checked {
    let container = find(&body.variables, of, "variable")?;
    ensure!(!matches!(container.home, Home::View { .. }), Reference, "`{name}` is a view of a view");
    let is_alike =
        container.ty == Type { cols: container.ty.cols, ..*ty } && ty.rows == Rows::Tokens && ty.dtype.is_float();
    ensure!(is_alike, Types, "`{name}` is {ty}, and a view of {}", container.ty);
    ensure!(Span::new(first, ty.cols).end <= container.ty.cols, Bounds, "`{name}` ends beyond `{}`", container.name);
    let is_aligned = (first | container.ty.cols).is_multiple_of(Home::VIEW_GRAIN);
    ensure!(is_aligned, Alignment, "the rows of `{name}` start at odd places in `{}`", container.name);
    Ok(())
}

/// The columns of its container that a variable is.
pub(super) fn columns(body: &Body, operand: Operand) -> Span {
    Span::new(body.view(operand).1, body.variables[operand].ty.cols)
}

/// The op takes each view that it is given, and writes no columns that it uses otherwise.
pub(super) fn check_uses(body: &Body, instruction: &Instruction, is_container: &[bool]) -> Checked {
    let inputs = instruction.inputs.iter().enumerate().map(|(at, operand)| (Position::Input(at), *operand));
    let outputs = instruction.outputs.iter().enumerate().map(|(at, operand)| (Position::Output(at), *operand));
    let mut uses = Vec::new();
    for (at, operand) in inputs.chain(outputs) {
        let Variable { name, home, .. } = &body.variables[operand];
        ensure!(!is_container[operand], Reference, "`{name}` has views, and is used whole");
        if let Home::View { of, .. } = *home {
            ensure!(instruction.op.takes_view(at), Types, "the op takes no view where `{name}` is");
            if !body.is_in_place(instruction, at) {
                uses.push((of, columns(body, operand), matches!(at, Position::Output(_)), name));
            }
        }
    }
    uses.sort_by_key(|(container, columns, ..)| (*container, columns.start));
    let mut by_container = uses.chunk_by(|a, b| a.0 == b.0);
    match by_container.find_map(|uses| clash(uses, |&(_, columns, written, _)| (columns, written))) {
        Some((a, b)) => super::fault::reject!(Overlap, "`{}` and `{}` share columns, and one is written", a.3, b.3),
        None => Ok(()),
    }
}

/// How many of a container's first columns these views cover with no gap.
pub(super) fn covered(body: &Body, views: impl Iterator<Item = Operand>) -> usize {
    let mut spans = Vec::from_iter(views.map(|view| columns(body, view)));
    spans.sort_by_key(|span| span.start);
    spans.into_iter().fold(0, |end, span| if span.start <= end { end.max(span.end) } else { end })
}
