//! One tensor of the trained model: the base's, with what the adapter adds to it or puts in its place.

use std::collections::HashMap;

use ftc_cpu::low_rank;
use ftc_ir::job::Adapter;
use ftc_ir::plan::{Parameter, Storage};
use ftc_ir::{DType, Diagnostic, Plan, Result};
use rayon::prelude::*;

use crate::halves;
use crate::load::{Seen, Sources};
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
    /// The first added token, and the rows that trained in place of the table's from there on.
    new_rows: Option<(usize, Vec<f32>)>,
    change: Option<Change>,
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
        let added = &plan.model.added.new_rows;
        let new_rows = companion(Adapter::NEW_ROWS, [added.len(), cols])?.map(|values| (added.start, values));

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
        Ok(Self { base: Seen::open(plan, sources, tensor)?, rows, cols, seen_as, new_rows, change })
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
        if let Some((start, new)) = &self.new_rows {
            let wanted = new.chunks(self.cols).skip(first.saturating_sub(*start));
            let replaced = values.chunks_mut(self.cols).skip(start.saturating_sub(first));
            replaced.zip(wanted).for_each(|(row, new)| row.copy_from_slice(new));
        }
        // A wider file can hold the very weight that the run saw. In one of the run's own type a weight is rounded only
        // once, after the change is added: one that was rounded before would shed every change below half a place.
        if self.seen_as != dtype && self.seen_as != DType::F32 {
            halves::narrow(self.seen_as, &values, &mut bits);
            halves::widen(self.seen_as, &bits, &mut values);
        }
        if let Some(Change { rank, left, right }) = &self.change {
            for (row, values) in (first..).zip(values.chunks_mut(self.cols)) {
                low_rank::add_product(values, &left[row * rank..][..*rank], right);
            }
        }
        Ok(halves::encode(dtype, &values, &mut bits).to_vec())
    }
}
