//! The time axis that the charts share.

use std::ops::Range;

use ftc_ir::units::duration;

use super::estimate::{Phase, Step};
use super::markup::{Html, html};

pub(super) const WIDTH: f64 = 1080.0;
/// Room for the labels of the other axis.
pub(super) const LEFT: f64 = 84.0;

/// A stretch of a program's time, drawn between two abscissas.
pub(super) struct Panel<'a> {
    pub phase: &'a Phase<'a>,
    pub seconds: Range<f64>,
    pub pixels: Range<f64>,
}

/// Each program has a scale of its own, as the update can be a thousandth of a pass.
pub(super) fn panels<'a>(step: &'a Step) -> [Panel<'a>; 3] {
    let [pass, reduce, update] = &step.phases;
    [(pass, LEFT..916.0), (reduce, 928.0..998.0), (update, 1010.0..WIDTH)].map(|(phase, pixels)| Panel {
        phase,
        seconds: 0.0..phase.seconds(),
        pixels,
    })
}

impl Panel<'_> {
    pub fn width(&self) -> f64 {
        self.pixels.end - self.pixels.start
    }

    pub fn x(&self, second: f64) -> f64 {
        let share = (second - self.seconds.start) / (self.seconds.end - self.seconds.start).max(f64::MIN_POSITIVE);
        self.pixels.start + share.clamp(0.0, 1.0) * self.width()
    }

    /// The program's name, how often it runs and how long it takes.
    pub fn caption(&self, y: f64) -> Html {
        let Phase { name, times, .. } = *self.phase;
        let name = if times > 1 { format!("each {name} of {times}") } else { name.to_owned() };
        let (x, took) = (self.pixels.start, time(self.phase.seconds()));
        html!(
            "<text x='{}' y='{}' class='strong'>{}</text><text x='{}' y='{}'>{}</text>",
            x,
            y,
            name,
            x,
            y + 14.0,
            took
        )
    }

    /// Marks at round times, clear of the caption.
    pub fn ticks(&self, y: f64) -> Html {
        let stride = round_stride((self.seconds.end - self.seconds.start) / 8.0);
        let first = (self.seconds.start / stride).ceil();
        let marks = (0..10).map(|number| (first + f64::from(number)) * stride);
        let tick = |second: f64| {
            let x = self.x(second);
            html!(
                "<path d='M{} {}v4' class='rule'/><text x='{}' y='{}' class='mid'>{}</text>",
                x,
                y,
                x,
                y + 17.0,
                time(second)
            )
        };
        marks
            .filter(|second| (self.pixels.start + 120.0..self.pixels.end - 24.0).contains(&self.x(*second)))
            .map(tick)
            .collect()
    }
}

/// The least of 1, 2 and 5 times a power of ten that is at least `least`.
pub(super) fn round_stride(least: f64) -> f64 {
    let power = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0].map(|digit| digit * power).into_iter().find(|stride| *stride >= least).unwrap_or(10.0 * power)
}

/// A single op can take far less than the millisecond that a run's durations stop at.
pub(super) fn time(seconds: f64) -> String {
    match seconds {
        ..0.0009995 => format!("{:.0} µs", seconds * 1e6),
        ..0.01 => format!("{:.1} ms", seconds * 1e3),
        _ => duration(seconds),
    }
}

pub(super) fn chart(height: f64, description: &str, content: &Html) -> Html {
    html!(
        "<svg class='chart' viewBox='0 0 {} {}' role='img' aria-label='{}'>{}</svg>\n",
        WIDTH,
        height,
        description,
        content
    )
}
