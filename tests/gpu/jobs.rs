//! The jobs of `docs/errors.md` train on several GPUs.

use crate::machine::{FOUR_GPUS, Machine};
use crate::support::FOUNDING_JOBS;

#[test]
fn each_founding_job_trains_sharded_as_on_one_cpu() {
    for job in FOUNDING_JOBS {
        job.check(|folder, settings| Machine { folder, variables: FOUR_GPUS }.train("sharded", settings, &[]));
    }
}
