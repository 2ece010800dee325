//! Decoding against `score`, which reads the whole text in one pass with the kernels of training.

use ftc_compiler::{Config, Job, Machine, Spec};
use ftc_ir::Extent;
use ftc_ir::job::ModelSource;

use super::*;
use crate::load::Sources;

const TOKENS: usize = 40;
/// The lengths of the text after which the next token is asked for: a prompt of three passes, then steps of each kind.
const ASKED: [usize; 10] = [9, 10, 11, 14, 15, 31, 32, 33, 34, TOKENS];

#[test]
fn tokens_are_drawn_by_their_tempered_probability() {
    let logits = [0.0, 9f32.ln(), -1e30];
    assert_eq!(choose(&logits, 0.0, 0.0), Some(1));
    assert_eq!([0.09, 0.11, 0.999].map(|draw| choose(&logits, 1.0, draw).unwrap()), [0, 1, 1]);
    assert_eq!([0.24, 0.26].map(|draw| choose(&logits, 2.0, draw).unwrap()), [0, 1]);
    assert_eq!(choose(&[1.0, f32::NAN], 0.0, 0.5), None);
}

/// A plan for the model in `root`, whose passes of decoding take four tokens.
fn plan(root: &Path, settings: &str) -> Verified {
    let spec =
        format!(r#"(model: (source: "model"), data: (source: "none", max_len: {TOKENS}), precision: F32, {settings})"#);
    let source = ModelSource::Folder("model".into());
    let file = ModelFiles::open(root, &source).unwrap().config().unwrap();
    let config = Config::parse(&file.text, &file.place).unwrap();
    let job = Job {
        spec_text: "",
        spec: &Spec::parse(&spec, "spec").unwrap(),
        source,
        config: &config,
        config_fingerprint: &file.fingerprint,
        new_rows: 0..0,
        tokenizer_bytes: 0,
        data: None,
        machine: Machine { memory: 1 << 30, cores: 2, gpus: Default::default() },
    };
    let mut plan = ftc_compiler::compile(&job).unwrap().into_plan();
    plan.programs.decode.capacity.tokens = 4;
    Verified::new(plan).unwrap()
}

/// For each token of the vocabulary, its log-probability after each of the lengths in `ASKED`.
fn whole_text(executor: &mut Executor, text: &[u32]) -> Result<Vec<[f32; ASKED.len()]>> {
    let scalars = Scalars { extent: Extent { tokens: TOKENS, scored: ASKED.len() }, ..Scalars::default() };
    executor.feed(Port::Ids, text)?;
    executor.feed(Port::Positions, &Vec::from_iter(0..TOKENS as u32))?;
    executor.feed(Port::ScoredRows, &ASKED.map(|len| len as u32 - 1))?;
    let mut all = vec![[0.0; ASKED.len()]; executor.plan().model.vocabulary];
    for (token, log_probs) in (0..).zip(&mut all) {
        executor.feed(Port::Targets, &[token; ASKED.len()])?;
        executor.run(|programs| &programs.score, scalars)?;
        executor.fetch([(Port::LogProbs, log_probs)])?;
    }
    Ok(all)
}

/// The most that a log-probability from decoding differs from the whole text's, on the first rank.
fn largest_error(executor: &mut Executor, text: &[u32]) -> Result<f32> {
    let wanted = whole_text(executor, text)?;
    if executor.collectives().rank() > 0 {
        return assist(executor).map(|()| 0.0);
    }
    let (mut reader, mut errors) = (Reader::new(executor)?, Vec::new());
    for (asked, len) in ASKED.into_iter().enumerate() {
        let logits = reader.logits_after(&text[..len])?;
        let total = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        errors.extend(logits.iter().zip(&wanted).map(|(logit, wanted)| (logit - total - wanted[asked]).abs()));
    }
    reader.finish()?;
    Ok(errors.into_iter().max_by(f32::total_cmp).unwrap())
}

fn agrees_with_the_whole_text(fixture: &str) {
    let root = &Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(fixture);
    let options = RunOptions { poison: true, ..RunOptions::default() };
    for settings in [
        "adapter: Full, target: (device: Cpu)",
        "quantize: Nf4(), adapter: Lora(rank: 2), sharding: (strategy: Full, offload: Params), target: (device: Cpu, ranks: 2)",
    ] {
        let plan = &plan(root, settings);
        let (threads, model) = (vec![1; plan.target.ranks], load::open_model(plan, root).unwrap());
        let site = Site::open(plan, threads.len(), &options).unwrap();
        let sources = Sources::open(plan, &model, None, &|_| ()).unwrap();
        let errors = Cluster::join(&plan.target, true, options.stall_timeout).unwrap().run(|collectives| {
            site.with_executor(collectives, &threads, |mut executor| {
                load::load(&mut executor, &sources, Load::All, &|_| ())?;
                executor.run(|programs| &programs.prepare, Scalars::default())?;
                largest_error(&mut executor, &Vec::from_iter((0..TOKENS as u32).map(|at| (at * at + 3) % 47)))
            })
        });
        let error = errors.unwrap()[0];
        assert!(error < 5e-5, "{settings}: off by {error}");
    }
}

#[test]
fn grouped_queries_agree_with_the_whole_text() {
    agrees_with_the_whole_text("lora-gqa-sgd");
}

#[test]
fn a_window_agrees_with_the_whole_text() {
    agrees_with_the_whole_text("mistral-window");
}

#[test]
fn learned_positions_agree_with_the_whole_text() {
    agrees_with_the_whole_text("gpt2-full");
}

#[test]
fn experts_agree_with_the_whole_text() {
    agrees_with_the_whole_text("qwen3-moe-fused-window");
}

#[test]
fn mamba_agrees_with_the_whole_text() {
    agrees_with_the_whole_text("jamba-full");
}
