//! The JSON files that users keep, each of which states its format version.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::OnceLock;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::checkpoint::{self, FileDigest};
use crate::error::{Error, Result};

/// The version of plans, cost tables, calibrations, manifests and receipts.
pub(crate) const VERSION: u32 = 1;

/// The program that made something.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tool {
    /// Its release of quantloom.
    pub version: String,
    /// The SHA-256 of its executable, if that can be read.
    pub binary_sha256: Option<String>,
}

impl Tool {
    pub(crate) fn running() -> Self {
        static BINARY: OnceLock<Option<String>> = OnceLock::new();
        let binary = BINARY.get_or_init(|| Some(FileDigest::of(&std::env::current_exe().ok()?).ok()?.sha256));
        Self { version: env!("CARGO_PKG_VERSION").into(), binary_sha256: binary.clone() }
    }
}

/// Reads a map so that an error names its key, and no key silently replaces another.
pub(crate) fn each_named<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(
    from: D,
) -> Result<BTreeMap<String, T>, D::Error> {
    use serde::de::{Error, MapAccess, Visitor};
    struct Named<T>(BTreeMap<String, T>);
    impl<'de, T: Deserialize<'de>> Visitor<'de> for Named<T> {
        type Value = BTreeMap<String, T>;

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("an object with one entry per tensor")
        }

        fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self::Value, A::Error> {
            while let Some(name) = map.next_key::<String>()? {
                let value = map.next_value().map_err(|error| A::Error::custom(format!("tensor {name:?}: {error}")))?;
                if self.0.insert(name.clone(), value).is_some() {
                    return Err(A::Error::custom(format!("tensor {name:?} is listed twice")));
                }
            }
            Ok(self.0)
        }
    }
    from.deserialize_map(Named(BTreeMap::new()))
}

/// Reads a JSON file of ours, after checking its version.
pub(crate) fn read_versioned<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_versioned(path, &checkpoint::files::read_text(path)?)
}

pub(crate) fn parse_versioned<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    match checkpoint::files::parse_json::<Versioned>(path, text)?.version {
        VERSION => Ok(checkpoint::files::parse_json(path, text)?),
        other => Err(Error::file(path, format!("it has version {other}, and this release reads version {VERSION}"))),
    }
}

pub(crate) fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    Ok(checkpoint::files::write_atomically(path, |out| writeln!(out, "{:#}", serde_json::json!(value)))?)
}
