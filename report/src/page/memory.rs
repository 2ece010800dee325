//! What is live in the device's arena, command by command and at its fullest.

use std::collections::BTreeMap;

use ftc_ir::Plan;
use ftc_ir::plan::{BufferId, BufferKind, Command, Device, Program, Space};
use ftc_ir::units::bytes;

use super::axis::{self, LEFT, Panel, WIDTH};
use super::estimate::Step;
use super::key;
use super::markup::{Html, html};

const TOP: f64 = 20.0;
const BOTTOM: f64 = 220.0;

/// Bytes by kind.
type Live = BTreeMap<BufferKind, usize>;

fn total(live: &Live) -> usize {
    live.values().sum()
}

/// A kind's colour, and why it takes memory.
const fn about(kind: BufferKind) -> (&'static str, &'static str) {
    match kind {
        BufferKind::Frozen => ("slate", "loaded once, then only read"),
        BufferKind::Working => ("teal", "the trainable weights in the compute type"),
        BufferKind::Precomputed => ("teal", "what depends only on weights, such as decoded ones"),
        BufferKind::Masters => ("green", "the trainable weights as the optimizer keeps them"),
        BufferKind::Gradients => ("rose", "f32 sums over the step"),
        BufferKind::Moments => ("violet", "the optimizer's running averages"),
        BufferKind::Port => ("brown", "ids, targets and results"),
        BufferKind::Activations => ("blue", "what forward calls keep for backward calls"),
        BufferKind::Frame => ("sky", "the intermediate results of one call"),
        BufferKind::Transit => ("amber", "weights and gradients on their way between ranks or arenas"),
        BufferKind::Cache => ("amber", "what a reply remembers of its earlier tokens"),
    }
}

/// At each command. A buffer that does not persist lives from its first use to its last, and a wait is a use.
fn liveness(plan: &Plan, program: &Program) -> Vec<Live> {
    let (mut lives, mut transfers) = (BTreeMap::<BufferId, (usize, usize)>::new(), Vec::new());
    for (at, command) in program.commands.iter().enumerate() {
        let used: Vec<BufferId> = match command {
            Command::Call(call) => call.bindings.iter().map(|place| place.0).chain(call.frame).collect(),
            Command::Start { transfer, .. } => {
                transfers.push(<[_; 2]>::from(transfer.ends()));
                transfers[transfers.len() - 1].into()
            }
            Command::Wait(event) => transfers[*event].into(),
        };
        used.into_iter().for_each(|id| lives.entry(id).or_insert((at, at)).1 = at);
    }
    let mut resting = Live::new();
    for buffer in plan.buffers.iter().filter(|buffer| buffer.space == Space::Device && buffer.kind.persists()) {
        *resting.entry(buffer.kind).or_default() += buffer.bytes;
    }
    let mut moments = vec![resting; program.commands.len()];
    for (buffer, (first, last)) in lives.into_iter().map(|(id, life)| (&plan.buffers[id.0], life)) {
        if buffer.space == Space::Device && !buffer.kind.persists() {
            moments[first..=last].iter_mut().for_each(|live| *live.entry(buffer.kind).or_default() += buffer.bytes);
        }
    }
    moments
}

/// For each column of pixels, its fullest moment. So no peak is lost, and depth adds nothing to the page.
fn columns<'a>(panel: &Panel, moments: &'a [Live]) -> Vec<Option<&'a Live>> {
    let mut columns = vec![None::<&Live>; panel.width() as usize];
    let last = columns.len() - 1;
    for (moment, live) in panel.phase.moments.iter().zip(moments) {
        let [from, to] = [moment.compute.start, moment.compute.end].map(|second| panel.x(second) - panel.pixels.start);
        for column in &mut columns[(from as usize).min(last)..=(to as usize).min(last)] {
            *column = column.filter(|held| total(held) >= total(live)).or(Some(live));
        }
    }
    columns
}

/// Each kind is filled from the floor, and the kinds below it are painted over it.
fn areas(panel: &Panel, moments: &[Live], kinds: &[BufferKind], y: impl Fn(usize) -> f64) -> Html {
    let columns = columns(panel, moments);
    let area = |kind: &BufferKind| {
        let top = |live: &Option<&Live>| live.map_or(0, |live| live.range(..=kind).map(|(_, size)| size).sum());
        let heights: Vec<f64> = columns.iter().map(|live| (y(top(live)) * 2.0).round() / 2.0).collect();
        let outline: Html = heights.chunk_by(|a, b| a == b).map(|run| html!("V{}h{}", run[0], run.len())).collect();
        let most = moments.iter().filter_map(|live| live.get(kind)).max().filter(|most| **most > 0)?;
        Some(html!(
            "<path class='{}' d='M{} {}{}V{}z'><title>{}: up to {}</title></path>\n",
            about(*kind).0,
            panel.pixels.start,
            BOTTOM,
            outline,
            BOTTOM,
            kind.label(),
            bytes(*most)
        ))
    };
    kinds.iter().rev().filter_map(area).collect()
}

/// Lines at round sizes, up to `ceiling`.
fn grid(ceiling: usize, y: impl Fn(usize) -> f64) -> Html {
    let unit = 1usize << ((ceiling / 4).max(1).ilog2() / 10 * 10);
    let stride = axis::round_stride(ceiling as f64 / unit as f64 / 5.0).max(1.0) as usize * unit;
    let line = |size: usize| {
        let label = bytes(size).replace(".00 ", " ").replace(".0 ", " ");
        let (y, end) = (y(size), LEFT - 8.0);
        html!(
            "<path d='M{} {}H{}' class='grid'/><text x='{}' y='{}' class='end'>{}</text>",
            LEFT,
            y,
            WIDTH,
            end,
            y + 4.0,
            label
        )
    };
    (0..=ceiling).step_by(stride).map(line).collect()
}

pub(super) fn over_step(plan: &Plan, step: &Step) -> Html {
    let (panels, arena) = (axis::panels(step), plan.memory.device_arena.max(1));
    let lives = panels.each_ref().map(|panel| liveness(plan, panel.phase.program));
    let present = lives.iter().flatten().flatten().filter(|(_, size)| **size > 0);
    let kinds: Vec<_> = present.map(|(kind, size)| (*kind, *size)).collect::<Live>().into_keys().collect();
    let y = |size: usize| BOTTOM - (BOTTOM - TOP) * size as f64 / arena as f64;
    let plots: Html = panels.iter().zip(&lives).map(|(panel, moments)| areas(panel, moments, &kinds, y)).collect();
    let content = html!(
        "{}{}<path d='M{} {}H{}' class='limit'/><text x='{}' y='{}' class='end strong'>the arena: {}</text>\
         <text x='{}' y='{}'>most that is live: {}</text>",
        grid(arena, y),
        plots,
        LEFT,
        TOP,
        WIDTH,
        WIDTH,
        TOP - 7.0,
        bytes(arena),
        LEFT,
        TOP - 7.0,
        bytes(lives.iter().flatten().map(total).max().unwrap_or(0)),
    );
    html!(
        "<div class='card'><h3>Memory of one rank</h3><p class='legend'>{}</p>{}</div>\n",
        kinds.iter().map(|kind| key(about(*kind).0, kind.label())).collect::<Html>(),
        axis::chart(BOTTOM + 6.0, "Live memory by kind over one step", &content),
    )
}

/// The peak against the budget, part by part.
pub(super) fn at_peak(plan: &Plan) -> Html {
    let (memory, peak) = (&plan.memory, plan.peak_bytes_per_rank());
    let on_host =
        ("slate", "host arena".to_owned(), memory.host_arena, "what is offloaded; a CPU has only the one memory");
    let kinds =
        memory.at_peak.iter().map(|(kind, size)| (about(*kind).0, kind.label().to_owned(), *size, about(*kind).1));
    let reserve = |(name, size): &(String, usize)| ("grey", format!("reserve for {name}"), *size, "outside the arena");
    let parts: Vec<_> = kinds
        .chain([("grey", "gaps".to_owned(), memory.gaps(), "in the arena, between live buffers")])
        .chain((plan.target.device == Device::Cpu).then_some(on_host))
        .chain(memory.reserves.iter().map(reserve))
        .filter(|(_, _, size, _)| *size > 0)
        .collect();
    let largest = parts.iter().map(|(_, _, size, _)| *size).max().unwrap_or(1);
    let row = |(colour, name, size, why): &(&str, String, usize, &str)| {
        html!(
            "<tr><td>{}<td class='number'>{}<td class='share'><i class='{}' style='width:{}%'></i><td class='dim'>{}\n",
            name,
            bytes(*size),
            colour,
            100.0 * *size as f64 / largest as f64,
            why
        )
    };
    let fullest = plan.programs.named().map(|(name, program)| {
        format!("{name} {}", bytes(liveness(plan, program).iter().map(total).max().unwrap_or(0)))
    });
    let host = (plan.target.device != Device::Cpu && memory.host_arena > 0)
        .then(|| format!(" Each rank also keeps {} in the host's memory.", bytes(memory.host_arena)));
    html!(
        "<div class='card'><table><tr><th>At the peak<th class='number'>Size<th><th>\n{}\
         <tr class='sum'><td>peak<td class='number'>{}<td colspan='2' class='dim'>leaves {} of a budget of {}</table>\
         <p class='note'>One arena serves all programs. The most that is live in each: {}.{}</p></div>\n",
        parts.iter().map(row).collect::<Html>(),
        bytes(peak),
        bytes(plan.target.budget.saturating_sub(peak)),
        bytes(plan.target.budget),
        fullest.join(", "),
        host,
    )
}
