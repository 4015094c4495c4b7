#![doc = include_str!("../README.md")]

pub mod audit;
mod block_scales;
mod digest;
pub mod files;
mod folder;
mod fp8;
mod journal;
mod layout;
mod occupant;
mod packed;
mod reader;
mod record;
mod shards;
mod staging;
mod watch;

use std::any::Any;
use std::path::{Path, PathBuf};

pub use block_scales::BlockScales;
pub use digest::{FileDigest, sha256};
pub use journal::{Journal, Resumption};
pub use layout::{INDEX_FILE, Layout, Spec};
pub use reader::{Entry, Reader};
pub use safetensors::Dtype;
pub use shards::Shards;
pub use staging::Staging;
pub use watch::{Watch, stamp};

/// Why a file or folder could not be read or written.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
#[non_exhaustive]
pub struct Error {
    /// The file or folder at fault.
    pub path: PathBuf,
    /// What is wrong with it, with the tensor or field where there is one.
    pub cause: String,
    /// What the system reported, if the cause is that it could not open, read or write.
    pub io_kind: Option<std::io::ErrorKind>,
}

impl Error {
    /// An error about `path`.
    pub fn new(path: &Path, cause: impl ToString) -> Self {
        Self { path: path.to_owned(), cause: cause.to_string(), io_kind: None }
    }

    /// An error about `path` from the system.
    pub fn io(path: &Path, error: &std::io::Error) -> Self {
        Self { io_kind: Some(error.kind()), ..Self::new(path, error) }
    }
}

/// Names the file in an error that does not.
trait At<T> {
    fn at(self, path: &Path) -> Result<T, Error>;
}

impl<T, E: ToString + Any> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| match (&cause as &dyn Any).downcast_ref() {
            Some(error) => Error::io(path, error),
            None => Error::new(path, cause),
        })
    }
}
