//! The machine that the stand-in plays, as the environment sets it.

use std::fs::File;
use std::sync::LazyLock;

use crate::status::report;

/// What goes wrong with every communicator, from its collective of this number (counted from 0) on.
#[derive(Clone, Copy)]
pub enum Trouble {
    Error(u64),
    Hang(u64),
}

/// What is wrong with a kernel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Defect {
    /// It does nothing.
    Dead,
    /// All that it writes is zeros.
    Wrong,
    /// Every other launch is off in its last bit.
    Unstable,
    Slow,
    Faults,
    Hangs,
}

impl Defect {
    fn parse(text: &str) -> Option<(Self, String)> {
        let (name, kernel) = text.split_once(':')?;
        let defect = match name {
            "dead" => Self::Dead,
            "wrong" => Self::Wrong,
            "unstable" => Self::Unstable,
            "slow" => Self::Slow,
            "fault" => Self::Faults,
            "hang" => Self::Hangs,
            _ => return None,
        };
        Some((defect, kernel.to_owned()))
    }
}

pub struct Knobs {
    pub devices: usize,
    /// Major and minor.
    pub capability: (i32, i32),
    pub total_memory: usize,
    pub free_memory: usize,
    pub driver_version: i32,
    pub cublaslt_declines: bool,
    pub graphs_lack_memory: bool,
    pub nccl_trouble: Option<Trouble>,
    /// Each with the name of its kernel.
    pub defects: Vec<(Defect, String)>,
    /// Gets a line with the name of each call.
    pub calls: Option<File>,
}

pub static KNOBS: LazyLock<Knobs> = LazyLock::new(|| {
    let total_memory = read("FTC_SIM_TOTAL_MEMORY", |text| text.parse().ok()).unwrap_or(80 << 30);
    Knobs {
        devices: read("FTC_SIM_DEVICES", |text| text.parse().ok()).unwrap_or(1),
        capability: read("FTC_SIM_CAPABILITY", |text| {
            let (major, minor) = text.split_once('.')?;
            Some((major.parse().ok()?, minor.parse().ok()?))
        })
        .unwrap_or((8, 0)),
        total_memory,
        free_memory: read("FTC_SIM_FREE_MEMORY", |text| text.parse().ok().filter(|&free| free <= total_memory))
            .unwrap_or(total_memory),
        driver_version: read("FTC_SIM_DRIVER_VERSION", |text| text.parse().ok()).unwrap_or(13000),
        cublaslt_declines: read("FTC_SIM_CUBLASLT", |text| (text == "decline").then_some(true)).unwrap_or(false),
        graphs_lack_memory: read("FTC_SIM_GRAPHS", |text| (text == "no-memory").then_some(true)).unwrap_or(false),
        nccl_trouble: read("FTC_SIM_NCCL", |text| match text.split_once(':')? {
            ("error", at) => at.parse().ok().map(Trouble::Error),
            ("hang", at) => at.parse().ok().map(Trouble::Hang),
            _ => None,
        }),
        defects: read("FTC_SIM_KERNELS", |text| text.split(',').map(Defect::parse).collect()).unwrap_or_default(),
        calls: read("FTC_SIM_CALLS", |path| File::options().append(true).create(true).open(path).ok()),
    }
});

/// A value that makes no sense ends the process, since a test would otherwise pass on a machine it did not ask for.
fn read<T>(name: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    let text = std::env::var_os(name)?;
    text.to_str().and_then(parse).or_else(|| {
        report(format_args!("{name} cannot be {text:?}; see tests/cuda-sim/README.md"));
        std::process::abort()
    })
}

impl Knobs {
    /// The most shared memory that a block can opt in to, from the programming guide's table of compute capabilities.
    pub fn shared_memory_opt_in(&self) -> usize {
        let kib = match self.capability {
            (..=6, _) => 48,
            (7, 5) => 64,
            (7, _) => 96,
            (8, 0 | 7) => 163,
            (9..=11, _) => 227,
            _ => 99,
        };
        kib << 10
    }
}
