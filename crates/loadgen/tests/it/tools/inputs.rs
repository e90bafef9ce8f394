//! What the tools can read: the files of every Fortio and of Nighthawk, and untidy folders.

use std::collections::BTreeMap;
use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::results;
use crate::harness::run_in;

/// Ten calls, as Fortio 0.3.0 wrote them, with `more` keys.
fn earliest(more: Value) -> Value {
    let mut result = json!({"ActualQPS": 10, "ActualDuration": 1_000_000_000, "Version": "0.3.0", "DurationHistogram": {
        "Count": 10, "Min": 0.002, "Max": 0.003, "Sum": 0.025, "Avg": 0.0025, "StdDev": 0.0001,
        "Data": [{"Start": 0.002, "End": 0.003, "Percent": 100, "Count": 10}], "Percentiles": null,
    }});
    result
        .as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    result
}

/// The cells of its export, once its report has been written too.
fn exported(file: &[u8]) -> BTreeMap<String, String> {
    let directory = TempDir::new().unwrap();
    fs::write(directory.path().join("run.json"), file).unwrap();
    let (csv, _) = run_in(
        directory.path(),
        &["export", "-csv=-", "-html=page", "run.json"],
        0,
    );
    assert!(
        !fs::read_to_string(directory.path().join("page"))
            .unwrap()
            .contains("1970-")
    );
    let mut rows = csv
        .lines()
        .map(|row| row.split(',').map(|cell| cell.trim_matches('"').to_owned()));
    rows.next().unwrap().zip(rows.next().unwrap()).collect()
}

#[test]
fn each_shape_that_fortio_has_had_gives_its_calls_and_errors() {
    let sizes = json!({"Count": 0, "Min": 0, "Max": 0, "Sum": 0, "Avg": 0, "StdDev": 0, "Data": null, "Percentiles": null});
    for (release, keys, expected) in [
        (
            "0.3.0",
            json!({"RetCodes": {"200": 9, "-1": 1}, "Sizes": sizes, "HeaderSizes": sizes}),
            ["HTTP", "10", "1"],
        ),
        (
            "0.3.0",
            json!({"RetCodes": {"1": 8, "2": 2}}),
            ["GRPC Health", "10", "2"],
        ),
        (
            "0.8.0",
            json!({"RetCodes": {"1": 7, "-1": 3}, "Destination": "a:1"}),
            ["GRPC Health", "10", "3"],
        ),
        (
            "0.9.0",
            json!({"RunType": "GRPC Ping", "RetCodes": {"1": 10}, "Streams": 1, "Ping": true}),
            ["GRPC Ping", "10", "0"],
        ),
        (
            "1.2.0",
            json!({"RunType": "GRPC Health", "RetCodes": {"SERVING": 6, "ERROR": 4}}),
            ["GRPC Health", "10", "4"],
        ),
        (
            "1.8.0",
            json!({"RunType": "TCP", "RetCodes": {"OK": 10}, "Payload": null}),
            ["TCP", "10", "0"],
        ),
        (
            "1.21.1",
            json!({"RunType": "HTTP", "RetCodes": {"200": 10}, "ID": 3, "Payload": null}),
            ["HTTP", "10", "0"],
        ),
        (
            "1.39.0",
            json!({"RunType": "GRPC Ping", "RetCodes": {"SERVING": 10}, "Metadata": null}),
            ["GRPC Ping", "10", "0"],
        ),
        (
            "1.57.4",
            json!({"RunType": "HTTP", "error": true, "message": "warm-up", "RetCodes": null, "Sizes": null, "Sockets": null}),
            ["HTTP", "0", "0"],
        ),
    ] {
        let row = exported(earliest(keys).to_string().as_bytes());
        assert_eq!(
            ["run_type", "calls", "errors"].map(|key| &row[key]),
            expected,
            "{release}"
        );
        assert_eq!(row["start_time"], "");
    }
}

#[test]
fn nighthawks_counts_are_strings_and_its_failures_are_not_listed() {
    let mut result = earliest(json!({
        "StartTime": "2026-03-02T09:00:00.5Z", "RequestedQPS": 10, "ActualDuration": 1.5e9,
        "URL": "http://a/", "RetCodes": {"200": "7"},
    }));
    for count in [
        "/DurationHistogram/Count",
        "/DurationHistogram/Data/0/Count",
    ] {
        *result.pointer_mut(count).unwrap() = "10".into();
    }
    let row = exported(result.to_string().as_bytes());
    let cells = ["calls", "errors", "requested_qps", "duration_s"].map(|key| &row[key]);
    assert_eq!(cells, ["10", "3", "10", "1.5"]);
}

#[test]
fn utf_16_reads_as_utf_8_does() {
    let text = fs::read_to_string(results().path().join("slow.json")).unwrap();
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        let bytes = Vec::from_iter(marked.encode_utf16().flat_map(order));
        assert_eq!(exported(&bytes), exported(text.as_bytes()));
    }
}

#[test]
fn a_bad_file_in_a_folder_is_left_out_of_a_report_but_not_of_a_gate_or_a_merge() {
    let directory = results();
    let path = directory.path();
    fs::write(path.join("empty.json"), "").unwrap();
    let (page, log) = run_in(path, &["report", "-html=-", "."], 0);
    assert!(page.contains("3 load tests") && page.contains("empty.json is not a result"));
    assert!(log.contains("empty.json: not a result"), "{log}");
    for line in [
        "merge .",
        "compare fast.json .",
        "report -html=- fast.json empty.json",
    ] {
        let (_, error) = run_in(path, &Vec::from_iter(line.split(' ')), 1);
        assert!(
            error.contains("empty.json: not a result"),
            "{line}: {error}"
        );
    }
}

#[test]
fn an_output_that_cannot_be_written_whole_leaves_the_earlier_one() {
    let directory = results();
    let page = directory.path().join("page.html");
    fs::write(&page, "earlier").unwrap();
    let mut limited = std::process::Command::new("sh");
    limited.args([
        "-c",
        r#"trap '' XFSZ; ulimit -f 1; exec "$0" report -html page.html fast.json"#,
    ]);
    let output = limited
        .arg(env!("CARGO_BIN_EXE_loadgen"))
        .current_dir(&directory)
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(2), "{output:?}");
    assert_eq!(fs::read_to_string(page).unwrap(), "earlier");
    assert_eq!(directory.path().read_dir().unwrap().count(), 4);
}

#[test]
fn a_value_of_the_wrong_type_is_named_with_its_line() {
    let directory = results();
    let path = directory.path().join("fortio.json");
    let text = fs::read_to_string(&path).unwrap();
    let line = text.lines().position(|it| it.contains("NumThreads"));
    let damaged = text.replacen(r#""NumThreads":"#, r#""NumThreads": "many", "Was":"#, 1);
    fs::write(&path, damaged).unwrap();
    let (_, error) = run_in(directory.path(), &["export", "-csv=-", "fortio.json"], 1);
    let place = format!("at line {} column", line.unwrap() + 1);
    assert!(error.contains("many") && error.contains(&place), "{error}");
}
