use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use bytemuck::Pod;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};

use crate::{At, Dtype, Entry, Error, INDEX_FILE, Layout, Reader};

/// Shards being filled, by any thread and in any order. Until they are committed no loader would look at them.
#[derive(Debug)]
pub struct Shards {
    pub(crate) files: Reader,
    written: HashMap<String, Mutex<Stretches>>,
    /// The tensors that an earlier run completed.
    kept: BTreeSet<String>,
}

/// The end of each stretch of bytes that was written, by its start. No two touch.
#[derive(Debug, Default)]
struct Stretches(BTreeMap<u64, u64>);

impl Stretches {
    fn add(&mut self, mut start: u64, mut end: u64) {
        while let Some((&first, &last)) = self.0.range(..=end).next_back().filter(|(_, last)| **last >= start) {
            self.0.remove(&first);
            (start, end) = (start.min(first), end.max(last));
        }
        self.0.insert(start, end);
    }

    fn bytes(&self) -> u64 {
        self.0.iter().map(|(start, end)| end - start).sum()
    }
}

const UNFINISHED: &str = "part";

impl Shards {
    pub(crate) fn is_unfinished(path: &Path) -> bool {
        path.extension().is_some_and(|extension| extension == UNFINISHED)
    }

    /// Creates the files and their index, or with the names that are `kept`, opens them again.
    pub(crate) fn open(folder: &Path, layout: &Layout, kept: Option<BTreeSet<String>>) -> Result<Self, Error> {
        let mut files = Reader::default();
        for (number, shard) in layout.shards.iter().enumerate() {
            let path = folder.join(format!("{}.{UNFINISHED}", shard.file));
            let file = File::options()
                .read(true)
                .write(true)
                .create(kept.is_none())
                .truncate(kept.is_none())
                .open(&path)
                .at(&path)?;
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
        let written = files.entries.keys().map(|name| (name.clone(), Mutex::default())).collect();
        fs::write(folder.join(INDEX_FILE), format!("{:#}\n", layout.index())).at(&folder.join(INDEX_FILE))?;
        Ok(Self { files, written, kept: kept.unwrap_or_default() })
    }

    fn written(&self, name: &str) -> MutexGuard<'_, Stretches> {
        self.written[name].lock().expect("nothing panics under this lock")
    }

    /// Writes `values` into a tensor from element `start` on, as they are. `T` is `u8` or as wide as an element.
    ///
    /// # Errors
    /// If there is no such tensor or range, `T` has another width, or the write fails.
    pub fn write<T: Pod>(&self, name: &str, start: usize, values: &[T]) -> Result<(), Error> {
        let (file, offset) = self.files.locate::<T>(name, start, values.len())?;
        let result = file.write_all_at(bytemuck::cast_slice(values), offset);
        result.map_err(|error| self.files.error(name, format!("cannot be written: {error}")))?;
        self.written(name).add(offset, offset + size_of_val(values) as u64);
        Ok(())
    }

    /// [`write`](Self::write), rounding the values to the tensor's type: F32, F16 or BF16.
    ///
    /// # Errors
    /// As `write`, for any other type, and if a value is not finite in that type.
    pub fn write_f32(&self, name: &str, start: usize, values: &[f32]) -> Result<(), Error> {
        let (dtype, mut bits) = (self.files.entry(name)?.dtype, vec![0u16; values.len()]);
        let infinity = match dtype {
            Dtype::F32 if values.iter().all(|value| value.is_finite()) => return self.write(name, start, values),
            Dtype::BF16 => {
                bits.reinterpret_cast_mut::<bf16>().convert_from_f32_slice(values);
                bf16::INFINITY.to_bits()
            }
            Dtype::F16 => {
                bits.reinterpret_cast_mut::<f16>().convert_from_f32_slice(values);
                f16::INFINITY.to_bits()
            }
            _ => 0,
        };
        if bits.iter().fold(0, |largest, bits| largest.max(bits & 0x7fff)) >= infinity {
            return Err(self.files.error(name, format!("is given a value that is no finite {dtype}")));
        }
        self.write(name, start, &bits)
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

    fn is_complete(&self, name: &str) -> bool {
        self.kept.contains(name) || self.written(name).bytes() == self.files.entries[name].bytes
    }

    /// Returns the complete tensors, once they are on disk.
    pub(crate) fn sync(&self) -> Result<Vec<&String>, Error> {
        let complete = self.files.entries.keys().filter(|name| self.is_complete(name)).collect();
        self.files.files.iter().try_for_each(|(path, file)| file.sync_all().at(path))?;
        Ok(complete)
    }

    pub(crate) fn check_complete(&self) -> Result<(), Error> {
        let Some((name, entry)) = self.files.entries.iter().find(|(name, _)| !self.is_complete(name)) else {
            return Ok(());
        };
        let written = self.written(name).bytes();
        Err(self.files.error(name, format!("had {written} of its {} bytes written", entry.bytes)))
    }

    /// Gives the shards their names.
    pub(crate) fn finish(self) -> Result<(), Error> {
        self.files.paths().try_for_each(|path| fs::rename(path, path.with_extension("")).at(path))
    }
}
