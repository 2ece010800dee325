//! Data sets and chat templates, as far as tokens.

use std::fs;
use std::io::Read;
use std::ops::ControlFlow;

use crate::folder::{names, repository};
use crate::{Folder, Seed};

pub const RECORD_WORDS: &str = "system user assistant tool human gpt text input instruction output conversations from \
    value weight tools function_call sep=; \"\" , ; | \\u0000 \\ud800 \u{feff}";
pub const JINJA_WORDS: &str = "range namespace dict loop loop.cycle lipsum strftime_now raise_exception join replace \
    center indent format batch slice map select sort unique reverse list string pprint tojson zip chain round split \
    recursive macro caller include extends block filter break continue raw * ** // % ~ [::-1] |list |string";
const MODEL: &str = "rope-default-old";
const STREAM: &str = "saved/train/data-00000-of-00002.arrow";
const CHATML: &str = r#"chat_template: "chatml""#;

/// The file `name`, which the data set `source` is or holds. `settings` are more of the spec's `data`.
fn seed(folder: &Folder, kind: &str, name: &str, source: &str, settings: &str) -> Seed {
    let objective = match name {
        "pairs.jsonl" => "Dpo()",
        "ranked.jsonl" => "Rrhf()",
        _ => "Sft",
    };
    let data = format!(r#"(source: "{source}", max_len: 64, {settings})"#);
    let spec = folder.spec(&format!(r#"(model: (source: "{MODEL}"), objective: {objective}, data: {data})"#));
    folder.seed(kind, name, move || spec.records(&|_| (), |_| Ok(ControlFlow::Continue(()))))
}

pub fn texts(folder: &Folder) -> Vec<Seed> {
    folder.add_model(MODEL);
    folder.copy("tests/fuzz/seeds/records", "");
    folder.copy("formats/tests/fixtures/tables/saved", "saved");
    folder.copy("tests/fuzz/seeds/records/chats.jsonl", "carded/data/a.jsonl");
    let files = "[{split: train, path: [data/a*, '**/b?.jsonl']}, {split: test, path: data/*.jsonl}]";
    folder
        .write("carded/README.md", format!("---\ntags: []\nconfigs:\n- config_name: a\n  data_files: {files}\n---\n"));
    let layouts = ["saved/dataset_dict.json", "saved/train/state.json", "carded/README.md"];
    let layouts = layouts.map(|name| seed(folder, "layout", name, name.split_once('/').unwrap().0, CHATML));
    let files = names(&repository("tests/fuzz/seeds/records"));
    folder.write("formatted.csv", "Ask,n\nwhy,4\n\"a, b\",\n");
    let format = r#"format: {"prompt": "{{ ask }}:", "completion": "{{ n | default(0) }}"}, deduplicate: true"#;
    let formatted = seed(folder, "formatted", "formatted.csv", "formatted.csv", format);
    files.iter().map(|name| seed(folder, name, name, name, CHATML)).chain(layouts).chain([formatted]).collect()
}

pub fn tables(folder: &Folder) -> Vec<Seed> {
    folder.add_model(MODEL);
    folder.copy("formats/tests/fixtures/tables", "");
    let files = names(&folder.root()).into_iter().filter(|name| name.ends_with(".parquet") || name.ends_with(".arrow"));
    files.chain([STREAM.to_owned()]).map(|name| seed(folder, &name, &name, &name, CHATML)).collect()
}

/// The compressed bytes are changed. Changes to what they hold are the other targets' work.
pub fn compressed(folder: &Folder) -> Vec<Seed> {
    folder.add_model(MODEL);
    folder.copy("tests/fuzz/seeds/records", "");
    folder.copy(&format!("formats/tests/fixtures/tables/{STREAM}"), "stream.arrow");
    let seeds = ["chats.jsonl", "wrapped.json", "table.csv", "stream.arrow"].map(|name| {
        let (plain, mut gzip) = (fs::read(folder.path(name)).unwrap(), Vec::new());
        flate2::read::GzEncoder::new(&plain[..], flate2::Compression::best()).read_to_end(&mut gzip).unwrap();
        [("gz", gzip), ("zst", zstd::encode_all(&plain[..], 1).unwrap())].map(|(ending, content)| {
            let name = format!("{name}.{ending}");
            folder.write(&name, content);
            seed(folder, &name, &name, &name, CHATML)
        })
    });
    seeds.into_iter().flatten().collect()
}

pub fn templates(folder: &Folder) -> Vec<Seed> {
    folder.add_model(MODEL);
    folder.copy("formats/src/text/templates", "");
    folder.copy("tests/fuzz/seeds/tools.jinja", "tools.jinja");
    folder.copy("tests/fuzz/seeds/records/chats.jsonl", "chats.jsonl");
    let seed = |(kind, name)| {
        seed(
            folder,
            kind,
            name,
            "chats.jsonl",
            &format!(
                "chat_template: {name:?}, train_on: {}",
                if name == "gemma.jinja" { "Messages" } else { "Response" }
            ),
        )
    };
    [("long", "tools.jinja"), ("short", "chatml.jinja"), ("short", "mistral.jinja"), ("short", "gemma.jinja")]
        .map(seed)
        .into()
}
