//! A stand-in for the hub and for the host that stores its large files, on the loopback interface.
//!
//! It has one repository, as both the model `owner/name` and the data set `owner/set`. The command's tests use it too.

// Each of the two test programs uses a part.
#![allow(dead_code)]

use std::collections::{BTreeMap, VecDeque};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

use serde_json::json;

pub const TOKEN: &str = "hf_notARealToken";
const PAGE_ENTRIES: usize = 2;

pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Default)]
pub struct State {
    /// The files of each commit. Every branch is at the last.
    pub commits: Vec<Files>,
    pub long_commits: bool,
    /// ETags, by the file's name, in place of one that is no SHA-256.
    pub tags: BTreeMap<String, String>,
    /// Each request's line and headers.
    pub requests: Vec<String>,
    /// Whether files need the token.
    pub is_gated: bool,
    /// The statuses and headers with which to answer the next requests.
    pub refusals: VecDeque<(u16, String)>,
    /// The same for all requests to the hub, and for all to the storage host.
    pub refusal: Option<(u16, String)>,
    pub storage_refusal: Option<u16>,
    /// The headers of a 404 in place of the hub's own.
    pub not_found: Option<String>,
    /// Closes connections without an answer.
    pub is_down: bool,
    /// Breaks off every body after this many bytes.
    pub break_after: Option<usize>,
    /// The storage host has no byte from this one on.
    pub storage_ends: Option<usize>,
    pub ignores_ranges: bool,
    /// Flips a bit in this many of the storage host's next answers.
    pub flips: usize,
    /// Serves large files on the hub's own host, and redirects to them by path.
    pub stores_itself: bool,
    /// Redirects a renamed model by its whole address.
    pub redirects_in_full: bool,
    /// The storage host holds back its answers until it has had this many more requests.
    pub awaited: usize,
    /// Spaces after each page of a listing.
    pub padding: usize,
    hub: String,
    storage: String,
}

type Answer = (u16, String, Vec<u8>);

fn empty(status: u16, headers: impl Into<String>) -> Answer {
    (status, headers.into(), Vec::new())
}

impl State {
    pub fn commit(&self, number: usize) -> String {
        format!("{number:0digits$}", digits = if self.long_commits { 64 } else { 40 })
    }

    pub fn files(&mut self) -> &mut Files {
        self.commits.last_mut().unwrap()
    }

    /// How many requests have all of `parts` in them.
    pub fn count(&self, parts: &[&str]) -> usize {
        self.requests.iter().filter(|request| parts.iter().all(|part| request.contains(part))).count()
    }

    fn number(&self, revision: &str) -> usize {
        revision.parse().unwrap_or(self.commits.len() - 1)
    }

    fn answer(&mut self, path: &str, lines: &[String]) -> Answer {
        if let Some((commit, name)) = path.strip_prefix("/storage/").and_then(|rest| rest.split_once('/')) {
            let (status, headers, mut body) = self.bytes(self.number(commit), name, lines);
            if self.flips > 0 {
                (self.flips, *body.last_mut().unwrap()) = (self.flips - 1, body[body.len() - 1] ^ 1);
            }
            return self.storage_refusal.map_or((status, headers, body), |status| empty(status, ""));
        }
        if let Some((status, headers)) = self.refusals.pop_front().or(self.refusal.clone()) {
            return empty(status, headers);
        }
        if let Some(rest) = path.strip_prefix("/old/") {
            return empty(
                307,
                format!("location: {}/owner/{rest}", if self.redirects_in_full { &self.hub } else { "" }),
            );
        }
        if let Some(rest) = path.strip_prefix("/api/datasets/owner/set/") {
            return self.listing(rest);
        }
        let rest = path.strip_prefix("/owner/name/resolve/").or(path.strip_prefix("/datasets/owner/set/resolve/"));
        let Some((revision, name)) = rest.and_then(|rest| rest.split_once('/')) else {
            return empty(401, "x-error-code: RepoNotFound");
        };
        if self.is_gated && !lines.contains(&format!("authorization: Bearer {TOKEN}")) {
            return empty(401, "x-error-code: GatedRepo");
        }
        let number = self.number(revision);
        let commit = format!("x-repo-commit: {}", self.commit(number));
        let Some(content) = self.commits[number].get(name) else {
            return empty(404, self.not_found.clone().unwrap_or(format!("x-error-code: EntryNotFound\n{commit}")));
        };
        let tag = self.tags.get(name).cloned().unwrap_or_else(|| format!("{number}-{}", name.replace(['/', '.'], "-")));
        if name.ends_with(".safetensors") {
            let location = format!("{}/storage/{number}/{name}", if self.stores_itself { "" } else { &self.storage });
            let linked = format!("x-linked-etag: \"{tag}\"\nx-linked-size: {}", content.len());
            return empty(302, format!("location: {location}\n{linked}\n{commit}"));
        }
        let (status, headers, body) = self.bytes(number, name, lines);
        (status, format!("etag: W/\"{tag}\"\n{commit}\n{headers}"), body)
    }

    fn bytes(&self, commit: usize, name: &str, lines: &[String]) -> Answer {
        let content = &self.commits[commit][name];
        let range = lines.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
        let Some((first, last)) = range.filter(|_| !self.ignores_ranges) else {
            return (200, String::new(), content.clone());
        };
        let range = first.parse().unwrap()..=last.parse().unwrap();
        if self.storage_ends.is_some_and(|end| *range.start() >= end) {
            return empty(503, "");
        }
        (206, format!("content-range: bytes {first}-{last}/{}", content.len()), content[range].to_vec())
    }

    /// The description lists only the first files, as the hub's may.
    fn listing(&self, path: &str) -> Answer {
        let (kind, rest) = path.split_once('/').unwrap();
        let (revision, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (number, mut headers) = (self.number(revision), String::new());
        let names = self.commits[number].keys();
        let page = if kind == "revision" {
            let siblings = Vec::from_iter(names.take(PAGE_ENTRIES).map(|name| json!({"rfilename": name})));
            json!({"id": "owner/set", "sha": self.commit(number), "siblings": siblings})
        } else {
            let start =
                query.strip_prefix("recursive=true").unwrap().trim_start_matches("&cursor=").parse().unwrap_or(0);
            if start + PAGE_ENTRIES < names.len() {
                let next = format!("{revision}?recursive=true&cursor={}", start + PAGE_ENTRIES);
                headers = format!("link: <{}/api/datasets/owner/set/tree/{next}>; rel=\"next\"", self.hub);
            }
            let files = names.skip(start).take(PAGE_ENTRIES).map(|name| json!({"type": "file", "path": name}));
            files.chain([json!({"type": "directory", "path": "folder.jsonl"})]).collect()
        };
        (200, headers, (page.to_string() + &" ".repeat(self.padding)).into())
    }
}

pub struct Server(Arc<(Mutex<State>, Condvar)>);

/// Serves each connection on a thread of its own, and gives the address.
pub fn listen(serve: impl Fn(TcpStream) + Clone + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let serve = serve.clone();
            std::thread::spawn(move || serve(stream));
        }
    });
    address
}

pub fn read_head(stream: &TcpStream) -> Vec<String> {
    BufReader::new(stream).lines().map_while(|line| line.ok().filter(|line| !line.is_empty())).collect()
}

impl Server {
    pub fn start(files: Files) -> Self {
        let server = Self(Arc::new((Mutex::new(State { commits: vec![files], ..State::default() }), Condvar::new())));
        let [hub, storage] = [(); 2].map(|()| {
            let shared = server.0.clone();
            format!("http://{}", listen(move |stream| Self(shared.clone()).serve(stream)))
        });
        let mut state = server.state();
        (state.hub, state.storage) = (hub, storage);
        drop(state);
        server
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.0.lock().unwrap()
    }

    pub fn endpoint(&self) -> String {
        self.state().hub.clone()
    }

    fn serve(&self, mut stream: TcpStream) {
        let (lines, mut state) = (read_head(&stream), self.state());
        state.requests.push(lines.join("\n"));
        let Some(path) = lines.first().and_then(|line| line.split(' ').nth(1)).filter(|_| !state.is_down) else {
            return;
        };
        if path.starts_with("/storage/") && state.awaited > 0 {
            state.awaited -= 1;
            self.0.1.notify_all();
            let waited;
            (state, waited) = self.0.1.wait_timeout_while(state, Duration::from_secs(60), |it| it.awaited > 0).unwrap();
            assert!(!waited.timed_out(), "the requests came one after another");
        }
        let (status, headers, body) = state.answer(path, &lines);
        let sent =
            if lines[0].starts_with("HEAD") { 0 } else { state.break_after.unwrap_or(usize::MAX).min(body.len()) };
        drop(state);
        let length = format!("content-length: {}", body.len());
        let head = Vec::from_iter(headers.lines().chain([&*length, "connection: close"])).join("\r\n");
        // A client may hang up first.
        _ = stream.write_all(format!("HTTP/1.1 {status} -\r\n{head}\r\n\r\n").as_bytes());
        _ = stream.write_all(&body[..sent]);
    }
}
