//! What Fortio lacks. Delays come from the mocks, and only their lower bounds are asserted.

use std::fs;
use std::process::Stdio;

use culvert_results::RunResult;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::mock::{Mock, OK, closed_port};
use super::{assert_contains, calls, every_server, load, run, run_at};
use crate::harness::{eventually, loadgen};

fn typed(result: &Value) -> RunResult {
    RunResult::from_json(result.to_string().as_bytes()).unwrap()
}

#[test]
fn a_stall_shows_in_the_latency_from_the_schedule() {
    let mock = Mock::delaying(|number| if number == 10 { 1000 } else { 0 });
    let result = typed(&load(&format!("-qps 500 -c 1 -n 600 {}", mock.url())));
    let schedule = result.schedule_histogram.as_ref().unwrap();
    assert!(schedule.percentile(99.0).unwrap() > 0.9);
    assert!(result.duration_histogram.percentile(90.0) < schedule.percentile(50.0));
    assert!(!result.verdict.unwrap().valid);
    let intervals = result.timeline.intervals.iter();
    assert_eq!(intervals.map(|interval| interval.calls).sum::<u64>(), 600);
}

#[test]
fn a_run_waits_for_its_start_and_makes_no_unrecorded_call() {
    let server = every_server();
    let time = jiff::Timestamp::now() + std::time::Duration::from_secs(1);
    let flags = format!("-qps 100 -t 200ms -start-at {time} {}", server.url("/echo"));
    let result = typed(&load(&flags));
    assert!(result.start_time.timestamp >= time && result.calls() > 0);
    let counted = format!("fortio_echo_requests_total {}\n", result.calls());
    assert_contains(server.get("/debug/metrics").text(), &counted);
}

#[test]
fn calls_that_are_never_sent_are_counted() {
    let mock = Mock::delaying(|_| 30);
    for pacing in [
        "-c 1",
        "-c 1 -nocatchup",
        "-c 1 -arrivals even -max-in-flight 2",
    ] {
        let result = typed(&load(&format!("-qps 200 -t 250ms {pacing} {}", mock.url())));
        assert_eq!(result.calls() + result.dropped.unwrap(), 50, "{pacing}");
        assert!(result.dropped >= Some(25), "{pacing}");
        assert!(!result.verdict.unwrap().valid);
    }
}

#[test]
fn an_open_loop_does_not_wait_for_replies() {
    // No call is answered until all have arrived.
    let all = std::sync::Barrier::new(20);
    let mock = Mock::start(move |peer| {
        while peer.receive().is_some() {
            all.wait();
            peer.send(OK);
        }
    });
    for arrivals in ["even", "poisson"] {
        let result = load(&format!(
            "-arrivals {arrivals} -qps 400 -c 1 -n 20 {}",
            mock.url()
        ));
        assert_eq!(result["RetCodes"], json!({"200": 20}));
        assert_eq!(result["SocketCount"], 20);
        assert_eq!(result["Arrivals"], arrivals);
    }
}

#[test]
fn the_timed_warm_up_is_sent_and_not_recorded() {
    let mock = Mock::answering(OK);
    let (_, text) = run(
        &format!(
            "load -qps 20 -c 1 -warmup 100ms -n 3 -timeout 60s {}",
            mock.url()
        ),
        0,
    );
    assert_contains(&text, "All done 3 calls (plus 2 warmup)");
    assert_eq!(mock.requests().len(), 5);
}

#[test]
fn steps_run_in_turn_on_the_same_connections() {
    let mock = Mock::answering(OK);
    let result = load(&format!("-qps-steps 20:60:20 -c 1 -t 100ms {}", mock.url()));
    assert_eq!(
        (&result["SocketCount"], &result["RequestedDuration"]),
        (&json!(1), &json!("300ms"))
    );
    let result = typed(&result);
    let steps = result
        .steps
        .iter()
        .map(|step| (step.rate, step.calls + step.dropped));
    assert_eq!(Vec::from_iter(steps), [(20.0, 2), (40.0, 4), (60.0, 6)]);
    assert_eq!(result.calls() + result.dropped.unwrap(), 12);
}

#[test]
fn the_timeline_of_steps_includes_the_pauses_between_them() {
    let mock = Mock::answering(OK);
    let result = typed(&load(&format!(
        "-qps-steps 20:80:20 -c 1 -t 100ms {}",
        mock.url()
    )));
    let last = result.timeline.intervals.last().unwrap();
    // Each of the three pauses lasts at least 2 ms.
    assert!(last.offset + last.length >= result.actual_duration + 6_000_000);
}

#[test]
fn a_search_never_reports_a_rate_that_did_not_hold() {
    let mock = Mock::delaying(|_| 20);
    let search = "load -json - -timeout 60s -qps-search 20:2000 -c 1 -t 200ms -threshold";
    let output = loadgen(&Vec::from_iter(
        format!("{search} p99<60s {}", mock.url()).split(' '),
    ))
    .output();
    let result = RunResult::from_json(&output.unwrap().stdout).unwrap();
    let found = result.search.unwrap();
    let passed = result
        .steps
        .iter()
        .filter(|step| step.passed)
        .map(|step| step.rate);
    assert_eq!(found.highest_rate, passed.reduce(f64::max));
    assert!(found.highest_rate < Some(60.0) && found.highest_rate < found.lowest_failed_rate);

    let (_, text) = run(&format!("{search} p50<20ms {}", mock.url()), 3);
    assert_contains(&text, "Highest rate: none passed");
}

#[test]
fn thresholds_decide_the_exit_status() {
    let (mock, (_socket, closed)) = (Mock::delaying(|_| 5), closed_port());
    let (url, closed) = (mock.url(), format!("http://{closed}"));
    for (rules, target, code) in [
        ("p99<60s,errors<=0 -threshold qps>0", &url, 0),
        ("p99<60s,service.p50<5ms", &url, 3),
        ("errors<1%", &closed, 3),
        ("p99<60s", &closed, 3),
        ("valid", &closed, 3),
    ] {
        let (json, _) = run(
            &format!("load -qps 0 -c 1 -n 3 -timeout 60s -json - -threshold {rules} {target}"),
            code,
        );
        let result = RunResult::from_json(json.as_bytes()).unwrap();
        assert_eq!(result.thresholds.last().unwrap().passed, code == 0);
    }
}

#[test]
fn a_stall_that_keeps_calls_from_being_sent_fails_a_rule_on_latency() {
    let mock = Mock::delaying(|number| if number == 3 { 1000 } else { 0 });
    let flags = "-qps 100 -c 1 -t 500ms -timeout 60s -threshold p50<30s,service.p50<30s";
    let (_, text) = run(&format!("load {flags} {}", mock.url()), 3);
    assert_contains(&text, "Threshold p50<30s: FAILED");
    assert_contains(&text, "Threshold service.p50<30s: passed");
}

#[test]
fn one_bad_step_fails_a_threshold() {
    let mock = Mock::answering(OK);
    // The first step makes under 10 calls a second, and both together far more.
    let flags = "-qps-steps 4,400 -c 1 -t 500ms -p 90 -timeout 60s -threshold qps>10";
    let (json, _) = run(&format!("load -json - {flags} {}", mock.url()), 3);
    let result = RunResult::from_json(json.as_bytes()).unwrap();
    assert_eq!(
        result.thresholds[0].measured,
        Some(result.steps[0].achieved)
    );
    let saved = result.steps[0].schedule.percentiles.iter();
    assert_eq!(
        Vec::from_iter(saved.map(|p| p.percentile)),
        [90.0, 50.0, 99.0]
    );
}

#[test]
fn a_signal_ends_the_run_with_a_full_result() {
    for (signal, pacing) in [
        (Signal::INT, "-qps=0.001"),
        (Signal::TERM, "-qps=0"),
        (Signal::TERM, "-arrivals=even"),
    ] {
        let mock = Mock::answering(OK);
        let mut command = loadgen(&[
            "load",
            "-t=0",
            "-c=1",
            "-timeout=60s",
            "-json=-",
            pacing,
            &mock.url(),
        ]);
        let child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        eventually(|| mock.requests().len() >= 2);
        kill_process(Pid::from_child(&child), signal).unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(0));
        let result = RunResult::from_json(&output.stdout).unwrap();
        assert_eq!(
            (result.calls(), result.errors()),
            (mock.requests().len() as u64 - 1, 0)
        );
        assert!(
            !output.stderr.contains(&0x1b),
            "a progress bar was drawn into a pipe"
        );
    }
}

#[test]
fn no_secret_reaches_a_result_or_a_log() {
    let (server, directory) = (every_server(), TempDir::new().unwrap());
    let secrets = "-user me:hunter2 -H X-Custom:hunter2 -payload password=hunter2";
    let (http, grpc) = (server.http(), server.address("grpc"));
    for target in [
        format!("http://you:hunter2@{http}/?api_token=hunter2"),
        format!("-grpc -ping {grpc}"),
    ] {
        let (_, text) = run_at(
            directory.path(),
            &format!("load -n 1 -a -html page {secrets} {target}"),
            0,
        );
        assert!(!text.contains("hunter2"), "{text}");
    }
    let files = Vec::from_iter(fs::read_dir(&directory).unwrap().flatten());
    assert_eq!(files.len(), 3);
    for file in files {
        let content = fs::read_to_string(file.path()).unwrap();
        // As it is, and in base64 within the credentials and the payload.
        for form in ["hunter2", "bWU6aHVudGVyMg", "cGFzc3dvcmQ9aHVudGVyMg"] {
            assert!(!content.contains(form), "{form} in {file:?}");
        }
    }
}

#[test]
fn the_access_log_has_a_line_for_each_call() {
    let (mock, directory) = (Mock::answering(OK), TempDir::new().unwrap());
    let path = directory.path().join("log");
    for format in ["json", "influx"] {
        calls(
            2,
            &format!(
                "-access-log-file {} -access-log-format {format} {}",
                path.display(),
                mock.url()
            ),
        );
    }
    let log = fs::read_to_string(path).unwrap();
    let [_, second, influx, _] = Vec::from_iter(log.lines())[..] else {
        panic!("{log}")
    };
    assert!(second.starts_with(r#"{"latency":"#), "{second}");
    assert!(
        second.ends_with(r#","thread":0,"iter":1,"ok":true,"details":"200"}"#),
        "{second}"
    );
    assert!(
        influx.starts_with("latency,thread=0,ok=true value="),
        "{influx}"
    );
}
