//! The work between the passes, as graphs over one rank's shard of a trainable group, which is their parameter 0.

use ftc_ir::formula::optimizer::Optimizer;
use ftc_ir::graph::{External, Form, Graph, Note, Value};
use ftc_ir::op::{Cast, MomentFormat, SquareSum, Update, Zero};
use ftc_ir::plan::Port;
use ftc_ir::{DType, Type};

use super::{BlockGraph, Root};

/// What updates the trainable weights.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Optimizers {
    pub usual: Optimizer,
    pub moments: MomentFormat,
    /// Muon's two halves, which then take the layers' matrices.
    pub muon: Option<[Optimizer; 2]>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Shard {
    pub len: usize,
    /// The type of the working copy, unless the masters serve as the weights.
    pub working: Option<DType>,
}

impl Shard {
    fn input(self, graph: &mut Graph, form: Form, name: &str) -> Value {
        graph.input(External::Parameter(0, form), Type::vector(DType::F32, self.len), Note::named(name))
    }

    fn working_copy(self, graph: &mut Graph, masters: Value) -> Option<Root> {
        let cast = |dtype| (External::Parameter(0, Form::Dense), graph.emit("working", Cast(dtype), &[masters]));
        self.working.map(cast)
    }

    pub fn prepare(self) -> BlockGraph {
        let mut graph = Graph::default();
        let masters = self.input(&mut graph, Form::Master, "masters");
        let gradients = (External::Parameter(0, Form::Gradient), graph.emit("gradients", Zero(masters.ty), &[]));
        let roots = self.working_copy(&mut graph, masters).into_iter().chain([gradients]).collect();
        BlockGraph { graph, roots }
    }

    /// Adds the shard's part to the square of the gradient norm.
    pub fn square_sum(self) -> BlockGraph {
        let (mut graph, norm) = (Graph::default(), External::Port(Port::SquaredNorm));
        let sum = graph.input(norm, Port::SquaredNorm.ty(0), Note::named("sum"));
        let gradients = self.input(&mut graph, Form::Gradient, "gradients");
        let roots = vec![(norm, graph.emit("sum", SquareSum, &[sum, gradients]))];
        BlockGraph { graph, roots }
    }

    pub fn update(self, optimizer: Optimizer, format: MomentFormat, decay_end: usize) -> BlockGraph {
        let moments = optimizer.moments().iter().enumerate().map(|(number, name)| (Form::Moment(number), *name));
        let state =
            Vec::from_iter([(Form::Master, "masters"), (Form::Gradient, "gradients")].into_iter().chain(moments));
        let mut graph = Graph::default();
        let operands = Vec::from_iter(state.iter().map(|(form, name)| match form {
            Form::Moment(_) => graph.input(External::Parameter(0, *form), format.ty(self.len), Note::named(name)),
            _ => self.input(&mut graph, *form, name),
        }));
        let masters = graph.emit("masters", Update { optimizer, decay_end, working: None, moments: format }, &operands);
        let forms = state.iter().map(|(form, _)| External::Parameter(0, *form));
        let mut roots = Vec::from_iter(forms.zip(graph.results(masters.node)));
        roots.extend(self.working_copy(&mut graph, masters));
        BlockGraph { graph, roots }
    }
}

/// Clears a sum that belongs to no group.
pub(crate) fn zero(ty: Type) -> BlockGraph {
    let mut graph = Graph::default();
    let roots = vec![(External::Named("sum"), graph.emit("sum", Zero(ty), &[]))];
    BlockGraph { graph, roots }
}
