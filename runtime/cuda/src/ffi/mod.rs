//! NVIDIA's libraries: where they are, the entry points that ftc uses, and what is said when one is missing.
//!
//! cudarc supplies the types and the prototypes. Its own loader is not used: it panics, takes no path, and may pair a
//! library with a driver that is too old for it.

mod search;
mod tables;

use std::error::Error;
use std::ffi::{CStr, c_char};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ftc_ir::{Diagnostic, Result};
use libloading::os::unix::{Library, RTLD_LAZY, RTLD_LOCAL};

pub use search::{OVERRIDE, search_environment};
pub use tables::{Blas, Driver, Nccl, Nvrtc};

/// What an entry point returns. A plain number, since a newer library has values that no enum here lists. 0 is success.
pub type Status = u32;

/// The major versions of CUDA whose libraries ftc can use, newest first.
const MAJORS: [u32; 2] = [13, 12];

/// The entry points of one library.
pub trait Table: Sized {
    fn bind(library: &Library, path: &Path) -> Result<Self, String>;
}

/// How a library is named.
struct Names {
    title: &'static str,
    /// Its file, given the major version of CUDA.
    file: fn(u32) -> String,
    /// Its wheels for CUDA 12 and 13.
    wheels: [&'static str; 2],
}

const NVRTC: Names = Names {
    title: "NVRTC",
    file: |major| format!("libnvrtc.so.{major}"),
    wheels: ["nvidia-cuda-nvrtc-cu12", "'nvidia-cuda-nvrtc==13.*'"],
};
const BLAS: Names = Names {
    title: "cuBLASLt",
    file: |major| format!("libcublasLt.so.{major}"),
    wheels: ["nvidia-cublas-cu12", "'nvidia-cublas==13.*'"],
};
const NCCL: Names =
    Names { title: "NCCL", file: |_| "libnccl.so.2".to_owned(), wheels: ["nvidia-nccl-cu12", "nvidia-nccl-cu13"] };

/// Libraries stay loaded, as their threads and exit handlers outlive any use of them.
fn open(path: &Path) -> Result<&'static Library, String> {
    // SAFETY: the initializers of NVIDIA's libraries are sound to run.
    let library = unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_LOCAL) };
    library.map(|library| &*Box::leak(Box::new(library))).map_err(|error| error.source().unwrap_or(&error).to_string())
}

/// The first of `paths` that loads and has every entry point, or why those that exist do not.
fn first<T: Table>(paths: impl IntoIterator<Item = PathBuf>) -> Result<T, String> {
    let mut reasons = String::new();
    for path in paths {
        match open(&path).map(|library| T::bind(library, &path)) {
            Ok(Ok(table)) => return Ok(table),
            Ok(Err(error)) => reasons += &format!("; {error}"),
            Err(error) if path.is_file() => reasons += &format!("; {error}"),
            Err(_) => {}
        }
    }
    Err(reasons)
}

impl Names {
    fn install(&self, cuda: u32) -> String {
        format!("pip install {}", self.wheels[usize::from(cuda >= 13)])
    }

    /// For a driver of CUDA's major version `cuda`, which runs the libraries of older ones too.
    fn find<T: Table>(&self, cuda: u32) -> Result<T> {
        let mut files: Vec<_> = MAJORS.into_iter().filter(|major| *major <= cuda).map(self.file).collect();
        files.dedup();
        let folders = search::folders();
        first(folders.iter().flat_map(|folder| files.iter().map(|file| folder.join(file)))).map_err(|reasons| {
            let remedy = match search::chosen() {
                Some(_) => format!("add its folder to {OVERRIDE}, or unset that and run `{}`", self.install(cuda)),
                None => format!("run `{}`, or set {OVERRIDE} to the folders of CUDA's libraries", self.install(cuda)),
            };
            Diagnostic::new(format!("cannot load {} ({}){reasons}", self.title, files.join(" or ")), remedy)
        })
    }
}

impl Driver {
    /// The error lists the files that exist and do not work, and is empty if there are none.
    pub fn get() -> Result<&'static Self, String> {
        static DRIVER: OnceLock<Result<Driver, String>> = OnceLock::new();
        let paths = || search::driver_folders().into_iter().map(|folder| folder.join("libcuda.so.1"));
        DRIVER.get_or_init(|| first(paths())).as_ref().map_err(Clone::clone)
    }
}

impl Nvrtc {
    pub fn get(cuda: u32) -> Result<&'static Self> {
        static FOUND: OnceLock<Result<Nvrtc>> = OnceLock::new();
        let load = || {
            // NVRTC opens its built-in functions by name alone, which finds them in a wheel only once they are loaded.
            NVRTC.find(cuda).inspect(|nvrtc: &Self| search::builtins(&nvrtc.path).for_each(|path| _ = open(&path)))
        };
        FOUND.get_or_init(load).as_ref().map_err(Clone::clone)
    }

    pub fn upgrade(cuda: u32) -> String {
        NVRTC.install(cuda).replace("install", "install --upgrade")
    }
}

impl Blas {
    pub fn get(cuda: u32) -> Result<&'static Self> {
        static FOUND: OnceLock<Result<Blas>> = OnceLock::new();
        FOUND.get_or_init(|| BLAS.find(cuda)).as_ref().map_err(Clone::clone)
    }
}

impl Nccl {
    pub fn get(cuda: u32) -> Result<&'static Self> {
        static FOUND: OnceLock<Result<Nccl>> = OnceLock::new();
        FOUND.get_or_init(|| NCCL.find(cuda)).as_ref().map_err(Clone::clone)
    }
}

/// # Safety
///
/// `string` is null, or points to a string that ends in a zero byte.
pub unsafe fn text(string: *const c_char) -> String {
    // SAFETY: the caller's promise.
    if string.is_null() { String::new() } else { unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned() }
}

/// Calls an entry point of a table, and turns its status into a `Result` with the table's `check`.
macro_rules! call {
    ($table:expr, $name:ident($($argument:expr),* $(,)?)) => {{
        let table = $table;
        table.check(stringify!($name), (table.$name)($($argument),*))
    }};
}

pub(crate) use call;
