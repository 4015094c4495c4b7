//! The little that the client must know about URLs.

use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_encode, utf8_percent_encode};
use ureq::http::Uri;

const IN_SEGMENTS: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
const IN_LINKS: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

/// `text` as one segment of a path.
pub(crate) fn segment(text: &str) -> String {
    utf8_percent_encode(text, IN_SEGMENTS).to_string()
}

/// Where a request goes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Origin {
    pub scheme: &'static str,
    /// In lower case, and without an IPv6 address's brackets.
    pub host: String,
    pub port: u16,
}

impl Origin {
    /// `None` unless `url` is an absolute HTTP or HTTPS URL.
    pub fn of(url: &Uri) -> Option<Self> {
        let (scheme, default_port) = match url.scheme_str()? {
            "http" => ("http", 80),
            "https" => ("https", 443),
            _ => return None,
        };
        let host = url.host()?.trim_matches(['[', ']']).to_ascii_lowercase();
        Some(Self { scheme, host, port: url.port_u16().unwrap_or(default_port) })
    }

    /// Whether a token for the hub at `endpoint` may go here. Mirrors pass what they lack on to the hub itself.
    pub fn shares_token_of(&self, endpoint: &Self) -> bool {
        let is_upgrade = self.host == endpoint.host && endpoint.port == 80;
        let is_the_hub = matches!(self.host.as_str(), "huggingface.co" | "hf.co");
        self == endpoint || (self.scheme == "https" && self.port == 443 && (is_upgrade || is_the_hub))
    }
}

/// Where a `Location` or `Link` in the answer to `base` leads.
pub(crate) fn follow(base: &Uri, link: &[u8]) -> Option<Uri> {
    let link = percent_encode(link, IN_LINKS).to_string();
    let scheme = base.scheme_str()?;
    let root = format!("{scheme}://{}", base.authority()?);
    let has_scheme = link.split(['/', '?']).next()?.ends_with(':');
    let url = if has_scheme {
        link
    } else if link.starts_with("//") {
        format!("{scheme}:{link}")
    } else if link.starts_with('/') {
        format!("{root}{link}")
    } else if link.starts_with('?') {
        format!("{root}{}{link}", base.path())
    } else {
        format!("{root}{}", beside(base.path(), &link))
    };
    url.parse().ok()
}

/// The path that a relative `link` names from `path`.
fn beside(path: &str, mut link: &str) -> String {
    let parent = |path| str::rsplit_once(path, '/').map_or("", |(parent, _)| parent);
    let mut folder = parent(path);
    while let Some((step @ ("." | ".."), rest)) = link.split_once('/') {
        if step == ".." {
            folder = parent(folder);
        }
        link = rest;
    }
    format!("{folder}/{link}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_are_resolved_against_the_request() {
        let base = "https://hub.test:8/a/b/c?q=1".parse().unwrap();
        for (link, expected) in [
            ("http://cdn.test/x?to=http://y", "http://cdn.test/x?to=http://y"),
            ("//cdn.test/x", "https://cdn.test/x"),
            ("/x y/é", "https://hub.test:8/x%20y/%C3%A9"),
            ("?page=2", "https://hub.test:8/a/b/c?page=2"),
            ("./../d?to=http://y", "https://hub.test:8/a/d?to=http://y"),
        ] {
            assert_eq!(follow(&base, link.as_bytes()).unwrap(), expected);
        }
    }

    #[test]
    fn a_token_goes_only_to_the_endpoint_and_the_hub() {
        let origin = |url: &str| Origin::of(&url.parse().unwrap()).unwrap();
        for (endpoint, target, expected) in [
            ("https://mirror.test", "https://MIRROR.test:443/x", true),
            ("http://mirror.test", "https://mirror.test/x", true),
            ("https://mirror.test", "https://huggingface.co/x", true),
            ("https://mirror.test", "http://mirror.test/x", false),
            ("https://mirror.test", "https://mirror.test:444/x", false),
            ("https://huggingface.co", "https://cdn.huggingface.co/x", false),
        ] {
            assert_eq!(origin(target).shares_token_of(&origin(endpoint)), expected, "{target}");
        }
    }
}
