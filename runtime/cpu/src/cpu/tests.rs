//! What the op suite cannot see: allocation, and sizes that are too large for the reference kernels.

mod deferred;

use std::alloc::{self, GlobalAlloc, System};
use std::cell::Cell;
use std::io::{self, Write};

use ftc_ir::DType::{Bf16, F16, F32, Index, Route, U8};
use ftc_ir::op::{self, Codebook, Dequantize, Dropout, Layout, Product, Quantized, Scheme, Term};
use ftc_ir::{Extent, Rows, Scalars, Type};

use super::*;
use ftc_reference::Array;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: alloc::Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the terms are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: alloc::Layout) {
        // SAFETY: the terms are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

type Operand = (Type, Array);

/// Indices count up, which makes the tokens one record.
fn noise(ty: Type, tokens: usize) -> Operand {
    let extent = Extent { tokens, scored: tokens };
    let (rows, numbers) = (extent.rows(ty.rows), 0..ty.elements(extent) as u32);
    let unit = |number| Dropout::mix(number) as i32 as f32 / 2f32.powi(31);
    let array = match ty.dtype {
        Index | Route => Array::from_indices(&numbers.collect::<Vec<_>>()),
        U8 => {
            Array::from_bytes(U8, rows, ty.cols, &numbers.map(|number| Dropout::mix(number) as u8).collect::<Vec<_>>())
        }
        F32 | Bf16 | F16 => Array::from_f32(ty.dtype, rows, ty.cols, &numbers.map(unit).collect::<Vec<_>>()),
    };
    (ty, array)
}

fn run(isa: Isa, op: impl Into<Op>, operands: &[Operand], tokens: usize) -> Vec<Operand> {
    run_on(&mut Cpu::new(1, isa).unwrap(), op, operands, tokens)
}

/// Also checks that the calling thread allocates nothing.
fn run_on(cpu: &mut Cpu, op: impl Into<Op>, operands: &[Operand], tokens: usize) -> Vec<Operand> {
    let (op, extent) = (op.into(), Extent { tokens, scored: tokens });
    let (types, mut arrays): (Vec<Type>, Vec<Array>) = operands.iter().cloned().unzip();
    let mut results: Vec<Operand> = op.infer(&types).unwrap().into_iter().map(|ty| noise(ty, tokens)).collect();
    let mut inputs: Vec<_> = arrays.iter_mut().map(Array::tensor).collect();
    let mut outputs = vec![];
    for (output, (_, result)) in results.iter_mut().enumerate() {
        let replaced = op.overwrites(output).inspect(|&input| *result = operands[input].1.clone());
        outputs.push(result.tensor());
        replaced.into_iter().for_each(|input| inputs[input] = outputs[output]);
    }
    let mut workspace = noise(Type::vector(U8, op.workspace(&types, extent)), 0).1;
    let scalars = Scalars { extent, ..Scalars::default() };
    let launch = Launch { op: &op, inputs: &inputs, outputs: &outputs, workspace: workspace.tensor().data, scalars };
    let before = ALLOCATIONS.get();
    // SAFETY: the tensors are aligned arrays of the op's types, and only what a result replaces is also a result.
    unsafe { cpu.run(&launch) }.unwrap();
    assert_eq!(ALLOCATIONS.get(), before, "{op} allocated");
    results
}

#[test]
fn decoding_while_packing_is_decoding_first() {
    let scheme = Scheme { codebook: Codebook::Nf4, block: 64, double: true };
    for (isa, dtype) in Isa::available().into_iter().flat_map(|isa| [(isa, F32), (isa, Bf16)]) {
        // Several rounds and blocks, in rows that are whole blocks, whole runs, and neither.
        for (rows, cols) in [(1616, 256), (208, 1632), (811, 803)] {
            let weight = Quantized::matrix(scheme, rows, cols);
            let parts = Vec::from_iter(weight.parts().map(|(_, ty)| noise(ty, 0)));
            let decoded = run(isa, Dequantize { weight, dtype }, &parts, 0);
            for (layout, depth) in [(Layout::Nt, cols), (Layout::Nn, rows)] {
                let x = [noise(Type::new(dtype, Rows::Tokens, depth), 3)];
                let term = Term { quantized: Some(weight), ..Term::plain(layout) };
                let fused =
                    run(isa, Product { terms: vec![term], ..Product::plain(layout) }, &[&x[..], &parts].concat(), 3);
                let apart = run(isa, Product::plain(layout), &[&x[..], &decoded].concat(), 3);
                assert!(fused == apart, "{isa}: {layout:?} of {dtype}[{rows}, {cols}]");
            }
        }
    }
}

/// Taking more than there is panics.
#[test]
fn the_largest_blocks_fit_the_scratch_memory() {
    for (isa, dtype) in [Isa::best(), Isa::EmulatedAvx512, Isa::EmulatedAvx512Bf16].into_iter().zip([Bf16, F32, Bf16]) {
        let depth = if isa == Isa::EmulatedAvx512Bf16 { 768 } else { 384 };
        let [dy, x] = [640, 192].map(|cols| noise(Type::new(dtype, Rows::Tokens, cols), depth));
        let [(_, dw)] = &run(isa, Product::plain(Layout::Tn), &[dy, x], depth)[..] else { panic!("one result") };
        assert!(dw.to_f32().iter().all(|x| x.is_finite()));

        let head_size = op::Attention::MAX_HEAD_SIZE;
        let op = op::Attention {
            sinks: false,
            gaps: false,
            heads: 4,
            kv_heads: 1,
            head_size,
            scale: 0.1.into(),
            cap: None,
            window: None,
            dropout: None,
        };
        let types = [(dtype, 4 * head_size), (dtype, head_size), (dtype, head_size), (Index, 1)];
        let operands = types.map(|(dtype, cols)| noise(Type::new(dtype, Rows::Tokens, cols), 96));
        let results = run(isa, op, &operands, 96);
        let gradients = run(isa, op::AttentionGrad(op), &[&operands[..1], &results, &operands].concat(), 96);
        assert!(gradients.iter().flat_map(|(_, gradient)| gradient.to_f32()).all(f32::is_finite));
    }
}

/// The op suite's results are too small for a block to be several tasks.
#[test]
fn tasks_that_share_panels_give_the_bits_of_one_thread() {
    let (tokens, depth, cols) = (700, 40, 400);
    let [x, y] = [depth, cols].map(|cols| noise(Type::new(Bf16, Rows::Tokens, cols), tokens));
    let few = |cols| noise(Type::new(Bf16, Rows::Tokens, cols), depth);
    let sum = Product { start: op::Start::Sum, wide: true, ..Product::plain(Layout::Tn) };
    let cases = [
        (Product::plain(Layout::Nt), vec![x, noise(Type::matrix(Bf16, cols, depth), 0)], tokens),
        (Product::plain(Layout::Nn), vec![y, noise(Type::matrix(Bf16, cols, 200), 0)], tokens),
        (sum, vec![noise(Type::matrix(F32, tokens, cols), 0), few(tokens), few(cols)], depth),
    ];
    for isa in Isa::available().into_iter().filter(|isa| !isa.to_string().starts_with("emulated")) {
        for (product, operands, tokens) in &cases {
            let alone = run(isa, product.clone(), operands, *tokens);
            for threads in [2, 3, 7] {
                let together = run_on(&mut Cpu::new(threads, isa).unwrap(), product.clone(), operands, *tokens);
                assert!(together == alone, "{product} on {threads} threads at {isa}");
            }
        }
    }
}

#[test]
fn a_row_has_the_same_bits_among_few_rows_as_among_many() {
    let (many, cols) = (70, 203);
    for (isa, dtype) in Isa::available().into_iter().flat_map(|isa| [(isa, F32), (isa, Bf16)]) {
        let operands = |tokens| {
            let term = |depth| [Type::new(dtype, Rows::Tokens, depth), Type::matrix(dtype, cols, depth)];
            let types = [&[Type::new(dtype, Rows::Tokens, cols), Type::vector(dtype, cols)][..], &term(803), &term(16)];
            Vec::from_iter(types.concat().into_iter().map(|ty| noise(ty, tokens)))
        };
        let terms = vec![Term::plain(Layout::Nt); 2];
        let product = Product { start: op::Start::Addend, bias: true, terms, ..Product::plain(Layout::Nt) };
        let all = run(isa, product.clone(), &operands(many), many);
        for few in [1, 17, 64] {
            let some = run_on(&mut Cpu::new(3, isa).unwrap(), product.clone(), &operands(few), few);
            assert!(all[0].1.bytes().starts_with(some[0].1.bytes()), "{few} rows of {dtype} at {isa}");
        }
    }
}

#[test]
fn long_sums_keep_their_precision() {
    let x = noise(Type::vector(F32, 1 << 23), 0);
    let wanted: f64 = x.1.to_f32().iter().map(|&x| f64::from(x).powi(2)).sum();
    let operands = [(Type::vector(F32, 2), Array::from_f32(F32, 1, 2, &[0.0; 2])), x];

    let hidden = (Type::new(F32, Rows::Scored, 1), Array::from_f32(F32, 1, 1, &[1.0]));
    let head = [hidden, noise(Type::matrix(F32, 1 << 17, 1), 1), noise(Type::new(Index, Rows::Scored, 1), 1)];
    let lse = head[1].1.to_f32().iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();

    let error = |found: &Operand, wanted: f64| (f64::from(found.1.to_f32()[0]) / wanted - 1.0).abs();
    for isa in Isa::available() {
        assert!(error(&run(isa, op::SquareSum, &operands, 0)[0], wanted) < 1e-7, "{isa}");
        assert!(error(&run(isa, HeadLogProbs { chunk: 1, bias: false, cap: None }, &head, 1)[1], lse) < 1e-7, "{isa}");
    }
}

#[test]
fn instruction_sets_are_named_and_those_that_this_cpu_lacks_are_reported() {
    let available = Isa::available();
    assert_eq!(available.last(), Some(&Isa::best()));
    assert!(available.iter().all(|isa| isa.to_string().parse() == Ok(*isa)));
    assert!("mmx".parse::<Isa>().unwrap_err().contains("portable"));
    for isa in [Isa::Portable, Isa::Avx2, Isa::Avx512, Isa::Avx512Bf16] {
        assert_eq!(Cpu::new(1, isa).is_ok(), available.contains(&isa));
        if !available.contains(&isa) {
            // The harness would hide `eprintln!` in a test that passes.
            writeln!(io::stderr(), "NOT TESTED: the {isa} kernels, whose instructions this CPU lacks").unwrap();
        }
    }
    assert!(Cpu::new(0, Isa::Portable).is_err());
}
