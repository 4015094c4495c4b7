//! Where a model came from: its files and its revision. Nothing here holds a local path.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::model::Source;
use crate::checkpoint::{self, FileDigest, Watch};
use crate::error::At;
use crate::{Result, Runtime};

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

/// One commit of a repository in the hub's cache.
pub(crate) struct Snapshot<'a> {
    pub folder: &'a Path,
    repository: String,
    commit: &'a str,
}

/// The snapshot that holds `path`.
pub(crate) fn snapshot(path: &Path) -> Option<Snapshot<'_>> {
    path.ancestors().find_map(|folder| {
        let mut names = folder.iter().rev().map_while(|name| name.to_str());
        let commit = names.next()?;
        names.next().filter(|&name| name == "snapshots")?;
        let repository = names.next()?.strip_prefix("models--")?.replacen("--", "/", 1);
        Some(Snapshot { folder, repository, commit })
    })
}

impl Origin {
    /// Hashes the files of a model, without those of a head that comes from elsewhere.
    ///
    /// # Errors
    /// If one cannot be read, or has changed since the model was opened.
    pub fn of(source: &Source) -> Result<Self> {
        if source.is_supplied() { Self::supplied(source) } else { Self::at(source.path(), &source.watches()[0]) }
    }

    /// The same for such a head.
    pub(crate) fn of_head(source: &Source) -> Result<Option<Self>> {
        source.separate_head.as_ref().map(|(path, _)| Self::at(path, &source.watches()[1])).transpose()
    }

    /// The first of the model's files whose contents are not among `files`. Their names do not matter.
    pub(crate) fn differing_file(&self, files: &[FileDigest]) -> Option<&str> {
        let differing = self.files.iter().find(|ours| files.iter().all(|theirs| theirs.sha256 != ours.sha256));
        differing.map(|file| file.name.as_str()).or(self.files.is_empty().then_some("every file"))
    }

    /// A store has no files, so the hash of its [digest](Source::digest) stands for them.
    fn supplied(source: &Source) -> Result<Self> {
        let digest = serde_json::json!(source.digest(&Runtime::default())?).to_string();
        let file = FileDigest::of_stream("the digest of its weights", digest.as_bytes()).at(source.path())?;
        let name = source.path().file_name().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Self { name, repository: None, revision: None, files: vec![file] })
    }

    fn at(path: &Path, watch: &Watch) -> Result<Self> {
        let (paths, files): (Vec<&Path>, _) = watch.digest(&|| true)?.into_iter().unzip();
        let absolute = std::path::absolute(path).at(path)?;
        let (name, repository, revision) = match snapshot(&absolute) {
            Some(Snapshot { repository, commit, .. }) => {
                let name = repository.rsplit('/').next().unwrap_or_default().to_owned();
                (name, Some(repository), Some(commit.to_owned()))
            }
            None => (local_name(&absolute)?, None, paths.first().and_then(|file| noted_commit(file))),
        };
        Ok(Self { name, repository, revision, files })
    }
}

fn local_name(path: &Path) -> Result<String> {
    let real = path.canonicalize().at(path)?;
    // The name of a home folder is its user's.
    let is_home = std::env::home_dir().is_some_and(|home| home == real);
    let name = path.file_name().or(real.file_name()).filter(|_| !is_home);
    Ok(name.map_or("model".into(), |name| name.to_string_lossy().into()))
}

/// A download into a folder of the user's choice leaves each file's commit in a note.
fn noted_commit(file: &Path) -> Option<String> {
    let note = format!(".cache/huggingface/download/{}.metadata", file.file_name()?.display());
    let note = checkpoint::files::read_text(&file.parent()?.join(note)).ok()?;
    let commit = note.lines().next()?;
    (commit.len() == 40 && commit.bytes().all(|byte| byte.is_ascii_hexdigit())).then(|| commit.to_owned())
}
