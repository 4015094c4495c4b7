//! Opens a GGUF file or shard set, validates it once, and decodes any range of rows. Also writes GGUF files.
//!
//! Reads are positioned, never mapped, so a file of any size costs only the rows asked for, from any thread.
//!
//! ```
//! use quantloom_gguf::{Gguf, Kind, Metadata, Value, Writer};
//! let dir = tempfile::tempdir()?;
//! let path = dir.path().join("tiny.gguf");
//! let metadata = Metadata::from([("general.name".to_owned(), Value::from("tiny"))]);
//! let table = [("w".to_owned(), vec![2, 2], Kind::F32)];
//! let mut writer = Writer::new(std::fs::File::create(&path)?, &metadata, &table)?;
//! writer.write_f32(&[1.0, 2.0, 3.0, 4.0])?;
//! writer.finish()?;
//!
//! let gguf = Gguf::open(&path)?;
//! let mut second_row = [0.0; 2];
//! gguf.read_rows("w", 1..2, &mut second_row)?;
//! assert_eq!(second_row, [3.0, 4.0]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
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
pub use value::{Metadata, Value};
pub use writer::Writer;

/// Why a GGUF could not be read.
#[derive(Debug, thiserror::Error)]
#[error("{}: {cause}", path.display())]
pub struct Error {
    /// The file or folder at fault.
    pub path: PathBuf,
    /// What is wrong with it, with the tensor or key where there is one.
    pub cause: String,
}

impl Error {
    fn new(path: &Path, cause: impl ToString) -> Self {
        Self { path: path.to_owned(), cause: cause.to_string() }
    }
}
