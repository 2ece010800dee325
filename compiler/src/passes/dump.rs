//! The graphs of a model's blocks as text, part of the way through the compiler.

use std::collections::BTreeMap;

use ftc_ir::graph::{Source, Value};
use ftc_ir::plan::Device;
use ftc_ir::{DType, Result};

use super::BlockGraph;
use super::differentiate::differentiate;
use super::gradient_flow::gradient_flows;
use super::lower::Lowered;
use super::rules::{self, Prices};

/// The passes from graph to graph, in order. What the later ones make is the plan's own text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GraphPass {
    Lower,
    AssignTypes,
    Differentiate,
    Fuse,
}

impl GraphPass {
    pub const ALL: [(&str, Self); 4] = [
        ("lower", Self::Lower),
        ("assign-types", Self::AssignTypes),
        ("differentiate", Self::Differentiate),
        ("fuse", Self::Fuse),
    ];
}

/// The training graph of each kind of block, as its last block has it.
pub(crate) fn after(
    last: GraphPass,
    lowered: &Lowered,
    compute: DType,
    device: &Device,
    prices: Prices,
) -> Result<String> {
    let mut texts = Vec::new();
    let flows = gradient_flows(lowered)?;
    let last_flows = BTreeMap::from_iter(lowered.blocks.iter().map(|block| block.kind).zip(&flows));
    for (kind, flow) in lowered.kinds.iter().zip(last_flows.into_values()) {
        let mut block = kind.train.clone();
        for (_, pass) in GraphPass::ALL.into_iter().filter(|(_, pass)| *pass <= last) {
            block = match pass {
                GraphPass::Lower => block,
                GraphPass::AssignTypes => rules::assign_types(&block, compute, &kind.treatments, prices)?,
                GraphPass::Differentiate => differentiate(&block, &kind.treatments, flow)?,
                GraphPass::Fuse => rules::fuse(&block, device)?.cheapest(prices)?,
            };
        }
        texts.push(format!("block {}\n{}", kind.name, text(&block)));
    }
    Ok(texts.join("\n"))
}

fn text(BlockGraph { graph, roots }: &BlockGraph) -> String {
    let number = |value: Value| match graph[value.node].types.len() {
        1 => format!("%{}", value.node.index()),
        _ => format!("%{}.{}", value.node.index(), value.output),
    };
    let line = |node| {
        let results = graph.results(node).map(|value| format!("{} {}: {}", number(value), graph.name(value), value.ty));
        let source = match &graph[node].source {
            Source::Input(input) => format!("{input:?}"),
            Source::Op(op) => {
                format!("{op}({})", Vec::from_iter(graph.operands(node).into_iter().map(number)).join(", "))
            }
        };
        let rules = &graph[node].note.rules;
        let rules = if rules.is_empty() { String::new() } else { format!("  # {}", rules.join(", ")) };
        format!("  {} = {source}{rules}\n", Vec::from_iter(results).join(", "))
    };
    graph
        .ids()
        .map(line)
        .chain(roots.iter().map(|(root, value)| format!("  {root:?} = {}\n", number(*value))))
        .collect()
}
