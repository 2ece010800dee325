//! The target, the decisions, the weights and the memory.

use super::layout::{columns, comment, commented, indent, named, section};
use super::repeats::{Entry, collapse};
use crate::op::MomentFormat;
use crate::plan::{BufferId, Device, Group, Space};
use crate::units::{bytes, count, plural};
use crate::{Plan, Type};

pub(super) fn target(plan: &Plan) -> String {
    let (target, training) = (&plan.target, &plan.training);
    let device = match &target.device {
        Device::Cpu => format!("CPU, up to {} a rank", plural(target.thread_cap, "thread")),
        Device::Cuda { card } => format!("CUDA, {card}"),
    };
    let offload = Some(plan.offloaded().join(", ")).filter(|what| !what.is_empty());
    let offload = offload.map(|what| format!("; on the host: {what}")).unwrap_or_default();
    let sequences = plural(training.micro_batch, "sequence");
    let rows = [
        ("model", format!("{}, {}", plan.model.family, plan.model.precision)),
        ("device", device),
        ("ranks", format!("{} on {}", count(target.ranks), plural(target.nodes, "node"))),
        ("strategy", format!("{}{offload}", target.strategy)),
        ("step", format!("{} of {sequences} on each rank", plural(training.accumulate, "pass"))),
    ];
    section("target", columns(rows.map(|(label, value)| [label.to_owned(), value])))
}

pub(super) fn decisions(plan: &Plan) -> String {
    let rows = plan.explanation.decisions.iter().map(|decision| {
        [decision.subject.clone(), decision.choice.clone(), comment(std::slice::from_ref(&decision.reason))]
    });
    section("decisions", columns(rows))
}

/// How a group is kept, beside its type.
pub fn keeping(plan: &Plan, group: &Group) -> Vec<String> {
    let moments = group.state.as_ref().map_or(0, |state| state.moments.len());
    let is_coded = group.state.iter().any(|state| state.moment_format == MomentFormat::EightBit);
    let is_on_host = |id: BufferId| plan.buffers.get(id.0).is_some_and(|buffer| buffer.space == Space::Host);
    let traits = [
        (group.sharded, "sharded".to_owned()),
        (plan.offloads(group), "on the host".to_owned()),
        (group.state.is_some(), "f32 masters".to_owned()),
        (moments > 0, plural(moments, if is_coded { "8-bit moment" } else { "moment" })),
        (group.state.iter().any(|state| is_on_host(state.masters)), "state on the host".to_owned()),
    ];
    traits.into_iter().filter_map(|(holds, text)| holds.then_some(text)).collect()
}

fn group_row(plan: &Plan, group: &Group) -> [String; 5] {
    [
        group.role.name().to_owned(),
        Type::vector(group.dtype, group.len).to_string(),
        format!("{:>10}", bytes(group.bytes())),
        keeping(plan, group).join(", "),
        comment(&group.rules),
    ]
}

/// For each group, where each of its members starts, and its name and shape.
fn members(plan: &Plan) -> Vec<Vec<[String; 2]>> {
    let mut placed = Vec::new();
    for parameter in &plan.parameters {
        placed.extend(parameter.storage.members().iter().map(|member| (*member, parameter)));
    }
    placed.sort_by_key(|(member, _)| member.start);
    let mut groups = vec![Vec::new(); plan.groups.len()];
    for (member, parameter) in placed {
        if let Some(rows) = groups.get_mut(member.group.0) {
            rows.push([format!("at {}", member.start), format!("{} {:?}", parameter.name, parameter.shape)]);
        }
    }
    groups
}

pub(super) fn units(plan: &Plan, full: bool) -> String {
    let mut details: Vec<_> = plan.units.iter().map(|unit| commented("", &unit.rules)).collect();
    let mut members = full.then(|| members(plan)).into_iter().flatten();
    for (group, row) in plan.groups.iter().zip(columns(plan.groups.iter().map(|group| group_row(plan, group)))) {
        let members = columns(members.next().unwrap_or_default());
        if let Some(detail) = details.get_mut(group.unit) {
            let lines = [row].into_iter().chain(members.iter().map(|member| indent(member)));
            detail.extend(lines.map(|line| format!("\n{}", indent(&line))));
        }
    }
    let entries: Vec<_> = plan.units.iter().zip(details).map(|(unit, detail)| Entry::new(&unit.name, detail)).collect();
    let lines = collapse(&entries, full).into_iter().flat_map(|run| {
        let times = if run.times > 1 { format!(" ({} units)", run.times) } else { String::new() };
        run.entries.into_iter().map(move |(name, detail)| format!("{name}{times}{detail}"))
    });
    section("units", lines)
}

pub(super) fn memory(plan: &Plan) -> String {
    let memory = &plan.memory;
    let live = memory.at_peak.iter().map(|(kind, size)| (indent(kind.label()), *size));
    let rows = [("device arena".to_owned(), memory.device_arena)]
        .into_iter()
        .chain(live)
        .chain([(indent("gaps"), memory.gaps()), ("host arena".to_owned(), memory.host_arena)])
        .chain(memory.reserves.iter().cloned())
        .chain([("peak".to_owned(), plan.peak_bytes_per_rank())])
        .chain((plan.target.budget < usize::MAX).then(|| ("budget".to_owned(), plan.target.budget)))
        .filter(|(_, size)| *size > 0);
    section("memory of one rank", columns(rows.map(|(label, size)| [label, format!("{:>10}", bytes(size))])))
}

pub(super) fn buffers(plan: &Plan) -> String {
    let rows = plan.buffers.iter().enumerate().map(|(id, buffer)| {
        [
            buffer_name(plan, id, true),
            buffer.kind.label().to_owned(),
            buffer.dtype.map_or_else(|| "mixed".to_owned(), |dtype| dtype.to_string()),
            format!("{:?}", buffer.space).to_lowercase(),
            format!("{}..{}", buffer.offset, buffer.offset.saturating_add(buffer.bytes)),
        ]
    });
    section("buffers", columns(rows))
}

/// With `full`, the id too, since names need not be unique.
pub(super) fn buffer_name(plan: &Plan, id: usize, full: bool) -> String {
    let name = named(&plan.buffers, id, |buffer| &buffer.name);
    if full { format!("{name}@{id}") } else { name }
}

pub(super) fn glossary(plan: &Plan) -> String {
    section("rules", columns(plan.explanation.rules.iter().map(|(name, meaning)| [name.clone(), meaning.clone()])))
}
