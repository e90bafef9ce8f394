//! Outputs are written whole or not at all, and a result that cannot be saved is not lost.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use culvert_results::RunResult;
use tempfile::TempDir;

use super::mock::{Mock, OK, closed_port};
use super::{assert_contains, run_at};

/// Runs `script`, in which `load` makes 20 calls. Returns stdout and stderr.
#[track_caller]
fn shell(directory: &Path, script: &str, code: i32) -> (String, String) {
    let mock = Mock::answering(OK);
    let load = r#"load() { "$LOADGEN" load -qps 0 -c 1 -n 20 -timeout 60s "$@" "$URL"; }"#;
    let output = Command::new("sh")
        .args(["-c", &format!("{load}; {script}")])
        .env("LOADGEN", env!("CARGO_BIN_EXE_loadgen"))
        .env("URL", mock.url())
        .env("TMPDIR", directory)
        .current_dir(directory)
        .output()
        .unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert_eq!(output.status.code(), Some(code), "{script}: {stderr}");
    (stdout, stderr)
}

fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap().flatten();
    let mut names = Vec::from_iter(entries.map(|it| it.file_name().into_string().unwrap()));
    names.sort();
    names
}

#[test]
fn a_failed_save_keeps_the_earlier_file_and_prints_the_result() {
    let directory = TempDir::new().unwrap();
    let path = directory.path();
    fs::write(path.join("old"), "kept").unwrap();
    for flags in ["-json old", "-html old", "-json new -hdr-log old", "-a"] {
        let (json, text) = shell(path, &format!("ulimit -f 0; load {flags}"), 2);
        assert_eq!(RunResult::from_json(json.as_bytes()).unwrap().calls(), 20);
        assert_contains(&text, "The result is on standard output");
        assert_eq!(text.contains("old is unchanged"), flags != "-a", "{text}");
        assert_eq!(names(path), ["old"]);
        assert_eq!(fs::read_to_string(path.join("old")).unwrap(), "kept");
    }
}

#[test]
fn a_result_that_does_not_fit_its_place_is_saved_in_another() {
    let directory = TempDir::new().unwrap();
    let (_, text) = shell(directory.path(), "load -json /dev/full", 2);
    let [name] = &names(directory.path())[..] else {
        panic!("{text}")
    };
    let path = directory.path().join(name);
    assert_contains(&text, &format!("was saved in {}", path.display()));
    assert_eq!(RunResult::read(path).unwrap().calls(), 20);
}

#[test]
fn links_and_permissions_survive_a_save() {
    let directory = TempDir::new().unwrap();
    let path = directory.path();
    fs::write(path.join("old"), "earlier").unwrap();
    fs::set_permissions(path.join("old"), Permissions::from_mode(0o604)).unwrap();
    symlink("old", path.join("link")).unwrap();
    symlink("new", path.join("dangling")).unwrap();
    let reader = fs::File::open(path.join("old")).unwrap();
    shell(path, "umask 027; load -json link -html dangling", 0);

    assert_eq!(names(path), ["dangling", "link", "new", "old"]);
    assert_eq!(RunResult::read(path.join("old")).unwrap().calls(), 20);
    assert!(path.join("link").is_symlink() && path.join("dangling").is_symlink());
    let mode = |name| fs::metadata(path.join(name)).unwrap().mode() & 0o777;
    assert_eq!((mode("old"), mode("new")), (0o604, 0o640));
    // Whoever was reading the earlier file is not handed a part of the new one.
    assert_eq!(std::io::read_to_string(reader).unwrap(), "earlier");
}

#[test]
fn pipes_and_descriptors_are_written_to_and_not_replaced() {
    let directory = TempDir::new().unwrap();
    for script in [
        "echo first; load -json /dev/stdout; echo last",
        "{ echo first; load -json /dev/stdout; echo last; } >out; cat out",
        "echo first >out; { load -json /dev/fd/3; echo last >&3; } 3>>out; cat out",
        "echo first; { load -json /dev/fd/3 3>&1 >/dev/null; } | cat; echo last",
    ] {
        let (text, _) = shell(directory.path(), script, 0);
        let json = text.strip_prefix("first\n");
        let json = json.and_then(|it| it.strip_suffix("last\n")).expect(script);
        assert_eq!(RunResult::from_json(json.as_bytes()).unwrap().calls(), 20);
    }
}

#[test]
fn an_aborted_run_leaves_no_file_and_disowns_an_earlier_one() {
    let (directory, (_socket, closed)) = (TempDir::new().unwrap(), closed_port());
    let path = directory.path();
    fs::write(path.join("old"), "kept").unwrap();
    let line = format!("load -json old -html new -access-log-file log {closed}");
    assert_contains(&run_at(path, &line, 1).1, "old is unchanged");
    assert_eq!(names(path), ["old"]);
}

#[test]
fn an_incomplete_access_log_fails_the_run_and_spares_its_result() {
    let directory = TempDir::new().unwrap();
    let script = "load -json - -access-log-file /dev/full";
    let (json, text) = shell(directory.path(), script, 2);
    assert_contains(&text, "-access-log-file could not be written");
    assert_eq!(RunResult::from_json(json.as_bytes()).unwrap().calls(), 20);
}
