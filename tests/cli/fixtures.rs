//! Every case under `tests/fixtures` trains as it did in PyTorch.

use std::collections::BTreeSet;
use std::fs;

use crate::support::{Folder, copy_tree, pytorch, repository};

/// Runs the case of this name, with underscores for dashes, on the tuned kernels and on the reference.
fn check(name: &str) {
    let folder = Folder::empty();
    copy_tree(&repository().join("tests/fixtures"), &folder.path(""));
    let case = folder.path(&name.replace('_', "-"));
    for flags in [&["--poison"][..], &["--kernels", "reference", "--overwrite"]] {
        folder.ftc(&[&["run", case.join("job.ron").to_str().unwrap()], flags].concat()).succeeded();
        pytorch::assert_matches(&case, &format!("{name} with {flags:?}"));
    }
}

macro_rules! fixtures {
    ($($name:ident)*) => {
        $(#[test]
        fn $name() {
            check(stringify!($name));
        })*

        #[test]
        fn every_fixture_has_its_test() {
            let entries = fs::read_dir(repository().join("tests/fixtures")).unwrap().map(Result::unwrap);
            let cases = entries.filter(|entry| entry.path().is_dir());
            let names = BTreeSet::from_iter(cases.map(|case| case.file_name().to_string_lossy().replace('-', "_")));
            assert_eq!(names, [$(stringify!($name).to_owned()),*].into());
        }
    };
}

fixtures! {
    dpo_bf16 full_tied_adamw_bf16 lora_gqa_sgd_bf16 muon_full_bf16 muon_lora_bf16 nf4_double_bf16

    added_tokens added_tokens_bias added_tokens_tied cohere2_full deepseek_v2_full deepseek_v3_full dora dora_gpt2
    dora_nf4 dpo dpo_apo_zero dpo_hinge dpo_ipo dpo_smoothed_with_sft falcon_h1_lora fp4_odd_sizes fp8_blocks
    fp8_tensors full_sharded full_tied_adamw gemma2_full gemma3_published gemma3_vision_full gemma4_experts_full
    gemma4_small_lora gemma4_unified_published glm4_moe_full glm4_moe_lite_full gpt2_full gpt2_lora gpt2_nf4
    gpt_neo_full gpt_neox_parallel gpt_neox_sequential gpt_oss_full gpt_oss_mxfp4 gptj_full granite_full
    granite_hybrid_full grpo grpo_kl jamba_full jamba_qlora kto lfm2_full lfm2_moe_full lora_gqa_sgd lora_subset_rslora lora_tables
    lora_tables_tied ministral_published mistral3_vision_lora mistral_window mixtral_full_fused_balanced muon_full muon_lora nemotron_h_full
    nf4_double olmo2_full olmo3_published opt_postnorm_projected opt_prenorm opt_projected_lora orpo phi3_long
    phi3_short pickle_legacy_shards pickle_zip qwen2_moe_full qwen2_window qwen3_5_moe_full qwen3_5_vision_lora
    qwen3_full qwen3_moe_fused_window qwen3_moe_qlora_experts qwen3_next_full rope_default_old rope_linear_new
    rope_linear_old rope_llama3_new rope_llama3_old rope_yarn_new rope_yarn_old rrhf saved_fp4_skip saved_gpt2
    saved_nf4_double simpo smollm3_window train_also_norm train_also_tied
}
