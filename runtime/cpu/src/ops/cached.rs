//! The mixers of tokens with a cache. The convolution and the scan are plain loops over f32 copies.

use std::ops::Range;

use ftc_ir::DType;
use ftc_ir::op::{Attention, Cached, Convolve, Scan};

use crate::attention::{Records, sink};
use crate::indices::checked_indices;
use crate::microkernels::{KEYS, Kernels, Running};
use crate::view::{View, piece, pieces};
use crate::workers::Workers;
use crate::{BadIndex, Launch};

/// The channels of a task of the convolution or the scan.
const STRIP: usize = 64;

pub unsafe fn run(workers: &mut Workers, op: Cached, launch: &Launch) -> Result<(), BadIndex> {
    let ([y, cache], kernels) = ([0, 1].map(|output| View::from(&launch.outputs[output])), workers.kernels);
    let x = |operand: usize| View::from(&launch.inputs[2 + operand]);
    let (rows, per_token) = match op {
        // SAFETY: the terms are the same.
        Cached::Attention(op) => return unsafe { attend(workers, op, launch) },
        Cached::Convolve(_) => (x(2).cols, 2),
        Cached::Scan => (x(2).cols, 5),
        Cached::LinearAttention(op) => (op.key_size, 6),
    };
    // SAFETY: the slots are an operand.
    let slots = unsafe { checked_indices(View::from(&launch.inputs[1]), cache.rows / rows)? };
    let mut end = 0;
    for run in slots.chunk_by(u32::eq) {
        let (tokens, strips) = (end..end + run.len(), y.cols.div_ceil(STRIP));
        let x = |operand| if operand < per_token { x(operand).cut_rows(tokens.clone()) } else { x(operand) };
        let (y, cache) = (y.cut_rows(tokens.clone()), cache.cut_rows(piece(cache.rows, rows, run[0] as usize)));
        let strip = |number| piece(y.cols, STRIP, number);
        // SAFETY: these are the op's operands and results, and each task has its own channels of the results.
        unsafe {
            match op {
                Cached::Convolve(op) => {
                    let (operands, bias) = (std::array::from_fn(x), op.bias.then(|| x(3)));
                    workers.run(strips, &|task, _| convolve(kernels, op, operands, bias, [cache, y], strip(task)));
                }
                Cached::LinearAttention(op) => {
                    super::linear_attention::cached(workers, op, std::array::from_fn(x), y, cache)
                }
                Cached::Scan | Cached::Attention(_) => {
                    let operands = std::array::from_fn(x);
                    workers.run(strips, &|task, _| scan(kernels, operands, [cache, y], strip(task)));
                }
            }
        }
        end = tokens.end;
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

unsafe fn attend(workers: &mut Workers, op: Attention, launch: &Launch) -> Result<(), BadIndex> {
    let [places, q, k, v] = [1, 2, 3, 4].map(|input| View::from(&launch.inputs[input]));
    let ([out, cache], kernels) = ([0, 1].map(|output| View::from(&launch.outputs[output])), workers.kernels);
    let [keys, values] = [0..k.cols, k.cols..cache.cols].map(|cols| cache.cut_cols(cols));
    // SAFETY: these are operands of the launch.
    let (rows, records) = unsafe {
        let rows = checked_indices(places, cache.rows)?;
        (rows, Records::new(op, &launch.inputs[2..], |token| rows[token] as usize)?)
    };
    for (token, row) in rows.iter().enumerate() {
        for (new, all) in [(k, keys), (v, values)] {
            // SAFETY: the two rows have one type and length, and no task has started.
            unsafe { new.cut_row(token).copy_to(all.cut_row(*row as usize)) }
        }
    }
    let (table, sinks) = (&kernels.of(q.dtype).typed, op.sinks_in(launch.inputs).map(View::from));
    workers.run(q.rows * op.heads, &|task, mut scratch| {
        let (token, head, cols) = (task / op.heads, task % op.heads, |head| piece(q.cols, op.head_size, head));
        let [query, sums] = [(); 2].map(|()| scratch.matrix(DType::F32, 1, op.head_size));
        let (mut running, scoring) = (Running::EMPTY, (op.scale.0, op.cap.map(|cap| cap.0)));
        // A head's part of a row is too short for the core to prefetch, so each fetches a share of the next token's rows.
        let next = (token + 1) % q.rows;
        let next = records.seen(next, rows[next] as usize).into_iter().find(|run| !run.is_empty()).unwrap_or(0..0);
        let share = cache.row_bytes() / op.heads;
        let mut ahead = cache.address(next.start, 0).addr() + head * next.len() * share;
        // SAFETY: the cache is only read from here on, and this head of this token is the task's alone.
        unsafe {
            (table.widen)(q.cut_row(token).cut_cols(cols(head)), query, None);
            sums.clear();
            for rows in records.seen(token, rows[token] as usize).into_iter().flat_map(|run| pieces(run, KEYS)) {
                let [keys, values] =
                    [keys, values].map(|all| all.cut(rows.clone(), cols(head / (op.heads / op.kv_heads))));
                (table.attend)([query, keys, values], scoring, &mut running, sums, ahead);
                ahead += rows.len() * share;
            }
            running.sum += sinks.map_or(0.0, |sinks| (sink(kernels, sinks, head) - running.max).exp());
            (table.normalize)(sums, &[running], 1.0, out.cut_row(token).cut_cols(cols(head)));
        }
    });
    Ok(())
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
