//! What libFuzzer starts from. Many seeds are compiled or trained, so they cannot be files of the repository.

use std::path::Path;
use std::{fs, io};

use ftc_fuzz::Seed;

/// Limits of integers and floats, and values of each JSON type, which changes to bytes seldom spell.
const COMMON_WORDS: &str = r#"-1 63 65 255 256 4097 65536 2147483647 2147483648 4294967295 4294967296 576460752303423488
    9223372036854775807 9223372036854775808 18446744073709551615 18446744073709551616 0.5 -0.0 1e-45 3e38 1e308 1e999
    null true false [] {} [0] "" "é魚🐟" "../a" "a\nb" "\u0000""#;

/// Writes the seeds into `corpus/`, and the file `dictionary`.
pub fn write(folder: &Path, seeds: &[Seed], words: &str) -> io::Result<()> {
    fs::create_dir_all(folder.join("corpus"))?;
    for (number, seed) in seeds.iter().enumerate() {
        fs::write(folder.join(format!("corpus/seed-{number}")), seed.input())?;
    }
    let entry = |word: &str| format!("\"{}\"\n", String::from_iter(word.bytes().map(|byte| format!("\\x{byte:02x}"))));
    let entries = [COMMON_WORDS, words].into_iter().flat_map(str::split_whitespace).map(entry);
    fs::write(folder.join("dictionary"), String::from_iter(entries))
}
