//! Replies to a prompt with the `decode` program, whose caches let it read each token once.

#[cfg(feature = "probe")]
pub mod probe;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use ftc_formats::description;
use ftc_formats::model::ModelFiles;
use ftc_formats::text::TextCodec;
use ftc_ir::plan::Port;
use ftc_ir::{Diagnostic, Plan, Result, Scalars, Verified, units};

use crate::batch::Batch;
use crate::collectives::Cluster;
use crate::device::{Executor, LocalDevices};
use crate::event::{Event, Observer, first_only};
use crate::export::Trained;
use crate::load::{self, Load};
use crate::random::Random;
use crate::{RunOptions, machine};

const MORE_ROOM: &str = "shorten the prompt, or compile with `--no-data` and a larger `data.max_len`";

/// A message to a model, and how to choose its reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prompt {
    /// The user's message. It goes through the chat template, if there is one.
    pub text: String,
    /// A system message.
    pub system: Option<String>,
    /// The longest reply. It also ends where the plan's room does.
    pub max_tokens: usize,
    /// 0 takes the likeliest token.
    pub temperature: f32,
}

impl Prompt {
    /// Asks for the likeliest reply of up to 128 tokens.
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), system: None, max_tokens: 128, temperature: 0.0 }
    }
}

/// A prompt as tokens that fit the plan.
pub struct Question<'a> {
    codec: &'a TextCodec,
    ids: Vec<u32>,
    max_tokens: usize,
    temperature: f32,
}

impl<'a> Question<'a> {
    pub fn new(plan: &Plan, codec: &'a TextCodec, prompt: &Prompt) -> Result<Self> {
        let (ids, room) = (codec.prompt(&prompt.text, prompt.system.as_deref())?, plan.reply_room());
        if ids.len() > room {
            let cause =
                format!("the prompt has {}, and the plan has room for {room}", units::plural(ids.len(), "token"));
            return Err(Diagnostic::new(cause, MORE_ROOM));
        }
        if let Some(id) = ids.iter().find(|id| **id as usize >= plan.model.vocabulary) {
            let cause = format!("the prompt has token {id}, beyond the vocabulary of {}", plan.model.vocabulary);
            return Err(Diagnostic::new(cause, "check that the tokenizer is the model's own"));
        }
        if !(0.0..f32::INFINITY).contains(&prompt.temperature) {
            let cause = format!("the temperature is {}", prompt.temperature);
            return Err(Diagnostic::new(cause, "give 0 for the likeliest reply, or a positive number such as 0.7"));
        }
        Ok(Self { codec, ids, max_tokens: prompt.max_tokens, temperature: prompt.temperature })
    }

    /// The reply, on the first rank. The others must [`assist`] meanwhile.
    pub fn answer(&self, executor: &mut Executor, stop: &AtomicBool, observer: Observer) -> Result<String> {
        let room = executor.plan().reply_room();
        let (mut ids, random) = (self.ids.clone(), Random::new(executor.plan().training.seed, "reply"));
        let mut reader = Reader::new(executor)?;
        for index in (0..self.max_tokens as u64).take_while(|_| !stop.load(Ordering::Relaxed)) {
            if ids.len() > room {
                let cause = format!("the reply is cut short, as the plan has room for {room} tokens with the prompt");
                observer(Event::Warning(Diagnostic::new(cause, MORE_ROOM)));
                break;
            }
            let next = choose(reader.logits_after(&ids)?, self.temperature, random.unit(index)).ok_or_else(|| {
                Diagnostic::new("the model's logits are not finite", "check its weights, or train with a lower rate")
            })?;
            if self.codec.stop_tokens().contains(&next) {
                break;
            }
            ids.push(next);
        }
        reader.finish()?;
        self.codec.decode_keeping(&ids[self.ids.len()..], &executor.plan().model.added.tokens)
    }
}

/// The tokenizer and template of the description in `described`, or else those of the model's and the spec's files.
pub fn codec(plan: &Plan, model: &ModelFiles, root: &Path, described: Option<&Path>) -> Result<TextCodec> {
    let trained = described.map_or(Ok(None), description::codec)?;
    trained.map_or_else(|| TextCodec::of(model, root, &plan.data.recipe), Ok)
}

/// Checks that each of the plan's samples can be asked.
pub fn check_samples(plan: &Plan, model: &ModelFiles, root: &Path) -> Result<()> {
    if plan.output.samples.is_empty() {
        return Ok(());
    }
    let codec = TextCodec::of(model, root, &plan.data.recipe)?;
    let check = |text: &String| Question::new(plan, &codec, &Prompt::new(text.as_str())).map(drop);
    plan.output.samples.iter().try_for_each(check).map_err(|error| error.in_field("output.samples"))
}

/// What the first rank tells the others before each pass.
const GO_ON: &[u8] = &[1];

/// One text on its way through the model. It holds the executor, as any other program would overwrite the caches.
struct Reader<'a, 'p> {
    executor: &'a mut Executor<'p>,
    batch: Batch,
    /// The tokens that the caches stand for.
    read: usize,
    logits: Vec<f32>,
}

impl<'a, 'p> Reader<'a, 'p> {
    fn new(executor: &'a mut Executor<'p>) -> Result<Self> {
        executor.drop_caches()?;
        let plan = executor.plan();
        let (batch, logits) = (Batch::new(plan.programs.decode.capacity.tokens), vec![0.0; plan.model.vocabulary]);
        Ok(Self { executor, batch, read: 0, logits })
    }

    /// The logits of the token that follows `text`, which has grown since the last call.
    fn logits_after(&mut self, text: &[u32]) -> Result<&[f32]> {
        for pass in text[self.read..].chunks(self.executor.plan().programs.decode.capacity.tokens) {
            self.executor.collectives().exchange(GO_ON)?;
            self.batch.continuation(pass, self.read, self.read + pass.len() == text.len());
            decode(self.executor, &self.batch)?;
            self.read += pass.len();
        }
        self.executor.fetch([(Port::Logits, &mut self.logits)])?;
        Ok(&self.logits)
    }

    /// Lets the other ranks go.
    fn finish(self) -> Result<()> {
        self.executor.collectives().exchange(&[]).map(drop)
    }
}

fn decode(executor: &mut Executor, batch: &Batch) -> Result<()> {
    let scalars = batch.feed(executor)?;
    executor.run(|programs| &programs.decode, scalars)
}

/// Runs empty passes, which lend this rank's shards to the first, until that one has its reply.
pub fn assist(executor: &mut Executor) -> Result<()> {
    let empty = Batch::new(0);
    while executor.collectives().exchange(&[])?[0] == GO_ON {
        decode(executor, &empty)?;
    }
    Ok(())
}

/// The token that `draw`, in `[0, 1)`, picks. `None` if the logits are not finite.
fn choose(logits: &[f32], temperature: f32, draw: f32) -> Option<u32> {
    logits.iter().all(|logit| logit.is_finite()).then_some(())?;
    let (best, top) = (0..).zip(logits).reduce(|best, next| if next.1 > best.1 { next } else { best })?;
    if temperature == 0.0 {
        return Some(best);
    }
    let weights = logits.iter().map(|logit| f64::from((logit - top) / temperature).exp());
    let mut rest = weights.clone().sum::<f64>() * f64::from(draw);
    let drawn = (0..).zip(weights).find(|(_, weight)| {
        rest -= weight;
        rest < 0.0
    });
    Some(drawn.map_or(best, |(token, _)| token))
}

/// Loads what the plan's run has trained, or its `base` model, and replies to `prompt`. All ranks run in this process.
pub fn generate(
    plan: &Verified,
    root: &Path,
    base: bool,
    prompt: &Prompt,
    options: &RunOptions,
    observer: Observer,
) -> Result<String> {
    let threads = machine::admit(plan, plan.target.ranks, options.threads)?;
    let devices = LocalDevices::open(plan, threads.len(), options, observer)?;
    let model = load::open_model(plan, root)?;
    let trained = Trained::to_try(plan, root, base, options, observer)?;
    let codec = codec(plan, &model, root, trained.description().as_deref())?;
    let question = Question::new(plan, &codec, prompt)?;
    let sources = trained.sources_to_try(plan, root, &model, options, observer)?;
    let cluster = Cluster::join(&plan.target, true, options.stall_timeout)?.on_stuck(options.on_stuck);
    let replies = cluster.run(|collectives| {
        devices.with_executor(collectives, &threads, |mut executor| {
            let rank = collectives.rank();
            load::load(&mut executor, &sources, Load::All, first_only(rank, observer))?;
            executor.run(|programs| &programs.prepare, Scalars::default())?;
            match rank {
                0 => question.answer(&mut executor, &options.stop, observer),
                _ => assist(&mut executor).map(|()| String::new()),
            }
        })
    })?;
    Ok(replies.concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_drawn_by_their_tempered_probability() {
        let logits = [0.0, 9f32.ln(), -1e30];
        assert_eq!(choose(&logits, 0.0, 0.0), Some(1));
        assert_eq!([0.09, 0.11, 0.999].map(|draw| choose(&logits, 1.0, draw).unwrap()), [0, 1, 1]);
        assert_eq!([0.24, 0.26].map(|draw| choose(&logits, 2.0, draw).unwrap()), [0, 1]);
        assert_eq!(choose(&[1.0, f32::NAN], 0.0, 0.5), None);
    }
}
