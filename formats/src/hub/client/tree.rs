//! The commit of a data set, and the names of its files.

use std::io::Read;

use ftc_ir::Diagnostic;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use ureq::http::Method;

use super::url::{escape, join};
use super::{Client, Failure, Patience};
use crate::hub::is_commit;

/// Of all the pages together, which also ends a chain of them that leads in a circle.
const MOST_LISTING_BYTES: u64 = 64 << 20;
const LEAST_PAGE_BYTES: u64 = 4 << 10;

#[derive(Deserialize)]
struct Revision {
    sha: String,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
}

impl Client {
    pub fn commit_of(&self, revision: &str, patience: Patience) -> Result<String, Failure> {
        let url = self.api(&format!("revision/{}", escape(revision)));
        let (Revision { sha }, ..) = self.json(&url, revision, MOST_LISTING_BYTES, patience)?;
        Some(sha).filter(|sha| is_commit(sha)).ok_or_else(|| self.no_hub())
    }

    /// From the tree's pages, as the list in a repository's description may be cut short.
    pub fn names(&self, commit: &str, mut patience: Patience) -> Result<Vec<String>, Failure> {
        let (mut names, mut room) = (Vec::new(), MOST_LISTING_BYTES);
        let mut next = Some(self.api(&format!("tree/{commit}?recursive=true")));
        while let Some(url) = next {
            let (entries, bytes, following) = self.json::<Vec<Entry>>(&url, commit, room, patience)?;
            names.extend(entries.into_iter().filter(|entry| entry.kind == "file").map(|entry| entry.path));
            (next, room, patience) = (following, room.saturating_sub(bytes.max(LEAST_PAGE_BYTES)), Patience::Full);
        }
        Ok(names)
    }

    fn api(&self, path: &str) -> String {
        format!("{}/api/{}/{}/{path}", self.endpoint, self.kind.plural(), self.id)
    }

    /// A page, its size, and the address of the next.
    fn json<T: DeserializeOwned>(
        &self,
        url: &str,
        revision: &str,
        most: u64,
        patience: Patience,
    ) -> Result<(T, u64, Option<String>), Failure> {
        self.with_retries(patience, || {
            let (response, url) = self.send(Method::GET, url, None, revision)?;
            let links = response.headers().get_all("link").iter().filter_map(|links| links.to_str().ok());
            let next = links.flat_map(|links| links.split('<')).find_map(|link| {
                let (target, relation) = link.split_once('>')?;
                relation.replace(['"', ' '], "").contains("rel=next").then_some(target)
            });
            let next = next.map(|next| join(&url, next).ok_or_else(|| self.no_hub())).transpose()?;
            let mut text = Vec::new();
            let read = response.into_body().into_reader().take(most + 1).read_to_end(&mut text);
            let bytes = read.map_err(|error| Failure::Unreachable(format!("{} broke off ({error})", self.hub)))? as u64;
            if bytes > most {
                let most = ftc_ir::units::bytes(MOST_LISTING_BYTES as usize);
                let cause = format!("the hub's list of the files in `{}` is over the limit of {most}", self.id);
                return Err(Failure::Refused(Diagnostic::new(
                    cause,
                    "download the files that you need, and name those",
                )));
            }
            let page = serde_json::from_slice(&text).map_err(|_| self.no_hub())?;
            Ok((page, bytes, next.map(|next| next.to_string())))
        })
    }
}
