//! Launches of `elementwise.cu`.

use ftc_ir::op::{Activation, Pointwise};

use super::site::{Site, Sweep, Tensor, arguments};
use super::{Argument, Base, Float, Step};

fn map(site: &Site, entry: &'static str, factor: f32) -> Step {
    let x = *site.inputs.first().unwrap_or(&site.outputs[0]);
    let pointers = |tensors: &[Tensor], count| {
        Argument::Record((0..count).map(|index| tensors.get(index).copied().into()).collect())
    };
    let op = arguments![x.rows, x.cols as u64, pointers(&site.inputs, 3), pointers(&site.outputs, 2), factor];
    Sweep::flat(x).launch(entry, arguments![op], site.bytes())
}

pub(super) fn zero(site: &Site) -> Step {
    map(site, "zero", 1.0)
}

pub(super) fn cast(site: &Site) -> Step {
    let entry = match site.outputs[0].float() {
        Float::F32 => "cast_to_f32",
        Float::Bf16 => "cast_to_bf16",
        Float::F16 => "cast_to_f16",
    };
    map(site, entry, 1.0)
}

/// Those of the function and of its gradient.
const fn entries(function: Activation) -> [&'static str; 2] {
    match function {
        Activation::Silu => ["silu", "silu_grad"],
        Activation::Relu => ["relu", "relu_grad"],
        Activation::Gelu => ["gelu", "gelu_grad"],
        Activation::GeluTanh => ["gelu_tanh", "gelu_tanh_grad"],
    }
}

pub(super) fn pointwise(site: &Site, op: Pointwise) -> Step {
    match op {
        Pointwise::Add => map(site, "add", 1.0),
        Pointwise::Mul => map(site, "mul", 1.0),
        Pointwise::Scale(factor) => map(site, "scale", factor.0),
        Pointwise::Activate(function) => map(site, entries(function)[0], 1.0),
        Pointwise::ActivateGrad(function) => map(site, entries(function)[1], 1.0),
        Pointwise::SwiGlu => map(site, "swiglu", 1.0),
        Pointwise::SwiGluGrad => map(site, "swiglu_grad", 1.0),
    }
}

pub(super) fn not_finite(x: Tensor) -> Step {
    Sweep::flat(x).launch("not_finite", arguments![x.rows, x.cols as u64, x, Base::Output(0)], x.bytes())
}
