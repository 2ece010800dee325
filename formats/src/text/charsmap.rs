//! SentencePiece's table of characters starts with the size of its trie, which the tokenizer library allocates unread.

pub const DAMAGED: &str = "its table of characters is damaged";
const KEY: &str = "\"precompiled_charsmap\"";
const BASE64: &str = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

/// Whether a table of `bytes` that has this `start` can hold its trie.
pub fn is_plausible(start: &[u8], bytes: usize) -> bool {
    start.first_chunk().is_some_and(|size| u32::from_le_bytes(*size) as usize <= bytes)
}

/// The same for each table in the text of a `tokenizer.json`, where they are in Base64.
pub fn all_plausible(json: &str) -> bool {
    let values = json.split(KEY).skip(1).filter_map(|rest| rest.trim_start().strip_prefix(':'));
    values.filter_map(|value| value.trim_start().strip_prefix('"')?.split('"').next()).all(|table| {
        let digits = table.chars().filter_map(|letter| BASE64.find(letter)).take(8);
        is_plausible(&digits.fold(0, |bits, digit| bits << 6 | digit as u64).to_be_bytes()[2..], table.len())
    })
}

#[test]
fn a_table_in_json_must_hold_its_trie() {
    let json = |table: &str| format!(r#"{{"vocab": {{{KEY}: 7}}, {KEY} : "{table}"}}"#);
    // Four bytes of trie; then 2^31 of them.
    assert!(all_plausible(&json("BAAAAAAAAAA=")) && !all_plausible(&json("AAAAgAAAAAA=")));
}
