//! One repository's folder in `huggingface_hub`'s cache.
//!
//! `blobs/HASH` holds contents, `snapshots/COMMIT/PATH` links to them, `refs/REVISION` holds a commit, and
//! `trees/COMMIT.json` its listing.

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::io::{self, Seek};
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};

use quantloom_checkpoint::files::{read_json, read_text, write_atomically};
use serde::{Deserialize, Serialize};

use crate::error::{At, Error, Result};
use crate::event::{Event, Listener, TICK, pause};
use crate::listing::{Listing, RemoteFile, is_hash};
use crate::transfer::Transfer;
use crate::{Repository, Settings};

const TREE_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Tree {
    format_version: u32,
    files: BTreeMap<String, RemoteFile>,
}

pub(crate) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
    symlinks: bool,
}

impl Cache {
    pub fn of(repository: &Repository, settings: &Settings) -> Self {
        let name = format!("models--{}", repository.id().replace('/', "--"));
        let locks = settings.cache.join(".locks").join(&name);
        Self { folder: settings.cache.join(name), locks, symlinks: settings.symlinks }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    /// The commit that `revision` named when it was last fetched.
    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_hash(revision) {
            return Some(revision.to_lowercase());
        }
        let commit = read_text(&self.folder.join("refs").join(revision)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_hash(commit))
    }

    pub fn save_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        write(&self.folder.join("refs").join(revision), |out| out.write_all(commit.as_bytes()))
    }

    fn tree_path(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(format!("{commit}.json"))
    }

    pub fn listing(&self, commit: &str) -> Option<Listing> {
        let tree =
            read_json::<Tree>(&self.tree_path(commit)).ok().filter(|tree| tree.format_version == TREE_VERSION)?;
        Listing::new(commit, tree.files).ok()
    }

    pub fn save_listing(&self, listing: &Listing) -> Result<()> {
        if self.listing(&listing.commit).as_ref() == Some(listing) {
            return Ok(());
        }
        let tree = Tree { format_version: TREE_VERSION, files: listing.files.clone() };
        write(&self.tree_path(&listing.commit), |out| Ok(serde_json::to_writer(out, &tree)?))
    }

    /// The paths of the files that a snapshot holds.
    pub fn paths(&self, commit: &str) -> Vec<String> {
        let snapshot = self.snapshot(commit);
        let mut paths = Vec::new();
        let mut folders = vec![snapshot.clone()];
        while let Some(folder) = folders.pop() {
            for entry in folder.read_dir().into_iter().flatten().flatten() {
                let path = entry.path();
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(path);
                } else if path.is_file() {
                    paths.extend(path.strip_prefix(&snapshot).ok().and_then(Path::to_str).map(String::from));
                }
            }
        }
        paths
    }

    /// Whether the repository is known not to hold this file.
    pub fn is_known_absent(&self, commit: &str, path: &str) -> bool {
        self.folder.join(".no_exist").join(commit).join(path).exists()
    }

    /// Makes sure that the snapshot of `commit` holds the transfer's file.
    pub fn store(&self, commit: &str, transfer: &Transfer) -> Result<()> {
        let Transfer { path, file, listener, .. } = *transfer;
        let entry = self.snapshot(commit).join(path);
        if holds(&entry, file, listener)? {
            return Ok(());
        }
        let _lock = self.lock(transfer)?;
        if holds(&entry, file, listener)? {
            return Ok(());
        }
        let blob = self.folder.join("blobs").join(file.hash());
        let is_new = !holds(&blob, file, listener)?;
        if is_new {
            download(transfer, &blob)?;
        }
        create_parent(&entry)?;
        remove_if_present(&entry)?;
        let up_to_folder = "../".repeat(path.split('/').count() + 1);
        let is_linked = self.symlinks && symlink(format!("{up_to_folder}blobs/{}", file.hash()), &entry).is_ok();
        if is_linked || holds(&entry, file, listener)? {
            Ok(())
        } else if is_new {
            fs::rename(&blob, &entry).at(&entry)
        } else {
            // Other snapshots may link to an older blob, so it has to stay.
            write(&entry, |out| io::copy(&mut File::open(&blob)?, out).map(drop))
        }
    }

    /// Takes the lock that `huggingface_hub` takes. It only saves downloading twice, so a share may lack locks.
    fn lock(&self, transfer: &Transfer) -> Result<Option<File>> {
        let path = self.locks.join(format!("{}.lock", transfer.file.hash()));
        let Ok(lock) = create_parent(&path).and_then(|()| open(&path)) else { return Ok(None) };
        let is_taken = || matches!(lock.try_lock(), Err(TryLockError::WouldBlock));
        if is_taken() {
            Event::Queued(transfer.path).tell(transfer.listener)?;
            while is_taken() {
                pause(TICK, transfer.listener)?;
            }
        }
        Ok(Some(lock))
    }
}

/// Whether `path` is a whole copy of `file`. A large file was hashed when it arrived, and is judged by its size.
///
/// # Errors
/// If a small file has other contents. People edit configs in the cache, and downloading again would undo that.
pub(crate) fn holds(path: &Path, file: &RemoteFile, listener: Listener) -> Result<bool> {
    let Ok(size) = path.metadata().map(|found| found.len()) else { return Ok(false) };
    if file.sha256.is_some() || size == 0 {
        return Ok(size == file.size);
    }
    if file.matches(File::open(path).at(path)?, listener)? {
        return Ok(true);
    }
    let real = path.canonicalize().at(path)?;
    Err(Error::bad_input(format!(
        "{} differs from the hub's file; delete it to download it again, or name the snapshot's folder to use it as it is",
        real.display()
    )))
}

/// Downloads beside `blob`, and renames the file once its hash is right.
fn download(transfer: &Transfer, blob: &Path) -> Result<()> {
    let partial = blob.with_extension("partial");
    create_parent(blob)?;
    loop {
        let mut out = open(&partial)?;
        let saved = out.metadata().at(&partial)?.len();
        if saved <= transfer.file.size {
            // Two runs without a lock write the same bytes at the same offsets.
            transfer.run(saved, &mut |bytes, offset| out.write_all_at(bytes, offset).at(&partial))?;
            out.rewind().at(&partial)?;
            if transfer.file.matches(&out, transfer.listener)? {
                return finish(&out, &partial, blob);
            }
        }
        remove_if_present(&partial)?;
        // What an earlier run saved may be at fault, so one try starts from nothing.
        if saved == 0 {
            return Err(transfer.file.damaged());
        }
    }
}

fn finish(out: &File, partial: &Path, blob: &Path) -> Result<()> {
    quantloom_files::flush(out).at(partial)?;
    match fs::rename(partial, blob) {
        // A run without a lock came first.
        Err(error) if error.kind() == io::ErrorKind::NotFound && blob.exists() => Ok(()),
        renamed => renamed.at(blob),
    }
}

fn open(path: &Path) -> Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path).at(path)
}

fn create_parent(path: &Path) -> Result<()> {
    let parent = path.with_file_name("");
    fs::create_dir_all(&parent).at(&parent)
}

fn remove_if_present(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed.at(path),
    }
}

fn write(path: &Path, contents: impl FnOnce(&mut dyn io::Write) -> io::Result<()>) -> Result<()> {
    create_parent(path)?;
    Ok(write_atomically(path, contents)?)
}
