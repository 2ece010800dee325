//! Finding the launcher that started this process, and the MPI library that goes with it.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};

use ftc_ir::{Diagnostic, Result};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

const OVERRIDE: &str = "FTC_MPI_LIBRARY";
pub const OTHER_LIBRARY: &str = "set FTC_MPI_LIBRARY to the libmpi that was installed with your launcher";
/// Unless the cluster has a default, a bare `srun` tells MPI nothing of the other processes.
const SLURM_PLUGIN: &str = "start it with `srun --mpi=pmi2` for MPICH, or `srun --mpi=pmix` for Open MPI";
const OPEN_MPI: &str = "libmpi.so.40";
/// MPICH and its relatives, the standard ABI of MPI 5, and Open MPI.
const LIBRARIES: [&str; 4] = ["libmpi.so.12", "libmpich.so.12", "libmpi_abi.so.1", OPEN_MPI];
/// How the names begin of programs that start MPI processes, and lie in the `bin` folder beside their library's.
const STARTERS: [&str; 5] = ["hydra_pmi_proxy", "mpiexec", "mpirun", "prte", "orte"];

pub struct Launcher {
    pub processes: usize,
    /// The libraries that can talk to it.
    libraries: &'static [&'static str],
    /// What to do if the library starts, but does not see the other processes.
    pub remedy: &'static str,
}

impl Launcher {
    /// Open MPI's, MPICH's or `srun`. The first two come first, as they may run inside a Slurm job.
    pub fn detect() -> Option<Self> {
        let known: [(&str, &[&str], &str); 3] = [
            ("OMPI_COMM_WORLD_SIZE", &[OPEN_MPI, "libmpi_abi.so.1"], OTHER_LIBRARY),
            ("PMI_SIZE", &LIBRARIES[..3], OTHER_LIBRARY),
            ("SLURM_STEP_NUM_TASKS", &LIBRARIES, SLURM_PLUGIN),
        ];
        known.into_iter().find_map(|(variable, libraries, remedy)| {
            Some(Self { processes: env::var(variable).ok()?.parse().ok()?, libraries, remedy })
        })
    }
}

/// Refuses to be one of several processes that would each run the whole job.
pub fn refuse_launcher() -> Result<()> {
    match Launcher::detect() {
        Some(Launcher { processes, .. }) if processes > 1 && !is_in_slurm_shell() => Err(Diagnostic::new(
            format!("the plan is for one node, but a launcher started {processes} processes"),
            format!("run it with no launcher (a node starts its own ranks), or compile with `nodes: {processes}`"),
        )
        .in_field("target.nodes")),
        _ => Ok(()),
    }
}

/// Whether the launcher's variables are only those of a shell from `srun --pty`. Its first task alone has the terminal,
/// so what is typed there runs once. A second `srun` in that shell still has its other tasks refuse.
pub fn is_in_slurm_shell() -> bool {
    env::var_os("SLURM_PTY_PORT").is_some()
        && env::var("SLURM_PROCID").is_ok_and(|task| task == "0")
        && starter().is_none()
}

/// The nearest ancestor of this process that is an MPI launcher.
fn starter() -> Option<PathBuf> {
    let parent = |process: &u32| {
        let status = std::fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent)
        .filter_map(|process| std::fs::read_link(format!("/proc/{process}/exe")).ok())
        .find(|program| {
            let name = program.file_name().unwrap_or_default().to_string_lossy();
            STARTERS.iter().any(|starter| name.starts_with(starter))
        })
}

fn mpiexec_on_path() -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).find_map(|folder| folder.join("mpiexec").canonicalize().ok())
}

fn open(path: &Path) -> Result<Library, String> {
    // SAFETY: an MPI library's initializers are sound to run. Its plug-ins need its symbols to be global.
    unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_GLOBAL) }
        .map_err(|error| error.source().unwrap_or(&error).to_string())
}

/// The MPI library, and the name under which it was found.
pub fn load() -> Result<(Library, PathBuf)> {
    if let Some(path) = env::var_os(OVERRIDE).filter(|path| !path.is_empty()).map(PathBuf::from) {
        let library = open(&path).map_err(|error| {
            let remedy = format!("set {OVERRIDE} to the path of your launcher's libmpi, or unset it");
            Diagnostic::new(format!("cannot load the MPI library that {OVERRIDE} names: {error}"), remedy)
        })?;
        return Ok((library, path));
    }
    let names = Launcher::detect().map_or(&LIBRARIES[..], |launcher| launcher.libraries);
    let programs = [starter(), mpiexec_on_path()];
    let prefixes = programs.iter().flatten().filter_map(|program| program.parent()?.parent());
    let folders = prefixes.flat_map(|prefix| ["lib", "lib64", "lib/release"].map(|folder| prefix.join(folder)));
    let mut reasons = String::new();
    // The empty folder leaves the search to the loader.
    for folder in folders.chain([PathBuf::new()]) {
        for path in names.iter().map(|name| folder.join(name)) {
            match open(&path) {
                Ok(library) => return Ok((library, path)),
                Err(error) if path.is_file() => reasons += &format!("; {error}"),
                Err(_) => {}
            }
        }
    }
    Err(Diagnostic::new(
        format!("the plan spans several nodes, and no MPI library ({}) can be loaded{reasons}", names.join(", ")),
        format!("install MPI (`pip install mpich` will do) and start ftc with its `mpiexec`, or set {OVERRIDE}"),
    ))
}
