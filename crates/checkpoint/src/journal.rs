//! The hidden folder beside an output, in which a long job keeps what it needs to go on after a kill.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::files::{names_in, write_atomically};
use crate::{At, Error};

const RECORDS: &str = "journal";
const FINGERPRINT: &str = "fingerprint";
const EXTENSION: &str = "record";

/// The sole claim on one output, and the records of the work done toward it so far.
///
/// Dropping it removes the folder, unless that holds a record.
///
/// ```
/// use quantloom_checkpoint::{Journal, Resumption};
/// let parent = tempfile::tempdir()?;
/// let (output, always) = (parent.path().join("result"), std::time::Duration::ZERO);
/// let mut journal = Journal::claim(&output)?;
/// journal.resume("these inputs", always)?;
/// journal.save("steps", &7u32)?;
/// drop(journal);
///
/// let mut journal = Journal::claim(&output)?;
/// assert_eq!(journal.resume("these inputs", always)?, Resumption::Resumed);
/// assert_eq!(journal.load("steps")?, Some(7u32));
/// assert_eq!(journal.resume("other inputs", always)?, Resumption::Discarded);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Journal {
    pub(crate) target: PathBuf,
    pub(crate) folder: PathBuf,
    /// `None` until [`resume`](Self::resume) has said whose records these are.
    pub(crate) resumption: Option<Resumption>,
    /// Whether the folder holds something of the user's.
    pub(crate) precious: bool,
    interval: Duration,
    last_save: Mutex<Instant>,
    _lock: File,
}

/// What became of an earlier run's records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resumption {
    /// There were none.
    Fresh,
    /// They belong to the same job, and can be loaded.
    Resumed,
    /// They belonged to other inputs, and are gone.
    Discarded,
}

impl Journal {
    /// Claims `target`, a file or folder that need not exist, through its sibling `.NAME.partial`.
    ///
    /// # Errors
    /// If another run has claimed it, or the sibling cannot be made.
    pub fn claim(target: &Path) -> Result<Self, Error> {
        let resolved = target.canonicalize().or_else(|_| std::path::absolute(target)).at(target)?;
        let (Some(parent), Some(name)) = (resolved.parent(), resolved.file_name()) else {
            return Err(Error::new(target, "this cannot be an output"));
        };
        let folder = parent.join(OsString::from_iter([".".as_ref(), name, ".partial".as_ref()]));
        fs::create_dir_all(&folder).at(target)?;
        let lock = File::create(folder.join("lock")).at(&folder)?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            return Err(Error::new(target, "another run is writing this output"));
        }
        let (interval, last_save) = (Duration::MAX, Instant::now().into());
        Ok(Self { target: resolved, folder, resumption: None, precious: false, interval, last_save, _lock: lock })
    }

    /// Keeps the records if they were made under the same `fingerprint`, which must cover everything that shapes the
    /// result. From now on a save [is due](Self::is_due) every `interval`.
    ///
    /// # Errors
    /// If the file system fails.
    pub fn resume(&mut self, fingerprint: &str, interval: Duration) -> Result<Resumption, Error> {
        let path = self.path(FINGERPRINT);
        let resumption = match self.has_records() {
            true if fs::read(&path).is_ok_and(|found| found == fingerprint.as_bytes()) => Resumption::Resumed,
            true => Resumption::Discarded,
            false => Resumption::Fresh,
        };
        if resumption != Resumption::Resumed {
            self.reset()?;
            fs::write(&path, fingerprint).at(&path)?;
        }
        (self.resumption, self.interval) = (Some(resumption), interval);
        Ok(resumption)
    }

    /// A folder on the output's file system for nameless scratch files.
    pub fn scratch(&self) -> &Path {
        &self.folder
    }

    /// A place for a file that records refer to. It lasts as long as they do.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(RECORDS).join(name)
    }

    /// Whether an interval has passed since the last save.
    pub fn is_due(&self) -> bool {
        self.last_save.lock().is_ok_and(|last| last.elapsed() >= self.interval)
    }

    /// Whether anything has been saved, by this run or an earlier one.
    pub fn has_records(&self) -> bool {
        let is_record = |name: &OsString| Path::new(name).extension().is_some_and(|found| found == EXTENSION);
        names_in(&self.folder.join(RECORDS)).is_ok_and(|names| names.iter().any(is_record))
    }

    /// Replaces the record `name` in one step. Files that it refers to must be on disk before.
    ///
    /// # Errors
    /// If the file system fails. The earlier record then stands.
    pub fn save(&self, name: &str, record: &impl Serialize) -> Result<(), Error> {
        write_atomically(&self.path(name).with_extension(EXTENSION), |out| {
            ciborium::into_writer(record, out).map_err(|error| match error {
                ciborium::ser::Error::Io(error) => error,
                other => std::io::Error::other(other.to_string()),
            })
        })?;
        *self.last_save.lock().expect("nothing panics under this lock") = Instant::now();
        Ok(())
    }

    /// The record `name`, if there is one.
    ///
    /// # Errors
    /// If it cannot be read as a `T`.
    pub fn load<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        let path = self.path(name).with_extension(EXTENSION);
        let damaged = |error| format!("{error}; remove {} to start again", self.folder.display());
        let read = || ciborium::from_reader(BufReader::new(File::open(&path).at(&path)?)).map_err(damaged).at(&path);
        path.exists().then(read).transpose()
    }

    pub(crate) fn reset(&self) -> Result<(), Error> {
        self.clear()?;
        fs::create_dir(self.folder.join(RECORDS)).at(&self.folder)
    }

    /// Forgets all records, as a finished job does.
    ///
    /// # Errors
    /// If the file system fails.
    pub fn clear(&self) -> Result<(), Error> {
        // Without the fingerprint, what a kill leaves of the rest is never resumed.
        _ = fs::remove_file(self.path(FINGERPRINT));
        let records = self.folder.join(RECORDS);
        if records.exists() { fs::remove_dir_all(&records).at(&records) } else { Ok(()) }
    }
}

impl Drop for Journal {
    fn drop(&mut self) {
        // What cannot be cleaned now is cleaned by the next run on this target.
        if !self.precious && !self.has_records() {
            _ = fs::remove_dir_all(&self.folder);
        }
    }
}
