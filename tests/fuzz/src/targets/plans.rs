//! Plans: whole files for the parser, the verifier and the printers, and parts for the runtime.

use std::path::PathBuf;
use std::rc::Rc;

use ftc::RunOptions;
use ftc_ir::plan::{Device, Program, Space};
use ftc_ir::{ALIGNMENT, Diagnostic, Plan, Result, Verified};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{sealed, unsealed};
use crate::{Folder, PAGE_BYTES, Seed};

pub const WORDS: &str = "F32 Bf16 F16 Index Route U8 Read Write Update Tokens Scored World Shards Replicas Device Host";
/// Each job's model and settings. Among them they have most ops, and every kind of transfer.
pub const JOBS: [(&str, &str, &str); 3] = [
    (
        "rope-default-old",
        r#"add_tokens: ["<a>"]"#,
        "quantize: Nf4(), adapter: Lora(rank: 2, dropout: 0.1), target: (device: Cpu)",
    ),
    (
        "jamba-full",
        "router_loss: 0.1",
        "precision: F32, adapter: Lora(rank: 2, experts: true), target: (device: Cpu, ranks: 2), \
         sharding: (strategy: Full, offload: Params)",
    ),
    (
        "gpt2-full",
        "",
        "precision: F16, adapter: Full, objective: Dpo(), target: (device: Cpu, ranks: 2), sharding: (strategy: Full)",
    ),
];
const STEPS: usize = 2;
/// Past these a plan may be right to take long.
const MOST_BYTES: usize = 256 << 20;
const MOST_SEQUENCES: usize = 64;

/// A plan that trains, evaluates, saves, exports and replies.
pub fn compile(folder: &Folder, (model, of_model, settings): (&str, &str, &str)) -> Plan {
    folder.add_model(model);
    let record = match settings.contains("Dpo") {
        true => r#"{"prompt": "w3 w4 w5", "chosen": " w6 w7", "rejected": " w8"}"#,
        false => r#"{"prompt": "w3 w4 w5", "completion": " w6 w7 w15"}"#,
    };
    folder.write(&format!("{model}.jsonl"), format!("{record}\n").repeat(3));
    folder.compile(&format!(
        r#"(model: (source: "{model}", {of_model}), {settings}, train: (steps: {STEPS}, micro_batch: 2),
            data: (source: "{model}.jsonl", eval_source: "{model}.jsonl", max_len: 8), output: (samples: ["w3"]))"#
    ))
}

pub fn files(folder: &Folder) -> Vec<Seed> {
    let seed = |(model, of_model, settings): (&str, &str, &str)| {
        // Only a plan for a GPU has kernels to count.
        let file = compile(folder, (model, of_model, &settings.replace("Cpu", r#"Cuda("H100")"#))).to_bytes();
        let original = ftc::Plan::from_bytes(&file, "").unwrap();
        Seed::new(format!("json {model}"), unsealed(&file), move |body| {
            let plan = ftc::Plan::from_bytes(&sealed(&format!("ftc-plan {}", ftc_ir::plan::FORMAT_VERSION), body), "")?;
            // Each printer takes longer than the verifier, so a case gets one.
            match blake3::hash(body).as_bytes()[0] % 5 {
                0 => drop((plan.summary().to_string(), plan.summary().to_json(), plan.figures())),
                1 => drop((plan.explain(false), plan.explain(true))),
                2 => drop(plan.explain_html()),
                3 => drop(original.diff(&plan).to_string()),
                _ => drop(plan.explain_kernels()?),
            }
            Ok(())
        })
    };
    vec![seed(JOBS[0]), seed(JOBS[2])]
}

struct Job {
    name: &'static str,
    plan: Plan,
    root: PathBuf,
    options: RunOptions,
}

impl Job {
    /// One part of the plan as JSON. Most changes to a whole file never get as far as the runtime.
    fn seed<T: Serialize + DeserializeOwned>(
        self: &Rc<Self>,
        (kind, place): (&str, String),
        copy: &mut Plan,
        part: impl Fn(&mut Plan) -> &mut T + 'static,
    ) -> Seed {
        let (job, label) = (Rc::clone(self), format!("{kind} {}{place}", self.name));
        Seed::new(label, serde_json::to_vec(part(copy)).unwrap(), move |json| {
            let mut plan = job.plan.clone();
            *part(&mut plan) = serde_json::from_slice(json).map_err(|error| Diagnostic::new(error.to_string(), "-"))?;
            if !blake3::hash(json).as_bytes()[0].is_multiple_of(4) {
                end_on_pages(&mut plan);
            }
            job.run(plan)
        })
    }

    fn run(&self, mut plan: Plan) -> Result<()> {
        // A plan's paths may lead anywhere, and a case must stay in its folder.
        plan.model.source = self.plan.model.source.clone();
        plan.output.dir.clone_from(&self.plan.output.dir);
        let (recipe, known) = (&mut plan.data.recipe, self.plan.data.recipe.clone());
        (recipe.sources, recipe.eval, recipe.chat_template) = (known.sources, known.eval, None);
        plan.data.facts.iter_mut().for_each(|facts| facts.pinned.clear());
        plan.adapter.iter_mut().for_each(|adapter| adapter.init_from = None);

        let plan = Verified::new(plan)?;
        let is_small = plan.peak_bytes_per_rank() <= MOST_BYTES
            && plan.training.sequences_per_step(plan.target.ranks) <= MOST_SEQUENCES;
        if !is_small || plan.target.nodes > 1 || plan.target.device != Device::Cpu {
            return Err(Diagnostic::new("the plan needs more than a small share of one CPU", "-"));
        }
        _ = std::fs::remove_dir_all(self.root.join(&plan.output.dir));
        ftc_runtime::train(&plan, &self.root, &self.options, &|_| ()).map(drop)
    }
}

/// Moves all buffers up, so that it is their end and not their start that lies right against a guard page.
fn end_on_pages(plan: &mut Plan) {
    let memory = &mut plan.memory;
    for (space, arena) in [(Space::Device, &mut memory.device_arena), (Space::Host, &mut memory.host_arena)] {
        let gap = arena.wrapping_neg() % PAGE_BYTES / ALIGNMENT * ALIGNMENT;
        let offsets = plan.buffers.iter_mut().filter(|buffer| buffer.space == space).map(|buffer| &mut buffer.offset);
        offsets.chain([arena]).for_each(|place| *place = place.saturating_add(gap));
    }
}

pub fn parts(folder: &Folder) -> Vec<Seed> {
    const PROGRAMS: [fn(&mut Plan) -> &mut Program; 6] = [
        |plan| &mut plan.programs.prepare,
        |plan| &mut plan.programs.train,
        |plan| &mut plan.programs.reduce,
        |plan| &mut plan.programs.update,
        |plan| &mut plan.programs.score,
        |plan| &mut plan.programs.decode,
    ];
    let mut seeds = Vec::new();
    for settings @ (name, ..) in JOBS {
        let mut copy = compile(folder, settings);
        let job = Rc::new(Job { name, plan: copy.clone(), root: folder.root(), options: folder.run_options(STEPS) });
        macro_rules! tables {
            ($kind:literal: $($field:ident)*) => {seeds.extend([$(
                job.seed(($kind, format!(".{}", stringify!($field))), &mut copy, |plan| &mut plan.$field)
            ),*])};
        }
        tables!("job": model adapter data training output target);
        tables!("table": parameters units groups memory buffers ports);
        for (at, program) in PROGRAMS.into_iter().enumerate() {
            seeds.push(job.seed(("program", format!(".{at}")), &mut copy, program));
        }
        for (at, body) in job.plan.bodies.iter().enumerate() {
            seeds.push(job.seed(("body", format!(".{at}")), &mut copy, move |plan| &mut plan.bodies[at]));
            for line in 0..body.instructions.len() {
                let place = ("op", format!(".{at}.{line}"));
                seeds.push(job.seed(place, &mut copy, move |plan| &mut plan.bodies[at].instructions[line].op));
            }
        }
    }
    // An op with no settings has nothing to change.
    seeds.retain(|seed| !seed.content.starts_with(b"\""));
    seeds
}
