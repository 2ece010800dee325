//! Every module compiles for every architecture, with no warning, and keeps its values in registers.

use ftc_cuda::Compiler;
use ftc_cuda::kernels::{Family, Float, Module};
use ftc_ir::formula::activations::SILU;
use ftc_ir::formula::optimizer::Optimizer;
use ftc_ir::op::Ranking;
use ftc_op_suite::cases::ranking;
use ftc_sim_harness::on_sim;

use crate::runner::cache;

fn compiles_cleanly(architecture: u32) {
    on_sim(&[], || {
        let [_, Ranking::Pair(pair), ..] = ranking::objectives() else { panic!("the second objective is of a pair") };
        let adamw = Optimizer::AdamW { betas: [0.9.into(), 0.999.into()], eps: 1e-8.into(), weight_decay: 0.1.into() };
        let printed = [
            (Family::Map(SILU.gated().gradient(&[0, 1]).formula), Float::Bf16),
            (Family::PairLoss(pair), Float::F32),
            (Family::Update(adamw), Float::Bf16),
        ];
        let modules = [Module::all(), printed.map(|(family, float)| Module { family, float }).into()].concat();
        let cubins = Compiler::new(13, cache()).unwrap().build_all(&modules, architecture).unwrap();
        for (module, cubin) in modules.iter().zip(cubins) {
            let (log, count) = (&cubin.log, |text: &str| cubin.log.matches(text).count());
            let kernels = count("Compiling entry function");
            assert!(kernels > 0 && !cubin.code.is_empty(), "{module} has no kernel:\n{log}");
            assert_eq!(count("warning"), 0, "{module}:\n{log}");
            assert_eq!(count("bytes stack frame"), kernels, "{module} has a function that is not inlined:\n{log}");
            let in_registers = count(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads");
            assert_eq!(in_registers, kernels, "{module} uses local memory:\n{log}");
        }
    });
}

macro_rules! architectures {
    ($($name:ident: $architecture:literal),*) => {
        $(#[test]
        fn $name() {
            compiles_cleanly($architecture);
        })*
    };
}

architectures!(sm_80: 80, sm_89: 89, sm_90: 90, sm_100: 100, sm_120: 120);
