//! Hub ids as sources, through `quantloom-hub`.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

pub use quantloom_hub::Repository;
use quantloom_hub::{Client, Event, Settings};

use super::licence::states_licence;
use crate::progress::Meter;
use crate::{Error, Result, Runtime, Stage};

impl From<quantloom_hub::Error> for Error {
    fn from(error: quantloom_hub::Error) -> Self {
        if error.kind() == quantloom_hub::ErrorKind::Cancelled { Self::Cancelled } else { Self::Hub(error) }
    }
}

/// A client of the Hugging Face hub, set up by the environment variables that the hub's own tools read.
pub struct Hub {
    /// A malformed variable is reported when the client is first used.
    client: Result<Client, quantloom_hub::Error>,
}

impl Hub {
    /// A client of `HF_ENDPOINT`, or of huggingface.co, that sends no token.
    pub fn anonymous() -> Self {
        let no_token = ("HF_HUB_DISABLE_IMPLICIT_TOKEN".into(), "1".into());
        Self { client: Settings::from_variables(std::env::vars_os().chain([no_token])).map(Client::new) }
    }

    /// The same with `HF_TOKEN`, or the token that `hf auth login` stored.
    pub fn signed_in() -> Self {
        Self { client: Settings::from_environment().map(Client::new) }
    }

    /// `source` itself if it is on disk or is no hub id, and otherwise what [`fetch`](Self::fetch) gives.
    ///
    /// # Errors
    /// As `fetch`.
    pub fn locate(source: &Path, runtime: &Runtime) -> Result<PathBuf> {
        match source.to_str().map(str::parse) {
            Some(Ok(repository)) if !looks_like_path(source, &repository) => {
                Self::signed_in().fetch(&repository, runtime)
            }
            _ => Ok(source.to_owned()),
        }
    }

    /// Brings a model and its licence into the hub's cache (`HF_HUB_CACHE`, or `hub` in `HF_HOME`) and returns its path
    /// there. An interrupted download goes on where it stopped. With `HF_HUB_OFFLINE`, or if the hub cannot be reached,
    /// a cache that holds all of the model serves.
    ///
    /// # Errors
    /// If there is no such model, several of its GGUFs fit the id, or a download keeps failing or is damaged.
    pub fn fetch(&self, repository: &Repository, runtime: &Runtime) -> Result<PathBuf> {
        let download = Mutex::default();
        let listener = |event: Event| match pass_on(event, repository, &download, runtime) {
            Ok(()) => ControlFlow::Continue(()),
            Err(_) => ControlFlow::Break(()),
        };
        Ok(self.client()?.fetch(repository, &states_licence, &listener)?)
    }

    pub(crate) fn client(&self) -> Result<&Client> {
        self.client.as_ref().map_err(|error| error.clone().into())
    }
}

/// A mistyped path should neither be sent to the hub nor be blamed on it.
fn looks_like_path(source: &Path, repository: &Repository) -> bool {
    let starts_on_disk = source.components().next().is_some_and(|first| Path::new(&first).exists());
    let is_bare = source == Path::new(repository.id());
    let name = repository.id().to_lowercase();
    starts_on_disk || (is_bare && [".gguf", ".safetensors", ".json"].iter().any(|ending| name.ends_with(ending)))
}

/// `download` is the file that is coming in. The only error is a cancellation.
fn pass_on<'a>(
    event: Event,
    repository: &Repository,
    download: &Mutex<Option<Meter<'a>>>,
    runtime: &Runtime<'a>,
) -> Result<()> {
    let mut download = download.lock().expect("no listener panics");
    match event {
        Event::Downloading { file, bytes } => {
            *download = Some(runtime.begin(Stage::Downloading, &format!("downloading {file}"), bytes as usize)?);
        }
        Event::Received(bytes) if let Some(meter) = &*download => meter.advance(bytes)?,
        Event::Retrying { cause, wait } => runtime.note(format!("{repository}: {cause}; trying again in {wait:?}")),
        Event::Queued(file) => runtime.note(format!("{repository}: waiting for another download of {file}")),
        Event::UsingCache(cause) => runtime.note(format!("{repository}: {cause}; so the cached copy is used")),
        _ => {}
    }
    runtime.check_cancelled()
}
