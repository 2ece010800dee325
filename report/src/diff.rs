//! What differs between two plans.
//!
//! Each part of a plan belongs to one section, and a section is empty only if its parts are equal.

mod changes;

use std::fmt;
use std::path::Path;

use ftc_ir::plan::{Body, Command, Explanation, Group, Parameter, Program, Storage};
use ftc_ir::units::{count, duration, plural};
use ftc_ir::{Extent, Plan, Type, text};

use crate::job_settings::{Setting, Topic, settings};
use changes::Changes;

/// What differs between two plans. `Display` lays it out for a person.
#[derive(Clone, Debug)]
pub struct Diff {
    sections: Vec<(&'static str, Changes)>,
}

impl Diff {
    /// Each plan comes with the folder that its paths start in. A plan does not record the model's weights, so they are
    /// not compared.
    pub fn new(plans: [(&Plan, &Path); 2]) -> Self {
        let folders = plans.map(|(_, root)| {
            let folder = Path::new(".").join(root);
            folder.canonicalize().unwrap_or(folder)
        });
        let mut diff = Self::of(plans.map(|(plan, _)| plan));
        if folders[0] != folders[1] {
            // The same relative paths then name other files.
            diff.sections[0].1.change("paths start in", folders.map(|folder| folder.display().to_string()));
        }
        diff
    }

    fn of(plans: [&Plan; 2]) -> Self {
        let settings = plans.map(settings);
        let about = |topic| of_topic(settings.each_ref().map(Vec::as_slice), topic);
        let data = about(Topic::Data);
        let unread = data.is_empty() && plans[0].data.facts.is_none();
        let sections = vec![
            ("settings", about(Topic::Settings)),
            ("model", about(Topic::Model)),
            (if unread { "data settings (no data was read)" } else { "data" }, data),
            ("target", about(Topic::Target)),
            ("decisions", decisions(plans)),
            ("memory", memory(plans)),
            ("each step", step(plans)),
            ("parameters", parameters(plans)),
            ("groups", groups(plans)),
            ("programs", programs(plans)),
        ];
        let mut diff = Self { sections };
        // Any other difference says more than the texts would.
        if diff.is_empty() && plans[0].spec != plans[1].spec {
            diff.sections[0].1 = Changes::default().failing_all(true, "spec", "the same job, worded otherwise");
        }
        if diff.is_empty() && plans[0].spec_file != plans[1].spec_file {
            diff.sections[0].1 = Changes::default().failing_all(true, "spec", "the same job, from another file");
        }
        diff
    }

    /// Whether the plans are the same, and find their files in the same folder.
    pub fn is_empty(&self) -> bool {
        self.sections.iter().all(|(_, changes)| changes.is_empty())
    }
}

impl fmt::Display for Diff {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return writeln!(f, "the plans are the same");
        }
        let (same, changed): (Vec<_>, Vec<_>) = self.sections.iter().partition(|(_, changes)| changes.is_empty());
        for (title, changes) in changed {
            for (number, line) in changes.lines().enumerate() {
                writeln!(f, "{:<12}{line}", if number == 0 { title } else { "" })?;
            }
        }
        match same.iter().map(|(title, _)| *title).collect::<Vec<_>>() {
            titles if titles.is_empty() => Ok(()),
            titles => writeln!(f, "{:<12}{}", "the same", titles.join(", ")),
        }
    }
}

fn of_topic(settings: [&[Setting]; 2], topic: Topic) -> Changes {
    let mut changes = Changes::default();
    let named = settings.map(|all| {
        all.iter().filter(|setting| setting.topic == topic).map(|setting| (setting.name.as_str(), setting)).collect()
    });
    for (name, pair) in changes::paired(named) {
        let exact = pair.map(|setting| setting.map(|setting| setting.value.to_string()));
        let read = pair.map(|setting| setting.map(Setting::text));
        if exact[0] != exact[1] {
            changes.change(name, changes::or_absent(if read[0] == read[1] { exact } else { read }));
        }
    }
    changes
}

fn decisions(plans: [&Plan; 2]) -> Changes {
    let (mut changes, explanations) = (Changes::default(), plans.map(|plan| &plan.explanation));
    changes.list(explanations.map(|said| {
        said.decisions.iter().map(|made| (&*made.subject, format!("{} ({})", made.choice, made.reason))).collect()
    }));
    changes.members("rules", explanations.map(|said| said.rules.iter().map(|(name, _)| &**name).collect()));
    changes.members("warnings", explanations.map(|said| said.warnings.iter().map(|about| &*about.cause).collect()));
    let words = explanations.map(|said| Explanation {
        traffic_per_step: 0,
        copies_per_step: 0,
        estimated_step_seconds: 0.0,
        rates: Default::default(),
        ..said.clone()
    });
    changes.failing_all(words[0] != words[1], "explanations", "worded or ordered otherwise")
}

fn memory(plans @ [a, b]: [&Plan; 2]) -> Changes {
    let mut changes = Changes::default();
    let sizes = plans.map(|plan| {
        let mut sizes = vec![("peak for each rank".to_owned(), plan.peak_bytes_per_rank())];
        sizes.extend(crate::Summary(plan).device_memory());
        sizes.push(("on the host".to_owned(), plan.memory.host_arena));
        sizes
    });
    let named = sizes.each_ref().map(|sizes| sizes.iter().map(|(name, size)| (name.as_str(), *size)).collect());
    for (name, pair) in changes::paired(named) {
        changes.size(name, pair.map(Option::unwrap_or_default));
    }
    let differs = (&a.memory, &a.buffers, &a.ports) != (&b.memory, &b.buffers, &b.ports);
    changes.failing_all(differs, "buffers", "the same totals, laid out otherwise")
}

fn step(plans: [&Plan; 2]) -> Changes {
    let mut changes = Changes::default();
    let [before, after] = plans.map(|plan| plan.explanation.estimated_step_seconds);
    if before != after {
        let later = format!("{} ({:+.1}%)", duration(after), 100.0 * (after / before - 1.0));
        changes.change("estimated time", [duration(before), later]);
    }
    let [then, now] = plans.map(|plan| &plan.explanation.rates);
    if then != now {
        let same_hardware = if then.hardware == now.hardware { ", at other rates" } else { "" };
        changes.change("estimated for", [then.hardware.clone(), format!("{}{same_hardware}", now.hardware)]);
    }
    changes.change("sequences", plans.map(|plan| count(plan.training.sequences_per_step(plan.target.ranks))));
    changes.size("sent by each rank", plans.map(|plan| plan.explanation.traffic_per_step));
    changes.size("copied to or from the host", plans.map(|plan| plan.explanation.copies_per_step));
    changes.size("least memory", plans.map(|plan| plan.explanation.least_peak));
    changes
}

fn parameters(plans @ [a, b]: [&Plan; 2]) -> Changes {
    let describe = |plan: &Plan, parameter: &Parameter| {
        let form = match parameter.storage {
            Storage::Dense(member) => plan.groups[member.group.0].dtype.to_string(),
            Storage::Quantized { weight, .. } => weight.scheme.to_string(),
        };
        format!("{form}{:?}{}", parameter.shape, if parameter.trainable { " trainable" } else { "" })
    };
    let mut changes = Changes::default();
    changes.change("in the base model", plans.map(|plan| count(plan.base_parameters())));
    changes.change("trainable", plans.map(|plan| count(plan.trainable_parameters())));
    changes.list(plans.map(|plan| plan.parameters.iter().map(|each| (&*each.name, describe(plan, each))).collect()));
    changes.failing_all(a.parameters != b.parameters, "tensors", "the same shapes, placed or initialized otherwise")
}

fn groups(plans @ [a, b]: [&Plan; 2]) -> Changes {
    let describe = |plan: &Plan, group: &Group| {
        [vec![Type::vector(group.dtype, group.len).to_string()], text::keeping(plan, group)].concat().join(", ")
    };
    let mut changes = Changes::default();
    changes.change("units", plans.map(|plan| count(plan.units.len())));
    changes.list(plans.map(|plan| plan.groups.iter().map(|group| (&*group.name, describe(plan, group))).collect()));
    let differs = (&a.units, &a.groups) != (&b.units, &b.groups);
    changes.failing_all(differs, "groups", "the same sizes, by other rules or in other buffers")
}

fn programs(plans @ [a, b]: [&Plan; 2]) -> Changes {
    let describe = |program: &Program| {
        let commands = program.commands.iter();
        let calls = commands.clone().filter(|command| matches!(command, Command::Call(_))).count();
        let transfers = commands.filter(|command| matches!(command, Command::Start { .. })).count();
        let room = (program.capacity != Extent::default()).then(|| format!(", {}", text::extent(program.capacity)));
        format!("{}, {}{}", plural(calls, "call"), plural(transfers, "transfer"), room.unwrap_or_default())
    };
    let (mut changes, mut rebound) = (Changes::default(), Vec::new());
    for ((name, before), (_, after)) in a.programs.named().into_iter().zip(b.programs.named()) {
        let texts = [before, after].map(describe);
        rebound.extend((before != after && texts[0] == texts[1]).then_some(name));
        changes.change(name, texts);
    }
    changes.names("other calls or addresses in", &rebound);

    let bodies = plans.map(|plan| plan.bodies.iter().map(|body| (&*body.name, body)).collect());
    let rewritten = |(name, pair): (_, [Option<&Body>; 2])| (pair[0]? != pair[1]?).then_some(name);
    changes.names("other code in", &Vec::from_iter(changes::paired(bodies).into_iter().filter_map(rewritten)));
    changes.members("bodies", plans.map(|plan| plan.bodies.iter().map(|body| &*body.name).collect()));
    changes.failing_all((&a.bodies, &a.programs) != (&b.bodies, &b.programs), "bodies", "in another order")
}
