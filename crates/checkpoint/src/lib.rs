#![doc = include_str!("../README.md")]

pub mod audit;
mod digest;
pub mod files;
mod fp8;
mod journal;
mod layout;
mod packed;
mod reader;
mod shards;
mod staging;

use std::path::{Path, PathBuf};

pub use digest::{FileDigest, sha256, stamp};
pub use fp8::BlockScales;
pub use journal::{Journal, Resumption};
pub use layout::{INDEX_FILE, Layout, Spec};
pub use reader::{Entry, Reader};
pub use safetensors::Dtype;
pub use shards::Shards;
pub use staging::Staging;

/// Why a file or folder could not be read or written.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct Error {
    /// The file or folder at fault.
    pub path: PathBuf,
    /// What is wrong with it, with the tensor or field where there is one.
    pub cause: String,
}

impl Error {
    /// An error about `path`.
    pub fn new(path: &Path, cause: impl ToString) -> Self {
        Self { path: path.to_owned(), cause: cause.to_string() }
    }
}

/// Names the file in an error that does not.
trait At<T> {
    fn at(self, path: &Path) -> Result<T, Error>;
}

impl<T, E: ToString> At<T> for Result<T, E> {
    fn at(self, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::new(path, cause))
    }
}
