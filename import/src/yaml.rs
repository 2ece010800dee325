//! From YAML or JSON text to a tree of keys, within limits that no real config comes near.

use std::collections::HashMap;
use std::rc::Rc;

use ftc_ir::{Diagnostic, Result};
use granit_parser::{Event, Parser, ScalarStyle};

use super::node::{Node, Value};

const MAX_DEPTH: usize = 16;
const MAX_KEY: usize = 200;
/// In bytes of text, with every alias written out.
const MAX_SIZE: usize = 2 << 20;
/// What a node counts for beside its text.
const NODE_SIZE: usize = 128;

/// A list or a map that has begun.
struct Open {
    node: Node,
    anchor: usize,
    /// In a map, the key that waits for its value.
    key: Option<Node>,
}

struct Reader {
    file: Rc<str>,
    line: usize,
    open: Vec<Open>,
    anchors: HashMap<usize, Node>,
    size: usize,
    root: Option<Node>,
}

/// The map that `text` holds. `file` names it in errors.
pub(super) fn parse(text: &str, file: &str) -> Result<Node> {
    let mut reader =
        Reader { file: file.into(), line: 1, open: Vec::new(), anchors: HashMap::new(), size: 0, root: None };
    for event in Parser::new_from_str(text.trim_start_matches('\u{feff}')) {
        let (event, span) = event.map_err(|error| {
            let line = error.marker().line();
            Diagnostic::new(format!("cannot read the config: {}", error.info()), remedy(text))
                .at(format!("{file}:{line}"))
        })?;
        reader.line = span.start.line();
        reader.take(event)?;
    }
    let no_keys = || Diagnostic::new("the config holds no keys", "give a file of `key: value` lines").at(file);
    let mut root = reader.root.filter(Node::is_map).ok_or_else(no_keys)?;
    root.name_children();
    Ok(root)
}

/// What most likely mends a text that is not YAML.
fn remedy(text: &str) -> &'static str {
    let has_line = |start| text.lines().any(|line| line.trim_start().starts_with(start));
    if has_line("```") {
        "remove the Markdown fences, the lines that start with ```"
    } else if text.contains('\u{a0}') {
        "the file has non-breaking spaces, as text from a web page may; replace them with plain ones"
    } else if has_line("//") {
        "start comments with `#`, not `//`"
    } else {
        "correct this line or the one before; indent with spaces, and quote text that holds `: `"
    }
}

impl Reader {
    fn fault(&self, cause: &str, remedy: &str) -> Diagnostic {
        Diagnostic::new(cause, remedy).at(format!("{}:{}", self.file, self.line))
    }

    fn take(&mut self, event: Event) -> Result<()> {
        if let Event::Scalar { tag: Some(tag), .. }
        | Event::SequenceStart { tag: Some(tag), .. }
        | Event::MappingStart { tag: Some(tag), .. } = &event
            && tag.core_suffix().is_none()
        {
            return Err(self.fault("the config has a tag that is not one of YAML's own", "write the value out"));
        }
        match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let bare = matches!(style, ScalarStyle::Plain { .. })
                    && tag.is_none_or(|tag| tag.core_suffix() != Some("str"));
                let null = bare && matches!(&*value, "" | "~" | "null" | "Null" | "NULL");
                let mut node = self.node(if null { Value::Null } else { Value::Scalar(value.into_owned()) })?;
                node.is_quoted = !bare;
                self.add(node, anchor_id)
            }
            Event::SequenceStart { anchor_id, .. } => self.begin(Value::List(Vec::new()), anchor_id),
            Event::MappingStart { anchor_id, .. } => self.begin(Value::Map(Vec::new()), anchor_id),
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                self.open.pop().map_or(Ok(()), |open| self.add(open.node, open.anchor))
            }
            Event::Alias { anchor_id, .. } => {
                let circular = || self.fault("an alias stands for a value that holds it", "write the value out");
                let node = self.anchors.get(&anchor_id).ok_or_else(circular)?.clone();
                self.charge(&node, self.open.len())?;
                self.add(node, 0)
            }
            _ => Ok(()),
        }
    }

    /// Counts a new node, or a copy, against the limits.
    fn charge(&mut self, node: &Node, depth: usize) -> Result<()> {
        self.size += NODE_SIZE + node.key.len() + node.scalar().map_or(0, str::len);
        if depth > MAX_DEPTH {
            let cause = format!("the config nests more than {MAX_DEPTH} levels deep");
            return Err(self.fault(&cause, "check its brackets and indentation"));
        }
        if self.size > MAX_SIZE {
            let cause = "the config is too large, with its aliases written out";
            return Err(self.fault(cause, "check that this is a training config, and remove what it does not need"));
        }
        node.children().iter().try_for_each(|child| self.charge(child, depth + 1))
    }

    fn node(&mut self, value: Value) -> Result<Node> {
        let node = Node::new(value, self.file.clone(), self.line);
        self.charge(&node, self.open.len()).map(|()| node)
    }

    fn begin(&mut self, value: Value, anchor: usize) -> Result<()> {
        self.node(value).map(|node| self.open.push(Open { node, anchor, key: None }))
    }

    fn add(&mut self, mut node: Node, anchor: usize) -> Result<()> {
        if anchor != 0 {
            self.anchors.insert(anchor, node.clone());
        }
        let Some(parent) = self.open.last_mut() else {
            // A `---` at the end of a file starts an empty document.
            return match node.is_null() || self.root.replace(node).is_none() {
                true => Ok(()),
                false => Err(self.fault("the file holds more than one document", "keep one config in each file")),
            };
        };
        match (&mut parent.node.value, parent.key.take()) {
            (Value::List(items), _) => items.push(node),
            (Value::Map(entries), Some(key)) if key.scalar() == Some("<<") => {
                let merged = if node.is_map() { std::slice::from_ref(&node) } else { node.children() };
                if !node.is_map() && (merged.is_empty() || !merged.iter().all(Node::is_map)) {
                    return Err(self.fault("`<<` merges something that is not a map", "write the keys out"));
                }
                // Of two equal keys the later wins, and a merge yields to the map's own keys and to earlier merges.
                entries.splice(..0, merged.iter().rev().flat_map(Node::children).cloned());
            }
            (Value::Map(entries), Some(key)) => {
                (node.key, node.line) = (key.scalar().unwrap_or_default().to_owned(), key.line);
                entries.push(node);
            }
            _ if node.scalar().is_some_and(|key| key.len() <= MAX_KEY) => parent.key = Some(node),
            _ => return Err(self.fault("a key is not a short name", "quote values that hold `{`, `[` or `: `")),
        }
        Ok(())
    }
}
