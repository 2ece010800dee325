//! The order of transfers and calls, by vector clocks.

use super::command::Touch;
use super::fault::{Checked, ensure, reject};
use super::ranges::SpanMap;
use crate::Plan;
use crate::plan::Stream;

/// For each stream, a bound: its events with lower numbers are known to have happened.
type Clock = [usize; 2];

fn join(first: Clock, second: Clock) -> Clock {
    [first[0].max(second[0]), first[1].max(second[1])]
}

/// One stream. Its transfers end in order, so only the last to touch a byte matters.
#[derive(Debug, Default)]
struct Queue {
    /// What is known once its last transfer has ended.
    drained: Clock,
    last_use: SpanMap<usize>,
    last_write: SpanMap<usize>,
}

#[derive(Debug, Default)]
pub(super) struct Streams {
    /// What the computation knows.
    now: Clock,
    /// What is known once each event has happened.
    events: Vec<Clock>,
    queues: [Queue; 2],
}

impl Streams {
    pub fn call(&self, plan: &Plan, touches: &[Touch]) -> Checked {
        self.ordered(plan, self.now, touches)
    }

    pub fn start(&mut self, plan: &Plan, stream: Stream, after: Option<usize>, touches: &[Touch]) -> Checked {
        let (stream, event) = (stream as usize, self.events.len());
        let after = after.map_or(Ok(Clock::default()), |event| self.event(event))?;
        let mut clock = join(join(self.now, after), self.queues[stream].drained);
        self.ordered(plan, clock, touches)?;

        clock[stream] = event + 1;
        self.events.push(clock);
        let queue = &mut self.queues[stream];
        queue.drained = clock;
        for touch in touches {
            queue.last_use.insert(touch.span, event);
            if touch.writes {
                queue.last_write.insert(touch.span, event);
            }
        }
        Ok(())
    }

    pub fn wait(&mut self, event: usize) -> Checked {
        self.now = join(self.now, self.event(event)?);
        Ok(())
    }

    pub fn end(&self) -> Checked {
        for (stream, queue) in self.queues.iter().enumerate() {
            let bound = queue.drained[stream];
            ensure!(bound <= self.now[stream], Events, "transfer e{} may still be running", bound - 1);
        }
        Ok(())
    }

    fn event(&self, event: usize) -> Checked<Clock> {
        let Some(clock) = self.events.get(event) else { reject!(Events, "transfer e{event} has not been started") };
        Ok(*clock)
    }

    /// Whatever conflicts with `touches` must be known, by `clock`, to have ended.
    fn ordered(&self, plan: &Plan, clock: Clock, touches: &[Touch]) -> Checked {
        let busy = self.queues.iter().enumerate().filter(|(stream, queue)| queue.drained[*stream] > clock[*stream]);
        for (stream, queue) in busy {
            for touch in touches {
                let rivals = if touch.writes { &queue.last_use } else { &queue.last_write };
                if let Some((_, event)) = rivals.within(touch.span).find(|(_, event)| *event >= clock[stream]) {
                    let name = &plan.buffers[touch.buffer.0].name;
                    reject!(Events, "transfer e{event} may still be using the bytes of `{name}`");
                }
            }
        }
        Ok(())
    }
}
