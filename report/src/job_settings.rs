//! All that a plan says of its job, as named values.
//!
//! They are read off the plan's serialized form, so a field that is new to the plan shows up with no change here.

use ftc_ir::Plan;
use ftc_ir::units::{bytes, count};
use serde_json::{Map, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Topic {
    Settings,
    Model,
    Data,
    Target,
}

#[derive(Debug)]
pub(crate) struct Setting {
    pub topic: Topic,
    /// The spec's field, where there is one.
    pub name: String,
    pub value: Value,
}

/// The start of a path in the plan, with its topic and what users call it. The first match counts.
const NAMES: &[(&str, Topic, &str)] = &[
    ("model.precision", Topic::Settings, "precision"),
    ("model.fingerprint", Topic::Model, "hash of config.json"),
    ("model.source", Topic::Model, "model.source"),
    ("model.added.stored_rows", Topic::Model, "rows in the checkpoint"),
    ("model.added.new_rows.", Topic::Model, "new rows' "),
    ("model.added.unlearned", Topic::Model, "unlearned tokens"),
    ("model.added.unexamined", Topic::Model, "rows not examined"),
    ("model.added.roles.", Topic::Model, ""),
    ("model.added.", Topic::Model, "added "),
    ("model.", Topic::Model, ""),
    ("adapter.target_modules", Topic::Settings, "adapter.targets"),
    ("adapter.modules_to_save", Topic::Settings, "adapter.train_also"),
    ("migrated", Topic::Data, "read by an earlier ftc"),
    ("data.recipe.sources", Topic::Data, "data.source"),
    ("data.recipe.", Topic::Data, "data."),
    ("data.facts.fingerprint", Topic::Data, "hash of the tokens"),
    ("data.facts.reader_bytes", Topic::Data, "the reader's memory"),
    ("data.facts.train.", Topic::Data, "training: "),
    ("data.facts.eval.", Topic::Data, "evaluation: "),
    ("data.facts.eval", Topic::Data, "evaluation"),
    ("data.facts.", Topic::Data, ""),
    ("data.facts", Topic::Data, "records"),
    ("training.arithmetic.", Topic::Settings, ""),
    ("training.objective", Topic::Settings, "objective"),
    ("training.shuffle", Topic::Data, "data.shuffle"),
    ("training.learning_rate", Topic::Settings, "train.optimizer.lr"),
    ("training.evaluate_at_start", Topic::Settings, "train.eval_at_start"),
    ("training.", Topic::Settings, "train."),
    ("target.strategy", Topic::Target, "sharding.strategy"),
    ("target.host_budget", Topic::Target, "target.host_memory"),
    ("target.budget", Topic::Target, "target.memory"),
    ("target.thread_cap", Topic::Target, "most threads a rank"),
    ("target.", Topic::Target, "target."),
];

/// What a part stands for by its absence, and by its presence.
const OPTIONAL: [(&str, &str, &str); 2] = [("adapter", "Full", "Lora"), ("data.facts", "not read", "read")];

/// Settings whose keys are the user's own.
const MAPS: [&str; 2] = ["data.recipe.columns", "data.recipe.format"];

/// The parts of a plan that are not its job.
const COMPILED: [&str; 12] = [
    "root",
    "spec",
    "spec_file",
    "parameters",
    "units",
    "groups",
    "memory",
    "buffers",
    "ports",
    "bodies",
    "programs",
    "explanation",
];

pub(crate) fn settings(plan: &Plan) -> Vec<Setting> {
    let (parameters, groups, buffers, bodies, programs) = Default::default();
    let job = Plan { parameters, groups, buffers, bodies, programs, ..plan.clone() };
    // Through text, so that an f32 keeps its short form.
    let fields = serde_json::to_string(&job).and_then(|text| serde_json::from_str::<Map<_, _>>(&text));
    let (mut fields, mut settings) = (fields.expect("a plan is a JSON object"), Vec::new());
    fields["training"]["objective"] = plan.training.objective.to_string().into();
    for (path, value) in fields {
        if !COMPILED.contains(&path.as_str()) {
            flatten(&path, value, &mut settings);
        }
    }
    settings
}

fn flatten(path: &str, value: Value, settings: &mut Vec<Setting>) {
    let mut add = |value| {
        let known = NAMES.iter().find_map(|(start, topic, name)| Some((*topic, *name, path.strip_prefix(start)?)));
        let (topic, name, rest) = known.unwrap_or((Topic::Settings, "", path));
        settings.push(Setting { topic, name: format!("{name}{rest}"), value });
    };
    if let Some((_, absent, present)) = OPTIONAL.iter().find(|(part, ..)| *part == path) {
        add(Value::from(if value.is_null() { *absent } else { *present }));
    }
    match value {
        Value::Object(fields) if variant(&fields).is_none() && !MAPS.contains(&path) => {
            fields.into_iter().for_each(|(key, value)| flatten(&format!("{path}.{key}"), value, settings));
        }
        Value::Null if OPTIONAL.iter().any(|(part, ..)| *part == path) => {}
        value => add(value),
    }
}

/// An enum's variant and its contents.
fn variant(fields: &Map<String, Value>) -> Option<(&String, &Value)> {
    fields.iter().next().filter(|(name, _)| fields.len() == 1 && name.starts_with(char::is_uppercase))
}

/// Much as a spec would have it.
fn spelt(value: &Value) -> String {
    let listed = |fields: &Map<String, Value>| {
        Vec::from_iter(fields.iter().map(|(key, value)| format!("{key}: {}", spelt(value)))).join(", ")
    };
    match value {
        Value::Null => "none".to_owned(),
        Value::String(text) => text.clone(),
        Value::Bool(_) | Value::Number(_) => value.to_string(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(spelt)).join(", ")),
        Value::Object(fields) => match variant(fields) {
            Some((name, Value::Object(inner))) => format!("{name}({})", listed(inner)),
            Some((name, inner)) => format!("{name}({})", spelt(inner)),
            None => format!("{{{}}}", listed(fields)),
        },
    }
}

impl Setting {
    /// For people: unequal values can read alike.
    pub fn text(&self) -> String {
        match self.value.as_u64().and_then(|number| usize::try_from(number).ok()) {
            Some(size) if self.name.ends_with("memory") || self.name.ends_with("_bytes") => bytes(size),
            Some(number) if !self.name.ends_with("seed") => count(number),
            _ => spelt(&self.value),
        }
    }
}
