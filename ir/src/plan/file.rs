//! The plan file: a line `ftc-plan <version> <BLAKE3 of the rest>`, then the plan as JSON.

use super::Plan;
use crate::{Diagnostic, Result};

pub const FORMAT_VERSION: u32 = 1;
const MAGIC: &str = "ftc-plan ";
const RECOMPILE: &str = "copy the plan again, or make a new one with `ftc compile`";

impl Plan {
    /// Whether `bytes` begin as a plan file does, however short they are.
    pub fn recognizes(bytes: &[u8]) -> bool {
        bytes.starts_with(MAGIC.as_bytes()) || MAGIC.as_bytes().starts_with(bytes)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let body = serde_json::to_vec(self).expect("a plan's maps have string keys");
        [format!("{MAGIC}{FORMAT_VERSION} {}\n", blake3::hash(&body)).into_bytes(), body].concat()
    }

    /// Reads a plan file without verifying the plan.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        if !Self::recognizes(bytes) {
            return Err(Diagnostic::new("this is not a plan file", RECOMPILE));
        }
        let damaged = || Diagnostic::new("the plan file is cut short or damaged", RECOMPILE);
        let (header, body) = bytes.split_at(bytes.iter().position(|byte| *byte == b'\n').ok_or_else(damaged)? + 1);
        let header = str::from_utf8(&header[MAGIC.len()..header.len() - 1]).map_err(|_| damaged())?;
        let (version, checksum) = header.split_once(' ').ok_or_else(damaged)?;
        if version != FORMAT_VERSION.to_string() {
            let cause = format!("the plan has format version {version}, and this ftc reads version {FORMAT_VERSION}");
            return Err(Diagnostic::new(cause, "upgrade ftc, or compile the spec again with this one"));
        }
        if checksum != blake3::hash(body).to_hex().as_str() {
            return Err(damaged());
        }
        serde_json::from_slice(body).map_err(|error| Diagnostic::new(format!("malformed plan: {error}"), RECOMPILE))
    }

    /// Equal for plans that differ at most in where their files lie.
    pub fn fingerprint(&self) -> String {
        blake3::hash(&Self { root: String::new(), spec_file: None, ..self.clone() }.to_bytes()).to_string()
    }
}
