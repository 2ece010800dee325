//! The spec, as users write it. `docs/spec.md` describes each field.

mod check;
mod data;
mod edit;
mod objective;
mod optimizer;
mod parse;
mod pattern;
mod resolve;
mod text;

use std::collections::BTreeMap;

use ftc_ir::job::{Schedule, Warmup};
use ftc_ir::op::Scheme;
use serde::Deserialize;

pub(crate) use check::MAX_PASSES;
pub use data::{Data, Sources};
pub use edit::{fields, set};
pub use objective::Objective;
pub use optimizer::{AdamW, Optimizer};
pub use parse::TAKE_SETTINGS;
pub use parse::parse_size;
pub use pattern::{MAX_PATTERNS, pattern};
pub use text::{locate, without_comments};

/// Declares a table of settings, each with its default.
macro_rules! table {
    ($($name:ident { $($(#[$attribute:meta])* $field:ident: $ty:ty = $default:expr,)* })*) => {$(
        #[derive(Clone, Debug, PartialEq, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            $($(#[$attribute])* pub $field: $ty,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)* }
            }
        }
    )*};
}
use table;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Spec {
    pub model: Model,
    #[serde(default)]
    pub quantize: Quantize,
    #[serde(default)]
    pub adapter: Adapter,
    #[serde(default)]
    pub precision: Precision,
    #[serde(default)]
    pub objective: Objective,
    pub data: Data,
    #[serde(default)]
    pub train: Train,
    #[serde(default)]
    pub sharding: Sharding,
    #[serde(default)]
    pub target: Target,
    #[serde(default)]
    pub output: Output,
}

table! {
    Model {
        source: String = String::new(),
        revision: Option<String> = None,
        add_tokens: Vec<String> = Vec::new(),
        special_tokens: BTreeMap<String, String> = BTreeMap::new(),
        dropout: Option<f64> = None,
        router_loss: Option<f64> = None,
    }

    FourBit {
        block: usize = 64,
        double_quant: bool = true,
        skip: Vec<String> = Vec::new(),
        #[serde(skip)]
        stored_as_floats: Vec<String> = Vec::new(),
        #[serde(skip)]
        has_mxfp4_experts: bool = false,
    }

    Lora {
        rank: usize = 16,
        alpha: f64 = 32.0,
        dropout: f64 = 0.0,
        targets: Vec<String> = vec![Lora::ALL_LINEAR.to_owned()],
        rslora: bool = false,
        dora: bool = false,
        train_also: Vec<String> = Vec::new(),
        experts: bool = false,
        init_from: Option<String> = None,
    }

    Train {
        only: Vec<String> = Vec::new(),
        epochs: usize = 1,
        steps: Option<usize> = None,
        micro_batch: usize = 1,
        accumulate: usize = 1,
        optimizer: Optimizer = Optimizer::AdamW(AdamW::default()),
        schedule: Schedule = Schedule::Cosine,
        warmup: Warmup = Warmup::Steps(0),
        min_lr_ratio: f64 = 0.0,
        clip: f64 = 1.0,
        recompute: Recompute = Recompute::Auto,
        tiles: Tiles = Tiles::Auto,
        eval_every: Option<usize> = None,
        evals_per_epoch: Option<usize> = None,
        eval_at_start: bool = false,
        patience: Option<usize> = None,
        seed: u64 = 42,
    }

    Sharding {
        strategy: Strategy = Strategy::Auto,
        wrap: Wrap = Wrap::Auto,
        offload: Offload = Offload::Auto,
    }

    Target {
        device: Device = Device::Auto,
        ranks: Option<usize> = None,
        nodes: usize = 1,
        threads: Option<usize> = None,
        memory: Option<String> = None,
        host_memory: Option<String> = None,
    }

    Output {
        dir: String = "out".to_owned(),
        save_every: Option<usize> = None,
        saves_per_epoch: Option<usize> = None,
        keep: usize = 2,
        samples: Vec<String> = Vec::new(),
    }
}

impl Lora {
    pub const ALL_LINEAR: &str = "all-linear";
    pub const ALL_EXPERTS: &str = "all-experts";

    pub fn scale(&self) -> f64 {
        ftc_ir::job::Adapter::scale(self.alpha, self.rank as f64, self.rslora)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub enum Quantize {
    Off,
    Nf4(FourBit),
    Fp4(FourBit),
    /// The spec does not say.
    #[default]
    #[serde(skip)]
    Unset,
    /// What an unset field comes to for a 4-bit checkpoint: its format, and the modules that it holds as floats.
    #[serde(skip)]
    AsStored(Scheme, Vec<String>),
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub enum Adapter {
    Full,
    Lora(Lora),
}

impl Default for Adapter {
    fn default() -> Self {
        Self::Lora(Lora::default())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum Precision {
    F32,
    #[default]
    Bf16,
    F16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Recompute {
    Auto,
    Never,
    Layers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Tiles {
    Auto,
    Never,
    Rows(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Strategy {
    Auto,
    Replicate,
    GradOp,
    Full,
    Hybrid { group: usize },
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub enum Wrap {
    Auto,
    Classes(Vec<String>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Offload {
    Auto,
    Never,
    Activations,
    Optimizer,
    Params,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub enum Device {
    Auto,
    Cpu,
    Gpu,
    Cuda(String),
}
