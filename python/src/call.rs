//! What one call of the library shares with Python while it runs.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ftc::{Checkpoint, Event, RunOptions};
use pyo3::prelude::*;

use crate::json;

mod exceptions {
    pyo3::import_exception!(ftc._errors, Error);
}

pub fn raised(error: ftc::Error) -> PyErr {
    let text = error.to_string();
    exceptions::Error::new_err((error.cause, error.remedy, error.place, error.field, text))
}

#[pyclass(frozen)]
pub struct Call {
    on_event: Py<PyAny>,
    pub stop: Arc<AtomicBool>,
    pub threads: Option<usize>,
    pub checkpoint: Option<Checkpoint>,
    /// The `ftc` command.
    program: Option<PathBuf>,
}

#[pymethods]
impl Call {
    #[new]
    fn new(
        on_event: Py<PyAny>,
        threads: Option<usize>,
        checkpoint: Option<&str>,
        program: Option<PathBuf>,
    ) -> PyResult<Self> {
        let checkpoint = checkpoint.map(str::parse).transpose().map_err(raised)?;
        Ok(Self { on_event, stop: Arc::default(), threads, checkpoint, program })
    }

    fn stop(&self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

impl Call {
    pub fn report(&self, event: &Event) {
        let Some(event) = json::event(event) else { return };
        // The wrapper keeps a callback's exception for the caller, so an error here means that it has left.
        if Python::try_attach(|py| self.on_event.call1(py, (event.to_string(),)).is_ok()) != Some(true) {
            self.stop();
        }
    }

    pub fn options(&self) -> RunOptions {
        let mut options = RunOptions::default();
        (options.stop, options.threads) = (Arc::clone(&self.stop), self.threads);
        (options.checkpoint, options.prober) = (self.checkpoint, self.program.clone());
        options
    }
}
