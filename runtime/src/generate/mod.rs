//! Replies to prompts: from text to requests that fit the plan, and back.

mod decoder;
#[cfg(feature = "probe")]
pub mod probe;

use std::path::Path;
use std::sync::atomic::AtomicBool;

pub use decoder::{Ending, Progress, Request, decode};
use ftc_formats::description;
use ftc_formats::model::ModelFiles;
use ftc_formats::text::TextCodec;
use ftc_ir::{Diagnostic, Plan, Result, Scalars, Verified, units};

use crate::collectives::Cluster;
use crate::device::{Executor, LocalDevices};
use crate::event::{Event, Observer, first_only};
use crate::export::Trained;
use crate::load::{self, Load};
use crate::random::Random;
use crate::{RunOptions, machine};

/// A message to a model, and how to choose its reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Prompt {
    /// The user's message. It goes through the chat template, if there is one.
    pub text: String,
    /// A system message.
    pub system: Option<String>,
    /// The longest reply. It also ends where the model's context does.
    pub max_tokens: usize,
    /// 0 takes the likeliest token.
    pub temperature: f32,
    /// Draws only among the likeliest tokens that together have this probability.
    pub top_p: f32,
    /// The default is `train.seed`. Each draw depends on it, the prompt's place in its list and the token's position.
    pub seed: Option<u64>,
}

impl Prompt {
    /// Asks for the likeliest reply of up to 128 tokens.
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), system: None, max_tokens: 128, temperature: 0.0, top_p: 1.0, seed: None }
    }
}

fn more_room(plan: &Plan) -> &'static str {
    match plan.trains() {
        true => "shorten the prompt, or compile with `--no-data` and a larger `data.max_len`",
        false => "shorten the prompt; the room is the model's context, as far as memory allows",
    }
}

impl Request {
    /// For the prompt `ids`, at `place` in its list, with the settings of `like`.
    pub fn new(plan: &Plan, ids: Vec<u32>, like: &Prompt, place: usize) -> Result<Self> {
        let (&Prompt { max_tokens, temperature, top_p, seed, .. }, room) = (like, plan.reply_room());
        if !(1..=room).contains(&ids.len()) {
            let cause =
                format!("the prompt has {}, and the plan has room for {room}", units::plural(ids.len(), "token"));
            return Err(Diagnostic::new(cause, more_room(plan)));
        }
        if let Some(id) = ids.iter().find(|id| **id as usize >= plan.model.vocabulary) {
            let cause = format!("the prompt has token {id}, beyond the vocabulary of {}", plan.model.vocabulary);
            return Err(Diagnostic::new(cause, "check that the tokenizer is the model's own"));
        }
        if !(0.0..f32::INFINITY).contains(&temperature) {
            let cause = format!("the temperature is {temperature}");
            return Err(Diagnostic::new(cause, "give 0 for the likeliest reply, or a positive number such as 0.7"));
        }
        if !(f32::MIN_POSITIVE..=1.0).contains(&top_p) {
            return Err(Diagnostic::new(format!("`top_p` is {top_p}"), "give a number above 0 and at most 1"));
        }
        let random = Random::new(seed.unwrap_or(plan.training.seed), "reply").fork(place as u64);
        Ok(Self { prompt: ids, replies: 1, random, max_tokens, temperature, top_p })
    }

    /// The same for the prompt's own text.
    pub fn of(plan: &Plan, codec: &TextCodec, prompt: &Prompt, place: usize) -> Result<Self> {
        Self::new(plan, codec.prompt(&prompt.text, prompt.system.as_deref())?, prompt, place)
    }
}

impl Progress<'_> {
    /// Its tokens without the one that ended it.
    pub fn said(&self) -> &[u32] {
        &self.tokens[..self.tokens.len() - usize::from(self.ending == Some(Ending::Stop))]
    }

    /// What a user reads of it.
    pub fn text(&self, plan: &Plan, codec: &TextCodec) -> Result<String> {
        codec.decode_keeping(self.said(), &plan.model.added.tokens)
    }

    /// A warning, if the plan's room has ended it.
    pub fn cut_short(&self, plan: &Plan) -> Option<Event> {
        (self.ending == Some(Ending::Room)).then(|| {
            let cause = format!(
                "the reply is cut short, as the plan has room for {} tokens with the prompt",
                plan.reply_room()
            );
            Event::Warning(Diagnostic::new(cause, more_room(plan)))
        })
    }
}

/// Takes part in the replies that other ranks write.
pub fn assist(executor: &mut Executor) -> Result<()> {
    decode(executor, &[], (&[], &AtomicBool::new(false)), &mut |_| Ok(()))
}

/// The text of each request's reply. The other ranks must [`assist`] meanwhile.
pub fn answer(
    executor: &mut Executor,
    requests: &[Request],
    (codec, stop): (&TextCodec, &AtomicBool),
    observer: Observer,
) -> Result<Vec<String>> {
    let (plan, mut texts) = (executor.plan(), vec![String::new(); requests.len()]);
    decode(executor, requests, (codec.stop_tokens(), stop), &mut |reply| {
        if reply.ending.is_some() {
            reply.cut_short(plan).into_iter().for_each(observer);
            texts[reply.request] = reply.text(plan, codec)?;
        }
        Ok(())
    })?;
    Ok(texts)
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
    let check = |text: &String| Request::of(plan, &codec, &Prompt::new(text.as_str()), 0).map(drop);
    plan.output.samples.iter().try_for_each(check).map_err(|error| error.in_field("output.samples"))
}

/// What the plan's run has trained, or its base model, with all but the weights at hand. All ranks run in this process.
pub struct Generator<'a> {
    /// What it was opened with.
    pub plan: &'a Verified,
    /// As the run trained with it.
    pub codec: TextCodec,
    root: &'a Path,
    options: &'a RunOptions,
    observer: Observer<'a>,
    threads: Vec<usize>,
    devices: LocalDevices<'a>,
    model: ModelFiles,
    trained: Trained,
}

/// Writes the replies to some requests.
pub type Replier<'a> = &'a mut dyn FnMut(&[Request], &mut dyn FnMut(Progress) -> Result<()>) -> Result<()>;

impl<'a> Generator<'a> {
    /// Reads no weights, so that a bad prompt is refused at once.
    pub fn open(
        plan: &'a Verified,
        root: &'a Path,
        base: bool,
        options: &'a RunOptions,
        observer: Observer<'a>,
    ) -> Result<Self> {
        let threads = machine::admit(plan, plan.target.ranks, options.threads)?;
        let devices = LocalDevices::open(plan, threads.len(), options, observer)?;
        let model = load::open_model(plan, root)?;
        let trained = Trained::to_try(plan, root, base, options, observer)?;
        let codec = codec(plan, &model, root, trained.description().as_deref())?;
        Ok(Self { plan, codec, root, options, observer, threads, devices, model, trained })
    }

    /// Loads the weights, and runs `work` on the first rank. The others assist each time that it says so.
    fn on_first_rank<T: Send>(&self, work: impl Fn(&mut Executor) -> Result<T> + Sync) -> Result<T> {
        let Self { plan, options, observer, .. } = *self;
        let sources = self.trained.sources_to_try(plan, self.root, &self.model, options, observer)?;
        let cluster = Cluster::join(&plan.target, true, options.stall_timeout)?.on_stuck(options.on_stuck);
        let results = cluster.run(|collectives| {
            self.devices.with_executor(collectives, &self.threads, |mut executor| {
                load::load(&mut executor, &sources, Load::All, first_only(collectives.rank(), observer))?;
                executor.run(|programs| &programs.prepare, Scalars::default())?;
                let result = (collectives.rank() == 0).then(|| work(&mut executor)).transpose()?;
                while executor.on_any_rank(false)? {
                    assist(&mut executor)?;
                }
                Ok(result)
            })
        })?;
        results.into_iter().flatten().next().ok_or_else(|| Diagnostic::bug("a job has no first rank"))
    }

    /// Loads the weights, and lends `work` the means to have replies written.
    pub fn run(&self, work: impl Fn(Replier) -> Result<()> + Sync) -> Result<()> {
        self.on_first_rank(|executor| {
            work(&mut |requests, listen| {
                executor.on_any_rank(true)?;
                decode(executor, requests, (self.codec.stop_tokens(), &self.options.stop), listen)
            })
        })
    }

    /// Loads the weights, and gives each prompt's reply.
    pub fn answer(&self, prompts: &[Prompt]) -> Result<Vec<String>> {
        let request = |(place, prompt)| {
            let placed =
                |error: Diagnostic| if prompts.len() > 1 { error.at(format!("prompts[{place}]")) } else { error };
            Request::of(self.plan, &self.codec, prompt, place).map_err(placed)
        };
        let requests = prompts.iter().enumerate().map(request).collect::<Result<Vec<_>>>()?;
        self.on_first_rank(|executor| {
            executor.on_any_rank(true)?;
            answer(executor, &requests, (&self.codec, &self.options.stop), self.observer)
        })
    }
}
