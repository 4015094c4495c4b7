//! Reads one file from the hub in bounded ranges, going on after each break.

use std::io::Read;

use ureq::Body;
use ureq::http::{Response, StatusCode, Uri};

use crate::error::{Error, Result};
use crate::event::{Event, Listener};
use crate::http::{Http, broken_body};
use crate::listing::{Listing, RemoteFile};
use crate::refusal::header;
use crate::retry::{Failure, RETRIES};
use crate::{Repository, url};

/// Takes some bytes and their offset in the file. They come in order, each once.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(&[u8], u64) -> Result<()>;

pub(crate) struct Transfer<'a> {
    http: &'a Http,
    url: Uri,
    pub path: &'a str,
    pub file: &'a RemoteFile,
    pub listener: Listener<'a>,
}

impl<'a> Transfer<'a> {
    pub fn new(
        http: &'a Http,
        repository: &Repository,
        listing: &'a Listing,
        path: &'a str,
        listener: Listener<'a>,
    ) -> Result<Self> {
        let file = listing.files.get(path).ok_or_else(|| Error::bad_input("the repository holds no such file"))?;
        let segments: Vec<_> = path.split('/').map(url::segment).collect();
        let url = http.url(&format!("{}/resolve/{}/{}", repository.id(), listing.commit, segments.join("/")))?;
        Ok(Self { http, url, path, file, listener })
    }

    /// Passes on everything from byte `position` to the end.
    pub fn run(&self, mut position: u64, sink: Sink) -> Result<()> {
        Event::Downloading { file: self.path, bytes: self.file.size - position }.tell(self.listener)?;
        let mut backoff = self.http.backoff(RETRIES, self.listener);
        while position < self.file.size {
            let before = position;
            let outcome = self.read_range(&mut position, sink);
            // A poor line may break any number of times, as long as something gets through.
            if position > before {
                backoff.reset();
            }
            match outcome {
                Ok(()) if position > before => {}
                Ok(()) => backoff.wait_after(Failure::passing("the transfer ended early"))?,
                Err(failure) => backoff.wait_after(failure)?,
            }
        }
        Ok(())
    }

    /// Makes one request. It starts at the hub each time, since the links that it redirects to expire.
    fn read_range(&self, position: &mut u64, sink: Sink) -> Result<(), Failure> {
        let settings = &self.http.settings;
        let end = position.saturating_add(settings.range_bytes.max(1)).min(self.file.size);
        let response = self.http.get(&self.url, Some(*position..end), settings.download_timeout)?;
        let mut offset = first_offset(&response, *position)?;
        let mut body = response.into_body().into_reader();
        let mut buffer = vec![0; 256 << 10];
        loop {
            let read = match body.read(&mut buffer) {
                Ok(read @ 1..) => read,
                Err(error) if *position < self.file.size => return Err(broken_body(error)),
                _ => return Ok(()),
            };
            let known = (*position - offset).min(read as u64) as usize;
            offset += read as u64;
            if offset > self.file.size {
                return Err(self.file.damaged().into());
            }
            let fresh = &buffer[known..read];
            sink(fresh, *position)?;
            *position += fresh.len() as u64;
            Event::Received(fresh.len() as u64).tell(self.listener)?;
        }
    }
}

/// Where in the file the body starts. A server may ignore the range, and send more than was asked for.
fn first_offset(response: &Response<Body>, asked: u64) -> Result<u64> {
    if response.status() != StatusCode::PARTIAL_CONTENT {
        return Ok(0);
    }
    let range = header(response.headers(), "content-range");
    let stated = range.trim_start_matches("bytes ").split('-').next().and_then(|start| start.parse().ok());
    match stated.unwrap_or(asked) {
        start if start <= asked => Ok(start),
        _ => Err(Error::network(format!("the server sent {range:?} when asked for the bytes from {asked}"))),
    }
}
