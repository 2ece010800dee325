//! A model in llama.cpp's terms. Its architectures build much in that a `config.json` leaves open, so a model that
//! departs from those is refused: it would load, and compute something else.

use ftc_ir::shape::{AttentionShape, RopeShape, Shape};
use ftc_ir::{Diagnostic, Result};

use super::Metadata;

/// By family.
const ARCHITECTURES: [(&str, &str); 8] = [
    ("llama", "llama"),
    ("mistral", "llama"),
    ("ministral", "llama"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("gemma3_text", "gemma3"),
    ("phi3", "phi3"),
    ("smollm3", "smollm3"),
];

const MODULES: [(&str, &str); 17] = [
    ("embed_tokens", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("input_layernorm", "attn_norm"),
    ("q_proj", "attn_q"),
    ("k_proj", "attn_k"),
    ("v_proj", "attn_v"),
    ("qkv_proj", "attn_qkv"),
    ("o_proj", "attn_output"),
    ("q_norm", "attn_q_norm"),
    ("k_norm", "attn_k_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("gate_proj", "ffn_gate"),
    ("up_proj", "ffn_up"),
    ("gate_up_proj", "ffn_up"),
    ("down_proj", "ffn_down"),
];

/// Gemma 3 27B, which llama.cpp knows by its depth, scales its scores otherwise than the smaller ones.
const LAYERS_OF_GEMMA_27B: usize = 62;
const USUAL_CONTEXT: usize = 2048;

pub struct Architecture<'a> {
    name: &'static str,
    shape: &'a Shape,
}

/// What becomes of one of the model's tensors.
pub struct Tensor {
    pub name: String,
    /// The rows of a head, if the two halves of each must be interleaved, as llama.cpp turns neighbouring channels.
    pub interleaved_by: Option<usize>,
    /// Whether it must have 1 added, as llama.cpp's norms do not add that themselves.
    pub plus_one: bool,
}

fn refusal(what: &str) -> Diagnostic {
    Diagnostic::new(
        format!("ftc writes no GGUF of {what}"),
        "merge into a folder with `ftc merge JOB -o merged`, then run llama.cpp's `python convert_hf_to_gguf.py merged`",
    )
}

fn require(holds: bool, what: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(refusal(&format!("a model of this family with {what}"))) }
}

fn is_near(left: f64, right: f64) -> bool {
    (left - right).abs() <= 1e-5 * right.abs()
}

impl<'a> Architecture<'a> {
    pub fn of(shape: &'a Shape) -> Result<Self> {
        let found = ARCHITECTURES.iter().find(|(family, _)| *family == shape.family);
        let (_, name) = found.ok_or_else(|| refusal(&format!("the family `{}`", shape.family)))?;
        Ok(Self { name, shape })
    }

    /// `name` is as `transformers` has it.
    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        let (is_gemma, mut parts) = (self.name == "gemma3", name.rsplit('.'));
        let (part, module) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
        let own = match module {
            "post_attention_layernorm" => Some(if is_gemma { "post_attention_norm" } else { "ffn_norm" }),
            _ => MODULES.iter().find(|(theirs, _)| *theirs == module).map(|(_, own)| *own),
        };
        let own = own.filter(|_| part == "weight" || matches!(self.name, "llama" | "qwen2"));
        let own = own.ok_or_else(|| refusal(&format!("a model of this family with `{name}`")))?;
        let layer = parts.find(|part| part.parse::<usize>().is_ok()).map(|layer| format!("blk.{layer}."));
        let is_interleaved = matches!((self.name, own), ("llama" | "smollm3", "attn_q" | "attn_k"));
        Ok(Tensor {
            name: format!("{}{own}.{part}", layer.unwrap_or_default()),
            interleaved_by: is_interleaved.then_some(self.shape.attention[0].head_size),
            plus_one: is_gemma && own.ends_with("norm"),
        })
    }

    /// Adds the model's settings. Gives the tensors that hold some of them. `widths` are the model's and its MLP's.
    pub fn describe(&self, widths: [usize; 2], metadata: &mut Metadata) -> Result<Vec<(&'static str, &'a [f32])>> {
        let Shape { context, norm_eps, activation, logit_cap, attention: layers, .. } = self.shape;
        let (is_gemma, &AttentionShape { heads, kv_heads, head_size, scale, .. }) = (self.name == "gemma3", &layers[0]);
        let usual = if is_gemma { "gelu_pytorch_tanh" } else { "silu" };
        require(activation.as_deref().is_none_or(|name| name == usual), "another activation")?;
        let scaled_by = if is_gemma && layers.len() == LAYERS_OF_GEMMA_27B { widths[0] / heads } else { head_size };
        require(is_near(scale, (scaled_by as f64).sqrt().recip()), "this `query_pre_attn_scalar`")?;
        let is_square = heads * head_size == widths[0];
        require(is_square || !matches!(self.name, "qwen2" | "phi3"), "a `head_dim` of its own")?;
        let each = |holds: &dyn Fn(usize, &AttentionShape) -> bool| (1..).zip(layers).all(|(n, it)| holds(n, it));
        let turns = |number: usize| self.name != "smollm3" || !number.is_multiple_of(4);
        require(each(&|number, layer| layer.rope.is_some() == turns(number)), "these `no_rope_layers`")?;

        metadata.set("general.architecture", self.name);
        let key = |name: &str| format!("{}.{name}", self.name);
        let (mut context, window) = (context.unwrap_or(USUAL_CONTEXT), layers.iter().find_map(|layer| layer.window));
        if is_gemma {
            let slides = |number: usize| window.is_some() && !number.is_multiple_of(6);
            require(each(&|number, layer| layer.window.is_some() == slides(number)), "these `layer_types`")?;
            window.inspect(|window| metadata.set(&key("attention.sliding_window"), *window));
            logit_cap.inspect(|cap| metadata.set(&key("final_logit_softcapping"), *cap as f32));
        } else {
            // llama.cpp gives the others no window, which is the same only within its length.
            context = context.min(window.unwrap_or(context));
        }
        for (name, size) in [
            ("context_length", context),
            ("embedding_length", widths[0]),
            ("feed_forward_length", widths[1]),
            ("block_count", layers.len()),
            ("attention.head_count", heads),
            ("attention.head_count_kv", kv_heads),
            ("attention.key_length", head_size),
            ("attention.value_length", head_size),
        ] {
            metadata.set(&key(name), size);
        }
        metadata.set(&key("attention.layer_norm_rms_epsilon"), *norm_eps);

        let rope_of =
            |slides| layers.iter().find(|layer| (is_gemma && layer.window.is_some()) == slides)?.rope.as_ref();
        if let Some(local) = rope_of(true) {
            let is_plain = local.amplitude == 1.0 && local.factors.iter().all(|it| is_near(f64::from(*it), 1.0));
            require(is_plain, "a scaled rope in its sliding layers")?;
            metadata.set(&key("rope.freq_base_swa"), local.theta as f32);
        }
        let rope = rope_of(false).or(rope_of(true)).ok_or_else(|| refusal("a model with no rope"))?;
        self.describe_rope(rope, metadata)
    }

    fn describe_rope(&self, rope: &'a RopeShape, metadata: &mut Metadata) -> Result<Vec<(&'static str, &'a [f32])>> {
        let (RopeShape { theta, factors, amplitude, long, yarn }, key) =
            (rope, |name| format!("{}.rope.{name}", self.name));
        metadata.set(&key("freq_base"), *theta as f32);
        metadata.set(&key("dimension_count"), 2 * factors.len());
        let is_even = *amplitude == 1.0 && factors.iter().all(|it| is_near(f64::from(*it), f64::from(factors[0])));
        match (long, yarn, self.name) {
            (None, None, _) if is_even && factors[0] == 1.0 => {}
            (None, None, _) if is_even => {
                metadata.set(&key("scaling.type"), "linear");
                metadata.set(&key("scaling.factor"), factors[0]);
            }
            (None, Some((factor, length)), _) => {
                metadata.set(&key("scaling.type"), "yarn");
                metadata.set(&key("scaling.factor"), *factor as f32);
                metadata.set(&key("scaling.original_context_length"), *length);
            }
            (None, None, "llama") => {
                metadata.set(&key("scaling.attn_factor"), *amplitude);
                return Ok(vec![("rope_freqs.weight", factors)]);
            }
            (Some((length, long)), _, "phi3") => {
                metadata.set(&key("scaling.attn_factor"), *amplitude);
                metadata.set(&key("scaling.original_context_length"), *length);
                return Ok(vec![("rope_factors_long.weight", long), ("rope_factors_short.weight", factors)]);
            }
            _ => require(false, "this rope scaling")?,
        }
        Ok(Vec::new())
    }
}
