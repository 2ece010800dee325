//! Each test starts this binary again under `mpiexec`, as the nodes of a job on loopback.

use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::time::Duration;
use std::{env, fs, thread};

use ftc_ir::Result;
use ftc_ir::plan::Scope;

use super::transfers::MESSAGE_VALUES;
use crate::collectives::tests::{PATIENT, check_all, target, trouble};
use crate::collectives::{Cluster, Collectives};

/// Set for a node: the folder for its report.
const REPORTS: &str = "FTC_TEST_REPORTS";
const OVER_TCP: [(&str, &str); 4] =
    [("MPIR_CVAR_NOLOCAL", "1"), ("MPIR_CVAR_CH4_NETMOD", "ofi"), ("FI_PROVIDER", "tcp"), ("FI_TCP_IFACE", "lo")];

fn mpiexec() -> PathBuf {
    env::var_os("FTC_TEST_MPIEXEC").map(PathBuf::from).unwrap_or_else(|| {
        let install = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/install-mpi")).output().unwrap();
        assert!(install.status.success(), "{}", String::from_utf8_lossy(&install.stderr));
        String::from_utf8(install.stdout).unwrap().trim().into()
    })
}

/// Ends a node as a program would, leaving its outcome for the test.
fn report(outcome: Result<String>) -> ! {
    let path = Path::new(&env::var_os(REPORTS).unwrap()).join(process::id().to_string());
    let status = i32::from(outcome.is_err());
    let draft = path.with_extension("draft");
    fs::write(&draft, outcome.unwrap_or_else(|error| error.to_string())).unwrap();
    fs::rename(draft, path).unwrap();
    process::exit(status)
}

struct Job {
    status: Option<i32>,
    reports: Vec<String>,
}

impl Job {
    /// Runs `node` in each of `processes`, with `library` from the launcher's installation if one is named.
    fn launch(test: &str, processes: usize, library: Option<&str>, node: impl FnOnce() -> Result<String>) -> Self {
        if env::var_os(REPORTS).is_some() {
            report(node());
        }
        let (reports, mpiexec) = (tempfile::tempdir().unwrap(), mpiexec());
        let test = format!("{}::{test}", module_path!().split_once("::").unwrap().1);
        let library = library.map(|name| mpiexec.with_file_name("../lib").join(name)).unwrap_or_default();
        let output = Command::new(&mpiexec)
            .args(["-launcher", "fork", "-hosts", "127.0.0.1", "-iface", "lo", "-n", &processes.to_string()])
            .arg(env::current_exe().unwrap())
            .args(["--exact", &test, "--nocapture"])
            .envs(OVER_TCP)
            .env("MPIEXEC_TIMEOUT", "300")
            .env("FTC_MPI_LIBRARY", library)
            .env(REPORTS, reports.path())
            .output()
            .unwrap();
        eprintln!("{}{}", String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        let paths = fs::read_dir(reports.path()).unwrap().map(|entry| entry.unwrap().path());
        let reports = paths.filter(|path| path.extension().is_none()).map(|path| fs::read_to_string(path).unwrap());
        Self { status: output.status.code(), reports: reports.collect() }
    }

    /// The launcher's status is `status`, and `nodes` nodes gave one report, which begins with `start`.
    fn ended(&self, status: i32, nodes: usize, start: &str) {
        assert_eq!((self.status, self.reports.len()), (Some(status), nodes), "{:?}", self.reports);
        assert!(self.reports.iter().all(|it| it.starts_with(start) && *it == self.reports[0]), "{:?}", self.reports);
    }

    /// The launcher ended the job, so some nodes may not have reported.
    fn was_cut_short(&self, start: &str) {
        assert_ne!(self.status, Some(0));
        assert!(!self.reports.is_empty() && self.reports.iter().all(|it| it.starts_with(start)), "{:?}", self.reports);
    }
}

/// Checks every collective, and reports the bits of sums that depend on their order.
fn agree(test: &str, nodes: usize, ranks: usize, group: usize, library: Option<&str>) {
    let job = Job::launch(test, nodes, library, || {
        let cluster = Cluster::join(&target(ranks, nodes, group), false, PATIENT)?;
        let sums = cluster.run(|collectives| {
            let lengths = [0, 1, 5, MESSAGE_VALUES + 3];
            lengths.into_iter().try_for_each(|len| check_all(collectives, ranks, group, len))?;
            let mut values = [1.0, 0.1, 1e-3, 3e7].map(|scale| scale / (3 + collectives.rank()) as f32);
            collectives.all_reduce(&mut values, Scope::World)?;
            Ok((collectives.rank(), values))
        })?;
        let expected = (0..ranks / nodes).map(|local| (cluster.node() * ranks / nodes + local, sums[0].1));
        assert_eq!(sums, Vec::from_iter(expected));
        Ok(format!("sums {:?}", sums[0].1))
    });
    job.ended(0, nodes, "sums");
}

#[test]
fn replicas() {
    agree("replicas", 2, 4, 1, None);
}

#[test]
fn shards_within_nodes() {
    agree("shards_within_nodes", 2, 4, 2, None);
}

#[test]
fn shards_across_nodes() {
    agree("shards_across_nodes", 2, 4, 4, None);
}

#[test]
fn shards_across_some_nodes() {
    agree("shards_across_some_nodes", 4, 4, 2, None);
}

#[test]
fn the_standard_abi() {
    agree("the_standard_abi", 3, 3, 3, Some("libmpi_abi.so.1"));
}

/// Two nodes of two ranks meet once, do `mischief`, and meet again.
fn troubled(test: &str, timeout: Duration, mischief: impl Fn(&dyn Collectives) -> Result<()> + Sync) -> Job {
    Job::launch(test, 2, None, || {
        let cluster = Cluster::join(&target(4, 2, 4), false, timeout)?.on_stuck(|error| report(Err(error.clone())));
        cluster.run(|ranks| ranks.exchange(&[]).and_then(|_| mischief(ranks)).and_then(|()| ranks.exchange(&[])))?;
        Ok("done".to_owned())
    })
}

fn stall(culprits: &'static [usize]) -> impl Fn(&dyn Collectives) -> Result<()> {
    move |ranks| {
        if culprits.contains(&ranks.rank()) {
            thread::sleep(Duration::MAX);
        }
        Ok(())
    }
}

#[test]
fn a_failing_rank() {
    let job = troubled("a_failing_rank", PATIENT, |ranks| if ranks.rank() == 3 { Err(trouble()) } else { Ok(()) });
    job.ended(1, 2, "rank 3 failed: the disk is on fire");
}

#[test]
fn all_failing_alike() {
    troubled("all_failing_alike", PATIENT, |_| Err(trouble())).ended(1, 2, "the disk is on fire");
}

#[test]
fn a_mismatch() {
    let job = troubled("a_mismatch", PATIENT, |ranks| ranks.all_reduce(&mut vec![0.0; ranks.rank() / 2], Scope::World));
    job.ended(1, 2, "node 1 reached an all-reduce of 1 values");
}

#[test]
fn a_stalled_rank() {
    troubled("a_stalled_rank", Duration::from_secs(2), stall(&[2])).ended(1, 2, "rank 2 stalled");
}

#[test]
fn a_stalled_node() {
    troubled("a_stalled_node", Duration::from_secs(2), stall(&[2, 3])).was_cut_short("node 1 (ranks 2 and 3) stalled");
}

#[test]
fn a_node_that_is_long_in_getting_ready() {
    let job = Job::launch("a_node_that_is_long_in_getting_ready", 2, None, || {
        let timeout = Duration::from_secs(2);
        let cluster = Cluster::join(&target(2, 2, 2), false, timeout)?;
        if cluster.node() == 1 {
            thread::sleep(2 * timeout + super::DEFERENCE);
        }
        cluster.run(|ranks| ranks.exchange(&[])).map(|_| "done".to_owned())
    });
    job.ended(0, 2, "done");
}

#[test]
fn a_killed_node() {
    let job = troubled("a_killed_node", PATIENT, |ranks| if ranks.rank() == 2 { process::abort() } else { Ok(()) });
    assert_ne!(job.status, Some(0));
    assert!(job.reports.iter().all(|report| report.starts_with("lost node 1")), "{:?}", job.reports);
}

fn join_only(test: &str, processes: usize, nodes: usize, library: Option<&str>) -> Job {
    Job::launch(test, processes, library, || Cluster::join(&target(6, nodes, 1), false, PATIENT).map(|_| String::new()))
}

#[test]
fn the_wrong_number_of_nodes() {
    let job = join_only("the_wrong_number_of_nodes", 2, 3, None);
    let cause = "the plan is for 3 nodes, but the size of the MPI world is 2";
    job.ended(1, 2, &format!("{cause}\n  --> target.nodes\n  help: start one process a node"));
}

#[test]
fn a_one_node_plan() {
    join_only("a_one_node_plan", 2, 1, None).was_cut_short("the plan is for one node, but a launcher started 2");
}

#[test]
fn a_missing_library() {
    let job = join_only("a_missing_library", 2, 2, Some("absent.so"));
    job.was_cut_short("cannot load the MPI library");
    assert!(job.reports[0].contains("absent.so"), "{:?}", job.reports);
}
