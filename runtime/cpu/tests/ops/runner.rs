//! The back ends under test.

use ftc_cpu::reference::{self, Array};
use ftc_cpu::{BadIndex, Cpu, Level};

use crate::case::Case;
use crate::stage::Stage;

pub trait Runner {
    /// Runs the stage's op and leaves the outcome in `arena`, which starts as the stage's image.
    ///
    /// A device would copy the arena over, launch at its own address for it, and copy it back.
    fn run(&mut self, stage: &Stage, arena: &mut Array) -> Result<(), BadIndex>;
}

pub struct BackEnd {
    pub name: String,
    /// Set-ups that must agree bit for bit. Each serves many cases, so stale scratch memory shows.
    pub runners: Vec<Box<dyn Runner>>,
}

pub fn back_ends() -> Vec<BackEnd> {
    let tuned = Level::available().into_iter().map(|level| {
        let cpu = |threads| Box::new(Cpu::new(threads, level).expect("an available level")) as Box<dyn Runner>;
        BackEnd { name: format!("{level:?}"), runners: (1..=3).map(cpu).collect() }
    });
    // The reference is judged too: by its own unrounded results, which tests how it loads and stores.
    [BackEnd { name: "reference".to_owned(), runners: vec![Box::new(Reference)] }].into_iter().chain(tuned).collect()
}

impl BackEnd {
    /// The outcome on the first set-up.
    pub fn run(&mut self, case: &Case) -> Result<Vec<Array>, BadIndex> {
        self.run_on(0, case)
    }

    pub fn run_on(&mut self, setup: usize, case: &Case) -> Result<Vec<Array>, BadIndex> {
        let stage = Stage::new(case);
        let mut arena = stage.image();
        let outcome = self.runners[setup].run(&stage, &mut arena);
        assert_eq!(stage.stray_write(&arena), None, "{}: {case} wrote outside its results", self.name);
        outcome.map(|()| stage.results(&arena))
    }
}

struct Reference;

impl Runner for Reference {
    fn run(&mut self, stage: &Stage, arena: &mut Array) -> Result<(), BadIndex> {
        // SAFETY: the arena is an aligned copy of the stage's image, borrowed exclusively.
        stage.launch(arena.tensor().data, |launch| unsafe { reference::run(launch) })
    }
}

impl Runner for Cpu {
    fn run(&mut self, stage: &Stage, arena: &mut Array) -> Result<(), BadIndex> {
        // SAFETY: the arena is an aligned copy of the stage's image, borrowed exclusively.
        stage.launch(arena.tensor().data, |launch| unsafe { Cpu::run(self, launch) })
    }
}
