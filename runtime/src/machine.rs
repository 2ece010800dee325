//! Whether this machine can run a plan, and with how many threads.

use std::fs;
use std::path::Path;

use ftc_ir::plan::Device;
use ftc_ir::{Diagnostic, Plan, Result, units};

/// The memory that this process may use: the machine's, or its control group's limit if that is lower.
/// `None` where the system does not say.
pub fn machine_memory() -> Option<usize> {
    memory_under(Path::new("/"))
}

fn memory_under(root: &Path) -> Option<usize> {
    let info = fs::read_to_string(root.join("proc/meminfo")).ok()?;
    let total = info.lines().find_map(|line| line.strip_prefix("MemTotal:")?.strip_suffix("kB"))?;
    let mut memory = total.trim().parse::<usize>().ok()?.saturating_mul(1024);
    for line in fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default().lines() {
        let (mount, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("sys/fs/cgroup", "memory.max", group),
            [_, controllers, group] if controllers.split(',').any(|name| name == "memory") => {
                ("sys/fs/cgroup/memory", "memory.limit_in_bytes", group)
            }
            _ => continue,
        };
        // Every enclosing group limits too, and a container sees its own group at the top.
        for group in Path::new(group.trim_start_matches('/')).ancestors() {
            let limit = fs::read_to_string(root.join(mount).join(group).join(file)).unwrap_or_default();
            memory = memory.min(limit.trim().parse().unwrap_or(usize::MAX));
        }
    }
    Some(memory)
}

/// Says so if a launcher has bound this process, which does all of a node's work, to only some of the node's cores.
pub fn binding_warning() -> Option<Diagnostic> {
    crate::collectives::launch()?;
    let allotted = std::env::var("SLURM_CPUS_ON_NODE").ok().and_then(|count| count.parse().ok());
    let (own, all) = cores_under(Path::new("/"), allotted).filter(|(own, all)| own < all)?;
    Some(Diagnostic::new(
        format!("the launcher has bound this process to {own} of the node's {all} cores"),
        "one process does all of a node's work: start it with `mpiexec --bind-to none` or `srun --cpu-bind=none`",
    ))
}

/// The cores that this process may run on, and those of its node or container, up to what a scheduler has `allotted`.
fn cores_under(root: &Path, allotted: Option<usize>) -> Option<(usize, usize)> {
    let count = |list: &str| {
        let length = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some(last.parse::<usize>().ok()?.checked_sub(first.parse().ok()?)? + 1)
        };
        list.trim().split(',').map(length).sum::<Option<usize>>()
    };
    let status = fs::read_to_string(root.join("proc/self/status")).ok()?;
    let own = count(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?)?;
    let lists = [
        "sys/fs/cgroup/cpuset.cpus.effective",
        "sys/fs/cgroup/cpuset/cpuset.effective_cpus",
        "sys/devices/system/cpu/online",
    ];
    let all = lists.iter().filter_map(|list| count(&fs::read_to_string(root.join(list)).ok()?));
    Some((own, all.chain(allotted).min()?))
}

/// Checks that this process can hold `ranks` of the plan's ranks, and gives the compute threads of each.
pub fn admit(plan: &Plan, ranks: usize, threads: Option<usize>) -> Result<Vec<usize>> {
    check_memory(plan, ranks)?;
    share_threads(threads, ranks, plan.target.thread_cap)
}

fn check_memory(plan: &Plan, ranks: usize) -> Result<()> {
    let on_cpu = plan.target.device == Device::Cpu;
    let needed = if on_cpu { plan.peak_bytes_per_rank() } else { plan.memory.on_host() }.saturating_mul(ranks);
    let Some(memory) = machine_memory().filter(|memory| *memory < needed) else { return Ok(()) };
    let cause = format!(
        "the plan needs {} of memory for {}, and this machine allows {}",
        units::bytes(needed),
        units::plural(ranks, "rank"),
        units::bytes(memory)
    );
    if !on_cpu {
        let remedy = format!("use a larger machine, or compile with `--set target.host_memory={}MiB`", memory >> 20);
        return Err(Diagnostic::new(cause, remedy).in_field("target.host_memory"));
    }
    let remedy = format!("use a larger machine, or compile with `--memory {}MiB`", (memory / ranks) >> 20);
    Err(Diagnostic::new(cause, remedy).in_field("target.memory"))
}

/// The compute threads of each of a process's `ranks`, out of `asked` or the cores.
fn share_threads(asked: Option<usize>, ranks: usize, cap: usize) -> Result<Vec<usize>> {
    let most = cap.saturating_mul(ranks);
    let total = match asked {
        None => std::thread::available_parallelism().map_or(1, usize::from).min(most),
        Some(asked) if (1..=most).contains(&asked) => asked,
        Some(asked) => {
            let cause = format!("cannot use {asked} threads: the plan has scratch memory for {cap} on each rank");
            return Err(Diagnostic::new(cause, format!("give `--threads` a number from 1 to {most}")));
        }
    };
    Ok((0..ranks).map(|rank| (total / ranks + usize::from(rank < total % ranks)).max(1)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn root_with(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("proc/meminfo", "MemTotal:    1000 kB\nMemFree: 1 kB\n")].iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        root
    }

    fn memory_with(files: &[(&str, &str)]) -> Option<usize> {
        memory_under(root_with(files).path())
    }

    #[test]
    fn a_node_s_cores_are_those_of_its_container_or_allocation() {
        let node = [("proc/self/status", "Cpus_allowed_list:\t0-1,32\n"), ("sys/devices/system/cpu/online", "0-63\n")];
        assert_eq!(cores_under(root_with(&node).path(), None), Some((3, 64)));
        assert_eq!(cores_under(root_with(&node).path(), Some(8)), Some((3, 8)));
        let container = [node[0], node[1], ("sys/fs/cgroup/cpuset.cpus.effective", "0,1,32\n")];
        assert_eq!(cores_under(root_with(&container).path(), None), Some((3, 3)));
    }

    #[test]
    fn the_tightest_control_group_limits_memory() {
        assert_eq!(memory_with(&[]), Some(1_024_000));
        let unified = [
            ("proc/self/cgroup", "0::/jobs/7\n"),
            ("sys/fs/cgroup/jobs/7/memory.max", "max\n"),
            ("sys/fs/cgroup/jobs/memory.max", "5000\n"),
        ];
        assert_eq!(memory_with(&unified), Some(5000));
        let container = [
            ("proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/1f\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n"),
        ];
        assert_eq!(memory_with(&container), Some(7000));
    }

    #[test]
    fn threads_are_shared_within_the_cap() {
        assert_eq!(share_threads(Some(7), 3, 4).unwrap(), [3, 2, 2]);
        assert_eq!(share_threads(Some(2), 3, 4).unwrap(), [1, 1, 1]);
        assert_eq!(share_threads(None, 2, 1).unwrap(), [1, 1]);
        for asked in [0, 13] {
            assert!(share_threads(Some(asked), 3, 4).unwrap_err().remedy.contains("from 1 to 12"));
        }
    }
}
