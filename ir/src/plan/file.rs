//! The plan file: a line `ftc-plan <version> <BLAKE3 of the rest>`, then the plan as JSON.

use serde::de::DeserializeOwned;

use super::Plan;
use crate::{Diagnostic, Result};

pub const FORMAT_VERSION: u32 = 2;
const MAGIC: &str = "ftc-plan ";
const RECOMPILE: &str = "copy the plan again, or make a new one with `ftc compile`";

/// A plan file of this or an earlier version, whose checksum holds.
pub struct PlanFile<'a> {
    pub version: u32,
    json: &'a [u8],
}

impl<'a> PlanFile<'a> {
    pub fn open(bytes: &'a [u8]) -> Result<Self> {
        if !Plan::recognizes(bytes) {
            return Err(Diagnostic::new("this is not a plan file", RECOMPILE));
        }
        let damaged = || Diagnostic::new("the plan file is cut short or damaged", RECOMPILE);
        let (header, json) = bytes.split_at(bytes.iter().position(|byte| *byte == b'\n').ok_or_else(damaged)? + 1);
        let header = str::from_utf8(&header[MAGIC.len()..header.len() - 1]).map_err(|_| damaged())?;
        let (version, checksum) = header.split_once(' ').ok_or_else(damaged)?;
        let Some(version) = (1..=FORMAT_VERSION).find(|known| known.to_string() == version) else {
            let cause = format!("the plan has format version {version}, and this ftc reads up to {FORMAT_VERSION}");
            return Err(Diagnostic::new(cause, "upgrade ftc, or compile the spec again with this one"));
        };
        if checksum != blake3::hash(json).to_hex().as_str() {
            return Err(damaged());
        }
        Ok(Self { version, json })
    }

    /// The fields that `T` has.
    pub fn read<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_slice(self.json)
            .map_err(|error| Diagnostic::new(format!("malformed plan: {error}"), RECOMPILE))
    }

    /// The plan, unverified. One of an earlier version is refused: only a compiler can migrate it.
    pub fn plan(&self) -> Result<Plan> {
        if self.version < FORMAT_VERSION {
            let cause = format!("the plan has format version {}, and this build has no compiler", self.version);
            return Err(Diagnostic::new(cause, "migrate it with `ftc compile OLD.plan`"));
        }
        self.read()
    }
}

impl Plan {
    /// Whether `bytes` begin as a plan file does, however short they are.
    pub fn recognizes(bytes: &[u8]) -> bool {
        bytes.starts_with(MAGIC.as_bytes()) || MAGIC.as_bytes().starts_with(bytes)
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let body = serde_json::to_vec(self).expect("a plan's maps have string keys");
        [format!("{MAGIC}{FORMAT_VERSION} {}\n", blake3::hash(&body)).into_bytes(), body].concat()
    }

    /// Reads a plan file of this version without verifying the plan.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        PlanFile::open(bytes)?.plan()
    }

    /// Equal for plans that differ at most in where their files lie.
    pub fn fingerprint(&self) -> String {
        blake3::hash(&Self { root: String::new(), spec_file: None, ..self.clone() }.to_bytes()).to_string()
    }
}
