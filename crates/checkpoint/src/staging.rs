//! All-or-nothing output: a folder is built in a hidden sibling and takes its place in one step.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::files::{check_space, is_litter, is_model_file, is_weight_file, names_in, paths_in, stays_inside};
use crate::occupant::Occupant;
use crate::shards::Saved;
use crate::{At, Error, FileDigest, Journal, Layout, Resumption, Shards, Watch};

/// Room for the tokenizer and the other small files.
const SIDE_FILE_BYTES: u64 = 32 << 20;
const BUILD: &str = "build";
const SHARDS_RECORD: &str = "shards";
/// Holds the model being replaced, from the exchange until it is deleted.
const REPLACED: &str = "replaced";
const DISCARDED: &str = "discarded";

/// A model folder under construction. Dropping it uncommitted removes every trace, unless progress was saved.
#[derive(Debug)]
pub struct Staging {
    journal: Journal,
    replace: bool,
    /// The model that was in the target when it was claimed.
    occupant: Option<Occupant>,
}

impl Staging {
    /// Claims `target`, which must be absent or an empty folder unless `replace` is set. Messages call that `--force`.
    ///
    /// Replacing deletes only files that the old manifest lists, and of those, one that no loader reads only if nobody
    /// has edited it. A folder without a manifest loses the shards in its index and what else [`is_model_file`] names.
    ///
    /// # Errors
    /// If another run has claimed `target`, or it exists and may not be replaced: `replace` is not set, it is not a
    /// model folder, it holds the working directory or one of `protected`, or it holds a file of the user's that a
    /// loader would take for a part of the new model.
    pub fn begin(target: &Path, replace: bool, protected: &[&Path]) -> Result<Self, Error> {
        let mut staging = Self::claim(target, replace)?;
        let working_directory = std::env::current_dir().unwrap_or_default();
        let mut in_use = protected.iter().copied().chain([working_directory.as_path()]);
        if let Some(path) = in_use.find(|path| staging.would_replace(path)) {
            return Err(Error::new(target, format!("the output would replace {}, which is in use", path.display())));
        }
        staging.occupant = staging.find_occupant()?;
        if let Some(occupant) = &staging.occupant {
            occupant.check_none_would_mix_in(is_model_file)?;
        }
        Ok(staging)
    }

    /// Claims the model in `target` to give it new weights. Its other files stay, unless they are written anew.
    ///
    /// # Errors
    /// If another run has claimed `target`, it is not a model folder, or it holds weights that are not the model's and
    /// that a loader would read.
    pub fn in_place(target: &Path) -> Result<Self, Error> {
        let mut staging = Self::claim_model(target)?;
        let occupant = Occupant::of(staging.target())?;
        occupant.check_none_would_mix_in(is_weight_file)?;
        for name in occupant.side_files()? {
            let contents = fs::read(staging.target().join(&name)).at(&target.join(&name))?;
            staging.write(&name, &contents)?;
        }
        staging.occupant = Some(occupant);
        Ok(staging)
    }

    /// Keeps other runs from the model in `target` for as long as the result lives.
    ///
    /// # Errors
    /// If another run has claimed `target`, or it is not a model folder.
    pub fn claim_model(target: &Path) -> Result<Self, Error> {
        std::path::absolute(target).and_then(|path| path.with_file_name("").metadata()).at(target)?;
        let staging = Self::claim(target, true)?;
        is_model_folder(staging.target()).ok_or_else(|| Error::new(target, "this is not a model folder"))?;
        Ok(staging)
    }

    fn claim(target: &Path, replace: bool) -> Result<Self, Error> {
        let staging = Self { journal: Journal::claim(target)?, replace, occupant: None };
        staging.settle_replaced()?;
        fs::create_dir_all(staging.build()).at(target)?;
        staging.remove_built(|name| !Shards::is_unfinished(name))?;
        Ok(staging)
    }

    fn target(&self) -> &Path {
        &self.journal.target
    }

    fn build(&self) -> PathBuf {
        self.journal.folder.join(BUILD)
    }

    /// Whether the target holds `path`, or the file that it links to.
    fn would_replace(&self, path: &Path) -> bool {
        let places = [Some(path), path.parent()].into_iter().flatten();
        places.filter_map(|place| place.canonicalize().ok()).any(|real| real.starts_with(self.target()))
    }

    fn remove_built(&self, unwanted: impl Fn(&Path) -> bool) -> Result<(), Error> {
        let paths = names_in(&self.build())?.into_iter().map(|name| self.build().join(name));
        for path in paths.filter(|path| unwanted(path)) {
            match path.symlink_metadata() {
                Ok(found) if found.is_dir() => fs::remove_dir_all(&path).at(&path)?,
                Ok(_) => fs::remove_file(&path).at(&path)?,
                // On a share, a `._` file goes with the file that it describes.
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// The model that is in the way and may be replaced, if any is.
    fn find_occupant(&self) -> Result<Option<Occupant>, Error> {
        let target = self.target();
        if target.symlink_metadata().is_err() {
            return Ok(None);
        }
        if target.is_dir() && names_in(target)?.iter().all(|name| name.to_str().is_some_and(is_litter)) {
            return Ok(None);
        }
        match (is_model_folder(target), self.replace) {
            (true, true) => Occupant::of(target).map(Some),
            (true, false) => Err(Error::new(target, "the output already exists; --force replaces it")),
            (false, _) => Err(Error::new(target, "it exists and is not a model folder, so it is never replaced")),
        }
    }

    /// [`Journal::watch`] for this output.
    pub fn watch(&mut self, inputs: Arc<Watch>) {
        self.journal.watch(inputs);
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
        check_space(&self.journal.folder, bytes.saturating_add(SIDE_FILE_BYTES.min(bytes)), self.target())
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
        Shards::open(&self.build(), layout)
    }

    /// The shards and the caller's state as [`save_shards`](Self::save_shards) left them, or else new ones. A tensor
    /// that has been damaged since is no longer [complete](Shards::is_complete), whatever that state says.
    ///
    /// # Errors
    /// As [`shards`](Self::shards).
    pub fn resume_shards<T: DeserializeOwned + Default>(&self, layout: &Layout) -> Result<(Shards, T), Error> {
        if self.journal.resumption.is_some()
            && let Some((saved, state)) = self.journal.load::<(Saved, T)>(SHARDS_RECORD)?
        {
            let mut shards = Shards::open(&self.build(), layout)?;
            if shards.restore(&saved)? {
                return Ok((shards, state));
            }
        }
        Ok((self.shards(layout)?, T::default()))
    }

    /// Makes the tensors that are complete survive a kill or a power cut, together with the caller's `state`.
    ///
    /// # Errors
    /// If the file system fails.
    pub fn save_shards(&self, shards: &Shards, state: &impl Serialize) -> Result<(), Error> {
        self.journal.save(SHARDS_RECORD, &(shards.save()?, state))
    }

    /// The digest of each file added so far, under its final name and sorted by it.
    ///
    /// # Errors
    /// If one cannot be read.
    pub fn digests(&self) -> Result<Vec<FileDigest>, Error> {
        let names = self.built()?;
        let paths: Vec<_> = names.iter().map(|name| self.build().join(name)).collect();
        let mut digests = FileDigest::of_all(&paths)?;
        for (digest, name) in digests.iter_mut().zip(names) {
            let name = if Shards::is_unfinished(&name) { name.with_extension("") } else { name };
            digest.name = name.to_string_lossy().into();
        }
        digests.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(digests)
    }

    /// The paths of the files added so far, within the build.
    fn built(&self) -> Result<Vec<PathBuf>, Error> {
        let mut paths = paths_in(&self.build(), &|_| true)?;
        paths.retain(|path| !path.file_name().and_then(|name| name.to_str()).is_some_and(is_litter));
        Ok(paths)
    }

    /// Takes a small file out again, if it is there.
    ///
    /// # Errors
    /// If the file system fails.
    pub fn remove(&self, name: &str) -> Result<(), Error> {
        self.remove_built(|path| path.ends_with(name))
    }

    /// Finds out early whether a file of this name could be [written](Self::write).
    ///
    /// # Errors
    /// If that would replace a file of the user's.
    pub fn check_name(&self, name: &str) -> Result<(), Error> {
        self.occupant.as_ref().map_or(Ok(()), |occupant| occupant.check_may_replace(name))
    }

    /// Adds a small file. Its name may lead into a subfolder.
    ///
    /// # Errors
    /// If the name leads out of the build, another file of the user's has it, or the write fails.
    pub fn write(&self, name: &str, contents: &[u8]) -> Result<(), Error> {
        let shown = self.target().join(name);
        stays_inside(name)
            .ok_or_else(|| Error::new(self.target(), format!("{name:?} is not a file in this folder")))?;
        if let Err(refusal) = self.check_name(name)
            && !fs::read(&shown).is_ok_and(|theirs| theirs == contents)
        {
            return Err(refusal);
        }
        let path = self.build().join(name);
        fs::create_dir_all(path.with_file_name("")).at(&shown)?;
        fs::write(&path, contents).at(&shown)
    }

    /// Puts the folder in its place: the shards, their index, and the files from [`write`](Self::write). A manifest is
    /// the caller's to write, from [`digests`](Self::digests).
    ///
    /// # Errors
    /// If part of a tensor was never written, or the file system fails. The target is then as it was.
    pub fn commit(self, shards: Shards) -> Result<(), Error> {
        let build = self.build();
        shards.check_complete()?;
        if let Some(occupant) = self.find_occupant()? {
            occupant.check_none_would_mix_in(is_weight_file)?;
        }
        // After a power cut, the folder must not be there with holes in it.
        for name in self.built()? {
            let path = build.join(name);
            File::open(&path).and_then(|file| quantloom_files::flush(&file)).at(&path)?;
        }
        if self.target().exists() {
            Occupant::of(self.target())?.share_users_files(&build)?;
        }
        self.journal.clear()?;
        shards.finish()?;
        // Not every file system can flush a folder.
        _ = File::open(&build).and_then(|folder| quantloom_files::flush(&folder));
        if self.target().exists() { self.exchange() } else { fs::rename(&build, self.target()).at(self.target()) }
    }

    fn exchange(&self) -> Result<(), Error> {
        let (build, target) = (self.build(), self.target());
        let replaced = self.journal.folder.join(REPLACED);
        fs::rename(&build, &replaced).at(&build)?;
        if renameat_with(CWD, &replaced, CWD, target, RenameFlags::EXCHANGE).is_err() {
            // Network and FAT file systems cannot exchange. If this is cut short, `settle_replaced` undoes it.
            fs::rename(&replaced, &build).at(&build)?;
            fs::rename(target, &replaced).at(target)?;
            fs::rename(&build, target).at(target)?;
        }
        self.settle_replaced()
    }

    /// Finishes or undoes a replacement, whether this run began it or a killed one.
    fn settle_replaced(&self) -> Result<(), Error> {
        let replaced = self.journal.folder.join(REPLACED);
        if !replaced.exists() {
            return Ok(());
        }
        if !self.target().exists() {
            return fs::rename(&replaced, self.target()).at(self.target());
        }
        // The user may have saved a file in the last moment.
        Occupant::of(&replaced)?.share_users_files(self.target())?;
        // Half deleted, it would lack the manifest that tells its files from the user's.
        let discarded = self.journal.folder.join(DISCARDED);
        _ = fs::remove_dir_all(&discarded);
        fs::rename(&replaced, &discarded).at(&replaced)?;
        fs::remove_dir_all(&discarded).at(&discarded)
    }
}

fn is_model_folder(folder: &Path) -> bool {
    let has_weights =
        names_in(folder).is_ok_and(|names| names.iter().any(|name| name.to_str().is_some_and(is_weight_file)));
    has_weights && folder.join("config.json").is_file()
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.journal.precious = self.settle_replaced().is_err();
    }
}
