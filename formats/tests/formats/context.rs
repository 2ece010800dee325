//! What an answer replies to reaches the model in every shape, in the form in which the model will be asked.

use ftc_formats::data::IGNORE;
use ftc_ir::job::{DataRecipe, PromptFormat, Responses};
use serde_json::{Value, json};

use crate::chats::plain;
use crate::support::*;

fn ranking(responses: Responses, recipe: DataRecipe) -> DataRecipe {
    DataRecipe { responses, ..recipe }
}

#[test]
fn every_context_key_reaches_the_model_in_every_shape() {
    let (folder, user) = (Folder::new(), json!({"role": "user", "content": "Q"}));
    let [good, bad] = ["A", "B"].map(|said| json!({"role": "assistant", "content": said}));
    let shapes = [
        (Responses::One, chat(&["Q", "A"])),
        (Responses::One, json!({"prompt": "Q", "completion": "A"})),
        (Responses::One, json!({"prompt": [user], "completion": [good]})),
        (Responses::One, json!({"instruction": "Q", "output": "A"})),
        (Responses::One, json!({"text": "Q A"})),
        (Responses::Pair, json!({"prompt": "Q", "chosen": "A", "rejected": "B"})),
        (Responses::Pair, json!({"question": "Q", "chosen": "A", "rejected": "B"})),
        (Responses::Pair, json!({"prompt": "Q", "chosen": [user, good], "rejected": [user, bad]})),
        (Responses::Ranked { most: 2 }, json!({"prompt": "Q", "responses": ["A", "B"], "scores": [1, 0]})),
    ];
    let context =
        json!({"system": "s1", "context": ["c2", "c3"], "input": "i4", "query": "q5", "history": [["h6", "h7"]]});
    for (responses, mut record) in shapes {
        let needs_template = record.to_string().contains("role");
        record.as_object_mut().unwrap().extend(context.as_object().unwrap().clone());
        for recipe in [with_template(&plain())].into_iter().chain((!needs_template).then(recipe)) {
            for sequence in folder.marked(&ranking(responses, recipe), record.clone()).split(" | ") {
                for text in ["s1", "c2", "c3", "i4", "q5", "h6", "h7", "Q"] {
                    assert_eq!(sequence.matches(text).count(), 1, "{text} of {record} in {sequence}");
                }
            }
        }
    }
}

#[test]
fn context_that_a_chat_holds_already_is_not_repeated() {
    let mut record = chat(&["Read a b c. Q\nI", "A"]);
    (record["context"], record["input"], record["query"]) = ("a b c".into(), "I".into(), "Read a b c. Q\nI".into());
    let marked = Folder::new().marked(&with_template(&plain()), record);
    assert_eq!(marked, "[user]Read a b c. Q\nI</s>\n[assistant]«A</s>»\n");
}

#[test]
fn context_that_occurs_by_chance_is_still_added() {
    let (folder, template) = (Folder::new(), with_template(&plain()));
    let asked = |key: &str, value: Value| json!({"prompt": "below 100 in English", "completion": "A", key: value});
    let mut answered = chat(&["Q", "in Paris of course", "where", "there"]);
    answered["context"] = "in Paris of".into();
    let again = json!([["below 100 in English", "A"]]);
    for (recipe, record, text) in [
        (&template, asked("input", "10".into()), "10"),
        (&recipe(), asked("system", "English".into()), "English"),
        (&template, asked("history", again), "English"),
        (&template, answered, "Paris"),
    ] {
        assert_eq!(folder.marked(recipe, record.clone()).matches(text).count(), 2, "{record}");
    }
}

#[test]
fn a_dropped_text_is_not_taken_for_the_same_words_elsewhere() {
    let template = with_template(
        "{% for m in messages if m.role != 'system' %}[{{ m.role }}]{{ m.content }}\
         {% for call in m.tool_calls or [] %}{{ call.function.name }}{% endfor %}</s>{% endfor %}\
         {% if add_generation_prompt %}[assistant]{% endif %}",
    );
    let call = json!([{"type": "function", "function": {"name": "f", "arguments": {"city": "Lima"}}}]);
    let messages = json!([
        {"role": "system", "content": "French"},
        {"role": "user", "content": "French fries"},
        {"role": "assistant", "content": "It is 4", "reasoning_content": "4", "tool_calls": call},
    ]);
    let marked = Folder::new().marked(&template, json!({"messages": messages}));
    assert_eq!(["French", "4", "Lima"].map(|text| marked.matches(text).count()), [2, 2, 1], "{marked}");
}

#[test]
fn a_completion_is_a_chat_unless_it_is_formatted_or_the_job_says_otherwise() {
    let folder = Folder::new();
    folder.set_template(plain().into());
    let pair = |prompt: &str, completion: Value| json!({"prompt": prompt, "completion": completion});
    let as_chat = "[user]Q</s>\n[assistant]«4</s>»\n";
    for completion in [json!("4"), json!(4), json!("4</s>")] {
        assert_eq!(folder.marked(&recipe(), pair("Q", completion)), as_chat);
    }
    let formatted = "[user]Q</s>\n[assistant]";
    assert_eq!(folder.marked(&recipe(), pair(formatted, "4".into())), format!("<s>{formatted}«4</s>»"));
    for plain in [with_template("none"), DataRecipe { prompt_format: PromptFormat::Plain, ..recipe() }] {
        assert_eq!(folder.marked(&plain, pair("Q", "4".into())), "<s>Q«4</s>»");
    }
    let asked = |template, prompt| {
        let codec = folder.codec(template);
        codec.decode_verbatim(&codec.prompt(prompt, None).unwrap()).unwrap()
    };
    assert_eq!([asked(Some("none"), "Q"), asked(None, formatted)], ["<s>Q".to_owned(), format!("<s>{formatted}")]);
    assert_refused(folder.encode(&with_template("none"), chat(&["Q", "A"])), &["the job has none"]);
}

#[test]
fn a_pair_with_no_prompt_takes_its_common_start_or_is_refused() {
    let (folder, recipe) = (Folder::new(), ranking(Responses::Pair, with_template(&plain())));
    let dialogue = json!({"chosen": "H: Q\nA: fine", "rejected": "H: Q\nA: foul", "source": "web"});
    assert_eq!(folder.marked(&recipe, dialogue), "<s>H: Q\nA:« fine</s>» | <s>H: Q\nA:« foul</s>»");
    let elsewhere = json!({"problem": "Q", "chosen": "It is 1", "rejected": "It is 2"});
    assert_refused(folder.encode(&recipe, elsewhere), &["no prompt", r#""problem": "prompt""#]);
}

#[test]
fn an_answer_that_is_labelled_bad_is_refused() {
    let labelled =
        |label: Value| Folder::new().encode(&recipe(), json!({"prompt": "Q", "completion": "A", "label": label}));
    for bad in [json!(false), json!("FALSE")] {
        assert_refused(labelled(bad), &["`label` is false"]);
    }
    assert_eq!(labelled(true.into()), labelled(0.into()));
}

#[test]
fn masks_beside_token_ids_choose_the_labels() {
    for (key, mask) in
        [("assistant_masks", json!([0, 0, 1, 1])), ("completion_mask", json!([false, false, true, true]))]
    {
        let encoded = Folder::new().encode(&recipe(), json!({"input_ids": [20, 21, 22, 23], key: mask}));
        assert_eq!(encoded.unwrap().labels, [IGNORE, IGNORE, 22, 23]);
    }
}
