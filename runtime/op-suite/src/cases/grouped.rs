//! Grouped products.

use ftc_ir::op::Layout::{Nn, Nt, Tn};
use ftc_ir::op::{Dropout, Layout, MatMul, Product, Quantized, Scheme, Start, Term};
use ftc_ir::{DType, Type};

use super::experts::Routing;
use super::matmul::SCHEMES;
use crate::case::{Case, share_of};
use crate::scope::{Scope, Sizes};

/// `(tokens, experts, k, outputs, inputs)`. A GPU has a kernel of its own for 4-bit layers in multiples of 64.
const LAYERS: Sizes<(usize, usize, usize, usize, usize)> = Sizes {
    quick: &[(71, 5, 2, 72, 168), (9, 3, 2, 8, 328), (37, 2, 1, 192, 192), (11, 2, 1, 64, 128)],
    more: &[
        (0, 3, 2, 5, 7),
        (1, 1, 1, 1, 1),
        (5, 4, 2, 3, 5),
        (21, 2, 2, 33, 17),
        (13, 70, 3, 8, 24),
        (19, 3, 1, 96, 192),
        (150, 4, 2, 131, 65),
        (3, 2, 1, 64, 64),
        (141, 2, 2, 320, 128),
    ],
};

/// `(outputs, inputs, scheme, dropout)`.
type Layer = (usize, usize, Option<Scheme>, bool);

fn case(dtype: DType, routing: &Routing, layout: Layout, products: &[(Start, &[Layer])]) -> Case {
    let (mut operands, mut op) = (routing.router_top_k.sequel(), MatMul { products: vec![] });
    let (tokens, experts) = (operands.scalars.extent.tokens, routing.router_top_k.types[0].cols);
    let types = |&(outputs, inputs, ..): &Layer| {
        let (x, y, stack) =
            (routing.rows(dtype, inputs), routing.rows(dtype, outputs), Type::matrix(dtype, experts * outputs, inputs));
        match layout {
            Nt => [x, stack, y],
            Nn => [y, stack, x],
            Tn => [y, x, stack],
        }
    };
    for &(start, layers) in products {
        let (wide, [.., result]) = (start == Start::Sum, types(&layers[0]));
        operands = routing
            .spans(operands.unit_if(start != Start::Zero, if wide { result.with_dtype(DType::F32) } else { result }));
        let mut terms = vec![];
        for layer @ &(rows, cols, scheme, dropped) in layers {
            let ([lhs, rhs, _], dropout) = (types(layer), dropped.then_some(Dropout { rate: 0.25.into(), site: 1 }));
            let quantized = scheme.map(|scheme| Quantized { scheme, matrices: experts, rows, cols });
            let deviation = share_of(if layout == Tn { tokens } else { lhs.cols });
            operands = match quantized {
                Some(weight) => operands.named(lhs, 0).quantized(weight, deviation),
                None => operands.named(lhs, 0).spread(rhs, deviation),
            };
            if dropped {
                operands = operands.result_of(&routing.keys(), 0);
            }
            terms.push(Term { quantized, dropout, ..Term::plain(layout) });
        }
        op.products.push(Product { start, bias: false, grouped: true, scale: 0.6.into(), terms, wide });
    }
    operands.to(op)
}

pub fn products(dtype: DType, scope: Scope) -> Vec<Case> {
    let mut cases = vec![];
    for (turn, (tokens, experts, k, outputs, inputs)) in LAYERS.of(scope).enumerate() {
        let routing = Routing::new(tokens, experts, k);
        let mut add = |layout, products: &[(Start, &[Layer])]| cases.push(case(dtype, &routing, layout, products));
        let (plain, dropped) = ((outputs, inputs, None, false), (outputs, inputs, None, true));
        let coded = [SCHEMES[0], SCHEMES[1 + (turn + 2) % (SCHEMES.len() - 1)]]
            .map(|scheme| (outputs, inputs, Some(scheme), false));
        // A gate and an up layer with adapters; their input's gradient; their weights' gradients.
        add(Nt, &[(Start::Zero, &[coded[0], (outputs, 4, None, false)]), (Start::Addend, &[dropped])]);
        add(Nn, &[(Start::Zero, &[coded[1], (4, inputs, None, true)])]);
        add(Tn, &[(Start::Sum, &[dropped]), (Start::Zero, &[plain])]);
        if tokens < 20 && experts < 5 {
            add(Nn, &[(Start::Addend, &[plain, coded[0], dropped, plain, coded[1]])]);
        }
    }
    cases
}

/// A span that ends beyond the rows of the operand after it.
pub fn past_the_rows(case: &Case, spans: usize) -> (usize, usize) {
    (case.inputs[spans + 1].rows() + 1, 1)
}
