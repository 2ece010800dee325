//! The folders in which CUDA's libraries may be. An empty path stands for the loader's own search.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// A list of folders, like `PATH`. Where it is set, no others are searched for any library but the driver's.
pub const OVERRIDE: &str = "FTC_CUDA_PATH";
/// Under `site-packages/nvidia`: CUDA 13's wheels share a folder, and CUDA 12's have one each.
const WHEELS: [&str; 4] = ["cu13", "cuda_nvrtc", "cublas", "nccl"];

static OWN_ENVIRONMENT: OnceLock<PathBuf> = OnceLock::new();

/// Names the Python environment that ftc runs in. A notebook's is often neither active nor on the `PATH`.
pub fn search_environment(prefix: PathBuf) {
    _ = OWN_ENVIRONMENT.set(prefix);
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

pub fn chosen() -> Option<Vec<PathBuf>> {
    variable(OVERRIDE).map(|list| env::split_paths(&list).filter(|folder| folder != Path::new("")).collect())
}

pub fn driver_folders() -> Vec<PathBuf> {
    chosen().into_iter().flatten().chain(["", "/usr/lib/wsl/lib"].map(PathBuf::from)).collect()
}

/// The entries of `folder` whose names start with `prefix`, last name first.
fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = named.map(|entry| entry.path()).collect();
    paths.sort_unstable_by(|a, b| b.cmp(a));
    paths
}

/// Where Python environments may be rooted: the active ones, ftc's own, that of `python3`, the user's, the system's.
fn prefixes() -> impl Iterator<Item = PathBuf> {
    let path = variable("PATH").unwrap_or_default();
    let python = env::split_paths(&path).map(|folder| folder.join("python3")).find(|program| program.exists());
    let programs = [env::current_exe().ok(), python].map(|program| Some(program?.parent()?.parent()?.to_owned()));
    let user = variable("HOME").map(|home| home.join(".local"));
    programs.into_iter().chain([user]).flatten().chain(["/usr/local", "/usr"].map(PathBuf::from))
}

/// A conda environment's libraries, then its wheels'.
fn in_environment(prefix: &Path) -> Vec<PathBuf> {
    let pythons = ["lib", "lib64"].into_iter().flat_map(|lib| entries(&prefix.join(lib), "python3"));
    let packages = pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)));
    let wheels = packages.flat_map(|packages| WHEELS.map(|wheel| packages.join("nvidia").join(wheel).join("lib")));
    std::iter::once(prefix.join("lib")).chain(wheels).collect()
}

pub fn folders() -> Vec<PathBuf> {
    chosen().unwrap_or_else(|| {
        let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable);
        let toolkits = toolkits.chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
        let toolkits = toolkits.chain(entries(Path::new("/usr/local"), "cuda-")).map(|home| home.join("lib64"));
        let others = toolkits.chain(prefixes().flat_map(|prefix| in_environment(&prefix)));
        // An active environment comes first, so that an old system toolkit does not win over its wheels.
        let active = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(variable);
        let active =
            OWN_ENVIRONMENT.get().cloned().into_iter().chain(active).flat_map(|prefix| in_environment(&prefix));
        let all = active.chain([PathBuf::new()]).chain(others);
        all.filter(|folder| folder.as_os_str().is_empty() || folder.is_dir()).collect()
    })
}

/// The libraries of built-in functions that lie beside NVRTC.
pub fn builtins(nvrtc: &Path) -> impl Iterator<Item = PathBuf> {
    nvrtc.parent().into_iter().flat_map(|folder| entries(folder, "libnvrtc-builtins.so."))
}
