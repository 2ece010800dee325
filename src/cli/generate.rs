//! `ftc generate`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use crate::internal::Observer;
use crate::{Error, Prompt, RunOptions};
use clap::Args;
use ftc_formats::data::read_prompts;
use ftc_ir::printable;
use ftc_runtime::{Ending, Generator, Request};
use serde_json::json;

use super::trial::Trial;
use super::{Result, terminal};

/// The replies to a file's records that are written at once.
const SEQUENCES: usize = 32;

#[derive(Args)]
pub struct Generate {
    /// The user's message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, required_unless_present = "prompts")]
    prompt: Option<String>,
    /// Records that each have a `prompt` or `messages`; prints a JSON line for each
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompts: Option<PathBuf>,
    #[command(flatten)]
    replies: Replies,
}

#[derive(Args)]
pub struct Replies {
    /// Ask the model as it was before training
    #[arg(long)]
    pub base: bool,
    /// A system message
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub system: Option<String>,
    /// The longest reply [default: 128, and in a chat 1024]
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// 0 takes the likeliest token each time
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = temperature)]
    temperature: f32,
    /// With a temperature, draw only among the likeliest tokens that together have this probability
    #[arg(long, value_name = "P", value_parser = top_p)]
    top_p: Option<f32>,
    /// With a temperature, what the draws depend on [default: train.seed]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    #[command(flatten)]
    pub trial: Trial,
}

fn temperature(text: &str) -> std::result::Result<f32, &'static str> {
    text.parse().ok().filter(|value| (0.0..f32::INFINITY).contains(value)).ok_or("give a number of 0 or more")
}

fn top_p(text: &str) -> std::result::Result<f32, &'static str> {
    text.parse()
        .ok()
        .filter(|value| (f32::MIN_POSITIVE..=1.0).contains(value))
        .ok_or("give a number above 0 and at most 1")
}

impl Replies {
    /// A prompt with these settings and no text.
    pub fn settings(&self, max_tokens: usize, observer: Observer) -> Prompt {
        if self.temperature == 0.0 && (self.top_p.is_some() || self.seed.is_some()) {
            let cause = "at a temperature of 0 nothing is drawn, so `--top-p` and `--seed` change nothing";
            observer(crate::Event::Warning(Error::new(cause, "add `--temperature`, such as 0.7")));
        }
        let mut prompt = Prompt::new("");
        (prompt.system, prompt.max_tokens) = (self.system.clone(), self.max_tokens.unwrap_or(max_tokens));
        (prompt.temperature, prompt.top_p, prompt.seed) = (self.temperature, self.top_p.unwrap_or(1.0), self.seed);
        prompt
    }
}

impl Generate {
    pub fn run(self, observer: Observer) -> Result {
        let (Replies { base, trial, .. }, mut prompt) = (&self.replies, self.replies.settings(128, observer));
        if let Some(file) = &self.prompts {
            return trial.generate((*base, SEQUENCES), observer, |generator, options| {
                reply_to_records(file, &prompt, (generator, options), observer)
            });
        }
        prompt.text = self.prompt.unwrap_or_default();
        trial.generate((*base, 1), observer, |generator, _| {
            terminal::result(&(generator.answer(&[prompt])?.concat() + "\n"))
        })
    }
}

fn reply_to_records(
    file: &Path,
    settings: &Prompt,
    (generator, options): (&Generator, &RunOptions),
    observer: Observer,
) -> Result {
    let (Generator { plan, codec, .. }, mut records, mut requests) = (generator, Vec::new(), Vec::new());
    read_prompts(file, (&plan.data.recipe, settings.system.as_deref()), codec, &mut |record, ids| {
        requests.push(Request::new(plan, ids, settings, records.len())?);
        records.push(record);
        Ok(())
    })?;
    if records.is_empty() {
        return Err(Error::new("the file has no records", "give each a `prompt` or `messages`").at(file.display()));
    }
    generator.run(|write| {
        let (mut waiting, mut printed) = (BTreeMap::new(), 0);
        write(&requests, &mut |reply| {
            let Some(ending) = reply.ending else { return Ok(()) };
            reply.cut_short(plan).into_iter().for_each(observer);
            let line = json!({
                "reply": reply.text(plan, codec)?,
                "finish_reason": if ending == Ending::Stop { "stop" } else { "length" },
                "tokens": reply.said().len(),
                "record": records[reply.request],
            });
            waiting.insert(reply.request, line);
            while let Some(line) = waiting.remove(&printed) {
                printed += 1;
                // Its escapes are JSON's too.
                if terminal::stream(&printable(&format!("{line}\n")))?.is_break() {
                    options.stop.store(true, Ordering::Relaxed);
                }
            }
            Ok(())
        })
    })
}
