//! Where a model came from: its files and its revision. Nothing here holds a local path.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::checkpoint::{self, FileDigest};
use crate::error::At;
use crate::{Result, Source};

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
pub(crate) fn snapshot(path: &Path) -> Option<(&Path, String, String)> {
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
