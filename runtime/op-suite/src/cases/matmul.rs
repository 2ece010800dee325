//! Matrix products and 4-bit weights.

use ftc_ir::op::Layout::{Nn, Nt, Tn};
use ftc_ir::op::{Codebook, Dequantize, Dropout, Layout, MatMul, Op, Product, Quantized, Scheme, Start, Term};
use ftc_ir::{DType, Scalars, Type};

use crate::case::{Case, Operands, per_token, share_of};
use crate::scope::{Scope, Sizes};
use crate::tolerance::{narrowing, sum};

pub const SCHEMES: [Scheme; 7] = [
    Scheme { codebook: Codebook::Nf4, block: 64, double: true },
    Scheme { codebook: Codebook::Fp4, block: 64, double: false },
    Scheme { codebook: Codebook::Nf4, block: 32, double: false },
    Scheme { codebook: Codebook::Nf4, block: 128, double: false },
    Scheme { codebook: Codebook::Fp4, block: 32, double: true },
    Scheme { codebook: Codebook::Fp4, block: 4096, double: true },
    Scheme::MXFP4,
];

/// `(tokens, outputs, inputs)` of a linear layer. Each layout puts a different one in the depth. Of the quick ones,
/// the first is large enough for cuBLASLt and the square tiles, and the others are an adapter's. All are deep enough for a
/// pipeline to use a stage again, and the last for its depth to be shared among blocks.
const LAYERS: Sizes<(usize, usize, usize)> = Sizes {
    quick: &[(71, 72, 168), (71, 8, 328), (523, 8, 64)],
    more: &[
        (0, 5, 7),
        (1, 1, 1),
        (2, 3, 5),
        (1, 67, 131),
        (13, 33, 1),
        (7, 17, 33),
        (6, 16, 64),
        (24, 96, 192),
        (25, 65, 129),
        (9, 40, 72),
        (49, 31, 258),
        (67, 16, 576),
        (67, 576, 8),
        (5, 19, 1031),
        (3, 4099, 17),
        (1031, 9, 19),
        (37, 13, 2051),
        (1, 577, 1088),
        (641, 193, 5),
        (13, 641, 65),
        (769, 65, 33),
        (73, 193, 385),
        (523, 16, 136),
        (131, 136, 264),
        (9, 72, 1032),
    ],
};

/// `(matrices, rows, columns)`.
const STACKS: Sizes<(usize, usize, usize)> = Sizes {
    quick: &[(1, 72, 64)],
    more: &[(1, 1, 1), (1, 3, 7), (1, 2, 64), (1, 17, 33), (1, 129, 131), (1, 257, 1031), (3, 3, 7), (2, 130, 128)],
};

pub fn dequantize(dtype: DType, scope: Scope) -> Vec<Case> {
    let cases = SCHEMES.into_iter().flat_map(|scheme| {
        STACKS.of(scope).map(move |(matrices, rows, cols)| {
            let weight = Quantized { scheme, matrices, rows, cols };
            Operands::tokens(0).quantized(weight, 1.0).to(Dequantize { weight, dtype })
        })
    });
    cases.collect()
}

/// One term, as a product of a linear layer.
#[derive(Clone, Copy)]
struct Layer {
    layout: Layout,
    outputs: usize,
    inputs: usize,
    scheme: Option<Scheme>,
    dropout: Option<Dropout>,
    /// Left operands of one type and name are one tensor.
    name: usize,
}

impl Layer {
    const fn new(layout: Layout, outputs: usize, inputs: usize) -> Self {
        Self { layout, outputs, inputs, scheme: None, dropout: None, name: 0 }
    }

    fn coded(self, scheme: Option<Scheme>) -> Self {
        Self { scheme, ..self }
    }

    fn dropped(self, site: u32) -> Self {
        Self { dropout: Some(Dropout { rate: 0.25.into(), site }), ..self }
    }

    fn named(self, name: usize) -> Self {
        Self { name, ..self }
    }

    fn term(self) -> Term {
        let quantized = self.scheme.map(|scheme| Quantized::matrix(scheme, self.outputs, self.inputs));
        Term { quantized, dropout: self.dropout, ..Term::plain(self.layout) }
    }

    /// The left and right operands and the result.
    fn types(self, dtype: DType) -> [Type; 3] {
        let (x, y) = (per_token(dtype, self.inputs), per_token(dtype, self.outputs));
        let weight = Type::matrix(dtype, self.outputs, self.inputs);
        match self.layout {
            Nt => [x, weight, y],
            Nn => [y, weight, x],
            Tn => [y, x, weight],
        }
    }

    fn append(self, operands: Operands, dtype: DType) -> Operands {
        let [lhs, rhs, _] = self.types(dtype);
        let deviation = share_of(if self.layout == Tn { operands.scalars.extent.tokens } else { lhs.cols });
        let operands = operands.named(lhs, self.name);
        let operands = match self.term().quantized {
            Some(weight) => operands.quantized(weight, deviation),
            None => operands.spread(rhs, deviation),
        };
        operands.keys_if(self.dropout.is_some())
    }
}

/// `(start, bias, scale, wide)`.
type Epilogue = (Start, bool, f32, bool);

const BARE: Epilogue = (Start::Zero, false, 1.0, false);
const SCALED: Epilogue = (Start::Zero, false, 0.6, false);
const BIASED: Epilogue = (Start::Zero, true, 1.0, false);
const ADDED: Epilogue = (Start::Addend, false, 1.0, false);
const SUMMED: Epilogue = (Start::Sum, false, 0.6, true);
const EVERYTHING: Epilogue = (Start::Addend, true, -0.6, false);

fn case(dtype: DType, tokens: usize, products: &[(Epilogue, Vec<Layer>)]) -> Case {
    let (mut operands, mut op) = (Operands::tokens(tokens), MatMul { products: vec![] });
    for &((start, bias, scale, wide), ref layers) in products {
        let [.., result] = layers[0].types(dtype);
        operands = operands.unit_if(start != Start::Zero, if wide { result.with_dtype(DType::F32) } else { result });
        operands = operands.unit_if(bias, Type::vector(dtype, result.cols));
        operands = layers.iter().fold(operands, |operands, layer| layer.append(operands, dtype));
        let terms = layers.iter().map(|layer| layer.term()).collect();
        op.products.push(Product { start, bias, grouped: false, scale: scale.into(), terms, wide });
    }
    operands.to(op)
}

/// Every size in every layout: plain, with dropout and an epilogue, and in two schemes, which take turns.
fn single_terms(dtype: DType, scope: Scope) -> Vec<Case> {
    let mut cases = vec![];
    for (turn, (tokens, outputs, inputs)) in LAYERS.of(scope).enumerate() {
        for layout in [Nt, Nn, Tn] {
            let layer = Layer::new(layout, outputs, inputs);
            let mut variants = vec![(BARE, layer), (SUMMED, layer), (EVERYTHING, layer.dropped(1))];
            if layout != Tn {
                let other = SCHEMES[1 + turn % (SCHEMES.len() - 1)];
                variants.extend([(BARE, layer.coded(Some(SCHEMES[0]))), (EVERYTHING, layer.coded(Some(other)))]);
            }
            cases.extend(variants.into_iter().map(|(epilogue, layer)| case(dtype, tokens, &[(epilogue, vec![layer])])));
        }
    }
    cases
}

fn every_epilogue(dtype: DType) -> Vec<Case> {
    let starts =
        [(Start::Zero, false), (Start::Zero, true), (Start::Addend, false), (Start::Addend, true), (Start::Sum, true)];
    let mut cases = vec![];
    for (start, wide) in starts {
        for (bias, scale) in [(false, 1.0), (false, 0.6), (true, 1.0), (true, 0.6)] {
            // With no tokens a weight's gradient has no depth, and is its epilogue alone.
            for (layout, tokens) in [(Nt, 19), (Nn, 19), (Tn, 19), (Tn, 0)] {
                cases.push(case(dtype, tokens, &[((start, bias, scale, wide), vec![Layer::new(layout, 35, 37)])]));
            }
        }
    }
    cases
}

/// What fusion makes of a Q, K and V with adapters, forward and backward; then mixtures that it never makes.
fn fused(dtype: DType, (tokens, hidden, kv, rank): (usize, usize, usize, usize), scheme: Option<Scheme>) -> Vec<Case> {
    let widths = [(0, hidden), (1, kv), (2, kv)];
    let base = |layout, width| Layer::new(layout, width, hidden).coded(scheme);
    let down = |layout| Layer::new(layout, rank, hidden);
    let up = |layout, width| Layer::new(layout, width, rank);
    let mut ops: Vec<Vec<(Epilogue, Vec<Layer>)>> = vec![
        widths.map(|(i, width)| (BIASED, vec![base(Nt, width), up(Nt, width).named(i)])).into(),
        widths.map(|(i, width)| (SCALED, vec![up(Nn, width).named(i)])).into(),
        widths.map(|(i, width)| (SUMMED, vec![up(Tn, width).named(i)])).into(),
    ];
    for dropout in [false, true] {
        let down = |layout, i: usize| if dropout { down(layout).dropped(i as u32) } else { down(layout) };
        let input_gradient = widths.iter().flat_map(|&(i, width)| [base(Nn, width).named(i), down(Nn, i).named(i)]);
        ops.push(widths.map(|(i, _)| (SCALED, vec![down(Nt, i)])).into());
        ops.push(widths.map(|(i, _)| (SUMMED, vec![down(Tn, i).named(i)])).into());
        ops.push(vec![(ADDED, input_gradient.collect())]);
    }
    ops.push(vec![
        (BARE, vec![base(Nt, kv)]),
        (BARE, vec![base(Nt, kv).dropped(0)]),
        (SUMMED, vec![down(Tn), down(Tn).dropped(1), down(Tn).named(1)]),
        (EVERYTHING, vec![base(Nn, hidden).dropped(2), base(Nt, hidden), down(Nn), down(Nn).dropped(3)]),
        (SUMMED, vec![down(Nt)]),
        (SUMMED, vec![Layer::new(Tn, hidden, kv)]),
    ]);
    ops.iter().map(|products| case(dtype, tokens, products)).collect()
}

/// More products, and more terms, than a kernel is likely to plan for at once.
fn crowds(dtype: DType) -> [Case; 2] {
    let products: Vec<_> = (1..=37).map(|outputs| (BARE, vec![Layer::new(Nt, outputs, 33)])).collect();
    let terms = (1..=37).map(|inputs| Layer::new(Nt, 19, inputs)).collect();
    [case(dtype, 11, &products), case(dtype, 11, &[((Start::Zero, false, 0.2, false), terms)])]
}

pub fn products(dtype: DType, scope: Scope) -> Vec<Case> {
    let blocks = [(0, 8, 4, 2), (1, 64, 32, 8), (11, 21, 7, 3), (53, 192, 64, 16), (71, 197, 65, 5)];
    let blocks =
        blocks.into_iter().flat_map(|block| [None, Some(SCHEMES[0])].map(|scheme| fused(dtype, block, scheme)));
    let more = scope.if_full(|| [every_epilogue(dtype), crowds(dtype).into()].into_iter().chain(blocks).flatten());
    let cases = Vec::from_iter(single_terms(dtype, scope).into_iter().chain(more));
    let of_one_reply = |case: &Case| Case { scalars: Scalars { is_one_reply: true, ..case.scalars }, ..case.clone() };
    let one_row = Vec::from_iter(cases.iter().filter(|case| case.tokens() == 1).map(of_one_reply));
    [cases, one_row].concat()
}

pub fn noise(case: &Case, output: usize) -> Option<f64> {
    let Op::MatMul(op) = &case.op else { panic!("{case} is not a product") };
    let (mut depth, mut narrowed) = (0, 0.0);
    for term in op.split_operands(&case.inputs).nth(output)?.terms() {
        depth += if term.term.layout == Tn { term.lhs.rows() } else { term.lhs.cols() };
        if term.term.dropout.is_some() && term.term.layout != Nn {
            narrowed = narrowing(term.lhs.dtype());
        }
    }
    Some(sum(depth) + narrowed)
}
