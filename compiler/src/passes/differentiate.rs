//! Reverse-mode differentiation, from graph to graph, along only the paths from a trainable parameter to the loss.

use std::collections::{BTreeMap, BTreeSet};

use ftc_ir::graph::{External, Form, Graph, NodeId, Note, Source, Value};
use ftc_ir::op::{Accumulate, Cast, Effect, Map, Op, Sum, Tape, Zero};
use ftc_ir::{DType, Diagnostic, Result};

use super::BlockGraph;
use super::gradient_flow::{GradientFlow, named, requires_grad};
use super::lower::Treatment;

/// Adds the gradient sums of the block's trainable parameters, and the gradients of the inputs that `flow` wants.
pub(crate) fn differentiate(block: &BlockGraph, treatments: &[Treatment], flow: &GradientFlow) -> Result<BlockGraph> {
    let forward = &block.graph;
    let mut tape = Reverse {
        graph: forward.clone(),
        active: requires_grad(forward, treatments, &flow.wanted),
        node: NodeId::default(),
        served: BTreeSet::new(),
        gradients: BTreeMap::new(),
        sums: BTreeMap::new(),
    };
    // A name means what the block writes under it, or else what it reads.
    let values = BTreeMap::from_iter(block.inputs().chain(block.roots.iter().copied()).filter_map(named));
    for name in &flow.arriving {
        let value = values[name];
        let gradient = tape.graph.input(External::GradOf(name), value.ty, tape.gradient_note(value));
        tape.add_gradient(value, gradient);
    }
    for node in forward.ids().rev().filter(|node| tape.active[node.index()]).collect::<Vec<_>>() {
        if let Source::Op(op) = &forward[node].source
            && (loss_input(op).is_some() || forward.results(node).any(|value| tape.gradients.contains_key(&value)))
        {
            tape.differentiate(node, op)?;
        }
    }

    let mut roots = block.roots.clone();
    for (name, value) in block.inputs().filter_map(named).filter(|(name, _)| flow.wanted.contains(name)) {
        let (root, gradient) = (External::GradOf(name), tape.gradient_or_zeros(value));
        // One that goes on as it came needs no work.
        roots.extend((tape.graph[gradient.node].source != Source::Input(root)).then_some((root, gradient)));
    }
    roots.extend(tape.sums.iter().map(|(number, sum)| (External::Parameter(*number, Form::Gradient), *sum)));
    Ok(BlockGraph { graph: tape.graph, roots })
}

/// The input that holds the loss so far, if the op adds to it. Differentiation starts from every such op.
fn loss_input(op: &Op) -> Option<usize> {
    if let Effect::Add(input, Sum::Loss { .. }) = op.effect(0) { Some(input) } else { None }
}

struct Reverse {
    graph: Graph,
    /// For each forward node, whether anything that trains lies behind it.
    active: Vec<bool>,
    /// The op being differentiated.
    node: NodeId,
    /// Those of its inputs that it has given a gradient, or detached.
    served: BTreeSet<usize>,
    gradients: BTreeMap<Value, Value>,
    /// By parameter.
    sums: BTreeMap<usize, Value>,
}

impl Reverse {
    fn differentiate(&mut self, node: NodeId, op: &Op) -> Result<()> {
        (self.node, self.served) = (node, BTreeSet::from_iter(loss_input(op)));
        op.gradient(self).ok_or_else(|| Diagnostic::bug(format!("{op} has no gradient")))?;
        let mut inputs = self.inputs().into_iter().enumerate();
        match inputs.find(|(input, _)| self.wants(*input) && !self.served.contains(input)) {
            Some((_, value)) => Err(Diagnostic::bug(format!("{op} gives no gradient to `{}`", self.graph.name(value)))),
            None => Ok(()),
        }
    }

    fn gradient_note(&self, of: Value) -> Note {
        Note { backward: true, ..Note::named(&format!("d.{}", self.graph.name(of))) }
    }

    fn gradient_or_zeros(&mut self, value: Value) -> Value {
        let known = self.gradients.get(&value).copied();
        known.unwrap_or_else(|| self.graph.push(Zero(value.ty).into(), &[], self.gradient_note(value)))
    }

    fn add_gradient(&mut self, value: Value, gradient: Value) {
        let note = self.gradient_note(value);
        self.graph.name_if_unnamed(gradient, &note.names[0]);
        let total = match self.gradients.get(&value) {
            Some(&earlier) => self.graph.push(Map::add().into(), &[earlier, gradient], note),
            None => gradient,
        };
        self.gradients.insert(value, total);
    }

    fn parameter(&self, value: Value) -> Option<usize> {
        match self.graph[value.node].source {
            Source::Input(External::Parameter(number, _)) => Some(number),
            Source::Input(_) | Source::Op(_) => None,
        }
    }
}

impl Tape for Reverse {
    fn inputs(&self) -> Vec<Value> {
        self.graph.operands(self.node)
    }

    fn output(&self) -> Value {
        self.graph.value(self.node, 0)
    }

    fn grad_output(&self) -> Value {
        self.gradients[&self.output()]
    }

    fn grad_of_output(&mut self, output: usize) -> Value {
        self.gradient_or_zeros(self.graph.value(self.node, output))
    }

    fn emit(&mut self, op: Op, inputs: &[Value]) -> Value {
        self.graph.push(op, inputs, Note { backward: true, ..Note::default() })
    }

    fn wants(&self, input: usize) -> bool {
        let value = self.inputs()[input];
        self.active[value.node.index()] && value.ty.dtype.is_float()
    }

    fn send(&mut self, input: usize, gradient: Value) {
        let value = self.inputs()[input];
        if !self.wants(input) {
            return;
        }
        if self.parameter(value).is_some() {
            return (self as &mut dyn Tape).accumulate(input, Accumulate, &[gradient]);
        }
        self.served.insert(input);
        self.add_gradient(value, gradient);
    }

    fn detach(&mut self, input: usize) {
        self.served.insert(input);
    }

    fn sum(&mut self, input: usize) -> Option<Value> {
        let value = self.wants(input).then(|| self.inputs()[input])?;
        let (ty, note) = (value.ty.with_dtype(DType::F32), self.gradient_note(value));
        let Some(number) = self.parameter(value) else { return Some(self.graph.push(Zero(ty).into(), &[], note)) };
        let start = self.graph.input(External::Parameter(number, Form::Gradient), ty, note);
        Some(*self.sums.entry(number).or_insert(start))
    }

    fn set_sum(&mut self, input: usize, sum: Value) {
        let value = self.inputs()[input];
        self.graph.name_if_unnamed(sum, &self.gradient_note(value).names[0]);
        if let Some(number) = self.parameter(value) {
            self.served.insert(input);
            self.sums.insert(number, sum);
        } else {
            let gradient = if sum.ty == value.ty { sum } else { self.emit(Cast(value.ty.dtype).into(), &[sum]) };
            self.send(input, gradient);
        }
    }
}

#[cfg(test)]
mod tests {
    use ftc_ir::formula::Formula;
    use ftc_ir::op::{Layout, Norm, Product, Rope};
    use ftc_ir::plan::Port;
    use ftc_ir::{Rows, Type};

    use super::*;
    use crate::model::Architecture;
    use crate::passes::interpret::{Inputs, direction};
    use crate::passes::lower::{Kind, Sizes, lower};
    use crate::passes::rules::on_a_core::{assign_types, fuse};
    use crate::{Config, Spec};

    const LLAMA: &str = r#"{"model_type": "llama", "vocab_size": 9, "hidden_size": 8, "intermediate_size": 12,
        "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "attention_bias": true,
        "mlp_bias": true, "attention_dropout": 0.2}"#;

    fn kinds(method: &str) -> Vec<Kind> {
        kinds_of(LLAMA, method)
    }

    fn kinds_of(config: &str, method: &str) -> Vec<Kind> {
        let spec =
            Spec::parse(&format!(r#"(model: (source: "m", router_loss: 0.0), data: (source: "d"), {method})"#), "spec")
                .unwrap();
        let architecture = Architecture::read(&Config::parse(config, "config").unwrap()).unwrap();
        lower(&architecture, &spec, &Sizes { max_len: 8, head_chunk: 3, ..Default::default() }).unwrap().kinds
    }

    fn dot(a: impl IntoIterator<Item = f32>, b: impl IntoIterator<Item = f32>) -> f64 {
        a.into_iter().zip(b).map(|(a, b)| f64::from(a) * f64::from(b)).sum()
    }

    /// Checks each gradient of the fused graph along one direction, and returns how many there are.
    fn check_gradients(kind: &Kind) -> usize {
        // A step that crosses a ReLU's corner or changes a router's choice measures no slope, so one must fit.
        const STEPS: [f32; 3] = [2e-3, 5e-4, 1e-4];
        let forward = assign_types(&kind.train, DType::F32, &kind.treatments).unwrap();
        let wanted = forward.inputs().filter_map(named).map(|(name, _)| name).collect();
        let arriving = forward.roots.iter().copied().filter_map(named).map(|(name, _)| name).collect();
        let both = differentiate(&forward, &kind.treatments, &GradientFlow { wanted, arriving }).unwrap();
        let (both, inputs) = (fuse(&both).unwrap(), Inputs::default());
        let grad_outputs = Vec::from_iter(forward.roots.iter().flat_map(|(root, result)| match root {
            External::Named(name) => inputs.array(External::GradOf(name), result.ty).to_f32(),
            _ => vec![1.0, 0.0, 0.0],
        }));

        for ((root, gradient), (_, value)) in inputs.run(&both).into_iter().zip(&both.roots).skip(forward.roots.len()) {
            let (input, start) = match root {
                External::Parameter(number, _) => {
                    (External::Parameter(number, Form::Dense), inputs.array(root, value.ty).to_f32())
                }
                External::GradOf(name) => (External::Named(name), Vec::new()),
                _ => unreachable!(),
            };
            let loss = |step| {
                let results = Inputs { treatments: &[], nudge: Some((input, step)) }.run(&forward);
                dot(results.into_iter().flat_map(|(_, values)| values), grad_outputs.clone())
            };
            let measured = STEPS.map(|step| (loss(step) - loss(-step)) / f64::from(2.0 * step));
            let len = gradient.len();
            let derived = dot(gradient, direction(len)) - dot(start, direction(len));
            assert!(
                measured.iter().any(|slope| (slope - derived).abs() < 2e-3 * (1.0 + derived.abs())),
                "{}, {root:?}: {measured:?} vs {derived}",
                kind.name
            );
        }
        both.roots.len() - forward.roots.len()
    }

    #[test]
    fn full_training_matches_finite_differences() {
        assert_eq!(Vec::from_iter(kinds("adapter: Full").iter().map(check_gradients)), [1, 17, 3]);
    }

    #[test]
    fn every_family_matches_finite_differences() {
        let fixtures = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures")).unwrap();
        let paths = BTreeSet::from_iter(fixtures.map(|case| case.unwrap().path().join("model/config.json")));
        let mut families = BTreeSet::new();
        for config in paths.iter().filter_map(|path| std::fs::read_to_string(path).ok()) {
            if families.insert(Architecture::read(&Config::parse(&config, "config").unwrap()).unwrap().family) {
                assert!(kinds_of(&config, "adapter: Full").iter().all(|kind| check_gradients(kind) > 0));
            }
        }
        assert_eq!(families.len(), crate::model::FAMILIES.len());
    }

    #[test]
    fn weights_that_are_computed_or_are_an_operand_of_a_formula_get_their_gradients() {
        let (mut graph, note) = (Graph::default(), || Note::named("input"));
        let x = graph.input(External::Named(External::HIDDEN), Type::new(DType::F32, Rows::Tokens, 4), note());
        let [gain, offset, weight] = [(0, 1), (1, 1), (2, 4)].map(|(number, rows)| {
            graph.input(External::Parameter(number, Form::Abstract), Type::matrix(DType::F32, rows, 4), note())
        });
        let shifted = || Formula::new("shifted", |[w]| [1.0 + w]);
        let [offset, weight] = [offset, weight].map(|stored| graph.emit("weight", shifted(), &[stored]));
        let x = graph.emit("scaled", Formula::new("mul", |[x, gain]| [x * gain]), &[x, gain]);
        let x = graph.emit("normed", Norm { eps: 1e-5.into(), centered: false, plus_one: false }, &[x, offset]);
        let y = graph.emit("y", Product::plain(Layout::Nt), &[x, weight]);
        let train = BlockGraph { graph, roots: vec![(External::Named(External::HIDDEN), y)] };
        let kind = Kind { train, treatments: vec![Treatment::Trained; 3], ..kinds("adapter: Full").remove(0) };
        assert_eq!(check_gradients(&kind), 4);
    }

    #[test]
    fn a_head_with_a_lora_and_a_frozen_bias_matches_finite_differences() {
        let config =
            r#"{"model_type": "gptj", "vocab_size": 9, "n_embd": 8, "n_layer": 1, "n_head": 2, "rotary_dim": 2}"#;
        let kinds = kinds_of(config, r#"adapter: Lora(rank: 2, targets: ["lm_head"])"#);
        assert_eq!(check_gradients(kinds.last().unwrap()), 3);
    }

    #[test]
    fn an_operand_that_gets_no_gradient_is_an_error() {
        let (mut graph, note) = (Graph::default(), || Note::named("table"));
        let x = graph.input(External::Named(External::HIDDEN), Type::new(DType::F32, Rows::Tokens, 4), note());
        let table = graph.input(External::Parameter(0, Form::Dense), Type::matrix(DType::F32, 8, 4), note());
        let positions = graph.input(External::Port(Port::Positions), Port::Positions.ty(0), note());
        let y = graph.emit("y", Rope { head_size: 4, interleaved: false, inverse: false }, &[x, table, positions]);
        let flow = GradientFlow { arriving: [External::HIDDEN].into(), ..GradientFlow::default() };
        let block = BlockGraph { graph, roots: vec![(External::Named(External::HIDDEN), y)] };
        let error = differentiate(&block, &[Treatment::Trained], &flow);
        assert!(error.unwrap_err().cause.contains("rope gives no gradient to `table`"));
    }

    #[test]
    fn qlora_with_dropout_matches_finite_differences_and_differentiates_nothing_frozen() {
        let kinds = kinds("quantize: Nf4(block: 32), adapter: Lora(rank: 2, alpha: 1.0, dropout: 0.25)");
        assert_eq!(Vec::from_iter(kinds.iter().map(check_gradients)), [0, 15, 1]);
    }
}
