//! Evaluates block graphs on the reference kernels, so that tests can compare a graph before and after a pass.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use ftc_ir::graph::{External, Form, Source, Value};
use ftc_ir::op::{Dequantize, Dropout};
use ftc_ir::plan::Port;
use ftc_ir::{DType, Extent, Scalars, Type};
use ftc_reference::{Array, evaluate};

use super::BlockGraph;
use super::lower::Treatment;

const EXTENT: Extent = Extent { tokens: 7, scored: 4 };

/// Gives every input a value that depends only on which input it is.
#[derive(Default)]
pub(super) struct Inputs<'a> {
    pub treatments: &'a [Treatment],
    /// Moves one input by this multiple of [`direction`].
    pub nudge: Option<(External, f32)>,
}

/// Numbers in `[-1, 1)` that bf16 holds exactly.
fn noise(key: impl Hash, len: usize) -> impl Iterator<Item = f32> {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    let seed = hasher.finish() as u32;
    (0..len as u32).map(move |at| f32::from(Dropout::mix(seed.wrapping_add(at)) as i8) / 128.0)
}

pub(super) fn direction(len: usize) -> impl Iterator<Item = f32> {
    noise("direction", len)
}

impl Inputs<'_> {
    pub fn array(&self, input: External, ty: Type) -> Array {
        let (rows, len) = (EXTENT.rows(ty.rows), ty.elements(EXTENT));
        let key = match input {
            // Not 0 or 1: as in PyTorch, the row of a padding token takes no gradient.
            External::Port(Port::Ids) => return Array::from_indices(&[3, 2, 4, 2, 5, 7, 6]),
            External::Port(Port::Positions) => return Array::from_indices(&[0, 1, 2, 3, 0, 1, 2]),
            External::Port(Port::Draws) => return Array::from_f32(DType::F32, rows, ty.cols, &vec![0.0; len]),
            External::Port(Port::DropoutKeys) => return Array::from_indices(&[11, 22, 33, 44, 55, 66, 77]),
            External::Port(Port::ScoredRows) => return Array::from_indices(&[0, 2, 4, 5]),
            External::Port(Port::Targets) => return Array::from_indices(&[1, 1, 2, 6]),
            External::Parameter(number, Form::Abstract)
                if let Treatment::Quantized(weight) = self.treatments[number] =>
            {
                let part = |(part, ty)| (self.array(External::Parameter(number, Form::Part(part)), ty), ty);
                let (arrays, types): (Vec<_>, Vec<_>) = weight.parts().map(part).unzip();
                let decode = Dequantize { weight, dtype: DType::F32 }.into();
                return evaluate(&decode, &types, &Vec::from_iter(&arrays), Scalars::default()).remove(0);
            }
            External::Parameter(number, Form::Abstract | Form::Master) => External::Parameter(number, Form::Dense),
            other => other,
        };
        if ty.dtype == DType::Route {
            return Array::from_routes(1, 2, &[0, EXTENT.tokens as u32]);
        }
        if ty.dtype == DType::U8 {
            return Array::from_bytes(
                ty.dtype,
                rows,
                ty.cols,
                &Vec::from_iter(noise(key, len).map(|x| (x * 128.0) as i8 as u8)),
            );
        }
        let step = self.nudge.filter(|(nudged, _)| *nudged == key).map_or(0.0, |(_, step)| step);
        let values: Vec<f32> =
            noise(key, len).zip(direction(len)).map(|(x, towards)| 0.5 * x + step * towards).collect();
        Array::from_f32(ty.dtype, rows, ty.cols, &values)
    }

    /// The value of each root.
    pub fn run(&self, block: &BlockGraph) -> Vec<(External, Vec<f32>)> {
        let (graph, mut values) = (&block.graph, BTreeMap::<Value, Array>::new());
        let scalars = Scalars { extent: EXTENT, loss_weight: 0.25, ..Scalars::default() };
        for node in graph.ids() {
            let operands = graph.operands(node);
            let types: Vec<Type> = operands.iter().map(|operand| operand.ty).collect();
            let results = match &graph[node].source {
                Source::Input(input) => vec![self.array(*input, graph[node].types[0])],
                Source::Op(op) => evaluate(op, &types, &Vec::from_iter(operands.iter().map(|x| &values[x])), scalars),
            };
            values.extend(graph.results(node).zip(results));
        }
        block.roots.iter().map(|(root, value)| (*root, values[value].to_f32())).collect()
    }

    /// Asserts that two graphs give the same roots, to within `tolerance` of each root's largest element.
    pub fn assert_same(&self, before: &BlockGraph, after: &BlockGraph, tolerance: f32, context: &str) {
        let (before, after) = (self.run(before), self.run(after));
        assert_eq!(before.len(), after.len(), "{context}");
        for ((root, expected), (_, found)) in before.iter().zip(&after) {
            let size = expected.iter().fold(0f32, |most, x| most.max(x.abs()));
            assert!(size > 0.0 && expected.len() == found.len(), "{context}: {root:?} is empty or misshapen");
            let close = expected.iter().zip(found).all(|(a, b)| (a - b).abs() <= tolerance * size);
            assert!(close, "{context}: {root:?} changed from {expected:?} to {found:?}");
        }
    }
}
