//! Each kind of adapter, as PEFT defines it: its parameters, and what it makes of a layer.

use ftc_ir::formula::Formula;
use ftc_ir::graph::Value;
use ftc_ir::job::Adapter;
use ftc_ir::op::{self, Layout, Map, Product};
use ftc_ir::plan::{Origin, Port};
use ftc_ir::{DType, Extent, Type};

use super::{BlockBuilder, Treatment};
use crate::model::Builder;
use crate::spec::Lora;

/// A linear layer of the base model.
#[derive(Clone, Copy)]
pub(super) struct Layer<'a> {
    pub name: &'a str,
    pub layout: Layout,
    pub weight: Value,
    pub bias: Option<Value>,
}

impl BlockBuilder<'_> {
    pub(super) fn plain(&mut self, layer: Layer, x: Value) -> Value {
        let y = self.product(layer.name, layer.layout, x, layer.weight);
        self.biased(layer, y)
    }

    fn biased(&mut self, layer: Layer, y: Value) -> Value {
        let Some(bias) = layer.bias else { return y };
        let bias = self.bias_of_rows(layer.name, bias, y.ty.rows);
        self.graph.emit(layer.name, Map::add(), &[y, bias])
    }

    /// `A` and `B`.
    fn factors(&mut self, lora: &Lora, name: &str, inputs: usize, outputs: usize) -> [Value; 2] {
        let [down, up] = Adapter::FACTORS.map(|factor| self.full_name(&format!("{name}.{factor}")));
        let bound = (1.0 / (inputs as f64).sqrt()) as f32;
        [
            self.trained(down, &[lora.rank, inputs], Origin::Uniform { bound }),
            self.trained(up, &[outputs, lora.rank], Origin::Zeros),
        ]
    }

    fn dropped(&mut self, lora: &Lora, name: &str, x: Value) -> Value {
        let dropout = self.dropout_at(lora.dropout);
        dropout.map_or(x, |(dropout, keys)| self.graph.emit(&format!("{name}.dropped"), dropout, &[x, keys]))
    }

    /// `scale · x · Aᵀ`. On this narrow side the scale is nearly free, and leaves the wide products plain to sum.
    fn narrowed(&mut self, name: &str, x: Value, down: Value, scale: f64) -> Value {
        let narrow = self.product(&format!("{name}.lora"), Layout::Nt, x, down);
        self.graph.emit(&format!("{name}.lora"), Map::scale(scale), &[narrow])
    }

    /// `y + narrow · Bᵀ`.
    fn plus_change(&mut self, name: &str, y: Value, narrow: Value, up: Value) -> Value {
        let change = self.product(&format!("{name}.change"), Layout::Nt, narrow, up);
        self.graph.emit(name, Map::add(), &[y, change])
    }

    pub(super) fn lora(&mut self, lora: &Lora, layer: Layer, x: Value) -> Value {
        let y = self.plain(layer, x);
        let [down, up] = self.factors(lora, layer.name, x.ty.cols, y.ty.cols);
        let dropped = self.dropped(lora, layer.name, x);
        let narrow = self.narrowed(layer.name, dropped, down, lora.scale());
        self.plus_change(layer.name, y, narrow, up)
    }

    /// LoRA, with each output's weights scaled to a trained norm. Under dropout, only the change is of the dropped input.
    pub(super) fn dora(&mut self, lora: &Lora, layer: Layer, x: Value) -> Value {
        let (name, unbiased) = (layer.name, Layer { bias: None, ..layer });
        let y = self.plain(unbiased, x);
        let [down, up] = self.factors(lora, name, x.ty.cols, y.ty.cols);
        let (excess, dropped) = (self.excess_gain(lora, unbiased, [down, up]), self.dropped(lora, name, x));
        let narrow = self.narrowed(name, dropped, down, lora.scale());
        let adapted = self.plus_change(name, y, narrow, up);
        let y = if dropped == x {
            self.graph.emit(name, Formula::new("dora", |[y, excess]| [y + excess * y]), &[adapted, excess])
        } else {
            let of_dropped = self.plain(unbiased, dropped);
            let of_dropped = self.plus_change(name, of_dropped, narrow, up);
            let formula = Formula::new("dora", |[y, of_dropped, excess]| [y + excess * of_dropped]);
            self.graph.emit(name, formula, &[adapted, of_dropped, excess])
        };
        self.biased(layer, y)
    }

    /// `magnitude / ‖W + scale · B · A‖ - 1` for each output. Without the 1, 16 bits would lose most of it.
    ///
    /// The squared norm is `‖W‖² + 2 · scale · diag(B · V)`, where `V` is the layer's output for the rows of `A` at half
    /// the scale. So it costs as much as `rank` more tokens, and a 4-bit `W` is never expanded.
    fn excess_gain(&mut self, lora: &Lora, layer: Layer, [down, up]: [Value; 2]) -> Value {
        let (name, scale) = (&format!("{}.norm", layer.name), lora.scale());
        let of_base = self.plain(Layer { name, ..layer }, down);
        let narrow = self.narrowed(name, down, down, scale / 2.0);
        let (outputs, of_rows) = (of_base.ty.cols, self.plus_change(name, of_base, narrow, up));
        let identity = self.identity(lora.rank);
        let transposed = self.product(&format!("{name}.up"), Layout::Nt, identity, up);
        let terms = self.graph.emit(name, Formula::new("mul", |[a, b]| [a * b]), &[of_rows, transposed]);
        let zeros = self.graph.emit(name, op::Zero(Type::vector(DType::F32, outputs)), &[]);
        let growth = self.graph.emit(name, op::Accumulate, &[zeros, terms]);

        let module = self.full_name(layer.name);
        let origin = Origin::OutputNorms { weight: format!("{module}.weight") };
        let magnitude = self.trained(format!("{module}.{}", Adapter::MAGNITUDES), &[outputs], origin.clone());
        // It is rounded as the magnitude is, so the gain starts at exactly 1.
        let start = self.made(format!("{module}.weight_norm"), &[outputs], origin, Treatment::Frozen);
        let formula = Formula::new("dora_gain", |[magnitude, start, growth]| {
            let norm = ((start.square() + 2.0 * scale * growth).relu() + Adapter::NORM_EPS).sqrt();
            [magnitude / norm.detach() - 1.0]
        });
        self.graph.emit(&format!("{}.gain", layer.name), formula, &[magnitude, start, growth])
    }

    /// What a product transposes a factor with.
    fn identity(&mut self, size: usize) -> Value {
        self.made("identity".to_owned(), &[size, size], Origin::Identity, Treatment::Constant)
    }

    /// `rows` of the base's table, plus their change. Here it is `A` that starts at zero, and there is no dropout.
    pub(super) fn adapted_embedding(
        &mut self,
        lora: &Lora,
        name: &str,
        (lookup, vocabulary): (op::Embed, usize),
        rows: Value,
    ) -> Value {
        let [down, up] = Adapter::EMBEDDING_FACTORS.map(|factor| self.full_name(&format!("{name}.{factor}")));
        let down = self.trained(down, &[lora.rank, vocabulary], Origin::Zeros);
        // A variance of 1, like that of PEFT's normal draw.
        let up = self.trained(up, &[rows.ty.cols, lora.rank], Origin::Uniform { bound: 3f32.sqrt() });
        let (narrow, identity, ids) = (&format!("{name}.lora"), self.identity(lora.rank), self.port(Port::Ids));
        let table = self.graph.emit(&format!("{name}.table"), Product::plain(Layout::Tn), &[down, identity]);
        let picked = self.graph.emit(narrow, lookup, &[table, ids]);
        let scaled = self.graph.emit(narrow, Map::scale(lora.scale()), &[picked]);
        self.plus_change(name, rows, scaled, up)
    }

    /// The input and the weight of a head with its LoRA as more columns of each: `[x, scale · x · Aᵀ]` and `[W, B]`.
    pub(super) fn adapted_head(&mut self, lora: &Lora, name: &str, x: Value, weight: Value) -> (Value, Value) {
        let [down, up] = self.factors(lora, name, x.ty.cols, Extent::default().rows(weight.ty.rows));
        // A dropout mask goes by a row's place among all the tokens, of which the head has only the scored ones.
        let dropped = self.dropout_at(lora.dropout).map_or(x, |(dropout, keys)| {
            let (name, rows) = (&format!("{name}.dropped"), self.port(Port::ScoredRows));
            let spread = self.graph.emit(name, op::SelectRowsGrad, &[x, rows]);
            let dropped = self.graph.emit(name, dropout, &[spread, keys]);
            self.graph.emit(name, op::SelectRows, &[dropped, rows])
        });
        let narrow = self.narrowed(name, dropped, down, lora.scale());
        let join = op::Join(op::Split { widths: vec![x.ty.cols, lora.rank] });
        let input = self.graph.emit(&format!("{name}.input"), join.clone(), &[x, narrow]);
        (input, self.graph.emit(&format!("{name}.joined"), join, &[weight, up]))
    }
}
