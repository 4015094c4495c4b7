//! Models on the Hugging Face hub, through the cache and the token that its own tools use.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};

use crate::checkpoint::{self, FileDigest};
use crate::error::{At, abridged};
use crate::origin::is_notice;
use crate::{Error, Result, Runtime, gguf};

const IN_URLS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const MAX_ANSWER_BYTES: u64 = 64 << 20;
const MAX_PAGES: usize = 100;

/// A model repository, as `ORG/NAME[@REVISION][:FILE.gguf]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Repository {
    id: String,
    revision: String,
    file: Option<String>,
}

/// Whether a name from the hub or the user stays inside the folder that it is joined to.
fn stays_inside(name: &str) -> bool {
    !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
}

impl std::str::FromStr for Repository {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (rest, file) = text.trim().split_once(':').map_or((text.trim(), None), |(rest, file)| (rest, Some(file)));
        let (id, revision) = rest.split_once('@').unwrap_or((rest, "main"));
        let is_name = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        let named = id.split_once('/').is_some_and(|(owner, name)| is_name(owner) && is_name(name));
        if !(named && stays_inside(revision) && file.is_none_or(stays_inside)) {
            return Err(Error::Refused(format!("{text:?} is no hub id of the form ORG/NAME or ORG/NAME@REVISION")));
        }
        Ok(Self { id: id.into(), revision: revision.into(), file: file.map(Into::into) })
    }
}

impl std::fmt::Display for Repository {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}@{}", self.id, self.revision)
    }
}

impl Repository {
    fn error(&self, cause: impl ToString) -> Error {
        Error::file(self.to_string().as_ref(), cause)
    }
}

/// One entry of the hub's listing of a repository.
#[derive(Deserialize)]
pub(crate) struct HubFile {
    #[serde(rename = "type")]
    kind: String,
    pub path: String,
    #[serde(default)]
    pub size: u64,
    /// Git's hash.
    oid: String,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
}

impl HubFile {
    /// The hub knows it only for large files.
    pub fn sha256(&self) -> Option<&str> {
        self.lfs.as_ref().map(|lfs| lfs.oid.as_str())
    }

    fn blob(&self) -> &str {
        self.sha256().unwrap_or(&self.oid)
    }
}

fn is_hash(text: &str) -> bool {
    text.len() >= 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn home() -> PathBuf {
    let caches =
        || variable("XDG_CACHE_HOME").map_or(std::env::home_dir().unwrap_or_default().join(".cache"), Into::into);
    variable("HF_HOME").map_or_else(|| caches().join("huggingface"), Into::into)
}

/// A client of the hub.
pub struct Hub {
    endpoint: String,
    token: Option<String>,
    agent: ureq::Agent,
}

impl Hub {
    /// A client of `HF_ENDPOINT`, or of huggingface.co, that sends no token.
    pub fn anonymous() -> Self {
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but the default provider takes minutes to build"
        )]
        let tls = TlsConfig::builder()
            .provider(TlsProvider::Rustls)
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into())
            .root_certs(RootCerts::PlatformVerifier);
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("quantloom/", env!("CARGO_PKG_VERSION")))
            .redirect_auth_headers(ureq::config::RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(30)))
            .timeout_recv_response(Some(Duration::from_secs(300)));
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Self { endpoint: endpoint.trim_end_matches('/').into(), token: None, agent: config.build().into() }
    }

    /// The same with `HF_TOKEN`, or the token that `hf auth login` stored.
    pub fn signed_in() -> Self {
        let path = variable("HF_TOKEN_PATH").map_or_else(|| home().join("token"), Into::into);
        let stored = || checkpoint::read_text(&path).ok().map(|token| token.trim().to_owned());
        Self { token: variable("HF_TOKEN").or_else(stored).filter(|token| !token.is_empty()), ..Self::anonymous() }
    }

    fn get(&self, url: &str, from: u64) -> Result<Response<ureq::Body>, ureq::Error> {
        let headers = [
            self.token.as_ref().map(|token| ("Authorization", format!("Bearer {token}"))),
            (from > 0).then(|| ("Range", format!("bytes={from}-"))),
        ];
        headers
            .into_iter()
            .flatten()
            .fold(self.agent.get(url), |request, (name, value)| request.header(name, value))
            .call()
    }

    fn failure(&self, repository: &Repository, error: ureq::Error) -> Error {
        repository.error(match error {
            ureq::Error::StatusCode(code @ (401 | 403 | 404)) => {
                format!(
                    "{} answers {code}: there is no such model or revision, or it is private or gated",
                    self.endpoint
                )
            }
            other => format!("{} failed: {other}", self.endpoint),
        })
    }

    fn json<T: DeserializeOwned>(repository: &Repository, response: Response<ureq::Body>) -> Result<T> {
        let body = response.into_body().into_with_config().limit(MAX_ANSWER_BYTES).read_to_vec();
        let parsed =
            body.map_err(|e| e.to_string()).and_then(|body| serde_json::from_slice(&body).map_err(|e| e.to_string()));
        parsed.map_err(|error| repository.error(format!("the hub's answer is malformed: {error}")))
    }

    fn revision(&self, repository: &Repository) -> Result<Response<ureq::Body>, ureq::Error> {
        let revision = utf8_percent_encode(&repository.revision, IN_URLS);
        self.get(&format!("{}/api/models/{}/revision/{revision}", self.endpoint, repository.id), 0)
    }

    /// The commit that the revision names, and its files.
    pub(crate) fn list(&self, repository: &Repository) -> Result<(String, Vec<HubFile>)> {
        self.list_from(repository, self.revision(repository))
    }

    fn list_from(
        &self,
        repository: &Repository,
        revision: Result<Response<ureq::Body>, ureq::Error>,
    ) -> Result<(String, Vec<HubFile>)> {
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let commit =
            Self::json::<Revision>(repository, revision.map_err(|error| self.failure(repository, error))?)?.sha;
        let mut next = Some(format!("{}/api/models/{}/tree/{commit}?recursive=true", self.endpoint, repository.id));
        let mut files: Vec<HubFile> = Vec::new();
        for _ in 0..MAX_PAGES {
            // The token goes to the endpoint and nowhere else.
            let Some(url) = next.take_if(|url| url.starts_with(&format!("{}/", self.endpoint))) else { break };
            let response = self.get(&url, 0).map_err(|error| self.failure(repository, error))?;
            let links = response.headers().get("link").and_then(|links| links.to_str().ok()).unwrap_or_default();
            let link = links.split(',').find(|link| link.contains("rel=\"next\""));
            next = link.and_then(|link| Some(link.split_once('<')?.1.split_once('>')?.0.to_owned()));
            files.extend(
                Self::json::<Vec<HubFile>>(repository, response)?.into_iter().filter(|file| file.kind == "file"),
            );
        }
        if next.is_some()
            || !is_hash(&commit)
            || files.iter().any(|file| !stays_inside(&file.path) || !is_hash(file.blob()))
        {
            return Err(repository.error("the hub's listing is malformed, or passes the limit of 100 pages"));
        }
        Ok((commit, files))
    }

    /// A file's contents from byte `from` on, and whether the hub did skip those before.
    pub(crate) fn read(
        &self,
        repository: &Repository,
        commit: &str,
        file: &HubFile,
        from: u64,
    ) -> Result<(impl Read + use<>, bool)> {
        let path: Vec<_> = file.path.split('/').map(|part| utf8_percent_encode(part, IN_URLS).to_string()).collect();
        let url = format!("{}/{}/resolve/{commit}/{}", self.endpoint, repository.id, path.join("/"));
        let response = self.get(&url, from).map_err(|error| self.failure(repository, error))?;
        let skipped = response.status() == 206;
        Ok((response.into_body().into_reader().take(file.size.saturating_add(1)), skipped))
    }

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
        let known = checkpoint::read_text(&reference).unwrap_or(repository.revision.clone());
        let cached = Some(snapshots.join(known.trim()).join(repository.file.as_deref().unwrap_or("")))
            .filter(|path| path.exists());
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
            checkpoint::write_atomically(&reference, |out| out.write_all(commit.as_bytes()))?;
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

/// The model's path within the repository, and the files that it needs.
fn choose<'a>(repository: &Repository, files: &'a [HubFile]) -> Result<(&'a str, Vec<&'a HubFile>)> {
    let describes = |file: &&HubFile| file.path == "README.md" || is_notice(&file.path);
    if repository.file.is_none() && files.iter().any(|file| file.path == "config.json") {
        let of_model = |file: &&HubFile| !file.path.contains('/') && checkpoint::is_model_file(&file.path);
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
