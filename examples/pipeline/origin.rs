//! Where a model came from: its files, its revision and its licence. Nothing here holds a local path.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::checkpoint::{self, FileDigest};
use crate::container::Files;
use crate::error::At;
use crate::gguf::Value;
use crate::{Result, Runtime, Source};

const MAX_FRONT_MATTER_BYTES: usize = 1 << 20;

/// The files that a model was read from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    /// The name of its hub repository, or else of its file or folder.
    pub name: String,
    /// Its hub id, if it lies in the hub's cache.
    pub repository: Option<String>,
    /// Its commit, if a hub client downloaded it.
    pub revision: Option<String>,
    /// The weights, and the config and tokenizer files beside them.
    pub files: Vec<FileDigest>,
}

/// The snapshot of the hub's cache that holds `path`: its folder, repository and commit.
fn snapshot(path: &Path) -> Option<(&Path, String, String)> {
    path.ancestors().find_map(|folder| {
        let mut names = folder.iter().rev().map(|name| name.to_str());
        let (commit, snapshots, repository) = (names.next()??, names.next()??, names.next()??);
        let repository = repository.strip_prefix("models--").filter(|_| snapshots == "snapshots")?;
        Some((folder, repository.replacen("--", "/", 1), commit.to_owned()))
    })
}

impl Origin {
    /// Hashes the files of a model, without those of a head that comes from elsewhere.
    ///
    /// # Errors
    /// If one cannot be read.
    pub fn of(source: &Source) -> Result<Self> {
        Self::at(source.path(), &source.trunk.store().all_paths())
    }

    /// The same for such a head.
    pub(crate) fn of_head(source: &Source) -> Result<Option<Self>> {
        source.separate_head.as_ref().map(|(path, head)| Self::at(path, &head.store().all_paths())).transpose()
    }

    /// The first of the model's files whose contents are not among `files`. Their names do not matter.
    pub(crate) fn differing_file(&self, files: &[FileDigest]) -> Option<&str> {
        let differing = self.files.iter().find(|ours| files.iter().all(|theirs| theirs.sha256 != ours.sha256));
        differing.map(|file| file.name.as_str()).or(self.files.is_empty().then_some("every file"))
    }

    fn at(path: &Path, files: &[std::path::PathBuf]) -> Result<Self> {
        let (absolute, real) = (std::path::absolute(path).at(path)?, path.canonicalize().at(path)?);
        let (repository, revision) = snapshot(&absolute).map(|(_, repository, commit)| (repository, commit)).unzip();
        // A download into a folder of the user's choice leaves each file's commit in a note.
        let noted = || {
            let (folder, name) = (files.first()?.parent()?, files.first()?.file_name()?.display());
            let note =
                checkpoint::files::read_text(&folder.join(format!(".cache/huggingface/download/{name}.metadata")))
                    .ok()?;
            note.lines()
                .next()
                .filter(|line| line.len() == 40 && line.bytes().all(|b| b.is_ascii_hexdigit()))
                .map(Into::into)
        };
        let local = match absolute.file_name().or(real.file_name()) {
            // The name of a home folder is its user's.
            Some(name) if std::env::home_dir().is_none_or(|home| home != real) => name.to_string_lossy().into(),
            _ => "model".to_owned(),
        };
        let name = repository.as_ref().and_then(|id| id.rsplit('/').next()).map_or(local, Into::into);
        Ok(Self { name, repository, revision: revision.or_else(noted), files: FileDigest::of_all(files)? })
    }
}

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
