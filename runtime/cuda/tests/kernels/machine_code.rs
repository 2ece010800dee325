//! What the fast variants' speed rests on, read in their machine code.

use std::path::Path;
use std::process::Command;

use ftc_cuda::kernels::{Family, Float, Module, Team, Tiling, Variant, Width};
use ftc_cuda::{Compiler, Cubin, checked_kernels};
use ftc_sim_harness::{library_path, on_sim};

use crate::runner::cache;

fn build(family: Family, architecture: u32) -> std::sync::Arc<Cubin> {
    Compiler::new(13, cache()).unwrap().build(&Module { family, float: Float::Bf16 }, architecture).unwrap()
}

/// Each instruction, with the places in the source that it comes from.
fn disassemble(cubin: &Cubin) -> Vec<(String, String)> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &cubin.code).unwrap();
    let program = Path::new(library_path().rsplit(':').next().unwrap()).with_file_name("bin").join("nvdisasm");
    let output =
        Command::new(program).args(["--print-code", "--print-line-info-inline"]).arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let (mut instructions, mut places, mut follows_code) = (Vec::new(), String::new(), false);
    for line in String::from_utf8_lossy(&output.stdout).lines().map(str::trim) {
        if line.starts_with("//## File") {
            places = if std::mem::take(&mut follows_code) { line.to_owned() } else { places + line };
        } else if line.starts_with("/*") && line.ends_with(';') {
            instructions.push((line.to_owned(), places.clone()));
            follows_code = true;
        }
    }
    instructions
}

#[test]
fn hoppers_attention_multiplies_by_warpgroups_alone() {
    on_sim(&[], || {
        for width in [Width::Narrow, Width::Usual] {
            for family in [Family::Attention(width, Team::Warpgroup), Family::AttentionGrad(width, Team::Warpgroup)] {
                let code = disassemble(&build(family.clone(), 90));
                let count = |name: &str| code.iter().filter(|(instruction, _)| instruction.contains(name)).count();
                assert!(
                    count("HGMMA") >= 12 && count("HMMA") == 0,
                    "{family:?}: {} and {}",
                    count("HGMMA"),
                    count("HMMA")
                );
            }
        }
    });
}

/// A thread decodes 64 weights in the one place. Its scale and its stores count too.
#[test]
fn decoding_an_experts_weight_takes_at_most_four_instructions() {
    on_sim(&[], || {
        let source = include_str!("../../src/kernels/coded.cu");
        let call =
            format!("coded.cu\", line {}", 1 + source.lines().position(|line| line.contains("run.decode(")).unwrap());
        for architecture in [80, 90] {
            let code = disassemble(&build(Family::Grouped(Tiling::Coded { scales: 1 }), architecture));
            let each = code.iter().filter(|(_, places)| places.contains(&call)).count() as f64 / 64.0;
            eprintln!("sm_{architecture}: {each} instructions a weight");
            assert!((2.0..=4.0).contains(&each), "sm_{architecture}: {each}");
        }
    });
}

#[test]
fn two_blocks_of_the_experts_kernel_fit_an_a100s_processor() {
    on_sim(&[], || {
        let log = build(Family::Grouped(Tiling::Coded { scales: 1 }), 80).log.clone();
        let before = |words: &str| log.split(words).next().unwrap().rsplit(' ').next().unwrap().parse::<u32>().unwrap();
        let launches =
            checked_kernels(80).into_iter().filter(|launch| launch.module.variant() == Some(Variant::CodedExperts));
        let (threads, dynamic) = launches.map(|launch| (launch.threads, launch.shared_bytes)).max().unwrap();
        // Each block takes 1 KiB more than it asks for.
        assert!(2 * (dynamic + before(" bytes smem") + 1024) <= 164 << 10, "{dynamic}: {log}");
        assert!(2 * threads * before(" registers").next_multiple_of(8) <= 64 << 10, "{log}");
    });
}
