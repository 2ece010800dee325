//! Divergence, calls, and instructions across lanes.

use crate::harness::{Device, assert_each, kernel};

#[test]
fn lanes_leave_a_loop_at_different_times_and_rejoin() {
    let body = "mov.u32 %r0, 0; mov.u32 %r1, 0;
        again: add.u32 %r0, %r0, %r1; add.u32 %r1, %r1, 1; setp.le.u32 %p0, %r1, %t; @%p0 bra again;
        activemask.b32 %r1; popc.b32 %r1, %r1; add.u32 %r0, %r0, %r1;";
    assert_each(40, body, |t| t * (t + 1) / 2 + if t < 32 { 32 } else { 8 });
}

#[test]
fn a_shuffle_waits_for_lanes_in_code_placed_after_it() {
    let body = "mov.u32 %r1, %t; setp.lt.u32 %p0, %t, 16; @%p0 bra cold;
        back: shfl.sync.bfly.b32 %r0, %r1, 16, 31, -1; bra done;
        cold: add.u32 %r1, %r1, 100; bra back;
        done:";
    assert_each(32, body, |t| if t < 16 { t + 16 } else { t + 84 });
}

#[test]
fn shuffles_keep_to_their_segments() {
    assert_each(32, "shfl.sync.idx.b32 %r0, %t, 11, 0x181f, -1;", |t| t / 8 * 8 + 3);
    assert_each(32, "shfl.sync.up.b32 %r0, %t, 2, 0x1800, -1;", |t| if t % 8 < 2 { t } else { t - 2 });
    assert_each(32, "shfl.sync.down.b32 %r0, %t, 2, 0x181f, -1;", |t| if t % 8 < 6 { t + 2 } else { t });
    assert_each(32, "shfl.sync.down.b32 %r1|%p0, %t, 5, 31, -1; selp.u32 %r0, 1, 0, %p0;", |t| u32::from(t < 27));
}

#[test]
fn votes_and_reductions() {
    let few = "setp.lt.u32 %p0, %t, 5;";
    let by_warp = |first, second| move |t| if t < 32 { first } else { second };
    assert_each(64, &format!("{few} vote.sync.ballot.b32 %r0, !%p0, -1;"), by_warp(!31, !0));
    assert_each(64, &format!("{few} vote.sync.any.pred %p1, %p0, -1; selp.u32 %r0, 1, 0, %p1;"), by_warp(1, 0));
    assert_each(64, &format!("{few} vote.sync.all.pred %p1, !%p0, -1; selp.u32 %r0, 1, 0, %p1;"), by_warp(0, 1));
    assert_each(64, "redux.sync.add.u32 %r0, %t, -1;", by_warp(496, 1520));
    assert_each(70, &format!("{few} bar.red.popc.u32 %r0, 0, !%p0;"), |_| 65);
}

#[test]
fn a_branch_table_sends_each_lane_its_way() {
    let body = "rem.u32 %r1, %t, 2; table: .branchtargets even, odd; brx.idx %r1, table;
        odd: mov.u32 %r0, 7; bra done;
        even: mov.u32 %r0, 9;
        done:";
    assert_each(32, body, |t| [9, 7][t as usize % 2]);
}

#[test]
fn a_function_returns_early_for_some_lanes() {
    let function = ".func (.param .b32 result) halve_if_even(.param .b32 x) {
        .reg .b32 %r<2>; .reg .pred %p0;
        ld.param.u32 %r0, [x]; st.param.b32 [result], %r0; and.b32 %r1, %r0, 1; setp.eq.u32 %p0, %r1, 1; @%p0 ret;
        shr.u32 %r0, %r0, 1; st.param.b32 [result+0], %r0; ret; }";
    let call = "{ .param .b32 a; .param .b32 r; st.param.b32 [a], %r1;
        call.uni (r), halve_if_even, (a); ld.param.b32 %r1, [r]; }";
    let body = format!("mov.u32 %r1, %t; {call} {call} st.global.u32 [%own_out], %r1;");
    let output = Device::new(&[]).launch(&kernel(function, &body), 1, 9).unwrap();
    assert_eq!(output[..9], [0, 1, 1, 3, 1, 5, 3, 7, 2]);
}

#[test]
fn threads_and_blocks_are_numbered_with_x_fastest() {
    let body = "mov.u32 %r0, %tid.z; mad.lo.u32 %r0, %r0, 3, %tid.y; mad.lo.u32 %r0, %r0, %ntid.x, %t;
        mov.u32 %r1, %ctaid.z; mad.lo.u32 %r1, %r1, %nctaid.y, %ctaid.y; mad.lo.u32 %r1, %r1, 2, %b;
        mad.lo.u32 %r0, %r1, 60, %r0; mad.wide.u32 %d0, %r0, 4, %out; st.global.u32 [%d0], %laneid;";
    let mut device = Device::new(&[]);
    let kernel = ftc_sim_ptx::Module::parse(&kernel("", body)).unwrap().kernel("test").unwrap();
    kernel.launch([2, 3, 2], [5, 3, 4], 0, &device.params(), &mut device.memory).unwrap();
    let output = crate::harness::words(device.memory.read(device.output, 4 * 720).unwrap());
    assert_eq!(output, Vec::from_iter((0..720).map(|index| index % 60 % 32)));
}
