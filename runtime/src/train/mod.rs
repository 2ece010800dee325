//! Training: [`job`] opens what a process needs, and each of its ranks runs a [`trainer`], over the job's data set
//! or as a [`session`] tells it.

mod evaluate;
mod finite;
mod folder;
mod grpo;
mod job;
mod kto;
mod loss_scale;
mod objective;
mod order;
mod passes;
mod profile;
mod reference;
mod rewards;
mod room;
mod schedule;
mod session;
mod timer;
mod trainer;

use std::path::{Path, PathBuf};

use ftc_ir::plan::Device;
use ftc_ir::{Diagnostic, Result, Verified};

use crate::RunOptions;
use crate::collectives::Cluster;
use crate::event::{Observer, first_only};
pub use evaluate::evaluate;
use job::{Feed, Job};
pub use rewards::{Reply, RewardFunction, check_rewards};
pub use session::{Example, Session, sequence_room, start};
use trainer::Trainer;

/// How a run ended.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Outcome {
    /// Every step is done or `train.patience` has run out, and the result is exported.
    #[non_exhaustive]
    Finished {
        /// The folder of the adapter or model.
        export: PathBuf,
        /// Those of earlier runs included.
        steps: usize,
        /// The step whose weights the export holds: the last, or with `train.patience` the best.
        exported_step: usize,
    },
    /// The run was told to stop, and has saved.
    #[non_exhaustive]
    Stopped {
        /// A resumed run goes on after it, with its evaluation if that was interrupted.
        step: usize,
    },
}

fn join(plan: &Verified, root: &Path, options: &RunOptions) -> Result<Cluster> {
    if !plan.trains() {
        return Err(Diagnostic::new("the plan can only generate", "compile the spec again"));
    }
    let cluster = match plan.target.device {
        Device::Cpu => Cluster::join(&plan.target, false, options.stall_timeout),
        Device::Cuda { .. } => Cluster::join_by_mail(plan, &root.join(&plan.output.dir), options.stall_timeout),
    };
    Ok(cluster?.on_stuck(options.on_stuck))
}

/// Runs this node's ranks of the plan, to the end or until told to stop.
pub fn train(plan: &Verified, root: &Path, options: &RunOptions, observer: Observer) -> Result<Outcome> {
    let cluster = join(plan, root, options)?;
    let job = match Job::open(plan, root, options, cluster.node(), Feed::Files, first_only(cluster.node(), observer)) {
        Err(error) if plan.target.nodes == 1 => return Err(error),
        // The other nodes learn of a failure from this one's ranks.
        opened => opened,
    };
    let outcomes = cluster.run(|collectives| {
        let (job, rank) = (job.as_ref().map_err(Clone::clone)?, collectives.rank());
        job.devices.with_executor(collectives, &job.threads, |executor| {
            job.agree(executor.collectives())?;
            Trainer::new(job, executor, first_only(rank, observer)).run()
        })
    })?;
    outcomes.into_iter().next().ok_or_else(|| Diagnostic::bug("a node has no ranks"))
}

#[cfg(test)]
mod tests {
    use ftc_ir::job::{Cadence, Duration, Schedule, Training, Warmup};

    pub fn training() -> Training {
        Training {
            objective: Default::default(),
            duration: Duration::Epochs(1),
            micro_batch: 1,
            accumulate: 1,
            shuffle: false,
            seed: 42,
            learning_rate: 2e-4,
            schedule: Schedule::Cosine,
            warmup: Warmup::Steps(0),
            clip: 1.0,
            evaluate: Cadence::AtEnd,
            evaluate_at_start: false,
            min_lr_ratio: 0.0,
            patience: None,
            arithmetic: Default::default(),
        }
    }
}
