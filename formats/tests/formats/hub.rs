//! The hub client, against a server on the loopback interface.

use std::cell::Cell;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use ftc_formats::hub::HubSettings;
use ftc_formats::model::ModelFiles;
use ftc_ir::Result;
use ftc_ir::job::ModelSource;

use crate::support::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const TOKEN: &str = "hf_notARealToken";
const CACHED: &str = "cache/models--owner--name";

#[derive(Default)]
struct Server {
    /// The folder that it serves.
    files: PathBuf,
    /// Each request's line and headers.
    requests: Vec<String>,
    /// The status and error code to answer everything with.
    refusal: Option<(u16, &'static str)>,
    /// Closes connections without an answer.
    is_down: bool,
    /// Breaks off every body after this many bytes.
    break_after: Option<usize>,
}

impl Server {
    fn answer(&mut self, mut stream: TcpStream) {
        let lines: Vec<_> =
            BufReader::new(&stream).lines().map_while(|line| line.ok().filter(|l| !l.is_empty())).collect();
        self.requests.push(lines.join("\n"));
        if self.is_down {
            return;
        }
        let (method, path) = lines[0].trim_end_matches(" HTTP/1.1").split_once(' ').unwrap();
        let name = path.splitn(6, '/').nth(5).or(path.strip_prefix("/storage/")).unwrap();
        let from = lines.iter().find_map(|line| line.strip_prefix("range: bytes=")?.trim_end_matches('-').parse().ok());
        let content = fs::read(self.files.join(name));
        let tag = name.replace('.', "-");
        let (status, headers, body) = match (self.refusal, &content) {
            (Some((status, code)), _) => (status, format!("x-error-code: {code}\r\n"), &[][..]),
            _ if path.starts_with("/old/") => {
                (307, format!("location: {}\r\n", path.replace("/old/", "/owner/")), &[][..])
            }
            (_, Err(_)) => (404, "x-error-code: EntryNotFound\r\n".into(), &[][..]),
            (_, Ok(content)) if name.ends_with(".safetensors") && !path.starts_with("/storage/") => {
                let location = format!("location: http://{}/storage/{name}", stream.local_addr().unwrap());
                let linked = format!("x-linked-etag: \"{tag}\"\r\nx-linked-size: {}", content.len());
                (302, format!("{location}\r\n{linked}\r\nx-repo-commit: {COMMIT}\r\n"), &[][..])
            }
            (_, Ok(content)) => {
                let headers = format!("etag: W/\"{tag}\"\r\nx-repo-commit: {COMMIT}\r\n");
                (if from.is_some() { 206 } else { 200 }, headers, &content[from.unwrap_or(0)..])
            }
        };
        let head =
            format!("HTTP/1.1 {status} -\r\n{headers}content-length: {}\r\nconnection: close\r\n\r\n", body.len());
        let sent = if method == "HEAD" { 0 } else { self.break_after.unwrap_or(usize::MAX).min(body.len()) };
        stream.write_all(&[head.as_bytes(), &body[..sent]].concat()).unwrap();
    }
}

struct Hub {
    folder: Folder,
    server: Arc<Mutex<Server>>,
    settings: HubSettings,
}

impl Hub {
    /// Serves the tiny model as `owner/name`.
    fn start() -> Self {
        let folder = Folder::new();
        folder.write_vector("base/model.safetensors", "w", &[1.5; 1000]);
        let server = Arc::new(Mutex::new(Server { files: folder.path("base"), ..Server::default() }));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}/", listener.local_addr().unwrap());
        let shared = server.clone();
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| shared.lock().unwrap().answer(stream))
        });
        let settings = HubSettings { endpoint, cache: folder.path("cache"), token: Some(TOKEN.into()), offline: false };
        Self { folder, server, settings }
    }

    fn server(&self) -> MutexGuard<'_, Server> {
        self.server.lock().unwrap()
    }

    fn locate(&self, source: &str, revision: Option<&str>) -> Result<ModelFiles> {
        ModelFiles::locate_with(self.folder.root(), source, revision, &self.settings)
    }

    /// Reads all that a run does.
    fn use_model(&self, revision: Option<&str>) -> Result<()> {
        let model = self.locate("owner/name", revision)?;
        assert_eq!(model.source(), ModelSource::Hub { id: "owner/name".into(), revision: COMMIT.into() });
        assert_eq!(model.config()?.text, "{}");
        let mut values = [0.0; 1000];
        model.weights(&USUAL, &|_| ())?.read_f32("w", 0, &mut values)?;
        assert_eq!(values, [1.5; 1000]);
        model.copy_tokenizer(&self.folder.path("out"))
    }
}

#[test]
fn weights_are_fetched_only_when_asked_for_and_land_in_pythons_layout() {
    let hub = Hub::start();
    let model = hub.locate("owner/name", None).unwrap();
    model.config().unwrap();
    assert_eq!(model.tensor_table(&USUAL).unwrap(), None);
    assert!(hub.server().requests.iter().all(|request| request.contains("config.json") && request.contains(TOKEN)));

    let last = Cell::new((0, 0));
    let watch = |progress: ftc_formats::Progress| {
        assert_eq!(progress.what, "downloading model.safetensors");
        last.set((progress.done, progress.total));
    };
    model.weights(&USUAL, &watch).unwrap();
    let size = hub.folder.path("base/model.safetensors").metadata().unwrap().len();
    assert_eq!(last.get(), (size, size));
    assert_eq!(model.tensor_table(&USUAL).unwrap().unwrap()["w"].shape, [1000]);
    assert!(!format!("{model:?}").contains(TOKEN));

    let cached = hub.folder.path(CACHED);
    assert_eq!(fs::read_to_string(cached.join("refs/main")).unwrap(), COMMIT);
    let link = cached.join("snapshots").join(COMMIT).join("model.safetensors");
    assert_eq!(fs::read_link(link).unwrap(), PathBuf::from("../../blobs/model-safetensors"));
}

#[test]
fn the_cache_serves_a_pinned_model_an_outage_and_offline_mode() {
    let mut hub = Hub::start();
    hub.use_model(None).unwrap();
    hub.server().requests.clear();
    hub.use_model(Some(COMMIT)).unwrap();
    assert_eq!(hub.server().requests, [""; 0]);

    hub.server().is_down = true;
    hub.use_model(None).unwrap();
    assert_refused(hub.locate("owner/other", None), &["cache has no config.json", "out of reach"]);

    hub.server().requests.clear();
    hub.settings.offline = true;
    hub.use_model(None).unwrap();
    assert_refused(hub.locate("owner/name", Some("v2")), &["HF_HUB_OFFLINE is set"]);
    assert_eq!(hub.server().requests, [""; 0]);
}

#[test]
fn an_outage_midway_neither_hides_a_file_nor_spoils_an_export() {
    let hub = Hub::start();
    let (model, out) = (hub.locate("owner/name", None).unwrap(), hub.folder.path("out"));
    hub.server().is_down = true;
    assert_refused(model.copy_tokenizer(&out), &["tokenizer.json", "out of reach"]);

    hub.server().is_down = false;
    let model = hub.locate("owner/name", None).unwrap();
    model.weights(&USUAL, &|_| ()).unwrap();
    hub.server().is_down = true;
    model.copy_tokenizer(&out).unwrap();
    assert_eq!(hub.folder.read_json("out/tokenizer.json"), tokenizer());
}

#[test]
fn a_download_resumes_after_each_break() {
    let hub = Hub::start();
    let model = hub.locate("owner/name", None).unwrap();
    hub.server().break_after = Some(0);
    assert_refused(model.weights(&USUAL, &|_| ()), &["model.safetensors", "broke off"]);
    assert_eq!(model.tensor_table(&USUAL).unwrap(), None);
    hub.server().break_after = Some(3000);
    hub.use_model(None).unwrap();
    assert!(hub.server().requests.iter().any(|request| request.contains("range: bytes=3000-")));
}

#[test]
fn a_renamed_sharded_model_is_followed_at_any_revision() {
    let hub = Hub::start();
    fs::rename(hub.folder.path("base/model.safetensors"), hub.folder.path("base/part.safetensors")).unwrap();
    hub.folder.write("base/model.safetensors.index.json", r#"{"weight_map": {"w": "part.safetensors"}}"#);
    let weights = hub.locate("old/name", Some("refs/pr/1")).unwrap().weights(&USUAL, &|_| ()).unwrap();
    assert!(weights.names().eq(["w"]));
    assert!(hub.server().requests[1].starts_with("HEAD /owner/name/resolve/refs%2Fpr%2F1/config.json"));
}

#[test]
fn each_refusal_has_its_cause_and_remedy_and_hides_the_token() {
    let hub = Hub::start();
    let cases: [(_, &[&str]); 6] = [
        ((401, "RepoNotFound"), &["no model `owner/name`", "private", "HF_TOKEN"]),
        ((403, "GatedRepo"), &["gated", "ask for access", "the token gives no access"]),
        ((403, ""), &["forbids", "403", "HF_TOKEN"]),
        ((404, "RevisionNotFound"), &["no revision `main`", "model.revision"]),
        ((404, ""), &["no model `owner/name`", "404", "check the id"]),
        ((503, ""), &["503", "HF_ENDPOINT"]),
    ];
    for (refusal, words) in cases {
        hub.server().refusal = Some(refusal);
        let result = hub.locate("owner/name", None);
        assert!(!format!("{result:?}").contains(TOKEN));
        assert_refused(result, words);
    }
    hub.server().refusal = Some((401, "RepoNotFound"));
    assert_refused(hub.locate("bsae", None), &["did you mean the folder `base`"]);
    assert_refused(hub.locate("owner/name", Some("../main")), &["not a revision"]);
}

#[test]
fn pickles_are_fetched_only_where_there_are_no_safetensors() {
    for (has_safetensors, tensor) in [(true, "w"), (false, "whole")] {
        let hub = Hub::start();
        hub.folder.write("base/pytorch_model.bin", fixture("torch-zip.bin"));
        if !has_safetensors {
            fs::remove_file(hub.folder.path("base/model.safetensors")).unwrap();
        }
        assert!(hub.locate("owner/name", None).unwrap().weights(&USUAL, &|_| ()).unwrap().info(tensor).is_some());
        assert_ne!(hub.server().requests.iter().any(|request| request.contains("pytorch_model")), has_safetensors);
    }
}
