//! All-or-nothing output: a folder is built in a hidden sibling and takes its place in one step.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::audit::listed_files;
use crate::files::{is_model_file, is_weight_file, names_in};
use crate::{At, Error, FileDigest, Journal, Layout, Resumption, Shards};

/// Room for the tokenizer and the other small files.
const SIDE_FILE_BYTES: u64 = 32 << 20;
const BUILD: &str = "build";
const SHARDS_RECORD: &str = "shards";
/// Holds the model being replaced, from the exchange until the user's other files are out of it.
const REPLACED: &str = "replaced";

/// A model folder under construction. Dropping it uncommitted removes every trace, unless progress was saved.
#[derive(Debug)]
pub struct Staging {
    journal: Journal,
    replace: bool,
}

impl Staging {
    /// Claims `target`, which must be absent or an empty folder unless `replace` is set. Messages call that `--force`.
    ///
    /// Replacing removes only what [`is_model_file`] names, what the old manifest lists and nobody changed, and what
    /// the new build holds under the same name.
    ///
    /// # Errors
    /// If another run has claimed `target`, or it exists and may not be replaced: `replace` is not set, it is not a
    /// model folder, or it holds the working directory or one of `protected`.
    pub fn begin(target: &Path, replace: bool, protected: &[&Path]) -> Result<Self, Error> {
        let staging = Self::claim(target, replace)?;
        let cwd = std::env::current_dir().unwrap_or_default();
        for path in protected.iter().copied().chain([cwd.as_path()]).filter(|_| staging.journal.target.exists()) {
            let folder = path.parent().and_then(|parent| parent.canonicalize().ok());
            if path.canonicalize().ok().into_iter().chain(folder).any(|real| real.starts_with(&staging.journal.target))
            {
                return Err(Error::new(
                    target,
                    format!("the output would replace {}, which is in use", path.display()),
                ));
            }
        }
        staging.is_occupied()?;
        Ok(staging)
    }

    /// Claims the model in `target` to give it new weights. Its other files stay, unless they are written anew.
    ///
    /// # Errors
    /// If another run has claimed `target`, or it is not a model folder.
    pub fn in_place(target: &Path) -> Result<Self, Error> {
        std::path::absolute(target).and_then(|path| path.with_file_name("").metadata()).at(target)?;
        let staging = Self::claim(target, true)?;
        if !staging.is_occupied().unwrap_or(false) {
            return Err(Error::new(target, "this is not a model folder"));
        }
        let belongs = belongs_to_model(target);
        for name in names_in(&staging.journal.target)?.iter().filter_map(|name| name.to_str()) {
            if belongs(name) && !is_weight_file(name) {
                staging.write(name, &fs::read(staging.journal.target.join(name)).at(&target.join(name))?)?;
            }
        }
        Ok(staging)
    }

    fn claim(target: &Path, replace: bool) -> Result<Self, Error> {
        let staging = Self { journal: Journal::claim(target)?, replace };
        staging.settle_replaced()?;
        fs::create_dir_all(staging.build()).at(target)?;
        staging.remove_built(|name| !Shards::is_unfinished(name))?;
        Ok(staging)
    }

    fn build(&self) -> PathBuf {
        self.journal.folder.join(BUILD)
    }

    fn remove_built(&self, unwanted: impl Fn(&Path) -> bool) -> Result<(), Error> {
        let paths = names_in(&self.build())?.into_iter().map(|name| self.build().join(name));
        paths.filter(|path| unwanted(path)).try_for_each(|path| fs::remove_file(&path).at(&path))
    }

    /// Whether a model that may be replaced is in the way.
    fn is_occupied(&self) -> Result<bool, Error> {
        let names = if self.journal.target.is_dir() { names_in(&self.journal.target)? } else { Vec::new() };
        if self.journal.target.symlink_metadata().is_err() || (self.journal.target.is_dir() && names.is_empty()) {
            return Ok(false);
        }
        let is_model = self.journal.target.join("config.json").is_file()
            && names.iter().any(|name| name.to_str().is_some_and(is_weight_file));
        match (is_model, self.replace) {
            (true, true) => Ok(true),
            (true, false) => Err(Error::new(&self.journal.target, "the output already exists; --force replaces it")),
            (false, _) => {
                Err(Error::new(&self.journal.target, "it exists and is not a model folder, so it is never replaced"))
            }
        }
    }

    /// [`Journal::resume`] for this output. Without it, an earlier run's progress is dropped when shards are made.
    ///
    /// # Errors
    /// If the file system fails.
    pub fn resume(&mut self, fingerprint: &str, interval: Duration) -> Result<Resumption, Error> {
        let resumption = self.journal.resume(fingerprint, interval)?;
        self.remove_built(|path| resumption != Resumption::Resumed && Shards::is_unfinished(path))?;
        Ok(resumption)
    }

    /// Where progress is kept.
    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    /// Checks that the output's file system has room for `bytes` and the small files.
    ///
    /// # Errors
    /// With the amounts needed and free.
    pub fn check_space(&self, bytes: u64) -> Result<(), Error> {
        // Much of what a resumed job needs is its own already, and it loses nothing if the rest is not there.
        if self.journal.resumption == Some(Resumption::Resumed) {
            return Ok(());
        }
        let (needed, free) = (
            bytes.saturating_add(SIDE_FILE_BYTES.min(bytes)),
            fs4::available_space(&self.journal.folder).at(&self.journal.folder)?,
        );
        if needed > free {
            return Err(Error::new(
                &self.journal.target,
                format!("not enough disk space: {needed} bytes are needed, {free} are free"),
            ));
        }
        Ok(())
    }

    /// Creates the shards, with their headers written.
    ///
    /// # Errors
    /// If the disk is too small for them, or a tensor is planned twice.
    pub fn shards(&self, layout: &Layout) -> Result<Shards, Error> {
        if self.journal.resumption.is_none() {
            self.journal.reset()?;
        }
        self.remove_built(Shards::is_unfinished)?;
        self.check_space(layout.file_bytes())?;
        Shards::open(&self.build(), layout, None)
    }

    /// The shards and the caller's state as [`save_shards`](Self::save_shards) left them, or else new ones.
    ///
    /// # Errors
    /// As [`shards`](Self::shards), and if what was saved is damaged.
    pub fn resume_shards<T: DeserializeOwned + Default>(&self, layout: &Layout) -> Result<(Shards, T), Error> {
        let saved = self.journal.resumption.map(|_| self.journal.load(SHARDS_RECORD)).transpose()?;
        match saved.flatten() {
            Some((complete, state)) => Ok((Shards::open(&self.build(), layout, Some(complete))?, state)),
            None => Ok((self.shards(layout)?, T::default())),
        }
    }

    /// Makes the tensors that are complete survive a kill or a power cut, together with the caller's `state`.
    ///
    /// # Errors
    /// If the file system fails.
    pub fn save_shards(&self, shards: &Shards, state: &impl Serialize) -> Result<(), Error> {
        self.journal.save(SHARDS_RECORD, &(shards.sync()?, state))
    }

    /// The digest of each file added so far, under its final name and sorted by it.
    ///
    /// # Errors
    /// If one cannot be read.
    pub fn digests(&self) -> Result<Vec<FileDigest>, Error> {
        let paths: Vec<_> = names_in(&self.build())?.into_iter().map(|name| self.build().join(name)).collect();
        let mut digests = FileDigest::of_all(&paths)?;
        for (digest, _) in digests.iter_mut().zip(&paths).filter(|(_, path)| Shards::is_unfinished(path)) {
            digest.name = Path::new(&digest.name).with_extension("").to_string_lossy().into();
        }
        digests.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(digests)
    }

    /// Takes a small file out again, if it is there.
    ///
    /// # Errors
    /// If the file system fails.
    pub fn remove(&self, name: &str) -> Result<(), Error> {
        self.remove_built(|path| path.ends_with(name))
    }

    /// Adds a small file.
    ///
    /// # Errors
    /// If the write fails.
    pub fn write(&self, name: &str, contents: &[u8]) -> Result<(), Error> {
        fs::write(self.build().join(name), contents).at(&self.journal.target.join(name))
    }

    /// Puts the folder in its place: the shards, their index, and the files from [`write`](Self::write). A manifest is
    /// the caller's to write, from [`digests`](Self::digests).
    ///
    /// # Errors
    /// If part of a tensor was never written, or the file system fails. The target is then as it was.
    pub fn commit(self, shards: Shards) -> Result<(), Error> {
        let (build, replaced) = (self.build(), self.journal.folder.join(REPLACED));
        let occupied = self.is_occupied()?;
        shards.check_complete()?;
        self.journal.clear()?;
        shards.finish()?;
        if !occupied {
            return fs::rename(&build, &self.journal.target).at(&self.journal.target);
        }
        // The old model is about to go, so the new one must survive a power cut.
        for path in names_in(&build)?.iter().map(|name| build.join(name)) {
            File::open(&path).and_then(|file| file.sync_all()).at(&path)?;
        }
        fs::rename(&build, &replaced).at(&build)?;
        if renameat_with(CWD, &replaced, CWD, &self.journal.target, RenameFlags::EXCHANGE).is_err() {
            // Network and FAT file systems cannot exchange. If this is cut short, `settle_replaced` undoes it.
            fs::rename(&replaced, &build).at(&build)?;
            fs::rename(&self.journal.target, &replaced)
                .and_then(|()| fs::rename(&build, &self.journal.target))
                .at(&self.journal.target)?;
        }
        self.settle_replaced()
    }

    /// Finishes or undoes a replacement, whether this run began it or a killed one.
    fn settle_replaced(&self) -> Result<(), Error> {
        let replaced = self.journal.folder.join(REPLACED);
        if !replaced.exists() {
            return Ok(());
        }
        if !self.journal.target.exists() {
            return fs::rename(&replaced, &self.journal.target).at(&self.journal.target);
        }
        let belongs = belongs_to_model(&replaced);
        for name in names_in(&replaced)?.iter().filter(|name| !name.to_str().is_some_and(&belongs)) {
            if self.journal.target.join(name).symlink_metadata().is_err() {
                fs::rename(replaced.join(name), self.journal.target.join(name)).at(&replaced.join(name))?;
            }
        }
        fs::remove_dir_all(&replaced).at(&replaced)
    }
}

/// Tells by its name whether a file is the model's, so that no work of the user's would be lost with it.
fn belongs_to_model(folder: &Path) -> impl Fn(&str) -> bool {
    let listed = listed_files(folder).unwrap_or_default();
    let unchanged = |file: &FileDigest| FileDigest::of(&folder.join(&file.name)).is_ok_and(|found| found == *file);
    move |name| is_model_file(name) || listed.iter().filter(|file| file.name == name).any(unchanged)
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.journal.precious = self.settle_replaced().is_err();
    }
}
