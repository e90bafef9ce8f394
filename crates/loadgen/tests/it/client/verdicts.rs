//! Runs whose figures would flatter the target, and who is blamed for a load that was not applied.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use culvert_results::{Limit, RunResult, Verdict};
use tempfile::TempDir;

use super::mock::{Mock, OK};
use super::{assert_contains, run, run_at};
use crate::harness::loadgen;

/// The result and the report, whatever the exit status.
fn measure(flags: &str, mock: &Mock) -> (RunResult, String) {
    let line = format!("load -json - -timeout 60s {flags} {}", mock.url());
    let output = loadgen(&Vec::from_iter(line.split(' '))).output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    (RunResult::from_json(&output.stdout).expect(&text), text)
}

/// The first verdict that `is_undisturbed` by a busy machine, which makes any generator late.
fn undisturbed(flags: &str, mock: &Mock, is_undisturbed: fn(&Verdict) -> bool) -> Verdict {
    let verdicts = (0..30).map(|_| measure(flags, mock).0.verdict.unwrap());
    let mut verdicts = verdicts.inspect(|verdict| println!("{}", verdict.explanation));
    verdicts.find(is_undisturbed).expect("the verdict")
}

/// Completes `capacity` calls a second, and queues the rest.
fn queueing(capacity: u32) -> Mock {
    let free = Mutex::new(Instant::now());
    Mock::start(move |peer| {
        while peer.receive().is_some() {
            let done = {
                let mut free = free.lock().unwrap();
                *free = Instant::now().max(*free) + Duration::from_secs(1) / capacity;
                *free
            };
            std::thread::sleep(done.saturating_duration_since(Instant::now()));
            peer.send(OK);
        }
    })
}

/// Refuses nine calls in ten at once, and takes 200 ms over the tenth.
fn shedding() -> Mock {
    Mock::start(|peer| {
        while let Some((number, _)) = peer.receive() {
            if number % 10 == 0 {
                std::thread::sleep(Duration::from_millis(200));
            }
            peer.send(OK.replace("200", if number % 10 == 0 { "200" } else { "503" }));
        }
    })
}

#[test]
fn a_rate_at_which_the_backlog_grows_does_not_hold() {
    let flags = "-arrivals even -qps-search 100:100 -t 1s -threshold p99<60s";
    let (result, text) = measure(flags, &queueing(80));
    assert_eq!(result.search.unwrap().highest_rate, None, "{text}");

    let flags = "-arrivals even -qps 100 -t 1s";
    let verdict = undisturbed(flags, &queueing(80), |it| {
        it.limit != Some(Limit::Generator)
    });
    assert_contains(&verdict.explanation, "backlog grew");
}

#[test]
fn a_search_confirms_its_answer_with_a_longer_trial() {
    let flags = "-c 1 -qps-search 10:10 -t 200ms -threshold p99<60s";
    let first_passing = |mock: fn() -> Mock| {
        let mut runs = (0..30).map(|_| measure(flags, &mock()));
        let is_undisturbed = |result: &RunResult| {
            result.steps.len() == 2 && result.steps.iter().all(|step| step.verdict.valid)
        };
        runs.find(|(result, _)| is_undisturbed(result)).unwrap()
    };
    let (held, text) = first_passing(|| Mock::answering(OK));
    assert_eq!((held.calls(), &*held.requested_duration), (6, "600ms"));
    assert_eq!(held.search.unwrap().highest_rate, Some(10.0));
    assert_contains(&text, "  confirmed\n");

    // Its allowance covers the warm-up call and the short trial.
    let (spent, text) = first_passing(|| {
        Mock::start(|peer| {
            while let Some((number, _)) = peer.receive() {
                peer.send(OK.replace("200", if number < 5 { "200" } else { "429" }));
            }
        })
    });
    assert!(spent.steps.iter().all(|step| !step.passed));
    assert_eq!(spent.search.unwrap().highest_rate, None);
    assert_contains(&text, "Highest rate: none passed");
}

#[test]
fn fast_failures_satisfy_no_rule_on_time_or_rate() {
    for (rules, code, named) in [
        ("p50<60s", 3, "over 1 percent of the calls failed"),
        ("service.mean<60s", 3, "over 1 percent of the calls failed"),
        ("qps>0", 3, "over 1 percent of the calls failed"),
        ("p50<60s,errors>0", 3, "p50<60s: FAILED"),
        ("p50<200ms,errors<95%", 3, "p50<200ms: FAILED"),
        ("p50<60s,qps>0,errors<95%", 0, "p50<60s: passed"),
    ] {
        let flags = format!("-qps 0 -c 1 -n 10 -timeout 60s -threshold {rules}");
        let (_, text) = run(&format!("load {flags} {}", shedding().url()), code);
        assert_contains(&text, named);
    }
}

#[test]
fn successes_have_figures_of_their_own_which_a_merge_keeps() {
    let directory = TempDir::new().unwrap();
    for name in ["a", "b"] {
        let flags = format!("-qps 100 -c 1 -n 20 -timeout 60s -quiet -json {name}");
        let line = format!("load {flags} {}", shedding().url());
        let (_, text) = run_at(directory.path(), &line, 0);
        assert_contains(&text, "  from the schedule ");
        assert_eq!(text.matches("successes alone").count(), 3, "{text}");
        assert!(!text.contains("socket used"), "{text}");
    }
    let (json, _) = run_at(directory.path(), "merge a b", 0);
    let merged = RunResult::from_json(json.as_bytes()).unwrap();
    for successes in [
        merged.success_duration_histogram,
        merged.success_schedule_histogram,
    ] {
        let successes = successes.unwrap();
        assert!(
            successes.count == 4 && successes.min >= 0.2,
            "{successes:?}"
        );
    }
}

#[test]
fn a_run_that_fortios_pacing_shortchanges_is_not_valid() {
    let (flags, mock) = ("-qps 80 -c 32 -uniform -t 500ms", Mock::answering(OK));
    let verdict = measure(flags, &mock).0.verdict.unwrap();
    assert!(!verdict.valid);
    assert_contains(&verdict.explanation, "54.24 of 80 calls a second");
    assert_contains(&verdict.explanation, "only 20 of the 32 workers");
    assert_contains(&verdict.explanation, "-arrivals even");
}

#[test]
fn a_target_that_hangs_until_the_end_is_to_blame() {
    let mock = Mock::delaying(|number| if number == 10 { 2500 } else { 0 });
    let (result, text) = measure("-qps 50 -c 1 -t 2s", &mock);
    assert_ne!(
        result.verdict.unwrap().limit,
        Some(Limit::Generator),
        "{text}"
    );
    assert!(result.dropped > Some(50), "{text}");
}
