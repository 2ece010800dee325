//! Parquet files that no writer would make: rows of lists of texts, with whatever pages are given.

#[derive(Clone, Copy)]
pub enum Codec {
    Plain = 0,
    Snappy = 1,
    Gzip = 2,
    Brotli = 4,
    Lz4 = 5,
    Zstd = 6,
    RawLz4 = 7,
}

#[derive(Clone, Copy)]
pub enum Encoding {
    Plain = 0,
    Runs = 3,
    Dictionary = 8,
}

pub fn varint(number: usize) -> Vec<u8> {
    if number < 0x80 { vec![number as u8] } else { [vec![number as u8 | 0x80], varint(number >> 7)].concat() }
}

/// Of levels, or of a dictionary's indices.
pub fn run(count: usize, value: u8) -> Vec<u8> {
    [varint(2 * count), vec![value]].concat()
}

/// A value of Thrift's compact protocol, with its kind.
#[derive(Clone)]
struct Thrift(u8, Vec<u8>);

fn int(number: usize) -> Thrift {
    Thrift(5, varint(2 * number))
}

fn text(text: &str) -> Thrift {
    Thrift(8, [&varint(text.len()), text.as_bytes()].concat())
}

fn list(items: Vec<Thrift>) -> Thrift {
    let start = [vec![0xf0 | items.first().map_or(12, |item| item.0)], varint(items.len())];
    Thrift(9, start.into_iter().chain(items.into_iter().map(|item| item.1)).flatten().collect())
}

fn fields<const N: usize>(fields: [(u8, Thrift); N]) -> Thrift {
    let mut last = 0;
    let bytes = fields.into_iter().flat_map(|(number, Thrift(kind, value))| {
        [vec![(number - std::mem::replace(&mut last, number)) << 4 | kind], value].concat()
    });
    Thrift(12, bytes.chain([0]).collect())
}

/// With its header.
pub struct Page(Vec<u8>);

impl Page {
    fn new(kind: usize, header: (u8, Thrift), plain: usize, stored: Vec<u8>) -> Self {
        Self([fields([(1, int(kind)), (2, int(plain)), (3, int(stored.len())), header]).1, stored].concat())
    }

    fn of_values(values: usize, encoding: Encoding, plain: usize, stored: Vec<u8>) -> Self {
        let runs = || int(Encoding::Runs as usize);
        let header = fields([(1, int(values)), (2, int(encoding as usize)), (3, runs()), (4, runs())]);
        Self::new(0, (5, header), plain, stored)
    }

    pub fn claiming(plain: usize, stored: Vec<u8>) -> Self {
        Self::of_values(1, Encoding::Plain, plain, stored)
    }

    pub fn of_lists(values: usize, repetition: &[u8], encoding: Encoding, data: &[u8]) -> Self {
        let stored = [&measured(repetition), &measured(&run(values, 1)), data].concat();
        Self::of_values(values, encoding, stored.len(), stored)
    }

    /// It holds one text, whatever it counts.
    pub fn dictionary(count: usize, entry: &[u8]) -> Self {
        let header = fields([(1, int(count)), (2, int(Encoding::Plain as usize))]);
        Self::new(2, (7, header), entry.len() + 4, measured(entry))
    }
}

fn measured(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_le_bytes(), bytes].concat()
}

const BYTE_ARRAY: usize = 6;

const REQUIRED: usize = 0;
const REPEATED: usize = 2;

fn group(name: &str, children: usize) -> Thrift {
    fields([(3, int(REQUIRED)), (4, text(name)), (5, int(children))])
}

fn column(name: &str, repetition: usize) -> Thrift {
    fields([(1, int(BYTE_ARRAY)), (3, int(repetition)), (4, text(name))])
}

fn assemble(pages: &[u8], schema: Vec<Thrift>, groups: Vec<Thrift>) -> Vec<u8> {
    let footer = fields([(1, int(1)), (2, list(schema)), (3, int(groups.len())), (4, list(groups))]).1;
    [b"PAR1", pages, &footer, &(footer.len() as u32).to_le_bytes(), b"PAR1"].concat()
}

fn joined(pages: &[Page]) -> Vec<u8> {
    Vec::from_iter(pages.iter().map(|page| &page.0[..])).concat()
}

/// A column's pages, which lie `offset` bytes after the file's first.
fn chunk(codec: Codec, offset: usize, bytes: usize) -> Thrift {
    let column = fields([
        (1, int(BYTE_ARRAY)),
        (2, list(vec![int(0)])),
        (3, list(vec![text("column")])),
        (4, int(codec as usize)),
        (5, int(1)),
        (6, int(bytes)),
        (7, int(bytes)),
        (9, int(4 + offset)),
    ]);
    fields([(2, int(4 + offset)), (3, column)])
}

fn one_row(pages: &[u8], schema: Vec<Thrift>, chunks: Vec<Thrift>) -> Vec<u8> {
    assemble(pages, schema, vec![fields([(1, list(chunks)), (2, int(pages.len())), (3, int(1))])])
}

/// One row, of one list.
pub fn file(codec: Codec, pages: &[Page]) -> Vec<u8> {
    let pages = joined(pages);
    one_row(&pages, vec![group("root", 1), column("text", REPEATED)], vec![chunk(codec, 0, pages.len())])
}

/// One row of one list, whose items have two fields with these names and pages.
pub fn list_of_pairs(pair: [(&str, Vec<Page>); 2]) -> Vec<u8> {
    let items = fields([(3, int(REPEATED)), (4, text("text")), (5, int(2))]);
    let schema = vec![group("root", 1), items, column(pair[0].0, REQUIRED), column(pair[1].0, REQUIRED)];
    let [first, second] = pair.map(|(_, pages)| joined(&pages));
    let chunks = vec![chunk(Codec::Plain, 0, first.len()), chunk(Codec::Plain, first.len(), second.len())];
    one_row(&[first, second].concat(), schema, chunks)
}

/// A column within `depth` groups, and no rows.
pub fn nested(depth: usize) -> Vec<u8> {
    assemble(&[0], (0..depth).map(|_| group("text", 1)).chain([column("text", REPEATED)]).collect(), Vec::new())
}
