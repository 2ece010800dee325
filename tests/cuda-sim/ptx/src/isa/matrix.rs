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
    let [c, d] = [c, d].map(|sums| [sums[0], sums[1], sums[2], sums[3]]);
    compute!(|registers| {
        let mut sums = [registers.read::<f32>(c[0]), registers.read(c[1]), registers.read(c[2]), registers.read(c[3])];
        for (a, &b) in a.chunks_exact(2).zip(&b) {
            let b = registers.row(b);
            let b = halves(&each_lane(|at| b[at % 4 * 8 + at / 4]), &widen);
            for (sums, &a) in sums.as_chunks_mut().0.iter_mut().zip(a) {
                accumulate(sums, &halves(registers.row(a), &widen), &b);
            }
        }
        for (&d, sums) in d.iter().zip(&sums) {
            registers.write(d, each_lane(|lane| canonical(sums[lane])));
        }
    })
}

/// The low elements of a tile's words, and the high ones.
#[inline(always)]
fn halves(tile: &[u32; WARP], widen: &impl Fn(u16) -> f32) -> [[f32; WARP]; 2] {
    [each_lane(|lane| widen(tile[lane] as u16)), each_lane(|lane| widen((tile[lane] >> 16) as u16))]
}

/// To `sums[parity][4 row + t]`, adds `a[half][4 row + k] * b[half][16 parity + 4 k + t]` for each `half` and `k`.
#[inline(always)]
fn accumulate(sums: &mut [[f32; WARP]; 2], a: &[[f32; WARP]; 2], b: &[[f32; WARP]; 2]) {
    for k in 0..4 {
        for (a, b) in a.iter().zip(b) {
            for (parity, sums) in sums.iter_mut().enumerate() {
                for (sums, &a) in sums.as_chunks_mut().0.iter_mut().zip(a.as_chunks().0) {
                    *sums = multiply_add(a, k, b.as_chunks().0[4 * parity + k], *sums);
                }
            }
        }
    }
}

/// For two rows: `a[4 row + k] * b[t] + c[4 row + t]`. Compilers do not find the vector form by themselves.
#[inline(always)]
fn multiply_add(a: [f32; 8], k: usize, b: [f32; 4], c: [f32; 8]) -> [f32; 8] {
    #[cfg(target_arch = "x86_64")]
    {
        use bytemuck::cast;
        use std::arch::x86_64::{_mm256_fmadd_ps, _mm256_permutevar_ps, _mm256_set_m128, _mm256_set1_epi32};
        // SAFETY: this runs only inside an op, and `op` has checked for AVX2 and FMA.
        cast(unsafe {
            let a = _mm256_permutevar_ps(cast(a), _mm256_set1_epi32(k as i32));
            _mm256_fmadd_ps(a, _mm256_set_m128(cast(b), cast(b)), cast(c))
        })
    }
    #[cfg(not(target_arch = "x86_64"))]
    std::array::from_fn(|at| a[at / 4 * 4 + k].mul_add(b[at % 4], c[at]))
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
            let mut words = [[0; WARP]; 4];
            for (lane, row) in words.as_flattened_mut().chunks_exact_mut(4).take(8 * count).enumerate() {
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
            for (&register, tile) in tiles.iter().zip(&words) {
                context.registers.write(register, if transposes { transposed(tile) } else { *tile });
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
