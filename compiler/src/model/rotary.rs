//! Rotary position embeddings. `libm` gives their frequencies the same bits on every machine.

use std::f64::consts::TAU;
use std::num::NonZeroUsize;

use ftc_ir::Result;
use ftc_ir::graph::Value;
use ftc_ir::op::Rope;
use ftc_ir::plan::{Origin, Port};
use ftc_ir::shape::RopeShape;
use serde_json::Value as Json;

use super::{Builder, Config};

const THETA: f64 = 10_000.0;

#[derive(Clone, Debug)]
pub(crate) struct Rotary {
    /// Of its table, among those of the model.
    name: &'static str,
    head_size: usize,
    /// Whether a pair is two neighbours, and not one channel from each half of those that turn.
    pub interleaved: bool,
    /// Radians per position, for each pair of channels.
    frequencies: Vec<f32>,
    /// A factor on both cosine and sine.
    amplitude: f32,
    /// LongRoPE's trained length, and the frequencies for a job whose records may be longer.
    beyond: Option<(usize, Vec<f32>)>,
    /// The slope and period of a factor on the queries, which grows with the position.
    growth: Option<(f32, NonZeroUsize)>,
    /// What the frequencies were made from, as in [`RopeShape`].
    theta: f64,
    yarn: Option<(f64, usize)>,
}

impl Rotary {
    const fn new(head_size: usize, frequencies: Vec<f32>, amplitude: f32) -> Self {
        Self {
            name: "rotary_angles",
            head_size,
            interleaved: false,
            frequencies,
            amplitude,
            beyond: None,
            growth: None,
            theta: THETA,
            yarn: None,
        }
    }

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

    /// That of the full layers, then that of the sliding ones, where `rope_parameters` has a table for each.
    ///
    /// The older `rope_scaling` is for the full layers only. `thetas` are the bases where a table gives none.
    pub fn for_each_kind(config: &Config, head_sizes: [usize; 2], thetas: [f64; 2]) -> Result<[Self; 2]> {
        let [full, sliding] = [0, 1].map(|kind| Self::of_kind(config, head_sizes[kind], kind == 1, thetas[kind]));
        Ok([full?, sliding?])
    }

    fn of_kind(config: &Config, head_size: usize, sliding: bool, theta: f64) -> Result<Self> {
        let kind = if sliding { "sliding_attention" } else { "full_attention" };
        let own = config.table("rope_parameters")?.map(|tables| tables.table(kind)).transpose()?.flatten();
        let table = match (own, config.table("rope_scaling")?.filter(|_| !sliding)) {
            (Some(own), Some(scaling)) => Some(own.overlaid(&scaling)),
            (own, scaling) => own.or(scaling),
        };
        let config = config.with("rope_scaling", Json::Null).with("original_max_position_embeddings", Json::Null);
        let rotary = Self::read(&config.with("rope_parameters", table).with("rope_theta", theta), head_size)?;
        Ok(if sliding { Self { name: "sliding_rotary_angles", ..rotary } } else { rotary })
    }

    /// With Llama 4's factor on the queries, if the rope's table has its slope. All channels must turn.
    pub fn with_growing_queries(self, config: &Config) -> Result<Self> {
        let Some(rope) = settings(config)? else { return Ok(self) };
        let Some(slope) = rope.number("llama_4_scaling_beta")? else { return Ok(self) };
        config.require(slope.abs() < 1e30, format!("`llama_4_scaling_beta` is {slope}"))?;
        let period = rope.needed("original_max_position_embeddings", |key| rope.size(key, usize::MAX))?;
        Ok(Self { growth: NonZeroUsize::new(period).map(|period| (slope as f32, period)), ..self })
    }

    /// GPT-J's, which has no settings but the `channels` of each head that it turns.
    pub fn interleaved(config: &Config, head_size: usize, channels: usize) -> Result<Self> {
        let frequencies = plain_frequencies(config, head_size, channels, THETA)?;
        Ok(Self { interleaved: true, ..Self::new(head_size, frequencies, 1.0) })
    }

    /// On a share of each head. The keys give the base and that share where the rope's own table does not.
    pub fn partial(config: &Config, head_size: usize, [base, share]: [&str; 2]) -> Result<Self> {
        let table = settings(config)?;
        let rope = table.as_ref().unwrap_or(config);
        let setting = |inner: &str, outer: &str| -> Result<_> {
            Ok(table.as_ref().map_or(Ok(None), |table| table.positive(inner))?.or(config.positive(outer)?))
        };
        let needed = |key: &str| {
            setting(key, key)?
                .ok_or_else(|| config.fault(format!("the rope scaling lacks `{key}`"), "add it to the config"))
        };
        let kind = if table.is_some() { rope.text("rope_type")?.or(rope.text("type")?) } else { None };
        let turning = (head_size as f64 * setting("partial_rotary_factor", share)?.unwrap_or(1.0)) as usize;
        // Its pairs span the whole head, and those past its share stand still.
        let channels = if kind == Some("proportional") { head_size } else { turning };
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
        let extension = |length| needed("factor").or_else(|_| needed("max_position_embeddings").map(|it| it / length));

        let (mut beyond, mut yarn) = (None, None);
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
                let factor = extension(length)?;
                let tuning = ["beta_fast", "beta_slow", "truncate", "attention_factor", "mscale"];
                yarn = (!tuning.into_iter().any(|key| rope.has(key))).then_some((factor, length as usize));
                let (first, last) = yarn_ramp(rope, channels as f64, theta, length)?;
                (slowed(factor, &|pair, _| (pair as f64 - first) / (last - first)), yarn_amplitude(rope, factor)?)
            }
            "longrope" => {
                let length = trained_length()?;
                beyond = Some((length as usize, divided(rope, "long_factor", &plain)?));
                let usual = (1.0 + libm::log(extension(length)?.max(1.0)) / libm::log(length)).sqrt();
                (divided(rope, "short_factor", &plain)?, rope.positive("attention_factor")?.unwrap_or(usual))
            }
            "proportional" => {
                let mut frequencies = slowed(rope.positive("factor")?.unwrap_or(1.0), &|_, _| 1.0);
                frequencies.iter_mut().skip(turning / 2).for_each(|frequency| *frequency = 0.0);
                (frequencies, 1.0)
            }
            other => {
                let remedy = "use a model whose rope type is default, linear, llama3, yarn, longrope or proportional";
                return Err(config.fault(format!("ftc does not know the rope type `{other}`"), remedy));
            }
        };
        let amplitude = amplitude as f32;
        let finite = frequencies
            .iter()
            .chain(beyond.iter().flat_map(|(_, long)| long))
            .chain([&amplitude])
            .all(|number| number.is_finite());
        config.require(finite, "the rope settings give angles that are not finite")?;
        Ok(Self { beyond, theta, yarn, ..Self::new(head_size, frequencies, amplitude) })
    }

    pub fn shape(&self) -> RopeShape {
        let Self { theta, amplitude, yarn, .. } = *self;
        let factors =
            |own: &[f32]| Vec::from_iter(own.iter().zip(geometric(2 * own.len(), theta)).map(|(it, plain)| plain / it));
        let long = self.beyond.as_ref().map(|(length, frequencies)| (*length, factors(frequencies)));
        RopeShape { theta, factors: factors(&self.frequencies), amplitude, long, yarn }
    }

    pub fn queries(&self, b: &mut dyn Builder, name: &str, x: Value) -> Value {
        match self.growth.filter(|(_, period)| period.get() < b.max_len()) {
            None => self.keys(b, name, x),
            growth => self.turn(b, name, x, "query_rotary_angles", growth),
        }
    }

    pub fn keys(&self, b: &mut dyn Builder, name: &str, x: Value) -> Value {
        self.turn(b, name, x, self.name, None)
    }

    fn turn(
        &self,
        b: &mut dyn Builder,
        name: &str,
        x: Value,
        table: &str,
        growth: Option<(f32, NonZeroUsize)>,
    ) -> Value {
        let long = self.beyond.as_ref().filter(|(length, _)| b.is_beyond(*length));
        let frequencies = long.map_or(&self.frequencies, |(_, frequencies)| frequencies).clone();
        let shape = [b.max_len(), 2 * frequencies.len()];
        let angles = b.constant(table, &shape, Origin::RopeTable { frequencies, amplitude: self.amplitude, growth });
        let operands = [x, angles, b.port(Port::Positions)];
        b.emit(name, Rope { head_size: self.head_size, interleaved: self.interleaved, inverse: false }, &operands)
    }
}

/// The rope's own table of settings, under its older or its newer key.
pub(super) fn settings(config: &Config) -> Result<Option<Config>> {
    Ok(config.table("rope_scaling")?.or(config.table("rope_parameters")?))
}

/// What a scaled rope's `mscale_all_dim` multiplies the scores of latent attention by.
pub(super) fn score_factor(config: &Config) -> Result<f64> {
    let Some(rope) = settings(config)? else { return Ok(1.0) };
    let is_scaled = rope.text("rope_type")?.or(rope.text("type")?).is_some_and(|kind| kind != "default");
    let Some(weight) = rope.number("mscale_all_dim")?.filter(|it| is_scaled && *it != 0.0) else { return Ok(1.0) };
    config.require((0.0..1e6).contains(&weight), format!("`mscale_all_dim` is {weight}"))?;
    let growth = 0.1 * weight * libm::log(rope.factor("factor")?.max(1.0)) + 1.0;
    Ok(growth * growth)
}

/// Each frequency over its entry in the list `key`.
fn divided(rope: &Config, key: &str, frequencies: &[f32]) -> Result<Vec<f32>> {
    rope.needed(key, |key| {
        rope.read(key, &format!("a list of {} numbers", frequencies.len()), |value| {
            let factors = value.as_array().filter(|factors| factors.len() == frequencies.len())?;
            factors.iter().zip(frequencies).map(|(factor, plain)| Some(plain / factor.as_f64()? as f32)).collect()
        })
    })
}

fn plain_frequencies(config: &Config, head_size: usize, channels: usize, theta: f64) -> Result<Vec<f32>> {
    config.require(
        channels.is_multiple_of(2) && (2..=head_size).contains(&channels),
        format!("{channels} of a head's {head_size} channels cannot be rotated in pairs"),
    )?;
    Ok(geometric(channels, theta).collect())
}

fn geometric(channels: usize, theta: f64) -> impl Iterator<Item = f32> {
    (0..channels / 2).map(move |pair| 1.0 / libm::powf(theta as f32, (2 * pair) as f32 / channels as f32))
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
