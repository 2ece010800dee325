//! The tutorial and the guides, as they are written.

use std::fs;

use crate::gguf::llama_cpp;
use crate::support::{Folder, Output, copy_tree, repository};

/// The contents of a page's blocks of code in one language.
fn blocks(page: &str, language: &str) -> Vec<String> {
    let text = fs::read_to_string(repository().join("docs").join(page)).unwrap();
    text.split("```").skip(1).step_by(2).filter_map(|block| block.strip_prefix(language)).map(str::to_owned).collect()
}

/// With `ftc` and llama.cpp on the path, and with the user's own hub and its cache.
fn shell(folder: &Folder, line: &str) -> String {
    let own = std::path::Path::new(env!("CARGO_BIN_EXE_ftc")).parent().unwrap();
    let path = format!("{}:{}:{}", own.display(), llama_cpp().display(), std::env::var("PATH").unwrap());
    let mut command = std::process::Command::new("bash");
    command.args(["-c", line]).current_dir(folder.path("")).env("PATH", path).env("FTC_CACHE", folder.path(".cache"));
    Output::of(command.stdin(std::process::Stdio::null()).output().unwrap()).succeeded().stdout
}

#[test]
fn the_tutorial_ends_with_a_model_that_answers_in_llama_cpp_and_stops() {
    let folder = Folder::empty();
    fs::copy(repository().join("examples/data/captain.csv"), folder.path("captain.csv")).unwrap();
    folder.write("captain.ron", &blocks("tutorial.md", "ron")[0]);
    let commands = blocks("tutorial.md", "sh").concat();
    let shown = Vec::from_iter(commands.lines().filter(|line| !line.is_empty()).map(|line| shell(&folder, line)));
    let [.., own, _, served] = &shown[..] else { panic!("{commands}") };
    assert!(own.starts_with("Ahoy!"), "{own}");
    assert!(served.contains("Ahoy!") && served.contains("Fair winds!\n\n[ Prompt:"), "{served}");
}

#[test]
fn the_guides_specs_read_and_their_jobs_fit() {
    let folder = Folder::empty();
    copy_tree(&repository().join("examples"), &folder.path("examples"));
    let specs = blocks("guides.md", "ron");
    assert!(specs.iter().all(|spec| ftc::Spec::parse(spec, "").is_ok()));
    folder.write("job.ron", specs[0].replace("meta-llama/Meta-Llama-3-8B-Instruct", "examples/models/llama-3-8b"));
    let commands = blocks("guides.md", "sh").concat();
    let compiled =
        Vec::from_iter(commands.lines().filter(|line| line.contains("--no-data")).map(|it| shell(&folder, it)));
    assert_eq!(compiled.len(), 3);
}
