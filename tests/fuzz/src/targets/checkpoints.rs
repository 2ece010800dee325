//! What a run resumes from.

use std::fs;
use std::path::Path;

use ftc_ir::Verified;
use serde_json::Value;

use super::plans::{JOBS, compile};
use super::{sealed, unsealed};
use crate::folder::copy;
use crate::{Folder, Seed};

const FORMAT: &str = "ftc-checkpoint 1";
const MANIFEST: &str = "checkpoints/step-1/manifest";

pub fn files(folder: &Folder) -> Vec<Seed> {
    let plan = Verified::new(compile(folder, JOBS[2])).unwrap();
    ftc_runtime::train(&plan, &folder.root(), &folder.run_options(1), &|_| ()).unwrap();
    fs::rename(folder.path("out"), folder.path("saved")).unwrap();

    let seed = |kind, name: &str, after_change: fn(&Path)| {
        let (plan, root, mut options) = (plan.clone(), folder.root(), folder.run_options(2));
        options.resume = true;
        folder.seed(kind, &format!("saved/{name}"), move || {
            let output = root.join("out");
            _ = fs::remove_dir_all(&output);
            copy(&root.join("saved"), &output);
            after_change(&output);
            ftc_runtime::train(&plan, &root, &options, &|_| ()).map(drop)
        })
    };
    let manifest = seed("manifest", MANIFEST, |_| ());
    let body = unsealed(&manifest.content);
    vec![
        manifest.framed(body, |body| sealed(FORMAT, body)),
        seed("shard", "checkpoints/step-1/shard-0.bin", seal_first_shard),
        seed("other", MANIFEST, |_| ()),
        seed("other", "checkpoints/reference-scores", |_| ()),
        seed("other", "metrics.jsonl", |_| ()),
    ]
}

/// Gives the manifest the checksums of what the shard now holds.
fn seal_first_shard(output: &Path) {
    let (path, shard) = (output.join(MANIFEST), fs::read(output.join(MANIFEST).with_file_name("shard-0.bin")).unwrap());
    let mut manifest: Value = serde_json::from_slice(&unsealed(&fs::read(&path).unwrap())).unwrap();
    let (bytes_each, mut rest) = (4 * manifest["states"].as_u64().unwrap(), &shard[..]);
    for piece in manifest["shards"][0].as_array_mut().unwrap() {
        let [start, end] = ["start", "end"].map(|end| piece["elements"][end].as_u64().unwrap());
        let bytes = rest.split_off(..((end - start) * bytes_each) as usize).unwrap_or_default();
        piece["blake3"] = blake3::hash(bytes).to_string().into();
    }
    fs::write(path, sealed(FORMAT, manifest.to_string().as_bytes())).unwrap();
}
