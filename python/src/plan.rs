//! A compiled job, and all that it can do.

use std::path::PathBuf;
use std::sync::Arc;

use ftc::{CompileOptions, ExportOptions, MergeOptions, Prompt, RewardFunction};
use pyo3::prelude::*;

use crate::call::{Call, raised};
use crate::json;

#[pyclass(frozen)]
pub struct Plan(pub ftc::Plan);

/// The system message, `max_tokens`, the temperature, `top_p` and the seed.
type Sampling = (Option<String>, usize, f32, f32, Option<u64>);

fn reward_function(function: Py<PyAny>) -> RewardFunction {
    RewardFunction::new(move |reply| {
        let ask = |py: Python| function.call1(py, (json::reply(reply).to_string(),))?.extract::<f64>(py);
        Ok(Python::try_attach(|py| ask(py).map_err(|error| error.to_string())).ok_or("Python has exited")??)
    })
}

#[pymethods]
impl Plan {
    #[staticmethod]
    fn load(py: Python, file: PathBuf) -> PyResult<Self> {
        py.detach(|| ftc::Plan::load(file)).map(Self).map_err(raised)
    }

    fn save(&self, py: Python, file: PathBuf) -> PyResult<()> {
        py.detach(|| ftc::internal::check_plan_file(&file).and_then(|()| self.0.save(file))).map_err(raised)
    }

    fn summary(&self) -> String {
        self.0.summary().to_string()
    }

    fn figures(&self) -> String {
        json::figures(&self.0.figures()).to_string()
    }

    fn explain(&self, py: Python, full: bool) -> String {
        py.detach(|| self.0.explain(full))
    }

    fn page(&self, py: Python) -> String {
        py.detach(|| self.0.explain_html())
    }

    fn train(
        &self,
        py: Python,
        call: &Call,
        run: (bool, bool, Option<usize>),
        reward: Option<Py<PyAny>>,
    ) -> PyResult<String> {
        let mut options = call.options();
        (options.resume, options.overwrite, options.stop_after) = run;
        options.reward = reward.map(reward_function);
        let outcome = py.detach(|| self.0.train(&options, |event| call.report(&event))).map_err(raised)?;
        Ok(json::outcome(&outcome).to_string())
    }

    fn evaluate(&self, py: Python, call: &Call, base: bool, reward: Option<Py<PyAny>>) -> PyResult<String> {
        let mut options = call.options();
        options.reward = reward.map(reward_function);
        let evaluate = if base { ftc::Plan::evaluate_base } else { ftc::Plan::evaluate };
        let evaluation = py.detach(|| evaluate(&self.0, &options, |event| call.report(&event)));
        Ok(json::evaluation(&evaluation.map_err(raised)?).to_string())
    }

    fn generate(
        &self,
        py: Python,
        call: &Call,
        base: bool,
        texts: Vec<String>,
        like: Sampling,
    ) -> PyResult<Vec<String>> {
        let prompt = |text| {
            let mut prompt = Prompt::new(text);
            (prompt.system, prompt.max_tokens, prompt.temperature, prompt.top_p, prompt.seed) = like.clone();
            prompt
        };
        let prompts = Vec::from_iter(texts.into_iter().map(prompt));
        py.detach(|| {
            let plan = self.0.for_generation(prompts.len(), &CompileOptions::default())?;
            plan.generator(base, &call.options(), &|event| call.report(&event))?.answer(&prompts)
        })
        .map_err(raised)
    }

    fn merge(&self, py: Python, call: &Call, path: PathBuf, gguf: Option<&str>, flags: [bool; 3]) -> PyResult<()> {
        let mut options = MergeOptions::default();
        (options.stop, options.threads, options.checkpoint) = (Arc::clone(&call.stop), call.threads, call.checkpoint);
        [options.overwrite, options.f32, options.onto_original] = flags;
        options.gguf = gguf.map(str::parse).transpose().map_err(raised)?;
        py.detach(|| self.0.merge(path, &options, |event| call.report(&event))).map_err(raised)
    }

    fn export(&self, py: Python, call: &Call, folder: PathBuf, overwrite: bool) -> PyResult<usize> {
        let mut options = ExportOptions::default();
        (options.stop, options.checkpoint, options.overwrite) = (Arc::clone(&call.stop), call.checkpoint, overwrite);
        py.detach(|| self.0.export(folder, &options, |event| call.report(&event))).map_err(raised)
    }
}
