//! Tensor-core instructions.
//!
//! A register holds an 8 × 8 tile of 16-bit elements: lane `4 g + t` has row `g`, columns `2 t` and `2 t + 1`.

use super::lanewise::compute;
use super::rounding::{canonical, widen_bf16, widen_f16};
use crate::decode::Decoding;
use crate::machine::{Action, Op, Party, Register, WARP, each_lane, op, resolve};
use crate::syntax::{Space, Type};
use crate::{Fault, FaultKind};

pub fn multiply(i: &mut Decoding) -> Result<Action, Fault> {
    i.require_flags(&["sync", "aligned", "row", "col"])?;
    let steps = if i.one_of(&["m16n8k8", "m16n8k16"]).ok_or_else(|| i.unsupported())? == "m16n8k8" { 1 } else { 2 };
    let types = [i.ty()?, i.ty()?, i.ty()?, i.ty()?];
    let (d, a) = (i.destinations(4, Type::F32)?, i.sources(2 * steps, Type::B32)?);
    let (b, c) = (i.sources(steps, Type::B32)?, i.sources(4, Type::F32)?);
    let op = match types {
        [Type::F32, Type::F16, Type::F16, Type::F32] => multiply_as(widen_f16, d, a, b, c),
        [Type::F32, Type::BF16, Type::BF16, Type::F32] => multiply_as(widen_bf16, d, a, b, c),
        _ => return Err(i.unsupported()),
    };
    Ok(Action::Collective(None, op))
}

/// For each 8 of the depth, `a` has the tiles of rows 0 to 7 and of rows 8 to 15, and `b` has one tile, transposed.
/// `c` and `d` have the even and the odd columns of rows 0 to 7, then those of rows 8 to 15.
fn multiply_as(
    widen: impl Fn(u16) -> f32 + Send + Sync + 'static,
    d: Vec<Register>,
    a: Vec<Register>,
    b: Vec<Register>,
    c: Vec<Register>,
) -> Op {
    compute!(|registers| {
        let mut sums = [registers.read::<f32>(c[0]), registers.read(c[1]), registers.read(c[2]), registers.read(c[3])];
        for (a, &b) in a.chunks_exact(2).zip(&b) {
            let (top, bottom, b) = (registers.row(a[0]), registers.row(a[1]), registers.row(b));
            for shift in [0, 16] {
                let half = |tile: &[u32; WARP]| each_lane(|lane| widen((tile[lane] >> shift) as u16));
                accumulate(&mut sums, [&half(top), &half(bottom)], &half(b));
            }
        }
        for (&d, sums) in d.iter().zip(&sums) {
            registers.write(d, each_lane(|lane| canonical(sums[lane])));
        }
    })
}

/// Adds the products over four of the depth: `a[_][4 row + k] * b[4 column + k]`.
#[inline(always)]
fn accumulate(sums: &mut [[f32; WARP]; 4], a: [&[f32; WARP]; 2], b: &[f32; WARP]) {
    for k in 0..4 {
        for (index, sums) in sums.iter_mut().enumerate() {
            let (a, parity) = (a[index / 2], index % 2);
            *sums = each_lane(|lane| a[lane / 4 * 4 + k].mul_add(b[lane % 4 * 8 + parity * 4 + k], sums[lane]));
        }
    }
}

/// Lanes `8 n` to `8 n + 7` give the addresses of the rows of tile `n`.
pub fn load(i: &mut Decoding) -> Result<Action, Fault> {
    i.require_flags(&["sync", "aligned", "m8n8", "b16"])?;
    let count = i.modifier(|name| name.strip_prefix('x')?.parse().ok().filter(|count| matches!(count, 1 | 2 | 4)));
    let (count, transposes, space) = (count.ok_or_else(|| i.unsupported())?, i.flag("trans"), i.space());
    let (tiles, address) = (i.destinations(count, Type::B32)?, i.address(space)?);
    let load = op(
        #[inline(always)]
        move |context| {
            let addresses = address.lanes(&context.registers);
            for (index, &register) in tiles.iter().enumerate() {
                let mut tile = [0; WARP];
                for (lane, row) in (8 * index..).zip(tile.chunks_exact_mut(4)) {
                    context.lane = lane;
                    let (Space::Shared, start) = resolve(address.space, addresses[lane], 16)? else {
                        let fault = Fault::new(FaultKind::OutOfBounds, "the address is not in shared memory");
                        return Err(fault.at_address(addresses[lane]));
                    };
                    let bytes = context.shared.load::<16>(start, context.thread(), Party::Warp)?;
                    for (word, bytes) in row.iter_mut().zip(bytes.as_chunks().0) {
                        *word = u32::from_le_bytes(*bytes);
                    }
                }
                context.registers.write(register, if transposes { transposed(&tile) } else { tile });
            }
            Ok(())
        },
    );
    Ok(Action::Collective(None, load))
}

pub fn transpose(i: &mut Decoding) -> Result<Action, Fault> {
    i.require_flags(&["sync", "aligned", "m8n8", "trans", "b16"])?;
    let (d, a) = (i.destination(Type::B32)?, i.source(Type::B32)?);
    Ok(Action::Collective(None, compute!(|registers| registers.write(d, transposed(registers.row(a))))))
}

#[inline(always)]
fn transposed(tile: &[u32; WARP]) -> [u32; WARP] {
    let element = |row: usize, column: usize| tile[4 * row + column / 2] >> (column % 2 * 16) & 0xffff;
    each_lane(|lane| element(lane % 4 * 2, lane / 4) | element(lane % 4 * 2 + 1, lane / 4) << 16)
}
