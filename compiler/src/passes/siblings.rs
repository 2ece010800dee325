//! Merges products that read the same activation, such as Q, K and V, so that it is read and packed once.

use ftc_ir::graph::{Graph, NodeId, Source, Value};
use ftc_ir::op::{Layout, Op};

pub(crate) const RULE: (&str, &str) = ("merge-siblings", "products that read the same activation run as one op");

/// An op on its way to becoming an instruction.
#[derive(Clone, Debug)]
pub(crate) struct Step {
    pub op: Op,
    pub inputs: Vec<Value>,
    pub outputs: Vec<Value>,
    pub rules: Vec<&'static str>,
}

impl Step {
    pub fn of(graph: &Graph, node: NodeId) -> Option<Self> {
        let Source::Op(op) = &graph[node].source else { return None };
        let (inputs, outputs) = (graph.operands(node), graph.results(node).collect());
        Some(Self { op: op.clone(), inputs, outputs, rules: graph[node].note.rules.clone() })
    }

    /// What siblings have in common: the first term's layout, and its activation in the role of `x`.
    fn shared_input(&self) -> Option<(Layout, Value)> {
        let Op::MatMul(matmul) = &self.op else { return None };
        let term = matmul.split_operands(&self.inputs).next()?.terms().next()?;
        Some((term.term.layout, if term.term.layout == Layout::Tn { term.rhs[0] } else { *term.lhs }))
    }

    pub fn reads_from(&self, other: &Self) -> bool {
        self.inputs.iter().any(|input| other.outputs.contains(input))
    }

    fn absorb(&mut self, other: Self) {
        if let (Op::MatMul(own), Op::MatMul(theirs)) = (&mut self.op, other.op) {
            own.products.extend(theirs.products);
        }
        self.inputs.extend(other.inputs);
        self.outputs.extend(other.outputs);
        for rule in other.rules.into_iter().chain([RULE.0]) {
            if !self.rules.contains(&rule) {
                self.rules.push(rule);
            }
        }
    }
}

pub(crate) fn merge_siblings(steps: impl IntoIterator<Item = Step>) -> Vec<Step> {
    let mut merged: Vec<Step> = Vec::new();
    'steps: for step in steps {
        let kin = (0..merged.len())
            .filter(|at| step.shared_input().is_some() && merged[*at].shared_input() == step.shared_input());
        for at in kin.collect::<Vec<_>>() {
            if !merged[at..].iter().any(|earlier| step.reads_from(earlier)) {
                merged[at].absorb(step);
                continue 'steps;
            }
            if !merged[at + 1..].iter().chain([&step]).any(|later| later.reads_from(&merged[at])) {
                let mut sibling = merged.remove(at);
                sibling.absorb(step);
                merged.push(sibling);
                continue 'steps;
            }
        }
        merged.push(step);
    }
    merged
}
