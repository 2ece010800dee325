//! What a checked spec means, in the plan's terms.

use std::collections::BTreeSet;

use ftc_ir::job::{Cadence, Duration, Output, Responses, Training};
use ftc_ir::op::{Codebook, Scheme};
use ftc_ir::{DType, Diagnostic, Result};

use super::{Adapter, Lora, Precision, Quantize, Spec};
use crate::model::Config;

fn cadence(every: Option<usize>, per_epoch: Option<usize>) -> Cadence {
    every.map(Cadence::EverySteps).or(per_epoch.map(Cadence::PerEpoch)).unwrap_or(Cadence::AtEnd)
}

impl Spec {
    pub fn lora(&self) -> Option<&Lora> {
        match &self.adapter {
            Adapter::Full => None,
            Adapter::Lora(lora) => Some(lora),
        }
    }

    /// The 4-bit format, and the modules that it skips.
    pub fn scheme(&self) -> Option<(Scheme, &[String])> {
        let (codebook, settings) = match &self.quantize {
            Quantize::Off | Quantize::Unset => return None,
            Quantize::AsStored(scheme, skip) => return Some((*scheme, skip)),
            Quantize::Nf4(settings) => (Codebook::Nf4, settings),
            Quantize::Fp4(settings) => (Codebook::Fp4, settings),
        };
        Some((Scheme { codebook, block: settings.block, double: settings.double_quant }, &settings.skip))
    }

    /// The format of one linear layer. MXFP4 experts stay so under any format, and no other layer ever becomes MXFP4.
    pub(crate) fn scheme_for(&self, is_expert: bool) -> Option<Scheme> {
        match &self.quantize {
            Quantize::Nf4(it) | Quantize::Fp4(it) if is_expert && it.has_mxfp4_experts => Some(Scheme::MXFP4),
            _ => self.scheme().map(|(scheme, _)| scheme).filter(|scheme| is_expert || *scheme != Scheme::MXFP4),
        }
    }

    /// The spec with `quantize` settled for this checkpoint. 4-bit weights can be decoded, but never coded again.
    pub(crate) fn for_checkpoint(&self, config: &Config) -> Result<Self> {
        let Some((stored, skip)) = config.quantization()? else { return Ok(self.clone()) };
        if stored == Scheme::MXFP4 {
            let mut spec = self.clone();
            match &mut spec.quantize {
                Quantize::Off | Quantize::AsStored(..) => {}
                Quantize::Nf4(settings) | Quantize::Fp4(settings) => settings.has_mxfp4_experts = true,
                unset @ Quantize::Unset => *unset = Quantize::AsStored(stored, skip),
            }
            return Ok(spec);
        }
        let refusal = |cause: String, remedy: String| Err(Diagnostic::new(cause, remedy).in_field("quantize"));
        let is_name = |entry: &String| entry.chars().all(|letter| letter.is_alphanumeric() || "._".contains(letter));
        let (names, patterns): (Vec<_>, Vec<_>) = skip.into_iter().partition(is_name);
        let (scheme, asked_skip) = self.scheme().unwrap_or((stored, &[]));
        if (Scheme { block: scheme.block, ..stored }) != scheme {
            let cause = format!("the checkpoint is already quantized as {stored}, and the spec asks for {scheme}");
            let remedy = "remove `quantize` to use its codes as they are, or name the unquantized model";
            return refusal(cause, remedy.to_owned());
        }
        let mut spec = self.clone();
        match (&mut spec.quantize, patterns.first()) {
            (Quantize::Off | Quantize::AsStored(..), _) => {}
            (_, Some(pattern)) if asked_skip.is_empty() => {
                return refusal(
                    format!("the checkpoint's `llm_int8_skip_modules` has the pattern `{pattern}`"),
                    format!("write `quantize: {}`, and list the modules that it matches in `skip`", stored.setting()),
                );
            }
            (Quantize::Nf4(settings) | Quantize::Fp4(settings), _) => settings.stored_as_floats = names,
            (unset @ Quantize::Unset, _) => *unset = Quantize::AsStored(stored, names),
        }
        Ok(spec)
    }

    /// The modules that stay floats: those that the spec skips, and those that a 4-bit checkpoint holds so.
    pub fn unquantized(&self) -> [&[String]; 2] {
        match &self.quantize {
            Quantize::Nf4(settings) | Quantize::Fp4(settings) => [&settings.skip, &settings.stored_as_floats],
            Quantize::AsStored(_, stored) => [stored, &[]],
            Quantize::Off | Quantize::Unset => [&[], &[]],
        }
    }

    pub fn compute_dtype(&self) -> DType {
        match self.precision {
            Precision::F32 => DType::F32,
            Precision::Bf16 => DType::Bf16,
            Precision::F16 => DType::F16,
        }
    }

    pub fn ranks(&self) -> usize {
        self.target.ranks.unwrap_or(self.target.nodes)
    }

    /// Whole weights need smaller steps than an adapter, and a loss on pairs drifts at the rates that suit SFT.
    pub fn learning_rate(&self) -> f64 {
        let usual = match (self.responses(), &self.adapter) {
            (Responses::Pair | Responses::Labelled, Adapter::Lora(_)) => 5e-6,
            (Responses::Sampled { .. }, Adapter::Lora(_)) => 1e-5,
            (Responses::Pair | Responses::Labelled | Responses::Sampled { .. }, Adapter::Full) => 1e-6,
            (Responses::One | Responses::Ranked { .. }, Adapter::Lora(_)) => 2e-4,
            (Responses::One | Responses::Ranked { .. }, Adapter::Full) => 2e-5,
        };
        self.train.optimizer.lr().unwrap_or(usual)
    }

    pub fn training(&self) -> Training {
        let train = &self.train;
        // Checkpoints store these texts and compare them, so their spelling never changes.
        let list = |names: &[String]| serde_json::json!(names).to_string();
        let set = |names: &[String]| list(&Vec::from_iter(BTreeSet::from_iter(names.iter().cloned())));
        let quantize = self.scheme().map(|(scheme, skip)| format!("{}, skipping {}", scheme.setting(), set(skip)));
        let dropout = self.model.dropout.map_or("the config's".to_owned(), |rate| rate.to_string());
        let arithmetic = [
            ("train.optimizer", train.optimizer.identity()),
            ("quantize", quantize.unwrap_or("Off".to_owned())),
            ("model.dropout", dropout),
            ("model.add_tokens", list(&self.model.add_tokens)),
        ];
        let router_loss = self.model.router_loss.map(|weight| ("model.router_loss", weight.to_string()));
        let roles = Some(&self.model.special_tokens).filter(|roles| !roles.is_empty());
        let roles = roles.map(|roles| ("model.special_tokens", serde_json::json!(roles).to_string()));
        let only = (!train.only.is_empty()).then(|| ("train.only", set(&train.only)));
        Training {
            objective: self.objective(),
            duration: train.steps.map_or(Duration::Epochs(train.epochs), Duration::Steps),
            micro_batch: train.micro_batch,
            accumulate: train.accumulate,
            shuffle: self.data.shuffle,
            seed: train.seed,
            learning_rate: self.learning_rate(),
            schedule: train.schedule,
            min_lr_ratio: train.min_lr_ratio,
            warmup: train.warmup,
            clip: train.clip,
            evaluate: cadence(train.eval_every, train.evals_per_epoch),
            evaluate_at_start: train.eval_at_start,
            patience: train.patience,
            arithmetic: arithmetic
                .into_iter()
                .chain([router_loss, roles, only].into_iter().flatten())
                .map(|(field, value)| (field.to_owned(), value))
                .collect(),
        }
    }

    pub fn outputs(&self) -> Output {
        let output = &self.output;
        Output {
            dir: output.dir.clone(),
            save: cadence(output.save_every, output.saves_per_epoch),
            keep: output.keep,
            samples: output.samples.clone(),
        }
    }
}
