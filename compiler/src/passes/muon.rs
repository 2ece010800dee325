//! Muon: a matrix's step is its momentum with every singular value brought near 1, as in `torch.optim.Muon`.

use ftc_ir::formula::Formula;
use ftc_ir::graph::{External, Form, Graph, Note, Value};
use ftc_ir::op::{Accumulate, Cast, Layout, Map, Product, Start, Zero};
use ftc_ir::{DType, Extent, Type};

use super::BlockGraph;

/// The Newton-Schulz iteration is `X ← a·X + (b·A + c·A²)·X`, for `A = X·Xᵀ`.
const COEFFICIENTS: [f64; 3] = [3.4445, -4.7750, 2.0315];
const ITERATIONS: usize = 5;
const LEAST_NORM: f64 = 1e-7;
/// The root mean square that a step is given, which is about AdamW's, so that one rate suits both.
const STEP_SIZE: f64 = 0.2;

pub(crate) const DIRECTION: External = External::Named("direction");

/// What the iteration runs in. f16 lacks the range for a gradient's square.
pub(crate) const fn dtype(compute: DType) -> DType {
    if matches!(compute, DType::F32) { DType::F32 } else { DType::Bf16 }
}

/// Adds the step for one matrix's direction to the matrix's gradient.
pub(crate) fn orthogonalize(ty: Type) -> BlockGraph {
    let (mut graph, [a, b, c], rows) = (Graph::default(), COEFFICIENTS, Extent::default().rows(ty.rows));
    let direction = graph.input(DIRECTION, ty, Note::named("direction"));
    // `X` is `factor · x`, so that each line of the iteration is one product with an addend.
    let (mut x, mut factor) = (normalized(&mut graph, direction), 1.0);
    let mut product = |name, layout, scale: f64, operands: &[Value]| {
        let start = if operands.len() == 3 { Start::Addend } else { Start::Zero };
        graph.emit(name, Product { start, scale: (scale as f32).into(), ..Product::plain(layout) }, operands)
    };
    let is_wide = rows <= ty.cols;
    for _ in 0..ITERATIONS {
        let gram = product("gram", if is_wide { Layout::Nt } else { Layout::Tn }, factor * factor, &[x, x]);
        let mix = product("mix", Layout::Nn, c / b, &[gram, gram, gram]);
        x = product("x", Layout::Nn, b / a, &if is_wide { [x, mix, x] } else { [x, x, mix] });
        factor *= a;
    }
    let step = graph.emit("step", Map::scale(factor * STEP_SIZE * (rows.max(ty.cols) as f64).sqrt()), &[x]);
    let root = External::Parameter(0, Form::Gradient);
    let sum = graph.input(root, ty.with_dtype(DType::F32), Note::named("steps"));
    let roots = vec![(root, graph.emit("steps", Accumulate, &[sum, step]))];
    BlockGraph { graph, roots }
}

/// `x` over its Frobenius norm. Products with ones add up the columns' sums, and make a row of the total.
fn normalized(graph: &mut Graph, x: Value) -> Value {
    let zeros = graph.emit("zeros", Zero(Type::vector(DType::F32, x.ty.cols)), &[]);
    let ones = graph.emit("ones", Formula::new("ones", |[zero]| [1.0 + zero]), &[zeros]);
    let squares = graph.emit("squares", Formula::new("square", |[x]| [x.square()]), &[x]);
    let sums = graph.emit("sums", Accumulate, &[zeros, squares]);
    let total = graph.emit("total", Product::plain(Layout::Nt), &[sums, ones]);
    let total = graph.emit("total", Product::plain(Layout::Nn), &[total, ones]);
    let norm = graph.emit("norm", Formula::new("norm", |[total]| [-(-total.sqrt()).at_most(-LEAST_NORM)]), &[total]);
    let norm = if norm.ty.dtype == x.ty.dtype { norm } else { graph.emit("norm", Cast(x.ty.dtype), &[norm]) };
    graph.emit("x", Formula::new("divide", |[x, norm]| [x / norm]), &[x, norm])
}
