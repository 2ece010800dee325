//! What it means when the hub does not give what it was asked for, and what the user is told.

use ftc_ir::Diagnostic;
use ureq::Body;
use ureq::http::Response;

use super::{Client, header};
use crate::file_names::CONFIG;
use crate::hub::Kind;

pub enum Failure {
    /// The hub has no such file.
    Absent,
    /// No answer, or one that says to come back later. The cache may stand in.
    Unreachable(String),
    Refused(Diagnostic),
}

impl Client {
    /// Of a response whose status is an error.
    pub(super) fn failure(&self, response: &Response<Body>, revision: &str) -> Failure {
        let refused = |cause: String, remedy: &str| Failure::Refused(Diagnostic::new(cause, remedy));
        let (id, noun, status) = (&self.id, self.kind.noun(), response.status());
        match (status.as_u16(), header(response, "x-error-code")) {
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
            (404, _) => Failure::Absent,
            _ => Failure::Unreachable(format!("{} answers HTTP {status}", self.hub)),
        }
    }

    pub fn no_hub(&self) -> String {
        format!("{} does not answer as a hub does", self.hub)
    }

    fn credentials(&self) -> &'static str {
        if self.token.is_some() { "the token gives no access" } else { "no token is set" }
    }

    pub fn not_found(&self, revision: &str) -> Diagnostic {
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

    pub fn unreachable(&self, what: &str, reason: &str) -> Diagnostic {
        Diagnostic::new(
            format!("the cache has no {what} of `{}`, and {reason}", self.id),
            format!(
                "check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or name a folder that holds the {}",
                self.kind.noun()
            ),
        )
    }
}
