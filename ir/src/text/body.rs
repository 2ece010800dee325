//! Bodies and their instructions.

use std::collections::{BTreeMap, BTreeSet};

use super::layout::{self, columns, comment, commented, fold, fold_list, indent, named};
use crate::Extent;
use crate::op::{MatMul, Op, Product, Quantized};
use crate::plan::{Access, Body, Home, Instruction, Operand, Variable};
use crate::units::{bytes, plural};

/// One of `body`'s instructions, with every operand and the offsets of its results.
pub fn instruction(body: &Body, instruction: &Instruction) -> String {
    Printer::new(body, true).instruction(instruction)
}

/// Unless `full`, what an earlier body has shown is not shown again: a slot's type and rules, or all of the code.
pub(super) fn sections(bodies: &[Body], full: bool) -> Vec<String> {
    let (mut declared, mut listings) = (BTreeSet::new(), BTreeMap::new());
    let section = |body: &Body| {
        let printer = Printer::new(body, full);
        let code = printer.code();
        let (slots, heading) = (printer.slots(), heading(body));
        if let Some(twin) = listings.get(&(slots.clone(), code.clone())).filter(|_| !full) {
            return layout::section(&heading, [format!("the slots and code of {twin}")]);
        }
        listings.insert((slots.clone(), code.clone()), body.name.clone());
        // A result shows its type where it is made.
        let (new, known): (Vec<_>, Vec<_>) = slots
            .into_iter()
            .partition(|[access, rest @ ..]| full || (declared.insert(rest.clone()) && access != verb(Access::Write)));
        let lists = [Access::Read, Access::Update, Access::Write].map(verb).into_iter().filter_map(|access| {
            let names: Vec<_> = known.iter().filter(|slot| slot[0] == access).map(|slot| &*slot[1]).collect();
            (!names.is_empty()).then(|| fold_list(&format!("{access}  {}", names.join(", ")), access.len() + 2))
        });
        layout::section(&heading, columns(new).into_iter().chain(lists).chain(code))
    };
    bodies.iter().map(section).collect()
}

fn heading(body: &Body) -> String {
    let capacity = (body.capacity != Extent::default()).then(|| format!("up to {}", super::extent(body.capacity)));
    let frame = (body.frame_bytes > 0).then(|| format!("frame of {}", bytes(body.frame_bytes)));
    let facts = capacity.into_iter().chain(frame).collect::<Vec<_>>().join("; ");
    if facts.is_empty() { format!("body {}", body.name) } else { format!("body {} ({facts})", body.name) }
}

/// All are of one width.
const fn verb(access: Access) -> &'static str {
    match access {
        Access::Read => "read  ",
        Access::Write => "write ",
        Access::Update => "update",
    }
}

/// The op, if it is a product whose operands and results can be dealt out.
fn matmul(instruction: &Instruction) -> Option<&MatMul> {
    let Op::MatMul(op) = &instruction.op else { return None };
    let operands: usize = op.products.iter().map(Product::operands).sum();
    (operands > 0 && operands == instruction.inputs.len() && op.products.len() == instruction.outputs.len())
        .then_some(op)
}

/// The 4-bit weights that an instruction reads, each with its parts.
fn packed_weights(instruction: &Instruction) -> Vec<(Quantized, &[Operand])> {
    if let Op::Dequantize(op) = &instruction.op {
        return vec![(op.weight, &instruction.inputs)];
    }
    if let Op::Assemble(op) = &instruction.op
        && op.operands() == instruction.inputs.len()
    {
        return op.decoded(&instruction.inputs).collect();
    }
    let products = matmul(instruction).into_iter().flat_map(|op| op.split_operands(&instruction.inputs));
    products.flat_map(|product| product.terms()).filter_map(|term| Some((term.term.quantized?, term.rhs))).collect()
}

/// How a variable is shown.
#[derive(Clone)]
enum Shown {
    As {
        name: String,
        ty: String,
    },
    /// The scales of a 4-bit weight, which goes by one name and type.
    WithItsCodes,
}

struct Printer<'a> {
    body: &'a Body,
    variables: Vec<Shown>,
    full: bool,
}

impl<'a> Printer<'a> {
    fn new(body: &'a Body, full: bool) -> Self {
        let plain = body.variables.iter().map(|known| Shown::As { name: known.name.clone(), ty: known.ty.to_string() });
        let mut variables: Vec<_> = plain.collect();
        for (weight, parts) in body.instructions.iter().filter(|_| !full).flat_map(packed_weights) {
            let Some((&codes, scales)) = parts.split_first() else { continue };
            if parts.iter().all(|part| *part < variables.len()) {
                scales.iter().for_each(|part| variables[*part] = Shown::WithItsCodes);
                let name = &body.variables[codes].name;
                variables[codes] = Shown::As {
                    name: name.strip_suffix(".codes").unwrap_or(name).to_owned(),
                    ty: format!("{}[{}, {}]", weight.scheme, weight.rows.saturating_mul(weight.matrices), weight.cols),
                };
            }
        }
        let mut uses = BTreeMap::new();
        for variable in &mut variables {
            let Shown::As { name, .. } = variable else { continue };
            let count = uses.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1);
            if *count > 1 {
                *name += &format!("'{count}");
            }
        }
        Self { body, variables, full }
    }

    fn code(&self) -> Vec<String> {
        let line = |(index, instruction)| {
            let text = self.instruction(instruction);
            match self.body.loops.iter().find(|own| own.contains(&index)) {
                Some(own) if own.start == index => {
                    format!("for each tile of {}\n{}", plural(self.body.tile_rows, "token"), indent(&text))
                }
                Some(_) => indent(&text),
                None => text,
            }
        };
        self.body.instructions.iter().enumerate().map(line).collect()
    }

    /// Each slot's access, name, type and rules.
    fn slots(&self) -> Vec<[String; 4]> {
        let row = |(variable, shown): (&Variable, &Shown)| {
            let (Home::Slot(access), Shown::As { name, ty }) = (variable.home, shown) else { return None };
            Some([verb(access).to_owned(), name.clone(), ty.clone(), comment(&variable.rules)])
        };
        self.body.variables.iter().zip(&self.variables).filter_map(row).collect()
    }

    fn operand(&self, operand: Operand) -> Option<String> {
        match self.variables.get(operand) {
            Some(Shown::As { name, .. }) => Some(name.clone()),
            Some(Shown::WithItsCodes) => None,
            None => Some(named(&self.body.variables, operand, |variable| &variable.name)),
        }
    }

    fn result(&self, operand: Operand) -> String {
        let name = self.operand(operand).unwrap_or_default();
        match self.body.variables.get(operand).map(|variable| (variable.ty, variable.home)) {
            Some((ty, Home::Frame(offset) | Home::Tile(offset))) if self.full => format!("{name}: {ty} at {offset}"),
            Some((ty, Home::View { of, first })) => {
                format!("{name}: {ty} in {}[{first}..]", self.operand(of).unwrap_or_default())
            }
            Some((ty, _)) => format!("{name}: {ty}"),
            None => name,
        }
    }

    fn assignment(&self, lead: &str, outputs: &[Operand], op: &str, inputs: &[Operand]) -> String {
        let results: Vec<_> = outputs.iter().map(|output| self.result(*output)).collect();
        let operands = inputs.iter().filter_map(|input| self.operand(*input)).collect::<Vec<_>>().join(", ");
        let call = format!("{operands})");
        let mut operands = call.split_inclusive(", ").map(|operand| operand.trim_end().to_owned());
        let opening = format!("{op}({}", operands.next().unwrap_or_default());
        fold([format!("{lead}{} =", results.join(", ")), opening].into_iter().chain(operands), 4)
    }

    /// Products that share an op stand one to a line, joined by `&`.
    fn instruction(&self, instruction: &Instruction) -> String {
        let Instruction { op, inputs, outputs, workspace, rules } = instruction;
        let text = match matmul(instruction) {
            Some(op) => {
                let mut rest = &inputs[..];
                let lines = op.products.iter().zip(outputs).enumerate().map(|(index, (product, output))| {
                    let own;
                    (own, rest) = rest.split_at(product.operands());
                    self.assignment(if index > 0 { "& " } else { "" }, &[*output], &format!("matmul<{product}>"), own)
                });
                lines.collect::<Vec<_>>().join("\n")
            }
            None => self.assignment("", outputs, &op.to_string(), inputs),
        };
        let scratch = (self.full && !workspace.is_empty())
            .then(|| format!(" with {} of workspace at {}", bytes(workspace.len()), workspace.start));
        commented(&(text + &scratch.unwrap_or_default()), rules)
    }
}
