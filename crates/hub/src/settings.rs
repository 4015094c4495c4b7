use std::ffi::OsString;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::{Path, PathBuf};
use std::time::Duration;

use quantloom_checkpoint::files::read_text;

use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::proxy::Proxies;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// Where the hub and its cache are, and how to reach it. It is not `Debug`, so that the token stays out of logs.
#[derive(Clone)]
pub struct Settings {
    /// The hub's URL, without a closing slash: `HF_ENDPOINT`.
    pub endpoint: String,
    /// `HF_TOKEN`, or what `hf auth login` stored.
    pub token: Option<String>,
    /// `HF_HUB_CACHE`, or `hub` in `HF_HOME`.
    pub cache: PathBuf,
    /// Whether to make no request at all: `HF_HUB_OFFLINE`.
    pub offline: bool,
    /// Whether snapshots link to their files where the file system can: the opposite of `HF_HUB_DISABLE_SYMLINKS`.
    pub symlinks: bool,
    /// The longest silence in a request about a repository: `HF_HUB_ETAG_TIMEOUT`.
    pub api_timeout: Duration,
    /// The longest silence in a download: `HF_HUB_DOWNLOAD_TIMEOUT`.
    pub download_timeout: Duration,
    /// The pause before the first of five retries, by default a second. It doubles up to eight times this.
    pub first_wait: Duration,
    /// The most that one request asks for, by default 256 MiB. The hub refuses to send its largest files in one piece.
    pub range_bytes: u64,
    pub(crate) proxies: Proxies,
}

impl Settings {
    /// The settings that `huggingface_hub` would take from this process's environment.
    ///
    /// # Errors
    /// If a variable is malformed, or a stored token cannot be read.
    pub fn from_environment() -> Result<Self> {
        Self::from_variables(std::env::vars_os())
    }

    /// The same from these variables alone.
    ///
    /// # Errors
    /// As [`from_environment`](Self::from_environment).
    pub fn from_variables(
        variables: impl IntoIterator<Item = (impl Into<OsString>, impl Into<OsString>)>,
    ) -> Result<Self> {
        let environment = Environment(variables.into_iter().map(|(name, value)| (name.into(), value.into())).collect());
        let caches = environment.first(&["XDG_CACHE_HOME"])?.unwrap_or("~/.cache");
        let home = environment.path(&["HF_HOME"], &format!("{caches}/huggingface"))?;
        let endpoint = environment.first(&["HF_ENDPOINT"])?.unwrap_or("https://huggingface.co");
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token(&environment, &home)?,
            cache: environment.path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"], &format!("{home}/hub"))?.into(),
            offline: environment.flag(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])?,
            symlinks: !environment.flag(&["HF_HUB_DISABLE_SYMLINKS"])?,
            api_timeout: environment.timeout("HF_HUB_ETAG_TIMEOUT")?.unwrap_or(DEFAULT_TIMEOUT),
            download_timeout: environment.timeout("HF_HUB_DOWNLOAD_TIMEOUT")?.unwrap_or(DEFAULT_TIMEOUT),
            first_wait: Duration::from_secs(1),
            range_bytes: 256 << 20,
            proxies: Proxies::from_environment(&environment)?,
        })
    }
}

fn token(environment: &Environment, home: &str) -> Result<Option<String>> {
    if environment.flag(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"])? {
        return Ok(None);
    }
    let path = PathBuf::from(environment.path(&["HF_TOKEN_PATH"], &format!("{home}/token"))?);
    let token = if let Some(profile) = environment.first(&["HF_PROFILE"])? {
        token_of_profile(&path.with_file_name("stored_tokens"), profile)?
    } else if let Some(token) = environment.first(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])? {
        token.to_owned()
    } else {
        read_if_present(&path)?
    };
    let token = token.trim().replace(['\r', '\n'], "");
    Ok((!token.is_empty()).then_some(token))
}

/// Looks into an INI file with a section for each stored token.
fn token_of_profile(path: &Path, profile: &str) -> Result<String> {
    let stored = read_if_present(path)?;
    let heading = format!("[oauth-{profile}]");
    let after_heading = stored.lines().map(str::trim).skip_while(|&line| line != heading).skip(1);
    let mut fields = after_heading.take_while(|line| !line.starts_with('[')).filter_map(|line| line.split_once('='));
    match fields.find(|(key, _)| key.trim() == "hf_token") {
        Some((_, token)) => Ok(token.to_owned()),
        None => Err(Error::bad_input(format!("HF_PROFILE: {} holds no profile {profile:?}", path.display()))),
    }
}

fn read_if_present(path: &Path) -> Result<String> {
    match read_text(path) {
        Err(error) if matches!(error.io_kind, Some(NotFound | NotADirectory)) => Ok(String::new()),
        text => Ok(text?),
    }
}
