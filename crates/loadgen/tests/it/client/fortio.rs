//! Text and JSON beside those that Fortio wrote for the same commands.

use std::fs;

use serde_json::Value;

use super::mock::closed_port;
use super::{assert_contains, every_server, load, run};
use crate::harness::{Server, fortio_result};

/// The top-level keys, in the order of the text.
fn keys(json: &str) -> Vec<&str> {
    let keys = json.lines().filter_map(|line| line.strip_prefix("  \""));
    keys.filter_map(|rest| rest.split('"').next()).collect()
}

/// A report's lines with `N` for each number, without log lines and those that timing decides.
fn layout(text: &str) -> Vec<String> {
    const SKIPPED: [&str; 14] = [
        "{",
        ">",
        "# range",
        "Sleep",
        "Aggregated Sleep",
        "WARNING",
        "# target 50%",
        "Milliseconds",
        "  ",
        "Verdict",
        "Dropped",
        "Failures",
        "Fortio ",
        "Successfully",
    ];
    let number = |word: &str| match word.contains(|c: char| c.is_ascii_digit()) {
        true => "N".to_owned(),
        false => word.to_owned(),
    };
    let lines = text
        .lines()
        .filter(|line| !SKIPPED.iter().any(|start| line.starts_with(start)));
    lines
        .map(|line| line.split(' ').map(number).collect::<Vec<_>>().join(" "))
        .collect()
}

#[test]
fn counted_runs_match_fortios_key_for_key_and_line_for_line() {
    let (server, (_socket, closed)) = (every_server(), closed_port());
    let (http, grpc) = (server.url("/echo"), server.address("grpc"));
    let (tcp, udp) = (server.address("tcp-echo"), server.address("udp-echo"));
    // Fortio's timed runs are repeated with two calls a worker, which no delay can cut short.
    for (name, same_count, flags) in [
        (
            "http-exactly",
            true,
            format!("-qps 40 -c 4 -n 11 -payload hello -p 50,99.99 -quiet {http}"),
        ),
        (
            "http-refused",
            true,
            format!("-qps 0 -c 1 -n 3 http://{closed}/"),
        ),
        (
            "grpc-health-down",
            true,
            format!("-grpc -healthservice ping_down -qps 0 -c 1 -n 4 {grpc}"),
        ),
        ("udp", true, format!("-qps 20 -c 2 -n 10 udp://{udp}")),
        (
            "http-fixed",
            false,
            format!("-qps 50 -c 2 -t 80ms -r 0.0001 {http}?size=100"),
        ),
        (
            "h2c",
            false,
            format!("-h2 -qps 20 -c 2 -t 200ms {http}?size=100"),
        ),
        (
            "grpc-ping",
            false,
            format!("-grpc -ping -qps 40 -c 2 -s 2 -t 200ms -payload-size 64 {grpc}"),
        ),
        ("tcp", false, format!("-qps 20 -c 2 -t 200ms tcp://{tcp}")),
    ] {
        let (json, text) = run(
            &format!("load -labels golden -json - -timeout 60s -udp-timeout 60s {flags}"),
            0,
        );
        let golden = fortio_result(name);
        let mut their_text = fs::read_to_string(golden.with_extension("txt")).unwrap();
        if flags.contains("-quiet") {
            let lines = their_text.split_inclusive('\n');
            their_text = lines
                .filter(|line| !line.starts_with("# Socket and IP") && !line.starts_with('['))
                .collect();
        }
        let their_json = fs::read_to_string(golden).unwrap();
        assert_eq!(layout(&text), layout(&their_text), "{name}");
        let their_keys = keys(&their_json);
        assert_eq!(keys(&json)[..their_keys.len()], their_keys, "{name}");

        let [ours, theirs] =
            [&json, &their_json].map(|json| serde_json::from_str::<Value>(json).unwrap());
        let of_this_run = [
            "StartTime",
            "ActualQPS",
            "ActualDuration",
            "Version",
            "ID",
            "URL",
            "Destination",
            "IPCountMap",
            "Metadata",
            "HTTPReqTimeOut",
        ];
        let of_this_count = [
            "RequestedDuration",
            "RetCodes",
            "BytesSent",
            "BytesReceived",
        ];
        for key in their_keys {
            let (ours, theirs) = (&ours[key], &theirs[key]);
            if theirs.get("StdDev").is_some() {
                let fields =
                    |value: &Value| Vec::from_iter(value.as_object().unwrap().keys().cloned());
                assert_eq!(fields(ours), fields(theirs), "{name}: {key}");
                assert!(
                    !same_count || ours["Count"] == theirs["Count"],
                    "{name}: {key}"
                );
            } else if !of_this_run.contains(&key) && (same_count || !of_this_count.contains(&key)) {
                assert_eq!(ours, theirs, "{name}: {key}");
            }
        }
    }
}

#[test]
fn a_failed_warm_up_aborts_without_a_result() {
    let server = Server::start(&[]);
    let url = server.url("/echo?status=503");
    let (json, text) = run(&format!("load -c 1 -t 1s -timeout 60s -json - {url}"), 1);
    assert_eq!(json, "");
    let last = text.lines().last().unwrap();
    assert!(
        last.starts_with(&format!("Aborting because of error 503 for {url} (")),
        "{last}"
    );

    let result = load(&format!(
        "-allow-initial-errors -qps 20 -c 1 -t 100ms {url}"
    ));
    assert_eq!(result["RetCodes"]["503"], 2);
    assert_eq!(result["SocketCount"], 1);
}

#[test]
fn istios_benchmark_gets_the_file_that_it_reads() {
    let server = Server::start(&[]);
    let labels = "0a1b2c3d_qps_1000_c_16_1024_v2-stats_both";
    let (_, text) = super::run_at(
        server.directory(),
        &format!(
            "load -H=A:b -jitter=True -uniform=True -nocatchup=False -keepalive=True \
             -connection-reuse=10:10 -c 16 -qps 320 -t 100ms -a -r 0.000001 -httpbufferkb=128 \
             -labels {labels} -timeout 60s {}",
            server.url("/echo?size=1024")
        ),
        0,
    );
    assert!(!text.contains("\"warn\""), "{text}");
    let files = Vec::from_iter(fs::read_dir(server.directory()).unwrap().flatten());
    let [file] = &files[..] else {
        panic!("{files:?}")
    };
    let json = fs::read_to_string(file.path()).unwrap();
    assert_contains(&json, "\"Percentile\": 50,\n");
    let result: Value = serde_json::from_str(&json).unwrap();
    assert_eq!(
        file.file_name().to_str(),
        Some(&*format!("{}.json", result["ID"].as_str().unwrap()))
    );
    assert_eq!(result["Labels"], labels);
    assert_eq!(result["RequestedQPS"], "320");
    assert_eq!(result["Sizes"]["Count"], 32);
    assert_eq!(result["RetCodes"]["200"], 32);
}

#[test]
fn curl_and_grpcping_print_where_fortio_does() {
    let server = every_server();
    let (body, head) = run(
        &format!("curl -timeout 60s -payload hi {}", server.url("/")),
        0,
    );
    assert_eq!(body, "hi");
    assert!(head.starts_with("HTTP/1.1 200 OK\r\n"), "{head}");
    let (whole, _) = run(
        &format!("load -curl -timeout 60s {}", server.url("/?status=503")),
        1,
    );
    assert!(whole.starts_with("HTTP/1.1 503"), "{whole}");
    run(
        &format!("curl -timeout 60s {}", server.url("/?status=201")),
        1,
    );
    let silent = run(
        &format!("curl -timeout 60s -h2 -payload hi {}", server.url("/")),
        0,
    );
    assert_eq!(silent, ("hi".into(), String::new()));

    let grpc = server.address("grpc");
    let theirs = fs::read_to_string(fortio_result("grpcping").with_extension("out")).unwrap();
    let (ours, _) = run(&format!("grpcping -n 2 {grpc}"), 0);
    assert_eq!(layout(&ours), layout(&theirs));
    assert_contains(&ours, "RTT histogram usec : count 6 ");
    assert_contains(
        &run(&format!("grpcping -health {grpc}"), 0).0,
        "Health SERVING : 1",
    );
    run(
        &format!("grpcping -health -healthservice ping_down {grpc}"),
        1,
    );
    run(&format!("grpcping -health -healthservice nobody {grpc}"), 1);
}
