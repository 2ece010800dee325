//! Who checks the oracle: each gradient op of the reference against finite differences of its forward op.

use ftc_ir::op::*;
use ftc_ir::{DType::F32, Rows, Type};
use ftc_op_suite::case::{Case, Operands, per_scored, per_token};
use ftc_op_suite::cases::experts::{Routing, choice, gradient_of_choice, scorings};
use ftc_op_suite::cases::{attention, mamba, ranking};
use ftc_reference::Matrix;

const TOKENS: usize = 7;
const X: Type = per_token(F32, 6);
const VECTOR: Type = Type::vector(F32, 6);

/// Central differences are off by about `STEP²`, and the f32 results that a gradient op reads by about 1e-7.
const STEP: f32 = 1.0 / 4096.0;
const TOLERANCE: f64 = 2e-6;

/// Checks that `gradient` is that of `Σ dy · forward` with respect to one operand.
#[track_caller]
fn assert_gradient(forward: &Case, input: usize, dy: &[f32], gradient: &[f64]) {
    let values = forward.inputs[input].to_f32();
    assert_eq!(values.len(), gradient.len());
    assert!(gradient.iter().any(|slope| slope.abs() > 0.01), "{forward}: too flat to tell");
    for (element, (value, gradient)) in values.into_iter().zip(gradient).enumerate() {
        let loss_at = |value: f32| -> f64 {
            let results = forward.edited(input, |values| values[element] = value).unrounded();
            results[0].values().iter().zip(dy).map(|(y, &dy)| y * f64::from(dy)).sum()
        };
        let (above, below) = (value + STEP, value - STEP);
        let slope = (loss_at(above) - loss_at(below)) / (f64::from(above) - f64::from(below));
        let close = (slope - gradient).abs() <= TOLERANCE * (1.0 + slope.abs());
        assert!(close, "{forward}: element {element} of operand {input} has the slope {slope}, not {gradient}");
    }
}

/// A result of `backward`, less the running sum or addend that it started from.
fn gain(result: &Matrix, backward: &Case, start: usize) -> Vec<f64> {
    result.values().iter().zip(backward.inputs[start].to_f32()).map(|(sum, start)| sum - f64::from(start)).collect()
}

/// For a gradient op whose first operand is `dy`, and whose results are for the forward op's first operands.
#[track_caller]
fn assert_derives(forward: &Case, backward: &Case) {
    for (input, gradient) in backward.unrounded().iter().enumerate() {
        assert_gradient(forward, input, &backward.inputs[0].to_f32(), gradient.values());
    }
}

/// For a gradient op whose first operands are a running sum and `dy`.
#[track_caller]
fn assert_accumulates(forward: &Case, input: usize, backward: &Case) {
    assert_gradient(forward, input, &backward.inputs[1].to_f32(), &gain(&backward.unrounded()[0], backward, 0));
}

fn pass() -> Operands {
    Operands::new(TOKENS, 4)
}

#[test]
fn bias() {
    let forward = pass().unit(X).unit(VECTOR).to(Map::add());
    assert_accumulates(&forward, 1, &forward.sequel().unit(VECTOR).unit(X).to(Accumulate));
}

#[test]
fn dropout_is_its_own_gradient() {
    let op = Dropout { rate: 0.3.into(), site: 1 };
    let forward = pass().unit(X).keys_if(true).to(op);
    assert_derives(&forward, &forward.sequel().unit(X).keys_if(true).to(op));
}

#[test]
fn picked_rows() {
    let (table, op) = (Type::matrix(F32, 5, X.cols), Embed { first: 1, padding: None });
    let embed = pass().unit(table).ids(Rows::Tokens, 4).to(op);
    assert_accumulates(&embed, 0, &embed.sequel().unit(table).unit(X).one_of(&embed, 1).to(EmbedGrad(op)));
    let select = pass().unit(X).indices(Rows::Scored, &[1, 2, 4, 5]).to(SelectRows);
    assert_derives(&select, &select.sequel().unit(per_scored(F32, X.cols)).one_of(&select, 1).to(SelectRowsGrad));
}

#[test]
fn each_layout_masks_the_same_elements() {
    let (weight, y) = (Type::matrix(F32, 5, X.cols), per_token(F32, 5));
    for dropout in [None, Some(Dropout { rate: 0.3.into(), site: 1 })] {
        let product = |operands: Operands, layout, start| {
            let terms = vec![Term { dropout, ..Term::plain(layout) }];
            operands.keys_if(dropout.is_some()).to(Product {
                start,
                scale: 0.6.into(),
                terms,
                wide: true,
                ..Product::plain(layout)
            })
        };
        let forward = product(pass().unit(X).unit(weight), Layout::Nt, Start::Zero);
        assert_derives(&forward, &product(forward.sequel().unit(y).one_of(&forward, 1), Layout::Nn, Start::Zero));
        let operands = forward.sequel().unit(weight).unit(y).one_of(&forward, 0);
        assert_accumulates(&forward, 1, &product(operands, Layout::Tn, Start::Sum));
    }
}

#[test]
fn norms() {
    for (centered, plus_one, weight) in
        [(false, false, VECTOR), (false, true, Type::vector(F32, 3)), (true, false, VECTOR)]
    {
        let norm = Norm { eps: 0.3.into(), centered, plus_one };
        let forward = pass().unit(X).unit(weight).unit_if(centered, weight).to(norm);
        let operands = forward.sequel().unit(X).one_of(&forward, 0).one_of(&forward, 1);
        assert_derives(&forward, &operands.clone().to(NormGrad { norm, addend: false }));
        let added = operands.unit(X).to(NormGrad { norm, addend: true });
        assert_gradient(&forward, 0, &added.inputs[0].to_f32(), &gain(&added.unrounded()[0], &added, 3));
        let operands = forward.sequel().unit(weight).unit(X).one_of(&forward, 0);
        assert_accumulates(&forward, 1, &operands.to(NormWeightGrad(norm)));
    }
}

#[test]
fn a_split_is_the_gradient_of_a_join() {
    let split = Split { widths: vec![1, 2] };
    let forward = pass().unit(per_token(F32, 2)).unit(per_token(F32, 4)).to(Join(split.clone()));
    assert_derives(&forward, &forward.sequel().unit(X).to(split));
}

#[test]
fn choosing_experts() {
    for (scoring, renormalize) in scorings().into_iter().flat_map(|scoring| [(scoring, false), (scoring, true)]) {
        let op = RouterTopK { k: 3, scoring, renormalize, balanced: false, groups: None };
        let forward = choice(pass().spread(X, 2.0), X.cols, op);
        let backward = gradient_of_choice(&forward, op);
        let (dy, gradients) = (backward.inputs[0].to_f32(), backward.unrounded());
        assert_gradient(&forward, 0, &dy, gradients[0].values());
        if let Some(shares) = gradients.get(1) {
            let total = |expert| shares.values().iter().skip(expert).step_by(X.cols).sum();
            assert_gradient(&forward, 1, &dy, &Vec::from_iter((0..X.cols).map(total)));
        }
    }
}

#[test]
fn routed_rows() {
    let (routing, k) = (Routing::new(TOKENS, 4, 2), 2);
    let rows = routing.rows(F32, X.cols);
    let dispatch = routing.moving(X, false).to(Dispatch { k, weighted: false });
    assert_derives(&dispatch, &routing.moving(rows, false).to(Combine { k, weighted: false }));

    let combine = routing.moving(rows, true).to(Combine { k, weighted: true });
    let dy = combine.sequel().unit(X);
    assert_derives(&combine, &dy.clone().one_of(&combine, 1).one_of(&combine, 2).to(Dispatch { k, weighted: true }));
    let backward = dy.one_of(&combine, 0).one_of(&combine, 1).to(CombineWeightGrad { k });
    assert_gradient(&combine, 2, &backward.inputs[0].to_f32(), backward.unrounded()[0].values());
}

#[test]
fn rope() {
    for interleaved in [false, true] {
        let (x, angles) = (per_token(F32, 10), Type::matrix(F32, 5, 4));
        let op = Rope { head_size: 5, interleaved, inverse: false };
        let forward = pass().unit(x).unit(angles).ids(Rows::Tokens, 5).to(op);
        let operands = forward.sequel().unit(x).one_of(&forward, 1).one_of(&forward, 2);
        assert_derives(&forward, &operands.to(Rope { inverse: true, ..op }));
    }
}

#[test]
fn attention() {
    for (window, rate) in [(None, None), (Some(3), None), (None, Some(0.3)), (Some(3), Some(0.3))] {
        let forward = attention::attend(F32, (&[2, 1, 6], 4, 2, 3, window), rate);
        for forward in [attention::capped(forward.clone(), 1.5), forward] {
            assert_derives(&forward, &attention::gradient_of(&forward));
        }
    }
}

/// For an op whose gradient gives one result for each float operand, and takes the parameters' sums last.
#[track_caller]
fn assert_derives_together(forward: &Case) {
    let backward = mamba::gradient_of(forward, true);
    let floats = (0..forward.types.len()).filter(|&input| forward.types[input].dtype.is_float());
    for (output, (input, result)) in floats.zip(backward.unrounded()).enumerate() {
        let sum = backward.op.overwrites(output);
        let gradient = sum.map_or_else(|| result.values().to_vec(), |sum| gain(&result, &backward, sum));
        assert_gradient(forward, input, &backward.inputs[0].to_f32(), &gradient);
    }
}

#[test]
fn convolution() {
    for (taps, bias) in [(4, true), (2, false)] {
        let forward = mamba::convolution(F32, (&[2, 1, 6], 3, taps), bias);
        assert_derives_together(&forward);
        assert_derives_together(&mamba::without_silu(forward));
    }
}

#[test]
fn scan_across_a_checkpoint() {
    assert_derives_together(&mamba::selective_scan(F32, (&[2, 1, 36], 3, 2)));
}

#[test]
fn linear_attention_across_a_checkpoint() {
    use ftc_op_suite::cases::linear_attention::{gradient_of, recurrence};
    for forward in [true, false].map(|delta_rule| recurrence(F32, (&[2, 1, 36], [1, 2], [3, 2]), delta_rule)) {
        let backward = gradient_of(&forward);
        for (input, gradient) in backward.unrounded().iter().enumerate() {
            assert_gradient(&forward, input, &backward.inputs[0].to_f32(), gradient.values());
        }
    }
}

#[test]
fn head() {
    [None, Some(2.0.into())].into_iter().for_each(head_under);
}

fn head_under(cap: Option<ftc_ir::Real>) {
    let (weight, per_row, chunk) = (Type::matrix(F32, 9, 5), per_scored(F32, 1), 3);
    let (operands, bias) = (pass().unit(per_scored(F32, 5)).unit(weight).ids(Rows::Scored, 9), Type::vector(F32, 9));
    let forward = operands.unit(bias).to(HeadLogProbs { chunk, bias: true, cap });
    let assert_all = |dlogp: &[f32], backward: &Case, gradients: &[Matrix]| {
        assert_gradient(&forward, 0, dlogp, gradients[0].values());
        assert_gradient(&forward, 1, dlogp, &gain(&gradients[1], backward, backward.inputs.len() - 2));
        assert_gradient(&forward, 3, dlogp, &gain(&gradients[2], backward, backward.inputs.len() - 1));
    };
    let operands = forward.sequel().unit(per_row).array(per_row, forward.evaluate().remove(1)).all_of(&forward);
    let backward = operands.unit(weight).unit(bias).to(HeadGrad { chunk, bias: true, cap, trains_weight: true });
    assert_all(&backward.inputs[0].to_f32(), &backward, &backward.unrounded());

    let fused = forward.sequel().all_of(&forward).unit(weight).unit(bias).to(HeadLoss {
        chunk,
        bias: true,
        cap,
        trains_weight: true,
    });
    assert_eq!(fused.unrounded()[0], forward.unrounded()[0]);
    assert_all(&[-forward.scalars.loss_weight; 4], &fused, &fused.unrounded()[1..]);
}

#[test]
fn sft_loss() {
    let forward = pass().unit(RankLoss::TOTALS).unit(per_scored(F32, 1)).to(SftLoss);
    let backward = forward.sequel().one_of(&forward, 1).to(SftLossGrad);
    assert_gradient(&forward, 1, &[1.0, 0.0, 0.0], backward.unrounded()[0].values());
}

#[test]
fn rank_loss() {
    for op in ranking::objectives() {
        let scores = |row: usize, _: &mut _| [1.0, 1.0, 2.0, 2.0, -1.0, -2.0][row];
        let operands = Operands::new(8, 6).unit(RankLoss::TOTALS).unit(per_scored(F32, 1));
        let forward = operands
            .indices(Rows::Scored, &[0, 0, 1, 1, 0, 1])
            .floats(per_scored(F32, 1), scores)
            .to(RankLoss(op.clone()));
        let backward =
            (1..4).fold(forward.sequel(), |operands, input| operands.one_of(&forward, input)).to(RankLossGrad(op));
        assert_gradient(&forward, 1, &[1.0, 0.0, 0.0], backward.unrounded()[0].values());
    }
}
