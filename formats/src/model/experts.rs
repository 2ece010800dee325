//! The fused layout of experts, which transformers 5 holds in memory and can save, read as the default layout.

use ftc_ir::dialect::Dialect;
use ftc_ir::op::RouterTopK;

use crate::tensors::TensorFiles;

/// What holds a layer's router and experts in memory.
const BLOCK: &str = "mlp";

/// Each fused tensor, and the layers that it holds for each expert.
pub(crate) fn fused(dialect: &Dialect) -> [(&'static str, Vec<&str>); 2] {
    let own = dialect.experts.as_ref().map(|names| names.layers.each_ref().map(String::as_str));
    let [gate, up, down] = own.unwrap_or(["gate_proj", "up_proj", "down_proj"]);
    [("gate_up_proj", vec![gate, up]), ("down_proj", vec![down])]
}

/// The name that a router has in memory. Any other name stays as it is.
pub(crate) fn router_in_memory(dialect: &Dialect, name: &str) -> String {
    match &dialect.experts {
        Some(names) if !name.contains(".experts.") => name.replace(&format!("{}.", names.block), &format!("{BLOCK}.")),
        _ => name.to_owned(),
    }
}

/// Shows fused tensors as a matrix for each expert and layer. One of another shape stays, for the caller to name.
pub(super) fn unfuse(files: &mut TensorFiles, dialect: &Dialect) {
    let (known, block) = (fused(dialect), dialect.experts.as_ref().map_or(BLOCK, |names| &names.block));
    for name in files.names().map(str::to_owned).collect::<Vec<_>>() {
        let Some(shape) = files.info(&name).map(|info| info.shape.clone()) else { continue };
        let renamed = name.replacen(&format!(".{BLOCK}."), &format!(".{block}."), 1);
        let fused = renamed.rsplit_once('.').filter(|(module, _)| module.ends_with(".experts"));
        let fused = fused.and_then(|(module, tail)| Some((module, &known.iter().find(|(name, _)| *name == tail)?.1)));
        match (fused, &shape[..]) {
            (Some((module, layers)), &[experts @ 1..=RouterTopK::MAX_EXPERTS, rows, cols])
                if rows.is_multiple_of(layers.len()) =>
            {
                let of_expert = |expert| layers.iter().map(move |layer| format!("{module}.{expert}.{layer}.weight"));
                files.split(&name, (0..experts).flat_map(of_expert).collect(), &[rows / layers.len(), cols]);
            }
            _ if renamed != name => files.split(&name, vec![renamed], &shape),
            _ => {}
        }
    }
}
