//! What another runtime must be told of a model beside its tensors, with the family's defaults filled in.

#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub family: &'static str,
    /// `max_position_embeddings`.
    pub context: Option<usize>,
    pub norm_eps: f32,
    /// The config's name for the MLP's activation, if it gives one.
    pub activation: Option<String>,
    pub logit_cap: Option<f64>,
    /// Of each usual layer that has one.
    pub attention: Vec<AttentionShape>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct AttentionShape {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// The factor on the scores.
    pub scale: f64,
    pub window: Option<usize>,
    pub rope: Option<RopeShape>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct RopeShape {
    pub theta: f64,
    /// By how much each pair of channels turns slower than `theta` alone would have it.
    pub factors: Vec<f32>,
    /// A factor on both cosine and sine.
    pub amplitude: f32,
    /// LongRoPE's trained length, and the factors for longer sequences.
    pub long: Option<(usize, Vec<f32>)>,
    /// YaRN's factor and trained length, if those are its only settings.
    pub yarn: Option<(f64, usize)>,
}
