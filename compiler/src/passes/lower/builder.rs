//! Builds a block for one job. Quantization, adapters, dropout and the objective enter the graph here.

mod adapter;
mod experts;
mod objective;
mod parameters;
mod vocabulary;

use ftc_ir::graph::{External, Graph, Name, Note, Value};
use ftc_ir::op::{self, Layout};
use ftc_ir::plan::{Origin, Port};
use ftc_ir::{DType, Rows, Type};

use super::{Inventory, Module, Policy, Purpose, Sizes, TakesLora, Treatment};
use crate::model::{BlockDefinition, Builder, Expert, Linear, Router};
use crate::passes::{BlockGraph, Root};
use crate::spec::Objective;

pub(super) struct BlockBuilder<'a> {
    graph: Graph,
    module: &'a str,
    purpose: Purpose,
    policy: &'a Policy<'a>,
    sizes: &'a Sizes,
    inventory: &'a mut Inventory,
    tensors: Vec<usize>,
    dropout_sites: u32,
    /// Where the block's main result goes, and its other results.
    root: External,
    outputs: Vec<Root>,
    routing: Option<experts::Routing>,
}

impl<'a> BlockBuilder<'a> {
    /// Returns the block's graph, and the inventory's tensor behind each of its parameters.
    pub fn run(
        block: &'a BlockDefinition,
        purpose: Purpose,
        policy: &'a Policy<'a>,
        sizes: &'a Sizes,
        inventory: &'a mut Inventory,
    ) -> (BlockGraph, Vec<usize>) {
        let mut builder = Self {
            graph: Graph::default(),
            module: &block.module,
            purpose,
            policy,
            sizes,
            inventory,
            tensors: Vec::new(),
            dropout_sites: 0,
            root: External::Named(External::HIDDEN),
            outputs: Vec::new(),
            routing: None,
        };
        let result = (block.build)(&mut builder);
        let roots = [(builder.root, result)].into_iter().chain(builder.outputs);
        (BlockGraph { graph: builder.graph, roots: roots.collect() }, builder.tensors)
    }

    fn full_name(&self, name: &str) -> String {
        format!("{}.{name}", self.module).trim_matches('.').to_owned()
    }

    /// Returns the module's full name.
    fn declare(&mut self, name: &str, class: &'static str, takes_lora: TakesLora) -> String {
        let name = self.full_name(name);
        self.inventory.modules.push(Module { name: name.clone(), class, takes_lora });
        name
    }

    /// Whether the graph is of the model without its adapter. That is still built, so that parameters keep their numbers.
    fn is_base(&self) -> bool {
        self.purpose == Purpose::Score
            && matches!(&self.policy.spec.objective, Objective::Grpo(grpo) if grpo.beta > 0.0)
    }

    /// A new dropout site and its keys, if this graph drops anything at `rate`.
    fn dropout_at(&mut self, rate: f64) -> Option<(op::Dropout, Value)> {
        (self.purpose == Purpose::Train && rate > 0.0).then(|| {
            self.dropout_sites += 1;
            (op::Dropout { rate: (rate as f32).into(), site: self.dropout_sites }, self.dropout_keys())
        })
    }
}

impl Builder for BlockBuilder<'_> {
    fn graph(&mut self) -> &mut Graph {
        &mut self.graph
    }

    fn max_len(&self) -> usize {
        self.sizes.max_len
    }

    fn is_beyond(&mut self, length: usize) -> bool {
        let is_beyond = self.sizes.max_len > length;
        self.inventory.alike_up_to = self.inventory.alike_up_to.or((!is_beyond).then_some(length));
        is_beyond
    }

    fn module(&mut self, name: &str, class: &'static str) {
        self.declare(name, class, TakesLora::Never);
    }

    fn input(&mut self, name: Name, width: usize) -> Value {
        self.graph.input(External::Named(name), Type::new(DType::F32, Rows::Tokens, width), Note::named(name))
    }

    fn output(&mut self, name: Name, value: Value) {
        self.outputs.retain(|(root, _)| *root != External::Named(name));
        self.outputs.push((External::Named(name), value));
    }

    fn port(&mut self, port: Port) -> Value {
        self.graph.input(External::Port(port), port.ty(0), Note::named(port.name()))
    }

    fn weight(&mut self, module: &str, part: &str, shape: &[usize]) -> Value {
        self.parameter(self.stored(&self.full_name(module), part, shape, None))
    }

    fn buffer(&mut self, name: &str, shape: &[usize]) -> Value {
        self.made(self.full_name(name), shape, Origin::Buffer, Treatment::Constant)
    }

    fn constant(&mut self, name: &str, shape: &[usize], origin: Origin) -> Value {
        self.made(name.to_owned(), shape, origin, Treatment::Constant)
    }

    fn dropout(&mut self, rate: f64) -> Option<(op::Dropout, Value)> {
        let (spec, has_none) = (self.policy.spec, matches!(self.policy.spec.objective, Objective::Kto(_)));
        self.dropout_at(spec.model.dropout.unwrap_or(if has_none { 0.0 } else { rate }))
    }

    fn embed(&mut self, name: &str, vocabulary: usize, width: usize, padding: Option<u32>) -> Value {
        let module = self.declare(name, "Embedding", TakesLora::IfNamed);
        let table = self.table(&module, "weight", &[vocabulary, width]);
        let (lookup, operands) = (op::Embed { first: 0, padding }, [table.stored, self.port(Port::Ids)]);
        let rows = self.graph.emit(name, lookup, &operands);
        match self.policy.table_adapter(&module) {
            Some(lora) => {
                let adapted = self.adapted_embedding(lora, name, (lookup, vocabulary), rows);
                if self.is_base() { rows } else { adapted }
            }
            None => self.with_new_rows(name, rows, table),
        }
    }

    fn project(&mut self, linear: Linear, name: &str, x: Value, outputs: usize, bias: bool) -> Value {
        let takes_lora = if linear == Linear::Bypassed { TakesLora::Never } else { TakesLora::Always };
        let (module, inputs) = (self.declare(name, linear.class(), takes_lora), x.ty.cols);
        let scheme = self.policy.scheme(&module).filter(|_| linear != Linear::Gate);
        // Floats stay as the checkpoint has them, but blocks of codes always run along the inputs.
        let is_transposed = matches!(linear, Linear::Conv1D | Linear::Transposed);
        let (layout, shape) = match scheme {
            None if is_transposed => (Layout::Nn, [inputs, outputs]),
            _ => (Layout::Nt, [outputs, inputs]),
        };
        let mut weight = self.stored(&module, "weight", &shape, scheme);
        weight.stored_as.transposed = is_transposed && layout == Layout::Nt;
        let weight = self.parameter(weight);
        let bias = bias.then(|| self.weight(name, "bias", &[outputs]));
        let layer = adapter::Layer { name, layout, weight, bias };
        let adapter = self.policy.adapter(&module).filter(|_| takes_lora == TakesLora::Always);
        let adapted = adapter.map(|lora| if lora.dora { self.dora(lora, layer, x) } else { self.lora(lora, layer, x) });
        adapted.filter(|_| !self.is_base()).unwrap_or_else(|| self.plain(layer, x))
    }

    fn routed(&mut self, router: Router, scores: &[Value], x: Value, expert: Expert) -> Value {
        self.through_experts(router, scores, x, expert)
    }

    fn head(&mut self, name: &str, x: Value, vocabulary: usize, bias: bool, cap: Option<f64>) -> Value {
        let module = self.declare(name, "Linear", TakesLora::IfNamed);
        let table = self.table(self.policy.owner(&module), "weight", &[vocabulary, x.ty.cols]);
        let (x, weight) = match self.policy.table_adapter(&module) {
            Some(lora) => {
                let adapted = self.adapted_head(lora, name, x, table.stored);
                if self.is_base() { (x, table.stored) } else { adapted }
            }
            None => (self.with_new_logits(name, x, table), table.stored),
        };
        let head =
            objective::Head { x, weight, bias: bias.then(|| self.table(&module, "bias", &[vocabulary]).stored), cap };
        match self.purpose {
            Purpose::Train => self.loss(head),
            Purpose::Score => self.scores(head),
            Purpose::Decode => self.next_tokens(head),
        }
    }
}
