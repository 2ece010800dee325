//! The frequencies of rotary position embeddings. `libm` gives the same bits on every machine.

use std::f64::consts::TAU;

use ftc_ir::Result;

use super::Config;

#[derive(Clone, Debug)]
pub(crate) struct Rotary {
    pub head_size: usize,
    /// Radians per position, for each pair of channels.
    pub frequencies: Vec<f32>,
    /// A factor on both cosine and sine.
    pub amplitude: f32,
}

impl Rotary {
    /// Reads `rope_theta` with `rope_scaling`, or the `rope_parameters` that replaced them.
    pub fn read(config: &Config, head_size: usize) -> Result<Self> {
        let table = config.table("rope_scaling")?.or(config.table("rope_parameters")?);
        let rope = table.as_ref().unwrap_or(config);
        let either = |key: &str| -> Result<_> { Ok(rope.positive(key)?.or(config.positive(key)?)) };
        let needed = |key: &str| {
            either(key)?.ok_or_else(|| config.fault(format!("the rope scaling lacks `{key}`"), "add it to the config"))
        };
        let partial = either("partial_rotary_factor")?.is_some_and(|share| share != 1.0);
        if partial || config.flag("rope_interleaved")? == Some(true) {
            let cause =
                "this family rotates whole heads in two halves, but the config asks for a partial or interleaved rope";
            return Err(config.fault(cause, "check that `model_type` names the model's real architecture"));
        }
        config.require(
            head_size.is_multiple_of(2),
            format!("heads of {head_size} channels cannot be rotated in pairs"),
        )?;

        let theta = either("rope_theta")?.unwrap_or(10_000.0);
        let trained_length = || match config.positive("original_max_position_embeddings")? {
            Some(length) => Ok(length),
            None => needed("original_max_position_embeddings").or_else(|_| needed("max_position_embeddings")),
        };
        let plain = (0..head_size / 2).map(|pair| 1.0 / libm::powf(theta as f32, (2 * pair) as f32 / head_size as f32));
        // Each scaling slows a frequency by `factor` to some degree from 0 to 1.
        let slowed = |factor: f64, degree: &dyn Fn(usize, f64) -> f64| -> Vec<f32> {
            let blend = |(pair, frequency): (usize, f64)| {
                let degree = degree(pair, frequency).clamp(0.0, 1.0);
                (frequency * (1.0 - degree) + frequency / factor * degree) as f32
            };
            plain.clone().map(f64::from).enumerate().map(blend).collect()
        };

        let kind = if table.is_some() { rope.text("rope_type")?.or(rope.text("type")?) } else { None };
        let (frequencies, amplitude) = match kind.unwrap_or("default") {
            "default" => (plain.collect(), 1.0),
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
                let (first, last) = yarn_ramp(rope, head_size as f64, theta, length)?;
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
        Ok(Self { head_size, frequencies, amplitude })
    }
}

/// The pairs of channels between which YaRN goes from not slowing at all to slowing fully.
fn yarn_ramp(rope: &Config, head_size: f64, theta: f64, length: f64) -> Result<(f64, f64)> {
    let pair_turning = |key: &str, default: f64| -> Result<f64> {
        let turns = rope.number(key)?.filter(|turns| *turns != 0.0).unwrap_or(default);
        Ok(head_size * libm::log(length / (turns * TAU)) / (2.0 * libm::log(theta)))
    };
    let (mut first, mut last) = (pair_turning("beta_fast", 32.0)?, pair_turning("beta_slow", 1.0)?);
    if rope.flag("truncate")? != Some(false) {
        (first, last) = (first.floor(), last.ceil());
    }
    let (first, last) = (first.max(0.0), last.min(head_size - 1.0));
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
