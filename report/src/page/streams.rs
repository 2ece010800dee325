//! The compute, communication and copy streams over time.

use std::collections::BTreeSet;
use std::ops::Range;

use ftc_ir::Plan;
use ftc_ir::plan::{Call, Command, Transfer};

use super::axis::{self, LEFT, Panel, WIDTH, time};
use super::estimate::{Moment, Phase, Step};
use super::key;
use super::markup::{Html, html};

const LANES: [&str; 3] = ["compute", "collectives", "host copies"];
const LANE_HEIGHT: f64 = 22.0;
const LANE_PITCH: f64 = 27.0;
/// A bar narrower than this many pixels takes in the next of its kind, so that depth adds little to the page.
const NARROW: f64 = 2.0;
/// Calls to layers in the close-up.
const CLOSE_UP: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Work {
    Forward,
    Head,
    Backward,
    Recomputing,
    Upkeep,
    Waiting,
    ReduceScatter,
    AllGather,
    AllReduce,
    Copy,
}

impl Work {
    fn of_call(plan: &Plan, call: &Call) -> Self {
        match &plan.bodies[call.body.0].name {
            name if name.contains(".forward") => Self::Forward,
            name if name.contains(".train") => Self::Head,
            name if name.contains(".backward[keep all") => Self::Backward,
            name if name.contains(".backward") => Self::Recomputing,
            _ => Self::Upkeep,
        }
    }

    const fn of_transfer(transfer: Transfer) -> Self {
        match transfer {
            Transfer::AllGather { .. } => Self::AllGather,
            Transfer::ReduceScatter { .. } => Self::ReduceScatter,
            Transfer::AllReduce { .. } => Self::AllReduce,
            Transfer::Copy { .. } | Transfer::CopyRows { .. } => Self::Copy,
        }
    }

    /// Its lane, colour and name.
    const fn look(self) -> (usize, &'static str, &'static str) {
        match self {
            Self::Forward => (0, "sky", "forward"),
            Self::Head => (0, "teal", "head and loss"),
            Self::Backward => (0, "blue", "backward"),
            Self::Recomputing => (0, "violet", "backward, recomputing"),
            Self::Upkeep => (0, "green", "optimizer and sums"),
            Self::Waiting => (0, "red", "waiting"),
            Self::AllGather => (1, "amber", "all-gather"),
            Self::ReduceScatter => (1, "rose", "reduce-scatter"),
            Self::AllReduce => (1, "brown", "all-reduce"),
            Self::Copy => (2, "slate", "copy"),
        }
    }
}

struct Bar<'a> {
    work: Work,
    /// The first and the last unit that it works on.
    units: [&'a str; 2],
    seconds: Range<f64>,
    /// Without the gaps between what it has taken in.
    busy: f64,
}

fn bar<'a>(plan: &'a Plan, moment: &Moment<'a>) -> Bar<'a> {
    let (work, subject) = match moment.command {
        Command::Call(call) => (Work::of_call(plan, call), &*call.label),
        Command::Start { transfer, .. } => (Work::of_transfer(*transfer), &*plan.buffers[transfer.ends().0.0].name),
        Command::Wait(_) => (Work::Waiting, ""),
    };
    let seconds = moment.transfer.as_ref().unwrap_or(&moment.compute).clone();
    let unit = subject.split_once('/').map_or(subject, |(unit, _)| unit);
    Bar { work, units: [unit; 2], busy: seconds.end - seconds.start, seconds }
}

fn bars<'a>(plan: &'a Plan, panel: &Panel<'a>) -> Vec<Bar<'a>> {
    let shown =
        |bar: &Bar| bar.busy > 0.0 && bar.seconds.end > panel.seconds.start && bar.seconds.start < panel.seconds.end;
    let mut all: Vec<_> = panel.phase.moments.iter().map(|moment| bar(plan, moment)).filter(shown).collect();
    all.sort_by_key(|bar| bar.work);
    let pixels = |from: f64, to: f64| panel.x(to) - panel.x(from);
    all.dedup_by(|next, last| {
        let adjoins = next.work == last.work && pixels(last.seconds.end, next.seconds.start) < NARROW / 2.0;
        let same_unit = next.work != Work::Waiting && next.units[0] == last.units[1];
        let joins = adjoins && (same_unit || pixels(last.seconds.start, last.seconds.end) < NARROW);
        if joins {
            (last.units[1], last.seconds.end, last.busy) = (next.units[1], next.seconds.end, last.busy + next.busy);
        }
        joins
    });
    // A transfer shows however brief it is, but a sliver of other work would only stripe the calls.
    all.retain(|bar| bar.work.look().0 > 0 || pixels(bar.seconds.start, bar.seconds.end) > 0.2);
    all
}

fn draw(panel: &Panel, bar: &Bar, y: f64) -> Html {
    let ((_, colour, name), x) = (bar.work.look(), panel.x(bar.seconds.start));
    let width = panel.x(bar.seconds.end) - x;
    let subject = match bar.units {
        [first, last] if first == last => first.to_owned(),
        [first, last] => format!("{first} to {last}"),
    };
    // A bar that has taken in gaps is paler by their share.
    let density = bar.busy / (bar.seconds.end - bar.seconds.start);
    let fits = !subject.is_empty() && width > 6.5 * subject.chars().count() as f64 + 12.0;
    html!(
        "<path class='{}' d='M{} {}h{}v{}H{}'{}><title>{}: {}</title></path>{}\n",
        colour,
        x,
        y,
        if width > NARROW { width - 0.6 } else { width.max(0.6) },
        LANE_HEIGHT,
        x,
        (density < 0.9).then(|| html!(" opacity='{}'", density.max(0.2))),
        format!("{name} {subject}").trim_end(),
        time(bar.busy),
        fits.then(|| html!("<text x='{}' y='{}' class='on'>{}</text>", x + 6.0, y + 15.0, subject)),
    )
}

/// The lanes that have work, their height, and the kinds of work in them.
fn lanes(plan: &Plan, panels: &[Panel]) -> (Html, f64, BTreeSet<Work>) {
    let bars: Vec<_> = panels.iter().map(|panel| (panel, bars(plan, panel))).collect();
    let works: BTreeSet<_> = bars.iter().flat_map(|(_, bars)| bars).map(|bar| bar.work).collect();
    let used: BTreeSet<_> = works.iter().map(|work| work.look().0).collect();
    let mut parts = Vec::new();
    for (row, lane) in used.iter().enumerate() {
        let y = row as f64 * LANE_PITCH;
        parts.push(html!("<text x='{}' y='{}' class='end'>{}</text>", LEFT - 8.0, y + 15.0, LANES[*lane]));
        for (panel, bars) in &bars {
            let (x, width) = (panel.pixels.start, panel.width());
            parts.push(html!("<rect class='track' x='{}' y='{}' width='{}' height='{}'/>", x, y, width, LANE_HEIGHT));
            parts.extend(bars.iter().filter(|bar| bar.work.look().0 == *lane).map(|bar| draw(panel, bar, y)));
        }
    }
    (parts.into_iter().collect(), used.len() as f64 * LANE_PITCH - 3.0, works)
}

/// A few layers from the middle of the backward calls, if a pass has transfers to overlap with them.
/// Adds to `works` those that it shows.
fn close_up(plan: &Plan, pass: &Phase, works: &mut BTreeSet<Work>) -> Option<Html> {
    pass.moments.iter().find(|moment| moment.transfer.is_some())?;
    let calls = pass.moments.iter().map(|moment| bar(plan, moment));
    let backward: Vec<_> = calls.filter(|bar| matches!(bar.work, Work::Backward | Work::Recomputing)).collect();
    let middle = backward.get(backward.len() / 2..)?.get(..=CLOSE_UP)?;
    let seconds = middle[0].seconds.start..middle[CLOSE_UP].seconds.start;
    let title = format!("Close-up: {} from the middle of the backward calls", time(seconds.end - seconds.start));
    let (content, height, shown) = lanes(plan, &[Panel { phase: pass, seconds, pixels: LEFT..WIDTH }]);
    works.extend(shown);
    Some(html!("<h4>{}</h4>{}", title, axis::chart(height, &title, &content)))
}

/// Where the compute stream's time goes.
fn shares(step: &Step) -> Option<String> {
    let seconds = |counts: fn(&Command) -> bool| -> f64 {
        let of_phase = |phase: &Phase| {
            let counted = phase.moments.iter().filter(|moment| counts(moment.command));
            phase.times as f64 * counted.map(|moment| moment.compute.end - moment.compute.start).sum::<f64>()
        };
        step.phases.iter().map(of_phase).sum()
    };
    let [waits, losses] =
        [seconds(|it| matches!(it, Command::Wait(_))), seconds(|it| matches!(it, Command::Start { .. }))]
            .map(|part| 100.0 * part / seconds(|_| true));
    (losses > 0.0).then(|| {
        format!(
            " Computation waits for transfers in {waits:.1}% of the step, and loses {losses:.1}% more by running \
             beside them, which shows as gaps."
        )
    })
}

pub(super) fn over_step(plan: &Plan, step: &Step) -> Html {
    let panels = axis::panels(step);
    let (content, height, mut works) = lanes(plan, &panels);
    let close_up = close_up(plan, &step.phases[0], &mut works);
    let captions: Html = panels.iter().map(|panel| panel.caption(height + 17.0)).collect();
    let content = html!("{}{}{}", content, captions, panels[0].ticks(height));
    html!(
        "<div class='card'><h3>Streams</h3><p class='legend'>{}</p>{}{}\
         <p class='note'><b>All times are the cost model's estimates, not measurements.</b> They assume full passes \
         on {}, and each program has its own scale.{}</p></div>\n",
        works.iter().map(|work| key(work.look().1, work.look().2)).collect::<Html>(),
        axis::chart(height + 36.0, "Each stream's estimated work over one step", &content),
        close_up,
        step.hardware,
        shares(step),
    )
}
