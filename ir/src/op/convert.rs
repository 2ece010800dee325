//! Changes of representation: casts between floats, and the decoding of 4-bit weights.

use super::typing::{exactly, expect, float, require};
use super::{Definition, Effect, Tape, Typing, settings, text};
use crate::{DType, Extent, Type};

settings! {
    /// `(x) -> x`, rounded to nearest even.
    pub struct Cast(pub DType);

    pub enum Codebook {
        Nf4,
        Fp4,
        /// E2M1 codes. Each scale is a byte `e` that stands for `2^(e - 127)`. Only a checkpoint has these.
        Mxfp4,
    }

    /// A 4-bit format, bit for bit that of bitsandbytes, or MXFP4.
    pub struct Scheme {
        pub codebook: Codebook,
        /// Weights that share a scale. Blocks run on across rows.
        pub block: usize,
        /// Whether the scales are themselves coded as bytes.
        pub double: bool,
    }

    /// One of the arrays that a quantized weight is stored as.
    pub enum Part {
        /// Element `2i` is the high nibble of byte `i`.
        Codes,
        /// One for each block: f32, or bytes if doubly quantized or MXFP4.
        Scales,
        /// An f32 for each 256 scales, then the scales' mean.
        NestedScales,
    }

    /// A matrix held as 4-bit codes. It takes an operand for each of its scheme's [`Scheme::parts`].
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
            Codebook::Mxfp4 => "mxfp4",
        };
        format!("{name}/{}{}", scheme.block, if scheme.double { "/double" } else { "" })
    };
    Dequantize: |op| format!("dequantize<{}>", op.weight.scheme);
}

impl Scheme {
    pub const BLOCKS: [usize; 8] = [32, 64, 128, 256, 512, 1024, 2048, 4096];
    /// Scales that share a nested scale.
    pub const NESTED_BLOCK: usize = 256;

    pub const MXFP4: Self = Self { codebook: Codebook::Mxfp4, block: 32, double: false };
    /// What MXFP4's codes stand for.
    pub const E2M1: [f32; 16] =
        [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

    /// The scale that one of MXFP4's bytes stands for. The least is subnormal, and the greatest infinite.
    pub const fn power_of_two(exponent: u8) -> f32 {
        f32::from_bits(if exponent == 0 { 1 << 22 } else { (exponent as u32) << 23 })
    }

    pub const fn has_exponents(self) -> bool {
        matches!(self.codebook, Codebook::Mxfp4)
    }

    /// As a spec writes it, if a spec can. Checkpoints and exports store it.
    pub fn setting(self) -> String {
        let name = match self.codebook {
            Codebook::Nf4 => "Nf4",
            Codebook::Fp4 => "Fp4",
            Codebook::Mxfp4 => return "Mxfp4".to_owned(),
        };
        format!("{name}(block: {}, double_quant: {})", self.block, self.double)
    }

    /// The table that layout, loading and the verifier all follow. Another format is other rows of it.
    pub fn parts(self) -> impl Iterator<Item = PartFormat> + Clone {
        let format = |part, dtype, per_block| PartFormat { part, dtype, per_block };
        let codes = format(Part::Codes, DType::U8, Some(self.block / 2));
        let scales =
            format(Part::Scales, if self.double || self.has_exponents() { DType::U8 } else { DType::F32 }, Some(1));
        [codes, scales].into_iter().chain(self.double.then_some(format(Part::NestedScales, DType::F32, None)))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PartFormat {
    pub part: Part,
    pub dtype: DType,
    /// Its elements for each block of weights. A part with none is tiny, and is never sharded or offloaded.
    pub per_block: Option<usize>,
}

impl Part {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Codes => "codes",
            Self::Scales => "scales",
            Self::NestedScales => "nested_scales",
        }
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

    /// The elements from one matrix to the next in a part.
    pub fn stride(self, format: PartFormat) -> usize {
        let nested = || self.blocks().div_ceil(Scheme::NESTED_BLOCK) + 1;
        format.per_block.map_or_else(nested, |each| self.blocks().saturating_mul(each))
    }

    /// Each part with its type, in the order of the operands.
    pub fn parts(self) -> impl Iterator<Item = (Part, Type)> + Clone {
        self.scheme.parts().map(move |format| {
            // The codes end with the last weight, even inside a block.
            let last = if format.part == Part::Codes { self.elements().div_ceil(2) } else { self.stride(format) };
            let len = self.stride(format).saturating_mul(self.matrices.saturating_sub(1)).saturating_add(last);
            (format.part, Type::vector(format.dtype, len))
        })
    }

    pub fn nested(self) -> Option<Type> {
        self.parts().find(|(part, _)| *part == Part::NestedScales).map(|(_, ty)| ty)
    }

    pub fn operands(self) -> usize {
        self.scheme.parts().count()
    }

    pub const fn elements(self) -> usize {
        self.rows.saturating_mul(self.cols)
    }

    pub const fn blocks(self) -> usize {
        self.elements().div_ceil(self.scheme.block)
    }

    pub fn bytes(self) -> usize {
        self.parts().map(|(_, ty)| ty.bytes(Extent::default())).fold(0, usize::saturating_add)
    }

    /// The type of the matrix that `parts` decode to.
    pub(super) fn decoded(self, parts: &[Type], dtype: DType) -> Result<Type, String> {
        require(Scheme::BLOCKS.contains(&self.scheme.block), "the block size is not one of 32, 64, … 4096")?;
        require(!self.scheme.has_exponents() || self.scheme == Scheme::MXFP4, "MXFP4 has no other blocks or scales")?;
        require((1..=super::RouterTopK::MAX_EXPERTS).contains(&self.matrices), "the stack is empty or too deep")?;
        require(parts.len() == self.operands(), "a 4-bit weight has the wrong number of parts")?;
        self.parts()
            .zip(parts)
            .try_for_each(|((part, ty), found)| expect(&format!("the part {}", part.name()), *found, ty))?;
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

    fn takes_from_host(&self, _input: usize) -> bool {
        true
    }

    fn is_tokenwise(&self, _inputs: &[Type]) -> bool {
        true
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
