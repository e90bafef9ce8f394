//! `report`, `merge`, `compare` and `export`, on results with known contents.

mod gate;
mod inputs;

use std::fs;
use std::path::Path;
use std::time::Duration;

use base64::Engine;
use culvert_results::{
    Details, Figure, Histogram, HistogramData, HttpDetails, Limit, RunResult, Scale,
    TimelineRecorder, Timing, Unit, Verdict,
};
use hdrhistogram::serialization::Deserializer;
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use serde_json::json;
use tempfile::TempDir;

use crate::harness::{fortio_result, run_in};

const MILLI: u64 = 1_000_000;

fn exported(values: impl Iterator<Item = u64>) -> HistogramData {
    let mut histogram = Histogram::new();
    values.for_each(|value| histogram.record(value));
    histogram.export(Unit::Seconds, Scale::DURATIONS, &[50.0, 99.0])
}

/// Saves a ten-second run that began `start` seconds into a minute. Its calls took `millis`, a
/// millisecond more from the schedule, and the first `errors` of them failed.
fn save(path: &Path, start: u32, millis: &[u64], errors: usize) {
    let service = || millis.iter().map(|millis| millis * MILLI);
    let mut timeline = TimelineRecorder::new(Duration::from_secs(1));
    for (index, time) in service().enumerate() {
        timeline.record(
            index as u64 * 10_000 * MILLI / millis.len() as u64,
            time,
            Some(time + MILLI),
            index < errors,
        );
    }
    let ret_codes = [
        ("200".to_owned(), (millis.len() - errors) as u64),
        ("503".to_owned(), errors as u64),
    ]
    .into();
    let result = RunResult {
        run_type: "HTTP".into(),
        labels: "=cmd|<script>".into(),
        start_time: serde_json::from_value(json!(format!("2026-01-01T00:00:{start:02}Z"))).unwrap(),
        requested_qps: (millis.len() / 10).to_string(),
        actual_qps: millis.len() as f64 / 10.0,
        actual_duration: 10_000 * MILLI,
        num_threads: 2,
        duration_histogram: exported(service()),
        errors_duration_histogram: exported(service().take(errors)),
        schedule_histogram: Some(exported(service().map(|time| time + MILLI))),
        details: Details::Http(Box::new(HttpDetails {
            ret_codes,
            url: "http://me:hunter2@host/".into(),
            ..Default::default()
        })),
        format_version: Some(1),
        dropped: Some(0),
        timeline: timeline.finish(Duration::from_secs(10)),
        ..Default::default()
    };
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, result.to_json()).unwrap();
}

/// A directory with `fast.json`, `slow.json`, and Fortio's `fortio.json`.
fn results() -> TempDir {
    let directory = TempDir::new().unwrap();
    save(&directory.path().join("fast.json"), 0, &[1; 900], 0);
    save(&directory.path().join("slow.json"), 0, &[500; 100], 7);
    fs::copy(
        fortio_result("http-errors"),
        directory.path().join("fortio.json"),
    )
    .unwrap();
    directory
}

fn merged(directory: &TempDir, files: &[&str]) -> RunResult {
    RunResult::from_json(
        run_in(directory.path(), &[&["merge"], files].concat(), 0)
            .0
            .as_bytes(),
    )
    .unwrap()
}

#[test]
fn merging_gives_what_one_generator_would_have_recorded() {
    let all = merged(&results(), &["fast.json", "slow.json"]);
    let expected = exported([MILLI; 900].into_iter().chain([500 * MILLI; 100]));
    assert_eq!(
        all.duration_histogram.histogram().unwrap().hdr(),
        expected.histogram().unwrap().hdr()
    );
    assert_eq!(all.duration_histogram.percentiles, expected.percentiles);
    assert_eq!(
        (
            all.calls(),
            all.errors(),
            all.errors_duration_histogram.count
        ),
        (1000, 7, 7)
    );
    assert_eq!(
        (&*all.requested_qps, all.actual_qps, all.num_threads),
        ("100", 100.0, 4)
    );
    assert_eq!(all.schedule_histogram.unwrap().max, 0.501);
    assert_eq!(
        all.timeline
            .intervals
            .iter()
            .map(|interval| interval.calls)
            .collect::<Vec<_>>(),
        [100; 10]
    );
}

#[test]
fn no_other_fault_hides_a_generator_at_its_limit() {
    let directory = results();
    for (file, limit) in [
        ("fast.json", Limit::Target),
        ("slow.json", Limit::Generator),
    ] {
        let path = directory.path().join(file);
        let mut result = RunResult::read(&path).unwrap();
        result.verdict = Some(Verdict {
            valid: false,
            limit: Some(limit),
            explanation: format!("{file} fell behind."),
            connections_needed: None,
        });
        fs::write(path, result.to_json()).unwrap();
    }
    for files in [["fast.json", "slow.json"], ["slow.json", "fast.json"]] {
        let verdict = merged(&directory, &files).verdict.unwrap();
        assert_eq!(verdict.limit, Some(Limit::Generator));
        assert!(verdict.explanation.contains("slow.json fell behind."));
    }
}

#[test]
fn a_merge_of_several_endpoints_has_a_row_for_each() {
    let directory = results();
    let path = directory.path();
    save(&path.join("cart.json"), 1, &[20; 50], 2);
    let cart = fs::read_to_string(path.join("cart.json")).unwrap();
    fs::write(path.join("cart.json"), cart.replace("@host/", "@host/cart")).unwrap();
    let (_, log) = run_in(
        path,
        &["merge", "-json=two.json", "fast.json", "cart.json"],
        0,
    );
    assert!(log.contains("2 different endpoints"), "{log}");

    let all = merged(&directory, &["two.json", "slow.json"]);
    assert_eq!([all.target(), &all.labels], ["2 endpoints"; 2]);
    let rows = all.endpoints.iter().map(|row| {
        let p99 = row
            .times
            .get(Timing::Call(Figure::Service))
            .unwrap()
            .percentile(99.0)
            .unwrap()
            * 1e3;
        (&*row.name, row.calls, row.errors, p99.round())
    });
    assert_eq!(
        Vec::from_iter(rows),
        [
            ("GET http://host/ (HTTP/1.1)", 1000, 7, 500.0),
            ("GET http://host/cart (HTTP/1.1)", 50, 2, 20.0)
        ]
    );
    let (page, _) = run_in(path, &["report", "-html=-", "two.json"], 0);
    assert!(page.contains("<title>2 endpoints") && page.contains("GET http://host/cart"));
    assert!(
        merged(&directory, &["fast.json", "slow.json"])
            .endpoints
            .is_empty()
    );
}

#[test]
fn merging_gives_any_percentile() {
    let all = merged(&results(), &["-p", "90,90.1", "fast.json", "slow.json"]);
    let millis = all
        .duration_histogram
        .percentiles
        .iter()
        .map(|p| (p.value * 1e3).round());
    assert_eq!(Vec::from_iter(millis), [1.0, 500.0]);
}

#[test]
fn runs_that_follow_each_other_do_not_add_their_rates() {
    let directory = results();
    save(&directory.path().join("later.json"), 45, &[1; 900], 0);
    let all = merged(&directory, &["later.json", "fast.json"]);
    assert_eq!(
        (&*all.requested_qps, all.actual_qps, all.num_threads),
        ("90", 90.0, 2)
    );
    assert_eq!(
        (all.elapsed().as_secs(), all.timeline.intervals.len()),
        (20, 20)
    );
}

#[test]
fn no_run_is_counted_twice_through_an_earlier_merge() {
    let directory = results();
    let path = directory.path();
    save(&path.join("later.json"), 45, &[1; 900], 0);
    let mut full = merged(&directory, &["later.json"]);
    full.parts = (0..10_000).map(|number| number.to_string()).collect();
    fs::write(path.join("full.json"), full.to_json()).unwrap();
    for (files, code, text) in [
        ("-json ab.json fast.json slow.json", 0, "1,000 calls"),
        ("-json bc.json slow.json later.json", 0, "1,000 calls"),
        ("-json abc.json ab.json later.json", 0, "1,900 calls"),
        ("ab.json slow.json", 1, "would count twice"),
        ("slow.json ab.json", 1, "would count twice"),
        ("ab.json bc.json", 1, "would count twice"),
        ("abc.json slow.json", 1, "would count twice"),
        ("full.json fast.json", 1, "beyond 10,000 runs"),
    ] {
        let words = Vec::from_iter(["merge"].into_iter().chain(files.split(' ')));
        let (_, log) = run_in(path, &words, code);
        assert!(log.contains(text), "{files}: {log}");
    }
}

#[test]
fn what_cannot_be_used_is_named_and_nothing_is_overwritten() {
    let directory = results();
    fs::write(directory.path().join("cut.json"), "{\"RunType\": ").unwrap();
    let before = fs::read(directory.path().join("slow.json")).unwrap();
    for (line, code, named) in [
        (
            "merge fast.json fortio.json",
            1,
            "fortio.json: it has only Fortio's",
        ),
        (
            "merge fast.json ./fast.json",
            1,
            "./fast.json: it is the same run",
        ),
        (
            "merge fast.json slow.json -json ./slow.json",
            2,
            "also an input",
        ),
        (
            "report -html slow.json fast.json cut.json",
            1,
            "cut.json: not a result",
        ),
        (
            "report -html absent/report.html fast.json",
            2,
            "absent/report.html",
        ),
        ("compare fast.json absent.json", 1, "absent.json"),
        (
            "compare -max-regression p99=5 fast.json slow.json",
            2,
            "p99=5",
        ),
        (
            "export -hdr-log out fortio.json",
            1,
            "fortio.json: no timeline",
        ),
        (
            "export -hdr-log out fast.json slow.json",
            1,
            "takes one result",
        ),
    ] {
        let (_, error) = run_in(directory.path(), &line.split(' ').collect::<Vec<_>>(), code);
        assert!(error.contains(named), "{line}: {error}");
    }
    assert_eq!(
        fs::read(directory.path().join("slow.json")).unwrap(),
        before
    );
}

#[test]
fn an_output_whose_name_was_forgotten_does_not_replace_a_result() {
    let directory = results();
    let path = directory.path();
    let run = |line: &str, code| run_in(path, &Vec::from_iter(line.split(' ')), code).1;
    for _ in 0..2 {
        run("merge -json all.json -html all.html fast.json slow.json", 0);
    }
    fs::write(path.join("newer.json"), r#"{"FormatVersion": 2}"#).unwrap();
    for (command, file) in [
        ("report -html", "fast.json"),
        ("export -csv", "fortio.json"),
        ("export -hdr-log", "newer.json"),
        ("compare slow.json -html", "fast.json"),
        ("merge -json", "fast.json"),
        ("merge -csv", "all.json"),
    ] {
        let before = fs::read(path.join(file)).unwrap();
        let error = run(&format!("{command} {file} slow.json"), 2);
        assert!(error.contains("would overwrite the result"), "{error}");
        assert_eq!(fs::read(path.join(file)).unwrap(), before);
    }
}

#[test]
fn compare_fails_only_beyond_a_limit() {
    let directory = results();
    save(&directory.path().join("slower.json"), 0, &[2; 900], 0);
    save(&directory.path().join("failing.json"), 0, &[1; 900], 9);
    save(&directory.path().join("empty.json"), 0, &[], 0);
    let fast = fs::read_to_string(directory.path().join("fast.json")).unwrap();
    let dropping = fast.replace("\"Dropped\": 0", "\"Dropped\": 100");
    fs::write(directory.path().join("dropping.json"), dropping).unwrap();
    for (index, millis) in [1, 1, 50].into_iter().enumerate() {
        save(
            &directory.path().join(format!("repeats/{index}.json")),
            0,
            &[millis; 900],
            0,
        );
    }
    for (limits, candidate, code, text) in [
        (
            "10%",
            "slower.json",
            3,
            "slower.json: p99 from schedule went from 2.00 ms to 3.00 ms (+50.0%)",
        ),
        ("p99=50%", "slower.json", 0, "3.00 ms (+50.0%)"),
        (
            "service.p99=50%",
            "slower.json",
            3,
            "p99 service time went from 1.00 ms to 2.00 ms",
        ),
        ("p95=900us", "slower.json", 3, "p95 from schedule went"),
        ("p99=10%", "failing.json", 3, "errors went from 0% to 1%"),
        ("p99=10%", "dropping.json", 3, "dropped went from 0% to 10%"),
        ("dropped=10%", "dropping.json", 0, "+10 points"),
        ("errors=1%", "failing.json", 0, "+1 points"),
        (
            "qps=50%,errors=100%",
            "slow.json",
            3,
            "rate went from 90.0/s to 10.0/s",
        ),
        ("p99=10%", "empty.json", 3, "no calls"),
        ("10%", "repeats", 0, "repeats (median of 3)"),
        ("p50=1%,errors=100%", "fortio.json", 0, "p50 service time"),
    ] {
        let (table, _) = run_in(
            directory.path(),
            &[
                "compare",
                "-allow-different=rate,target,workers,pacing",
                "-max-regression",
                limits,
                "fast.json",
                candidate,
            ],
            code,
        );
        assert!(table.contains(text), "{limits} {candidate}:\n{table}");
    }
    let (table, _) = run_in(directory.path(), &["compare", "fast.json", "slow.json"], 0);
    assert!(
        table.contains("Caution: slow.json differs in its rate: 10 calls/s"),
        "{table}"
    );
}

#[test]
fn repeated_limits_add_up() {
    let directory = results();
    save(&directory.path().join("failing.json"), 0, &[2; 900], 9);
    for (first, second, code) in [
        ("p99=10%", "errors=5%", 3),
        ("errors=5%", "p99=10%", 3),
        ("errors=5%", "p99=60%", 0),
        ("p99=60%", "errors=5%", 0),
    ] {
        let line = format!(
            "compare -max-regression {first} -max-regression {second} fast.json failing.json"
        );
        run_in(directory.path(), &Vec::from_iter(line.split(' ')), code);
    }
}

#[test]
fn a_gate_that_would_not_be_checked_is_refused() {
    let directory = results();
    for (line, advice) in [
        ("merge -threshold valid fast.json", "run of `load`"),
        (
            "compare -threshold valid fast.json slow.json",
            "run of `load`",
        ),
        ("export -csv - -threshold valid fast.json", "run of `load`"),
        ("report -html - -threshold valid fast.json", "run of `load`"),
        ("curl -threshold valid", "run of `load`"),
        ("load -curl -threshold valid", "run of `load`"),
        ("grpcping -threshold valid", "run of `load`"),
        ("merge -max-regression 1% fast.json", "by `compare`"),
        (
            "report -html - -max-regression 1% fast.json",
            "by `compare`",
        ),
        ("load -max-regression 1%", "by `compare`"),
    ] {
        let (_, error) = run_in(directory.path(), &Vec::from_iter(line.split(' ')), 2);
        assert!(error.contains(advice), "{line}: {error}");
    }
}

#[test]
fn csv_has_a_row_for_each_run_and_no_formula() {
    let (csv, _) = run_in(
        results().path(),
        &["export", "-csv", "-", "slow.json", "fortio.json"],
        0,
    );
    let rows: Vec<Vec<&str>> = csv.lines().map(|line| line.split(',').collect()).collect();
    let slow = |column| rows[1][rows[0].iter().position(|name| *name == column).unwrap()];
    assert_eq!(
        ["labels", "target"].map(slow),
        ["\"'=cmd|<script>\"", "\"http://host/\""]
    );
    assert_eq!(
        [
            "calls",
            "errors",
            "service_p99_ms",
            "schedule_p99_ms",
            "lateness_p99_ms"
        ]
        .map(slow),
        ["100", "7", "500", "501", ""]
    );
    assert_eq!((rows.len(), rows[1].len()), (3, rows[0].len()));

    let (timeline, _) = run_in(
        results().path(),
        &["export", "-timeline-csv", "-", "slow.json"],
        0,
    );
    assert!(
        timeline
            .lines()
            .nth(1)
            .unwrap()
            .starts_with("\"\",0,1,10,7,0,500"),
        "{timeline}"
    );
}

#[test]
fn the_secrets_in_fortios_files_are_not_passed_on() {
    let directory = results();
    let path = directory.path().join("fortio.json");
    let mut file: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    file["URL"] = json!("http://me:hunter2@shop/cart?token=hunter2&n=1");
    file["Labels"] = json!("me:hunter2@shop/cart?token=hunter2&n=1 , pod");
    file["ID"] = json!("2026-01-01-000000_me_hunter2_shop_cart_token_hunter2_n_1_pod");
    fs::write(&path, file.to_string()).unwrap();
    for flag in ["-csv", "-html"] {
        let (text, _) = run_in(directory.path(), &["export", flag, "-", "fortio.json"], 0);
        assert!(text.contains("shop/cart?token=REDACTED"), "{text}");
        assert!(!text.contains("hunter2"), "{text}");
    }
}

#[test]
fn an_interval_log_holds_every_call_once() {
    for (flag, millis) in [("-hdr-log", 501), ("-service-hdr-log", 500)] {
        let (log, _) = run_in(results().path(), &["export", flag, "-", "slow.json"], 0);
        let mut total = hdrhistogram::Histogram::<u64>::new(3).unwrap();
        for entry in IntervalLogIterator::new(log.as_bytes()) {
            if let LogEntry::Interval(interval) = entry.unwrap() {
                let bytes = base64::engine::general_purpose::STANDARD
                    .decode(interval.encoded_histogram())
                    .unwrap();
                total
                    .add(
                        Deserializer::new()
                            .deserialize::<u64, _>(&mut &bytes[..])
                            .unwrap(),
                    )
                    .unwrap();
            }
        }
        assert_eq!((total.len(), total.count_at(millis * MILLI)), (100, 100));
    }
}

#[test]
fn every_result_has_a_report_without_markup_or_passwords_from_the_file() {
    let directory = results();
    save(&directory.path().join("empty.json"), 0, &[], 0);
    let golden = fortio_result("tcp").with_file_name("");
    let files = golden
        .read_dir()
        .unwrap()
        .chain(directory.path().read_dir().unwrap())
        .map(|entry| entry.unwrap().path());
    for path in files
        .filter(|path| path.extension().unwrap() == "json")
        .chain([directory.path().to_owned()])
    {
        let (page, _) = run_in(
            directory.path(),
            &["report", "-html", "-", path.to_str().unwrap()],
            0,
        );
        assert!(page.contains("by percentile"), "{path:?}");
        assert!(
            !["<script", "hunter2", "NaN", "inf%"]
                .iter()
                .any(|text| page.contains(text)),
            "{path:?}"
        );
    }
}
