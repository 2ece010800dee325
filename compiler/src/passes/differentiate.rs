//! Reverse-mode differentiation, from graph to graph, along only the paths from a trainable parameter to the loss.

use std::collections::{BTreeMap, BTreeSet};

use ftc_ir::graph::{Form, Graph, Input, NodeId, Note, Source, Value};
use ftc_ir::op::{Accumulate, Cast, Map, Op, Tape, Zero};
use ftc_ir::{DType, Diagnostic, Result, Type};

use super::lower::Treatment;
use super::{BlockGraph, Root};

/// Adds the gradient sums of the block's trainable parameters and, if `wants_grad_input`, the gradient of its input.
pub(crate) fn differentiate(
    block: &BlockGraph,
    treatments: &[Treatment],
    wants_grad_input: bool,
) -> Result<BlockGraph> {
    let forward = &block.graph;
    let mut active: Vec<bool> = Vec::new();
    for node in forward.ids() {
        active.push(match forward[node].source {
            Source::Input(Input::Hidden) => wants_grad_input,
            Source::Input(Input::Parameter(number, _)) => treatments[number] == Treatment::Trained,
            Source::Input(
                Input::GradOutput | Input::RouterStats | Input::RouterStatsGrad | Input::Cache(_) | Input::Port(_),
            ) => false,
            Source::Op(_) => forward.operands(node).iter().any(|operand| active[operand.node.index()]),
        });
    }

    let (root, result) = block.roots[0];
    let (gradients, sums) = (BTreeMap::new(), BTreeMap::new());
    let mut tape =
        Reverse { graph: forward.clone(), active, node: result.node, served: BTreeSet::new(), gradients, sums };
    if root == Root::Hidden {
        let grad_output = tape.graph.input(Input::GradOutput, result.ty, tape.gradient_note(result));
        tape.gradients.insert(result, grad_output);
    }
    for node in forward.ids().rev() {
        let reached = node == result.node || forward.results(node).any(|value| tape.gradients.contains_key(&value));
        if let (Source::Op(op), true) = (&forward[node].source, reached && tape.active[node.index()]) {
            tape.differentiate(node, op)?;
        }
    }

    let hidden = tape.gradients.iter().find(|(value, _)| forward[value.node].source == Source::Input(Input::Hidden));
    let mut roots = block.roots.clone();
    roots.extend(hidden.map(|(_, gradient)| (Root::GradInput, *gradient)));
    roots.extend(tape.sums.iter().map(|(number, sum)| (Root::Gradient(*number), *sum)));
    Ok(BlockGraph { graph: tape.graph, roots })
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
        (self.node, self.served) = (node, BTreeSet::new());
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

    fn parameter(&self, value: Value) -> Option<usize> {
        match self.graph[value.node].source {
            Source::Input(Input::Parameter(number, _)) => Some(number),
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
        let value = self.graph.value(self.node, output);
        let known = self.gradients.get(&value).copied();
        known.unwrap_or_else(|| self.graph.push(Zero(value.ty).into(), &[], self.gradient_note(value)))
    }

    fn outside(&mut self, input: Input, ty: Type) -> Value {
        self.graph.input(input, ty, Note { backward: true, ..Note::named(&format!("{input:?}").to_lowercase()) })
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
        let note = self.gradient_note(value);
        self.graph.name_if_unnamed(gradient, &note.names[0]);
        let total = match self.gradients.get(&value) {
            Some(&earlier) => self.graph.push(Map::add().into(), &[earlier, gradient], note),
            None => gradient,
        };
        self.gradients.insert(value, total);
    }

    fn detach(&mut self, input: usize) {
        self.served.insert(input);
    }

    fn sum(&mut self, input: usize) -> Option<Value> {
        let value = self.wants(input).then(|| self.inputs()[input])?;
        let (ty, note) = (value.ty.with_dtype(DType::F32), self.gradient_note(value));
        let Some(number) = self.parameter(value) else { return Some(self.graph.push(Zero(ty).into(), &[], note)) };
        let start = self.graph.input(Input::Parameter(number, Form::Gradient), ty, note);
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
    use ftc_ir::Rows;
    use ftc_ir::formula::Formula;
    use ftc_ir::op::{Layout, Norm, Product, Rope};
    use ftc_ir::plan::{Device, Port};

    use super::*;
    use crate::model::Architecture;
    use crate::passes::interpret::{Inputs, direction};
    use crate::passes::lower::{Kind, Sizes, lower};
    use crate::passes::rules::{assign_types, fuse};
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
        lower(&architecture, &spec, &Sizes { max_len: 8, head_chunk: 3, new_rows: 0..0, unlearned: 0 }).unwrap().kinds
    }

    fn dot(a: impl IntoIterator<Item = f32>, b: impl IntoIterator<Item = f32>) -> f64 {
        a.into_iter().zip(b).map(|(a, b)| f64::from(a) * f64::from(b)).sum()
    }

    /// Checks each gradient of the fused graph along one direction, and returns how many there are.
    fn check_gradients(kind: &Kind) -> usize {
        // A step that crosses a ReLU's corner or changes a router's choice measures no slope, so one must fit.
        const STEPS: [f32; 3] = [2e-3, 5e-4, 1e-4];
        let forward = assign_types(&kind.train, DType::F32, &kind.treatments).unwrap();
        let both = fuse(&differentiate(&forward, &kind.treatments, true).unwrap(), &Device::Cpu).unwrap();
        let (inputs, (root, result)) = (Inputs::default(), forward.roots[0]);
        let grad_output =
            if root == Root::Hidden { inputs.array(Input::GradOutput, result.ty).to_f32() } else { vec![1.0] };

        for ((root, gradient), (_, value)) in inputs.run(&both).into_iter().zip(&both.roots).skip(1) {
            let (input, start) = match root {
                Root::Gradient(number) => (
                    Input::Parameter(number, Form::Dense),
                    inputs.array(Input::Parameter(number, Form::Gradient), value.ty).to_f32(),
                ),
                _ => (Input::Hidden, Vec::new()),
            };
            let loss = |step| {
                dot(
                    Inputs { treatments: &[], nudge: Some((input, step)) }.run(&forward).remove(0).1,
                    grad_output.clone(),
                )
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
        both.roots.len() - 1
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
        let x = graph.input(Input::Hidden, Type::new(DType::F32, Rows::Tokens, 4), note());
        let [gain, offset, weight] = [(0, 1), (1, 1), (2, 4)].map(|(number, rows)| {
            graph.input(Input::Parameter(number, Form::Abstract), Type::matrix(DType::F32, rows, 4), note())
        });
        let shifted = || Formula::new("shifted", |[w]| [1.0 + w]);
        let [offset, weight] = [offset, weight].map(|stored| graph.emit("weight", shifted(), &[stored]));
        let x = graph.emit("scaled", Formula::new("mul", |[x, gain]| [x * gain]), &[x, gain]);
        let x = graph.emit("normed", Norm { eps: 1e-5.into(), centered: false }, &[x, offset]);
        let y = graph.emit("y", Product::plain(Layout::Nt), &[x, weight]);
        let train = BlockGraph { graph, roots: vec![(Root::Hidden, y)] };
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
        let x = graph.input(Input::Hidden, Type::new(DType::F32, Rows::Tokens, 4), note());
        let table = graph.input(Input::Parameter(0, Form::Dense), Type::matrix(DType::F32, 8, 4), note());
        let positions = graph.input(Input::Port(Port::Positions), Port::Positions.ty(0), note());
        let y = graph.emit("y", Rope { head_size: 4, interleaved: false, inverse: false }, &[x, table, positions]);
        let error = differentiate(&BlockGraph { graph, roots: vec![(Root::Hidden, y)] }, &[Treatment::Trained], true);
        assert!(error.unwrap_err().cause.contains("rope gives no gradient to `table`"));
    }

    #[test]
    fn qlora_with_dropout_matches_finite_differences_and_differentiates_nothing_frozen() {
        let kinds = kinds("quantize: Nf4(block: 32), adapter: Lora(rank: 2, alpha: 1.0, dropout: 0.25)");
        assert_eq!(Vec::from_iter(kinds.iter().map(check_gradients)), [0, 15, 1]);
    }
}
