//! What a repository holds at one commit.

use std::collections::BTreeMap;
use std::io::{self, Read};

use serde::{Deserialize, Serialize};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::error::{Error, ErrorKind, Result};
use crate::event::{Event, Listener};
use crate::repository::stays_inside;

/// The files of a repository at one commit.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing {
    /// The commit's hash.
    pub commit: String,
    /// Each file by its path.
    pub files: BTreeMap<String, RemoteFile>,
}

/// One file on the hub. It is stored as `huggingface_hub` stores it in its cache of listings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteFile {
    /// Its size in bytes.
    pub size: u64,
    /// Git's hash of the file, or of the pointer to a large one.
    pub(crate) blob_id: String,
    /// Its SHA-256, which the hub knows only for large files.
    #[serde(rename = "lfs_sha256", skip_serializing_if = "Option::is_none")]
    pub sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) lfs_size: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) xet_hash: Option<String>,
}

pub(crate) fn is_hash(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Listing {
    /// Paths and hashes become names in the cache, so none may lead out of it.
    pub(crate) fn new(commit: &str, files: BTreeMap<String, RemoteFile>) -> Result<Self> {
        match files.iter().find(|(path, file)| !stays_inside(path) || !is_hash(file.hash())) {
            Some((path, _)) => Err(Error::network(format!("the hub's listing is malformed at {path:?}"))),
            None => Ok(Self { commit: commit.to_owned(), files }),
        }
    }
}

impl RemoteFile {
    /// The hash of its contents, which is also its name in the cache.
    pub(crate) fn hash(&self) -> &str {
        self.sha256.as_deref().unwrap_or(&self.blob_id)
    }

    /// Whether `contents` are this file's.
    pub(crate) fn matches(&self, contents: impl Read, listener: Listener) -> Result<bool> {
        let found = match self.sha256 {
            Some(_) => digest(Sha256::new(), contents, listener)?,
            None => digest(git_hasher(self.size), contents, listener)?,
        };
        Ok(found.eq_ignore_ascii_case(self.hash()))
    }

    pub(crate) fn damaged(&self) -> Error {
        let hash = if self.sha256.is_some() { "SHA-256" } else { "git hash" };
        Error::network(format!("it arrived with another size or {hash} than the hub lists"))
    }
}

fn digest(mut hasher: impl Digest, mut contents: impl Read, listener: Listener) -> Result<String> {
    let unreadable = |error: io::Error| Error::new(ErrorKind::Io(error.kind()), format!("the cached copy: {error}"));
    let mut buffer = vec![0; 256 << 10];
    while let read @ 1.. = contents.read(&mut buffer).map_err(unreadable)? {
        hasher.update(&buffer[..read]);
        Event::Busy.tell(listener)?;
    }
    Ok(hex(hasher))
}

fn hex(hasher: impl Digest) -> String {
    hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn git_hasher(size: u64) -> Sha1 {
    Sha1::new_with_prefix(format!("blob {size}\0"))
}

/// The hash by which git, and so the hub and its cache, know a small file.
///
/// ```
/// assert_eq!(quantloom_hub::git_hash(b"hello\n"), "ce013625030ba8dba906f756967f9e9ca394464a");
/// ```
pub fn git_hash(contents: &[u8]) -> String {
    hex(git_hasher(contents.len() as u64).chain_update(contents))
}
