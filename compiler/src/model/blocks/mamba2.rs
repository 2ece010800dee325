//! Mamba-2's mixer: a causal convolution, then linear attention with a decay for each head, behind a gate.

use ftc_ir::Result;
use ftc_ir::formula::activations::SILU;
use ftc_ir::formula::{Expr, Formula};
use ftc_ir::graph::Value;
use ftc_ir::op::{Join, LinearAttention, Map, Split};
use ftc_ir::plan::Port;

use super::{Branch, Convolution, Norm};
use crate::model::{Builder, Config, Linear};

const MAX_SIZE: usize = LinearAttention::MAX_HEAD_SIZE;
/// A group's gradients are one task, so fewer groups than this are repeated.
const LEAST_GROUPS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Mamba2 {
    pub name: &'static str,
    class: &'static str,
    heads: usize,
    head_size: usize,
    /// Of heads that share `B` and `C`.
    groups: usize,
    states: usize,
    convolution: Convolution,
    step_limits: [f64; 2],
    /// On each group's result, and whether it comes before the gate.
    pub norm: Option<(Norm, bool)>,
    /// Of the input and the output layer.
    pub biases: [bool; 2],
    /// PEFT refuses a LoRA on the output layer in some families.
    pub output: Linear,
    /// On what the input layer gives: the gate, `x`, `B`, `C` and the step.
    pub factors: [f64; 5],
}

impl Mamba2 {
    /// `channels` is what the heads share out, if the config says. The classes are its own and its norm's.
    pub fn read(config: &Config, channels: Option<usize>, [class, norm]: [&'static str; 2], eps: f64) -> Result<Self> {
        let (heads, groups) =
            (config.limited("mamba_n_heads", Config::MAX_WIDTH / MAX_SIZE)?, config.width("mamba_n_groups")?);
        config.require(
            heads.is_multiple_of(groups),
            format!("{heads} Mamba heads cannot share {groups} groups equally"),
        )?;
        let head_size = match channels.filter(|_| matches!(config.text("mamba_d_head"), Ok(Some("auto")))) {
            Some(channels) => channels / heads,
            None => config.width("mamba_d_head")?,
        };
        let fills = head_size > 0 && channels.is_none_or(|channels| channels == heads * head_size);
        config.require(fills, format!("{heads} Mamba heads of {head_size} do not make up its channels"))?;
        config.refuse(head_size > MAX_SIZE, &format!("a Mamba head of over {MAX_SIZE} channels"))?;
        Ok(Self {
            name: "mamba",
            class,
            heads,
            head_size,
            groups,
            states: config.limited("mamba_d_state", 2 * MAX_SIZE)?,
            convolution: Convolution::activated(config, ["mamba_d_conv", "mamba_conv_bias", "hidden_act"])?,
            step_limits: step_limits(config)?,
            norm: Some((Norm::rms(norm, eps), false)),
            biases: [config.is_on("mamba_proj_bias")?; 2],
            output: Linear::Plain,
            factors: [1.0; 5],
        })
    }

    fn within(&self, part: &str) -> String {
        format!("{}.{part}", self.name)
    }

    /// The gate, the convolution's input, and the step's logit.
    fn inputs(&self, b: &mut dyn Builder, input: Value, widths @ [channels, mixes, _]: [usize; 3]) -> [Value; 3] {
        let convolved = channels + 2 * mixes;
        let all = b.linear(&self.within("in_proj"), input, channels + convolved + self.heads, self.biases[0]);
        if self.factors == [1.0; 5] {
            return b.split(
                ["gate", "xbc", "dt"].map(|part| self.within(part)),
                all,
                [channels, convolved, self.heads],
            );
        }
        let names = ["gate", "raw_x", "raw_b", "raw_c", "dt"].map(|part| self.within(part));
        let parts = b.split(names.clone(), all, [channels, channels, mixes, mixes, self.heads]);
        let [gate, xbc @ .., dt]: [_; 5] = std::array::from_fn(|at| b.scaled(&names[at], parts[at], self.factors[at]));
        [gate, b.emit(&self.within("xbc"), Join(Split { widths: widths.into() }), &xbc), dt]
    }

    /// Each state is by itself, so more of them than one op takes are the sum of two.
    fn attend(&self, b: &mut dyn Builder, [x, keys, queries]: [Value; 3], [log_decay, step]: [Value; 2]) -> Value {
        let parts = match self.states.checked_sub(MAX_SIZE).filter(|rest| *rest > 0) {
            Some(rest) => {
                let mut halves = |name: &str, x| {
                    b.split([0, 1].map(|half| self.within(&format!("{name}.{half}"))), x, [MAX_SIZE, rest])
                };
                let (queries, keys) = (halves("c", queries), halves("b", keys));
                vec![[queries[0], keys[0]], [queries[1], keys[1]]]
            }
            None => vec![[queries, keys]],
        };
        let sharers = self.heads / self.groups;
        let times = (1..=LEAST_GROUPS / self.groups).rfind(|times| sharers.is_multiple_of(*times)).unwrap_or(1);
        let name = &self.within("attended");
        let attend = |both: [Value; 2]| {
            let key_size = both[0].ty.cols / self.groups;
            let [q, k] = both.map(|mix| repeat_runs(b, &self.within("repeated"), mix, key_size, times));
            let (key_heads, value_heads, value_size) = (self.groups * times, self.heads, self.head_size);
            let operands = [q, k, x, log_decay, step, b.port(Port::Positions)];
            b.emit(name, LinearAttention { key_heads, value_heads, key_size, value_size, delta_rule: false }, &operands)
        };
        let results = Vec::from_iter(parts.into_iter().map(attend));
        results.get(1).map_or(results[0], |_| b.emit(name, Map::add(), &results))
    }

    /// The weight has an element for every channel, though each group is normalized by itself.
    fn normed(&self, b: &mut dyn Builder, norm: Norm, x: Value) -> Value {
        let name = &self.within("norm");
        if self.groups == 1 {
            return norm.build(b, name, x);
        }
        b.module(name, norm.class);
        let factors = [norm.unweighted(b, name, x, x.ty.cols / self.groups), b.weight(name, "weight", &[x.ty.cols])];
        b.product_of(name, factors)
    }
}

/// The least and the greatest step. An infinite one may be written in several ways, none of them a JSON number.
fn step_limits(config: &Config) -> Result<[f64; 2]> {
    let limits = config.read("time_step_limit", "the least step and the greatest", |value| {
        let [least, most] = &value.as_array()?[..] else { return None };
        let most = most.as_f64().or(most.to_string().contains("Infinity").then_some(f64::INFINITY))?;
        least.as_f64().filter(|least| (0.0..=most).contains(least)).map(|least| [least, most])
    })?;
    Ok(limits.unwrap_or([0.0, f64::INFINITY]))
}

/// Has each `run` of columns follow itself until it stands `times` times.
fn repeat_runs(b: &mut dyn Builder, name: &str, x: Value, run: usize, times: usize) -> Value {
    if times == 1 {
        return x;
    }
    let (half, count) = (repeat_runs(b, name, x, run, times / 2), 2 + times % 2);
    let widths = [times / 2 * run, times / 2 * run, run][..count].into();
    b.emit(name, Join(Split { widths }), &[half, half, x][..count])
}

fn clamped(step: Expr, [least, most]: [f64; 2]) -> Expr {
    let step = if least > 0.0 { -(-step).at_most(-least) } else { step };
    if most.is_finite() { step.at_most(most) } else { step }
}

impl Branch for Mamba2 {
    fn build(&self, b: &mut dyn Builder, input: Value) -> Value {
        let (name, widths) =
            (self.name, [self.heads * self.head_size, self.groups * self.states, self.groups * self.states]);
        b.module(name, self.class);
        let [gate, all, dt] = self.inputs(b, input, widths);
        let all = self.convolution.build(b, &self.within("conv1d"), all);
        let mixed @ [x, ..] = b.split(["x", "b", "c"].map(|part| self.within(part)), all, widths);

        let [bias, a_log, skip] = ["dt_bias", "A_log", "D"].map(|part| b.weight(name, part, &[self.heads]));
        let formula = Formula::new("decay_and_step", |[dt, bias, a_log]| {
            let step = clamped((dt + bias).softplus(), self.step_limits);
            [-a_log.exp() * step, step]
        });
        let gates =
            b.graph().emit_all(["log_decay", "step"].map(|part| self.within(part)), formula, &[dt, bias, a_log]);
        let operands = [self.attend(b, mixed, gates), repeat_runs(b, &self.within("skip"), skip, 1, self.head_size), x];
        let mut y = b.emit(name, Formula::new("plus_skip", |[y, skip, x]| [y + skip * x]), &operands);

        if let Some((norm, true)) = self.norm {
            y = self.normed(b, norm, y);
        }
        y = b.emit(&self.within("gated"), SILU.gated(), &[gate, y]);
        if let Some((norm, false)) = self.norm {
            y = self.normed(b, norm, y);
        }
        b.project(self.output, &self.within("out_proj"), y, input.ty.cols, self.biases[1])
    }
}
