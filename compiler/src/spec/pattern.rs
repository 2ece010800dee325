//! Regular expressions among the names of modules.

use regex::{Regex, RegexBuilder};

/// In one list.
pub const MAX_PATTERNS: usize = 64;
/// Of one compiled pattern.
const MOST_BYTES: usize = 1 << 20;

/// The expression that `entry` is, if it is more than a name. It matches whole names, as in PEFT.
pub fn pattern(entry: &str) -> Option<Result<Regex, regex::Error>> {
    let is_name = entry.chars().all(|letter| letter.is_alphanumeric() || "._-".contains(letter));
    let build = |text: &str| RegexBuilder::new(text).size_limit(MOST_BYTES).build();
    // On its own first, so that a stray parenthesis cannot pair with the group's.
    (!is_name).then(|| build(entry).and_then(|_| build(&format!("^(?:{entry})$"))))
}
