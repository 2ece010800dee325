//! The rewrites fire where they should, and keep every result and gradient.

use ftc_ir::DType;
use ftc_ir::plan::Device;

use super::*;
use crate::model::Architecture;
use crate::passes::differentiate::differentiate;
use crate::passes::gradient_flow::{GradientFlow, named};
use crate::passes::interpret::Inputs;
use crate::passes::lower::{Sizes, lower};
use crate::passes::rules::{self, on_a_core};
use crate::{Config, Spec};

/// Rewrites a layer, and gives the terms of each product that was folded, and the adapters of each paired op.
fn rewritten(family: &str, method: &str) -> (Vec<usize>, Vec<usize>) {
    let config = format!(
        r#"{{"model_type": "{family}", "vocab_size": 9, "hidden_size": 64, "intermediate_size": 72, "pad_token_id": 0,
            "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}}"#
    );
    let spec = Spec::parse(&format!(r#"(model: (source: "m"), data: (source: "d"), {method})"#), "spec").unwrap();
    let architecture = Architecture::read(&Config::parse(&config, "config").unwrap()).unwrap();
    let sizes = Sizes { max_len: 8, head_chunk: 3, ..Default::default() };
    let kind = lower(&architecture, &spec, &sizes).unwrap().kinds.remove(1);
    let forward = on_a_core::assign_types(&kind.train, DType::F32, &kind.treatments).unwrap();
    let names = || forward.inputs().filter_map(named).map(|(name, _)| name).collect();
    let both = differentiate(&forward, &kind.treatments, &GradientFlow { wanted: names(), arriving: names() }).unwrap();
    let before =
        rules::fuse(&both, &Device::Cuda { card: String::new() }).unwrap().cheapest(on_a_core::prices()).unwrap();
    let after = Folds::of(&before, &kind.treatments).apply(&pair_gradients(&before), &kind.treatments);
    // Random numbers are no weight's norms, so DoRA's results would not be finite.
    if !method.contains("dora") {
        Inputs::default().assert_same(&before, &after, 1e-4, method);
    }

    let folded = DenseProduct::all(&after).into_iter().filter(|it| it.terms.iter().any(|it| it.term.corner.is_some()));
    let paired = after.needed().filter_map(|node| match &after.graph[node].source {
        Source::Op(Op::AdapterGrad(op)) => Some(op.scales.len()),
        _ => None,
    });
    (folded.map(|product| product.terms.len()).collect(), paired.collect())
}

#[test]
fn a_layer_has_four_products_in_each_direction() {
    for (family, method) in [("llama", "quantize: Nf4(), adapter: Lora(rank: 8)"), ("qwen2", "adapter: Lora(rank: 16)")]
    {
        assert_eq!(rewritten(family, method), (vec![1; 8], vec![1, 2, 1, 3]));
    }
    assert_eq!(rewritten("phi3", "adapter: Lora(rank: 8)"), (vec![1; 8], vec![1; 4]));
}

#[test]
fn with_dropout_the_masked_terms_stay_apart() {
    let (terms, _) = rewritten("llama", "adapter: Lora(rank: 8, dropout: 0.25)");
    assert_eq!(terms, [1, 1, 1, 1, 2, 3, 2, 4]);
}

#[test]
fn siblings_without_adapters_are_merged_too() {
    assert_eq!(rewritten("llama", r#"adapter: Lora(rank: 8, targets: ["q_proj", "v_proj"])"#), (vec![1; 4], vec![2]));
}

#[test]
fn weights_that_train_or_have_other_readers_and_odd_ranks_are_not_folded() {
    assert_eq!(rewritten("llama", "adapter: Full"), (vec![], vec![]));
    for method in ["adapter: Lora(rank: 8, dora: true)", "adapter: Lora(rank: 3)"] {
        assert!(rewritten("llama", method).0.is_empty(), "{method}");
    }
}
