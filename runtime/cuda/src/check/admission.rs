//! Checks a plan's kernels before its weights load, and chooses its fast variants.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use ftc_ir::{Diagnostic, Plan, Result, Verified, units};

use super::Bench;
use super::plain::check_plan;
use super::probe::Probe;
use super::verdicts::Verdicts;
use crate::kernels::{Step, Variant, Variants};
use crate::{Cuda, DeviceContext};

/// A variant must be this many times as fast as its twin, so that noise seldom decides.
const LEAST_GAIN: f64 = 1.05;
/// What a probing process prints before the variant first runs.
const BEGUN: &str = "begun";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Choice {
    /// Those that agree with their twins, and are faster.
    Fastest,
    /// Those of these that agree with their twins.
    Among(Variants),
}

pub struct Admission<'a> {
    pub choice: Choice,
    /// An `ftc` program, to try variants in a process of their own: a fault spoils a process's context for good, and a
    /// kernel that hangs cannot be ended.
    pub prober: Option<&'a Path>,
    pub time_limit: Duration,
    pub note: &'a dyn Fn(String),
}

#[derive(Clone, Debug)]
enum Verdict {
    /// With its speed over its twin's.
    Agrees(f64),
    Rejected(String),
    /// Its trial was ended after this many seconds.
    Late(f64),
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Agrees(gain) => write!(f, "agrees {gain}"),
            Self::Rejected(reason) => write!(f, "rejected {}", reason.replace('\n', " ")),
            Self::Late(seconds) => write!(f, "late {seconds}"),
        }
    }
}

impl Verdict {
    fn parse(text: &str) -> Option<Self> {
        match text.split_once(' ')? {
            ("agrees", gain) => gain.parse().ok().map(Self::Agrees),
            ("rejected", reason) => Some(Self::Rejected(reason.to_owned())),
            ("late", seconds) => seconds.parse().ok().map(Self::Late),
            _ => None,
        }
    }

    fn of(
        device_context: &DeviceContext,
        probes: &[Probe],
        variant: Variant,
        before_variant: &dyn Fn(),
    ) -> Result<Self> {
        let (mut bench, mut totals) = (Bench::new(device_context)?, [0.0; 2]);
        bench.prepare(probes.iter().flat_map(|probe| probe.steps(None)))?;
        for probe in probes {
            match probe.run(&mut bench, variant, before_variant)? {
                Ok(seconds) => totals = [0, 1].map(|side| totals[side] + seconds[side]),
                Err(fault) => return Ok(Self::Rejected(fault)),
            }
        }
        Ok(Self::Agrees(totals[0] / totals[1]))
    }
}

/// The work of the process that [`Admission::prober`] starts. It gives `say` lines for its parent.
pub fn probe_for_parent(plan: &Verified, card: usize, variant: &str, cache: &Path, say: &dyn Fn(&str)) -> Result<()> {
    let variant = Variant::named(variant).ok_or_else(|| Diagnostic::bug(format!("`{variant}` is no variant")))?;
    let cuda = Cuda::find()?;
    let card = cuda.cards.get(card).ok_or_else(|| Diagnostic::bug(format!("there is no GPU {card}")))?;
    let device_context = cuda.device_context(card, crate::Compiler::new(cuda.version.0, cache)?.into())?;
    let verdict = Verdict::of(&device_context, &Probe::all(plan, variant), variant, &|| say(BEGUN));
    verdict.map(|verdict| say(&verdict.to_string())).inspect_err(|error| say(&error.cause))
}

impl Admission<'_> {
    /// The variants that the plan is to use on this card. The error is a plain kernel that is wrong.
    pub fn admit(&self, device_context: &DeviceContext, plan: &Plan) -> Result<Variants> {
        let verdicts = Verdicts::new(device_context);
        check_plan(device_context, plan, &verdicts, self.note)?;
        let mut admitted = Variants::new();
        for variant in Variant::all_for(device_context.architecture) {
            let is_wanted = !matches!(&self.choice, Choice::Among(wanted) if !wanted.contains(&variant));
            let probes = if is_wanted { Probe::all(plan, variant) } else { Vec::new() };
            if probes.is_empty() {
                continue;
            }
            let reason = match self.verdict(device_context, plan, &probes, variant, &verdicts)? {
                Verdict::Agrees(gain) if gain < LEAST_GAIN && self.choice == Choice::Fastest => {
                    format!("it is only {gain:.2} times as fast")
                }
                Verdict::Agrees(_) => {
                    admitted.insert(variant);
                    continue;
                }
                Verdict::Rejected(reason) => reason,
                Verdict::Late(seconds) => format!("its trial did not end within {}", units::duration(seconds)),
            };
            (self.note)(format!("plain kernels run in place of `{variant}` on {}: {reason}", device_context.card));
        }
        Ok(admitted)
    }

    fn verdict(
        &self,
        device_context: &DeviceContext,
        plan: &Plan,
        probes: &[Probe],
        variant: Variant,
        verdicts: &Verdicts,
    ) -> Result<Verdict> {
        let steps =
            Vec::from_iter(probes.iter().flat_map(|probe| [None, Some(variant)].map(|it| probe.steps(it))).flatten());
        let modules =
            std::collections::BTreeSet::from_iter(steps.iter().flat_map(Step::launches).map(|it| it.module.clone()));
        let subject = format!("{probes:?}{}", String::from_iter(modules.iter().map(|module| module.source())));
        let holds = |known: &Verdict| !matches!(known, Verdict::Late(limit) if *limit < self.time_limit.as_secs_f64());
        if let Some(known) = verdicts.get(&subject).and_then(|text| Verdict::parse(&text)).filter(holds) {
            return Ok(known);
        }
        (self.note)(format!("trying `{variant}` on {}", device_context.card));
        // Here, so that the time limit is not spent on it.
        if let Err(error) = device_context.compiler.build_all(&Vec::from_iter(modules), device_context.architecture) {
            return Ok(Verdict::Rejected(error.cause.lines().next().unwrap_or_default().to_owned()));
        }
        let verdict = match self.prober {
            Some(program) => match self.in_child(program, device_context, plan, variant) {
                Ok(verdict) => verdict,
                // That says nothing of the variant, so the next run tries again.
                Err(obstacle) => return Ok(Verdict::Rejected(format!("it could not be tried: {obstacle}"))),
            },
            None => {
                let presume = || {
                    verdicts.put(&subject, &Verdict::Rejected("a trial of it did not end well".to_owned()).to_string())
                };
                let failed = |error: Diagnostic| {
                    error
                        .within(format!("trying `{variant}`"))
                        .with_remedy("run again; plain kernels will take its place")
                };
                Verdict::of(device_context, probes, variant, &presume).map_err(failed)?
            }
        };
        verdicts.put(&subject, &verdict.to_string());
        Ok(verdict)
    }

    /// The error is what kept the variant from running at all.
    fn in_child(
        &self,
        program: &Path,
        device_context: &DeviceContext,
        plan: &Plan,
        variant: Variant,
    ) -> Result<Verdict, String> {
        let mut command = Command::new(program);
        command
            .args(["probe", &device_context.card.index.to_string(), variant.name()])
            .arg(&device_context.compiler.cache);
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
        let mut child = spawned.map_err(|error| error.to_string())?;
        let (mut input, output) = child.stdin.take().zip(child.stdout.take()).ok_or("it has no pipes")?;
        let ((sender, lines), bytes) = (mpsc::channel(), plan.to_bytes());
        let reader = thread::Builder::new().spawn(move || {
            _ = input.write_all(&bytes);
            drop(input);
            BufReader::new(output).lines().map_while(Result::ok).for_each(|line| _ = sender.send(line));
        });
        let deadline = Instant::now() + self.time_limit;
        let said = Vec::from_iter(std::iter::from_fn(|| {
            lines.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok()
        }));
        let is_late = Instant::now() >= deadline;
        _ = child.kill().and_then(|()| child.wait());
        reader.map_err(|error| error.to_string())?;
        let last = said.last().filter(|line| *line != BEGUN);
        let has_begun = said.iter().any(|line| line == BEGUN);
        let failure = match (is_late, last) {
            (_, Some(line)) if let Some(verdict) = Verdict::parse(line) => return Ok(verdict),
            (true, _) if has_begun => return Ok(Verdict::Late(self.time_limit.as_secs_f64())),
            (true, _) => format!("its trial did not begin within {}", units::duration(self.time_limit.as_secs_f64())),
            (false, Some(cause)) => format!("its trial failed: {cause}"),
            (false, None) => "its trial crashed".to_owned(),
        };
        if has_begun { Ok(Verdict::Rejected(failure)) } else { Err(failure) }
    }
}
