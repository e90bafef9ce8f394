//! `compare -max-regression` passes only runs that are whole, valid and comparable.

use std::fs;
use std::iter::repeat_n;

use culvert_results::{RunResult, Search, Step, Verdict};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{MILLI, exported, results, save};
use crate::harness::{Server, eventually, fortio_result, loadgen, run_in};

#[track_caller]
fn gate(directory: &TempDir, line: &str, code: i32, expected: &str) {
    let words = ["compare", "-max-regression"]
        .into_iter()
        .chain(line.split(' '));
    let (table, _) = run_in(directory.path(), &Vec::from_iter(words), code);
    assert!(table.contains(expected), "{line}:\n{table}");
}

/// Saves `from` as `new.json`, with the keys of `changes` in place of its own.
fn alter(directory: &TempDir, from: &str, changes: Value) {
    let mut file: Value =
        serde_json::from_slice(&fs::read(directory.path().join(from)).unwrap()).unwrap();
    file.as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    fs::write(directory.path().join("new.json"), file.to_string()).unwrap();
}

/// Saves a run with these rates and latencies, whose totals are those of `fast.json`. A search held
/// the rates up to `highest`.
fn save_steps(directory: &TempDir, name: &str, steps: &[(f64, u64)], highest: Option<f64>) {
    let mut result = RunResult::read(directory.path().join("fast.json")).unwrap();
    for &(rate, millis) in steps {
        let latency = exported(repeat_n(millis * MILLI, 100));
        let verdict: Verdict =
            serde_json::from_value(json!({"Valid": true, "Explanation": ""})).unwrap();
        result.steps.push(Step {
            rate,
            achieved: rate,
            calls: 100,
            errors: 0,
            dropped: 0,
            service: latency.clone(),
            schedule: latency,
            verdict,
            times: Default::default(),
            streams: None,
            endpoints: Vec::new(),
            passed: highest.is_none_or(|highest| rate <= highest),
        });
    }
    result.search = highest.map(|highest| Search {
        highest_rate: Some(highest).filter(|&rate| rate > 0.0),
        lowest_failed_rate: Some(200.0),
    });
    fs::write(directory.path().join(name), result.to_json()).unwrap();
}

#[test]
fn searches_are_compared_on_their_highest_rate_and_at_equal_rates() {
    let directory = results();
    let search = |name, steps: &[_], highest| save_steps(&directory, name, steps, Some(highest));
    search(
        "old.json",
        &[(50.0, 10), (100.0, 10), (200.0, 900), (182.0, 400)],
        182.0,
    );
    search("new.json", &[(50.0, 10), (100.0, 900), (94.0, 300)], 94.0);
    gate(
        &directory,
        "p99=25% old.json new.json",
        3,
        "highest rate went from 182/s to 94.0/s",
    );
    gate(
        &directory,
        "p99=25%,qps=50% old.json new.json",
        0,
        "p99 from schedule at 50/s",
    );
    gate(
        &directory,
        "p95=25%,qps=50% old.json new.json",
        3,
        "given in -p",
    );

    search(
        "new.json",
        &[(50.0, 10), (100.0, 20), (182.0, 900), (175.0, 300)],
        175.0,
    );
    gate(
        &directory,
        "p99=25% old.json new.json",
        3,
        "at 100/s went from 10.0 ms to 20.0 ms",
    );
    gate(&directory, "p99=100% old.json new.json", 0, "175/s (-3.8%)");
    search("new.json", &[(50.0, 900)], 0.0);
    gate(
        &directory,
        "p99=25% old.json new.json",
        3,
        "its search held no rate",
    );
    search("new.json", &[(190.0, 1)], 190.0);
    gate(
        &directory,
        "p99=25% old.json new.json",
        3,
        "no rate that every run held",
    );
    gate(
        &directory,
        "p99=25% old.json fast.json",
        3,
        "differs in its rate",
    );
}

#[test]
fn steps_are_compared_one_by_one() {
    let directory = results();
    save_steps(&directory, "old.json", &[(10.0, 1), (170.0, 50)], None);
    gate(
        &directory,
        "10% old.json old.json",
        0,
        "p50 from schedule at 170/s",
    );
    save_steps(&directory, "new.json", &[(10.0, 5), (170.0, 50)], None);
    gate(
        &directory,
        "10% old.json new.json",
        3,
        "p99 from schedule at 10/s went from 1.00 ms to 5.00 ms",
    );
    save_steps(&directory, "new.json", &[(10.0, 1), (80.0, 1)], None);
    gate(
        &directory,
        "10% old.json new.json",
        3,
        "steps of 10, 80 calls/s",
    );
}

#[test]
fn another_load_passes_only_by_name() {
    let directory = results();
    for (setting, changes) in [
        ("target", json!({"URL": "http://host/health"})),
        ("target", json!({"Resolve": "192.0.2.1"})),
        ("method", json!({"MethodOverride": "HEAD"})),
        ("protocol", json!({"H2": true})),
        (
            "payload",
            json!({"Payload": "aGk=", "MethodOverride": "GET"}),
        ),
        ("rate", json!({"RequestedQPS": "9"})),
        ("workers", json!({"NumThreads": 64})),
        ("pacing", json!({"Arrivals": "poisson"})),
    ] {
        alter(&directory, "fast.json", changes);
        let text = format!("new.json differs in its {setting}");
        gate(
            &directory,
            "10% fast.json new.json",
            3,
            &format!("Not comparable: {text}"),
        );
        let line = format!("10% -allow-different {setting} fast.json new.json");
        gate(&directory, &line, 0, &format!("Caution: {text}"));
    }
    alter(
        &directory,
        "fast.json",
        json!({"URL": "host", "MethodOverride": "GET", "Labels": "b"}),
    );
    gate(&directory, "10% fast.json new.json", 0, "same");
}

#[test]
fn a_run_that_is_not_whole_and_valid_passes_on_neither_side() {
    let directory = results();
    fs::copy(
        fortio_result("http-fixed"),
        directory.path().join("fixed.json"),
    )
    .unwrap();
    gate(&directory, "10% fixed.json fixed.json", 0, "same");
    for (from, changes, text) in [
        (
            "fast.json",
            json!({"Verdict": {"Valid": false, "Explanation": "Late."}}),
            "not valid. Late.",
        ),
        (
            "fixed.json",
            json!({"RequestedDuration": "1m0s"}),
            "unfinished run. It lasted",
        ),
        (
            "fixed.json",
            json!({"RequestedDuration": "exactly 99 calls, interrupted after 9"}),
            "unfinished",
        ),
        (
            "fixed.json",
            json!({"ActualQPS": 2}),
            "not valid. It made 2.0 of",
        ),
    ] {
        alter(&directory, from, changes);
        gate(&directory, &format!("p99=10% {from} new.json"), 3, text);
        gate(&directory, &format!("p99=10% new.json {from}"), 3, text);
        run_in(directory.path(), &["compare", from, "new.json"], 0);
    }
}

#[test]
fn a_killed_run_does_not_pass_even_against_itself() {
    let (server, directory) = (Server::start(&[]), results());
    let mut load = loadgen(&[
        "load",
        "-c=1",
        "-qps=50",
        "-t=60s",
        "-json=killed.json",
        &server.url("/"),
    ]);
    load.current_dir(&directory)
        .stderr(std::process::Stdio::null());
    let mut load = load.spawn().unwrap();
    eventually(|| server.echoes() > 3);
    rustix::process::kill_process(
        rustix::process::Pid::from_child(&load),
        rustix::process::Signal::TERM,
    )
    .unwrap();
    load.wait().unwrap();
    gate(
        &directory,
        "p99=10% killed.json killed.json",
        3,
        "unfinished run",
    );
}

#[test]
fn fast_failures_do_not_hide_slower_successes() {
    let directory = results();
    for (name, success) in [("old.json", 100), ("new.json", 200)] {
        let millis = Vec::from_iter(repeat_n(1, 810).chain(repeat_n(success, 90)));
        save(&directory.path().join(name), 0, &millis, 810);
    }
    gate(&directory, "p50=10% old.json old.json", 0, "of successes");
    let expected = "of successes went from 100 ms to 200 ms";
    gate(&directory, "p50=10% old.json new.json", 3, expected);
    gate(
        &directory,
        "p50=10%,errors=100% fast.json new.json",
        3,
        "of successes went from 1.00 ms",
    );
    save(&directory.path().join("new.json"), 0, &[1; 900], 900);
    gate(
        &directory,
        "p50=10%,errors=100% fast.json new.json",
        3,
        "too many calls failed",
    );
}

#[test]
fn the_successes_of_a_fortio_run_come_from_its_buckets() {
    let directory = results();
    let histogram = |buckets: &[(f64, u64)]| {
        let data = buckets
            .iter()
            .map(|(end, count)| json!({"Start": end, "End": end, "Percent": 100, "Count": count}));
        let count: u64 = buckets.iter().map(|bucket| bucket.1).sum();
        json!({"Count": count, "Min": 0, "Max": 1, "Sum": 1, "Avg": 1, "StdDev": 0, "Data": Vec::from_iter(data)})
    };
    let changes = json!({
        "DurationHistogram": histogram(&[(0.001, 90), (0.3, 10)]),
        "ErrorsDurationHistogram": histogram(&[(0.0009, 90)]),
        "RetCodes": {"200": 10, "503": 90},
    });
    alter(&directory, "fortio.json", changes);
    gate(
        &directory,
        "p50=10%,errors=100% fortio.json new.json",
        3,
        "to 300 ms",
    );
}

#[test]
fn the_remainder_of_a_fortio_runs_count_does_not_make_it_invalid() {
    let directory = results();
    for (calls, workers, asked, reached, code) in [
        (10, 4, "8", 5.0, 0),
        (10, 4, "8", 4.0, 3),
        (1000, 16, "100", 89.0, 0),
        (190, 64, "100", 4.6, 3),
    ] {
        let bucket = json!({"Start": 1, "End": 1, "Percent": 100, "Count": calls});
        let changes = json!({
            "DurationHistogram": {"Count": calls, "Min": 1, "Max": 1, "Sum": calls, "Avg": 1, "StdDev": 0, "Data": [bucket]},
            "RetCodes": {"200": calls},
            "RequestedDuration": format!("exactly {calls} calls"),
            "Exactly": calls,
            "NumThreads": workers,
            "RequestedQPS": asked,
            "ActualQPS": reached,
        });
        alter(&directory, "fortio.json", changes);
        let expected = if code == 0 { "p50" } else { "not valid" };
        gate(&directory, "p50=10% new.json new.json", code, expected);
    }
}

#[test]
fn repeated_runs_tell_a_regression_from_noise() {
    let directory = TempDir::new().unwrap();
    let path = directory.path();
    for (side, millis) in [
        ("base", [100, 104, 96, 102]),
        ("same", [101, 99, 103, 97]),
        ("noisy", [90, 100, 105, 140]),
        ("worse", [100, 120, 125, 140]),
        ("slow|<b>", [130, 135, 128, 140]),
    ] {
        fs::create_dir(path.join(side)).unwrap();
        for (run, millis) in millis.into_iter().enumerate() {
            save(
                &path.join(format!("{side}/{run}.json")),
                0,
                &[millis; 100],
                0,
            );
        }
    }
    for (line, code, expected) in [
        ("base same", 0, "The intervals have 95% confidence"),
        ("base same -too-close fail", 0, "(-1.0%, -6.7% to +7.3%)"),
        (
            "base/0.json base/0.json -too-close fail",
            3,
            "needs an interval",
        ),
        ("base noisy", 0, "Too close to call: noisy: p99"),
        ("base noisy -too-close fail", 3, "too close to call) !"),
        ("base worse", 3, "Too close to call: worse: p99"),
        ("base worse -too-close pass", 0, "too close to call)"),
        (
            "base slow|<b> -too-close pass",
            3,
            "Regression: slow|<b>: p99",
        ),
        (
            "base/0.json worse/1.json",
            3,
            "cannot tell a change from noise",
        ),
    ] {
        gate(&directory, &format!("p99=10% {line}"), code, expected);
    }
    let (table, _) = run_in(path, &["compare", "base", "same"], 0);
    assert!(table.contains("+7.3%, too close to call)"), "{table}");

    gate(
        &directory,
        "p99=10% -markdown c.md -junit c.xml base noisy slow|<b>",
        3,
        "",
    );
    let [markdown, junit] =
        ["c.md", "c.xml"].map(|name| fs::read_to_string(path.join(name)).unwrap());
    assert!(
        markdown.starts_with("### Load tests compared: regression\n"),
        "{markdown}"
    );
    assert!(
        markdown.contains(r"| slow\|\<b\> (median of 4) |") && markdown.contains("| **13"),
        "{markdown}"
    );
    assert!(
        junit.contains(r#"failures="1" errors="0" skipped="1""#) && !junit.contains("<b>"),
        "{junit}"
    );
    run_in(path, &["compare", "-junit", "c.xml", "base", "same"], 2);
}

#[test]
fn one_run_with_an_endpoint_down_fails_whatever_the_median() {
    let directory = results();
    for (side, errors) in [
        ("base", [0, 0, 0]),
        ("down", [0, 100, 0]),
        ("few", [0, 1, 0]),
    ] {
        let side = directory.path().join(side);
        fs::create_dir(&side).unwrap();
        for (run, errors) in errors.into_iter().enumerate() {
            let path = side.join(format!("{run}.json"));
            save(&path, 0, &[1; 1000], errors as _);
            let mut result = RunResult::read(&path).unwrap();
            result.endpoints.push(culvert_results::Endpoint {
                name: "rare".into(),
                calls: 100,
                errors,
                ..Default::default()
            });
            fs::write(path, result.to_json()).unwrap();
        }
    }
    let named = "errors=50%,errors{name:rare}=1%";
    let expected = "Regression: down: errors for rare went from 0% to 100% in the worst run";
    gate(&directory, &format!("{named} base down"), 3, expected);
    gate(
        &directory,
        &format!("{named} -too-close pass base down"),
        3,
        expected,
    );
    gate(&directory, "p99=10% base down", 3, "in the worst run");
    gate(&directory, &format!("{named} base few"), 0, "same");
}
