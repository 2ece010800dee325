//! Gated DeltaNet: a causal convolution, the gated delta rule, and a norm behind a gate.

use ftc_ir::Result;
use ftc_ir::formula::Formula;
use ftc_ir::formula::activations::SILU;
use ftc_ir::graph::Value;
use ftc_ir::op::{Join, LinearAttention, Split};
use ftc_ir::plan::Port;

use super::{Branch, Convolution, Norm};
use crate::model::{Builder, Config};

const NAME: &str = "linear_attn";
/// Added to the sum of a query's or a key's squares.
const L2_EPS: f64 = 1e-6;

#[derive(Clone, Copy, Debug)]
pub(crate) struct GatedDeltaNet {
    class: &'static str,
    op: LinearAttention,
    convolution: Convolution,
    norm: Norm,
    /// Whether two layers give all its inputs, each key head's together, as in Qwen3-Next.
    pub fused: bool,
}

fn within(part: &str) -> String {
    format!("{NAME}.{part}")
}

impl GatedDeltaNet {
    /// The classes are its own and its norm's.
    pub fn read(config: &Config, [class, norm]: [&'static str; 2]) -> Result<Self> {
        let size = |key| config.limited(key, LinearAttention::MAX_HEAD_SIZE);
        let heads = |key| config.limited(key, Config::MAX_WIDTH / LinearAttention::MAX_HEAD_SIZE);
        let (key_heads, value_heads) = (heads("linear_num_key_heads")?, heads("linear_num_value_heads")?);
        let uneven = format!("{value_heads} value heads cannot share {key_heads} key heads equally");
        config.require(value_heads.is_multiple_of(key_heads), uneven)?;
        let (key_size, value_size) = (size("linear_key_head_dim")?, size("linear_value_head_dim")?);
        Ok(Self {
            class,
            op: LinearAttention { key_heads, value_heads, key_size, value_size, delta_rule: true },
            convolution: Convolution::activated(config, ["linear_conv_kernel_dim", "", "hidden_act"])?,
            norm: Norm::rms(norm, config.factor("rms_norm_eps")?),
            fused: false,
        })
    }

    /// All the queries, keys and values together; the result's gate; and the logits of beta and of the decay.
    fn inputs(&self, b: &mut dyn Builder, x: Value, widths @ [keys, _, values]: [usize; 3]) -> [Value; 4] {
        let LinearAttention { key_heads, value_heads, .. } = self.op;
        if !self.fused {
            let layers = [("qkv", 2 * keys + values), ("z", values), ("b", value_heads), ("a", value_heads)];
            return layers.map(|(part, width)| b.linear(&within(&format!("in_proj_{part}")), x, width, false));
        }
        let wide = b.linear(&within("in_proj_qkvz"), x, 2 * (keys + values), false);
        let narrow = b.linear(&within("in_proj_ba"), x, 2 * value_heads, false);
        let runs = [keys, keys, values, values].map(|width| width / key_heads);
        let [q, k, v, gate] = b.split(["raw_query", "raw_key", "raw_value", "z"].map(within), wide, runs);
        let [beta, decay] = b.split(["b", "a"].map(within), narrow, [self.op.group(); 2]);
        [b.emit(&within("qkv"), Join(Split { widths: widths.into() }), &[q, k, v]), gate, beta, decay]
    }
}

impl Branch for GatedDeltaNet {
    fn build(&self, b: &mut dyn Builder, x: Value) -> Value {
        let LinearAttention { key_heads, value_heads, key_size, value_size, .. } = self.op;
        let widths = [key_heads * key_size, key_heads * key_size, value_heads * value_size];
        b.module(NAME, self.class);
        let [all, gate, beta, decay] = self.inputs(b, x, widths);
        let all = self.convolution.build(b, &within("conv1d"), all);
        let [q, k, v] = b.split(["query", "key", "value"].map(within), all, widths);
        let unit_length = Norm::rms("", L2_EPS / key_size as f64);
        let [q, k] =
            [("q_norm", q), ("k_norm", k)].map(|(name, x)| unit_length.unweighted(b, &within(name), x, key_size));

        let beta = b.emit(&within("beta"), Formula::new("sigmoid", |[x]| [x.sigmoid()]), &[beta]);
        let operands = [decay, b.weight(NAME, "dt_bias", &[value_heads]), b.weight(NAME, "A_log", &[value_heads])];
        let formula = Formula::new("log_decay", |[x, bias, a_log]| [-a_log.exp() * (x + bias).softplus()]);
        let operands = [q, k, v, b.emit(&within("log_decay"), formula, &operands), beta, b.port(Port::Positions)];
        let mixed = b.emit(NAME, self.op, &operands);
        let normed = self.norm.in_runs(b, &within("norm"), mixed, value_size);
        let gated = b.emit(&within("gated"), SILU.gated(), &[gate, normed]);
        b.linear(&within("out_proj"), gated, x.ty.cols, false)
    }
}
