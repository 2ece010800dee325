//! The norm of each output's weights in a linear layer, which DoRA starts from and merges with.

use ftc_ir::Result;
use rayon::prelude::*;

use crate::window::runs;

/// About as many elements as one thread reads at a time, and the tasks whose sums are held at once.
const TASK: usize = 1 << 16;
const TASKS: usize = 16;

/// The squares of the norms. `read` fills whole rows from the given one on, and a `transposed` weight's outputs are its
/// columns. The current thread pool does the work, and its size changes no bit.
pub fn squared_output_norms(
    [rows, cols]: [usize; 2],
    transposed: bool,
    read: impl Fn(usize, &mut [f32]) -> Result<()> + Sync,
) -> Result<Vec<f64>> {
    let (mut sums, task_rows) = (vec![0.0; if transposed { cols } else { rows }], TASK.div_ceil(cols));
    for slab in runs(0..rows, task_rows * TASKS) {
        let parts = Vec::from_iter(runs(slab, task_rows)).into_par_iter().map(|part| {
            let (mut values, mut sums) =
                (vec![0.0; part.len() * cols], vec![0.0; if transposed { cols } else { part.len() }]);
            read(part.start, &mut values)?;
            for (row, values) in values.chunks(cols).enumerate() {
                for (col, value) in values.iter().enumerate() {
                    sums[if transposed { col } else { row }] += f64::from(*value).powi(2);
                }
            }
            Ok((if transposed { 0 } else { part.start }, sums))
        });
        for (first, part) in parts.collect::<Result<Vec<_>>>()? {
            sums[first..].iter_mut().zip(part).for_each(|(sum, term)| *sum += term);
        }
    }
    Ok(sums)
}
