//! Safetensors directories: streamed reads, shards planned ahead so that workers write at known offsets, and output
//! that appears whole or not at all.
//!
//! ```
//! use quantloom_checkpoint::{Dtype, Layout, Reader, Spec, Staging};
//! let parent = tempfile::tempdir()?;
//! let target = parent.path().join("model");
//! let layout = Layout::new(vec![Spec::new("w", Dtype::F32, &[2, 2])], Layout::SHARD_BYTES);
//! let staging = Staging::begin(&target, false, &[])?;
//! let shards = staging.shards(&layout)?;
//! shards.write("w", 2, &[3.0f32, 4.0])?;
//! shards.write("w", 0, &[1.0f32, 2.0])?;
//! staging.commit(shards)?;
//!
//! let mut values = [0.0; 4];
//! Reader::open(&target)?.read_f32("w", 0, &mut values)?;
//! assert_eq!(values, [1.0, 2.0, 3.0, 4.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
mod audit;
mod digest;
mod files;
mod fp8;
mod journal;
mod layout;
mod reader;
mod shards;
mod staging;

use std::path::{Path, PathBuf};

pub use audit::{MANIFEST_FILE, check_files, check_index, compare_files, listed_files};
pub use digest::{FileDigest, sha256, stamp};
pub use files::{
    SIDE_FILES, check_replaceable, is_model_file, parse_json, read_json, read_small, read_text, write_atomically,
};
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
