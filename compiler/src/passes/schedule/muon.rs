//! Muon's work on a group before its masters move: from the gradients to the steps, which take their place.
//!
//! Orthogonalizing takes a whole matrix. So the shards' directions are gathered, each matrix is given to one rank, and
//! the steps are scattered as gradients are. The other ranks add zeros, so the result does not depend on their number.

use std::cmp::Reverse;

use ftc_ir::formula::optimizer::Optimizer;
use ftc_ir::graph::Form;
use ftc_ir::plan::{Call, Command, Group, Place, State, Transfer};
use ftc_ir::{DType, Type};

use super::Scheduler;
use crate::passes::muon;
use crate::passes::update::Shard;

impl Scheduler<'_> {
    pub(super) fn orthogonalize(&mut self, (group, state): (&Group, &State), matrices: &[usize], momentum: Optimizer) {
        let (shards, len) = (self.layout.placement.shards(), self.vector(state.masters).cols);
        let dtype = muon::dtype(self.compiled.settings.compute);
        let name = |part: &str| format!("{}.{part}", group.name);
        let wide = self.transit(name("direction"), DType::F32, len);
        self.zero(wide);
        let mut direction = if dtype == DType::F32 { wide } else { self.transit(name("rounded"), dtype, len) };
        let shard = Shard { len, working: (direction != wide).then_some(dtype) };
        let update = || shard.update(momentum, state.moment_format, 0);
        self.call_on_shard("momentum", shard, update, (group, &State { masters: wide, ..state.clone() }), direction);

        let mut steps = state.gradients;
        if shards > 1 {
            let whole = self.transit(name("directions"), dtype, group.len);
            let gathered = self.start(Transfer::AllGather { shard: direction, whole }, None);
            (direction, steps) = (whole, self.transit(name("steps"), DType::F32, group.len));
            self.zero(steps);
            self.wait([gathered]);
        }
        let tensors = &self.compiled.lowered.inventory.tensors;
        let work = |tensor: usize| tensors[tensor].elements() * tensors[tensor].shape[0].min(tensors[tensor].shape[1]);
        let (mut matrices, mut loads) = (matrices.to_vec(), vec![0; shards]);
        matrices.sort_by_key(|tensor| Reverse(work(*tensor)));
        for tensor in matrices {
            let idlest = (0..shards).min_by_key(|shard| loads[*shard]).unwrap_or(0);
            loads[idlest] += work(tensor);
            let (shape, start) = (&tensors[tensor].shape, self.layout.member(tensor, Form::Master).start);
            let ty = Type::matrix(dtype, shape[0], shape[1]);
            let bind = |slot| match slot {
                muon::DIRECTION => Place(direction, start * dtype.size()),
                _ => Place(steps, start * DType::F32.size()),
            };
            let call = self.call_of(
                &format!("orthogonalize{shape:?}"),
                || muon::orthogonalize(ty),
                &tensors[tensor].name,
                bind,
            );
            self.commands.push(Command::Call(Call { shard: (shards > 1).then_some(idlest), ..call }));
        }
        if shards > 1 {
            let scattered = self.start(Transfer::ReduceScatter { whole: steps, shard: state.gradients }, None);
            self.wait([scattered]);
        }
    }
}
