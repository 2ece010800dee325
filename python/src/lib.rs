//! `ftc._ftc`: the library's calls, with JSON for their results. `python/ftc` gives them their Python form.
//!
//! Each call that works lets go of the GIL, and takes it again only to call back.

mod call;
mod json;
mod plan;

use std::ffi::OsString;
use std::path::PathBuf;

use ftc::{CompileOptions, Setting};
use pyo3::prelude::*;

use call::{Call, raised};
use plan::Plan;

#[pyclass]
#[derive(Clone)]
struct Spec(ftc::Spec);

#[pymethods]
impl Spec {
    #[staticmethod]
    fn parse(text: &str, root: PathBuf) -> PyResult<Self> {
        ftc::Spec::parse(text, root).map(Self).map_err(raised)
    }

    #[staticmethod]
    fn load(py: Python, file: PathBuf) -> PyResult<Self> {
        py.detach(|| ftc::Spec::load(file)).map(Self).map_err(raised)
    }

    fn copy(&self) -> Self {
        self.clone()
    }

    fn set(&mut self, field: &str, ron: &str) -> PyResult<()> {
        self.0.set(field, Setting::ron(ron)).map(drop).map_err(raised)
    }

    fn text(&self) -> &str {
        self.0.text()
    }

    fn root(&self) -> PathBuf {
        self.0.root().to_owned()
    }

    fn compile(&self, py: Python, call: &Call, no_data: bool) -> PyResult<Plan> {
        let mut options = CompileOptions::default();
        (options.no_data, options.threads) = (no_data, call.threads);
        py.detach(|| self.0.compile(&options, |event| call.report(&event))).map(Plan).map_err(raised)
    }
}

/// Runs the `ftc` command, which was started as `program`, and gives its exit status.
#[pyfunction]
fn command(py: Python, program: Option<PathBuf>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| ftc::internal::command(program, arguments))
}

/// Looks for CUDA's libraries in the Python environment at `prefix` too. Gives the variables that NCCL is to have.
#[pyfunction]
fn prepare(prefix: PathBuf) -> Vec<(&'static str, &'static str)> {
    ftc::internal::hide_contained_panics();
    ftc_cuda::search_environment(prefix);
    ftc_cuda::NCCL_SETTINGS.into()
}

#[pymodule]
fn _ftc(module: &Bound<PyModule>) -> PyResult<()> {
    module.add("VERSION", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<Spec>()?;
    module.add_class::<Plan>()?;
    module.add_class::<Call>()?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(prepare, module)?)
}
