//! Bodies, each checked once for all its calls, on the assumption that a call binds written slots to bytes of their own.

use super::fault::{Checked, ensure, find, reject};
use super::memory::LARGEST;
use super::ranges::{Span, SpanMap, clash};
use super::{loops, views};
use crate::op::Position;
use crate::plan::{Access, Body, Device, Home, Instruction, Operand, Variable};
use crate::{ALIGNMENT, Rows, Type, text};

/// What a body does to the world outside its frame.
#[derive(Debug)]
pub(super) struct Interface<'a> {
    pub slots: Vec<Slot<'a>>,
    /// The instructions that write a slot, in order.
    pub effects: Vec<&'a Instruction>,
    /// Whether any size depends on the pass.
    pub varies: bool,
}

#[derive(Debug)]
pub(super) struct Slot<'a> {
    pub variable: &'a Variable,
    /// Whether the body reads what the caller left there.
    pub reads: bool,
    pub writes: bool,
    /// How many of its first columns the body reads, or else leaves written. Only a container has others.
    pub cols: usize,
    /// Whether every op that uses it can reach it in the host's arena.
    pub may_be_on_host: bool,
}

pub(super) const fn varies(ty: Type) -> bool {
    !matches!(ty.rows, Rows::Fixed(_))
}

pub(super) fn check<'a>(body: &'a Body, device: &'a Device) -> Checked<Interface<'a>> {
    let whole = |fault: super::fault::Fault| fault.within(format!("body {}", body.name));
    let slots = loops::check_declarations(body).and_then(|()| declarations(body)).map_err(whole)?;
    let (written, mut is_container) = (vec![false; body.variables.len()], vec![false; body.variables.len()]);
    for variable in &body.variables {
        if let Home::View { of, .. } = variable.home {
            is_container[of] = true;
        }
    }
    let mut run = Run { body, device, slots, is_container, written, frame: SpanMap::default() };
    for (index, instruction) in body.instructions.iter().enumerate() {
        run.execute(index, instruction).map_err(|fault| {
            fault.at(format!("body {}, instruction {index}", body.name), text::instruction(body, instruction))
        })?;
    }
    body.loops.iter().try_for_each(|own| loops::check(body, &body.instructions[own.clone()])).map_err(whole)?;
    run.finish().map_err(whole)
}

fn declarations(body: &Body) -> Checked<Vec<Slot<'_>>> {
    ensure!(body.frame_bytes <= LARGEST, Bounds, "the frame is larger than any machine");
    let mut slots = Vec::new();
    for (index, variable) in body.variables.iter().enumerate() {
        let Variable { name, ty, .. } = variable;
        ensure!(ty.cols > 0 && ty.rows != Rows::Fixed(0), Types, "`{name}` is {ty}, which is empty");
        let bytes = ty.bytes(body.capacity);
        ensure!(bytes.max(ty.cols) <= LARGEST, Bounds, "`{name}` is {ty}, which is larger than any machine");
        match variable.home {
            Home::Slot(_) => {
                ensure!(index == slots.len(), Reference, "slot `{name}` comes after a temporary");
                slots.push(Slot { variable, reads: false, writes: false, cols: 0, may_be_on_host: true });
            }
            Home::Frame(_) | Home::Tile(_) => span(body, index).map_or(Ok(()), |span| in_frame(body, name, span))?,
            Home::View { of, first } => views::check_declaration(body, variable, of, first)?,
        }
    }
    Ok(slots)
}

/// Where a temporary lies.
pub(super) fn span(body: &Body, operand: Operand) -> Option<Span> {
    body.span(operand).map(Span::from)
}

fn in_frame(body: &Body, name: &str, Span { start, end }: Span) -> Checked {
    ensure!(end <= body.frame_bytes, Bounds, "`{name}` ends at {end} in a frame of {} bytes", body.frame_bytes);
    ensure!(start.is_multiple_of(ALIGNMENT), Alignment, "`{name}` starts at {start} in the frame");
    Ok(())
}

const WORKSPACE: &str = "workspace";

struct Run<'a> {
    body: &'a Body,
    device: &'a Device,
    slots: Vec<Slot<'a>>,
    is_container: Vec<bool>,
    /// A view is no longer written once another has taken its columns.
    written: Vec<bool>,
    /// The variable or container that last wrote each byte, or `None` for a workspace.
    frame: SpanMap<Option<Operand>>,
}

impl<'a> Run<'a> {
    fn name(&self, holder: Option<Operand>) -> &'a str {
        holder.map_or(WORKSPACE, |operand| &self.body.variables[operand].name)
    }

    fn execute(&mut self, index: usize, instruction: &Instruction) -> Checked {
        let inputs = self.typed(instruction)?;
        self.enter(index, instruction)?;
        let has_view = instruction.inputs.iter().chain(&instruction.outputs).any(|it| self.body.view(*it).0 != *it);
        let is_gpu = *self.device != Device::Cpu;
        ensure!(is_gpu || !(has_view || instruction.op.is_for_gpus()), Device, "only a GPU can run this");
        views::check_uses(self.body, instruction, &self.is_container)?;
        let workspace = Span::from(instruction.workspace.clone());
        let needs = instruction.op.workspace_on(self.device, &inputs, self.body.extent_of(index, self.body.capacity));
        ensure!(
            Span::new(workspace.start, needs).end <= workspace.end,
            Bounds,
            "the op needs a workspace of {needs} bytes"
        );
        in_frame(self.body, WORKSPACE, workspace)?;
        instruction.inputs.iter().try_for_each(|input| self.read(*input))?;
        self.apart(instruction, workspace)?;
        self.frame.insert(workspace, None);
        for (at, output) in instruction.outputs.iter().enumerate() {
            if !self.body.is_in_place(instruction, Position::Output(at)) {
                self.write(*output)?;
            }
            self.written[*output] = true;
        }
        let joined =
            (0..instruction.inputs.len()).filter(|at| self.body.is_in_place(instruction, Position::Input(*at)));
        joined.for_each(|at| self.written[instruction.inputs[at]] = true);
        Ok(())
    }

    /// A loop's own temporaries hold nothing as it starts, and exist nowhere else.
    fn enter(&mut self, index: usize, Instruction { op, inputs, outputs, .. }: &Instruction) -> Checked {
        let body = self.body;
        let is_tile = |operand: &Operand| matches!(body.variables[body.view(*operand).0].home, Home::Tile(_));
        if body.loops.iter().any(|own| own.start == index) {
            (0..body.variables.len()).filter(is_tile).for_each(|operand| self.written[operand] = false);
        }
        if let Some(stray) = inputs.iter().chain(outputs).copied().find(is_tile).filter(|_| !body.is_in_loop(index)) {
            reject!(Loops, "`{}` holds one tile, and is used outside a loop", self.name(Some(stray)));
        }
        let outputs = outputs.iter().enumerate().map(|(at, operand)| (op.overwrites(at), operand));
        for (input, operand) in inputs.iter().enumerate().map(|(at, operand)| (Some(at), operand)).chain(outputs) {
            if let Some(slot) = self.slots.get_mut(body.view(*operand).0) {
                slot.may_be_on_host &= input.is_some_and(|input| op.takes_from_host(input));
            }
        }
        Ok(())
    }

    /// Whether every result that shares bytes with this temporary operand has each element where the operand has it.
    fn is_replaced(&self, Instruction { op, outputs, .. }: &Instruction, input: Operand) -> bool {
        let (body, owner) = (self.body, self.body.view(input).0);
        let (Some(own), columns) = (span(body, owner), views::columns(body, input)) else { return false };
        let is_in_step = |output: &Operand| {
            let (other, theirs) = (body.view(*output).0, views::columns(body, *output));
            span(body, other).is_none_or(|span| {
                let is_alike = other != owner && span == own && body.variables[other].ty == body.variables[owner].ty;
                !span.overlaps(own) || (is_alike && (theirs == columns || !theirs.overlaps(columns)))
            })
        };
        op.is_elementwise() && outputs.iter().all(is_in_step)
    }

    /// The operands' types, once they and the results' are those of the op.
    fn typed(&self, Instruction { op, inputs, outputs, .. }: &Instruction) -> Checked<Vec<Type>> {
        let variable = |operand: &Operand| find(&self.body.variables, *operand, "variable");
        let inputs = inputs.iter().map(|input| Ok(variable(input)?.ty)).collect::<Checked<Vec<_>>>()?;
        let results = match op.infer(&inputs) {
            Ok(results) => results,
            Err(mismatch) => reject!(Types, "{mismatch}"),
        };
        ensure!(outputs.len() == results.len(), Types, "the op has {} results, not {}", results.len(), outputs.len());
        for (output, result) in outputs.iter().zip(results) {
            let Variable { name, ty, .. } = variable(output)?;
            ensure!(*ty == result, Types, "`{name}` is {ty}, and the op gives {result}");
        }
        Ok(inputs)
    }

    /// A result shares bytes with nothing but the operand that it replaces, and the workspace with nothing at all.
    fn apart(&self, instruction @ Instruction { op, inputs, outputs, .. }: &Instruction, workspace: Span) -> Checked {
        // An elementwise op has no workspace and overwrites no sum, so it loses nothing by the gaps in this list.
        let others = inputs.iter().filter(|input| !self.is_replaced(instruction, **input));
        let mut uses: Vec<_> = others.map(|input| (*input, false)).collect();
        for (index, output) in outputs.iter().enumerate() {
            match op.overwrites(index) {
                Some(input) => {
                    let name = self.name(Some(*output));
                    ensure!(inputs[input] == *output, Overlap, "`{name}` is not the operand that it replaces");
                    uses[input].1 = true;
                }
                None => uses.push((*output, true)),
            }
        }
        // Columns keep the views of one container apart, so it counts once, and as written if any of them is.
        uses.iter_mut().for_each(|(operand, _)| *operand = self.body.view(*operand).0);
        uses.sort_unstable_by_key(|(operand, written)| (*operand, !written));
        uses.dedup_by(|later, first| later.0 == first.0 && self.is_container[first.0]);
        // Slots lie elsewhere, each in a place of its own: here, one byte each beyond the frame.
        let place = |operand| span(self.body, operand).unwrap_or(Span::new(self.body.frame_bytes + operand, 1));
        let uses = uses.into_iter().map(|(operand, written)| (place(operand), written, Some(operand)));
        let mut uses: Vec<_> = uses.chain([(workspace, true, None)]).collect();
        uses.sort_by_key(|(span, ..)| span.start);
        if let Some((first, second)) = clash(&uses, |&(span, written, _)| (span, written)) {
            reject!(Overlap, "`{}` and `{}` share bytes, and one is written", self.name(first.2), self.name(second.2));
        }
        Ok(())
    }

    fn read(&mut self, operand: Operand) -> Checked {
        let (name, owner) = (&self.body.variables[operand].name, self.body.view(operand).0);
        if !self.written[operand] {
            let supplied = matches!(self.body.variables[owner].home, Home::Slot(Access::Read | Access::Update));
            ensure!(supplied, Initialized, "`{name}` has not been written");
            let slot = &mut self.slots[owner];
            (slot.reads, slot.cols) = (true, slot.cols.max(views::columns(self.body, operand).end));
        }
        if let Some(intruder) = self.intruder(owner) {
            reject!(Overlap, "`{}` has overwritten `{name}`", self.name(intruder));
        }
        Ok(())
    }

    /// What else has written a temporary's bytes since it did.
    fn intruder(&self, owner: Operand) -> Option<Option<Operand>> {
        let holders = span(self.body, owner).into_iter().flat_map(|span| self.frame.within(span));
        holders.map(|(_, holder)| holder).find(|holder| *holder != Some(owner))
    }

    fn views_of(&self, container: Operand) -> impl Iterator<Item = Operand> + use<'a> {
        let body = self.body;
        (0..body.variables.len()).filter(move |operand| body.view(*operand).0 == container)
    }

    fn write(&mut self, operand: Operand) -> Checked {
        let (name, owner) = (&self.body.variables[operand].name, self.body.view(operand).0);
        let home = self.body.variables[owner].home;
        ensure!(home != Home::Slot(Access::Read), ReadOnly, "`{name}` is a slot for reading");
        if owner != operand {
            ensure!(home != Home::Slot(Access::Update), ReadOnly, "`{name}` is a view of a slot that is updated");
            let (is_stale, columns) = (self.intruder(owner).is_some(), views::columns(self.body, operand));
            let lost =
                self.views_of(owner).filter(|view| is_stale || views::columns(self.body, *view).overlaps(columns));
            lost.for_each(|view| self.written[view] = false);
        }
        match span(self.body, owner) {
            Some(span) => self.frame.insert(span, Some(owner)),
            None => self.slots[owner].writes = true,
        }
        Ok(())
    }

    fn finish(mut self) -> Checked<Interface<'a>> {
        for slot in (0..self.slots.len()).filter(|slot| self.is_container[*slot]) {
            if self.slots[slot].writes {
                self.slots[slot].cols = views::covered(self.body, self.views_of(slot).filter(|it| self.written[*it]));
            }
        }
        let whole = self.slots.iter_mut().zip(&self.is_container).filter(|(_, is_container)| !**is_container);
        whole.for_each(|(slot, _)| slot.cols = slot.variable.ty.cols);
        for Slot { variable, writes, .. } in &self.slots {
            let owed = variable.home == Home::Slot(Access::Write);
            ensure!(*writes || !owed, Initialized, "slot `{}` is never written", variable.name);
        }
        let writes_slot = |instruction: &&Instruction| {
            instruction.outputs.iter().any(|out| self.body.view(*out).0 < self.slots.len())
        };
        Ok(Interface {
            effects: self.body.instructions.iter().filter(writes_slot).collect(),
            varies: self.body.variables.iter().any(|variable| varies(variable.ty)),
            slots: self.slots,
        })
    }
}
