//! The fused layout of experts, which transformers 5 holds in memory and can save, read as the default layout.

use ftc_ir::op::Choose;

use crate::tensors::TensorFiles;

/// What Mixtral's default layout calls the module that is `mlp` in memory.
pub(crate) const MIXTRAL_BLOCK: &str = "block_sparse_moe";

/// Each fused tensor, and the layers that it holds for each expert, as most families and as Mixtral name them.
pub(crate) const FUSED: [(&str, [&[&str]; 2]); 2] =
    [("gate_up_proj", [&["gate_proj", "up_proj"], &["w1", "w3"]]), ("down_proj", [&["down_proj"], &["w2"]])];

/// Shows fused tensors as a matrix for each expert and layer. One of another shape stays, for the caller to name.
pub(super) fn unfuse(files: &mut TensorFiles, model_type: Option<&str>) {
    let mixtral = model_type == Some("mixtral");
    for name in files.names().map(str::to_owned).collect::<Vec<_>>() {
        let Some(shape) = files.info(&name).map(|info| info.shape.clone()) else { continue };
        let renamed = if mixtral { name.replace(".mlp.", &format!(".{MIXTRAL_BLOCK}.")) } else { name.clone() };
        let fused = renamed.rsplit_once('.').filter(|(module, _)| module.ends_with(".experts"));
        let fused = fused.and_then(|(module, tail)| {
            Some((module, FUSED.iter().find(|(known, _)| *known == tail)?.1[usize::from(mixtral)]))
        });
        match (fused, &shape[..]) {
            (Some((module, layers)), &[experts @ 1..=Choose::MAX_EXPERTS, rows, cols])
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
