//! How the host talks to a plan's programs.

use serde::{Deserialize, Serialize};

use crate::{DType, Extent, Rows, Type};

/// A buffer that the host fills before a program or reads after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Port {
    Ids,
    /// Each token's place in its record, from 0.
    Positions,
    /// `Dropout::token_key` of each token.
    DropoutKeys,
    /// The tokens whose successors are scored, ascending.
    ScoredRows,
    /// The successor's label for each scored row.
    Targets,
    /// For a ranking objective, each scored row's response number and score; see `op::RankLoss`.
    Responses,
    Scores,
    /// The step's loss, then a ranking objective's margin and accuracy: summed by `train`, totalled over ranks by
    /// `reduce`, cleared by `update`.
    Loss,
    /// The square of the global gradient norm, from `reduce`.
    SquaredNorm,
    /// Each scored row's log-probability, from `score`.
    LogProbs,
    /// By how much each scored row's target beats every other token, from `score`; see `op::LogitMargins`.
    LogitMargins,
    /// The next token's logits, from `decode`.
    Logits,
}

impl Port {
    /// Those that the host fills.
    pub const FEEDS: [Self; 7] =
        [Self::Ids, Self::Positions, Self::DropoutKeys, Self::ScoredRows, Self::Targets, Self::Responses, Self::Scores];
    pub const RESULTS: [Self; 5] = [Self::Loss, Self::SquaredNorm, Self::LogProbs, Self::LogitMargins, Self::Logits];

    pub const fn ty(self, vocabulary: usize) -> Type {
        match self {
            Self::Ids | Self::Positions | Self::DropoutKeys => Type::new(DType::Index, Rows::Tokens, 1),
            Self::ScoredRows | Self::Targets | Self::Responses => Type::new(DType::Index, Rows::Scored, 1),
            Self::Loss => Type::vector(DType::F32, 3),
            Self::SquaredNorm => Type::vector(DType::F32, 1),
            Self::LogProbs | Self::LogitMargins | Self::Scores => Type::new(DType::F32, Rows::Scored, 1),
            Self::Logits => Type::new(DType::F32, Rows::Scored, vocabulary),
        }
    }

    /// The size of the buffer, given the capacities of a training pass and of decoding.
    pub fn bytes(self, vocabulary: usize, pass: Extent, decode: Extent) -> usize {
        let ty = self.ty(vocabulary);
        if self == Self::Logits { ty.bytes(decode) } else { ty.bytes(pass).max(ty.bytes(decode)) }
    }

    pub const fn name(self) -> &'static str {
        match self {
            Self::Ids => "ids",
            Self::Positions => "positions",
            Self::DropoutKeys => "dropout_keys",
            Self::ScoredRows => "scored_rows",
            Self::Targets => "targets",
            Self::Responses => "responses",
            Self::Scores => "scores",
            Self::Loss => "loss",
            Self::SquaredNorm => "squared_norm",
            Self::LogProbs => "log_probs",
            Self::LogitMargins => "logit_margins",
            Self::Logits => "logits",
        }
    }
}
