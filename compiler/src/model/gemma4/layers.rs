//! The attention of each of Gemma 4's layers.

use ftc_ir::Result;
use ftc_ir::graph::Name;

use crate::model::blocks::{Decoder, Qkv, SelfAttention};
use crate::model::{Config, Rotary};

const ROPES: &str = r#"{"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}"#;
/// What the full and the sliding layers share.
const SHARED: [[Name; 2]; 2] = [["keys", "values"], ["sliding_keys", "sliding_values"]];
const PER_LAYER: &str = "per_layer_config";
const HEAD_KEYS: [&str; 2] = ["head_dim", "num_key_value_heads"];

pub(super) fn attentions(config: &Config, decoder: &Decoder, class: &'static str) -> Result<Vec<SelfAttention>> {
    config.refuse(config.has("rope_scaling"), "a Gemma 4 with `rope_scaling`")?;
    let mut windows = config.windows(decoder.depth, |layer| layer % 6 != 5)?;
    // `transformers` makes the last layer a full one, whatever the config says.
    windows[decoder.depth - 1] = None;
    let keys_are_values = config.is_on("attention_k_eq_v")?;
    let read = |(layer, window): (usize, Option<usize>)| {
        let own = of_layer(config, layer, window.is_none())?;
        let attention = SelfAttention::read(&own, class)?.biased(config.is_on("attention_bias")?);
        let qkv = if keys_are_values && window.is_none() { Qkv::KeysAsValues } else { Qkv::Separate };
        let value_norm = Some(decoder.norm());
        Ok(SelfAttention { qkv, value_norm, scale: 1.0, window, ..attention.with_head_norms(decoder) })
    };
    let mut attentions = windows.into_iter().enumerate().map(read).collect::<Result<Vec<_>>>()?;

    let kind = |attention: &SelfAttention| usize::from(attention.window.is_some());
    let mut heads = [(attentions[decoder.depth - 1].head_size, 0); 2];
    attentions.iter().for_each(|attention| heads[kind(attention)] = (attention.head_size, attention.kv_heads));
    let are_alike =
        attentions.iter().all(|attention| heads[kind(attention)] == (attention.head_size, attention.kv_heads));
    config.refuse(!are_alike, "a Gemma 4 in which layers of one kind have different heads")?;
    let ropes = Rotary::for_each_kind(&config.or("rope_parameters", ROPES), heads.map(|(size, _)| size), [1e6, 1e4])?;
    attentions.iter_mut().for_each(|attention| attention.rotary = Some(ropes[kind(attention)].clone()));

    let (own, sharing) = attentions.split_at_mut(decoder.depth - config.count("num_kv_shared_layers", decoder.depth)?);
    for attention in sharing {
        let source = own.iter_mut().rfind(|source| kind(source) == kind(attention));
        config.require(source.is_some(), "a layer shares the keys of an earlier one of its kind, but there is none")?;
        let names = SHARED[kind(attention)];
        source.into_iter().for_each(|source| source.shares = Some(names));
        attention.qkv = Qkv::Shared(names);
    }
    Ok(attentions)
}

/// The config as one layer has it. Published ones have keys for all full layers, and saved ones a table for each.
fn of_layer(config: &Config, layer: usize, is_full: bool) -> Result<Config> {
    if !config.has(PER_LAYER) {
        let own_heads = config.size("num_global_key_value_heads", Config::MAX_WIDTH)?;
        return Ok(match (is_full, own_heads.filter(|_| config.is_on("attention_k_eq_v") == Ok(true))) {
            (false, _) => config.clone(),
            (true, None) => config.with(HEAD_KEYS[0], config.width("global_head_dim")?),
            (true, Some(heads)) => {
                config.with(HEAD_KEYS[0], config.width("global_head_dim")?).with(HEAD_KEYS[1], heads)
            }
        });
    }
    let Some(tables) = config.table(PER_LAYER)? else { return Ok(config.clone()) };
    let own = tables.keys().find(|key| key.parse() == Ok(layer)).map(|key| tables.table(key)).transpose()?.flatten();
    let Some(own) = own else { return Ok(config.clone()) };
    if let Some(key) = own.keys().find(|key| !HEAD_KEYS.contains(key)) {
        config.refuse(true, &format!("a Gemma 4 with `{key}` in its `{PER_LAYER}`"))?;
    }
    Ok(config.overlaid(&own))
}
