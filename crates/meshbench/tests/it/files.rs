//! Study files on loopback: their reports, and resuming them.

use std::fs;
use std::process::Command;

use culvert_results::RunResult;

use crate::support::{Meshbench, PROGRAMS};

const STUDY: &str = "version: 1
name: mine
place: loopback
rounds: 1
duration: 100ms
variants:
  - {id: pair, label: '<b>A|B</b>', plane: culvert}
loads:
  - {id: flat, connections: [1, 2]}
  - {id: stream, kind: bulk}
measures:
  - id: requests
    loads: [flat]
    figures: [requestsPerSecond, proxyCpu, residentMemory]
    compare: [{figure: requestsPerSecond}]
    fleet: {pods: 10}
  - {id: bulk, loads: [stream], figures: [bitsPerSecond]}
";
const REPORTS: [&str; 4] = ["report.html", "report.md", "figures.csv", "summary.json"];

#[test]
fn a_study_file_runs_and_its_reports_can_be_rebuilt() {
    // With no iperf3, loadgen sends the stream.
    let mut meshbench = Meshbench::start_file(STUDY, "--fleet 2000", |command| {
        command.env("PATH", "");
    });
    meshbench.expect_exit(Some(0));
    let written = REPORTS.map(|file| meshbench.read(file));
    let [page, markdown, csv, _] = &written;
    assert!(page.contains("class=\"interval\"") && page.contains("2,000 pods"));
    assert!(!page.contains("<b>"));
    let finding = markdown.lines().nth(2).unwrap();
    assert!(finding.starts_with(r"**Requests/s of “\<b\>A\|B\</b\>, 2 connections” was"));
    assert!(markdown.contains("One TCP stream, from loadgen"));
    for run in meshbench.summary("runs") {
        let (start, metric) = match run["trial"].as_str().unwrap().split_once('.') {
            Some((_, step)) => (format!("requests,pair,{step}"), "requestsPerSecond"),
            None => ("bulk,pair,".to_owned(), "bitsPerSecond"),
        };
        let value = run["values"][metric].as_f64().unwrap();
        let start = format!("{start},{metric},,");
        let row = csv.lines().find_map(|row| row.strip_prefix(&start));
        let cells = Vec::from_iter(row.unwrap().split(',').map(|it| it.parse::<f64>().unwrap()));
        assert!((cells[0] / value - 1.0).abs() < 1e-12, "{csv}");
        assert_eq!(cells[1..], [cells[0], cells[0], 1.0]);
    }

    for file in REPORTS {
        fs::remove_file(meshbench.out(file)).unwrap();
    }
    meshbench.again("report out", 0);
    // The other two have every digit, and reading JSON may change the last.
    assert_eq!(REPORTS.map(|file| meshbench.read(file))[..2], written[..2]);
    assert!(meshbench.again("report tmp", 1).contains("no study there"));
}

#[test]
fn a_paced_load_has_its_rate_and_its_connections() {
    let study = STUDY.replace("connections: [1, 2]", "rate: 49, connections: [4, 16]");
    let mut meshbench = Meshbench::start_file(&study, "--measures flat", |_| {});
    meshbench.expect_exit(Some(0));
    for (run, connections) in meshbench.summary("runs").iter().map(|run| {
        let step = run["trial"].as_str().unwrap().strip_prefix("pair.");
        (run, step.unwrap().parse::<u64>().unwrap())
    }) {
        let result = RunResult::read(meshbench.out(run["file"].as_str().unwrap())).unwrap();
        assert_eq!(result.num_threads, connections);
        assert_eq!(result.calls() + result.dropped.unwrap(), 2 * connections);
        assert!(result.steps.is_empty());
        assert!(meshbench.read("report.md").contains(" 163ms to 653ms"));
        // On a busy machine it may fall short, but never unflagged.
        let rate = run["values"]["requestsPerSecond"].as_f64().unwrap();
        assert!(rate >= 0.9 * 49.0 || run["flag"].is_string(), "{run}");
    }
}

#[test]
fn a_study_resumes_only_as_the_same_study() {
    let mut meshbench = Meshbench::start_file(STUDY, "--measures flat", |_| {});
    meshbench.expect_exit(Some(0));
    let first = meshbench.read("runs/requests_pair.1_01.json");
    let resume = "run study.yaml --out out --resume --measures flat";

    let refusal = meshbench.again(&format!("{resume} --duration 200ms"), 1);
    assert!(
        refusal.contains("the flags of the earlier command"),
        "{refusal}"
    );
    let link = meshbench.out("../loadgen");
    std::os::unix::fs::symlink(PROGRAMS.join("loadgen"), link).unwrap();
    let refusal = meshbench.again(&format!("{resume} --loadgen loadgen"), 1);
    assert!(refusal.contains("loadgen is not the program"), "{refusal}");

    let printed = meshbench.again(&format!("{resume} --rounds 2"), 0);
    assert!(printed.contains("Resuming after 2 runs") && printed.contains("[2/2"));
    assert_eq!(meshbench.summary("runs").len(), 4);
    assert_eq!(meshbench.read("runs/requests_pair.1_01.json"), first);
}

#[test]
fn a_lost_run_file_costs_only_its_percentile_curve() {
    let study = STUDY.replace("[1, 2]", "1").replace("compare:", "# ");
    let study = study.replace("[requestsPerSecond,", "[p99,");
    let mut meshbench = Meshbench::start_file(&study, "--measures flat --rounds 2", |_| {});
    meshbench.expect_exit(Some(0));
    let has_curve = || meshbench.read("report.html").contains("by percentile");
    assert!(has_curve());

    fs::write(meshbench.out("runs/requests_pair_02.json"), "").unwrap();
    let printed = meshbench.again("report out", 0);
    assert!(printed.contains("Cannot read runs/requests_pair_02.json."));
    assert!(!has_curve());
    assert_eq!(meshbench.summary("figures")[0]["estimate"]["rounds"], 2);

    fs::remove_dir_all(meshbench.out("runs")).unwrap();
    let resume = "run study.yaml --out out --resume --measures flat --rounds 3";
    assert!(meshbench.again(resume, 0).contains("_01.json and 1 more."));
    assert_eq!(meshbench.summary("runs").len(), 3);
}

#[test]
fn joined_studies_are_each_set_against_their_own_baseline() {
    let study = STUDY.replace("variants:\n", "variants:\n  - {id: none, plane: none}\n");
    let mut meshbench = Meshbench::start_file(&study, "--measures bulk", |_| {});
    meshbench.expect_exit(Some(0));
    meshbench.again("run study.yaml --measures bulk --out other", 0);
    assert!(
        meshbench
            .again("report out other", 1)
            .contains("give --out")
    );
    assert!(
        meshbench
            .again("report out other --out out", 1)
            .contains("cannot use out")
    );
    meshbench.again("report out other --out both", 0);

    let markdown = meshbench.read("../both/report.md");
    for name in ["out", "other"] {
        let summary = meshbench.read(&format!("../{name}/summary.json"));
        let summary: serde_json::Value = serde_json::from_str(&summary).unwrap();
        let median = |index: usize| {
            summary["figures"][index]["estimate"]["median"]
                .as_f64()
                .unwrap()
        };
        let ratio = culvert_results::format::Unit::Ratio.format(median(1) / median(0));
        let is_its_row = |row: &str| row.contains(&format!("| {name} |")) && row.contains(&ratio);
        assert!(markdown.lines().any(is_its_row), "{ratio}: {markdown}");
    }
    assert!(!meshbench.read("../both/report.html").contains("<b>"));
}

#[test]
fn a_joined_finding_compares_no_plain_figures() {
    let study = STUDY.replace("variants:\n", "variants:\n  - {id: none, plane: none}\n");
    let study = study.replace("[bitsPerSecond]", "[proxyCpuPerGigabyte, bitsPerSecond]");
    for (study, expected) in [
        (STUDY, "no two ratios or added figures"),
        (&study, ", against no proxy ranged from"),
    ] {
        let mut meshbench = Meshbench::start_file(study, "--measures bulk", |_| {});
        meshbench.expect_exit(Some(0));
        meshbench.again("run study.yaml --measures bulk --out other", 0);
        let printed = meshbench.again("report out other --out both", 0);
        assert!(printed.contains(expected), "{printed}");
    }
}

#[test]
fn a_mistake_in_the_file_stops_it_before_anything_is_written() {
    let mut meshbench =
        Meshbench::start_file(&STUDY.replace("[stream]", "[strem]"), "--full", |_| {});
    meshbench.expect_exit(Some(1));
    assert!(
        meshbench
            .printed()
            .contains("--full needs a `full` section")
    );
    let printed = meshbench.again("run study.yaml --out out", 1);
    assert!(printed.contains("study.yaml:17:") && printed.contains("choose from flat, stream"));
    assert!(!meshbench.out("").exists());
}

#[test]
fn the_doctor_says_what_is_missing() {
    let mut command = Command::new(PROGRAMS.join("meshbench"));
    let output = command.arg("doctor").env("PATH", "").output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    let words = Vec::from_iter(printed.split_whitespace()).join(" ");
    for expected in ["quick ready", "egress cannot run", "give --envoy PATH"] {
        assert!(
            output.status.success() && words.contains(expected),
            "{printed}"
        );
    }
}

#[test]
fn a_report_says_what_was_run_and_not_where_this_machine_keeps_it() {
    let study = STUDY.replace("label: '<b>A|B</b>'", "accessLog: true");
    let flags = format!("--measures bulk --culvert={}/culvert", PROGRAMS.display());
    let mut meshbench = Meshbench::start_file(&study, &flags, |_| {});
    meshbench.expect_exit(Some(0));
    assert_eq!(meshbench.read("study-as-run.yaml"), study);
    assert!(
        meshbench
            .read("report.html")
            .contains("{id: pair, accessLog: true")
    );
    meshbench.again(
        &format!("report {} --out joined", meshbench.out("").display()),
        0,
    );
    for file in [
        "report.html",
        "report.md",
        "../joined/report.html",
        "../joined/report.md",
    ] {
        let report = meshbench.read(file);
        assert!(
            report.contains("Culvert on each side: mutual TLS on, metrics on, access log on"),
            "{file}"
        );
        assert!(report.contains("1 principal rule"), "{file}");
        for folder in [*PROGRAMS, meshbench.out("").parent().unwrap()] {
            assert!(!report.contains(folder.to_str().unwrap()), "{file}");
        }
    }
}
