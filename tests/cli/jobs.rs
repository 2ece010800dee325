//! The jobs of `docs/errors.md` train when sharded.

use crate::support::FOUNDING_JOBS;

#[test]
fn each_founding_job_trains_sharded_as_on_one_rank() {
    for job in FOUNDING_JOBS {
        job.check(|folder, settings| folder.train_with("sharded", settings, &["--poison"]));
    }
}
