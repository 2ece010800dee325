//! Chats whose template would drop text of them, and flags on their parts.

use ftc_ir::job::{DataRecipe, TrainOn};
use serde_json::{Value, json};

use crate::chats::{plain, template};
use crate::support::*;

fn turn(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn with(mut turn: Value, key: &str, value: impl Into<Value>) -> Value {
    turn[key] = value.into();
    turn
}

/// Keeps the reasoning of the last reply alone, from its content or from a key of its own.
fn forgetful() -> DataRecipe {
    let turn = "[{{ m.role }}]{% if not loop.last %}{{ m.content.split('</think>')[-1] }}{% else %}\
                {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}\
                {% endif %}</s>";
    with_template(&template(turn, "[assistant]"))
}

#[test]
fn each_reply_trains_with_its_reasoning_after_the_prompt_that_asks_for_it() {
    let folder = Folder::new();
    let expected = "[user]Q</s>[assistant]«<think>x</think>A</s>» | \
                    [user]Q</s>[assistant]A</s>[user]R</s>[assistant]«<think>y</think>B</s>»";
    assert_eq!(folder.marked(&forgetful(), chat(&["Q", "<think>x</think>A", "R", "<think>y</think>B"])), expected);
    for key in ["reasoning_content", "reasoning", "thinking"] {
        let [first, second] = [("A", "x"), ("B", "y")].map(|(said, why)| with(turn("assistant", said), key, why));
        let record = json!({"messages": [turn("user", "Q"), first, turn("user", "R"), second]});
        assert_eq!(folder.marked(&forgetful(), record), expected, "{key}");
    }
}

#[test]
fn replies_share_a_sequence_until_the_template_rewrites_one() {
    assert_eq!(
        Folder::new().marked(&forgetful(), chat(&["Q", "A", "R", "<think>y</think>B", "S", "C"])),
        "[user]Q</s>[assistant]«A</s>»[user]R</s>[assistant]«<think>y</think>B</s>» | \
         [user]Q</s>[assistant]A</s>[user]R</s>[assistant]B</s>[user]S</s>[assistant]«C</s>»"
    );
}

#[test]
fn training_on_all_trains_no_token_twice() {
    let all = DataRecipe { train_on: TrainOn::All, ..forgetful() };
    assert_eq!(
        Folder::new().marked(&all, chat(&["Q", "<think>x</think>A", "R", "B"])),
        "[«user]Q</s>[assistant]<think>x</think>A</s>» | [user]Q</s>[assistant]«A</s>[user]R</s>[assistant]B</s>»"
    );
}

#[test]
fn a_reply_goes_on_from_the_reasoning_that_its_prompt_opens() {
    let recipe =
        with_template(&template("[{{ m.role }}]{{ m.content.split('</think>')[-1] }}</s>", "[assistant]<think>\n"));
    assert_eq!(
        Folder::new().marked(&recipe, chat(&["Q", "<think>\nx\n</think>A", "R", "B"])),
        "[user]Q</s>[assistant]<think>\n«x\n</think>A</s>» | \
         [user]Q</s>[assistant]A</s>[user]R</s>[assistant]<think>\n«\n</think>\n\nB</s>»"
    );
}

#[test]
fn reasoning_that_a_template_never_reads_is_written_in() {
    let parts = json!([{"type": "thinking", "thinking": "x"}, {"type": "text", "text": "A"}]);
    for reply in [with(turn("assistant", "A"), "reasoning_content", "x"), with(turn("assistant", ""), "content", parts)]
    {
        assert_eq!(
            Folder::new().marked(&with_template(&plain()), json!({"messages": [turn("user", "Q"), reply]})),
            "[user]Q</s>\n[assistant]«<think>\nx\n</think>\n\nA</s>»\n"
        );
    }
}

#[test]
fn a_system_message_stands_where_generation_has_it() {
    let only_when_asking = "{% if m.role == 'user' %}[U]{% if loop.last and messages[0].role == 'system' %}\
                            {{ messages[0].content }}: {% endif %}{{ m.content }}[/U]\
                            {% elif m.role == 'assistant' %}_{{ m.content }}</s>{% endif %}";
    let record = with(chat(&["Q", "A", "R", "B"]), "system", "Be kind");
    assert_eq!(
        Folder::new().marked(&with_template(&template(only_when_asking, "")), record),
        "[U]Be kind: Q[/U]«_A</s>» | [U]Q[/U]_A</s>[U]Be kind: R[/U]«_B</s>»"
    );
}

#[test]
fn a_system_message_with_no_form_opens_the_request_in_training_and_in_generation() {
    let (folder, written) = (Folder::new(), "[{{ m.role }}]{{ m.content }}</s>");
    let skips = format!("{{% if m.role in ['user', 'assistant'] %}}{written}{{% endif %}}");
    let raises = format!("{{{{ raise_exception('no') if m.role not in ['user', 'assistant'] else '' }}}}{written}");
    for source in [skips, raises].map(|turn| template(&turn, "[assistant]")) {
        for role in ["system", "developer"] {
            let record = json!({"messages": [turn(role, "Be kind"), turn("user", "Q"), turn("assistant", "A")]});
            assert_eq!(folder.marked(&with_template(&source), record), "[user]Be kind\n\nQ</s>[assistant]«A</s>»");
        }
        let codec = folder.codec(Some(&source));
        let asked = codec.decode_verbatim(&codec.prompt("Q", Some("Be kind")).unwrap()).unwrap();
        assert_eq!(asked, "[user]Be kind\n\nQ</s>[assistant]");
    }
}

#[test]
fn a_template_may_reword_a_message_but_not_drop_it() {
    let folder = Folder::new();
    let shouts = with_template(&template("[{{ m.role }}]{{ m.content | upper }}</s>", "[assistant]"));
    assert_eq!(folder.marked(&shouts, chat(&["quiet", "yes"])), "[user]QUIET</s>[assistant]«YES</s>»");
    let first_line = with_template(&template("[{{ m.role }}]{{ m.content.split('\\n')[0] }}</s>", "[assistant]"));
    assert_refused(folder.encode(&first_line, chat(&["one\ntwo", "A"])), &["drops text", "message 1", "data.jsonl:1"]);
    assert_eq!(folder.marked(&first_line, chat(&["Q", "one\ntwo"])), "[user]Q</s>[assistant]«one\ntwo</s>»");
}

#[test]
fn flags_on_turns_are_honoured_or_refused() {
    let (folder, recipe) = (Folder::new(), with_template(&plain()));
    let record = |first: Value, wrong| json!({"messages": [first, wrong, turn("user", "R"), turn("assistant", "B")]});
    let flags = [("weight", json!(0)), ("loss", json!(false)), ("train", json!("False")), ("masked", json!(true))];
    for (key, flag) in flags {
        assert_eq!(
            folder.marked(&recipe, record(turn("user", "Q"), with(turn("assistant", "A"), key, flag))),
            "[user]Q</s>\n[assistant]A</s>\n[user]R</s>\n[assistant]«B</s>»\n"
        );
    }
    let trained_user = record(with(turn("user", "Q"), "train", true), turn("assistant", "A"));
    assert_refused(folder.encode(&recipe, trained_user), &["message 1", "train_on"]);
}

#[test]
fn a_flag_on_a_call_masks_that_call_alone() {
    let writes = "[{{ m.role }}]{{ m.content }}{% for c in m.tool_calls %}({{ c.function.name }}){% endfor %}</s>";
    let (folder, recipe) = (Folder::new(), with_template(&template(writes, "[assistant]")));
    let call = |name: &str| turn("tool_call", &json!({"name": name, "arguments": {}}).to_string());
    let marked =
        |turns: &[Value]| folder.marked(&recipe, json!({"messages": ([&[turn("user", "Q")], turns].concat())}));
    let (says, start) = (turn("assistant", "Wait"), "[user]Q</s>[assistant]");
    assert_eq!(marked(&[says.clone(), with(call("rm"), "weight", 0)]), format!("{start}«Wait»(rm)«</s>»"));
    assert_eq!(marked(&[with(says.clone(), "weight", 0), call("ls")]), format!("{start}Wait«(ls)</s>»"));
    assert_eq!(marked(&[with(call("rm"), "weight", 0)]), format!("{start}(rm)</s>"));
    let calls = json!([{"function": {"name": "ls"}}, {"function": {"name": "rm"}, "loss": false}]);
    assert_eq!(marked(&[with(says, "tool_calls", calls)]), format!("{start}«Wait(ls)»(rm)«</s>»"));
}

#[test]
fn a_records_template_arguments_win_over_the_specs() {
    let source = format!("{{{{ mode | default('think') }}}}:{}", plain());
    let (folder, mut recipe) = (Folder::new(), with_template(&source));
    let mode = |recipe: &DataRecipe, record| folder.marked(recipe, record).split(':').next().unwrap().to_owned();
    let own = with(chat(&["Q", "A"]), "chat_template_kwargs", json!({"mode": "own"}));
    assert_eq!([chat(&["Q", "A"]), own.clone()].map(|record| mode(&recipe, record)), ["think", "own"]);
    recipe.template_arguments.insert("mode".into(), "\"direct\"".into());
    assert_eq!([chat(&["Q", "A"]), own.clone()].map(|record| mode(&recipe, record)), ["direct", "own"]);
    recipe.template_arguments.insert("mood".into(), "1".into());
    assert_refused(folder.encode(&recipe, own), &["`mood`", "data.template_arguments"]);
}

/// As gpt-oss's: `<|im_end|>` closes reasoning and earlier replies, so only `<|eot_id|>` and `<|eom|>` stop generation.
fn with_channels() -> DataRecipe {
    let turn = "<|bom|>{{ m.role }}{% if m.thinking and (loop.last or m.tool_calls) %}(why){{ m.thinking }}<|im_end|>\
                <|bom|>assistant{% endif %}{% if m.tool_calls %}to={{ m.tool_calls[0].function.name }}<|eom|>\
                {% elif m.role == 'assistant' %}(final){{ m.content }}{{ '<|eot_id|>' if loop.last and not \
                add_generation_prompt else '<|im_end|>' }}{% else %}{{ m.content }}<|im_end|>{% endif %}";
    with_template(&template(turn, "<|bom|>assistant"))
}

#[test]
fn every_reply_trains_a_token_that_stops_generation() {
    let (folder, asked) = (Folder::new(), "<|bom|>userQ<|im_end|><|bom|>assistant");
    let again = format!("{asked}(final)A<|im_end|><|bom|>userR<|im_end|><|bom|>assistant«(final)B<|eot_id|>»");
    assert_eq!(
        folder.marked(&with_channels(), chat(&["Q", "A", "R", "B"])),
        format!("{asked}«(final)A<|eot_id|>» | {again}")
    );

    let call = with(turn("assistant", ""), "tool_calls", json!([{"function": {"name": "look", "arguments": {}}}]));
    let reply = with(turn("assistant", "A"), "reasoning_content", "x");
    let turns = [turn("user", "Q"), call, turn("tool", "7"), reply, turn("user", "R"), turn("assistant", "B")];
    let marked = folder.marked(&with_channels(), json!({"messages": turns}));
    let first =
        "«to=look<|eom|>»<|bom|>tool7<|im_end|><|bom|>assistant«(why)x<|im_end|><|bom|>assistant(final)A<|eot_id|>» | ";
    assert!(marked.starts_with(&format!("{asked}{first}")), "{marked}");
}

#[test]
fn training_on_messages_trains_each_text_once_with_its_end_of_turn_and_no_header() {
    let folder = Folder::new();
    let messages = |recipe| DataRecipe { train_on: TrainOn::Messages, ..recipe };
    let record = json!({"messages": [turn("system", "S"), turn("user", "user"), turn("assistant", "A")]});
    assert_eq!(
        folder.marked(&messages(with_template(&plain())), record),
        "[system]«S</s>»\n[user]«user</s>»\n[assistant]«A</s>»\n"
    );
    assert_eq!(
        folder.marked(&messages(forgetful()), chat(&["Q", "<think>x</think>A", "R", "B"])),
        "[user]«Q</s>»[assistant]«<think>x</think>A</s>» | [user]Q</s>[assistant]A</s>[user]«R</s>»[assistant]«B</s>»"
    );
}
