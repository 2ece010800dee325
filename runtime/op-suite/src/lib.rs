//! The op suite: every op on a back end, against the reference kernels. `ftc doctor` runs its [`quick_cases`].
//!
//! A new op needs a row in the table below, with cases in `cases/`. A new back end needs a [`Runner`], and a test
//! binary that calls [`op_suite!`].

pub mod case;
pub mod cases;
mod checks;
mod random;
mod runner;
mod scope;
mod tolerance;

use ftc_ir::DType;
use ftc_ir::op::{Cached, Definition, Op};

use case::Case;
use cases::{
    attention, cached, columns, elementwise, experts, formulas, grouped, head, linear_attention, lora, mamba, matmul,
    optimizer, ranking, rows, sample,
};
use checks::{past_its_row, past_operand};
pub use runner::{BackEnd, Runner};
use scope::Scope;
use tolerance::{A_FORMULA, A_SUM_OF_COLUMNS, A_SUM_OF_SCORED, A_SUM_OF_TOKENS, A_TRANSCENDENTAL, EXACT};

/// The types that activations may have.
pub const FLOATS: [DType; 3] = [DType::F32, DType::Bf16, DType::F16];

/// A row has its ops, their cases, their noise and any further checks. The patterns form one exhaustive match, so no op
/// can be left out.
macro_rules! table {
    ($(
        $row:ident: $pattern:pat $(if $guard:expr)? => $cases:expr, within $noise:expr
        $(, also $check:ident $(($argument:expr))?)*;
    )*) => {
        pub const ROWS: &[&str] = &[$(stringify!($row)),*];

        pub fn row_of(op: &Op) -> &'static str {
            match op {
                $($pattern $(if $guard)? => stringify!($row)),*
            }
        }

        /// A few small cases of every row.
        pub fn quick_cases(dtype: DType) -> Vec<Case> {
            [$($cases(dtype, Scope::Quick)),*].into_iter().flatten().collect()
        }

        /// For each row, its cases in every type, and its checks.
        pub mod table {
            $(pub mod $row {
                use crate::*;

                pub fn cases() -> Vec<Case> {
                    let cases: Vec<Case> = FLOATS.into_iter().flat_map(|dtype| $cases(dtype, Scope::Full)).collect();
                    assert!(!cases.is_empty() && cases.iter().all(|case| row_of(&case.op) == stringify!($row)));
                    cases
                }

                pub fn matches_the_reference(back_ends: Vec<BackEnd>, cases: &[Case]) {
                    checks::matches_the_reference(back_ends, cases, $noise);
                }

                $(pub fn $check(back_ends: Vec<BackEnd>, cases: &[Case]) {
                    checks::$check(back_ends, cases $(, $argument)?);
                })*
            })*
        }

        /// Gives each row a module of tests, given the whole path of a `fn(&[Case], impl FnOnce(Vec<BackEnd>))` that
        /// sets up the back ends for some cases and lends them to a check.
        #[macro_export]
        macro_rules! op_suite {
            ($with_back_ends:path) => {
                $(mod $row {
                    use ftc_op_suite::table::$row as row;

                    #[test]
                    fn matches_the_reference_on_every_set_up() {
                        let cases = &row::cases();
                        $with_back_ends(cases, |all| row::matches_the_reference(all, cases));
                    }

                    $(#[test]
                    fn $check() {
                        let cases = &row::cases();
                        $with_back_ends(cases, |all| row::$check(all, cases));
                    })*
                })*
            };
        }
    };
}

table! {
    cast: Op::Cast(_) => elementwise::cast, within EXACT, also spreads_nan;
    dequantize: Op::Dequantize(_) => matmul::dequantize, within EXACT, also spreads_nan;
    embed: Op::Embed(_) => rows::embed, within EXACT, also spreads_nan, also refuses_bad_indices(rows::no_such_id);
    embed_grad: Op::EmbedGrad(_) => rows::embed_grad,
        within A_SUM_OF_TOKENS, also spreads_nan, also refuses_bad_indices(rows::no_such_id);
    select_rows: Op::SelectRows(_) => rows::select,
        within EXACT, also spreads_nan, also refuses_bad_indices(rows::no_such_token);
    select_rows_grad: Op::SelectRowsGrad(_) => rows::select_grad,
        within rows::REPEATS, also spreads_nan, also refuses_bad_indices(rows::no_such_token);
    grouped_mat_mul: Op::MatMul(op) if op.products[0].grouped => grouped::products, within matmul::noise,
        also spreads_nan, also keeps_products_apart, also refuses_bad_routes(grouped::past_the_rows);
    corner_mat_mul: Op::MatMul(op) if op.is_for_gpus() => lora::corners, within matmul::noise, also spreads_nan;
    assemble: Op::Assemble(_) => lora::assemble, within EXACT, also spreads_nan;
    adapter_grad: Op::AdapterGrad(_) => lora::gradients, within lora::gradient_noise, also spreads_nan;
    mat_mul: Op::MatMul(_) => matmul::products, within matmul::noise, also spreads_nan, also keeps_products_apart;
    arithmetic: Op::Map(op) if formulas::is_exact(&op.0) => formulas::exact, within EXACT, also spreads_nan;
    formula: Op::Map(_) => formulas::inexact, within A_TRANSCENDENTAL, also spreads_nan;
    accumulate: Op::Accumulate(_) => elementwise::accumulate, within A_SUM_OF_TOKENS, also spreads_nan;
    dropout: Op::Dropout(_) => elementwise::dropout, within EXACT, also spreads_nan;
    norm: Op::Norm(_) => elementwise::norm, within A_SUM_OF_COLUMNS, also spreads_nan;
    norm_grad: Op::NormGrad(_) => elementwise::norm_grad, within A_SUM_OF_COLUMNS, also spreads_nan;
    norm_weight_grad: Op::NormWeightGrad(_) => elementwise::norm_weight_grad,
        within elementwise::norm_weight_grad_noise, also spreads_nan;
    split: Op::Split(_) => columns::split, within EXACT, also spreads_nan;
    join: Op::Join(_) => columns::join, within EXACT, also spreads_nan;
    rope: Op::Rope(_) => attention::rope, within A_FORMULA, also spreads_nan, also refuses_bad_indices(past_operand(1));
    attend: Op::Attention(_) => attention::forward,
        within attention::forward_noise, also spreads_nan, also refuses_bad_indices(past_its_row);
    attend_grad: Op::AttentionGrad(_) => attention::backward,
        within attention::backward_noise, also spreads_nan, also refuses_bad_indices(past_its_row);
    attend_rope_grad: Op::AttentionRopeGrad(_) => attention::rotated_backward,
        within attention::rotated_noise, also spreads_nan, also refuses_bad_indices(past_its_row);
    router_top_k: Op::RouterTopK(_) => experts::router_top_k, within experts::router_top_k_noise, also spreads_nan;
    router_top_k_grad: Op::RouterTopKGrad(_) => experts::router_top_k_grad,
        within experts::router_top_k_grad_noise, also spreads_nan, also refuses_bad_routes(experts::no_such_expert);
    sort_routes: Op::SortRoutes(_) => experts::sort, within EXACT, also refuses_bad_routes(experts::no_such_expert);
    dispatch: Op::Dispatch(_) => experts::dispatch,
        within EXACT, also spreads_nan, also refuses_bad_routes(experts::no_such_route);
    combine: Op::Combine(_) => experts::combine,
        within experts::combine_noise, also spreads_nan, also refuses_bad_routes(experts::no_such_route);
    combine_weight_grad: Op::CombineWeightGrad(_) => experts::combine_weight_grad,
        within A_SUM_OF_COLUMNS, also spreads_nan, also refuses_bad_routes(experts::no_such_route);
    routed_keys: Op::RoutedKeys(_) => experts::keys, within EXACT, also refuses_bad_routes(experts::no_such_route);
    router_stats: Op::RouterStats(_) => experts::router_stats, within A_SUM_OF_TOKENS, also spreads_nan;
    balance_loss: Op::BalanceLoss(_) => experts::balance_loss, within A_SUM_OF_COLUMNS, also spreads_nan;
    convolve: Op::Convolve(_) => mamba::convolve,
        within mamba::convolve_noise, also spreads_nan, also refuses_bad_indices(past_its_row);
    convolve_grad: Op::ConvolveGrad(_) => mamba::convolve_grad,
        within mamba::convolve_noise, also spreads_nan, also refuses_bad_indices(past_its_row);
    scan: Op::Scan(_) => mamba::scan, within mamba::scan_noise, also spreads_nan;
    scan_grad: Op::ScanGrad(_) => mamba::scan_grad, within mamba::scan_grad_noise, also spreads_nan;
    linear_attention: Op::LinearAttention(_) => linear_attention::forward, within linear_attention::noise, also spreads_nan;
    linear_attention_grad: Op::LinearAttentionGrad(_) => linear_attention::backward, within linear_attention::gradient_noise, also spreads_nan;
    cached_attention: Op::Cached(Cached::Attention(_)) => cached::attention,
        within cached::attention_noise, also spreads_nan, also refuses_bad_indices(cached::no_such_place);
    cached_convolve: Op::Cached(Cached::Convolve(_)) => cached::convolve,
        within cached::convolve_noise, also spreads_nan, also refuses_bad_indices(cached::no_such_place);
    cached_scan: Op::Cached(Cached::Scan) => cached::scan,
        within mamba::scan_noise, also spreads_nan, also refuses_bad_indices(cached::no_such_place);
    cached_linear_attention: Op::Cached(Cached::LinearAttention(_)) => cached::linear_attention,
        within linear_attention::noise, also spreads_nan, also refuses_bad_indices(cached::no_such_place);
    sample: Op::Sample(_) => sample::cases, within EXACT;
    head_log_probs: Op::HeadLogProbs(_) => head::scores,
        within head::scores_noise, also spreads_nan, also refuses_bad_indices(past_operand(1));
    logit_margins: Op::LogitMargins(_) => head::leads,
        within head::scores_noise, also spreads_nan, also refuses_bad_indices(past_operand(1));
    head_grad: Op::HeadGrad(_) => head::gradient,
        within head::gradient_noise, also spreads_nan, also refuses_bad_indices(past_operand(3));
    head_loss: Op::HeadLoss(_) => head::fused,
        within head::fused_noise, also spreads_nan, also refuses_bad_indices(past_operand(1));
    sft_loss: Op::SftLoss(_) => head::sft_loss, within A_SUM_OF_SCORED, also spreads_nan;
    sft_loss_grad: Op::SftLossGrad(_) => head::sft_loss_grad, within EXACT;
    rank_loss: Op::RankLoss(_) => ranking::loss,
        within ranking::noise, also refuses_bad_indices(ranking::no_such_response);
    rank_loss_grad: Op::RankLossGrad(_) => ranking::gradient,
        within ranking::noise, also refuses_bad_indices(ranking::no_such_response);
    zero: Op::Zero(_) => optimizer::zero, within EXACT;
    square_sum: Op::SquareSum(_) => optimizer::square_sum, within A_SUM_OF_COLUMNS, also spreads_nan;
    update: Op::Update(_) => optimizer::update, within A_FORMULA, also spreads_nan;
}
