//! The requests that the hub is sent: which files a data set has, what a file is, and its bytes.

mod failure;
mod range;
mod retry;
mod tree;
mod url;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

pub use failure::Failure;
use ftc_ir::{Diagnostic, Result};
pub use range::Received;
pub use retry::Patience;
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};
pub use url::origin;
use url::{escape, host};

use super::{DEFAULT_ENDPOINT, HubSettings, Kind, Proxies, is_commit};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Long, because a mirror may fetch a whole file before it sends the first byte.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);
const MOST_REDIRECTS: usize = 10;
pub const CONNECTIONS: usize = 8;

pub struct Client {
    agent: Agent,
    proxies: Proxies,
    endpoint: String,
    /// The endpoint without any password, for messages.
    hub: String,
    token: Option<String>,
    first_pause: Duration,
    kind: Kind,
    id: String,
}

/// What the hub says of a file.
pub struct Remote {
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("id", &self.id).finish_non_exhaustive()
    }
}

impl Client {
    pub(super) fn new(settings: &HubSettings, kind: Kind, id: &str) -> Self {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but aws-lc is a far larger C build")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(Arc::new(provider))
            .build();
        let agent = Agent::config_builder()
            .tls_config(tls)
            .http_status_as_error(false)
            // `send` follows them, as the proxy and the token depend on where each leads.
            .max_redirects(0)
            .max_idle_connections(2 * CONNECTIONS)
            .max_idle_connections_per_host(CONNECTIONS)
            .user_agent(concat!("ftc/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(CONNECT_TIMEOUT))
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(SILENCE_TIMEOUT))
            .build()
            .new_agent();
        let endpoint = settings.endpoint.trim_end_matches('/').to_owned();
        let hub = match endpoint.split_once("://").zip(endpoint.rsplit_once('@')) {
            Some(((scheme, _), (_, host))) => format!("{scheme}://{host}"),
            None => endpoint.clone(),
        };
        let HubSettings { proxies, token, first_pause, .. } = settings.clone();
        Self { agent, proxies, endpoint, hub, token, first_pause, kind, id: id.to_owned() }
    }

    pub fn look_up(&self, revision: &str, name: &str, patience: Patience) -> Result<Remote, Failure> {
        let url = self.url(revision, name);
        let (response, _) = self.with_retries(patience, || self.send(Method::HEAD, &url, None, revision))?;
        let field = |name| header(&response, name);
        let commit = field("x-repo-commit").filter(|commit| is_commit(commit));
        // The tag becomes a file's name.
        let etag = (field("x-linked-etag").or(field("etag")))
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"'))
            .filter(|etag| !etag.is_empty() && etag.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)));
        let size = field("x-linked-size").or(field("content-length").filter(|_| !response.status().is_redirection()));
        let (commit, etag) = commit.zip(etag).ok_or_else(|| self.no_hub())?;
        Ok(Remote { commit: commit.into(), etag: etag.into(), size: size.and_then(|size| size.parse().ok()) })
    }

    fn url(&self, revision: &str, name: &str) -> String {
        let name: Vec<_> = name.split('/').map(escape).collect();
        format!("{}/{}/resolve/{}/{}", self.endpoint, self.page(), escape(revision), name.join("/"))
    }

    /// The repository's path on the hub.
    fn page(&self) -> String {
        match self.kind {
            Kind::Model => self.id.clone(),
            Kind::DataSet => format!("{}/{}", self.kind.plural(), self.id),
        }
    }

    /// Whether `url` is on the hub, or on the one that it mirrors. No other host may see the token.
    fn is_hub(&self, url: &Uri) -> bool {
        [self.hub.as_str(), DEFAULT_ENDPOINT].iter().flat_map(|hub| hub.parse()).any(|hub| origin(&hub) == origin(url))
    }

    /// The response after any redirects, and the address that gave it.
    fn send(
        &self,
        method: Method,
        url: &str,
        range: Option<&Range<u64>>,
        revision: &str,
    ) -> Result<(Response<Body>, Uri), Failure> {
        let mut url: Uri = url.parse().ok().filter(|url: &Uri| url.scheme().is_some()).ok_or_else(|| {
            let cause = format!("{} is not the address of a hub", self.hub);
            Failure::Refused(Diagnostic::new(cause, format!("set HF_ENDPOINT to one such as {DEFAULT_ENDPOINT}")))
        })?;
        for _ in 0..MOST_REDIRECTS {
            let response = self.send_once(method.clone(), &url, range)?;
            if response.status().as_u16() >= 400 {
                return Err(self.failure(&response, &url, revision));
            }
            let Some(location) = header(&response, "location").filter(|_| response.status().is_redirection()) else {
                return Ok((response, url));
            };
            let next = url::join(&url, location).ok_or_else(|| self.no_hub())?;
            // The redirect to a large file's bytes describes the file, whereas that of a renamed model does not.
            if method == Method::HEAD && (header(&response, "x-linked-etag").is_some() || !self.is_hub(&next)) {
                return Ok((response, url));
            }
            url = next;
        }
        Err(self.no_hub())
    }

    fn send_once(&self, method: Method, url: &Uri, range: Option<&Range<u64>>) -> Result<Response<Body>, Failure> {
        let mut request = Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        if let Some(range) = range {
            request = request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
        }
        if let Some(token) = self.token.as_ref().filter(|_| self.is_hub(url)) {
            if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
                let cause = "the hub token has characters that no token has";
                return Err(Failure::Refused(Diagnostic::new(cause, "set HF_TOKEN again")));
            }
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let request = request.body(()).map_err(|error| Failure::Refused(Diagnostic::bug(error)))?;
        let (variable, proxy) = self.proxies.choose(url).map_err(Failure::Refused)?.unzip();
        self.agent.run(self.agent.configure_request(request).proxy(proxy).build()).map_err(|error| {
            let way = variable.map(|variable| format!(" through the proxy in {variable}")).unwrap_or_default();
            Failure::Unreachable(format!("{} is out of reach{way} ({error})", host(url)))
        })
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
