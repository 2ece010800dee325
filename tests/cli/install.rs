//! What an installed `ftc` offers: its version, completions and colours, and the release archive.

use std::process::Command;

use crate::support::{Folder, Output, repository};

fn run(command: &mut Command) -> Output {
    Output::of(command.output().unwrap())
}

#[test]
fn the_version_is_the_packages() {
    assert_eq!(Folder::empty().ftc(&["--version"]).succeeded().stdout, format!("ftc {}\n", env!("CARGO_PKG_VERSION")));
}

#[test]
fn shells_complete_commands_and_flags() {
    let folder = Folder::empty();
    for shell in ["zsh", "fish", "bash"] {
        let script = folder.ftc(&["completions", shell]).succeeded().stdout;
        assert!(script.contains("stop-after"), "{shell}");
        folder.write("script", script);
    }
    let ask =
        "source ./script; COMP_WORDS=(ftc explain --ht); COMP_CWORD=2; _ftc ftc --ht explain; echo ${COMPREPLY[@]}";
    assert_eq!(run(folder.command("bash").args(["-c", ask])).succeeded().stdout, "--html\n");
    let unknown = folder.ftc(&["completions", "tcsh"]);
    assert!(unknown.status == 2 && unknown.stderr.contains("zsh"), "{}", unknown.stderr);
}

#[test]
fn no_color_turns_a_terminals_colours_off_even_where_they_are_forced() {
    let folder = Folder::empty();
    let coloured = |arguments: &[&str], variables: &[(&str, &str)]| {
        let mut command = folder.command("python3");
        command.args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])", env!("CARGO_BIN_EXE_ftc")]).args(arguments);
        command.env("TERM", "xterm").env_remove("NO_COLOR").env_remove("CLICOLOR").envs(variables.iter().copied());
        let shown = run(&mut command).succeeded().stdout;
        assert!(shown.contains("help"), "{shown}");
        shown.contains('\x1b')
    };
    for arguments in [&["explain", "missing.plan"][..], &["--help"], &["--no-such-flag"]] {
        assert!(coloured(arguments, &[]), "{arguments:?}");
        assert!(!coloured(arguments, &[("NO_COLOR", "1")]), "{arguments:?}");
        assert!(!coloured(arguments, &[("NO_COLOR", "1"), ("CLICOLOR_FORCE", "1")]), "{arguments:?}");
    }
}

fn package(folder: &Folder, binary: &str) -> Output {
    run(folder.command(repository().join("scripts/package")).args(["--binary", binary, "--output", "dist folder"]))
}

#[test]
fn the_release_archive_trains_away_from_the_checkout() {
    let (home, job) = (Folder::empty(), Folder::with_job(4));
    let archive = package(&home, env!("CARGO_BIN_EXE_ftc")).succeeded().stdout.trim_end().to_owned();
    let mut check = home.command("sha256sum");
    run(check.args(["--check", &format!("{archive}.sha256")]).current_dir(home.path("dist folder"))).succeeded();
    run(home.command("tar").args(["-xzf", &archive])).succeeded();

    let unpacked = home.path(archive.rsplit('/').next().unwrap().strip_suffix(".tar.gz").unwrap());
    for file in ["LICENSE-MIT", "LICENSE-APACHE", "README.md", "docs/spec.md", "completions/_ftc"] {
        assert!(unpacked.join(file).metadata().unwrap().len() > 0, "{file}");
    }
    let ftc = |arguments: &[&str]| {
        run(job.command(unpacked.join("bin/ftc")).env_clear().env("HOME", home.path("")).args(arguments)).succeeded()
    };
    ftc(&["run", &job.write_spec("job", &["quantize: Nf4()"])]);
    assert!(job.path("job/adapter/adapter_model.safetensors").exists());
    let example = unpacked.join("examples/llama3-8b-qlora.ron");
    ftc(&["compile", example.to_str().unwrap(), "--no-data", "--device", "H100", "-o", "example.plan"]);
}

#[test]
fn another_program_is_not_packaged() {
    let folder = Folder::empty();
    assert!(package(&folder, "/bin/true").refusal().contains("is not an ftc"));
    assert!(!folder.path("dist folder").exists());
}
