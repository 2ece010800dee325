//! Brings the spellings of tools and their calls to the one that templates read.

use ftc_ir::{Diagnostic, Result};
use serde_json::{Value, json};

use super::values::{decoded, list};
use crate::files::Object;

/// The roles of turns whose content is a call.
pub const ROLES: [&str; 2] = ["function_call", "tool_call"];

/// A record's tools. ShareGPT and `functions` list bare functions.
pub fn tools(fields: &mut Object, is_sharegpt: bool) -> Result<Option<Value>> {
    let Some((key, tools)) = ["tools", "functions"].iter().find_map(|key| Some((*key, fields.shift_remove(*key)?)))
    else {
        return Ok(None);
    };
    let tools = list(tools, key)?.into_iter();
    let tools: Vec<_> = if is_sharegpt || key == "functions" { tools.map(wrapped).collect() } else { tools.collect() };
    Ok((!tools.is_empty()).then(|| tools.into()))
}

/// Leaves a turn's calls as a list under `tool_calls`, and that key out if there are none.
pub fn standardize(turn: &mut Object, content_is_call: bool) -> Result<()> {
    let calls = if content_is_call {
        let content = turn.shift_remove("content").unwrap_or_default();
        match content.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or(content) {
            Value::Array(calls) => calls.into_iter().map(named).collect::<Result<_>>()?,
            call => vec![named(call)?],
        }
    } else if let Some(call) = turn.shift_remove("function_call") {
        vec![named(decoded(call))?]
    } else if let Some(calls) = turn.get_mut("tool_calls").map(Value::take).filter(|calls| calls != "") {
        let calls = calls.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or(calls);
        list(calls, "tool_calls")?
    } else {
        Vec::new()
    };
    if calls.is_empty() {
        turn.shift_remove("tool_calls");
    } else {
        turn.insert("tool_calls".into(), calls.into());
    }
    Ok(())
}

fn named(call: Value) -> Result<Value> {
    let mut call = wrapped(call);
    // A flag on the call must not pass for a part of the function.
    for (key, _) in super::messages::FLAGS {
        if let Some(flag) = call["function"].as_object_mut().and_then(|function| function.shift_remove(key)) {
            call[key] = flag;
        }
    }
    if call["function"]["name"].is_string() {
        return Ok(call);
    }
    Err(Diagnostic::new("its call is not JSON with a `name`", "write it as {\"name\": \"…\", \"arguments\": {…}}"))
}

fn wrapped(function: Value) -> Value {
    if function.get("function").is_some() { function } else { json!({"type": "function", "function": function}) }
}
