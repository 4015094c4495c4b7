//! Finds the files of a shard set and checks that they belong together.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use quantloom_files::Handle;

use crate::{Error, Header, Value};

impl Header {
    /// Reads only the headers of the file, shard set or folder at `path`. The tensor data may be absent.
    ///
    /// # Errors
    /// As [`Gguf::open`](crate::Gguf::open), except that truncated data is not one.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Ok(open(path.as_ref())?.0)
    }
}

/// The joined header, and each shard's handle.
pub(crate) fn open(path: &Path) -> Result<(Header, Vec<Handle>), Error> {
    let paths = if path.is_dir() { in_folder(path)? } else { siblings(path) };
    let count = paths.len();
    let mut joined = Header::default();
    let mut files = Vec::new();
    for (index, shard) in paths.into_iter().enumerate() {
        let unreadable = |error| match count {
            1 => Error::io(&shard, &error),
            _ => Error {
                cause: format!("shard {} of {count} is missing or unreadable: {error}", index + 1),
                ..Error::io(&shard, &error)
            },
        };
        files.push(Handle::open(&shard).map_err(unreadable)?);
        let stream = BufReader::new(File::open(&shard).map_err(unreadable)?);
        let header = Header::parse(stream).map_err(|cause| Error::new(&shard, cause))?;
        let number = |key| header.metadata.get(key).and_then(Value::as_u64);
        let (no, of) = (number("split.no").unwrap_or(0), number("split.count").unwrap_or(1).max(1));
        if (no, of) != (index as u64, count as u64) {
            let cause = format!(
                "its header says shard {} of {of}, but its name says {} of {count}; \
                 shards must keep their names, STEM-00001-of-{of:05}.gguf and so on",
                no.saturating_add(1),
                index + 1
            );
            return Err(Error::new(&shard, cause));
        }
        if index == 0 {
            joined.metadata = header.metadata;
        }
        joined.tensors.extend(header.tensors.into_iter().map(|tensor| crate::Tensor { shard: index, ..tensor }));
    }
    let found = joined.tensors.len() as u64;
    if let Some(stated) = joined.metadata.get("split.tensors.count").and_then(Value::as_u64)
        && stated != found
    {
        return Err(Error::new(path, format!("the shards hold {found} tensors, but split.tensors.count is {stated}")));
    }
    if let Some(name) = joined.repeated_name() {
        return Err(Error::new(path, format!("tensor {name:?} appears twice")));
    }
    Ok((joined, files))
}

/// The parts of a shard's name: what stands before its number, how many shards there are, and its extension.
fn numbered(name: &str) -> Option<(&str, u16, &str)> {
    let (stem, extension) = name.rsplit_once('.')?;
    let (rest, total) = stem.rsplit_once("-of-")?;
    let (prefix, number) = rest.rsplit_once('-')?;
    let parse = |digits: &str| digits.parse::<u16>().ok().filter(|&n| n > 0 && digits.len() == 5);
    Some((prefix, parse(number).and(parse(total))?, extension))
}

/// What all shards of a set are called, without their numbers and their extension.
pub fn set_name(file: &str) -> &str {
    let lone =
        || file.rsplit_once('.').filter(|(_, extension)| extension.eq_ignore_ascii_case("gguf")).map(|(stem, _)| stem);
    numbered(file).map(|(prefix, ..)| prefix).or_else(lone).unwrap_or(file)
}

/// Every shard of the set that `path` names, or `path` alone.
fn siblings(path: &Path) -> Vec<PathBuf> {
    match path.file_name().and_then(|name| numbered(name.to_str()?)) {
        Some((prefix, count, extension)) => {
            (1..=count).map(|n| path.with_file_name(format!("{prefix}-{n:05}-of-{count:05}.{extension}"))).collect()
        }
        None => vec![path.to_owned()],
    }
}

/// The one model in a folder. Publishers keep an imatrix, a vision projector or an MTP head beside it.
fn in_folder(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let mut firsts = Vec::new();
    for entry in folder.read_dir().map_err(|error| Error::io(folder, &error))? {
        let path = entry.map_err(|error| Error::io(folder, &error))?.path();
        let hidden = path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        if !hidden && path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf")) {
            firsts.push(siblings(&path).swap_remove(0));
        }
    }
    firsts.sort();
    firsts.dedup();
    if firsts.len() > 1 {
        firsts.retain(|first| !is_companion(first));
    }
    match firsts.as_slice() {
        [] => Err(Error::new(folder, "the folder holds no GGUF model")),
        [first] => Ok(siblings(first)),
        several => {
            let names: Vec<_> = several.iter().filter_map(|path| path.file_name()?.to_str()).collect();
            Err(Error::new(folder, format!("the folder holds several models; name one of {}", names.join(", "))))
        }
    }
}

/// Whether a complete file lacks the first block, or says that it is not a model.
fn is_companion(path: &Path) -> bool {
    Header::open(path).is_ok_and(|header| {
        header.metadata.get("general.type").and_then(Value::as_str).is_some_and(|kind| kind != "model")
            || !header.tensors.iter().any(|tensor| tensor.name.starts_with("blk.0."))
    })
}
