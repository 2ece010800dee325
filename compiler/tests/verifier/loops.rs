//! Loops over tiles, and results that take their operands' bytes.

use ftc_ir::op::Op;
use ftc_ir::plan::{Body, Home, Operand};

use crate::edit::{body_with, is_attention, rejects};
use crate::fixtures::TILED;

/// Breaks a layer's backward body, given the number of its attention's gradient.
#[track_caller]
fn rejects_body<T>(expected: &str, edit: impl FnOnce(&mut Body, usize) -> T) {
    rejects(&TILED, expected, |plan| {
        let (body, at) = body_with(plan, |op| matches!(op, Op::AttentionGrad(_)));
        edit(body, at);
    });
}

fn offset(body: &Body, operand: Operand) -> usize {
    body.span(operand).expect("a temporary").start
}

#[test]
fn loops_are_in_order_and_their_tiles_aligned() {
    rejects_body("a tile has 0 rows", |body, _| body.tile_rows = 0);
    rejects_body("a tile has 31 rows", |body, _| body.tile_rows = 31);
    rejects_body("out of order", |body, _| body.loops.reverse());
    rejects_body("beyond the code", |body, _| body.loops.last_mut().unwrap().end += 1);
    rejects_body("share bytes", |body, _| body.tile_rows *= 2);
}

#[test]
fn only_an_op_that_treats_each_token_by_itself_runs_in_a_loop() {
    rejects_body("`attention_grad` cannot run on a tile", |body, at| {
        body.loops.iter_mut().find(|own| own.end == at).unwrap().end += 1;
    });
}

#[test]
fn a_tiles_temporary_does_not_outlast_it() {
    rejects_body("holds one tile, and is used outside a loop", |body, _| body.loops[0].end -= 1);
    rejects_body("has not been written", |body, _| {
        let own = body.loops.remove(1);
        body.loops.splice(1..1, [own.start..own.start + 3, own.start + 3..own.end]);
    });
}

#[test]
fn what_a_later_tile_needs_keeps_its_bytes() {
    // Attention's output is read at the start of a tile, and is dead by its end.
    rejects(&TILED, "share bytes in a loop", |plan| {
        let (body, at) = body_with(plan, is_attention);
        let output = offset(body, body.instructions[at].outputs[0]);
        let late = body.instructions[body.instructions.len() - 2].outputs[0];
        body.variables[late].home = Home::Tile(output);
    });
}

#[test]
fn an_activations_gradient_replaces_its_operands_only_element_for_element() {
    let is_gradient = |op: &Op| matches!(op, Op::Map(map) if map.0.results.len() == 2);
    let (mut plan, mut results) = (TILED.clone(), Vec::new());
    let (body, at) = body_with(&mut plan, is_gradient);
    results.extend(body.instructions[at].outputs.iter().map(|output| offset(body, *output)));
    results.retain(|result| body.instructions[at].inputs.iter().any(|input| offset(body, *input) == *result));
    assert_eq!(results.len(), 2);

    rejects(&TILED, "share bytes, and one is written", |plan| {
        let (body, at) = body_with(plan, is_gradient);
        let result = body.instructions[at].outputs[0];
        body.variables[result].home = Home::Tile(offset(body, result) + ftc_ir::ALIGNMENT);
    });
}
