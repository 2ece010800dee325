//! Optimizer updates that were deferred, to be made inside later matrix products.
//!
//! An update does little but wait for memory, which a product leaves idle. So each band of a product fetches a slice
//! of them as it multiplies, and then updates that slice from the cache. Whatever touches memory first flushes
//! the elements that wait there. Each element's update stands alone, so no result shows when it was made.
//!
//! The elements of all the updates are numbered in one sequence.

mod waiting;

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};

use waiting::Waiting;

use crate::microkernels::{Ahead, Kernels};
use crate::update::Update;
use crate::view::View;
use crate::workers::Workers;

/// Updates are cut at multiples of this many elements, which are whole cache lines of any float.
const UNIT: usize = 32;

pub struct DeferredUpdates {
    /// Each with the number of its first element. Empty when nothing waits.
    updates: Vec<(usize, Update)>,
    waiting: Mutex<Waiting>,
}

/// A run of one update's elements, which its holder must make.
pub struct Slice<'a> {
    update: &'a Update,
    cols: Range<usize>,
}

/// What one thread takes on over some bands of a product: a slice for each, while there are any.
pub struct Share<'a> {
    deferred: &'a DeferredUpdates,
    per_band: usize,
    bands: usize,
    /// Never more than the remaining bands take, so nothing is held after the last.
    held: Option<Slice<'a>>,
}

impl DeferredUpdates {
    /// Every launch is compared with each update, so there cannot be many.
    const ROOM: usize = 128;

    pub fn new() -> Self {
        Self { updates: Vec::with_capacity(Self::ROOM), waiting: Mutex::new(Waiting::new()) }
    }

    pub fn is_empty(&self) -> bool {
        self.updates.is_empty()
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes on an update whose memory is flushed, or makes it now if there is no room.
    ///
    /// # Safety
    ///
    /// The update's memory is flushed before anything else touches it, and is valid while `self` is used.
    pub unsafe fn push(&mut self, workers: &mut Workers, update: Update) {
        if self.updates.len() == Self::ROOM || self.waiting().is_full() || update.len() == 0 || !update.can_wait() {
            // SAFETY: the caller vouches for the memory.
            return unsafe { update.run(workers, 0..update.len()) };
        }
        let first = self.updates.last().map_or(0, |(first, last)| first + last.len().next_multiple_of(UNIT));
        self.waiting().push(first..first + update.len());
        self.updates.push((first, update));
    }

    fn slice(&self, elements: Range<usize>) -> Slice<'_> {
        let (first, update) = &self.updates[self.updates.partition_point(|(first, _)| *first <= elements.start) - 1];
        Slice { update, cols: elements.start - first..elements.end - first }
    }

    /// The elements that have some state at these addresses.
    fn elements_at(&self, addresses: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let views = self.updates.iter().flat_map(|(first, update)| update.views().map(move |view| (first, view)));
        views.filter_map(move |(first, view)| {
            let (own, size) = (view.addresses(), view.dtype.size());
            let bytes = own.start.max(addresses.start)..own.end.min(addresses.end);
            (!bytes.is_empty()).then(|| {
                let (start, end) = ((bytes.start - own.start) / size, (bytes.end - own.start).div_ceil(size));
                first + start - start % UNIT..first + end.next_multiple_of(UNIT)
            })
        })
    }

    /// Makes every update that would read or write these addresses.
    pub fn flush(&mut self, workers: &mut Workers, addresses: Range<usize>) {
        for wanted in self.elements_at(addresses) {
            let take = || self.waiting().take(&wanted);
            while let Some(Slice { update, cols }) = take().map(|elements| self.slice(elements)) {
                // SAFETY: `push` has the memory's owner vouch for it, and these elements no longer wait.
                unsafe { update.run(workers, cols) }
            }
        }
        if !self.is_empty() && self.waiting().is_empty() {
            self.updates.clear();
            self.waiting().cursor = 0;
        }
    }

    /// Settles the rows that a lookup reads. The layers' weights are needed before the rest of the table, so that waits.
    pub fn flush_rows(&mut self, workers: &mut Workers, table: View, rows: &[u32]) {
        if self.is_empty() || rows.len() > Waiting::ROOM / 2 {
            return self.flush(workers, table.addresses());
        }
        for row in rows.iter().map(|row| *row as usize).filter(|row| *row < table.rows) {
            self.flush(workers, table.cut_row(row).addresses());
        }
        if let Some(elements) = self.elements_at(table.addresses()).next() {
            self.waiting().cursor = elements.end;
        }
    }

    /// For `bands` bands, each of which has the time to fetch `lines` cache lines.
    pub fn share(&self, bands: usize, lines: usize) -> Share<'_> {
        let per_band = self.updates.first().map_or(0, |(_, update)| update.elements_in(lines) / UNIT * UNIT);
        Share { deferred: self, per_band, bands: if per_band == 0 { 0 } else { bands }, held: None }
    }
}

impl<'a> Iterator for Share<'a> {
    type Item = Slice<'a>;

    #[inline]
    fn next(&mut self) -> Option<Slice<'a>> {
        let (deferred, most) = (self.deferred, self.per_band * self.bands);
        self.bands = self.bands.checked_sub(1)?;
        let claim = || deferred.waiting().take_next(most).map(|elements| deferred.slice(elements));
        let Some(Slice { update, cols }) = self.held.take().or_else(claim) else {
            self.bands = 0;
            return None;
        };
        let middle = cols.end.min(cols.start + self.per_band);
        self.held = (middle < cols.end).then_some(Slice { update, cols: middle..cols.end });
        Some(Slice { update, cols: cols.start..middle })
    }
}

impl Slice<'_> {
    pub fn announce(&self, ahead: &mut Ahead) {
        self.update.views().for_each(|view| ahead.push_spare(view.cut_cols(self.cols.clone())));
    }

    /// # Safety
    ///
    /// The memory of the running op was flushed before it began.
    pub unsafe fn make(self, kernels: &Kernels) {
        // SAFETY: `DeferredUpdates::push` has the memory's owner vouch for it, and only this slice has these elements.
        unsafe { self.update.apply(kernels, self.cols) }
    }
}
