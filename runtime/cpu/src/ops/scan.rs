//! The selective scan. A task takes one band of channels through all the tokens, a chunk at a time.

use std::ops::Range;

use ftc_ir::DType;
use ftc_ir::op::{Scan, ScanGrad};

use crate::Launch;
use crate::microkernels::{Chunk, Gradients, KernelTable, States, Tile};
use crate::view::{View, piece};
use crate::workers::Workers;

const TILE: usize = Scan::TILE;
const _: () = assert!(ScanGrad::SHARE == TILE, "a share is staged as a row of a tile");

/// Rows of `TILE` floats, of which the corner that is like `like` is viewed.
fn staged<R>(rows: &mut [R], like: View) -> View {
    assert_eq!(size_of::<R>(), size_of::<[f32; TILE]>());
    View::dense(rows.as_mut_ptr().cast(), DType::F32, rows.len(), TILE).like(like)
}

/// Copies from a view with a row for each channel to a row for each state.
///
/// # Safety
///
/// The view is valid and holds f32.
unsafe fn read_states(from: View, to: &mut States) {
    for channel in 0..from.rows {
        // SAFETY: a single row is dense.
        for (row, value) in to.iter_mut().zip(unsafe { from.cut_row(channel).elements::<f32>() }) {
            row.0[channel] = *value;
        }
    }
}

/// The inverse of [`read_states`].
///
/// # Safety
///
/// The view is valid and holds f32, and no one else uses it.
unsafe fn write_states(from: &States, to: View) {
    for channel in 0..to.rows {
        for (n, row) in from[..to.cols].iter().enumerate() {
            // SAFETY: the element lies in the view.
            unsafe { to.row::<f32>(channel).add(n).write(row.0[channel]) }
        }
    }
}

/// One band of a sound launch, which is one task's alone.
struct Band<'a> {
    table: &'a KernelTable,
    /// The scan's.
    operands: [View; 7],
    channels: Range<usize>,
    /// Its columns of the checkpoints.
    checkpoints: View,
    chunk: Chunk,
}

impl<'a> Band<'a> {
    unsafe fn new(table: &'a KernelTable, operands: [View; 7], checkpoints: View, number: usize) -> Self {
        let [.., a_log, d] = operands;
        let (channels, states) = (piece(d.cols, TILE, number), a_log.cols);
        let (a_log, d) = (a_log.cut_rows(channels.clone()), d.cut_cols(channels.clone()));
        let mut chunk = Chunk { states, ..Chunk::default() };
        let mut logs = Tile::default();
        let logs = staged(&mut logs, a_log);
        // SAFETY: each copy is between views of one shape, to f32.
        unsafe {
            (table.typed.widen)(a_log, logs, None);
            read_states(logs, &mut chunk.a);
            (table.typed.widen)(d, staged(std::slice::from_mut(&mut chunk.d), d), None);
        }
        chunk.a[..states].iter_mut().flat_map(|row| &mut row.0).for_each(|a| *a = -a.exp());
        let checkpoints = checkpoints.cut_cols(piece(checkpoints.cols, states, number));
        Self { table, operands, channels, checkpoints, chunk }
    }

    fn chunks(&self) -> impl DoubleEndedIterator<Item = Range<usize>> + use<> {
        let tokens = self.checkpoints.rows;
        (0..tokens.div_ceil(TILE)).map(move |chunk| piece(tokens, TILE, chunk))
    }

    unsafe fn stage(&mut self, tokens: &Range<usize>) {
        let ([x, dt, b, c, positions, ..], widen, chunk) = (self.operands, self.table.typed.widen, &mut self.chunk);
        let [x, dt] = [x, dt].map(|whole| whole.cut(tokens.clone(), self.channels.clone()));
        let [b, c, positions] = [b, c, positions].map(|whole| whole.cut_rows(tokens.clone()));
        chunk.tokens = tokens.len();
        // SAFETY: each copy is between views of one shape, to f32; and no op writes the positions.
        unsafe {
            widen(x, staged(&mut chunk.x, x), None);
            widen(dt, staged(&mut chunk.dt, dt), None);
            let mixes = halves(&mut chunk.mixes, b);
            widen(b, mixes[0], None);
            widen(c, mixes[1], None);
            for (restarts, position) in chunk.restarts.iter_mut().zip(positions.elements::<u32>()) {
                *restarts = *position == 0;
            }
        }
    }

    /// Rounds a tile into the band's part of a result.
    unsafe fn store(&self, tile: &mut Tile, result: View, tokens: &Range<usize>) {
        let part = result.cut(tokens.clone(), self.channels.clone());
        // SAFETY: the views have one shape, and the part is this band's.
        unsafe { (self.table.exact.narrow)(staged(tile, part), part, None) }
    }
}

/// The places of `b` and of `c` in rows that hold both.
fn halves(rows: &mut [[f32; ScanGrad::SHARE]], like: View) -> [View; 2] {
    let whole = View::dense(rows.as_mut_ptr().cast(), DType::F32, rows.len(), ScanGrad::SHARE);
    [0, Scan::MAX_STATES].map(|first| whole.cut(0..like.rows, first..first + like.cols))
}

pub unsafe fn forward(workers: &mut Workers, operands: [View; 7], y: View, checkpoints: View) {
    let table = workers.kernels.of(y.dtype);
    // SAFETY: the views are the op's, and a task writes only its own band's columns.
    workers.run(y.cols.div_ceil(TILE), &|number, _| unsafe {
        let (mut band, mut tile) = (Band::new(table, operands, checkpoints, number), Tile::default());
        for tokens in band.chunks() {
            band.stage(&tokens);
            (table.scan.forward)(&mut band.chunk, &mut tile);
            band.store(&mut tile, y, &tokens);
            write_states(&band.chunk.h, band.checkpoints.cut_rows(tokens));
        }
    });
}

pub unsafe fn backward(workers: &mut Workers, op: ScanGrad, launch: &Launch) {
    let [dy, checkpoints, operands @ ..] = std::array::from_fn::<_, 9, _>(|input| View::from(&launch.inputs[input]));
    let [dx, ddt, db, dc] = std::array::from_fn(|output| View::from(&launch.outputs[output]));
    let sums = op.trains.then(|| [4, 5].map(|output| View::from(&launch.outputs[output])));
    let (table, bands) = (workers.kernels.of(dy.dtype), dy.cols.div_ceil(TILE));
    let add = workers.kernels.f32.typed.add_into;
    let shares = View::dense(launch.workspace, DType::F32, bands * dy.rows, ScanGrad::SHARE);
    let shares = move |band: usize, tokens: &Range<usize>| {
        shares.cut_rows(band * dy.rows + tokens.start..band * dy.rows + tokens.end)
    };

    // SAFETY: the views are the op's, and a task writes only its own band's channels and shares.
    workers.run(bands, &|number, _| unsafe {
        let (mut band, mut gradients) = (Band::new(table, operands, checkpoints, number), Gradients::default());
        let channels = band.channels.clone();
        let sums = sums.map(|[a_log, d]| (a_log.cut_rows(channels.clone()), d.cut_cols(channels.clone())));
        for tokens in band.chunks().rev() {
            band.stage(&tokens);
            match tokens.start.checked_sub(TILE) {
                Some(first) => read_states(band.checkpoints.cut_rows(first..first + channels.len()), &mut band.chunk.h),
                None => band.chunk.h = States::default(),
            }
            let dy = dy.cut(tokens.clone(), channels.clone());
            (table.typed.widen)(dy, staged(&mut gradients.dy, dy), None);
            (table.scan.backward)(&mut band.chunk, &mut gradients);
            band.store(&mut gradients.dx, dx, &tokens);
            band.store(&mut gradients.ddt, ddt, &tokens);
            let share = shares(number, &tokens);
            staged(&mut gradients.dmixes, share).copy_to(share);
        }
        if let Some((a_log, d)) = sums {
            let mut by_channel = Tile::default();
            let by_channel = staged(&mut by_channel, a_log);
            write_states(&gradients.da_log, by_channel);
            add(by_channel, a_log, None);
            add(staged(std::slice::from_mut(&mut gradients.dd), d), d, None);
        }
    });

    // SAFETY: the shares are all written, and a task writes only its own rows of the results.
    workers.run(dy.rows.div_ceil(TILE), &|chunk, _| unsafe {
        let (tokens, mut totals) = (piece(dy.rows, TILE, chunk), [[0.0; ScanGrad::SHARE]; TILE]);
        for band in 0..bands {
            let share = shares(band, &tokens);
            add(share, staged(&mut totals, share), None);
        }
        let results = [db, dc].map(|result| result.cut_rows(tokens.clone()));
        for (total, result) in halves(&mut totals, results[0]).into_iter().zip(results) {
            (table.exact.narrow)(total, result, None);
        }
    });
}
