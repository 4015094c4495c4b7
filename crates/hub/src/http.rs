//! One request, with its redirects.

use std::io;
use std::ops::Range;
use std::time::Duration;

use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig, TlsProvider};
use ureq::{Agent, Body};

use crate::error::{Error, Result};
use crate::retry::{Backoff, Failure};
use crate::url::{self, Origin};
use crate::{Listener, Settings, refusal};

const MAX_REDIRECTS: usize = 20;

pub(crate) struct Http {
    pub settings: Settings,
    agent: Agent,
}

impl Http {
    pub fn new(settings: Settings) -> Self {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but the default takes minutes to build")]
        let tls = TlsConfig::builder()
            .provider(TlsProvider::Rustls)
            .unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into())
            .root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("quantloom/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            // Each hop gets its own proxy and token, so redirects are followed here.
            .max_redirects(0);
        Self { settings, agent: config.build().into() }
    }

    pub fn backoff<'a>(&self, retries: u32, listener: Listener<'a>) -> Backoff<'a> {
        Backoff::new(retries, self.settings.first_wait, listener)
    }

    /// The URL of `path` on the hub.
    pub fn url(&self, path: &str) -> Result<Uri> {
        let url = format!("{}/{path}", self.settings.endpoint).parse().ok();
        url.filter(|url| Origin::of(url).is_some())
            .ok_or_else(|| Error::bad_input("HF_ENDPOINT is not a URL that starts with https:// or http://"))
    }

    /// The successful answer at the end of any redirects. `timeout` bounds each silence, those in the body too.
    pub fn get(&self, url: &Uri, range: Option<Range<u64>>, timeout: Duration) -> Result<Response<Body>, Failure> {
        if self.settings.offline {
            return Err(Error::network("HF_HUB_OFFLINE is set, so the hub is not asked").into());
        }
        let mut url = url.clone();
        for _ in 0..=MAX_REDIRECTS {
            let target =
                Origin::of(&url).ok_or_else(|| Error::network("the hub links to something other than HTTP"))?;
            let token = self.token_for(&target)?;
            let response = self.send(&url, &target, token, range.as_ref(), timeout)?;
            let status = response.status();
            match response.headers().get("location") {
                _ if status.is_success() => return Ok(response),
                Some(location) if status.is_redirection() => {
                    let malformed = || Error::network(format!("{} sent a malformed redirect", target.host));
                    url = url::follow(&url, location.as_bytes()).ok_or_else(malformed)?;
                }
                _ => return Err(refusal::explain(&target.host, status, response.headers(), token.is_some())),
            }
        }
        Err(Error::network(format!("the hub redirects more than {MAX_REDIRECTS} times")).into())
    }

    fn token_for(&self, target: &Origin) -> Result<Option<&str>> {
        let is_trusted = Origin::of(&self.url("")?).is_some_and(|endpoint| target.shares_token_of(&endpoint));
        match self.settings.token.as_deref() {
            Some(token) if !token.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Err(Error::bad_input("HF_TOKEN or the stored token holds a character that no token has"))
            }
            token => Ok(token.filter(|_| is_trusted)),
        }
    }

    fn send(
        &self,
        url: &Uri,
        target: &Origin,
        token: Option<&str>,
        range: Option<&Range<u64>>,
        timeout: Duration,
    ) -> Result<Response<Body>, Failure> {
        let proxy = self.settings.proxies.choose(target)?;
        let route = match &proxy {
            Some(proxy) => format!("{} through the proxy {}", target.host, proxy.host()),
            None => target.host.clone(),
        };
        let mut request = self.agent.get(url).header("Accept-Encoding", "identity");
        if let Some(token) = token {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        if let Some(range) = range {
            request = request.header("Range", format!("bytes={}-{}", range.start, range.end - 1));
        }
        let timeout = Some(timeout);
        let config = request.config().proxy(proxy).timeout_resolve(timeout).timeout_connect(timeout);
        let request = config.timeout_per_read(timeout).timeout_per_write(timeout).build();
        request.call().map_err(|error| failure(&format!("the request to {route}"), error))
    }
}

/// What a failed read of a body means.
pub(crate) fn broken_body(error: io::Error) -> Failure {
    failure("the transfer", error.into())
}

fn failure(what: &str, error: ureq::Error) -> Failure {
    match error {
        ureq::Error::Timeout(_) => Failure::passing(format_args!("{what} timed out")),
        ureq::Error::Http(_) | ureq::Error::BadUri(_) | ureq::Error::Rustls(_) | ureq::Error::Tls(_) => {
            Failure::Final(Error::network(format_args!("{what} failed: {error}")))
        }
        ureq::Error::Io(error) => Failure::passing(format_args!("{what} failed: {error}")),
        _ => Failure::passing(format_args!("{what} failed: {error}")),
    }
}
