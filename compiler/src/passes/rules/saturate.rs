//! Runs `egg` with rules written as plain functions, to saturation and with no dependence on time.

use std::sync::Arc;
use std::time::Duration;

use egg::{
    Analysis, Applier, EGraph, Id, Language, PatternAst, Rewrite, Runner, SearchMatches, Searcher, SimpleScheduler,
    StopReason, Subst, Symbol, Var,
};
use ftc_ir::{Diagnostic, Result};

/// A directional rule: it looks at one node, and may propose what that node equals.
pub(crate) trait Directed<L: Language, N: Analysis<L>>: Send + Sync + 'static {
    type Proposal;

    fn name(&self) -> &'static str;

    fn propose(&self, egraph: &EGraph<L, N>, node: &L) -> Option<Self::Proposal>;

    /// Returns whether the e-graph learned anything.
    fn adopt(&self, egraph: &mut EGraph<L, N>, class: Id, proposal: Self::Proposal) -> bool;
}

struct Adapter<R>(Arc<R>);

impl<L: Language, N: Analysis<L>, R: Directed<L, N>> Searcher<L, N> for Adapter<R> {
    fn search_eclass_with_limit(&self, egraph: &EGraph<L, N>, eclass: Id, _: usize) -> Option<SearchMatches<'_, L>> {
        let fires = egraph[eclass].iter().any(|node| self.0.propose(egraph, node).is_some());
        fires.then(|| SearchMatches { eclass, substs: vec![Subst::default()], ast: None })
    }

    fn vars(&self) -> Vec<Var> {
        Vec::new()
    }
}

impl<L: Language, N: Analysis<L>, R: Directed<L, N>> Applier<L, N> for Adapter<R> {
    fn apply_one(
        &self,
        egraph: &mut EGraph<L, N>,
        class: Id,
        _: &Subst,
        _: Option<&PatternAst<L>>,
        _: Symbol,
    ) -> Vec<Id> {
        let proposals: Vec<_> = egraph[class].iter().filter_map(|node| self.0.propose(egraph, node)).collect();
        proposals.into_iter().filter_map(|proposal| self.0.adopt(egraph, class, proposal).then_some(class)).collect()
    }
}

pub(crate) fn saturate<L, N, R>(egraph: EGraph<L, N>, rules: impl IntoIterator<Item = R>) -> Result<EGraph<L, N>>
where
    L: Language,
    N: Analysis<L> + Clone,
    R: Directed<L, N>,
{
    let rewrite = |rule: Arc<R>| Rewrite::new(rule.name(), Adapter(Arc::clone(&rule)), Adapter(rule));
    let rewrites =
        rules.into_iter().map(Arc::new).map(rewrite).collect::<Result<Vec<_>, _>>().map_err(Diagnostic::bug)?;
    // egg's default limits would end a run quietly, and sooner on a slower machine.
    let runner = Runner::<L, N>::new(egraph.analysis.clone())
        .with_egraph(egraph)
        .with_scheduler(SimpleScheduler)
        .with_time_limit(Duration::MAX)
        .with_iter_limit(1000)
        .with_node_limit(1_000_000)
        .run(&rewrites);
    match runner.stop_reason {
        Some(StopReason::Saturated) => Ok(runner.egraph),
        reason => Err(Diagnostic::bug(format!("the rewrite rules did not saturate: {reason:?}"))),
    }
}
