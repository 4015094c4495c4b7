use std::collections::HashMap;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use quantloom_kernels::elementwise::halve;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::spill::{Place, Room, Spill};
use crate::{Error, Matrix, Precision};

type Key = (usize, usize);

/// Matrices by key: in memory up to a limit, and past it in a file.
pub struct Tape(Mutex<Shelf>);

/// Where in its file a tape had each matrix when it was [saved](Tape::save).
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct TapeIndex(HashMap<Key, Entry>);

struct Shelf {
    free_memory: u64,
    entries: HashMap<Key, Entry>,
    spill: Spill,
}

/// A matrix in memory, in the file, or in both.
#[derive(Clone, Serialize, Deserialize)]
struct Entry {
    shape: (usize, usize),
    precision: Precision,
    /// Two values to a float at half precision.
    #[serde(skip)]
    memory: Option<Arc<Vec<f32>>>,
    room: Option<Room>,
    /// Of what is in the room, from the first save on.
    checksum: Option<u64>,
}

fn checksum(values: &[f32]) -> u64 {
    XxHash3_64::oneshot(bytemuck::cast_slice(values))
}

impl Entry {
    fn memory_bytes(&self) -> u64 {
        self.memory.as_ref().map_or(0, |values| size_of_val(&values[..]) as u64)
    }

    fn floats(&self) -> usize {
        (self.shape.0 * self.shape.1).div_ceil(if self.precision == Precision::Half { 2 } else { 1 })
    }
}

impl Shelf {
    /// Drops what is under `key`, and sets memory aside for its successor if there is enough.
    fn make_room(&mut self, key: Key, bytes: u64) -> bool {
        if let Some(earlier) = self.entries.remove(&key) {
            self.release(earlier.memory_bytes(), earlier.room);
        }
        let fits = bytes <= self.free_memory;
        if fits {
            self.free_memory -= bytes;
        }
        fits
    }

    fn release(&mut self, memory: u64, room: Option<Room>) {
        self.free_memory += memory;
        if let Some(room) = room {
            self.spill.release(room);
        }
    }
}

impl Tape {
    /// A tape that holds up to `memory` bytes itself, and the rest in a nameless file in `folder`, so that nothing
    /// outlives the process.
    pub fn new(memory: u64, folder: &Path) -> Self {
        Self::at(memory, Place::Nameless(folder.to_owned()), TapeIndex::default())
    }

    /// A tape that never spills.
    pub fn in_memory() -> Self {
        Self::new(u64::MAX, Path::new(""))
    }

    /// A tape whose file is `path`, holding what it held at the [`save`](Self::save) that gave `index`. A new one
    /// takes the default index.
    pub fn lasting(memory: u64, path: &Path, index: TapeIndex) -> Self {
        Self::at(memory, Place::Named(path.to_owned()), index)
    }

    fn at(free_memory: u64, place: Place, TapeIndex(entries): TapeIndex) -> Self {
        let spill = Spill::new(place, entries.values().filter_map(|entry| entry.room).collect());
        Self(Mutex::new(Shelf { free_memory, entries, spill }))
    }

    fn shelf(&self) -> std::sync::MutexGuard<'_, Shelf> {
        self.0.lock().expect("nothing panics under this lock")
    }

    fn on_file(&self, work: impl FnOnce(&std::fs::File) -> io::Result<()>) -> Result<(), Error> {
        let file = self.shelf().spill.file();
        file.and_then(|file| work(&file)).map_err(|source| {
            let (Place::Nameless(path) | Place::Named(path)) = &self.shelf().spill.place;
            Error::Spill { path: path.clone(), source }
        })
    }

    fn write(&self, values: &[f32]) -> Result<Room, Error> {
        let room = self.shelf().spill.allot(size_of_val(values) as u64);
        self.on_file(|file| file.write_all_at(bytemuck::cast_slice(values), room.offset)).map(|()| room)
    }

    fn read(&self, entry: &Entry) -> Result<Vec<f32>, Error> {
        let mut values = vec![0.0; entry.floats()];
        let offset = entry.room.expect("the entry was spilled").offset;
        self.on_file(|file| file.read_exact_at(bytemuck::cast_slice_mut(&mut values), offset))?;
        Ok(values)
    }

    /// Whether the file of a [lasting](Self::lasting) tape still holds every matrix as it was saved. This reads it all.
    pub fn is_intact(&self) -> bool {
        let entries = self.shelf().entries.clone();
        let matches = |entry: &Entry, saved| self.read(entry).is_ok_and(|values| checksum(&values) == saved);
        entries.values().all(|entry| entry.checksum.is_none_or(|saved| matches(entry, saved)))
    }

    /// Puts every matrix on disk. The index stays good until the second save after this one.
    ///
    /// # Errors
    /// [`Error::Spill`] if the file cannot be written.
    pub fn save(&mut self) -> Result<TapeIndex, Error> {
        let mut entries = self.shelf().entries.clone();
        for entry in entries.values_mut().filter(|entry| entry.checksum.is_none()) {
            let values = match &entry.memory {
                Some(values) => values.clone(),
                None => Arc::new(self.read(entry)?),
            };
            entry.checksum = Some(checksum(&values));
            if entry.room.is_none() {
                entry.room = Some(self.write(&values)?);
            }
        }
        self.on_file(quantloom_files::flush)?;
        let mut shelf = self.shelf();
        shelf.spill.protect(entries.values().filter_map(|entry| entry.room).collect());
        shelf.entries.clone_from(&entries);
        entries.values_mut().for_each(|entry| entry.memory = None);
        Ok(TapeIndex(entries))
    }

    /// Stores a matrix, in place of any under the same key.
    ///
    /// # Errors
    /// [`Error::Spill`] if the file cannot be made or written.
    pub fn put(&self, key: Key, matrix: Matrix, precision: Precision) -> Result<(), Error> {
        let mut entry = Entry { shape: matrix.dim(), precision, memory: None, room: None, checksum: None };
        let (mut values, offset) = matrix.into_flat().into_raw_vec_and_offset();
        values.drain(..offset.unwrap_or(0));
        values.truncate(entry.shape.0 * entry.shape.1);
        if precision == Precision::Half {
            let mut halves = vec![0.0; entry.floats()];
            halve(&values, bytemuck::cast_slice_mut(&mut halves));
            values = halves;
        }
        let fits = self.shelf().make_room(key, size_of_val(&values[..]) as u64);
        if fits {
            entry.memory = Some(Arc::new(values));
        } else {
            entry.room = Some(self.write(&values)?);
        }
        self.shelf().entries.insert(key, entry);
        Ok(())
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
        let entry = self.shelf().entries.remove(&key);
        let (memory, room) = entry.as_ref().map_or((0, None), |entry| (entry.memory_bytes(), entry.room));
        self.load(key, entry).inspect(|_| self.shelf().release(memory, room))
    }

    fn load(&self, key: Key, entry: Option<Entry>) -> Result<Matrix, Error> {
        let mut entry = entry.unwrap_or_else(|| panic!("the tape holds nothing under {key:?}"));
        let mut values = match entry.memory.take() {
            Some(values) => Arc::unwrap_or_clone(values),
            None => self.read(&entry)?,
        };
        if entry.precision == Precision::Half {
            let halves: &[u16] = &bytemuck::cast_slice(&values)[..entry.shape.0 * entry.shape.1];
            values = halves.iter().map(|&bits| f32::from_bits(u32::from(bits) << 16)).collect();
        }
        Ok(Matrix::from_shape_vec(entry.shape, values).expect("the shape was kept"))
    }
}
