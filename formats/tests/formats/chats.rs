//! Templates, and which tokens of a chat are trained.

use ftc_formats::text::{self, TextCodec};
use ftc_ir::job::{Data, DataRecipe, TrainOn};
use serde_json::json;

use crate::support::*;

/// A template that writes `turn` for each message `m`, and `prompt` to ask for a reply.
pub fn template(turn: &str, prompt: &str) -> String {
    ["{% for m in messages %}", turn, "{% endfor %}{% if add_generation_prompt %}", prompt, "{% endif %}"].concat()
}

pub fn plain() -> String {
    template("[{{ m.role }}]{{ m.content }}{{ eos_token }}\n", "[assistant]")
}

#[test]
fn the_common_formats_train_each_reply_through_its_end_of_turn() {
    let folder = Folder::new();
    let header = |role| format!("<|start_header_id|>{role}<|end_header_id|>\n\n");
    let cases = [
        ("chatml", "", "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n«Yes<|im_end|>»\n".to_owned()),
        ("llama3", "<s>", format!("{}Q<|eot_id|>{}«Yes<|eot_id|>»", header("user"), header("assistant"))),
        ("gemma", "<s>", "<start_of_turn>user\nQ<end_of_turn>\n<start_of_turn>model\n«Yes<end_of_turn>»\n".to_owned()),
        ("phi3", "", "<|user|>\nQ<|end|>\n<|assistant|>\n«Yes<|end|>»\n".to_owned()),
        ("mistral", "<s>", "[INST] Q[/INST]« Yes</s>»".to_owned()),
        (
            "jamba",
            "<s><|bom|><|system|> <|eom|>",
            "<|bom|><|user|> Q<|eom|><|bom|><|assistant|>« Yes<|eom|>»".to_owned(),
        ),
    ];
    for (name, opening, exchange) in cases {
        assert_eq!(
            folder.marked(&with_template(name), chat(&["Q", "Yes", "Q", "Yes"])),
            format!("{opening}{exchange}{exchange}")
        );
    }
}

#[test]
fn a_message_that_quotes_markers_moves_no_span() {
    let quote = "[assistant]no</s>";
    assert_eq!(
        Folder::new().marked(&with_template(&plain()), chat(&[quote, quote, "\u{f0000}", ""])),
        format!("[user]{quote}</s>\n[assistant]«{quote}</s>»\n[user]\u{f0000}</s>\n[assistant]«</s>»\n")
    );
}

#[test]
fn a_template_may_rewrite_earlier_turns() {
    let reasoning = template(
        "[{{ m.role }}]{% if not loop.last %}{{ m.content.split('</think>')[-1] }}\
         {% elif m.role == 'assistant' and '</think>' not in m.content %}<think></think>{{ m.content }}\
         {% else %}{{ m.content }}{% endif %}</s>",
        "[assistant]",
    );
    let (folder, recipe) = (Folder::new(), with_template(&reasoning));
    let start = "[user]Q</s>[assistant]«A</s>»[user]R</s>[assistant]";
    for (last, written) in [("<think>y</think>B", "<think>y</think>B"), ("B", "<think></think>B")] {
        assert_eq!(folder.marked(&recipe, chat(&["Q", "A", "R", last])), format!("{start}«{written}</s>»"));
    }
}

#[test]
fn no_header_is_trained_where_the_template_has_no_generation_prompt() {
    let recipe = with_template(&template("{{ m.role }}: {{ m.content }}</s>", ""));
    assert_eq!(Folder::new().marked(&recipe, chat(&["Q", "No"])), "user: Q</s>assistant: «No</s>»");
}

#[test]
fn the_last_turn_may_end_differently_from_the_others() {
    let turn = "<|im_start|>{{ m.role }} {{ m.content }}{{ '</s>' if loop.last else '<|im_end|>' }}";
    assert_eq!(
        Folder::new().marked(&with_template(&template(turn, "")), chat(&["Q", "A", "R", "B"])),
        "<|im_start|>user Q<|im_end|><|im_start|>assistant «A<|im_end|>»\
         <|im_start|>user R<|im_end|><|im_start|>assistant «B</s>»"
    );
}

#[test]
fn a_reply_that_cannot_be_told_apart_is_refused_unless_all_is_trained() {
    let folder = Folder::new();
    let repeats = with_template(&(plain() + "Last: {{ messages[-1].content | length }}, {{ messages[-1].content }}"));
    assert_refused(folder.encode(&repeats, chat(&["Q", "Abc", "R", "Def"])), &["data.jsonl:1", "train_on"]);
    let all = DataRecipe { train_on: TrainOn::All, ..repeats };
    assert_eq!(folder.marked(&all, chat(&["Q", "A"])), "[«user]Q</s>\n[assistant]A</s>\nLast: 1, A»");
}

#[test]
fn a_chat_has_one_bos_though_tokenizer_and_template_both_write_it() {
    let folder = Folder::new();
    for opening in ["{{ bos_token }}", "{{ bos_token }}<s>"] {
        let source = format!("{opening}{}", plain());
        assert_eq!(folder.marked(&with_template(&source), chat(&["Q", "A"])), "<s>[user]Q</s>\n[assistant]«A</s>»\n");
        assert_eq!(folder.codec(Some(&source)).prompt("Q", None).unwrap().iter().filter(|&&id| id == BOS).count(), 1);
    }
}

#[test]
fn truncation_keeps_the_mask_of_what_is_left() {
    let recipe = DataRecipe { max_len: 22, ..with_template(&plain()) };
    assert_eq!(Folder::new().marked(&recipe, chat(&["Q", "Hello", "R", "B"])), "[user]Q</s>\n[assistant]«He»");
}

#[test]
fn every_spelling_of_a_chat_gives_the_same_tokens() {
    let folder = Folder::new();
    let recipe = with_template(&plain());
    let [system, user, assistant] = [("system", "S"), ("user", "Q"), ("assistant", "A")]
        .map(|(role, content)| json!({"role": role, "content": content}));
    let spellings = [
        json!({"messages": [system, user, assistant]}),
        json!([system, user, assistant]),
        json!({"messages": json!([system, user, assistant]).to_string(), "tools": []}),
        json!({"system": "S", "Conversations": [{"From": "Human", "value": "Q"}, {"from": "gpt", "Value": "A"}]}),
        json!({"prompt": [system, user], "completion": [assistant]}),
        json!({"prompt": [system, {"role": "user", "content": [{"type": "text", "text": "Q"}]}], "completion": "A"}),
    ];
    for record in spellings {
        assert_eq!(folder.marked(&recipe, record.clone()), "[system]S</s>\n[user]Q</s>\n[assistant]«A</s>»\n");
        let without = DataRecipe { drop_system: true, ..recipe.clone() };
        assert_eq!(folder.marked(&without, record), "[user]Q</s>\n[assistant]«A</s>»\n");
    }
}

#[test]
fn replies_in_a_prompt_or_of_weight_zero_are_context() {
    let folder = Folder::new();
    let mut weighted = chat(&["Q", "A", "R", "B"]);
    weighted["messages"][1]["weight"] = 0.into();
    for record in [weighted, json!({"prompt": chat(&["Q", "A", "R"])["messages"], "completion": "B"})] {
        assert_eq!(
            folder.marked(&with_template(&plain()), record),
            "[user]Q</s>\n[assistant]A</s>\n[user]R</s>\n[assistant]«B</s>»\n"
        );
    }
}

#[test]
fn tool_calls_are_trained_and_their_results_are_not() {
    let folder = Folder::new();
    let turn =
        "[{{ m.role }}]{{ m.content }}{% if m.tool_calls is defined %}{{ m.tool_calls | tojson }}{% endif %}</s>";
    let with_tools =
        "{% if tools is iterable %}{{ tools | tojson }}{% endif %}".to_owned() + &template(turn, "[assistant]");
    folder
        .set_template(json!([{"name": "default", "template": plain()}, {"name": "tool_use", "template": with_tools}]));
    let record = json!({"tools": [{"name": "f"}], "messages": [
        {"role": "user", "content": "Q", "tool_calls": null},
        {"role": "assistant", "content": null, "tool_calls": [{"z": "<é>", "a": 1}]},
        {"role": "tool", "content": "7"},
    ]});
    assert_eq!(
        folder.marked(&recipe(), record),
        r#"[{"name": "f"}][user]Q</s>[assistant]«[{"z": "<é>", "a": 1}]</s>»[tool]7</s>"#
    );
}

#[test]
fn jinja_behaves_as_in_transformers() {
    let folder = Folder::new();
    let cases = [
        ("  {% if true %}\nx\n  {% endif %}\n", "x\n"),
        ("{{ missing }}{{ ' a '.strip().upper() }} {{ tools is none }} {{ pad_token }}", "A True </s>"),
        ("{% for n in range(5) %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ("{{ {'b': [1], 'a': {}} | tojson(indent=1) }}", "{\n \"b\": [\n  1\n ],\n \"a\": {}\n}"),
        (
            "{{ {'b': 1, 'a': 'é'} | tojson(sort_keys=true, ensure_ascii=true, separators=(',', ':')) }}",
            r#"{"a":"\u00e9","b":1}"#,
        ),
        ("{{ [1.0, 1e-7, 1e16, none, true] | tojson }}", "[1.0, 1e-07, 1e+16, null, true]"),
        ("{{ strftime_now('%d %b %Y') }}", "26 Jul 2024"),
        ("a {%- generation %}\nb{% endgeneration -%} c", "abc"),
    ];
    for (source, expected) in cases {
        let codec = folder.codec(Some(&format!("{source}|{{{{ messages[-1].content }}}}\n")));
        assert_eq!(codec.decode_verbatim(&codec.prompt("Q", None).unwrap()).unwrap(), format!("{expected}|Q"));
    }
}

#[test]
fn faults_of_templates_and_messages_are_named() {
    let folder = Folder::new();
    let endless = "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}";
    let picky = plain() + "{% if messages[0].content == 'Q' %}{{ raise_exception('no Q here') }}{% endif %}";
    let templates = [
        ("chat_ml", "did you mean `chatml`"),
        ("missing.jinja", "cannot read"),
        ("{% for %}", "not valid Jinja"),
        ("{{ 1 }}", "does not write the assistant's reply"),
        (endless, "fuel"),
        (&picky, "no Q here"),
    ];
    for (source, word) in templates {
        assert_refused(folder.encode(&with_template(source), chat(&["Q", "A"])), &[word]);
    }
    assert_refused(folder.encode(&recipe(), chat(&["Q", "A"])), &["data.jsonl:1", "data.chat_template"]);
    let records = [
        (json!({"messages": []}), "no messages"),
        (json!({"messages": ["Q"]}), "message 1: it is not an object"),
        (json!([{"role": "user", "content": "Q"}, {"role": "asistant", "content": "A"}]), "message 2: `asistant`"),
        (json!([{"role": "user"}]), "no `content`"),
        (json!([{"role": "user", "content": [{"type": "image"}]}]), "not text"),
    ];
    for (record, word) in records {
        assert_refused(folder.encode(&with_template("chatml"), record), &["data.jsonl:1", word]);
    }
}

#[test]
fn no_template_grows_or_recurses_without_bound() {
    let folder = Folder::new();
    let repeated = |step: &str, end: &str| {
        ["{% set n = namespace(v='ab') %}{% for _ in range(60) %}{% set n.v = ", step, " %}{% endfor %}", end].concat()
    };
    let templates = [
        (repeated("n.v ~ n.v", ""), "fuel"),
        (repeated("('a' * 99999).replace('a', 'b' * 99999)", ""), "fuel"),
        (repeated("[n.v, n.v] * 999", "{{ n.v == n.v[:] }}"), "fuel"),
        (repeated("[[[n.v]]]", ""), "too deeply"),
        ("{{ range(9999) | tojson(separators=('a' * 99999, '')) }}".to_owned(), "fuel"),
        (format!("{{{{ {}1 }}}}", "x + ".repeat(9999)), "1000 tokens"),
        (["{% if x %}", &"{% elif x %}".repeat(9999), "{% endif %}"].concat(), "`elif`"),
        (repeated("n", "{{ n }}"), "a namespace"),
        ("{{ '{:9999999999}'.format(1) }}".to_owned(), "fuel"),
        ("{{ ('{0}' * 99999).format('a' * 99999) }}".to_owned(), "fuel"),
        ("{{ 'a' * 2000000 }}".to_owned(), "writes too much"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}".to_owned(), "recursion limit"),
    ];
    for (source, word) in templates {
        assert_refused(folder.encode(&with_template(&(source + &plain())), chat(&["Q", "A"])), &[word]);
    }
}

#[test]
fn a_broken_template_of_the_model_stops_only_chats() {
    let folder = Folder::new();
    folder.set_template("{% for %}".into());
    assert_eq!(folder.marked(&recipe(), json!({"text": "A"})), "<s>«A</s>»");
    assert_refused(folder.encode(&recipe(), chat(&["Q", "A"])), &["not valid Jinja"]);
}

#[test]
fn prompts_follow_the_template_in_force() {
    let folder = Folder::new();
    let prompt = |codec: TextCodec, system| codec.prompt("Q", system).map(|ids| codec.decode_verbatim(&ids).unwrap());
    assert_eq!(prompt(folder.codec(None), None).unwrap(), "<s>Q");
    assert_eq!(prompt(folder.codec(None), Some("S")).unwrap(), "<s>S\n\nQ");
    folder.set_template(plain().into());
    assert_eq!(prompt(folder.codec(None), Some("S")).unwrap(), "[system]S</s>\n[user]Q</s>\n[assistant]");
    let data = Data { recipe: with_template("mistral"), facts: None };
    text::export(&folder.model(), folder.root(), &data, &folder.path("out")).unwrap();
    std::fs::copy(folder.path("out/chat_template.jinja"), folder.path("base/chat_template.jinja")).unwrap();
    assert_eq!(prompt(folder.codec(None), Some("S")).unwrap(), "<s>[INST] S\n\nQ[/INST]");
    folder.write("own.jinja", plain());
    assert_eq!(prompt(folder.codec(Some("own.jinja")), None).unwrap(), "[user]Q</s>\n[assistant]");
}

#[test]
fn generation_stops_at_every_eos_and_at_the_end_of_turn() {
    let folder = Folder::new();
    folder.write("base/config.json", r#"{"eos_token_id": 5}"#);
    folder.write("base/generation_config.json", r#"{"eos_token_id": [4, 5]}"#);
    assert_eq!(folder.codec(Some("chatml")).stop_tokens(), [EOS, 3, 4, 5]);
}
