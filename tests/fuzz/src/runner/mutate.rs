//! Changes to a seed that mostly leave its syntax whole, so that they reach what lies behind the parser.
//!
//! JSON, RON, YAML, CSV and Jinja all consist of numbers, words, strings and brackets, so one mutator serves them.

use std::ops::Range;

use fastrand::Rng;
use ftc_fuzz::Seed;

const NUMBERS: &str = "0 0 1 1 2 3 -1 7 63 64 65 255 256 4097 65536 2147483647 2147483648 4294967295 4294967296 \
    576460752303423488 9223372036854775807 9223372036854775808 18446744073709551615 18446744073709551616 \
    0.5 -0.0 1e-45 3e38 1e308 1e999";
const VALUES: [&str; 14] = [
    "null",
    "true",
    "false",
    "[]",
    "{}",
    "[0]",
    "0",
    "-1",
    "\"\"",
    "\" \"",
    "\"é魚🐟\"",
    "\"../a\"",
    "\"a\\nb\"",
    "\"\\u0000\"",
];
const INTEGERS: [u64; 14] = [
    0,
    1,
    2,
    0x7f,
    0x80,
    0xff,
    0x7fff,
    0xffff,
    1 << 28,
    (1 << 31) - 1,
    (1 << 32) - 1,
    1 << 40,
    u64::MAX >> 1,
    u64::MAX,
];
/// What a seed may grow by in one change.
const MOST_ADDED: usize = 1 << 14;

pub struct Mutator<'a> {
    pub random: Rng,
    /// They lend their words and groups.
    pub seeds: &'a [Seed],
    pub words: &'static str,
}

impl Mutator<'_> {
    pub fn mutant(&mut self, seed: &Seed) -> Vec<u8> {
        let (mut bytes, is_text) = (seed.content.clone(), !seed.content.contains(&0));
        let mut changes = self.pick(&[1, 1, 1, 1, 2, 2, 4]);
        while changes > 0 && !bytes.is_empty() {
            let change =
                if is_text && self.random.u8(..12) > 0 { self.of_text(&bytes) } else { self.of_binary(&bytes) };
            if let Some((range, new)) = change.filter(|(range, new)| bytes[range.clone()] != **new) {
                bytes = [&bytes[..range.start], &new, &bytes[range.end..]].concat();
                changes -= 1;
            }
        }
        bytes
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn one_of(&mut self, words: &str) -> Option<Vec<u8>> {
        self.random.choice(Vec::from_iter(words.split_whitespace())).map(Vec::from)
    }

    /// What `find` finds somewhere in one of the seeds.
    fn borrowed(&mut self, find: Finder) -> Option<Vec<u8>> {
        let text = &self.random.choice(self.seeds)?.content;
        find(text, self.random.usize(..text.len())).map(|range| text[range].to_vec())
    }

    fn of_text(&mut self, text: &[u8]) -> Option<(Range<usize>, Vec<u8>)> {
        let (at, any) = (self.random.usize(..text.len()), self.pick(&[word, string, group, item]));
        Some(match self.random.u8(..16) {
            0..4 => (number(text, at)?, self.one_of(NUMBERS)?),
            4..8 => {
                let range = number(text, at)?;
                let old: i128 = str::from_utf8(&text[range.clone()]).ok()?.parse::<i64>().ok()?.into();
                let new = self.pick(&[old + 1, old - 1, old * 2, old / 2, old + 64, old - 64, old * 1024]);
                (range, new.to_string().into())
            }
            8 => (word(text, at)?, self.one_of(self.words)?),
            9 => {
                let range = flag(text, at)?;
                (range.clone(), if &text[range] == b"true" { "false" } else { "true" }.into())
            }
            10 | 11 => (self.pick(&[number, string, group])(text, at)?, self.pick(&VALUES).into()),
            12 | 13 => (any(text, at)?, self.borrowed(any)?),
            14 => (item(text, at)?, Vec::new()),
            _ => {
                let range = if self.random.bool() { any(text, at)? } else { at..at + 1 };
                let times = self.pick(&[2, 2, 3, 200, 5000]).min(2 + MOST_ADDED / range.len());
                (range.clone(), text[range].repeat(times))
            }
        })
    }

    fn of_binary(&mut self, bytes: &[u8]) -> Option<(Range<usize>, Vec<u8>)> {
        // Headers and footers say where everything else is.
        let (anywhere, near) = (self.random.usize(..bytes.len()), self.random.usize(..bytes.len().min(512)));
        let at = self.pick(&[anywhere, anywhere, near, bytes.len() - 1 - near]);
        let span = |len: usize| at..bytes.len().min(at + len);
        let (integer, width) = (self.pick(&INTEGERS), self.pick(&[1, 2, 4, 4, 8]));
        Some(match self.random.u8(..16) {
            0..3 => (span(1), vec![bytes[at] ^ 1 << self.random.u8(..8)]),
            3..5 => (span(1), vec![self.random.u8(..)]),
            5..7 => (span(1), vec![bytes[at].wrapping_add_signed(self.pick(&[-8, -2, -1, 1, 2, 8]))]),
            7..11 => (span(width), integer.to_le_bytes()[..span(width).len()].to_vec()),
            11 => (span(varint(integer).len()), varint(integer)),
            12 => (span(1), varint(integer)),
            13 => (span(width), bytes[span(width)].repeat(self.pick(&[0, 2, 2000]))),
            14 => (span(width), bytes.get(anywhere..anywhere + width)?.to_vec()),
            _ => (span(bytes.len()), Vec::new()),
        })
    }
}

/// As Protocol Buffers and Thrift write numbers.
fn varint(number: u64) -> Vec<u8> {
    if number < 0x80 { vec![number as u8] } else { [vec![number as u8 | 0x80], varint(number >> 7)].concat() }
}

/// Finds the first thing of its kind from a place on.
type Finder = fn(&[u8], usize) -> Option<Range<usize>>;

fn next(text: &[u8], from: usize, wanted: impl Fn(u8) -> bool) -> Option<usize> {
    (from..text.len()).find(|at| wanted(text[*at]))
}

/// The longest stretch of such bytes around `at`, which is one of them.
fn around(text: &[u8], at: usize, belongs: impl Fn(u8) -> bool) -> Range<usize> {
    let start = text[..at].iter().rposition(|byte| !belongs(*byte)).map_or(0, |before| before + 1);
    start..next(text, at, |byte| !belongs(byte)).unwrap_or(text.len())
}

const fn is_letter(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_'
}

fn word(text: &[u8], from: usize) -> Option<Range<usize>> {
    Some(around(text, next(text, from, |byte| byte.is_ascii_alphabetic())?, is_letter))
}

fn flag(text: &[u8], from: usize) -> Option<Range<usize>> {
    let mut words = std::iter::successors(word(text, from), |last| word(text, last.end));
    words.find(|range| matches!(&text[range.clone()], b"true" | b"false"))
}

/// Digits within a name do not count.
fn number(text: &[u8], from: usize) -> Option<Range<usize>> {
    let belongs = |byte| is_letter(byte) || byte == b'.' || byte == b'-';
    let digits = |from| Some(around(text, next(text, from, |byte| byte.is_ascii_digit())?, belongs));
    let mut runs = std::iter::successors(digits(from), |last| digits(last.end));
    runs.find(|range| str::from_utf8(&text[range.clone()]).is_ok_and(|run| run.parse::<f64>().is_ok()))
}

fn string(text: &[u8], from: usize) -> Option<Range<usize>> {
    let start = (from.max(1)..text.len()).find(|at| text[*at] == b'"' && b" :,[{(".contains(&text[at - 1]))?;
    Some(start..next(text, start + 1, |byte| byte == b'"')? + 1)
}

/// From a bracket through its partner.
fn group(text: &[u8], from: usize) -> Option<Range<usize>> {
    let (start, mut depth) = (next(text, from, |byte| b"([{".contains(&byte))?, 0);
    let end = text[start..].iter().position(|byte| {
        depth += i32::from(b"([{".contains(byte)) - i32::from(b")]}".contains(byte));
        depth == 0
    })?;
    Some(start..start + end + 1)
}

/// An entry of a list, or a line, with the separator before it.
fn item(text: &[u8], from: usize) -> Option<Range<usize>> {
    let start = next(text, from, |byte| b",\n".contains(&byte))?;
    let mut end = start + 1;
    while end < text.len() && !b",\n)]}".contains(&text[end]) {
        end = if b"([{".contains(&text[end]) { group(text, end)?.end } else { end + 1 };
    }
    Some(start..end)
}
