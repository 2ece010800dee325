//! Runs a fast variant beside its plain twin, on random data in the shapes of a plan's own ops.

use ftc_ir::op::{AttentionGrad, AttentionRopeGrad, MatMul, Op, Product, Quantized, Term};
use ftc_ir::{DType, Extent, Plan, Result, Rows, Scalars, Type};
use ftc_op_suite::case::Operands;
use ftc_reference::Array;

use super::{Bench, Layout, POISON};
use crate::kernels::{self, Shape, Step, Variant, Variants};
use crate::lowering::{instructions, shapes};

/// Enough to fill a card. More would only take longer.
const MOST_TOKENS: usize = 4096;
const MOST_EXPERTS: usize = 16;
const GUARD_BYTES: usize = 256;
/// Random values repeat after this many, which no row's length divides.
const PERIOD: usize = 65_537;
const RUNS: usize = 3;
/// Results are compared in tiles, so that a fault in one corner does not drown in the rest.
const TILE: [usize; 2] = [16, 64];
/// Of a tile's norm. Two kernels that round alike but add in other orders differ by a fifth of this in bf16.
const TOLERANCE: f32 = 0.02;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Probe {
    op: Op,
    inputs: Vec<Shape>,
    outputs: Vec<Shape>,
    bucket: Extent,
    record_len: usize,
}

impl Probe {
    /// One for each op that the variant would run, at the size of the first program that has it.
    pub fn all(plan: &Plan, variant: Variant) -> Vec<Self> {
        let mut probes = Vec::new();
        for (body, instruction, capacity) in instructions(plan) {
            let (inputs, outputs) = (shapes(body, &instruction.inputs, 0), shapes(body, &instruction.outputs, 0));
            let (op, bucket) =
                (instruction.op.clone(), Extent { tokens: capacity.tokens.min(MOST_TOKENS), ..capacity });
            let positions =
                if matches!(op, Op::AttentionRopeGrad(_)) { capacity.rows(inputs[0].ty.rows) } else { usize::MAX };
            let record_len = capacity.tokens.div_ceil(plan.training.micro_batch).min(positions);
            let probe = Self { op, inputs, outputs, bucket, record_len };
            let is_known = |known: &Self| known.op == probe.op && known.types() == probe.types();
            if probe.uses(variant) && !probes.iter().any(is_known) {
                probes.push(probe);
            }
        }
        probes.into_iter().map(|probe| probe.with_few_experts().unwrap_or(probe)).collect()
    }

    fn types(&self) -> Vec<Type> {
        self.inputs.iter().map(|shape| shape.ty).collect()
    }

    fn uses(&self, variant: Variant) -> bool {
        self.steps(Some(variant)).iter().flat_map(Step::launches).any(|it| it.module.variant() == Some(variant))
    }

    pub fn steps(&self, variant: Option<Variant>) -> Vec<Step> {
        kernels::lower(&self.op, &self.inputs, &self.outputs, self.bucket, 1, &Variants::from_iter(variant))
    }

    /// `None` if it has few already. Each expert keeps its number of rows.
    fn with_few_experts(&self) -> Option<Self> {
        let (Op::MatMul(op), types) = (&self.op, self.types()) else { return None };
        let (mut products, mut fewer, mut tokens) = (Vec::new(), Vec::new(), self.bucket.tokens);
        for own in op.split_operands(&types) {
            let experts = own.experts().filter(|experts| *experts > MOST_EXPERTS)?;
            tokens = (self.bucket.tokens * MOST_EXPERTS).div_ceil(experts);
            fewer.extend(own.start.copied().into_iter().chain([Type::vector(DType::Route, MOST_EXPERTS + 1)]));
            let mut terms = Vec::new();
            for it in own.terms() {
                let quantized = it.term.quantized.map(|weight| Quantized { matrices: MOST_EXPERTS, ..weight });
                let rows = Rows::Fixed(Extent::default().rows(it.rhs[0].rows) / experts * MOST_EXPERTS);
                let rhs =
                    quantized.map_or(vec![Type { rows, ..it.rhs[0] }], |it| it.parts().map(|(_, ty)| ty).collect());
                fewer.extend([*it.lhs].into_iter().chain(rhs).chain(it.keys.copied()));
                terms.push(Term { quantized, ..it.term });
            }
            products.push(Product { terms, ..own.product.clone() });
        }
        let op = Op::from(MatMul { products });
        op.infer(&fewer).ok()?.into_iter().eq(self.outputs.iter().map(|shape| shape.ty)).then_some(())?;
        let inputs = fewer.into_iter().map(Shape::from).collect();
        Some(Self { op, inputs, bucket: Extent { tokens, scored: 0 }, ..self.clone() })
    }

    /// The pass ends within a tile.
    fn extent(&self) -> Extent {
        Extent { tokens: self.bucket.tokens - self.bucket.tokens.min(12) / 4, scored: 0 }
    }

    fn operand(&self, input: usize) -> Vec<u8> {
        let (ty, extent) = (self.inputs[input].ty, self.extent());
        let random =
            |dtype| Operands::new(input, 0).spread(Type::vector(dtype, PERIOD), 0.25).to(self.op.clone()).inputs;
        let words = |words: Vec<u32>| bytemuck::cast_slice(&words).to_vec();
        let pattern = match (ty.dtype, ty.rows) {
            (DType::Route, Rows::Fixed(_)) => {
                let (rows, experts) = (extent.rows(self.outputs[0].ty.rows), ty.cols - 1);
                // Each pair of experts shares its rows unevenly.
                words(
                    (0..=experts)
                        .map(|it| (if it < experts { 3 * it - it % 2 } else { 3 * it } * rows / (3 * experts)) as u32)
                        .collect(),
                )
            }
            // A prompt and two responses, each a third of a record.
            (DType::Index, _) if self.shares_prompts() => {
                let (len, third) = (self.record_len as u32, self.record_len as u32 / 3);
                let token = |token: u32| {
                    let (start, is_second) = (token / len * len, token % len >= 2 * third);
                    let skipped = if is_second { third } else { 0 };
                    match ty.cols {
                        1 => vec![token % len - skipped],
                        _ => vec![start + third, start + third + skipped],
                    }
                };
                words((0..extent.tokens as u32).flat_map(token).collect())
            }
            (DType::Index | DType::Route, _) => words((0..self.record_len as u32).collect()),
            (DType::U8, _) => {
                let is_exponent = self.has_exponents() && self.inputs[input - 1].ty.dtype == DType::U8;
                let noise = random(DType::F32);
                noise[0]
                    .bytes()
                    .iter()
                    .skip(1)
                    .step_by(4)
                    .map(|byte| if is_exponent { 122 + byte % 3 } else { *byte })
                    .collect()
            }
            (float, _) => random(float)[0].bytes().to_vec(),
        };
        let mut bytes = pattern.repeat(ty.bytes(extent).div_ceil(pattern.len()));
        bytes.truncate(ty.bytes(extent));
        bytes.resize(ty.bytes(self.bucket), 0);
        self.inputs[input].spread(&bytes, POISON)
    }

    fn shares_prompts(&self) -> bool {
        matches!(self.op, Op::Attention(op) | Op::AttentionGrad(AttentionGrad(op)) | Op::AttentionRopeGrad(AttentionRopeGrad(op)) if op.gaps)
    }

    fn has_exponents(&self) -> bool {
        let Op::MatMul(op) = &self.op else { return false };
        op.products
            .iter()
            .flat_map(|it| &it.terms)
            .any(|it| it.quantized.is_some_and(|weight| weight.scheme.has_exponents()))
    }

    /// The seconds of the plain twin and of the variant, or how the variant is wrong. `before_variant` is told when the
    /// twin has run, after which a failure is the variant's.
    pub fn run(
        &self,
        bench: &mut Bench,
        variant: Variant,
        before_variant: &dyn Fn(),
    ) -> Result<Result<[f64; 2], String>> {
        let layout = Layout::of(&self.op, &self.types(), self.bucket);
        let blank = self.outputs.iter().map(|shape| vec![POISON; shape.bytes(self.bucket)]);
        let mut start = Vec::from_iter((0..self.inputs.len()).map(|input| self.operand(input)).chain(blank));
        start.iter_mut().for_each(|bytes| bytes.extend([POISON; GUARD_BYTES]));
        let scalars = Scalars { extent: self.extent(), ..Scalars::default() };
        let (mut firsts, mut seconds) = ([None, None], [f64::INFINITY; 2]);
        for (side, variant) in [None, Some(variant)].into_iter().enumerate().cycle().take(2 * RUNS) {
            if variant.is_some() {
                before_variant();
            }
            let mut buffers = start.clone();
            // SAFETY: the op accepts the types, and every size is that of the bucket which the steps are for.
            if unsafe { bench.run(&self.steps(variant), scalars, &mut buffers, &layout) }?.is_err() {
                return Ok(Err("it refused a good index".to_owned()));
            }
            seconds[side] = seconds[side].min(bench.seconds());
            match &firsts[side] {
                None => firsts[side] = Some(buffers),
                Some(first) if variant.is_some() && *first != buffers => {
                    return Ok(Err("its bits vary from run to run".to_owned()));
                }
                Some(_) => {}
            }
        }
        let [plain, fast] = firsts.map(Option::unwrap_or_default);
        Ok(self
            .difference(&layout, &plain, &fast)
            .map_or(Ok(seconds), |fault| Err(format!("in `{}`, {fault}", self.op))))
    }

    fn difference(&self, layout: &Layout, plain: &[Vec<u8>], fast: &[Vec<u8>]) -> Option<String> {
        let is_stray = |at: usize| match layout.outputs.contains(&at) {
            true => plain[at].last_chunk::<GUARD_BYTES>() != fast[at].last_chunk(),
            false => plain[at] != fast[at],
        };
        if (0..plain.len()).any(is_stray) {
            return Some("it writes outside its results".to_owned());
        }
        layout.outputs.iter().zip(&self.outputs).enumerate().find_map(|(output, (at, shape))| {
            let (rows, Type { dtype, cols, .. }) = (self.bucket.rows(shape.ty.rows), shape.ty);
            let values = |bytes: &[u8]| {
                let own = shape.gather(&bytes[..shape.bytes(self.bucket)], POISON)?;
                Some(Array::from_bytes(dtype, rows, cols, &own).to_f32())
            };
            let Some((plain, fast)) = values(&plain[*at]).zip(values(&fast[*at])) else {
                return Some("it writes between the rows of a result".to_owned());
            };
            worst_tile(&plain, &fast, cols)
                .map(|[row, col]| format!("result {output} differs from the plain kernel's near [{row}, {col}]"))
        })
    }
}

/// The corner of a tile in which two matrices differ by too much. One that is nearly zero is held to the others' size.
fn worst_tile(plain: &[f32], fast: &[f32], cols: usize) -> Option<[usize; 2]> {
    let across = cols.div_ceil(TILE[1]);
    let mut tiles = vec![[0f32; 2]; (plain.len() / cols).div_ceil(TILE[0]) * across];
    for (row, (plain, fast)) in plain.chunks(cols).zip(fast.chunks(cols)).enumerate() {
        let runs = plain.chunks(TILE[1]).zip(fast.chunks(TILE[1]));
        for ([size, error], (plain, fast)) in tiles[row / TILE[0] * across..].iter_mut().zip(runs) {
            plain.iter().zip(fast).for_each(|(a, b)| (*size, *error) = (*size + a * a, *error + (a - b) * (a - b)));
        }
    }
    let least = tiles.iter().map(|[size, _]| size).sum::<f32>() / tiles.len() as f32 / 100.0;
    let is_close = |[size, error]: &[f32; 2]| *error <= TOLERANCE * TOLERANCE * size.max(least);
    tiles.iter().position(|tile| !is_close(tile)).map(|tile| [tile / across * TILE[0], tile % across * TILE[1]])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_term_that_one_tile_lacks_is_found_and_so_is_a_nan() {
        let plain = Vec::from_iter((0..64 * 128).map(|at| (at as f32).sin()));
        let changed = |change: fn(f32) -> f32| {
            let in_tile = |at: usize| (32..48).contains(&(at / 128)) && at % 128 >= 64;
            let fast = plain.iter().enumerate().map(|(at, x)| if in_tile(at) { change(*x) } else { *x });
            worst_tile(&plain, &Vec::from_iter(fast), 128)
        };
        assert_eq!(
            [changed(|x| x * 1.004), changed(|x| x * 0.97), changed(|_| f32::NAN)],
            [None, Some([32, 64]), Some([32, 64])]
        );
    }
}
