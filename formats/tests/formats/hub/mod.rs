//! The hub client, against a server on the loopback interface.

mod downloads;
mod proxies;
mod server;

use std::cell::Cell;
use std::fs;
use std::path::PathBuf;
use std::sync::MutexGuard;
use std::time::Duration;

use ftc_formats::hub::{HubSettings, Proxies};
use ftc_formats::model::ModelFiles;
use ftc_formats::tensors::{TensorFiles, TensorWriter};
use ftc_ir::job::ModelSource;
use ftc_ir::{DType, Result};
use server::{Server, State, TOKEN};

use crate::support::*;

const COMMIT: &str = "0000000000000000000000000000000000000000";
const CACHED: &str = "cache/models--owner--name";

struct Hub {
    folder: Folder,
    server: Server,
    settings: HubSettings,
}

impl Hub {
    /// Serves the tiny model as `owner/name`.
    fn start() -> Self {
        let folder = Folder::new();
        folder.write_vector("base/model.safetensors", "w", &[1.5; 1000]);
        let read = |entry: fs::DirEntry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap());
        let server = Server::start(fs::read_dir(folder.path("base")).unwrap().flatten().map(read).collect());
        let settings = HubSettings {
            endpoint: server.endpoint() + "/",
            cache: folder.path("cache"),
            token: Some(TOKEN.into()),
            offline: false,
            proxies: Proxies::default(),
            first_pause: Duration::from_millis(1),
        };
        Self { folder, server, settings }
    }

    fn server(&self) -> MutexGuard<'_, State> {
        self.server.state()
    }

    fn serve_vector(&self, name: &str, tensor: &str, values: &[f32]) {
        self.folder.write_vector(name, tensor, values);
        self.server().files().insert(name.into(), fs::read(self.folder.path(name)).unwrap());
    }

    fn fetch_weights(&self) -> Result<TensorFiles> {
        self.locate("owner/name", None)?.weights(&USUAL, &|_| ())
    }

    fn locate(&self, source: &str, revision: Option<&str>) -> Result<ModelFiles> {
        ModelFiles::locate_with(self.folder.root(), source, revision, &self.settings)
    }

    /// Reads all that a run does.
    fn use_model(&self, revision: Option<&str>) -> Result<()> {
        let model = self.locate("owner/name", revision)?;
        assert_eq!(model.source(), ModelSource::Hub { id: "owner/name".into(), revision: self.server().commit(0) });
        assert_eq!(model.config()?.text, "{}");
        let mut values = [0.0; 1000];
        model.weights(&USUAL, &|_| ())?.read_f32("w", 0, &mut values)?;
        assert_eq!(values, [1.5; 1000]);
        model.copy_tokenizer(&self.folder.path("out"))
    }
}

#[test]
fn a_few_rows_come_without_their_file() {
    let (hub, names) = (Hub::start(), ["other".to_owned(), "table".to_owned()]);
    let path = hub.folder.path("table.safetensors");
    let mut writer = TensorWriter::create(&path, &[("table", [500, 2], DType::F32)]).unwrap();
    writer.write(bytemuck::cast_slice(&Vec::from_iter((0..1000).map(|value| value as f32)))).unwrap();
    writer.finish().unwrap();
    hub.server().files().insert("model.safetensors".into(), fs::read(path).unwrap());
    let model = hub.locate("owner/name", None).unwrap();
    let rows = |model: &ModelFiles| model.rows(&USUAL, &names, 2, &[1, 3, 499]).unwrap();
    assert_eq!(rows(&model).unwrap(), [[2.0, 3.0], [6.0, 7.0], [998.0, 999.0]]);
    assert_eq!(model.tensor_table(&USUAL).unwrap(), None);
    let offline = HubSettings { offline: true, ..hub.settings.clone() };
    model.config().unwrap();
    assert_eq!(rows(&ModelFiles::locate_with(hub.folder.root(), "owner/name", None, &offline).unwrap()), None);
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
    assert_eq!(fs::read_link(link).unwrap(), PathBuf::from("../../blobs/0-model-safetensors"));
}

#[test]
fn the_cache_serves_a_pinned_model_an_outage_and_offline_mode() {
    let mut hub = Hub::start();
    hub.use_model(None).unwrap();
    hub.server().requests.clear();
    hub.use_model(Some(COMMIT)).unwrap();
    assert_eq!(hub.server().requests, [""; 0]);

    hub.server().refusal = Some((503, String::new()));
    hub.use_model(None).unwrap();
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
fn only_the_hub_s_own_word_that_a_file_is_missing_is_kept() {
    let commit = format!("x-repo-commit: {COMMIT}");
    for not_found in [None, Some(""), Some("x-error-code: EntryNotFound"), Some(&commit)] {
        let mut hub = Hub::start();
        hub.server().not_found = not_found.map(str::to_owned);
        hub.use_model(None).unwrap();
        assert_eq!(hub.server().count(&["merges.txt"]), 1);
        assert_eq!(hub.folder.path(CACHED).join(".no_exist").exists(), not_found.is_none());
        hub.settings.offline = true;
        hub.use_model(None).unwrap();
    }
}

#[test]
fn a_busy_hub_is_waited_for_unless_it_asks_for_too_long() {
    let hub = Hub::start();
    let busy = [(429, "ratelimit: \"api\";r=0;t=0"), (503, ""), (429, "retry-after: 0"), (502, ""), (504, "")];
    let busy = busy.map(|(status, headers)| (status, headers.to_owned()));
    hub.server().refusals = busy.clone().into();
    let model = hub.locate("owner/name", None).unwrap();
    hub.server().refusals = busy.into();
    model.weights(&USUAL, &|_| ()).unwrap();
    assert_eq!(hub.server().count(&["main/config.json"]), 6);
    assert_eq!(hub.server().count(&["HEAD", "model.safetensors"]), 6);

    for headers in ["ratelimit: \"api\";r=0;t=7200", "retry-after: 7200"] {
        hub.server().refusals = [(429, headers.to_owned())].into();
        assert_refused(hub.locate("owner/name", Some("v2")), &["429", "a wait of 7200 s"]);
    }
}

#[test]
fn a_renamed_model_is_followed_at_any_revision_by_any_kind_of_redirect() {
    for is_unusual in [false, true] {
        let hub = Hub::start();
        let mut server = hub.server();
        (server.redirects_in_full, server.stores_itself, server.long_commits) = (is_unusual, is_unusual, is_unusual);
        server.is_gated = true;
        drop(server);
        let weights = hub.locate("old/name", Some("refs/pr/1")).unwrap().weights(&USUAL, &|_| ()).unwrap();
        assert!(weights.names().eq(["w"]));
        assert!(hub.server().requests[1].starts_with("HEAD /owner/name/resolve/refs%2Fpr%2F1/config.json"));
        let commit = hub.server().commit(0);
        hub.use_model(Some(&commit)).unwrap();
    }
}

#[test]
fn a_gated_model_in_the_cache_needs_no_token() {
    let mut hub = Hub::start();
    hub.server().is_gated = true;
    // As from Python, which leaves no note of the files that it never asked for.
    hub.server().not_found = Some(String::new());
    hub.use_model(None).unwrap();
    hub.settings.token = None;
    hub.use_model(None).unwrap();
    hub.use_model(Some(COMMIT)).unwrap();
    fs::remove_file(hub.folder.path(&format!("{CACHED}/snapshots/{COMMIT}/model.safetensors"))).unwrap();
    assert_refused(hub.use_model(Some(COMMIT)), &["gated", "no token is set"]);
}

#[test]
fn the_storage_host_s_refusal_is_not_blamed_on_the_token() {
    let hub = Hub::start();
    hub.server().storage_refusal = Some(403);
    let error = hub.fetch_weights().unwrap_err().to_string();
    assert!(error.contains("403") && error.contains("firewall") && !error.to_lowercase().contains("token"), "{error}");
}

#[test]
fn each_refusal_has_its_cause_and_remedy_and_hides_the_token() {
    let hub = Hub::start();
    let cases: [(_, &[&str]); 10] = [
        ((401, "x-error-message: Invalid credentials in Authorization header"), &["token has expired or is not valid"]),
        ((401, "x-error-code: RepoNotFound\nx-error-message: User Access Token \"a\" is expired"), &["has expired"]),
        ((403, "x-error-message: Access to this resource is disabled."), &["has disabled `owner/name`"]),
        ((429, "x-error-code: EgressLimitReached"), &["limit on downloads"]),
        ((401, "x-error-code: RepoNotFound"), &["no model `owner/name`", "private", "HF_TOKEN"]),
        ((403, "x-error-code: GatedRepo"), &["gated", "ask for access", "the token gives no access"]),
        ((403, ""), &["forbids", "403", "HF_TOKEN"]),
        ((404, "x-error-code: RevisionNotFound"), &["no revision `main`", "model.revision"]),
        ((404, ""), &["no model `owner/name`", "404", "check the id"]),
        ((503, ""), &["503", "HF_ENDPOINT"]),
    ];
    for ((status, headers), words) in cases {
        hub.server().refusal = Some((status, headers.to_owned()));
        let result = hub.locate("owner/name", None);
        assert!(!format!("{result:?}").contains(TOKEN));
        assert_refused(result, words);
    }
    hub.server().refusal = None;
    assert_refused(hub.locate("bsae", None), &["did you mean the folder `base`"]);
    assert_refused(hub.locate("owner/name", Some("../main")), &["not a revision"]);
}

#[test]
fn pickles_are_fetched_only_where_there_are_no_safetensors() {
    for (has_safetensors, tensor) in [(true, "w"), (false, "whole")] {
        let hub = Hub::start();
        hub.server().files().insert("pytorch_model.bin".into(), fixture("torch-zip.bin"));
        if !has_safetensors {
            hub.server().files().remove("model.safetensors");
        }
        assert!(hub.locate("owner/name", None).unwrap().weights(&USUAL, &|_| ()).unwrap().info(tensor).is_some());
        assert_ne!(hub.server().requests.iter().any(|request| request.contains("pytorch_model")), has_safetensors);
    }
}
