//! One tensor of the trained model: the base's, with what the adapter adds to it or puts in its place.

use std::collections::HashMap;

use ftc_cpu::low_rank;
use ftc_ir::job::Adapter;
use ftc_ir::plan::{Parameter, Storage};
use ftc_ir::{DType, Diagnostic, Plan, Result};
use rayon::prelude::*;

use crate::halves;
use crate::load::{EffectiveWeights, Sources};
use crate::norms::squared_output_norms;
use crate::random::Random;
use crate::window::runs;

/// About as many elements as one thread works on at a time.
const TASK: usize = 1 << 16;
/// Tasks between two writes.
const TASKS: usize = 32;

pub struct Trained<'a> {
    base: EffectiveWeights<'a>,
    rows: usize,
    cols: usize,
    /// The type that the run computed with it in.
    seen_as: DType,
    /// Ascending ids, and the rows that trained in place of the table's there.
    new_rows: Option<(Vec<usize>, Vec<f32>)>,
    change: Option<Change>,
    /// DoRA's factor on each output's weights.
    gains: Option<Vec<f32>>,
    /// Whether its rows are the inputs.
    is_transposed: bool,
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
    /// `tensor` as it is under `name`, which is its own or an alias. `tensors` are all of the plan's, by name.
    pub fn open(
        plan: &Plan,
        sources: &'a Sources,
        (name, tensor): (&str, &'a Parameter),
        tensors: &HashMap<&str, &Parameter>,
        onto_original: bool,
    ) -> Result<Self> {
        let rows = EffectiveWeights::shape(tensor).first().map_or(1, |rows| 1.max(*rows));
        let cols = (tensor.plain_elements() / rows).max(1);
        let companion = |part: &str, shape: &[usize]| {
            let name = name.strip_suffix(".weight").map(|module| format!("{module}.{part}"));
            let Some(companion) = name.and_then(|name| tensors.get(name.as_str())) else { return Ok(None) };
            if companion.shape != shape {
                return Err(Diagnostic::bug(format!("`{}` does not fit `{}`", companion.name, tensor.name)));
            }
            let mut values = vec![0.0; companion.elements()];
            EffectiveWeights::open(plan, sources, companion)?
                .read_rows(0, shape[shape.len() - 1], &mut values)
                .map(|()| Some(values))
        };
        let added = plan.model.added.trained_ids();
        let new_rows = companion(Adapter::NEW_ROWS, &[added.len(), cols])?.map(|values| (added, values));

        let factor = name.strip_suffix(".weight").map(|module| format!("{module}.{}", Adapter::EMBEDDING_FACTORS[0]));
        let is_embedding = factor.is_some_and(|factor| tensors.contains_key(factor.as_str()));
        let is_transposed = is_embedding || plan.model.dialect.transposes(name);
        let (mut change, (outputs, inputs)) = (None, if is_transposed { (cols, rows) } else { (rows, cols) });
        if let Some(&Adapter { rank, alpha, rslora, .. }) = plan.adapter.as_ref() {
            let [down, up] = if is_embedding { Adapter::EMBEDDING_FACTORS } else { Adapter::FACTORS };
            let scale = Adapter::scale(alpha, rank as f64, rslora) as f32;
            change = companion(down, &[rank, inputs])?.zip(companion(up, &[outputs, rank])?).map(|(down, mut up)| {
                up.iter_mut().for_each(|value| *value *= scale);
                match is_transposed {
                    true => Change { rank, left: transposed(&down, inputs), right: transposed(&up, rank) },
                    false => Change { rank, left: up, right: down },
                }
            });
        }
        let seen_as = match tensor.storage {
            Storage::Dense(member) => plan.groups[member.group.0].dtype,
            Storage::Quantized { .. } => plan.model.precision,
        };
        let base = if onto_original {
            EffectiveWeights::original(plan, sources, tensor)
        } else {
            EffectiveWeights::open(plan, sources, tensor)?
        };
        let random = Random::new(0, name);
        let mut trained = Self { base, rows, cols, seen_as, new_rows, change, gains: None, is_transposed, random };
        if let Some(magnitudes) = companion(Adapter::MAGNITUDES, &[outputs])? {
            let squares = squared_output_norms([rows, cols], is_transposed, |first, rows| trained.read(first, rows))?;
            let gain = |(magnitude, square): (f32, f64)| magnitude / (square + Adapter::NORM_EPS).sqrt() as f32;
            trained.gains = Some(magnitudes.into_iter().zip(squares).map(gain).collect());
        }
        Ok(trained)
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

    /// Fills whole rows, from `first` on, with the base's weights and the LoRA's change.
    fn read(&self, first: usize, values: &mut [f32]) -> Result<()> {
        self.base.read_rows(first, self.cols, values)?;
        let rows = first..first + values.len() / self.cols;
        if let Some((ids, new)) = &self.new_rows {
            for (id, new) in ids.iter().zip(new.chunks(self.cols)).filter(|(id, _)| rows.contains(id)) {
                values[(id - first) * self.cols..][..self.cols].copy_from_slice(new);
            }
        }
        if self.seen_as != DType::F32 {
            let mut bits = vec![0; values.len()];
            halves::narrow(self.seen_as, values, &mut bits);
            halves::widen(self.seen_as, &bits, values);
        }
        if let Some(Change { rank, left, right }) = &self.change {
            for (row, values) in rows.zip(values.chunks_mut(self.cols)) {
                low_rank::add_product(values, &left[row * rank..][..*rank], right);
            }
        }
        Ok(())
    }

    fn bytes(&self, first: usize, rows: usize, dtype: DType) -> Result<Vec<u8>> {
        let (mut values, mut bits) = (vec![0.0; rows * self.cols], vec![0; rows * self.cols]);
        self.read(first, &mut values)?;
        for (row, values) in (first..).zip(values.chunks_mut(self.cols)) {
            if let Some(gains) = &self.gains {
                let gain = |col: usize| gains[if self.is_transposed { col } else { row }];
                values.iter_mut().enumerate().for_each(|(col, value)| *value *= gain(col));
            }
            if self.change.is_some() && dtype != DType::F32 {
                round_without_bias(dtype, values, self.random.fork(row as u64));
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
