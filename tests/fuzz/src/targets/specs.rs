//! Specs, through the compiler, and other tools' configs.

use ftc::Spec;
use ftc::internal::Import;

use crate::Folder;
use crate::Seed;
use crate::folder::{names, repository};

pub const SPEC_WORDS: &str = "Off Fp4 Full F32 F16 Sft Rrhf Dpo Kto Orpo Sgd Constant Linear Ratio Auto Never Layers Replicate \
    GradOp Hybrid Params Drop Error All Some None epochs nodes threads candidates eval_fraction evals_per_epoch \
    saves_per_epoch #![enable(implicit_some)] /* */ // r#\" 0x10 1_0 inf NaN";
pub const YAML_WORDS: &str = "&a *a <<: !!str !!int --- ... | > ? - ~ .inf .nan 0x10 0o7 yes off auto # [] {}";

pub fn specs(folder: &Folder) -> Vec<Seed> {
    folder.add_model("rope-default-old");
    let seed = |name: &str| {
        folder.copy(&format!("tests/fuzz/seeds/{name}"), name);
        let (file, options) = (folder.path(name), folder.compile_options(true));
        folder.seed("spec", name, move || Spec::load(&file)?.compile(&options, |_| ()).map(drop))
    };
    vec![seed("lora.ron"), seed("full.ron"), seed("grpo.ron")]
}

pub fn imports(folder: &Folder) -> Vec<Seed> {
    folder.copy("tests/fuzz/seeds/import", "");
    folder.add_model("jamba-qlora");
    let seed = |name: String| {
        let root = folder.root();
        let (config, accelerate) = match name.as_str() {
            "accelerate.yaml" | "handbook.yaml" => ("handbook.yaml".to_owned(), Some(root.join("accelerate.yaml"))),
            "deepspeed.json" => ("axolotl-dpo.yaml".to_owned(), None),
            _ => (name.clone(), None),
        };
        folder.seed(&name, &name, move || {
            let import = Import::read(&root.join(&config), accelerate.as_deref(), &root)?;
            drop((import.to_string(), import.refusal()));
            Ok(())
        })
    };
    names(&repository("tests/fuzz/seeds/import")).into_iter().map(seed).collect()
}
