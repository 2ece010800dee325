//! Large files: their ranges, their hashes, and what other processes leave or do meanwhile.

use std::fs;
use std::path::{Path, PathBuf};

use super::server::TOKEN;
use super::{CACHED, Hub};
use crate::support::*;

const WEIGHTS: &str = "model.safetensors";
const RANGE_BYTES: usize = 32 << 20;

impl Hub {
    /// Gives the weights their SHA-256 for a tag, and returns it.
    fn hash_weights(&self) -> String {
        let hash = ring::digest::digest(&ring::digest::SHA256, &self.server().files()[WEIGHTS]);
        let tag = Vec::from_iter(hash.as_ref().iter().map(|byte| format!("{byte:02x}"))).concat();
        self.server().tags.insert(WEIGHTS.into(), tag.clone());
        tag
    }

    /// With weights of two ranges, and the path of their blob.
    fn with_large_weights() -> (Self, PathBuf) {
        let hub = Self::start();
        let mut values = vec![0.0; RANGE_BYTES / 4 + 1000];
        values.iter_mut().step_by(999).zip(0..).for_each(|(value, number)| *value = number as f32);
        hub.serve_vector(WEIGHTS, "w", &values);
        let blob = hub.folder.path(CACHED).join("blobs").join(hub.hash_weights());
        (hub, blob)
    }

    fn holds_weights(&self, blob: &Path) -> bool {
        fs::read(blob).is_ok_and(|bytes| bytes == self.server().files()[WEIGHTS])
    }

    fn partials(&self) -> Vec<PathBuf> {
        fs::read_dir(self.folder.path(CACHED).join(".ftc_partial")).unwrap().map(|it| it.unwrap().path()).collect()
    }
}

#[test]
fn a_large_file_comes_in_ranges_at_once_and_without_the_token() {
    let (hub, blob) = Hub::with_large_weights();
    hub.server().awaited = 2;
    hub.fetch_weights().unwrap();
    assert!(hub.holds_weights(&blob) && hub.partials().is_empty());
    let server = hub.server();
    assert_eq!(server.count(&["GET /storage/", &format!("range: bytes=0-{}", RANGE_BYTES - 1)]), 1);
    assert_eq!([server.count(&["GET /storage/"]), server.count(&["/storage/", TOKEN])], [2, 0]);
}

#[test]
fn a_server_that_knows_no_ranges_gives_the_whole_file() {
    let (hub, blob) = Hub::with_large_weights();
    hub.server().ignores_ranges = true;
    hub.fetch_weights().unwrap();
    assert!(hub.holds_weights(&blob));
}

#[test]
fn shards_come_at_once() {
    let hub = Hub::start();
    hub.server().files().remove(WEIGHTS);
    ["a", "b", "c"].iter().for_each(|name| hub.serve_vector(&format!("{name}.safetensors"), name, &[1.0]));
    let index = r#"{"weight_map": {"a": "a.safetensors", "b": "b.safetensors", "c": "c.safetensors"}}"#;
    hub.server().files().insert("model.safetensors.index.json".into(), index.into());
    hub.server().awaited = 3;
    assert!(hub.fetch_weights().unwrap().names().eq(["a", "b", "c"]));
}

#[test]
fn a_flipped_bit_is_fetched_again_and_never_kept() {
    let hub = Hub::start();
    let blob = hub.folder.path(CACHED).join("blobs").join(hub.hash_weights());
    hub.server().flips = 2;
    assert_refused(hub.fetch_weights(), &[WEIGHTS, "SHA-256"]);
    assert!(!blob.exists() && hub.partials().is_empty());
    hub.server().flips = 1;
    hub.use_model(None).unwrap();
    assert!(hub.holds_weights(&blob));
}

#[test]
fn a_download_resumes_after_each_break() {
    let hub = Hub::start();
    let model = hub.locate("owner/name", None).unwrap();
    hub.server().break_after = Some(0);
    assert_refused(model.weights(&USUAL, &|_| ()), &[WEIGHTS, "broke off"]);
    assert_eq!(model.tensor_table(&USUAL).unwrap(), None);
    hub.server().break_after = Some(3000);
    hub.use_model(None).unwrap();
    assert_eq!(hub.server().count(&["GET /storage/", "range: bytes=3000-"]), 1);
}

#[test]
fn a_later_run_takes_over_an_ended_download_but_not_a_running_one() {
    let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let owners = [
        (None, true),
        (Some(format!("{}.1.{}", u32::MAX, host.trim())), true),
        (Some(format!("{}.1.{}", std::process::id(), host.trim())), false),
        (Some(format!("{}.1.another-node", u32::MAX)), false),
    ];
    for (owner, has_ended) in owners {
        let (hub, blob) = Hub::with_large_weights();
        hub.server().storage_ends = Some(RANGE_BYTES);
        assert_refused(hub.fetch_weights(), &["broke off", "503"]);
        let mut left = hub.partials().remove(0);
        if let Some(owner) = owner {
            let renamed = left.with_file_name(format!("{}.{owner}", blob.file_name().unwrap().display()));
            fs::rename(&left, &renamed).unwrap();
            left = renamed;
        }
        // Python's, which it appends to.
        fs::write(blob.with_extension("incomplete"), "half").unwrap();
        hub.server().storage_ends = None;
        hub.server().requests.clear();
        hub.fetch_weights().unwrap();
        assert!(hub.holds_weights(&blob));
        assert_eq!(hub.server().count(&["GET /storage/"]), if has_ended { 1 } else { 2 });
        assert_eq!(hub.partials(), Vec::from_iter((!has_ended).then_some(left)));
        assert_eq!(fs::read(blob.with_extension("incomplete")).unwrap(), b"half");
    }
}

#[test]
fn two_downloads_with_no_lock_between_them_leave_one_good_file() {
    let (hub, blob) = Hub::with_large_weights();
    // With a file in the place of their folder, there are no locks.
    hub.folder.write("cache/.locks", "");
    hub.server().awaited = 4;
    std::thread::scope(|scope| {
        [(); 2].map(|()| scope.spawn(|| hub.fetch_weights().map(drop))).map(|thread| thread.join().unwrap().unwrap())
    });
    assert!(hub.holds_weights(&blob) && hub.partials().is_empty());
}
