//! Small files that unpack to more than memory holds. Each is refused, in the address space that `limits` allows.

mod parquet;

use std::io::Write;
use std::sync::Arc;

use arrow_array::types::Int8Type;
use arrow_array::{ArrayRef, BinaryArray, DictionaryArray, FixedSizeListArray, NullArray, RecordBatch, StringArray};
use arrow_ipc::CompressionType;
use arrow_ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
use arrow_schema::Field;

use crate::limits::{assert_refused, confined};
use crate::support::Folder;
use parquet::{Codec, Encoding, Page, run, varint};

const MIB: usize = 1 << 20;
const OVER_THE_LIMIT: &str = "over the limit of 4.00 GiB";
const NO_ROOM: &str = "which this process cannot get";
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

/// A frame of 2 GiB of zeros.
fn lz4_zeros() -> Vec<u8> {
    const HEADER_BYTES: usize = 7;
    let info = lz4_flex::frame::FrameInfo::new().block_size(lz4_flex::frame::BlockSize::Max1MB);
    let mut encoder = lz4_flex::frame::FrameEncoder::with_frame_info(info, Vec::new());
    encoder.write_all(&vec![0; MIB]).unwrap();
    let frame = encoder.finish().unwrap();
    let (header, rest) = frame.split_at(HEADER_BYTES);
    let (block, end) = rest.split_at(rest.len() - 4);
    [header, &block.repeat(2048), end].concat()
}

#[test]
fn a_parquet_row_is_read_past_a_page_with_no_values() {
    let folder = Folder::with_job(0);
    let page = |values, levels: &[u8], texts: &[u8]| Page::of_lists(values, levels, Encoding::Plain, texts);
    let (first, second) = (page(1, &run(1, 0), b"\x01\0\0\0a"), page(1, &run(1, 1), b"\x01\0\0\0b"));
    folder.write("a.parquet", parquet::file(Codec::Plain, 1, &[page(0, &[], &[]), first, page(0, &[], &[]), second]));
    let spec = folder.write_spec("job", &[r#"data.source: "a.parquet""#]);
    // It is no record that ftc knows, but only a row that was read has a value to describe.
    assert_refused(confined(&folder, &format!("compile {spec}")), "`text` is a list");
}

#[test]
fn a_brotli_page_with_a_large_window_is_refused() {
    check("a.parquet", parquet::file(Codec::Brotli, 1, &[Page::claiming(8, vec![0x11, 30, 0, 0])]), "larger window");
}

#[test]
fn a_page_that_claims_a_great_size_is_refused_in_every_codec() {
    let claim = |stored: usize| [Page::claiming(i32::MAX as usize, vec![0; stored])];
    for codec in [Codec::Plain, Codec::Snappy, Codec::Gzip, Codec::Lz4, Codec::Zstd, Codec::RawLz4] {
        check("a.parquet", parquet::file(codec, 1, &claim(100)), "claims more than it can hold");
    }
    for (codec, stored) in [
        (Codec::Snappy, 94),
        (Codec::Gzip, 2),
        (Codec::Lz4, 9),
        (Codec::Zstd, 1),
        (Codec::RawLz4, 9),
        (Codec::Brotli, 1),
    ] {
        check("a.parquet", parquet::file(codec, 1, &claim(stored * MIB)), NO_ROOM);
    }
    check("a.parquet", parquet::file(Codec::Zstd, 3, &claim(MIB)), OVER_THE_LIMIT);
}

#[test]
fn a_page_that_inflates_past_its_claim_is_refused_in_every_codec() {
    let zeros = vec![0; MIB];
    // A length of 2 GiB, a zero, and copies of it.
    let snappy = [varint(1 << 31), vec![0, 0], [0xfe, 1, 0].repeat(MIB)].concat();
    let raw_lz4 = [vec![0x1f, 0, 1, 0], vec![0xff; 9 * MIB], vec![0, 0]].concat();
    let pages = [
        (Codec::Gzip, gzip(&zeros).repeat(2048), "inflates to more than it claims"),
        // A block of 2,000 bytes that are stored as they are, and the last block.
        (Codec::Brotli, [&[0xf0, 0x7c, 0x10][..], &[0; 2000], &[3]].concat(), "inflates to more than it claims"),
        (Codec::Lz4, lz4_zeros(), "inflates to more than it claims"),
        (Codec::Zstd, zstd(&zeros).repeat(2048), "too small"),
        (Codec::Snappy, snappy, "smaller than required"),
        (Codec::RawLz4, raw_lz4, "too small"),
    ];
    for (codec, stored, fault) in pages {
        check("a.parquet", parquet::file(codec, 1, &[Page::claiming(1000, stored)]), fault);
    }
}

#[test]
fn counts_within_a_page_are_weighed_before_they_are_allocated() {
    let row = |values: usize| [run(1, 0), run(values - 1, 1)].concat();
    let copies =
        |values| Page::of_lists(values, &row(values), Encoding::Dictionary, &[vec![1], run(values, 0)].concat());
    let more = || Page::of_lists(MIB, &run(MIB, 1), Encoding::Dictionary, &[vec![1], run(MIB, 0)].concat());
    // Lengths in one block with no bits: `first`, and then steps of `step`.
    let lengths =
        |count: usize, first: usize, step: usize| [1 << 30, 1, count, 2 * first, 2 * step, 0].map(varint).concat();
    let single = |count: usize| [128, 1, count, 0].map(varint).concat();
    let delta =
        |values, encoding, data: &[Vec<u8>]| vec![Page::of_lists(values, &row(values), encoding, &data.concat())];
    let files = [
        (vec![Page::dictionary(1, b"a"), copies(1 << 30)], LONG_RECORD),
        (vec![Page::dictionary(1, b"a"), copies(MIB), more(), more(), more(), more()], LONG_RECORD),
        (vec![Page::dictionary(1, &vec![b'a'; MIB]), copies(5000)], OVER_THE_LIMIT),
        (vec![Page::dictionary(1, &vec![b'a'; MIB]), copies(2000)], NO_ROOM),
        (vec![Page::dictionary(1 << 30, b"a"), copies(2)], "claims more than it can hold"),
        (delta(2, Encoding::Lengths, &[single(1 << 40)]), "more lengths than it has values"),
        (delta(2, Encoding::Prefixes, &[lengths(2, 0, 0), single(1 << 40)]), "more lengths than it has values"),
        (delta(1 << 30, Encoding::Lengths, &[single(1 << 30)]), OVER_THE_LIMIT),
        (delta(100_000, Encoding::Prefixes, &[lengths(100_000, 0, 1), lengths(100_000, 1, 0)]), OVER_THE_LIMIT),
    ];
    for (pages, fault) in files {
        check("a.parquet", parquet::file(Codec::Plain, 1, &pages), fault);
    }
}

#[test]
fn the_fields_of_a_parquet_list_must_keep_step() {
    // Rows of these lengths, whose values are copies of a text of this size.
    let field = |rows: &[usize], bytes: usize| {
        let values = rows.iter().sum();
        let rest = |length: usize| if length > 1 { run(length - 1, 1) } else { Vec::new() };
        let levels = Vec::from_iter(rows.iter().flat_map(|&length| [run(1, 0), rest(length)].concat()));
        let copies = Page::of_lists(values, &levels, Encoding::Dictionary, &[vec![1], run(values, 0)].concat());
        vec![Page::dictionary(1, &vec![b'a'; bytes]), copies]
    };
    let files = [
        // Each row of each field is small, but the first row of `a` would take in 5 GB of `b`.
        (5000, field(&[5000], 1), ("b", field(&[1; 5000], MIB)), "disagree on where its rows start"),
        (1, field(&[2], 1), ("b", field(&[3], 1)), "disagree on where its rows start"),
        (1, field(&[2], 1), ("a", field(&[2], 1)), "two columns are named `text.a`"),
        (1, field(&[20], 1), ("b", field(&[20], MIB)), LONG_RECORD),
        (1, field(&[MIB], 1), ("b", field(&[MIB], 1)), "to parse, which this process cannot get"),
        (1, field(&[2], 1), ("b", field(&[2], 1)), "`text` is a list"),
    ];
    for (rows, first, second, fault) in files {
        check("a.parquet", parquet::list_of_pairs(rows, [("a", first), second]), fault);
    }
}

#[test]
fn a_deep_or_wide_parquet_schema_is_refused_before_it_is_built() {
    check("a.parquet", parquet::schema_only(100_000, "a", 1), "more than 127 levels");
    check("a.parquet", parquet::schema_only(1, &"a".repeat(MIB), 5000), OVER_THE_LIMIT);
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
    let cases = [
        (zstd, MIB, 5 << 30, OVER_THE_LIMIT),
        (zstd, MIB, 2 << 30, NO_ROOM),
        (zstd, 100, 2 << 30, "claims more than it holds"),
        (zstd, 100, 1000, "too small"),
        (lz4, 4 * MIB, 900 << 20, NO_ROOM),
        (lz4, 100, 2 << 30, "claims more than it holds"),
        (lz4, 100, 1000, "exceeds advertised size"),
    ];
    for (codec, noise, claim, fault) in cases {
        // The noise decides the stored size, and the zeros make compressing pay.
        let mut value = vec![0; noise + 1_000_003];
        blake3::Hasher::new().finalize_xof().fill(&mut value[..noise]);
        for mut content in arrow(Arc::new(BinaryArray::from_vec(vec![&value])), Some(codec)) {
            replace(&mut content, &(value.len() as u64).to_le_bytes(), &u64::to_le_bytes(claim));
            check("a.arrow", content, fault);
        }
    }
}

#[test]
fn an_arrow_row_is_refused_before_it_grows_past_the_limit() {
    let list = |items: ArrayRef| {
        let field = Field::new_list_field(items.data_type().clone(), true);
        Arc::new(FixedSizeListArray::new(field.into(), items.len() as i32, items, None))
    };
    let list_of_each = |nulls: NullArray| {
        (0..20).fold(Arc::new(nulls) as ArrayRef, |items, _| {
            let field = Field::new_list_field(items.data_type().clone(), true);
            Arc::new(FixedSizeListArray::new(field.into(), 1, items, None))
        })
    };
    let long = Arc::new(StringArray::from(vec!["a".repeat(MIB)]));
    let copies = DictionaryArray::<Int8Type>::new(vec![0; 5000].into(), long);
    let columns: [(ArrayRef, _); 4] = [
        (list_of_each(NullArray::new(190_000)), NO_ROOM),
        (Arc::new(copies), LONG_RECORD),
        (Arc::new(NullArray::new(15 * MIB)), LONG_RECORD),
        (Arc::new(NullArray::new(1 << 30)), "claims more than it holds"),
    ];
    for (items, fault) in columns {
        arrow(list(items), None).into_iter().for_each(|content| check("a.arrow", content, fault));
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
        check(&format!("a.txt.{ending}"), endless(b"a"), NO_ROOM);
        check(&format!("a.arrow.{ending}"), endless(&header(u32::MAX)), "a batch's header");
        check(&format!("a.parquet.{ending}"), endless(b"PAR1\x15\0"), "decompress it first");
    }
    // A frame with a window of 2 GiB.
    check("a.jsonl.zst", vec![0x28, 0xb5, 0x2f, 0xfd, 0, 21 << 3, 1, 0, 0], "limit of 128.0 MiB");
}
