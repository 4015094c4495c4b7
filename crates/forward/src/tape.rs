use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use half::bf16;

use crate::{Error, Matrix};

/// How exactly a [`Tape`] keeps a matrix. It is the same in memory and on disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// As given.
    Exact,
    /// In bfloat16, at half the size.
    Half,
}

type Key = (usize, usize);

/// Matrices by key: in memory up to a limit, and past it in a file that has no name, so nothing outlives the process.
pub struct Tape {
    folder: PathBuf,
    shelf: Mutex<Shelf>,
}

#[derive(Default)]
struct Shelf {
    free_memory: u64,
    entries: HashMap<Key, Entry>,
    file: Option<Arc<File>>,
    /// The offset and size of each key's room in the file, which it keeps for reuse.
    rooms: HashMap<Key, (u64, u64)>,
    end: u64,
}

#[derive(Clone)]
struct Entry {
    shape: (usize, usize),
    precision: Precision,
    /// Two values to a float at half precision. `None` when they are in the file.
    memory: Option<Arc<Vec<f32>>>,
}

impl Entry {
    fn floats(&self) -> usize {
        (self.shape.0 * self.shape.1).div_ceil(if self.precision == Precision::Half { 2 } else { 1 })
    }
}

impl Shelf {
    fn remove(&mut self, key: Key) -> Option<Entry> {
        let entry = self.entries.remove(&key)?;
        self.free_memory += entry.memory.as_ref().map_or(0, |values| 4 * values.len() as u64);
        Some(entry)
    }
}

impl Tape {
    /// A tape that holds up to `memory` bytes itself, and the rest in a file in `folder`.
    pub fn new(memory: u64, folder: &Path) -> Self {
        Self { folder: folder.to_owned(), shelf: Mutex::new(Shelf { free_memory: memory, ..Shelf::default() }) }
    }

    /// A tape that never spills.
    pub fn in_memory() -> Self {
        Self::new(u64::MAX, Path::new(""))
    }

    fn shelf(&self) -> std::sync::MutexGuard<'_, Shelf> {
        self.shelf.lock().expect("nothing panics under this lock")
    }

    fn failure(&self, source: io::Error) -> Error {
        Error::Spill { folder: self.folder.clone(), source }
    }

    /// Stores a matrix, in place of any under the same key.
    ///
    /// # Errors
    /// [`Error::Spill`] if the file cannot be made or written.
    pub fn put(&self, key: Key, matrix: Matrix, precision: Precision) -> Result<(), Error> {
        let mut entry = Entry { shape: matrix.dim(), precision, memory: None };
        let (mut values, offset) = matrix.into_flat().into_raw_vec_and_offset();
        values.drain(..offset.unwrap_or(0));
        values.truncate(entry.shape.0 * entry.shape.1);
        if precision == Precision::Half {
            let mut halves = vec![0.0; entry.floats()];
            bytemuck::cast_slice_mut(&mut halves)
                .iter_mut()
                .zip(&values)
                .for_each(|(half, &value)| *half = bf16::from_f32(value));
            values = halves;
        }
        let (bytes, mut shelf) = (4 * values.len() as u64, self.shelf());
        shelf.remove(key);
        if bytes <= shelf.free_memory {
            (shelf.free_memory, entry.memory) = (shelf.free_memory - bytes, Some(Arc::new(values)));
            shelf.entries.insert(key, entry);
            return Ok(());
        }
        if shelf.rooms.get(&key).is_none_or(|room| room.1 < bytes) {
            let room = (shelf.end, bytes);
            shelf.rooms.insert(key, room);
            shelf.end += bytes;
        }
        let file = match shelf.file.clone() {
            Some(file) => file,
            None => shelf.file.insert(tempfile::tempfile_in(&self.folder).map_err(|e| self.failure(e))?.into()).clone(),
        };
        let offset = shelf.rooms[&key].0;
        shelf.entries.insert(key, entry);
        drop(shelf);
        file.write_all_at(bytemuck::cast_slice(&values), offset).map_err(|error| self.failure(error))
    }

    /// A copy of the matrix under `key`.
    ///
    /// # Errors
    /// [`Error::Spill`] if the file cannot be read.
    ///
    /// # Panics
    /// If there is none.
    pub fn get(&self, key: Key) -> Result<Matrix, Error> {
        let entry = self.shelf().entries.get(&key).cloned();
        self.load(key, entry)
    }

    /// [`get`](Self::get), and forgets the matrix.
    ///
    /// # Errors
    /// As `get`.
    pub fn take(&self, key: Key) -> Result<Matrix, Error> {
        let entry = self.shelf().remove(key);
        self.load(key, entry)
    }

    fn load(&self, key: Key, entry: Option<Entry>) -> Result<Matrix, Error> {
        let mut entry = entry.unwrap_or_else(|| panic!("the tape holds nothing under {key:?}"));
        let mut values = match entry.memory.take() {
            Some(values) => Arc::unwrap_or_clone(values),
            None => {
                let shelf = self.shelf();
                let (file, offset) = (shelf.file.clone().expect("the entry was spilled"), shelf.rooms[&key].0);
                drop(shelf);
                let mut values = vec![0.0; entry.floats()];
                file.read_exact_at(bytemuck::cast_slice_mut(&mut values), offset)
                    .map_err(|error| self.failure(error))?;
                values
            }
        };
        if entry.precision == Precision::Half {
            let halves: &[u16] = &bytemuck::cast_slice(&values)[..entry.shape.0 * entry.shape.1];
            values = halves.iter().map(|&bits| f32::from_bits(u32::from(bits) << 16)).collect();
        }
        Ok(Matrix::from_shape_vec(entry.shape, values).expect("the shape was kept"))
    }
}
