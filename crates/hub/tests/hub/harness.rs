//! A mock, a fresh cache and a client that waits only milliseconds.

use std::cell::RefCell;
use std::fs;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::time::Duration;

use quantloom_hub::{Client, Error, ErrorKind, Event, Listener, Settings};

use crate::mock::{COMMIT, Mock};

pub const WEIGHTS: &str = "model.safetensors";
pub const MODEL: [&str; 4] = ["config.json", WEIGHTS, "tokenizer.json", "tokenizer_config.json"];

/// A thousand bytes that differ from file to file and from place to place.
pub fn contents(name: &str) -> Vec<u8> {
    (0..).flat_map(|count| format!("{name}{count}").into_bytes()).take(1000).collect()
}

pub struct Trial {
    pub hub: Mock,
    pub settings: Settings,
    /// The pause before each retry.
    pub waits: RefCell<Vec<Duration>>,
    _home: tempfile::TempDir,
}

impl Trial {
    pub fn new(names: &[&str]) -> Self {
        let hub = Mock::start(names.iter().map(|&name| (name.into(), contents(name))).collect());
        let home = tempfile::tempdir().unwrap();
        let variables =
            [("HF_HOME", home.path().to_str().unwrap()), ("HF_ENDPOINT", &hub.endpoint), ("HF_TOKEN", "secret")];
        let mut settings = Settings::from_variables(variables).unwrap();
        settings.first_wait = Duration::from_millis(1);
        Self { hub, settings, waits: RefCell::default(), _home: home }
    }

    pub fn fetch_with(&self, id: &str, listener: Listener) -> Result<PathBuf, Error> {
        Client::new(self.settings.clone()).fetch(&id.parse().unwrap(), &|name| name == "LICENSE", listener)
    }

    pub fn fetch(&self, id: &str) -> Result<PathBuf, Error> {
        self.fetch_with(id, &|event| {
            if let Event::Retrying { wait, .. } = event {
                self.waits.borrow_mut().push(wait);
            }
            ControlFlow::Continue(())
        })
    }

    /// Fetches `org/name`, whose weights must then be right.
    #[track_caller]
    pub fn assert_fetches(&self) {
        assert_eq!(fs::read(self.fetch("org/name").unwrap().join(WEIGHTS)).unwrap(), contents(WEIGHTS));
    }

    #[track_caller]
    pub fn assert_refuses(&self, id: &str, kind: ErrorKind, words: &[&str]) {
        let error = self.fetch(id).unwrap_err();
        assert!(words.iter().all(|word| error.to_string().contains(word)), "should say {words:?}: {error}");
        assert_eq!(error.kind(), kind, "{error}");
    }

    /// A path in the repository's folder of the cache.
    pub fn cached(&self, path: &str) -> PathBuf {
        self.settings.cache.join("models--org--name").join(path)
    }

    pub fn in_snapshot(&self, path: &str) -> PathBuf {
        self.cached(&format!("snapshots/{COMMIT}/{path}"))
    }

    /// The ranges of `name` that were asked for since the requests were last taken.
    pub fn ranges(&self, name: &str) -> Vec<(usize, usize)> {
        let requests = self.hub.take_requests();
        requests.iter().filter(|request| request.path == format!("/files/{name}")).flat_map(|r| r.range()).collect()
    }
}
