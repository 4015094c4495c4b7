use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};

use crate::flush::flush;
use crate::pool::Pooled;

/// A file of a fixed size that any thread can read and write at any offset.
#[derive(Debug)]
pub struct Handle {
    path: PathBuf,
    bytes: u64,
    contents: Contents,
}

#[derive(Debug)]
enum Contents {
    Named(Pooled),
    Nameless(Arc<File>),
    InMemory(RwLock<Vec<u8>>),
}

impl Handle {
    /// Opens a file for reading.
    ///
    /// # Errors
    /// If it cannot be opened.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = Pooled::new(std::path::absolute(path)?, false);
        let bytes = file.file()?.metadata()?.len();
        Ok(Self { path: path.to_owned(), bytes, contents: Contents::Named(file) })
    }

    /// Opens a file for writing too, and gives it a size of `bytes`. If it exists, it keeps its contents.
    ///
    /// # Errors
    /// If it cannot be made.
    pub fn create(path: &Path, bytes: u64) -> io::Result<Self> {
        File::options().write(true).create(true).truncate(false).open(path)?.set_len(bytes)?;
        let file = Pooled::new(std::path::absolute(path)?, true);
        Ok(Self { path: path.to_owned(), bytes, contents: Contents::Named(file) })
    }

    /// A file of zeros that nothing outlives: in memory, or else without a name in `folder`. `name` stands for it in
    /// messages.
    ///
    /// # Errors
    /// If it cannot be made.
    pub fn scratch(name: &Path, bytes: u64, folder: Option<&Path>) -> io::Result<Self> {
        let contents = match folder {
            Some(folder) => {
                let file = tempfile::tempfile_in(folder)?;
                file.set_len(bytes)?;
                Contents::Nameless(file.into())
            }
            None => Contents::InMemory(vec![0; bytes as usize].into()),
        };
        Ok(Self { path: name.to_owned(), bytes, contents })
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
        match &self.contents {
            Contents::Named(pooled) => pooled.file()?.read_exact_at(out, offset),
            Contents::Nameless(file) => file.read_exact_at(out, offset),
            Contents::InMemory(memory) => {
                let stretch = self.stretch(offset, out.len())?;
                out.copy_from_slice(&memory.read().expect("nothing panics under this lock")[stretch]);
                Ok(())
            }
        }
    }

    /// Writes `bytes` from `offset` on.
    ///
    /// # Errors
    /// If the file was opened only for reading, or the system fails.
    pub fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        match &self.contents {
            Contents::Named(pooled) => pooled.file()?.write_all_at(bytes, offset),
            Contents::Nameless(file) => file.write_all_at(bytes, offset),
            Contents::InMemory(memory) => {
                let stretch = self.stretch(offset, bytes.len())?;
                memory.write().expect("nothing panics under this lock")[stretch].copy_from_slice(bytes);
                Ok(())
            }
        }
    }

    fn stretch(&self, offset: u64, length: usize) -> io::Result<std::ops::Range<usize>> {
        let fits = offset.saturating_add(length as u64) <= self.bytes;
        fits.then(|| offset as usize..offset as usize + length).ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }

    /// See [`flush`]. A scratch file has nothing to survive.
    ///
    /// # Errors
    /// If the file system fails.
    pub fn flush(&self) -> io::Result<()> {
        if let Contents::Named(pooled) = &self.contents { flush(&*pooled.file()?) } else { Ok(()) }
    }
}
