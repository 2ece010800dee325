//! A data set's `type` that is a map: prompts in Python's format strings, as `data.format`.

use std::collections::BTreeMap;

use ftc_ir::Result;

use crate::Fate;
use crate::node::Node;

const FIELD: &str = "data.format";

/// The keys to write, each with its template. The columns have their usual names by then.
pub(super) fn translate(kind: &Node, compares: bool) -> Result<BTreeMap<String, String>> {
    let mut format = BTreeMap::new();
    let mut write = |key: &str, expression: String| format.insert(key.to_owned(), format!("{{{{ {expression} }}}}"));
    let expression = |key, names: &[&str]| kind.get(key).map(|node| as_jinja(node, names)).transpose();
    if compares {
        for (key, names) in [
            ("prompt_format", &["prompt", "system"][..]),
            ("chosen_format", &["chosen"]),
            ("rejected_format", &["rejected"]),
            ("completion_format", &["completion"]),
        ] {
            expression(key, names)?.filter(|it| it != names[0]).map(|it| write(names[0], it));
        }
        return Ok(format);
    }
    let with_input = expression("format", &["instruction", "input"])?;
    let without = expression("no_input_format", &["instruction"])?;
    let usual = kind.get("system_prompt").inspect(|node| node.judge(Fate::Translated, FIELD));
    let usual = literal(usual.map_or(Ok(""), Node::text)?);
    let system = expression("system_format", &["system"])?.unwrap_or("system".to_owned());
    let request = format!(
        "({}) if input else ({})",
        with_input.as_deref().unwrap_or(r#"instruction ~ " " ~ input ~ " ""#),
        without.as_deref().unwrap_or(r#"instruction ~ " ""#)
    );
    let opening = format!("{{% set system = system | default({usual}) %}}{{{{ ({system}) if system else \"\" }}}}");
    write("completion", "output".to_owned());
    format.insert("prompt".to_owned(), format!("{opening}{{{{ {request} }}}}"));
    Ok(format)
}

fn literal(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// The expression that joins a format string's texts and fields, which must be among `names`.
fn as_jinja(node: &Node, names: &[&str]) -> Result<String> {
    let (mut rest, mut text, mut parts) = (node.text()?, String::new(), Vec::new());
    while let Some(at) = rest.find(['{', '}']) {
        let (before, brace, after) = (&rest[..at], &rest[at..=at], &rest[at + 1..]);
        text += before;
        rest = match (after.strip_prefix(brace), after.split_once('}')) {
            (Some(after), _) => {
                text += brace;
                after
            }
            (None, Some((name, after))) if brace == "{" && names.contains(&name) => {
                parts.extend(Some(std::mem::take(&mut text)).filter(|it| !it.is_empty()).map(|it| literal(&it)));
                parts.push(if name == "system" { r#"(system | default(""))"#.to_owned() } else { name.to_owned() });
                after
            }
            _ => {
                let remedy = format!("its fields are {{{}}}; write a brace itself twice", names.join("}, {"));
                return Err(node.fault("has a brace that starts no field", &remedy));
            }
        };
    }
    text += rest;
    parts.extend((!text.is_empty() || parts.is_empty()).then(|| literal(&text)));
    node.judge(Fate::Translated, FIELD);
    Ok(parts.join(" ~ "))
}
