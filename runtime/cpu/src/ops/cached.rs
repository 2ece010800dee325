//! The mixers of tokens with a cache. They are plain loops over f32 copies, as a reply's time goes into the products.

use std::ops::Range;

use ftc_ir::DType;
use ftc_ir::op::{Attention, Cached, Convolve, Scan};

use crate::attention::sink;
use crate::indices::checked_indices;
use crate::microkernels::Kernels;
use crate::view::{View, piece, pieces};
use crate::workers::Workers;
use crate::{BadIndex, Launch};

/// The keys that a query takes at once.
const KEYS: usize = 16;
/// The channels of a task of the convolution or the scan.
const STRIP: usize = 64;

pub unsafe fn run(workers: &mut Workers, op: Cached, launch: &Launch) -> Result<(), BadIndex> {
    let x = |operand: usize| View::from(&launch.inputs[1 + operand]);
    let [y, cache] = [0, 1].map(|output| View::from(&launch.outputs[output]));
    let kernels = workers.kernels;
    let mut by_strips = |task: &(dyn Fn(Range<usize>) + Sync)| {
        let strips = if y.rows == 0 { 0 } else { y.cols.div_ceil(STRIP) };
        workers.run(strips, &|strip, _| task(piece(y.cols, STRIP, strip)));
    };
    // SAFETY: these are the op's operands and results, and each task has its own channels of the results.
    unsafe {
        match op {
            Cached::Attention(op) => {
                attend(workers, op, std::array::from_fn(x), op.sinks_in(launch.inputs).map(View::from), cache, y)?;
            }
            Cached::Convolve(op) => {
                let (operands, bias) = (std::array::from_fn(x), op.bias.then(|| x(3)));
                by_strips(&|strip| convolve(kernels, op, operands, bias, [cache, y], strip));
            }
            Cached::Scan => {
                let operands = std::array::from_fn(x);
                by_strips(&|strip| scan(kernels, operands, [cache, y], strip));
            }
            Cached::LinearAttention(op) => {
                super::linear_attention::cached(workers, op, std::array::from_fn(x), y, cache)
            }
        }
    }
    Ok(())
}

/// The start of `floats`, in the shape of `like`.
fn staging(floats: &mut [f32], like: View) -> View {
    View::dense(floats[..like.rows * like.cols].as_mut_ptr().cast(), DType::F32, like.rows, like.cols)
}

/// The elements of a valid view, row by row, and then zeros.
unsafe fn load<const N: usize>(kernels: &Kernels, from: View) -> [f32; N] {
    let mut floats = [0.0; N];
    // SAFETY: the two have one shape.
    unsafe { (kernels.of(from.dtype).typed.widen)(from, staging(&mut floats, from), None) };
    floats
}

/// Fills a valid view that no one else uses.
unsafe fn store(kernels: &Kernels, floats: &mut [f32], to: View) {
    // SAFETY: the two have one shape.
    unsafe { (kernels.of(to.dtype).exact.narrow)(staging(floats, to), to, None) }
}

unsafe fn attend(
    workers: &mut Workers,
    op: Attention,
    [q, k, v, positions]: [View; 4],
    sinks: Option<View>,
    cache: View,
    out: View,
) -> Result<(), BadIndex> {
    // SAFETY: the positions are an operand.
    let positions = unsafe { checked_indices(positions, cache.rows)? };
    let first = positions.first().map_or(0, |first| *first as usize);
    if positions.iter().zip(first..).any(|(position, due)| *position as usize != due) {
        return Err(BadIndex);
    }
    let [keys, values] = [0..k.cols, k.cols..cache.cols].map(|cols| cache.cut_cols(cols));
    for (new, all) in [(k, keys), (v, values)] {
        // SAFETY: the two have one type and shape, and no task has started.
        unsafe { new.copy_to(all.cut_rows(first..first + new.rows)) }
    }
    let kernels = workers.kernels;
    workers.run(q.rows * op.heads, &|task, _| {
        let (token, head) = (task / op.heads, task % op.heads);
        let (end, cols) = (first + token + 1, |head| piece(q.cols, op.head_size, head));
        let seen = op.window.map_or(0, |window| end.saturating_sub(window))..end;
        let [keys, values] = [keys, values].map(|all| all.cut(seen.clone(), cols(head / (op.heads / op.kv_heads))));
        let [q, out] = [q, out].map(|all| all.cut_row(token).cut_cols(cols(head)));
        // SAFETY: the cache is only read from here on, and this head of this token is the task's alone.
        unsafe { attend_once(kernels, op, [q, keys, values], sinks.map(|sinks| sink(kernels, sinks, head)), out) }
    });
    Ok(())
}

/// One query, with a softmax that is rescaled whenever its maximum rises.
unsafe fn attend_once(kernels: &Kernels, op: Attention, [q, keys, values]: [View; 3], sink: Option<f32>, out: View) {
    let table = &kernels.of(q.dtype).typed;
    let (mut top, mut total, mut sums) = (f32::MIN, 0.0, [0.0; Attention::MAX_HEAD_SIZE]);
    let (mut dots, mut wide, sums) = ([0.0; KEYS], [0.0; KEYS * Attention::MAX_HEAD_SIZE], &mut sums[..q.cols]);
    for rows in pieces(0..keys.rows, KEYS) {
        let (dots, [keys, values]) = (&mut dots[..rows.len()], [keys, values].map(|all| all.cut_rows(rows.clone())));
        // SAFETY: each microkernel gets views of one shape, and a dot product for each of their rows.
        unsafe {
            (table.dots)(keys, q.repeated(keys.rows), View::column_of(dots));
            (table.widen)(values, staging(&mut wide, values), None);
        }
        for dot in &mut *dots {
            *dot *= op.scale.0;
            *dot = op.cap.map_or(*dot, |cap| cap.0 * (*dot / cap.0).tanh());
        }
        let before = top;
        top = dots.iter().fold(top, |top, dot| top.max(*dot));
        let fade = (before - top).exp();
        sums.iter_mut().chain([&mut total]).for_each(|sum| *sum *= fade);
        for (dot, value) in dots.iter().zip(wide.chunks_exact(q.cols)) {
            let weight = (dot - top).exp();
            total += weight;
            sums.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
        }
    }
    total += sink.map_or(0.0, |sink| (sink - top).exp());
    sums.iter_mut().for_each(|sum| *sum /= total);
    // SAFETY: the caller lends `out`.
    unsafe { store(kernels, sums, out) }
}

unsafe fn convolve(
    kernels: &Kernels,
    op: Convolve,
    [x, positions, weight]: [View; 3],
    bias: Option<View>,
    results: [View; 2],
    strip: Range<usize>,
) {
    const FILTER: usize = STRIP * Convolve::MAX_TAPS;
    let (taps, width) = (weight.cols, strip.len());
    let [x, cache, y] = [x, results[0], results[1]].map(|all| all.cut_cols(strip.clone()));
    // SAFETY: all are cuts of the op's operands and results, and the strip is this task's alone.
    unsafe {
        let weight = load::<FILTER>(kernels, weight.cut_rows(strip.clone()));
        let bias = bias.map_or([0.0; STRIP], |bias| load(kernels, bias.cut_cols(strip)));
        let mut recent = load::<FILTER>(kernels, cache);
        for (token, position) in positions.elements::<u32>().iter().enumerate() {
            let within = taps.min((*position as usize).saturating_add(1));
            recent.copy_within(..(within - 1) * width, width);
            recent[within * width..].fill(0.0);
            recent[..width].copy_from_slice(&load::<STRIP>(kernels, x.cut_row(token))[..width]);
            let mut row = bias;
            for (channel, z) in row[..width].iter_mut().enumerate() {
                let term = |lag: usize| weight[(channel + 1) * taps - 1 - lag] * recent[lag * width + channel];
                *z += (0..taps).map(term).sum::<f32>();
                if op.silu {
                    *z /= 1.0 + (-*z).exp();
                }
            }
            store(kernels, &mut row, y.cut_row(token));
        }
        store(kernels, &mut recent, cache);
    }
}

unsafe fn scan(
    kernels: &Kernels,
    [x, dt, b, c, positions, a_log, d]: [View; 7],
    results: [View; 2],
    strip: Range<usize>,
) {
    const STATES: usize = STRIP * Scan::MAX_STATES;
    let (states, width) = (a_log.cols, strip.len());
    let [x, dt, d, cache, y] = [x, dt, d, results[0], results[1]].map(|all| all.cut_cols(strip.clone()));
    // SAFETY: all are cuts of the op's operands and results, and the strip is this task's alone.
    unsafe {
        let a = load::<STATES>(kernels, a_log.cut_rows(strip)).map(|log| -log.exp());
        let (d, mut all) = (load::<STRIP>(kernels, d), load::<STATES>(kernels, cache));
        for (token, position) in positions.elements::<u32>().iter().enumerate() {
            if *position == 0 {
                all.fill(0.0);
            }
            let [x, dt, b, c] = [x, dt, b, c].map(|all| load::<STRIP>(kernels, all.cut_row(token)));
            let mut row = [0.0; STRIP];
            for channel in 0..width {
                let step = dt[channel].max(0.0) + (-dt[channel].abs()).exp().ln_1p();
                row[channel] = d[channel] * x[channel];
                for n in 0..states {
                    let h = &mut all[n * width + channel];
                    *h = (a[channel * states + n] * step).exp() * *h + step * x[channel] * b[n];
                    row[channel] += *h * c[n];
                }
            }
            store(kernels, &mut row, y.cut_row(token));
        }
        store(kernels, &mut all, cache);
    }
}
