//! The way to a server: which proxy, and which certificates to trust.

use std::fs;
use std::path::Path;

use lockstep_error::{Error, Result};
use ureq::http::Uri;
use ureq::tls::{PemItem, RootCerts, parse_pem};
use ureq::{Proxy, ProxyProtocol};

use crate::failure::Failure;
use crate::settings::Variables;

const CERTIFICATE_BUNDLES: [&str; 3] = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"];

/// The bundle that a variable names, or else the system's certificates.
pub fn root_certificates(variables: &Variables) -> Result<RootCerts> {
    let Some(path) = variables.first(&CERTIFICATE_BUNDLES).map(Path::new) else {
        return Ok(RootCerts::PlatformVerifier);
    };
    let unusable = |problem: String| {
        Error::environment(format!("cannot read certificates from {}: {problem}", path.display()))
            .with_hint(format!("correct or unset {}", CERTIFICATE_BUNDLES.join(", ")))
    };
    let pem = fs::read(path).map_err(|cause| unusable(cause.to_string()))?;
    let mut certificates = Vec::new();
    for item in parse_pem(&pem) {
        if let PemItem::Certificate(certificate) = item.map_err(|cause| unusable(cause.to_string()))? {
            certificates.push(certificate);
        }
    }
    Ok(RootCerts::new_with_certs(&certificates))
}

/// Python's choice of proxy. ureq's own takes the first variable that is set, whatever the URL's scheme.
pub struct Proxies {
    http: Option<String>,
    https: Option<String>,
    /// Hosts, each with its subdomains, that are reached directly.
    exempt: Vec<String>,
}

impl Proxies {
    pub fn read(variables: &Variables) -> Self {
        let first = |names: &[&str]| variables.first(names).map(String::from);
        let all = first(&["all_proxy", "ALL_PROXY"]);
        let exempt = variables.first(&["no_proxy", "NO_PROXY"]).into_iter().flat_map(|hosts| hosts.split(','));
        Self {
            http: first(&["http_proxy", "HTTP_PROXY"]).or(all.clone()),
            https: first(&["https_proxy", "HTTPS_PROXY"]).or(all),
            exempt: exempt.map(|host| host.trim().trim_start_matches('.').to_lowercase()).collect(),
        }
    }

    pub fn for_url(&self, url: &Uri) -> Result<Option<Proxy>, Failure> {
        let address = if url.scheme_str() == Some("https") { &self.https } else { &self.http };
        let Some(address) = address.as_ref().filter(|_| !self.is_exempt(url)) else { return Ok(None) };
        // The address is left out of the message, since it may hold a password.
        match Proxy::new(address) {
            Ok(proxy) if matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https) => Ok(Some(proxy)),
            _ => {
                Err(Failure::Permanent("HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is not an http:// or https:// URL".into()))
            }
        }
    }

    fn is_exempt(&self, url: &Uri) -> bool {
        let Some(host) = url.host().map(|host| host.trim_matches(['[', ']']).to_lowercase()) else { return false };
        let with_port = url.port().map(|port| format!("{host}:{port}"));
        self.exempt.iter().any(|entry| {
            entry == "*" || *entry == host || host.ends_with(&format!(".{entry}")) || Some(entry) == with_port.as_ref()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy_host(url: &str, pairs: &[(&str, &str)]) -> Result<Option<String>, Failure> {
        let proxy = Proxies::read(&pairs.iter().copied().collect()).for_url(&url.parse().unwrap())?;
        Ok(proxy.map(|proxy| proxy.host().to_owned()))
    }

    #[test]
    fn the_urls_scheme_picks_the_proxy() {
        let pairs = [("ALL_PROXY", "socks5://all.test"), ("HTTPS_PROXY", "http://secure.test:3128")];
        assert_eq!(proxy_host("https://hub.test/", &pairs).unwrap().as_deref(), Some("secure.test"));
        assert!(proxy_host("http://hub.test/", &pairs).is_err());
        assert_eq!(proxy_host("https://hub.test/", &[("HTTP_PROXY", "http://plain.test")]).unwrap(), None);
    }

    #[test]
    fn an_exempt_host_includes_its_subdomains() {
        let is_direct = |url| {
            let pairs = [("https_proxy", "proxy.test:1"), ("NO_PROXY", "Hub.test, other.test:8443,")];
            proxy_host(url, &pairs).unwrap().is_none()
        };
        assert!(["https://hub.test/", "https://cdn.hub.test/", "https://other.test:8443/"].into_iter().all(is_direct));
        assert!(!["https://myhub.test/", "https://other.test/"].into_iter().any(is_direct));
    }
}
