//! A GPU plan's work by kernel, and the least time that it can take.

use std::fmt::Write;

use ftc_cuda::{KernelWork, Peaks};
use ftc_ir::plan::Device;
use ftc_ir::units::count;
use ftc_ir::{Diagnostic, Result, Verified};

const KINDS: [&str; 3] = ["matrix products", "attention", "all else"];

fn kind(kernel: &KernelWork) -> &'static str {
    match &kernel.name {
        name if ["cublaslt", "gemm", "grouped", "adapter_grad"].iter().any(|kind| name.starts_with(kind)) => KINDS[0],
        name if name.starts_with("attention") => KINDS[1],
        _ => KINDS[2],
    }
}

fn total<'a>(name: &str, kernels: impl IntoIterator<Item = &'a KernelWork>) -> KernelWork {
    kernels.into_iter().fold(KernelWork { name: name.to_owned(), ..KernelWork::default() }, |sum, kernel| KernelWork {
        launches: sum.launches + kernel.launches,
        flops: sum.flops + kernel.flops,
        bytes: sum.bytes + kernel.bytes,
        seconds: sum.seconds + kernel.seconds,
        ..sum
    })
}

/// A table of each GPU kernel's launches, arithmetic and memory traffic in a step of full passes, with the bound
/// on its time that the card's data sheet gives. It is counted, not measured, and needs no GPU.
pub fn kernel_table(plan: &Verified) -> Result<String> {
    let Device::Cuda { card } = &plan.target.device else {
        return Err(Diagnostic::new("kernels are counted only in a plan for a GPU", "compile it with `--device H100`"));
    };
    let (listed, flops, bytes, is_hopper) = ftc_compiler::peaks(card, plan.target.budget, plan.model.precision);
    let kernels = ftc_cuda::count(plan, Peaks { flops, bytes, architecture: if is_hopper { 90 } else { 80 } });
    let (all, tokens) = (total("step", &kernels), plan.programs.train.capacity.tokens * plan.training.accumulate);
    let kinds = KINDS.map(|name| total(name, kernels.iter().filter(|kernel| kind(kernel) == name)));

    let mut text = format!(
        "One rank's step of {} tokens, at the peaks of the {listed}: {:.0} TFLOP/s and {:.0} GB/s.\n\n",
        count(tokens),
        flops / 1e12,
        bytes / 1e9
    );
    _ = writeln!(text, "{:<30}{:>9}{:>10}{:>10}{:>10}{:>8}", "kernel", "launches", "TFLOP", "GB", "bound, ms", "share");
    for section in [&kernels[..], &kinds, std::slice::from_ref(&all)] {
        for KernelWork { name, launches, flops, bytes, seconds } in section {
            let (flops, bytes, share) = (flops / 1e12, bytes / 1e9, 100.0 * seconds / all.seconds);
            _ = writeln!(text, "{name:<30}{launches:>9}{flops:>10.2}{bytes:>10.2}{:>10.2}{share:>7.1}%", seconds * 1e3);
        }
        text.push('\n');
    }
    let rate = count((tokens as f64 / all.seconds) as usize);
    Ok(text
        + &format!("The roofline bound is {rate} tokens/s for each rank, with no time for launches or transfers.\n"))
}
