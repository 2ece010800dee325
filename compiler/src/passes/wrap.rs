//! Wrap boundaries: which tensors are gathered together, as a unit.

mod cuts;

use std::collections::{BTreeSet, HashMap};

use ftc_ir::{Diagnostic, Result, nearest};

use super::lower::{Lowered, lineage};
pub(crate) use cuts::Cuts;

pub(crate) const RULES: [(&str, &str); 5] = [
    (WHOLE, "the model is one unit if nothing is gathered, or if gathering it at once is fastest"),
    (SPLIT, "a block is a unit, so that it is gathered while the one before it runs"),
    (TIED, "modules that share a weight are one unit"),
    (MERGE, "small neighbours are one unit, to save on latency"),
    (CLASS, "`sharding.wrap` names the module's class; what no such module holds is the root unit"),
];
const WHOLE: &str = "wrap-whole";
const SPLIT: &str = "wrap-split";
const TIED: &str = "wrap-tied";
const MERGE: &str = "wrap-merge";
const CLASS: &str = "wrap-class";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Unit {
    pub name: String,
    pub rule: &'static str,
    /// In the inventory's order. Every tensor is in one unit.
    pub tensors: Vec<usize>,
}

/// A unit for each module of the given classes, and one for the rest.
pub(crate) fn by_class(lowered: &Lowered, classes: &[String]) -> Result<Vec<Unit>> {
    let modules = &lowered.inventory.modules;
    if let Some(unknown) = classes.iter().find(|class| !modules.iter().any(|module| module.class == *class)) {
        let known = Vec::from_iter(modules.iter().map(|module| module.class).collect::<BTreeSet<_>>());
        let hint = nearest(unknown, known.iter().copied()).map(|class| format!("did you mean `{class}`? "));
        let remedy =
            format!("{}`wrap: Auto` needs no names; this model has: {}", hint.unwrap_or_default(), known.join(", "));
        return Err(
            Diagnostic::new(format!("the model has no module of class `{unknown}`"), remedy).in_field("sharding.wrap")
        );
    }
    let wrapped = modules.iter().filter(|module| classes.iter().any(|class| class == module.class));
    let wrapped: BTreeSet<&str> = wrapped.map(|module| module.name.as_str()).collect();
    let (mut units, mut numbers) = (Vec::<Unit>::new(), HashMap::new());
    for (index, tensor) in lowered.inventory.tensors.iter().enumerate() {
        let owner = lineage(&tensor.name).find(|module| wrapped.contains(module)).unwrap_or_default();
        let number = *numbers.entry(owner).or_insert_with(|| {
            let name = if owner.is_empty() { "root" } else { owner }.to_owned();
            units.push(Unit { name, rule: CLASS, tensors: Vec::new() });
            units.len() - 1
        });
        units[number].tensors.push(index);
    }
    Ok(units)
}

pub(crate) fn whole(lowered: &Lowered) -> Vec<Unit> {
    units(lowered, vec![((0..lowered.blocks.len()).collect(), WHOLE)])
}

/// The units in the order in which they leave the device. Any first few are spread evenly, so that each copy has the
/// most computation to hide behind. Those of the embedding and the head come last: a large unit makes the buffers large.
pub(crate) fn streaming_order(lowered: &Lowered, units: &[Unit]) -> impl Iterator<Item = usize> + use<> {
    let outside = lowered.outside_layers();
    let mut order = Vec::from_iter(0..units.len());
    order.sort_by_cached_key(|unit| (units[*unit].tensors.iter().any(|it| outside.contains(it)), unit.reverse_bits()));
    order.into_iter()
}

/// The units that hold these lists of blocks. A tensor goes to the first that needs it.
fn units(lowered: &Lowered, mut cut: Vec<(Vec<usize>, &'static str)>) -> Vec<Unit> {
    cut.sort();
    let mut placed = vec![false; lowered.inventory.tensors.len()];
    let unit = |(blocks, rule): (Vec<usize>, &'static str)| {
        let tensors = blocks.iter().flat_map(|block| &lowered.blocks[*block].tensors).copied();
        let tensors = tensors.filter(|tensor| !std::mem::replace(&mut placed[*tensor], true)).collect();
        let label = |block: usize| lowered.blocks[block].label.as_str();
        let name = match blocks[..] {
            _ if rule == WHOLE => "model".to_owned(),
            [first, .., last] if last - first >= blocks.len() => {
                Vec::from_iter(blocks.iter().map(|b| label(*b))).join("+")
            }
            [first, .., last] => format!("{}~{}", label(first), label(last)),
            _ => label(blocks[0]).to_owned(),
        };
        Unit { name, rule, tensors }
    };
    cut.into_iter().map(unit).collect()
}

#[cfg(test)]
mod tests {
    use ftc_ir::DType;

    use super::*;
    use crate::cost::TransferCost;
    use crate::model::Architecture;
    use crate::passes::lower::{Sizes, lower};
    use crate::{Config, Spec};

    /// The bytes that one of the test model's layers moves.
    const LAYER: usize = (7 * 64 * 64 + 2 * 64) * 6;

    fn lowered(tied: bool) -> Lowered {
        let config = format!(
            r#"{{"model_type": "llama", "vocab_size": 1000, "hidden_size": 64, "intermediate_size": 64,
                "num_hidden_layers": 5, "num_attention_heads": 4, "tie_word_embeddings": {tied}}}"#
        );
        let spec = Spec::parse(r#"(model: (source: "m"), data: (source: "d"), adapter: Full)"#, "spec").unwrap();
        let architecture = Architecture::read(&Config::parse(&config, "config").unwrap()).unwrap();
        lower(&architecture, &spec, &Sizes { max_len: 8, head_chunk: 8, ..Default::default() }).unwrap()
    }

    /// The units' names and rules, having checked that they hold each tensor once.
    fn describe(lowered: &Lowered, units: Vec<Unit>) -> String {
        let mut tensors: Vec<usize> = units.iter().flat_map(|unit| unit.tensors.clone()).collect();
        tensors.sort_unstable();
        assert_eq!(tensors, Vec::from_iter(0..lowered.inventory.tensors.len()));
        let text = units.iter().map(|unit| format!("{} {}", unit.name, unit.rule)).collect::<Vec<_>>().join(", ");
        text.replace("model.layers.", "").replace("wrap-", "")
    }

    /// The cheapest units, if starting a transfer takes as long as moving `latency` bytes.
    fn wrapped(tied: bool, limit: usize, latency: usize) -> String {
        let (lowered, cost) = (lowered(tied), TransferCost { fixed: latency as f64, per_byte: 1.0 });
        describe(&lowered, Cuts::new(&lowered, DType::Bf16, limit).unwrap().cheapest([cost; 2]))
    }

    #[test]
    fn units_grow_with_the_latency() {
        let [none, some, much] = [0, LAYER / 8, 9 * LAYER].map(|latency| wrapped(false, usize::MAX, latency));
        assert_eq!(none, "embedding split, 0 split, 1 split, 2 split, 3 split, 4 split, head split");
        assert!((2..7).contains(&some.split(", ").count()), "{some}");
        assert_eq!(much, "model whole");
    }

    #[test]
    fn neighbours_merge_only_if_they_fit_together() {
        assert_eq!(wrapped(false, 2 * LAYER, 9 * LAYER).matches("merge").count(), 2);
        assert_eq!(wrapped(false, 2 * LAYER - 1, 9 * LAYER), wrapped(false, usize::MAX, 0));
    }

    #[test]
    fn a_tied_weight_keeps_its_users_together_however_big() {
        assert_eq!(wrapped(true, 0, LAYER), "embedding+head tied, 0 split, 1 split, 2 split, 3 split, 4 split");
    }

    #[test]
    fn the_innermost_named_class_holds_a_tensor() {
        let lowered = lowered(true);
        let units = by_class(&lowered, &["LlamaDecoderLayer".to_owned(), "LlamaMLP".to_owned()]).unwrap();
        assert!(describe(&lowered, units).starts_with("root class, 0 class, 0.mlp class, 1 class"));
    }
}
