//! The time of each kernel, between two events on its stream.

use std::sync::Arc;

use ftc_ir::Result;

use crate::driver::{Context, Event, Stream};
use crate::kernels::Step;

/// One timed launch.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct KernelTime {
    pub name: String,
    /// Seconds since the first of the launches that were taken together.
    pub start: f64,
    pub seconds: f64,
    pub flops: f64,
    pub bytes: f64,
}

pub struct Timer {
    context: Arc<Context>,
    origin: Option<Event>,
    spare: Vec<Event>,
    queued: Vec<(KernelTime, Event, Event)>,
    times: Vec<KernelTime>,
}

impl Timer {
    pub fn new(context: &Arc<Context>) -> Self {
        Self { context: Arc::clone(context), origin: None, spare: Vec::new(), queued: Vec::new(), times: Vec::new() }
    }

    fn record(&mut self, stream: &Stream) -> Result<Event> {
        let event = self.spare.pop().map_or_else(|| self.context.event(true), Ok)?;
        stream.record(&event).map(|()| event)
    }

    pub fn start(&mut self, stream: &Stream) -> Result<Event> {
        if self.origin.is_none() {
            self.origin = Some(self.record(stream)?);
        }
        self.record(stream)
    }

    pub fn end(&mut self, start: Event, stream: &Stream, step: &Step, name: String) -> Result<()> {
        let (end, work) = (self.record(stream)?, step.work());
        self.queued.push((
            KernelTime { name, flops: work.flops, bytes: work.bytes, ..KernelTime::default() },
            start,
            end,
        ));
        Ok(())
    }

    /// To be called when the stream is idle.
    pub fn collect(&mut self) -> Result<()> {
        let Some(origin) = &self.origin else { return Ok(()) };
        for (time, start, end) in self.queued.drain(..) {
            self.times.push(KernelTime {
                start: start.seconds_since(origin)?,
                seconds: end.seconds_since(&start)?,
                ..time
            });
            self.spare.extend([start, end]);
        }
        Ok(())
    }

    /// To be called right after [`Self::collect`].
    pub fn take(&mut self) -> Vec<KernelTime> {
        self.spare.extend(self.origin.take());
        std::mem::take(&mut self.times)
    }
}
