//! `load`, `curl` and `grpcping`, run against loadgen's own server and against scripted ones.

mod checks;
mod command_line;
mod events;
mod extensions;
mod failures;
mod fortio;
mod grpc_streams;
mod handshakes;
mod http;
mod mix;
mod mock;
mod protocols;
mod proxies;
mod resends;
mod saves;
mod secure;
mod stops;
mod unused_flags;
mod verdicts;
mod watching;
mod websocket;

use std::path::Path;

use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{FREE, Server, run_in};

/// Runs `line`, split at spaces, in `directory`. Returns stdout and stderr.
#[track_caller]
fn run_at(directory: &Path, line: &str, code: i32) -> (String, String) {
    run_in(directory, &line.split(' ').collect::<Vec<_>>(), code)
}

#[track_caller]
fn run(line: &str, code: i32) -> (String, String) {
    run_at(TempDir::new().unwrap().path(), line, code)
}

/// The result of a run that ends with status 0. The timeout allows for a loaded machine.
#[track_caller]
fn load(flags: &str) -> Value {
    let (json, _) = run(
        &format!("load -json - -timeout 60s -udp-timeout 60s {flags}"),
        0,
    );
    serde_json::from_str(&json).unwrap()
}

/// The result of `count` calls back to back, by one worker and with no warm-up.
#[track_caller]
fn calls(count: u32, flags: &str) -> Value {
    load(&format!("-qps 0 -c 1 -n {count} {flags}"))
}

/// A directory that holds `files`.
fn directory_with(files: &[(&str, &str)]) -> TempDir {
    let directory = TempDir::new().unwrap();
    for (name, content) in files {
        std::fs::write(directory.path().join(name), content).unwrap();
    }
    directory
}

/// The result and the report of a run in `directory` that ends with status `code`.
#[track_caller]
fn load_at(directory: &TempDir, flags: &str, code: i32) -> (Value, String) {
    let (json, report) = run_at(
        directory.path(),
        &format!("load -json - -timeout 60s {flags}"),
        code,
    );
    (serde_json::from_str(&json).unwrap(), report)
}

fn every_server() -> Server {
    Server::start(&["-grpc-port", FREE, "-tcp-port", FREE, "-udp-port", FREE])
}

#[track_caller]
fn assert_contains(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "no {wanted:?} in:\n{text}");
}
