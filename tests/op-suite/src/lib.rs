//! The op suite: every op on a back end, against the reference kernels.
//!
//! A new op needs a row in the table below, with cases in `cases/` and a tolerance in `tolerance`. A new back end needs a
//! [`Runner`], and a test binary that calls [`op_suite!`].

pub mod case;
pub mod cases;
pub mod checks;
mod random;
mod runner;
mod tolerance;

use ftc_ir::DType;
use ftc_ir::op::{Cached, Op, Pointwise};

use case::Case;
use cases::{attention, cached, columns, elementwise, experts, grouped, head, mamba, matmul, optimizer, ranking, rows};
pub use runner::{BackEnd, Runner};

/// The types that activations may have.
pub const FLOATS: [DType; 3] = [DType::F32, DType::Bf16, DType::F16];

/// The patterns form one exhaustive match, so no op can be left out.
macro_rules! table {
    ($($row:ident: $pattern:pat $(if $guard:expr)? => $cases:expr $(, also $check:ident)*;)*) => {
        fn row_of(op: &Op) -> &'static str {
            match op {
                $($pattern $(if $guard)? => stringify!($row)),*
            }
        }

        /// The cases of each row, in every type.
        pub mod table {
            use super::*;

            $(pub fn $row() -> Vec<Case> {
                let cases: Vec<Case> = FLOATS.into_iter().flat_map($cases).collect();
                assert!(!cases.is_empty() && cases.iter().all(|case| row_of(&case.op) == stringify!($row)));
                cases
            })*
        }

        /// Gives each row a module of tests, given the whole path of a `fn(&[Case], impl FnOnce(Vec<BackEnd>))` that
        /// sets up the back ends for some cases and lends them to a check.
        #[macro_export]
        macro_rules! op_suite {
            ($with_back_ends:path) => {
                $(mod $row {
                    #[test]
                    fn matches_the_reference_on_every_set_up() {
                        let cases = &ftc_op_suite::table::$row();
                        $with_back_ends(cases, |all| ftc_op_suite::checks::matches_the_reference(all, cases));
                    }

                    $(#[test]
                    fn $check() {
                        let cases = &ftc_op_suite::table::$row();
                        $with_back_ends(cases, |all| ftc_op_suite::checks::$check(all, cases));
                    })*
                })*
            };
        }
    };
}

table! {
    cast: Op::Cast(_) => elementwise::cast, also spreads_nan;
    dequantize: Op::Dequantize(_) => matmul::dequantize, also spreads_nan;
    embed: Op::Embed(_) => rows::embed, also spreads_nan, also refuses_bad_indices;
    embed_grad: Op::EmbedGrad(_) => rows::embed_grad, also spreads_nan, also refuses_bad_indices;
    select_rows: Op::SelectRows(_) => rows::select, also spreads_nan, also refuses_bad_indices;
    select_rows_grad: Op::SelectRowsGrad(_) => rows::select_grad, also spreads_nan, also refuses_bad_indices;
    grouped_mat_mul: Op::MatMul(op) if op.products[0].grouped => grouped::products,
        also spreads_nan, also keeps_products_apart, also refuses_bad_routes;
    mat_mul: Op::MatMul(_) => matmul::products, also spreads_nan, also keeps_products_apart;
    add_bias: Op::AddBias(_) => elementwise::add_bias, also spreads_nan;
    bias_grad: Op::BiasGrad(_) => elementwise::bias_grad, also spreads_nan;
    add: Op::Pointwise(Pointwise::Add) => elementwise::pointwise(Pointwise::Add, 2), also spreads_nan;
    mul: Op::Pointwise(Pointwise::Mul) => elementwise::pointwise(Pointwise::Mul, 2), also spreads_nan;
    scale: Op::Pointwise(Pointwise::Scale(_)) => elementwise::pointwise(Pointwise::Scale((-1.7).into()), 1), also spreads_nan;
    activate: Op::Pointwise(Pointwise::Activate(_)) => elementwise::activations(Pointwise::Activate, 1), also spreads_nan;
    activate_grad: Op::Pointwise(Pointwise::ActivateGrad(_)) => elementwise::activations(Pointwise::ActivateGrad, 2), also spreads_nan;
    swiglu: Op::Pointwise(Pointwise::SwiGlu) => elementwise::pointwise(Pointwise::SwiGlu, 2), also spreads_nan;
    swiglu_grad: Op::Pointwise(Pointwise::SwiGluGrad) => elementwise::pointwise(Pointwise::SwiGluGrad, 3), also spreads_nan;
    dropout: Op::Dropout(_) => elementwise::dropout, also spreads_nan;
    norm: Op::Norm(_) => elementwise::norm, also spreads_nan;
    norm_grad: Op::NormGrad(_) => elementwise::norm_grad, also spreads_nan;
    norm_weight_grad: Op::NormWeightGrad(_) => elementwise::norm_weight_grad, also spreads_nan;
    split: Op::Split(_) => columns::split, also spreads_nan;
    join: Op::Join(_) => columns::join, also spreads_nan;
    rope: Op::Rope(_) => attention::rope, also spreads_nan, also refuses_bad_indices;
    attend: Op::Attention(_) => attention::forward, also spreads_nan, also refuses_bad_indices;
    attend_grad: Op::AttentionGrad(_) => attention::backward, also spreads_nan, also refuses_bad_indices;
    choose: Op::Choose(_) => experts::choose, also spreads_nan;
    choose_grad: Op::ChooseGrad(_) => experts::choose_grad, also spreads_nan, also refuses_bad_routes;
    sort_routes: Op::SortRoutes(_) => experts::sort, also refuses_bad_routes;
    dispatch: Op::Dispatch(_) => experts::dispatch, also spreads_nan, also refuses_bad_routes;
    combine: Op::Combine(_) => experts::combine, also spreads_nan, also refuses_bad_routes;
    combine_weight_grad: Op::CombineWeightGrad(_) => experts::combine_weight_grad,
        also spreads_nan, also refuses_bad_routes;
    routed_keys: Op::RoutedKeys(_) => experts::keys, also refuses_bad_routes;
    tally: Op::Tally(_) => experts::tally, also spreads_nan;
    balance_loss: Op::BalanceLoss(_) => experts::balance_loss, also spreads_nan;
    convolve: Op::Convolve(_) => mamba::convolve, also spreads_nan, also refuses_bad_indices;
    convolve_grad: Op::ConvolveGrad(_) => mamba::convolve_grad, also spreads_nan, also refuses_bad_indices;
    scan: Op::Scan(_) => mamba::scan, also spreads_nan;
    scan_grad: Op::ScanGrad(_) => mamba::scan_grad, also spreads_nan;
    cached_attention: Op::Cached(Cached::Attention(_)) => cached::attention, also spreads_nan, also refuses_bad_indices;
    cached_convolve: Op::Cached(Cached::Convolve(_)) => cached::convolve, also spreads_nan;
    cached_scan: Op::Cached(Cached::Scan) => cached::scan, also spreads_nan;
    head_scores: Op::HeadScores(_) => head::scores, also spreads_nan, also refuses_bad_indices;
    head_leads: Op::HeadLeads(_) => head::leads, also spreads_nan, also refuses_bad_indices;
    head_grad: Op::HeadGrad(_) => head::gradient, also spreads_nan, also refuses_bad_indices;
    head_loss: Op::HeadLoss(_) => head::fused, also spreads_nan, also refuses_bad_indices;
    sft_loss: Op::SftLoss(_) => head::sft_loss, also spreads_nan;
    sft_loss_grad: Op::SftLossGrad(_) => head::sft_loss_grad;
    rank_loss: Op::RankLoss(_) => ranking::loss, also refuses_bad_indices;
    rank_loss_grad: Op::RankLossGrad(_) => ranking::gradient, also refuses_bad_indices;
    zero: Op::Zero(_) => optimizer::zero;
    square_sum: Op::SquareSum(_) => optimizer::square_sum, also spreads_nan;
    update: Op::Update(_) => optimizer::update, also spreads_nan;
}
