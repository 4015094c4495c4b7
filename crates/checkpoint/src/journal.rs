//! The hidden folder beside an output, in which a long job keeps what it needs to go on after a kill.

use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::files::names_in;
use crate::watch::Known;
use crate::{At, Error, Watch, record};

const RECORDS: &str = "journal";
/// What was known of the inputs at the last save. It is no record of work, and alone keeps no folder alive.
const INPUTS: &str = "inputs";
const EXTENSION: &str = "record";

/// The sole claim on one output, and the records of the work done toward it so far.
///
/// Every record has a checksum, and a damaged one counts as missing. Dropping the journal removes the folder, unless that holds a record.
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
    fingerprint: String,
    inputs: Vec<Arc<Watch>>,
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
    /// They belonged to other inputs or were damaged, and are gone.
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
        Ok(Self {
            target: resolved,
            folder,
            resumption: None,
            precious: false,
            fingerprint: String::new(),
            inputs: Vec::new(),
            interval: Duration::MAX,
            last_save: Instant::now().into(),
            _lock: lock,
        })
    }

    /// Ties the records to the content of these files too. Call it before [`resume`](Self::resume). No work is saved once
    /// one of them has changed.
    pub fn watch(&mut self, inputs: Arc<Watch>) {
        self.inputs.push(inputs);
    }

    /// Keeps the records if they were made from the same watched files and under the same `fingerprint`, which must
    /// cover everything else that shapes the result. From now on a save [is due](Self::is_due) every `interval`.
    ///
    /// # Errors
    /// If the file system fails.
    pub fn resume(&mut self, fingerprint: &str, interval: Duration) -> Result<Resumption, Error> {
        fingerprint.clone_into(&mut self.fingerprint);
        self.interval = interval;
        let resumption = match self.has_records() {
            true if self.has_same_inputs()? => Resumption::Resumed,
            true => Resumption::Discarded,
            false => Resumption::Fresh,
        };
        if resumption != Resumption::Resumed {
            self.reset()?;
        }
        self.resumption = Some(resumption);
        Ok(resumption)
    }

    fn has_same_inputs(&self) -> Result<bool, Error> {
        let earlier: Option<Vec<Vec<Known>>> = record::read(&self.path(INPUTS), &self.fingerprint);
        let Some(earlier) = earlier.filter(|earlier| earlier.len() == self.inputs.len()) else { return Ok(false) };
        for (inputs, earlier) in self.inputs.iter().zip(&earlier) {
            if !inputs.adopt(earlier)? {
                return Ok(false);
            }
        }
        Ok(true)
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
    /// If a watched file has changed, or the file system fails. The earlier record then stands.
    pub fn save(&self, name: &str, record: &impl Serialize) -> Result<(), Error> {
        self.inputs.iter().try_for_each(|inputs| inputs.check())?;
        let known: Vec<Vec<Known>> = self.inputs.iter().map(|inputs| inputs.known()).collect();
        record::write(&self.path(INPUTS), &self.fingerprint, &known)?;
        record::write(&self.path(name).with_extension(EXTENSION), &self.fingerprint, record)?;
        *self.last_save.lock().expect("nothing panics under this lock") = Instant::now();
        Ok(())
    }

    /// The record `name`, if there is one, it is intact and it is a `T`.
    ///
    /// # Errors
    /// None at present: what cannot be read is work to do again.
    pub fn load<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>, Error> {
        Ok(record::read(&self.path(name).with_extension(EXTENSION), &self.fingerprint))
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
        // Without this file, what a kill leaves of the rest is never resumed.
        _ = fs::remove_file(self.path(INPUTS));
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
