//! Bodies, each checked once for all its calls, on the assumption that a call binds written slots to bytes of their own.

use super::fault::{Checked, ensure, find, reject};
use super::memory::LARGEST;
use super::ranges::{Span, SpanMap, clash};
use crate::plan::{Access, Body, Home, Instruction, Operand, Variable};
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
}

pub(super) const fn varies(ty: Type) -> bool {
    !matches!(ty.rows, Rows::Fixed(_))
}

pub(super) fn check(body: &Body) -> Checked<Interface<'_>> {
    let whole = |fault: super::fault::Fault| fault.within(format!("body {}", body.name));
    let slots = declarations(body).map_err(whole)?;
    let mut run = Run { body, slots, written: vec![false; body.variables.len()], frame: SpanMap::default() };
    for (index, instruction) in body.instructions.iter().enumerate() {
        run.execute(instruction).map_err(|fault| {
            fault.at(format!("body {}, instruction {index}", body.name), text::instruction(body, instruction))
        })?;
    }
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
                slots.push(Slot { variable, reads: false, writes: false });
            }
            Home::Frame(offset) => in_frame(body, name, Span::new(offset, bytes))?,
        }
    }
    Ok(slots)
}

fn in_frame(body: &Body, name: &str, Span { start, end }: Span) -> Checked {
    ensure!(end <= body.frame_bytes, Bounds, "`{name}` ends at {end} in a frame of {} bytes", body.frame_bytes);
    ensure!(start.is_multiple_of(ALIGNMENT), Alignment, "`{name}` starts at {start} in the frame");
    Ok(())
}

const WORKSPACE: &str = "workspace";

struct Run<'a> {
    body: &'a Body,
    slots: Vec<Slot<'a>>,
    written: Vec<bool>,
    /// The variable that last wrote each byte, or `None` for a workspace.
    frame: SpanMap<Option<Operand>>,
}

impl<'a> Run<'a> {
    fn name(&self, holder: Option<Operand>) -> &'a str {
        holder.map_or(WORKSPACE, |operand| &self.body.variables[operand].name)
    }

    /// Where a temporary lies.
    fn span(&self, operand: Operand) -> Option<Span> {
        let Variable { ty, home, .. } = self.body.variables[operand];
        match home {
            Home::Frame(offset) => Some(Span::new(offset, ty.bytes(self.body.capacity))),
            Home::Slot(_) => None,
        }
    }

    fn execute(&mut self, instruction: &Instruction) -> Checked {
        let inputs = self.typed(instruction)?;
        let workspace = Span::new(instruction.workspace, instruction.op.workspace(&inputs, self.body.capacity));
        in_frame(self.body, WORKSPACE, workspace)?;
        instruction.inputs.iter().try_for_each(|input| self.read(*input))?;
        self.apart(instruction, workspace)?;
        self.frame.insert(workspace, None);
        instruction.outputs.iter().try_for_each(|output| self.write(*output))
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
    fn apart(&self, Instruction { op, inputs, outputs, .. }: &Instruction, workspace: Span) -> Checked {
        let mut uses: Vec<_> = inputs.iter().map(|input| (*input, false)).collect();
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
        // Slots lie elsewhere, each in a place of its own: here, one byte each beyond the frame.
        let place = |operand| self.span(operand).unwrap_or(Span::new(self.body.frame_bytes + operand, 1));
        let uses = uses.into_iter().map(|(operand, written)| (place(operand), written, Some(operand)));
        let mut uses: Vec<_> = uses.chain([(workspace, true, None)]).collect();
        uses.sort_by_key(|(span, ..)| span.start);
        if let Some((first, second)) = clash(&uses, |&(span, written, _)| (span, written)) {
            reject!(Overlap, "`{}` and `{}` share bytes, and one is written", self.name(first.2), self.name(second.2));
        }
        Ok(())
    }

    fn read(&mut self, operand: Operand) -> Checked {
        let Variable { name, home, .. } = &self.body.variables[operand];
        if !self.written[operand] {
            let supplied = matches!(home, Home::Slot(Access::Read | Access::Update));
            ensure!(supplied, Initialized, "`{name}` has not been written");
            self.slots[operand].reads = true;
        }
        let mut holders = self.span(operand).into_iter().flat_map(|span| self.frame.within(span));
        if let Some((_, intruder)) = holders.find(|(_, holder)| *holder != Some(operand)) {
            reject!(Overlap, "`{}` has overwritten `{name}`", self.name(intruder));
        }
        Ok(())
    }

    fn write(&mut self, operand: Operand) -> Checked {
        let Variable { name, home, .. } = &self.body.variables[operand];
        ensure!(*home != Home::Slot(Access::Read), ReadOnly, "`{name}` is a slot for reading");
        self.written[operand] = true;
        match self.span(operand) {
            Some(span) => self.frame.insert(span, Some(operand)),
            None => self.slots[operand].writes = true,
        }
        Ok(())
    }

    fn finish(self) -> Checked<Interface<'a>> {
        for Slot { variable, writes, .. } in &self.slots {
            let owed = variable.home == Home::Slot(Access::Write);
            ensure!(*writes || !owed, Initialized, "slot `{}` is never written", variable.name);
        }
        let writes_slot = |instruction: &&Instruction| instruction.outputs.iter().any(|out| *out < self.slots.len());
        Ok(Interface {
            effects: self.body.instructions.iter().filter(writes_slot).collect(),
            varies: self.body.variables.iter().any(|variable| varies(variable.ty)),
            slots: self.slots,
        })
    }
}
