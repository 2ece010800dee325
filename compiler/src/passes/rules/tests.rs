//! Each rule fires, declines a near miss, and keeps the value.

use ftc_ir::formula::activations::SILU;
use ftc_ir::formula::optimizer::Optimizer;
use ftc_ir::graph::{External, Form, Graph, Note, Source, Value};
use ftc_ir::op::{
    Attention, AttentionGrad, Cast, Codebook, Dequantize, Dropout, HeadGrad, HeadLogProbs, Layout, Map, Norm, NormGrad,
    Op, Product, Quantized, Rope, Scheme, SftLossGrad, Start, Update,
};
use ftc_ir::plan::{Device, Port};
use ftc_ir::{DType, Rows, Type};

use super::language::{Context, Rule, Stage, View, enter};
use super::on_a_core::{self, assign_types, prices};
use super::saturate::saturate;
use super::{Prices, fuse, rewrite, storage};
use crate::passes::BlockGraph;
use crate::passes::interpret::Inputs;
use crate::passes::lower::Treatment;
use crate::passes::precompute::Precompute;

const WIDTH: usize = 8;
const FOUR_BIT: Quantized =
    Quantized::matrix(Scheme { codebook: Codebook::Nf4, block: 32, double: true }, WIDTH, WIDTH);
const DROPOUT: Dropout = Dropout { rate: ordered_float::OrderedFloat(0.3), site: 1 };
const NORM: Norm = Norm { eps: ordered_float::OrderedFloat(1e-5), centered: false, plus_one: false };
const NORM_GRAD: NormGrad = NormGrad { norm: NORM, addend: false };

/// A graph under construction. Each call for an operand gives a new one.
#[derive(Default)]
struct Sketch(std::cell::RefCell<Graph>);

impl Sketch {
    fn input(&self, input: External, ty: Type) -> Value {
        self.0.borrow_mut().input(input, ty, Note::named("input"))
    }

    fn fresh(&self, form: Form, ty: Type) -> Value {
        let number = self.0.borrow().ids().count();
        self.input(External::Parameter(number, form), ty)
    }

    fn x(&self) -> Value {
        self.fresh(Form::Dense, Type::new(DType::F32, Rows::Tokens, WIDTH))
    }

    fn w(&self) -> Value {
        self.fresh(Form::Dense, Type::matrix(DType::F32, WIDTH, WIDTH))
    }

    fn vector(&self) -> Value {
        self.fresh(Form::Dense, Type::vector(DType::F32, WIDTH))
    }

    fn port(&self, port: Port) -> Value {
        self.input(External::Port(port), port.ty(0))
    }

    fn op(&self, op: impl Into<Op>, operands: &[Value]) -> Value {
        self.0.borrow_mut().push(op.into(), operands, Note::named("op"))
    }

    fn product(&self, layout: Layout) -> Value {
        self.op(Product::plain(layout), &[self.x(), self.w()])
    }

    fn dropped(&self, x: Value) -> Value {
        self.op(DROPOUT, &[x, self.port(Port::DropoutKeys)])
    }

    /// A grouped product in which one expert has all the rows.
    fn one_expert(&self, weight: Value) -> Value {
        let rows = self.fresh(Form::Dense, Type::new(DType::F32, Rows::Routed(1), WIDTH));
        let spans = self.fresh(Form::Dense, Type::vector(DType::Route, 2));
        self.op(Product { grouped: true, ..Product::plain(Layout::Nt) }, &[spans, rows, weight])
    }

    fn decoded(&self, dtype: DType) -> Value {
        let parts = Vec::from_iter(FOUR_BIT.parts().map(|(part, ty)| self.fresh(Form::Part(part), ty)));
        self.op(Dequantize { weight: FOUR_BIT, dtype }, &parts)
    }

    /// The new masters, and a copy of one of the update's results.
    fn update(&self, copied: usize) -> Vec<Value> {
        let update = Update { optimizer: Optimizer::Sgd, decay_end: 0, working: None, moments: Default::default() };
        let masters = self.op(update, &[self.vector(), self.vector()]);
        vec![masters, self.op(Cast(DType::Bf16), &[masters.sibling(copied, masters.ty)])]
    }

    /// Attention's gradients, with the first two rotated.
    fn attention_gradients(&self, inverse: [bool; 2]) -> Vec<Value> {
        let (scale, sinks) = (0.3.into(), false);
        let op = Attention {
            heads: 1,
            kv_heads: 1,
            head_size: WIDTH,
            scale,
            cap: None,
            window: None,
            dropout: None,
            sinks,
            gaps: false,
        };
        let (lse, positions) =
            (self.fresh(Form::Dense, Type::new(DType::F32, Rows::Tokens, 1)), self.port(Port::Positions));
        let dq = self.op(AttentionGrad(op), &[self.x(), self.x(), lse, self.x(), self.x(), self.x(), positions]);
        let (angles, rope) = (self.w(), |inverse| Rope { head_size: WIDTH, interleaved: false, inverse });
        let rotated =
            [0, 1].map(|output| self.op(rope(inverse[output]), &[dq.sibling(output, dq.ty), angles, positions]));
        [&rotated[..], &[dq.sibling(2, dq.ty)]].concat()
    }

    /// A head's log-probabilities and gradients, with the row weights that `objective` gives.
    fn head(&self, objective: fn(&Self, Value) -> Value) -> Vec<Value> {
        let hidden = self.fresh(Form::Dense, Type::new(DType::F32, Rows::Scored, WIDTH));
        let (operands, sum) = ([hidden, self.w(), self.port(Port::Targets)], self.w());
        let scores = self.op(HeadLogProbs { chunk: 3, bias: false, cap: None }, &operands);
        let before = [objective(self, scores), scores.sibling(1, scores.ty)];
        let gradients = self.op(
            HeadGrad { chunk: 3, bias: false, cap: None, trains_weight: true },
            &[&before[..], &operands, &[sum]].concat(),
        );
        vec![scores, gradients, gradients.sibling(1, sum.ty)]
    }
}

type Draw = fn(&Sketch) -> Vec<Value>;

fn block(draw: impl FnOnce(&Sketch) -> Vec<Value>) -> BlockGraph {
    let sketch = Sketch::default();
    let roots = draw(&sketch)
        .into_iter()
        .enumerate()
        .map(|(number, value)| (External::Parameter(number, Form::Gradient), value))
        .collect();
    BlockGraph { graph: sketch.0.into_inner(), roots }
}

fn ops(block: &BlockGraph) -> Vec<String> {
    let text = |node| if let Source::Op(op) = &block.graph[node].source { Some(op.to_string()) } else { None };
    block.graph.ids().filter_map(text).collect()
}

/// Whether `rule` finds anything to propose once `rules` have saturated the graph.
fn fires(rule: Rule, rules: &[Rule], block: &BlockGraph, stage: Stage, context: Context) -> bool {
    let egraph = saturate(enter(block, stage, context).0, rules.iter().copied()).unwrap();
    egraph.classes().flat_map(|class| class.iter()).any(|node| (rule.matcher)(&View::new(&egraph), node).is_some())
}

/// For each fusion: a graph that it makes into the one op given, and a near miss.
fn fusion_case(rule: &str) -> (Draw, &'static str, Draw) {
    use Layout::{Nn, Nt, Tn};
    match rule {
        "decode-in-matmul" => (
            |s| vec![s.op(Product::plain(Nn), &[s.x(), s.decoded(DType::F32)])],
            "matmul<nn nf4/32/double>",
            |s| vec![s.op(Product::plain(Tn), &[s.w(), s.decoded(DType::F32)])],
        ),
        "decode-in-experts" => (
            |s| vec![s.one_expert(s.decoded(DType::F32))],
            "matmul<grouped nt nf4/32/double>",
            |s| vec![s.op(Product::plain(Nt), &[s.x(), s.decoded(DType::F32)])],
        ),
        "mask-operand" => (
            |s| vec![s.op(Product::plain(Tn), &[s.x(), s.dropped(s.x())])],
            "matmul<tn dropout<0.3 at 1>>",
            |s| vec![s.op(Product::plain(Nn), &[s.dropped(s.x()), s.w()])],
        ),
        "mask-result" => {
            (|s| vec![s.dropped(s.product(Nn))], "matmul<nn dropout<0.3 at 1>>", |s| vec![s.dropped(s.product(Nt))])
        }
        "scale-in-matmul" => (
            |s| vec![s.op(Map::scale(3.0), &[s.product(Nt)])],
            "matmul<3 × (nt)>",
            |s| {
                vec![s.op(
                    Map::scale(3.0),
                    &[s.op(Product { bias: true, ..Product::plain(Nt) }, &[s.vector(), s.x(), s.w()])],
                )]
            },
        ),
        "bias-in-matmul" => (
            |s| vec![s.op(Map::add(), &[s.product(Nt), s.vector()])],
            "matmul<bias + nt>",
            |s| {
                vec![s.op(
                    Map::add(),
                    &[s.op(Product { bias: true, ..Product::plain(Nt) }, &[s.vector(), s.x(), s.w()]), s.vector()],
                )]
            },
        ),
        "sum-products" => (
            |s| vec![s.op(Map::add(), &[s.op(Map::add(), &[s.product(Nt), s.product(Nn)]), s.product(Nt)])],
            "matmul<nt + nn + nt>",
            |s| {
                vec![s.op(
                    Map::add(),
                    &[s.product(Nt), s.op(Product { scale: 2.0.into(), ..Product::plain(Nt) }, &[s.x(), s.w()])],
                )]
            },
        ),
        "add-in-matmul" => (
            |s| vec![s.op(Map::add(), &[s.product(Nt), s.x()])],
            "matmul<addend + nt>",
            |s| {
                vec![s.op(
                    Map::add(),
                    &[s.x(), s.op(Product { start: Start::Addend, ..Product::plain(Nt) }, &[s.x(), s.x(), s.w()])],
                )]
            },
        ),
        "add-in-norm" => (
            |s| vec![s.op(Map::add(), &[s.x(), s.op(NORM_GRAD, &[s.x(), s.x(), s.vector()])])],
            "rms_norm_grad_add",
            |s| {
                vec![s.op(
                    Map::add(),
                    &[s.x(), s.op(NormGrad { addend: true, ..NORM_GRAD }, &[s.x(), s.x(), s.vector(), s.x()])],
                )]
            },
        ),
        "head-with-loss" => (
            |s| s.head(|s, scores| s.op(SftLossGrad, &[scores])),
            "head_loss<chunks of 3>",
            |s| s.head(|s, scores| s.op(Map::scale(2.0), &[scores])),
        ),
        "fuse-maps" => (
            |s| vec![s.op(Map::add(), &[s.x(), s.op(SILU.formula(), &[s.x()])])],
            "silu_then_add",
            |s| vec![s.op(Map::add(), &[s.x(), s.op(SILU.formula(), &[s.vector()])])],
        ),
        "rope-in-attention" => {
            (|s| s.attention_gradients([true; 2]), "attention_rope_grad", |s| s.attention_gradients([true, false]))
        }
        "cast-in-update" => (|s| s.update(0), "sgd", |s| s.update(1)),
        other => panic!("the rule {other} has no test"),
    }
}

#[test]
fn each_fusion_fires_declines_a_near_miss_and_keeps_the_value() {
    for &rule in fuse::CPU_RULES.iter().chain(fuse::CUDA_RULES).chain(fuse::RULES) {
        let (hit, fused_op, miss) = fusion_case(rule.name);
        let (hit, context) = (block(hit), Context::new(DType::F32, &[]));
        let fused = rewrite(&hit, Stage::Typed, context.clone(), &[rule]).unwrap().cheapest(prices()).unwrap();
        assert_eq!(ops(&fused), [fused_op], "{}", rule.name);
        Inputs::default().assert_same(&hit, &fused, 1e-6, rule.name);
        assert!(!fires(rule, &[rule], &block(miss), Stage::Typed, context), "{} took a near miss", rule.name);
    }
}

#[test]
fn a_product_with_two_uses_is_not_computed_twice() {
    let shared = block(|s| {
        let product = s.product(Layout::Nt);
        vec![s.op(Map::add(), &[product, s.x()]), s.op(SILU.formula(), &[product])]
    });
    assert_eq!(ops(&on_a_core::fuse(&shared).unwrap()), ["matmul<nt>", "add", "silu"]);
}

#[test]
fn decoding_in_products_beats_decoding_once_by_less_than_decoding_before_each() {
    let both_ways = block(|s| {
        let weight = s.decoded(DType::F32);
        vec![s.op(Product::plain(Layout::Nn), &[s.op(Product::plain(Layout::Nt), &[s.x(), weight]), weight])]
    });
    let fusions = fuse(&both_ways, &Device::Cpu).unwrap();
    let saving = |precompute| fusions.savings(Prices { precompute, ..prices() })[0];
    let [(rule, over_once), (_, over_each)] = [Precompute::All, Precompute::Nothing].map(saving);
    assert!(rule == "decode-in-matmul" && 0.0 < over_once && over_once < over_each);
}

#[test]
fn a_scale_of_one_goes_away_and_fuses_with_nothing() {
    let scaled = block(|s| vec![s.op(Map::scale(1.0), &[s.product(Layout::Nt)])]);
    let rule = *fuse::RULES.iter().find(|rule| rule.name == fuse::FUSE_MAPS).unwrap();
    assert!(!fires(rule, fuse::RULES, &scaled, Stage::Typed, Context::new(DType::F32, &[])));
    assert_eq!(ops(&on_a_core::fuse(&scaled).unwrap()), ["matmul<nt>"]);
}

#[test]
fn a_deep_residual_chain_extracts_in_linear_size() {
    let deep = block(|s| {
        let layer = |x, _| s.op(Map::add(), &[x, s.op(Product::plain(Layout::Nt), &[x, s.w()])]);
        vec![(0..70).fold(s.x(), layer)]
    });
    assert_eq!(ops(&on_a_core::fuse(&deep).unwrap()), ["matmul<addend + nt>"; 70]);
}

/// A lowered linear layer behind a norm. Parameter 0 is the layer's weight.
fn lowered_linear(s: &Sketch) -> Vec<Value> {
    let x = s.input(External::Named(External::HIDDEN), Type::new(DType::F32, Rows::Tokens, WIDTH));
    let scale = s.input(External::Parameter(1, Form::Abstract), Type::vector(DType::F32, WIDTH));
    let weight = s.input(External::Parameter(0, Form::Abstract), Type::matrix(DType::F32, WIDTH, WIDTH));
    vec![s.op(Product::plain(Layout::Nt), &[s.op(NORM, &[x, scale]), weight])]
}

/// A lowered lookup in parameter 0, which takes no hidden state.
fn lowered_embedding(s: &Sketch) -> Vec<Value> {
    let table = s.input(External::Parameter(0, Form::Abstract), Type::matrix(DType::F32, WIDTH, WIDTH));
    vec![s.op(ftc_ir::op::Embed::default(), &[table, s.port(Port::Ids)])]
}

#[test]
fn each_storage_rule_fires_declines_a_near_miss_and_keeps_the_value() {
    use DType::{Bf16, F32};
    use Treatment::{Constant, Frozen, Trained};
    let (linear, embedding, four_bit): (Draw, Draw, _) =
        (lowered_linear, lowered_embedding, Treatment::Quantized(FOUR_BIT));
    let bare_port: Draw = |s| vec![s.port(Port::SquaredNorm)];
    for &rule in storage::RULES {
        let [hit, miss] = match rule.name {
            "store-frozen" => [(embedding, Bf16, Frozen), (embedding, Bf16, Trained)],
            "store-constant" => [(linear, Bf16, Constant), (linear, Bf16, Frozen)],
            "split-4bit" => [(linear, F32, four_bit), (linear, F32, Frozen)],
            "split-master" | "working-copy" => [(linear, Bf16, Trained), (linear, Bf16, Constant)],
            "type-hidden" => [(linear, Bf16, Frozen), (embedding, Bf16, Frozen)],
            "type-op" => [(embedding, Bf16, Frozen), (bare_port, Bf16, Frozen)],
            "insert-cast" => [(embedding, Bf16, Constant), (embedding, Bf16, Frozen)],
            "drop-exact-cast" => [(embedding, F32, Constant), (embedding, Bf16, Constant)],
            "cast-in-decoding" => [(linear, Bf16, four_bit), (linear, F32, four_bit)],
            other => panic!("the rule {other} has no test"),
        };
        for ((draw, compute, treatment), expected) in [(hit, true), (miss, false)] {
            let (lowered, treatments) = (block(draw), [treatment, Frozen]);
            let fired = fires(rule, storage::RULES, &lowered, Stage::Lowered, Context::new(compute, &treatments));
            assert_eq!(fired, expected, "{} with {treatment:?} in {compute}", rule.name);
            let (typed, inputs) = (
                assign_types(&lowered, compute, &treatments).unwrap(),
                Inputs { treatments: &treatments, nudge: None },
            );
            inputs.assert_same(&lowered, &typed, if compute == F32 { 0.0 } else { 0.02 }, rule.name);
        }
    }
}

#[test]
fn a_weight_with_many_uses_is_still_decoded_straight_to_the_compute_type() {
    let reused = block(|s| {
        let x = s.input(External::Named(External::HIDDEN), Type::new(DType::F32, Rows::Tokens, WIDTH));
        let weight = s.input(External::Parameter(0, Form::Abstract), Type::matrix(DType::F32, WIDTH, WIDTH));
        vec![(0..9).fold(x, |x, _| s.op(Product::plain(Layout::Nt), &[x, weight]))]
    });
    let typed = assign_types(&reused, DType::Bf16, &[Treatment::Quantized(FOUR_BIT)]).unwrap();
    assert_eq!(ops(&typed)[..2], ["dequantize<nf4/32/double>", "matmul<nt>"]);
}

#[test]
fn roundings_are_never_rewritten_away() {
    let there_and_back = block(|s| vec![s.op(Cast(DType::F32), &[s.op(Cast(DType::Bf16), &[s.x()])])]);
    let widened = block(|s| vec![s.op(Cast(DType::F32), &[s.decoded(DType::Bf16)])]);
    for block in [there_and_back, widened] {
        let rewritten = rewrite(&block, Stage::Typed, Context::new(DType::Bf16, &[]), storage::RULES).unwrap();
        let rewritten = rewritten.cheapest(prices()).unwrap();
        assert_eq!(ops(&rewritten), ops(&block));
    }
}

#[test]
fn a_trained_weight_is_read_as_its_working_copy_and_ids_are_never_cast() {
    for compute in [DType::F32, DType::Bf16] {
        let typed = assign_types(&block(lowered_embedding), compute, &[Treatment::Trained]).unwrap();
        let inputs = typed.graph.ids().filter_map(|node| match typed.graph[node].source {
            Source::Input(input) => Some((input, typed.graph[node].types[0].dtype)),
            Source::Op(_) => None,
        });
        let inputs = std::collections::BTreeSet::from_iter(inputs);
        assert_eq!(
            inputs,
            [(External::Parameter(0, Form::Dense), compute), (External::Port(Port::Ids), DType::Index)].into()
        );
        assert_eq!(ops(&typed), ["embed"]);
    }
}
