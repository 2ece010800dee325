//! What the products of a real model's size become, which is far too large to run here.

use ftc_cuda::kernels::{self, Base, Shape, Step, Variant, Variants};
use ftc_ir::op::Layout::{Nn, Nt, Tn};
use ftc_ir::op::{AdapterGrad, Layout, MatMul, Op, Product, Start, Term};
use ftc_ir::{DType, Extent, Type};
use ftc_op_suite::case::per_token;

const WIDTH: usize = 4096;
const RANK: usize = 16;

const fn activation(cols: usize) -> Type {
    per_token(DType::Bf16, cols)
}

const fn weight(rows: usize, cols: usize) -> Type {
    Type::matrix(DType::Bf16, rows, cols)
}

/// Three siblings, such as Q, K and V.
fn lower(product: Product, operands: &[Type]) -> Vec<Step> {
    let (op, inputs) = (Op::from(MatMul { products: vec![product; 3] }), operands.repeat(3));
    steps(&op, &inputs, 4096, &Variants::new())
}

fn steps(op: &Op, inputs: &[Type], tokens: usize, variants: &Variants) -> Vec<Step> {
    let [inputs, outputs] = Shape::all(op, [inputs, &op.infer(inputs).unwrap()], false);
    kernels::lower(op, &inputs, &outputs, Extent { tokens, scored: 0 }, 0, variants)
}

fn names(steps: &[Step]) -> Vec<&str> {
    steps.iter().map(Step::name).collect()
}

#[test]
fn one_launch_writes_the_adapters_part_and_the_library_adds_to_it() {
    let product = Product { start: Start::Addend, terms: vec![Term::plain(Nt); 2], ..Product::plain(Nt) };
    let (x, down) = (activation(WIDTH), activation(RANK));
    let steps = lower(product, &[x, x, weight(WIDTH, WIDTH), down, weight(WIDTH, RANK)]);
    assert_eq!(names(&steps), ["gemm_square", "cublaslt", "cublaslt", "cublaslt"]);
    for (output, step) in steps[1..].iter().enumerate() {
        assert!(matches!(step, Step::Library(gemm) if gemm.addend == Some(Base::Output(output).into())));
    }
}

#[test]
fn an_adapters_skinny_products_have_blocks_for_every_processor() {
    let products: [(Layout, [Type; 2]); 4] = [
        (Nt, [activation(WIDTH), weight(RANK, WIDTH)]),
        (Nn, [activation(WIDTH), weight(WIDTH, RANK)]),
        (Tn, [activation(WIDTH), activation(RANK)]),
        (Tn, [activation(RANK), activation(WIDTH)]),
    ];
    for (layout, operands) in products {
        let steps = lower(Product::plain(layout), &operands);
        assert_eq!(names(&steps), ["gemm_skinny", "gemm_finish"]);
        let blocks: u32 = steps[0].launches()[0].grid.iter().product();
        assert!(blocks / 3 >= 3 * 132, "{layout:?} has {blocks} blocks");
    }
}

#[test]
fn the_gradients_of_siblings_take_two_launches_for_as_many_rows_as_the_scratch_memory_holds() {
    let own = [Type::matrix(DType::F32, 14336, RANK), activation(14336), activation(RANK), weight(14336, RANK)];
    let (op, fast) = (AdapterGrad { scales: vec![2.0.into(); 2] }.into(), Variant::ALL.into());
    let [short, long] = [4096, 32768].map(|tokens| steps(&op, &own.repeat(2), tokens, &fast));
    assert_eq!(names(&short), ["adapter_grad", "gemm_finish"]);
    assert_eq!(names(&long), ["adapter_grad", "gemm_finish"].repeat(5));
    assert!(short[0].launches()[0].grid.iter().product::<u32>() >= 132);
}
