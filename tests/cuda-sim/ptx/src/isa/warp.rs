//! Barriers, and instructions that pass values between lanes.

use super::lanewise::compute;
use crate::decode::Decoding;
use crate::machine::{Action, Op, Tally, WARP, each_lane, lanes, op};
use crate::syntax::Type;
use crate::{Fault, FaultKind};

pub fn barrier(i: &mut Decoding) -> Result<Action, Fault> {
    if i.flag("warp") {
        i.require_flags(&["sync"])?;
        let sync = op(|context| context.shared.warp_barrier(context.first_thread, context.registers.active));
        return with_members(i, sync);
    }
    i.flag("cta");
    i.flag("aligned");
    if i.flag("sync") {
        i.immediate()?;
        return Ok(Action::Barrier(None));
    }
    i.require_flags(&["red"])?;
    let result: fn(u32, u32) -> u32 = match i.one_of(&["popc", "and", "or"]).ok_or_else(|| i.unsupported())? {
        "popc" => |votes, _| votes,
        "and" => |votes, threads| u32::from(votes == threads),
        _ => |votes, _| u32::from(votes > 0),
    };
    let ty = i.ty()?;
    let (destination, _, predicate) = (i.destination(ty)?, i.immediate()?, i.source(Type::PRED)?);
    Ok(Action::Barrier(Some(Tally { destination, predicate, result })))
}

/// Claims the member mask, which is the last operand.
fn with_members(i: &mut Decoding, op: Op) -> Result<Action, Fault> {
    Ok(Action::Collective(Some(i.source(Type::B32)?), op))
}

pub fn shuffle(i: &mut Decoding) -> Result<Action, Fault> {
    i.require_flags(&["sync", "b32"])?;
    match i.one_of(&["up", "down", "bfly", "idx"]).ok_or_else(|| i.unsupported())? {
        "up" => shuffle_by(i, |lane, b, _, bound| (lane - b, lane - b >= bound)),
        "down" => shuffle_by(i, |lane, b, _, bound| (lane + b, lane + b <= bound)),
        "bfly" => shuffle_by(i, |lane, b, _, bound| (lane ^ b, lane ^ b <= bound)),
        _ => shuffle_by(i, |lane, b, segment, bound| {
            let source = lane & segment | b & !segment;
            (source, source <= bound)
        }),
    }
}

/// `choose` gives a lane's source and whether that is in range, from the lane, `b`, the segment mask and the bound.
fn shuffle_by(
    i: &mut Decoding,
    choose: impl Fn(i32, i32, i32, i32) -> (i32, bool) + Send + Sync + 'static,
) -> Result<Action, Fault> {
    let (d, p) = i.destination_pair(Type::B32)?;
    let [a, b, c, members] = [i.source(Type::B32)?, i.source(Type::B32)?, i.source(Type::B32)?, i.source(Type::B32)?];
    let shuffle = op(
        #[inline(always)]
        move |context| {
            let registers = &mut context.registers;
            let (a, b, c) = (registers.read::<u32>(a), registers.read::<i32>(b), registers.read::<i32>(c));
            let choice = |lane: usize| {
                let (segment, clamp) = (c[lane] >> 8 & 31, c[lane] & 31);
                choose(lane as i32, b[lane] & 31, segment, lane as i32 & segment | clamp & !segment)
            };
            let sources = each_lane(|lane| if choice(lane).1 { choice(lane).0 as u32 } else { lane as u32 });
            let (members, active) = (registers.row(members), registers.active);
            let absent =
                (0..WARP).fold(0, |mask, lane| mask | (!(members[lane] & active) >> sources[lane] & 1) << lane);
            if let Some(lane) = lanes(absent & active).next() {
                context.lane = lane;
                let message = format!("a shuffle reads lane {}, which takes no part in it", sources[lane]);
                return Err(Fault::new(FaultKind::Divergence, message));
            }
            registers.write(d, each_lane(|lane| a[sources[lane] as usize % WARP]));
            if let Some(p) = p {
                registers.write(p, each_lane(|lane| choice(lane).1));
            }
            Ok(())
        },
    );
    Ok(Action::Collective(Some(members), shuffle))
}

pub fn vote(i: &mut Decoding) -> Result<Action, Fault> {
    i.require_flags(&["sync"])?;
    let result: fn(u32, u32) -> u32 = match i.one_of(&["all", "any", "uni", "ballot"]).ok_or_else(|| i.unsupported())? {
        "all" => |votes, voters| u32::from(votes == voters),
        "any" => |votes, _| u32::from(votes != 0),
        "uni" => |votes, voters| u32::from(votes == 0 || votes == voters),
        _ => |votes, _| votes,
    };
    let ty = i.ty()?;
    let (d, predicate, members) = (i.destination(ty)?, i.source(Type::PRED)?, i.source(Type::B32)?);
    let vote = compute!(|registers| {
        let (votes, members, active) = (registers.mask(predicate), *registers.row(members), registers.active);
        registers.write(d, each_lane(|lane| result(votes & members[lane] & active, members[lane] & active)));
    });
    Ok(Action::Collective(Some(members), vote))
}

pub fn reduce(i: &mut Decoding) -> Result<Action, Fault> {
    i.require_flags(&["sync"])?;
    let name = i.one_of(&["add", "min", "max", "and", "or", "xor"]);
    let combine: fn(i128, i128) -> i128 = match name.ok_or_else(|| i.unsupported())? {
        "add" => |a, b| a + b,
        "min" => i128::min,
        "max" => i128::max,
        "and" => |a, b| a & b,
        "or" => |a, b| a | b,
        _ => |a, b| a ^ b,
    };
    let ty = i.ty()?;
    i.require(ty.bits == 32 && !ty.is_float())?;
    let (d, a, members) = (i.destination(ty)?, i.source(ty)?, i.source(Type::B32)?);
    let reduce = compute!(|registers| {
        let (a, members, active) = (*registers.row(a), *registers.row(members), registers.active);
        let over = |mask: u32| lanes(mask & active).map(|lane| ty.integer(a[lane].into())).reduce(combine);
        let whole = over(u32::MAX);
        let results = members.map(|mask| if mask == u32::MAX { whole } else { over(mask) }.unwrap_or(0) as u32);
        registers.write(d, results);
    });
    Ok(Action::Collective(Some(members), reduce))
}

pub fn active_mask(i: &mut Decoding) -> Result<Op, Fault> {
    i.require_flags(&["b32"])?;
    let d = i.destination(Type::B32)?;
    Ok(compute!(|registers| registers.write(d, [registers.active; WARP])))
}
