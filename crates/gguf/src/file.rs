use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::Path;

use quantloom_files::Handle;

use crate::header::MAGIC;
use crate::{Error, Header, Metadata, Tensor, shards};

/// Values decoded per read: few enough that the stored bytes are still in cache when they are decoded.
const PIECE: usize = 32 << 10;

/// An open file or shard set. Every tensor is known to lie inside its file.
#[derive(Debug)]
pub struct Gguf {
    header: Header,
    by_name: HashMap<String, usize>,
    files: Vec<Handle>,
}

/// Whether `path` is a file that starts with the GGUF magic.
pub fn is_gguf(path: impl AsRef<Path>) -> bool {
    let mut magic = [0; 4];
    File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == MAGIC
}

impl Gguf {
    /// Opens a single file, any shard of a set, or the folder that holds one model.
    ///
    /// # Errors
    /// If a shard is missing, truncated, malformed or from another set, a tensor's type is unknown, a header passes
    /// the limits of [`Header::parse`], or a folder holds no model or several.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let (header, files) = shards::open(path.as_ref())?;
        for tensor in &header.tensors {
            let file = &files[tensor.shard];
            let end = tensor.offset + tensor.bytes();
            if end > file.bytes() {
                let (length, name) = (file.bytes(), &tensor.name);
                let cause = format!("the file is truncated: it has {length} bytes, but tensor {name:?} ends at {end}");
                return Err(Error::new(file.path(), cause));
            }
        }
        let by_name = header.tensors.iter().enumerate().map(|(index, t)| (t.name.clone(), index)).collect();
        Ok(Self { header, by_name, files })
    }

    /// The metadata of the file, or of the first shard.
    pub fn metadata(&self) -> &Metadata {
        &self.header.metadata
    }

    /// Every tensor of every shard.
    pub fn tensors(&self) -> &[Tensor] {
        &self.header.tensors
    }

    /// The tensor of that name.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(name).map(|&index| &self.header.tensors[index])
    }

    /// The path of each shard, in order.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(Handle::path)
    }

    /// Decodes `rows` of a tensor into `out`. Rows are counted through all leading dimensions.
    ///
    /// # Errors
    /// If there is no such tensor, `rows` or the length of `out` do not fit it, or the read fails.
    pub fn read_rows(&self, name: &str, rows: Range<usize>, out: &mut [f32]) -> Result<(), Error> {
        let tensor =
            self.tensor(name).ok_or_else(|| Error::new(self.files[0].path(), format!("no tensor {name:?}")))?;
        let file = &self.files[tensor.shard];
        let path = file.path();
        let (kind, columns) = (tensor.kind, tensor.columns());
        if rows.start > rows.end || rows.end > tensor.values() / columns || out.len() != rows.len() * columns {
            let cause = format!("tensor {name:?} {:?} has no rows {rows:?} of {} values", tensor.shape, out.len());
            return Err(Error::new(path, cause));
        }
        let mut offset = tensor.offset + kind.bytes(rows.start * columns) as u64;
        let mut buffer = vec![0; kind.bytes(out.len().min(PIECE))];
        for piece in out.chunks_mut(PIECE) {
            let bytes = &mut buffer[..kind.bytes(piece.len())];
            file.read_at(bytes, offset)
                .map_err(|error| Error { cause: format!("tensor {name:?}: {error}"), ..Error::io(path, &error) })?;
            kind.decode(bytes, piece);
            offset += bytes.len() as u64;
        }
        Ok(())
    }
}
