//! OPT: learned positions from the table's third row, norms before or after the branches, and in one size an embedding
//! narrower than the layers.

use ftc_ir::Result;

use super::blocks::{Decoder, Embedding, Mlp, Narrow, Positions, SelfAttention, Wiring};
use super::{Architecture, Config};

const DEFAULTS: &str = r#"{
    "vocab_size": 50272, "hidden_size": 768, "num_hidden_layers": 12, "ffn_dim": 3072, "num_attention_heads": 12,
    "max_position_embeddings": 2048, "do_layer_norm_before": true, "dropout": 0.1, "activation_function": "relu",
    "pad_token_id": 1, "enable_bias": true, "layer_norm_elementwise_affine": true, "tie_word_embeddings": true
}"#;

pub(super) fn describe(config: &Config) -> Result<Architecture> {
    let config = &config.with_defaults(DEFAULTS);
    config.refuse(config.rate("layerdrop")? > 0.0, "an OPT with `layerdrop` above 0")?;
    config.refuse(!config.is_on("layer_norm_elementwise_affine")?, "an OPT without `layer_norm_elementwise_affine`")?;
    let mut decoder = Decoder::with_layer_norms(config, "OPTForCausalLM", ("model", "OPTModel"), 1e-5)?;
    decoder.containers.push(("model.decoder", "OPTDecoder"));
    let narrow = config.size("word_embed_proj_dim", Config::MAX_WIDTH)?.filter(|width| *width != decoder.width);
    let (name, class) = ("model.decoder.embed_positions", "OPTLearnedPositionalEmbedding");
    decoder.embedding = Embedding {
        name: "model.decoder.embed_tokens",
        narrow: narrow.map(|width| Narrow {
            width,
            inward: "model.decoder.project_in",
            outward: "model.decoder.project_out",
        }),
        positions: Some(Positions { name, class, first: 2, ..Positions::read(config)? }),
        ..decoder.embedding.padded(config)?
    };
    decoder.stack = "model.decoder.layers";
    let before = config.is_on("do_layer_norm_before")?;
    let wiring =
        |norm| if before { Wiring::pre_norm(norm) } else { Wiring { on_sum: Some(norm), ..Wiring::default() } };
    decoder.wiring = ["self_attn_layer_norm", "final_layer_norm"].map(wiring);
    decoder.last_norm =
        (before && !config.is_on("_remove_final_layer_norm")?).then_some("model.decoder.final_layer_norm");
    decoder.residual.dropout = Some(config.rate("dropout")?);

    let bias = config.is_on("enable_bias")?;
    let attention = SelfAttention::ungrouped(config, "OPTAttention", "attention_dropout")?.biased(bias);
    let mlp = Mlp { bias, ..Mlp::read(config, None, ["fc1", "fc2"], ["ffn_dim", "activation_function"])? };
    for _ in 0..decoder.depth {
        decoder.layer("OPTDecoderLayer", SelfAttention { output: "out_proj", ..attention.clone() }, mlp);
    }
    Ok(decoder.finish("opt"))
}
