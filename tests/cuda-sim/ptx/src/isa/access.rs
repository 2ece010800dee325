//! Loads, stores and atomics.

use crate::decode::{Address, Decoding};
use crate::machine::{Context, Op, Register, WARP, each_lane, lanes, op};
use crate::syntax::{Space, Type};
use crate::{Fault, FaultKind};

/// Up to 16 bytes for each lane, as four rows.
type Words = [[u32; WARP]; 4];

/// Claims the modifiers that only steer caches.
pub fn cache_hints(i: &mut Decoding) {
    let is_hint = |name: &str| {
        matches!(name, "ca" | "cg" | "cs" | "lu" | "cv" | "wb" | "wt" | "nc" | "L1::no_allocate")
            || matches!(name, "L2::64B" | "L2::128B" | "L2::256B")
            || name.starts_with("L1::evict_")
    };
    while i.modifier(|name| is_hint(name).then_some(())).is_some() {}
}

/// The space, the element type and the number of elements of a load or store.
fn shape(i: &mut Decoding) -> Result<(Space, Type, usize), Fault> {
    cache_hints(i);
    i.one_of(&["weak", "volatile"]);
    let count = i.one_of(&["v2", "v4"]).map_or(1, |vector| if vector == "v2" { 2 } else { 4 });
    Ok((i.space(), i.ty()?, count))
}

macro_rules! by_size {
    ($i:expr, $size:expr, $function:ident $arguments:tt) => {
        match $size {
            1 => Ok($function::<1> $arguments),
            2 => Ok($function::<2> $arguments),
            4 => Ok($function::<4> $arguments),
            8 => Ok($function::<8> $arguments),
            16 => Ok($function::<16> $arguments),
            _ => Err($i.unsupported()),
        }
    };
}

pub fn load(i: &mut Decoding) -> Result<Op, Fault> {
    let (space, ty, count) = shape(i)?;
    let (destinations, address) = (i.destinations(count, ty)?, i.address(space)?);
    by_size!(i, ty.bytes() * count, load_bytes(destinations, ty, address))
}

fn load_bytes<const N: usize>(destinations: Vec<Register>, ty: Type, address: Address) -> Op {
    op(
        #[inline(always)]
        move |context| {
            let mut words: Words = [[0; WARP]; 4];
            let addresses = address.lanes(&context.registers);
            let first = addresses[context.lane];
            if is_common(address.space, first) && addresses.iter().fold(true, |all, &at| all & (at == first)) {
                let bytes = context.load::<N>(address.space, first)?;
                (0..N.div_ceil(4)).for_each(|index| words[index] = [word(bytes, index); WARP]);
            } else if address.space == Space::Shared {
                // The busiest space gets a loop of its own.
                gather::<N>(context, Space::Shared, &addresses, &mut words)?;
            } else {
                gather::<N>(context, address.space, &addresses, &mut words)?;
            }
            unpack(context, &words, &destinations, ty);
            Ok(())
        },
    )
}

/// Whether reading the address is the same for every thread, so that one read can serve a warp.
#[inline(always)]
fn is_common(space: Space, address: u64) -> bool {
    let space = if space == Space::Generic { Space::of_generic(address).0 } else { space };
    !matches!(space, Space::Shared | Space::Local)
}

#[inline(always)]
fn gather<const N: usize>(
    context: &mut Context,
    space: Space,
    addresses: &[u64; WARP],
    words: &mut Words,
) -> Result<(), Fault> {
    for lane in lanes(context.registers.active) {
        context.lane = lane;
        let bytes = context.load::<N>(space, addresses[lane])?;
        (0..N.div_ceil(4)).for_each(|index| words[index][lane] = word(bytes, index));
    }
    Ok(())
}

#[inline(always)]
fn word<const N: usize>(bytes: &[u8; N], index: usize) -> u32 {
    let mut word = [0; 4];
    word[..N.min(4)].copy_from_slice(&bytes[4 * index..][..N.min(4)]);
    u32::from_le_bytes(word)
}

#[inline(always)]
fn unpack(context: &mut Context, words: &Words, destinations: &[Register], ty: Type) {
    let registers = &mut context.registers;
    for (index, &destination) in destinations.iter().enumerate() {
        let bit = index * ty.bits as usize;
        let low = &words[bit / 32];
        if ty.is_wide() {
            registers.write(destination, *low);
            registers.write(destination.upper_half(), words[bit / 32 + 1]);
        } else if ty.bits == 32 && !destination.wide {
            registers.write(destination, *low);
        } else {
            registers.write_bits(destination, each_lane(|lane| ty.extend((low[lane] >> (bit % 32)).into())));
        }
    }
}

pub fn store(i: &mut Decoding) -> Result<Op, Fault> {
    let (space, ty, count) = shape(i)?;
    let (address, sources) = (i.address(space)?, i.sources(count, ty)?);
    by_size!(i, ty.bytes() * count, store_bytes(sources, ty, address))
}

fn store_bytes<const N: usize>(sources: Vec<Register>, ty: Type, address: Address) -> Op {
    op(
        #[inline(always)]
        move |context| {
            let words = pack(context, &sources, ty);
            let addresses = address.lanes(&context.registers);
            for lane in lanes(context.registers.active) {
                let mut bytes = [0; N];
                for (chunk, row) in bytes.chunks_mut(4).zip(&words) {
                    chunk.copy_from_slice(&row[lane].to_le_bytes()[..N.min(4)]);
                }
                context.lane = lane;
                context.store(address.space, addresses[lane], bytes)?;
            }
            Ok(())
        },
    )
}

#[inline(always)]
fn pack(context: &Context, sources: &[Register], ty: Type) -> Words {
    let mut words = [[0; WARP]; 4];
    let mask = u32::MAX >> 32u32.saturating_sub(ty.bits);
    for (index, &source) in sources.iter().enumerate() {
        let (bit, row) = (index * ty.bits as usize, context.registers.row(source));
        words[bit / 32] = each_lane(|lane| words[bit / 32][lane] | (row[lane] & mask) << (bit % 32));
        if ty.is_wide() {
            words[bit / 32 + 1] = *context.registers.row(source.upper_half());
        }
    }
    words
}

pub fn atomic(i: &mut Decoding) -> Result<Op, Fault> {
    let (space, ty) = (i.space(), i.ty()?);
    if ty.is_float() {
        return Err(Fault::new(
            FaultKind::Unsupported,
            "atomics on floats are refused, as their order changes the sum",
        ));
    }
    i.one_of(&["cta", "gpu", "sys"]);
    let acquires = matches!(i.one_of(&["relaxed", "release", "acquire", "acq_rel"]), Some("acquire" | "acq_rel"));
    let name = i.one_of(&["add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"]);
    let update: fn(i128, i128, i128) -> i128 = match name.ok_or_else(|| i.unsupported())? {
        "add" => |old, b, _| old + b,
        "min" => |old, b, _| old.min(b),
        "max" => |old, b, _| old.max(b),
        "and" => |old, b, _| old & b,
        "or" => |old, b, _| old | b,
        "xor" => |old, b, _| old ^ b,
        "inc" => |old, b, _| if old >= b { 0 } else { old + 1 },
        "dec" => |old, b, _| if old == 0 || old > b { b } else { old - 1 },
        "exch" => |_, b, _| b,
        _ => |old, b, c| if old == b { c } else { old },
    };
    let d = if i.name == "atom" { i.destination(ty)? } else { i.names.fresh(ty.is_wide()) };
    let (address, b) = (i.address(space)?, i.source(ty)?);
    let c = if name == Some("cas") { i.source(ty)? } else { b };
    Ok(op(move |context| {
        let addresses = address.lanes(&context.registers);
        let (b, c, mut olds) = (context.registers.read_bits(b), context.registers.read_bits(c), [0; WARP]);
        for lane in lanes(context.registers.active) {
            context.lane = lane;
            let bytes = context.update(address.space, addresses[lane], ty.bytes())?;
            olds[lane] = bytes.iter().rev().fold(0, |old, &byte| old << 8 | u64::from(byte));
            let new = update(ty.integer(olds[lane]), ty.integer(b[lane]), ty.integer(c[lane]));
            bytes.copy_from_slice(&new.to_le_bytes()[..ty.bytes()]);
        }
        context.registers.write_bits(d, olds);
        if acquires {
            context.accessor.acquire();
        }
        Ok(())
    }))
}

/// A block that fences at the device's scope is trusted to order itself after other blocks, as with a counter.
pub fn fence(i: &mut Decoding) -> Result<Op, Fault> {
    if i.flag("proxy") {
        i.require_flags(&["async"])?;
        i.space();
        return Ok(op(|context| context.shared.proxy_fence(context.first_thread, context.registers.active)));
    }
    i.one_of(&["sc", "acq_rel"]);
    let across_blocks = i.one_of(&["cta", "gl", "gpu", "sys"]).ok_or_else(|| i.unsupported())? != "cta";
    Ok(op(move |context| {
        if across_blocks {
            context.accessor.acquire();
        }
        Ok(())
    }))
}

pub fn convert_address(i: &mut Decoding) -> Result<Op, Fault> {
    let window = i.space().window();
    let shift = if i.flag("to") { window.wrapping_neg() } else { window };
    i.require_flags(&["u64"])?;
    i.map1(move |address: u64| address.wrapping_add(shift))
}
