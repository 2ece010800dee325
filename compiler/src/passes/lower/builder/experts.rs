//! Routing. Between dispatch and combine, a linear layer is a stack with a matrix for each expert.

use ftc_ir::formula::Formula;
use ftc_ir::graph::{External, Name, Note, Value};
use ftc_ir::op::{self, Layout, Product};
use ftc_ir::plan::Port;
use ftc_ir::{DType, Rows, Type};

use super::BlockBuilder;
use crate::model::{Builder, Expert, Router};
use crate::passes::lower::Purpose;

const ROUTER_STATS: Name = "router_stats";

/// The tables of the experts that are being built.
#[derive(Clone, Copy)]
pub(super) struct Routing {
    experts: usize,
    spans: Value,
    k: usize,
    routes: Value,
}

impl BlockBuilder<'_> {
    pub(super) fn through_experts(&mut self, router: Router, scores: &[Value], x: Value, expert: Expert) -> Value {
        let Router { experts, k, scoring, renormalize, groups, .. } = router;
        let balance = self.policy.spec.model.router_loss.unwrap_or(router.balance) as f32;
        let balanced = self.purpose == Purpose::Train && balance > 0.0 && !scoring.is_sigmoid();
        let [weights, choices, probabilities] = self.graph.emit_all(
            ["weights", "choices", "probabilities"],
            op::RouterTopK { k, scoring, renormalize, balanced, groups },
            scores,
        );
        let [routes, spans] = self.graph.emit_all(["routes", "spans"], op::SortRoutes { experts }, &[choices]);
        if balanced {
            let operands = [self.router_stats(experts), probabilities, spans];
            let stats = self.graph.emit(ROUTER_STATS, op::RouterStats, &operands);
            self.output(ROUTER_STATS, stats);
            self.inventory.balance = Some((op::BalanceLoss { k, weight: balance.into() }, experts));
        }

        let rows = self.graph.emit("dispatched", op::Dispatch { k, weighted: false }, &[x, routes]);
        self.routing = Some(Routing { experts, spans, k, routes });
        let rows = expert(self, rows);
        self.routing = None;
        self.graph.emit("combined", op::Combine { k, weighted: true }, &[rows, routes, weights])
    }

    /// What the routers so far have added up for the balancing loss.
    fn router_stats(&mut self, experts: usize) -> Value {
        let name = External::Named(ROUTER_STATS);
        let own = self.outputs.iter().find(|(root, _)| *root == name).map(|(_, stats)| *stats);
        own.unwrap_or_else(|| self.graph.input(name, op::RouterStats::ty(experts), Note::named(ROUTER_STATS)))
    }

    pub(super) fn with_balance_loss(&mut self, loss: Value) -> Value {
        let Some((op, experts)) = self.inventory.balance else { return loss };
        let operands = [loss, self.router_stats(experts)];
        self.graph.emit_all([Port::Loss.name(), "balance_slopes"], op, &operands)[0]
    }

    /// The product of `x` and a weight, with each row's own expert if the rows are routed.
    pub(super) fn product(&mut self, name: &str, layout: Layout, x: Value, weight: Value) -> Value {
        let spans = self.routing.map(|routing| routing.spans);
        let product = Product { grouped: spans.is_some(), ..Product::plain(layout) };
        self.graph.emit(name, product, &[spans.as_slice(), &[x, weight]].concat())
    }

    /// Routed rows each get their own expert's, as a product with a column of ones, which fuses into the layer's own.
    pub(super) fn bias_of_rows(&mut self, name: &str, bias: Value, rows: Rows) -> Value {
        if self.routing.is_none() {
            return bias;
        }
        let zeros = self.graph.emit("routed_zeros", op::Zero(Type::new(DType::F32, rows, 1)), &[]);
        let ones = self.graph.emit("routed_ones", Formula::new("plus_one", |[x]| [x + 1.0]), &[zeros]);
        self.product(&format!("{name}.biases"), Layout::Nn, ones, bias)
    }

    /// The shape of a matrix, or of the stack that it is among experts.
    pub(super) fn stacked(&self, shape: &[usize]) -> Vec<usize> {
        [self.routing.map(|routing| routing.experts).as_slice(), shape].concat()
    }

    /// The dropout key of each row.
    pub(super) fn dropout_keys(&mut self) -> Value {
        let keys = self.port(Port::DropoutKeys);
        let Some(Routing { k, routes, .. }) = self.routing else { return keys };
        self.graph.emit("routed_keys", op::RoutedKeys { k }, &[keys, routes])
    }
}
