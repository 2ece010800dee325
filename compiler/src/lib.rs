//! ftc's compiler: a spec, a model's config and facts about the data in, a verified plan out.
//!
//! It does no I/O and reads no clock, environment or device, so a job gives the same plan on every machine.
//!
//! Internal to `ftc`, with no stable API.

#![forbid(unsafe_code)]

mod cards;
mod cost;
mod explanation;
mod fit;
mod hardware;
mod limits;
mod model;
mod passes;
mod pipeline;
mod remedies;
mod reserves;
pub mod spec;
mod timeline;

use std::ops::Range;

use ftc_ir::Result;
use ftc_ir::dialect::Dialect;
use ftc_ir::job::{DataFacts, ModelSource};
use ftc_ir::shape::Shape;

pub use cards::peaks;
pub use cost::Timing;
pub use hardware::{Gpu, Gpus, Machine};
pub use limits::{Limit, Limits, limits};
pub use model::Config;
pub use passes::dump::GraphPass;
pub use pipeline::{check, compile, compile_generation, graphs_after};
pub use spec::Spec;
pub use timeline::timeline;

/// All that a plan depends on.
#[derive(Clone, Debug)]
pub struct Job<'a> {
    pub spec: &'a Spec,
    /// The spec as its user wrote it, which the plan only carries.
    pub spec_text: &'a str,
    pub source: ModelSource,
    pub config: &'a Config,
    pub config_fingerprint: &'a str,
    /// A bound on the memory that the model's tokenizer takes; 0 if it has none.
    pub tokenizer_bytes: usize,
    /// The ids that need new rows for the spec's added tokens.
    pub new_rows: Range<usize>,
    /// The ascending ids that the data uses and the model never learned. `None` if they could not be examined.
    pub unlearned: Option<Vec<u32>>,
    /// Without them the plan is sized for `max_len`.
    pub data: Option<&'a DataFacts>,
    pub machine: Machine,
}

/// The size of the checkpoint's vocabulary, if ftc can compile the model. It lets callers refuse before they read data.
pub fn vocabulary(config: &Config) -> Result<usize> {
    model::Architecture::read(config).map(|architecture| architecture.vocabulary)
}

pub fn shape(config: &Config) -> Result<Shape> {
    Ok(Shape { context: config.position_limit()?, ..model::Architecture::read(config)?.shape })
}

/// The names in a model, as `transformers` has them. One name stands for all the experts of a layer.
pub struct Names {
    /// Each with its class.
    pub modules: Vec<(String, &'static str)>,
    /// A tied one stands once.
    pub parameters: Vec<String>,
}

pub fn names(config: &Config) -> Result<Names> {
    let spec = Spec::parse("Spec(model: (), adapter: Full, data: ())", "")?;
    let sizes = passes::lower::Sizes { max_len: 2, head_chunk: 1, ..Default::default() };
    let lowered = passes::lower::lower(&model::Architecture::read(config)?, &spec, &sizes)?;
    let passes::lower::Inventory { modules, tensors, .. } = lowered.inventory;
    let parameters = tensors.into_iter().filter(|tensor| tensor.origin == ftc_ir::plan::Origin::Checkpoint);
    Ok(Names {
        modules: modules.into_iter().map(|module| (module.name, module.class)).collect(),
        parameters: parameters.map(|tensor| tensor.name).collect(),
    })
}

/// What the files of the model's family do in their own way.
pub fn dialect(config: &Config) -> Result<Dialect> {
    model::Architecture::read(config).map(|architecture| architecture.dialect)
}
