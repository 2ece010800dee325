//! A model's config, weights and tokenizer.

use std::fs;

use ftc_formats::model::ModelFiles;
use ftc_formats::tensors::TensorFiles;
use ftc_formats::text::{self, TextCodec};
use ftc_ir::{Result, Verified};
use safetensors::tensor::{Dtype, SafeTensors, TensorView};
use serde_json::Value;

use crate::folder::{names, repository};
use crate::{Folder, Seed};

pub const CONFIG_WORDS: &str = "head_dim sliding_window rope_scaling rope_parameters partial_rotary_factor layer_types \
    default linear yarn llama3 dynamic gelu relu gelu_new auto";
pub const TENSOR_WORDS: &str = "BOOL U8 I8 F4 F8_E4M3 F16 BF16 I32 F32 F64 I64 __metadata__ nf4 fp4";

fn fixtures_with_models() -> impl Iterator<Item = String> {
    let fixtures = names(&repository("tests/fixtures")).into_iter();
    fixtures.filter(|name| repository(&format!("tests/fixtures/{name}/model")).exists())
}

/// The config of each fixture, only as far as its family reads it, which is far quicker than compiling.
pub fn families(_: &Folder) -> Vec<Seed> {
    let seed = |name: String| {
        let config = fs::read(repository(&format!("tests/fixtures/{name}/model/config.json"))).unwrap();
        Seed::new(format!("config {name}"), config, |config| {
            ftc_compiler::vocabulary(&ftc_compiler::Config::parse(&String::from_utf8_lossy(config), "")?).map(drop)
        })
    };
    fixtures_with_models().map(seed).collect()
}

/// The same configs, compiled and checked against their weights.
pub fn configs(folder: &Folder) -> Vec<Seed> {
    let seed = |name: String| {
        folder.copy(&format!("tests/fixtures/{name}/model"), &name);
        let spec = folder.spec(&format!(r#"(model: (source: "{name}"), data: (), target: (device: Cpu))"#));
        let options = folder.compile_options(true);
        folder.seed("config", &format!("{name}/config.json"), move || spec.compile(&options, |_| ()).map(drop))
    };
    fixtures_with_models().map(seed).collect()
}

/// Reads both ends of each tensor, which are where a wrong size shows.
fn read_ends(weights: &TensorFiles) -> Result<()> {
    weights.sample_fingerprint()?;
    for (name, info) in weights.names().filter_map(|name| Some((name, weights.info(name)?))) {
        let mut values = vec![0.0; info.elements().min(3)];
        for first in [0, info.elements() - values.len()].into_iter().filter(|_| info.is_readable()) {
            weights.read_f32(name, first, &mut values)?;
        }
    }
    Ok(())
}

fn weights(folder: &Folder, kind: &str, fixture: &'static str, file: &str) -> Seed {
    folder.copy(&format!("tests/fixtures/{fixture}/model"), fixture);
    let spec = folder.spec(&format!(r#"(model: (source: "{fixture}"), data: (), target: (device: Cpu))"#));
    let plan = spec.compile(&folder.compile_options(true), |_| ()).unwrap().to_bytes();
    let dialect = ftc_ir::Plan::from_bytes(&plan).unwrap().model.dialect;
    if file == "model.safetensors.index.json" {
        let shard = |number| format!("model-0000{number}-of-00003.safetensors");
        let places = Value::from_iter((1..=3).map(|number| (format!("tensor.{number}"), shard(number))));
        folder.write(&format!("{fixture}/{file}"), serde_json::json!({"weight_map": places}).to_string());
    }
    let root = folder.root();
    folder.seed(kind, &format!("{fixture}/{file}"), move || {
        let model = ModelFiles::locate(&root, fixture, None)?;
        model.tensor_table(&dialect)?;
        read_ends(&model.weights(&dialect, &|_| ())?)
    })
}

/// Only the JSON of the header, whose length then follows.
fn header(file: Seed) -> Seed {
    let (length, rest) = file.content.split_first_chunk().unwrap();
    let (header, data) = rest.split_at(usize::from_le_bytes(*length));
    let (header, data) = (header.to_vec(), data.to_vec());
    file.framed(header, move |header| [&header.len().to_le_bytes(), header, &data].concat())
}

/// Only the JSON in one of the tensors that describe a 4-bit matrix.
fn four_bit_state(file: Seed) -> Seed {
    let whole = file.content.clone();
    let tensors = SafeTensors::deserialize(&whole).unwrap().tensors();
    let states = tensors.into_iter().filter(|(name, _)| name.contains(".quant_state."));
    let (name, state) = states.map(|(name, view)| (name, view.data().to_vec())).min().unwrap();
    file.framed(state, move |state| {
        let mut tensors = SafeTensors::deserialize(&whole).unwrap().tensors();
        tensors.retain(|(other, _)| *other != name);
        tensors.push((name.clone(), TensorView::new(Dtype::U8, vec![state.len()], state).unwrap()));
        safetensors::serialize(tensors, None).unwrap()
    })
}

pub fn safetensors(folder: &Folder) -> Vec<Seed> {
    const FILE: &str = "model.safetensors";
    folder.copy("tests/fixtures/rope-default-old", "");
    let plan = Verified::new(folder.compile(&fs::read_to_string(folder.path("job.ron")).unwrap())).unwrap();
    let adapter = |file| {
        let (plan, root) = (plan.clone(), folder.root());
        folder.seed("adapter", file, move || ftc_runtime::check_adapter(&plan, &root))
    };
    vec![
        weights(folder, "file", "rope-default-old", FILE),
        header(weights(folder, "header", "mixtral-full-fused-balanced", FILE)),
        header(weights(folder, "header", "saved-gpt2", FILE)),
        four_bit_state(weights(folder, "state", "saved-nf4-double", FILE)),
        four_bit_state(weights(folder, "state", "saved-gpt2", FILE)),
        weights(folder, "index", "full-sharded", "model.safetensors.index.json"),
        weights(folder, "index", "pickle-legacy-shards", "pytorch_model.bin.index.json"),
        adapter("start/adapter_config.json"),
        header(adapter("start/adapter_model.safetensors")),
    ]
}

pub fn pickles(folder: &Folder) -> Vec<Seed> {
    let seed = |name: &str| {
        folder.copy(&format!("formats/tests/fixtures/{name}"), name);
        let path = folder.path(name);
        folder.seed(name, name, move || read_ends(&TensorFiles::open([&path])?))
    };
    ["torch-legacy.bin", "torch-zip.bin", "torch-protocol-4.bin"].map(seed).into()
}

pub fn tokenizers(folder: &Folder) -> Vec<Seed> {
    let fixture = |name: &str| fs::read(repository(&format!("formats/tests/fixtures/{name}"))).unwrap();
    let mut files = Vec::new();
    for case in serde_json::from_slice::<Vec<Value>>(&fixture("tokenizers.json")).unwrap() {
        let model = case["name"].as_str().unwrap();
        for (name, content) in case["files"].as_object().unwrap() {
            let content = content.as_str().map_or_else(|| content.to_string().into(), fixture);
            folder.write(&format!("{model}/{name}"), content);
            files.push((model.to_owned(), name.clone()));
        }
    }
    for model in ["opt", "unigram"] {
        let export = format!("{model}-exported");
        ModelFiles::locate(&folder.root(), model, None).unwrap().copy_tokenizer(&folder.path(&export)).unwrap();
        files.push((export, "tokenizer.json".to_owned()));
    }
    let seed = |(source, name): (String, String)| {
        let kind = if ["tokenizer.model", "tokenizer.json"].contains(&&*name) { &name } else { "other" };
        let root = folder.root();
        folder.seed(kind, &format!("{source}/{name}"), move || {
            let model = ModelFiles::locate(&root, &source, None)?.with_tokens(&["<new>".to_owned()]);
            text::memory_bound(&model);
            let codec = TextCodec::load(&model, &root, None)?;
            codec.decode(&codec.prompt(" The  boats <new>wait: 魚 120</s>", None)?).map(drop)
        })
    };
    files.into_iter().map(seed).collect()
}
