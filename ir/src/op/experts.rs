//! Dropless routing to experts, in static memory.
//!
//! Each token chooses `k` experts; token `t`'s choice `j` is *pair* `t·k + j`. [`SortRoutes`] gives each pair a
//! *routed row*, so that an expert's rows lie together. [`Dispatch`] copies tokens to their rows, grouped products
//! (see [`super::Product`]) take each span of rows through its expert, and [`Combine`] sums each token's rows.
//!
//! The tables are of type [`DType::Route`]. Kernels only ever gather by them, and check every entry that they follow.

use super::typing::{exactly, expect, float, indices, require, spans, with_optional};
use super::{Accumulate, Definition, Effect, Join, Split, Sum, Tape, Typing, Zero, settings, text};
use crate::{DType, Real, Rows, Type};

settings! {
    /// `(logits, [a value for each expert]) -> (weights, choices, probabilities)`: the `k` likeliest experts.
    ///
    /// Choices descend in the total order of floats, and a tie goes to the lower expert.
    pub struct RouterTopK {
        pub k: usize,
        pub scoring: Scoring,
        /// Scales a token's weights to a sum of 1.
        pub renormalize: bool,
        /// Whether the probabilities count in the balancing loss.
        pub balanced: bool,
        pub groups: Option<ExpertGroups>,
    }

    /// Limits a token's choice to its best groups, which are equal runs of the experts.
    ///
    /// A softmax ranks a group by its largest logit, and a sigmoid by the sum of its two largest biased probabilities.
    /// A tie goes to the lower group.
    pub struct ExpertGroups {
        pub count: usize,
        pub kept: usize,
    }

    /// How a router's logits become probabilities.
    pub enum Scoring {
        /// Experts are chosen by their logits.
        Softmax,
        /// The same, with a gain for each expert that multiplies its weight last.
        ScaledSoftmax,
        /// Experts are chosen by their probability plus their bias, which has no other effect. A NaN comes first.
        Sigmoid {
            /// Added to the sum that renormalizing divides by.
            eps: Real,
        },
    }

    /// `(dweights, choices, probabilities, [gains], [stats_grad]) -> (dlogits, [each token's share of dgains])`.
    ///
    /// `stats_grad` is the gradient of every token's probabilities.
    pub struct RouterTopKGrad(pub RouterTopK);

    /// `(choices) -> (routes, spans)`: a stable sort of the pairs by expert.
    ///
    /// Row `i` of `routes` holds the routed row of pair `i`, then the pair of routed row `i`. Expert `e` has the routed
    /// rows `spans[e]..spans[e + 1]`.
    pub struct SortRoutes {
        pub experts: usize,
    }

    /// `(x, routes, [weights]) -> rows`: each routed row is its token's, times its pair's weight.
    pub struct Dispatch {
        pub k: usize,
        pub weighted: bool,
    }

    /// `(rows, routes, [weights]) -> x`: the transpose of [`Dispatch`]. A token's rows add up in the order of its choices.
    pub struct Combine {
        pub k: usize,
        pub weighted: bool,
    }

    /// `(dy, rows, routes) -> dweights`.
    pub struct CombineWeightGrad {
        pub k: usize,
    }

    /// `(keys, routes) -> keys`: the dropout key of each routed row, which is [`RoutedKeys::key`].
    pub struct RoutedKeys {
        pub k: usize,
    }

    /// `(stats, probabilities, spans) -> stats`. Its first half counts each expert's rows, and its second half sums
    /// each expert's probabilities, over all the layers of a pass.
    pub struct RouterStats;

    /// `(loss, stats) -> (loss + Σ slopes · summed probabilities, slopes)`. Only the first of the totals changes.
    ///
    /// This is the Switch Transformer's loss, pooled over the layers as `transformers` does. With `n` for the tokens of
    /// all layers, an expert's slope is `weight · share · experts · count / n²`. The pass's `share` of its step is
    /// `loss_weight · scored`.
    pub struct BalanceLoss {
        pub k: usize,
        pub weight: Real,
    }
}

const fn weighted(weighted: bool) -> &'static str {
    if weighted { "<weighted>" } else { "" }
}

text! {
    Scoring: |scoring| match scoring {
        Scoring::Softmax => "",
        Scoring::ScaledSoftmax => ", scaled",
        Scoring::Sigmoid { .. } => ", sigmoid",
    };
    RouterTopK: |op| {
        let groups = op.groups.map(|it| format!(", in {} of {} groups", it.kept, it.count)).unwrap_or_default();
        format!("router_top_k<{}{}{groups}{}>", op.k, op.scoring, if op.renormalize { ", renormalized" } else { "" })
    };
    RouterTopKGrad: |_| "router_top_k_grad";
    SortRoutes: |_| "sort_routes";
    Dispatch: |op| format!("dispatch{}", weighted(op.weighted));
    Combine: |op| format!("combine{}", weighted(op.weighted));
    CombineWeightGrad: |_| "combine_weight_grad";
    RoutedKeys: |_| "routed_keys";
    RouterStats: |_| "router_stats";
    BalanceLoss: |op| format!("balance_loss<{}>", op.weight);
}

impl RouterTopK {
    pub const MAX_EXPERTS: usize = 1024;
}

impl ExpertGroups {
    pub const MOST: usize = 32;

    /// Whether the experts fall into groups that can be ranked, and the kept ones hold `k` of them.
    pub fn fit(self, experts: usize, k: usize, scoring: Scoring) -> bool {
        (1..=Self::MOST).contains(&self.count)
            && (1..=self.count).contains(&self.kept)
            && experts.is_multiple_of(self.count)
            && experts / self.count >= scoring.ranked_in_group()
            && experts / self.count * self.kept >= k
    }
}

impl Scoring {
    /// How many of a group's best experts count toward its rank.
    pub const fn ranked_in_group(self) -> usize {
        if self.is_sigmoid() { 2 } else { 1 }
    }

    pub const fn is_sigmoid(self) -> bool {
        matches!(self, Self::Sigmoid { .. })
    }

    pub const fn has_gains(self) -> bool {
        matches!(self, Self::ScaledSoftmax)
    }

    pub const fn eps(self) -> f32 {
        if let Self::Sigmoid { eps } = self { eps.0 } else { 0.0 }
    }
}

impl RoutedKeys {
    /// `choice` is the pair's place among its token's, so the key does not depend on what else the pass holds.
    pub const fn key(token_key: u32, choice: u32) -> u32 {
        super::Dropout::mix(token_key.wrapping_add(choice))
    }
}

impl RouterStats {
    pub const fn ty(experts: usize) -> Type {
        Type::vector(DType::F32, experts.saturating_mul(2))
    }
}

const fn per_token(dtype: DType, cols: usize) -> Type {
    Type::new(dtype, Rows::Tokens, cols)
}

const fn routes(k: usize) -> Type {
    Type::new(DType::Route, Rows::Routed(k), 2)
}

fn check_counts(k: usize, experts: usize) -> Result<(), String> {
    require(experts <= RouterTopK::MAX_EXPERTS, "there are too many experts")?;
    require((1..=experts).contains(&k), "a token must choose from one to all of the experts")
}

fn check_routes(k: usize, found: Type) -> Result<(), String> {
    check_counts(k, RouterTopK::MAX_EXPERTS)?;
    expect("the routes", found, routes(k))
}

impl RouterTopK {
    fn results(self, logits: Type, per_expert: &[Type]) -> Typing {
        expect("the logits", logits, per_token(DType::F32, logits.cols))?;
        check_counts(self.k, logits.cols)?;
        require(self.groups.is_none_or(|it| it.fit(logits.cols, self.k, self.scoring)), "the groups do not fit")?;
        require(!(self.balanced && self.scoring.is_sigmoid()), "only a softmax is balanced")?;
        let wanted = Type::vector(DType::F32, logits.cols);
        per_expert.iter().try_for_each(|found| expect("the experts' values", *found, wanted))?;
        Ok(vec![per_token(DType::F32, self.k), per_token(DType::Route, self.k), logits])
    }
}

impl Definition for RouterTopK {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let ([logits], per_expert) = with_optional(inputs, self.scoring != Scoring::Softmax)?;
        self.results(logits, per_expert.as_slice())
    }

    fn keeps_f32(&self, _input: usize) -> bool {
        true
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let (weights, logits) = (tape.output(), tape.inputs()[0].ty);
        let choices = weights.sibling(1, weights.ty.with_dtype(DType::Route));
        let mut operands = vec![tape.grad_output(), choices, weights.sibling(2, logits)];
        operands.extend(self.scoring.has_gains().then(|| tape.inputs()[1]));
        operands.extend(self.balanced.then(|| tape.grad_of_output(2)));
        let gradients = tape.emit(RouterTopKGrad(*self).into(), &operands);
        tape.send(0, gradients);
        match self.scoring {
            Scoring::Softmax => {}
            Scoring::ScaledSoftmax => tape.accumulate(1, Accumulate, &[gradients.sibling(1, logits)]),
            Scoring::Sigmoid { .. } => tape.detach(1),
        }
        Some(())
    }
}

impl Definition for RouterTopKGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let (&[dweights, choices, probabilities], rest) = inputs.split_first_chunk().ok_or("has too few operands")?;
        let gains = usize::from(self.0.scoring.has_gains());
        require(rest.len() == gains + usize::from(self.0.balanced), "has the wrong number of operands")?;
        let results = self.0.results(probabilities, rest)?;
        expect("the weights' gradient", dweights, results[0])?;
        expect("the choices", choices, results[1])?;
        Ok(vec![probabilities; 1 + gains])
    }
}

impl Definition for SortRoutes {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [choices] = exactly(inputs)?;
        expect("the choices", choices, per_token(DType::Route, choices.cols))?;
        check_counts(choices.cols, self.experts)?;
        Ok(vec![routes(choices.cols), Type::vector(DType::Route, self.experts + 1)])
    }
}

fn move_rows(inputs: &[Type], k: usize, weighted: bool, [from, to]: [Rows; 2]) -> Typing {
    let ([x, routes], weights) = with_optional(inputs, weighted)?;
    expect("the operand", float("the operand", x)?, Type { rows: from, ..x })?;
    check_routes(k, routes)?;
    weights.map_or(Ok(()), |weights| expect("the weights", weights, per_token(DType::F32, k)))?;
    Ok(vec![Type { rows: to, ..x }])
}

impl Definition for Dispatch {
    fn infer(&self, inputs: &[Type]) -> Typing {
        move_rows(inputs, self.k, self.weighted, [Rows::Tokens, Rows::Routed(self.k)])
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        (!self.weighted).then_some(())?;
        tape.derive(0, Combine { k: self.k, weighted: false }, &[tape.grad_output(), tape.inputs()[1]]);
        Some(())
    }
}

impl Definition for Combine {
    fn infer(&self, inputs: &[Type]) -> Typing {
        move_rows(inputs, self.k, self.weighted, [Rows::Routed(self.k), Rows::Tokens])
    }

    fn keeps_f32(&self, input: usize) -> bool {
        input == 2
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let (Self { k, weighted }, dy, inputs) = (*self, tape.grad_output(), tape.inputs());
        if weighted {
            tape.derive(2, CombineWeightGrad { k }, &[dy, inputs[0], inputs[1]]);
        }
        tape.derive(0, Dispatch { k, weighted }, &[&[dy], &inputs[1..]].concat());
        Some(())
    }
}

impl Definition for CombineWeightGrad {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [dy, rows, routes] = exactly(inputs)?;
        expect("dy", dy, Combine { k: self.k, weighted: false }.infer(&[rows, routes])?[0])?;
        Ok(vec![per_token(DType::F32, self.k)])
    }
}

impl Definition for RoutedKeys {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [keys, routes] = exactly(inputs)?;
        expect("the dropout keys", keys, indices(Rows::Tokens))?;
        check_routes(self.k, routes)?;
        Ok(vec![Type { cols: 1, ..routes }])
    }
}

impl Definition for RouterStats {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [router_stats, probabilities, table] = exactly(inputs)?;
        let experts = spans(table)?;
        expect("the probabilities", probabilities, per_token(DType::F32, experts))?;
        expect("the statistics", router_stats, Self::ty(experts))?;
        Ok(vec![router_stats])
    }

    fn effect(&self, _output: usize) -> Effect {
        Effect::Add(0, Sum::Statistics)
    }

    fn keeps_f32(&self, _input: usize) -> bool {
        true
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let (dy, experts) = (tape.grad_output(), tape.inputs()[1].ty.cols);
        let halves = tape.emit(Split { widths: vec![experts; 2] }.into(), &[dy]);
        tape.send(0, dy);
        tape.send(1, halves.sibling(1, halves.ty));
        Some(())
    }
}

impl Definition for BalanceLoss {
    fn infer(&self, inputs: &[Type]) -> Typing {
        let [loss, router_stats] = exactly(inputs)?;
        let experts = router_stats.cols / 2;
        expect("the totals", loss, super::RankLoss::TOTALS)?;
        expect("the statistics", router_stats, RouterStats::ty(experts))?;
        check_counts(self.k, experts)?;
        Ok(vec![loss, Type::vector(DType::F32, experts)])
    }

    fn effect(&self, output: usize) -> Effect {
        if output == 0 { Effect::Add(0, Sum::Loss { statistics: Some(1) }) } else { Effect::Write }
    }

    fn keeps_f32(&self, _input: usize) -> bool {
        true
    }

    fn gradient(&self, tape: &mut dyn Tape) -> Option<()> {
        let half = Type::vector(DType::F32, tape.inputs()[1].ty.cols / 2);
        let halves = [tape.emit(Zero(half).into(), &[]), tape.output().sibling(1, half)];
        tape.derive(1, Join(Split { widths: vec![half.cols; 2] }), &halves);
        Some(())
    }
}
