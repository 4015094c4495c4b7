use std::collections::{BTreeMap, HashMap};
use std::hash::Hasher;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fs, io};

use bytemuck::Pod;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use half::{bf16, f16};
use quantloom_files::Handle;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::files::check_space;
use crate::{At, Dtype, Entry, Error, INDEX_FILE, Layout, Reader};

/// Shards being filled, by any thread and in any order. Until they are committed no loader would look at them.
#[derive(Debug)]
pub struct Shards {
    pub(crate) files: Reader,
    filled: HashMap<String, Mutex<Filled>>,
    /// Of the headers, so that a save is never taken for another layout's.
    layout_checksum: u64,
    /// How many tensors were saved, and then found to be damaged.
    damaged: usize,
}

/// How much of one tensor is written.
#[derive(Debug, Default)]
struct Filled {
    stretches: Stretches,
    /// Known once the tensor is complete and has been saved.
    checksum: Option<u64>,
}

/// What a save keeps: the checksum of each complete tensor.
#[derive(Serialize, Deserialize)]
pub(crate) struct Saved {
    layout_checksum: u64,
    checksums: BTreeMap<String, u64>,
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

    /// Makes the files and their index. Files that are there keep their contents, which count as unwritten.
    pub(crate) fn open(folder: &Path, layout: &Layout) -> Result<Self, Error> {
        let index = folder.join(INDEX_FILE);
        fs::write(&index, format!("{:#}\n", layout.index())).at(&index)?;
        Self::new(folder, layout, Handle::create)
    }

    /// Shards that are only read back, and never committed. They are in memory if they take no more than `memory`
    /// bytes, and otherwise in nameless files in `folder`.
    ///
    /// # Errors
    /// If the files cannot be made, the disk is too small for them, or a tensor is planned twice.
    pub fn scratch(layout: &Layout, memory: u64, folder: &Path) -> Result<Self, Error> {
        let on_disk = (layout.file_bytes() > memory).then_some(folder);
        on_disk.map(|folder| check_space(folder, layout.file_bytes(), folder)).transpose()?;
        Self::new(folder, layout, |name, bytes| Handle::scratch(name, bytes, on_disk))
    }

    fn new(folder: &Path, layout: &Layout, create: impl Fn(&Path, u64) -> io::Result<Handle>) -> Result<Self, Error> {
        let mut files = Reader::default();
        let mut headers = XxHash3_64::new();
        for (number, shard) in layout.shards.iter().enumerate() {
            let path = folder.join(format!("{}.{UNFINISHED}", shard.file));
            let file = create(&path, shard.file_bytes()).at(&path)?;
            file.write_at(&shard.header, 0).at(&path)?;
            headers.write(&shard.header);
            let mut offset = shard.header.len() as u64;
            for spec in &shard.tensors {
                let entry =
                    Entry { dtype: spec.dtype, shape: spec.shape.clone(), bytes: spec.bytes(), file: number, offset };
                if files.entries.insert(spec.name.clone(), entry).is_some() {
                    return Err(Error::new(&path, format!("tensor {:?} is planned twice", spec.name)));
                }
                offset += spec.bytes();
            }
            files.files.push(Arc::new(file));
        }
        let filled = files.entries.keys().map(|name| (name.clone(), Mutex::default())).collect();
        Ok(Self { files, filled, layout_checksum: headers.finish(), damaged: 0 })
    }

    /// Counts as written each saved tensor that is still intact. Returns false if the save is of another layout.
    pub(crate) fn restore(&mut self, saved: &Saved) -> Result<bool, Error> {
        if saved.layout_checksum != self.layout_checksum {
            return Ok(false);
        }
        let restore = |(name, &checksum): (&String, &u64)| {
            if self.files.checksum(name)? != checksum {
                return Ok(1);
            }
            let entry = &self.files.entries[name];
            let mut filled = self.filled(name);
            filled.stretches.add(entry.offset, entry.offset + entry.bytes);
            filled.checksum = Some(checksum);
            Ok(0)
        };
        self.damaged = saved.checksums.par_iter().map(restore).sum::<Result<usize, Error>>()?;
        Ok(true)
    }

    /// How many tensors an earlier run saved that have been damaged since, and must be written again.
    pub fn damaged(&self) -> usize {
        self.damaged
    }

    fn filled(&self, name: &str) -> MutexGuard<'_, Filled> {
        self.filled[name].lock().expect("nothing panics under this lock")
    }

    /// Writes `values` into a tensor from element `start` on, as they are. `T` is `u8` or as wide as an element.
    ///
    /// # Errors
    /// If there is no such tensor or range, `T` has another width, or the write fails.
    pub fn write<T: Pod>(&self, name: &str, start: usize, values: &[T]) -> Result<(), Error> {
        let (file, offset) = self.files.locate::<T>(name, start, values.len())?;
        file.write_at(bytemuck::cast_slice(values), offset)
            .map_err(|error| self.files.failure(name, "written", &error))?;
        let mut filled = self.filled(name);
        filled.stretches.add(offset, offset + size_of_val(values) as u64);
        filled.checksum = None;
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
        source.read_pieces(name, |start, piece| self.write(name, start, piece))
    }

    /// A reader of what has been, and will be, written.
    ///
    /// # Errors
    /// None at present.
    pub fn reader(&self) -> Result<Reader, Error> {
        Ok(self.files.clone())
    }

    /// Whether every byte of a tensor is written, by this run or intact from an earlier one.
    pub fn is_complete(&self, name: &str) -> bool {
        self.files.entries.get(name).is_some_and(|entry| self.filled(name).stretches.bytes() == entry.bytes)
    }

    /// Puts what is written on disk. That mostly waits, so it can go on beside other work and spare a commit the time.
    ///
    /// # Errors
    /// If the file system fails.
    pub fn flush(&self) -> Result<(), Error> {
        self.files.files.iter().try_for_each(|file| file.flush().at(file.path()))
    }

    /// The checksums of the complete tensors, once those are on disk.
    pub(crate) fn save(&self) -> Result<Saved, Error> {
        let mut checksums = BTreeMap::new();
        for name in self.files.entries.keys().filter(|name| self.is_complete(name)) {
            let mut filled = self.filled(name);
            let checksum = match filled.checksum {
                Some(known) => known,
                None => *filled.checksum.insert(self.files.checksum(name)?),
            };
            checksums.insert(name.clone(), checksum);
        }
        self.flush()?;
        Ok(Saved { layout_checksum: self.layout_checksum, checksums })
    }

    pub(crate) fn check_complete(&self) -> Result<(), Error> {
        let Some((name, entry)) = self.files.entries.iter().find(|(name, _)| !self.is_complete(name)) else {
            return Ok(());
        };
        let written = self.filled(name).stretches.bytes();
        Err(self.files.error(name, format!("had {written} of its {} bytes written", entry.bytes)))
    }

    /// Gives the shards their names.
    pub(crate) fn finish(self) -> Result<(), Error> {
        self.files.paths().try_for_each(|path| fs::rename(path, path.with_extension("")).at(path))
    }
}
