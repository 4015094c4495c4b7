//! A client of the Hugging Face hub: ids, tokens, listings and reads.

use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};

use crate::{Error, Result, checkpoint};

const IN_URLS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const MAX_ANSWER_BYTES: u64 = 64 << 20;
const MAX_PAGES: usize = 100;

/// A model repository, as `ORG/NAME[@REVISION][:FILE.gguf]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Repository {
    pub(crate) id: String,
    pub(crate) revision: String,
    pub(crate) file: Option<String>,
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
    pub(crate) fn error(&self, cause: impl ToString) -> Error {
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

    pub(crate) fn blob(&self) -> &str {
        self.sha256().unwrap_or(&self.oid)
    }
}

fn is_hash(text: &str) -> bool {
    text.len() >= 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(crate) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub(crate) fn home() -> PathBuf {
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
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but the default takes minutes to build")]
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
        let stored = || checkpoint::files::read_text(&path).ok().map(|token| token.trim().to_owned());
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

    pub(crate) fn failure(&self, repository: &Repository, error: ureq::Error) -> Error {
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

    pub(crate) fn revision(&self, repository: &Repository) -> Result<Response<ureq::Body>, ureq::Error> {
        let revision = utf8_percent_encode(&repository.revision, IN_URLS);
        self.get(&format!("{}/api/models/{}/revision/{revision}", self.endpoint, repository.id), 0)
    }

    /// The commit that the revision names, and its files.
    pub(crate) fn list(&self, repository: &Repository) -> Result<(String, Vec<HubFile>)> {
        self.list_from(repository, self.revision(repository))
    }

    pub(crate) fn list_from(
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
}
