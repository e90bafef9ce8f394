//! `-sse`, against servers whose delays are known. A loaded machine can only lengthen a delay.

use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use super::mock::Mock;
use super::{assert_contains, calls, directory_with, load_at, run, run_at};

const HEAD: &str =
    "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n";
const ROLE: &str = "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\"}}]}\n\n";
const TOKEN: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n";
const USAGE: &str =
    "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":9,\"completion_tokens\":5}}\n\n";
const DONE: &str = "data: [DONE]\n\n";

fn chunk(text: &str) -> String {
    format!("{:x}\r\n{text}\r\n", text.len())
}

/// Answers with each text after its pause in milliseconds.
pub(super) fn serve(script: &[(u64, &'static str)]) -> Mock {
    let script = script.to_vec();
    Mock::start(move |peer| {
        peer.stream.get_ref().set_nodelay(true).unwrap();
        while peer.receive().is_some() && peer.send(HEAD) {
            for (pause, text) in &script {
                sleep(Duration::from_millis(*pause));
                peer.send(chunk(text));
            }
            peer.send(chunk(""));
        }
    })
}

pub(super) fn endless() -> Mock {
    Mock::start(|peer| {
        if peer.receive().is_some() && peer.send(HEAD) {
            while peer.send(chunk("data: tick\n\n")) {
                sleep(Duration::from_millis(20));
            }
        }
    })
}

fn seconds(result: &Value, timing: &str, key: &str) -> f64 {
    result["Times"][timing][key].as_f64().unwrap()
}

#[test]
fn a_token_stream_is_timed_from_its_first_content() {
    let mock = serve(&[
        (0, ROLE),
        (0, ": beat\n\n"),
        (200, TOKEN),
        (100, TOKEN),
        (100, TOKEN),
        (0, USAGE),
        (0, DONE),
    ]);
    let directory = directory_with(&[]);
    let flags =
        "-sse -qps 0 -c 1 -n 3 -goodput ttft:100 -html r.html -threshold ttft.p50<200ms,tokens>0";
    let (result, report) = load_at(&directory, &format!("{flags} {}", mock.url()), 3);
    assert!(seconds(&result, "ttfb", "Min") < 0.2 && seconds(&result, "ttft", "Min") >= 0.2);
    assert_eq!(
        [&result["Times"]["itl"]["Count"], &result["SocketCount"]],
        [6, 1]
    );
    // Two gaps carry the four tokens after the first.
    let ratio = seconds(&result, "itl", "Avg") / seconds(&result, "tpot", "Avg");
    assert!(
        (ratio - 2.0).abs() < 1e-3 && seconds(&result, "itl", "Max") > 0.05,
        "{ratio}"
    );
    let counts = [
        "Events",
        "OutputTokens",
        "InputTokens",
        "WithoutUsage",
        "GoodCalls",
    ];
    assert_eq!(
        counts.map(|key| &result["Streaming"][key]),
        [9, 15, 27, 0, 0]
    );
    assert_contains(&report, "ttft.p50<200ms: FAILED");
    assert_contains(&report, "tokens>0: passed");
    assert_contains(&mock.requests()[0], "Accept: text/event-stream");
    let path = directory.path();
    assert_contains(
        &std::fs::read_to_string(path.join("r.html")).unwrap(),
        "Time per token (tpot)",
    );

    std::fs::write(path.join("a.json"), result.to_string()).unwrap();
    let slower = serve(&[(900, TOKEN), (0, DONE)]);
    run_at(
        path,
        &format!(
            "load -sse -goodput ttft:100ms -qps 0 -c 1 -n 1 -json b.json {}",
            slower.url()
        ),
        0,
    );
    let (table, _) = run_at(
        path,
        "compare -max-regression ttft.p50=10% -allow-different target a.json b.json",
        3,
    );
    assert_contains(&table, "Regression: b.json: p50 first event went");
    let merged: Value = serde_json::from_str(&run_at(path, "merge a.json b.json", 0).0).unwrap();
    assert_eq!(
        counts.map(|key| &merged["Streaming"][key]),
        [10, 16, 27, 1, 0]
    );
    assert_eq!(merged["Times"]["ttft"]["Count"], 4);
}

#[test]
fn the_first_event_counts_from_the_schedule_and_can_bound_a_search() {
    let mock = serve(&[(0, "data: a\n\n"), (100, "data: b\n\n")]);
    let directory = directory_with(&[]);
    // The sixth call is due at 50 ms, and one worker is not free for it before 500 ms.
    let (result, _) = load_at(
        &directory,
        &format!("-sse -qps 100 -t 0 -c 1 -n 6 {}", mock.url()),
        0,
    );
    assert!(seconds(&result, "ttft", "Max") >= 0.44);

    let slow = serve(&[(50, "data: a\n\n")]);
    let flags = "-sse -qps-search 20:40 -t 200ms -arrivals even -threshold ttft.p99<50ms";
    let (result, _) = load_at(&directory, &format!("{flags} {}", slow.url()), 3);
    assert!(seconds(&result["Steps"][0], "ttft", "Min") >= 0.05);
}

#[test]
fn a_stream_that_is_not_whole_fails() {
    let end = "event: end\n\n";
    for (script, flags, causes) in [
        (
            &[(0, TOKEN), (0, "data: {\"error\":{\"code\":500}}\n\n")][..],
            "",
            json!({"error-event": 1}),
        ),
        (&[(0, TOKEN)], "", json!({"truncated": 1})),
        (
            &[(0, TOKEN), (0, "error: {}\n\n"), (0, DONE)],
            "",
            json!({"error-event": 1}),
        ),
        (
            &[
                (0, TOKEN),
                (0, "data: {\"error\":\"x\",\"id\":1}\n\n"),
                (0, DONE),
            ],
            "",
            json!({"error-event": 1}),
        ),
        (&[(0, ROLE), (0, DONE)], "", json!({"no-events": 1})),
        (&[(0, "{\"text\":\"whole\"}")], "", json!({"no-events": 1})),
        (&[(0, "data: a\n\n"), (0, end)], " -sse-last end", json!({})),
        (
            &[(0, end), (0, "data: a\n\n")],
            " -sse-last end",
            json!({"truncated": 1}),
        ),
        (
            &[(0, TOKEN), (60_000, DONE)],
            " -stream-idle-timeout 100ms",
            json!({"timeout": 1}),
        ),
        (
            &[(0, TOKEN), (0, DONE)],
            " -expect-body b\"",
            json!({"expect-body": 1}),
        ),
    ] {
        let result = calls(1, &format!("-sse{flags} {}", serve(script).url()));
        assert_eq!(result["ErrorCauses"], causes, "{script:?}");
    }
    let at_once = Mock::answering([HEAD, &chunk("data: a\n\n")].concat());
    let result = calls(1, &format!("-sse -stream-call-count 1 {}", at_once.url()));
    assert!(seconds(&result, "ttfb", "Min") <= seconds(&result, "ttft", "Min"));
    let busy = Mock::answering("HTTP/1.1 503 Busy\r\nContent-Length: 9\r\n\r\ndata: a\n\n");
    let result = calls(1, &format!("-sse {}", busy.url()));
    assert_eq!(
        (&result["ErrorCauses"], &result["Streaming"]["Events"]),
        (&json!({"http-503": 1}), &json!(0))
    );
}

#[test]
fn an_endless_stream_ends_at_a_count_a_duration_or_the_end_of_the_run() {
    let url = endless().url();
    let result = calls(2, &format!("-sse -stream-call-count 3 {url}"));
    assert_eq!(
        [&result["Streaming"]["Events"], &result["Streaming"]["Cut"]],
        [6, 0]
    );
    let result = calls(1, &format!("-sse -stream-call-duration 1s {url}"));
    assert!(
        result["DurationHistogram"]["Min"].as_f64() >= Some(1.0)
            && result["ErrorCauses"] == json!({})
    );

    let (_, report) = run(
        &format!("load -sse -qps 0 -c 2 -t 500ms -threshold p99<1h,itl.p99<1h {url}"),
        3,
    );
    for expected in [
        "Code 200 : 2 ",
        "2 streams were still open",
        "Threshold p99<1h: FAILED (streams were cut",
        "itl.p99<1h: passed",
    ] {
        assert_contains(&report, expected);
    }
}

#[test]
fn what_a_call_does_not_have_is_refused() {
    for (flags, code, expected) in [
        ("-threshold ttft.p99<1s", 1, "has no first event"),
        ("-threshold goodput>1", 1, "has no first event"),
        ("-goodput ttft:1s", 2, "except with -sse"),
        ("-sse -stream-interval 1s", 2, "the client streams"),
        ("-sse -expect-json $.a", 1, "not JSON"),
        ("-proto a.proto", 2, "without -call"),
    ] {
        assert_contains(
            &run(&format!("load {flags} http://127.0.0.1:1/"), code).1,
            expected,
        );
    }
}

#[test]
fn neither_a_freeze_nor_a_stray_event_nor_a_refusal_flatters_a_stream() {
    let frozen = serve(&[(0, "data: a\n\n"), (60_000, DONE)]);
    let result = calls(
        1,
        &format!("-sse -stream-call-duration 2s {}", frozen.url()),
    );
    assert!(seconds(&result, "itl", "Max") > 0.1);

    let stray = "data: {\"status\":\"queued\"}\n\n";
    let usage = "data: {\"usage\":{\"completion_tokens\":4}}\n\n";
    let mock = serve(&[
        (0, stray),
        (0, ROLE),
        (0, stray),
        (100, TOKEN),
        (0, usage),
        (0, DONE),
    ]);
    let result = calls(1, &format!("-sse {}", mock.url()));
    assert!(seconds(&result, "ttft", "Min") >= 0.1 && result["Streaming"]["OutputTokens"] == 4);

    let busy = Mock::answering("HTTP/1.1 429 Busy\r\nContent-Length: 0\r\n\r\n");
    let result = calls(1, &format!("-sse -expect-status 200,429 {}", busy.url()));
    assert_eq!(result["Streaming"]["GoodCalls"], 0);
}

#[test]
fn runs_with_other_stream_flags_are_neither_compared_nor_merged() {
    let (directory, url) = (directory_with(&[]), serve(&[(0, "data: a\n\n")]).url());
    for flags in [
        "-json a.json -goodput ttft:1s",
        "-json b.json -goodput ttft:9s",
    ] {
        run_at(
            directory.path(),
            &format!("load -sse -qps 0 -c 1 -n 1 {flags} {url}"),
            0,
        );
    }
    let (table, _) = run_at(
        directory.path(),
        "compare -max-regression goodput=99% a.json b.json",
        3,
    );
    assert_contains(&table, "differs in its checks: -goodput ttft:9s");
    assert_contains(
        &run_at(directory.path(), "merge a.json b.json", 1).1,
        "stream flags differ",
    );
}

#[test]
fn rates_leave_out_the_wait_for_the_last_streams_and_fortios_does_not() {
    let (directory, url) = (directory_with(&[]), serve(&[(0, TOKEN), (600, DONE)]).url());
    let flags = "-sse -qps 2 -t 1s -arrivals even -threshold qps>0,goodput>0";
    let (result, _) = load_at(&directory, &format!("{flags} {url}"), 0);
    let rate_over = |nanos: &Value| 2e9 / nanos.as_f64().unwrap();
    let is = |rate: &Value, expected: f64| (rate.as_f64().unwrap() - expected).abs() < 1e-9;
    let rate = rate_over(&result["Streaming"]["Duration"]);
    let fortios = rate_over(&result["ActualDuration"]);
    assert!(is(&result["ActualQPS"], fortios) && fortios < rate && rate <= 2.0);

    std::fs::write(directory.path().join("a.json"), result.to_string()).unwrap();
    let merged = run_at(directory.path(), "merge a.json", 0).0;
    let merged: Value = serde_json::from_str(&merged).unwrap();
    for figure in [
        &result["Thresholds"][0]["Measured"],
        &result["Thresholds"][1]["Measured"],
        &result["Streaming"]["TokensPerSecond"],
        &merged["Streaming"]["Goodput"],
    ] {
        assert!(is(figure, rate), "{figure} for {rate}");
    }
}
