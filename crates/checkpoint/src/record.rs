//! A value in a file of its own, with a checksum, so that a damaged one is never believed.

use std::fs::File;
use std::hash::Hasher;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;
use twox_hash::XxHash3_64;

use crate::Error;
use crate::files::write_atomically;

const CHECKSUM_BYTES: u64 = 8;

/// Hashes what passes through it.
struct Summing<W> {
    out: W,
    hasher: XxHash3_64,
}

impl<W: Write> Summing<W> {
    /// A record that is moved into another job's folder, or under another name, does not pass for that one.
    fn new(out: W, owner: &str, path: &Path) -> Self {
        let mut hasher = XxHash3_64::new();
        hasher.write(owner.as_bytes());
        hasher.write(path.file_name().unwrap_or_default().as_encoded_bytes());
        Self { out, hasher }
    }
}

impl<W: Write> Write for Summing<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = self.out.write(bytes)?;
        self.hasher.write(&bytes[..written]);
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// Replaces the record in one step.
pub(crate) fn write(path: &Path, owner: &str, value: &impl Serialize) -> Result<(), Error> {
    write_atomically(path, |out| {
        let mut buffered = BufWriter::new(Summing::new(out, owner, path));
        ciborium::into_writer(value, &mut buffered).map_err(|error| match error {
            ciborium::ser::Error::Io(error) => error,
            other => io::Error::other(other.to_string()),
        })?;
        let Summing { out, hasher } = buffered.into_inner()?;
        out.write_all(&hasher.finish().to_le_bytes())
    })
}

/// The value, unless the record is missing, damaged or another owner's.
pub(crate) fn read<T: DeserializeOwned>(path: &Path, owner: &str) -> Option<T> {
    let mut file = File::open(path).ok()?;
    let bytes = file.metadata().ok()?.len().checked_sub(CHECKSUM_BYTES)?;
    let mut summing = Summing::new(io::sink(), owner, path);
    io::copy(&mut (&mut file).take(bytes), &mut summing).ok()?;
    let mut stored = [0; CHECKSUM_BYTES as usize];
    file.read_exact(&mut stored).ok()?;
    if u64::from_le_bytes(stored) != summing.hasher.finish() {
        return None;
    }
    file.rewind().ok()?;
    ciborium::from_reader(BufReader::new(file)).ok()
}
