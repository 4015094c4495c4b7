//! Finds out whether a job's inputs have changed. An input has changed when its content has.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use quantloom_files::Handle;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use crate::{At, Error, FileDigest};

/// The files that a job reads.
///
/// A file whose size and times are as they were is not read again. Once they differ, its content decides, if
/// [`checksum`](Self::checksum) or [`digest`](Self::digest) has read it. If not, its time of modification does.
#[derive(Debug)]
pub struct Watch {
    files: Vec<(PathBuf, Mutex<Known>)>,
}

/// What is known of one file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Known {
    stamp: Stamp,
    content: Option<Content>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Stamp {
    bytes: u64,
    modified: [i64; 2],
    /// This cannot be set back, but `chmod`, a link or an attribute moves it too.
    changed: [i64; 2],
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Content {
    Checksum(u128),
    Sha256(String),
}

/// A text that changes whenever one of these files is written to or replaced, at the cost of no read. It also changes
/// with their permissions, where a [`Watch`] goes by content.
///
/// # Errors
/// If one is missing.
pub fn stamp(paths: &[impl AsRef<Path>]) -> Result<String, Error> {
    let watch = Watch::begin(paths)?;
    Ok(format!("{:?}", watch.known()))
}

impl Stamp {
    fn of(path: &Path) -> Result<Self, Error> {
        let file = path.metadata().at(path)?;
        let modified = [file.mtime(), file.mtime_nsec()];
        Ok(Self { bytes: file.len(), modified, changed: [file.ctime(), file.ctime_nsec()] })
    }

    fn shows_no_write_since(self, earlier: Self) -> bool {
        self.bytes == earlier.bytes && self.modified == earlier.modified
    }
}

impl Content {
    /// Pieces are hashed side by side, so this runs as fast as the file can be read.
    fn checksum(path: &Path) -> Result<Self, Error> {
        const PIECE: u64 = 256 << 10;
        let file = Handle::open(path).at(path)?;
        let hash_piece = |buffer: &mut Vec<u8>, piece: u64| {
            buffer.resize(PIECE.min(file.bytes() - piece * PIECE) as usize, 0);
            file.read_at(buffer, piece * PIECE).at(path)?;
            Ok(XxHash3_128::oneshot_with_seed(piece, buffer))
        };
        let pieces = (0..file.bytes().div_ceil(PIECE)).into_par_iter().map_init(Vec::new, hash_piece);
        pieces.try_reduce(|| 0, |a, b| Ok(a.wrapping_add(b))).map(Self::Checksum)
    }

    fn sha256(path: &Path, is_wanted: &dyn Fn() -> bool) -> Result<Self, Error> {
        let file = WhileWanted { file: File::open(path).at(path)?, is_wanted };
        Ok(Self::Sha256(FileDigest::of_stream("", file).at(path)?.sha256))
    }

    fn is_still_in(&self, path: &Path) -> Result<bool, Error> {
        let now = match self {
            Self::Checksum(_) => Self::checksum(path)?,
            Self::Sha256(_) => Self::sha256(path, &|| true)?,
        };
        Ok(now == *self)
    }
}

/// A file that stops being readable when nobody waits for its hash any more.
struct WhileWanted<'a> {
    file: File,
    is_wanted: &'a dyn Fn() -> bool,
}

impl Read for WhileWanted<'_> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        (self.is_wanted)().ok_or_else(|| io::Error::other("its hash is no longer wanted"))?;
        self.file.read(out)
    }
}

impl Known {
    /// What is known of the file as it is now, if it has the content that it had.
    fn confirmed(&self, path: &Path) -> Result<Option<Self>, Error> {
        let stamp = Stamp::of(path)?;
        let same = match &self.content {
            _ if stamp == self.stamp => true,
            Some(content) => stamp.bytes == self.stamp.bytes && content.is_still_in(path)?,
            None => false,
        };
        Ok(same.then(|| Self { stamp, content: self.content.clone() }))
    }
}

fn locked(known: &Mutex<Known>) -> MutexGuard<'_, Known> {
    known.lock().expect("nothing panics under this lock")
}

fn changed(path: &Path) -> Error {
    Error::new(path, "it changed while it was in use")
}

impl Watch {
    /// Notes the size and times of each file. Pipes are left out.
    ///
    /// # Errors
    /// If one is missing.
    pub fn begin(paths: &[impl AsRef<Path>]) -> Result<Self, Error> {
        let mut files = Vec::new();
        for path in paths.iter().map(AsRef::as_ref) {
            let stamp = Stamp::of(path)?;
            if path.is_file() {
                files.push((path.to_owned(), Mutex::new(Known { stamp, content: None })));
            }
        }
        Ok(Self { files })
    }

    /// The size of all files.
    pub fn bytes(&self) -> u64 {
        self.files.iter().map(|(_, known)| locked(known).stamp.bytes).sum()
    }

    /// Reads each file for a quick checksum.
    ///
    /// # Errors
    /// If one cannot be read, or is written to meanwhile.
    pub fn checksum(&self) -> Result<(), Error> {
        self.learn(|_| true, Content::checksum)
    }

    /// Reads each file for its SHA-256, unless that is known, and returns the digests by path.
    ///
    /// # Errors
    /// As [`checksum`](Self::checksum), and as soon as `is_wanted` says no.
    pub fn digest(&self, is_wanted: &(dyn Fn() -> bool + Sync)) -> Result<Vec<(&Path, FileDigest)>, Error> {
        self.learn(|content| matches!(content, Content::Sha256(_)), |path| Content::sha256(path, is_wanted))?;
        let mut digests = Vec::new();
        for ((path, _), Known { stamp, content }) in self.files.iter().zip(self.known()) {
            let Some(Content::Sha256(sha256)) = content else { unreachable!("a SHA-256 is never given up") };
            digests.push((path.as_path(), FileDigest::new(path, stamp.bytes, sha256)));
        }
        Ok(digests)
    }

    /// Reads each file unless what is known of its content `serves`.
    fn learn(
        &self,
        serves: fn(&Content) -> bool,
        read: impl Fn(&Path) -> Result<Content, Error> + Sync,
    ) -> Result<(), Error> {
        self.check()?;
        self.files.par_iter().with_max_len(1).try_for_each(|(path, known)| {
            let before = locked(known).clone();
            if before.content.as_ref().is_some_and(serves) {
                return Ok(());
            }
            let content = read(path)?;
            Stamp::of(path)?.shows_no_write_since(before.stamp).ok_or_else(|| changed(path))?;
            let mut known = locked(known);
            // Another thread may have been quicker.
            if !known.content.as_ref().is_some_and(serves) {
                known.content = Some(content);
            }
            Ok(())
        })
    }

    /// Checks that every file has the content that it had.
    ///
    /// # Errors
    /// With the first that has not.
    pub fn check(&self) -> Result<(), Error> {
        for (path, known) in &self.files {
            let before = locked(known).clone();
            if before.content.is_some() {
                locked(known).stamp = before.confirmed(path)?.ok_or_else(|| changed(path))?.stamp;
            } else if !Stamp::of(path)?.shows_no_write_since(before.stamp) {
                return Err(changed(path));
            }
        }
        Ok(())
    }

    pub(crate) fn known(&self) -> Vec<Known> {
        self.files.iter().map(|(_, known)| locked(known).clone()).collect()
    }

    /// Whether these are the files of an earlier run. If so, what that run learned of them need not be learned again.
    pub(crate) fn adopt(&self, earlier: &[Known]) -> Result<bool, Error> {
        if earlier.len() != self.files.len() {
            return Ok(false);
        }
        let files = self.files.par_iter().zip(earlier);
        let confirmed = files.map(|((path, _), earlier)| earlier.confirmed(path));
        let Some(confirmed) = confirmed.collect::<Result<Option<Vec<_>>, _>>()? else { return Ok(false) };
        for ((_, known), confirmed) in self.files.iter().zip(confirmed) {
            let mut known = locked(known);
            known.stamp = confirmed.stamp;
            if !matches!(known.content, Some(Content::Sha256(_))) && confirmed.content.is_some() {
                known.content = confirmed.content;
            }
        }
        Ok(true)
    }
}
