//! The kernels that belong to no op: quantizing on load, and the audit's check.

use ftc_cuda::kernels::{self, Step};
use ftc_cuda::{Bench, Layout};
use ftc_ir::op::{Codebook, Scheme};
use ftc_ir::{DType, Extent, Scalars, Type};
use ftc_op_suite::FLOATS;
use ftc_op_suite::case::{Operands, per_token};
use ftc_reference::Array;
use ftc_reference::codec;

use crate::runner::{POISON, with_seat};

/// The first buffer is the operand, and the others are the results.
fn run(bench: &mut Bench, steps: &[Step], extent: Extent, buffers: &mut [Vec<u8>]) {
    let layout = Layout { inputs: vec![0], outputs: (1..buffers.len()).collect(), workspace_bytes: 0 };
    // SAFETY: each test sizes its buffers as it has lowered its steps.
    unsafe { bench.run(steps, Scalars { extent, ..Scalars::default() }, buffers, &layout) }.unwrap().unwrap();
}

/// Each block has another scale: zero, subnormal, huge or not finite among them. Many values lie on a midpoint between
/// codes or next to one, where any other rounding would change the code.
fn weights(scheme: Scheme, dtype: DType, len: usize) -> Array {
    const SCALES: [f32; 9] = [0.0371, 1.0, 0.0, 3e-39, 0.77, 3e38, f32::NAN, f32::INFINITY, 1.3e-3];
    let mut table = *codec::table(scheme.codebook);
    table.sort_by(f32::total_cmp);
    let operands = Operands::tokens(0).floats(Type::vector(dtype, len), |i, random| {
        let (scale, midpoint) = (SCALES[i / scheme.block % SCALES.len()], table[i % 15].midpoint(table[i % 15 + 1]));
        match (i % scheme.block, i % 4) {
            (0, _) => scale,
            _ if !scale.is_finite() => random.bell(),
            (_, 0) => scale * random.between(-1.0, 1.0),
            (_, 1) => scale * midpoint,
            (_, 2) => (scale * midpoint).next_up(),
            _ => (scale * midpoint).next_down(),
        }
    });
    operands.to(ftc_ir::op::Cast(dtype)).inputs.remove(0)
}

#[test]
fn quantizing_gives_the_bits_of_the_codec() {
    let shapes = [(32, 1), (32, 300), (32, 95), (64, 576), (64, 293), (128, 1151), (4096, 4096 + 77)];
    with_seat(|device_context| {
        let mut bench = Bench::new(device_context).unwrap();
        for (codebook, (block, len)) in
            [Codebook::Nf4, Codebook::Fp4].into_iter().flat_map(|book| shapes.map(|shape| (book, shape)))
        {
            for dtype in FLOATS {
                let scheme = Scheme { codebook, block, double: false };
                let values = weights(scheme, dtype, len);
                let (mut codes, mut absmax) = (vec![0; len.div_ceil(2)], vec![0.0f32; len.div_ceil(block)]);
                codec::quantize(scheme, &values.to_f32(), &mut codes, &mut absmax);

                let mut buffers = [values.bytes().to_vec(), vec![POISON; codes.len()], vec![POISON; 4 * absmax.len()]];
                run(&mut bench, &kernels::quantize(scheme, dtype, len), Extent::default(), &mut buffers);
                assert_eq!(buffers[1], codes, "{len} of {dtype} as {scheme}");
                // A NaN is any NaN: widening one from f16 need not keep its payload.
                let bits =
                    |scales: &[f32]| scales.iter().map(|x| (!x.is_nan()).then(|| x.to_bits())).collect::<Vec<_>>();
                let found = Array::from_bytes(DType::F32, 1, absmax.len(), &buffers[2]).to_f32();
                assert_eq!(bits(&found), bits(&absmax), "{len} of {dtype} as {scheme}");
            }
        }
    });
}

#[test]
fn the_audit_finds_what_is_not_finite_in_live_rows_only() {
    let (extent, bucket) = (Extent { tokens: 41, scored: 0 }, Extent { tokens: 43, scored: 0 });
    with_seat(|device_context| {
        let mut bench = Bench::new(device_context).unwrap();
        for ty in FLOATS.into_iter().flat_map(|dtype| [per_token(dtype, 7), per_token(dtype, 64)]) {
            let live = ty.elements(extent);
            for (at, value) in
                [(0, f32::NAN), (live / 2, f32::INFINITY), (live - 1, f32::NEG_INFINITY), (1, 6e4), (live, f32::NAN)]
            {
                let mut values = vec![-1.5; ty.elements(bucket)];
                values[at] = value;
                let mut buffers =
                    [Array::from_f32(ty.dtype, bucket.tokens, ty.cols, &values).bytes().to_vec(), vec![0; 4]];
                run(&mut bench, &kernels::not_finite(ty.into(), bucket), extent, &mut buffers);
                assert_eq!(
                    buffers[1],
                    u32::from(at < live && !value.is_finite()).to_le_bytes(),
                    "{value} at {at} of {ty}"
                );
            }
        }
    });
}
