//! Loads, stores, atomics and copies that are in order.

use ftc_sim_ptx::{FaultKind, Memory};

use crate::harness::{Device, assert_each, kernel, run, upload};

#[test]
fn vectors_and_narrow_elements() {
    let output = run(
        1,
        "ld.global.nc.v4.u32 {%r0, %r1, _, %r3}, [%in+16]; st.global.v4.u32 [%out], {%r3, %r1, %r0, 0x80ff};
        ld.global.s8 %d0, [%out+13]; ld.global.v2.u8 {%h0, %h1}, [%out+12]; st.global.v4.u16 [%out+24], {%h1, -1, 1, %h0};
        st.global.u64 [%out+16], %d0; ld.global.v2.u64 {%d1, %d2}, [%in]; st.global.v2.u64 [%out+32], {%d2, %d1};",
    );
    assert_eq!(output.unwrap()[..12], [7, 5, 4, 0x80ff, !127, !0, 0xffff_0080, 0x00ff_0001, 2, 3, 0, 1]);
}

#[test]
fn generic_addresses_reach_each_space() {
    let shared =
        "cvt.u64.u32 %d0, %own_smem; cvta.shared.u64 %d0, %d0; st.u32 [%d0], %t; ld.shared.u32 %r0, [%own_smem];";
    assert_each(64, shared, |t| t);
    let local = ".local .align 4 .b8 own[8]; mov.u64 %d0, own; cvta.local.u64 %d0, %d0; st.u32 [%d0+4], %t;
        bar.sync 0; ld.local.u32 %r0, [own+4];";
    assert_each(64, local, |t| t);
    assert_each(64, "ld.u32 %r0, [%own_in+8];", |t| t + 2);
}

#[test]
fn module_tables() {
    let tables = ".const .align 4 .b8 a[8] = {1, 0, 0, 0, 2}; .global .align 4 .u32 b[2] = {30, 40};";
    let body = "mov.u64 %d0, a; mad.wide.u32 %d0, %t, 4, %d0; ld.const.u32 %r0, [%d0];
        mov.u64 %d0, b; mad.wide.u32 %d0, %t, 4, %d0; ld.global.nc.u32 %r1, [%d0];
        add.u32 %r0, %r0, %r1; st.global.u32 [%own_out], %r0;";
    assert_eq!(Device::new(&[]).launch(&kernel(tables, body), 1, 2).unwrap()[..2], [31, 42]);
}

#[test]
fn atomics_do_not_race_with_one_another() {
    let body = "st.shared.u32 [%own_smem], 0; bar.sync 0; red.shared.add.u32 [%smem], 2; bar.sync 0;
        ld.shared.u32 %r0, [%smem]; atom.global.add.u32 %r1, [%out], %r0; atom.global.max.u32 %r1, [%out+4], %r1;
        atom.global.cas.b32 %r1, [%out+8], 0, 9; red.global.min.s32 [%out+12], -4;";
    let output = Device::new(&[]).launch(&kernel("", body), 3, 64).unwrap();
    assert_eq!(output[..4], [128 * 192, 128 * 191, 9, -4i32 as u32]);
}

#[test]
fn a_short_copy_is_filled_with_zeros() {
    let body = "mad.lo.u32 %r1, %t, 16, %smem; shl.b32 %r2, %t, 2; min.u32 %r2, %r2, 16;
        cp.async.cg.shared.global.L2::128B [%r1], [%in+16], 16, %r2; cp.async.wait_all; bar.sync 0;
        ld.shared.u32 %r0, [%own_smem];";
    assert_each(32, body, |t| if t % 4 < t / 4 { 4 + t % 4 } else { 0 });
}

#[test]
fn the_host_is_checked_too() {
    let mut memory = Memory::default();
    let (source, copy) = (memory.allocate(8), upload(&mut memory, &[9; 8]));
    memory.write(source, &[1, 2]).unwrap();
    memory.restore(copy, &memory.snapshot(source, 4).unwrap()).unwrap();
    assert_eq!(memory.read(copy, 2).unwrap(), [1, 2]);
    assert_eq!(memory.read(copy, 3).unwrap_err().kind, FaultKind::Unwritten);
    assert_eq!(memory.write(copy + 7, &[0; 2]).unwrap_err().kind, FaultKind::OutOfBounds);
    memory.forbid(copy + 6, 1).unwrap();
    assert_eq!(memory.snapshot(copy, 8).unwrap_err().kind, FaultKind::Guard);
    memory.forget(copy, 8).unwrap();
    memory.write(copy, &[0; 8]).unwrap();
    assert_eq!(memory.allocation(copy + 7), Some(copy..copy + 8));
    assert_eq!(memory.free(copy), Ok(8));
    assert_eq!(memory.read(copy, 1).unwrap_err().kind, FaultKind::OutOfBounds);
}
