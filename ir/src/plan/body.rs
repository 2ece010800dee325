//! Bodies: the code of one direction of a block, and the memory of its variables.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::op::{Cached, Join, Op, Position};
use crate::{Extent, Rows, Type};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct BodyId(pub usize);

/// Code that is compiled, and whose temporaries are placed, once for all its calls.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Body {
    pub name: String,
    /// What its variables are sized for.
    pub capacity: Extent,
    pub variables: Vec<Variable>,
    pub instructions: Vec<Instruction>,
    /// Runs of instructions, ascending, that work on one tile of the tokens after another. With no tokens, on an empty one.
    pub loops: Vec<Range<usize>>,
    pub tile_rows: usize,
    pub frame_bytes: usize,
}

/// One execution of an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Execution {
    pub instruction: usize,
    /// The token that its tile starts at.
    pub first_row: usize,
    pub extent: Extent,
}

impl Body {
    /// Tiles are multiples of this many rows, so that each starts on an aligned address.
    pub const TILE_GRAIN: usize = 32;

    pub fn is_in_loop(&self, instruction: usize) -> bool {
        self.loops.iter().any(|own| own.contains(&instruction))
    }

    /// The most that an instruction works on at a time, in a pass of `extent`.
    pub fn extent_of(&self, instruction: usize, extent: Extent) -> Extent {
        if self.is_in_loop(instruction) { self.tile(extent, 0) } else { extent }
    }

    fn tile(&self, extent: Extent, first_row: usize) -> Extent {
        Extent { tokens: self.tile_rows.min(extent.tokens - first_row), ..extent }
    }

    /// What a call does in a pass of `extent`, in order. The body must be one that verifies.
    pub fn executions(&self, extent: Extent) -> impl Iterator<Item = Execution> {
        (0..self.instructions.len()).flat_map(move |start| {
            let (instructions, step) = match self.loops.iter().find(|own| own.contains(&start)) {
                Some(own) if own.start == start => (own.clone(), self.tile_rows),
                Some(_) => (0..0, usize::MAX),
                None => (start..start + 1, usize::MAX),
            };
            (0..extent.tokens.max(1)).step_by(step).flat_map(move |first_row| {
                let extent = Extent { tokens: step.min(extent.tokens - first_row), ..extent };
                instructions.clone().map(move |instruction| Execution { instruction, first_row, extent })
            })
        })
    }

    /// Where in the frame a temporary lies.
    pub fn span(&self, operand: Operand) -> Option<Range<usize>> {
        let Variable { ty, home, .. } = self.variables[operand];
        let (offset, extent) = match home {
            Home::Frame(offset) => (offset, self.capacity),
            Home::Tile(offset) => (offset, self.tile(self.capacity, 0)),
            Home::Slot(_) | Home::View { .. } => return None,
        };
        Some(offset..offset.saturating_add(ty.bytes(extent)))
    }

    /// The bytes of an operand, or of its container, that come before the tile which starts at `first_row`.
    pub fn bytes_before(&self, operand: Operand, first_row: usize) -> usize {
        match self.variables[self.view(operand).0] {
            Variable { home: Home::Tile(_), .. } => 0,
            Variable { ty, .. } if ty.rows == Rows::Tokens => ty.bytes(Extent { tokens: first_row, scored: 0 }),
            Variable { .. } => 0,
        }
    }

    pub fn types(&self, operands: &[Operand]) -> Vec<Type> {
        operands.iter().map(|operand| self.variables[*operand].ty).collect()
    }

    /// Each op that has a cache, and that cache.
    pub fn caches(&self) -> impl Iterator<Item = (Cached, Operand)> {
        self.instructions.iter().filter_map(|instruction| match instruction.op {
            Op::Cached(op) => Some((op, *instruction.inputs.first()?)),
            _ => None,
        })
    }

    /// The variable whose memory an operand has, and its first column there.
    pub fn view(&self, operand: Operand) -> (Operand, usize) {
        match self.variables[operand].home {
            Home::View { of, first } => (of, first),
            Home::Slot(_) | Home::Frame(_) | Home::Tile(_) => (operand, 0),
        }
    }

    /// Whether this is a part of a well-typed split or join that lies at its place in the whole, so that nothing moves.
    pub fn is_in_place(&self, Instruction { op, inputs, outputs, .. }: &Instruction, at: Position) -> bool {
        let (split, whole, parts, part) = match (op, at) {
            (Op::Split(split), Position::Output(part)) => (split, inputs[0], outputs, part),
            (Op::Join(Join(split)), Position::Input(part)) => (split, outputs[0], inputs, part),
            _ => return false,
        };
        let (Home::View { of, first }, Some((offset, _))) = (self.variables[whole].home, split.places().nth(part))
        else {
            return false;
        };
        split.round() == self.variables[whole].ty.cols
            && self.variables[parts[part]].home == Home::View { of, first: first + offset }
    }

    /// For each part of a split or a join, whether it is in place. Other ops have none.
    pub fn parts_in_place(&self, instruction: &Instruction) -> Vec<bool> {
        let (count, position): (_, fn(_) -> _) = match instruction.op {
            Op::Split(_) => (instruction.outputs.len(), Position::Output),
            Op::Join(_) => (instruction.inputs.len(), Position::Input),
            _ => return Vec::new(),
        };
        (0..count).map(|part| self.is_in_place(instruction, position(part))).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Variable {
    pub name: String,
    pub ty: Type,
    pub home: Home,
    /// The rules that gave a slot its type.
    pub rules: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Home {
    /// Bound by each call. Slots come first among a body's variables, so slot `i` is `Call::bindings[i]`.
    Slot(Access),
    /// At this offset in the call's frame.
    Frame(usize),
    /// The same for a temporary that a loop makes anew for each tile, and that has room for only one.
    Tile(usize),
    /// The columns from `first` on of another variable, which ops use only through its views. Only GPUs have these.
    View { of: Operand, first: usize },
}

impl Home {
    /// A view's first column, and its container's width, are multiples of this.
    pub const VIEW_GRAIN: usize = 8;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    Read,
    /// Written before it is read.
    Write,
    /// Read, then replaced.
    Update,
}

/// An index into `Body::variables`.
pub type Operand = usize;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Instruction {
    pub op: Op,
    pub inputs: Vec<Operand>,
    pub outputs: Vec<Operand>,
    /// The op's scratch bytes in the frame.
    pub workspace: Range<usize>,
    /// The rules that shaped it.
    pub rules: Vec<String>,
}
