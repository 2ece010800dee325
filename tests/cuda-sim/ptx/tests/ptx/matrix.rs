//! Fragment layouts, element by element as the PTX ISA gives them.

use half::{bf16, f16};

use crate::harness::{Device, kernel};

/// Row and column of element `i` of a lane's fragment of A.
fn a_place(lane: usize, i: usize) -> (usize, usize) {
    let row = if matches!(i, 0 | 1 | 4 | 5) { lane >> 2 } else { (lane >> 2) + 8 };
    (row, lane % 4 * 2 + (i & 1) + if i >= 4 { 8 } else { 0 })
}

fn b_place(lane: usize, i: usize) -> (usize, usize) {
    (lane % 4 * 2 + (i & 1) + if i >= 2 { 8 } else { 0 }, lane >> 2)
}

fn c_place(lane: usize, i: usize) -> (usize, usize) {
    ((lane >> 2) + if i >= 2 { 8 } else { 0 }, lane % 4 * 2 + (i & 1))
}

fn check_mma(ty: &str, narrow: fn(f32) -> u16, depth: usize) {
    let a = |(row, k): (usize, usize)| (row * 16 + k) as f32 - 100.0;
    let b = |(k, column): (usize, usize)| ((k * 8 + column) * 37 % 131) as f32;
    let c = |(row, column): (usize, usize)| (row * 8 + column) as f32 * 0.5;
    let pair = |low: f32, high: f32| u32::from(narrow(low)) | u32::from(narrow(high)) << 16;
    let mut input = Vec::new();
    for lane in 0..32 {
        input.extend((0..4).map(|at| pair(a(a_place(lane, 2 * at)), a(a_place(lane, 2 * at + 1)))));
        input.extend((0..4).map(|at| c(c_place(lane, at)).to_bits()));
        input.extend((0..2).map(|at| pair(b(b_place(lane, 2 * at)), b(b_place(lane, 2 * at + 1)))));
        input.extend([0, 0]);
    }
    let operands = if depth == 16 { "{%r0, %r1, %r2, %r3}, {%r8, %r9}" } else { "{%r0, %r1}, {%r8}" };
    let sums = "{%r4, %r5, %r6, %r7}";
    let body = format!(
        "mad.wide.u32 %d0, %t, 48, %in; ld.global.v4.u32 {{%r0, %r1, %r2, %r3}}, [%d0];
        ld.global.v4.u32 {sums}, [%d0+16]; ld.global.v2.u32 {{%r8, %r9}}, [%d0+32];
        mma.sync.aligned.m16n8k{depth}.row.col.f32.{ty}.{ty}.f32 {sums}, {operands}, {sums};
        mad.wide.u32 %d0, %t, 16, %out; st.global.v4.u32 [%d0], {sums};"
    );
    let output = Device::new(&input).launch(&kernel("", &body), 1, 32).unwrap();
    for (at, &bits) in output[..128].iter().enumerate() {
        let (row, column) = c_place(at / 4, at % 4);
        let expected = c((row, column)) + (0..depth).map(|k| a((row, k)) * b((k, column))).sum::<f32>();
        assert_eq!(f32::from_bits(bits), expected, "{ty}, depth {depth}, row {row}, column {column}");
    }
}

#[test]
fn mma() {
    for depth in [8, 16] {
        check_mma("bf16", |value| bf16::from_f32(value).to_bits(), depth);
        check_mma("f16", |value| f16::from_f32(value).to_bits(), depth);
    }
}

#[test]
fn ldmatrix() {
    // Each element holds its own index, and lane `l` points at row `31 - l`.
    let input = Vec::from_iter((0..128).map(|word| (2 * word) | (2 * word + 1) << 16));
    let element = |tile: u32, row: u32, column: u32| (31 - (8 * tile + row)) * 8 + column;
    for (tiles, registers) in [(1, "%r0"), (2, "%r0, %r1"), (4, "%r0, %r1, %r2, %r3")] {
        for (modifier, afterwards, transposed) in
            [("", "", false), (".trans", "", true), ("", "movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r0;", true)]
        {
            let body = format!(
                "ld.global.u32 %r0, [%own_in]; st.shared.u32 [%own_smem], %r0; bar.sync 0;
                mad.lo.s32 %r4, %laneid, -16, %smem;
                ldmatrix.sync.aligned.m8n8.x{tiles}{modifier}.shared.b16 {{{registers}}}, [%r4+496]; {afterwards}
                mad.wide.u32 %d0, %t, 16, %out; st.global.v4.u32 [%d0], {{%r0, %r1, %r2, %r3}};"
            );
            let output = Device::new(&input).launch(&kernel("", &body), 1, 128).unwrap();
            let tiles = if afterwards.is_empty() { tiles } else { 1 };
            for (lane, tile) in (0..32).flat_map(|lane| (0..tiles).map(move |tile| (lane, tile))) {
                let [low, high] = [0, 1].map(|half| match (lane / 4, lane % 4 * 2 + half) {
                    (row, column) if transposed => element(tile, column, row),
                    (row, column) => element(tile, row, column),
                });
                assert_eq!(output[(4 * lane + tile) as usize], low | high << 16, "lane {lane} of {body}");
            }
        }
    }
}
