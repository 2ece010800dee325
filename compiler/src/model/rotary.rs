//! Rotary position embeddings. `libm` gives their frequencies the same bits on every machine.

use std::f64::consts::TAU;

use ftc_ir::Result;
use ftc_ir::graph::Value;
use ftc_ir::op::Rope;
use ftc_ir::plan::Port;

use super::{Builder, Config};

const THETA: f64 = 10_000.0;

#[derive(Clone, Debug)]
pub(crate) struct Rotary {
    head_size: usize,
    /// Whether a pair is two neighbours, and not one channel from each half of those that turn.
    interleaved: bool,
    /// Radians per position, for each pair of channels.
    frequencies: Vec<f32>,
    /// A factor on both cosine and sine.
    amplitude: f32,
}

impl Rotary {
    /// Llama's, on whole heads: `rope_theta` with `rope_scaling`, or the `rope_parameters` that replaced them.
    pub fn read(config: &Config, head_size: usize) -> Result<Self> {
        let rotary = Self::partial(config, head_size, ["rope_theta", "partial_rotary_factor"])?;
        if 2 * rotary.frequencies.len() < head_size || config.is_on("rope_interleaved")? {
            let cause =
                "this family rotates whole heads in two halves, but the config asks for a partial or interleaved rope";
            return Err(config.fault(cause, "check that `model_type` names the model's real architecture"));
        }
        Ok(rotary)
    }

    /// GPT-J's, which has no settings but the `channels` of each head that it turns.
    pub fn interleaved(config: &Config, head_size: usize, channels: usize) -> Result<Self> {
        let frequencies = plain_frequencies(config, head_size, channels, THETA)?;
        Ok(Self { head_size, interleaved: true, frequencies, amplitude: 1.0 })
    }

    /// On a share of each head. The keys give the base and that share where the rope's own table does not.
    pub fn partial(config: &Config, head_size: usize, [base, share]: [&str; 2]) -> Result<Self> {
        let table = config.table("rope_scaling")?.or(config.table("rope_parameters")?);
        let rope = table.as_ref().unwrap_or(config);
        let setting = |inner: &str, outer: &str| -> Result<_> {
            Ok(table.as_ref().map_or(Ok(None), |table| table.positive(inner))?.or(config.positive(outer)?))
        };
        let needed = |key: &str| {
            setting(key, key)?
                .ok_or_else(|| config.fault(format!("the rope scaling lacks `{key}`"), "add it to the config"))
        };
        let channels = (head_size as f64 * setting("partial_rotary_factor", share)?.unwrap_or(1.0)) as usize;
        let theta = setting("rope_theta", base)?.unwrap_or(THETA);
        let plain = plain_frequencies(config, head_size, channels, theta)?;
        let trained_length = || match config.positive("original_max_position_embeddings")? {
            Some(length) => Ok(length),
            None => needed("original_max_position_embeddings").or_else(|_| needed("max_position_embeddings")),
        };
        // Each scaling slows a frequency by `factor` to some degree from 0 to 1.
        let slowed = |factor: f64, degree: &dyn Fn(usize, f64) -> f64| -> Vec<f32> {
            let blend = |(pair, frequency): (usize, f64)| {
                let degree = degree(pair, frequency).clamp(0.0, 1.0);
                (frequency * (1.0 - degree) + frequency / factor * degree) as f32
            };
            plain.iter().copied().map(f64::from).enumerate().map(blend).collect()
        };

        let kind = if table.is_some() { rope.text("rope_type")?.or(rope.text("type")?) } else { None };
        let (frequencies, amplitude) = match kind.unwrap_or("default") {
            "default" => (plain.clone(), 1.0),
            "linear" => (slowed(needed("factor")?, &|_, _| 1.0), 1.0),
            "llama3" => {
                let (low, high, length) = (needed("low_freq_factor")?, needed("high_freq_factor")?, trained_length()?);
                config.require(low < high, "`low_freq_factor` is not below `high_freq_factor`")?;
                (slowed(needed("factor")?, &|_, frequency| (high - length * frequency / TAU) / (high - low)), 1.0)
            }
            "yarn" => {
                let length = trained_length()?;
                let factor =
                    needed("factor").or_else(|_| needed("max_position_embeddings").map(|longest| longest / length))?;
                let (first, last) = yarn_ramp(rope, channels as f64, theta, length)?;
                (slowed(factor, &|pair, _| (pair as f64 - first) / (last - first)), yarn_amplitude(rope, factor)?)
            }
            other => {
                let remedy = "use a model whose rope type is default, linear, llama3 or yarn";
                return Err(config.fault(format!("ftc does not know the rope type `{other}`"), remedy));
            }
        };
        let amplitude = amplitude as f32;
        let finite = frequencies.iter().chain([&amplitude]).all(|number| number.is_finite());
        config.require(finite, "the rope settings give angles that are not finite")?;
        Ok(Self { head_size, interleaved: false, frequencies, amplitude })
    }

    pub fn build(&self, b: &mut dyn Builder, name: &str, x: Value) -> Value {
        let operands = [x, b.angles(&self.frequencies, self.amplitude), b.port(Port::Positions)];
        b.emit(name, Rope { head_size: self.head_size, interleaved: self.interleaved, inverse: false }, &operands)
    }
}

fn plain_frequencies(config: &Config, head_size: usize, channels: usize, theta: f64) -> Result<Vec<f32>> {
    config.require(
        channels.is_multiple_of(2) && (2..=head_size).contains(&channels),
        format!("{channels} of a head's {head_size} channels cannot be rotated in pairs"),
    )?;
    Ok((0..channels / 2).map(|pair| 1.0 / libm::powf(theta as f32, (2 * pair) as f32 / channels as f32)).collect())
}

/// The pairs of channels between which YaRN goes from not slowing at all to slowing fully.
fn yarn_ramp(rope: &Config, channels: f64, theta: f64, length: f64) -> Result<(f64, f64)> {
    let pair_turning = |key: &str, default: f64| -> Result<f64> {
        let turns = rope.number(key)?.filter(|turns| *turns != 0.0).unwrap_or(default);
        Ok(channels * libm::log(length / (turns * TAU)) / (2.0 * libm::log(theta)))
    };
    let (mut first, mut last) = (pair_turning("beta_fast", 32.0)?, pair_turning("beta_slow", 1.0)?);
    if rope.flag("truncate")? != Some(false) {
        (first, last) = (first.floor(), last.ceil());
    }
    let (first, last) = (first.max(0.0), last.min(channels - 1.0));
    Ok((first, if first == last { last + 0.001 } else { last }))
}

fn yarn_amplitude(rope: &Config, factor: f64) -> Result<f64> {
    let growth = |weight: f64| if factor > 1.0 { 0.1 * weight * libm::log(factor) + 1.0 } else { 1.0 };
    Ok(match (rope.positive("attention_factor")?, rope.number("mscale")?, rope.number("mscale_all_dim")?) {
        (Some(given), _, _) => given,
        (None, Some(above), Some(below)) if above != 0.0 && below != 0.0 => growth(above) / growth(below),
        (None, _, _) => growth(1.0),
    })
}
