use ftc_ir::job::ModelSource;

use super::*;
use crate::passes::compiled_blocks::BodyForm;
use crate::passes::layout::{Layout, Placement};
use crate::passes::recompute::Keep;
use crate::passes::schedule::{Keeping, schedule};
use crate::{Config, Machine};

fn plan(target: &str, free_memory: usize) -> Verified {
    plan_of("adapter: Lora()", target, free_memory)
}

fn plan_of(method: &str, target: &str, free_memory: usize) -> Verified {
    with_job(method, target, free_memory, |job| compile(job).unwrap())
}

fn with_job<T>(method: &str, target: &str, free_memory: usize, work: impl FnOnce(&Job) -> T) -> T {
    let config = r#"{"model_type": "llama", "vocab_size": 96, "hidden_size": 256, "intermediate_size": 1024,
        "num_hidden_layers": 8, "num_attention_heads": 4}"#;
    let spec = format!(r#"(model: (source: "m"), data: (), {method}, train: (micro_batch: 8), target: ({target}))"#);
    let job = Job {
        spec: &Spec::parse(&spec, "spec").unwrap(),
        spec_text: "",
        source: ModelSource::Folder("m".into()),
        config: &Config::parse(config, "config.json").unwrap(),
        config_fingerprint: "",
        tokenizer_bytes: 0,
        new_rows: 0..0,
        unlearned: Some(Vec::new()),
        data: None,
        machine: Machine { memory: Some(16 << 30), free_memory: Some(free_memory), cores: 4, gpus: Default::default() },
    };
    work(&job)
}

#[test]
fn a_rival_takes_as_much_longer_as_the_explanation_says() {
    let job = |strategy: &str| {
        let method = format!("quantize: Nf4(), sharding: (strategy: {strategy})");
        plan_of(&method, r#"device: Cuda("A100-40GB"), ranks: 8"#, 1).explanation.clone()
    };
    let chosen = job("Auto");
    for rival in ["GradOp", "Full"] {
        let more = ftc_ir::units::duration(job(rival).estimated_step_seconds - chosen.estimated_step_seconds);
        assert!(chosen.decisions[0].reason.contains(&format!("{rival} adds {more} to")), "{more}: {chosen:?}");
    }
}

#[test]
fn the_search_finds_every_budget_that_some_amount_of_recomputation_fits() {
    with_job("adapter: Lora()", "", 16 << 30, |job| {
        let mut settled = settle(job).unwrap();
        settled.tiles = vec![None];
        let (Settled { compiled, reserves, .. }, strategy) = (&settled, ftc_ir::plan::Strategy::Replicate);
        let (lowered, placement) = (&compiled.lowered, Placement { strategy, ranks: 1, on_host: Default::default() });
        let layout = Layout::new(lowered, &wrap::whole(lowered), placement, &compiled.settings);
        let peak = |rung: usize| {
            let keep = |block: usize| Keep::LEVELS[rung / 8 + usize::from((1..=rung % 8).contains(&block))];
            let keeping = Keeping { keeps: (0..10).map(keep).collect(), offloaded: 0 };
            let arena = schedule(compiled, &layout, BodyForm::PLAIN, &keeping).memory.device_arena;
            reserves.device.iter().fold(arena, |sum, (_, bytes)| sum + bytes)
        };
        let peaks = Vec::from_iter((0..=24).map(peak));
        for budget in &peaks {
            assert!(matches!(settled.search(job.spec).within(*budget), Ok(Fit::Found(..))), "{budget} of {peaks:?}");
        }
        assert_eq!(Some(settled.search(job.spec).least().unwrap().peak), peaks.into_iter().min());
    });
}

#[test]
fn a_cpu_plans_for_the_memory_that_is_free_unless_the_spec_gives_a_budget() {
    let roomy = plan("", 16 << 30);
    // Tiles would change the result, which what is free must not.
    let untiled = with_job("adapter: Lora()", "", 0, |job| {
        Search { tiles: &[None], ..settle(job).unwrap().search(job.spec) }.least().unwrap().peak
    });
    let (most, least) = (roomy.peak_bytes_per_rank(), untiled);
    assert!(roomy.explanation.least_peak < least);
    let free = least.midpoint(most);
    assert!(least < free && (least..=free).contains(&plan("", free).peak_bytes_per_rank()));
    assert_eq!(plan(r#"memory: "16GiB""#, free).peak_bytes_per_rank(), most);
    let crowded = plan("", 1);
    assert_eq!(crowded.peak_bytes_per_rank(), least);
    assert!(crowded.explanation.warnings[0].cause.contains("are free"));
}
