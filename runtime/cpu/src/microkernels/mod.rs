//! Microkernels: loops over one thread's piece of an op, each written once over [`Simd`].
//!
//! Each instruction set (ISA) has a table of them, so the drivers above are compiled once. All are unsafe on the same
//! terms: a microkernel's views are valid, have the types and shapes that it states, and no other thread uses
//! what it writes.

mod ahead;
mod convert;
mod convolve;
mod decode;
mod map;
mod norm;
mod optimizer;
mod pack;
mod replies;
mod rowwise;
mod scan;
mod softmax;
mod tile;

use std::ops::Range;

pub use ahead::Ahead;
pub use convert::Mask;
pub use convolve::Filter;
pub use decode::Coded;
use ftc_ir::DType;
use ftc_ir::formula::Formula;
use ftc_ir::op::{Norm, Rope};
use ftc_reference::moments::Moment;
use half::{bf16, f16};
pub use optimizer::UpdateOperands;
pub use pack::Panels;
pub use replies::KEYS;
pub use scan::{Chunk, Gradients, States, Tile};
pub use softmax::{KeyRange, KeyRanges, Running};
pub use tile::{Strip, Sums, Words};

use crate::simd::{Element, Simd};
use crate::view::View;

/// Declares a table of microkernels, and a constructor that compiles each with the instructions of `S`.
macro_rules! table {
    ($(
        $(#[$doc:meta])*
        struct $table:ident<$simd:ident $(, $element:ident)?> {
            $($name:ident($($arg:ident: $ty:ty),*) $(-> $result:ty)? = $microkernel:expr;)*
        }
    )*) => {$(
        $(#[$doc])*
        pub struct $table {
            $(pub $name: unsafe fn($($ty),*) $(-> $result)?,)*
        }

        impl $table {
            const fn new<$simd: Simd $(, $element: Element)?>() -> Self {
                Self {
                    // SAFETY: only a detected ISA gives a table, and the caller meets the microkernel's terms.
                    $($name: |$($arg),*| unsafe { $simd::enter(#[inline(always)] move || $microkernel($($arg),*)) },)*
                }
            }
        }
    )*};
}

table! {
    /// Microkernels whose operands are of type `E`.
    struct Typed<S, E> {
        widen(from: View, to: View, mask: Option<&Mask>) = convert::copy::<S, E, f32>;
        mask(from: View, to: View, mask: Option<&Mask>) = convert::copy::<S, E, E>;
        add_into(from: View, sum: View, mask: Option<&Mask>) = convert::add_into::<S, E>;
        pack_down(from: View, to: Panels) = pack::down::<S, E>;
        pack_across(from: View, to: Panels) = pack::across::<S, E>;
        decode_down(weight: &Coded, rows: Range<usize>, cols: Range<usize>, to: Panels) = decode::down::<S, E>;
        decode_across(weight: &Coded, rows: Range<usize>, cols: Range<usize>, to: Panels) = decode::across::<S, E>;
        finish(sums: View, scale: f32, bias: Option<View>, start: Option<View>, to: View) = tile::finish::<S, E>;
        map(formula: &Formula, inputs: &[View], outputs: &[View]) = map::apply::<S, E>;
        dots(a: View, b: View, to: View) = rowwise::dots::<S, E>;
        add_dots(x: View, rows: View, sums: &mut [f32]) = replies::add_dots::<S, E>;
        attend(operands: [View; 3], scoring: (f32, Option<f32>), running: &mut Running, sums: View, ahead: usize) =
            replies::attend::<S, E>;
        blend(from: View, routes: &[[u32; 2]], weights: Option<&[f32]>, to: View) = rowwise::blend::<S, E>;
        statistics(op: Norm, x: View) -> [f64; 2] = norm::statistics::<S, E>;
        norm(op: Norm, x: View, weight: View, bias: Option<View>, to: View) = norm::forward::<S, E>;
        norm_grad(op: Norm, dy: View, x: View, weight: View, addend: Option<View>, to: View) = norm::backward::<S, E>;
        add_column_sums(dy: View, factors: Option<(View, &[[f32; 2]])>, sum: View) = rowwise::add_column_sums::<S, E>;
        rope(op: Rope, x: View, angles: View, positions: &[u32], to: View) = rowwise::rope::<S, E>;
        convolve(filter: &Filter, x: View, positions: &[u32], y: View) = convolve::forward::<S, E>;
        convolve_grad(filter: &Filter, operands: [View; 2], positions: &[u32], dx: View, sums: Option<&mut Filter>) =
            convolve::backward::<S, E>;
        logits_grad(logits: View, cap: Option<f32>, lse: f32, target: usize, dlogp: f32, to: View) = softmax::logits_grad::<S, E>;
        normalize(sums: View, running: &[Running], scale: f32, to: View) = softmax::normalize::<S, E>;
    }

    /// Microkernels that make weights of type `E`, whose rounding is the same on every ISA.
    struct Exact<S, E> {
        narrow(from: View, to: View, mask: Option<&Mask>) = convert::copy::<S, f32, E>;
        decode(weight: &Coded, first: usize, to: View) = decode::run::<S, E>;
        update(step: &UpdateOperands) = optimizer::update::<S, E>;
    }

    /// Microkernels of the optimizer that are plain loops, compiled for each ISA.
    struct Optimizing<S> {
        squares(x: View) -> f64 = optimizer::squares::<S>;
        decode(moment: Moment, blocks: View, values: View) = optimizer::decode::<S>;
        encode(moment: Moment, values: View, step: u64, blocks: View) = optimizer::encode::<S>;
    }

    /// Microkernels of the selective scan, which work on f32 copies.
    struct Scanning<S> {
        forward(chunk: &mut Chunk, y: &mut Tile) = scan::forward::<S>;
        backward(chunk: &mut Chunk, gradients: &mut Gradients) = scan::backward::<S>;
    }

    /// Microkernels that read f32 scores.
    struct Softmax<S> {
        cap(scores: View, cap: f32) = softmax::cap::<S>;
        sample(logits: &[f32], draw: [f32; 3], weights: &mut [f32]) -> Option<usize> = replies::sample::<S>;
        log_sum_exp(logits: View) -> f64 = softmax::log_sum_exp::<S>;
        weigh(scores: View, key_ranges: &KeyRanges, running: &mut [Running], sums: View, weights: View) = softmax::weigh::<S>;
        weigh_grad(scores: View, dweights: View, key_ranges: &KeyRanges, rows: [View; 2], weights: View, dscores: View) =
            softmax::weigh_grad::<S>;
    }
}

/// All the microkernels of one ISA for operands of one type.
pub struct KernelTable {
    pub lanes: usize,
    pub tile_rows: usize,
    /// What the microkernel multiplies: f32, or pairs of bf16.
    pub packed: DType,
    /// Whether the microkernel takes [`Words::unwidened`] of this type, for sums of more than one vector.
    pub widens: bool,
    pub strips: &'static [tile::Microkernel],
    pub typed: Typed,
    pub exact: Exact,
    pub softmax: Softmax,
    pub scan: Scanning,
}

impl KernelTable {
    const fn new<S: Simd, Unpaired: Simd, E: Element>() -> Self {
        Self {
            lanes: S::LANES,
            tile_rows: S::TILE_ROWS,
            packed: if S::PAIRED { DType::Bf16 } else { DType::F32 },
            widens: tile::widens::<S>() && matches!(E::DTYPE, DType::Bf16),
            strips: tile::strips::<S>(),
            typed: Typed::new::<S, E>(),
            exact: Exact::new::<Unpaired, E>(),
            softmax: Softmax::new::<S>(),
            scan: Scanning::new::<Unpaired>(),
        }
    }
}

pub struct Kernels {
    pub f32: KernelTable,
    bf16: KernelTable,
    f16: KernelTable,
    pub optimizer: Optimizing,
}

impl Kernels {
    /// `ForBf16` is `S`, or `S` with instructions for bf16.
    pub const fn new<S: Simd, ForBf16: Simd>() -> Self {
        Self {
            f32: KernelTable::new::<S, S, f32>(),
            bf16: KernelTable::new::<ForBf16, S, bf16>(),
            f16: KernelTable::new::<S, S, f16>(),
            optimizer: Optimizing::new::<S>(),
        }
    }

    pub fn of(&self, dtype: DType) -> &KernelTable {
        match dtype {
            DType::F32 => &self.f32,
            DType::Bf16 => &self.bf16,
            DType::F16 => &self.f16,
            DType::Index | DType::Route | DType::U8 => unreachable!("a sound launch computes on floats"),
        }
    }
}
