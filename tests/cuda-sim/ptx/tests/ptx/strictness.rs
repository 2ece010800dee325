//! Each check catches a planted fault, and passes the same code once it is cured.

use ftc_sim_ptx::FaultKind::*;
use ftc_sim_ptx::Module;

use crate::harness::{Device, assert_cured, assert_fault, kernel, run};

const WRITE_OWN: &str = "st.shared.u32 [%own_smem], %t;";
const READ_NEXT_LANE: &str = "xor.b32 %r1, %t, 1; mad.lo.u32 %r1, %r1, 4, %smem; ld.shared.u32 %r0, [%r1];";
const READ_FIRST: &str = "ld.shared.u32 %r0, [%smem];";
const COPY_OWN: &str = "cp.async.ca.shared.global [%own_smem], [%own_in], 4;";
const READ_OWN: &str = "ld.shared.u32 %r0, [%own_smem];";
const BARRIER: &str = "bar.sync 0;";
const WARP_BARRIER: &str = "bar.warp.sync -1;";

#[test]
fn bounds() {
    assert_fault(OutOfBounds, 1, "st.global.u32 [%out+4096], 0;");
    assert_fault(OutOfBounds, 1, "ld.global.u8 %r0, [%in+-1];");
    assert_fault(OutOfBounds, 1, "st.shared.u32 [%smem+1024], 0;");
    assert_fault(OutOfBounds, 1, ".shared .align 4 .b8 next[64]; st.shared.u32 [%smem+1024], 0;");
    assert_fault(OutOfBounds, 1, ".local .align 4 .b8 own[8]; st.local.u32 [own+8], 0;");
    assert_fault(OutOfBounds, 1, "ld.param.u64 %d0, [output+8];");
}

#[test]
fn dynamic_shared_memory_is_as_long_as_the_launch_says() {
    let ptx = kernel(".extern .shared .align 16 .b8 extra[];", "st.shared.u32 [extra+60], 0;");
    let (kernel, mut device) = (Module::parse(&ptx).unwrap().kernel("test").unwrap(), Device::new(&[]));
    let mut launch = |bytes| kernel.launch([1; 3], [1; 3], bytes, &device.params(), &mut device.memory);
    launch(64).unwrap();
    assert_eq!(launch(60).unwrap_err().kind, OutOfBounds);
}

#[test]
fn alignment() {
    assert_fault(Misaligned, 1, "ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%in+8];");
    assert_fault(Misaligned, 1, "cp.async.cg.shared.global [%smem+4], [%in], 16;");
    assert_fault(Misaligned, 32, "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%smem+8];");
    assert_fault(Misaligned, 1, ".shared .align 4 .b8 loose[64]; st.shared.u64 [loose], 0;");
}

#[test]
fn unwritten_memory() {
    assert_cured(
        Unwritten,
        1,
        ["st.global.u16 [%in+1024], 0;", "st.global.u16 [%in+1026], 0;", "ld.global.u32 %r0, [%in+1024];"],
    );
    assert_cured(Unwritten, 32, ["", WRITE_OWN, READ_OWN]);
    let left_by_another_block = format!("setp.eq.u32 %p0, %b, 0; @%p0 {WRITE_OWN} {READ_OWN}");
    assert_eq!(Device::new(&[]).launch(&kernel("", &left_by_another_block), 2, 1).unwrap_err().kind, Unwritten);
}

#[test]
fn races_between_warps() {
    let by = |thread: u32, code: &str| format!("setp.eq.u32 %p0, %t, {thread}; @%p0 {code}");
    let (write, overwrite) = ("st.shared.u32 [%smem], 1;", "st.shared.u32 [%smem], 2;");
    // In either order of the warps, and with a warp's barrier being of no help.
    for (first, second) in [(0, 32), (32, 0)] {
        for (early, late) in
            [(overwrite, READ_FIRST), (READ_FIRST, overwrite), (overwrite, "st.shared.u32 [%smem], 3;")]
        {
            let before = format!("{write} {BARRIER} {} {WARP_BARRIER}", by(first, early));
            assert_cured(SharedRace, 64, [&before, BARRIER, &by(second, late)]);
        }
    }
    // The last reader is not the only one.
    assert_cured(
        SharedRace,
        64,
        [&format!("{write} {BARRIER} {READ_FIRST} {WARP_BARRIER}"), BARRIER, &by(63, overwrite)],
    );
    assert_cured(SharedRace, 64, [&format!("{write} {BARRIER} red.shared.add.u32 [%smem], 1;"), BARRIER, READ_FIRST]);
}

#[test]
fn races_within_a_warp() {
    assert_cured(SharedRace, 32, [WRITE_OWN, WARP_BARRIER, READ_NEXT_LANE]);
    assert_cured(SharedRace, 32, [&format!("{WRITE_OWN} {BARRIER} {READ_NEXT_LANE}"), WARP_BARRIER, WRITE_OWN]);
    assert_cured(SharedRace, 32, [WRITE_OWN, WARP_BARRIER, "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%smem];"]);
    assert_fault(SharedRace, 2, "st.shared.u32 [%smem], %t;");
    assert_fault(
        SharedRace,
        32,
        &format!("{WRITE_OWN} setp.lt.u32 %p0, %t, 16; @%p0 bar.warp.sync 0xffff; {READ_FIRST}"),
    );
}

#[test]
fn asynchronous_copies() {
    let (commit, wait) = ("cp.async.commit_group;", "cp.async.wait_group 0;");
    assert_cured(CopyInFlight, 32, [&format!("{COPY_OWN} {commit} {BARRIER}"), wait, READ_OWN]);
    assert_cured(CopyInFlight, 32, [COPY_OWN, commit, &format!("{wait} {READ_OWN}")]);
    assert_cured(
        CopyInFlight,
        32,
        [&format!("{COPY_OWN} {commit}"), commit, &format!("cp.async.wait_group 1; {READ_OWN}")],
    );
    assert_cured(CopyInFlight, 32, [COPY_OWN, "cp.async.wait_all;", WRITE_OWN]);
    assert_cured(SharedRace, 64, [&format!("{COPY_OWN} {commit} {BARRIER} {wait}"), BARRIER, READ_FIRST]);
    assert_cured(SharedRace, 32, [&format!("{WRITE_OWN} {BARRIER} {READ_NEXT_LANE}"), BARRIER, COPY_OWN]);
}

#[test]
fn races_between_blocks() {
    let launch = |body: &str| Device::new(&[]).launch(&kernel("", body), 2, 1).map(|_| ()).map_err(|fault| fault.kind);
    assert_eq!(launch("st.global.u32 [%out], %b;"), Err(GlobalRace));
    assert_eq!(launch("ld.global.u32 %r0, [%out]; st.global.u32 [%out], 1;"), Err(GlobalRace));
    assert_eq!(launch("st.global.u32 [%out], 1;"), Ok(()));
}

#[test]
fn divergence() {
    let skip = |from: u32, code: &str| format!("setp.ge.u32 %p0, %t, {from}; @%p0 bra skip; {code} skip:");
    assert_fault(Divergence, 32, &skip(16, BARRIER));
    assert_fault(Divergence, 64, &skip(32, BARRIER));
    assert_fault(Divergence, 64, &format!("{} {BARRIER}", skip(32, "bar.sync 0; ret;")));
    assert_fault(Divergence, 32, &skip(16, "shfl.sync.bfly.b32 %r0, %t, 16, 31, -1;"));
    assert_fault(Divergence, 32, &format!("{} {BARRIER}", skip(16, WARP_BARRIER)));
    assert_fault(Divergence, 32, "shfl.sync.bfly.b32 %r0, %t, 1, 31, 0xffff;");
    assert_fault(Divergence, 31, "movmatrix.sync.aligned.m8n8.trans.b16 %r0, %t;");
    run(32, &skip(16, "shfl.sync.bfly.b32 %r0, %t, 8, 31, 0xffff;")).unwrap();
}

#[test]
fn endless_loops_and_traps() {
    assert_fault(Runaway, 1, "again: bra again;");
    assert_fault(Trap, 1, "trap;");
}

#[test]
fn launch_limits() {
    let mut device = Device::new(&[]);
    let mut launch = |bounds: &str, grid, block, shared, params: usize| {
        let ptx = kernel("", "").replace("output) {", &format!("output) {bounds} {{"));
        let kernel = Module::parse(&ptx).unwrap().kernel("test").unwrap();
        kernel.launch(grid, block, shared, &device.params()[..params], &mut device.memory).map_err(|fault| fault.kind)
    };
    assert_eq!(launch("", [1; 3], [16, 1, 64], 226 << 10, 16), Ok(()));
    assert_eq!(launch("", [0, 1, 1], [1; 3], 0, 16), Err(Launch));
    assert_eq!(launch("", [1, 65536, 1], [1; 3], 0, 16), Err(Launch));
    assert_eq!(launch("", [1; 3], [33, 32, 1], 0, 16), Err(Launch));
    assert_eq!(launch("", [1; 3], [1, 1, 65], 0, 16), Err(Launch));
    assert_eq!(launch("", [1; 3], [1; 3], 227 << 10, 16), Err(Launch));
    assert_eq!(launch("", [1; 3], [1; 3], 0, 8), Err(Launch));
    assert_eq!(launch(".maxntid 64, 1, 1", [1; 3], [65, 1, 1], 0, 16), Err(Launch));
    assert_eq!(launch(".reqntid 64", [1; 3], [32, 1, 1], 0, 16), Err(Launch));
}

#[test]
fn what_is_not_modelled_is_refused_even_if_it_never_runs() {
    for code in [
        "atom.global.add.f32 %r0, [%out], 1.0;",
        "red.global.add.noftz.bf16x2 [%out], %r0;",
        "dp4a.u32.u32 %r0, %r1, %r2, %r3;",
        "add.sat.s32 %r0, %r1, %r2;",
        "prmt.b32.f4e %r0, %r1, %r2, %r3;",
        "bar.sync 1, 64;",
        "mov.u32 %r0, %clock;",
    ] {
        assert_fault(Unsupported, 1, &format!("ret; {code}"));
    }
    assert_fault(Syntax, 1, "bra nowhere;");
    assert_fault(Syntax, 1, "add.s64 %d0, %r0, 1;");
    assert_eq!(Module::parse(&kernel("", "")).unwrap().kernel("other").err().unwrap().kind, UnknownKernel);
    assert_eq!(Module::from_cubin(b"not ELF").err().unwrap().kind, Syntax);
}

#[test]
fn truncated_text_is_refused() {
    let ptx = kernel("", "");
    for len in 0..ptx.len() {
        assert!(Module::parse(&ptx[..len]).and_then(|module| module.kernel("test")).is_err());
    }
}

#[test]
fn a_fault_says_where() {
    let mut device = Device::new(&[]);
    let guard = device.output + 4 * (64 + 37);
    device.memory.forbid(guard, 4).unwrap();
    let body = "mad.wide.u32 %d0, %b, 256, %own_out;\n.loc 1 42 7\nst.global.u32 [%d0], 0;";
    let fault = device.launch(&kernel(".file 1 \"norm.cu\"", body), 2, 64).unwrap_err();
    assert_eq!(
        fault.to_string(),
        format!(
            "write of a guard range (offset 404 in an allocation of 4096 bytes); address {guard:#x}; kernel test; \
             block [1, 0, 0]; thread [37, 0, 0]; at norm.cu:42; PTX line 14: `st.global.u32 [%d0], 0;`"
        )
    );
}
