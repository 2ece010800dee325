//! A case laid out in one arena, as a plan would lay it out, with everything else in it poisoned.

use std::ops::Range;

use ftc_cpu::{Launch, Tensor};
use ftc_ir::{ALIGNMENT, DType, Type};
use ftc_op_suite::case::Case;
use ftc_reference::Array;

/// A signalling NaN as bf16 and as f32, and too large an index. Reading it shows in a result; adding to it changes it.
const POISON: u16 = 0x7f81;
/// Bytes around each tensor: several of the widest vector.
const GUARD: usize = 4 * ALIGNMENT;

struct Place {
    ty: Type,
    bytes: Range<usize>,
}

pub struct Stage<'a> {
    case: &'a Case,
    inputs: Vec<Place>,
    outputs: Vec<Place>,
    workspace: Range<usize>,
    image: Array,
}

impl<'a> Stage<'a> {
    pub fn new(case: &'a Case) -> Self {
        let (extent, results) = (case.scalars.extent, case.outputs());
        let mut end = GUARD;
        let mut allocate = |bytes: usize| {
            let start = end;
            end = (start + bytes + GUARD).next_multiple_of(ALIGNMENT);
            start..start + bytes
        };
        let replaced = |input: usize| (0..results.len()).any(|output| case.op.overwrites(output) == Some(input));
        let mut inputs: Vec<Place> = vec![];
        for (input, &ty) in case.types.iter().enumerate() {
            // Kernels know a shared operand by its address.
            let twin = (0..input).find(|&other| case.inputs[other] == case.inputs[input] && !replaced(other));
            let shared = twin.filter(|_| !replaced(input)).map(|twin| inputs[twin].bytes.clone());
            inputs.push(Place { ty, bytes: shared.unwrap_or_else(|| allocate(ty.bytes(extent))) });
        }
        let outputs = results.iter().enumerate().map(|(output, &ty)| {
            let replaced = case.op.overwrites(output).map(|input| inputs[input].bytes.clone());
            Place { ty, bytes: replaced.unwrap_or_else(|| allocate(ty.bytes(extent))) }
        });
        let outputs = outputs.collect();
        let workspace = allocate(case.op.workspace(&case.types, extent));
        let mut image = POISON.to_ne_bytes().repeat(end / 2);
        for (place, input) in inputs.iter().zip(&case.inputs) {
            image[place.bytes.clone()].copy_from_slice(input.bytes());
        }
        Self { case, inputs, outputs, workspace, image: Array::from_bytes(DType::U8, 1, end, &image) }
    }

    /// The arena before the op runs.
    pub fn image(&self) -> Array {
        self.image.clone()
    }

    /// Gives `run` the launch for a copy of the image at `base`. It is sound if that copy is aligned and unshared.
    pub fn launch<R>(&self, base: *mut u8, run: impl FnOnce(&Launch) -> R) -> R {
        let Case { op, scalars, .. } = self.case;
        let tensor = |Place { ty, bytes }: &Place| Tensor {
            data: base.wrapping_add(bytes.start),
            dtype: ty.dtype,
            rows: scalars.extent.rows(ty.rows),
            cols: ty.cols,
        };
        let [inputs, outputs] =
            [&self.inputs, &self.outputs].map(|places| places.iter().map(tensor).collect::<Vec<_>>());
        let workspace = base.wrapping_add(self.workspace.start);
        run(&Launch { op, inputs: &inputs, outputs: &outputs, workspace, scalars: *scalars })
    }

    /// The first byte that differs from the image though it is of no result and not of the workspace.
    pub fn stray_write(&self, arena: &Array) -> Option<usize> {
        let mut allowed = self.image.bytes().to_vec();
        for bytes in self.outputs.iter().map(|place| &place.bytes).chain([&self.workspace]) {
            allowed[bytes.clone()].copy_from_slice(&arena.bytes()[bytes.clone()]);
        }
        allowed.iter().zip(arena.bytes()).position(|(allowed, found)| allowed != found)
    }

    pub fn results(&self, arena: &Array) -> Vec<Array> {
        let result = |Place { ty, bytes }: &Place| {
            Array::from_bytes(ty.dtype, self.case.scalars.extent.rows(ty.rows), ty.cols, &arena.bytes()[bytes.clone()])
        };
        self.outputs.iter().map(result).collect()
    }
}
