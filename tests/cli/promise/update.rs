//! Whether two runs made the same update, to within rounding.

use std::path::Path;

use crate::support::{Masters, Run, Tensors, masters, read_tensors};

#[derive(Clone, Copy)]
pub struct Precision {
    pub name: &'static str,
    /// The largest relative error of one rounding.
    roundoff: f64,
}

const F32: f64 = 1.0 / (1 << 24) as f64;
/// A split changes the order of f32 sums. The longest here have about a thousand terms, and each may add a rounding.
const SUMS: f64 = 1024.0 * F32;
/// Such a sum may then round the other way as it is stored, and so may all that follows it. A gradient passes through
/// about 250 roundings in three layers, and their errors add in squares.
const ROUNDINGS: f64 = 16.0;

impl Precision {
    pub const ALL: [Self; 3] = [
        Self { name: "F32", roundoff: F32 },
        Self { name: "Bf16", roundoff: 1.0 / 256.0 },
        Self { name: "F16", roundoff: 1.0 / 2048.0 },
    ];
}

#[derive(Clone, Copy)]
pub struct Optimizer {
    pub setting: &'static str,
    /// The share of an update by which a rounding in the gradients can move it, beyond its own size.
    drift: f64,
}

impl Optimizer {
    /// With its usual `eps`, AdamW gives a gradient that is only rounding error a step of full size.
    pub const ALL: [Self; 5] = [
        Self { setting: "Sgd(lr: 0.03)", drift: 0.0 },
        Self { setting: "AdamW(lr: 0.003, eps: 0.03)", drift: 0.0 },
        Self { setting: "AdamW(lr: 0.003, eps: 0.03, weight_decay: 0.1)", drift: 0.0 },
        // A moment on the edge between two codes may get either.
        Self { setting: "AdamW(lr: 0.003, eps: 0.03, weight_decay: 0.1, bits: 8)", drift: 1.0 / 127.0 },
        // It raises every direction of a matrix to full size, even one that is only rounding error, so it is held to its
        // logged figures and to its twin. `splits` compares its weights, on matrices that have no such direction.
        Self { setting: "Muon(lr: 1e-7, eps: 0.03, weight_decay: 0.1)", drift: f64::INFINITY },
    ];
}

pub struct Trained {
    pub run: Run,
    masters: Masters,
    /// The base model's tensors that are not parameters.
    buffers: Tensors,
    /// Its weights that `train.only` may have left frozen.
    frozen: Tensors,
}

impl Trained {
    pub fn read(output: &Path, steps: usize) -> Self {
        let (base, masters) = (read_tensors(&output.with_file_name("model/model.safetensors")), masters(output, steps));
        let is_buffer =
            |name: &str| [".layer_scalar", ".expert_bias", "_correction_bias"].iter().any(|it| name.ends_with(it));
        let (buffers, mut frozen): (Tensors, Tensors) = base.into_iter().partition(|(name, _)| is_buffer(name));
        let freezes = std::fs::read_to_string(output.with_extension("ron")).unwrap().contains("only: [\"");
        frozen.retain(|name, _| freezes && !masters.contains_key(name));
        Self { masters, run: Run::read_with_skipped_steps(output), buffers, frozen }
    }

    pub fn assert_identical(&self, twin: &Self) {
        self.run.assert_identical(&twin.run, "with nothing recomputed or offloaded");
        assert!(self.masters == twin.masters, "the masters differ with nothing recomputed or offloaded");
    }

    /// Each exported tensor must be a parameter, or experts of some, rounded at most once; or a buffer as it was.
    fn assert_exported(&self, Precision { roundoff, .. }: Precision) {
        // f16 has no steps finer than 2⁻²⁴.
        let rounds = |(a, b): (&f32, &f32)| f64::from((a - b).abs()) <= roundoff * f64::from(a.abs()) + F32;
        for (name, tensor @ (shape, values)) in &self.run.tensors {
            if let Some(buffer) = self.buffers.get(name) {
                assert_eq!(tensor, buffer, "{name} has changed");
                continue;
            }
            let is_two_layers = name.contains(".experts.gate_up_proj") || name.ends_with("moe.input_linear.weight");
            let is_stacked = shape.len() == 3 || name.ends_with("_proj_bias");
            let matrices = if is_stacked { shape[0] * (1 + usize::from(is_two_layers)) } else { 1 };
            for values in values.chunks(values.len() / matrices) {
                let sources = self.masters.values().chain(self.frozen.values().map(|(_, values)| values));
                let fitting = sources.filter(|master| master.len().is_multiple_of(values.len()));
                let mut candidates = fitting.flat_map(|master| master.chunks(values.len()));
                assert!(
                    candidates.any(|master| master.iter().zip(values).all(rounds)),
                    "{name} is not as it was trained"
                );
            }
        }
    }
}

fn distance(a: &[f32], b: &[f32]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).fold(0.0, |sum, (a, b)| sum + (f64::from(a - b) * f64::from(a - b))).sqrt()
}

/// The plain plan's run, which the others are held to.
pub struct Plain {
    end: Trained,
    precision: Precision,
    tolerance: f64,
    /// How far each parameter of another run may lie from this one's, in their order.
    slacks: Vec<f64>,
}

impl Plain {
    pub fn new(start: &Masters, end: Trained, precision: Precision, optimizer: Optimizer) -> Self {
        end.assert_exported(precision);
        let tolerance = SUMS + ROUNDINGS * precision.roundoff;
        Self { slacks: slacks(start, &end.masters, tolerance + optimizer.drift), end, precision, tolerance }
    }

    /// Gives the largest share of the tolerance that any figure or tensor takes.
    pub fn assert_same(&self, other: &Trained) -> f64 {
        let (plain, mut worst) = (&self.end, 0.0f64);
        let mut check = |what: &str, gap: f64, slack: f64| {
            assert!(gap <= slack, "{what} is off by {gap:e}, and rounding allows {slack:e}");
            worst = worst.max(gap / slack);
        };
        for key in ["step", "lr", "tokens"] {
            assert_eq!(plain.run.column(key), other.run.column(key), "{key}");
        }
        for key in ["loss", "grad_norm"] {
            for (step, (a, b)) in plain.run.column(key).into_iter().zip(other.run.column(key)).enumerate() {
                check(&format!("step {}'s {key} of {a}", step + 1), (a - b).abs(), self.tolerance * a.abs());
            }
        }
        assert_eq!(plain.run.evaluations.len(), other.run.evaluations.len());
        for ((step, a), (_, b)) in plain.run.evaluations.iter().zip(&other.run.evaluations) {
            check(&format!("step {step}'s eval_loss of {a}"), (a - b).abs(), self.tolerance * a.abs());
        }
        assert!(plain.masters.keys().eq(other.masters.keys()), "other parameters: {:?}", other.masters.keys());
        for (((name, a), b), slack) in plain.masters.iter().zip(other.masters.values()).zip(&self.slacks) {
            check(name, distance(a, b), *slack);
        }
        let [exported, also] =
            [plain, other].map(|trained| trained.run.tensors.iter().map(|(name, (shape, _))| (name, shape)));
        assert!(!plain.run.tensors.is_empty() && exported.eq(also), "other exports: {:?}", other.run.tensors.keys());
        other.assert_exported(self.precision);
        worst
    }
}

/// `tolerance` of each parameter's update, and one unit in the last place of its values.
///
/// A sum's error goes by the size of its terms, even if they cancel, as those of a key's bias do. The root mean square
/// of the whole update stands in for that size.
fn slacks(start: &Masters, end: &Masters, tolerance: f64) -> Vec<f64> {
    let updates = Vec::from_iter(start.values().zip(end.values()).map(|(a, b)| distance(a, b)));
    let elements: usize = end.values().map(Vec::len).sum();
    let mean_square = updates.iter().map(|update| update * update).sum::<f64>() / elements as f64;
    let slack = |(values, update): (&Vec<f32>, f64)| {
        let (typical, size) = ((mean_square * values.len() as f64).sqrt(), distance(values, &vec![0.0; values.len()]));
        tolerance * (update + typical).max(f64::MIN_POSITIVE) + 2.0 * F32 * size
    };
    end.values().zip(updates).map(slack).collect()
}
