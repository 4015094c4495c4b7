use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::flush::flush;
use crate::pool::Pooled;

/// A file of a fixed size that any thread can read and write at any offset.
#[derive(Debug)]
pub struct Handle {
    path: PathBuf,
    bytes: u64,
    file: Pooled,
}

impl Handle {
    /// Opens a file for reading.
    ///
    /// # Errors
    /// If it cannot be opened.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = Pooled::new(std::path::absolute(path)?, false);
        let bytes = file.file()?.metadata()?.len();
        Ok(Self { path: path.to_owned(), bytes, file })
    }

    /// Opens a file for writing too, and gives it a size of `bytes`. If it exists, it keeps its contents.
    ///
    /// # Errors
    /// If it cannot be made.
    pub fn create(path: &Path, bytes: u64) -> io::Result<Self> {
        File::options().write(true).create(true).truncate(false).open(path)?.set_len(bytes)?;
        Ok(Self { path: path.to_owned(), bytes, file: Pooled::new(std::path::absolute(path)?, true) })
    }

    /// The path as it was given.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The size when it was opened.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Fills `out` from `offset` on.
    ///
    /// # Errors
    /// If the file ends before, or the system fails.
    pub fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.file()?.read_exact_at(out, offset)
    }

    /// Writes `bytes` from `offset` on.
    ///
    /// # Errors
    /// If the file was opened only for reading, or the system fails.
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.file.file()?.write_all_at(bytes, offset)
    }

    /// See [`flush`].
    ///
    /// # Errors
    /// If the file system fails.
    pub fn flush(&self) -> io::Result<()> {
        flush(&*self.file.file()?)
    }
}
