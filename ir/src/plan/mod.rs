//! The plan: everything that a run does, and every byte that it uses, settled ahead of time.
//!
//! All ranks run the same plan. They differ only in their records and in which shard of each sharded group they hold.

mod body;
mod code;
mod file;
mod memory;
mod target;
mod weights;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

pub use body::{Access, Body, BodyId, Execution, Home, Instruction, Operand, Variable};
pub use code::{Call, Command, Place, Program, Programs, Scope, Stream, Transfer};
pub use file::{FORMAT_VERSION, PlanFile};
pub use memory::{Buffer, BufferId, BufferKind, Memory, Space, host};
pub use target::{Device, Strategy, Target};
pub use weights::{Group, GroupId, Member, Origin, Parameter, Role, State, Storage, StoredAs, Unit};

use crate::Diagnostic;
use crate::job::{Adapter, Data, Model, Output, Training};
use crate::op::{Attention, Op};
pub use crate::port::Port;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The spec's folder, relative to the plan file's. Every other path starts there.
    pub root: String,
    /// The spec's text without its comments, for the model card and for compiling it for another target.
    pub spec: String,
    /// The file in `root` that it was read from, if any.
    pub spec_file: Option<SpecFile>,
    /// Whether it was compiled again from a plan of an earlier version, which may have made other tokens of the data.
    pub migrated: bool,
    pub model: Model,
    /// `None` when the whole model trains.
    pub adapter: Option<Adapter>,
    pub data: Data,
    pub training: Training,
    pub output: Output,
    pub target: Target,

    /// In the model's order, which does not depend on the target.
    pub parameters: Vec<Parameter>,
    pub units: Vec<Unit>,
    pub groups: Vec<Group>,

    pub memory: Memory,
    pub buffers: Vec<Buffer>,
    /// The buffers through which the host talks to the programs. Each port stands once.
    pub ports: Vec<(Port, BufferId)>,
    pub bodies: Vec<Body>,
    pub programs: Programs,

    pub explanation: Explanation,
}

/// What a spec's file said when the plan was compiled, before any setting was overridden.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SpecFile {
    pub name: String,
    /// A fingerprint of the value of each field that it sets.
    pub fields: BTreeMap<String, String>,
}

/// What the compiler has to say of a plan. Nothing here affects a run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Explanation {
    pub decisions: Vec<Decision>,
    /// Each rule that shaped the plan, with what it does.
    pub rules: Vec<(String, String)>,
    pub warnings: Vec<Diagnostic>,
    /// Bytes that one rank sends to others in a step.
    pub traffic_per_step: usize,
    /// Bytes that one rank copies between host and device in a step.
    pub copies_per_step: usize,
    /// From the cost model, for full passes.
    pub estimated_step_seconds: f64,
    pub rates: Rates,
    /// The lowest peak of any choice that the spec leaves to the compiler; 0 if it is not known.
    pub least_peak: usize,
}

/// What the cost model takes one rank to sustain, per second.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    /// Whose they are, such as `the H100`.
    pub hardware: String,
    /// Of large plain products.
    pub flops: f64,
    /// The shares of that which other kernels reach: attention, products that a GPU's library cannot take, such as the
    /// experts', and linear attention.
    pub attention: f64,
    pub own_products: f64,
    pub recurrence: f64,
    /// In a pass. Attention's work is quadratic only within each.
    pub sequences: usize,
    pub memory: f64,
    /// Whether an op's arithmetic hides its memory traffic. A CPU's core does its own packing, so there they add up.
    pub overlaps: bool,
    /// To the other ranks of its node.
    pub link: f64,
    /// To other nodes.
    pub network: f64,
    pub host: f64,
    /// Seconds to start an op, and to start a transfer.
    pub launch: f64,
    pub latency: f64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Decision {
    pub subject: String,
    pub choice: String,
    pub reason: String,
}

impl Plan {
    /// `None` only in a plan that the verifier rejects.
    pub fn port(&self, port: Port) -> Option<BufferId> {
        self.ports.iter().find(|(known, _)| *known == port).map(|(_, buffer)| *buffer)
    }

    /// Whether a group's weights rest in the host arena.
    pub fn offloads(&self, group: &Group) -> bool {
        self.buffers.get(group.weights.0).is_some_and(|buffer| buffer.space == Space::Host)
    }

    /// What rests in the host arena, in words.
    pub fn offloaded(&self) -> Vec<&'static str> {
        let is_table = |id| self.groups.iter().any(|group| group.role == Role::Tables && group.weights.0 == id);
        let name = |(id, buffer): (usize, &Buffer)| match buffer.kind {
            BufferKind::Activations => "activations",
            BufferKind::Masters | BufferKind::Moments => "optimizer state",
            _ if is_table(id) => "embeddings",
            _ => "weights",
        };
        let on_host = self.buffers.iter().enumerate().filter(|(_, buffer)| buffer.space == Space::Host);
        BTreeSet::from_iter(on_host.map(name)).into_iter().collect()
    }

    /// Whether it is more than a plan to generate with, which has only `prepare` and `decode`.
    pub fn trains(&self) -> bool {
        self.groups.iter().any(|group| group.state.is_some())
    }

    /// Whether a record's responses follow one copy of their prompt, or SFT's records one copy of their common prefix.
    pub fn shares_prompts(&self) -> bool {
        let mut all = self.bodies.iter().flat_map(|body| &body.instructions);
        all.any(|instruction| matches!(instruction.op, Op::Attention(Attention { gaps: true, .. })))
    }

    /// The places that `decode` has in each cache that `grows`, or in each other one. The plan must be one that verifies.
    pub fn cache_places(&self, grows: bool) -> Option<usize> {
        let all = self.bodies.iter().flat_map(|body| body.instructions.iter().map(move |it| (body, it)));
        let room = |(body, Instruction { op, inputs, .. }): (&Body, &Instruction)| match op {
            Op::Cached(op) if op.grows() == grows => {
                Some(op.room(&Vec::from_iter(inputs.iter().map(|input| body.variables[*input].ty))))
            }
            _ => None,
        };
        all.filter_map(room).min()
    }

    /// The tokens of one sequence that `decode` can read, over all its runs.
    pub fn reply_room(&self) -> usize {
        self.cache_places(true).unwrap_or(usize::MAX).min(self.data.recipe.positions(self.data.facts.as_ref()))
    }

    /// Optimizer steps, if they are known without the data.
    pub fn steps(&self) -> Option<usize> {
        match (&self.data.facts, self.training.duration) {
            (Some(facts), _) => Some(self.training.steps(self.target.ranks, facts.train.sequences)),
            (None, crate::job::Duration::Steps(steps)) => Some(steps),
            (None, crate::job::Duration::Epochs(_)) => None,
        }
    }

    /// The parameters as files hold them, with each expert by itself.
    pub fn tensors(&self) -> Vec<Parameter> {
        self.parameters.iter().flat_map(Parameter::unstacked).collect()
    }

    /// Whether the module has a LoRA.
    pub fn adapts(&self, module: &str) -> bool {
        let factors = [Adapter::FACTORS[0], Adapter::EMBEDDING_FACTORS[0]].map(|factor| format!("{module}.{factor}"));
        self.parameters.iter().any(|parameter| factors.contains(&parameter.name))
    }

    /// The base model's parameters, tied ones once.
    pub fn base_parameters(&self) -> usize {
        let loaded = self.parameters.iter().filter(|parameter| parameter.origin == Origin::Checkpoint);
        loaded.map(Parameter::plain_elements).sum()
    }

    pub fn trainable_parameters(&self) -> usize {
        self.parameters.iter().filter(|parameter| parameter.trainable).map(Parameter::elements).sum()
    }

    /// The most memory that a rank takes on its device. On a CPU the host arena is the same memory, and counts.
    pub fn peak_bytes_per_rank(&self) -> usize {
        self.memory.peak(&self.target.device)
    }

    /// The host arenas and reserves of one node's ranks.
    pub fn host_bytes_per_node(&self) -> usize {
        self.memory.on_host().saturating_mul(self.target.ranks_per_node())
    }
}
