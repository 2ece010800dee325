//! What became of the cases.

use std::collections::BTreeMap;
use std::fmt;

use serde_json::Value;

#[derive(Default)]
pub struct Tally {
    pub failures: Vec<u32>,
    refusals: BTreeMap<String, usize>,
    /// For each precision, the cases that trained and the largest share of the tolerance that one took.
    trained: BTreeMap<&'static str, (usize, f64)>,
    /// The largest share of its planned memory that a run took.
    fullest: f64,
    /// The cases that made each choice which saves memory.
    pub choices: BTreeMap<&'static str, usize>,
    pub twins: usize,
}

/// The choices that save memory: the decision that shows each, and the words there.
const CHOICES: [(&str, &str); 8] = [
    ("recompute", "keep products"),
    ("recompute", "keep attention"),
    ("recompute", "keep input"),
    ("tiles", "tokens"),
    ("offload", "activations"),
    ("offload", "embeddings"),
    ("offload", "optimizer state"),
    ("offload", "weights"),
];

impl Tally {
    pub fn chose(&mut self, summary: &Value) {
        for (subject, words) in CHOICES {
            let shows = |it: &Value| it["subject"] == subject && it["choice"].as_str().unwrap().contains(words);
            *self.choices.entry(words).or_default() +=
                usize::from(summary["decisions"].as_array().unwrap().iter().any(shows));
        }
    }

    /// Causes that differ only in their names, numbers and details count as one.
    pub fn refused(&mut self, cause: &str) {
        let is_particular = |word: &str| word.contains(|c: char| c == '`' || c.is_ascii_digit());
        let kind = cause.split(':').next().unwrap();
        let words = kind.split(' ').map(|word| if is_particular(word) { "…" } else { word });
        *self.refusals.entry(Vec::from_iter(words).join(" ")).or_default() += 1;
    }

    pub fn refusals(&self) -> usize {
        self.refusals.values().sum()
    }

    pub fn trained(&mut self, precision: &'static str, share: f64) {
        let (cases, worst) = self.trained.entry(precision).or_default();
        (*cases, *worst) = (*cases + 1, worst.max(share));
    }

    pub fn memory(&mut self, share: f64) {
        self.fullest = self.fullest.max(share);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (precision, (cases, worst)) in &self.trained {
            writeln!(f, "{cases:6} trained in {precision}, within {:.1}% of the tolerance", 100.0 * worst)?;
        }
        for (cause, cases) in &self.refusals {
            writeln!(f, "{cases:6} refused: {cause}")?;
        }
        writeln!(f, "{:6} identical to their twins; the choices were {:?}", self.twins, self.choices)?;
        writeln!(f, "{:6} failed", self.failures.len())?;
        write!(f, "the fullest run took {:.1}% of its planned memory", 100.0 * self.fullest)
    }
}
