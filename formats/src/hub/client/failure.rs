//! What it means when the hub does not give what it was asked for, and what the user is told.

use std::time::Duration;

use ftc_ir::Diagnostic;
use ureq::Body;
use ureq::http::{Response, Uri};

use super::retry::asked_wait;
use super::url::host;
use super::{Client, header};
use crate::file_names::CONFIG;
use crate::hub::{Kind, is_commit};

#[derive(Clone, Debug)]
pub enum Failure {
    /// The hub has no such file. It vouches for that if it names the commit; a bare 404 may be a proxy's.
    Absent {
        commit: Option<String>,
    },
    /// No answer, or none of a hub's. The cache may stand in.
    Unreachable(String),
    /// An answer that says to come back later. The cache may stand in.
    Busy {
        reason: String,
        wait: Option<Duration>,
    },
    /// No access. As in Python, the cache may stand in.
    Denied(Diagnostic),
    Refused(Diagnostic),
}

impl Failure {
    /// Whether what is in the cache may serve in place of an answer.
    pub const fn allows_cache(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Busy { .. } | Self::Denied(_))
    }
}

impl Client {
    /// Of a response whose status is an error.
    pub(super) fn failure(&self, response: &Response<Body>, url: &Uri, revision: &str) -> Failure {
        let refused = |cause: String, remedy: &str| Failure::Denied(Diagnostic::new(cause, remedy));
        let (id, noun, status) = (&self.id, self.kind.noun(), response.status());
        let (field, host) = (|name| header(response, name), host(url));
        // It is never shown, as it may repeat the token.
        let message = field("x-error-message").unwrap_or_default();
        let is_bad_token =
            self.token.is_some() && ["Invalid credentials", "expired"].iter().any(|it| message.contains(it));
        match (status.as_u16(), field("x-error-code")) {
            (_, Some("EgressLimitReached")) => refused(
                format!("the hub's limit on downloads is reached for `{id}` (HTTP {status})"),
                "try again later, or set HF_TOKEN to a token of an account with a higher limit",
            ),
            (408 | 429 | 500.., _) => {
                let wait = asked_wait(field("ratelimit").filter(|_| status == 429), field("retry-after"));
                let when =
                    wait.map(|wait| format!(", and asks for a wait of {} s", wait.as_secs())).unwrap_or_default();
                Failure::Busy { reason: format!("{host} answers HTTP {status}{when}"), wait }
            }
            (407, _) => refused(
                format!("a proxy wants a name and a password for {host} (HTTP {status})"),
                "put them in the proxy's address, as in HTTPS_PROXY=http://name:password@host:port",
            ),
            _ if !self.is_hub(url) => refused(
                format!("{host}, where the hub keeps the files of `{id}`, answers HTTP {status}"),
                "check that no firewall or proxy blocks that host, then try again",
            ),
            (401, _) if is_bad_token => refused(
                format!("the hub token has expired or is not valid (HTTP {status})"),
                &format!(
                    "make a new one at {}/settings/tokens and set HF_TOKEN to it, or remove the old one",
                    self.hub
                ),
            ),
            _ if message == "Access to this resource is disabled." => {
                refused(format!("the hub has disabled `{id}` (HTTP {status})"), &format!("choose another {noun}"))
            }
            (_, Some("GatedRepo")) => refused(
                format!("`{id}` is gated, and {} (HTTP {status})", self.credentials()),
                &format!(
                    "ask for access at {}/{}, then set HF_TOKEN to a token of that account",
                    self.hub,
                    self.page()
                ),
            ),
            (_, Some("RevisionNotFound")) => Failure::Refused(
                Diagnostic::new(
                    format!("`{id}` has no revision `{revision}`"),
                    "name one of its branches, tags or commits",
                )
                .in_field(self.kind.revision_field()),
            ),
            (401, _) | (_, Some("RepoNotFound")) => refused(
                format!("the hub has no {noun} `{id}`, or it is private and {} (HTTP {status})", self.credentials()),
                &format!("check the id; for a private {noun}, set HF_TOKEN to a valid token that can read it"),
            ),
            (403, _) => refused(
                format!("the hub forbids access to `{id}`, and {} (HTTP {status})", self.credentials()),
                "set HF_TOKEN to a token that may read it, and check that HF_ENDPOINT or a proxy does not block it",
            ),
            (404, code) => {
                let commit = field("x-repo-commit").filter(|commit| code == Some("EntryNotFound") && is_commit(commit));
                Failure::Absent { commit: commit.map(str::to_owned) }
            }
            _ => Failure::Unreachable(format!("{host} answers HTTP {status}")),
        }
    }

    pub(super) fn no_hub(&self) -> Failure {
        Failure::Unreachable(format!("{} does not answer as a hub does", self.hub))
    }

    /// What the user is told if the cache does not have `what` either.
    pub fn explain(&self, failure: Failure, what: &str, revision: &str) -> Diagnostic {
        match failure {
            Failure::Absent { .. } => self.not_found(revision),
            Failure::Unreachable(reason) | Failure::Busy { reason, .. } => self.unreachable(what, &reason),
            Failure::Denied(diagnostic) | Failure::Refused(diagnostic) => diagnostic,
        }
    }

    fn credentials(&self) -> &'static str {
        if self.token.is_some() { "the token gives no access" } else { "no token is set" }
    }

    fn not_found(&self, revision: &str) -> Diagnostic {
        let (noun, id) = (self.kind.noun(), &self.id);
        let (lacking, remedy) = match self.kind {
            Kind::Model => (format!(" with a {CONFIG}"), "; the model must be one that transformers saved"),
            Kind::DataSet => (String::new(), "; a path is relative to the spec's folder"),
        };
        Diagnostic::new(
            format!("the hub has no {noun} `{id}`{lacking} at revision `{revision}` (HTTP 404 Not Found)"),
            format!("check the id and the revision{remedy}"),
        )
    }

    fn unreachable(&self, what: &str, reason: &str) -> Diagnostic {
        Diagnostic::new(
            format!("the cache has no {what} of `{}`, and {reason}", self.id),
            format!(
                "check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or name a folder that holds the {}",
                self.kind.noun()
            ),
        )
    }
}
