//! This tool's own storage, at both ends of a conversion. Here it is memory, but it could be a database.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Mutex;

use quantloom::Sink;
use quantloom::arch::{Naming, Store, StoreError};
use quantloom::checkpoint::{self, Reader, Spec};

/// The weights that go in. They are read a few rows at a time, so a store need not hold them all as this one does.
#[derive(Clone)]
pub struct MemoryStore {
    tensors: BTreeMap<String, Tensor>,
}

#[derive(Clone)]
struct Tensor {
    shape: Vec<usize>,
    values: Vec<f32>,
}

impl MemoryStore {
    /// Stands in for however your tool comes by its weights.
    pub fn load(folder: &Path) -> Result<Self, checkpoint::Error> {
        let reader = Reader::open(folder)?;
        let mut tensors = BTreeMap::new();
        for (name, entry) in reader.entries() {
            let mut values = vec![0.0; entry.shape.iter().product()];
            reader.read_f32(name, 0, &mut values)?;
            tensors.insert(name.clone(), Tensor { shape: entry.shape.clone(), values });
        }
        Ok(Self { tensors })
    }
}

impl Store for MemoryStore {
    fn naming(&self) -> Naming {
        Naming::Safetensors
    }

    fn names(&self) -> Vec<&str> {
        self.tensors.keys().map(String::as_str).collect()
    }

    fn shape(&self, name: &str) -> Option<&[usize]> {
        Some(&self.tensors.get(name)?.shape)
    }

    fn read(&self, name: &str, start: usize, out: &mut [f32]) -> Result<(), StoreError> {
        let tensor = self.tensors.get(name).ok_or("no such tensor")?;
        out.copy_from_slice(&tensor.values[start..start + out.len()]);
        Ok(())
    }
}

/// The build that comes out: the bytes of each tensor and each small file, by name.
#[derive(Default, PartialEq)]
pub struct Build {
    pub tensors: BTreeMap<String, Vec<u8>>,
    pub files: BTreeMap<String, Vec<u8>>,
}

/// Collects a [`Build`]. It needs a lock, since pieces come from any thread.
#[derive(Default)]
pub struct MemorySink(Mutex<Build>);

impl MemorySink {
    pub fn into_build(self) -> Build {
        self.0.into_inner().unwrap()
    }
}

impl Sink for MemorySink {
    fn begin(&self, tensors: &[Spec]) -> io::Result<()> {
        let mut build = self.0.lock().unwrap();
        for spec in tensors {
            build.tensors.insert(spec.name.clone(), vec![0; spec.bytes() as usize]);
        }
        Ok(())
    }

    fn write(&self, tensor: &str, offset: usize, bytes: &[u8]) -> io::Result<()> {
        let mut build = self.0.lock().unwrap();
        let stored = build.tensors.get_mut(tensor).ok_or(io::ErrorKind::NotFound)?;
        stored[offset..offset + bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn file(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let mut build = self.0.lock().unwrap();
        build.files.insert(name.to_owned(), contents.to_vec());
        Ok(())
    }
}
