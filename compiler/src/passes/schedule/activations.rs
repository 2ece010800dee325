//! The buffers that pass from one call to later ones: named values, their gradients, and what a block keeps.
//!
//! One that waits long for a backward call can rest on the host. It leaves during the next call, and comes back during
//! the call before the one that needs it.

use std::collections::{BTreeMap, VecDeque};

use ftc_ir::graph::External;
use ftc_ir::plan::{BufferId, BufferKind, Space, Transfer, Variable};
use ftc_ir::{DType, Rows, Type};

use super::Scheduler;
use super::pass::Visit;
use crate::passes::bodies::{Binding, Side};

/// Over fewer calls, a buffer would be back before it had gone.
const LEAST_ABSENCE: usize = 4;

struct Activation {
    name: String,
    dtype: Option<DType>,
    bytes: usize,
    /// Only a sum is read before any block has written it.
    is_sum: bool,
    last_use: usize,
    /// Where it is now.
    buffer: Option<BufferId>,
}

/// An activation's stay on the host.
struct Absence {
    activation: usize,
    /// The calls before and after it.
    between: [usize; 2],
    /// What the later call reads, each with its offset.
    tensors: Vec<(usize, Type)>,
}

#[derive(Default)]
pub(super) struct Activations {
    all: Vec<Activation>,
    /// For each slot that is one, in the order of the calls and of their slots.
    bound: VecDeque<usize>,
    absences: Vec<Absence>,
    /// The events of the copies that run beside the current call.
    copying: Vec<usize>,
}

/// Named values and their gradients, each with the block that writes it.
type Named = BTreeMap<(External, isize), usize>;

/// The activation that a block's slot for a named value or its gradient means, if it has been written.
fn find(named: &Named, external: External, side: Side, block: isize) -> Option<usize> {
    let found = match (side, external.is_gradient()) {
        (Side::Out, _) => named.get_key_value(&(external, block)),
        (Side::In, false) => named.range(..(external, block)).next_back(),
        (Side::In, true) => named.range((external, block + 1)..).next(),
    };
    found.filter(|((written, _), _)| *written == external).map(|(_, activation)| *activation)
}

impl Scheduler<'_> {
    /// Finds the activation behind each slot of these calls, of which the first `forward` are the forward pass.
    pub(super) fn activations(&self, visits: &[Visit], forward: usize) -> Activations {
        let (mut own, mut named, mut kept) = (Activations::default(), Named::new(), BTreeMap::new());
        for (at, visit) in visits.iter().enumerate() {
            let (block, body) = (&self.compiled.lowered.blocks[visit.block], &visit.routine.body);
            for (binding, &Variable { ty, .. }) in visit.routine.slots.iter().zip(&body.variables) {
                let mut add = |suffix: &str, dtype, bytes, is_sum| {
                    let name = format!("{}.{suffix}", block.label);
                    own.all.push(Activation { name, dtype, bytes, is_sum, last_use: at, buffer: None });
                    own.all.len() - 1
                };
                let (activation, offset) = match *binding {
                    Binding::Kept(offset) => {
                        (*kept.entry(visit.block).or_insert_with(|| add("kept", None, visit.kept_bytes, false)), offset)
                    }
                    Binding::External(external @ (External::Named(value) | External::GradOf(value)), side) => {
                        let (value, is_gradient) = (block.outer_name(value), external.is_gradient());
                        let external = if is_gradient { External::GradOf(value) } else { External::Named(value) };
                        let activation = find(&named, external, side, visit.block as isize).unwrap_or_else(|| {
                            let name = if is_gradient { format!("d.{value}") } else { value.to_owned() };
                            let new = add(&name, Some(ty.dtype), ty.bytes(body.capacity), side == Side::In);
                            named.insert((external, visit.block as isize - isize::from(side == Side::In)), new);
                            new
                        });
                        (activation, 0)
                    }
                    Binding::External(..) => continue,
                };
                own.bound.push_back(activation);
                let Activation { last_use, dtype, .. } = &mut own.all[activation];
                let before = std::mem::replace(last_use, at);
                // A named value of a fixed size is a small sum.
                let is_worth = dtype.is_none() || !matches!(ty.rows, Rows::Fixed(_));
                if visit.offloads && is_worth && before < forward && before + LEAST_ABSENCE <= at {
                    own.absences.push(Absence { activation, between: [before, at], tensors: Vec::new() });
                }
                let ending = own.absences.iter_mut().rev().take_while(|it| it.between[1] == at);
                ending.filter(|it| it.activation == activation).for_each(|it| it.tensors.push((offset, ty)));
            }
        }
        own
    }

    /// The buffer of the next slot that is an activation.
    pub(super) fn next_activation(&mut self, own: &mut Activations) -> BufferId {
        let next = own.bound.pop_front().expect("each such slot has been seen");
        let Activation { name, dtype, bytes, is_sum, buffer, .. } = &mut own.all[next];
        *buffer.get_or_insert_with(|| {
            let buffer = self.transient(name.clone(), BufferKind::Activations, *dtype, *bytes);
            if *is_sum {
                self.zero(buffer);
            }
            buffer
        })
    }

    /// Before call `at`: ends the copies that ran beside the last call, and starts those that run beside this one.
    pub(super) fn move_activations(&mut self, own: &mut Activations, at: usize) {
        self.wait(std::mem::take(&mut own.copying));
        for Absence { activation, between: [left, needed], tensors } in &own.absences {
            let (space, suffix) = match at {
                _ if at == left + 1 => (Space::Host, "offloaded"),
                _ if at + 1 == *needed => (Space::Device, "restored"),
                _ => continue,
            };
            let Activation { name, dtype, bytes, buffer, .. } = &mut own.all[*activation];
            let to = self.transient(format!("{name}.{suffix}"), BufferKind::Activations, *dtype, *bytes);
            self.buffers[to.0].space = space;
            let from = buffer.replace(to).expect("an earlier call has used it");
            for &(offset, ty) in tensors {
                own.copying.push(self.start(Transfer::CopyRows { from, to, offset, ty }, None));
            }
        }
    }
}
