//! Axolotl's names for chat templates.

use ftc_ir::Result;

use crate::draft::Pick::{Near, Same};
use crate::draft::{Draft, Pick, quoted};
use crate::node::Node;

pub(super) const FIELD: &str = "data.chat_template";
const OWN: &str = "the tokenizer's own template, which has that format";

const BUILT_IN: &[(&str, Pick)] = &[
    ("chatml", Same("\"chatml\"")),
    ("llama3", Same("\"llama3\"")),
    ("gemma gemma3 gemma3n", Same("\"gemma\"")),
    ("phi_35", Same("\"phi3\"")),
    ("jamba", Same("\"jamba\"")),
    ("phi_3", Near("\"phi3\"", "ftc's `phi3` format, which starts with no BOS")),
    ("mistral_v1 mistral_v2v3 inst", Near("\"mistral\"", "ftc's `mistral` format; see its spacing with `ftc data`")),
    (
        "qwen_25 qwen3 qwen3_5 falcon_h1",
        Near(
            "\"chatml\"",
            "ftc's `chatml` format, which has the same turns but no default system message or reasoning",
        ),
    ),
];

/// Names, and the families whose tokenizers have that format.
const OF_FAMILIES: [(&str, &str); 10] = [
    ("qwen_25 qwen3 qwen3_5", "qwen"),
    ("falcon_h1", "falconh1"),
    ("cohere aya command_a", "cohere command aya"),
    ("deepseek_v2", "deepseekv2"),
    ("deepseek_v3", "deepseekv3"),
    ("gemma4 gemma4_unified", "gemma4"),
    ("llama4", "llama4"),
    ("nemotron_h", "nemotron"),
    ("exaone exaone4", "exaone"),
    ("mistral_v3_tekken mistral_v7_tekken", "mistral ministral magistral devstral"),
];

/// The template of a data set, or of the whole config.
pub(super) fn translate(draft: &mut Draft, section: &Node) -> Result<()> {
    let (name, jinja) = (section.get("chat_template conversation"), section.get("chat_template_jinja"));
    let families = name.and_then(|name| OF_FAMILIES.iter().find(|(names, _)| name.is(names)));
    match (name, jinja, families) {
        (_, Some(jinja), _) if name.is_none_or(|name| name.is("jinja")) => {
            let text = jinja.text()?;
            let ron = if text.contains('{') { quoted(text) } else { quoted(&draft.files.input(text)) };
            draft.gather(FIELD, ron, &Vec::from_iter(name.into_iter().chain([jinja])));
        }
        (Some(name), ..) if name.is("tokenizer_default") => name.needless("ftc does so anyway"),
        (Some(name), ..) if name.text()?.starts_with("tokenizer_default_fallback_") => {
            name.replaced("the tokenizer's own template");
        }
        (Some(name), _, Some((_, families))) if draft.model.is(families) => name.replaced(OWN),
        (Some(name), _, Some(_)) if !BUILT_IN.iter().any(|(names, _)| name.is(names)) => {
            name.refuse("ftc takes this format only from a model of that family; give it as `chat_template_jinja`");
        }
        (Some(name), ..) => draft.choose(FIELD, BUILT_IN, name)?,
        (None, ..) => {}
    }
    jinja.inspect(|jinja| jinja.needless("`chat_template` overrules it"));
    Ok(())
}
