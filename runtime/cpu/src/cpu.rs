//! The tuned back end: worker threads, and the driver of each op.

use std::io::{self, ErrorKind};
use std::ops::Range;

use ftc_ir::op::{self, HeadLogProbs, LogitMargins, Op, RouterTopKGrad};

use crate::gemm::Gemm;
use crate::microkernels::Coded;
use crate::ops::head::{self, Gradient, Head, Softmax};
use crate::ops::{
    cached, columns, convolve, elementwise, experts, linear_attention, norm, ranking, rows, sample, scan, squares,
};
use crate::update::Update;
use crate::view::View;
use crate::workers::Workers;
use crate::{BadIndex, Isa, Launch, attention};

/// One rank's compute threads. On one ISA, a launch gives the same bits whatever their number.
pub struct Cpu {
    workers: Workers,
    gemm: Gemm,
}

impl Cpu {
    /// Whichever thread calls [`Cpu::run`] is one of the `threads`.
    pub fn new(threads: usize, isa: Isa) -> io::Result<Self> {
        let kernels = isa.kernels().ok_or_else(|| {
            let message = format!("this machine cannot run the {isa} kernels; it has {}", Isa::choices());
            io::Error::new(ErrorKind::Unsupported, message)
        })?;
        if threads == 0 {
            return Err(io::Error::new(ErrorKind::InvalidInput, "the CPU back end needs at least one thread"));
        }
        Ok(Self { workers: Workers::new(threads, kernels)?, gemm: Gemm::new() })
    }

    /// Calls `f` once with each number below `count`, on all the threads.
    pub fn for_each(&mut self, count: usize, f: &(dyn Fn(usize) + Sync)) {
        self.workers.run(count, &|index, _| f(index));
    }

    /// Whether some update that was deferred may still wait.
    pub fn is_behind(&self) -> bool {
        !self.gemm.deferred.is_empty()
    }

    /// Makes the updates that were deferred and would read or write these addresses.
    pub fn flush(&mut self, addresses: Range<usize>) {
        self.gemm.deferred.flush(&mut self.workers, addresses);
    }

    /// # Safety
    ///
    /// The launch is sound.
    unsafe fn flush_operands(&mut self, launch: &Launch) {
        let mut operands = launch.inputs.iter().chain(launch.outputs).map(View::from);
        let table = if let Op::Embed(op) = launch.op { operands.next().map(|table| (op, table)) } else { None };
        operands.for_each(|operand| self.flush(operand.addresses()));
        if let Some((op, table)) = table {
            // SAFETY: the ids are an operand, and are flushed.
            let ids = unsafe { View::from(&launch.inputs[1]).elements() };
            self.gemm.deferred.flush_rows(&mut self.workers, table.cut_rows(op.first..table.rows), ids);
        }
    }

    /// As [`Cpu::run`] of an update, which is made inside later products, or else when its memory is next touched.
    ///
    /// # Safety
    ///
    /// The launch is a sound one of `op`. Until it is flushed, or `self` is last used, its memory stays valid, is no
    /// workspace, and is touched only by launches on `self`.
    pub unsafe fn defer(&mut self, op: op::Update, launch: &Launch) {
        // SAFETY: the terms are the same.
        unsafe {
            self.flush_operands(launch);
            let update = Update::new(op, launch);
            self.gemm.deferred.push(&mut self.workers, update);
        }
    }

    /// Runs one op. After an error its results are garbage, but for those that replace an operand, which are unchanged.
    ///
    /// # Safety
    ///
    /// The launch is sound, as [`Launch`] defines.
    pub unsafe fn run(&mut self, launch: &Launch) -> Result<(), BadIndex> {
        // SAFETY: the launch is sound.
        unsafe { self.flush_operands(launch) };
        let (workers, gemm, scalars) = (&mut self.workers, &mut self.gemm, launch.scalars);
        // A sum that a result replaces is reached as that result.
        let x = |input: usize| View::from(&launch.inputs[input]);
        let y = |output: usize| View::from(&launch.outputs[output]);
        let head = |HeadLogProbs { chunk, bias, cap }, first: usize, softmax, gradient| Head {
            chunk,
            cap: cap.map(|cap| cap.0),
            hidden: x(first),
            weight: x(first + 1),
            targets: x(first + 2),
            bias: bias.then(|| x(first + 3)),
            workspace: launch.workspace,
            softmax,
            gradient,
        };
        let head_gradient = |dlogp, first: usize| {
            let [weight_sum, bias_sum] = [1, 2].map(|sum| launch.outputs.get(first + sum).map(View::from));
            Gradient { dlogp, dhidden: y(first), weight_sum, bias_sum }
        };
        // SAFETY: each driver gets the operands and results of a sound launch of its own op.
        unsafe {
            match *launch.op {
                Op::Cast(_) => elementwise::cast(workers, x(0), y(0)),
                Op::Dequantize(op) => elementwise::dequantize(workers, Coded::new(op.weight, launch.inputs), y(0)),
                Op::Embed(op) => rows::gather(workers, x(0).cut_rows(op.first..x(0).rows), x(1), y(0))?,
                Op::SelectRows(_) => rows::gather(workers, x(0), x(1), y(0))?,
                Op::EmbedGrad(op) => rows::embed_grad(workers, op.0, x(1), x(2), y(0))?,
                Op::SelectRowsGrad(_) => rows::select_rows_grad(workers, x(0), x(1), y(0))?,
                Op::MatMul(ref op) => gemm.run(workers, op, launch)?,
                Op::Assemble(_) | Op::AdapterGrad(_) | Op::AttentionRopeGrad(_) => {
                    unreachable!("a sound launch has no op that is for GPUs")
                }
                Op::Map(ref op) => elementwise::map(workers, &op.0, launch.inputs, launch.outputs),
                Op::Accumulate(_) if y(0).rows == 1 => norm::add_column_sums(workers, x(1), None, y(0)),
                Op::Accumulate(_) => norm::add_column_sums(workers, x(1).flat(), None, y(0).flat()),
                Op::Dropout(op) => elementwise::dropout(workers, op, scalars.block, x(0), x(1), y(0)),
                Op::Norm(op) => norm::norm(workers, op, x(0), x(1), op.centered.then(|| x(2)), y(0)),
                Op::NormGrad(op) => norm::norm_grad(workers, op.norm, [0, 1, 2].map(x), op.addend.then(|| x(3)), y(0)),
                Op::NormWeightGrad(op) => norm::norm_weight_grad(workers, op.0, x(1), x(2), y(0)),
                Op::Split(ref op) => columns::split(workers, op, x(0), launch.outputs),
                Op::Join(ref op) => columns::join(workers, &op.0, launch.inputs, y(0)),
                Op::Rope(op) => elementwise::rope(workers, op, [0, 1, 2].map(x), y(0))?,
                Op::Attention(op) => attention::forward(workers, op, launch)?,
                Op::AttentionGrad(op) => attention::backward(workers, op, launch)?,
                Op::RouterTopK(op) => {
                    experts::router_top_k(workers, op, x(0), launch.inputs.get(1).map(View::from), [0, 1, 2].map(y));
                }
                Op::RouterTopKGrad(RouterTopKGrad(op)) => {
                    let (gains, stats_grad) =
                        (op.scoring.has_gains().then(|| [x(3), y(1)]), op.balanced.then(|| x(launch.inputs.len() - 1)));
                    experts::router_top_k_grad(workers, op, [0, 1, 2].map(x), gains, stats_grad, y(0))?;
                }
                Op::SortRoutes(_) => experts::sort(x(0), y(0), y(1))?,
                Op::Dispatch(op) => experts::dispatch(workers, op.k, [0, 1].map(x), op.weighted.then(|| x(2)), y(0))?,
                Op::Combine(op) => experts::combine(workers, op.k, [0, 1].map(x), op.weighted.then(|| x(2)), y(0))?,
                Op::CombineWeightGrad(_) => experts::combine_weight_grad(workers, [0, 1, 2].map(x), y(0))?,
                Op::RoutedKeys(op) => experts::keys(op.k, x(0), x(1), y(0))?,
                Op::RouterStats(_) => experts::router_stats(workers, x(1), x(2), y(0)),
                Op::BalanceLoss(op) => experts::balance_loss(op, scalars, x(1), y(0), y(1)),
                Op::Convolve(op) => convolve::forward(workers, op, launch)?,
                Op::ConvolveGrad(op) => convolve::backward(workers, op, launch)?,
                Op::Scan(_) => scan::forward(workers, std::array::from_fn(x), y(0), y(1)),
                Op::ScanGrad(op) => scan::backward(workers, op, launch),
                Op::LinearAttention(op) => linear_attention::forward(workers, op, std::array::from_fn(x), y(0), y(1)),
                Op::LinearAttentionGrad(op) => linear_attention::backward(workers, op.0, launch),
                Op::Cached(op) => cached::run(workers, op, launch)?,
                Op::Sample(_) => sample::sample(workers, x(0), x(1), launch.workspace, y(0)),
                Op::HeadLogProbs(op) => {
                    let softmax = Softmax::Wanted { logp: y(0), lse: Some(y(1)), lead: None };
                    head(op, 0, softmax, None).sweep(workers, gemm)?;
                }
                Op::LogitMargins(LogitMargins(op)) => {
                    let softmax = Softmax::Wanted { logp: y(0), lse: None, lead: Some(y(1)) };
                    head(op, 0, softmax, None).sweep(workers, gemm)?;
                }
                Op::HeadGrad(op) => {
                    let gradient = head_gradient(x(0), 0);
                    head(op.scores(), 2, Softmax::Known(x(1)), Some(gradient)).sweep(workers, gemm)?;
                }
                Op::HeadLoss(op) => {
                    let mut dlogp = [-scalars.loss_weight];
                    let dlogp = View::column_of(&mut dlogp).repeated(x(0).rows);
                    let gradient = head_gradient(dlogp, 1);
                    head(op.scores(), 0, Softmax::Wanted { logp: y(0), lse: None, lead: None }, Some(gradient))
                        .sweep(workers, gemm)?;
                }
                Op::SftLoss(_) => head::sft_loss(scalars.loss_weight, x(1), y(0)),
                Op::SftLossGrad(_) => head::sft_loss_grad(scalars.loss_weight, y(0)),
                Op::RankLoss(ref op) => ranking::loss(&op.0, scalars.loss_weight, [x(1), x(2), x(3)], y(0))?,
                Op::RankLossGrad(ref op) => ranking::gradient(&op.0, scalars.loss_weight, [x(0), x(1), x(2)], y(0))?,
                Op::Zero(_) => elementwise::zero(workers, y(0)),
                Op::SquareSum(_) => squares::square_sum(workers, x(1), y(0)),
                Op::Update(op) => Update::new(op, launch).run(workers, 0..y(0).cols),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
