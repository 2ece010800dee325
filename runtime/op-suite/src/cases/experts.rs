//! Routing, and the balancing loss.

use ftc_ir::op::{
    BalanceLoss, Combine, CombineWeightGrad, Dispatch, ExpertGroups, Op, RoutedKeys, RouterStats, RouterTopK,
    RouterTopKGrad, Scoring, SortRoutes,
};
use ftc_ir::plan::Port;
use ftc_ir::{DType, DType::F32, Rows, Type};

use crate::case::{Case, Operands, per_token, share_of};
use crate::scope::{Scope, Sizes};
use crate::tolerance::{softmax, sum};

/// `(tokens, experts, k, columns)`.
const MIXTURES: Sizes<(usize, usize, usize, usize)> = Sizes {
    quick: &[(71, 5, 2, 64)],
    more: &[
        (0, 4, 2, 8),
        (1, 1, 1, 1),
        (7, 2, 2, 17),
        (3, 8, 1, 64),
        (37, 5, 3, 40),
        (9, 67, 35, 16),
        (263, 16, 2, 5),
        (19, 128, 8, 259),
    ],
};

/// `(tokens, experts, k, groups, groups kept)`.
const GROUPINGS: Sizes<(usize, usize, usize, usize, usize)> = Sizes {
    quick: &[(41, 12, 3, 4, 2)],
    more: &[(0, 4, 1, 2, 1), (23, 6, 2, 3, 1), (7, 6, 3, 2, 2), (11, 256, 8, 8, 4), (9, 96, 40, 32, 31)],
};

/// The routing of a pass: the cases that choose its experts and sort its pairs.
#[derive(Clone)]
pub struct Routing {
    pub k: usize,
    pub router_top_k: Case,
    sort: Case,
}

impl Routing {
    /// Logits often tie, the first expert is a favourite, and the second is idle if it can be.
    pub fn new(tokens: usize, experts: usize, k: usize) -> Self {
        let bias = |i: usize| [1.0, -6.0].get(i % experts).copied().unwrap_or(0.0);
        let logits = Operands::tokens(tokens)
            .floats(per_token(F32, experts), |i, random| (4.0 * random.bell()).round() / 4.0 + bias(i));
        let router_top_k =
            logits.to(RouterTopK { k, scoring: Scoring::Softmax, renormalize: false, balanced: false, groups: None });
        let sort = router_top_k.sequel().result_of(&router_top_k, 1).to(SortRoutes { experts });
        Self { k, router_top_k, sort }
    }

    pub fn rows(&self, dtype: DType, cols: usize) -> Type {
        Type::new(dtype, Rows::Routed(self.k), cols)
    }

    pub fn routes(&self, operands: Operands) -> Operands {
        operands.result_of(&self.sort, 0)
    }

    pub fn spans(&self, operands: Operands) -> Operands {
        operands.result_of(&self.sort, 1)
    }

    pub fn keys(&self) -> Case {
        self.routes(self.sort.sequel().keys_if(true)).to(RoutedKeys { k: self.k })
    }

    /// The operands of a dispatch or combine of `x`.
    pub fn moving(&self, x: Type, weighted: bool) -> Operands {
        let operands = self.routes(self.sort.sequel().unit(x));
        if weighted { operands.spread(per_token(F32, self.k), share_of(self.k)) } else { operands }
    }
}

/// Each mixture, with each of two settings.
fn both_ways(scope: Scope, case: impl Fn(&Routing, usize, bool) -> Case) -> Vec<Case> {
    let cases = MIXTURES.of(scope).flat_map(|(tokens, experts, k, cols)| {
        let routing = Routing::new(tokens, experts, k);
        [false, true].map(|setting| case(&routing, cols, setting))
    });
    cases.collect()
}

fn each(scope: Scope, case: impl Fn(Routing, usize) -> Case) -> Vec<Case> {
    MIXTURES.of(scope).map(|(tokens, experts, k, cols)| case(Routing::new(tokens, experts, k), cols)).collect()
}

/// The `eps` is large enough to show where it is added.
pub fn scorings() -> [Scoring; 3] {
    [Scoring::Softmax, Scoring::ScaledSoftmax, Scoring::Sigmoid { eps: 0.1.into() }]
}

/// `logits` with whatever else `op` takes. The biases are large enough to change the choices.
pub fn choice(logits: Operands, experts: usize, op: RouterTopK) -> Case {
    logits.unit_if(op.scoring != Scoring::Softmax, Type::vector(F32, experts)).to(op)
}

pub fn router_top_k(_: DType, scope: Scope) -> Vec<Case> {
    let cases = scorings().into_iter().flat_map(|scoring| {
        both_ways(scope, |&Routing { k, router_top_k: ref plain, .. }, _, renormalize| {
            let op = RouterTopK { k, scoring, renormalize, balanced: false, groups: None };
            choice(plain.sequel().all_of(plain), plain.types[0].cols, op)
        })
    });
    let grouped = GROUPINGS.of(scope).flat_map(|(tokens, experts, k, count, kept)| {
        let (plain, groups) = (Routing::new(tokens, experts, k).router_top_k, Some(ExpertGroups { count, kept }));
        scorings().map(|scoring| {
            let op = RouterTopK { k, scoring, renormalize: scoring.is_sigmoid(), balanced: false, groups };
            choice(plain.sequel().all_of(&plain), experts, op)
        })
    });
    cases.chain(grouped).collect()
}

pub fn gradient_of_choice(forward: &Case, op: RouterTopK) -> Case {
    let operands = forward.sequel().unit(per_token(F32, op.k)).result_of(forward, 1).result_of(forward, 2);
    let operands = if op.scoring.has_gains() { operands.one_of(forward, 1) } else { operands };
    operands.unit_if(op.balanced, Type::vector(F32, forward.types[0].cols)).to(RouterTopKGrad(op))
}

/// All is f32, so the activations' type is free to stand for a setting.
pub fn router_top_k_grad(dtype: DType, scope: Scope) -> Vec<Case> {
    let gradient = |forward: Case| {
        let Op::RouterTopK(op) = forward.op else { panic!("{forward} chooses no experts") };
        gradient_of_choice(&forward, RouterTopK { balanced: dtype == F32 && !op.scoring.is_sigmoid(), ..op })
    };
    router_top_k(dtype, scope).into_iter().map(gradient).collect()
}

pub fn sort(_: DType, scope: Scope) -> Vec<Case> {
    each(scope, |routing, _| routing.sort)
}

pub fn dispatch(dtype: DType, scope: Scope) -> Vec<Case> {
    both_ways(scope, |routing, cols, weighted| {
        routing.moving(per_token(dtype, cols), weighted).to(Dispatch { k: routing.k, weighted })
    })
}

pub fn combine(dtype: DType, scope: Scope) -> Vec<Case> {
    both_ways(scope, |routing, cols, weighted| {
        routing.moving(routing.rows(dtype, cols), weighted).to(Combine { k: routing.k, weighted })
    })
}

pub fn combine_weight_grad(dtype: DType, scope: Scope) -> Vec<Case> {
    each(scope, |routing, cols| {
        let operands =
            routing.sort.sequel().spread(per_token(dtype, cols), share_of(cols)).unit(routing.rows(dtype, cols));
        routing.routes(operands).to(CombineWeightGrad { k: routing.k })
    })
}

pub fn keys(_: DType, scope: Scope) -> Vec<Case> {
    each(scope, |routing, _| routing.keys())
}

fn tally_of(routing: &Routing) -> Case {
    let start = routing.sort.sequel().floats(RouterStats::ty(routing.router_top_k.types[0].cols), |_, _| 0.0);
    routing.spans(start.result_of(&routing.router_top_k, 2)).to(RouterStats)
}

pub fn router_stats(_: DType, scope: Scope) -> Vec<Case> {
    each(scope, |routing, _| tally_of(&routing).edited(0, |start| start.fill(2.0)))
}

pub fn balance_loss(_: DType, scope: Scope) -> Vec<Case> {
    each(scope, |routing, _| {
        let router_stats = tally_of(&routing);
        router_stats
            .sequel()
            .unit(Port::Loss.ty(0))
            .result_of(&router_stats, 0)
            .to(BalanceLoss { k: routing.k, weight: 0.3.into() })
    })
}

pub fn router_top_k_noise(case: &Case, _: usize) -> Option<f64> {
    Some(softmax(case, 1, case.types[0].cols))
}

pub fn router_top_k_grad_noise(case: &Case, _: usize) -> Option<f64> {
    Some(2.0 * sum(case.types[2].cols))
}

pub fn combine_noise(case: &Case, _: usize) -> Option<f64> {
    let Op::Combine(op) = case.op else { panic!("{case} does not combine") };
    Some(sum(op.k))
}

/// For a table of choices: the number of experts.
pub fn no_such_expert(case: &Case, _table: usize) -> (usize, usize) {
    (if let Op::SortRoutes(op) = case.op { op.experts } else { case.inputs[2].cols() }, 1)
}

/// A route's two entries are spoiled together, as an op follows only one.
pub fn no_such_route(case: &Case, table: usize) -> (usize, usize) {
    (case.inputs[table].rows(), 2)
}
