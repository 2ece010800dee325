//! Specs from code and from text, and plans as figures and as bytes.

use ftc::{Error, Plan, Setting, Spec};
use serde_json::{Value, json};

use crate::batches::without_data;
use crate::support::{Folder, snapshot};

const TEXT: &str = r#"Spec(
    model: (source: "model"),
    quantize: Nf4(block: 32),
    adapter: Lora(rank: 4, alpha: 8.0, targets: ["q_proj", "v_proj"], rslora: true),
    data: (source: "it's \"é\"\\\n.jsonl", max_len: 16),
    train: (steps: 5, micro_batch: 3, optimizer: AdamW(lr: 1e-5, betas: (0.8, 0.9)), warmup: Steps(2)),
    sharding: (strategy: Hybrid(group: 2)),
    target: (device: Cpu, ranks: 4, memory: "1GiB"),
)"#;

fn compile(spec: &Spec) -> Plan {
    spec.compile(&without_data(), |_| ()).unwrap()
}

fn set_all(spec: &mut Spec) -> Result<&mut Spec, Error> {
    spec.set("quantize", Setting::ron("Nf4( // Blocks (of weights)\n) /* ) */"))?
        .set("quantize.block", 32)?
        .set("adapter.rank", 4)?
        .set("adapter.alpha", 8)?
        .set("adapter.targets", ["q_proj", "v_proj"])?
        .set("adapter.rslora", true)?
        .set("data.source", std::path::Path::new("it's \"é\"\\\n.jsonl"))?
        .set("data.max_len", 16_usize)?
        .set("train.optimizer.lr", 1e-5)?
        .set("train.optimizer.betas", Setting::ron("(0.8, 0.9)"))?
        .set("train.steps", 99)?
        .set("train.steps", 5)?
        .set("train.micro_batch", 3)?
        .set("train.warmup", Setting::ron("Steps(2)"))?
        .set("sharding", Setting::ron("(strategy: Hybrid(group: 4))"))?
        .set("sharding.strategy.group", 2)?
        .set("target.device", Setting::ron("Cpu"))?
        .set("target.ranks", 4)?
        .set("target.memory", "1GiB")
}

#[test]
fn code_text_and_the_command_line_give_one_plan() {
    let folder = Folder::with_job(0);
    folder.write("job.ron", TEXT);
    folder.ftc(&["compile", "job.ron", "--no-data"]).succeeded();
    let (root, expected) = (folder.path(""), std::fs::read(folder.path("job.plan")).unwrap());
    assert!(compile(&Spec::load(folder.path("job.ron")).unwrap()).to_bytes() == expected);

    let but_for_its_text = |bytes: &[u8]| ftc_ir::Plan {
        spec: String::new(),
        spec_file: None,
        ..ftc_ir::Plan::from_bytes(bytes).unwrap()
    };
    let untidy = "\u{feff}#![enable(implicit_some)] // train: (\r\nSpec(model: (source: r#\"model\"#), \
                  data: Data(/* /* ) */ */), train: (steps: Some(1) // steps: 2)\r\n, ),) // The end.";
    for mut spec in
        [Spec::new("model", &root), Spec::parse(untidy, &root), Spec::parse(TEXT, &root)].map(Result::unwrap)
    {
        assert!(but_for_its_text(&compile(set_all(&mut spec).unwrap()).to_bytes()) == but_for_its_text(&expected));
    }
}

#[test]
fn a_bad_setting_is_refused_and_leaves_the_spec_alone() {
    let folder = Folder::with_job(0);
    let mut spec = Spec::parse(TEXT, folder.path("")).unwrap();
    let before = compile(&spec).to_bytes();
    let cases = [
        ("train.stpes", 3.into()),
        ("trian.steps", 3.into()),
        ("train.steps", "three".into()),
        ("train.steps", (-3).into()),
        ("train.steps.count", 3.into()),
        ("train.warmup.steps", 3.into()),
        ("objective.beta", 0.1.into()),
        ("train..steps", 3.into()),
        ("precision", "Bf16".into()),
        ("precision", Setting::ron("BF16")),
        ("quantize", Setting::ron("Nf4")),
        ("train.clip", Setting::ron("0.5, seed: 1")),
        ("train.clip", Setting::ron("")),
    ];
    let mut errors =
        String::from_iter(cases.map(|(field, value)| format!("{}\n\n", spec.set(field, value).unwrap_err())));
    assert!(compile(&spec).to_bytes() == before);

    let out_of_range = |spec: &Spec| format!("{}\n\n", spec.compile(&without_data(), |_| ()).unwrap_err());
    errors += &out_of_range(spec.set("train.clip", f64::NAN).unwrap());
    errors += &out_of_range(&Spec::parse(&TEXT.replace("steps: 5", "steps: 0"), "").unwrap());
    snapshot("library_bad_settings", &errors);
}

#[test]
fn figures_are_those_of_the_summary() {
    let folder = Folder::with_job(0);
    let plan = compile(&Spec::parse(TEXT, folder.path("")).unwrap());
    let (figures, summary) = (plan.figures(), serde_json::from_str::<Value>(&plan.summary().to_json()).unwrap());
    let sizes = [
        ("/parameters/total", figures.parameters),
        ("/parameters/trainable", figures.trainable_parameters),
        ("/memory/peak_bytes_per_rank", figures.peak_bytes_per_rank),
        ("/memory/budget_bytes_per_rank", figures.budget_bytes_per_rank),
        ("/memory/host_bytes_per_rank", figures.host_bytes_per_rank),
        ("/communication/bytes_per_rank_per_step", figures.sent_bytes_per_step),
    ];
    for (key, figure) in sizes {
        assert_eq!(summary.pointer(key), Some(&json!(figure)), "{key}");
    }
    assert_eq!((figures.steps, figures.ranks, figures.nodes, figures.vocabulary), (Some(5), 4, 1, 48));
    assert_eq!((figures.sequences_per_step, figures.tokens_per_record, figures.tokens_per_sequence), (12, 16, 16));
    assert_eq!(folder.plan("pairs", &["objective: Dpo()"]).figures().tokens_per_sequence, 32);
}

#[test]
fn a_plan_survives_files_and_bytes_and_damage_is_refused() {
    let folder = Folder::with_job(0);
    let plan = folder.plan("job", &[]);
    plan.save(folder.path("plans/job.plan")).unwrap();
    let mut bytes = std::fs::read(folder.path("plans/job.plan")).unwrap();
    for copy in [Plan::load(folder.path("plans/job.plan")), Plan::from_bytes(&bytes, folder.path(""))] {
        let copy = copy.unwrap();
        assert!(copy.to_bytes() == plan.to_bytes());
        copy.start(&Default::default(), |_| ()).unwrap();
    }
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    for damaged in [&bytes[..], &bytes[..middle], b"", TEXT.as_bytes()] {
        assert!(Plan::from_bytes(damaged, "").unwrap_err().cause.contains("plan"));
    }
}
