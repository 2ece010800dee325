//! What a run leaves behind, and how two runs compare.

use std::collections::BTreeMap;
use std::path::Path;

use ftc_formats::tensors::{TensorFiles, TensorWriter};
use ftc_ir::DType;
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

    /// Asserts the same to within `tolerance`, relative to each column's and each tensor's size.
    #[track_caller]
    pub fn assert_close(&self, other: &Self, tolerance: f64, context: &str) {
        let check = |what: &str, a: Vec<f64>, b: Vec<f64>| {
            let norm = |values: &mut dyn Iterator<Item = f64>| values.map(|x| x * x).sum::<f64>().sqrt();
            let (gap, size) = (norm(&mut a.iter().zip(&b).map(|(a, b)| a - b)), norm(&mut a.iter().copied()));
            assert!(a.len() == b.len() && gap <= tolerance * size, "{what} is off by {gap} of {size}: {context}");
        };
        for key in ["loss", "grad_norm", "lr"] {
            check(key, self.column(key), other.column(key));
        }
        assert_eq!(self.column("tokens"), other.column("tokens"), "{context}");
        let losses = |run: &Self| run.evaluations.iter().map(|(_, loss)| *loss).collect();
        check("eval_loss", losses(self), losses(other));
        assert!(!self.tensors.is_empty() && self.tensors.keys().eq(other.tensors.keys()), "other tensors: {context}");
        for (name, (shape, values)) in &self.tensors {
            let widen = |values: &[f32]| values.iter().copied().map(f64::from).collect();
            assert_eq!(*shape, other.tensors[name].0, "{name}: {context}");
            check(name, widen(values), widen(&other.tensors[name].1));
        }
    }
}
