//! The licence that a source states, and the notices that a build must carry.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_saphyr::DuplicateKeyPolicy;

use super::container::Files;
use super::front_matter;
use super::model::Source;
use super::origin::snapshot;
use crate::error::At;
use crate::gguf::{self, Gguf};
use crate::{Error, Result, checkpoint};

/// The licence that a source states.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Licence {
    /// The hub's identifier, such as `apache-2.0` or `other`.
    pub id: Option<String>,
    /// The identifiers after the first, where the source states several.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub further_ids: Vec<String>,
    /// Its name, where the identifier is `other`.
    pub name: Option<String>,
    /// Where its text is.
    pub link: Option<String>,
    /// The source's licence and notice files, which the build carries too.
    pub notices: Vec<String>,
}

/// Whether a file of this name states a licence or a notice.
fn is_notice(name: &str) -> bool {
    let name = name.to_uppercase();
    let stems = ["LICENSE", "LICENCE", "NOTICE", "COPYING", "USE_POLICY"];
    !name.contains('/') && stems.iter().any(|stem| name.starts_with(stem))
}

/// Whether a source's file of this name is read for its licence.
pub(crate) fn states_licence(name: &str) -> bool {
    name.eq_ignore_ascii_case("README.md") || is_notice(name)
}

impl Licence {
    /// What the source's metadata or model card states, and the contents of its notices.
    pub(crate) fn of(source: &Source) -> Result<(Self, BTreeMap<String, Vec<u8>>)> {
        let path = std::path::absolute(source.path()).at(source.path())?;
        let (mut licence, folder) = match &source.trunk.store().files {
            Files::Safetensors(_) => (Self::default(), Some(path.as_path())),
            Files::Supplied { .. } => (Self::default(), None),
            // What lies beside a GGUF need not belong to it.
            Files::Gguf(gguf) => (Self::in_gguf(gguf), snapshot(&path).map(|snapshot| snapshot.folder)),
        };
        let mut notices = BTreeMap::new();
        let Some(folder) = folder else { return Ok((licence, notices)) };
        for entry in folder.read_dir().at(folder)? {
            let path = entry.at(folder)?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if !states_licence(&name) || !path.is_file() {
                continue;
            }
            if is_notice(&name) {
                notices.insert(name.into_owned(), checkpoint::files::read_small(&path)?);
            } else if licence.id.is_none() {
                let stated = Self::in_card(&path)?;
                licence = Self { name: stated.name.or(licence.name), link: stated.link.or(licence.link), ..stated };
            }
        }
        licence.notices = notices.keys().cloned().collect();
        Ok((licence, notices))
    }

    /// Every identifier that the source states.
    pub(crate) fn ids(&self) -> impl Iterator<Item = &String> {
        self.id.iter().chain(&self.further_ids)
    }

    fn in_gguf(gguf: &Gguf) -> Self {
        let text = |key| gguf.metadata().get(key).and_then(gguf::Value::as_str).map(String::from);
        Self {
            id: text("general.license"),
            name: text("general.license.name"),
            link: text("general.license.link"),
            ..Self::default()
        }
    }

    fn in_card(path: &Path) -> Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Stated {
            license: Value,
            license_name: Value,
            license_link: Value,
        }
        let refusal = |cause| Error::file(path, format!("{cause}; the build needs its licence, so mend or remove it"));
        let card = read_leniently(path)?;
        let (yaml, _) = front_matter::split(&card);
        // As in the hub's own library, the last of a repeated key counts.
        let stated: Stated = front_matter::parse(yaml, DuplicateKeyPolicy::LastWins).map_err(refusal)?;
        let read =
            |key, value| texts(value).ok_or_else(|| refusal(format!("its {key} is not a text or a list of texts")));
        let mut ids = read("license", &stated.license)?.into_iter();
        Ok(Self {
            id: ids.next(),
            further_ids: ids.collect(),
            name: read("license_name", &stated.license_name)?.into_iter().next(),
            link: read("license_link", &stated.license_link)?.into_iter().next(),
            notices: Vec::new(),
        })
    }
}

/// Stray bytes in a card's prose do not hide its licence.
fn read_leniently(path: &Path) -> Result<String> {
    if let Ok(text) = checkpoint::files::read_text(path) {
        return Ok(text);
    }
    let bytes = checkpoint::files::read_small(path)?;
    Ok(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
}

fn texts(field: &Value) -> Option<Vec<String>> {
    match field {
        Value::Null => Some(Vec::new()),
        Value::String(text) => Some(vec![text.clone()]),
        Value::Number(number) => Some(vec![number.to_string()]),
        Value::Array(items) => items.iter().map(|item| item.as_str().map(String::from)).collect(),
        _ => None,
    }
}
