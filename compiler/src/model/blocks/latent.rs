//! DeepSeek's latent attention: keys and values come from one narrow vector, beside a rotary key that all heads share.

use ftc_ir::graph::Value;
use ftc_ir::op::{Join, Layout, Product, Split, Zero};
use ftc_ir::plan::Origin;
use ftc_ir::{Result, Type};

use super::{Branch, Decoder, Norm, SelfAttention};
use crate::model::{Builder, Config, Rotary, rotary};

/// `transformers` does not give the two inner norms `rms_norm_eps`.
const INNER_EPS: f64 = 1e-6;

#[derive(Clone, Debug)]
pub(crate) struct LatentAttention {
    /// Its heads are as wide as the wider of a key and a value.
    attention: SelfAttention,
    rotary: Rotary,
    norm: Norm,
    /// With none, one layer gives the queries.
    query_rank: Option<usize>,
    kv_rank: usize,
    /// The channels of a head's key that stand still, and those that turn.
    key_parts: [usize; 2],
    value_size: usize,
}

impl LatentAttention {
    pub fn read(config: &Config, decoder: &Decoder, class: &'static str, interleaved: bool) -> Result<Self> {
        let (still, turning) = (config.width("qk_nope_head_dim")?, config.width("qk_rope_head_dim")?);
        let (heads, value_size) = (config.width("num_attention_heads")?, config.width("v_head_dim")?);
        let same = config.size("head_dim", Config::MAX_WIDTH)?.is_none_or(|size| size == turning);
        config.require(same, "`head_dim` is not `qk_rope_head_dim`, though both give the channels that turn")?;
        let padded = config.with("head_dim", value_size.max(still + turning)).with("num_key_value_heads", heads);
        let attention = SelfAttention::read(&padded, class)?.biased(config.is_on("attention_bias")?);
        let scale = rotary::score_factor(config)? / ((still + turning) as f64).sqrt();
        let mut rotary = Rotary::read(config, turning)?;
        rotary.interleaved = interleaved;
        Ok(Self {
            attention: SelfAttention { scale, ..attention },
            rotary,
            norm: Norm::rms(decoder.norm().class, INNER_EPS),
            query_rank: config.size("q_lora_rank", Config::MAX_WIDTH)?,
            kv_rank: config.width("kv_lora_rank")?,
            key_parts: [still, turning],
            value_size,
        })
    }

    /// Puts each head's parts side by side, then zeros up to the one size that attention has for all its operands.
    fn joined(&self, b: &mut dyn Builder, name: &str, parts: &[Value]) -> Value {
        let (SelfAttention { heads, head_size, .. }, mut parts) = (&self.attention, parts.to_vec());
        let cols = heads * head_size - parts.iter().map(|part| part.ty.cols).sum::<usize>();
        if cols > 0 {
            parts.push(b.emit(&format!("{name}.padding"), Zero(Type { cols, ..parts[0].ty }), &[]));
        }
        match parts[..] {
            [whole] => whole,
            _ => b.emit(name, Join(Split { widths: parts.iter().map(|part| part.ty.cols / heads).collect() }), &parts),
        }
    }
}

impl Branch for LatentAttention {
    fn build(&self, b: &mut dyn Builder, x: Value) -> Value {
        let SelfAttention { name, class, heads, head_size, qkv_bias: bias, .. } = self.attention;
        let Self { key_parts: [still, turning], kv_rank, value_size, .. } = *self;
        let within = |part: &str| format!("{name}.{part}");
        b.module(name, class);
        let q = if let Some(rank) = self.query_rank {
            let latent = b.linear(&within("q_a_proj"), x, rank, bias);
            let latent = self.norm.build(b, &within("q_a_layernorm"), latent);
            b.linear(&within("q_b_proj"), latent, heads * (still + turning), false)
        } else {
            b.linear(&within("q_proj"), x, heads * (still + turning), false)
        };
        let [q_still, q_turning] = b.split(["q_still", "q_turning"].map(within), q, [still, turning]);
        let q_turned = self.rotary.queries(b, &within("q_turned"), q_turning);

        let both = b.linear(&within("kv_a_proj_with_mqa"), x, kv_rank + turning, bias);
        let [latent, k_turning] = b.split(["latent", "k_turning"].map(within), both, [kv_rank, turning]);
        let latent = self.norm.build(b, &within("kv_a_layernorm"), latent);
        let kv = b.linear(&within("kv_b_proj"), latent, heads * (still + value_size), false);
        let [k_still, v] = b.split(["k_still", "value"].map(within), kv, [still, value_size]);
        let k_turned = self.rotary.keys(b, &within("k_turned"), k_turning);
        // One product copies the key to every head, and its gradient sums over them.
        let copies = b.constant("key_copies", &[heads * turning, turning], Origin::Identity);
        let k_turned = b.emit(&within("k_copied"), Product::plain(Layout::Nt), &[k_turned, copies]);

        let operands = [("q", &[q_still, q_turned][..]), ("k", &[k_still, k_turned]), ("v", &[v])];
        let operands = operands.map(|(part, parts)| self.joined(b, &within(part), parts));
        let mut mixed = self.attention.mix(b, operands);
        if value_size < head_size {
            [mixed, _] = b.split(["mixed", "unused"].map(within), mixed, [value_size, head_size - value_size]);
        }
        b.linear(&within("o_proj"), mixed, x.ty.cols, bias)
    }
}
