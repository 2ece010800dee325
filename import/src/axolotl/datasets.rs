//! Axolotl's `datasets` and `test_datasets`, and its chat templates.

use ftc_ir::Result;

use crate::Fate;
use crate::data::{self, DataSet};
use crate::draft::Pick::{Near, Same};
use crate::draft::Rule::{Flag, Needless, Only, Refused};
use crate::draft::{Draft, Pick, Rule, Table, literal, quoted};
use crate::node::Node;
use crate::trainer::{OWN_READER, OWN_TOKENIZER};

const TEMPLATE: &str = "data.chat_template";
const DETECTED: &str = "ftc detects a record's shape";
const OWN_PROMPT: &str = "a chat if there is a template, as for the other data sets, and else the usual Alpaca text";
const ROLE_KEY: Rule = Only("role from", "ftc reads a message's role from `role` or `from`");
const CONTENT_KEY: Rule = Only("content value", "ftc reads a message's text from `content` or `value`");
const OTHER_ROLE: &str = "ftc does not know this name for the role; rename it in the data";
const ASSISTANT: &str = "assistant gpt chatgpt bot model";

const TEMPLATES: &[(&str, Pick)] = &[
    ("chatml", Same("\"chatml\"")),
    ("llama3", Same("\"llama3\"")),
    ("jamba", Same("\"jamba\"")),
    ("mistral_v1 mistral_v2v3 inst", Near("\"mistral\"", "ftc's `mistral` format; see its spacing with `ftc data`")),
];

/// The keys that name a column, and what ftc calls it.
const COLUMNS: [(&str, &str); 10] = [
    ("field", "text"),
    ("field_messages", "messages"),
    ("field_tools", "tools"),
    ("field_system", "system"),
    ("field_instruction", "instruction"),
    ("field_input", "input"),
    ("field_output", "output"),
    ("field_prompt", "prompt"),
    ("field_chosen", "chosen"),
    ("field_rejected", "rejected"),
];

const KEYS: Table = &[
    ("drop_system_message", Flag("data.drop_system")),
    ("ds_type preprocess_shards", Needless(OWN_READER)),
    ("trust_remote_code", Needless("ftc runs no code from a model or a data set")),
    ("shards shards_idx", Refused("write a slice in `data.split`, such as `train[:10%]`")),
    ("message_field_role", ROLE_KEY),
    ("message_field_content", CONTENT_KEY),
    ("field_human", Only("human user", OTHER_ROLE)),
    ("field_model", Only(ASSISTANT, OTHER_ROLE)),
    ("roles_to_train", Only(ASSISTANT, "ftc trains the assistant's turns, or with `train_on: All` every token")),
    ("train_on_eos train_on_eot", Only("turn", "ftc trains the end of each turn that it trains")),
    ("message_field_training", Only("weight", "ftc leaves a reply untrained if it has `\"weight\": 0`")),
    ("message_field_training_detail", Refused("ftc trains whole replies")),
    ("split_thinking field_thinking template_thinking_key", Refused("ftc gives the template each message as it is")),
];

const ROLES: Table = &[
    ("system", Only("system developer", OTHER_ROLE)),
    ("user input", Only("user human", OTHER_ROLE)),
    ("assistant output", Only(ASSISTANT, OTHER_ROLE)),
    ("tool", Only("tool function ipython observation", OTHER_ROLE)),
];

pub(super) fn translate(draft: &mut Draft, config: &Node) -> Result<()> {
    let (training, testing) = (listed(draft, config, "datasets")?, listed(draft, config, "test_datasets")?);
    if let Some(node) = config.peek("pretraining_dataset").filter(|_| training.is_empty()) {
        let remedy = "list it under `datasets`, with `type: completion`, to train on all of it";
        return Err(node.fault("streams its records, which ftc does not do", remedy));
    }
    let mut sets = data::train_on(draft, config, &training)?;
    sets.extend(evaluate_on(draft, &sets, &testing)?);
    match config.enabled("val_set_size") {
        Some(node) if !testing.is_empty() => node.needless("`test_datasets` overrules it"),
        Some(node) => data::hold_out(draft, node)?,
        None => {}
    }

    let kinds = Vec::from_iter(sets.iter().map(|set| set.entry.peek("type")));
    alpaca_prompts(draft, config, &sets, &kinds);
    long_texts(draft, config, &kinds);
    // Only its chat strategies put a prompt into a template.
    if !kinds.iter().flatten().any(|kind| kind.scalar().is_some_and(|name| name.starts_with("chat_template"))) {
        draft.defaults(&[("data.prompt_format", "Plain")]);
    }
    let mut columns = Vec::new();
    for DataSet { entry, .. } in &sets {
        let kind = entry.get("type");
        for section in [Some(*entry), kind.filter(|kind| kind.is_map())].into_iter().flatten() {
            columns.extend(COLUMNS.iter().filter_map(|(key, usual)| Some((section.get(key)?, *usual))));
        }
        kind.map_or(Ok(()), |kind| prompt_strategy(draft, kind))?;
        template(draft, entry)?;
        match entry.get("train_on_split") {
            Some(node) if node.is("train") => node.needless("Axolotl ignores it too"),
            Some(node) => node.replaced("nothing, as Axolotl ignores it too; `split` chooses the split"),
            None => {}
        }
        if let Some(mappings) = entry.section("message_property_mappings")? {
            draft.apply(mappings, &[("role", ROLE_KEY), ("content", CONTENT_KEY)])?;
        }
        entry.section("roles")?.map_or(Ok(()), |roles| draft.apply(roles, ROLES))?;
        draft.apply(entry, KEYS)?;
    }
    let drops = |set: &&DataSet| set.entry.peek("drop_system_message").is_some_and(|node| !node.is_off());
    if draft.value("data.drop_system") == Some("true") && !sets.iter().all(drops) {
        let by = "`data.drop_system`, which holds for every source";
        draft.absent(config, "drop_system_message", Fate::Replaced, by);
    }
    let text_kinds: Option<Vec<_>> = kinds.iter().map(|kind| kind.filter(|kind| kind.is("completion"))).collect();
    data::rename_columns(draft, &columns, text_kinds.and_then(|kinds| kinds.first().copied()))?;
    template(draft, config)?;
    match config.get("chat_template_kwargs") {
        Some(node) if config.peek("rl").is_some_and(|rl| !rl.is_off()) => node.needless("Axolotl's DPO ignores it too"),
        Some(node) => draft.set("data.template_arguments", literal(node.map()?), node),
        None => {}
    }
    if let Some(node) = config.enabled("curriculum_sampling") {
        draft.set("data.shuffle", !node.flag()?, node);
    }
    for node in config.all("base_model_config tokenizer_config") {
        match node.scalar() == config.peek("base_model").and_then(Node::scalar) {
            true => node.needless("it is the model"),
            false => node.refuse(OWN_TOKENIZER),
        }
    }
    Ok(())
}

fn listed<'a>(draft: &Draft, config: &'a Node, key: &'static str) -> Result<Vec<DataSet<'a>>> {
    let data_set = |entry: &'a Node| {
        let path = entry.map()?.get("path").ok_or_else(|| entry.fault("has no `path`", "name a file or a hub id"))?;
        let is_loader = path.is("json csv parquet arrow text") || draft.files.exists(path.text()?);
        let named_by = match entry.get("data_files") {
            Some(files) if is_loader && !files.is_map() => {
                path.needless("`data_files` names the files");
                files
            }
            files => {
                files.inspect(|files| files.refuse("ftc reads a whole split; download these files, and name them"));
                path
            }
        };
        if named_by.texts()?.iter().any(|name| name.contains("://")) {
            named_by.refuse("ftc reads files and hub data sets; download this one, and name the file");
        }
        let mut sources = Vec::from_iter(named_by.texts()?.into_iter().map(|name| draft.files.input(name)));
        match (entry.get("revision"), &mut sources[..]) {
            (Some(revision), [id]) if !is_loader => {
                *id = format!("{id}@{}", revision.text()?);
                revision.judge(Fate::Translated, "data.source");
            }
            (Some(revision), _) => revision.needless("files have no revision"),
            (None, _) => {}
        }
        Ok(DataSet { entry, named_by, sources, config: entry.get("name"), split: entry.get("split"), share: None })
    };
    config.enabled(key).map_or(&[][..], Node::items).iter().map(data_set).collect()
}

/// Returns the data sets that the spec evaluates on.
fn evaluate_on<'a, 'b>(
    draft: &mut Draft,
    training: &[&DataSet],
    testing: &'a [DataSet<'b>],
) -> Result<Vec<&'a DataSet<'b>>> {
    let sources = |sets: &[&DataSet]| Vec::from_iter(sets.iter().flat_map(|set| set.sources.clone()));
    let Some(first) = testing.first() else { return Ok(Vec::new()) };
    let fits =
        |set: &&DataSet| set.config_name() == training[0].config_name() && set.split_name() == first.split_name();
    let (kept, others): (Vec<_>, Vec<_>) = testing.iter().partition(fits);
    for set in others {
        set.entry.refuse("evaluation's sources share one split, and training's configuration; save others as files");
    }
    let same = sources(&kept) == sources(training) && first.split.is_some();
    if !same {
        data::set_sources(draft, "data.eval_source", &kept);
    }
    for set in &kept {
        [Some(set.named_by), set.config].into_iter().flatten().for_each(|node| node.needless("it is as in training"));
        match set.split {
            // To Axolotl, a file is a data set with this one split.
            Some(node) if !same && node.is("train") => node.needless("ftc does so anyway"),
            _ => set.evaluate(draft),
        }
    }
    Ok(kept)
}

/// Axolotl writes Alpaca's own prompt whatever the template, which ftc can do where no data set needs one.
fn alpaca_prompts(draft: &mut Draft, config: &Node, sets: &[&DataSet], kinds: &[Option<&Node>]) {
    let alpaca = Vec::from_iter(kinds.iter().flatten().copied().filter(|kind| kind.is("alpaca")));
    if alpaca.is_empty() || !kinds.iter().all(|kind| kind.is_some_and(|kind| kind.is("alpaca completion"))) {
        return;
    }
    draft.gather(TEMPLATE, quoted("none"), &alpaca);
    let sections = sets.iter().map(|set| set.entry).chain([config]);
    for node in sections.flat_map(|section| section.all("chat_template chat_template_jinja chat_template_kwargs")) {
        node.replaced("no template, in the export too, since Axolotl trains these records without one");
    }
}

/// Axolotl splits the texts of `type: completion` before it looks for records that are too long.
fn long_texts(draft: &mut Draft, config: &Node, kinds: &[Option<&Node>]) {
    let texts = Vec::from_iter(kinds.iter().flatten().copied().filter(|kind| kind.is("completion")));
    let strategy = || config.get("excess_length_strategy").into_iter();
    if texts.len() == kinds.len() {
        draft.gather("data.overlong", "Split".to_owned(), &texts);
        strategy().for_each(|node| node.needless("texts are split, so none is too long"));
    } else if !texts.is_empty() {
        draft.assume("data.overlong", "Split", "Axolotl splits long texts");
        strategy().for_each(|node| node.replaced("`overlong: Split`, which splits texts and cuts other records"));
    }
}

/// A data set's `type`.
fn prompt_strategy(draft: &mut Draft, kind: &Node) -> Result<()> {
    if kind.is_map() {
        const WHY: &str = "ftc has no prompt formats; write the prompts into `prompt` and `completion` records";
        let keys = &[
            ("format no_input_format system_prompt system_format", Refused(WHY)),
            ("prompt_format", Only("{prompt}", WHY)),
            ("chosen_format", Only("{chosen}", WHY)),
            ("rejected_format", Only("{rejected}", WHY)),
        ];
        return draft.apply(kind, keys);
    }
    match kind.text()? {
        "chat_template" | "chat_template.default" | "chat_template.argilla" | "chat_template.argilla_chat" => {
            kind.needless(DETECTED);
        }
        "sharegpt" => kind.replaced("ftc's chats, in the spec's template or the tokenizer's"),
        "alpaca" => kind.replaced(OWN_PROMPT),
        "completion" => kind.replaced(
            "ftc's text records; a record that also has the keys of a chat, a completion or Alpaca trains as that, and \
             other data sets' long records are cut, not dropped",
        ),
        _ => kind.refuse("ftc has no such prompt format; it reads chats, Alpaca records, completions and texts"),
    }
    Ok(())
}

/// The template of a data set, or of the whole config.
fn template(draft: &mut Draft, section: &Node) -> Result<()> {
    let (name, jinja) = (section.get("chat_template conversation"), section.get("chat_template_jinja"));
    match (name, jinja) {
        (_, Some(jinja)) if name.is_none_or(|name| name.is("jinja")) => {
            let text = jinja.text()?;
            let ron = if text.contains('{') { quoted(text) } else { quoted(&draft.files.input(text)) };
            draft.gather(TEMPLATE, ron, &Vec::from_iter(name.into_iter().chain([jinja])));
        }
        (Some(name), _) if name.is("tokenizer_default") => name.needless("ftc does so anyway"),
        (Some(name), _) if name.is("qwen3 qwen_25") || name.text()?.starts_with("tokenizer_default_fallback_") => {
            name.replaced("the tokenizer's own template");
        }
        (Some(name), _) => draft.choose(TEMPLATE, TEMPLATES, name)?,
        (None, _) => {}
    }
    jinja.inspect(|jinja| jinja.needless("`chat_template` overrules it"));
    Ok(())
}
