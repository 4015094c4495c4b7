//! Which proxy a request takes, by the rules of `huggingface_hub`'s HTTP library. Those of `ureq` differ: it takes one
//! proxy for all schemes, and goes direct if it cannot parse that.

use std::net::IpAddr;

use ipnet::IpNet;
use ureq::Proxy;

use crate::environment::Environment;
use crate::error::{Error, Result};
use crate::url::Origin;

#[derive(Clone)]
pub(crate) struct Proxies {
    http: Option<String>,
    https: Option<String>,
    all: Option<String>,
    /// `NO_PROXY`, in lower case.
    exemptions: String,
}

impl Proxies {
    pub fn from_environment(environment: &Environment) -> Result<Self> {
        // The lower-case name wins, even if it is empty.
        let read = |name: &str| -> Result<Option<String>> {
            let value = environment.raw(name)?.or(environment.raw(&name.to_uppercase())?);
            Ok(value.map(str::trim).filter(|value| !value.is_empty()).map(Into::into))
        };
        Ok(Self {
            http: read("http_proxy")?,
            https: read("https_proxy")?,
            all: read("all_proxy")?,
            exemptions: read("no_proxy")?.unwrap_or_default().to_lowercase(),
        })
    }

    pub fn choose(&self, target: &Origin) -> Result<Option<Proxy>> {
        if self.exemptions.split(',').any(|entry| exempts(entry.trim(), target)) {
            return Ok(None);
        }
        let (variable, url) = match (target.scheme, &self.http, &self.https, &self.all) {
            ("http", Some(url), _, _) => ("HTTP_PROXY", url),
            ("https", _, Some(url), _) => ("HTTPS_PROXY", url),
            (_, _, _, Some(url)) => ("ALL_PROXY", url),
            _ => return Ok(None),
        };
        let (scheme, address) = url.split_once("://").unwrap_or(("http", url));
        let scheme = match scheme.to_lowercase().as_str() {
            // The proxy looks names up, since those behind one often cannot.
            "socks" | "socks5" => "socks5h",
            _ => scheme,
        };
        // The URL may hold a password, so it is not quoted.
        let malformed = || Error::bad_input(format!("{variable} is not the URL of an HTTP, HTTPS or SOCKS proxy"));
        Proxy::new(&format!("{scheme}://{address}")).map(Some).map_err(|_| malformed())
    }
}

/// Whether an entry of `NO_PROXY` covers `target`.
fn exempts(entry: &str, target: &Origin) -> bool {
    let (scheme, entry) = entry.split_once("://").unwrap_or(("all", entry));
    if scheme != "all" && scheme != target.scheme {
        return false;
    }
    let address = target.host.parse::<IpAddr>().ok();
    let network = entry.parse::<IpNet>().or_else(|_| entry.parse::<IpAddr>().map(IpNet::from));
    if let Ok(network) = network {
        return address.is_some_and(|address| network.contains(&address));
    }
    let entry = entry.trim_end_matches('/');
    let host = entry.strip_suffix(&format!(":{}", target.port)).unwrap_or(entry).trim_matches(['[', ']']);
    match host.trim_start_matches('*') {
        "" => host == "*",
        subdomains if subdomains.starts_with('.') => target.host.ends_with(subdomains),
        domain => target.host == domain || target.host.ends_with(&format!(".{domain}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(variables: &[(&str, &str)], url: &str) -> Option<String> {
        let environment = Environment(variables.iter().map(|&(name, value)| (name.into(), value.into())).collect());
        let target = Origin::of(&url.parse().unwrap()).unwrap();
        let proxy = Proxies::from_environment(&environment).unwrap().choose(&target).unwrap();
        proxy.map(|proxy| proxy.host().to_owned())
    }

    #[test]
    fn each_scheme_has_its_own_proxy() {
        let both = [("ALL_PROXY", "socks5://all"), ("HTTPS_PROXY", "upper:1"), ("https_proxy", "lower:1")];
        assert_eq!(chosen(&both, "https://hub.test").as_deref(), Some("lower"));
        assert_eq!(chosen(&both, "http://hub.test").as_deref(), Some("all"));
        assert_eq!(chosen(&[("HTTP_PROXY", "plain:1")], "https://hub.test"), None);
        assert_eq!(chosen(&[("HTTP_PROXY", "plain:1"), ("http_proxy", "")], "http://hub.test"), None);
    }

    #[test]
    fn no_proxy_covers_domains_ports_and_networks() {
        for (exemptions, url, is_direct) in [
            ("a, *", "https://hub.test", true),
            ("Hub.test", "https://cdn.hub.test", true),
            ("hub.test", "https://github.test", false),
            (".hub.test", "https://hub.test", false),
            ("*.hub.test", "https://cdn.hub.test", true),
            ("hub.test:443", "https://hub.test", true),
            ("hub.test:444", "https://hub.test", false),
            ("http://hub.test", "https://hub.test", false),
            ("127.0.0.0/8", "http://127.1.2.3:8", true),
            ("127.0.0.1:8", "http://127.0.0.1:8", true),
            ("::1", "http://[::1]:8", true),
            (",", "https://hub.test", false),
        ] {
            let proxy = chosen(&[("ALL_PROXY", "proxy:1"), ("NO_PROXY", exemptions)], url);
            assert_eq!(proxy.is_none(), is_direct, "{exemptions} {url}");
        }
    }
}
