//! The GPUs of this machine, and whether they and their libraries can run a plan.

use std::ffi::c_char;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cudarc::driver::sys as cu;
use ftc_ir::{Diagnostic, Result, units};

use crate::driver::Context;
use crate::ffi::{Blas, Driver, Nccl, Nvrtc, OVERRIDE, Status, call, text};

/// Ampere: the first with bf16 tensor cores and `cp.async`.
const OLDEST_ARCHITECTURE: u32 = 80;
const OLDEST_DRIVER: Version = Version(12, 0);

const NO_DEVICE: Status = cu::CUresult::CUDA_ERROR_NO_DEVICE as Status;
const STUB: Status = cu::CUresult::CUDA_ERROR_STUB_LIBRARY as Status;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Card {
    /// Among the visible ones.
    pub index: usize,
    pub name: String,
    /// The compute capability, as in `sm_90`.
    pub architecture: u32,
    pub memory: usize,
    handle: cu::CUdevice,
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} ({})", self.index, self.name)
    }
}

/// Why no GPU can be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unavailable {
    /// The machine has none, or shows this process none.
    Absent(Diagnostic),
    /// It seems to have one, which its user would not want passed over in silence.
    Broken(Diagnostic),
}

#[doc(hidden)]
impl From<Unavailable> for Diagnostic {
    fn from((Unavailable::Absent(reason) | Unavailable::Broken(reason)): Unavailable) -> Self {
        reason
    }
}

/// A library that was found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Found {
    pub version: Version,
    /// With no folder, if the system's loader found it.
    pub path: PathBuf,
}

/// A working driver, and at least one card.
pub struct Cuda {
    driver: &'static Driver,
    /// The newest CUDA that the driver runs.
    pub version: Version,
    pub cards: Vec<Card>,
}

/// Whether the kernel shows this process a GPU, whatever the state of the libraries.
fn has_device_file() -> bool {
    let numbered = |name: &str| name.strip_prefix("nvidia").is_some_and(|rest| rest.parse::<u32>().is_ok());
    let mut files = std::fs::read_dir(Path::new("/dev")).into_iter().flatten().flatten();
    files.any(|file| numbered(&file.file_name().to_string_lossy()))
}

fn no_driver(cause: String) -> Unavailable {
    let remedy = format!(
        "install NVIDIA's driver (525 or newer); start a container with `--gpus all`; or add the driver's folder to \
         {OVERRIDE}. To train without a GPU, use `device: Cpu`"
    );
    (if has_device_file() { Unavailable::Broken } else { Unavailable::Absent })(Diagnostic::new(cause, remedy))
}

impl Cuda {
    /// Loads the driver alone, and makes no context.
    pub fn find() -> Result<Self, Unavailable> {
        let driver = Driver::get()
            .map_err(|reasons| no_driver(format!("cannot load NVIDIA's CUDA driver (libcuda.so.1){reasons}")))?;
        let none = || {
            let remedy = "check `nvidia-smi` and CUDA_VISIBLE_DEVICES. To train without a GPU, use `device: Cpu`";
            Unavailable::Absent(Diagnostic::new("the CUDA driver finds no GPU", remedy))
        };
        // SAFETY: it takes no pointer.
        match unsafe { (driver.cuInit)(0) } {
            0 => {}
            NO_DEVICE => return Err(none()),
            STUB => return Err(no_driver(format!("{} is a stub, not a CUDA driver", driver.path.display()))),
            status => {
                let cause = format!("the CUDA driver does not start: {}", driver.error_name(status));
                let remedy = "check `nvidia-smi`; a driver that was just upgraded needs a reboot. To train without a \
                              GPU, use `device: Cpu`";
                return Err(Unavailable::Broken(Diagnostic::new(cause, remedy)));
            }
        }
        let cuda = Self::describe(driver).map_err(Unavailable::Broken)?;
        if cuda.cards.is_empty() { Err(none()) } else { Ok(cuda) }
    }

    fn describe(driver: &'static Driver) -> Result<Self> {
        let (mut version, mut count) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(driver, cuDriverGetVersion(&mut version)).and(call!(driver, cuDeviceGetCount(&mut count))) }?;
        let version = Version(version as u32 / 1000, version as u32 % 1000 / 10);
        if version < OLDEST_DRIVER {
            let cause = format!("the driver is for CUDA {version}, and ftc needs {OLDEST_DRIVER}");
            return Err(Diagnostic::new(cause, "install NVIDIA's driver 525 or newer"));
        }
        let card = |index: i32| {
            use cu::CUdevice_attribute::{
                CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as MAJOR,
                CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as MINOR,
            };
            let (mut handle, mut name, mut major, mut minor, mut memory) = (0, [0 as c_char; 256], 0, 0, 0);
            // SAFETY: the pointers are to locals, and the last byte of `name` stays zero.
            let name = unsafe {
                call!(driver, cuDeviceGet(&mut handle, index))?;
                call!(driver, cuDeviceGetName(name.as_mut_ptr(), name.len() as i32 - 1, handle))?;
                call!(driver, cuDeviceGetAttribute(&mut major, MAJOR, handle))?;
                call!(driver, cuDeviceGetAttribute(&mut minor, MINOR, handle))?;
                call!(driver, cuDeviceTotalMem_v2(&mut memory, handle))?;
                text(name.as_ptr())
            };
            Ok(Card { index: index as usize, name, architecture: (10 * major + minor) as u32, memory, handle })
        };
        Ok(Self { driver, version, cards: (0..count).map(card).collect::<Result<_>>()? })
    }

    pub fn driver(&self) -> Found {
        Found { version: self.version, path: self.driver.path.clone() }
    }

    /// The other libraries, by name. Only plans of several ranks need NCCL.
    pub fn libraries(&self) -> [(&'static str, Result<Found>); 3] {
        let found = |version, path: &Path| Found { version, path: path.to_owned() };
        let major = self.version.0;
        [
            ("NVRTC", Nvrtc::get(major).and_then(|nvrtc| Ok(found(nvrtc.version()?, &nvrtc.path)))),
            ("cuBLASLt", Blas::get(major).map(|blas| found(blas.version(), &blas.path))),
            ("NCCL", Nccl::get(major).and_then(|nccl| Ok(found(nccl.version()?, &nccl.path)))),
        ]
    }

    /// Checks that the first `local` cards can each be a rank of `ranks`. The error names all that is missing.
    pub fn admit(&self, local: usize, ranks: usize) -> Result<()> {
        let Some(cards) = self.cards.get(..local) else {
            let (needed, found) = (units::plural(local, "GPU"), self.cards.len());
            let remedy = format!("compile with `--ranks {}`, or check CUDA_VISIBLE_DEVICES", found * ranks / local);
            let cause = format!("the plan needs {needed} on this machine, which has {found}");
            return Err(Diagnostic::new(cause, remedy).in_field("target.ranks"));
        };
        cards.iter().try_for_each(Card::check_age)?;
        let needed = self.libraries().into_iter().filter(|(name, _)| *name != "NCCL" || ranks > 1);
        let missing = needed.filter_map(|(_, found)| found.err()).reduce(|first, next| {
            Diagnostic::new(format!("{}\n  {}", first.cause, next.cause), format!("{}\n{}", first.remedy, next.remedy))
        });
        missing.map_or(Ok(()), Err)
    }

    pub(crate) fn open(&self, card: &Card) -> Result<Arc<Context>> {
        Context::open(self.driver, card.handle).map_err(|error| error.within(format!("cannot use {card}")))
    }
}

impl Card {
    pub fn check_age(&self) -> Result<()> {
        if self.architecture >= OLDEST_ARCHITECTURE {
            return Ok(());
        }
        let cause = format!(
            "{self} is too old: it is sm_{}, and ftc needs the bf16 tensor cores and asynchronous copies of sm_{OLDEST_ARCHITECTURE}",
            self.architecture
        );
        let remedy = "use an A100, an RTX 30 card or anything newer (CUDA_VISIBLE_DEVICES picks), or use `device: Cpu`";
        Err(Diagnostic::new(cause, remedy))
    }
}
