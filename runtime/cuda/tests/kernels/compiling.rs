//! Every module compiles for every architecture, with no warning, and keeps its values in registers.

use ftc_cuda::Compiler;
use ftc_cuda::kernels::Module;
use ftc_sim_harness::on_sim;

use crate::runner::cache;

fn compiles_cleanly(architecture: u32) {
    on_sim(&[], || {
        let modules = Module::all();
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
