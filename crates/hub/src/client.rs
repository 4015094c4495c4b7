use std::collections::BTreeSet;
use std::io::ErrorKind::{PermissionDenied, ReadOnlyFilesystem};
use std::path::PathBuf;

use crate::cache::{Cache, holds};
use crate::error::{Error, ErrorKind, Result};
use crate::http::Http;
use crate::listing::is_hash;
use crate::retry::RETRIES;
use crate::selection::{self, Selection};
use crate::transfer::Transfer;
use crate::{Event, Listener, Listing, Repository, Settings, api};

const MAX_READ_BYTES: u64 = 256 << 20;

/// A client of the hub and its cache.
pub struct Client {
    http: Http,
}

impl Client {
    /// A client with these settings. It connects only when it must.
    pub fn new(settings: Settings) -> Self {
        Self { http: Http::new(settings) }
    }

    /// Brings a model into the cache, with any other files that `also` accepts, and returns its folder or its first
    /// GGUF shard there. If the client is offline or the hub fails, a cache that holds all of it serves.
    ///
    /// # Errors
    /// If there is no such model or no access to it, several GGUFs fit, a download keeps failing or is damaged, the
    /// cache cannot be written, or the listener says to stop.
    pub fn fetch(&self, repository: &Repository, also: &dyn Fn(&str) -> bool, listener: Listener) -> Result<PathBuf> {
        let cache = Cache::of(repository, &self.http.settings);
        Fetch { http: &self.http, repository, cache, also, listener }.run().map_err(|error| error.about(repository))
    }

    /// What a repository holds now. The cache is not used.
    ///
    /// # Errors
    /// If there is no such repository or no access to it, the hub keeps failing, or the listener says to stop.
    pub fn list(&self, repository: &Repository, listener: Listener) -> Result<Listing> {
        api::list(&self.http, repository, self.http.backoff(RETRIES, listener)).map_err(|error| error.about(repository))
    }

    /// The contents of one small file of a `listing`. The cache is not used.
    ///
    /// # Errors
    /// As [`list`](Self::list), and if the file is not listed, passes 256 MiB or arrives damaged.
    pub fn read(&self, repository: &Repository, listing: &Listing, path: &str, listener: Listener) -> Result<Vec<u8>> {
        let contents = Transfer::new(&self.http, repository, listing, path, listener).and_then(read_into_memory);
        contents.map_err(|error| error.about(path).about(repository))
    }
}

fn read_into_memory(transfer: Transfer) -> Result<Vec<u8>> {
    if transfer.file.size > MAX_READ_BYTES {
        return Err(Error::bad_input("it passes the limit of 256 MiB"));
    }
    let mut contents = Vec::new();
    transfer.run(0, &mut |bytes, _| {
        contents.extend_from_slice(bytes);
        Ok(())
    })?;
    match transfer.file.matches(&contents[..], transfer.listener)? {
        true => Ok(contents),
        false => Err(transfer.file.damaged()),
    }
}

/// One call of [`Client::fetch`].
struct Fetch<'a> {
    http: &'a Http,
    repository: &'a Repository,
    cache: Cache,
    also: &'a dyn Fn(&str) -> bool,
    listener: Listener<'a>,
}

impl Fetch<'_> {
    fn run(&self) -> Result<PathBuf> {
        let cached = self.cached();
        if self.http.settings.offline {
            return cached.map_err(|error| error.and("HF_HUB_OFFLINE is set"));
        }
        let revision = self.repository.revision();
        let cached = match cached {
            Err(error) if error.kind() == ErrorKind::Cancelled => return Err(error),
            // A commit never changes.
            Ok(model) if is_hash(revision) && self.cache.listing(revision).is_some() => return Ok(model),
            cached => cached,
        };
        // With a whole copy at hand, nobody should wait for a hub that is down.
        let retries = if cached.is_ok() { 0 } else { RETRIES };
        match (api::list(self.http, self.repository, self.http.backoff(retries, self.listener)), cached) {
            (Ok(listing), _) => self.download(&listing),
            (Err(error), Ok(model)) if matches!(error.kind(), ErrorKind::Network | ErrorKind::Access) => {
                Event::UsingCache(&error).tell(self.listener)?;
                Ok(model)
            }
            (Err(error), Err(lack)) if error.kind() == ErrorKind::Network => Err(error.and(lack)),
            (Err(error), _) => Err(error),
        }
    }

    fn select(&self, paths: &[&str]) -> Result<Selection> {
        let mut selection = Selection::of(paths, self.repository)?;
        selection.files.extend(paths.iter().filter(|path| (self.also)(path)).map(|&path| path.to_owned()));
        Ok(selection)
    }

    fn select_from(&self, listing: &Listing) -> Result<Selection> {
        self.select(&listing.files.keys().map(String::as_str).collect::<Vec<_>>())
    }

    /// What the cached index and config name. A stale index may name files that the repository lacks.
    fn named_files(&self, selection: &Selection, listing: &Listing) -> BTreeSet<String> {
        let mut named = selection::named_in(&self.cache.snapshot(&listing.commit));
        named.retain(|path| selection.gguf.is_none() && listing.files.contains_key(path));
        named
    }

    fn model_path(&self, selection: &Selection, commit: &str) -> PathBuf {
        let mut path = self.cache.snapshot(commit);
        path.extend(&selection.gguf);
        path
    }

    fn download(&self, listing: &Listing) -> Result<PathBuf> {
        let selection = self.select_from(listing)?;
        // The listing comes first, so that a later run can tell what an interrupted one left out.
        unless_read_only(self.cache.save_listing(listing))?;
        self.store(listing, &selection.files)?;
        self.store(listing, &self.named_files(&selection, listing))?;
        // The revision comes last, so that until then it names the older, whole snapshot.
        unless_read_only(self.cache.save_commit(self.repository.revision(), &listing.commit))?;
        Ok(self.model_path(&selection, &listing.commit))
    }

    fn store(&self, listing: &Listing, paths: &BTreeSet<String>) -> Result<()> {
        for path in paths {
            let transfer = Transfer::new(self.http, self.repository, listing, path, self.listener)?;
            self.cache.store(&listing.commit, &transfer).map_err(|error| error.about(path))?;
        }
        Ok(())
    }

    /// The model, if the cache holds all of it.
    fn cached(&self) -> Result<PathBuf> {
        let commit = self.cache.commit(self.repository.revision());
        let commit = commit.filter(|commit| self.cache.snapshot(commit).exists());
        let commit = commit.ok_or_else(|| Error::network("it is not in the cache"))?;
        let (selection, missing) = match self.cache.listing(&commit) {
            Some(listing) => self.missing_from(&listing)?,
            None => self.missing_without_listing(&commit)?,
        };
        match &missing[..] {
            [] => Ok(self.model_path(&selection, &commit)),
            [first, others @ ..] => {
                let more = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
                let snapshot = self.cache.snapshot(&commit);
                Err(Error::network(format!("the cached copy in {} lacks {first}{more}", snapshot.display())))
            }
        }
    }

    fn missing_from(&self, listing: &Listing) -> Result<(Selection, Vec<String>)> {
        let selection = self.select_from(listing)?;
        let snapshot = self.cache.snapshot(&listing.commit);
        let mut missing = Vec::new();
        for path in selection.files.union(&self.named_files(&selection, listing)) {
            if !holds(&snapshot.join(path), &listing.files[path], self.listener)? {
                missing.push(path.clone());
            }
        }
        Ok((selection, missing))
    }

    /// Older tools, and downloads of single files, leave no listing.
    fn missing_without_listing(&self, commit: &str) -> Result<(Selection, Vec<String>)> {
        let paths = self.cache.paths(commit);
        let paths: Vec<_> = paths.iter().map(String::as_str).collect();
        let selection = self.select(&paths).map_err(|error| Error::network(error).about("the cached copy"))?;
        let mut missing = Vec::new();
        if selection.gguf.is_none() {
            missing.extend(selection::implied_by(&paths, &self.cache.snapshot(commit)));
            missing.retain(|path| !paths.contains(&path.as_str()) && !self.cache.is_known_absent(commit, path));
        }
        Ok((selection, missing))
    }
}

/// A shared cache that holds the whole model need not be writable.
fn unless_read_only(saved: Result<()>) -> Result<()> {
    match saved {
        Err(error) if matches!(error.kind(), ErrorKind::Io(PermissionDenied | ReadOnlyFilesystem)) => Ok(()),
        saved => saved,
    }
}
