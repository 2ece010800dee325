//! Axolotl's `datasets`, `test_datasets` and `pretraining_dataset`.

use ftc_ir::Result;
use ftc_ir::job::PromptFormat;

use super::{formats, templates};
use crate::Fate;
use crate::data::{self, DataSet};
use crate::draft::Rule::{Flag, Needless, Only, Refused, Replaced};
use crate::draft::{Draft, Rule, Table, literal, quoted};
use crate::node::Node;
use crate::trainer::{OWN_READER, OWN_TOKENIZER};

const DETECTED: &str = "ftc detects a record's shape";
const OWN_PROMPT: &str = "a chat if there is a template, as for the other data sets, and else the usual Alpaca text";
const ROLE_KEY: Rule = Only("role from", "ftc reads a message's role from `role` or `from`");
const CONTENT_KEY: Rule = Only("content value", "ftc reads a message's text from `content` or `value`");
const OTHER_ROLE: &str = "ftc does not know this name for the role; rename it in the data";
const ASSISTANT: &str = "assistant gpt chatgpt bot model";

/// To size the part of a pre-training set that is read: the most ranks, and the fewest tokens in the average text.
const LIKELY_RANKS: u64 = 8;
const LIKELY_TOKENS: u64 = 512;

/// The keys that name a column, and what ftc calls it.
const COLUMNS: [(&str, &str); 12] = [
    ("field text_column", "text"),
    ("field_completion", "completion"),
    ("field_label", "label"),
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
    (
        "field_thinking template_thinking_key",
        Only(
            "reasoning_content reasoning thinking",
            "ftc reads reasoning from `reasoning_content`, `reasoning` or `thinking`",
        ),
    ),
    ("split_thinking", Replaced("each reply as it is, which trains a `<think>` block in its place")),
];

const ROLES: Table = &[
    ("system", Only("system developer", OTHER_ROLE)),
    ("user input", Only("user human", OTHER_ROLE)),
    ("assistant output", Only(ASSISTANT, OTHER_ROLE)),
    ("tool", Only("tool function ipython observation", OTHER_ROLE)),
];

pub(super) fn translate(draft: &mut Draft, config: &Node) -> Result<()> {
    let (mut training, mut testing) = (listed(draft, config, "datasets")?, listed(draft, config, "test_datasets")?);
    let pretraining = listed(draft, config, "pretraining_dataset")?;
    let pretrains = !pretraining.is_empty();
    if pretrains {
        training.iter().for_each(|set| set.entry.needless("`pretraining_dataset` overrules it"));
        training = pretraining;
    }
    let kinds = Vec::from_iter(training.iter().chain(&testing).map(|set| set.entry.peek("type")));
    let entries = Vec::from_iter(training.iter().chain(&testing).map(|set| set.entry));
    alpaca_prompts(draft, config, &entries, &kinds);
    if pretrains {
        draft.assume("data.overlong", "Split", "Axolotl splits long texts");
        training.iter_mut().try_for_each(|set| first_records(set, config))?;
    } else {
        long_texts(draft, config, &kinds);
    }
    let texts = if pretrains { training.len() } else { 0 };
    for (number, set) in training.iter_mut().chain(&mut testing).enumerate() {
        settings(draft, config, set, number < texts)?;
    }
    for set in testing.iter_mut().filter(|set| set.split.is_none() && !set.is_files()) {
        set.own.split = Some("test".to_owned());
    }
    data::set_sources(draft, config, &training, &testing)?;
    match config.enabled("val_set_size") {
        Some(node) if !testing.is_empty() => node.needless("`test_datasets` overrules it"),
        Some(node) => data::hold_out(draft, node)?,
        None => {}
    }

    let drops = |entry: &&Node| entry.peek("drop_system_message").is_some_and(|node| !node.is_off());
    if draft.value("data.drop_system") == Some("true") && !entries.iter().all(drops) {
        let by = "`data.drop_system`, which holds for every source";
        draft.absent(config, "drop_system_message", Fate::Replaced, by);
    }
    templates::translate(draft, config)?;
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
        let path = if entry.scalar().is_some() && key == "pretraining_dataset" {
            Some(entry)
        } else {
            entry.map()?.get("path")
        };
        let path = path.ok_or_else(|| entry.fault("has no `path`", "name a file or a hub id"))?;
        let mut files = Vec::new();
        let is_loader = path.is("json csv parquet arrow text") || draft.files.exists(path.text()?);
        let named_by = match entry.get("data_files") {
            Some(node) if node.is_map() => {
                node.refuse("list each split's files in an entry of its own");
                path
            }
            Some(node) if is_loader => {
                path.needless("`data_files` names the files");
                node
            }
            Some(node) => {
                files.extend(node.texts()?.into_iter().map(str::to_owned));
                node.judge(Fate::Translated, "data.source");
                entry.get("name").inspect(|name| name.needless("`data_files` overrules it"));
                path
            }
            None => path,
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
        let mut set = DataSet::new(entry, named_by, sources);
        (set.config, set.split, set.own.files) = (entry.get("name"), entry.get("split"), files);
        Ok(set)
    };
    config.enabled(key).map_or(&[][..], Node::items).iter().map(data_set).collect()
}

/// Axolotl streams a pre-training set until `max_steps`. ftc reads its records ahead, so it takes about enough for that.
fn first_records(set: &mut DataSet, config: &Node) -> Result<()> {
    let count = |key, usual| config.peek(key).map_or(Ok(usual), Node::count);
    let Some(steps) = config.peek("max_steps") else {
        return Err(set.entry.fault("has no end", "set `max_steps`; Axolotl needs it too"));
    };
    let sizes = [steps.count()?, count("micro_batch_size", 1)?, count("gradient_accumulation_steps", 1)?, LIKELY_RANKS];
    let records = sizes.into_iter().fold(count("sequence_len", 512)?.div_ceil(LIKELY_TOKENS), u64::saturating_mul);
    let skip = set.entry.get("skip").inspect(|skip| skip.judge(Fate::Translated, "data.split"));
    let start = skip.map_or(Ok(0), Node::count)?;
    set.named_by.replaced(format!("{records} of its records, read ahead of the run; widen the slice for a longer one"));
    set.own.split = Some(format!("{}[{start}:{}]", set.split_name(), start.saturating_add(records)));
    Ok(())
}

/// How the records of one data set are read.
fn settings<'a>(draft: &mut Draft, config: &Node, set: &mut DataSet<'a>, is_text: bool) -> Result<()> {
    let (entry, kind) = (set.entry, set.entry.get("type"));
    for section in [Some(entry), kind.filter(|kind| kind.is_map())].into_iter().flatten() {
        set.rename(COLUMNS.iter().filter_map(|(key, usual)| Some((section.get(key)?, *usual))))?;
    }
    // Naming the column makes a record a text, whatever other keys it has.
    let names_text = set.own.columns.iter().flatten().any(|(_, usual)| usual == "text");
    if (is_text || kind.is_some_and(|kind| kind.is("completion"))) && !names_text {
        set.rename_for(kind.unwrap_or(set.named_by), "text", "text");
    }
    set.own.prompt_format = Some(PromptFormat::Plain);
    match kind {
        Some(kind) if kind.is_map() => {
            let format = formats::translate(kind, config.peek("rl").is_some_and(|rl| !rl.is_off()))?;
            set.own.format = Some(format).filter(|format| !format.is_empty());
        }
        Some(kind) => prompt_strategy(draft, set, kind)?,
        None => {}
    }
    // What ftc would add to the prompt, and Axolotl does not. A format has used up the keys that it reads.
    let unread: &[&str] = match kind {
        Some(kind) if kind.is_map() => &["system", "history", "input", "context", "query"],
        Some(kind) if kind.is("alpaca") => &["system", "history", "context", "query"],
        Some(kind) if !kind.is("completion pretrain") => &["history", "input", "context", "query"],
        _ => &[],
    };
    set.own.ignore = Some(unread.iter().map(|key| (*key).to_owned()).collect()).filter(|_| !unread.is_empty());
    templates::translate(draft, entry)?;
    match entry.get("train_on_split") {
        Some(node) if node.is("train") => node.needless("Axolotl ignores it too"),
        Some(node) => node.replaced("nothing, as Axolotl ignores it too; `split` chooses the split"),
        None => {}
    }
    if let Some(mappings) = entry.section("message_property_mappings")? {
        draft.apply(mappings, &[("role", ROLE_KEY), ("content", CONTENT_KEY)])?;
    }
    entry.section("roles")?.map_or(Ok(()), |roles| draft.apply(roles, ROLES))?;
    draft.apply(entry, KEYS)
}

/// Axolotl writes Alpaca's own prompt whatever the template, which ftc can do where no data set needs one.
fn alpaca_prompts(draft: &mut Draft, config: &Node, entries: &[&Node], kinds: &[Option<&Node>]) {
    let alpaca = Vec::from_iter(kinds.iter().flatten().copied().filter(|kind| kind.is("alpaca")));
    if alpaca.is_empty() || !kinds.iter().all(|kind| kind.is_some_and(|kind| kind.is("alpaca completion"))) {
        return;
    }
    draft.gather(templates::FIELD, quoted("none"), &alpaca);
    let sections = entries.iter().copied().chain([config]);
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
fn prompt_strategy<'a>(draft: &mut Draft, set: &mut DataSet<'a>, kind: &'a Node) -> Result<()> {
    match kind.text()?.split_once('.').unwrap_or((kind.text()?, "")) {
        ("chat_template", "" | "default" | "argilla" | "argilla_chat") => {
            set.own.prompt_format = Some(PromptFormat::Auto);
            kind.needless(DETECTED);
        }
        (template @ ("llama3" | "chatml"), columns @ ("ultra" | "prompt_pairs" | "intel")) => {
            set.own.prompt_format = Some(PromptFormat::Auto);
            kind.replaced(format!("ftc's `{template}` template around each prompt and answer"));
            draft.assume(templates::FIELD, quoted(template), &kind.path);
            if columns == "intel" {
                set.rename_for(kind, "question", "prompt");
            }
        }
        ("sharegpt", "") => kind.replaced("ftc's chats, in the spec's template or the tokenizer's"),
        ("alpaca", "") => kind.replaced(OWN_PROMPT),
        ("completion" | "pretrain", "") => kind.replaced("ftc's text records, which train in full"),
        _ => kind.refuse("ftc has no such prompt format; write it as a `type` with a `format`, or as `data.format`"),
    }
    Ok(())
}
