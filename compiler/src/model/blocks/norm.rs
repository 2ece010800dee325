//! RMS and layer norms.

use ftc_ir::graph::Value;
use ftc_ir::op;

use crate::model::Builder;

/// The settings that a model's norms share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Norm {
    pub class: &'static str,
    pub op: op::Norm,
    /// Only a layer norm can have one.
    pub bias: bool,
}

impl Norm {
    pub fn rms(class: &'static str, eps: f64) -> Self {
        Self { class, op: op::Norm::rms(eps as f32), bias: false }
    }

    pub fn layer(class: &'static str, eps: f64, bias: bool) -> Self {
        Self { class, op: op::Norm { centered: true, ..op::Norm::rms(eps as f32) }, bias }
    }

    /// Normalizes each `run` of channels by itself.
    pub fn in_runs(self, b: &mut dyn Builder, name: &str, x: Value, run: usize) -> Value {
        b.module(name, self.class);
        let mut operands = vec![x, b.weight(name, "weight", &[run])];
        if self.op.centered {
            operands.push(if self.bias { b.weight(name, "bias", &[run]) } else { b.zeros(run) });
        }
        b.emit(name, self.op, &operands)
    }

    pub fn build(self, b: &mut dyn Builder, name: &str, x: Value) -> Value {
        self.in_runs(b, name, x, x.ty.cols)
    }

    /// An RMS norm of each `run` of channels, with no weight.
    pub fn unweighted(self, b: &mut dyn Builder, name: &str, x: Value, run: usize) -> Value {
        let operands = [x, b.ones(run)];
        b.emit(name, op::Norm::rms(self.op.eps.0), &operands)
    }
}
