//! An update that is deferred is bit-identical to one that is not, whatever comes between.

use super::*;
use crate::Tensor;

const WIDTH: usize = 64;
const ROWS: usize = 300;
/// Two matrices, and a few elements that end on no whole vector.
const LEN: usize = 2 * ROWS * WIDTH + 7;
const TOKENS: usize = 150;

/// A group's masters, gradient, moments and working copy, which holds an embedding and then a weight.
struct Model {
    cpu: Cpu,
    state: [Array; 5],
}

impl Model {
    fn new(threads: usize, isa: Isa) -> Self {
        let mut state = [F32, F32, F32, F32, Bf16].map(|dtype| noise(Type::vector(dtype, LEN), 0).1);
        state[3] = Array::from_f32(F32, 1, LEN, &Vec::from_iter(state[3].to_f32().into_iter().map(f32::abs)));
        Self { cpu: Cpu::new(threads, isa).unwrap(), state }
    }

    fn matrix(&mut self, which: usize) -> Tensor {
        let working = self.state[4].tensor();
        Tensor {
            data: working.data.wrapping_add(which * ROWS * WIDTH * Bf16.size()),
            rows: ROWS,
            cols: WIDTH,
            ..working
        }
    }

    fn launch(&mut self, op: impl Into<Op>, inputs: &[Tensor], outputs: &[Tensor], defer: bool) {
        let extent = Extent { tokens: TOKENS, scored: TOKENS };
        let scalars = Scalars { extent, step: 3, learning_rate: 0.1, gradient_scale: 0.5, ..Scalars::default() };
        let (op, before) = (op.into(), ALLOCATIONS.get());
        let launch = Launch { op: &op, inputs, outputs, workspace: std::ptr::null_mut(), scalars };
        // SAFETY: the tensors are aligned arrays of the op's types, and the state is read only between launches, which
        // is when no update is being made.
        unsafe {
            match op {
                Op::Update(update) if defer => self.cpu.defer(update, &launch),
                _ => self.cpu.run(&launch).unwrap(),
            }
        }
        assert_eq!(ALLOCATIONS.get(), before, "{op} allocated");
    }

    fn update(&mut self, defer: bool) {
        let [beta1, beta2, eps, weight_decay] = [0.9, 0.99, 1e-8, 0.1].map(Into::into);
        let optimizer = ftc_ir::formula::optimizer::Optimizer::AdamW { betas: [beta1, beta2], eps, weight_decay };
        let state = self.state.each_mut().map(Array::tensor);
        self.launch(
            op::Update { optimizer, decay_end: LEN / 3, working: Some(Bf16), moments: op::MomentFormat::F32 },
            &state[..4],
            &state,
            defer,
        );
    }

    fn embed(&mut self) -> Array {
        let mut ids = Array::from_indices(&Vec::from_iter((0..TOKENS as u32).map(|token| token * token % 97 * 3)));
        let (table, mut hidden) = (self.matrix(0), noise(Type::new(Bf16, Rows::Tokens, WIDTH), TOKENS).1);
        self.launch(op::Embed { first: 0, padding: None }, &[table, ids.tensor()], &[hidden.tensor()], false);
        hidden
    }

    fn multiply(&mut self, mut hidden: Array) -> Array {
        let (weight, mut result) = (self.matrix(1), noise(Type::new(Bf16, Rows::Tokens, ROWS), TOKENS).1);
        self.launch(Product::plain(Layout::Nt), &[hidden.tensor(), weight], &[result.tensor()], false);
        result
    }

    /// The elements whose gradient has yet to be spent.
    fn waiting(&self) -> usize {
        self.state[1].to_f32().into_iter().filter(|gradient| *gradient != 0.0).count()
    }
}

#[test]
fn an_update_that_is_deferred_gives_the_same_bits() {
    for (isa, threads) in Isa::available().into_iter().flat_map(|isa| [(isa, 1), (isa, 3)]) {
        let [prompt, late] = [false, true].map(|defer| {
            let mut model = Model::new(threads, isa);
            model.update(defer);
            let hidden = model.embed();
            let result = model.multiply(hidden.clone());
            model.update(defer);
            model.update(defer);
            model.cpu.flush(0..usize::MAX);
            (hidden, result, model.state)
        });
        assert!(prompt == late, "{threads} threads at {isa}");
    }
}

#[test]
fn a_lookup_flushes_only_its_rows_and_a_product_makes_more_than_it_reads() {
    for isa in Isa::available() {
        let mut model = Model::new(2, isa);
        let all = model.waiting();
        model.update(true);
        assert_eq!(model.waiting(), all);

        let hidden = model.embed();
        let after_lookup = model.waiting();
        assert!((all - 97 * WIDTH..all).contains(&after_lookup), "{isa}");

        model.multiply(hidden);
        assert!(model.waiting() < after_lookup - ROWS * WIDTH - 1000, "{isa}");
        model.cpu.flush(0..usize::MAX);
        assert_eq!(model.waiting(), 0);
    }
}
