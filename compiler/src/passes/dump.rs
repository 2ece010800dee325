//! The graphs of a model's blocks as text, part of the way through the compiler.

use std::collections::BTreeMap;

use ftc_ir::Result;
use ftc_ir::graph::{Source, Value};

use super::BlockGraph;
use super::cache::add_caches;
use super::compiled_blocks::CompiledBlocks;
use super::differentiate::differentiate;
use super::gradient_flow::gradient_flows;
use super::precompute::{Precompute, Precomputed};
use super::rules::{self, Prices};

/// The passes from graph to graph, in order. What the later ones make is the plan's own text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GraphPass {
    Lower,
    AssignTypes,
    Differentiate,
    Fuse,
    Lora,
    Precompute,
    Cache,
}

impl GraphPass {
    pub const ALL: [(&str, Self); 7] = [
        ("lower", Self::Lower),
        ("assign-types", Self::AssignTypes),
        ("differentiate", Self::Differentiate),
        ("fuse", Self::Fuse),
        ("lora", Self::Lora),
        ("precompute", Self::Precompute),
        ("cache", Self::Cache),
    ];
}

/// The training graph of each kind of block, as its last block has it. Only decoding's graph gets caches.
pub(crate) fn after(last: GraphPass, compiled: &CompiledBlocks, precompute: Precompute) -> Result<String> {
    let CompiledBlocks { lowered, settings, .. } = compiled;
    let (decodes, flows, mut texts) = (last == GraphPass::Cache, gradient_flows(lowered)?, Vec::new());
    let prices =
        Prices { rates: &settings.rates, extent: if decodes { settings.decode } else { settings.pass }, precompute };
    let last_flows = BTreeMap::from_iter(lowered.blocks.iter().map(|block| block.kind).zip(&flows));
    for (kind, (number, flow)) in lowered.kinds.iter().zip(last_flows) {
        let (mut block, mut ahead) = (if decodes { &kind.decode } else { &kind.train }.clone(), Precomputed::default());
        for (_, pass) in GraphPass::ALL.into_iter().filter(|(_, pass)| *pass <= last) {
            block = match pass {
                GraphPass::AssignTypes => rules::assign_types(&block, settings.compute, &kind.treatments, prices)?,
                GraphPass::Differentiate if !decodes => differentiate(&block, &kind.treatments, flow)?,
                GraphPass::Lower | GraphPass::Differentiate => block,
                GraphPass::Fuse => rules::fuse(&block, &settings.device)?.cheapest(prices)?,
                GraphPass::Lora => compiled.for_device(number, &block),
                GraphPass::Precompute => ahead.take_from(&block, precompute),
                GraphPass::Cache => add_caches(&block, settings.max_len),
            };
        }
        let ahead = ahead.graphs(&kind.treatments).into_iter().flatten();
        texts.extend(ahead.map(|graph| format!("ahead of block {}\n{}", kind.name, text(&graph))));
        texts.push(format!("block {}\n{}", kind.name, text(&block)));
    }
    Ok(texts.join("\n"))
}

fn text(block @ BlockGraph { graph, roots }: &BlockGraph) -> String {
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
    block
        .needed()
        .map(line)
        .chain(roots.iter().map(|(root, value)| format!("  {root:?} = {}\n", number(*value))))
        .collect()
}
