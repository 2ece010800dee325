//! The fused layout of experts, which transformers 5 holds in memory and can save, to and from the default layout.

use std::collections::BTreeMap;

use ftc_ir::dialect::Dialect;
use ftc_ir::op::RouterTopK;

use crate::tensors::TensorFiles;

/// How the names end of a layer's own tensors, and of the fused ones that hold them.
const PARTS: [(&str, &str); 2] = [(".weight", ""), (".bias", "_bias")];

/// Each fused tensor, and the layers that it holds for each expert.
pub(crate) fn fused(dialect: &Dialect) -> [(&'static str, Vec<&str>); 2] {
    let own = dialect.experts.as_ref().map(|names| names.layers.each_ref().map(String::as_str));
    let [gate, up, down] = own.unwrap_or(["gate_proj", "up_proj", "down_proj"]);
    [("gate_up_proj", if gate == up { vec![gate] } else { vec![gate, up] }), ("down_proj", vec![down])]
}

/// The name that a router has in memory. Any other name stays as it is.
pub(crate) fn router_in_memory(dialect: &Dialect, name: &str) -> String {
    match &dialect.experts {
        Some(names) if !name.contains(".experts.") => {
            name.replace(&format!("{}.", names.block[1]), &format!("{}.", names.block[0]))
        }
        _ => name.to_owned(),
    }
}

/// A tensor of a checkpoint, and the matrices that follow each other in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stored<T> {
    pub name: String,
    pub shape: Vec<usize>,
    pub parts: Vec<T>,
}

/// What a family's checkpoints hold for tensors of these names in memory and these shapes: the inverse of loading.
pub fn as_stored<T>(dialect: &Dialect, tensors: impl IntoIterator<Item = (String, Vec<usize>, T)>) -> Vec<Stored<T>> {
    let (mut stored, mut stacks) = (Vec::new(), BTreeMap::<_, (Vec<usize>, BTreeMap<_, _>)>::new());
    for (name, shape, part) in tensors {
        let name = dialect.stored_name(&name);
        match fused_place(dialect, &name).filter(|_| dialect.fused_experts) {
            Some((stack, place)) => drop(stacks.entry(stack).or_insert((shape, BTreeMap::new())).1.insert(place, part)),
            None => stored.push(Stored { name, shape, parts: vec![part] }),
        }
    }
    for (name, (one, parts)) in stacks {
        let [experts, layers] = parts.keys().next_back().map_or([0; 2], |last| last.map(|number| number + 1));
        stored.push(Stored {
            name,
            shape: [&[experts, layers * one[0]], &one[1..]].concat(),
            parts: parts.into_values().collect(),
        });
    }
    stored.iter_mut().for_each(|tensor| tensor.name = dialect.with_end(&tensor.name, false));
    stored
}

/// The fused tensor that holds an expert's matrix or bias, and the numbers of that expert and layer in it.
fn fused_place(dialect: &Dialect, name: &str) -> Option<(String, [usize; 2])> {
    let (layer, ending) = PARTS.into_iter().find_map(|(part, ending)| Some((name.strip_suffix(part)?, ending)))?;
    let (expert, layer) = layer.rsplit_once('.')?;
    let (module, number) = expert.rsplit_once('.').filter(|(module, _)| module.ends_with(".experts"))?;
    fused(dialect).into_iter().find_map(|(tail, layers)| {
        Some((format!("{module}.{tail}{ending}"), [number.parse().ok()?, layers.iter().position(|own| *own == layer)?]))
    })
}

/// Shows fused tensors as a matrix or bias for each expert and layer. One of another shape stays, for the caller to name.
pub(super) fn unfuse(files: &mut TensorFiles, dialect: &Dialect) {
    let (known, blocks) =
        (fused(dialect), dialect.experts.as_ref().map(|names| names.block.each_ref().map(|it| format!(".{it}."))));
    for name in files.names().map(str::to_owned).collect::<Vec<_>>() {
        let Some(shape) = files.info(&name).map(|info| info.shape.clone()) else { continue };
        let renamed = blocks.as_ref().map_or_else(|| name.clone(), |[own, stored]| name.replacen(own, stored, 1));
        let renamed = dialect.with_end(&renamed, true);
        let fused = renamed.rsplit_once('.').filter(|(module, _)| module.ends_with(".experts"));
        let (part, ending) = PARTS[usize::from(shape.len() == 2)];
        let layers = |tail: &str| known.iter().find(|(name, _)| Some(*name) == tail.strip_suffix(ending));
        let fused = fused.and_then(|(module, tail)| Some((module, &layers(tail)?.1)));
        match (fused, &shape[..]) {
            (Some((module, layers)), &[experts @ 1..=RouterTopK::MAX_EXPERTS, rows, ref cols @ ..])
                if rows.is_multiple_of(layers.len()) && cols.len() < 2 =>
            {
                let of_expert = |expert| layers.iter().map(move |layer| format!("{module}.{expert}.{layer}{part}"));
                files.split(
                    &name,
                    (0..experts).flat_map(of_expert).collect(),
                    &[&[rows / layers.len()], cols].concat(),
                );
            }
            _ if renamed != name => files.split(&name, vec![renamed], &shape),
            _ => {}
        }
    }
}
