//! Which files of a folder hold its model.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use crate::files::{is_plain_name, is_weight_file, names_in, read_json};
use crate::{At, Error, INDEX_FILE, Reader};

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Reader {
    /// Opens one file, or a folder: the files that its index names, or without one every `model*.safetensors`.
    ///
    /// # Errors
    /// If a shard is missing, truncated or malformed, a header passes 100 MiB, a tensor is stored twice, or the index
    /// names a tensor that no shard holds.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        let (path, mut reader) = (path.as_ref(), Self::default());
        if !path.metadata().at(path)?.is_dir() {
            reader.add(path)?;
            return Ok(reader);
        }
        let index_path = path.join(INDEX_FILE);
        let index: Option<Index> = index_path.exists().then(|| read_json(&index_path)).transpose()?;
        let names: BTreeSet<String> = match &index {
            Some(index) => index.weight_map.values().cloned().collect(),
            None => names_in(path)?
                .into_iter()
                .filter_map(|name| name.into_string().ok())
                .filter(|n| is_weight_file(n))
                .collect(),
        };
        if names.is_empty() {
            return Err(Error::new(path, "the folder holds no model*.safetensors"));
        }
        for name in names {
            if !is_plain_name(&name) {
                return Err(Error::new(&index_path, format!("{name:?} is not a file in this folder")));
            }
            reader.add(&path.join(name))?;
        }
        match index.iter().flat_map(|index| &index.weight_map).find(|(name, _)| !reader.entries.contains_key(*name)) {
            Some((name, file)) => Err(Error::new(&index_path, format!("tensor {name:?} is not in {file}"))),
            None => Ok(reader),
        }
    }
}
