//! Programs and their commands.

use super::layout::{self, columns, fold_list, indent, named};
use super::repeats::{Entry, collapse};
use super::tables::buffer_name;
use crate::plan::{BufferId, Call, Command, Place, Program, Transfer};
use crate::{Extent, Plan};

/// One of `program`'s commands on one line, with its events by number.
pub fn command(plan: &Plan, program: &Program, command: &Command) -> String {
    let earlier = program.commands.iter().take_while(|known| !std::ptr::eq(*known, command));
    let event = earlier.filter(|known| matches!(known, Command::Start { .. })).count();
    Printer::new(plan, program, Detail::Events).command(command, event)
}

pub(super) fn section(plan: &Plan, name: &str, program: &Program, full: bool) -> String {
    let printer = Printer::new(plan, program, if full { Detail::Bindings } else { Detail::Names });
    let (mut events, mut lines) = (0, Vec::<String>::new());
    for command in &program.commands {
        let line = printer.command(command, events);
        events += usize::from(matches!(command, Command::Start { .. }));
        // Waits for one unit's buffers share a line.
        let rest = lines.last().filter(|_| matches!(command, Command::Wait(_))).and_then(|last| beside(last, &line));
        match rest.zip(lines.last_mut()) {
            Some((rest, last)) => *last += &format!(", {rest}"),
            None => lines.push(line),
        }
    }
    let entries: Vec<_> = lines.iter().map(|line| Entry::new(line, String::new())).collect();
    let lines = collapse(&entries, full).into_iter().map(|run| {
        let lines = run
            .entries
            .into_iter()
            .map(|(line, _)| if full { line } else { fold_list(&line, 6) })
            .collect::<Vec<_>>()
            .join("\n");
        if run.times > 1 { format!("repeat {} times\n{}", run.times, indent(&lines)) } else { lines }
    });
    let fixed = program.capacity == Extent::default();
    let capacity = if fixed { String::new() } else { format!(" (up to {})", super::extent(program.capacity)) };
    layout::section(&format!("program {name}{capacity}"), lines)
}

/// `name` without its unit, if `first` begins with the same `unit/`.
fn beside<'a>(first: &str, name: &'a str) -> Option<&'a str> {
    name.strip_prefix(first.split_inclusive('/').next().filter(|unit| unit.ends_with('/'))?)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Detail {
    /// An event goes by the buffer that its transfer writes, so that every layer reads alike, and a line names its
    /// unit only once.
    Names,
    Events,
    Bindings,
}

struct Printer<'a> {
    plan: &'a Plan,
    /// By event.
    transfers: Vec<Transfer>,
    detail: Detail,
}

impl<'a> Printer<'a> {
    fn new(plan: &'a Plan, program: &Program, detail: Detail) -> Self {
        let transfers = program.commands.iter().filter_map(|command| match command {
            Command::Start { transfer, .. } => Some(*transfer),
            Command::Call(_) | Command::Wait(_) => None,
        });
        Self { plan, transfers: transfers.collect(), detail }
    }

    fn buffer(&self, id: BufferId) -> String {
        buffer_name(self.plan, id.0, self.detail == Detail::Bindings)
    }

    /// `event` is the one that the command makes, if it starts a transfer.
    fn command(&self, command: &Command, event: usize) -> String {
        match command {
            Command::Call(call) => self.call(call),
            Command::Start { transfer, after } => {
                let event = if self.detail == Detail::Names { String::new() } else { format!("e{event} = ") };
                let after = after.map(|event| format!(" after {}", self.following(*transfer, self.event(event))));
                format!("start {event}{}{}", self.transfer(*transfer), after.unwrap_or_default())
            }
            Command::Wait(event) => format!("wait  {}", self.event(*event)),
        }
    }

    fn event(&self, event: usize) -> String {
        match self.transfers.get(event) {
            Some(transfer) if self.detail == Detail::Names => self.buffer(transfer.ends().1),
            _ => format!("e{event}"),
        }
    }

    /// A name that comes after that of the transfer's source.
    fn following(&self, transfer: Transfer, name: String) -> String {
        let short = beside(&self.buffer(transfer.ends().0), &name).filter(|_| self.detail == Detail::Names);
        short.unwrap_or(&name).to_owned()
    }

    fn transfer(&self, transfer: Transfer) -> String {
        let (from, to) = (self.buffer(transfer.ends().0), self.following(transfer, self.buffer(transfer.ends().1)));
        match transfer {
            Transfer::AllGather { .. } => format!("all_gather {from} -> {to}"),
            Transfer::ReduceScatter { .. } => format!("reduce_scatter {from} -> {to}"),
            Transfer::AllReduce { among, .. } => {
                format!("all_reduce {from} among {}", format!("{among:?}").to_lowercase())
            }
            Transfer::Copy { .. } => format!("copy {from} -> {to}"),
            Transfer::CopyRows { offset, ty, .. } if self.detail == Detail::Bindings => {
                format!("copy {from} -> {to}, {ty} at {offset}")
            }
            Transfer::CopyRows { ty, .. } => format!("copy {from} -> {to}, {ty}"),
        }
    }

    fn call(&self, call: &Call) -> String {
        let line = format!("call  {}({})", named(&self.plan.bodies, call.body.0, |body| &body.name), call.label);
        let line = line + &call.shard.map(|shard| format!(" on shard {shard}")).unwrap_or_default();
        if self.detail != Detail::Bindings {
            return line;
        }
        let variables = self.plan.bodies.get(call.body.0).map_or(&[][..], |body| &body.variables);
        let bindings = call.bindings.iter().enumerate().map(|(slot, Place(buffer, offset))| {
            [named(variables, slot, |variable| &variable.name), format!("= {} + {offset}", self.buffer(*buffer))]
        });
        let frame = call.frame.map(|frame| format!(", in {}", self.buffer(frame))).unwrap_or_default();
        let bindings: String = columns(bindings).iter().map(|binding| format!("\n{}", indent(binding))).collect();
        format!("{line} as block {}{frame}{bindings}", call.block)
    }
}
