//! Places a body's temporaries and workspaces in its frame. An elementwise op, such as an activation's gradient, writes
//! over the operands that it is the last to read.

use std::collections::BTreeMap;

use ftc_ir::plan::{Body, Device, Home, Instruction, Operand};

use super::allocate::{Lifetime, allocate};

/// The first and the last instruction that need each temporary.
type Uses = BTreeMap<Operand, [usize; 2]>;

pub(crate) fn place(body: &mut Body, device: &Device) {
    let mut uses = uses(body);
    let heirs = share_bytes(body, &uses);
    for (heir, first) in &heirs {
        let [_, last] = uses.remove(heir).unwrap_or_default();
        uses.entry(*first).and_modify(|[_, end]| *end = last.max(*end));
    }
    let temporary = |(operand, [first, last]): (&Operand, &[usize; 2])| Lifetime {
        bytes: body.span(*operand).map_or(0, |span| span.len()),
        alive: *first..=*last,
    };
    let workspace = |(at, Instruction { op, inputs, .. }): (usize, &Instruction)| Lifetime {
        bytes: op.workspace_on(device, &body.types(inputs), body.extent_of(at, body.capacity)),
        alive: at..=at,
    };
    let blocks = Vec::from_iter(uses.iter().map(temporary).chain(body.instructions.iter().enumerate().map(workspace)));
    let (offsets, span) = allocate(&blocks);

    let placed = BTreeMap::from_iter(uses.keys().copied().zip(offsets.iter().copied()));
    for (operand, variable) in body.variables.iter_mut().enumerate() {
        if let Home::Frame(offset) | Home::Tile(offset) = &mut variable.home {
            *offset = placed.get(heirs.get(&operand).unwrap_or(&operand)).copied().unwrap_or(0);
        }
    }
    for (instruction, (block, at)) in body.instructions.iter_mut().zip(blocks.iter().zip(offsets).skip(uses.len())) {
        instruction.workspace = at..at + block.bytes;
    }
    body.frame_bytes = span;
}

fn uses(body: &Body) -> Uses {
    let mut uses = Uses::new();
    for (at, Instruction { inputs, outputs, .. }) in body.instructions.iter().enumerate() {
        for (owner, _) in inputs.iter().chain(outputs).map(|operand| body.view(*operand)) {
            // Later tiles need what is not a tile's own.
            let [first, last] = match (body.variables[owner].home, body.loops.iter().find(|own| own.contains(&at))) {
                (Home::Frame(_), Some(own)) => [own.start, own.end - 1],
                (Home::Frame(_) | Home::Tile(_), _) => [at; 2],
                (Home::Slot(_) | Home::View { .. }, _) => continue,
            };
            uses.entry(owner).or_insert([first; 2])[1] = last;
        }
    }
    uses
}

/// For each temporary that takes over the bytes of another, the first that had them. Containers that do so get one width.
fn share_bytes(body: &mut Body, uses: &Uses) -> BTreeMap<Operand, Operand> {
    let mut heirs = BTreeMap::new();
    for (at, instruction) in body.instructions.iter().enumerate().filter(|(_, it)| it.op.is_elementwise()) {
        let owners = |operands: &[Operand], end: usize| {
            let mut owners = Vec::from_iter(operands.iter().map(|operand| body.view(*operand).0));
            owners.sort_unstable();
            owners.dedup();
            owners.retain(|owner| uses.get(owner).is_some_and(|ends| ends[end] == at));
            owners
        };
        let mut dying = owners(&instruction.inputs, 1);
        for born in owners(&instruction.outputs, 0) {
            if let Some(old) = dying.extract_if(.., |old| can_replace(body, instruction, *old, born)).next() {
                heirs.insert(born, heirs.get(&old).copied().unwrap_or(old));
            }
        }
    }
    // Twice, so that the widest reaches every heir.
    for (heir, first) in heirs.iter().chain(&heirs) {
        let cols = body.variables[*heir].ty.cols.max(body.variables[*first].ty.cols);
        (body.variables[*heir].ty.cols, body.variables[*first].ty.cols) = (cols, cols);
    }
    heirs
}

/// Whether each element of `new` would lie where the op reads the same element of `old`, or where it reads none.
fn can_replace(body: &Body, Instruction { inputs, outputs, .. }: &Instruction, old: Operand, new: Operand) -> bool {
    let columns = |operands: &[Operand], owner: Operand| {
        let own = operands.iter().filter(|operand| body.view(**operand).0 == owner);
        Vec::from_iter(own.map(|operand| (*operand != owner, body.view(*operand).1, body.variables[*operand].ty)))
    };
    let (read, written) = (columns(inputs, old), columns(outputs, new));
    let is_tile = |owner: Operand| matches!(body.variables[owner].home, Home::Tile(_));
    let is_in_step = |(is_view, first, ty): &(bool, usize, ftc_ir::Type)| {
        read.iter()
            .all(|own| (own.0, own.2) == (*is_view, *ty) && (own.1 == *first || own.1.abs_diff(*first) >= ty.cols))
    };
    // A narrow container is not worth widening to a much wider one.
    let [narrow, wide] =
        [usize::min, usize::max].map(|pick| pick(body.variables[old].ty.cols, body.variables[new].ty.cols));
    is_tile(old) == is_tile(new) && wide <= narrow + narrow / 2 && written.iter().all(is_in_step)
}
