//! Where a trained result came from, and the model card that says so.
//!
//! People publish both, so they hold only what the spec's author wrote, less its comments and any
//! access token.

use std::collections::BTreeMap;
use std::path::Path;

use ftc_ir::job::{ModelSource, Objective};
use ftc_ir::plan::{Origin, Storage};
use ftc_ir::{Diagnostic, Plan, Result, units};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::files;

pub(crate) const FILE: &str = "README.md";
/// A hub token is `hf_` and 34 letters. No word that a spec has reason to hold comes near.
const TOKEN_LETTERS: usize = 30;

/// What the folder of a card holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents {
    Adapter,
    Model,
    /// A model whose adapter went into the original weights, though it trained against their 4-bit form.
    OntoOriginal,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Provenance {
    pub base: ModelSource,
    /// The fingerprint of a sample of the base's weights.
    pub weights: String,
    /// That of all of them, which the first release did not take.
    #[serde(default)]
    pub all_weights: Option<String>,
    /// The fingerprint of the adapter that the run started from, which is empty if there was none.
    #[serde(default)]
    pub start: Option<String>,
    pub quantization: Option<Quantization>,
    pub precision: String,
    /// `None` if the whole model trained.
    pub lora: Option<String>,
    pub objective: String,
    pub steps: Option<usize>,
    pub eval_loss: Option<f64>,
    pub spec: String,
    /// What an adapter needs of a server, beyond plain LoRA.
    #[serde(default)]
    pub serving: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quantization {
    /// As a spec writes it.
    pub setting: String,
    /// The fingerprint of the 4-bit layers' names.
    pub layers: String,
}

impl Quantization {
    fn of(plan: &Plan) -> Option<Self> {
        let schemes = BTreeMap::from_iter(plan.parameters.iter().filter_map(|parameter| match parameter.storage {
            Storage::Quantized { weight, .. } => Some((parameter.name.as_str(), weight.scheme)),
            Storage::Dense(_) => None,
        }));
        let names = Vec::from_iter(schemes.keys().copied()).join("\n");
        let layers = files::fingerprint(blake3::hash(names.as_bytes()));
        schemes.values().next().map(|scheme| Self { setting: scheme.setting(), layers })
    }
}

/// A spec's text as a plan or a card may carry it.
pub fn without_tokens(text: &str) -> String {
    let mut parts = text.split("hf_");
    let start = parts.next().unwrap_or_default().to_owned();
    parts.fold(start, |clean, part| {
        let rest = part.trim_start_matches(|letter: char| letter.is_ascii_alphanumeric());
        if part.len() - rest.len() >= TOKEN_LETTERS { clean + "hf_…" + rest } else { clean + "hf_" + part }
    })
}

/// How to serve the plan's adapter, where the servers' defaults do not.
pub fn serving(plan: &Plan) -> Option<String> {
    /// vLLM's default for `--max-lora-rank`, and the larger values that it takes.
    const RANK_LIMITS: [usize; 7] = [16, 32, 64, 128, 256, 320, 512];
    let adapter = plan.adapter.as_ref()?;
    let has_rows = plan.parameters.iter().any(|parameter| matches!(parameter.origin, Origin::NewRows { .. }));
    let beyond_lora = [
        (adapter.dora, "DoRA's magnitudes"),
        (has_rows, "rows of the embedding"),
        (!adapter.modules_to_save.is_empty(), "whole modules"),
        (adapter.rank > RANK_LIMITS[RANK_LIMITS.len() - 1], "a rank above 512"),
    ];
    if let Some((_, what)) = beyond_lora.iter().find(|(has, _)| *has) {
        return Some(format!(
            "The adapter trains {what}, which vLLM refuses. Serve the folder that `ftc merge` writes."
        ));
    }
    let limit = RANK_LIMITS.into_iter().find(|limit| *limit >= adapter.rank)?;
    let flag = format!("`--max-lora-rank {limit}`");
    if !adapter.expert_layers.is_empty() {
        return Some(
            "The adapter reaches the experts, which not every server takes. Serve the folder that `ftc merge` writes."
                .to_owned(),
        );
    }
    (limit > RANK_LIMITS[0]).then(|| format!("vLLM serves the adapter with {flag}."))
}

/// Backticks enough that none within `text` can end the code that they surround.
fn fence(text: &str, least: usize) -> String {
    let longest = text.split(|letter| letter != '`').map(str::len).max().unwrap_or(0);
    "`".repeat(least.max(longest + 1))
}

impl Provenance {
    /// All that is known before the run. `weights` is the fingerprint of the base's.
    pub fn of(plan: &Plan, weights: String) -> Self {
        let lora = plan.adapter.as_ref().map(|adapter| {
            let (scaling, kind) = (if adapter.rslora { "rank-stabilized " } else { "" }, adapter.kind());
            format!("{scaling}{kind} of rank {} and alpha {}", adapter.rank, adapter.alpha)
        });
        Self {
            base: plan.model.source.clone(),
            weights,
            all_weights: None,
            start: None,
            quantization: Quantization::of(plan),
            precision: plan.model.precision.to_string(),
            lora,
            objective: match &plan.training.objective {
                Objective::Sft => "sft".to_owned(),
                other => other.to_string(),
            },
            steps: None,
            eval_loss: None,
            spec: without_tokens(plan.spec.trim_start_matches('\u{feff}')),
            serving: serving(plan),
        }
    }

    fn quantize(&self) -> &str {
        self.quantization.as_ref().map_or("Off", |quantization| &quantization.setting)
    }

    /// How the base that this adapter was trained against differs from `now`'s, if it does. A difference in the
    /// quantization alone is in the field `quantize`.
    pub fn other_base(&self, now: &Self) -> Option<Diagnostic> {
        let remedy = "use the spec and the model that it was trained with; its README.md records them";
        let differ = |setting: fn(&Self) -> String| {
            let (then, now) = (setting(self), setting(now));
            (then != now).then(|| format!("the adapter was trained with {then}, and the plan has {now}"))
        };
        let all_weights = self.all_weights.as_ref().zip(now.all_weights.as_ref());
        if self.weights != now.weights || all_weights.is_some_and(|(then, now)| then != now) {
            return Some(Diagnostic::new(
                "the base model's weights have changed since the adapter was trained",
                remedy,
            ));
        }
        let cause = if self.quantization != now.quantization {
            let layers = || "the adapter was trained with other layers in 4 bits than the plan has".to_owned();
            Some(differ(|job| format!("`quantize: {}`", job.quantize())).unwrap_or_else(layers))
        } else {
            // Weights are rounded to the precision before they are coded.
            self.quantization.as_ref().and(differ(|job| format!("a base quantized from {}", job.precision)))
        };
        cause.map(|cause| Diagnostic::new(cause, remedy).in_field("quantize"))
    }

    pub fn write_card(&self, folder: &Path, contents: Contents) -> Result<()> {
        files::write(
            &folder.join(FILE),
            format!("---\n{}---\n\n{}", self.front_matter(contents), self.body(contents)).as_bytes(),
        )
    }

    /// The hub takes only one of its own ids for `base_model`. JSON values are YAML too.
    fn front_matter(&self, contents: Contents) -> String {
        let (library, relation) =
            if contents == Contents::Adapter { ("peft", "adapter") } else { ("transformers", "finetune") };
        let base = match &self.base {
            ModelSource::Hub { id, .. } => format!("base_model: {}\nbase_model_relation: {relation}\n", json!(id)),
            ModelSource::Folder(_) => String::new(),
        };
        let method = self.lora.as_ref().map(|_| if self.quantization.is_some() { "qlora" } else { "lora" });
        let tags = json!(Vec::from_iter(["ftc"].into_iter().chain(method)));
        format!("{base}library_name: {library}\npipeline_tag: text-generation\ntags: {tags}\n")
    }

    fn body(&self, contents: Contents) -> String {
        let (name, base) = match &self.base {
            ModelSource::Hub { id, revision } => (id.as_str(), format!("`{id}` at revision `{revision}`")),
            ModelSource::Folder(folder) => {
                let name = Path::new(folder).file_name().and_then(|name| name.to_str());
                (name.unwrap_or("a local model"), format!("the folder {0}{folder}{0}", fence(folder, 1)))
            }
        };
        let (title, loader) = match contents {
            Contents::Adapter => ("An adapter for", "peft.AutoPeftModelForCausalLM"),
            Contents::Model | Contents::OntoOriginal => ("A fine-tune of", "transformers.AutoModelForCausalLM"),
        };
        let advice = match (contents, &self.lora, &self.quantization) {
            (Contents::Adapter, _, Some(_)) => {
                " It was trained against the 4-bit base. To get that very model, load the base with the same \
                 bitsandbytes settings."
            }
            (Contents::OntoOriginal, ..) => {
                " The adapter was trained against the 4-bit base, and merged into the original."
            }
            (Contents::Model, Some(_), Some(_)) => {
                " The adapter is merged into the dequantized base, which is what it was trained against. Quantizing \
                 these weights again loses part of the tuning."
            }
            (Contents::Model, Some(_), None) => " The adapter is merged into the base.",
            _ => "",
        };
        let stopping = " To stop where it was trained to, pass `generate` this folder's `GenerationConfig`.";
        let advice = format!("{advice}{}", if contents == Contents::Adapter { stopping } else { "" });
        let serving = self.serving.as_ref().filter(|_| contents == Contents::Adapter);
        let advice = serving.map_or(advice.clone(), |serving| format!("{advice} {serving}"));
        let facts = [
            ("Base model", Some(base)),
            ("Quantization in training", Some(format!("`{}`", self.quantize()))),
            ("Method", Some(self.lora.clone().unwrap_or_else(|| "full training".to_owned()))),
            ("Objective", Some(self.objective.clone())),
            ("Precision", Some(self.precision.clone())),
            ("Steps", self.steps.map(units::count)),
            ("Evaluation loss", self.eval_loss.map(|loss| format!("{loss:.4}"))),
        ];
        let facts: String =
            facts.into_iter().filter_map(|(name, fact)| Some(format!("- {name}: {}\n", fact?))).collect();
        let spec = match self.spec.trim_end() {
            "" => String::new(),
            spec => format!("\n## Spec\n\n{0}ron\n{spec}\n{0}\n", fence(spec, 3)),
        };
        let version = env!("CARGO_PKG_VERSION");
        format!("# {title} {name}\n\nTrained with ftc {version}. `{loader}` loads it.{advice}\n\n{facts}{spec}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hub_model_is_named_in_the_front_matter_and_no_spec_breaks_out_of_its_block() {
        let provenance = Provenance {
            base: ModelSource::Hub { id: "org/base".to_owned(), revision: "0a1b".to_owned() },
            weights: String::new(),
            all_weights: None,
            start: None,
            quantization: None,
            precision: "bf16".to_owned(),
            lora: Some("LoRA".to_owned()),
            objective: "sft".to_owned(),
            steps: None,
            eval_loss: None,
            spec: "/*\n```\n*/ Spec()\n".to_owned(),
            serving: None,
        };
        let front = provenance.front_matter(Contents::Adapter);
        assert!(front.starts_with("base_model: \"org/base\"\nbase_model_relation: adapter\nlibrary_name: peft\n"));
        let body = provenance.body(Contents::Adapter);
        assert!(
            body.contains("`org/base` at revision `0a1b`") && body.ends_with("````ron\n/*\n```\n*/ Spec()\n````\n")
        );
    }

    #[test]
    fn only_what_can_be_a_token_is_taken_out() {
        let text = format!("hf_data/a.jsonl // HF_TOKEN=hf_{}; hf_", "aB".repeat(17));
        assert_eq!(without_tokens(&text), "hf_data/a.jsonl // HF_TOKEN=hf_…; hf_");
    }
}
