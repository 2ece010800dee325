//! The objectives: their settings, the limits of those, and the formula of each loss on a pair of responses.

use ftc_ir::job::{Responses, TrainOn};
use ftc_ir::op::Ranking;
use serde::Deserialize;

use super::check::Checks;
use super::{Spec, table};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub enum Objective {
    #[default]
    Sft,
    Rrhf(Rrhf),
    Dpo(Dpo),
    Orpo(Orpo),
    Simpo(Simpo),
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
    /// `None` for SFT.
    pub fn ranking(&self) -> Option<Ranking> {
        Some(match &self.objective {
            Objective::Sft => return None,
            &Objective::Rrhf(Rrhf { weight, length_penalty }) => {
                Ranking::Rrhf { weight: (weight as f32).into(), length_penalty: (length_penalty as f32).into() }
            }
            Objective::Dpo(dpo) => dpo.ranking(),
            Objective::Orpo(orpo) => orpo.ranking(),
            Objective::Simpo(simpo) => simpo.ranking(),
        })
    }

    pub(super) fn responses(&self) -> Responses {
        match self.objective {
            Objective::Sft => Responses::One,
            Objective::Rrhf(_) => Responses::Ranked { most: self.data.candidates.unwrap_or(Ranking::MAX_RESPONSES) },
            _ => Responses::Pair,
        }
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
            Responses::Pair => c.within(field, candidates, 2..=2, "of 2 for a loss on pairs, or remove it"),
            Responses::Ranked { .. } => {
                let allowed = format!("from 2 to {}", Ranking::MAX_RESPONSES);
                c.within(field, candidates, 2..=Ranking::MAX_RESPONSES, &allowed);
            }
        }
        let remedy = "remove it, and raise `train.micro_batch` to fill a pass; there is no padding to save";
        c.refuse("data.packing", ranks && data.packing, "ranked records cannot be packed", remedy);
        let cause = "a ranking objective scores only the responses";
        c.refuse("data.train_on", ranks && data.train_on == TrainOn::All, cause, "use `Response`");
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
