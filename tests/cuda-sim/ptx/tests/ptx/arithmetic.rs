//! Single instructions, with results worked out from the PTX ISA.

use crate::harness::run;

/// Each case leaves its result in the first register that it names: `%p0`, `%h0`, `%r0` or `%d0`.
#[track_caller]
fn check(cases: &[(&str, u64)]) {
    for &(code, expected) in cases {
        let store = match &code[code.find('%').unwrap()..][..2] {
            "%p" => "selp.u32 %r0, 1, 0, %p0; st.global.u32 [%out], %r0;",
            "%h" => "st.global.u16 [%out], %h0;",
            "%r" => "st.global.u32 [%out], %r0;",
            _ => "st.global.u64 [%out], %d0;",
        };
        let output = run(1, &format!("{code}; {store}")).unwrap_or_else(|fault| panic!("{fault}"));
        let result = u64::from(output[1]) << 32 | u64::from(output[0]);
        assert_eq!(result, expected, "{code}: {result:#x}, not {expected:#x}");
    }
}

#[test]
fn integers() {
    check(&[
        ("add.s64 %d0, 0xffffffff, 1", 1 << 32),
        ("sub.u16 %h0, 0, 1", 0xffff),
        ("mul.lo.s32 %r0, -3, 5", -15i32 as u32 as u64),
        ("mul.hi.u32 %r0, -1, -1", 0xffff_fffe),
        ("mul.hi.s32 %r0, -1, 1", 0xffff_ffff),
        ("mul.hi.u64 %d0, -1, -1", u64::MAX - 1),
        ("mul.wide.s32 %d0, -2, 3", -6i64 as u64),
        ("mul.wide.u32 %d0, -1, 2", 0x1_ffff_fffe),
        ("mul.wide.s16 %r0, 0xffff, 2", 0xffff_fffe),
        ("mad.wide.s32 %d0, -1, 2, 10", 8),
        ("div.s32 %r0, -7, 2", -3i32 as u32 as u64),
        ("rem.s32 %r0, -7, 2", 0xffff_ffff),
        ("div.u64 %d0, -1, 2", u64::MAX / 2),
        ("min.s16 %h0, 0x8000, 1", 0x8000),
        ("min.u32 %r0, -1, 1", 1),
        ("abs.s32 %r0, -5", 5),
        ("add.cc.u32 %r0, -1, 1; addc.cc.u32 %r0, -1, 0; addc.u32 %r0, 5, 0", 6),
        ("sub.cc.u32 %r0, 0, 1; subc.u32 %r0, 5, 1", 3),
        ("mad.lo.cc.u32 %r0, -1, -1, -1; madc.hi.u32 %r0, -1, -1, 0", 0xffff_ffff),
    ]);
}

#[test]
fn bits() {
    check(&[
        ("shl.b32 %r0, 1, 32", 0),
        ("shr.s32 %r0, -8, 40", 0xffff_ffff),
        ("shr.u16 %h0, -1, 4", 0x0fff),
        ("shr.s64 %d0, -8, 1", -4i64 as u64),
        ("shf.l.wrap.b32 %r0, 0x12345678, 0x9abcdef0, 40", 0xbcde_f012),
        ("shf.r.wrap.b32 %r0, 0x12345678, 0x9abcdef0, 8", 0xf012_3456),
        ("shf.l.clamp.b32 %r0, 1, 2, 40", 1),
        ("shf.r.clamp.b32 %r0, 1, 2, 40", 2),
        ("lop3.b32 %r0, 0xf0, 0xcc, 0xaa, 0x1a", 0x1a),
        ("lop3.b32 %r0, 0xff00, 0x0ff0, 1, 0xea", 0x0f01),
        ("prmt.b32 %r0, 0x33221100, 0x77665544, 0x7140", 0x7711_4400),
        ("prmt.b32 %r0, 0x7f80, 0, 0x0198", 0x807f_00ff),
        ("bfe.u32 %r0, 0xabcd, 4, 8", 0xbc),
        ("bfe.s32 %r0, 0xabcd, 4, 8", 0xffff_ffbc),
        ("bfe.s32 %r0, 0x80000000, 28, 8", 0xffff_fff8),
        ("bfe.s32 %r0, -1, 4, 0", 0),
        ("bfe.u64 %d0, -1, 60, 8", 15),
        ("bfi.b32 %r0, 0x15, 0xffff, 4, 4", 0xff5f),
        ("popc.b64 %r0, -1", 64),
        ("clz.b32 %r0, 0", 32),
        ("brev.b32 %r0, 1", 1 << 31),
        ("bfind.u32 %r0, 0", 0xffff_ffff),
        ("bfind.s32 %r0, -9", 3),
        ("bfind.shiftamt.u32 %r0, 8", 28),
        ("mov.b32 %r0, {-1, 2}", 0x2_ffff),
        ("mov.b64 {%r1, %r0}, 0x500000007", 5),
    ]);
}

#[test]
fn comparisons() {
    check(&[
        ("setp.lt.s32 %p0, -1, 0", 1),
        ("setp.lo.u32 %p0, -1, 0", 0),
        ("setp.eq.b16 %p0, 0x10001, 1", 1),
        ("setp.ne.f32 %p0, 0f7FC00000, 0f00000000", 0),
        ("setp.neu.f32 %p0, 0f7FC00000, 0f00000000", 1),
        ("setp.nan.f64 %p0, 1.0, 2.0", 0),
        ("setp.gt.ftz.f32 %p0, 0f00000001, 0f00000000", 0),
        ("mov.pred %p1, 0; setp.gt.and.s32 %p2|%p0, 1, 2, !%p1", 1),
    ]);
}

#[test]
fn floats_round_as_told() {
    check(&[
        ("add.rn.f32 %r0, 0f3F800000, 0f33800000", 0x3f80_0000),
        ("add.rp.f32 %r0, 0f3F800000, 0f00000001", 0x3f80_0001),
        ("sub.rz.f32 %r0, 0f3F800000, 0f00000001", 0x3f7f_ffff),
        ("sub.rm.f32 %r0, 1.0, 1.0", 0x8000_0000),
        ("fma.rm.f32 %r0, 0f80000001, 0f00000001, 1.0", 0x3f7f_ffff),
        ("fma.rn.f32 %r0, 0f3F800001, 0f3F800001, 0fBF800002", 0x2880_0000),
        ("mul.rz.f32 %r0, 0f7F7FFFFF, 2.0", 0x7f7f_ffff),
        ("mul.rp.f32 %r0, 0f7F7FFFFF, 2.0", 0x7f80_0000),
        ("mul.rp.f32 %r0, 0f00000001, 0f00000001", 1),
        ("mul.rz.f32 %r0, 0fFF800000, 2.0", 0xff80_0000),
        ("mul.ftz.f32 %r0, 0f80800000, 0.5", 0x8000_0000),
        ("div.rn.f32 %r0, 1.0, 3.0", 0x3eaa_aaab),
        ("div.rz.f32 %r0, 1.0, 3.0", 0x3eaa_aaaa),
        ("div.approx.f32 %r0, 0f7F000000, 0f7F000000", 0),
        ("sqrt.rp.f32 %r0, 2.0", 0x3fb5_04f4),
        ("add.sat.f32 %r0, 1.0, 1.0", 0x3f80_0000),
        ("add.f32 %r0, 0f7F800000, 0fFF800000", 0x7fff_ffff),
        ("max.f32 %r0, 0f7FC00000, 1.0", 0x3f80_0000),
        ("max.NaN.f32 %r0, 1.0, 0f7FC00000", 0x7fff_ffff),
        ("min.f32 %r0, 0f00000000, 0f80000000", 0x8000_0000),
        ("copysign.f32 %r0, -1.0, 2.0", 0xc000_0000),
        ("ex2.approx.ftz.f32 %r0, 0fFF800000", 0),
        ("lg2.approx.f32 %r0, 8.0", 0x4040_0000),
        ("rsqrt.approx.f32 %r0, 4.0", 0x3f00_0000),
        ("add.rz.f64 %d0, 1.0, 0d8000000000000001", 0x3fef_ffff_ffff_ffff),
        ("div.rp.f64 %d0, 1.0, 3.0", 0x3fd5_5555_5555_5556),
        // 1.5 × 1.0078125 is a tie, which the tiny addend breaks downward.
        ("mov.b16 %h0, 0x3fc0; mov.b16 %h1, 0x3f81; mov.b16 %h2, 0x8001; fma.rn.bf16 %h0, %h0, %h1, %h2", 0x3fc1),
        ("mov.b32 %r0, 0x7bff3c00; add.f16x2 %r0, %r0, %r0", 0x7c00_4000),
    ]);
}

#[test]
fn conversions() {
    check(&[
        ("cvt.s64.s32 %d0, -1", u64::MAX),
        ("cvt.u64.u32 %d0, -1", 0xffff_ffff),
        ("cvt.s32.s8 %r0, 0x180", 0xffff_ff80),
        ("cvt.sat.u8.s32 %r0, 300", 255),
        ("cvt.rni.s32.f32 %r0, 2.5", 2),
        ("cvt.rmi.s32.f32 %r0, -0.5", 0xffff_ffff),
        ("cvt.rzi.u32.f32 %r0, -5.0", 0),
        ("cvt.rzi.s32.f32 %r0, 0f7F800000", 0x7fff_ffff),
        ("cvt.rzi.s32.f32 %r0, 0f7FC00000", 0),
        ("cvt.rpi.f32.f32 %r0, 1.25", 0x4000_0000),
        ("cvt.sat.f32.f32 %r0, 0f7FC00000", 0),
        ("cvt.rn.f32.u32 %r0, -1", 0x4f80_0000),
        ("cvt.rz.f32.u64 %r0, -1", 0x5f7f_ffff),
        ("cvt.rn.f32.f64 %r0, 0.1", 0x3dcc_cccd),
        ("cvt.rn.bf16.f32 %h0, 0f3F808000", 0x3f80),
        ("cvt.rn.bf16.f32 %h0, 0f3F818000", 0x3f82),
        ("cvt.rz.bf16.f32 %h0, 0f3F81FFFF", 0x3f81),
        ("cvt.rn.bf16.f32 %h0, 0fFFC00000", 0x7fff),
        ("cvt.rn.bf16x2.f32 %r0, 1.0, 2.0", 0x3f80_4000),
        ("cvt.rn.relu.f16x2.f32 %r0, 1.0, -2.0", 0x3c00_0000),
        ("cvt.rn.f16.f32 %h0, 65520.0", 0x7c00),
        ("cvt.rz.f16.f32 %h0, 70000.0", 0x7bff),
        ("cvt.rn.f16.f32 %h0, 0f33000001", 1),
        ("cvt.rn.f16.f64 %h0, 0d3FF0020000000001", 0x3c01),
        ("mov.b32 %r0, 0x8001; cvt.f32.f16 %r0, %r0", 0xb380_0000),
        ("mov.b32 %r0, 0xfc00; cvt.f32.f16 %r0, %r0", 0xff80_0000),
    ]);
}
