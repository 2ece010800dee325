//! Stream capture, by the rules in the programming guide and at `cuThreadExchangeStreamCaptureMode`.

use std::cell::Cell;
use std::sync::Arc;
use std::thread::{self, ThreadId};

use super::{Clock, LaneId, Work, World};
use crate::abi::Handle;
use crate::status::{Code, Refusal, Result, require};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Global = 0,
    ThreadLocal = 1,
    Relaxed = 2,
}

impl Mode {
    pub fn from_number(number: u32) -> Result<Self> {
        let mode = [Self::Global, Self::ThreadLocal, Self::Relaxed].get(number as usize).copied();
        mode.ok_or_else(|| Code::InvalidValue.because(format!("{number} is no capture mode")))
    }
}

thread_local! {
    static THREAD_MODE: Cell<Mode> = const { Cell::new(Mode::Global) };
}

pub fn exchange_thread_mode(mode: Mode) -> Mode {
    THREAD_MODE.replace(mode)
}

#[derive(Clone)]
struct Node {
    branch: LaneId,
    /// Counts the nodes of each branch, this one included.
    clock: Clock,
    work: Arc<dyn Work>,
}

/// Each stream that took part in a capture is a branch. The one that began it is branch 0.
#[derive(Clone)]
pub struct Graph {
    pub device: usize,
    pub branches: usize,
    nodes: Vec<Node>,
}

impl Graph {
    pub const fn node_count(&self) -> usize {
        self.nodes.len()
    }
}

pub struct Capture {
    mode: Mode,
    thread: ThreadId,
    spoiled: bool,
    /// What the next node of each branch comes after.
    branches: Vec<Clock>,
    nodes: Vec<Node>,
}

impl World {
    pub fn begin_capture(&mut self, stream: Handle, mode: Mode) -> Result {
        let stream = self.stream(stream)?;
        require!(!self.is_legacy(stream), CaptureUnsupported, "the legacy stream cannot be captured");
        let stream = self.streams.get(stream)?;
        require!(stream.capture.is_none(), IllegalState, "the stream is capturing already");
        let (thread, branches) = (thread::current().id(), vec![Clock::default()]);
        let capture = Capture { mode, thread, spoiled: false, branches, nodes: Vec::new() };
        stream.capture = Some((self.captures.insert(capture), 0));
        Ok(())
    }

    pub fn end_capture(&mut self, stream: Handle) -> Result<Graph> {
        let stream = self.stream(stream)?;
        let stream = self.streams.get(stream)?;
        let device = stream.device;
        let (handle, branch) =
            stream.capture.ok_or_else(|| Code::IllegalState.because("the stream is not capturing"))?;
        if branch != 0 {
            return Err(self.spoil(handle, Code::CaptureUnmatched, "the capture began in another stream"));
        }
        let Capture { mode, thread, spoiled, branches, nodes } = self.captures.remove(handle)?;
        for stream in self.streams.values() {
            stream.capture.take_if(|(capture, _)| *capture == handle);
        }
        let may_end = mode == Mode::Relaxed || thread == thread::current().id();
        require!(may_end, CaptureWrongThread, "the capture began on another thread");
        if spoiled {
            return Err(Code::CaptureInvalidated.quietly());
        }
        if let Some(loose) = nodes.iter().find(|node| !branches[0].covers(&node.clock)) {
            let why = format!("the stream that began the capture has not waited for {}", loose.work.name());
            return Err(Code::CaptureUnjoined.because(why));
        }
        Ok(Graph { device, branches: branches.len(), nodes })
    }

    /// As `CUstreamCaptureStatus`.
    pub fn capture_status(&mut self, stream: Handle) -> Result<u32> {
        let stream = self.stream(stream)?;
        let Some((capture, _)) = self.streams.get(stream)?.capture else { return Ok(0) };
        Ok(if self.captures.get(capture)?.spoiled { 2 } else { 1 })
    }

    /// A call that breaks a rule of capture also invalidates the capture, if that is still going on.
    pub(super) fn spoil(&mut self, capture: Handle, code: Code, why: &str) -> Refusal {
        if let Ok(capture) = self.captures.get(capture) {
            capture.spoiled = true;
        }
        code.because(why)
    }

    fn sound_capture(&mut self, capture: Handle) -> Result<&mut Capture> {
        let capture = self.captures.get(capture)?;
        if capture.spoiled { Err(Code::CaptureInvalidated.quietly()) } else { Ok(capture) }
    }

    pub(super) fn capture_work(&mut self, capture: Handle, branch: LaneId, work: Arc<dyn Work>) -> Result {
        let capture = self.sound_capture(capture)?;
        capture.branches[branch].tick(branch);
        capture.nodes.push(Node { branch, clock: capture.branches[branch].clone(), work });
        Ok(())
    }

    pub(super) fn captured_so_far(&mut self, capture: Handle, branch: LaneId) -> Result<Clock> {
        Ok(self.sound_capture(capture)?.branches[branch].clone())
    }

    /// A stream waits for a captured event, and so becomes part of that capture.
    pub(super) fn join_capture(&mut self, stream: Handle, capture: Handle, clock: &Clock) -> Result {
        require!(self.captures.get(capture).is_ok(), CapturedEvent, "the event is of a capture that has ended");
        if self.is_legacy(stream) {
            return Err(self.spoil(capture, Code::CaptureImplicit, "the legacy stream cannot join a capture"));
        }
        match self.streams.get(stream)?.capture {
            Some((own, _)) if own != capture => {
                self.captures.get(own)?.spoiled = true;
                return Err(self.spoil(capture, Code::CaptureMerge, "the event is of another capture"));
            }
            Some((_, branch)) => self.sound_capture(capture)?.branches[branch].join(clock),
            None => {
                let branches = &mut self.sound_capture(capture)?.branches;
                let branch = branches.len();
                branches.push(clock.clone());
                self.streams.get(stream)?.capture = Some((capture, branch));
            }
        }
        Ok(())
    }

    pub fn forbid_if_capturing(&mut self, stream: Handle, why: &str) -> Result {
        match self.streams.get(stream)?.capture {
            Some((capture, _)) => Err(self.spoil(capture, Code::CaptureUnsupported, why)),
            None => Ok(()),
        }
    }

    /// Waiting for a whole context conflicts with any capture in it, whatever the mode.
    pub fn forbid_if_device_captures(&mut self, device: usize) -> Result {
        let capture = self.streams.values().filter(|stream| stream.device == device).find_map(|stream| stream.capture);
        let why = "the host cannot wait for a context in which a stream is capturing";
        capture.map_or(Ok(()), |(capture, _)| Err(self.spoil(capture, Code::CaptureUnsupported, why)))
    }

    /// For the calls that the documentation names "potentially unsafe": those that allocate, free or wait.
    pub fn forbid_during_capture(&mut self) -> Result {
        let (me, my_mode) = (thread::current().id(), THREAD_MODE.get());
        let mut forbidding = self.captures.values().filter(|capture| match my_mode {
            Mode::Relaxed => false,
            _ if capture.thread == me => capture.mode != Mode::Relaxed,
            Mode::Global => capture.mode == Mode::Global,
            Mode::ThreadLocal => false,
        });
        let Some(capture) = forbidding.next() else { return Ok(()) };
        capture.spoiled = true;
        let whose = if capture.thread == me { "this thread's capture" } else { "another thread's global capture" };
        Err(Code::CaptureUnsupported.because(format!("the call is not allowed during {whose}")))
    }

    /// Queues a graph in a stream, after `previous`. Its other branches run in `side_lanes`. Gives its end.
    pub fn launch_graph(
        &mut self,
        graph: &Graph,
        side_lanes: &[LaneId],
        previous: &Clock,
        stream: Handle,
    ) -> Result<Clock> {
        let stream = self.own_stream(stream)?;
        self.forbid_if_capturing(stream, "a graph cannot be launched in a stream that is capturing")?;
        require!(self.streams.get(stream)?.device == graph.device, InvalidValue, "the graph is of another device");
        let main = self.ordered_lane(stream)?;
        let lanes = [&[main], side_lanes].concat();
        let mut start = self.lanes[main].clock.clone();
        start.join(previous);
        let mut end = start.clone();
        let mut ends: Vec<Vec<Clock>> = vec![Vec::new(); lanes.len()];
        for node in &graph.nodes {
            let clock = &mut self.lanes[lanes[node.branch]].clock;
            clock.join(&start);
            for (branch, count) in node.clock.counts().filter(|&(branch, _)| branch != node.branch) {
                clock.join(&ends[branch][count as usize - 1]);
            }
            let after = self.enqueue(lanes[node.branch], &node.work)?;
            end.join(&after);
            ends[node.branch].push(after);
        }
        self.lanes[main].clock.join(&end);
        Ok(end)
    }
}
