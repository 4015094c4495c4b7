use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::{At, Error};

/// A file's identity, without its folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileDigest {
    /// The file's name.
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
    /// Hashes a file.
    ///
    /// # Errors
    /// If it cannot be read.
    pub fn of(path: &Path) -> Result<Self, Error> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        File::open(path).and_then(|file| Self::of_stream(&name, file)).at(path)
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

/// A text that changes whenever one of these files is written to or replaced, at the cost of no read.
///
/// # Errors
/// If one is missing.
pub fn stamp(paths: &[impl AsRef<Path>]) -> Result<String, Error> {
    let stamp = |path: &Path| {
        let file = path.metadata().at(path)?;
        if !file.is_file() {
            // A pipe's times say nothing about what comes out of it.
            return Ok(String::new());
        }
        // Unlike the time of modification, the time of change cannot be set back.
        Ok(format!("{} {} {}.{}\n", file.len(), file.mtime(), file.ctime(), file.ctime_nsec()))
    };
    paths.iter().map(|path| stamp(path.as_ref())).collect()
}
