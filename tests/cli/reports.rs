//! `ftc explain --html` and `ftc diff`.

use std::collections::BTreeSet;

use ftc_ir::units::bytes;
use ftc_ir::{Plan, Verified};
use serde_json::Value;

use crate::support::{Folder, repository, snapshot};

const SHARDED: [&str; 4] =
    ["target.ranks: 2", "sharding.strategy: Full", "sharding.offload: Params", "train.accumulate: 3"];

/// Compiles `NAME.plan`. All such plans have one output folder and thread count.
fn compile(folder: &Folder, name: &str, settings: &[&str]) -> String {
    let spec = folder.write_spec(name, &[&[r#"output.dir: "out""#, "target.threads: 3"], settings].concat());
    folder.ftc(&["compile", &spec]).succeeded();
    format!("{name}.plan")
}

fn read(folder: &Folder, plan: &str) -> Plan {
    Plan::from_bytes(&std::fs::read(folder.path(plan)).unwrap()).unwrap()
}

fn page(folder: &Folder, plan: &str) -> String {
    assert_eq!(folder.ftc(&["explain", plan, "--html", "pages/plan.html"]).succeeded().stdout, "");
    std::fs::read_to_string(folder.path("pages/plan.html")).unwrap()
}

#[test]
fn the_page_of_eighty_layers_is_small_and_agrees_with_the_plan() {
    let (folder, spec) = (Folder::empty(), repository().join("examples/llama3-70b-qlora-fsdp.ron"));
    folder.ftc(&["compile", spec.to_str().unwrap(), "--no-data", "-o", "job.plan"]).succeeded();
    let (page, plan) = (page(&folder, "job.plan"), read(&folder, "job.plan"));
    assert!(page.len() < 250_000, "{}", page.len());
    let live = format!("most that is live: {}", bytes(plan.memory.at_peak.iter().map(|(_, size)| size).sum()));
    let facts =
        [&*live, "estimates, not measurements", "the A100-80GB", "model.layers.{1..79}", "nf4/64/double[28672, 8192]"];
    let reasons = plan.explanation.decisions.iter().map(|decision| &*decision.reason);
    for text in facts.into_iter().chain(reasons).chain(["all-gather model.layers.40", "backward, recomputing"]) {
        assert!(page.contains(text), "{text}");
    }
    for outside in ["<script", "src=", "url(", "@import", "://", "NaN"] {
        assert!(!page.contains(outside), "{outside}");
    }
    for link in page.split("href='").skip(1).map(|rest| rest.split('\'').next().unwrap()) {
        assert!(page.contains(&format!("id='{}'", link.strip_prefix('#').unwrap())), "{link}");
    }
}

#[test]
fn the_timeline_adds_up_to_the_plans_estimate() {
    let folder = Folder::with_job(8);
    for (device, hardware) in [("Cpu", "3 cores with AVX-512"), (r#"Cuda("L40S")"#, "the L40S")] {
        let device = format!("target.device: {device}");
        let name = compile(&folder, "job", &[&SHARDED[..], &[&device, r#"target.memory: "8GiB""#]].concat());
        let plan = Verified::new(read(&folder, &name)).unwrap();
        let [pass, reduce, update] = ftc_compiler::timeline(&plan).map(|timings| timings.last().unwrap().compute.end);
        assert_eq!(3.0 * pass + reduce + update, plan.explanation.estimated_step_seconds);
        let page = page(&folder, &name);
        assert!([hardware, "host copies", "collectives", "each pass of 3"].iter().all(|text| page.contains(text)));
    }

    // With no transfer in the way, a CPU hides some of the update.
    let name = compile(&folder, "alone", &["adapter: Full", "train.accumulate: 1"]);
    let plan = Verified::new(read(&folder, &name)).unwrap();
    let phases = ftc_compiler::timeline(&plan).map(|timings| timings.last().unwrap().compute.end);
    assert_eq!(phases.iter().sum::<f64>(), plan.explanation.estimated_step_seconds);
}

/// The names of a page's elements and attributes.
fn vocabulary(page: &str) -> BTreeSet<&str> {
    let tags = page.split('<').skip(1).map(|rest| rest.split_once('>').unwrap().0);
    tags.flat_map(|tag| tag.split('\'').step_by(2)).flat_map(str::split_whitespace).collect()
}

#[test]
fn every_text_in_a_plan_stays_text_on_the_page() {
    const MARKUP: &str = "</title></svg><script>alert(\"&\")</script>' onclick='x\x1b";
    const ESCAPED: &str =
        "&lt;/title&gt;&lt;/svg&gt;&lt;script&gt;alert(&quot;&amp;&quot;)&lt;/script&gt;&#39; onclick=&#39;x\\u{1b}";
    let folder = Folder::with_job(8);
    let name = compile(&folder, "job", &[&SHARDED[..], &["quantize: Nf4()", "train.warmup: Steps(99)"]].concat());
    let mut plan = read(&folder, &name);
    let plain = page(&folder, &name);

    plan.model.source = ftc_ir::job::ModelSource::Folder(format!("model {MARKUP}"));
    plan.data.recipe.chat_template = Some(format!("template {MARKUP}"));
    plan.data.recipe.columns.insert(format!("column {MARKUP}"), "text".to_owned());
    plan.training.arithmetic.insert(format!("setting {MARKUP}"), String::new());
    plan.output.samples.push(format!("sample {MARKUP}"));
    let said = &mut plan.explanation;
    said.rates.hardware.push_str(MARKUP);
    let mut texts = vec![&mut plan.model.family, &mut plan.output.dir, &mut said.warnings[0].cause];
    texts.extend(said.decisions.iter_mut().flat_map(|made| [&mut made.subject, &mut made.choice, &mut made.reason]));
    texts.extend(said.rules.iter_mut().flat_map(|(name, meaning)| [name, meaning]).skip(4));
    texts.extend(plan.units.iter_mut().map(|unit| &mut unit.name));
    texts.extend(plan.buffers.iter_mut().map(|buffer| &mut buffer.name));
    texts.extend(plan.memory.reserves.iter_mut().map(|(name, _)| name));
    for body in &mut plan.bodies {
        texts.extend(body.variables.iter_mut().map(|variable| &mut variable.name).chain([&mut body.name]));
    }
    for command in &mut plan.programs.train.commands {
        if let ftc_ir::plan::Command::Call(call) = command {
            texts.push(&mut call.label);
        }
    }
    texts.into_iter().for_each(|text| text.push_str(MARKUP));
    folder.write("marked.plan", plan.to_bytes());

    let marked = page(&folder, "marked.plan");
    // Other names can join other bars, which are then paler.
    let known: BTreeSet<_> = vocabulary(&plain).into_iter().chain(["opacity="]).collect();
    let new: Vec<_> = vocabulary(&marked).difference(&known).copied().collect();
    assert!(new.is_empty() && !marked.contains('\x1b'), "{new:?}");
    for text in ["model", "template", "column", "setting", "sample"] {
        assert!(marked.contains(&format!("{text} {ESCAPED}")), "{text}");
    }
    assert!(!diff(&folder, &name, "marked.plan").contains('\x1b'));
}

#[test]
fn a_page_replaces_only_a_page() {
    let folder = Folder::with_job(4);
    let plan = compile(&folder, "job", &[]);
    assert_eq!(page(&folder, &plan), page(&folder, "job.ron"));
    for file in ["job.plan", "job.ron", "records.jsonl"] {
        let before = std::fs::read(folder.path(file)).unwrap();
        assert!(folder.ftc(&["explain", &plan, "--html", file]).refusal().contains("exists"));
        assert!(before == std::fs::read(folder.path(file)).unwrap());
    }
    assert!(folder.ftc(&["explain", &plan, "--html", "model"]).refusal().contains("cannot write the page"));
    assert_eq!(folder.ftc(&["explain", &plan, "--html", "a.html", "--full"]).status, 2);
}

fn diff(folder: &Folder, a: &str, b: &str) -> String {
    folder.ftc(&["diff", a, b]).succeeded().stdout
}

#[test]
fn a_diff_speaks_in_the_specs_terms() {
    let folder = Folder::with_job(8);
    let base = compile(&folder, "base", &[]);
    let template = |end| format!("data.chat_template: \"{{{{ messages }}}}{}\\n{end}\"", "x".repeat(200));
    let changes: [&[&str]; 4] = [
        &["train.optimizer: Sgd(lr: 0.01)", "train.warmup: Ratio(0.1)", "train.seed: 12345"],
        &["adapter: Lora(rank: 8)", "quantize: Nf4()"],
        &["target.ranks: 2", "sharding.strategy: Full", "train.recompute: Layers"],
        &[r#"target.memory: "1073741825B""#],
    ];
    let mut text = String::new();
    for settings in changes {
        text += &format!("# {}\n{}\n", settings.join(", "), diff(&folder, &base, &compile(&folder, "other", settings)));
    }
    for end in ["a", "b"] {
        folder.ftc(&["compile", &folder.write_spec(end, &[&template(end)]), "--no-data"]).succeeded();
    }
    snapshot("diff", &format!("{text}# long templates\n{}", diff(&folder, "a.plan", "b.plan")));
}

#[test]
fn a_diff_tells_where_a_plan_lies_from_where_its_files_lie() {
    let (folder, twin) = (Folder::with_job(4), Folder::with_job(4));
    let plan = compile(&folder, "job", &[]);
    folder.ftc(&["compile", "job.ron", "-o", "plans/job.plan"]).succeeded();
    for same in ["job.ron", "plans/job.plan"] {
        assert_eq!(diff(&folder, &plan, same), "the plans are the same\n");
    }
    let elsewhere = twin.path(&compile(&twin, "job", &[]));
    assert!(diff(&folder, &plan, elsewhere.to_str().unwrap()).contains("paths start in"));
    folder.cut_short("plans/job.plan");
    assert!(folder.ftc(&["diff", &plan, "plans/job.plan"]).refusal().contains("plans/job.plan"));
}

/// Each leaf's pointer. A list is entered through its last item.
fn leaves(value: &Value, pointer: String, found: &mut Vec<String>) {
    match value {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, value)| leaves(value, format!("{pointer}/{key}"), found))
        }
        Value::Array(items) if !items.is_empty() => {
            leaves(&items[items.len() - 1], format!("{pointer}/{}", items.len() - 1), found);
        }
        _ => found.push(pointer),
    }
}

#[test]
fn no_change_to_any_field_goes_unreported() {
    let folder = Folder::with_job(4);
    let name = compile(&folder, "job", &["quantize: Nf4()"]);
    let (base, tree) =
        (ftc::Plan::load(folder.path(&name)).unwrap(), serde_json::to_value(read(&folder, &name)).unwrap());
    let (mut pointers, mut changed) = (Vec::new(), BTreeSet::new());
    leaves(&tree, String::new(), &mut pointers);
    for pointer in pointers {
        let mut tree = tree.clone();
        let leaf = tree.pointer_mut(&pointer).unwrap();
        *leaf = match &*leaf {
            Value::Bool(flag) => Value::from(!flag),
            Value::Number(number) if number.is_u64() => Value::from(number.as_u64().unwrap() + 1),
            Value::Number(number) => Value::from(number.as_f64().unwrap() * 1.000001 + 1e-9),
            Value::String(text) => Value::from(format!("{text} ")),
            Value::Null => Value::from("none"),
            Value::Array(_) | Value::Object(_) => Value::from([""]),
        };
        // Only what is still a sound plan can reach a diff.
        let Ok(plan) = serde_json::from_value::<Plan>(tree) else { continue };
        folder.write("changed.plan", plan.to_bytes());
        let Ok(other) = ftc::Plan::load(folder.path("changed.plan")) else { continue };
        let part = pointer.split('/').nth(1).unwrap().to_owned();
        let sections: &[&str] = match &*part {
            "root" | "spec" | "spec_file" | "adapter" | "output" => &["settings"],
            "model" => &["model", "settings"],
            "migrated" => &["data"],
            "training" => &["settings", "data"],
            "explanation" => &["decisions", "each step"],
            "units" => &["groups"],
            "buffers" | "ports" => &["memory"],
            "bodies" => &["programs"],
            own => &[own],
        };
        let report = base.diff(&other).to_string();
        assert!(report.lines().any(|line| sections.iter().any(|title| line.starts_with(title))), "{pointer}: {report}");
        changed.insert(part);
    }
    // No change to a port alone leaves a plan sound.
    let untested: Vec<_> = tree.as_object().unwrap().keys().filter(|part| !changed.contains(*part)).collect();
    assert_eq!(untested, ["ports"]);
}
