//! What blocks are written against. Lowering implements it, so no family can see the job's precision or adapter.

use ftc_ir::formula::Formula;
use ftc_ir::graph::{External, Graph, Name, Value};
use ftc_ir::op::{Dropout, ExpertGroups, Layout, Map, Op, Product, Scoring, Split};
use ftc_ir::plan::{Origin, Port};

/// Builds one block's graph. Names are relative to the block's module.
///
/// It has a method only for what a job can change. Any other op is a call of `emit`.
pub(crate) trait Builder {
    fn graph(&mut self) -> &mut Graph;

    /// The most tokens in a record.
    fn max_len(&self) -> usize;
    /// Whether the job is longer than `length`, for a model that then treats all its positions in another way.
    fn is_beyond(&mut self, length: usize) -> bool;

    /// Declares a module, for the spec's lists and `sharding.wrap` to name.
    fn module(&mut self, name: &str, class: &'static str);

    /// What the nearest earlier block gave out under `name`: a row for each token. Gradients flow back through it.
    fn input(&mut self, name: Name, width: usize) -> Value;

    /// Gives a value out to the later blocks, beside the block's result.
    fn output(&mut self, name: Name, value: Value);

    /// Not for `Port::Logits`, the one port whose type depends on the vocabulary.
    fn port(&mut self, port: Port) -> Value;

    /// The checkpoint's tensor `module.part`, which is never quantized or adapted.
    fn weight(&mut self, module: &str, part: &str, shape: &[usize]) -> Value;

    /// A tensor of the checkpoint that is not a parameter, and so never trains.
    fn buffer(&mut self, name: &str, shape: &[usize]) -> Value;

    /// A computed table. All blocks share the one of this name.
    fn constant(&mut self, name: &str, shape: &[usize], origin: Origin) -> Value;

    /// A new dropout site and its keys, if this graph drops anything. `rate` is the config's.
    fn dropout(&mut self, rate: f64) -> Option<(Dropout, Value)>;

    /// Looks up the tokens. The row of `padding` takes no gradient from that.
    fn embed(&mut self, name: &str, vocabulary: usize, width: usize, padding: Option<u32>) -> Value;

    fn project(&mut self, linear: Linear, name: &str, x: Value, outputs: usize, bias: bool) -> Value;

    /// Sends each token through the experts that its router chooses, and gives the weighted sum. `scores` are the
    /// operands of `RouterTopK`.
    /// `expert` builds one of them, under a name with `Parameter::EVERY_EXPERT` for its number.
    fn routed(&mut self, router: Router, scores: &[Value], x: Value, expert: Expert) -> Value;

    /// The output head, and whatever the job makes of its logits. A `cap` makes each `z` into `cap · tanh(z / cap)`.
    fn head(&mut self, name: &str, x: Value, vocabulary: usize, bias: bool, cap: Option<f64>) -> Value;
}

pub(crate) type Expert<'a> = &'a dyn Fn(&mut dyn Builder, Value) -> Value;

impl dyn Builder + '_ {
    pub fn emit(&mut self, name: &str, op: impl Into<Op>, operands: &[Value]) -> Value {
        self.graph().emit(name, op, operands)
    }

    /// The previous block's result.
    pub fn hidden(&mut self, width: usize) -> Value {
        self.input(External::HIDDEN, width)
    }

    pub fn linear(&mut self, name: &str, x: Value, outputs: usize, bias: bool) -> Value {
        self.project(Linear::Plain, name, x, outputs, bias)
    }

    pub fn ones(&mut self, width: usize) -> Value {
        self.constant(&format!("ones_{width}"), &[width], Origin::Filled(1.0))
    }

    pub fn zeros(&mut self, width: usize) -> Value {
        self.constant(&format!("zeros_{width}"), &[width], Origin::Filled(0.0))
    }

    /// One column, `width` times side by side.
    pub fn repeated(&mut self, name: &str, column: Value, width: usize) -> Value {
        let ones = self.ones(width);
        self.emit(name, Product::plain(Layout::Nn), &[column, ones])
    }

    pub fn product_of(&mut self, name: &str, factors: [Value; 2]) -> Value {
        self.emit(name, Formula::new("mul", |[a, b]| [a * b]), &factors)
    }

    pub fn scaled(&mut self, name: &str, x: Value, factor: f64) -> Value {
        if factor == 1.0 { x } else { self.emit(name, Map::scale(factor), &[x]) }
    }

    /// Deals the columns of `x` out in rounds, as [`Split`] does.
    pub fn split<const N: usize>(&mut self, names: [String; N], x: Value, widths: [usize; N]) -> [Value; N] {
        self.graph().emit_all(names, Split { widths: widths.into() }, &[x])
    }

    /// `rate` is the config's, or `None` where the family has no dropout.
    pub fn dropped(&mut self, name: &str, x: Value, rate: Option<f64>) -> Value {
        match rate.and_then(|rate| self.dropout(rate)) {
            Some((dropout, keys)) => self.emit(name, dropout, &[x, keys]),
            None => x,
        }
    }
}

/// The classes of linear layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Linear {
    Plain,
    /// GPT-2's, whose weight is stored as `[in, out]`.
    Conv1D,
    /// One expert's part of a tensor that is stored as `[expert, in, out]`.
    Transposed,
    /// A plain one whose weight its owner reads directly in `transformers`, so that PEFT would ignore a LoRA on it.
    Bypassed,
    /// A plain one that chooses or weighs experts. It is small and sensitive, so it is never quantized.
    Gate,
}

impl Linear {
    pub const fn class(self) -> &'static str {
        match self {
            Self::Plain | Self::Transposed | Self::Bypassed | Self::Gate => "Linear",
            Self::Conv1D => "Conv1D",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Router {
    pub experts: usize,
    /// The experts that each token chooses.
    pub k: usize,
    pub scoring: Scoring,
    pub groups: Option<ExpertGroups>,
    /// Whether a token's weights are scaled to a sum of 1.
    pub renormalize: bool,
    /// The config's weight on the balancing loss.
    pub balance: f64,
}
