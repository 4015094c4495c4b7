//! What is in an output folder already: which of its files are the model's, and which the user's.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::audit::{MANIFEST_FILE, listed_files};
use crate::files::{is_model_file, is_weight_file, names_in, paths_in, read_json};
use crate::{At, Error, FileDigest, INDEX_FILE};

/// A folder that is about to be replaced, or just was.
#[derive(Debug)]
pub(crate) struct Occupant {
    folder: PathBuf,
    /// What its manifest lists, if it has one.
    manifest: Option<Vec<FileDigest>>,
    /// Without a manifest, the shards that its index names.
    indexed: BTreeSet<String>,
}

impl Occupant {
    pub fn of(folder: &Path) -> Result<Self, Error> {
        let manifest = folder.join(MANIFEST_FILE).exists().then(|| listed_files(folder)).transpose()?;
        let mut indexed = BTreeSet::from(["model.safetensors".to_owned()]);
        if manifest.is_none() && folder.join(INDEX_FILE).exists() {
            let index: serde_json::Value = read_json(&folder.join(INDEX_FILE))?;
            let shards = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
            indexed = shards.filter_map(|shard| shard.as_str().map(Into::into)).collect();
        }
        Ok(Self { folder: folder.to_owned(), manifest, indexed })
    }

    /// Whether the manifest lists a file. Without one, whether a loader takes it for a part of the model.
    fn claims(&self, name: &str) -> bool {
        match &self.manifest {
            Some(listed) => name == MANIFEST_FILE || listed.iter().any(|file| file.name == name),
            None if is_weight_file(name) => self.indexed.contains(name),
            None => is_model_file(name),
        }
    }

    /// Whether a file goes when the model does. One that no loader reads stays if the user has edited it.
    fn goes(&self, path: &Path) -> bool {
        let Some(name) = path.to_str().filter(|name| self.claims(name)) else { return false };
        let is_unedited = |listed: &FileDigest| {
            listed.name == name && FileDigest::of(&self.folder.join(name)).is_ok_and(|now| now.sha256 == listed.sha256)
        };
        is_model_file(name) || self.manifest.iter().flatten().any(is_unedited)
    }

    /// Refuses a file of the user's that a loader would read with a new model, if `matters` says so of its name.
    pub fn check_none_would_mix_in(&self, matters: fn(&str) -> bool) -> Result<(), Error> {
        let paths = paths_in(&self.folder, &|_| true)?;
        match paths.iter().filter_map(|path| path.to_str()).find(|name| matters(name) && !self.claims(name)) {
            Some(name) => Err(self.refusal(name, "a loader would read it with the new one")),
            None => Ok(()),
        }
    }

    /// Refuses to have a file of the user's replaced by one of the same name.
    pub fn check_may_replace(&self, name: &str) -> Result<(), Error> {
        let is_the_users = self.manifest.is_some() && !self.claims(name);
        if is_the_users && self.folder.join(name).symlink_metadata().is_ok() {
            return Err(self.refusal(name, "the new one has a file of that name"));
        }
        Ok(())
    }

    fn refusal(&self, name: &str, clash: &str) -> Error {
        let cause = format!("it is no part of the model there, so it is never deleted, but {clash}; move it away");
        Error::new(&self.folder.join(name), cause)
    }

    /// The model's files other than its weights.
    pub fn side_files(&self) -> Result<Vec<String>, Error> {
        let paths = paths_in(&self.folder, &|_| true)?;
        let names = paths.iter().filter(|path| self.goes(path)).filter_map(|path| path.to_str());
        Ok(names.filter(|name| !is_weight_file(name)).map(Into::into).collect())
    }

    /// Gives `other` every file and folder of the user's that it lacks. They stay here too.
    pub fn share_users_files(&self, other: &Path) -> Result<(), Error> {
        self.share_within(Path::new(""), other)
    }

    fn share_within(&self, within: &Path, other: &Path) -> Result<(), Error> {
        for name in names_in(&self.folder.join(within))? {
            let path = within.join(name);
            let (from, to) = (self.folder.join(&path), other.join(&path));
            let found = from.symlink_metadata().at(&from)?;
            let is_new = to.symlink_metadata().is_err();
            if found.is_dir() {
                fs::create_dir_all(&to).at(&to)?;
                self.share_within(&path, other)?;
                let held_only_the_models = names_in(&to)?.is_empty() && !names_in(&from)?.is_empty();
                if is_new && held_only_the_models {
                    fs::remove_dir(&to).at(&to)?;
                } else if is_new {
                    // Shares and FAT have no permissions to set.
                    _ = fs::set_permissions(&to, found.permissions());
                }
            } else if is_new && !self.goes(&path) {
                link_or_copy(&from, &to).at(&from)?;
            }
        }
        Ok(())
    }
}

/// Shares and FAT have no hard links.
fn link_or_copy(from: &Path, to: &Path) -> std::io::Result<()> {
    if let Ok(destination) = fs::read_link(from) {
        return std::os::unix::fs::symlink(destination, to);
    }
    fs::hard_link(from, to).or_else(|_| fs::copy(from, to).map(drop))
}
