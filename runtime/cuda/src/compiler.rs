//! Kernels' source to machine code, with NVRTC. Cubins are kept in memory and on disk.
//!
//! A driver refuses PTX from a newer toolkit than its own, but loads any cubin of its major version.

use std::collections::HashMap;
use std::ffi::CString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread;

use cudarc::nvrtc::sys::nvrtcProgram;
use ftc_ir::{Diagnostic, Result};

use crate::ffi::{Nvrtc, OVERRIDE, Status, call, text};
use crate::kernels::Module;
use crate::survey::{Card, Version};

/// Line numbers leave the machine code as it is, and let profilers and sanitizers name a place in the source.
const OPTIONS: [&str; 2] = ["--generate-line-info", "--ptxas-options=-v"];
/// A larger file in the cache is none of ours.
const MOST_CACHED_BYTES: u64 = 128 << 20;

impl Nvrtc {
    pub fn check(&self, function: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the name is a static string.
        let cause = format!("{function} failed with {}", unsafe { text((self.nvrtcGetErrorString)(status)) });
        Err(Diagnostic::new(cause, format!("install {} again; if that fails, report a bug", self.path.display())))
    }

    pub fn version(&self) -> Result<Version> {
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the pointers are to locals.
        unsafe { call!(self, nvrtcVersion(&mut major, &mut minor)) }.map(|()| Version(major as u32, minor as u32))
    }
}

struct Program(&'static Nvrtc, nvrtcProgram);

impl Program {
    /// One of the program's products, given the calls for its size and its bytes.
    fn output(
        &self,
        size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> Status,
        get: unsafe extern "C" fn(nvrtcProgram, *mut std::ffi::c_char) -> Status,
    ) -> Result<Vec<u8>> {
        let mut len = 0;
        // SAFETY: the program is live, and the pointer is to a local.
        self.0.check("reading NVRTC's output", unsafe { size(self.1, &mut len) })?;
        let mut bytes = vec![0u8; len];
        // SAFETY: there is room for the size that was given.
        self.0.check("reading NVRTC's output", unsafe { get(self.1, bytes.as_mut_ptr().cast()) }).map(|()| bytes)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is live, and this is its only owner.
        unsafe { (self.0.nvrtcDestroyProgram)(&mut self.1) };
    }
}

pub struct Cubin {
    pub code: Vec<u8>,
    /// The compiler's warnings, and each kernel's registers and spills.
    pub log: String,
}

impl Cubin {
    /// The digest of the rest, the log, a zero byte and the code. The driver would trust a damaged file.
    fn encode(&self) -> Vec<u8> {
        let rest = [self.log.as_bytes(), &[0], &self.code].concat();
        [blake3::hash(&rest).as_bytes(), &rest[..]].concat()
    }

    fn decode(file: &[u8]) -> Option<Self> {
        let (_, rest) = file.split_first_chunk().filter(|(digest, rest)| blake3::hash(rest) == **digest)?;
        let end = rest.iter().position(|byte| *byte == 0)?;
        Some(Self { log: String::from_utf8_lossy(&rest[..end]).into_owned(), code: rest[end + 1..].to_vec() })
    }
}

type Slot = Arc<OnceLock<Result<Arc<Cubin>>>>;

/// The ranks of a process share one, and so compile each module once.
pub struct Compiler {
    nvrtc: &'static Nvrtc,
    pub(crate) version: Version,
    pub(crate) cache: PathBuf,
    pub(crate) folder: PathBuf,
    built: Mutex<HashMap<(Module, u32), Slot>>,
}

impl Compiler {
    /// For a driver of CUDA's major version `cuda`. It needs no driver itself.
    pub fn new(cuda: u32, cache: &Path) -> Result<Self> {
        let nvrtc = Nvrtc::get(cuda)?;
        Ok(Self {
            nvrtc,
            version: nvrtc.version()?,
            cache: cache.to_owned(),
            folder: cache.join("kernels"),
            built: Mutex::default(),
        })
    }

    /// The card's own if NVRTC knows it, else the first of its generation. Those between may be Tegra's alone.
    pub(crate) fn architecture_for(&self, card: &Card, cuda: u32) -> Result<u32> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.nvrtc, nvrtcGetNumSupportedArchs(&mut count)) }?;
        let mut known = vec![0; count as usize];
        // SAFETY: there is room for the count that was given.
        unsafe { call!(self.nvrtc, nvrtcGetSupportedArchs(known.as_mut_ptr())) }?;
        let runs = |known: &u32| [card.architecture, card.architecture / 10 * 10].contains(known);
        known.into_iter().map(|known| known as u32).filter(runs).max().ok_or_else(|| {
            let cause = format!("NVRTC {} is too old for {card}, which is sm_{}", self.version, card.architecture);
            Diagnostic::new(
                cause,
                format!("run `{}`, and set {OVERRIDE} if this one is still found first", Nvrtc::upgrade(cuda)),
            )
            .at(self.nvrtc.path.display())
        })
    }

    /// Builds the modules on all cores.
    pub fn build_all(&self, modules: &[Module], architecture: u32) -> Result<Vec<Arc<Cubin>>> {
        let next = AtomicUsize::new(0);
        let work = || {
            while let Some(module) = modules.get(next.fetch_add(1, Ordering::Relaxed)) {
                _ = self.build(module, architecture);
            }
        };
        thread::scope(|scope| {
            for _ in 1..thread::available_parallelism().map_or(1, usize::from).min(modules.len()) {
                // NVRTC recurses deeply. With fewer threads it is only slower.
                _ = thread::Builder::new().stack_size(16 << 20).spawn_scoped(scope, work);
            }
            work();
        });
        modules.iter().map(|module| self.build(module, architecture)).collect()
    }

    pub fn build(&self, module: &Module, architecture: u32) -> Result<Arc<Cubin>> {
        let key = (module.clone(), architecture);
        let slot = Arc::clone(self.built.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_default());
        slot.get_or_init(|| self.fetch(module, architecture).map(Arc::new)).clone()
    }

    fn fetch(&self, module: &Module, architecture: u32) -> Result<Cubin> {
        let (source, target) = (module.source(), format!("--gpu-architecture={}", module.target(architecture)));
        let options: Vec<_> = Module::OPTIONS.into_iter().chain(OPTIONS).chain([target.as_str()]).collect();
        let digest = blake3::hash(format!("{options:?}\n{source}").as_bytes()).to_hex();
        let path = self.folder.join(format!("{module}-sm_{architecture}-{}-{:.32}", self.version, &*digest));
        let cached = path.metadata().is_ok_and(|file| file.len() <= MOST_CACHED_BYTES).then(|| std::fs::read(&path));
        if let Some(cubin) = cached.and_then(|file| Cubin::decode(&file.ok()?)) {
            return Ok(cubin);
        }
        let cubin = self.compile(&module.to_string(), &source, &options)?;
        // A cache that cannot be written costs only time.
        _ = self.store(&path, &cubin);
        Ok(cubin)
    }

    fn store(&self, path: &Path, cubin: &Cubin) -> std::io::Result<()> {
        std::fs::create_dir_all(&self.folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(&self.folder)?;
        draft.write_all(&cubin.encode())?;
        draft.persist(path).map(drop).map_err(Into::into)
    }

    fn compile(&self, name: &str, source: &str, options: &[&str]) -> Result<Cubin> {
        let terminated = |text: &str| CString::new(text).map_err(Diagnostic::bug);
        let (nvrtc, file, source, mut raw) = (self.nvrtc, terminated(name)?, terminated(source)?, null_mut());
        let options = options.iter().copied().map(terminated).collect::<Result<Vec<_>>>()?;
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the strings end in zeros, and there are no headers.
        unsafe { call!(nvrtc, nvrtcCreateProgram(&mut raw, source.as_ptr(), file.as_ptr(), 0, null(), null())) }?;
        let program = Program(nvrtc, raw);
        // SAFETY: the program is live, and the count is that of the options.
        let compiled = unsafe { call!(nvrtc, nvrtcCompileProgram(raw, pointers.len() as i32, pointers.as_ptr())) };
        let log = program.output(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)?;
        let log = String::from_utf8_lossy(&log).replace('\0', "");
        compiled.map_err(|error| {
            Diagnostic::new(format!("cannot compile {name}: {}\n{}", error.cause, log.trim()), error.remedy)
        })?;
        Ok(Cubin { code: program.output(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)?, log })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_cache_file_is_not_used() {
        let mut file = Cubin { code: vec![0, 1, 2], log: "40 registers".to_owned() }.encode();
        let whole = Cubin::decode(&file).unwrap();
        assert_eq!((&whole.code[..], whole.log.as_str()), (&[0, 1, 2][..], "40 registers"));
        assert!((0..file.len()).all(|len| Cubin::decode(&file[..len]).is_none()));
        *file.last_mut().unwrap() ^= 1;
        assert!(Cubin::decode(&file).is_none());
    }
}
