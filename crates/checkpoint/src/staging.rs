//! All-or-nothing output: a folder is built in a hidden sibling and takes its place in one step.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::files::{is_weight_file, names_in};
use crate::{At, Error, Layout, Shards, is_model_file};

/// Room for the tokenizer and the other small files.
const SIDE_FILE_BYTES: u64 = 32 << 20;
const BUILD: &str = "build";
/// Holds the model being replaced, from the exchange until the user's other files are out of it.
const REPLACED: &str = "replaced";

/// A model folder under construction. Dropping it uncommitted removes every trace.
#[derive(Debug)]
pub struct Staging {
    target: PathBuf,
    work: PathBuf,
    replace: bool,
    _lock: File,
}

impl Staging {
    /// Claims `target`, which must be absent or an empty folder unless `replace` is set.
    ///
    /// Replacing removes only what [`is_model_file`] names, and what the new build holds under the same name.
    ///
    /// # Errors
    /// If another run has claimed `target`, or it exists and may not be replaced: `replace` is not set, it is not a
    /// model folder, or it holds the working directory or one of `protected`.
    pub fn begin(target: &Path, replace: bool, protected: &[&Path]) -> Result<Self, Error> {
        let staging = Self::claim(target, replace)?;
        let cwd = std::env::current_dir().unwrap_or_default();
        for path in protected.iter().copied().chain([cwd.as_path()]).filter(|_| staging.target.exists()) {
            let folder = path.parent().and_then(|parent| parent.canonicalize().ok());
            if path.canonicalize().ok().into_iter().chain(folder).any(|real| real.starts_with(&staging.target)) {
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
        for name in names_in(&staging.target)?.iter().filter_map(|name| name.to_str()) {
            if is_model_file(name) && !is_weight_file(name) {
                staging.write(name, &fs::read(staging.target.join(name)).at(&target.join(name))?)?;
            }
        }
        Ok(staging)
    }

    fn claim(target: &Path, replace: bool) -> Result<Self, Error> {
        let resolved = target.canonicalize().or_else(|_| std::path::absolute(target)).at(target)?;
        let (Some(parent), Some(name)) = (resolved.parent(), resolved.file_name()) else {
            return Err(Error::new(target, "this cannot be an output folder"));
        };
        let work = parent.join(OsString::from_iter([".".as_ref(), name, ".partial".as_ref()]));
        fs::create_dir_all(&work).at(target)?;
        let lock = File::create(work.join("lock")).at(&work)?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            return Err(Error::new(target, "another run is writing this output"));
        }
        let (build, staging) = (work.join(BUILD), Self { target: resolved, work, replace, _lock: lock });
        staging.settle_replaced()?;
        if build.exists() {
            fs::remove_dir_all(&build).at(&build)?;
        }
        fs::create_dir(&build).at(&build)?;
        Ok(staging)
    }

    /// Whether a model that may be replaced is in the way.
    fn is_occupied(&self) -> Result<bool, Error> {
        let names = if self.target.is_dir() { names_in(&self.target)? } else { Vec::new() };
        if self.target.symlink_metadata().is_err() || (self.target.is_dir() && names.is_empty()) {
            return Ok(false);
        }
        let is_model = self.target.join("config.json").is_file()
            && names.iter().any(|name| name.to_str().is_some_and(is_weight_file));
        match (is_model, self.replace) {
            (true, true) => Ok(true),
            (true, false) => Err(Error::new(&self.target, "the output already exists; --force replaces it")),
            (false, _) => Err(Error::new(&self.target, "it exists and is not a model folder, so it is never replaced")),
        }
    }

    /// A folder on the output's file system for scratch files, removed with the staging area.
    pub fn scratch(&self) -> &Path {
        &self.work
    }

    /// Checks that the output's file system has room for `bytes` and the small files.
    ///
    /// # Errors
    /// With the amounts needed and free.
    pub fn check_space(&self, bytes: u64) -> Result<(), Error> {
        let (needed, free) =
            (bytes.saturating_add(SIDE_FILE_BYTES.min(bytes)), fs4::available_space(&self.work).at(&self.work)?);
        if needed > free {
            return Err(Error::new(
                &self.target,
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
        self.check_space(layout.file_bytes())?;
        Shards::create(&self.work.join(BUILD), layout)
    }

    /// Adds a small file.
    ///
    /// # Errors
    /// If the write fails.
    pub fn write(&self, name: &str, contents: &[u8]) -> Result<(), Error> {
        fs::write(self.work.join(BUILD).join(name), contents).at(&self.target.join(name))
    }

    /// Puts the finished folder in its place.
    ///
    /// # Errors
    /// If part of a tensor was never written, or the file system fails. The target is then as it was.
    pub fn commit(self, shards: Shards) -> Result<(), Error> {
        let (build, replaced) = (self.work.join(BUILD), self.work.join(REPLACED));
        shards.finish(&build)?;
        if !self.is_occupied()? {
            return fs::rename(&build, &self.target).at(&self.target);
        }
        // The old model is about to go, so the new one must survive a power cut.
        for path in names_in(&build)?.iter().map(|name| build.join(name)) {
            File::open(&path).and_then(|file| file.sync_all()).at(&path)?;
        }
        fs::rename(&build, &replaced).at(&build)?;
        if renameat_with(CWD, &replaced, CWD, &self.target, RenameFlags::EXCHANGE).is_err() {
            // Network and FAT file systems cannot exchange. If this is cut short, `settle_replaced` undoes it.
            fs::rename(&replaced, &build).at(&build)?;
            fs::rename(&self.target, &replaced).and_then(|()| fs::rename(&build, &self.target)).at(&self.target)?;
        }
        self.settle_replaced()
    }

    /// Finishes or undoes a replacement, whether this run began it or a killed one.
    fn settle_replaced(&self) -> Result<(), Error> {
        let replaced = self.work.join(REPLACED);
        if !replaced.exists() {
            return Ok(());
        }
        if !self.target.exists() {
            return fs::rename(&replaced, &self.target).at(&self.target);
        }
        for name in names_in(&replaced)?.iter().filter(|name| !name.to_str().is_some_and(is_model_file)) {
            if self.target.join(name).symlink_metadata().is_err() {
                fs::rename(replaced.join(name), self.target.join(name)).at(&replaced.join(name))?;
            }
        }
        fs::remove_dir_all(&replaced).at(&replaced)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // What cannot be cleaned now is cleaned by the next run on this target.
        if self.settle_replaced().is_ok() {
            _ = fs::remove_dir_all(&self.work);
        }
    }
}
