//! Tools and their calls, however a file spells them and whatever a template takes.

use serde_json::{Value, json};

use crate::support::*;

fn openai(arguments: Value) -> Value {
    json!({"tools": [{"type": "function", "function": {"name": "f"}}], "messages": [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "So", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]},
        {"role": "tool", "content": "7"},
        {"role": "assistant", "content": "A"},
    ]})
}

fn spellings() -> [Value; 3] {
    let sharegpt = json!({"tools": r#"[{"name": "f"}]"#, "conversations": [
        {"from": "human", "value": "Q"},
        {"from": "gpt", "value": "So"},
        {"from": "function_call", "value": r#"{"name": "f", "arguments": {"x": 1}}"#},
        {"from": "observation", "value": "7"},
        {"from": "gpt", "value": "A"},
    ]});
    [openai(json!({"x": 1})), openai(r#"{"x": 1}"#.into()), sharegpt]
}

/// `arguments` writes those of the call `c`, and `result` goes before a tool's.
fn template(arguments: &str, result: &str) -> String {
    [
        "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{% for m in messages %}[{{ m.role }}]\
         {% if m.role == 'tool' %}",
        result,
        "{% endif %}{{ m.content }}{% for c in m.tool_calls %}{{ ",
        arguments,
        " }}{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}",
    ]
    .concat()
}

#[test]
fn arguments_reach_a_template_in_the_form_that_it_takes() {
    let folder = Folder::new();
    let needs_call = "{{ '' if loop.previtem.tool_calls else raise_exception('no call') }}";
    let templates = [
        template("c.function.name + c.function.arguments | tojson", ""),
        template("c.function.name + c.function.arguments", ""),
        template("c.function.name + c.function.arguments | tojson", needs_call),
    ];
    for source in templates {
        for record in spellings() {
            assert_eq!(
                folder.marked(&with_template(&source), record),
                r#"f[user]Q</s>[assistant]«Sof{"x": 1}</s>»[tool]7</s>[assistant]«A</s>»"#
            );
        }
    }
}

#[test]
fn a_template_without_tools_gets_them_as_text_with_a_warning() {
    let (folder, recipe) = (Folder::new(), with_template("mistral"));
    for record in spellings() {
        assert_eq!(
            folder.marked(&recipe, record),
            "<s>[INST] <tools>\n{\"type\": \"function\", \"function\": {\"name\": \"f\"}}\n</tools>\n\nQ[/INST] \
             «So\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"x\": 1}}\n</tool_call></s>»\
             [INST] <tool_response>\n7\n</tool_response>[/INST] «A</s>»"
        );
    }
    assert!(folder.prepare(&recipe).unwrap().warnings()[0].cause.starts_with("1 record with tools"));
}
