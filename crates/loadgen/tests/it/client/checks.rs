//! `-expect-status`, `-expect-body` and `-expect-json`.

use culvert_results::RunResult;
use serde_json::json;

use super::mock::Mock;
use super::{assert_contains, calls, run};
use crate::harness::Server;

#[test]
fn a_miss_is_a_failed_call_with_its_own_cause() {
    let server = Server::start(&[]);
    let body = r#"-payload {"id":7,"errors":["no"]}"#;
    for (flags, query, causes) in [
        ("-expect-status 200,404", "status=404", json!({})),
        ("-expect-status 4xx", "status=200", json!({"http-200": 2})),
        ("-expect-body no", "", json!({})),
        (
            "-expect-body no -expect-body yes",
            "",
            json!({"expect-body": 2}),
        ),
        ("-expect-body yes", "status=503", json!({"http-503": 2})),
        ("-expect-json $.id==7 -h2", "", json!({})),
        (
            "-expect-json $.id==7 -H Accept-Encoding:br,gzip",
            "gzip=true",
            json!({}),
        ),
        ("-expect-json !$.errors", "", json!({"expect-json": 2})),
    ] {
        let result = calls(2, &format!("{body} {flags} {}?{query}", server.url("/")));
        assert_eq!(result["ErrorCauses"], causes, "{flags}");
        // The tools must not go by the status.
        let saved = RunResult::from_json(result.to_string().as_bytes()).unwrap();
        assert_eq!(
            saved.errors(),
            if causes == json!({}) { 0 } else { 2 },
            "{flags}"
        );
    }
}

#[test]
fn a_miss_fails_the_gate_and_keeps_its_connection() {
    let server = Server::start(&[]);
    let line = "load -qps 0 -c 1 -t 100ms -timeout 60s -expect-body x -threshold p99<60s";
    let (_, report) = run(&format!("{line} {}", server.url("/")), 3);
    assert_contains(&report, "no call succeeded");
    assert_contains(&report, "Sockets used: 1 ");
}

#[test]
fn a_check_that_cannot_apply_is_refused() {
    for (flags, code) in [
        ("-expect-status 20 http://127.0.0.1:1/", 2),
        ("-expect-json id http://127.0.0.1:1/", 2),
        ("-expect-body= http://127.0.0.1:1/", 1),
        ("-expect-status 200 -grpc 127.0.0.1:1", 2),
        ("-expect-body x tcp://127.0.0.1:1", 2),
    ] {
        assert_contains(&run(&format!("load {flags}"), code).1, "expect-");
    }
}

#[test]
fn the_first_byte_is_timed_apart_from_the_rest() {
    let mock = Mock::start(|peer| {
        while peer.receive().is_some() {
            std::thread::sleep(std::time::Duration::from_millis(20));
            peer.send("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\no");
            std::thread::sleep(std::time::Duration::from_millis(300));
            peer.send("k");
        }
    });
    let result = calls(3, &format!("-expect-body ok {}", mock.url()));
    let first = result["Times"]["ttfb"]["Min"].as_f64().unwrap();
    let whole = result["DurationHistogram"]["Min"].as_f64().unwrap();
    assert!(
        first >= 0.02 && whole >= 0.32 && first < whole - 0.05,
        "{first} {whole}"
    );
    assert_eq!(result["ErrorCauses"], json!({}));
}
