//! A calibration's file: safetensors with a header of ours, and a checksum of every part.

use std::hash::Hasher;
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::identity::CalibrationText;
use crate::checkpoint::{self, Dtype, Layout, Reader, Spec};
use crate::forward::Matrix;
use crate::source::ModelDigest;
use crate::stored::{VERSION, parse_versioned};
use crate::{Error, Result};

const KEY: &str = "quantloom.calibration";
/// The last tensor. It has one checksum for the header, and then one for each other tensor in the order of their names.
const CHECKSUMS: &str = "checksums";

/// What stands in the file's metadata.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Header {
    pub version: u32,
    pub model: ModelDigest,
    pub text: CalibrationText,
    pub windows: Vec<Vec<u32>>,
    pub held_back: Vec<Vec<u32>>,
    /// See [`Hessian::weights`](crate::imatrix::Hessian::weights).
    pub embedding_weights: [f64; 2],
}

/// Whether `path` is a file that [`Calibration::save`](super::Calibration::save) began, even if it is cut short.
pub(crate) fn is_saved_calibration(path: &Path) -> bool {
    use std::io::Read;
    let mut start = [0; 64];
    let is_read = path.is_file() && std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    is_read && start[8..].starts_with(format!(r#"{{"__metadata__":{{"{KEY}""#).as_bytes())
}

/// One tensor to save, and where its rows come from, a run at a time.
pub(super) struct Part<'a> {
    spec: Spec,
    runs: Box<dyn Iterator<Item = Result<Matrix>> + 'a>,
}

impl<'a> Part<'a> {
    /// The values must be exact in `dtype`, which is F32 or BF16.
    pub fn new(name: String, dtype: Dtype, shape: [usize; 2], runs: impl Iterator<Item = Result<Matrix>> + 'a) -> Self {
        Self { spec: Spec::new(name, dtype, &shape), runs: Box::new(runs) }
    }

    pub fn whole(name: String, shape: [usize; 2], read: impl FnOnce() -> Result<Matrix> + 'a) -> Self {
        Self::new(name, Dtype::F32, shape, std::iter::once_with(read))
    }
}

fn stored_bytes(values: &Matrix, dtype: Dtype) -> Vec<u8> {
    // A bfloat16 is the upper half of an f32.
    let skipped = size_of::<f32>() - dtype.bitsize() / 8;
    let mut bytes = Vec::with_capacity(values.len() * dtype.bitsize() / 8);
    for value in values {
        bytes.extend_from_slice(&value.to_le_bytes()[skipped..]);
    }
    bytes
}

pub(super) fn write(path: &Path, header: &Header, mut parts: Vec<Part>) -> Result<()> {
    debug_assert_eq!(header.version, VERSION);
    // That is the order of a safetensors file.
    parts.sort_by_key(|part| std::cmp::Reverse(part.spec.dtype.bitsize()));
    let header = serde_json::json!(header).to_string();
    let mut specs: Vec<Spec> = parts.iter().map(|part| part.spec.clone()).collect();
    specs.push(Spec::new(CHECKSUMS, Dtype::U8, &[1 + parts.len(), size_of::<u64>()]));

    let mut unread = None;
    let written = checkpoint::files::write_atomically(path, |out| {
        out.write_all(&Layout::lone_header(specs, (KEY, &header)))?;
        let mut checksums = vec![(String::new(), XxHash3_64::oneshot(header.as_bytes()))];
        for Part { spec, runs } in parts {
            let mut hasher = XxHash3_64::new();
            for values in runs {
                let values = values.map_err(|error| std::io::Error::other(unread.insert(error).to_string()))?;
                let bytes = stored_bytes(&values, spec.dtype);
                hasher.write(&bytes);
                out.write_all(&bytes)?;
            }
            checksums.push((spec.name, hasher.finish()));
        }
        checksums.sort();
        checksums.iter().try_for_each(|(_, checksum)| out.write_all(&checksum.to_le_bytes()))
    });
    unread.map_or(Ok(written?), Err)
}

/// An open file. Its header is known to be intact, and each other part is checked when it is asked for.
pub(super) struct Saved {
    reader: Reader,
    checksums: Vec<u64>,
}

impl Saved {
    pub fn open(path: &Path) -> Result<(Self, Header)> {
        let reader = Reader::open(path)?;
        let text = reader.metadata(KEY).ok_or_else(|| Error::file(path, "this is not a saved calibration"))?;
        let header = parse_versioned(path, text)?;
        let mut checksums = vec![0u64; reader.entries().len()];
        reader.read::<u8>(CHECKSUMS, 0, bytemuck::cast_slice_mut(&mut checksums))?;
        if checksums.first() != Some(&XxHash3_64::oneshot(text.as_bytes())) {
            return Err(Error::file(path, "its header is damaged; calibrate again"));
        }
        Ok((Self { reader, checksums }, header))
    }

    /// One number that stands for the whole content.
    pub fn checksum(&self) -> u64 {
        XxHash3_64::oneshot(bytemuck::cast_slice(&self.checksums))
    }

    /// The parts' names, in order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.reader.entries().keys().map(String::as_str).filter(|&name| name != CHECKSUMS)
    }

    pub fn error(&self, name: &str, cause: &str) -> Error {
        self.reader.error(name, cause).into()
    }

    pub fn shape(&self, name: &str) -> Result<[usize; 2]> {
        let entry = self.reader.entries().get(name).ok_or_else(|| self.error(name, "is missing"))?;
        entry.shape[..].try_into().map_err(|_| self.error(name, "is no matrix"))
    }

    pub fn check(&self, name: &str) -> Result<()> {
        let position = self.names().position(|other| other == name).ok_or_else(|| self.error(name, "is missing"))?;
        let is_intact = self.reader.checksum(name)? == self.checksums[1 + position];
        is_intact.ok_or_else(|| self.error(name, "is damaged; calibrate again"))
    }

    /// Some rows of a part that has been [checked](Self::check).
    pub fn rows(&self, name: &str, rows: Range<usize>) -> Result<Matrix> {
        let [_, columns] = self.shape(name)?;
        let mut values = Matrix::zeros((rows.len(), columns));
        self.reader.read_f32(name, rows.start * columns, values.as_slice_mut().expect("a new matrix is contiguous"))?;
        Ok(values)
    }

    pub fn whole(&self, name: &str) -> Result<Matrix> {
        self.check(name)?;
        self.rows(name, 0..self.shape(name)?[0])
    }
}
