//! The back ends under test.

use ftc_cpu::{BadIndex, Cpu, Isa};
use ftc_op_suite::case::Case;
use ftc_op_suite::{BackEnd, Runner};
use ftc_reference::{self as reference, Array};

use crate::stage::Stage;

pub fn with_back_ends(_cases: &[Case], check: impl FnOnce(Vec<BackEnd>)) {
    let tuned = Isa::available().into_iter().map(|isa| {
        let cpu = |threads| Kernels::Tuned(Box::new(Cpu::new(threads, isa).expect("an available ISA")));
        let runners = (1..=3).map(|threads| Box::new(cpu(threads)) as Box<dyn Runner>).collect();
        BackEnd { name: format!("{isa:?}"), runners }
    });
    // The reference is found too: by its own unrounded results, which tests how it loads and stores.
    let reference = BackEnd { name: "reference".to_owned(), runners: vec![Box::new(Kernels::Reference)] };
    check([reference].into_iter().chain(tuned).collect());
}

enum Kernels {
    Reference,
    Tuned(Box<Cpu>),
}

impl Runner for Kernels {
    fn suits(&self, case: &Case) -> bool {
        matches!(self, Self::Reference) || !case.op.is_for_gpus()
    }

    fn run(&mut self, case: &Case) -> Result<Vec<Array>, BadIndex> {
        let stage = Stage::new(case);
        let mut arena = stage.image();
        // SAFETY: the arena is an aligned copy of the stage's image, borrowed exclusively.
        let outcome = stage.launch(arena.tensor().data, |launch| unsafe {
            match self {
                Self::Reference => reference::run(launch),
                Self::Tuned(cpu) => cpu.run(launch),
            }
        });
        assert_eq!(stage.stray_write(&arena), None, "{case} wrote outside its results");
        outcome.map(|()| stage.results(&arena))
    }
}
