use std::fs::File;
use std::io::Read;
use std::path::Path;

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
        let (mut file, mut hasher) = (File::open(path).at(path)?, Sha256::new());
        let (mut buffer, mut bytes) = (vec![0; 128 << 10], 0);
        while let read @ 1.. = file.read(&mut buffer).at(path)? {
            hasher.update(&buffer[..read]);
            bytes += read as u64;
        }
        Ok(Self { name: path.file_name().unwrap_or_default().to_string_lossy().into(), bytes, sha256: hex(hasher) })
    }
}
