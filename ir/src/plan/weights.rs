//! Where each parameter lives: units, their flat groups, and a tensor's place in a group.

use std::num::NonZeroUsize;

use serde::{Deserialize, Serialize};

use super::BufferId;
use crate::DType;
use crate::op::{MomentFormat, Part, Quantized};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Parameter {
    /// As `transformers` names it. An adapter's is the module's name and one of those in `job::Adapter`.
    /// The experts of a layer are one parameter, a *stack*, with [`Parameter::EVERY_EXPERT`] for their numbers.
    pub name: String,
    /// The other names of a tied weight.
    pub aliases: Vec<String>,
    pub stored_as: StoredAs,
    pub shape: Vec<usize>,
    pub origin: Origin,
    pub trainable: bool,
    pub storage: Storage,
}

impl Parameter {
    pub const EVERY_EXPERT: &str = "*";

    /// The number of experts, if it is a stack.
    pub fn experts(&self) -> Option<usize> {
        self.shape.first().copied().filter(|_| self.name.contains(Self::EVERY_EXPERT))
    }

    /// The tensors that stand for it in a file: itself, or each expert of a stack in its own part of the storage.
    pub fn unstacked(&self) -> impl Iterator<Item = Self> {
        (0..self.experts().unwrap_or(1)).map(|expert| {
            let Some(experts) = self.experts() else { return self.clone() };
            let skip = |member: Member, stride: usize| Member { start: member.start + expert * stride, ..member };
            let storage = match &self.storage {
                Storage::Dense(member) => Storage::Dense(skip(*member, self.elements() / experts)),
                Storage::Quantized { weight, parts } => {
                    let parts = parts.iter().zip(weight.scheme.parts());
                    let parts = parts.map(|(member, format)| skip(*member, weight.stride(format))).collect();
                    Storage::Quantized { weight: weight.one(), parts }
                }
            };
            let name = self.name.replace(Self::EVERY_EXPERT, &expert.to_string());
            Self { name, shape: self.shape[1..].to_vec(), storage, ..self.clone() }
        })
    }

    /// The modules that it is the weight of: several, if it is tied.
    pub fn modules(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.name).chain(&self.aliases).filter_map(|name| name.strip_suffix(".weight"))
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().fold(1, |product, size| product.saturating_mul(*size))
    }

    /// The elements that `transformers` would give it.
    pub fn plain_elements(&self) -> usize {
        match self.stored_as.grown_from.as_deref() {
            Some(&[_, cols]) => self.shape[0] * cols,
            _ => self.elements(),
        }
    }
}

/// How a parameter differs in a checkpoint of the whole model.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoredAs {
    /// Only a 4-bit weight can be.
    pub transposed: bool,
    /// Its shape in the base model, if it has a row for each token and the job adds or teaches tokens.
    ///
    /// A frozen matrix then also has more columns. Those tokens' rows hold zeros, but for a 1 in the `i`th extra column
    /// of the `i`th of them, so that products with those columns pick out the rows that train in their place.
    pub grown_from: Option<Vec<usize>>,
}

/// Where the starting values come from. `Adapter::init_from` takes precedence for trainable parameters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    /// The base model's tensor of this name.
    Checkpoint,
    /// The same for a tensor that is not a parameter in `transformers`. It stays f32, and never trains.
    Buffer,
    /// Uniform in `±bound`, as a function of the seed, the name and the element's index.
    Uniform {
        bound: f32,
    },
    Zeros,
    /// A constant with this value in every element.
    Filled(f32),
    /// A square matrix with ones on its diagonal, or several of those, one below the other.
    Identity,
    /// The norm of each output's weights in the parameter `weight`, as the run sees them.
    OutputNorms {
        weight: String,
    },
    /// The starting values of the added and the unlearned tokens' rows in the parameter `table`.
    NewRows {
        table: String,
    },
    /// Row `p` is `amplitude · cos(p · f)` for each frequency `f`, then the sines. The product `p · f` is an f32.
    RopeTable {
        frequencies: Vec<f32>,
        amplitude: f32,
        /// With `(slope, period)`, row `p` has the further factor `1 + slope · ln(1 + ⌊p / period⌋)`.
        growth: Option<(f32, NonZeroUsize)>,
    },
}

impl Origin {
    /// Whether the base model's files hold it.
    pub const fn is_stored(&self) -> bool {
        matches!(self, Self::Checkpoint | Self::Buffer)
    }

    pub const fn is_constant(&self) -> bool {
        matches!(self, Self::Buffer | Self::Filled(_) | Self::Identity | Self::RopeTable { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Storage {
    Dense(Member),
    /// A place for each of the weight's parts, in their order. All that belongs to a block is in the same shard.
    Quantized {
        weight: Quantized,
        parts: Vec<Member>,
    },
}

impl Storage {
    pub fn members(&self) -> &[Member] {
        match self {
            Self::Dense(member) => std::slice::from_ref(member),
            Self::Quantized { parts, .. } => parts,
        }
    }

    pub const fn quantized(&self) -> Option<Quantized> {
        if let Self::Quantized { weight, .. } = self { Some(*weight) } else { None }
    }

    pub fn part(&self, wanted: Part) -> Option<Member> {
        let mut parts = self.quantized()?.scheme.parts().zip(self.members());
        parts.find(|(format, _)| format.part == wanted).map(|(_, member)| *member)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct GroupId(pub usize);

/// A tensor's place in a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub group: GroupId,
    /// In elements of the whole, unsharded group.
    pub start: usize,
}

/// Modules whose weights are gathered together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Unit {
    pub name: String,
    /// The rules that drew its boundary.
    pub rules: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Role {
    Frozen,
    /// Frozen embeddings that stay on the host.
    Tables,
    /// One part of each quantized weight.
    Part(Part),
    /// Computed tables, and a checkpoint's buffers.
    Constants,
    Trainable,
}

impl Role {
    pub const fn name(self) -> &'static str {
        match self {
            Self::Frozen => "frozen",
            Self::Tables => "tables",
            Self::Part(part) => part.name(),
            Self::Constants => "constants",
            Self::Trainable => "trainable",
        }
    }
}

/// A unit's tensors of one dtype and role, end to end. Gaps between them hold zeros.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    pub unit: usize,
    pub role: Role,
    /// Of `weights`.
    pub dtype: DType,
    /// Elements in the whole group. Whatever is sharded is cut into `Target::shards` equal, aligned pieces.
    pub len: usize,
    /// What kernels read. For a trainable group, the programs derive it from the masters, or it is the masters.
    pub weights: BufferId,
    /// Whether `weights` holds only this rank's shard.
    pub sharded: bool,
    /// Present for a trainable group.
    pub state: Option<State>,
    /// The rules that gave the group its members.
    pub rules: Vec<String>,
}

impl Group {
    /// Of the whole group's weights, before sharding.
    pub const fn bytes(&self) -> usize {
        self.len.saturating_mul(self.dtype.size())
    }
}

/// A trainable group's buffers. Each holds this rank's shard, which is the whole under `Replicate`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct State {
    pub masters: BufferId,
    pub gradients: BufferId,
    /// AdamW's two, Muon's one, or none.
    pub moments: Vec<BufferId>,
    pub moment_format: MomentFormat,
}
