//! Small files that state or unpack to more than a limit. Each is refused, in the address space that `limits` allows.

mod parquet;

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use arrow_array::types::Int8Type;
use arrow_array::{ArrayRef, BinaryArray, DictionaryArray, FixedSizeListArray, NullArray, RecordBatch, StringArray};
use arrow_ipc::reader::read_footer_length;
use arrow_ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
use arrow_ipc::{Block, CompressionType};
use arrow_schema::Field;

use crate::limits::{assert_refused, confined};
use crate::support::Folder;
use parquet::{Codec, Encoding, Page, run, varint};

const MIB: usize = 1 << 20;
const OVER_THE_LIMIT: &str = "over the limit of 4.00 GiB";
const OVERSTATED: &str = "claims more than it can hold";
const LONG_RECORD: &str = "larger than 16.00 MiB";

#[track_caller]
fn check(name: &str, content: Vec<u8>, fault: &str) {
    let folder = Folder::with_job(0);
    folder.write(name, content);
    let spec = folder.write_spec("job", &[&format!("data.source: {name:?}")]);
    assert_refused(confined(&folder, &format!("compile {spec}")), fault);
}

fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    encoder.write_all(plain).and_then(|()| encoder.finish()).unwrap()
}

fn zstd(plain: &[u8]) -> Vec<u8> {
    zstd::encode_all(plain, 1).unwrap()
}

#[test]
fn a_parquet_row_is_read_past_a_page_with_no_values() {
    let folder = Folder::with_job(0);
    let page = |values, levels: &[u8], texts: &[u8]| Page::of_lists(values, levels, Encoding::Plain, texts);
    let (first, second) = (page(1, &run(1, 0), b"\x01\0\0\0a"), page(1, &run(1, 1), b"\x01\0\0\0b"));
    folder.write("a.parquet", parquet::file(Codec::Plain, &[page(0, &[], &[]), first, page(0, &[], &[]), second]));
    let spec = folder.write_spec("job", &[r#"data.source: "a.parquet""#]);
    // It is no record that ftc knows, but only a row that was read has a value to describe.
    assert_refused(confined(&folder, &format!("compile {spec}")), "`text` is a list");
}

#[test]
fn a_page_that_claims_more_than_its_column_is_refused_in_every_codec() {
    let claim = || Page::claiming(i32::MAX as usize, vec![0; 100]);
    for codec in [Codec::Plain, Codec::Snappy, Codec::Gzip, Codec::Brotli, Codec::Lz4, Codec::Zstd, Codec::RawLz4] {
        check("a.parquet", parquet::file(codec, &[claim()]), OVERSTATED);
    }
    for pages in [[Page::dictionary(1, b"a"), claim()], [Page::dictionary(1 << 30, b"a"), copies(2)]] {
        check("a.parquet", parquet::file(Codec::Plain, &pages), OVERSTATED);
    }
}

#[test]
fn a_page_that_inflates_past_its_claim_is_refused() {
    let zeros = vec![0; MIB];
    // A length of 2 GiB, a zero, and copies of it.
    let snappy = [varint(1 << 31), vec![0, 0], [0xfe, 1, 0].repeat(MIB)].concat();
    let raw_lz4 = [vec![0x1f, 0, 1, 0], vec![0xff; 9 * MIB], vec![0, 0]].concat();
    let pages = [
        (Codec::Gzip, gzip(&zeros), "doesn't match the expected"),
        (Codec::Zstd, zstd(&zeros).repeat(2048), "too small"),
        (Codec::Snappy, snappy, "smaller than required"),
        (Codec::RawLz4, raw_lz4, "too small"),
    ];
    for (codec, stored, fault) in pages {
        check("a.parquet", parquet::file(codec, &[Page::claiming(1000, stored)]), fault);
    }
}

/// One row, whose values are all the dictionary's first.
fn copies(values: usize) -> Page {
    let levels = [run(1, 0), run(values - 1, 1)].concat();
    Page::of_lists(values, &levels, Encoding::Dictionary, &[vec![1], run(values, 0)].concat())
}

#[test]
fn a_parquet_row_past_a_limit_or_with_a_repeated_name_is_refused() {
    let field = |bytes: usize| vec![Page::dictionary(1, &vec![b'a'; bytes]), copies(20)];
    for (second, fault) in [
        (("a", field(1)), "two columns are named `text.a`"),
        (("b", field(MIB)), LONG_RECORD),
        (("b", field(1)), "`text` is a list"),
    ] {
        check("a.parquet", parquet::list_of_pairs([("a", field(1)), second]), fault);
    }
    check("a.parquet", parquet::nested(200), "more than 127 levels");
}

/// As a stream and as a file.
fn arrow(column: ArrayRef, codec: Option<CompressionType>) -> [Vec<u8>; 2] {
    let batch = RecordBatch::try_from_iter([("text", column)]).unwrap();
    let options = IpcWriteOptions::default().try_with_compression(codec).unwrap();
    let mut stream = StreamWriter::try_new_with_options(Vec::new(), &batch.schema(), options.clone()).unwrap();
    let mut file = FileWriter::try_new_with_options(Vec::new(), &batch.schema(), options).unwrap();
    stream.write(&batch).and_then(|()| file.write(&batch)).unwrap();
    [stream.into_inner().unwrap(), file.into_inner().unwrap()]
}

/// The last one, since the offsets before a buffer also hold its length.
fn replace(content: &mut [u8], old: &[u8], new: &[u8]) {
    let at = content.windows(old.len()).rposition(|found| found == old).unwrap();
    content[at..][..new.len()].copy_from_slice(new);
}

#[test]
fn an_arrow_buffer_that_claims_too_much_or_too_little_is_refused() {
    let (zstd, lz4) = (CompressionType::ZSTD, CompressionType::LZ4_FRAME);
    let value = vec![0; 1_000_003];
    for (codec, claim, fault) in [
        (zstd, 5 << 30, "Expected decompressed length"),
        (zstd, 1000, "too small"),
        (lz4, 5 << 30, "Expected decompressed length"),
        (lz4, 1000, "exceeds advertised size"),
    ] {
        for mut content in arrow(Arc::new(BinaryArray::from_vec(vec![&value])), Some(codec)) {
            replace(&mut content, &(value.len() as u64).to_le_bytes(), &u64::to_le_bytes(claim));
            check("a.arrow", content, fault);
        }
    }
}

#[test]
fn an_arrow_batch_is_held_to_the_size_that_the_footer_states() {
    let [_, mut content] = arrow(Arc::new(StringArray::from(vec!["a"])), None);
    let (rest, tail) = content.split_last_chunk().unwrap();
    let start = rest.len() - read_footer_length(*tail).unwrap();
    let block = *arrow_ipc::root_as_footer(&rest[start..]).unwrap().recordBatches().unwrap().get(0);
    replace(&mut content, &block.0, &Block::new(block.offset(), block.metaDataLength(), 5 << 30).0);
    check("a.arrow", content.clone(), "points outside it");

    // Zeros that take no room on disk put the batch within the file.
    let folder = Folder::with_job(0);
    folder.write("a.arrow", &content);
    let file = File::options().write(true).open(folder.path("a.arrow")).unwrap();
    file.write_all_at(&content[start..], 6 << 30).unwrap();
    let spec = folder.write_spec("job", &[r#"data.source: "a.arrow""#]);
    assert_refused(confined(&folder, &format!("compile {spec}")), OVER_THE_LIMIT);
}

#[test]
fn an_arrow_row_is_refused_before_it_grows_past_the_limit() {
    let list = |items: ArrayRef| {
        let field = Field::new_list_field(items.data_type().clone(), true);
        Arc::new(FixedSizeListArray::new(field.into(), items.len() as i32, items, None))
    };
    let long = Arc::new(StringArray::from(vec!["a".repeat(MIB)]));
    let copies = DictionaryArray::<Int8Type>::new(vec![0; 5000].into(), long);
    let columns: [ArrayRef; 3] =
        [Arc::new(copies), Arc::new(NullArray::new(15 * MIB)), Arc::new(NullArray::new(1 << 30))];
    for items in columns {
        arrow(list(items), None).into_iter().for_each(|content| check("a.arrow", content, LONG_RECORD));
    }
}

#[test]
fn gzip_and_zstandard_files_are_unpacked_only_as_far_as_a_limit() {
    let header = |bytes: u32| [[0xff; 4], bytes.to_le_bytes()].concat();
    for (ending, pack) in [("gz", gzip as fn(&[u8]) -> Vec<u8>), ("zst", zstd)] {
        let endless = |start: &[u8]| [pack(start), pack(&vec![b'a'; MIB]).repeat(4096)].concat();
        for (kind, start) in [("jsonl", r#"{"text": ""#), ("json", r#"[{"text": ""#), ("csv", "text\n")] {
            check(&format!("a.{kind}.{ending}"), endless(start.as_bytes()), LONG_RECORD);
        }
        check(&format!("a.arrow.{ending}"), endless(&header(u32::MAX)), "Invalid metadata length");
        check(&format!("a.parquet.{ending}"), endless(b"PAR1\x15\0"), "decompress it first");
    }
    // A frame with a window of 2 GiB.
    check("a.jsonl.zst", vec![0x28, 0xb5, 0x2f, 0xfd, 0, 21 << 3, 1, 0, 0], "limit of 128.0 MiB");
}
