//! Each ISA's primitives against the plain arrays' of its width, and the functions built on them against scalars.

use ftc_ir::op::Dropout;
use half::bf16;

use super::array::Array;
use super::*;

type Lanes = [u32; MAX_LANES];

fn vector<S: Simd>(lanes: Lanes) -> S {
    // SAFETY: no vector is longer than the array.
    unsafe { S::load(lanes.as_ptr().cast()) }
}

fn lanes<S: Simd>(vector: S) -> Lanes {
    let mut lanes = [0; MAX_LANES];
    // SAFETY: no vector is longer than the array.
    unsafe { vector.store(lanes.as_mut_ptr().cast()) };
    lanes
}

fn noise(seed: u32) -> Lanes {
    std::array::from_fn(|lane| Dropout::mix(seed * 16 + lane as u32))
}

/// The result of every primitive. Arithmetic gets small whole numbers, on which it is exact.
fn primitives<S: Simd>(seed: u32) -> Vec<(&'static str, Lanes)> {
    let [a, b, c, d] = [0, 1, 2, 3].map(|operand| vector::<S>(noise(4 * seed + operand)));
    let whole = |operand| noise(4 * seed + operand).map(|bits| ((bits % 99) as f32 + 1.0).to_bits());
    let [x, y, z] = [0, 1, 2].map(|operand| vector::<S>(whole(operand)));
    let (memory, mut halves, mut rounded) = ([noise(seed), whole(0), whole(1)], [0; MAX_LANES], [0; MAX_LANES]);
    let (bytes, nan) = (memory.as_ptr().cast::<u8>(), S::splat(f32::NAN));
    // SAFETY: the memory is 192 bytes, and no vector of halves is longer than the arrays.
    let loads = unsafe {
        a.shift_right(16).store_halves(halves.as_mut_ptr().cast());
        (x / y).store_bf16(rounded.as_mut_ptr().cast());
        [
            ("load_halves", S::load_halves(bytes.add(2).cast())),
            ("load_quads", S::load_quads(bytes.add(3), 41)),
            ("load_nibbles", S::load_nibbles(bytes.add(1)).and(S::bits(15))),
        ]
    };
    let mut results = vec![
        ("arithmetic", (x - y) * z + x / y),
        ("mul_add", x.mul_add(y, z)),
        ("sqrt", x.sqrt()),
        ("max", nan.max(x.max(y))),
        ("max of NaN", x.max(nan).if_nan(x, y)),
        ("logic", a.and(b).or(c).xor(d)),
        ("wrapping", a.wrapping_mul(b).wrapping_add(c)),
        ("shifts", a.shift_left(seed % 32).or(b.shift_right(seed % 32))),
        ("if_below", a.if_below(b, c, a.if_below(a, x, d))),
        ("if_nan", a.or(S::bits(0x7f00_0000)).if_nan(x, y)),
        ("zip_low", a.zip_low(b)),
        ("zip_high", a.zip_high(b)),
        ("look_up", a.look_up(&math::table(&whole(3).map(f32::from_bits)))),
    ];
    results.extend(loads);
    if S::PAIRED {
        results.extend([("pair", (x / y).pair(z / x)), ("dot", x.pair(y).dot(z.pair(x), y))]);
    } else {
        results.push(("dot", x.dot(y, z)));
    }
    let results = results.into_iter().map(|(name, vector)| (name, lanes(vector)));
    results.chain([("store_halves", halves), ("store_bf16", rounded)]).collect()
}

fn check_functions<S: Simd>() {
    for x in (-87_000..88_000).map(|thousandths| thousandths as f32 / 1000.1) {
        let (found, wanted) = (math::exp(S::splat(x)).first(), f64::from(x).exp());
        let last_place = f64::from(found.next_up()) - f64::from(found);
        assert!((f64::from(found) - wanted).abs() < 1.25 * last_place, "exp({x}) is {found}, not {wanted}");
    }
    assert_eq!(math::exp(S::splat(f32::NEG_INFINITY)).first(), 0.0);
    assert!(math::exp(S::splat(f32::NAN)).first().is_nan());

    for high in 0..=u32::from(u16::MAX) {
        for x in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff].map(|low| f32::from_bits(high << 16 | low)) {
            let (found, wanted) = (math::bf16_bits(S::splat(x)).shift_left(16).first(), bf16::from_f32(x).to_f32());
            assert!(found.to_bits() == wanted.to_bits() || found.is_nan() && x.is_nan(), "{x} rounds to {found}");
            let found = math::bf16_precision(S::splat(x)).first();
            let promised = !x.is_subnormal() && x.abs() < 2f32.powi(111);
            assert!(found == wanted || !promised && (x.is_subnormal() || !found.is_finite()), "{x} becomes {found}");
        }
    }
}

fn check<S: Simd, Model: Simd>() {
    for seed in 0..200 {
        for (found, wanted) in primitives::<S>(seed).into_iter().zip(primitives::<Model>(seed)) {
            assert_eq!(found, wanted);
        }
    }
    check_functions::<S>();
}

#[test]
fn every_level_of_this_machine_computes_what_the_trait_says() {
    check_functions::<Portable>();
    check_functions::<Array<16, true>>();
    #[cfg(target_arch = "x86_64")]
    {
        if Avx2::is_detected() {
            check::<Avx2, Array<8, false>>();
        }
        if Avx512::<false>::is_detected() {
            check::<Avx512<false>, Array<16, false>>();
        }
        if Avx512::<true>::is_detected() {
            check::<Avx512<true>, Array<16, true>>();
        }
    }
}
