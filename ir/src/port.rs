//! How the host talks to a plan's programs.

use serde::{Deserialize, Serialize};

use crate::{DType, Extent, Rows, Type};

/// A buffer that the host fills before a program or reads after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Port {
    Ids,
    /// Each token's place in its record, from 0.
    Positions,
    /// The rows that each token's attention skips; see `op::Attention::gaps`.
    Gaps,
    /// Each token's row in attention's caches, and its sequence's place in the other caches; see `op::Cached`.
    CacheRows,
    Slots,
    /// `Dropout::token_key` of each token.
    DropoutKeys,
    /// The tokens whose successors are scored, ascending. One that records share is there for each of them.
    ScoredRows,
    /// The successor's label for each scored row.
    Targets,
    /// For a ranking objective, each scored row's response number and score; see `op::RankLoss`.
    Responses,
    /// For KTO and GRPO it is the weight of the row's log-probability.
    Scores,
    /// The step's loss, then a ranking objective's margin and accuracy: summed by `train`, totalled over ranks by
    /// `reduce`, cleared by `update`.
    Loss,
    /// The square of the global gradient norm, from `reduce`, as `op::SquareSum` leaves it.
    SquaredNorm,
    /// Each scored row's log-probability, from `score`. GRPO's `train` reads it as the reference model's.
    LogProbs,
    /// By how much each scored row's target beats every other token, from `score`; see `op::LogitMargins`.
    LogitMargins,
    /// The next token's logits, from `decode`.
    Logits,
    /// How to choose each scored row's next token, and that token; see `op::Sample`.
    Draws,
    Sampled,
}

/// The programs, in an order in which they can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Prepare,
    Train,
    Reduce,
    Update,
    Score,
    Decode,
}

impl Phase {
    pub const ALL: [Self; 6] = [Self::Prepare, Self::Train, Self::Reduce, Self::Update, Self::Score, Self::Decode];
    /// Those that take tokens through the model.
    pub const PASSES: [Self; 3] = [Self::Train, Self::Score, Self::Decode];
}

struct Row {
    port: Port,
    name: &'static str,
    /// With no columns if it has one for each token of the vocabulary.
    ty: Type,
    read_by: &'static [Phase],
    written_by: &'static [Phase],
}

const fn row(port: Port, name: &'static str, ty: Type, read_by: &'static [Phase], written_by: &'static [Phase]) -> Row {
    Row { port, name, ty, read_by, written_by }
}

/// In the order of the variants.
#[rustfmt::skip]
const TABLE: [Row; 17] = {
    use DType::{F32, Index, Route};
    use Phase::{Decode, Prepare, Reduce, Score, Train, Update};
    use Rows::{Scored, Tokens};
    [
        row(Port::Ids,          "ids",           Type::new(Index, Tokens, 1), &Phase::PASSES,           &[]),
        row(Port::Positions,    "positions",     Type::new(Index, Tokens, 1), &Phase::PASSES,           &[]),
        row(Port::Gaps,         "gaps",          Type::new(Index, Tokens, 2), &Phase::PASSES,           &[]),
        row(Port::CacheRows,    "cache_rows",    Type::new(Index, Tokens, 1), &[Decode],                &[]),
        row(Port::Slots,        "slots",         Type::new(Index, Tokens, 1), &[Decode],                &[]),
        row(Port::DropoutKeys,  "dropout_keys",  Type::new(Index, Tokens, 1), &[Train],                 &[]),
        row(Port::ScoredRows,   "scored_rows",   Type::new(Index, Scored, 1), &Phase::PASSES,           &[]),
        row(Port::Targets,      "targets",       Type::new(Index, Scored, 1), &[Train, Score],          &[]),
        row(Port::Responses,    "responses",     Type::new(Index, Scored, 1), &[Train],                 &[]),
        row(Port::Scores,       "scores",        Type::new(F32, Scored, 1),   &[Train],                 &[]),
        row(Port::Loss,         "loss",          Type::vector(F32, 3),        &[Train, Reduce, Update], &[Prepare, Train, Update]),
        row(Port::SquaredNorm,  "squared_norm",  Type::vector(F32, 2),        &[Update],                &[Reduce]),
        row(Port::LogProbs,     "log_probs",     Type::new(F32, Scored, 1),   &[Train],                 &[Score]),
        row(Port::LogitMargins, "logit_margins", Type::new(F32, Scored, 1),   &[],                      &[Score]),
        row(Port::Logits,       "logits",        Type::new(F32, Scored, 0),   &[],                      &[Decode]),
        row(Port::Draws,        "draws",         Type::new(F32, Scored, 3),   &[Decode],                &[]),
        row(Port::Sampled,      "sampled",       Type::new(Route, Scored, 1), &[],                      &[Decode]),
    ]
};

impl Port {
    pub fn all() -> impl Iterator<Item = Self> {
        TABLE.iter().map(|row| row.port)
    }

    pub const fn name(self) -> &'static str {
        TABLE[self as usize].name
    }

    pub const fn ty(self, vocabulary: usize) -> Type {
        let ty = TABLE[self as usize].ty;
        if ty.cols == 0 { Type { cols: vocabulary, ..ty } } else { ty }
    }

    /// Whether it is filled when the program starts.
    pub fn is_read_by(self, phase: Phase) -> bool {
        TABLE[self as usize].read_by.contains(&phase)
    }

    /// Whether the program must leave it filled.
    pub fn is_written_by(self, phase: Phase) -> bool {
        TABLE[self as usize].written_by.contains(&phase)
    }

    /// The size of the buffer, given the capacities of a training pass and of decoding.
    pub fn bytes(self, vocabulary: usize, pass: Extent, decode: Extent) -> usize {
        let ty = self.ty(vocabulary);
        let is_for_decoding = self.is_written_by(Phase::Decode) || TABLE[self as usize].read_by == [Phase::Decode];
        if is_for_decoding { ty.bytes(decode) } else { ty.bytes(pass).max(ty.bytes(decode)) }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_table_is_in_the_order_of_the_variants() {
        assert!(super::Port::all().map(|port| port as usize).eq(0..super::TABLE.len()));
    }
}
