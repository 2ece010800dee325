//! Each kind of file, as programs write it and as people save it.

use std::io::Write;

use ftc_formats::data::Encoded;
use ftc_ir::Result;
use ftc_ir::job::DataRecipe;
use parquet::data_type::{ByteArrayType, FixedLenByteArrayType};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use serde_json::json;

use crate::support::*;

fn read(folder: &Folder, name: &str, content: impl AsRef<[u8]>) -> Result<Vec<Encoded>> {
    folder.write(name, content);
    folder.encode_file(&DataRecipe { sources: vec![name.into()], ..with_template("chatml") })
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

const FIRST: &str = r#"{"prompt": "a, \"b\" ]}", "completion": "é\\\nc"}"#;
const SECOND: &str = r#"{"prompt": "d", "completion": "e;f"}"#;

#[test]
fn every_layout_gives_the_records_of_json_lines() {
    let folder = Folder::new();
    let expected = read(&folder, "clean.jsonl", format!("{FIRST}\n{SECOND}\n")).unwrap();
    assert_eq!(expected.len(), 2);
    let csv = "prompt,completion\n\"a, \"\"b\"\" ]}\",\"é\\\nc\"\nd,e;f\n";
    let excel = "\u{feff}sep=;\r\nQuestions, 2024;;\r\n;;\r\n;\"Prompt\" ; COMPLETION;\r\n\
                 0;\"a, \"\"b\"\" ]}\";\"é\\\r\nc\";\r\n;;\r\n1;d;\"e;f\"";
    let tsv = "prompt\tcompletion\na, \"b\" ]}\t\"é\\\nc\"\nprompt\tcompletion\nd\te;f";
    let files = [
        ("old-mac.jsonl", format!("{FIRST}\r{SECOND}").into_bytes()),
        ("lines.json", format!("{FIRST}\n{SECOND}").into()),
        ("commas.jsonl", format!("{FIRST},\n{SECOND},\n").into()),
        ("spread.jsonl", format!("{FIRST}{SECOND}").replace("\", \"c", "\",\n \"c").into()),
        ("array.json", format!("[{FIRST},{SECOND}]").into()),
        ("no-ending", format!("\r\n[\r\n {FIRST},\r\n {SECOND},\r\n]\r\n").into()),
        ("joined.json", format!("[{FIRST}]\n[]\n[{SECOND}]").into()),
        ("wrapped.json", format!(r#"{{"v": 1, "by": ["x"], "data": [{FIRST}, {SECOND}], "z": {{}}}}"#).into()),
        ("joined.jsonl.gz", [gzip(&format!("{FIRST}\n")), gzip(SECOND)].concat()),
        ("array.json.zst", zstd::encode_all(format!("[{FIRST},{SECOND}]").as_bytes(), 1).unwrap()),
        ("pzstd.csv.zst", [b"P*M\x18\0\0\0\0".into(), zstd::encode_all(csv.as_bytes(), 1).unwrap()].concat()),
        ("table.CSV", csv.into()),
        ("table.csv.gz", gzip(csv)),
        ("spaced.csv", csv.replace(",c", ", c").replace("\",\"", "\", \"").replace("d,", "d, ").into()),
        ("excel.csv", excel.into()),
        ("utf16.csv", excel.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("table.tsv", tsv.into()),
        ("tabs.csv", tsv.into()),
    ];
    for (name, content) in files {
        assert_eq!(read(&folder, name, content).as_ref(), Ok(&expected), "{name}");
    }
}

#[test]
fn a_text_file_has_a_record_for_each_line() {
    let folder = Folder::new();
    let expected = read(&folder, "a.jsonl", "{\"text\": \"One, \"}\n{\"text\": \"\\\"two\\\" 2\"}").unwrap();
    assert_eq!(read(&folder, "a.txt", "\u{feff}One, \r\n\r\n \n\"two\" 2\n").unwrap(), expected);
    assert_eq!(read(&folder, "a.tsv", "text\nOne, \n\"two\" 2\n").unwrap(), expected);
}

#[test]
fn a_table_holds_lists_as_json() {
    let folder = Folder::new();
    let turns = chat(&["Q", "A"])["messages"].clone();
    let records = format!("{}\n{}", json!({"input_ids": [8, 9]}), json!({"prompt": [turns[0]], "completion": "A"}));
    let table = format!("input_ids\tprompt\tcompletion\n[8, 9]\t\t\n\t{}\tA", json!([turns[0]]));
    assert_eq!(read(&folder, "a.tsv", table).unwrap(), read(&folder, "a.jsonl", records).unwrap());
}

#[test]
fn parquet_and_arrow_give_the_records_that_were_written() {
    let folder = Folder::new();
    let expected = read(&folder, "chats.jsonl", fixture("tables/chats.jsonl")).unwrap();
    let parquet = ["snappy", "gzip", "zstd", "lz4", "none", "delta", "json"].map(|kind| format!("{kind}.parquet"));
    for name in parquet.iter().map(String::as_str).chain(["lz4.arrow", "zstd.arrow"]) {
        let bytes = fixture(&format!("tables/{name}"));
        assert_eq!(read(&folder, name, &bytes).as_ref(), Ok(&expected), "{name}");
        assert_refused(read(&folder, name, &bytes[..bytes.len() - 9]), &[name, "cut short"]);
    }
    let sources = vec![fixture_path("tables/saved").display().to_string()];
    let saved = DataRecipe { sources, ..with_template("chatml") };
    assert_eq!(folder.encode_file(&saved).unwrap(), expected);
    assert_eq!(folder.encode_file(&DataRecipe { split: "test".into(), ..saved }).unwrap(), expected[1..2]);
}

#[test]
fn a_parquet_column_of_intervals_is_passed_over() {
    let schema = "message row { required fixed_len_byte_array(12) took (INTERVAL); required binary text (UTF8); }";
    let schema = parse_message_type(schema).unwrap().into();
    let mut file = SerializedFileWriter::new(Vec::new(), schema, Default::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    let mut took = group.next_column().unwrap().unwrap();
    took.typed::<FixedLenByteArrayType>().write_batch(&[vec![1; 12].into(), vec![2; 12].into()], None, None).unwrap();
    took.close().unwrap();
    let mut text = group.next_column().unwrap().unwrap();
    text.typed::<ByteArrayType>().write_batch(&["a b".into(), "c d".into()], None, None).unwrap();
    text.close().unwrap();
    group.close().unwrap();

    let folder = Folder::new();
    let expected = read(&folder, "a.txt", "a b\nc d").unwrap();
    assert_eq!(read(&folder, "a.parquet", file.into_inner().unwrap()).unwrap(), expected);
}

#[test]
fn a_file_that_is_broken_or_ambiguous_is_refused_with_its_place() {
    let folder = Folder::new();
    let deep = format!("{{\"text\": \"a\", \"x\": {}{}}}", "[".repeat(200), "]".repeat(200));
    let cases: [(&str, Vec<u8>, &[&str]); 21] = [
        ("a.json", format!("[\n{FIRST},\n{SECOND}").into(), &["a.json:3", "before its array"]),
        ("a.json", format!("[{FIRST}, {{\"text\": 1}}]").into(), &["a.json:1 (record 2)", "a number"]),
        ("a.json", "[\n{\n\"text\":\n'a'}]".into(), &["a.json:4", "not valid JSON"]),
        ("a.json", format!("[{FIRST}]\n{SECOND}").into(), &["a.json:2", "goes on"]),
        ("a.json", format!(r#"{{"train": [{FIRST}], "test": [{SECOND}]}}"#).into(), &["`train`, `test`"]),
        ("a.json", r#"{"text": "a", "Text": "b"}"#.into(), &["two keys"]),
        ("a.json", format!("[{deep}]").into(), &["127 levels"]),
        ("a.jsonl", format!("{FIRST}\n{deep}").into(), &["a.jsonl:2", "127 levels"]),
        ("a.csv", "text\na\n\"b\nc\n".into(), &["a.csv:3", "never closes"]),
        ("a.csv", "text\n\"a\n\"b\"\n".into(), &["a.csv:2", "after its closing quote"]),
        ("a.csv", "prompt,completion\na,b,c\n".into(), &["a.csv:2", "3 cells", "header has 2"]),
        ("a.csv", "text,text\na,b\n".into(), &["two columns"]),
        ("a.csv", "q;a\n1;2\n".into(), &["`q`, `a`", "data.columns"]),
        ("a.csv", "kind,body\ntext,a\ncode,b\n".into(), &["a.csv:2", "may be the header"]),
        ("a.csv", b"text\ncaf\xe9\n".into(), &["a.csv:2", "UTF-8"]),
        ("a.csv", "messages\n\"[{'role': 'user'}]\"".into(), &["json.dumps"]),
        ("a.txt", FIRST.into(), &["holds JSON"]),
        ("a.jsonl.gz", gzip(FIRST)[..20].into(), &["cut short"]),
        ("a.xlsx", b"PK\x03\x04".into(), &["spreadsheet"]),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1".into(), &["git lfs pull"]),
        ("a.md", "# Notes".into(), &[".jsonl"]),
    ];
    for (name, content, words) in cases {
        assert_refused(read(&folder, name, content), words);
    }
}

#[test]
fn a_record_past_the_limit_is_refused_before_its_end_is_read() {
    let folder = Folder::new();
    let endless = zstd::encode_all(&vec![b'a'; 1 << 20][..], 1).unwrap().repeat(1 << 14);
    let start = zstd::encode_all(&b"text\n\""[..], 1).unwrap();
    assert_refused(read(&folder, "a.csv.zst", [start, endless].concat()), &["a.csv.zst:2", "16.00 MiB"]);
}
