//! Changes of representation: casts between floats, and the decoding of 4-bit weights.

use super::typing::{exactly, expect, float, require};
use super::{Definition, Effect, Tape, Typing, settings, text};
use crate::{DType, Type};

settings! {
    /// `(x) -> x`, rounded to nearest even.
    pub struct Cast(pub DType);

    pub enum Codebook {
        Nf4,
        Fp4,
    }

    /// A 4-bit format, bit for bit that of bitsandbytes.
    pub struct Scheme {
        pub codebook: Codebook,
        /// Weights that share a scale. Blocks run on across rows.
        pub block: usize,
        /// Whether the scales are themselves coded as bytes.
        pub double: bool,
    }

    /// A matrix held as 4-bit codes. It takes [`Quantized::operands`] operands:
    ///
    /// - codes: element `2i` is the high nibble of byte `i`;
    /// - scales: one for each block, f32, or bytes if doubly quantized;
    /// - if doubly quantized, f32 nested scales: one for each 256 scales, then the scales' mean.
    ///
    /// In a stack, each matrix is quantized by itself. They follow each other in every operand, each from a new block.
    pub struct Quantized {
        pub scheme: Scheme,
        /// 1, or the experts of a stack. All the other sizes are those of one matrix.
        pub matrices: usize,
        pub rows: usize,
        pub cols: usize,
    }

    /// `(codes, scales, [nested]) -> matrix`.
    pub struct Dequantize {
        pub weight: Quantized,
        pub dtype: DType,
    }
}

text! {
    Cast: |Cast(dtype)| format!("cast<{dtype}>");
    Scheme: |scheme| {
        let name = match scheme.codebook {
            Codebook::Nf4 => "nf4",
            Codebook::Fp4 => "fp4",
        };
        format!("{name}/{}{}", scheme.block, if scheme.double { "/double" } else { "" })
    };
    Dequantize: |op| format!("dequantize<{}>", op.weight.scheme);
}

impl Scheme {
    pub const BLOCKS: [usize; 8] = [32, 64, 128, 256, 512, 1024, 2048, 4096];
    /// Scales that share a nested scale.
    pub const NESTED_BLOCK: usize = 256;

    /// As a spec writes it. Checkpoints and exports store it.
    pub fn setting(self) -> String {
        let name = match self.codebook {
            Codebook::Nf4 => "Nf4",
            Codebook::Fp4 => "Fp4",
        };
        format!("{name}(block: {}, double_quant: {})", self.block, self.double)
    }

    pub const fn scale_dtype(self) -> DType {
        if self.double { DType::U8 } else { DType::F32 }
    }
}

impl Quantized {
    pub const fn matrix(scheme: Scheme, rows: usize, cols: usize) -> Self {
        Self { scheme, matrices: 1, rows, cols }
    }

    /// Any one matrix of the stack.
    pub const fn one(self) -> Self {
        Self { matrices: 1, ..self }
    }

    /// The elements from one matrix to the next in each operand.
    pub const fn strides(self) -> [usize; 3] {
        let blocks = self.blocks();
        [blocks.saturating_mul(self.scheme.block / 2), blocks, blocks.div_ceil(Scheme::NESTED_BLOCK) + 1]
    }

    /// The elements of an operand in the first `matrices`.
    const fn before(self, operand: usize, matrices: usize) -> usize {
        self.strides()[operand].saturating_mul(matrices)
    }

    pub const fn operands(self) -> usize {
        2 + self.scheme.double as usize
    }

    pub const fn elements(self) -> usize {
        self.rows.saturating_mul(self.cols)
    }

    pub const fn blocks(self) -> usize {
        self.elements().div_ceil(self.scheme.block)
    }

    pub const fn codes(self) -> Type {
        Type::vector(
            DType::U8,
            self.before(0, self.matrices.saturating_sub(1)).saturating_add(self.elements().div_ceil(2)),
        )
    }

    pub const fn scales(self) -> Type {
        Type::vector(self.scheme.scale_dtype(), self.before(1, self.matrices))
    }

    pub fn nested(self) -> Option<Type> {
        self.scheme.double.then(|| Type::vector(DType::F32, self.before(2, self.matrices)))
    }

    /// The type of the matrix that `parts` decode to.
    pub(super) fn decoded(self, parts: &[Type], dtype: DType) -> Result<Type, String> {
        require(Scheme::BLOCKS.contains(&self.scheme.block), "the block size is not one of 32, 64, … 4096")?;
        require((1..=super::RouterTopK::MAX_EXPERTS).contains(&self.matrices), "the stack is empty or too deep")?;
        require(parts.len() == self.operands(), "a 4-bit weight has the wrong number of parts")?;
        expect("the codes", parts[0], self.codes())?;
        expect("the scales", parts[1], self.scales())?;
        self.nested().map_or(Ok(()), |nested| expect("the nested scales", parts[2], nested))?;
        float("the decoded weight", Type::matrix(dtype, self.rows.saturating_mul(self.matrices), self.cols))
    }
}

impl Definition for Cast {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [x] = exactly(inputs)?;
        require(
            x.dtype == self.0 || x.dtype.size() != 2 || self.0.size() != 2,
            "there is no cast between 16-bit types",
        )?;
        Ok(vec![float("the result of a cast", float("the operand of a cast", x)?.with_dtype(self.0))?])
    }

    fn effect(&self, _output: usize) -> Effect {
        Effect::Convert(0)
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let from = tape.inputs()[0].ty.dtype;
        tape.derive(0, Self(from), &[tape.grad_output()]);
        Some(())
    }
}

impl Definition for Dequantize {
    fn infer(&self, inputs: &[Type]) -> Typing {
        Ok(vec![self.weight.decoded(inputs, self.dtype)?])
    }
}
