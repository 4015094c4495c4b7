//! Checks that a finished folder is what its manifest and its index say.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

pub use crate::files::MANIFEST_FILE;
use crate::files::{is_litter, is_weight_file, names_in, paths_in, read_json, stays_inside};
use crate::{Error, FileDigest, INDEX_FILE, Reader};

/// The files that a folder's manifest lists.
///
/// # Errors
/// If there is no manifest, it is malformed, or it names something outside the folder.
pub fn listed_files(folder: &Path) -> Result<Vec<FileDigest>, Error> {
    #[derive(Deserialize)]
    struct Listing {
        files: Vec<FileDigest>,
    }
    let path = folder.join(MANIFEST_FILE);
    let files = read_json::<Listing>(&path)?.files;
    match files.iter().find(|file| !stays_inside(&file.name)) {
        Some(file) => Err(Error::new(&path, format!("{:?} is not a file in this folder", file.name))),
        None => Ok(files),
    }
}

/// Every difference between the `listed` files and the names and sizes `found` in a folder, here or elsewhere.
/// `sha256` is asked once, for the listed files that have the right size, and answers in their order.
///
/// Hidden files and Python's caches are no strays, since version control, file managers and loaders leave them.
///
/// # Errors
/// What `sha256` returns.
pub fn compare_files<E>(
    listed: &[FileDigest],
    found: &BTreeMap<String, u64>,
    sha256: impl FnOnce(&[&str]) -> Result<Vec<String>, E>,
) -> Result<Vec<String>, E> {
    let (sized, others): (Vec<_>, Vec<_>) = listed.iter().partition(|file| found.get(&file.name) == Some(&file.bytes));
    let mut problems: Vec<String> = others
        .into_iter()
        .map(|FileDigest { name, bytes, .. }| match found.get(name) {
            Some(size) => format!("{name}: it has {size} bytes, and the manifest says {bytes}"),
            None => format!("{name}: it is in the manifest, but missing"),
        })
        .collect();
    let hashes = sha256(&sized.iter().map(|file| file.name.as_str()).collect::<Vec<_>>())?;
    for (file, hash) in sized.iter().zip(hashes).filter(|(file, hash)| !file.sha256.eq_ignore_ascii_case(hash)) {
        problems.push(format!("{}: its SHA-256 is {hash}, and the manifest says {}", file.name, file.sha256));
    }
    let known: BTreeSet<&str> = listed.iter().map(|file| file.name.as_str()).chain([MANIFEST_FILE]).collect();
    let strays = found.keys().filter(|name| !known.contains(name.as_str()));
    let is_hidden = |part: &str| part.starts_with('.') || part == "__pycache__" || is_litter(part);
    let strays = strays.filter(|name| !name.split('/').any(is_hidden));
    problems.extend(strays.map(|name| format!("{name}: it is not in the manifest")));
    Ok(problems)
}

/// [`compare_files`] for a folder on disk.
///
/// # Errors
/// If the folder or one of the files cannot be read.
pub fn check_files(folder: &Path, listed: &[FileDigest]) -> Result<Vec<String>, Error> {
    let holds_listed = |within: &Path| listed.iter().any(|file| Path::new(&file.name).starts_with(within));
    let mut sizes = BTreeMap::new();
    for path in paths_in(folder, &holds_listed)? {
        if let Ok(found) = folder.join(&path).metadata() {
            sizes.insert(path.to_string_lossy().into_owned(), found.len());
        }
    }
    compare_files(listed, &sizes, |names| {
        let digests = FileDigest::of_all(&names.iter().map(|name| folder.join(name)).collect::<Vec<_>>())?;
        Ok(digests.into_iter().map(|digest| digest.sha256).collect())
    })
}

/// Every way in which a folder's index disagrees with its shards, beyond those that keep `reader` from opening.
///
/// # Errors
/// If the folder or the index cannot be read.
pub fn check_index(folder: &Path, reader: &Reader) -> Result<Vec<String>, Error> {
    let path = folder.join(INDEX_FILE);
    if !path.exists() {
        return Ok(Vec::from_iter((reader.paths().count() > 1).then(|| format!("{INDEX_FILE}: it is missing"))));
    }
    let (index, mut problems): (serde_json::Value, _) = (read_json(&path)?, Vec::new());
    for name in names_in(folder)?.iter().filter_map(|name| name.to_str()) {
        match (is_weight_file(name), reader.paths().any(|path| path.ends_with(name))) {
            (true, false) => problems.push(format!("{name}: it is not in the index, but mlx-lm would load it")),
            (false, true) => problems.push(format!("{name}: it is in the index, but mlx-lm would not load it")),
            _ => {}
        }
    }
    for name in reader.entries().keys() {
        let file = reader.path_of(name).file_name().unwrap_or_default().to_string_lossy();
        if index["weight_map"][name] != *file {
            problems.push(format!("{INDEX_FILE}: it does not place tensor {name:?} in {file}"));
        }
    }
    let total: u64 = reader.entries().values().map(|entry| entry.bytes).sum();
    if let Some(stated) = index["metadata"]["total_size"].as_u64().filter(|&stated| stated != total) {
        problems.push(format!("{INDEX_FILE}: its total_size is {stated}, but the tensors take {total} bytes"));
    }
    Ok(problems)
}
