//! The settings that decide what is learned: method, objective, data and optimizer.

use std::collections::BTreeSet;

use ftc_ir::plan::Parameter;

use super::data::{Records, Shape};
use super::model::{Model, POSITIONS};
use super::update::{Optimizer, Precision};
use crate::support::model::write_numbered_words;
use crate::support::{Folder, Random};

pub struct Job {
    pub model: Model,
    pub settings: Vec<String>,
    pub precision: Precision,
    pub sequences_per_step: usize,
    /// The balancing loss is taken over a pass, so only passes of one sequence are the same in every split.
    pub balances_experts: bool,
    pub optimizer: Optimizer,
    pub on_gpu: bool,
}

impl Job {
    /// Also writes the job's records.
    pub fn draw(model: Model, folder: &Folder, on_gpu: bool, random: &mut Random) -> Self {
        let (objective, shape) = random.pick(&[
            ("Sft", Shape::Labelled),
            ("Sft", Shape::Labelled),
            ("Sft", Shape::Labelled),
            ("Rrhf(weight: 0.7, length_penalty: 0.5)", Shape::Ranked),
            ("Dpo(beta: 0.3)", Shape::Pair),
            ("Orpo()", Shape::Pair),
            ("Kto(desirable_weight: 0.7)", Shape::Judged),
            (r#"Grpo(group: 3, max_tokens: 4, rewards: [Matches("[135]"), Length(target: 2)])"#, Shape::Prompt),
        ]);
        if !matches!(shape, Shape::Labelled | Shape::Ranked) || random.one_in(4) {
            write_numbered_words(folder);
        }
        // In 16 bits, another split's roundings would now and then tip a draw, and so give other replies.
        let precision = random.pick(&Precision::ALL[..if shape == Shape::Prompt { 1 } else { 3 }]);
        let mut settings = vec![format!("objective: {objective}"), format!("precision: {}", precision.name)];
        let added = Vec::from_iter((0..random.pick(&[0, 0, 0, 1, 3, 17])).map(|number| format!("<{number}>")));
        settings.extend(method(&model, !added.is_empty(), shape != Shape::Judged, random));
        let optimizer = random.pick(&Optimizer::ALL);
        settings.extend(training(optimizer, random));
        settings.extend(on_gpu.then(|| "target.device: Gpu".to_owned()));
        settings.extend(on_gpu.then(|| r#"target.memory: "8GiB""#.to_owned()));

        settings.push(format!("model.add_tokens: {added:?}"));
        if random.one_in(8) {
            settings.push(format!("model.dropout: {}", random.pick(&["0.0", "0.1"])));
        }
        let balances_experts = model.has_experts() && shape == Shape::Labelled && random.one_in(3);
        if balances_experts {
            settings.push("model.router_loss: 0.1".to_owned());
        }

        let sequences_per_step = if model.is_large { 12 } else { random.pick(&[1, 2, 4, 5, 6, 6, 7, 8, 12]) };
        let longest = if model.is_large {
            POSITIONS
        } else {
            random.pick(if on_gpu { &[9, 35, 70, 70, 100] } else { &[3, 9, 18, 35, 70] })
        };
        let records = Records { shape, vocabulary: model.vocabulary + added.len(), longest };
        let count = if model.is_large { 13 } else { 1 + random.below(2 * sequences_per_step + 1) };
        folder.write("records.jsonl", records.draw(count, random));
        settings.extend(data(records, folder, random));
        Self { model, settings, precision, sequences_per_step, balances_experts, optimizer, on_gpu }
    }

    /// One rank, and one pass a step where that is the same job.
    pub fn plain(&self) -> Vec<String> {
        let key = if self.balances_experts { "accumulate" } else { "micro_batch" };
        let fixed =
            ["target.ranks: 1", "target.threads: 1", "output.save_every: 1", "output.keep: 3"].map(str::to_owned);
        [&self.settings[..], &[format!("train.{key}: {}", self.sequences_per_step)], &fixed].concat()
    }
}

/// Names for the modules of the weights that pass `keep`: whole ones, and their last parts.
fn modules(model: &Model, keep: impl Fn(&Parameter) -> bool) -> Vec<&str> {
    let kept = model.parameters.iter().filter(|parameter| keep(parameter));
    let whole = kept.filter_map(|parameter| parameter.name.strip_suffix(".weight"));
    let names = whole.flat_map(|name| [name, name.rsplit('.').next().unwrap()]);
    Vec::from_iter(names.filter(|name| !name.contains(Parameter::EVERY_EXPERT)).collect::<BTreeSet<_>>())
}

/// Now and then these contradict each other or the model, as a user's do.
fn method(model: &Model, adds_tokens: bool, may_drop: bool, random: &mut Random) -> Vec<String> {
    let in_layer = |weight: &Parameter| weight.name.split('.').any(|part| part.parse::<usize>().is_ok());
    let matrices = modules(model, |weight| in_layer(weight) && weight.shape.len() == 2);
    let outside = modules(model, |weight| !in_layer(weight));
    let all = modules(model, |weight| weight.experts().is_none());
    if random.one_in(4) {
        let mut only = if random.one_in(2) { random.some_of(&all, 4) } else { Vec::new() };
        only.extend(random.one_in(4).then_some(r".*\.[01]"));
        only.extend(outside.iter().filter(|_| adds_tokens && !only.is_empty()).copied().collect::<Vec<_>>());
        return vec!["adapter: Full".to_owned(), format!("train.only: {only:?}")];
    }

    let experts = model.has_experts() && random.one_in(2);
    let mut targets = if experts || random.one_in(2) { vec!["all-linear"] } else { random.some_of(&matrices, 3) };
    if experts && random.one_in(3) {
        targets = if random.one_in(2) { vec!["all-experts"] } else { modules(model, |it| it.experts().is_some()) };
    } else if !experts && random.one_in(6) {
        targets = vec![r".*\.0\..*(q_proj|qkv_proj|in_proj|o_proj|out_proj|c_attn|dense)"];
    }
    let dora = !experts && random.one_in(3);
    // The embedding and the head take a LoRA with neither of these.
    let on_tables = !dora && !adds_tokens && random.one_in(2);
    if on_tables {
        let is_table = |weight: &Parameter| !in_layer(weight) && weight.shape.len() == 2;
        targets.extend(random.some_of(&modules(model, is_table), 2));
    }
    let train_also = match random.below(4) {
        0 => random.some_of(&all, 3),
        1 if !on_tables => random.some_of(&outside, 2),
        _ => Vec::new(),
    };
    let (rank, dropout, rslora) =
        (random.pick(&[1, 2, 3, 8, 17]), random.pick(&[0.0, if may_drop { 0.2 } else { 0.0 }]), random.one_in(4));
    let adapter = format!(
        "adapter: Lora(rank: {rank}, alpha: 4.0, dropout: {dropout:?}, rslora: {rslora}, targets: {targets:?}, \
         train_also: {train_also:?}, experts: {experts}, dora: {dora})"
    );
    let Some(format) = random.pick(&[None, None, Some("Nf4"), Some("Fp4")]) else { return vec![adapter] };
    let (block, double) = (random.pick(&[32, 64, 64, 256, 4096]), random.one_in(2));
    let skip = if random.one_in(4) { random.some_of(&matrices, 2) } else { Vec::new() };
    vec![adapter, format!("quantize: {format}(block: {block}, double_quant: {double}, skip: {skip:?})")]
}

fn training(optimizer: Optimizer, random: &mut Random) -> Vec<String> {
    vec![
        // The first step has a rate of 0, so its checkpoint shows where the weights start.
        "train.warmup: Steps(1)".to_owned(),
        "train.steps: 3".to_owned(),
        format!("train.optimizer: {}", optimizer.setting),
        format!("train.schedule: {}", random.pick(&["Constant", "Linear", "Cosine"])),
        format!("train.clip: {}", random.pick(&["0.0", "0.3", "1.0"])),
        format!("train.seed: {}", random.below(1000)),
    ]
}

fn data(records: Records, folder: &Folder, random: &mut Random) -> Vec<String> {
    let max_len = random.pick(&[records.longest * 2 / 3, records.longest, records.longest, POSITIONS]);
    let max_len = max_len.min(if records.shape == Shape::Prompt { POSITIONS - 4 } else { POSITIONS });
    let mut settings = vec![
        format!("data.max_len: {max_len}"),
        format!(
            "data.overlong: {}",
            if records.shape == Shape::Prompt { "Drop" } else { random.pick(&["Truncate", "Truncate", "Drop"]) }
        ),
        format!("data.shuffle: {}", random.one_in(2)),
        format!("data.packing: {}", records.shape == Shape::Labelled && random.one_in(3)),
    ];
    if random.one_in(4) {
        folder.write("more.jsonl", records.draw(1 + random.below(6), random));
        let weight = random.pick(&[0.4, 2.0, 2.5]);
        settings.push(format!(r#"data.source: ["records.jsonl", (path: "more.jsonl", weight: {weight:?})]"#));
        settings
            .extend([format!("data.deduplicate: {}", random.one_in(2)), format!("data.min_len: {}", random.below(3))]);
    }
    match random.below(8) {
        0..3 => {
            folder.write("held-out.jsonl", records.draw(1 + random.below(6), random));
            settings.push(r#"data.eval_source: "held-out.jsonl""#.to_owned());
            settings.push(format!("train.eval_at_start: {}", random.one_in(3)));
        }
        3 => settings.push("data.eval_fraction: 0.3".to_owned()),
        _ => {}
    }
    settings
}
