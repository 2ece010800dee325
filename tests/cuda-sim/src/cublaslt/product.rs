//! `D = alpha · op(A) · op(B) + beta · C + bias`, in f32.

use std::ops::Range;

use ftc_sim_ptx::{Fault, Memory};

use super::problem::{Matrix, Problem};
use crate::float::Float;
use crate::world::{Footprint, Outcome, Ranges, Work, span};

/// So much of the workspace is made unwritten. All of it would cost more than the product.
const SPOILED_WORKSPACE: u64 = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    Value(f32),
    At(u64),
}

pub struct Product {
    pub problem: Problem,
    /// Of A, B, C and D.
    pub addresses: [u64; 4],
    pub alpha: Scale,
    pub beta: Scale,
    pub bias: u64,
    pub workspace: Range<u64>,
}

/// The strides of rows and columns once the matrix is loaded, with no gaps.
fn strides(matrix: &Matrix) -> (isize, isize) {
    if matrix.by_columns { (1, matrix.rows as isize) } else { (matrix.columns as isize, 1) }
}

impl Product {
    pub fn reads_c(&self) -> bool {
        self.beta != Scale::Value(0.0)
    }

    pub fn bias_bytes(&self) -> usize {
        let d = &self.problem.matrices[3];
        if self.problem.biased { d.rows * d.float.size() } else { 0 }
    }

    fn lines(&self, index: usize) -> impl Iterator<Item = Range<u64>> {
        (0..self.problem.batches)
            .flat_map(move |batch| self.problem.matrices[index].lines(self.addresses[index], batch))
    }

    pub fn ranges(&self, index: usize) -> Ranges {
        self.lines(index).collect()
    }

    fn load(&self, memory: &Memory, index: usize, batch: usize) -> Result<Vec<f32>, Fault> {
        let (matrix, mut bytes) = (self.problem.matrices[index], Vec::new());
        for line in matrix.lines(self.addresses[index], batch) {
            bytes.extend_from_slice(memory.read(line.start, (line.end - line.start) as usize)?);
        }
        Ok(matrix.float.decode(&bytes))
    }
}

impl Work for Product {
    fn name(&self) -> String {
        let [a, _, _, d] = &self.problem.matrices;
        format!("a cuBLASLt matmul of {} by {} by {}", d.rows, d.columns, a.columns)
    }

    fn run(&self, memory: &mut Memory) -> Outcome {
        let [a, b, _, d] = &self.problem.matrices;
        let mut reads = vec![span(self.bias, self.bias_bytes())];
        let mut value = |scale| match scale {
            Scale::Value(value) => Ok(value),
            Scale::At(address) => {
                reads.push(span(address, 4));
                memory.read(address, 4).map(|bytes| Float::F32.decode(bytes)[0])
            }
        };
        let (alpha, beta) = (value(self.alpha)?, value(self.beta)?);
        let bias = d.float.decode(memory.read(self.bias, self.bias_bytes())?);
        for batch in 0..self.problem.batches {
            let (left, right) = (self.load(memory, 0, batch)?, self.load(memory, 1, batch)?);
            let mut out = if beta == 0.0 { vec![0.0; d.rows * d.columns] } else { self.load(memory, 2, batch)? };
            let [(ar, ac), (br, bc), (dr, dc)] = [a, b, d].map(strides);
            let (left, right, to) = (left.as_ptr(), right.as_ptr(), out.as_mut_ptr());
            // SAFETY: each vector holds its matrix at these strides; the shapes fit, and C is ordered as D is.
            unsafe {
                matrixmultiply::sgemm(
                    d.rows, a.columns, d.columns, alpha, left, ar, ac, right, br, bc, beta, to, dr, dc,
                );
            }
            for (line, values) in d.lines(self.addresses[3], batch).zip(out.chunks_mut(d.shape().1)) {
                values.iter_mut().zip(&bias).for_each(|(value, bias)| *value += bias);
                memory.write(line.start, &d.float.encode(values))?;
            }
        }
        memory.forget(
            self.workspace.start,
            (self.workspace.end - self.workspace.start).min(SPOILED_WORKSPACE) as usize,
        )?;
        reads.extend((0..if self.reads_c() { 3 } else { 2 }).flat_map(|index| self.lines(index)));
        Ok(Footprint::new(reads, self.lines(3).chain([self.workspace.clone()])))
    }
}
