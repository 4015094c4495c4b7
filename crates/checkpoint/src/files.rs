//! The small files beside the weights.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use crate::{At, Error};

/// The name of a folder's manifest: a JSON object whose `files` are the [`FileDigest`](crate::FileDigest)s of the others.
pub const MANIFEST_FILE: &str = "quantloom.json";
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// A file's bytes.
///
/// # Errors
/// If it cannot be read or passes 256 MiB.
pub fn read_small(path: &Path) -> Result<Vec<u8>, Error> {
    let (file, mut bytes) = (File::open(path).at(path)?, Vec::new());
    let stated = file.metadata().at(path)?.len();
    if stated > MAX_TEXT_BYTES
        || file.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes).at(path)? as u64 > MAX_TEXT_BYTES
    {
        return Err(Error::new(path, "the file passes the limit of 256 MiB for text"));
    }
    Ok(bytes)
}

/// A text file without its byte order mark, and with `\n` for any line end.
///
/// # Errors
/// As [`read_small`], and if it is neither UTF-8 nor marked as UTF-16.
pub fn read_text(path: &Path) -> Result<String, Error> {
    match encoding_rs::UTF_8.decode(&read_small(path)?) {
        (text, _, false) => Ok(text.replace("\r\n", "\n").replace('\r', "\n")),
        _ => Err(Error::new(path, "the file is not valid UTF-8; save it as UTF-8")),
    }
}

/// Parses JSON that came from `path`.
///
/// # Errors
/// With the line and column, if it does not describe a `T` or nests more than 128 deep.
pub fn parse_json<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T, Error> {
    serde_json::from_str(text).at(path)
}

/// Reads a JSON file.
///
/// # Errors
/// As [`read_text`] and [`parse_json`].
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T, Error> {
    parse_json(path, &read_text(path)?)
}

fn temporary_beside(path: &Path) -> Result<tempfile::NamedTempFile, Error> {
    let folder = path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let file = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o666)).tempfile_in(folder);
    file.map_err(|error| Error {
        cause: format!("cannot write in its folder: {}", error.kind()),
        ..Error::io(path, &error)
    })
}

/// Finds out before a long job whether [`write_atomically`] could and should create `path`. A slip of the keyboard
/// must not cost a model, so only an empty file or an earlier one of the same `kind` may be replaced.
///
/// # Errors
/// If something else is there, or the folder is missing or read-only.
pub fn check_replaceable(path: &Path, kind: &str, is_of_kind: impl FnOnce() -> bool) -> Result<(), Error> {
    if path.metadata().is_ok_and(|found| !found.is_file() || (found.len() > 0 && !is_of_kind())) {
        return Err(Error::new(path, format!("it exists and is not {kind}, so it is never replaced")));
    }
    temporary_beside(path).map(drop)
}

/// Writes one file so that it appears whole or not at all.
///
/// # Errors
/// If `write` or the file system fails. An earlier file at `path` is then untouched.
pub fn write_atomically(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Error> {
    let file = temporary_beside(path)?;
    let mut out = BufWriter::new(file.as_file());
    write(&mut out).and_then(|()| out.flush()).and_then(|()| quantloom_files::flush(file.as_file())).at(path)?;
    drop(out);
    file.persist(path).map(drop).map_err(|failure| Error::io(path, &failure.error))
}

/// Checks that the file system of `folder` has `bytes` free. The error is about `purpose`.
///
/// # Errors
/// With the amounts needed and free, and [`io::ErrorKind::StorageFull`].
pub fn check_space(folder: &Path, bytes: u64, purpose: &Path) -> Result<(), Error> {
    let free = fs4::available_space(folder).at(folder)?;
    if bytes <= free {
        return Ok(());
    }
    let cause = format!("not enough disk space: {bytes} bytes are needed, {free} are free");
    Err(Error { io_kind: Some(io::ErrorKind::StorageFull), ..Error::new(purpose, cause) })
}

/// The files that loaders read beside the weights.
pub const SIDE_FILES: [&str; 13] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "preprocessor_config.json",
    crate::INDEX_FILE,
];

/// Whether a file of this name is part of the model in its folder.
pub fn is_model_file(name: &str) -> bool {
    let is_template = name.starts_with("additional_chat_templates/") && name.ends_with(".jinja");
    SIDE_FILES.contains(&name) || is_template || name == MANIFEST_FILE || is_weight_file(name)
}

/// mlx-lm loads every file that matches this, whatever the index says.
pub(crate) fn is_weight_file(name: &str) -> bool {
    name.starts_with("model") && name.ends_with(".safetensors") && !name.contains('/')
}

/// Whether `name` can only mean a file directly inside a folder.
pub(crate) fn is_plain_name(name: &str) -> bool {
    Path::new(name).file_name() == Some(name.as_ref())
}

/// Whether `name` can only mean a file inside a folder, at any depth.
pub(crate) fn stays_inside(name: &str) -> bool {
    name.split('/').all(is_plain_name)
}

/// Whether Finder or another file manager leaves a file of this name in any folder that it shows.
pub(crate) fn is_litter(name: &str) -> bool {
    name.starts_with("._") || [".DS_Store", ".localized", "Icon\r", "Thumbs.db"].contains(&name)
}

/// The paths of what is in a folder, from there and sorted. A subfolder that `enter` accepts stands for its contents.
pub(crate) fn paths_in(folder: &Path, enter: &dyn Fn(&Path) -> bool) -> Result<Vec<PathBuf>, Error> {
    let mut paths = Vec::new();
    let mut waiting = vec![PathBuf::new()];
    while let Some(within) = waiting.pop() {
        for name in names_in(&folder.join(&within))? {
            let path = within.join(name);
            let is_folder = folder.join(&path).symlink_metadata().is_ok_and(|found| found.is_dir());
            if is_folder && enter(&path) { waiting.push(path) } else { paths.push(path) }
        }
    }
    paths.sort();
    Ok(paths)
}

/// The names in a folder, sorted.
pub(crate) fn names_in(folder: &Path) -> Result<Vec<std::ffi::OsString>, Error> {
    let names = folder.read_dir().at(folder)?.map(|entry| entry.map(|entry| entry.file_name()));
    let mut names = names.collect::<Result<Vec<_>, _>>().at(folder)?;
    names.sort();
    Ok(names)
}
