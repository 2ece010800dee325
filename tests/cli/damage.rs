//! Damaged files, and names in files that point outside their folder. `tests/fuzz` does the same at random.

use std::fs;

use ftc_ir::job::ModelSource;
use serde_json::json;

use crate::support::{Folder, copy_tree, repository};

fn compiled(folder: &Folder, settings: &[&str]) -> Vec<u8> {
    folder.ftc(&["compile", &folder.write_spec("job", settings)]).succeeded();
    fs::read(folder.path("job.plan")).unwrap()
}

#[test]
fn no_flipped_byte_and_no_cut_of_a_plan_goes_unnoticed() {
    let folder = Folder::with_job(1);
    fs::remove_dir_all(folder.path("model")).unwrap();
    copy_tree(&repository().join("tests/fixtures/rope-default-old/model"), &folder.path("model"));
    folder.write_records(&[json!({"input_ids": [3, 4]})]);
    let mut plan = compiled(&folder, &[r#"adapter: Lora(rank: 1, targets: ["q_proj"])"#]);
    let header = plan.iter().position(|byte| *byte == b'\n').unwrap() + 1;
    let refusal = |bytes: &[u8]| ftc::Plan::from_bytes(bytes, "").err().map(|error| error.cause).unwrap_or_default();
    assert_eq!(refusal(&plan), "");
    for at in 0..plan.len() {
        assert!(refusal(&plan[..at]).contains("cut short"), "cut at {at}");
        // The checksum cannot guard the line that holds it, so that gets every value.
        for flip in if at < header { 1..=255 } else { 1 << (at % 8)..=1 << (at % 8) } {
            plan[at] ^= flip;
            assert!(refusal(&plan).contains("plan"), "{flip:#x} at {at}");
            plan[at] ^= flip;
        }
    }
}

#[test]
fn a_damaged_plan_never_passes_for_a_spec_whatever_its_name() {
    let folder = Folder::with_job(1);
    let plan = compiled(&folder, &[]);
    let places = (0..12).chain([40, 75, 76, plan.len() / 2, plan.len() - 1]);
    for (at, command) in places.zip(["run", "explain", "eval"].into_iter().cycle()) {
        let mut flipped = plan.clone();
        flipped[at] ^= [0x01, 0xff][at % 2];
        // With no ending, an empty file has nothing left of a plan.
        for (name, bytes) in
            [("a.plan", &flipped[..]), ("a.plan", &plan[..at]), ("a", &flipped), ("a", &plan[..at.max(1)])]
        {
            folder.write(name, bytes);
            let error = folder.ftc(&[command, name]).refusal();
            assert!(error.lines().next().unwrap().contains("plan"), "{name} at {at}: {error}");
        }
    }
    assert!(!folder.path("job").exists());
}

#[test]
fn a_library_that_panics_on_a_table_shows_only_an_error() {
    let folder = Folder::with_job(1);
    let input = fs::read(repository().join("tests/fuzz/regressions/tables/panic")).unwrap();
    folder.write("table", input.splitn(2, |byte| *byte == b'\n').last().unwrap());
    let output = folder.ftc(&["data", &folder.write_spec("job", &[r#"data.source: "table""#])]);
    assert!(output.stderr.starts_with("error: "), "{}", output.stderr);
    assert!(output.refusal().contains("its parts do not fit together"));
}

#[test]
fn no_index_leads_outside_its_folder() {
    let folder = Folder::with_job(1);
    // Each name leads to a file that would otherwise do.
    fs::rename(folder.path("model/model.safetensors"), folder.path("outside")).unwrap();
    for name in ["../outside", "./../outside", "a/../../outside", folder.path("outside").to_str().unwrap()] {
        folder.write("model/a/b", "");
        folder.write("model/model.safetensors.index.json", json!({"weight_map": {"w": name}}).to_string());
        assert!(folder.refuse(&[]).contains("not a file of the model's folder"), "{name}");
    }

    let refusal = |source: &str| {
        folder.ftc(&["data", &folder.write_spec("job", &[&format!("data.source: {source:?}")])]).refusal()
    };
    for name in ["../records.jsonl", folder.path("records.jsonl").to_str().unwrap()] {
        folder.write("saved/a.arrow", "");
        folder.write("saved/state.json", json!({"_data_files": [{"filename": name}]}).to_string());
        assert!(refusal("saved").contains("not a name within the folder"), "{name}");
        folder.write("carded/README.md", format!("---\nconfigs:\n- config_name: a\n  data_files: {name}\n---\n"));
        assert!(refusal("carded").contains("has no such file"), "{name}");
    }
    folder.write("splits/dataset_dict.json", r#"{"splits": ["../saved"]}"#);
    assert!(refusal("splits").contains("`splits` has \"../saved\""));
}

#[test]
fn no_name_in_a_plan_but_its_paths_leads_anywhere() {
    let folder = Folder::with_job(1);
    let plan = ftc_ir::Plan::from_bytes(&compiled(&folder, &[])).unwrap();
    let run = |edit: &dyn Fn(&mut ftc_ir::Plan)| {
        let mut plan = plan.clone();
        edit(&mut plan);
        folder.write("job.plan", plan.to_bytes());
        folder.ftc(&["run", "job.plan", "--profile"])
    };
    let on_hub = |id: &str, revision: &str| {
        run(&|plan| plan.model.source = ModelSource::Hub { id: id.into(), revision: revision.into() }).refusal()
    };
    assert!(on_hub("../model", "main").contains("not a hub id"));
    assert!(on_hub("a/b", "../../../model").contains("not a revision"));

    let before = folder.list("");
    let escape = |name: &mut String| name.insert_str(0, "../");
    let renamed = run(&|plan| {
        let Some(facts) = &mut plan.data.facts else { panic!("the plan has its data") };
        facts.pinned.insert("../a".into(), "../b".into());
        escape(&mut plan.model.family);
        plan.parameters.iter_mut().filter(|it| it.trainable).for_each(|it| escape(&mut it.name));
        plan.groups.iter_mut().for_each(|it| escape(&mut it.name));
        plan.buffers.iter_mut().for_each(|it| escape(&mut it.name));
        plan.bodies.iter_mut().for_each(|it| escape(&mut it.name));
    });
    renamed.succeeded();
    assert_eq!(folder.list(""), before);
    assert_eq!(folder.list("job/checkpoints"), ["step-1"]);
    assert_eq!(folder.list("job/checkpoints/step-1"), ["description", "manifest", "shard-0.bin"]);
}
