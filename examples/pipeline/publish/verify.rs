//! Checks that a build is whole and consistent, on disk or on the hub.

use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use super::card::README;
use super::manifest::Manifest;
use crate::checkpoint::audit::MANIFEST_FILE;
use crate::checkpoint::{self, Reader};
use crate::error::At;
use crate::source::{Companions, Container, Head, Source};
use crate::{Result, Runtime, Stage, arch, mtp};

/// What a verification found.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Verification {
    /// The checks that were made.
    pub checked: Vec<String>,
    /// Those that do not apply or could not be made, and why.
    pub skipped: Vec<String>,
    /// What is wrong. Each names its file.
    pub problems: Vec<String>,
}

impl Verification {
    fn check(&mut self, what: impl Into<String>, found: Result<Vec<String>>) {
        self.checked.push(what.into());
        self.problems.extend(found.unwrap_or_else(|error| vec![error.to_string()]));
    }
}

/// Checks an MLX build from any tool: its files against its manifest, its index against its shards, its config
/// against its tensors, and its MTP head.
///
/// # Errors
/// If `folder` is no folder. Everything else is in [`Verification::problems`].
pub fn verify(folder: &Path, runtime: &Runtime) -> Result<Verification> {
    folder.read_dir().at(folder)?;
    let mut found = Verification::default();
    if folder.join(MANIFEST_FILE).exists() {
        runtime.begin(Stage::Hashing, "hashing", 1)?;
        let problems =
            Manifest::read(folder).and_then(|manifest| Ok(checkpoint::audit::check_files(folder, &manifest.files)?));
        found.check("sizes and hashes against the manifest", problems);
    } else if card_names_manifest(folder) {
        found.problems.push(format!("{MANIFEST_FILE}: the model card names it, but it is missing"));
    } else {
        found.skipped.push(format!("hashes: there is no {MANIFEST_FILE}"));
    }
    match open(folder) {
        Ok((reader, config)) => {
            let index_problems = checkpoint::audit::check_index(folder, &reader);
            found.check("the index against the shards", index_problems.map_err(Into::into));
            found.check("the MTP head", head_problems(&reader));
            check_config(&mut found, folder, reader, config, runtime);
        }
        Err(error) => {
            found.problems.push(error.to_string());
            found.skipped.push("index, config and MTP head: the files cannot be opened".into());
        }
    }
    Ok(found)
}

fn card_names_manifest(folder: &Path) -> bool {
    checkpoint::files::read_text(&folder.join(README)).is_ok_and(|card| card.contains(MANIFEST_FILE))
}

fn open(folder: &Path) -> Result<(Reader, Value)> {
    let reader = Reader::open(folder)?;
    let config: serde_json::Map<_, _> = checkpoint::files::read_json(&folder.join("config.json"))?;
    Ok((reader, config.into()))
}

fn check_config(found: &mut Verification, folder: &Path, reader: Reader, config: Value, runtime: &Runtime) {
    if config["quantization"].get("mode").is_some_and(|mode| mode != "affine") {
        found.skipped.push("the config against the tensors: the quantization is not affine".into());
        return;
    }
    let mut problems = config_problems(folder, &config, &reader);
    let own_code = config["model_file"].as_str();
    match arch::Model::from_config(&config) {
        Ok(model) if own_code.is_some() && own_code != model.model_file.map(|(name, _)| name) => {
            found.skipped.push("names and shapes: the build's own model_file decides them".into());
        }
        Err(error @ arch::Error::Architecture { .. }) => found.skipped.push(format!("names and shapes: {error}")),
        _ => {
            let opened = Source::open(folder, &Head::Keep, runtime).and_then(|source| Companions::of(&source));
            found.check("the config against the tensors, and the tokenizer", opened.map(|_| Vec::new()));
            found.problems.append(&mut problems);
            return;
        }
    }
    problems.extend(Container::of_safetensors(reader, &config).err().map(|error| error.to_string()));
    found.check("the quantization table against the tensors", Ok(problems));
}

/// What makes mlx-lm refuse a config although every tensor has a shape that fits it.
fn config_problems(folder: &Path, config: &Value, reader: &Reader) -> Vec<String> {
    let stored = |module: &str, part| reader.entries().contains_key(&format!("{module}.{part}"));
    let mut problems = Vec::new();
    for (module, entry) in config["quantization"].as_object().into_iter().flatten() {
        if entry.is_object() && stored(module, "weight") && !stored(module, "scales") {
            problems.push(format!("config.json: it quantizes {module}, which is stored in float"));
        }
    }
    if let Some(name) = config["model_file"].as_str().filter(|name| !folder.join(name).is_file()) {
        problems.push(format!("config.json: its model_file {name:?} is missing"));
    }
    problems
}

pub(crate) fn head_problems(reader: &Reader) -> Result<Vec<String>> {
    let beside = |name: &str| reader.path_of("").with_file_name(name);
    let index_path = beside(checkpoint::INDEX_FILE);
    let index = if index_path.exists() { checkpoint::files::read_json(&index_path)? } else { Value::Null };
    let config = checkpoint::files::read_json(&beside("config.json"))?;
    let mut stored = Vec::new();
    for (name, entry) in reader.entries() {
        let file = reader.path_of(name).file_name().and_then(|file| file.to_str()).unwrap_or_default();
        stored.push(mtp::Stored { name, shape: &entry.shape, file });
    }
    Ok(mtp::check(&config, &index, &stored))
}

/// Compares a published repository's sizes and hashes with the manifest in `folder`, or without one, with the manifest
/// that the repository holds. No token is sent, so this sees what a stranger would. The hub lists the hashes of large
/// files, and small ones are downloaded.
///
/// # Errors
/// If the repository or a manifest cannot be read.
#[cfg(feature = "hub")]
pub fn verify_remote(repository: &crate::source::Repository, folder: Option<&Path>) -> Result<Verification> {
    let hub = crate::source::Hub::anonymous();
    let client = hub.client()?;
    let listener = |_: quantloom_hub::Event| std::ops::ControlFlow::Continue(());
    let listing = client.list(repository, &listener)?;
    let download = |name: &str| client.read(repository, &listing, name, &listener);

    let place = std::path::PathBuf::from(repository.to_string());
    let listed = match folder {
        Some(folder) => {
            let mut files = Manifest::read(folder)?.files;
            files.push(checkpoint::FileDigest::of(&folder.join(MANIFEST_FILE))?);
            files
        }
        None if listing.files.contains_key(MANIFEST_FILE) => {
            let path = place.join(MANIFEST_FILE);
            let text = String::from_utf8(download(MANIFEST_FILE)?).at(&path)?;
            Manifest::parse(&path, &text)?.files
        }
        None => {
            let cause = format!("it holds no {MANIFEST_FILE}; name a local build to compare it with");
            return Err(crate::Error::file(&place, cause));
        }
    };
    let sha256 = |name: &&str| match &listing.files[*name].sha256 {
        Some(known) => Ok(known.clone()),
        None => Ok(checkpoint::sha256(&download(name)?)),
    };
    let sizes = listing.files.iter().map(|(name, file)| (name.clone(), file.size)).collect();
    let problems =
        checkpoint::audit::compare_files(&listed, &sizes, |names| names.iter().map(sha256).collect::<Result<_>>())?;
    let checked = format!("sizes and hashes of {} files at commit {}", listed.len(), listing.commit);
    Ok(Verification { checked: vec![checked], skipped: Vec::new(), problems })
}
