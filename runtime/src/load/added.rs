//! The starting values of the tables that added or unlearned tokens have grown.

use std::ops::Range;
use std::sync::OnceLock;

use ftc_formats::peft::TrainedRows;
use ftc_formats::tensors::TensorFiles;
use ftc_ir::job::Adapter;
use ftc_ir::plan::{Origin, Parameter};
use ftc_ir::{Plan, Result};

use crate::random::Random;

/// How far a new row strays from the mean, in deviations of the old rows. Near the mean, a new token is never much
/// likelier than the average one, so the model starts as it was.
const SPREAD: f64 = 0.1;

pub fn trained_rows(plan: &Plan) -> TrainedRows<'_> {
    let modules = plan.parameters.iter().filter_map(|parameter| parameter.name.strip_suffix(Adapter::NEW_ROWS));
    let modules = modules.map(|module| module.trim_end_matches('.')).collect();
    TrainedRows { modules, ids: plan.model.added.trained_ids() }
}

/// A table's size in the checkpoint. A vector has one column.
pub struct Growth {
    rows: usize,
    cols: usize,
    new_rows: Range<usize>,
    /// The rows that train in a frozen table: the unlearned, and then the new.
    trained: Vec<usize>,
    /// Each column's mean and deviation over the old rows, found when a new row is first needed.
    moments: OnceLock<Result<Vec<[f64; 2]>>>,
}

impl Growth {
    pub fn of(plan: &Plan, parameter: &Parameter) -> Option<Self> {
        let stored = parameter.stored_as.grown_from.as_ref()?;
        let (rows, cols) = (stored[0], stored.get(1).copied().unwrap_or(1));
        let added = &plan.model.added;
        Some(Self {
            rows,
            cols,
            new_rows: added.new_rows.clone(),
            trained: added.trained_ids(),
            moments: OnceLock::new(),
        })
    }
}

/// A tensor of the checkpoint, and how it grows.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    pub files: &'a TensorFiles,
    pub name: &'a str,
    pub growth: &'a Growth,
}

impl Table<'_> {
    /// Fills `values` from element `first` on, for the grown table or for the parameter that holds its trained rows.
    pub fn read(self, parameter: &Parameter, seed: u64, first: usize, mut values: &mut [f32]) -> Result<()> {
        let Growth { rows, cols, new_rows, trained, .. } = self.growth;
        let (is_excerpt, table) = match &parameter.origin {
            Origin::NewRows { table } => (true, table),
            _ => (false, &parameter.name),
        };
        let (width, random) = (parameter.shape.get(1).copied().unwrap_or(1), Random::new(seed, table));
        let (mut index, mut col) = (first / width, first % width);
        while !values.is_empty() {
            let (part, rest) = values.split_at_mut(values.len().min(width - col));
            let row = if is_excerpt { trained[index] } else { index };
            part.fill(0.0);
            if let Some(marker) = trained.binary_search(&row).ok().filter(|_| width > *cols) {
                (cols + marker).checked_sub(col).and_then(|at| part.get_mut(at)).into_iter().for_each(|it| *it = 1.0);
            // An adapter cannot carry a bias, so that keeps whatever the checkpoint has.
            } else if !new_rows.contains(&row) || (parameter.shape.len() == 1 && row < *rows) {
                let stored = part.len().min(cols.saturating_sub(col));
                self.files.read_f32(self.name, row * cols + col.min(*cols), &mut part[..stored])?;
            } else {
                let spread = if parameter.shape.len() == 1 { 0.0 } else { SPREAD };
                for ((value, [mean, deviation]), at) in part.iter_mut().zip(&self.moments()?[col..]).zip(col..) {
                    let draw = 2.0 * f64::from(random.unit((row * cols + at) as u64)) - 1.0;
                    *value = (mean + spread * deviation * draw) as f32;
                }
            }
            (values, index, col) = (rest, index + 1, 0);
        }
        Ok(())
    }

    fn moments(&self) -> Result<&[[f64; 2]]> {
        let Growth { cols, new_rows, moments, .. } = self.growth;
        let measure = || {
            let (mut sums, mut values) = (vec![[0.0; 2]; *cols], vec![0.0; *cols]);
            for row in 0..new_rows.start {
                self.files.read_f32(self.name, row * cols, &mut values)?;
                for ([sum, squares], value) in sums.iter_mut().zip(values.iter().copied().map(f64::from)) {
                    (*sum, *squares) = (*sum + value, *squares + value * value);
                }
            }
            let means = sums.into_iter().map(|sums| sums.map(|sum| sum / new_rows.start as f64));
            Ok(means.map(|[mean, square]| [mean, (square - mean * mean).max(0.0).sqrt()]).collect())
        };
        moments.get_or_init(measure).as_deref().map_err(Clone::clone)
    }
}
