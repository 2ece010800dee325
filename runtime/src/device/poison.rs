//! When memory dies, for the mode that fills dead memory with NaNs. A right plan on right kernels cannot tell.

use std::collections::BTreeMap;
use std::ops::Range;

use ftc_ir::plan::{Body, BufferId, BufferKind, Call, Home, Place, Program};
use ftc_ir::{Extent, Plan};

/// Any run of these bytes is a NaN in every float type, and an index beyond every table.
pub const BYTE: u8 = 0xff;

/// The buffers of a program that do not outlast it, each with the last command that uses it.
pub fn transient_buffers(plan: &Plan, program: &Program) -> BTreeMap<BufferId, usize> {
    let mut last = BTreeMap::new();
    for (index, command) in program.commands.iter().enumerate() {
        let transient = |kind: BufferKind| !kind.persists() && kind != BufferKind::Cache;
        last.extend(command.buffers().filter(|id| transient(plan.buffers[id.0].kind)).map(|id| (id, index)));
    }
    last
}

/// What an instruction leaves dead: its results' rows beyond `written`, and its share of [`dead_temporaries`].
pub fn left_dead<'a>(
    body: &Body,
    call: &Call,
    index: usize,
    written: Extent,
    capacity: Extent,
    temporaries: impl IntoIterator<Item = &'a Range<usize>>,
) -> impl Iterator<Item = (BufferId, Range<usize>)> {
    let unused_rows = body.instructions[index].outputs.iter().filter_map(move |output| {
        let (Place(buffer, start), ty) = (call.place(body, *output)?, body.variables[body.view(*output).0].ty);
        Some((buffer, start + ty.bytes(written)..start + ty.bytes(capacity)))
    });
    unused_rows.chain(temporaries.into_iter().filter_map(|range| Some((call.frame?, range.clone()))))
}

/// For each instruction, the parts of the frame that it uses and that hold nothing of use afterwards.
pub fn dead_temporaries(body: &Body) -> Vec<Vec<Range<usize>>> {
    let in_frame = |operand: usize| match body.variables[operand].home {
        Home::Frame(offset) => Some(offset..offset + body.variables[operand].ty.bytes(body.capacity)),
        Home::Slot(_) | Home::View { .. } => None,
    };
    let mut last_use = vec![0; body.variables.len()];
    for (index, instruction) in body.instructions.iter().enumerate() {
        instruction
            .inputs
            .iter()
            .chain(&instruction.outputs)
            .for_each(|operand| last_use[body.view(*operand).0] = index);
    }
    let each = body.instructions.iter().enumerate().map(|(index, instruction)| {
        // The operand of an op that works in place lives on as its result.
        let replaced = |operand: usize| {
            let inputs = (0..instruction.outputs.len()).filter_map(|output| instruction.op.overwrites(output));
            inputs.map(|input| instruction.inputs[input]).any(|input| input == operand)
        };
        let operands = instruction.inputs.iter().filter(|operand| !replaced(**operand)).chain(&instruction.outputs);
        let types: Vec<_> = instruction.inputs.iter().map(|operand| body.variables[*operand].ty).collect();
        let workspace = instruction.workspace..instruction.workspace + instruction.op.workspace(&types, body.capacity);
        let dead = operands
            .map(|operand| body.view(*operand).0)
            .filter(|owner| last_use[*owner] == index)
            .filter_map(in_frame);
        dead.chain([workspace]).filter(|range| !range.is_empty()).collect()
    });
    each.collect()
}
