//! What a plan does with the result of its run.

use std::path::Path;

use ftc_runtime::{Generator, Losses, Observer};

use crate::{Evaluation, Event, ExportOptions, MergeOptions, Plan, Prompt, Result, RunOptions};

#[cfg(feature = "compiler")]
impl crate::Spec {
    /// As [`Self::compile`], for a job that has trained already, and so no longer needs the adapter that it started from.
    #[doc(hidden)]
    pub fn compile_trained(&self, options: &crate::CompileOptions, observer: Observer) -> Result<Plan> {
        self.compile_without_start(options, observer)
    }
}

impl Plan {
    /// Scores the evaluation records with the model that the plan's run left in its output folder: its export, its last
    /// checkpoint if that is newer, or [`RunOptions::checkpoint`].
    ///
    /// A plan for several nodes runs on all of them, as it trains, and each gets the result.
    pub fn evaluate(&self, options: &RunOptions, observer: impl Fn(Event) + Sync) -> Result<Evaluation> {
        ftc_runtime::evaluate(&self.verified, &self.root, false, options, &observer)
    }

    /// As [`Self::evaluate`], with the model as the run started: quantized as the plan says, and with `init_from`.
    pub fn evaluate_base(&self, options: &RunOptions, observer: impl Fn(Event) + Sync) -> Result<Evaluation> {
        ftc_runtime::evaluate(&self.verified, &self.root, true, options, &observer)
    }

    /// The reply of the model that the plan's run left in its output folder. All ranks run in this process.
    ///
    /// With the `compiler` feature, generation gets a plan of its own, with room for the model's context.
    pub fn generate(&self, prompt: &Prompt, options: &RunOptions, observer: impl Fn(Event) + Sync) -> Result<String> {
        self.answer(std::slice::from_ref(prompt), false, options, &observer).map(|replies| replies.concat())
    }

    /// As [`Self::generate`], for many prompts, whose replies are written together and given in their order.
    pub fn generate_all(
        &self,
        prompts: &[Prompt],
        options: &RunOptions,
        observer: impl Fn(Event) + Sync,
    ) -> Result<Vec<String>> {
        self.answer(prompts, false, options, &observer)
    }

    /// As [`Self::generate`], with the model as the run started: quantized as the plan says, and with `init_from`.
    pub fn generate_base(
        &self,
        prompt: &Prompt,
        options: &RunOptions,
        observer: impl Fn(Event) + Sync,
    ) -> Result<String> {
        self.answer(std::slice::from_ref(prompt), true, options, &observer).map(|replies| replies.concat())
    }

    fn answer(&self, prompts: &[Prompt], base: bool, options: &RunOptions, observer: Observer) -> Result<Vec<String>> {
        let plan = cfg_select! {
            feature = "compiler" => &self.for_generation(prompts.len(), &Default::default())?,
            _ => self,
        };
        plan.generator(base, options, observer)?.answer(prompts)
    }

    #[doc(hidden)]
    pub fn generator<'a>(
        &'a self,
        base: bool,
        options: &'a RunOptions,
        observer: Observer<'a>,
    ) -> Result<Generator<'a>> {
        Generator::open(&self.verified, &self.root, base, options, observer)
    }

    /// Writes the trained model to `folder` as `transformers` loads it, whole or not at all. With
    /// [`MergeOptions::gguf`], the path is a file's.
    ///
    /// After 4-bit training the adapter goes into the dequantized base, which is what it was trained against, unless
    /// the options say otherwise.
    pub fn merge(
        &self,
        folder: impl AsRef<Path>,
        options: &MergeOptions,
        observer: impl Fn(Event) + Sync,
    ) -> Result<()> {
        let (plan, root, path) = (&self.verified, &*self.root, folder.as_ref());
        match options.gguf {
            None => ftc_runtime::merge(plan, root, path, options, &observer),
            Some(kind) => ftc_runtime::merge_to_gguf((plan, root, &self.shape()?), (path, kind), options, &observer),
        }
    }

    fn shape(&self) -> Result<ftc_ir::shape::Shape> {
        cfg_select! {
            feature = "compiler" => {
                let config = ftc_formats::model::ModelFiles::open(&self.root, &self.verified.model.source)?.config()?;
                ftc_compiler::shape(&ftc_compiler::Config::parse(&config.text, &config.place)?)
            }
            _ => Err(crate::Error::new("this ftc was built without the compiler, which a GGUF needs", "add its `compiler` feature")),
        }
    }

    /// Writes a checkpoint of the plan's run to `folder` as an adapter or a model, as the run would have exported it
    /// after that step. It needs no device, no data and no base weights. Gives the step.
    pub fn export(
        &self,
        folder: impl AsRef<Path>,
        options: &ExportOptions,
        observer: impl Fn(Event) + Sync,
    ) -> Result<usize> {
        ftc_runtime::export_checkpoint(&self.verified, &self.root, folder.as_ref(), options, &observer)
    }

    /// How to serve the adapter, where the servers' defaults do not.
    #[doc(hidden)]
    pub fn serving(&self) -> Option<String> {
        ftc_formats::card::serving(&self.verified)
    }

    /// The losses that the plan's run has logged so far, before and after any resume.
    #[doc(hidden)]
    pub fn losses(&self) -> Result<Losses> {
        Losses::read(&self.root.join(&self.verified.output.dir))
    }
}
