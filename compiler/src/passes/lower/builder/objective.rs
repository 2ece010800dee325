//! What each program makes of the head: the loss, the targets' log-probabilities, or the next tokens.

use ftc_ir::formula::{Expr, Formula};
use ftc_ir::graph::{External, Value};
use ftc_ir::job::Objective;
use ftc_ir::op::{self, Layout, Map, Product};
use ftc_ir::plan::Port;

use super::BlockBuilder;
use crate::model::Builder;

/// The logits are `x · weightᵀ + bias`, under the cap.
#[derive(Clone, Copy)]
pub(super) struct Head {
    pub x: Value,
    pub weight: Value,
    pub bias: Option<Value>,
    pub cap: Option<f64>,
}

/// A token's probability over that under the model which sampled it. That is the same model, so its value is 1.
fn ratio(log_prob: Expr) -> Expr {
    (log_prob - log_prob.detach()).exp()
}

impl BlockBuilder<'_> {
    pub(super) fn next_tokens(&mut self, Head { x, weight, bias, cap }: Head) -> Value {
        let product = Product { wide: true, bias: bias.is_some(), ..Product::plain(Layout::Nt) };
        let logits = self.graph.emit(Port::Logits.name(), product, &[bias.as_slice(), &[x, weight]].concat());
        let capped = |cap: f64| Formula::new("cap", |[z]| [2.0 * cap * (2.0 / cap * z).sigmoid() - cap]);
        let logits = cap.map_or(logits, |cap| self.graph.emit(Port::Logits.name(), capped(cap), &[logits]));
        let operands = [logits, self.port(Port::Draws)];
        let tokens = self.graph.emit(Port::Sampled.name(), op::Sample, &operands);
        self.root = External::Port(Port::Logits);
        self.outputs.push((External::Port(Port::Sampled), tokens));
        logits
    }

    /// The op and the operands for the targets' log-probabilities, which under GRPO are at its temperature.
    fn log_probs(&mut self, Head { mut x, weight, mut bias, cap }: Head) -> (op::HeadLogProbs, Vec<Value>) {
        let temperature = self.policy.spec.objective().grpo().map_or(1.0, |grpo| grpo.temperature);
        for term in [&mut x].into_iter().chain(&mut bias).filter(|_| temperature != 1.0) {
            *term = self.graph.emit("tempered", Map::scale(temperature.recip()), &[*term]);
        }
        let (chunk, cap) = (self.sizes.head_chunk, cap.map(|cap| ((cap / temperature) as f32).into()));
        let operands = [&[x, weight, self.port(Port::Targets)], bias.as_slice()].concat();
        (op::HeadLogProbs { chunk, bias: bias.is_some(), cap }, operands)
    }

    pub(super) fn scores(&mut self, head: Head) -> Value {
        let ((scores, operands), names) = (self.log_probs(head), [Port::LogProbs, Port::LogitMargins].map(Port::name));
        let [log_probs, margins] = self.graph.emit_all(names, op::LogitMargins(scores), &operands);
        self.root = External::Port(Port::LogProbs);
        self.outputs.push((External::Port(Port::LogitMargins), margins));
        log_probs
    }

    pub(super) fn loss(&mut self, head: Head) -> Value {
        let (scores, operands) = self.log_probs(head);
        let (log_probs, loss) = (self.graph.emit(Port::LogProbs.name(), scores, &operands), self.port(Port::Loss));
        self.root = External::Port(Port::Loss);
        // What the loss is the negative mean of.
        let terms = match self.policy.spec.objective() {
            Objective::Sft => log_probs,
            Objective::Ranked(ranking) => {
                let operands = [loss, log_probs, self.port(Port::Responses), self.port(Port::Scores)];
                return self.graph.emit(Port::Loss.name(), op::RankLoss(ranking), &operands);
            }
            Objective::Grpo(grpo) if grpo.beta > 0.0 => {
                let formula = Formula::new("weighted_less_kl", |[log_prob, weight, reference]| {
                    let lag = reference - log_prob;
                    [ratio(log_prob) * (weight - grpo.beta * (lag.exp() - lag - 1.0))]
                });
                let operands = [log_probs, self.port(Port::Scores), self.port(Port::LogProbs)];
                self.graph.emit("terms", formula, &operands)
            }
            Objective::Grpo(_) | Objective::Kto(_) => {
                let operands = [log_probs, self.port(Port::Scores)];
                self.graph.emit(
                    "terms",
                    Formula::new("weighted", |[log_prob, weight]| [ratio(log_prob) * weight]),
                    &operands,
                )
            }
        };
        let loss = self.graph.emit(Port::Loss.name(), op::SftLoss, &[loss, terms]);
        self.with_balance_loss(loss)
    }
}
