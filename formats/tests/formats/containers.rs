//! Each kind of file, as programs write it and as people save it.

use std::io::Write;

use ftc_formats::data::Encoded;
use ftc_ir::job::{DataRecipe, TextFiles};
use ftc_ir::{DType, Result};
use parquet::data_type::{ByteArrayType, FixedLenByteArrayType};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use serde_json::json;

use crate::support::*;

fn read(folder: &Folder, name: &str, content: impl AsRef<[u8]>) -> Result<Vec<Encoded>> {
    read_by(folder, name, content, with_template("chatml"))
}

fn read_by(folder: &Folder, name: &str, content: impl AsRef<[u8]>, recipe: DataRecipe) -> Result<Vec<Encoded>> {
    folder.write(name, content);
    folder.encode_file(&DataRecipe { sources: vec![name.into()], ..recipe })
}

fn texts(folder: &Folder, texts: &[&str]) -> Result<Vec<Encoded>> {
    read(folder, "texts.jsonl", texts.iter().map(|text| format!("{}\n", json!({"text": text}))).collect::<String>())
}

fn gzip(text: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_ref()).unwrap();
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
        ("joined.jsonl.gz", [gzip(format!("{FIRST}\n")), gzip(SECOND)].concat()),
        ("array.json.zst", zstd::encode_all(format!("[{FIRST},{SECOND}]").as_bytes(), 1).unwrap()),
        ("pzstd.csv.zst", [b"P*M\x18\0\0\0\0".into(), zstd::encode_all(csv.as_bytes(), 1).unwrap()].concat()),
        ("table.CSV", csv.into()),
        ("table.csv.gz", gzip(csv)),
        ("spaced.csv", csv.replace(",c", ", c").replace("\",\"", "\", \"").replace("d,", "d, ").into()),
        ("excel.csv", excel.into()),
        ("utf16.csv", excel.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("table.tsv", tsv.into()),
        ("tabs.csv", tsv.into()),
        ("tabs.txt", tsv.into()),
        ("commas.txt", csv.into()),
        ("excel.txt", format!("\u{feff}Questions\r\n{tsv}").encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("nan.jsonl", format!("{FIRST}\n{SECOND}").replace("\"}", r#"", "system": NaN, "x": [-Infinity]}"#).into()),
        ("nan.json", format!(r#"{{"data": [{FIRST}, {SECOND}]}}"#).replace("\"}", r#"", "x": NaN}"#).into()),
        ("schema.json", format!(r#"{{"schema": {{"fields": [{{}}]}}, "data": [{FIRST}, {SECOND}]}}"#).into()),
    ];
    for (name, content) in files {
        assert_eq!(read(&folder, name, content).as_ref(), Ok(&expected), "{name}");
    }
}

#[test]
fn a_text_file_is_one_document_or_a_record_for_each_line() {
    let (folder, content) = (Folder::new(), "\u{feff}One, \r\n\r\n \n\"two\" 2\n");
    assert_eq!(read(&folder, "a.txt", content), texts(&folder, &["One, \n\n \n\"two\" 2\n"]));
    let (lines, by_line) =
        (texts(&folder, &["One, ", "\"two\" 2"]), DataRecipe { text_files: TextFiles::Lines, ..recipe() });
    assert_eq!(read_by(&folder, "a.txt", content, by_line.clone()).unwrap(), lines.clone().unwrap());
    assert_eq!(read(&folder, "a.tsv", "text\nOne, \n\"two\" 2\n"), lines);
    assert_eq!(read_by(&folder, "a.txt", "a\tb\nc\td", by_line), texts(&folder, &["a\tb", "c\td"]));
    assert_refused(read(&folder, "a.txt", " \n\n"), &["no records"]);
}

#[test]
fn prose_is_not_taken_for_a_table_or_for_json() {
    let folder = Folder::new();
    for prose in
        ["Text\n\nOne.", "Sound, text, and film.\nTwo", "\tOne.\n\tTwo.\n", "1\tOne\nTwo", "[1] One", "\"One\n"]
    {
        assert_eq!(read(&folder, "a.txt", prose).unwrap(), texts(&folder, &[prose]).unwrap(), "{prose}");
    }
}

#[test]
fn a_text_file_past_the_limit_of_a_record_is_cut_between_lines_words_or_characters() {
    let folder = Folder::new();
    // Only the last record is tokenized, which is enough to show where the cut is.
    let last = || DataRecipe { split: "train[1:]".into(), ..recipe() };
    let first = "a".repeat((16 << 20) - 21);
    for (tail, rest) in [("\nb c d e f\n", "b c d e f\n"), ("b cdefgh", " cdefgh"), ("béééé", "ééé")] {
        assert_eq!(read_by(&folder, "a.txt", format!("{first}{tail}"), last()), texts(&folder, &[rest]));
    }
}

#[test]
fn an_encoding_is_honoured_or_refused() {
    let folder = Folder::new();
    let named = |label: &str| DataRecipe { encoding: Some(label.into()), ..recipe() };
    let expected = texts(&folder, &["café €"]).unwrap();
    let files: [(_, &[u8]); 4] = [
        ("a.txt", b"caf\xe9 \x80"),
        ("a.csv", b"text\r\ncaf\xe9 \x80\r\n"),
        ("a.jsonl", b"{\"text\": \"caf\xe9 \x80\"}"),
        ("marked.txt", "\u{feff}café €".as_bytes()),
    ];
    for (name, content) in files {
        assert_eq!(read_by(&folder, name, content, named("windows-1252")).unwrap(), expected, "{name}");
    }
    assert_refused(read(&folder, "a.txt", b"one\ncaf\xe9\n"), &["a.txt:2", "data.encoding"]);
    assert_refused(read_by(&folder, "a.txt", b"caf\xe9", named("UTF-8")), &["not UTF-8"]);
    assert_refused(read_by(&folder, "a.txt", b"a\x82 b", named("shift_jis")), &["not Shift_JIS", "data.encoding"]);
    assert_refused(read_by(&folder, "a.txt", "a", named("ansi")), &["no encoding `ansi`", "data.encoding"]);
}

#[test]
fn an_empty_cell_is_null_and_an_answer_in_json_is_text() {
    let folder = Folder::new();
    let cause = |name, content| read(&folder, name, content).unwrap_err().cause;
    assert_eq!(cause("a.csv", "prompt,completion\na,\n"), cause("a.jsonl", r#"{"prompt": "a", "completion": null}"#));
    for answer in [r#"{"name": "Ann", "role": "nurse"}"#, r#"[{"from": "EUR", "value": 3}]"#] {
        let table = format!("prompt,completion\na,\"{}\"", answer.replace('"', "\"\""));
        let record = json!({"prompt": "a", "completion": answer}).to_string();
        assert_eq!(read(&folder, "a.csv", table).unwrap(), read(&folder, "a.jsonl", record).unwrap());
    }
}

#[test]
fn a_frame_of_pandas_that_has_no_records_is_refused_with_the_remedy() {
    let folder = Folder::new();
    let many: Vec<_> = (0..20_000).map(|index| format!(r#""{index}": {{"text": "a"}}"#)).collect();
    let frames = [
        (r#"{"prompt": {"0": "a"}, "completion": {"0": "b"}}"#, "`to_json()`"),
        (r#"{"0": {"prompt": "a", "completion": "b"}}"#, "\"index\""),
        (&format!("{{{}}}", many.join(",")), "\"index\""),
        (r#"{"columns": ["text"], "index": [0], "data": [["a"]]}"#, "\"split\""),
        (r#"[["a", "b"]]"#, "\"values\""),
        (r#"{"id": [1], "prompt": ["a"], "completion": ["b"]}"#, "to_dict"),
        (r#"{"messages": [[{"role": "user", "content": "a"}]]}"#, "to_dict"),
    ];
    for (content, call) in frames {
        for name in ["a.json", "a.jsonl"] {
            assert_refused(read(&folder, name, content), &[call, "orient=\"records\""]);
        }
    }
    assert_eq!(read(&folder, "a.json", r#"{"input_ids": [8, 9], "labels": [8, 9]}"#).unwrap()[0].ids, [8, 9]);
}

#[test]
fn a_config_keeps_the_numbers_that_only_python_writes() {
    let folder = Folder::new();
    folder.write("base/config.json", r#"{"limit": [0.0, Infinity], "name": "Infinity"}"#);
    folder.model().write_config(&folder.path("out"), &USUAL, DType::Bf16, None).unwrap();
    let written = std::fs::read_to_string(folder.path("out/config.json")).unwrap().replace([' ', '\n'], "");
    assert!(written.starts_with(r#"{"limit":[0.0,Infinity],"name":"Infinity","#), "{written}");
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
    let parquet =
        ["snappy", "gzip", "zstd", "lz4", "brotli", "none", "delta", "json"].map(|kind| format!("{kind}.parquet"));
    for name in parquet.iter().map(String::as_str).chain(["lz4.arrow", "zstd.arrow"]) {
        let bytes = fixture(&format!("tables/{name}"));
        assert_eq!(read(&folder, name, &bytes).as_ref(), Ok(&expected), "{name}");
        assert_refused(read(&folder, name, &bytes[..bytes.len() - 9]), &[name, "cut short"]);
    }
    let sources = vec![fixture_path("tables/saved").to_str().unwrap().into()];
    let saved = DataRecipe { sources, ..with_template("chatml") };
    assert_eq!(folder.encode_file(&saved).unwrap(), expected);
    assert_eq!(folder.encode_file(&DataRecipe { split: "test".into(), ..saved }).unwrap(), expected[1..2]);
}

#[test]
fn a_compressed_arrow_stream_that_is_cut_between_batches_is_refused() {
    let (folder, stream) = (Folder::new(), fixture("tables/saved/test/data-00000-of-00001.arrow"));
    let expected = read(&folder, "a.arrow", &stream).unwrap();
    // Without the 8 bytes that end a stream, which a writer may leave out.
    let packed = gzip(&stream[..stream.len() - 8]);
    assert_eq!(read(&folder, "a.arrow.gz", &packed).unwrap(), expected);
    assert_refused(read(&folder, "a.arrow.gz", &packed[..packed.len() - 8]), &["cut short"]);
}

#[test]
fn a_parquet_message_is_read_past_a_field_of_a_type_that_has_no_value() {
    let schema = "message row { repeated group messages { required fixed_len_byte_array(12) took (INTERVAL); \
                  required binary role (UTF8); required binary content (JSON); } }";
    let schema = parse_message_type(schema).unwrap().into();
    let mut file = SerializedFileWriter::new(Vec::new(), schema, Default::default()).unwrap();
    let (mut group, defined, repeated) = (file.next_row_group().unwrap(), Some(&[1, 1][..]), Some(&[0, 1][..]));
    let mut took = group.next_column().unwrap().unwrap();
    let intervals = [vec![1; 12].into(), vec![2; 12].into()];
    took.typed::<FixedLenByteArrayType>().write_batch(&intervals, defined, repeated).unwrap();
    took.close().unwrap();
    for values in [["user", "assistant"], ["\"Q\"", "\"A\""]] {
        let mut text = group.next_column().unwrap().unwrap();
        text.typed::<ByteArrayType>().write_batch(&values.map(Into::into), defined, repeated).unwrap();
        text.close().unwrap();
    }
    group.close().unwrap();
    let folder = Folder::new();
    let expected = read(&folder, "a.jsonl", chat(&["Q", "A"]).to_string()).unwrap();
    assert_eq!(read(&folder, "a.parquet", file.into_inner().unwrap()).unwrap(), expected);
}

#[test]
fn a_workbook_gives_the_rows_of_its_one_visible_sheet_of_records() {
    let folder = Folder::new();
    let table =
        "prompt,completion\n\"a, \"\"b\"\" <&>\",\"é\nc\"\n7,0.3\n2024-02-29,TRUE\n2024-02-29 08:05:00,08:05:00";
    let expected = read(&folder, "a.csv", table).unwrap();
    assert_eq!(read(&folder, "d/a.xlsx", fixture("tables/sheet.xlsx")).unwrap(), expected);
    folder.write("d/~$a.xlsx", "Excel's lock");
    assert_eq!(folder.encode_file(&DataRecipe { sources: vec!["d".into()], ..with_template("chatml") }), Ok(expected));
}

#[test]
fn a_parquet_column_that_is_not_used_is_not_read() {
    let schema = "message row { required fixed_len_byte_array(12) took (INTERVAL); required binary page (UTF8); \
                  required binary Body (UTF8); }";
    let schema = parse_message_type(schema).unwrap().into();
    let mut file = SerializedFileWriter::new(Vec::new(), schema, Default::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    let mut took = group.next_column().unwrap().unwrap();
    took.typed::<FixedLenByteArrayType>().write_batch(&[vec![1; 12].into(), vec![2; 12].into()], None, None).unwrap();
    took.close().unwrap();
    for values in [["a".repeat(17 << 20).as_str(), ""], ["a b", "c d"]] {
        let mut text = group.next_column().unwrap().unwrap();
        text.typed::<ByteArrayType>().write_batch(&values.map(Into::into), None, None).unwrap();
        text.close().unwrap();
    }
    group.close().unwrap();

    let (folder, file) = (Folder::new(), file.into_inner().unwrap());
    let renamed = |column: &str| DataRecipe { columns: [(column.into(), "text".into())].into(), ..recipe() };
    assert_eq!(
        read_by(&folder, "a.parquet", &file, renamed("body")).unwrap(),
        texts(&folder, &["a b", "c d"]).unwrap()
    );
    assert_refused(read_by(&folder, "a.parquet", &file, renamed("page")), &["16.00 MiB"]);
    assert_refused(read(&folder, "a.parquet", &file), &["`took`", "`page`", "`body`"]);
}

#[test]
fn a_file_that_is_broken_or_ambiguous_is_refused_with_its_place() {
    let folder = Folder::new();
    let deep = format!("{{\"text\": \"a\", \"x\": {}{}}}", "[".repeat(200), "]".repeat(200));
    let cases: [(&str, Vec<u8>, &[&str]); _] = [
        ("a.json", format!("[\n{FIRST},\n{SECOND}").into(), &["a.json:3", "before its array"]),
        ("a.json", format!("[{FIRST}, {{\"text\": [1]}}]").into(), &["a.json:1 (record 2)", "a list"]),
        ("a.json", "[\n{\n\"text\":\n'a'}]".into(), &["a.json:4", "not valid JSON"]),
        ("a.json", format!("[{FIRST}]\n{SECOND}").into(), &["a.json:2", "goes on"]),
        ("a.json", format!(r#"{{"train": [{FIRST}], "test": [{SECOND}]}}"#).into(), &["`train`, `test`"]),
        ("a.json", r#"{"text": "a", "Text": "b"}"#.into(), &["two keys"]),
        ("a.json", format!("[{deep}]").into(), &["127 levels"]),
        ("a.jsonl", format!("{FIRST}\n{deep}").into(), &["a.jsonl:2", "127 levels"]),
        ("a.csv", "text\na\n\"b\nc\n".into(), &["a.csv:3", "never closes"]),
        ("a.csv", "text\n\"a\n\"b\"\n".into(), &["a.csv:2", "after its closing quote"]),
        ("a.csv", "prompt,completion\na,b,c\n".into(), &["a.csv:2", "3 cells", "header has 2"]),
        ("a.csv", "```csv\ntext\na\n```\n".into(), &["a.csv:1", "Markdown fence"]),
        ("a.json", format!("```json\n[{FIRST}]\n```").into(), &["a.json:1", "Markdown fence"]),
        ("a.jsonl", format!("{FIRST}\n// More\n{SECOND}").into(), &["a.jsonl:2", "a comment"]),
        ("a.csv", "text,text\na,b\n".into(), &["two columns"]),
        ("a.csv", "q;a\n1;2\n".into(), &["`q`, `a`", "data.columns"]),
        ("a.csv", "kind,body\ntext,a\ncode,b\n".into(), &["a.csv:2", "may be the header"]),
        ("a.csv", b"text\ncaf\xe9\n".into(), &["a.csv:2", "UTF-8"]),
        ("a.csv", "messages\n\"[{'role': 'user'}]\"".into(), &["json.dumps"]),
        ("a.txt", format!("{FIRST}\n{SECOND}").into(), &["holds JSON"]),
        ("a.txt", format!("[\n{FIRST}\n]").into(), &["holds JSON"]),
        ("a.txt", "question,answer\nwhat is it,that\n".into(), &["a table", "data.columns"]),
        ("a.txt", "q\ta\n1\t2\n".into(), &["a.txt:1", "a table", "data.columns", "text_files: Lines"]),
        ("a.jsonl.gz", gzip(FIRST)[..20].into(), &["cut short"]),
        ("a.ods", b"PK\x03\x04".into(), &["spreadsheet"]),
        ("a.xls", b"\xd0\xcf\x11\xe0".into(), &["older format", ".xlsx"]),
        ("a.xlsx", b"PK\x03\x04".into(), &["cut short"]),
        ("a.xlsx", fixture("tables/two-sheets.xlsx"), &["several sheets", "`train`, `test`"]),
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

#[test]
fn a_number_is_the_text_that_the_file_has() {
    let (folder, numbers) = (Folder::new(), ["1.50", "12345678901234567890123", "1e3"]);
    let lines = numbers.map(|number| format!(r#"{{"text": {number}}}"#)).join("\n");
    assert_eq!(read(&folder, "a.jsonl", lines).unwrap(), texts(&folder, &numbers).unwrap());
}
