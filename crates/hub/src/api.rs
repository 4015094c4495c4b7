//! Asks the hub what a repository holds.

use std::collections::BTreeMap;
use std::io::Read;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::Uri;

use crate::error::{Error, Result};
use crate::http::{Http, broken_body};
use crate::listing::{Listing, RemoteFile, is_hash};
use crate::retry::{Backoff, Failure};
use crate::{Repository, refusal, url};

const MAX_ANSWER_BYTES: u64 = 64 << 20;
const MAX_PAGES: usize = 1000;

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    size: u64,
    #[serde(default)]
    oid: String,
    lfs: Option<LargeFile>,
    #[serde(rename = "xetHash")]
    xet_hash: Option<String>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

struct Page<T> {
    contents: T,
    next: Option<Uri>,
}

/// The commit that the repository's revision names, and its files.
pub(crate) fn list(http: &Http, repository: &Repository, backoff: Backoff) -> Result<Listing> {
    let model = format!("api/models/{}", repository.id());
    let revision = http.url(&format!("{model}/revision/{}", url::segment(repository.revision())))?;
    let commit = backoff.run(|| page::<Revision>(http, &revision))?.contents.sha;
    if !is_hash(&commit) {
        return Err(Error::network(format!("the hub's answer is malformed: {commit:?} is no commit")));
    }
    let tree = http.url(&format!("{model}/tree/{commit}?recursive=true"))?;
    let files = files(http, tree, backoff)?;
    // Anyone may list a gated repository, but only those with access see the hashes.
    if files.values().any(|file| file.hash().starts_with('*')) {
        return Err(refusal::gated(http.settings.token.is_some()));
    }
    Listing::new(&commit, files)
}

fn files(http: &Http, mut url: Uri, backoff: Backoff) -> Result<BTreeMap<String, RemoteFile>> {
    let mut files = BTreeMap::new();
    for _ in 0..MAX_PAGES {
        let page = backoff.run(|| page::<Vec<Entry>>(http, &url))?;
        for entry in page.contents.into_iter().filter(|entry| entry.kind == "file") {
            let file = RemoteFile {
                size: entry.size,
                blob_id: entry.oid,
                lfs_size: entry.lfs.is_some().then_some(entry.size),
                sha256: entry.lfs.map(|large| large.oid),
                xet_hash: entry.xet_hash,
            };
            files.insert(entry.path, file);
        }
        match page.next {
            Some(next) => url = next,
            None => return Ok(files),
        }
    }
    Err(Error::network(format!("the hub's listing passes the limit of {MAX_PAGES} pages")))
}

fn page<T: DeserializeOwned>(http: &Http, url: &Uri) -> Result<Page<T>, Failure> {
    let malformed = |cause: &dyn std::fmt::Display| format!("the hub's answer is malformed: {cause}");
    let response = http.get(url, None, http.settings.api_timeout)?;
    let links = response.headers().get_all("link").iter().filter_map(|links| links.to_str().ok());
    let next = links.filter_map(next_link).map(|link| url::follow(url, link.as_bytes())).next();
    let next = next.map(|next| next.ok_or_else(|| Error::network(malformed(&"its link is no URL")))).transpose()?;

    let mut body = Vec::new();
    response.into_body().into_reader().take(MAX_ANSWER_BYTES).read_to_end(&mut body).map_err(broken_body)?;
    match serde_json::from_slice(&body) {
        Ok(contents) => Ok(Page { contents, next }),
        // Without a stated length, a dropped connection looks like the end of the answer.
        Err(error) if error.is_eof() => Err(Failure::passing(malformed(&error))),
        Err(error) => Err(Error::network(malformed(&error)).into()),
    }
}

/// The URL in `<URL>; rel="next"`.
fn next_link(links: &str) -> Option<&str> {
    let mut links = links.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, attributes)| attributes.replace('"', "").contains("rel=next")).map(|(url, _)| url)
}
