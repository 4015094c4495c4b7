//! The licence that a source states, and the notices that a build must carry.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::container::Files;
use crate::error::At;
use crate::gguf::Value;
use crate::origin::snapshot;
use crate::{Result, Runtime, Source, checkpoint};

const MAX_FRONT_MATTER_BYTES: usize = 1 << 20;

/// The licence that a source states.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Licence {
    /// The hub's identifier, such as `apache-2.0` or `other`.
    pub id: Option<String>,
    /// Its name, where the identifier is `other`.
    pub name: Option<String>,
    /// Where its text is.
    pub link: Option<String>,
    /// The source's licence and notice files, which the build carries too.
    pub notices: Vec<String>,
}

/// Whether a file of this name states a licence or a notice.
pub(crate) fn is_notice(name: &str) -> bool {
    let name = name.to_uppercase();
    let stems = ["LICENSE", "LICENCE", "NOTICE", "COPYING", "USE_POLICY"];
    !name.contains('/') && stems.iter().any(|stem| name.starts_with(stem))
}

/// Whether a source's file of this name is read for its licence.
#[cfg(feature = "hub")]
pub(crate) fn states_licence(name: &str) -> bool {
    name.eq_ignore_ascii_case("README.md") || is_notice(name)
}

/// A Markdown text's YAML front matter, and the rest.
pub(crate) fn split_front_matter(text: &str) -> Option<(&str, &str)> {
    let rest = text.strip_prefix("---")?.trim_start_matches([' ', '\t']);
    let end = rest.find("\n---").filter(|_| rest.starts_with('\n'))?;
    Some((&rest[..end], rest[end + 1..].split_once('\n').map_or("", |(_, body)| body)))
}

impl Licence {
    /// What the source's metadata or model card states, and the contents of its notices.
    pub(crate) fn of(source: &Source, runtime: &Runtime) -> Result<(Self, BTreeMap<String, Vec<u8>>)> {
        let (path, mut notices, mut stated) =
            (std::path::absolute(source.path()).at(source.path())?, BTreeMap::new(), [None, None, None]);
        // What lies beside a GGUF need not belong to it.
        let folder = match &source.trunk.store().files {
            Files::Safetensors(_) => Some(path.as_path()),
            Files::Gguf(gguf) => {
                stated =
                    ["", ".name", ".link"].map(|part| match gguf.metadata().get(&format!("general.license{part}")) {
                        Some(Value::String(text)) => Some(text.clone()),
                        _ => None,
                    });
                snapshot(&path).map(|(folder, ..)| folder)
            }
        };
        for entry in folder.map(|folder| folder.read_dir().at(folder)).transpose()?.into_iter().flatten().flatten() {
            let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
            if is_notice(&name) && path.is_file() {
                notices.insert(name, checkpoint::files::read_small(&path)?);
            } else if name.eq_ignore_ascii_case("README.md") && stated[0].is_none() {
                match stated_in_card(&path) {
                    Ok(found) => stated = found,
                    Err(error) => runtime.note(format!("{error}; so the model card states no licence")),
                }
            }
        }
        let [id, name, link] = stated;
        Ok((Self { id, name, link, notices: notices.keys().cloned().collect() }, notices))
    }
}

fn stated_in_card(path: &Path) -> Result<[Option<String>; 3]> {
    let text = checkpoint::files::read_text(path)?;
    let yaml = split_front_matter(&text).map_or("", |(yaml, _)| yaml);
    if yaml.len() > MAX_FRONT_MATTER_BYTES {
        return Err(crate::Error::file(path, "its front matter passes the limit of 1 MiB"));
    }
    let fields: serde_norway::Value = serde_norway::from_str(yaml).at(path)?;
    Ok(["license", "license_name", "license_link"]
        .map(|key| fields[key].as_str().or(fields[key][0].as_str()).map(Into::into)))
}
