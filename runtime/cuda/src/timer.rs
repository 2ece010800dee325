//! The time of each kernel, between two events on its stream.

use std::collections::BTreeMap;
use std::sync::Arc;

use ftc_ir::Result;

use crate::driver::{Context, Event, Stream};

/// All launches of one kernel, or all of cuBLASLt's products of one shape.
#[derive(Clone, Debug, PartialEq)]
pub struct KernelTime {
    pub name: String,
    pub launches: usize,
    pub seconds: f64,
}

pub struct Timer {
    context: Arc<Context>,
    spare: Vec<Event>,
    queued: Vec<(String, Event, Event)>,
    totals: BTreeMap<String, (usize, f64)>,
}

impl Timer {
    pub fn new(context: &Arc<Context>) -> Self {
        Self { context: Arc::clone(context), spare: Vec::new(), queued: Vec::new(), totals: BTreeMap::new() }
    }

    pub fn mark(&mut self, stream: &Stream) -> Result<Event> {
        let event = self.spare.pop().map_or_else(|| self.context.event(true), Ok)?;
        stream.record(&event).map(|()| event)
    }

    pub fn since(&mut self, start: Event, stream: &Stream, name: String) -> Result<()> {
        let end = self.mark(stream)?;
        self.queued.push((name, start, end));
        Ok(())
    }

    /// To be called when the stream is idle.
    pub fn collect(&mut self) -> Result<()> {
        for (name, start, end) in self.queued.drain(..) {
            let (launches, seconds) = self.totals.entry(name).or_default();
            *launches += 1;
            *seconds += end.seconds_since(&start)?;
            self.spare.extend([start, end]);
        }
        Ok(())
    }

    pub fn take(&mut self) -> Vec<KernelTime> {
        let totals = std::mem::take(&mut self.totals).into_iter();
        totals.map(|(name, (launches, seconds))| KernelTime { name, launches, seconds }).collect()
    }
}
