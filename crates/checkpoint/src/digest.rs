use std::fs::File;
use std::io::Read;
use std::path::Path;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{At, Error};

/// A file's identity, without its folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileDigest {
    /// The file's name. In a manifest, its path within the build.
    pub name: String,
    /// Its size.
    pub bytes: u64,
    /// Its SHA-256 in lower-case hex.
    pub sha256: String,
}

fn hex(hasher: Sha256) -> String {
    hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The SHA-256 of some bytes, in lower-case hex.
pub fn sha256(bytes: &[u8]) -> String {
    hex(Sha256::new_with_prefix(bytes))
}

impl FileDigest {
    pub(crate) fn new(path: &Path, bytes: u64, sha256: String) -> Self {
        Self { name: path.file_name().unwrap_or_default().to_string_lossy().into(), bytes, sha256 }
    }

    /// Hashes a file.
    ///
    /// # Errors
    /// If it cannot be read.
    pub fn of(path: &Path) -> Result<Self, Error> {
        let Self { bytes, sha256, .. } = File::open(path).and_then(|file| Self::of_stream("", file)).at(path)?;
        Ok(Self::new(path, bytes, sha256))
    }

    /// Hashes files side by side.
    ///
    /// # Errors
    /// If one cannot be read.
    pub fn of_all(paths: &[impl AsRef<Path> + Sync]) -> Result<Vec<Self>, Error> {
        paths.par_iter().with_max_len(1).map(|path| Self::of(path.as_ref())).collect()
    }

    /// Hashes the contents of a file called `name`.
    ///
    /// # Errors
    /// If the stream fails.
    pub fn of_stream(name: &str, mut contents: impl Read) -> std::io::Result<Self> {
        let (mut hasher, mut buffer, mut bytes) = (Sha256::new(), vec![0; 128 << 10], 0);
        while let read @ 1.. = contents.read(&mut buffer)? {
            hasher.update(&buffer[..read]);
            bytes += read as u64;
        }
        Ok(Self { name: name.to_owned(), bytes, sha256: hex(hasher) })
    }
}
