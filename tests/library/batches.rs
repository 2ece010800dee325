//! The tiny job's records as examples, and its specs as plans.

use ftc::{CompileOptions, Example, Plan, RunOptions, Session, Spec};
use serde_json::Value;

use crate::support::{Folder, Run, model};

pub fn example(record: &Value) -> Example {
    let list = |value: &Value| value.as_array().unwrap().clone();
    let tokens = |value: &Value| Vec::from_iter(list(value).iter().map(|token| token.as_u64().map(|id| id as u32)));
    let ids = |value: &Value| Vec::from_iter(tokens(value).into_iter().flatten());
    if record.get("input_ids").is_some() {
        return Example::new(ids(&record["input_ids"]), tokens(&record["labels"]));
    }
    let scores = list(&record["scores"]).into_iter().map(|score| score.as_f64().unwrap() as f32);
    Example::ranked(&ids(&record["query_ids"]), list(&record["response_ids"]).iter().map(ids).zip(scores))
}

pub fn examples(count: usize) -> Vec<Example> {
    model::records(count).iter().map(example).collect()
}

pub fn without_data() -> CompileOptions {
    let mut options = CompileOptions::default();
    options.no_data = true;
    options
}

pub fn resuming() -> RunOptions {
    let mut options = RunOptions::default();
    options.resume = true;
    options
}

impl Folder {
    /// A plan that names no data, and trains into `NAME/`. Unless `settings` differ, it takes 3 steps of 4 examples.
    pub fn plan(&self, name: &str, settings: &[&str]) -> Plan {
        let defaults = ["data.source: []", "data.max_len: 16", "train.steps: 3", "train.micro_batch: 4"];
        let spec = Spec::load(self.path(&self.write_spec(name, &[&defaults, settings].concat()))).unwrap();
        spec.compile(&without_data(), |_| ()).unwrap()
    }

    pub fn session(&self, name: &str, settings: &[&str]) -> Session<'static> {
        self.plan(name, settings).start(&RunOptions::default(), |_| ()).unwrap()
    }

    /// Takes the session's remaining steps, each on its share of `examples`, and exports.
    pub fn finish(&self, name: &str, mut session: Session, examples: &[Example]) -> Run {
        for batch in examples.chunks(4).skip(session.done_steps()) {
            session.step(batch).unwrap().unwrap();
        }
        session.export().unwrap();
        Run::read(&self.path(name))
    }
}
