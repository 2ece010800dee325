//! The requests that the hub is sent: which files a data set has, what a file is, and its bytes.

mod download;
mod failure;

use std::fmt;
use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use failure::Failure;
use ftc_ir::{Diagnostic, Result};
use serde::{Deserialize, Serialize};
use ureq::config::RedirectAuthHeaders;
use ureq::http::Response;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::typestate::WithoutBody;
use ureq::{Agent, Body, RequestBuilder};

use super::{HubSettings, Kind, is_commit};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Long, because a mirror may fetch a whole file before it sends the first byte.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(300);
const MOST_REDIRECTS: usize = 5;
const MOST_LISTING_BYTES: u64 = 64 << 20;
/// Tries in a row that may fail without bringing a byte.
const TRIES: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(200);

pub struct Client {
    agent: Agent,
    endpoint: String,
    /// The endpoint without any password, for messages.
    hub: String,
    token: Option<String>,
    kind: Kind,
    id: String,
}

/// What the hub says of a file.
pub struct Remote {
    pub commit: String,
    pub etag: String,
    pub size: Option<u64>,
}

/// The part of the hub's description of a repository that is needed here.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub sha: String,
    pub siblings: Vec<Sibling>,
}

#[derive(Serialize, Deserialize)]
pub struct Sibling {
    pub rfilename: String,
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
            // Large files come from another host, which must not see the token.
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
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
        Self { agent, endpoint, hub, token: settings.token.clone(), kind, id: id.to_owned() }
    }

    pub fn list(&self, revision: &str) -> Result<Listing, Failure> {
        let url = format!("{}/api/{}/{}/revision/{}", self.endpoint, self.kind.plural(), self.id, escape(revision));
        with_retries(|| {
            let body = self.send(self.agent.get(&url), revision)?.into_body().into_reader();
            let mut text = Vec::new();
            match body.take(MOST_LISTING_BYTES + 1).read_to_end(&mut text) {
                Ok(bytes) if bytes as u64 > MOST_LISTING_BYTES => {
                    let most = ftc_ir::units::bytes(MOST_LISTING_BYTES as usize);
                    let cause = format!("the hub's list of the files in `{}` is over the limit of {most}", self.id);
                    Err(Failure::Refused(Diagnostic::new(cause, "download the files that you need, and name those")))
                }
                _ => serde_json::from_slice(&text).map_err(|_| Failure::Unreachable(self.no_hub())),
            }
        })
    }

    pub fn look_up(&self, revision: &str, name: &str) -> Result<Remote, Failure> {
        with_retries(|| self.look_up_once(revision, name))
    }

    fn look_up_once(&self, revision: &str, name: &str) -> Result<Remote, Failure> {
        let mut url = self.url(revision, name);
        for _ in 0..MOST_REDIRECTS {
            let response = self.send(self.agent.head(&url).config().max_redirects(0).build(), revision)?;
            let field = |name| header(&response, name);
            let redirected = response.status().is_redirection();
            // A redirect within the hub leads to a renamed model; one to another host already describes the file.
            if let Some(path) = field("location").filter(|to| redirected && to.starts_with('/')) {
                let origin: Vec<_> = self.endpoint.split('/').take(3).collect();
                url = format!("{}{path}", origin.join("/"));
                continue;
            }
            let commit = field("x-repo-commit").filter(|commit| is_commit(commit));
            // The tag becomes a file's name.
            let etag = (field("x-linked-etag").or(field("etag")))
                .map(|etag| etag.trim_start_matches("W/").trim_matches('"'))
                .filter(|etag| !etag.is_empty() && etag.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)));
            let size = field("x-linked-size").or(field("content-length").filter(|_| !redirected));
            let Some((commit, etag)) = commit.zip(etag) else { break };
            return Ok(Remote {
                commit: commit.into(),
                etag: etag.into(),
                size: size.and_then(|size| size.parse().ok()),
            });
        }
        Err(Failure::Unreachable(self.no_hub()))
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

    fn send(&self, mut request: RequestBuilder<WithoutBody>, revision: &str) -> Result<Response<Body>, Failure> {
        if let Some(token) = &self.token {
            if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
                let cause = "the hub token has characters that no token has";
                return Err(Failure::Refused(Diagnostic::new(cause, "set HF_TOKEN again")));
            }
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let response = (request.header("accept-encoding", "identity").call())
            .map_err(|error| Failure::Unreachable(format!("{} is out of reach ({error})", self.hub)))?;
        if response.status().as_u16() < 400 { Ok(response) } else { Err(self.failure(&response, revision)) }
    }
}

fn with_retries<T>(request: impl Fn() -> Result<T, Failure>) -> Result<T, Failure> {
    let (mut failures, start) = (0, Instant::now());
    loop {
        match request() {
            Err(Failure::Unreachable(_)) if start.elapsed() < CONNECT_TIMEOUT && may_retry(&mut failures) => {}
            answer => return answer,
        }
    }
}

/// Counts a failure and, if another try is due, pauses before it.
fn may_retry(failures: &mut u32) -> bool {
    *failures += 1;
    if *failures < TRIES {
        std::thread::sleep(FIRST_PAUSE * *failures * *failures);
    }
    *failures < TRIES
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn escape(segment: &str) -> String {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
    segment.bytes().map(|byte| if plain(byte) { char::from(byte).into() } else { format!("%{byte:02X}") }).collect()
}
