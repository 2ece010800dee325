//! A hub token reaches the hub, and nothing that ftc writes or prints.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};

use crate::support::{Folder, Output};

fn token() -> String {
    format!("hf_{}", "Zq".repeat(17))
}

/// Serves `model` as the private `owner/name`. Its refusals repeat the request, as a careless proxy might.
fn answer(mut stream: TcpStream, model: &Path) {
    let lines: Vec<_> = BufReader::new(&stream).lines().map_while(|it| it.ok().filter(|it| !it.is_empty())).collect();
    let path = lines[0].split(' ').nth(1).unwrap();
    let name = path.rsplit('/').next().unwrap();
    let allowed = path.starts_with("/owner/name/") && lines.contains(&format!("authorization: Bearer {}", token()));
    let (status, header, body) = match fs::read(model.join(name)) {
        _ if !allowed => {
            let status = if path.starts_with("/owner/broken/") { 500 } else { 401 };
            (status, format!("retry-after: 0\r\nx-error-message: {}", lines.join(" ")), lines.join("\n").into())
        }
        Ok(file) => (200, format!("etag: {}\r\nx-repo-commit: {:040}", name.replace('.', "-"), 1), file),
        Err(_) => (404, "x-error-code: EntryNotFound".to_owned(), Vec::new()),
    };
    let head =
        format!("HTTP/1.1 {status} -\r\n{header}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n", body.len());
    // A client that is refused may hang up first.
    _ = stream.write_all(&[head.as_bytes(), if lines[0].starts_with("HEAD") { &[] } else { &body }].concat());
}

fn files_below(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(path) else { return vec![path.to_owned()] };
    entries.flat_map(|entry| files_below(&entry.unwrap().path())).collect()
}

#[test]
fn a_token_is_in_no_plan_log_card_or_cache() {
    let (folder, token) = (Folder::with_job(2), token());
    let (listener, model) = (TcpListener::bind("127.0.0.1:0").unwrap(), folder.path("model"));
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| answer(stream, &model)));
    let ftc = |arguments: &[&str]| {
        let mut command = folder.ftc_command(arguments);
        command.env("HF_HUB_OFFLINE", "0").env("HF_ENDPOINT", &endpoint).env("HF_TOKEN", &token);
        let output = Output::of(command.output().unwrap());
        assert!(!output.stdout.contains(&token) && !output.stderr.contains(&token), "{arguments:?}: {}", output.stderr);
        output
    };

    // People leave tokens in comments, and other tools' configs have keys for them.
    let spec = fs::read_to_string(folder.path(&folder.write_spec("job", &[r#"model.source: "owner/name""#]))).unwrap();
    folder.write("job.ron", format!("// HF_TOKEN={token} ftc run job.ron\n{spec}"));
    let keys = format!("hub_token: {token}\nhf_use_auth_token: {token}\ntoken: {token}\nhub_model_id: a/b\n");
    folder
        .write("axolotl.yaml", format!("base_model: owner/name\nlearning_rate: 1\ndatasets: [{{path: a/b}}]\n{keys}"));
    folder.write("handbook.yaml", format!("model_name_or_path: owner/name\ndataset_name: a/b\n{keys}"));
    ftc(&["compile", "job.ron"]).succeeded();
    ftc(&["run", "job.plan", "--profile"]).succeeded();
    ftc(&["merge", "job.plan", "-o", "merged"]).succeeded();
    ftc(&["explain", "job.plan", "--html", "plan.html"]).succeeded();
    for tool in ["axolotl", "handbook"] {
        ftc(&["import", &format!("{tool}.yaml"), "-o", &format!("{tool}.ron")]);
    }
    for (id, status) in [("owner/other", "401"), ("owner/broken", "500")] {
        let spec = folder.write_spec("refused", &[&format!("model.source: {id:?}")]);
        assert!(ftc(&["compile", &spec]).refusal().contains(status));
    }

    let files = files_below(&folder.path(""));
    for name in
        ["job.plan", "job/metrics.jsonl", "job/adapter/README.md", "merged/README.md", "axolotl.ron", "handbook.ron"]
    {
        assert!(files.contains(&folder.path(name)), "{name} was not written");
    }
    let holds_it = |file: &PathBuf| String::from_utf8_lossy(&fs::read(file).unwrap()).contains(&token);
    let mut holders = Vec::from_iter(files.into_iter().filter(holds_it));
    holders.sort();
    assert_eq!(holders, ["axolotl.yaml", "handbook.yaml", "job.ron"].map(|name| folder.path(name)));
}
