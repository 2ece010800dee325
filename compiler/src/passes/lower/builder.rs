//! The blocks that families are written in. Adapters, dropout and the objective enter the graph here.

mod experts;
mod vocabulary;

use std::ops::Range;

use ftc_ir::graph::{Form, Graph, Input, Note, Value};
use ftc_ir::op::{self, Activation, Layout, Op, Pointwise, Product};
use ftc_ir::plan::{Origin, Port, StoredAs};
use ftc_ir::{DType, Rows, Type};

use super::{Inventory, Module, Policy, Purpose, Sizes, Tensor, Treatment};
use crate::model::{BlockDefinition, Rotary};
use crate::passes::{BlockGraph, Root};

/// The classes of linear layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Linear {
    Plain,
    /// GPT-2's, whose weight is stored as `[in, out]`.
    Conv1D,
    /// A plain one whose weight its owner reads directly in `transformers`, so that PEFT would ignore a LoRA on it.
    Bypassed,
}

impl Linear {
    pub(super) const fn class(self) -> &'static str {
        match self {
            Self::Plain | Self::Bypassed => "Linear",
            Self::Conv1D => "Conv1D",
        }
    }
}

/// Names are relative to the block's module.
pub(crate) struct Builder<'a> {
    graph: Graph,
    module: &'a str,
    purpose: Purpose,
    policy: &'a Policy<'a>,
    sizes: Sizes,
    inventory: &'a mut Inventory,
    tensors: Vec<usize>,
    dropout_sites: u32,
    root: Root,
    routing: Option<experts::Routing>,
    tally: Option<Value>,
    leads: Option<Value>,
}

impl<'a> Builder<'a> {
    /// Returns the block's graph, and the inventory's tensor behind each of its parameters.
    pub(super) fn run(
        block: &'a BlockDefinition,
        purpose: Purpose,
        policy: &'a Policy<'a>,
        sizes: Sizes,
        inventory: &'a mut Inventory,
    ) -> (BlockGraph, Vec<usize>) {
        let (graph, module, tensors, root) = (Graph::default(), block.module.as_str(), Vec::new(), Root::Hidden);
        let mut builder = Self {
            graph,
            module,
            purpose,
            policy,
            sizes,
            inventory,
            tensors,
            dropout_sites: 0,
            root,
            routing: None,
            tally: None,
            leads: None,
        };
        let result = (block.build)(&mut builder);
        let roots = [(builder.root, result)].into_iter().chain(builder.tally.map(|tally| (Root::Tally, tally)));
        let roots = roots.chain(builder.leads.map(|leads| (Root::Port(Port::Leads), leads)));
        (BlockGraph { graph: builder.graph, roots: roots.collect() }, builder.tensors)
    }

    /// Declares a module that only holds others.
    pub fn container(&mut self, name: &str, class: &'static str) {
        self.declare(name, class, false);
    }

    /// The previous block's result.
    pub fn hidden(&mut self, width: usize) -> Value {
        self.graph.input(Input::Hidden, Type::new(DType::F32, Rows::Tokens, width), Note::named("input"))
    }

    /// The rows whose successors are scored.
    pub fn scored(&mut self, x: Value) -> Value {
        let operands = [x, self.port(Port::ScoredRows)];
        self.emit("scored", op::SelectRows, &operands)
    }

    pub fn embed(&mut self, name: &str, vocabulary: usize, width: usize, padding: Option<u32>) -> Value {
        let module = self.declare(name, "Embedding", false);
        let table = self.table(&module, "weight", &[vocabulary, width]);
        let operands = [table.stored, self.port(Port::Ids)];
        let rows = self.emit(name, op::Embed { first: 0, padding }, &operands);
        self.with_new_rows(name, rows, table)
    }

    /// Looks up each token's place in its record among `rows`, which end the table.
    pub fn embed_positions(&mut self, name: &str, class: &'static str, rows: Range<usize>, width: usize) -> Value {
        let module = self.declare(name, class, false);
        let operands = [self.weight(&module, "weight", &[rows.end, width], None), self.port(Port::Positions)];
        self.emit(name, op::Embed { first: rows.start, padding: None }, &operands)
    }

    pub fn linear(&mut self, name: &str, x: Value, outputs: usize, bias: bool) -> Value {
        self.project(Linear::Plain, name, x, outputs, bias)
    }

    pub fn project(&mut self, linear: Linear, name: &str, x: Value, outputs: usize, bias: bool) -> Value {
        let adaptable = linear != Linear::Bypassed;
        let (module, inputs) = (self.declare(name, linear.class(), adaptable), x.ty.cols);
        let scheme = self.policy.scheme(&module);
        // Floats stay as the checkpoint has them, but blocks of codes always run along the inputs.
        let (layout, shape) = match (linear, scheme) {
            (Linear::Conv1D, None) => (Layout::Nn, [inputs, outputs]),
            (Linear::Plain | Linear::Bypassed, _) | (_, Some(_)) => (Layout::Nt, [outputs, inputs]),
        };
        let mut weight = self.stored(&module, "weight", &shape, scheme);
        weight.stored_as.transposed = linear == Linear::Conv1D && layout == Layout::Nt;
        let weight = self.parameter(weight);
        let mut y = self.product(name, layout, x, weight);
        if bias {
            let bias = self.weight(&module, "bias", &[outputs], None);
            y = self.emit(name, op::AddBias, &[y, bias]);
        }
        let Some(lora) = self.policy.adapter(&module).filter(|_| adaptable) else { return y };

        let bound = (1.0 / (inputs as f64).sqrt()) as f32;
        let down = self.factor(format!("{module}.lora_A.weight"), [lora.rank, inputs], Origin::Uniform { bound });
        let up = self.factor(format!("{module}.lora_B.weight"), [outputs, lora.rank], Origin::Zeros);
        let dropped = match self.dropout(lora.dropout) {
            Some((dropout, keys)) => self.emit(&format!("{name}.dropped"), dropout, &[x, keys]),
            None => x,
        };
        // The scale goes on the narrow side, where it is nearly free and leaves the wide products plain to sum.
        let narrow = self.product(&format!("{name}.lora"), Layout::Nt, dropped, down);
        let narrow = self.emit(&format!("{name}.lora"), Pointwise::Scale((lora.scale() as f32).into()), &[narrow]);
        let change = self.product(&format!("{name}.change"), Layout::Nt, narrow, up);
        self.add(name, y, change)
    }

    /// Normalizes each `run` of channels by itself.
    pub fn norm(&mut self, name: &str, class: &'static str, op: op::Norm, x: Value, run: usize) -> Value {
        let module = self.declare(name, class, false);
        let mut operands = vec![x, self.weight(&module, "weight", &[run], None)];
        operands.extend(op.centered.then(|| self.weight(&module, "bias", &[run], None)));
        self.emit(name, op, &operands)
    }

    /// Deals the columns of `x` out in rounds, as [`op::Split`] does.
    pub fn split<const N: usize>(&mut self, names: [String; N], x: Value, widths: [usize; N]) -> [Value; N] {
        self.emit_all(names, op::Split { widths: widths.into() }, &[x])
    }

    /// `rate` is the config's, or `None` where the family has no dropout.
    pub fn dropped(&mut self, name: &str, x: Value, rate: Option<f64>) -> Value {
        match rate.and_then(|rate| self.dropout(self.policy.spec.model.dropout.unwrap_or(rate))) {
            Some((dropout, keys)) => self.emit(name, dropout, &[x, keys]),
            None => x,
        }
    }

    pub fn activate(&mut self, name: &str, x: Value, function: Activation) -> Value {
        self.emit(name, Pointwise::Activate(function), &[x])
    }

    pub fn rope(&mut self, name: &str, x: Value, rotary: &Rotary) -> Value {
        let angles = self.parameter(Tensor {
            name: "rotary_angles".to_owned(),
            aliases: Vec::new(),
            stored_as: StoredAs::default(),
            shape: vec![self.sizes.max_len, 2 * rotary.frequencies.len()],
            origin: Origin::Angles { frequencies: rotary.frequencies.clone(), amplitude: rotary.amplitude },
            treatment: Treatment::Constant,
        });
        let operands = [x, angles, self.port(Port::Positions)];
        self.emit(
            name,
            op::Rope { head_size: rotary.head_size, interleaved: rotary.interleaved, inverse: false },
            &operands,
        )
    }

    /// Causal attention. `dropout` is the config's rate.
    pub fn attention(
        &mut self,
        name: &str,
        [q, k, v]: [Value; 3],
        head_size: usize,
        scale: f64,
        window: Option<usize>,
        dropout: f64,
    ) -> Value {
        let (dropout, keys) = self.dropout(self.policy.spec.model.dropout.unwrap_or(dropout)).unzip();
        let (heads, kv_heads) = (q.ty.cols / head_size, k.ty.cols / head_size);
        let scale = (scale as f32).into();
        let window = window.filter(|window| *window < self.sizes.max_len);
        let operands = [&[q, k, v, self.port(Port::Positions)], keys.as_slice()].concat();
        self.emit(name, op::Attention { heads, kv_heads, head_size, scale, window, dropout }, &operands)
    }

    /// Mamba's causal convolution, with its activation.
    pub fn convolve(&mut self, name: &str, x: Value, taps: usize, bias: bool) -> Value {
        let (module, channels) = (self.declare(name, "Conv1d", false), x.ty.cols);
        let weight = self.weight(&module, "weight", &[channels, 1, taps], None);
        let mut operands = vec![x, self.port(Port::Positions), weight];
        operands.extend(bias.then(|| self.weight(&module, "bias", &[channels], None)));
        self.emit(name, op::Convolve { bias }, &operands)
    }

    /// The selective scan, whose parameters belong to the container `mixer`.
    pub fn scan(&mut self, mixer: &str, [x, dt, b, c]: [Value; 4]) -> Value {
        let module = format!("{}.{mixer}", self.module);
        let a_log = self.weight(&module, "A_log", &[x.ty.cols, b.ty.cols], None);
        let operands = [x, dt, b, c, self.port(Port::Positions), a_log, self.weight(&module, "D", &[x.ty.cols], None)];
        self.emit(&format!("{mixer}.scanned"), op::Scan, &operands)
    }

    /// `silu(gate) · up`.
    pub fn silu_gate(&mut self, name: &str, gate: Value, up: Value) -> Value {
        let activated = self.activate(&format!("{name}.silu"), gate, Activation::Silu);
        self.emit(name, Pointwise::Mul, &[activated, up])
    }

    pub fn add(&mut self, name: &str, a: Value, b: Value) -> Value {
        self.emit(name, Pointwise::Add, &[a, b])
    }

    /// The output head, and whatever follows it for this graph's purpose.
    pub fn head(&mut self, name: &str, x: Value, vocabulary: usize, bias: bool) -> Value {
        let module = self.declare(name, "Linear", false);
        let table = self.table(self.policy.owner(&module), "weight", &[vocabulary, x.ty.cols]);
        let (x, weight) = (self.with_new_logits(name, x, table), table.stored);
        let offsets = bias.then(|| self.table(&module, "bias", &[vocabulary]).stored);
        if self.purpose == Purpose::Decode {
            self.root = Root::Port(Port::Logits);
            let product = Product { wide: true, bias, ..Product::plain(Layout::Nt) };
            return self.emit(Port::Logits.name(), product, &[offsets.as_slice(), &[x, weight]].concat());
        }
        let operands = [&[x, weight, self.port(Port::Targets)], offsets.as_slice()].concat();
        let scores = op::HeadScores { chunk: self.sizes.head_chunk, bias };
        if self.purpose == Purpose::Score {
            let names = [Port::LogProbs, Port::Leads].map(Port::name);
            let [log_probs, leads] = self.emit_all(names, op::HeadLeads(scores), &operands);
            (self.root, self.leads) = (Root::Port(Port::LogProbs), Some(leads));
            return log_probs;
        }
        let log_probs = self.emit(Port::LogProbs.name(), scores, &operands);
        self.root = Root::Port(Port::Loss);
        if let Some(ranking) = self.policy.spec.ranking() {
            let operands = [self.port(Port::Loss), log_probs, self.port(Port::Responses), self.port(Port::Scores)];
            return self.emit(Port::Loss.name(), op::RankLoss(ranking), &operands);
        }
        let loss = self.port(Port::Loss);
        self.emit(Port::Loss.name(), op::SftLoss, &[loss, log_probs])
    }

    fn emit(&mut self, name: &str, op: impl Into<Op>, operands: &[Value]) -> Value {
        self.graph.push(op.into(), operands, Note::named(name))
    }

    fn emit_all<const N: usize>(
        &mut self,
        names: [impl Into<String>; N],
        op: impl Into<Op>,
        operands: &[Value],
    ) -> [Value; N] {
        let note = Note { names: names.map(Into::into).into(), ..Note::default() };
        let node = self.graph.push(op.into(), operands, note).node;
        std::array::from_fn(|output| self.graph.value(node, output))
    }

    /// Not for `Port::Logits`, the one port whose type depends on the vocabulary.
    fn port(&mut self, port: Port) -> Value {
        self.graph.input(Input::Port(port), port.ty(0), Note::named(port.name()))
    }

    /// A new dropout site and its keys, if this graph drops anything at `rate`.
    fn dropout(&mut self, rate: f64) -> Option<(op::Dropout, Value)> {
        (self.purpose == Purpose::Train && rate > 0.0).then(|| {
            self.dropout_sites += 1;
            (op::Dropout { rate: (rate as f32).into(), site: self.dropout_sites }, self.dropout_keys())
        })
    }

    /// Returns the module's full name.
    fn declare(&mut self, name: &str, class: &'static str, linear: bool) -> String {
        let name = format!("{}.{name}", self.module).trim_matches('.').to_owned();
        self.inventory.modules.push(Module { name: name.clone(), class, linear });
        name
    }

    fn weight(&mut self, module: &str, part: &str, shape: &[usize], scheme: Option<op::Scheme>) -> Value {
        self.parameter(self.stored(module, part, shape, scheme))
    }

    /// A tensor of the checkpoint.
    fn stored(&self, module: &str, part: &str, shape: &[usize], scheme: Option<op::Scheme>) -> Tensor {
        let matrices = self.stacked(&[]).iter().product();
        let treatment = match scheme {
            Some(scheme) => Treatment::Quantized(op::Quantized { scheme, matrices, rows: shape[0], cols: shape[1] }),
            None if self.policy.trains(module) => Treatment::Trained,
            None => Treatment::Frozen,
        };
        let aliases = self.policy.borrowers(module).map(|other| format!("{other}.{part}")).collect();
        let (name, shape) = (format!("{module}.{part}"), self.stacked(shape));
        let renamed = self.policy.renamed.iter().filter(|(own, _)| self.policy.owner(own) == module);
        let renamed = renamed.map(|(own, other)| (format!("{own}.{part}"), format!("{other}.{part}"))).collect();
        let stored_as = StoredAs { renamed, ..StoredAs::default() };
        Tensor { name, aliases, stored_as, shape, origin: Origin::Checkpoint, treatment }
    }

    fn factor(&mut self, name: String, shape: [usize; 2], origin: Origin) -> Value {
        self.parameter(Tensor {
            name,
            aliases: Vec::new(),
            stored_as: StoredAs::default(),
            shape: self.stacked(&shape),
            origin,
            treatment: Treatment::Trained,
        })
    }

    fn parameter(&mut self, tensor: Tensor) -> Value {
        let cols = tensor.shape[tensor.shape.len() - 1];
        let ty = Type::matrix(DType::F32, tensor.elements() / cols, cols);
        let note = Note::named(tensor.name.strip_prefix(self.module).unwrap_or(&tensor.name).trim_start_matches('.'));
        let Inventory { tensors, by_name, .. } = &mut *self.inventory;
        let index = *by_name.entry(tensor.name.clone()).or_insert_with(|| {
            tensors.push(tensor);
            tensors.len() - 1
        });
        let number = self.tensors.iter().position(|known| *known == index).unwrap_or_else(|| {
            self.tensors.push(index);
            self.tensors.len() - 1
        });
        self.graph.input(Input::Parameter(number, Form::Abstract), ty, note)
    }
}
