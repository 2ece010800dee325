//! Every module compiles for every architecture, with no warning, and keeps its values in registers.

use ftc_cuda::kernels::{Family, Float, Module};
use ftc_cuda::{Compiler, checked_kernels};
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
        let modules =
            [Module::all(architecture), printed.map(|(family, float)| Module { family, float }).into()].concat();
        let cubins = Compiler::new(13, cache()).unwrap().build_all(&modules, architecture).unwrap();
        let mut spilling = Vec::new();
        for (module, cubin) in modules.iter().zip(cubins) {
            let (log, count) = (&cubin.log, |text: &str| cubin.log.matches(text).count());
            let kernels = count("Compiling entry function");
            assert!(kernels > 0 && !cubin.code.is_empty(), "{module} has no kernel:\n{log}");
            assert_eq!(count("warning") + count("serialized"), 0, "{module}:\n{log}");
            assert_eq!(count("bytes stack frame"), kernels, "{module} has a function that is not inlined:\n{log}");
            let in_registers = count(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads");
            spilling.extend((in_registers < kernels).then(|| format!("{module} uses local memory:\n{log}")));
        }
        assert!(spilling.is_empty(), "{}", spilling.join("\n"));
    });
}

#[test]
fn the_doctor_launches_every_entry() {
    on_sim(&[], || {
        let (modules, checked) = (Module::all(90), checked_kernels(90));
        let cubins = Compiler::new(13, cache()).unwrap().build_all(&modules, 90).unwrap();
        let mut missing = Vec::new();
        for (module, cubin) in modules.iter().zip(cubins) {
            let entries =
                cubin.log.split("Compiling entry function '").skip(1).filter_map(|rest| rest.split('\'').next());
            let is_launched =
                |entry: &&str| checked.iter().any(|known| known.module == *module && known.entry == *entry);
            missing.extend(entries.filter(|entry| !is_launched(entry)).map(|entry| format!("{entry} of {module}")));
        }
        assert!(missing.is_empty(), "{missing:?}");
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
