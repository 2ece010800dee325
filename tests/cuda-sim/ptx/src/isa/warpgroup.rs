//! `wgmma`: products that four warps make together, from tiles in shared memory, while they go on with other work.
//!
//! Each warp makes its own 16 rows at once. What a device would do later is modelled by what may not happen until the wait.

use super::rounding::{canonical, widen_bf16, widen_f16};
use crate::decode::Decoding;
use crate::machine::{Action, Context, Register, WARP, each_lane, op};
use crate::syntax::{Operand, Type};
use crate::{Fault, FaultKind};

const DEPTH: usize = 16;
const MOST_COLUMNS: usize = 256;
/// The bytes in a row of a swizzled tile, and the elements in a 16-byte line.
const ROW_BYTES: usize = 128;
const LINE: usize = 8;

pub fn decode(i: &mut Decoding) -> Result<Action, Fault> {
    i.require_flags(&["sync", "aligned"])?;
    let run = match i.one_of(&["fence", "commit_group", "wait_group", "mma_async"]).ok_or_else(|| i.unsupported())? {
        "fence" => op(|context| {
            context.products.fenced = true;
            Ok(())
        }),
        "commit_group" => op(|context| {
            context.products.committed += 1;
            Ok(())
        }),
        "wait_group" => {
            let pending = i.immediate()? as u32;
            op(move |context| context.products.wait(pending, context.shared, context.first_thread))
        }
        _ => {
            let product = Product::decode(i)?;
            op(
                #[inline(always)]
                move |context| product.run(context),
            )
        }
    };
    Ok(Action::Collective(None, run))
}

enum Left {
    /// Laid out as for `mma`.
    Registers(Vec<Register>),
    Descriptor(Register),
}

struct Product {
    sums: Vec<Register>,
    left: Left,
    right: Register,
    adds: Register,
    /// Whether the right tile's rows run across the depth.
    transposed: bool,
    is_bf16: bool,
}

/// A tile with the 128-byte swizzle.
#[derive(Clone, Copy)]
struct Descriptor {
    start: usize,
    /// To the next 64 elements of a row that runs across the depth.
    leading: usize,
    /// To the next 8 rows.
    stride: usize,
}

impl Descriptor {
    fn read(context: &Context, register: Register) -> Result<Self, Fault> {
        let lanes = context.registers.read::<u64>(register);
        if lanes.iter().any(|bits| *bits != lanes[0]) {
            return Err(Fault::new(FaultKind::Divergence, "the lanes give different descriptors"));
        }
        if lanes[0] >> 46 != 1 << 16 {
            return Err(Fault::unsupported("a descriptor with a base offset, or without the 128-byte swizzle,"));
        }
        // A device's address has 14 bits. Here, dynamic shared memory starts so high that it needs one more.
        let field = |first: u32, bits: u32| (lanes[0] >> first & ((1 << bits) - 1)) as usize * 16;
        Ok(Self { start: field(0, 15), leading: field(16, 14), stride: field(32, 14) })
    }

    /// The 8 elements of a row from `col` on.
    #[inline(always)]
    fn line(self, context: &mut Context, row: usize, col: usize) -> Result<[u16; LINE], Fault> {
        let (panel, byte) = (2 * col / ROW_BYTES, 2 * col % ROW_BYTES);
        let plain = self.start + panel * self.leading + row / 8 * self.stride + row % 8 * ROW_BYTES + byte;
        context.products.read(context.shared, plain ^ (plain >> 3 & 0x70), context.first_thread).map(bytemuck::cast)
    }
}

impl Product {
    fn decode(i: &mut Decoding) -> Result<Self, Fault> {
        let columns = i.modifier(|shape| shape.strip_prefix("m64n")?.strip_suffix("k16")?.parse::<usize>().ok());
        let columns = columns.filter(|columns| columns.is_multiple_of(8) && *columns <= MOST_COLUMNS);
        let columns = columns.ok_or_else(|| i.unsupported())?;
        let is_bf16 = match [i.ty()?, i.ty()?, i.ty()?] {
            [Type::F32, Type::BF16, Type::BF16] => true,
            [Type::F32, Type::F16, Type::F16] => false,
            _ => return Err(i.unsupported()),
        };
        let sums = i.destinations(columns / 2, Type::F32)?;
        let left = match i.peek(0) {
            Some(Operand::Name(..)) => Left::Descriptor(i.source(Type::B64)?),
            _ => Left::Registers(i.sources(4, Type::B32)?),
        };
        let (right, adds, signs) = (i.source(Type::B64)?, i.source(Type::PRED)?, [i.immediate()?, i.immediate()?]);
        let transposes_left = matches!(left, Left::Descriptor(_)) && i.immediate()? != 0;
        i.require(signs == [1, 1] && !transposes_left)?;
        Ok(Self { sums, left, right, adds, transposed: i.immediate()? != 0, is_bf16 })
    }

    #[inline(always)]
    fn widen(&self, bits: u16) -> f32 {
        if self.is_bf16 { widen_bf16(bits) } else { widen_f16(bits) }
    }

    /// The warp's rows.
    #[inline(always)]
    fn left(&self, context: &mut Context) -> Result<[[f32; DEPTH]; 16], Fault> {
        let mut rows = [[0.0; DEPTH]; 16];
        match &self.left {
            Left::Registers(quarters) => {
                for (quarter, register) in quarters.iter().enumerate() {
                    for (lane, word) in context.registers.row(*register).iter().enumerate() {
                        let pair = [*word as u16, (word >> 16) as u16].map(|bits| self.widen(bits));
                        rows[quarter % 2 * 8 + lane / 4][quarter / 2 * 8 + lane % 4 * 2..][..2].copy_from_slice(&pair);
                    }
                    context.products.hold(*register);
                }
            }
            Left::Descriptor(register) => {
                let (tile, first) = (Descriptor::read(context, *register)?, context.first_thread / WARP % 4 * 16);
                for (at, values) in rows.as_flattened_mut().as_chunks_mut().0.iter_mut().enumerate() {
                    *values = tile.line(context, first + at / 2, at % 2 * LINE)?.map(|bits| self.widen(bits));
                }
            }
        }
        Ok(rows)
    }

    #[inline(always)]
    fn run(&self, context: &mut Context) -> Result<(), Fault> {
        context.products.begin()?;
        let (left, tile, columns) = (self.left(context)?, Descriptor::read(context, self.right)?, 2 * self.sums.len());
        let mut right = [[0.0; MOST_COLUMNS]; DEPTH];
        let (rows, cols) = if self.transposed { (DEPTH, columns) } else { (columns, DEPTH) };
        for (row, first) in (0..rows).flat_map(|row| (0..cols).step_by(LINE).map(move |first| (row, first))) {
            for (col, bits) in (first..).zip(tile.line(context, row, first)?) {
                *if self.transposed { &mut right[row][col] } else { &mut right[col][row] } = self.widen(bits);
            }
        }
        let mut product = [[0.0; MOST_COLUMNS]; 16];
        for (sums, left) in product.iter_mut().zip(left) {
            for (a, right) in left.iter().zip(&right) {
                sums[..columns].iter_mut().zip(right).for_each(|(sum, b)| *sum = a.mul_add(*b, *sum));
            }
        }
        let adds = context.registers.mask(self.adds) != 0;
        for (at, &register) in self.sums.iter().enumerate() {
            let before = if adds { context.registers.read::<f32>(register) } else { [0.0; WARP] };
            let term = |lane: usize| product[at / 2 % 2 * 8 + lane / 4][at / 4 * 8 + lane % 4 * 2 + at % 2];
            context.registers.write(register, each_lane(|lane| canonical(before[lane] + term(lane))));
            context.products.hold(register);
        }
        Ok(())
    }
}
