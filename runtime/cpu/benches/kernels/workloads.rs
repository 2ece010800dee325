//! The ops that training SmolLM2-135M with rank-16 adapters is made of, and a few of a 4096-wide model.

use ftc_ir::DType::{Bf16, F32, Index};
use ftc_ir::formula::activations::SILU;
use ftc_ir::formula::optimizer::Optimizer;
use ftc_ir::op::{self, Codebook, Dropout, Layout, MatMul, Op, Product, Quantized, Scheme, Start, Term};
use ftc_ir::{DType, Rows, Type};

const HIDDEN: usize = 576;
const QKV: &[usize] = &[576, 192, 192];
const INNER: usize = 1536;
const VOCABULARY: usize = 49152;
const RANK: usize = 16;
const BESIDE_UPDATE: &str = "beside their update";

pub struct Workload {
    pub name: String,
    pub op: Op,
    pub inputs: Vec<Input>,
    pub tokens: usize,
    /// Whether the update of as many weights as it has was deferred, for it to make.
    pub beside_update: bool,
}

#[derive(Clone, Copy)]
pub struct Input {
    pub ty: Type,
    /// Shared inputs of one type are one tensor.
    shared: bool,
}

impl Input {
    pub fn is_shared_with(&self, other: &Self) -> bool {
        self.shared && other.shared && self.ty == other.ty
    }
}

impl From<Type> for Input {
    fn from(ty: Type) -> Self {
        Self { ty, shared: false }
    }
}

const fn per_token(dtype: DType, cols: usize) -> Type {
    Type::new(dtype, Rows::Tokens, cols)
}

/// A setting of the linear layers, whose methods give their ops.
#[derive(Clone, Copy)]
struct Linear {
    dtype: DType,
    quantized: bool,
    dropout: bool,
}

type Built = (Op, Vec<Input>);
type BuiltTerm = (Term, Vec<Input>);
type BuiltProduct = (Product, Vec<Input>);

fn product(start: Option<(Start, Type)>, terms: impl IntoIterator<Item = BuiltTerm>) -> BuiltProduct {
    let (terms, factors): (Vec<Term>, Vec<Vec<Input>>) = terms.into_iter().unzip();
    let inputs = start.iter().map(|(_, ty)| Input::from(*ty)).chain(factors.concat()).collect();
    let start = start.map_or(Start::Zero, |(start, _)| start);
    (Product { start, terms, wide: start == Start::Sum, ..Product::plain(Layout::Nt) }, inputs)
}

fn matmul(products: impl IntoIterator<Item = BuiltProduct>) -> Built {
    let (products, inputs): (Vec<Product>, Vec<Vec<Input>>) = products.into_iter().unzip();
    (MatMul { products }.into(), inputs.concat())
}

impl Linear {
    fn activation(self, cols: usize) -> Input {
        per_token(self.dtype, cols).into()
    }

    fn x(self, cols: usize) -> Input {
        Input { shared: true, ..self.activation(cols) }
    }

    fn dense(self, layout: Layout, lhs: Input, rows: usize, cols: usize) -> BuiltTerm {
        (Term::plain(layout), vec![lhs, Type::matrix(self.dtype, rows, cols).into()])
    }

    fn base(self, layout: Layout, lhs: Input, rows: usize, cols: usize) -> BuiltTerm {
        if !self.quantized {
            return self.dense(layout, lhs, rows, cols);
        }
        let weight = Quantized::matrix(Scheme { codebook: Codebook::Nf4, block: 64, double: true }, rows, cols);
        let parts = weight.parts().map(|(_, ty)| ty).map(Input::from);
        (Term { quantized: Some(weight), ..Term::plain(layout) }, [lhs].into_iter().chain(parts).collect())
    }

    fn masked(self, site: usize, (mut term, mut inputs): BuiltTerm) -> BuiltTerm {
        if self.dropout {
            term.dropout = Some(Dropout { rate: 0.05.into(), site: site as u32 });
            inputs.push(per_token(Index, 1).into());
        }
        (term, inputs)
    }

    fn forward(self, input: usize, outputs: &[usize]) -> Built {
        matmul(outputs.iter().map(|&output| {
            let addend = (outputs.len() == 1).then(|| (Start::Addend, per_token(self.dtype, output)));
            let adapter = self.dense(Layout::Nt, self.activation(RANK), output, RANK);
            product(addend, [self.base(Layout::Nt, self.x(input), output, input), adapter])
        }))
    }

    fn plain_forward(self, input: usize, outputs: &[usize]) -> Built {
        matmul(outputs.iter().map(|&output| product(None, [self.base(Layout::Nt, self.x(input), output, input)])))
    }

    fn input_gradient(self, input: usize, outputs: &[usize]) -> Built {
        let terms = outputs.iter().enumerate().flat_map(|(site, &output)| {
            let adapter = self.masked(site, self.dense(Layout::Nn, self.activation(RANK), RANK, input));
            [self.base(Layout::Nn, self.activation(output), output, input), adapter]
        });
        matmul([product(None, terms)])
    }

    fn weight_gradient(self, dy: Input, x: Input, site: Option<usize>) -> BuiltProduct {
        let term = (Term::plain(Layout::Tn), vec![dy, x]);
        let term = site.map_or(term.clone(), |site| self.masked(site, term));
        product(Some((Start::Sum, Type::matrix(F32, dy.ty.cols, x.ty.cols))), [term])
    }

    fn adapters_down(self, input: usize, count: usize) -> Built {
        matmul(
            (0..count)
                .map(|site| product(None, [self.masked(site, self.dense(Layout::Nt, self.x(input), RANK, input))])),
        )
    }

    fn adapters_back(self, outputs: &[usize]) -> Built {
        matmul(
            outputs
                .iter()
                .map(|&output| product(None, [self.dense(Layout::Nn, self.activation(output), output, RANK)])),
        )
    }

    fn adapter_gradients(self, input: usize, outputs: &[usize]) -> Built {
        matmul(outputs.iter().enumerate().flat_map(|(site, &output)| {
            let narrow = self.activation(RANK);
            [
                self.weight_gradient(self.activation(output), narrow, None),
                self.weight_gradient(narrow, self.x(input), Some(site)),
            ]
        }))
    }
}

fn plain(op: impl Into<Op>, types: &[Type]) -> Built {
    (op.into(), types.iter().copied().map(Input::from).collect())
}

fn attention(backward: bool) -> Built {
    let op = op::Attention {
        sinks: false,
        gaps: false,
        heads: 9,
        kv_heads: 3,
        head_size: 64,
        scale: 0.125.into(),
        cap: None,
        window: None,
        dropout: None,
    };
    let (q, kv, positions) = (per_token(Bf16, QKV[0]), per_token(Bf16, QKV[1]), per_token(Index, 1));
    if backward {
        plain(op::AttentionGrad(op), &[q, q, per_token(F32, op.heads), q, kv, kv, positions])
    } else {
        plain(op, &[q, kv, kv, positions])
    }
}

/// Mamba's convolution and scan in a 4096-wide model, each followed by its gradient.
fn mamba() -> [Built; 4] {
    const CHANNELS: usize = 8192;
    let (x, mix, positions) = (per_token(Bf16, CHANNELS), per_token(Bf16, 16), per_token(Index, 1));
    let ([filter, a_log], row) = ([4, 16].map(|cols| Type::matrix(Bf16, CHANNELS, cols)), Type::vector(Bf16, CHANNELS));
    let (forward, checkpoints) =
        (op::Convolve { bias: true, silu: true }, per_token(F32, CHANNELS / op::Scan::TILE * 16));
    [
        plain(forward, &[x, positions, filter, row]),
        plain(op::ConvolveGrad { forward, trains: false }, &[x, x, positions, filter, row]),
        plain(op::Scan, &[x, x, mix, mix, positions, a_log, row]),
        plain(op::ScanGrad { trains: false }, &[x, checkpoints, x, x, mix, mix, positions, a_log, row]),
    ]
}

/// Linear attention and its gradient, with the heads of Qwen 3.5 9B or, without the delta rule, of Nemotron-H 8B.
fn linear_attention(delta_rule: bool) -> [Built; 2] {
    let [key_heads, value_heads, value_size] = if delta_rule { [16, 32, 128] } else { [8, 128, 64] };
    let op = op::LinearAttention { key_heads, value_heads, key_size: 128, value_size, delta_rule };
    let [k, v, gate] =
        [key_heads * op.key_size, value_heads * value_size, value_heads].map(|cols| per_token(Bf16, cols));
    let operands = [k, k, v, gate, gate, per_token(Index, 1)];
    [plain(op, &operands), plain(op::LinearAttentionGrad(op), &[&[v, op.checkpoints()], &operands[..]].concat())]
}

fn head(chunk: usize, trains_weight: bool) -> Built {
    let (hidden, weight) = (Type::new(Bf16, Rows::Scored, HIDDEN), Type::matrix(Bf16, VOCABULARY, HIDDEN));
    let types = [hidden, weight, Type::new(Index, Rows::Scored, 1), weight.with_dtype(F32)];
    plain(op::HeadLoss { chunk, bias: false, cap: None, trains_weight }, &types[..3 + usize::from(trains_weight)])
}

pub fn adamw() -> op::Update {
    let optimizer = Optimizer::AdamW { betas: [0.9.into(), 0.999.into()], eps: 1e-8.into(), weight_decay: 0.1.into() };
    op::Update { optimizer, decay_end: 0, working: Some(Bf16), moments: op::MomentFormat::F32 }
}

pub fn all() -> Vec<Workload> {
    let nf4 = Linear { dtype: Bf16, quantized: true, dropout: false };
    let (bf16, dropout) = (Linear { quantized: false, ..nf4 }, Linear { dropout: true, ..nf4 });
    let f32 = Linear { dtype: F32, ..bf16 };
    let (x, inner, scale) = (per_token(Bf16, HIDDEN), per_token(Bf16, INNER), Type::vector(Bf16, HIDDEN));
    let (norm, angles) = (op::Norm { eps: 1e-5.into(), centered: false, plus_one: false }, Type::matrix(F32, 512, 64));
    let state = Type::vector(F32, 1 << 22);
    let [convolve, convolve_grad, scan, scan_grad] = mamba();
    let [[delta_rule, delta_rule_grad], [mamba2, mamba2_grad]] = [true, false].map(linear_attention);
    let table: Vec<(&str, &[usize], Built)> = vec![
        ("nf4 qkv", &[512, 128, 64, 1], nf4.forward(HIDDEN, QKV)),
        ("nf4 gate+up", &[512, 128], nf4.forward(HIDDEN, &[INNER; 2])),
        ("nf4 down", &[512, 128], nf4.forward(INNER, &[HIDDEN])),
        ("nf4 dx of qkv", &[512, 128], nf4.input_gradient(HIDDEN, QKV)),
        ("nf4 dx of qkv, dropout", &[512], dropout.input_gradient(HIDDEN, QKV)),
        ("nf4 dx of gate+up", &[512, 128], nf4.input_gradient(HIDDEN, &[INNER; 2])),
        ("nf4 dx of down", &[512], nf4.input_gradient(INNER, &[HIDDEN])),
        ("bf16 gate+up", &[512, 128, 1], bf16.forward(HIDDEN, &[INNER; 2])),
        ("bf16 dx of gate+up", &[512, 128], bf16.input_gradient(HIDDEN, &[INNER; 2])),
        ("bf16 gate+up, beside their update", &[512], bf16.plain_forward(HIDDEN, &[INNER; 2])),
        ("bf16 gate+up, with no adapter", &[512], bf16.plain_forward(HIDDEN, &[INNER; 2])),
        ("bf16 dw of gate", &[512, 128], matmul([bf16.weight_gradient(inner.into(), x.into(), None)])),
        ("f32 gate+up", &[512], f32.forward(HIDDEN, &[INNER; 2])),
        ("wide nf4", &[1024], nf4.forward(4096, &[4096])),
        ("wide nf4 dx", &[1024], nf4.input_gradient(4096, &[4096])),
        ("wide bf16", &[1024], bf16.forward(4096, &[4096])),
        ("wide bf16 dw", &[1024], matmul([bf16.weight_gradient(bf16.activation(4096), bf16.activation(4096), None)])),
        ("lora down", &[512], nf4.adapters_down(HIDDEN, 3)),
        ("lora down, dropout", &[512], dropout.adapters_down(HIDDEN, 3)),
        ("lora back", &[512], nf4.adapters_back(&[INNER; 2])),
        ("lora dw of qkv", &[512], nf4.adapter_gradients(HIDDEN, QKV)),
        ("lora dw of qkv, dropout", &[512], dropout.adapter_gradients(HIDDEN, QKV)),
        ("lora dw of gate+up", &[512], nf4.adapter_gradients(HIDDEN, &[INNER; 2])),
        ("attention", &[128, 512, 4096], attention(false)),
        ("attention grad", &[128, 512, 4096], attention(true)),
        ("mamba convolve", &[1024], convolve),
        ("mamba convolve grad", &[1024], convolve_grad),
        ("mamba scan", &[1024], scan),
        ("mamba scan grad", &[1024], scan_grad),
        ("linear attention, delta rule", &[512], delta_rule),
        ("linear attention grad, delta rule", &[512], delta_rule_grad),
        ("linear attention, Mamba-2", &[512], mamba2),
        ("linear attention grad, Mamba-2", &[512], mamba2_grad),
        ("head, chunks of 128", &[128], head(128, false)),
        ("head, chunks of 512", &[512], head(512, false)),
        ("head and its weight, chunks of 256", &[512], head(256, true)),
        ("head and its weight, chunks of 512", &[512], head(512, true)),
        ("swiglu", &[512], plain(SILU.gated(), &[inner; 2])),
        ("swiglu grad", &[512], plain(SILU.gated().gradient(&[0, 1]).formula, &[inner; 3])),
        ("norm", &[512], plain(norm, &[x, scale])),
        ("norm grad", &[512], plain(op::NormGrad { norm, addend: true }, &[x, x, scale, x])),
        (
            "rope",
            &[512],
            plain(op::Rope { head_size: 64, interleaved: false, inverse: false }, &[x, angles, per_token(Index, 1)]),
        ),
        ("adamw of 4M", &[0], plain(adamw(), &[state; 4])),
    ];
    let workloads = table.into_iter().flat_map(|(name, lengths, (op, inputs))| {
        lengths.iter().map(move |&tokens| {
            let name = if tokens == 0 { name.to_owned() } else { format!("{name} ×{tokens}") };
            Workload {
                beside_update: name.contains(BESIDE_UPDATE),
                name,
                op: op.clone(),
                inputs: inputs.clone(),
                tokens,
            }
        })
    });
    workloads.collect()
}
