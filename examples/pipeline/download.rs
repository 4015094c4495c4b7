//! Brings a hub model into the cache that the hub's own tools use.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use crate::checkpoint::{self, FileDigest};
use crate::error::{At, abridged};
use crate::hub::{HubFile, home, variable};
use crate::licence::is_notice;
use crate::{Hub, Repository, Result, Runtime, gguf};

impl Hub {
    /// `source` itself if it is on disk or is no hub id, and otherwise what [`fetch`](Self::fetch) gives.
    ///
    /// # Errors
    /// As `fetch`.
    pub fn locate(source: &Path, runtime: &Runtime) -> Result<PathBuf> {
        // A mistyped path should neither be sent to the hub nor be blamed on it.
        let local = source.components().next().is_some_and(|first| Path::new(&first).exists());
        let repository = source.to_str().and_then(|text| text.parse::<Repository>().ok()).filter(|repository| {
            !local && ![".gguf", ".safetensors", ".json"].iter().any(|end| repository.id.to_lowercase().ends_with(end))
        });
        repository.map_or_else(|| Ok(source.to_owned()), |repository| Self::signed_in().fetch(&repository, runtime))
    }

    /// Brings a model into the hub's cache (`HF_HUB_CACHE`, or `hub` in `HF_HOME`) and returns its path there. An
    /// interrupted download goes on where it stopped. With `HF_HUB_OFFLINE`, or if the hub cannot be reached, the
    /// cache alone is used.
    ///
    /// # Errors
    /// If there is no such model, it holds several GGUFs and none was named, or a download fails or is damaged.
    pub fn fetch(&self, repository: &Repository, runtime: &Runtime) -> Result<PathBuf> {
        let cache = variable("HF_HUB_CACHE").map_or_else(|| home().join("hub"), Into::into);
        let folder = cache.join(format!("models--{}", repository.id.replace('/', "--")));
        let (reference, snapshots) = (folder.join("refs").join(&repository.revision), folder.join("snapshots"));
        let known = checkpoint::files::read_text(&reference).unwrap_or(repository.revision.clone());
        let cached = cached(&snapshots.join(known.trim()), repository);
        if variable("HF_HUB_OFFLINE").is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase()))
        {
            return cached.ok_or_else(|| repository.error("it is not in the cache, and HF_HUB_OFFLINE is set"));
        }
        let (commit, files) = match (self.revision(repository), cached) {
            (Err(error), Some(cached)) if !matches!(error, ureq::Error::StatusCode(..500)) => {
                runtime.note(format!("{}, so the cached copy is used", self.failure(repository, error)));
                return Ok(cached);
            }
            (answer, _) => self.list_from(repository, answer)?,
        };
        let (snapshot, (model, wanted)) = (snapshots.join(&commit), choose(repository, &files)?);
        for file in wanted.into_iter().filter(|file| !snapshot.join(&file.path).exists()) {
            let (link, blob) = (snapshot.join(&file.path), Path::new("blobs").join(file.blob()));
            self.download(repository, &commit, file, &folder.join(&blob), runtime)?;
            let up: PathBuf = std::iter::repeat_n("..", 1 + Path::new(&file.path).components().count()).collect();
            fs::create_dir_all(link.with_file_name("")).at(&link)?;
            std::os::unix::fs::symlink(up.join(blob), &link)
                .or_else(|e| if link.exists() { Ok(()) } else { Err(e) })
                .at(&link)?;
        }
        if commit != repository.revision && commit != known.trim() {
            fs::create_dir_all(reference.with_file_name("")).at(&reference)?;
            checkpoint::files::write_atomically(&reference, |out| out.write_all(commit.as_bytes()))?;
        }
        Ok(snapshot.join(model))
    }

    fn download(
        &self,
        repository: &Repository,
        commit: &str,
        file: &HubFile,
        blob: &Path,
        runtime: &Runtime,
    ) -> Result<()> {
        if blob.exists() {
            return Ok(());
        }
        let partial = blob.with_extension("partial");
        fs::create_dir_all(blob.with_file_name("")).at(blob)?;
        let mut out = File::options().create(true).append(true).open(&partial).at(&partial)?;
        out.lock().at(&partial)?;
        if blob.exists() {
            return Ok(());
        }
        let have = out.metadata().at(&partial)?.len();
        if have < file.size {
            let (mut body, skipped) = self.read(repository, commit, file, have)?;
            out.set_len(if skipped { have } else { 0 }).at(&partial)?;
            runtime.progress.stage(&format!("downloading {}", file.path), file.size - if skipped { have } else { 0 });
            let mut buffer = vec![0; 1 << 20];
            let broken = |error| repository.error(format!("{}: {error}; run again to go on", file.path));
            while let read @ 1.. = body.read(&mut buffer).map_err(broken)? {
                out.write_all(&buffer[..read]).at(&partial)?;
                runtime.progress.advance(read as u64);
            }
        }
        let found = FileDigest::of(&partial)?;
        if found.bytes != file.size || file.sha256().is_some_and(|sha256| sha256 != found.sha256) {
            fs::remove_file(&partial).at(&partial)?;
            return Err(
                repository.error(format!("{} arrived with another size or SHA-256 than the hub lists", file.path))
            );
        }
        fs::rename(&partial, blob).at(blob)
    }
}

/// The model in a snapshot. A set of GGUF shards may be named without their numbers.
fn cached(snapshot: &Path, repository: &Repository) -> Option<PathBuf> {
    let path = snapshot.join(repository.file.as_deref().unwrap_or(""));
    if path.exists() || repository.file.is_none() {
        return path.exists().then_some(path);
    }
    let set = |path: &Path| gguf::set_name(&path.to_string_lossy()).to_owned();
    let siblings = path.parent()?.read_dir().ok()?.flatten().map(|entry| entry.path());
    siblings.filter(|sibling| set(sibling) == set(&path)).min()
}

/// The model's path within the repository, and the files that it needs.
fn choose<'a>(repository: &Repository, files: &'a [HubFile]) -> Result<(&'a str, Vec<&'a HubFile>)> {
    let describes = |file: &&HubFile| file.path == "README.md" || is_notice(&file.path);
    if repository.file.is_none() && files.iter().any(|file| file.path == "config.json") {
        // An index may give its shards any name. Beside the usual names, other weights are a second copy.
        let is_weights = |file: &HubFile| !file.path.contains('/') && file.path.ends_with(".safetensors");
        let usual = |file: &HubFile| !file.path.contains('/') && checkpoint::files::is_model_file(&file.path);
        let renamed = !files.iter().any(|file| usual(file) && is_weights(file));
        let of_model = |file: &&HubFile| usual(file) || (renamed && is_weights(file));
        let wanted: Vec<_> = files.iter().filter(|file| of_model(file) || describes(file)).collect();
        if wanted.iter().any(|file| file.path.ends_with(".safetensors")) {
            return Ok(("", wanted));
        }
    }
    let named = |file: &&HubFile| {
        repository.file.as_ref().is_none_or(|name| gguf::set_name(name) == gguf::set_name(&file.path))
    };
    let shards: Vec<_> =
        files.iter().filter(|file| file.path.to_lowercase().ends_with(".gguf")).filter(named).collect();
    let sets: BTreeSet<_> = shards.iter().map(|file| gguf::set_name(&file.path)).collect();
    match sets.len() {
        0 => Err(repository.error(
            repository
                .file
                .as_ref()
                .map_or("it holds no safetensors or GGUF model".into(), |name| format!("it holds no GGUF {name:?}")),
        )),
        1 => Ok((&shards[0].path, files.iter().filter(describes).chain(shards).collect())),
        _ => {
            let names: Vec<_> = sets.iter().map(|set| format!("{set}.gguf")).collect();
            Err(repository.error(format!(
                "name one of its GGUFs, as in {}:FILE.gguf: {}",
                repository.id,
                abridged(&names)
            )))
        }
    }
}
