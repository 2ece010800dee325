//! Tells what a JSON file of one object holds, from the start of each of the object's values.

use ftc_ir::{Diagnostic, Result};
use serde_json::Value;

use crate::data::{keys, messages};

/// What one of the values starts with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    /// Lists, by their first entry.
    Records,
    Messages,
    Lists,
    Numbers,
    Texts,
    Object,
    Other,
}

impl Start {
    pub fn of_list(first: Option<Value>) -> Self {
        match &first {
            Some(entry) if messages::is_message(entry) => Self::Messages,
            Some(Value::Object(_)) => Self::Records,
            Some(Value::Array(_)) => Self::Lists,
            Some(Value::Number(_)) => Self::Numbers,
            Some(_) => Self::Texts,
            None => Self::Other,
        }
    }
}

/// An object's keys: as the file names them, what they stand for, and how their values start.
#[derive(Default)]
pub struct Outline {
    pub names: Vec<String>,
    pub keys: Vec<String>,
    pub starts: Vec<Start>,
}

impl Outline {
    /// Refuses the tables of pandas whose rows are not records. Most could only be read with all of them in memory.
    pub fn check_orient(&self) -> Result<()> {
        let start = |name: &str| self.keys.iter().position(|key| key == name).map(|at| self.starts[at]);
        let all = |starts: &[Start]| !self.starts.is_empty() && self.starts.iter().all(|it| starts.contains(it));
        // Such a list is one record's own. Messages may be JSON text.
        let is_record = ["input_ids", "scores"].map(start).contains(&Some(Start::Numbers))
            || ["messages", "conversations", "conversation"].map(start).contains(&Some(Start::Texts));
        if start("columns") == Some(Start::Texts) && start("data") == Some(Start::Lists) {
            Err(other_orient("`columns` apart from its `data`", "`orient=\"split\"`"))
        } else if all(&[Start::Object]) {
            Err(other_orient("an object for each column, or for each index", "`to_json()` or `orient=\"index\"`"))
        } else if all(&[Start::Texts, Start::Numbers, Start::Lists]) && !is_record {
            Err(other_orient("a list for each column", "`to_dict(\"list\")`"))
        } else {
            Ok(())
        }
    }

    /// Which of the values holds the records, if the object is no record itself.
    pub fn records(&self) -> Result<Option<usize>> {
        let lists: Vec<_> = (0..self.starts.len()).filter(|&at| self.starts[at] == Start::Records).collect();
        match lists[..] {
            _ if keys::make_a_record(&self.keys) => Ok(None),
            [] | [_] => Ok(lists.first().copied()),
            _ => {
                let names: Vec<_> = lists.iter().map(|&at| format!("`{}`", self.names[at])).collect();
                let cause = format!("the file has several lists of records: {}", names.join(", "));
                Err(Diagnostic::new(cause, "save each list as a file of its own"))
            }
        }
    }
}

pub fn other_orient(layout: &str, call: &str) -> Diagnostic {
    Diagnostic::new(
        format!("the file holds no records but {layout}, as pandas writes with {call}"),
        "write it with `to_json(path, orient=\"records\", lines=True)`, or with `to_parquet` or `to_csv`",
    )
}
