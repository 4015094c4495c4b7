use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use bytemuck::Pod;

use crate::{At, Entry, Error, INDEX_FILE, Layout, Reader};

/// Shards being filled, by any thread and in any order. Until they are committed no loader would look at them.
#[derive(Debug)]
pub struct Shards {
    files: Reader,
    written: HashMap<String, AtomicU64>,
    index: String,
}

impl Shards {
    pub(crate) fn create(folder: &Path, layout: &Layout) -> Result<Self, Error> {
        let mut files = Reader::default();
        for (number, shard) in layout.shards.iter().enumerate() {
            let path = folder.join(format!("{}.part", shard.file));
            let file = File::options().read(true).write(true).create(true).truncate(true).open(&path).at(&path)?;
            file.write_all_at(&shard.header, 0).and_then(|()| file.set_len(shard.file_bytes())).at(&path)?;
            let mut offset = shard.header.len() as u64;
            for spec in &shard.tensors {
                let entry =
                    Entry { dtype: spec.dtype, shape: spec.shape.clone(), bytes: spec.bytes(), file: number, offset };
                if files.entries.insert(spec.name.clone(), entry).is_some() {
                    return Err(Error::new(&path, format!("tensor {:?} is planned twice", spec.name)));
                }
                offset += spec.bytes();
            }
            files.files.push((path, file));
        }
        let written = files.entries.keys().map(|name| (name.clone(), AtomicU64::new(0))).collect();
        Ok(Self { files, written, index: format!("{:#}\n", layout.index()) })
    }

    /// Writes `values` into a tensor from element `start` on. Each byte must be written exactly once.
    ///
    /// # Errors
    /// If there is no such tensor or range, or the write fails.
    pub fn write<T: Pod>(&self, name: &str, start: usize, values: &[T]) -> Result<(), Error> {
        let (file, offset) = self.files.locate(name, start, size_of_val(values))?;
        let result = file.write_all_at(bytemuck::cast_slice(values), offset);
        result.map_err(|error| self.files.error(name, format!("cannot be written: {error}")))?;
        self.written[name].fetch_add(size_of_val(values) as u64, Ordering::Relaxed);
        Ok(())
    }

    /// Copies a whole tensor, byte for byte, from the one of the same name in `source`.
    ///
    /// # Errors
    /// As [`write`](Self::write) and [`Reader::read`].
    pub fn copy(&self, name: &str, source: &Reader) -> Result<(), Error> {
        const PIECE: usize = 3 << 20;
        let entry = source.entry(name)?;
        let mut buffer = vec![0u8; PIECE.min(entry.bytes as usize)];
        for first in (0..entry.bytes as usize).step_by(PIECE) {
            let (start, piece) =
                (first * 8 / entry.dtype.bitsize(), &mut buffer[..PIECE.min(entry.bytes as usize - first)]);
            source.read(name, start, piece)?;
            self.write(name, start, piece)?;
        }
        Ok(())
    }

    /// A reader of what has been, and will be, written. The rest reads as zeros.
    ///
    /// # Errors
    /// If no more files can be opened.
    pub fn reader(&self) -> Result<Reader, Error> {
        let mut reader = Reader::default();
        reader.entries.clone_from(&self.files.entries);
        for (path, file) in &self.files.files {
            reader.files.push((path.clone(), file.try_clone().at(path)?));
        }
        Ok(reader)
    }

    /// Checks that nothing was left unwritten, then gives the shards their names and an index.
    pub(crate) fn finish(self, folder: &Path) -> Result<(), Error> {
        for (name, entry) in &self.files.entries {
            let written = self.written[name].load(Ordering::Relaxed);
            if written != entry.bytes {
                return Err(self.files.error(name, format!("had {written} of its {} bytes written", entry.bytes)));
            }
        }
        for path in self.files.paths() {
            fs::rename(path, path.with_extension("")).at(path)?;
        }
        fs::write(folder.join(INDEX_FILE), self.index).at(&folder.join(INDEX_FILE))
    }
}
