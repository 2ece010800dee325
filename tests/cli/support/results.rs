//! What a run leaves behind, and how two runs compare.

use std::collections::BTreeMap;
use std::path::Path;

use ftc_formats::tensors::{TensorFiles, TensorWriter};
use ftc_ir::DType;
use ftc_ir::op::MomentFormat;
use serde_json::Value;

/// Shape and values, by name.
pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

pub fn read_tensors(file: &Path) -> Tensors {
    let files = TensorFiles::open([file]).unwrap();
    let read = |name: &str| {
        let info = files.info(name).unwrap();
        let mut values = vec![0.0; info.elements()];
        files.read_f32(name, 0, &mut values).unwrap();
        (name.to_owned(), (info.shape.clone(), values))
    };
    files.names().map(read).collect()
}

pub fn write_tensors(file: &Path, tensors: &Tensors) {
    let table = Vec::from_iter(tensors.iter().map(|(name, (shape, _))| (name, shape, DType::F32)));
    let mut writer = TensorWriter::create(file, &table).unwrap();
    let bytes: Vec<u8> =
        tensors.values().flat_map(|(_, values)| values).flat_map(|value| value.to_le_bytes()).collect();
    writer.write(&bytes).unwrap();
    writer.finish().unwrap();
}

/// The trainable parameters in f32, by name. A whole model's export is rounded, which could hide an update.
pub type Masters = BTreeMap<String, Vec<f32>>;

/// From the checkpoint of a step.
pub fn masters(output: &Path, step: usize) -> Masters {
    let checkpoint = output.join(format!("checkpoints/step-{step}"));
    let manifest = std::fs::read_to_string(checkpoint.join("manifest")).unwrap();
    let manifest: Value = manifest.split_once('\n').unwrap().1.parse().unwrap();
    let number = |value: &Value| value.as_u64().unwrap() as usize;
    let mut masters = Masters::new();
    for (shard, pieces) in manifest["shards"].as_array().unwrap().iter().enumerate() {
        let file = std::fs::read(checkpoint.join(format!("shard-{shard}.bin"))).unwrap();
        let mut rest = file.as_chunks().0;
        for piece in pieces.as_array().unwrap() {
            let [start, end] = ["start", "end"].map(|key| number(&piece["elements"][key]));
            let values = masters.entry(piece["parameter"].as_str().unwrap().to_owned()).or_default();
            assert_eq!(values.len(), start, "{piece}");
            values.extend(rest[..end - start].iter().map(|bytes| f32::from_le_bytes(*bytes)));
            let plain = vec![MomentFormat::F32; number(&manifest["states"]) - 1];
            let moments = serde_json::from_value(piece["moments"].clone()).unwrap_or(plain);
            rest = &rest[end - start + moments.iter().map(|format| format.bytes(end - start) / 4).sum::<usize>()..];
        }
    }
    masters
}

pub struct Run {
    /// The training lines of `metrics.jsonl`.
    pub steps: Vec<Value>,
    /// Each evaluation's step and loss.
    pub evaluations: Vec<(u64, f64)>,
    /// The export; empty if the run has not finished.
    pub tensors: Tensors,
}

impl Run {
    /// Checks that the steps count up from 1, once each.
    pub fn read(output: &Path) -> Self {
        let run = Self::read_with_skipped_steps(output);
        assert!(run.steps.iter().zip(1..).all(|(line, step)| line["step"] == step), "{:?}", run.steps);
        run
    }

    /// A step with no trained token logs no line.
    pub fn read_with_skipped_steps(output: &Path) -> Self {
        let metrics = std::fs::read_to_string(output.join("metrics.jsonl")).unwrap();
        let lines = metrics.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
        let (steps, evaluations): (Vec<_>, Vec<_>) = lines.partition(|line| line.get("loss").is_some());
        assert!(steps.is_sorted_by(|a, b| a["step"].as_u64() < b["step"].as_u64()), "{metrics}");
        let evaluation = |line: Value| (line["step"].as_u64().unwrap(), line["eval_loss"].as_f64().unwrap());
        let files = ["adapter/adapter_model.safetensors", "model/model.safetensors"].map(|file| output.join(file));
        let tensors = files.iter().filter(|file| file.exists()).flat_map(|file| read_tensors(file)).collect();
        Self { steps, evaluations: evaluations.into_iter().map(evaluation).collect(), tensors }
    }

    pub fn column(&self, key: &str) -> Vec<f64> {
        self.steps.iter().map(|line| line[key].as_f64().unwrap()).collect()
    }

    /// Asserts the same bits in every logged number but the time, and in every exported tensor.
    #[track_caller]
    pub fn assert_identical(&self, other: &Self, context: &str) {
        for key in ["loss", "grad_norm", "lr", "tokens"] {
            assert_eq!(self.column(key), other.column(key), "{key}: {context}");
        }
        assert_eq!(self.evaluations, other.evaluations, "{context}");
        assert!(!self.tensors.is_empty() && self.tensors == other.tensors, "the exports differ: {context}");
    }

    /// Asserts the same in all that precision has no part in: the rates, to within `tolerance`, the counts and shapes.
    #[track_caller]
    pub fn assert_same_form(&self, other: &Self, tolerance: f64, context: &str) {
        assert_near("lr", &self.column("lr"), &other.column("lr"), tolerance, context);
        assert_eq!(self.column("tokens"), other.column("tokens"), "{context}");
        assert_eq!(self.evaluations.len(), other.evaluations.len(), "evaluations: {context}");
        assert!(!self.tensors.is_empty() && self.tensors.keys().eq(other.tensors.keys()), "other tensors: {context}");
        for (name, (shape, _)) in &self.tensors {
            assert_eq!(*shape, other.tensors[name].0, "{name}: {context}");
        }
    }

    /// Asserts the same to within `tolerance`, relative to each column's and each tensor's size.
    #[track_caller]
    pub fn assert_close(&self, other: &Self, tolerance: f64, context: &str) {
        self.assert_same_form(other, tolerance, context);
        for key in ["loss", "grad_norm"] {
            assert_near(key, &self.column(key), &other.column(key), tolerance, context);
        }
        let losses = |run: &Self| Vec::from_iter(run.evaluations.iter().map(|(_, loss)| *loss));
        assert_near("eval_loss", &losses(self), &losses(other), tolerance, context);
        for (name, (_, values)) in &self.tensors {
            let widen = |values: &[f32]| Vec::from_iter(values.iter().copied().map(f64::from));
            assert_near(name, &widen(values), &widen(&other.tensors[name].1), tolerance, context);
        }
    }
}

pub fn distance(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt()
}

#[track_caller]
fn assert_near(what: &str, a: &[f64], b: &[f64], tolerance: f64, context: &str) {
    assert_eq!(a.len(), b.len(), "{what}: {context}");
    let (gap, size) = (distance(a, b), a.iter().map(|x| x * x).sum::<f64>().sqrt());
    assert!(gap <= tolerance * size, "{what} is off by {gap} of {size}: {context}");
}
