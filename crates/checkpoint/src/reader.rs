use std::collections::{BTreeMap, HashMap};
use std::hash::Hasher;
use std::path::Path;
use std::sync::Arc;

use bytemuck::Pod;
use half::f16;
use half::slice::HalfFloatSliceExt;
use quantloom_files::Handle;
use safetensors::tensor::Metadata;
use twox_hash::XxHash3_64;

use crate::{At, Dtype, Error, fp8};

const MAX_HEADER_BYTES: u64 = 100 << 20;
/// Values decoded per read: few enough that the stored bytes are still in cache when they are decoded.
const PIECE: usize = 32 << 10;

/// Where and how one tensor is stored.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The element type.
    pub dtype: Dtype,
    /// The row-major shape.
    pub shape: Vec<usize>,
    /// The stored size.
    pub bytes: u64,
    pub(crate) file: usize,
    pub(crate) offset: u64,
}

/// Open safetensors files. Every tensor is known to lie inside its file and to be stored once.
#[derive(Clone, Debug, Default)]
pub struct Reader {
    pub(crate) files: Vec<Arc<Handle>>,
    pub(crate) entries: BTreeMap<String, Entry>,
    metadata: HashMap<String, String>,
}

impl Reader {
    /// Opens one more file.
    pub(crate) fn add(&mut self, path: &Path) -> Result<(), Error> {
        let file =
            Handle::open(path).map_err(|error| format!("the shard is missing or unreadable: {error}")).at(path)?;
        let length = file.bytes();
        let mut prefix = [0; 8];
        let header_bytes = file.read_at(&mut prefix, 0).map_or(length, |()| u64::from_le_bytes(prefix));
        if header_bytes > MAX_HEADER_BYTES || header_bytes + 8 > length {
            return Err(Error::new(path, "the file is truncated, is not safetensors, or has a header over 100 MiB"));
        }
        let mut header = vec![0; header_bytes as usize];
        file.read_at(&mut header, 8).at(path)?;
        let header: Metadata =
            serde_json::from_slice(&header).map_err(|error| format!("bad header: {error}")).at(path)?;
        let expected = (8 + header_bytes).saturating_add(header.data_len() as u64);
        if expected != length {
            let fault = if expected > length { "truncated" } else { "too long" };
            return Err(Error::new(
                path,
                format!("the file is {fault}: it has {length} bytes, and should have {expected}"),
            ));
        }
        for (name, info) in header.tensors().into_iter().collect::<BTreeMap<_, _>>() {
            let (start, end) = (info.data_offsets.0 as u64, info.data_offsets.1 as u64);
            let (shape, offset) = (info.shape.clone(), 8 + header_bytes + start);
            let entry = Entry { dtype: info.dtype, shape, bytes: end - start, file: self.files.len(), offset };
            if let Some(earlier) = self.entries.insert(name.clone(), entry) {
                return Err(Error::new(
                    path,
                    format!("tensor {name:?} is also in {}", self.files[earlier.file].path().display()),
                ));
            }
        }
        self.metadata.extend(header.metadata().clone().unwrap_or_default());
        self.files.push(Arc::new(file));
        Ok(())
    }

    /// Every tensor, by name.
    pub fn entries(&self) -> &BTreeMap<String, Entry> {
        &self.entries
    }

    /// A value from the headers' `__metadata__`.
    pub fn metadata(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).map(String::as_str)
    }

    /// The path of each file.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|file| file.path())
    }

    /// The file that holds a tensor, or the first file.
    pub fn path_of(&self, name: &str) -> &Path {
        self.files[self.entries.get(name).map_or(0, |entry| entry.file)].path()
    }

    /// An error about a tensor that names its file too.
    pub fn error(&self, name: &str, cause: impl std::fmt::Display) -> Error {
        Error::new(self.path_of(name), format!("tensor {name:?} {cause}"))
    }

    /// The system's refusal to have a tensor read or written.
    pub(crate) fn failure(&self, name: &str, verb: &str, error: &std::io::Error) -> Error {
        Error { io_kind: Some(error.kind()), ..self.error(name, format!("cannot be {verb}: {error}")) }
    }

    /// The XXH3 of a tensor's stored bytes.
    ///
    /// # Errors
    /// As [`read`](Self::read).
    pub fn checksum(&self, name: &str) -> Result<u64, Error> {
        let mut hasher = XxHash3_64::new();
        self.read_pieces(name, |_, piece| {
            hasher.write(piece);
            Ok(())
        })?;
        Ok(hasher.finish())
    }

    /// Hands a tensor's stored bytes to `take`, in pieces, each with the index of its first element.
    pub(crate) fn read_pieces(
        &self,
        name: &str,
        mut take: impl FnMut(usize, &[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        // A whole number of elements of any width.
        const PIECE_BYTES: usize = 3 << 18;
        let entry = self.entry(name)?;
        let bytes = entry.bytes as usize;
        let mut buffer = vec![0u8; PIECE_BYTES.min(bytes)];
        for first in (0..bytes).step_by(PIECE_BYTES) {
            let start = first * 8 / entry.dtype.bitsize();
            let piece = &mut buffer[..PIECE_BYTES.min(bytes - first)];
            self.read(name, start, piece)?;
            take(start, piece)?;
        }
        Ok(())
    }

    pub(crate) fn entry(&self, name: &str) -> Result<&Entry, Error> {
        self.entries.get(name).ok_or_else(|| self.error(name, "is missing"))
    }

    /// The file and offset of `count` values of `T` from element `start` on.
    pub(crate) fn locate<T>(&self, name: &str, start: usize, count: usize) -> Result<(&Handle, u64), Error> {
        let (entry, size) = (self.entry(name)?, size_of::<T>());
        if size > 1 && 8 * size != entry.dtype.bitsize() {
            return Err(self.error(name, format!("has type {}, not {}", entry.dtype, std::any::type_name::<T>())));
        }
        let first = (start as u64).saturating_mul(entry.dtype.bitsize() as u64) / 8;
        if first.saturating_add(count.saturating_mul(size) as u64) > entry.bytes {
            let cause = format!("has shape {:?}, so no {count} values from element {start} on", entry.shape);
            return Err(self.error(name, cause));
        }
        Ok((&self.files[entry.file], entry.offset + first))
    }

    /// Fills `out` with the stored values from element `start` on, undecoded. `T` is `u8` or as wide as an element.
    ///
    /// # Errors
    /// If there is no such tensor or range, `T` has another width, or the read fails.
    pub fn read<T: Pod>(&self, name: &str, start: usize, out: &mut [T]) -> Result<(), Error> {
        let (file, offset) = self.locate::<T>(name, start, out.len())?;
        file.read_at(bytemuck::cast_slice_mut(out), offset).map_err(|error| self.failure(name, "read", &error))
    }

    /// Decodes values of F32, F16, BF16 or 8-bit floats from element `start` on. For the last, see
    /// [`BlockScales`](crate::BlockScales).
    ///
    /// # Errors
    /// As [`read`](Self::read), and for any other type.
    pub fn read_f32(&self, name: &str, start: usize, out: &mut [f32]) -> Result<(), Error> {
        let by_byte = |table: [f32; 256]| {
            move |bytes: &[u8], out: &mut [f32]| {
                out.iter_mut().zip(bytes).for_each(|(value, &byte)| *value = table[usize::from(byte)]);
            }
        };
        match self.entry(name)?.dtype {
            Dtype::F32 => self.read(name, start, out),
            Dtype::F16 => self.decode(name, start, out, <[f16]>::convert_to_f32_slice),
            Dtype::BF16 => self.decode(name, start, out, |bits: &[u16], out| {
                out.iter_mut().zip(bits).for_each(|(value, &bits)| *value = f32::from_bits(u32::from(bits) << 16));
            }),
            other => match fp8::table(other) {
                Some(table) => self.decode(name, start, out, by_byte(table)),
                None => Err(self.error(name, format!("has type {other}, which is not a supported float type"))),
            },
        }
    }

    fn decode<T: Pod>(
        &self,
        name: &str,
        start: usize,
        out: &mut [f32],
        widen: impl Fn(&[T], &mut [f32]),
    ) -> Result<(), Error> {
        let mut buffer = vec![T::zeroed(); out.len().min(PIECE)];
        for (index, piece) in out.chunks_mut(PIECE).enumerate() {
            self.read(name, start + index * PIECE, &mut buffer[..piece.len()])?;
            widen(&buffer[..piece.len()], piece);
        }
        Ok(())
    }
}
