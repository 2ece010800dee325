//! Which of the values between blocks have a gradient: those that depend on something that trains.

use std::collections::{BTreeMap, BTreeSet};

use ftc_ir::graph::{External, Graph, Name, Source};
use ftc_ir::{Diagnostic, Result, Rows};

use super::BlockGraph;
use super::lower::{Lowered, Treatment};

/// The gradients that cross one block's boundary.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GradientFlow {
    /// The inputs whose gradients an earlier block needs.
    pub wanted: BTreeSet<Name>,
    /// The names that later blocks send a gradient for. One that this block only reads is added to and sent on.
    pub arriving: BTreeSet<Name>,
}

/// For each node, whether it depends on a trainable parameter or on a `wanted` input.
pub(crate) fn requires_grad(graph: &Graph, treatments: &[Treatment], wanted: &BTreeSet<Name>) -> Vec<bool> {
    let mut requires: Vec<bool> = Vec::new();
    for node in graph.ids() {
        requires.push(match graph[node].source {
            Source::Input(External::Named(name)) => wanted.contains(name),
            Source::Input(External::Parameter(number, _)) => treatments[number] == Treatment::Trained,
            Source::Input(_) => false,
            Source::Op(_) => graph.operands(node).iter().any(|operand| requires[operand.node.index()]),
        });
    }
    requires
}

pub(crate) fn named<T>((external, value): (External, T)) -> Option<(Name, T)> {
    if let External::Named(name) = external { Some((name, value)) } else { None }
}

/// One for each block.
pub(crate) fn gradient_flows(lowered: &Lowered) -> Result<Vec<GradientFlow>> {
    let (mut flows, mut written) = (Vec::new(), BTreeMap::new());
    for block in &lowered.blocks {
        let kind = &lowered.kinds[block.kind];
        let mut wanted = BTreeSet::new();
        for (name, value) in kind.train.inputs().filter_map(named) {
            match written.get(block.outer_name(name)) {
                Some(&(ty, trains)) if ty == value.ty => wanted.extend(Some(name).filter(|_| trains)),
                // A sum starts from zeros.
                None if matches!(value.ty.rows, Rows::Fixed(_)) => {}
                _ => return Err(Diagnostic::bug(format!("no block before {} writes its `{name}`", block.label))),
            }
        }
        let requires = requires_grad(&kind.train.graph, &kind.treatments, &wanted);
        let outputs = kind.train.roots.iter().copied().filter_map(named);
        written.extend(outputs.map(|(name, value)| (name, (value.ty, requires[value.node.index()]))));
        flows.push(GradientFlow { wanted, arriving: BTreeSet::new() });
    }

    let mut pending = BTreeSet::new();
    for (block, GradientFlow { wanted, arriving }) in lowered.blocks.iter().zip(&mut flows).rev() {
        let BlockGraph { roots, .. } = &lowered.kinds[block.kind].train;
        let outputs = roots.iter().copied().filter_map(named).map(|(name, _)| name);
        *arriving =
            outputs.chain(wanted.iter().copied()).filter(|name| pending.remove(block.outer_name(name))).collect();
        pending.extend(wanted.iter().map(|name| block.outer_name(name)));
    }
    Ok(flows)
}

#[cfg(test)]
mod tests {
    use ftc_ir::op::Map;

    use super::*;
    use crate::model::{Architecture, Builder};
    use crate::passes::lower::{Sizes, lower};
    use crate::{Config, Spec};

    /// The flows of four layers, of which `writer` gives out `keys` and the last three add them to their result.
    fn flows(writer: usize, targets: &str) -> Result<Vec<String>> {
        let config = r#"{"model_type": "llama", "vocab_size": 9, "hidden_size": 8, "intermediate_size": 8,
            "num_hidden_layers": 4, "num_attention_heads": 2}"#;
        let mut architecture = Architecture::read(&Config::parse(config, "config")?)?;
        for (layer, block) in architecture.blocks[1..=4].iter_mut().enumerate() {
            block.build = std::rc::Rc::new(move |b: &mut dyn Builder| {
                let x = b.hidden(8);
                let y = b.linear("o_proj", x, 8, false);
                if layer == writer {
                    let keys = b.linear("k_proj", x, 8, false);
                    b.output("keys", keys);
                    return y;
                }
                let operands = [y, b.input("keys", 8)];
                b.emit("output", Map::add(), &operands)
            });
        }
        let spec = format!(r#"(model: (source: "m"), data: (source: "d"), adapter: Lora(targets: ["{targets}"]))"#);
        let sizes = Sizes { max_len: 8, head_chunk: 3, ..Default::default() };
        let flows = gradient_flows(&lower(&architecture, &Spec::parse(&spec, "spec")?, &sizes)?)?;
        let list = |names: &BTreeSet<Name>| Vec::from_iter(names.iter().copied()).join(" ");
        Ok(flows[1..=4].iter().map(|flow| format!("{} < {}", list(&flow.wanted), list(&flow.arriving))).collect())
    }

    #[test]
    fn a_gradient_goes_through_each_reader_of_a_value_to_its_writer_if_that_trains() {
        let through_keys = [" < keys", "keys < hidden keys", "hidden keys < hidden keys", "hidden keys < hidden"];
        assert_eq!(flows(0, "k_proj").unwrap(), through_keys);
        assert_eq!(flows(0, "o_proj").unwrap(), [" < hidden", "hidden < hidden", "hidden < hidden", "hidden < hidden"]);
    }

    #[test]
    fn a_value_is_written_before_it_is_read() {
        assert!(flows(1, "k_proj").unwrap_err().cause.contains("no block before model.layers.0 writes its `keys`"));
    }
}
