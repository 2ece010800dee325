//! The output head: for each chunk of rows, the logits' product, `head.cu`'s softmax, and the gradients' products.

use std::mem::offset_of;

use ftc_ir::op::HeadLogProbs;
use ftc_ir::op::Layout::{Nn, Nt, Tn};
use ftc_ir::{ALIGNMENT, DType};

use super::matmul;
use super::norm::add_column_sums;
use super::operands::{self, OpOperands, Rows, Sweep, Tensor, arguments, scalar};
use super::product::{Product, Term};
use super::{Address, Base, DeviceScalars, Float, Step};

pub(super) const SOFTMAX_THREADS: usize = 1024;

/// The parts that the ops of the head differ in.
#[derive(Default)]
struct Head {
    /// The rows' weights and their log-sum-exp, if an earlier op scored the rows.
    given: Option<(Tensor, Tensor)>,
    log_probs: Option<Tensor>,
    lse: Option<Tensor>,
    leads: Option<Tensor>,
    hidden_grad: Option<Tensor>,
    weight_grad: Option<Tensor>,
    bias_grad: Option<Tensor>,
}

impl Head {
    /// `operands` begins with the hidden state, the weight, the targets and the bias if there is one.
    fn lower(&self, operands: &[Tensor], HeadLogProbs { chunk, bias, cap }: HeadLogProbs) -> Vec<Step> {
        let (hidden, weight, targets) = (operands[0], operands[1], operands[2]);
        let (vocabulary, pitch) = (weight.rows.room, HeadLogProbs::pitch(weight.rows.room));
        let threads = (vocabulary / hidden.float().vector() / 4).next_multiple_of(32).clamp(32, SOFTMAX_THREADS);
        let mut steps = vec![];
        for first in (0..hidden.rows.room).step_by(chunk) {
            let own = |tensor: Option<Tensor>| tensor.map(|tensor| tensor.window(first, chunk));
            let (hidden, targets) = (hidden.window(first, chunk), targets.window(first, chunk));
            let rows = hidden.rows;
            let logits = Tensor { address: Base::Workspace.into(), rows, cols: vocabulary, pitch, dtype: DType::F32 };
            let after_logits = logits.address.plus((rows.room * pitch * size_of::<f32>()).next_multiple_of(ALIGNMENT));
            let gradients = self.hidden_grad.map(|_| Tensor { address: after_logits, dtype: hidden.dtype, ..logits });

            let product = Product::of(logits, None, Term::plain(Nt, hidden, weight));
            steps.extend(matmul::lower(vec![Product { bias: bias.then(|| operands[3]), ..product }]));
            let (weights, given_lse) = self.given.unzip();
            let [weights, given_lse, log_probs, lse] = [weights, given_lse, self.log_probs, self.lse].map(own);
            let op = arguments![
                rows,
                vocabulary,
                pitch,
                operands::cap(cap),
                logits,
                targets,
                weights,
                given_lse,
                log_probs,
                lse,
                gradients,
                Base::Scalars
            ];
            // A chunk of logits is too large for the cache, so a second sweep reads it again.
            let sweeps = usize::from(self.given.is_none()) + usize::from(gradients.is_some());
            let bytes = sweeps * logits.bytes() + gradients.map_or(0, Tensor::bytes);
            let sweep = Sweep { threads, ..Sweep::new(hidden.float(), rows.room) };
            steps.push(sweep.launch("head_softmax", arguments![op.clone()], bytes));
            steps.extend(own(self.leads).map(|leads| sweep.launch("head_lead", arguments![op, leads], logits.bytes())));

            if let Some((gradients, out)) = gradients.zip(own(self.hidden_grad)) {
                let of_weight = |sum| Product::of(sum, Some(sum), Term::plain(Tn, gradients, hidden));
                let of_hidden = Product::of(out, None, Term::plain(Nn, gradients, weight));
                steps.extend(matmul::lower([of_hidden].into_iter().chain(self.weight_grad.map(of_weight)).collect()));
                steps.extend(self.bias_grad.into_iter().flat_map(|sum| add_column_sums(sum, gradients, None)));
            }
        }
        steps
    }
}

pub(super) fn scores(operands: &OpOperands, op: HeadLogProbs) -> Vec<Step> {
    Head { log_probs: Some(operands.outputs[0]), lse: Some(operands.outputs[1]), ..Head::default() }
        .lower(&operands.inputs, op)
}

pub(super) fn leads(operands: &OpOperands, op: HeadLogProbs) -> Vec<Step> {
    let [log_probs, leads] = [0, 1].map(|output| Some(operands.outputs[output]));
    Head { log_probs, leads, ..Head::default() }.lower(&operands.inputs, op)
}

pub(super) fn gradients(operands: &OpOperands, op: HeadLogProbs) -> Vec<Step> {
    let [hidden_grad, weight_grad, bias_grad] = [0, 1, 2].map(|output| operands.outputs.get(output).copied());
    let given = Some((operands.inputs[0], operands.inputs[1]));
    Head { given, hidden_grad, weight_grad, bias_grad, ..Head::default() }.lower(&operands.inputs[2..], op)
}

pub(super) fn loss(operands: &OpOperands, op: HeadLogProbs) -> Vec<Step> {
    let [log_probs, hidden_grad, weight_grad, bias_grad] =
        [0, 1, 2, 3].map(|output| operands.outputs.get(output).copied());
    Head { log_probs, hidden_grad, weight_grad, bias_grad, ..Head::default() }.lower(&operands.inputs, op)
}

/// Adds the f32 values at `x` to `sum`, or subtracts them times the f32 at `weight`.
pub(super) fn add_total(sum: Tensor, rows: Rows, x: Address, weight: Option<Address>) -> Step {
    Sweep::new(Float::F32, 1).launch("add_total", arguments![rows, x, weight, sum], rows.room * size_of::<f32>())
}

pub(super) fn sft_loss(operands: &OpOperands) -> Step {
    let (log_probs, weight) = (operands.inputs[1], scalar(offset_of!(DeviceScalars, loss_weight)));
    add_total(operands.outputs[0], log_probs.rows, log_probs.address, Some(weight))
}

pub(super) fn sft_loss_grad(operands: &OpOperands) -> Step {
    let out = operands.outputs[0];
    Sweep::flat(out).launch("sft_loss_grad", arguments![out.rows, out, Base::Scalars], out.bytes())
}

pub(super) fn sample(operands: &OpOperands) -> Step {
    let (logits, draws, tokens) = (operands.inputs[0], operands.inputs[1], operands.outputs[0]);
    let threads = (logits.cols / 16).next_multiple_of(32).clamp(32, SOFTMAX_THREADS);
    let arguments = arguments![logits.rows, logits.cols, logits, draws, tokens];
    Sweep { threads, ..Sweep::by_rows(logits) }.launch("sample", arguments, operands.bytes())
}
