#![doc = include_str!("../README.md")]

mod file;
mod header;
mod kind;
mod shards;
mod value;
mod writer;

use std::path::{Path, PathBuf};

pub use file::{Gguf, is_gguf};
pub use header::{Header, Tensor};
pub use kind::Kind;
pub use shards::set_name;
pub use value::{Metadata, PackedArray, Value};
pub use writer::Writer;

/// Why a GGUF could not be read.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
#[non_exhaustive]
pub struct Error {
    /// The file or folder at fault.
    pub path: PathBuf,
    /// What is wrong with it, with the tensor or key where there is one.
    pub cause: String,
    /// What the system reported, if the cause is that it could not open, read or write.
    pub io_kind: Option<std::io::ErrorKind>,
}

impl Error {
    fn new(path: &Path, cause: impl ToString) -> Self {
        Self { path: path.to_owned(), cause: cause.to_string(), io_kind: None }
    }

    fn io(path: &Path, error: &std::io::Error) -> Self {
        Self { io_kind: Some(error.kind()), ..Self::new(path, error) }
    }
}
