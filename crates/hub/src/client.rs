//! The Hub's HTTP interface for one repository. Each method makes one try.

use std::collections::BTreeSet;
use std::time::Duration;

use lockstep_error::{Error, Result};
use serde::Deserialize;
use ureq::http::{HeaderValue, Method, Request, Uri, header};
use ureq::tls::TlsConfig;
use ureq::{Agent, Body};

use crate::etag::Etag;
use crate::failure::{Failure, Status};
use crate::names;
use crate::network::{Proxies, root_certificates};
use crate::settings::Variables;

const MAX_REDIRECTS: usize = 20;
/// A repository has at most 100,000 files.
const MAX_LISTING_BYTES: u64 = 64 << 20;
/// On a redirect to a large file's storage, these describe the file, and the usual headers only the redirect.
const LINKED_ETAG: &str = "x-linked-etag";
const LINKED_SIZE: &str = "x-linked-size";

pub type Response = ureq::http::Response<Body>;

/// A commit and its files, whose names are all safe to use as paths.
pub struct Listing {
    pub commit: String,
    pub files: BTreeSet<String>,
    /// False where these are only the files that some client happened to download.
    pub is_complete: bool,
}

pub struct FileMetadata {
    pub etag: Etag,
    pub size: Option<u64>,
}

pub struct Client {
    agent: Agent,
    proxies: Proxies,
    endpoint: String,
    /// The only origin that gets the token.
    origin: Origin,
    authorization: Option<HeaderValue>,
    /// The repository's id, escaped.
    repository: String,
    metadata_timeout: Duration,
    download_timeout: Duration,
}

impl Client {
    pub fn new(variables: &Variables, id: &str) -> Result<Self> {
        let endpoint = variables.endpoint();
        let origin = endpoint.parse().ok().as_ref().and_then(Origin::of);
        let origin = origin.ok_or_else(|| Error::input("HF_ENDPOINT is not an http:// or https:// URL"))?;
        let authorization = variables.token()?.map(|token| HeaderValue::try_from(format!("Bearer {token}")));
        let authorization = authorization.transpose().map_err(|_| {
            Error::input("the Hub's token has a control character in it").with_hint("set HF_TOKEN to the token alone")
        })?;
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(root_certificates(variables)?).build())
            .user_agent(concat!("lockstep/", env!("CARGO_PKG_VERSION")))
            // A compressed body would have neither the file's size nor its offsets.
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .build();
        Ok(Self {
            agent: config.new_agent(),
            proxies: Proxies::read(variables),
            endpoint: endpoint.into(),
            origin,
            authorization,
            repository: names::url_path(id),
            metadata_timeout: variables.timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: variables.timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }

    pub fn listing(&self, revision: &str) -> Result<Listing, Failure> {
        #[derive(Deserialize)]
        struct ModelInfo {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let url = format!("{}/api/models/{}/revision/{}", self.endpoint, self.repository, names::url_segment(revision));
        let mut response =
            self.follow(url, &HttpCall { method: Method::GET, offset: 0, timeout: self.metadata_timeout })?;
        let body = response.body_mut().with_config().limit(MAX_LISTING_BYTES).read_to_vec()?;
        let info: ModelInfo = serde_json::from_slice(&body).map_err(|cause| {
            let problem = format!("the answer is not a list of a model's files: {cause}");
            if cause.is_eof() { Failure::Connection(problem) } else { Failure::Permanent(problem) }
        })?;
        if !names::is_file_name(&info.sha) {
            return Err(Failure::Permanent(format!("the server names the commit {:?}", info.sha)));
        }
        let files = info.siblings.into_iter().map(|file| file.rfilename).filter(|file| names::is_relative_path(file));
        Ok(Listing { commit: info.sha, files: files.collect(), is_complete: true })
    }

    pub fn metadata(&self, commit: &str, file: &str) -> Result<FileMetadata, Failure> {
        let call = HttpCall { method: Method::HEAD, offset: 0, timeout: self.metadata_timeout };
        let response = self.follow(self.file_url(commit, file), &call)?;
        let etag = header_text(&response, LINKED_ETAG).or(header_text(&response, "etag")).and_then(Etag::parse);
        let etag = etag.ok_or_else(|| Failure::Permanent("the server gives no usable ETag for it".into()))?;
        let own_size = header_number(&response, "content-length").filter(|_| response.status().is_success());
        Ok(FileMetadata { etag, size: header_number(&response, LINKED_SIZE).or(own_size) })
    }

    /// Asks for the file from `offset` on. The server may send all of it instead.
    pub fn content(&self, commit: &str, file: &str, offset: u64) -> Result<Response, Failure> {
        self.follow(
            self.file_url(commit, file),
            &HttpCall { method: Method::GET, offset, timeout: self.download_timeout },
        )
    }

    fn file_url(&self, commit: &str, file: &str) -> String {
        format!(
            "{}/{}/resolve/{}/{}",
            self.endpoint,
            self.repository,
            names::url_segment(commit),
            names::url_path(file)
        )
    }

    /// Follows redirects itself, since each hop has its own proxy and its own right to the token.
    fn follow(&self, mut url: String, call: &HttpCall) -> Result<Response, Failure> {
        let bad_url = || Failure::Permanent("the server redirects to something that is not a URL".into());
        for _ in 0..=MAX_REDIRECTS {
            let uri: Uri = url.parse().map_err(|_| bad_url())?;
            let origin = Origin::of(&uri).ok_or_else(bad_url)?;
            let response = self.send(&uri, origin == self.origin, call)?;
            tracing::debug!("{} {}{}: {}", call.method, origin.host, uri.path(), response.status());
            if response.status().is_success() {
                return Ok(response);
            }
            let location = header_text(&response, "location").filter(|_| response.status().is_redirection());
            let Some(location) = location else { return Err(Failure::Status(status_of(&response))) };
            url = resolve(&uri, location).ok_or_else(bad_url)?;

            // The Hub's word on a file counts, not that of the storage that it points to.
            let leaves_origin = url.parse().ok().as_ref().and_then(Origin::of) != Some(origin);
            let has = |name| response.headers().contains_key(name);
            if call.method == Method::HEAD && (has(LINKED_ETAG) || leaves_origin && has("etag")) {
                return Ok(response);
            }
        }
        Err(Failure::Permanent(format!("the server redirects more than {MAX_REDIRECTS} times")))
    }

    fn send(&self, uri: &Uri, is_endpoint: bool, call: &HttpCall) -> Result<Response, Failure> {
        let mut request = Request::builder().method(&call.method).uri(uri);
        if is_endpoint && let Some(authorization) = &self.authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        if call.offset > 0 {
            request = request.header(header::RANGE, format!("bytes={}-", call.offset));
        }
        // The timeout is for each silence, not for the whole transfer, which may rightly take hours.
        let timeout = Some(call.timeout);
        let request = self
            .agent
            .configure_request(request.body(()).map_err(ureq::Error::from)?)
            .proxy(self.proxies.for_url(uri)?)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_write(timeout)
            .timeout_per_read(timeout)
            .build();
        Ok(self.agent.run(request)?)
    }
}

/// What stays the same across a request's redirects.
struct HttpCall {
    method: Method,
    offset: u64,
    timeout: Duration,
}

#[derive(PartialEq)]
struct Origin {
    is_secure: bool,
    host: String,
    port: u16,
}

impl Origin {
    fn of(uri: &Uri) -> Option<Self> {
        let (is_secure, default_port) = match uri.scheme_str()? {
            "https" => (true, 443),
            "http" => (false, 80),
            _ => return None,
        };
        Some(Self { is_secure, host: uri.host()?.to_lowercase(), port: uri.port_u16().unwrap_or(default_port) })
    }
}

/// The URL that a `Location` header means, in an answer from `base`.
fn resolve(base: &Uri, location: &str) -> Option<String> {
    let (scheme, authority) = (base.scheme()?, base.authority()?);
    if location.parse::<Uri>().is_ok_and(|uri| uri.scheme().is_some()) {
        Some(location.into())
    } else if location.starts_with("//") {
        Some(format!("{scheme}:{location}"))
    } else if location.starts_with('/') {
        Some(format!("{scheme}://{authority}{location}"))
    } else {
        let (folder, _) = base.path().rsplit_once('/')?;
        Some(format!("{scheme}://{authority}{folder}/{location}"))
    }
}

fn status_of(response: &Response) -> Status {
    // The Hub's form is `"api";r=0;t=55`: the requests that remain, and the seconds until the count starts again.
    let rate_limit = |key| {
        let mut fields = header_text(response, "ratelimit")?.split(';');
        fields.find_map(|field| field.trim().strip_prefix(key)?.parse::<u64>().ok())
    };
    let until_reset = rate_limit("t=").filter(|_| rate_limit("r=") == Some(0));
    Status {
        code: response.status().as_u16(),
        name: header_text(response, "x-error-code").map(String::from),
        message: header_text(response, "x-error-message").map(String::from),
        retry_after: until_reset.or(header_number(response, "retry-after")).map(Duration::from_secs),
    }
}

pub fn header_text<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

pub fn header_number(response: &Response, name: &str) -> Option<u64> {
    header_text(response, name)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_location_is_resolved() {
        let resolved = |location| resolve(&"https://hub.test/a/b?c=d/e".parse().unwrap(), location).unwrap();
        assert_eq!(resolved("http://cdn.test/x?y"), "http://cdn.test/x?y");
        assert_eq!(resolved("//cdn.test/x"), "https://cdn.test/x");
        assert_eq!(resolved("/x?from=https://hub.test"), "https://hub.test/x?from=https://hub.test");
        assert_eq!(resolved("x/y"), "https://hub.test/a/x/y");
    }

    #[test]
    fn another_scheme_host_or_port_is_another_origin() {
        let is_hub = |url: &str| Origin::of(&url.parse().unwrap()) == Origin::of(&Uri::from_static("https://hub.test"));
        assert!(is_hub("https://HUB.test:443/a"));
        let others =
            ["http://hub.test:443", "https://hub.test:8443", "https://cdn.hub.test", "https://hub.test@cdn.test"];
        assert!(!others.into_iter().any(is_hub));
    }
}
