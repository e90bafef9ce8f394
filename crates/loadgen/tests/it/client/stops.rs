//! Runs that a signal or `-abort-on` ends early.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};

use culvert_results::RunResult;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::mock::{Mock, OK};
use super::{assert_contains, run, run_at};
use crate::harness::{eventually, loadgen};

/// Sends SIGTERM once `calls` have arrived. Returns the exit status and stderr.
fn terminated(directory: &Path, flags: &str, calls: usize) -> (Option<i32>, String) {
    let mock = Mock::answering(OK);
    let line = format!(
        "load -c 1 -timeout 60s -json run.json {flags} {}",
        mock.url()
    );
    let mut command = loadgen(&Vec::from_iter(line.split(' ')));
    let child = command
        .current_dir(directory)
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    eventually(|| mock.requests().len() >= calls);
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    let output = child.wait_with_output().unwrap();
    (
        output.status.code(),
        String::from_utf8(output.stderr).unwrap(),
    )
}

#[test]
fn a_run_that_is_stopped_before_its_end_passes_no_threshold() {
    let directory = TempDir::new().unwrap();
    let path = directory.path();
    for (flags, place) in [
        ("-qps 50 -t 1h", "."),
        ("-qps 50 -n 100000", "."),
        ("-qps-search 50:400 -t 1h", " in the search's trial of 50 "),
        ("-qps-steps 50,5000 -t 1h", " in step 1 of 2, at 50 "),
    ] {
        let (code, text) = terminated(path, &format!("{flags} -threshold errors<=0"), 3);
        assert_eq!(code, Some(3), "{text}");
        assert_contains(&text, &format!("It was ended by a stop{place}"));
        assert_contains(&text, "errors<=0: FAILED (the run is unfinished)");
        let result = RunResult::read(path.join("run.json")).unwrap();
        assert!(result.steps.iter().all(|step| !step.passed));
        assert_eq!(result.search.and_then(|it| it.lowest_failed_rate), None);
    }
    let (page, _) = run_at(path, "report -html - run.json", 0);
    assert_contains(&page, "This run is unfinished.");
    assert_contains(&page, "Cut short");
    let (table, _) = run_at(path, "compare run.json run.json", 0);
    assert_contains(&table, "Caution: run.json holds an unfinished run");

    for flags in ["-t 1h", "-t 0 -threshold errors<=0"] {
        assert_eq!(terminated(path, &format!("-qps 50 {flags}"), 3).0, Some(0));
    }
}

/// A run whose server fails after the warm-up call and two more. Returns its result and stderr.
fn aborted(rates: &str) -> (RunResult, String) {
    let mock = Mock::start(|peer| {
        while let Some((number, _)) = peer.receive() {
            peer.send(OK.replace("200", if number < 3 { "200" } else { "503" }));
        }
    });
    let flags = "-json - -c 1 -t 500ms -timeout 60s -abort-on 503 -threshold errors<=100%";
    let (json, text) = run(&format!("load {flags} {rates} {}", mock.url()), 3);
    (RunResult::from_json(json.as_bytes()).unwrap(), text)
}

#[test]
fn abort_on_fails_its_step_and_every_threshold() {
    // A busy machine can fail a search's first trial, which ends the search before the abort.
    let searched = (0..30)
        .map(|_| aborted("-qps-search 4:64"))
        .find(|(result, _)| result.steps[0].passed)
        .expect("a first trial that passes");
    let search = searched.0.search.as_ref().unwrap();
    assert_eq!(search.lowest_failed_rate, Some(8.0));

    for (result, text) in [searched, aborted("-qps-steps 4,8,16")] {
        assert_contains(&text, "It was ended by -abort-on");
        let last = result.steps.last().unwrap();
        assert_eq!((last.rate, last.errors, last.passed), (8.0, 1, false));
    }
    assert_contains(&aborted("-qps 20 -t 0").1, "It was ended by -abort-on");
}

#[test]
fn a_stop_before_the_run_leaves_an_earlier_result_alone() {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("run.json");
    fs::write(&path, "kept").unwrap();
    for (flags, calls) in [
        ("-warmup 1h", 3),
        ("-warmup 100ms -start-at 2999-01-01T00:00:00Z", 1),
    ] {
        let (code, text) = terminated(directory.path(), &format!("-qps 20 {flags}"), calls);
        assert_eq!(code, Some(1), "{text}");
        assert_contains(&text, "Aborting because of a stop before the run began");
    }
    let mock = Mock::answering(OK);
    let line = format!(
        "load -json run.json -warmup 1h -abort-on 200 {}",
        mock.url()
    );
    assert_contains(
        &run_at(directory.path(), &line, 1).1,
        "-abort-on before the run began",
    );
    assert_eq!(fs::read_to_string(path).unwrap(), "kept");
}

#[test]
fn a_stop_before_the_first_call_is_a_stop_before_the_run() {
    let (directory, mock) = (TempDir::new().unwrap(), Mock::answering(OK));
    let flags = "load -json run.json -arrivals poisson -qps 1e-12 -n 1";
    let mut command = loadgen(&Vec::from_iter(flags.split(' ')));
    command.arg(mock.url()).current_dir(&directory);
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    assert!(lines.any(|line| line.starts_with("Starting at")));
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(
        lines.last().unwrap(),
        "Aborting because of a stop before the run began"
    );
    assert_eq!(child.wait().unwrap().code(), Some(1));
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
}

/// Sends SIGHUP to a run whose output nobody reads any more. `env` sets what that signal does.
fn hung_up(directory: &Path, mock: &Mock, disposition: &str) -> Child {
    let mut child = Command::new("env")
        .args([disposition, env!("CARGO_BIN_EXE_loadgen")])
        .args("load -qps 50 -c 1 -t 10m -timeout 60s -json run.json".split(' '))
        .arg(mock.url())
        .current_dir(directory)
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    eventually(|| mock.requests().len() >= 3);
    drop(child.stderr.take());
    kill_process(Pid::from_child(&child), Signal::HUP).unwrap();
    child
}

#[test]
fn a_hangup_saves_the_result() {
    let (directory, mock) = (TempDir::new().unwrap(), Mock::answering(OK));
    let mut child = hung_up(directory.path(), &mock, "--default-signal=HUP");
    assert_eq!(child.wait().unwrap().code(), Some(0));
    let result = RunResult::read(directory.path().join("run.json")).unwrap();
    assert_eq!(result.calls(), mock.requests().len() as u64 - 1);
    assert!(result.unfinished.is_some());
}

#[test]
fn under_nohup_a_hangup_changes_nothing() {
    let (directory, mock) = (TempDir::new().unwrap(), Mock::answering(OK));
    let mut child = hung_up(directory.path(), &mock, "--ignore-signal=HUP");
    let so_far = mock.requests().len();
    eventually(|| mock.requests().len() >= so_far + 20);
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(0));
}
