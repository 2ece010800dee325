//! Capturing, instantiating and launching graphs.

use std::sync::Arc;

use super::call;
use crate::abi::{Handle, Out};
use crate::knobs::KNOBS;
use crate::status::{Code, require};
use crate::world::{Clock, Graph, LaneId, Mode, exchange_thread_mode};

const AUTO_FREE_ON_LAUNCH: u64 = 1;
const USE_NODE_PRIORITY: u64 = 8;

/// An executable graph.
#[derive(Clone)]
pub struct Instance {
    graph: Arc<Graph>,
    side_lanes: Vec<LaneId>,
    /// The end of its last launch, which the next comes after.
    last: Clock,
}

impl Instance {
    pub fn bytes_on(&self, device: usize) -> usize {
        if self.graph.device == device { bytes_of(&self.graph) } else { 0 }
    }
}

fn bytes_of(graph: &Graph) -> usize {
    graph.node_count() * if KNOBS.driver_version < 12040 { 64 << 10 } else { 4 << 10 }
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: Handle, mode: u32) -> u32 {
    call("cuStreamBeginCapture", |mut world| world.begin_capture(stream, Mode::from_number(mode)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: Handle, graph: Out<Handle>) -> u32 {
    call("cuStreamEndCapture", |mut world| {
        let ended = world.end_capture(stream).map(|ended| world.graphs.insert(ended));
        graph.set(*ended.as_ref().unwrap_or(&0))?;
        ended.map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: Handle, status: Out<u32>) -> u32 {
    call("cuStreamIsCapturing", |mut world| status.set(world.capture_status(stream)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut u32>) -> u32 {
    call("cuThreadExchangeStreamCaptureMode", |_| {
        let mode = mode.ok_or_else(|| Code::InvalidValue.because("the pointer is null"))?;
        *mode = exchange_thread_mode(Mode::from_number(*mode)?) as u32;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphInstantiateWithFlags(instance: Out<Handle>, graph: Handle, flags: u64) -> u32 {
    call("cuGraphInstantiateWithFlags", |mut world| {
        world.current()?;
        let known = flags & !(AUTO_FREE_ON_LAUNCH | USE_NODE_PRIORITY) == 0;
        require!(known, InvalidValue, "flags {flags:#x} are for `cuGraphInstantiateWithParams`, or not modelled");
        let graph = Arc::new(world.graphs.get(graph)?.clone());
        if bytes_of(&graph) > world.free_bytes(graph.device) || KNOBS.graphs_lack_memory {
            return Err(Code::OutOfMemory.quietly());
        }
        let side_lanes = (1..graph.branches).map(|_| world.new_lane(graph.device)).collect();
        instance.set(world.instances.insert(Instance { graph, side_lanes, last: Clock::default() }))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphUpload(instance: Handle, stream: Handle) -> u32 {
    call("cuGraphUpload", |mut world| {
        world.instances.get(instance)?;
        world.own_stream(stream).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphLaunch(instance: Handle, stream: Handle) -> u32 {
    call("cuGraphLaunch", |mut world| {
        let Instance { graph, side_lanes, last } = world.instances.get(instance)?.clone();
        world.instances.get(instance)?.last = world.launch_graph(&graph, &side_lanes, &last, stream)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphDestroy(graph: Handle) -> u32 {
    call("cuGraphDestroy", |mut world| world.graphs.remove(graph).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(instance: Handle) -> u32 {
    call("cuGraphExecDestroy", |mut world| world.instances.remove(instance).map(drop))
}
