//! The files that fit a pattern in a spec.

use std::path::{Path, PathBuf};

use ftc_ir::{Diagnostic, Result};

use super::outputs::is_output;
use crate::data::container::Source;

pub fn has_wildcard(name: &str) -> bool {
    name.contains(['*', '?', '['])
}

/// In the order of their names, and without the outputs of runs.
pub fn matches(root: &Path, pattern: &str) -> Result<Vec<Source>> {
    let remedy = "`*` stands for any characters within a name, `?` for one, and `**/` for any folders";
    let whole = Path::new(&glob::Pattern::escape(&root.to_string_lossy())).join(pattern);
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let paths = glob::glob_with(&whole.to_string_lossy(), options)
        .map_err(|error| Diagnostic::new(format!("`{pattern}` is not a pattern: {}", error.msg), remedy))?;
    let named: PathBuf = Path::new(pattern).iter().take_while(|part| !has_wildcard(&part.to_string_lossy())).collect();
    let named = root.join(named);
    // `glob` drops a leading `./`.
    let prefix = named.strip_prefix(".").unwrap_or(&named);
    let mut found = Vec::new();
    for path in paths {
        let path = path.map_err(|error| Diagnostic::io("read", error.path(), error.error()))?;
        let below = path.strip_prefix(&named).or(path.strip_prefix(prefix));
        if !path.is_dir() && !below.is_ok_and(|name| is_output(&named, name)) {
            found.push(Source::new(path.strip_prefix(root).unwrap_or(&path).display().to_string(), path)?);
        }
    }
    if found.is_empty() {
        return Err(Diagnostic::new(format!("no file fits the pattern `{pattern}`"), remedy));
    }
    found.sort_by(|left, right| left.name.cmp(&right.name));
    Ok(found)
}
