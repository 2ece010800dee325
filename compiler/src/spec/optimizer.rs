//! The optimizers: their settings, and what those mean for a plan and for a checkpoint.

use ftc_ir::formula::optimizer;
use ftc_ir::op::MomentFormat;
use serde::Deserialize;

use super::check::Checks;
use super::table;
use crate::passes::update::Optimizers;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Optimizer {
    AdamW(AdamW),
    Muon(Muon),
    Sgd { lr: f64 },
}

table! {
    AdamW {
        lr: Option<f64> = None,
        betas: (f64, f64) = (0.9, 0.999),
        eps: f64 = 1e-8,
        weight_decay: f64 = 0.0,
        bits: u32 = 32,
    }

    Muon {
        lr: Option<f64> = None,
        momentum: f64 = 0.95,
        nesterov: bool = true,
        weight_decay: f64 = 0.0,
        betas: (f64, f64) = AdamW::default().betas,
        eps: f64 = AdamW::default().eps,
    }
}

impl Optimizer {
    /// Under Muon, for all but the layers' matrices.
    fn adamw(&self) -> Option<AdamW> {
        match *self {
            Self::AdamW(ref adamw) => Some(adamw.clone()),
            Self::Muon(Muon { lr, betas, eps, weight_decay, .. }) => {
                Some(AdamW { lr, betas, eps, weight_decay, bits: 32 })
            }
            Self::Sgd { .. } => None,
        }
    }

    pub(super) const fn lr(&self) -> Option<f64> {
        match *self {
            Self::AdamW(AdamW { lr, .. }) | Self::Muon(Muon { lr, .. }) => lr,
            Self::Sgd { lr } => Some(lr),
        }
    }

    pub(super) fn check(&self, c: &mut Checks) {
        if let Some(AdamW { betas, eps, weight_decay, bits, .. }) = self.adamw() {
            c.probability("train.optimizer.betas", betas.0);
            c.probability("train.optimizer.betas", betas.1);
            c.positive("train.optimizer.eps", eps);
            c.not_negative("train.optimizer.weight_decay", weight_decay);
            let cause = format!("AdamW's state cannot have {bits} bits");
            c.refuse("train.optimizer.bits", ![8, 32].contains(&bits), &cause, "give 8 or 32");
        }
        if let Self::Muon(muon) = self {
            c.probability("train.optimizer.momentum", muon.momentum);
        }
    }

    pub(crate) fn for_plan(&self) -> Optimizers {
        let Some(AdamW { betas, eps, weight_decay, bits, .. }) = self.adamw() else {
            return Optimizers { usual: optimizer::Optimizer::Sgd, moments: MomentFormat::F32, muon: None };
        };
        let (betas, weight_decay) = ([betas.0.into(), betas.1.into()], weight_decay.into());
        let muon = match *self {
            Self::Muon(Muon { momentum, nesterov, .. }) => Some([
                optimizer::Optimizer::Momentum { beta: momentum.into(), nesterov },
                optimizer::Optimizer::Descent { weight_decay },
            ]),
            Self::AdamW(_) | Self::Sgd { .. } => None,
        };
        Optimizers {
            usual: optimizer::Optimizer::AdamW { betas, eps: eps.into(), weight_decay },
            moments: if bits == 8 { MomentFormat::EightBit } else { MomentFormat::F32 },
            muon,
        }
    }

    /// All but its rate. Checkpoints store this text and compare it, so its spelling never changes.
    pub(super) fn identity(&self) -> String {
        let Some(AdamW { betas: (first, second), eps, weight_decay, bits, .. }) = self.adamw() else {
            return "Sgd".to_owned();
        };
        let shared = format!("betas: ({first}, {second}), eps: {eps:e}, weight_decay: {weight_decay}");
        match self {
            Self::Muon(Muon { momentum, nesterov, .. }) => {
                format!("Muon(momentum: {momentum}, nesterov: {nesterov}, {shared})")
            }
            _ if bits == 32 => format!("AdamW({shared})"),
            _ => format!("AdamW({shared}, bits: {bits})"),
        }
    }
}
