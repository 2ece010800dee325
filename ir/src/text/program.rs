//! Programs and their commands.

use super::layout::{self, columns, indent, named};
use super::repeats::{Entry, collapse};
use super::tables::buffer_name;
use crate::plan::{Call, Command, Place, Program, Transfer};
use crate::{Extent, Plan};

/// One of `program`'s commands on one line, with its events by number.
pub fn command(plan: &Plan, program: &Program, command: &Command) -> String {
    let earlier = program.commands.iter().take_while(|known| !std::ptr::eq(*known, command));
    let event = earlier.filter(|known| matches!(known, Command::Start { .. })).count();
    Printer::new(plan, program, Detail::Events).command(command, event)
}

pub(super) fn section(plan: &Plan, name: &str, program: &Program, full: bool) -> String {
    let printer = Printer::new(plan, program, if full { Detail::Bindings } else { Detail::Names });
    let mut events = 0;
    let entry = |command| {
        let line = printer.command(command, events);
        events += usize::from(matches!(command, Command::Start { .. }));
        Entry::new(&line, String::new())
    };
    let entries: Vec<_> = program.commands.iter().map(entry).collect();
    let lines = collapse(&entries, full).into_iter().map(|run| {
        let lines = run.entries.into_iter().map(|(line, _)| line).collect::<Vec<_>>().join("\n");
        if run.times > 1 { format!("repeat {} times\n{}", run.times, indent(&lines)) } else { lines }
    });
    let fixed = program.capacity == Extent::default();
    let capacity = if fixed { String::new() } else { format!(" (up to {})", super::extent(program.capacity)) };
    layout::section(&format!("program {name}{capacity}"), lines)
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Detail {
    /// An event goes by the buffer that its transfer writes, so that every layer reads alike.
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

    fn buffer(&self, id: crate::plan::BufferId) -> String {
        buffer_name(self.plan, id.0, self.detail == Detail::Bindings)
    }

    /// `event` is the one that the command makes, if it starts a transfer.
    fn command(&self, command: &Command, event: usize) -> String {
        match command {
            Command::Call(call) => self.call(call),
            Command::Start { transfer, after } => {
                let event = if self.detail == Detail::Names { String::new() } else { format!("e{event} = ") };
                let after = after.map(|event| format!(" after {}", self.event(event))).unwrap_or_default();
                format!("start {event}{}{after}", self.transfer(*transfer))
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

    fn transfer(&self, transfer: Transfer) -> String {
        let (from, to) = (self.buffer(transfer.ends().0), self.buffer(transfer.ends().1));
        match transfer {
            Transfer::AllGather { .. } => format!("all_gather {from} -> {to}"),
            Transfer::ReduceScatter { .. } => format!("reduce_scatter {from} -> {to}"),
            Transfer::AllReduce { among, .. } => {
                format!("all_reduce {to} among {}", format!("{among:?}").to_lowercase())
            }
            Transfer::Copy { .. } => format!("copy {from} -> {to}"),
        }
    }

    fn call(&self, call: &Call) -> String {
        let line = format!("call  {}({})", named(&self.plan.bodies, call.body.0, |body| &body.name), call.label);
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
