//! Runs the package's own tests, on the module that `cargo test` has built.

use std::fs;
use std::path::Path;
use std::process::Command;

#[test]
fn the_python_tests_pass() {
    let (home, site) = (Path::new(env!("CARGO_MANIFEST_DIR")), tempfile::tempdir().unwrap());
    let installed = Command::new(home.join("../scripts/install-python")).output().unwrap();
    assert!(installed.status.success(), "{}", String::from_utf8_lossy(&installed.stderr));

    let package = site.path().join("ftc");
    fs::create_dir(&package).unwrap();
    for entry in fs::read_dir(home.join("ftc")).unwrap().map(Result::unwrap).filter(|entry| entry.path().is_file()) {
        fs::copy(entry.path(), package.join(entry.file_name())).unwrap();
    }
    let module = std::env::current_exe().unwrap().with_file_name("libftc_python.so");
    fs::copy(module, package.join("_ftc.abi3.so")).unwrap();

    let mut pytest = Command::new(String::from_utf8(installed.stdout).unwrap().trim_end());
    pytest.args(["-m", "pytest", "--quiet", "-p", "no:cacheprovider"]).arg(home.join("tests"));
    let output = pytest.current_dir(site.path()).env("PYTHONPATH", site.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
}
