//! One tensor of the trained model: the base's, with what the adapter adds to it or puts in its place.

use std::collections::HashMap;

use ftc_cpu::low_rank;
use ftc_ir::job::Adapter;
use ftc_ir::plan::{Parameter, Storage};
use ftc_ir::{DType, Diagnostic, Plan, Result};
use rayon::prelude::*;

use crate::halves;
use crate::load::{Seen, Sources};
use crate::random::Random;
use crate::window::runs;

/// About as many elements as one thread works on at a time.
const TASK: usize = 1 << 16;
/// Tasks between two writes.
const TASKS: usize = 32;

pub struct Trained<'a> {
    base: Seen<'a>,
    rows: usize,
    cols: usize,
    /// The type that the run computed with it in.
    seen_as: DType,
    /// Ascending ids, and the rows that trained in place of the table's there.
    new_rows: Option<(Vec<usize>, Vec<f32>)>,
    change: Option<Change>,
    /// For rounding.
    random: Random,
}

/// A LoRA as `left · right`, scaled and turned to fit the weight as its file holds it.
struct Change {
    rank: usize,
    left: Vec<f32>,
    right: Vec<f32>,
}

fn transposed(matrix: &[f32], cols: usize) -> Vec<f32> {
    (0..cols).flat_map(|col| matrix.iter().skip(col).step_by(cols).copied()).collect()
}

impl<'a> Trained<'a> {
    /// `tensors` are all of the plan's, by name.
    pub fn open(
        plan: &Plan,
        sources: &'a Sources,
        tensor: &'a Parameter,
        tensors: &HashMap<&str, &Parameter>,
        onto_original: bool,
    ) -> Result<Self> {
        let rows = Seen::shape(tensor).first().map_or(1, |rows| 1.max(*rows));
        let cols = (tensor.plain_elements() / rows).max(1);
        let companion = |name: &str, shape: [usize; 2]| {
            let name = tensor.name.strip_suffix(".weight").map(|module| format!("{module}.{name}"));
            let Some(companion) = name.and_then(|name| tensors.get(name.as_str())) else { return Ok(None) };
            if companion.shape != shape {
                return Err(Diagnostic::bug(format!("`{}` does not fit `{}`", companion.name, tensor.name)));
            }
            let mut values = vec![0.0; companion.elements()];
            Seen::open(plan, sources, companion)?.read_rows(0, shape[1], &mut values).map(|()| Some(values))
        };
        let added = plan.model.added.trained_ids();
        let new_rows = companion(Adapter::NEW_ROWS, [added.len(), cols])?.map(|values| (added, values));

        let mut change = None;
        if let Some(&Adapter { rank, alpha, rslora, fan_in_fan_out, .. }) = plan.adapter.as_ref() {
            let (outputs, inputs) = if fan_in_fan_out { (cols, rows) } else { (rows, cols) };
            let (down, up) =
                (companion("lora_A.weight", [rank, inputs])?, companion("lora_B.weight", [outputs, rank])?);
            let scale = Adapter::scale(alpha, rank as f64, rslora) as f32;
            change = down.zip(up).map(|(down, mut up)| {
                up.iter_mut().for_each(|value| *value *= scale);
                match fan_in_fan_out {
                    true => Change { rank, left: transposed(&down, inputs), right: transposed(&up, rank) },
                    false => Change { rank, left: up, right: down },
                }
            });
        }
        let seen_as = match tensor.storage {
            Storage::Dense(member) => plan.groups[member.group.0].dtype,
            Storage::Quantized { .. } => plan.model.precision,
        };
        let base =
            if onto_original { Seen::original(plan, sources, tensor) } else { Seen::open(plan, sources, tensor)? };
        Ok(Self { base, rows, cols, seen_as, new_rows, change, random: Random::new(0, &tensor.name) })
    }

    /// Shows `visit` all its bytes as `dtype`, in order. The current thread pool computes them.
    pub fn stream(&self, dtype: DType, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let task_rows = TASK.div_ceil(self.cols);
        for slab in runs(0..self.rows, task_rows * TASKS) {
            let tasks: Vec<_> = runs(slab, task_rows).collect();
            let parts = tasks.into_par_iter().map(|rows| self.bytes(rows.start, rows.len(), dtype));
            parts.collect::<Vec<_>>().into_iter().try_for_each(|part| visit(&part?))?;
        }
        Ok(())
    }

    fn bytes(&self, first: usize, rows: usize, dtype: DType) -> Result<Vec<u8>> {
        let (mut values, mut bits) = (vec![0.0; rows * self.cols], vec![0; rows * self.cols]);
        self.base.read_rows(first, self.cols, &mut values)?;
        if let Some((ids, new)) = &self.new_rows {
            for (id, new) in ids.iter().zip(new.chunks(self.cols)).filter(|(id, _)| (first..first + rows).contains(id))
            {
                values[(id - first) * self.cols..][..self.cols].copy_from_slice(new);
            }
        }
        if self.seen_as != DType::F32 {
            halves::narrow(self.seen_as, &values, &mut bits);
            halves::widen(self.seen_as, &bits, &mut values);
        }
        if let Some(Change { rank, left, right }) = &self.change {
            for (row, values) in (first..).zip(values.chunks_mut(self.cols)) {
                low_rank::add_product(values, &left[row * rank..][..*rank], right);
                if dtype != DType::F32 {
                    round_without_bias(dtype, values, self.random.fork(row as u64));
                }
            }
        }
        Ok(halves::encode(dtype, &values, &mut bits).to_vec())
    }
}

/// Stochastic rounding: each value goes to one of its two neighbours in `dtype`, the nearer being the likelier.
///
/// The base weights lie on that grid already, and most of a LoRA's changes are below half a step of it. Rounding to the
/// nearest would drop them all. This way a row's many small changes add up to what was trained.
fn round_without_bias(dtype: DType, values: &mut [f32], random: Random) {
    for (index, value) in (0..).zip(values) {
        let [inner, outer] = halves::neighbours(dtype, *value);
        *value = if random.unit(index) < (*value - inner) / (outer - inner) { outer } else { inner };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_far_below_a_step_of_the_grid_survive_on_average() {
        for (dtype, step) in [(DType::Bf16, 2f32.powi(-7)), (DType::F16, 2f32.powi(-10))] {
            for (base, change) in [(1.5, 0.1 * step), (1.5, -0.1 * step), (-1.5, 0.3 * step), (1.5, 0.0)] {
                let mut values = vec![base + change; 20_000];
                round_without_bias(dtype, &mut values, Random::new(0, "weight"));
                assert!(values.iter().all(|value| *value == base || *value == base + step.copysign(change)));
                let kept = values.iter().map(|value| value - base).sum::<f32>() / 20_000.0;
                assert!((kept - change).abs() <= 0.05 * change.abs(), "{dtype}: {kept} of {change}");
            }
        }
    }
}
