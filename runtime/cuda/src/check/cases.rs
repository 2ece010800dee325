//! Small uses of every op, which between them launch every kernel.

use ftc_ir::formula::activations::ACTIVATIONS;
use ftc_ir::formula::{Formula, Unary};
use ftc_ir::op::*;
use ftc_ir::{DType, Extent, Rows, Scalars, Type};
use ftc_reference::{self as reference, Array};

/// Two records, the first longer than a tile of attention.
const RECORDS: [u32; 2] = [67, 4];
const WIDTH: usize = 64;
const VOCABULARY: usize = 72;

pub const SCALARS: Scalars = Scalars {
    extent: Extent { tokens: (RECORDS[0] + RECORDS[1]) as usize, scored: 19 },
    loss_weight: 0.7,
    step: 3,
    learning_rate: 0.3,
    gradient_scale: 0.8,
    shard: 1,
    block: 5,
};

pub type Operand = (Type, Array);
pub type Case = (Op, Vec<Operand>);

/// Draws operands, each different from the last.
pub struct Source(pub u64);

impl Source {
    fn words(&mut self, count: usize) -> Vec<u32> {
        let mut words = vec![0; count];
        self.0 += 1;
        blake3::Hasher::new().update(&self.0.to_le_bytes()).finalize_xof().fill(bytemuck::cast_slice_mut(&mut words));
        words
    }

    fn between(&mut self, ty: Type, low: f32, high: f32) -> Operand {
        let words = self.words(ty.elements(SCALARS.extent));
        let values: Vec<_> = words.iter().map(|word| low + (high - low) * (*word as f32 / u32::MAX as f32)).collect();
        (ty, Array::from_f32(ty.dtype, SCALARS.extent.rows(ty.rows), ty.cols, &values))
    }

    pub fn floats(&mut self, ty: Type) -> Operand {
        self.between(ty, -1.0, 1.0)
    }

    fn each(&mut self, types: &[Type]) -> Vec<Operand> {
        types.iter().map(|ty| self.floats(*ty)).collect()
    }

    fn below(&mut self, rows: Rows, limit: u32) -> Operand {
        indices(rows, self.words(SCALARS.extent.rows(rows)).into_iter().map(|word| word % limit))
    }

    fn quantized(&mut self, weight: Quantized) -> Vec<Operand> {
        let parts = [weight.codes(), weight.scales()].into_iter().chain(weight.nested());
        let part = |ty: Type| match ty.dtype {
            DType::U8 => {
                (ty, Array::from_bytes(ty.dtype, 1, ty.cols, &bytemuck::cast_slice(&self.words(ty.cols))[..ty.cols]))
            }
            _ => self.between(ty, 0.5, 1.0),
        };
        parts.map(part).collect()
    }
}

fn indices(rows: Rows, values: impl Iterator<Item = u32>) -> Operand {
    (Type::new(DType::Index, rows, 1), Array::from_indices(&values.collect::<Vec<_>>()))
}

fn positions() -> Operand {
    indices(Rows::Tokens, RECORDS.into_iter().flat_map(|len| 0..len))
}

fn case(op: impl Into<Op>, operands: impl IntoIterator<Item = Vec<Operand>>) -> Case {
    (op.into(), operands.into_iter().flatten().collect())
}

/// The results of a case, as the operands of its gradient.
fn results((op, operands): &Case) -> Vec<Operand> {
    let (types, arrays): (Vec<_>, Vec<_>) = operands.iter().map(|(ty, array)| (*ty, array)).unzip();
    op.infer(&types).into_iter().flatten().zip(reference::evaluate(op, &types, &arrays, SCALARS)).collect()
}

fn dropout() -> Dropout {
    Dropout { rate: 0.25.into(), site: 2 }
}

pub const fn scheme(codebook: Codebook, double: bool) -> Scheme {
    Scheme { codebook, block: 64, double }
}

fn rowwise(dtype: DType, s: &mut Source) -> Vec<Case> {
    let [x, picked] = [Rows::Tokens, Rows::Scored].map(|rows| Type::new(dtype, rows, WIDTH));
    let (row, sums, table) =
        (Type::vector(dtype, WIDTH), Type::vector(DType::F32, WIDTH), Type::matrix(dtype, VOCABULARY, WIDTH));
    let (ids, keys) = (vec![s.below(Rows::Tokens, VOCABULARY as u32)], vec![s.below(Rows::Tokens, u32::MAX)]);
    let chosen = vec![indices(Rows::Scored, (0..SCALARS.extent.scored as u32).map(|row| 3 * row + 1))];
    let [rms, layer] = [false, true].map(|centered| Norm { eps: 1e-5.into(), centered });
    let angles = Type::matrix(DType::F32, RECORDS[0] as usize, 32);
    let mut cases = vec![
        case(Cast(dtype), [s.each(&[x.with_dtype(DType::F32)])]),
        case(Cast(DType::F32), [s.each(&[x])]),
        case(Cast(dtype), [s.each(&[x])]),
        case(Zero(x), []),
        case(Embed::default(), [s.each(&[table]), ids.clone()]),
        case(EmbedGrad(Embed::default()), [s.each(&[table.with_dtype(DType::F32), x]), ids]),
        case(SelectRows, [s.each(&[x]), chosen.clone()]),
        case(SelectRowsGrad, [s.each(&[picked]), chosen]),
        case(Map::add(), [s.each(&[x, row])]),
        case(Accumulate, [s.each(&[sums, x])]),
        case(dropout(), [s.each(&[x]), keys]),
        case(layer, [s.each(&[x, row, row])]),
        case(rms, [s.each(&[x, Type { cols: 16, ..row }])]),
        case(NormGrad { norm: rms, addend: true }, [s.each(&[x, x, row, x])]),
        case(NormWeightGrad(layer), [s.each(&[sums, x, x])]),
        case(Split { widths: vec![16, 16] }, [s.each(&[x])]),
        case(Join(Split { widths: vec![16, 16] }), [s.each(&[x, x])]),
    ];
    for interleaved in [false, true] {
        cases
            .push(case(Rope { head_size: 32, interleaved, inverse: false }, [s.each(&[x, angles]), vec![positions()]]));
    }
    // Each formula is a module to compile, so these hold many functions each.
    let primitives = Formula::new("primitives", |[a, b]| {
        [Unary::ALL.into_iter().fold(a / (b + 2.0), |sum, function| sum + (b + 1.5).unary(function))]
    });
    let activations = Formula::new("activations", |[a, b]| {
        [ACTIVATIONS.iter().fold(b, |sum, function| sum + (function.apply)(a) * b)]
    });
    cases.push(case(primitives, [s.each(&[x, x])]));
    cases.push(case(activations.gradient(&[0, 1]).formula, [s.each(&[x, x, x])]));
    cases
}

fn products(dtype: DType, s: &mut Source) -> Vec<Case> {
    let (x, weight) = (Type::new(dtype, Rows::Tokens, WIDTH), Type::matrix(dtype, VOCABULARY, WIDTH));
    let (y, narrow) = (Type { cols: VOCABULARY, ..x }, Type::matrix(dtype, 8, WIDTH));
    let matmul = |product| MatMul { products: vec![product] };
    let term = |term| matmul(Product { terms: vec![term], ..Product::plain(Layout::Nt) });
    let plain = Term::plain(Layout::Nt);
    let mut cases = vec![
        case(
            matmul(Product { bias: true, ..Product::plain(Layout::Nt) }),
            [s.each(&[Type::vector(dtype, VOCABULARY), x, weight])],
        ),
        case(matmul(Product { start: Start::Addend, ..Product::plain(Layout::Nn) }), [s.each(&[x, y, weight])]),
        case(
            matmul(Product { start: Start::Sum, wide: true, ..Product::plain(Layout::Tn) }),
            [s.each(&[weight.with_dtype(DType::F32), y, x])],
        ),
        case(
            term(Term { dropout: Some(dropout()), ..plain }),
            [s.each(&[x, narrow]), vec![s.below(Rows::Tokens, u32::MAX)]],
        ),
    ];
    for scheme in [scheme(Codebook::Nf4, true), scheme(Codebook::Fp4, false)] {
        let weight = Quantized::matrix(scheme, VOCABULARY, WIDTH);
        cases.push(case(Dequantize { weight, dtype }, [s.quantized(weight)]));
        cases.push(case(term(Term { quantized: Some(weight), ..plain }), [s.each(&[x]), s.quantized(weight)]));
    }
    cases
}

fn experts(dtype: DType, s: &mut Source) -> Vec<Case> {
    let (experts, k) = (5, 2);
    let (x, rows) = (Type::new(dtype, Rows::Tokens, WIDTH), Type::new(dtype, Rows::Routed(k), WIDTH));
    let op = RouterTopK { k, renormalize: true, balanced: true };
    let choose = case(op, [s.each(&[Type::new(DType::F32, Rows::Tokens, experts)])]);
    let [weights, choices, probabilities] = [0, 1, 2].map(|output| vec![results(&choose).swap_remove(output)]);
    let sort = case(SortRoutes { experts }, [choices.clone()]);
    let [routes, spans] = [0, 1].map(|output| vec![results(&sort).swap_remove(output)]);
    let router_stats = case(RouterStats, [s.each(&[RouterStats::ty(experts)]), probabilities.clone(), spans.clone()]);

    let weight = Quantized { matrices: experts, ..Quantized::matrix(scheme(Codebook::Nf4, true), VOCABULARY, WIDTH) };
    let grouped = |layout| Product { grouped: true, ..Product::plain(layout) };
    let coded =
        Product { terms: vec![Term { quantized: Some(weight), ..Term::plain(Layout::Nt) }], ..grouped(Layout::Nt) };
    let (sum, stats_grad) = (Type::matrix(DType::F32, experts * 8, WIDTH), Type::vector(DType::F32, experts));
    vec![
        case(RouterTopKGrad(op), [s.each(&[weights[0].0]), choices, probabilities, s.each(&[stats_grad])]),
        case(Dispatch { k, weighted: true }, [s.each(&[x]), routes.clone(), weights.clone()]),
        case(Combine { k, weighted: true }, [s.each(&[rows]), routes.clone(), weights]),
        case(CombineWeightGrad { k }, [s.each(&[x, rows]), routes.clone()]),
        case(RoutedKeys { k }, [vec![s.below(Rows::Tokens, u32::MAX)], routes]),
        case(BalanceLoss { k, weight: 0.3.into() }, [s.each(&[RankLoss::TOTALS]), results(&router_stats)]),
        case(coded, [spans.clone(), s.each(&[rows]), s.quantized(weight)]),
        case(
            Product { start: Start::Sum, wide: true, ..grouped(Layout::Tn) },
            [s.each(&[sum]), spans, s.each(&[Type { cols: 8, ..rows }, rows])],
        ),
        choose,
        sort,
        router_stats,
    ]
}

fn attention(dtype: DType, s: &mut Source) -> Vec<Case> {
    let shapes = [(64, Some(20), Some(dropout())), (128, None, None), (160, None, None)];
    let both = |(head_size, window, dropout): (usize, _, Option<Dropout>)| {
        let op = Attention { heads: 2, kv_heads: 1, head_size, scale: 0.3.into(), window, dropout };
        let [q, kv] = [op.heads, op.kv_heads].map(|heads| Type::new(dtype, Rows::Tokens, heads * head_size));
        let keys = dropout.map(|_| s.below(Rows::Tokens, u32::MAX));
        let forward = case(op, [s.each(&[q, kv, kv]), vec![positions()], Vec::from_iter(keys)]);
        [case(AttentionGrad(op), [s.each(&[q]), results(&forward), forward.1.clone()]), forward]
    };
    shapes.into_iter().flat_map(both).collect()
}

fn mamba(dtype: DType, s: &mut Source) -> Vec<Case> {
    let [x, mix] = [WIDTH, Scan::MAX_STATES].map(|cols| Type::new(dtype, Rows::Tokens, cols));
    let [filter, decays] = [Convolve::MAX_TAPS, Scan::MAX_STATES]
        .map(|cols| [Type::matrix(dtype, WIDTH, cols), Type::vector(dtype, WIDTH)]);
    let sums = |parameters: [Type; 2]| parameters.map(|ty| ty.with_dtype(DType::F32));
    let forward = Convolve { bias: true };
    let convolve = case(forward, [s.each(&[x]), vec![positions()], s.each(&filter)]);
    let scan = case(Scan, [s.each(&[x, x, mix, mix]), vec![positions()], s.each(&decays)]);
    vec![
        case(ConvolveGrad { forward, trains: true }, [s.each(&[x]), convolve.1.clone(), s.each(&sums(filter))]),
        case(
            ScanGrad { trains: true },
            [s.each(&[x]), results(&scan).split_off(1), scan.1.clone(), s.each(&sums(decays))],
        ),
        convolve,
        scan,
    ]
}

/// Each goes on with a record of which some tokens have been read.
fn cached(dtype: DType, s: &mut Source) -> Vec<Case> {
    const READ: u32 = 5;
    let [x, narrow] = [WIDTH, Scan::MAX_STATES].map(|cols| Type::new(dtype, Rows::Tokens, cols));
    let [filter, decays] = [Convolve::MAX_TAPS, Scan::MAX_STATES]
        .map(|cols| [Type::matrix(dtype, WIDTH, cols), Type::vector(dtype, WIDTH)]);
    let attention =
        Attention { heads: 4, kv_heads: 1, head_size: 16, scale: 0.3.into(), window: Some(40), dropout: None };
    let mixers: [(_, &[Type], &[Type]); 3] = [
        (Cached::Attention(attention), &[x, narrow, narrow], &[]),
        (Cached::Convolve(Convolve { bias: true }), &[x], &filter),
        (Cached::Scan, &[x, x, narrow, narrow], &decays),
    ];
    let end = READ + SCALARS.extent.tokens as u32;
    let resumed = |(op, activations, parameters): (Cached, &[Type], &[Type])| {
        let operands = [s.each(activations), vec![indices(Rows::Tokens, READ..end)], s.each(parameters)].concat();
        let cache = op.cache(&Vec::from_iter(operands.iter().map(|(ty, _)| *ty)), end as usize);
        case(op, [s.each(&[cache]), operands])
    };
    mixers.map(resumed).into()
}

fn training(dtype: DType, s: &mut Source) -> Vec<Case> {
    let (hidden, weight) = (Type::new(dtype, Rows::Scored, WIDTH), Type::matrix(dtype, VOCABULARY, WIDTH));
    let (per_row, sum, chunk) = (Type::new(DType::F32, Rows::Scored, 1), weight.with_dtype(DType::F32), 16);
    let (one, state) = (Type::vector(DType::F32, 1), Type::vector(DType::F32, 4112));
    let scores = case(
        HeadLogProbs { chunk, bias: false },
        [s.each(&[hidden, weight]), vec![s.below(Rows::Scored, VOCABULARY as u32)]],
    );
    let [beta1, beta2, eps, weight_decay] = [0.9, 0.999, 1e-8, 0.1].map(Into::into);
    let rrhf = Ranking::Rrhf { weight: 1.0.into(), length_penalty: 1.0.into() };
    let responses = || indices(Rows::Scored, (0..SCALARS.extent.scored as u32).map(|row| row / 5 % 3));
    let pair = Ranking::pair("a pair".to_owned(), |a, b| [-(a.log_ratio - b.mean()).log_sigmoid(), a.log_prob]);
    let pairs = indices(Rows::Scored, (0..SCALARS.extent.scored as u32).map(|row| row / 5 % 2));
    let adamw = Some(AdamW { beta1, beta2, eps, weight_decay, decay_end: 6000 });
    vec![
        case(
            HeadGrad { chunk, bias: false, trains_weight: true },
            [s.each(&[per_row]), results(&scores).split_off(1), scores.1.clone(), s.each(&[sum])],
        ),
        case(HeadLoss { chunk, bias: false, trains_weight: true }, [scores.1.clone(), s.each(&[sum])]),
        case(LogitMargins(HeadLogProbs { chunk, bias: false }), [scores.1.clone()]),
        scores,
        case(SftLoss, [s.each(&[RankLoss::TOTALS, per_row])]),
        case(SftLossGrad, [s.each(&[per_row])]),
        case(RankLoss(rrhf.clone()), [s.each(&[RankLoss::TOTALS, per_row]), vec![responses()], s.each(&[per_row])]),
        case(RankLossGrad(rrhf), [s.each(&[per_row]), vec![responses()], s.each(&[per_row])]),
        case(RankLossGrad(pair), [s.each(&[per_row]), vec![pairs], s.each(&[per_row])]),
        case(SquareSum, [s.each(&[one, state])]),
        case(Update { adamw, working: Some(dtype) }, [s.each(&[state; 3]), vec![s.between(state, 0.1, 2.0)]]),
        case(Update { adamw: None, working: None }, [s.each(&[state; 2])]),
    ]
}

pub fn cases(dtype: DType) -> Vec<Case> {
    let mut source = Source(0);
    [rowwise, products, experts, attention, mamba, cached, training]
        .into_iter()
        .flat_map(|group| group(dtype, &mut source))
        .collect()
}
