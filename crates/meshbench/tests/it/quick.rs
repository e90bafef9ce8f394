//! `meshbench run quick`, shortened.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use culvert_results::RunResult;
use tempfile::TempDir;

use crate::support::{Meshbench, PROGRAMS};

const VARIANTS: [&str; 6] = [
    "none",
    "mtls",
    "principal-rules",
    "one-path-rule",
    "path-rules",
    "source-ip-rules",
];
const BRIEF: &str = "quick --rounds 1 --duration 100ms";

fn files(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    entries
        .flat_map(|path| {
            if path.is_dir() {
                files(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}

/// Runs briefly with `program` behind a script, which first runs `prelude`.
fn run_with_wrapped(program: &str, prelude: &str) -> (Meshbench, TempDir) {
    let dir = tempfile::tempdir().unwrap();
    let (script, real) = (dir.path().join(program), PROGRAMS.join(program));
    // Written by another process: a file that one of our threads holds open for writing while
    // another forks cannot be executed.
    let text = format!("#!/bin/sh\n{prelude}\nexec '{}' \"$@\"\n", real.display());
    let mut write = Command::new("sh");
    write.args(["-c", r#"printf %s "$1" >"$0" && chmod +x "$0""#]);
    assert!(write.arg(&script).arg(text).status().unwrap().success());
    let meshbench = Meshbench::start_with(&format!("{BRIEF} --measures requests"), |command| {
        command.arg(format!("--{program}")).arg(script);
    });
    (meshbench, dir)
}

#[test]
fn the_study_runs_with_no_other_program_and_writes_everything() {
    let mut meshbench = Meshbench::start_with(BRIEF, |command| {
        // Neither may reach the proxies.
        command.env("PATH", "").env("XDS_ADDRESS", "not an address");
    });
    meshbench.expect_exit(Some(0));
    assert!(meshbench.has_cleaned_up(&[]));

    for (proof, variant) in meshbench.summary("proofs").iter().zip(VARIANTS) {
        assert_eq!(proof["variant"], variant);
        let seen = proof["passed"].to_string();
        assert!(seen.contains("byte for byte"), "{proof}");
        assert_eq!(
            seen.contains("unreadable") && seen.contains("refused"),
            variant != "none"
        );
    }
    assert_eq!(files(&meshbench.out("runs")).len(), 12);
    for variant in VARIANTS {
        for (measure, rate) in [("latency", "1000"), ("requests", "max")] {
            let result =
                RunResult::read(meshbench.out(&format!("runs/{measure}_{variant}_01.json")))
                    .unwrap();
            assert_eq!((result.requested_qps.as_str(), result.errors()), (rate, 0));
        }
    }
    for run in meshbench
        .summary("runs")
        .iter()
        .filter(|run| run["flag"].is_null())
    {
        let cpu = run["values"]["proxyCpuPerRequest"].as_f64();
        assert_eq!(
            cpu.map(|cpu| cpu > 0.0),
            (run["trial"] != "none").then_some(true)
        );
    }

    let (printed, report) = (meshbench.printed(), meshbench.read("report.html"));
    for words in [
        "Added p99",
        "Requests/s",
        "Proxy CPU per request",
        "1,000 path rules",
        "against 1 path rule",
    ] {
        assert!(printed.contains(words) && report.contains(words), "{words}");
    }
    assert!(printed.contains("[12/12") && printed.contains("out/report.html"));
    assert!(!report.contains("src=") && !report.contains("href=\"http"));
    assert_eq!(
        meshbench
            .read("config/path-rules/policies.yaml")
            .matches("paths:")
            .count(),
        1000
    );
    for file in files(&meshbench.out("")) {
        assert!(!fs::read_to_string(file).unwrap().contains("PRIVATE KEY"));
    }
}

#[test]
fn a_proxy_that_ignores_policy_is_not_measured() {
    let drop_policies = r#"[ "$4" != --policies ] || set -- "$1" "$2" "$3" "$6" "$7""#;
    let (mut meshbench, _script) = run_with_wrapped("culvert", drop_policies);
    meshbench.expect_exit(Some(1));
    let failure =
        "mTLS pair failed its proof: a request that no rule allows reached the application";
    assert!(
        meshbench.printed().contains(failure),
        "{}",
        meshbench.printed()
    );
    assert!(meshbench.read("report.html").contains(failure));
    assert_eq!(
        files(&meshbench.out("runs")),
        [meshbench.out("runs/requests_none_01.json")]
    );
}

#[test]
fn a_round_that_was_not_whole_is_taken_again() {
    let fail_until_mended = r#"[ "$1" != proxy ] || [ -e "$0.mended" ] || exit 1"#;
    let (mut meshbench, dir) = run_with_wrapped("culvert", fail_until_mended);
    meshbench.expect_exit(Some(1));
    let file = "runs/requests_none_01.json";
    let alone = meshbench.read(file);
    let script = dir.path().join("culvert").display().to_string();
    let resume = format!("run {BRIEF} --measures requests --out out --resume --culvert {script}");
    meshbench.again(&resume, 1);
    assert_eq!(meshbench.read(file), alone);

    fs::write(format!("{script}.mended"), "").unwrap();
    let printed = meshbench.again(&resume, 0);
    assert!(printed.contains("[6/6") && printed.contains("out/previous/1"));
    assert_eq!(meshbench.summary("runs").len(), 6);
    assert_ne!(meshbench.read(file), alone);
    assert_eq!(meshbench.read(&format!("previous/1/{file}")), alone);
    assert!(
        meshbench
            .read("previous/1/state.json")
            .contains("requestsPerSecond")
    );
}

#[test]
fn a_program_that_changes_stops_the_study() {
    let in_the_second_run =
        r#"[ "$1" != load ] || { [ ! -e "$0.ran" ] || echo >>"$0"; : >"$0.ran"; }"#;
    let in_a_proof = r#"[ "$1" != proxy ] || echo >>"$0""#;
    for (program, prelude, kept) in [
        ("loadgen", in_the_second_run, 1),
        ("culvert", in_a_proof, 0),
    ] {
        let (mut meshbench, _script) = run_with_wrapped(program, prelude);
        meshbench.expect_exit(Some(1));
        let (printed, report) = (meshbench.printed(), meshbench.read("report.html"));
        let reason = format!("the program {program} changed during the study");
        assert!(
            printed.contains(&reason) && report.contains(&reason),
            "{printed}"
        );
        assert!(!printed.contains("failed its proof"), "{printed}");
        assert_eq!(meshbench.summary("runs").len(), kept);
    }
}

#[test]
fn runs_with_errors_are_flagged_and_left_out() {
    let ask_for_errors = r#"for word; do
        shift
        case $word in http://*) word="$word&status=503" ;; esac
        set -- "$@" "$word"
    done"#;
    let (mut meshbench, _script) = run_with_wrapped("loadgen", ask_for_errors);
    meshbench.expect_exit(Some(1));
    let runs = meshbench.summary("runs");
    assert_eq!(runs.len(), 6);
    assert!(runs.iter().all(|run| run["flag"].is_string()));
    assert!(
        meshbench
            .summary("figures")
            .iter()
            .all(|figure| figure["estimate"].is_null())
    );
    assert!(meshbench.printed().contains("runs had errors"));
    assert!(meshbench.read("report.html").contains("Flagged runs"));
}
