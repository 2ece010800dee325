//! Loops over tiles of the tokens. `body` follows one tile through a loop; these checks make that hold for all.

use std::collections::BTreeSet;

use super::body::span;
use super::fault::{Checked, ensure, reject};
use super::ranges::{Span, clash};
use crate::Rows;
use crate::op::Effect;
use crate::plan::{Body, Home, Instruction, Operand};

pub(super) fn check_declarations(body: &Body) -> Checked {
    let is_whole = body.tile_rows > 0 && body.tile_rows.is_multiple_of(Body::TILE_GRAIN);
    ensure!(is_whole || body.loops.is_empty(), Alignment, "a tile has {} rows", body.tile_rows);
    let ends = body.loops.iter().flat_map(|own| [own.start, own.end]).chain([body.instructions.len()]);
    ensure!(ends.is_sorted(), Loops, "the loops are out of order, or beyond the code");
    Ok(())
}

/// The instructions are those of one loop, and are well typed.
pub(super) fn check(body: &Body, instructions: &[Instruction]) -> Checked {
    let is_tile = |operand: Operand| matches!(body.variables[body.view(operand).0].home, Home::Tile(_));
    let (mut sums, mut read) = (BTreeSet::new(), BTreeSet::new());
    for Instruction { op, inputs, outputs, .. } in instructions {
        let (operands, results) = (body.types(inputs), body.types(outputs));
        let own = Vec::from_iter((0..outputs.len()).filter_map(|output| match op.effect(output) {
            Effect::Add(input, _) => Some(input),
            _ => None,
        }));
        // Work on weights alone is merely done again for each tile.
        let is_repeated = operands.iter().chain(&results).all(|ty| matches!(ty.rows, Rows::Fixed(_)))
            && outputs.iter().all(|output| is_tile(*output));
        ensure!(is_repeated || op.runs_in_tiles(&operands, &results), Loops, "`{op}` cannot run on a tile");
        for (at, input) in inputs.iter().enumerate() {
            if own.contains(&at) { &mut sums } else { &mut read }.insert(*input);
        }
    }
    if let Some(sum) = sums.iter().find(|sum| read.contains(*sum) || is_tile(**sum)) {
        reject!(Loops, "`{}` is read or lost before the last tile is added to it", body.variables[*sum].name);
    }

    // What outlasts a tile keeps its bytes to itself for the whole loop.
    let operands = instructions.iter().flat_map(|it| it.inputs.iter().chain(&it.outputs));
    let owners = BTreeSet::from_iter(operands.map(|operand| body.view(*operand).0));
    let name = |owner: Operand| body.variables[owner].name.as_str();
    let temporaries = owners.into_iter().filter_map(|owner| Some((span(body, owner)?, !is_tile(owner), name(owner))));
    let workspaces = instructions.iter().map(|it| (Span::from(it.workspace.clone()), false, "workspace"));
    let mut uses = Vec::from_iter(temporaries.chain(workspaces));
    uses.sort_by_key(|(span, ..)| span.start);
    if let Some((first, second)) = clash(&uses, |&(span, lasts, _)| (span, lasts)) {
        reject!(Overlap, "`{}` and `{}` share bytes in a loop, and one outlasts a tile", first.2, second.2);
    }
    Ok(())
}
