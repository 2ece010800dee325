//! When memory dies, for the mode that fills dead memory with NaNs. A right plan on right kernels cannot tell.

use std::collections::BTreeMap;
use std::ops::Range;

use ftc_ir::plan::{Body, BufferId, BufferKind, Call, Execution, Home, Operand, Place, Program};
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

/// What an execution leaves dead: its results' rows beyond its own, and its share of [`dead_temporaries`].
pub fn left_dead<'a>(
    body: &Body,
    call: &Call,
    Execution { instruction, first_row, extent }: Execution,
    capacity: Extent,
    temporaries: impl IntoIterator<Item = &'a Range<usize>>,
) -> impl Iterator<Item = (BufferId, Range<usize>)> {
    let room = body.extent_of(instruction, Extent { tokens: capacity.tokens - first_row, ..capacity });
    let unused_rows = body.instructions[instruction].outputs.iter().filter_map(move |output| {
        let (Place(buffer, offset), ty) = (call.place(body, *output)?, body.variables[body.view(*output).0].ty);
        let start = offset + body.bytes_before(*output, first_row);
        Some((buffer, start + ty.bytes(extent)..start + ty.bytes(room)))
    });
    unused_rows.chain(temporaries.into_iter().filter_map(|range| Some((call.frame?, range.clone()))))
}

/// For each instruction, the parts of the frame that it uses and that hold nothing of use afterwards.
pub fn dead_temporaries(body: &Body) -> Vec<Vec<Range<usize>>> {
    let mut last_use = vec![0; body.variables.len()];
    for (index, instruction) in body.instructions.iter().enumerate() {
        instruction
            .inputs
            .iter()
            .chain(&instruction.outputs)
            .for_each(|operand| last_use[body.view(*operand).0] = index);
    }
    let each = body.instructions.iter().enumerate().map(|(index, instruction)| {
        let owners = |operands: &[Operand]| Vec::from_iter(operands.iter().map(|operand| body.view(*operand).0));
        // Later tiles need what is not a tile's own.
        let is_spent = |owner: &Operand| {
            last_use[*owner] == index
                && (!body.is_in_loop(index) || matches!(body.variables[*owner].home, Home::Tile(_)))
        };
        let (spent, live): (Vec<_>, Vec<_>) =
            [owners(&instruction.inputs), owners(&instruction.outputs)].concat().into_iter().partition(is_spent);
        // A result may have taken an operand's bytes.
        let is_free = |range: &Range<usize>| live.iter().all(|owner| body.span(*owner).as_ref() != Some(range));
        let dead = spent.into_iter().filter_map(|owner| body.span(owner)).filter(is_free);
        dead.chain([instruction.workspace.clone()]).filter(|range| !range.is_empty()).collect()
    });
    each.collect()
}
