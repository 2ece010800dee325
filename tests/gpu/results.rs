//! A GPU's plan evaluates as the CPU's does, and merges with no GPU.

use serde_json::Value;

use crate::machine::{F32_TOLERANCE, FOUR_GPUS, Machine};
use crate::support::{Folder, Run};

#[test]
fn two_gpus_evaluate_as_the_cpu_scores_their_merge() {
    let (folder, eval) = (&Folder::with_job(3), r#"data.eval_source: "records.jsonl""#);
    let gpus = Machine { folder, variables: FOUR_GPUS };
    let job = [eval, "quantize: Nf4()", "target.ranks: 2", "sharding.strategy: Full", "train.epochs: 2"];
    gpus.ftc(&["compile", &gpus.write_spec("job", &job)]).succeeded();
    gpus.ftc(&["run", "job.plan"]).succeeded();
    let on_gpus: Value = gpus.ftc(&["eval", "job.plan"]).succeeded().stdout.parse().unwrap();
    assert_eq!(on_gpus["loss"], Run::read(&folder.path("job")).evaluations[0].1);

    folder.ftc(&["merge", "job.plan", "-o", "merged"]).succeeded();
    let on_cpu = folder.json(&["eval", &folder.write_spec("plain", &[eval, r#"model.source: "merged""#]), "--base"]);
    let ratio = on_gpus["loss"].as_f64().unwrap() / on_cpu["loss"].as_f64().unwrap();
    assert!((ratio - 1.0).abs() < F32_TOLERANCE, "{on_gpus} {on_cpu}");
    assert!(on_gpus["token_accuracy"] == on_cpu["token_accuracy"] && on_cpu["token_accuracy"] != 0.0, "{on_cpu}");
}
