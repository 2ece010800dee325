//! Shows events: as a progress bar on a terminal, and as plain lines elsewhere.

use std::io::IsTerminal;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::Event;
use console::style;
use ftc_ir::printable;
use ftc_ir::units::{bytes, duration};
use indicatif::{ProgressBar, ProgressStyle};

use super::terminal;

/// The newest step's weight in the running means behind the rate and the time left.
const SMOOTHING: f64 = 0.2;
/// Smaller transfers are over before a plain line about them could be of use.
const WORTH_A_LINE: u64 = 64 << 20;

#[derive(Default)]
pub struct Progress(Mutex<State>);

#[derive(Default)]
struct State {
    /// What is under way, and its bar if standard error is a terminal.
    task: Option<(String, Option<ProgressBar>)>,
    steps: usize,
    /// Running means of a step's tokens and seconds.
    pace: Option<(f64, f64)>,
}

impl Progress {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn clear(&self) {
        self.state().clear();
    }

    /// Runs `print` with the bar out of its way.
    pub fn suspend(&self, print: impl FnOnce()) {
        let bar = self.state().bar().cloned();
        match bar {
            Some(bar) => bar.suspend(print),
            None => print(),
        }
    }

    pub fn show(&self, event: Event) {
        let note = |text: String| self.suspend(|| terminal::note(&text));
        match event {
            Event::Progress { what, done, total, .. } => self.state().transfer(what, done, total),
            Event::Started { done_steps, steps, threads, kernels, .. } => {
                note(format!("training with {kernels} kernels on {}", ftc_ir::units::plural(threads, "thread")));
                let mut state = self.state();
                state.steps = steps;
                state.begin("training".to_owned(), steps as u64, "{bar:24} {pos}/{len}  {msg}");
                state.bar().inspect(|bar| bar.set_position(done_steps as u64));
            }
            Event::Step(crate::Step { step, loss, tokens, seconds, reward, .. }) => {
                let figure = reward.map_or(format!("loss {loss:.4}"), |reward| format!("reward {reward:.4}"));
                self.state().step(step, &figure, tokens as f64, seconds)
            }
            Event::Evaluated(crate::Evaluation { step, reward: Some(reward), .. }) => {
                note(format!("evaluation reward at step {step}: {reward:.4}"))
            }
            Event::Evaluated(crate::Evaluation { step, loss, .. }) => {
                note(format!("evaluation loss at step {step}: {loss:.4}"))
            }
            Event::Saved { step, .. } => note(format!("saved a checkpoint of step {step}")),
            Event::Sample { prompt, reply, trained, .. } => self.suspend(|| {
                let title = format!("{} training: {}", if trained { "after" } else { "before" }, printable(&prompt));
                let reply = printable(reply.trim()).replace('\n', "\n    ");
                if let Err(error) = terminal::stream(&format!("{}\n    {reply}\n", style(title).bold())) {
                    terminal::warn(&error);
                }
            }),
            Event::Note(text) => note(text),
            Event::Warning(warning) => self.suspend(|| terminal::warn(&warning)),
            _ => {}
        }
    }
}

impl State {
    fn bar(&self) -> Option<&ProgressBar> {
        self.task.as_ref()?.1.as_ref()
    }

    fn clear(&mut self) {
        if let Some((_, Some(bar))) = self.task.take() {
            bar.finish_and_clear();
        }
    }

    fn begin(&mut self, task: String, length: u64, template: &str) {
        self.clear();
        let style = ProgressStyle::with_template(template).ok().filter(|_| std::io::stderr().is_terminal());
        let bar = style.map(|style| ProgressBar::new(length).with_style(style).with_prefix(printable(&task)));
        self.task = Some((task, bar.filter(|bar| !bar.is_hidden())));
    }

    fn transfer(&mut self, what: String, done: u64, total: u64) {
        if self.task.as_ref().is_none_or(|(task, _)| *task != what) {
            self.begin(what.clone(), total, "{bar:24} {prefix}  {bytes}/{total_bytes}");
            if self.bar().is_none() && total >= WORTH_A_LINE {
                terminal::note(&format!("{what} ({})", bytes(total as usize)));
            }
        }
        if let Some(bar) = self.bar() {
            if done < total { bar.set_position(done) } else { bar.finish_and_clear() }
        }
    }

    fn step(&mut self, step: usize, figure: &str, tokens: f64, seconds: f64) {
        let blend = |mean: f64, newest: f64| mean + SMOOTHING * (newest - mean);
        let (tokens, seconds) =
            self.pace.map_or((tokens, seconds), |pace| (blend(pace.0, tokens), blend(pace.1, seconds)));
        self.pace = Some((tokens, seconds));
        let left = duration(seconds * self.steps.saturating_sub(step) as f64);
        let line = format!("{figure}  {:.0} tokens/s  {left} left", tokens / seconds);
        match self.bar() {
            Some(bar) => {
                bar.set_position(step as u64);
                bar.set_message(line);
            }
            None => terminal::note(&format!("step {step}/{}  {line}", self.steps)),
        }
    }
}
