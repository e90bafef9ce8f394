//! What can be seen of a run while it goes on, and what is left of one that is killed.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Stdio};

use culvert_results::{RunResult, Timing};
use tempfile::TempDir;

use super::events::endless;
use super::{assert_contains, directory_with, load_at, run, run_at};
use crate::harness::{FREE, Server, call, connect, eventually, loadgen};

/// Killed when dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn start(directory: &TempDir, flags: &str) -> Running {
    let line = format!("load -timeout 60s -log-errors=false {flags}");
    let mut command = loadgen(&Vec::from_iter(line.split(' ')));
    command.current_dir(directory).stderr(Stdio::piped());
    Running(command.spawn().unwrap())
}

fn metrics_address(log: &mut impl Iterator<Item = std::io::Result<String>>) -> SocketAddr {
    let line = log.find_map(|line| Some(line.ok()?.split_once(" on tcp ")?.1.to_owned()));
    line.unwrap().trim_end_matches(['"', '}']).parse().unwrap()
}

#[test]
fn streams_that_are_open_have_their_first_byte_and_event_everywhere() {
    let (directory, url) = (directory_with(&[]), endless().url());
    let flags = format!(
        "-sse -qps 0 -c 2 -t 60s -progress 200ms -json k.json -prometheus-addr {FREE} \
         -abort-on-fail -abort-delay 100ms -threshold ttft.p99<60s,valid {url}"
    );
    let mut running = start(&directory, &flags);
    let mut log = BufReader::new(running.0.stderr.take().unwrap()).lines();
    let address = metrics_address(&mut log);
    let is_timed = |line: &str| {
        line.split_once("ttft p99 ")
            .is_some_and(|it| it.1.starts_with(char::is_numeric))
    };
    assert!(log.any(|line| is_timed(&line.unwrap())));
    eventually(|| {
        let metrics = call(connect(address), "GET /metrics", &[], b"");
        ["ttfb", "ttft"].iter().all(|name| {
            metrics.text().contains(&format!(
                "loadgen_{name}_seconds_count{{endpoint=\"\"}} 2\n"
            ))
        })
    });
    eventually(|| {
        RunResult::read(directory.path().join("k.json")).is_ok_and(|saved| {
            let counts =
                [Timing::FirstByte, Timing::FirstEvent].map(|it| Some(saved.times.get(it)?.count));
            saved.calls() == 0 && counts == [Some(2); 2]
        })
    });
}

#[test]
fn a_late_first_event_stops_a_run_of_endless_streams() {
    let flags = "-sse -qps 0 -c 2 -t 60s -abort-on-fail -abort-delay 100ms -threshold ttft.p99<1us";
    let (result, _) = load_at(
        &directory_with(&[]),
        &format!("{flags} {}", endless().url()),
        3,
    );
    assert_eq!(result["Unfinished"], "It was ended by -abort-on-fail.");
}

#[test]
fn metrics_show_each_endpoint_and_what_holds_the_run_back() {
    let server = Server::start(&[]);
    let directory = directory_with(&[(
        "mix",
        "# @name a \"b\"\n/?delay=50ms\n/?delay=50ms&status=503&token=hunter2",
    )]);
    let flags = format!(
        "-qps 200 -c 1 -t 60s -prometheus-addr {FREE} -targets mix {}",
        server.url("/")
    );
    let mut running = start(&directory, &flags);
    let mut log = BufReader::new(running.0.stderr.take().unwrap()).lines();
    let address = metrics_address(&mut log);
    let mut text = String::new();
    eventually(|| {
        text = call(connect(address), "GET /metrics", &[], b"")
            .text()
            .to_owned();
        text.contains("loadgen_valid 0") && text.contains("http-503")
    });
    let value = |series: &str| {
        let found = text.lines().find_map(|line| line.strip_prefix(series));
        found
            .unwrap_or_else(|| panic!("{series} in {text}"))
            .trim()
            .parse::<u64>()
            .unwrap()
    };
    let calls = value(r#"loadgen_calls_total{endpoint="a \"b\"",outcome="ok"}"#);
    assert!(calls > 0 && !text.contains("hunter2"));
    assert_eq!(
        value(r#"loadgen_service_seconds_bucket{endpoint="a \"b\"",le="0.025"}"#),
        0
    );
    assert_eq!(
        value(r#"loadgen_schedule_seconds_bucket{endpoint="a \"b\"",le="+Inf"}"#),
        calls
    );
    assert!(value("loadgen_lateness_seconds_count{}") > calls);
    assert_eq!(value("loadgen_requested_rate"), 200);
}

#[test]
fn progress_lines_come_even_when_quiet() {
    let server = Server::start(&[]);
    let (_, log) = run(
        &format!(
            "load -quiet -timeout 60s -qps 50 -t 1s -progress 300ms {}",
            server.url("/")
        ),
        0,
    );
    let lines = Vec::from_iter(log.lines().filter(|line| line.starts_with("Progress: ")));
    assert!(
        !lines.is_empty()
            && lines
                .iter()
                .all(|it| it.contains(" of 1 s, ") && !it.contains("qps")),
        "{log}"
    );
}

#[test]
fn a_broken_threshold_stops_the_run_and_a_sound_one_does_not() {
    let (server, directory) = (Server::start(&[]), directory_with(&[]));
    let flags = "-qps 20 -abort-on-fail -abort-delay 100ms -threshold";
    for (rule, query) in [("p50<10ms", "delay=20ms"), ("p50<60s", "status=503")] {
        let url = server.url(&format!("/?{query}"));
        let (result, log) = load_at(
            &directory,
            &format!("-t 60s -allow-initial-errors {flags} {rule} {url}"),
            3,
        );
        assert_eq!(result["Unfinished"], "It was ended by -abort-on-fail.");
        assert_contains(&log, &format!("the threshold {rule} is broken"));
    }
    load_at(
        &directory,
        &format!("-t 1s {flags} service.p50<60s,qps>0 {}", server.url("/")),
        0,
    );
    assert_contains(
        &run("load -abort-on-fail -threshold qps>1 127.0.0.1:1", 2).1,
        "upper limit",
    );
}

#[test]
fn a_killed_run_leaves_its_figures_which_no_gate_passes() {
    let (server, directory) = (Server::start(&[]), directory_with(&[("run.json", "old")]));
    let (path, url) = (directory.path(), server.url("/"));
    let runs = [
        start(
            &directory,
            &format!("-qps-steps 20,30 -t 2s -arrivals even -a {url}"),
        ),
        start(
            &directory,
            &format!("-qps 20 -t 60s -threshold p99<60s -json run.json {url}"),
        ),
        start(
            &directory,
            &format!("-qps 20 -t 60s -labels killed -a {url}"),
        ),
    ];
    let names = || {
        Vec::from_iter(
            fs::read_dir(path)
                .unwrap()
                .map(|it| it.unwrap().file_name().into_string().unwrap()),
        )
    };
    eventually(|| {
        RunResult::read(path.join("run.json")).is_ok()
            && names().iter().any(|it| it.ends_with("killed.json.partial"))
    });
    let [mut whole, killed @ ..] = runs;
    drop(killed);
    assert!(whole.0.wait().unwrap().success());
    assert_eq!(
        names().iter().filter(|it| it.ends_with(".partial")).count(),
        1,
        "{:?}",
        names()
    );

    let saved = RunResult::read(path.join("run.json")).unwrap();
    assert!(saved.elapsed().as_secs() >= 3 && !saved.thresholds[0].passed);
    assert_eq!(
        saved
            .timeline
            .intervals
            .iter()
            .map(|it| it.calls)
            .sum::<u64>(),
        saved.calls()
    );
    assert_contains(
        &run_at(path, "compare -max-regression 10% run.json run.json", 3).0,
        "was killed",
    );
}
