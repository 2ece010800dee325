//! The objectives: their settings, the limits of those, and the formula of each loss on a pair of responses.

use ftc_ir::job::{self, Grpo, Kto, Overlong, Responses, Reward, TrainOn};
use ftc_ir::op::Ranking;
use serde::Deserialize;

use super::check::Checks;
use super::data::MAX_LEN;
use super::{Spec, table};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub enum Objective {
    #[default]
    Sft,
    Rrhf(Rrhf),
    Dpo(Dpo),
    Orpo(Orpo),
    Simpo(Simpo),
    Kto(Kto),
    Grpo(Grpo),
}

table! {
    Rrhf {
        weight: f64 = 1.0,
        length_penalty: f64 = 1.0,
    }

    Dpo {
        beta: f64 = 0.1,
        loss: DpoLoss = DpoLoss::Sigmoid,
        label_smoothing: f64 = 0.0,
        sft_weight: f64 = 0.0,
    }

    Orpo {
        beta: f64 = 0.1,
    }

    Simpo {
        beta: f64 = 2.0,
        gamma: f64 = 0.5,
        sft_weight: f64 = 0.0,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum DpoLoss {
    Sigmoid,
    Hinge,
    Ipo,
    ApoZero,
}

// Checkpoints store each formula's name and compare it, so its spelling never changes.

impl Dpo {
    fn ranking(&self) -> Ranking {
        let &Self { beta, loss, label_smoothing, sft_weight } = self;
        let settings = [
            Some(format!("beta: {}", beta as f32)),
            (loss != DpoLoss::Sigmoid).then(|| format!("loss: {loss:?}")),
            (label_smoothing > 0.0).then(|| format!("label_smoothing: {}", label_smoothing as f32)),
            (sft_weight > 0.0).then(|| format!("sft_weight: {}", sft_weight as f32)),
        ];
        let name = format!("Dpo({})", Vec::from_iter(settings.into_iter().flatten()).join(", "));
        Ranking::pair(name, |chosen, rejected| {
            let lead = match loss {
                DpoLoss::Ipo => chosen.log_ratio / chosen.tokens - rejected.log_ratio / rejected.tokens,
                DpoLoss::Sigmoid | DpoLoss::Hinge | DpoLoss::ApoZero => chosen.log_ratio - rejected.log_ratio,
            };
            let margin = beta * lead;
            let preference = match loss {
                DpoLoss::Sigmoid => -margin.log_sigmoid() + label_smoothing * margin,
                DpoLoss::Hinge => (1.0 - margin).relu(),
                DpoLoss::Ipo => (lead - 0.5 / beta).square(),
                DpoLoss::ApoZero => (-beta * chosen.log_ratio).sigmoid() + (beta * rejected.log_ratio).sigmoid(),
            };
            [preference - sft_weight * chosen.mean(), margin]
        })
    }
}

impl Orpo {
    fn ranking(&self) -> Ranking {
        let beta = self.beta;
        Ranking::pair(format!("Orpo(beta: {})", beta as f32), |chosen, rejected| {
            // The limit keeps the odds finite for a response that the model is certain of.
            let log_odds = [chosen, rejected].map(|it| it.mean() - (1.0 - it.mean().at_most(-1e-5).exp()).log());
            let loss = -chosen.mean() - beta * (log_odds[0] - log_odds[1]).log_sigmoid();
            [loss, beta * (chosen.mean() - rejected.mean())]
        })
    }
}

impl Simpo {
    fn ranking(&self) -> Ranking {
        let &Self { beta, gamma, sft_weight } = self;
        let name = format!("Simpo(beta: {}, gamma: {}, sft_weight: {})", beta as f32, gamma as f32, sft_weight as f32);
        Ranking::pair(name, |chosen, rejected| {
            let margin = beta * (chosen.mean() - rejected.mean());
            [-(margin - gamma).log_sigmoid() - sft_weight * chosen.mean(), margin]
        })
    }
}

impl Spec {
    pub fn objective(&self) -> job::Objective {
        job::Objective::Ranked(match &self.objective {
            Objective::Sft => return job::Objective::Sft,
            Objective::Kto(kto) => return job::Objective::Kto(*kto),
            Objective::Grpo(grpo) => return job::Objective::Grpo(grpo.clone()),
            &Objective::Rrhf(Rrhf { weight, length_penalty }) => {
                Ranking::Rrhf { weight: (weight as f32).into(), length_penalty: (length_penalty as f32).into() }
            }
            Objective::Dpo(dpo) => dpo.ranking(),
            Objective::Orpo(orpo) => orpo.ranking(),
            Objective::Simpo(simpo) => simpo.ranking(),
        })
    }

    pub(crate) fn responses(&self) -> Responses {
        match self.objective {
            Objective::Sft => Responses::One,
            Objective::Rrhf(_) => Responses::Ranked { most: self.data.candidates.unwrap_or(Ranking::MAX_RESPONSES) },
            Objective::Kto(_) => Responses::Labelled,
            Objective::Grpo(Grpo { group, max_tokens, ref rewards, .. }) => {
                let needs_answer = rewards.iter().any(|reward| matches!(reward.unweighted().1, Reward::Answer { .. }));
                Responses::Sampled { group, max_tokens, needs_answer }
            }
            _ => Responses::Pair,
        }
    }

    fn check_kto(&self, kto: &Kto, c: &mut Checks) {
        c.positive("objective.beta", kto.beta);
        c.not_negative("objective.desirable_weight", kto.desirable_weight);
        c.not_negative("objective.undesirable_weight", kto.undesirable_weight);
        let rates = [("adapter.dropout", self.lora().map(|lora| lora.dropout)), ("model.dropout", self.model.dropout)];
        for (field, rate) in rates {
            c.refuse(field, rate.is_some_and(|rate| rate > 0.0), "`Kto` trains without dropout", "remove it");
        }
    }

    fn check_grpo(&self, grpo: &Grpo, c: &mut Checks) {
        c.within("objective.group", grpo.group, 2..=Grpo::MAX_GROUP, &format!("from 2 to {}", Grpo::MAX_GROUP));
        c.within("objective.max_tokens", grpo.max_tokens, 1..=MAX_LEN, &format!("from 1 to {MAX_LEN}"));
        c.within("objective.temperature", grpo.temperature, 0.01..=100.0, "from 0.01 to 100");
        c.not_negative("objective.beta", grpo.beta);
        for (weight, reward) in grpo.rewards.iter().map(Reward::unweighted) {
            c.within("objective.rewards", weight, -1e30..1e30, "that is a finite weight");
            let is_unreachable = matches!(reward, Reward::Length { target } if *target > grpo.max_tokens);
            c.refuse("objective.rewards", is_unreachable, "`Length` has a target above `max_tokens`", "lower it");
        }
        let is_all_adapter = self.lora().is_some_and(|lora| lora.train_also.is_empty() && lora.init_from.is_none());
        c.refuse(
            "objective.beta",
            grpo.beta > 0.0 && !(is_all_adapter && self.model.add_tokens.is_empty()),
            "GRPO's reference is the model without its adapter, and this job starts as another or trains more than that",
            "set `beta: 0.0`; or use `Lora()` with no `train_also`, `init_from` or added tokens, on a merge if need be",
        );
        let cause = "a prompt that is cut no longer asks for a reply";
        c.refuse("data.overlong", self.data.overlong == Overlong::Truncate, cause, "use `Drop`");
    }

    pub(super) fn check_objective(&self, c: &mut Checks) {
        match &self.objective {
            Objective::Sft => {}
            Objective::Rrhf(rrhf) => {
                c.not_negative("objective.weight", rrhf.weight);
                c.within("objective.length_penalty", rrhf.length_penalty, 0.0..=4.0, "from 0 to 4");
            }
            Objective::Dpo(dpo) => {
                c.positive("objective.beta", dpo.beta);
                c.within("objective.label_smoothing", dpo.label_smoothing, 0.0..0.5, "from 0 to below 0.5");
                let misplaced = dpo.label_smoothing > 0.0 && dpo.loss != DpoLoss::Sigmoid;
                c.refuse("objective.label_smoothing", misplaced, "only the `Sigmoid` loss is smoothed", "remove it");
                c.not_negative("objective.sft_weight", dpo.sft_weight);
            }
            Objective::Kto(kto) => self.check_kto(kto, c),
            Objective::Grpo(grpo) => self.check_grpo(grpo, c),
            Objective::Orpo(orpo) => c.positive("objective.beta", orpo.beta),
            Objective::Simpo(simpo) => {
                c.positive("objective.beta", simpo.beta);
                c.not_negative("objective.gamma", simpo.gamma);
                c.not_negative("objective.sft_weight", simpo.sft_weight);
            }
        }

        let (data, ranks) = (&self.data, self.objective != Objective::Sft);
        let (field, candidates) = ("data.candidates", data.candidates.unwrap_or(2));
        match self.responses() {
            Responses::One => c.refuse(field, data.candidates.is_some(), "`Sft` ranks no responses", "remove it"),
            Responses::Labelled | Responses::Sampled { .. } => {
                c.refuse(
                    field,
                    data.candidates.is_some(),
                    "the objective's records have no list of responses",
                    "remove it",
                );
            }
            Responses::Pair => c.within(field, candidates, 2..=2, "of 2 for a loss on pairs, or remove it"),
            Responses::Ranked { .. } => {
                let allowed = format!("from 2 to {}", Ranking::MAX_RESPONSES);
                c.within(field, candidates, 2..=Ranking::MAX_RESPONSES, &allowed);
            }
        }
        let remedy = "remove it, and raise `train.micro_batch` to fill a pass; there is no padding to save";
        c.refuse("data.packing", ranks && data.packing, "only the records of `Sft` can be packed", remedy);
        let cause = "the objective scores only the responses";
        c.refuse("data.train_on", ranks && data.train_on != TrainOn::Response, cause, "use `Response`");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_dpo_has_the_name_that_released_checkpoints_store() {
        assert_eq!(Dpo::default().ranking().to_string(), "Dpo(beta: 0.1)");
        assert!(Dpo::default().ranking().needs_reference() && !Orpo::default().ranking().needs_reference());
    }
}
