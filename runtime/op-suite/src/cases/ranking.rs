//! RRHF, and losses on pairs. All their cases are quick.

use ftc_ir::op::{RankLoss, RankLossGrad, Ranking};
use ftc_ir::{DType, Rows, Type};

use crate::case::{Case, Operands};
use crate::scope::Scope;
use crate::tolerance::{TRANSCENDENTAL, sum};

/// RRHF, DPO, and a loss that reads all that is known of both responses.
pub fn objectives() -> [Ranking; 3] {
    let dpo = Ranking::pair("dpo".to_owned(), |chosen, rejected| {
        let margin = 0.3 * (chosen.log_ratio - rejected.log_ratio);
        [-margin.log_sigmoid(), margin]
    });
    let mixed = Ranking::pair("mixed".to_owned(), |chosen, rejected| {
        let margin = chosen.mean() - rejected.mean();
        [(margin - 0.5).square() + (0.1 * (chosen.log_ratio + rejected.log_ratio)).sigmoid(), margin]
    });
    [Ranking::Rrhf { weight: 0.7.into(), length_penalty: 0.5.into() }, dpo, mixed]
}

/// The lengths of each record's responses. The ops are f32 at every precision, so the type only varies the records.
fn records(dtype: DType, op: &Ranking) -> Vec<Vec<usize>> {
    match (op, dtype) {
        (Ranking::Pair(_), DType::F32) => vec![vec![1, 1], vec![32, 64], vec![7, 33]],
        (Ranking::Pair(_), _) => vec![vec![5, 3]],
        (Ranking::Rrhf { .. }, DType::F32) => vec![vec![3, 1, 70, 32, 2], vec![1, 4], vec![2; Ranking::MAX_RESPONSES]],
        (Ranking::Rrhf { .. }, _) => Vec::new(),
    }
}

pub(super) fn case(dtype: DType, op: Ranking, with_totals: bool) -> Case {
    let numbered = records(dtype, &op).into_iter().flat_map(|record| record.into_iter().zip(0u32..));
    let rows: Vec<(u32, usize)> = numbered.flat_map(|(len, number)| vec![(number, len); len]).collect();
    let score = |(number, len): (u32, usize)| match op {
        // With ties, also for the best.
        Ranking::Rrhf { .. } => ((number * 5 + 1) % 3) as f32,
        Ranking::Pair(_) => -2.0 * len as f32,
    };
    let per_row = Type::new(DType::F32, Rows::Scored, 1);
    let operands = Operands::new(rows.len() + 2, rows.len())
        .unit_if(with_totals, RankLoss::TOTALS)
        .floats(per_row, |_, random| random.between(-4.0, 0.0))
        .indices(Rows::Scored, &Vec::from_iter(rows.iter().map(|(number, _)| *number)))
        .floats(per_row, |row, _| score(rows[row]));
    if with_totals { operands.to(RankLoss(op)) } else { operands.to(RankLossGrad(op)) }
}

pub fn loss(dtype: DType, _: Scope) -> Vec<Case> {
    objectives().map(|op| case(dtype, op, true)).into()
}

pub fn gradient(dtype: DType, _: Scope) -> Vec<Case> {
    objectives().map(|op| case(dtype, op, false)).into()
}

pub fn noise(case: &Case, _: usize) -> Option<f64> {
    Some(sum(case.scalars.extent.scored) + TRANSCENDENTAL)
}

pub fn no_such_response(_: &Case, _row: usize) -> usize {
    Ranking::MAX_RESPONSES
}
