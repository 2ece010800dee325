//! One op with its operands, and the means to write one down in a line.

use std::fmt;

use ftc_ir::op::{Op, Quantized};
use ftc_ir::{DType, Extent, Rows, Scalars, Type};
use ftc_reference::{self as reference, Array, Matrix};

use crate::random::Random;

/// Data is scaled so that results are of about size 1, which is what tolerances are relative to.
#[derive(Clone)]
pub struct Case {
    pub op: Op,
    pub types: Vec<Type>,
    pub inputs: Vec<Array>,
    pub scalars: Scalars,
    /// The size of the arguments of `exp`, where that is far above 1. It multiplies their rounding errors.
    pub exponent: f64,
}

impl Case {
    pub const fn tokens(&self) -> usize {
        self.scalars.extent.tokens
    }

    pub fn outputs(&self) -> Vec<Type> {
        self.op.infer(&self.types).unwrap_or_else(|reason| panic!("{self}: {reason}"))
    }

    pub fn unrounded(&self) -> Vec<Matrix> {
        reference::unrounded(&self.op, &self.inputs.iter().collect::<Vec<_>>(), self.scalars).expect("good indices")
    }

    pub fn evaluate(&self) -> Vec<Array> {
        reference::evaluate(&self.op, &self.types, &self.inputs.iter().collect::<Vec<_>>(), self.scalars)
    }

    /// Operands for another op in the same pass.
    pub fn sequel(&self) -> Operands {
        Operands { types: vec![], inputs: vec![], scalars: self.scalars, random: Random::new(self.inputs.len()) }
    }

    /// This case with the values of one float operand changed.
    pub fn edited(&self, input: usize, edit: impl FnOnce(&mut [f32])) -> Self {
        let (array, mut edited) = (&self.inputs[input], self.clone());
        let mut values = array.to_f32();
        edit(&mut values);
        edited.inputs[input] = Array::from_f32(array.dtype(), array.rows(), array.cols(), &values);
        edited
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let types: Vec<String> = self.types.iter().map(Type::to_string).collect();
        let Extent { tokens, scored } = self.scalars.extent;
        write!(f, "{}({}) at {tokens} tokens, {scored} scored", self.op, types.join(", "))
    }
}

pub const fn per_token(dtype: DType, cols: usize) -> Type {
    Type::new(dtype, Rows::Tokens, cols)
}

pub const fn per_scored(dtype: DType, cols: usize) -> Type {
    Type::new(dtype, Rows::Scored, cols)
}

/// A case in the making: each method appends operands.
#[derive(Clone)]
pub struct Operands {
    types: Vec<Type>,
    inputs: Vec<Array>,
    pub scalars: Scalars,
    random: Random,
}

impl Operands {
    /// No scalar is 0 or 1, so a kernel that ignores one fails.
    pub fn new(tokens: usize, scored: usize) -> Self {
        let extent = Extent { tokens, scored };
        let scalars = Scalars {
            extent,
            loss_weight: 0.7,
            step: 3,
            learning_rate: 0.3,
            gradient_scale: 0.8,
            shard: 2,
            block: 5,
            is_one_reply: false,
        };
        Self { types: vec![], inputs: vec![], scalars, random: Random::new(tokens << 16 | scored) }
    }

    pub fn tokens(tokens: usize) -> Self {
        Self::new(tokens, tokens / 2)
    }

    pub fn to(self, op: impl Into<Op>) -> Case {
        Case { op: op.into(), types: self.types, inputs: self.inputs, scalars: self.scalars, exponent: 1.0 }
    }

    pub fn array(mut self, ty: Type, array: Array) -> Self {
        self.types.push(ty);
        self.inputs.push(array);
        self
    }

    pub fn one_of(self, case: &Case, input: usize) -> Self {
        self.array(case.types[input], case.inputs[input].clone())
    }

    pub fn result_of(self, case: &Case, output: usize) -> Self {
        self.array(case.outputs()[output], case.evaluate().swap_remove(output))
    }

    pub fn all_of(self, case: &Case) -> Self {
        (0..case.inputs.len()).fold(self, |operands, input| operands.one_of(case, input))
    }

    /// `element` is given the element's number.
    pub fn floats(mut self, ty: Type, mut element: impl FnMut(usize, &mut Random) -> f32) -> Self {
        let rows = self.scalars.extent.rows(ty.rows);
        let values: Vec<f32> = (0..rows * ty.cols).map(|i| element(i, &mut self.random)).collect();
        self.array(ty, Array::from_f32(ty.dtype, rows, ty.cols, &values))
    }

    pub fn spread(self, ty: Type, deviation: f32) -> Self {
        self.floats(ty, |_, random| deviation * random.bell())
    }

    pub fn unit(self, ty: Type) -> Self {
        self.spread(ty, 1.0)
    }

    pub fn unit_if(self, wanted: bool, ty: Type) -> Self {
        if wanted { self.unit(ty) } else { self }
    }

    /// Operands of one type and `name` are equal, and so are staged at one address.
    pub fn named(self, ty: Type, name: usize) -> Self {
        let mut random = Random::new(usize::MAX - name);
        self.floats(ty, |_, _| random.bell())
    }

    pub fn indices(self, rows: Rows, indices: &[u32]) -> Self {
        self.array(Type::new(DType::Index, rows, 1), Array::from_indices(indices))
    }

    /// Indices below `limit`, from the highest to 0 by way of random ones.
    pub fn ids(mut self, rows: Rows, limit: usize) -> Self {
        let count = self.scalars.extent.rows(rows);
        let id = |row: usize| match row {
            0 => limit as u32 - 1,
            _ if row + 1 == count => 0,
            _ => self.random.word() % limit as u32,
        };
        let ids: Vec<u32> = (0..count).map(id).collect();
        self.indices(rows, &ids)
    }

    /// The pass's dropout keys.
    pub fn keys_if(self, wanted: bool) -> Self {
        let mut random = Random::new(0);
        let keys: Vec<u32> = (0..self.scalars.extent.tokens).map(|_| random.word()).collect();
        if wanted { self.indices(Rows::Tokens, &keys) } else { self }
    }

    /// The parts of a 4-bit matrix. They are drawn, not encoded, so that every code and scale byte turns up.
    pub fn quantized(self, weight: Quantized, deviation: f32) -> Self {
        let types = Vec::from_iter(weight.parts().map(|(_, ty)| ty));
        let mut codes = self.bytes(types[0]);
        if weight.scheme.has_exponents() {
            // The codes' own deviation is about 3.
            let least = ((deviation / 4.0).to_bits() >> 23) as u8;
            let bytes = Vec::from_iter((0..types[1].cols).map(|_| least + (codes.random.word() % 3) as u8));
            return codes.array(types[1], Array::from_bytes(DType::U8, 1, bytes.len(), &bytes));
        }
        let Some(nested) = weight.nested() else {
            return codes.floats(types[1], |_, random| deviation * random.between(1.0, 3.0));
        };
        let scale = |i: usize, random: &mut Random| {
            if (i + 1).is_multiple_of(nested.cols / weight.matrices) { 1.9 } else { random.between(0.5, 1.5) }
        };
        codes.bytes(types[1]).floats(nested, |i, random| deviation * scale(i, random))
    }

    fn bytes(mut self, ty: Type) -> Self {
        let bytes: Vec<u8> = (0..ty.cols).map(|_| self.random.word() as u8).collect();
        self.array(ty, Array::from_bytes(DType::U8, 1, ty.cols, &bytes))
    }
}

/// The deviation that gives a sum of `count` products the size 1.
pub fn share_of(count: usize) -> f32 {
    (count.max(1) as f32).sqrt().recip()
}
