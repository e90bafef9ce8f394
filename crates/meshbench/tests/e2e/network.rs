//! Studies on emulated links. A busy machine may get their runs flagged, which keeps their values.

use serde_json::Value;

use crate::support::Meshbench;

const SHAPED: &str = "
version: 1
name: shaped
place: namespaces
rounds: 1
link: {rate: 10Mbit, loss: 1%}
variants: [{id: culvert, plane: culvert}]
loads:
  - {id: stream, kind: bulk, nodes: different}
  - {id: calls, rate: 20, connections: 4}
measures:
  - {id: bulk, loads: [stream], figures: [bitsPerSecond]}
  - {id: latency, loads: [calls], figures: [p50]}
";

fn value(meshbench: &Meshbench, [measure, trial, figure]: [&str; 3]) -> f64 {
    let is_wanted = |run: &Value| run["measure"] == measure && run["trial"] == trial;
    let run = meshbench.summary("runs").into_iter().find(is_wanted);
    let value = run.and_then(|run| run["values"][figure].as_f64());
    value.unwrap_or_else(|| panic!("{measure} {trial} {figure}: {}", meshbench.printed()))
}

#[test]
fn a_studys_link_is_proved_and_its_loads_cross_it() {
    let mut meshbench = Meshbench::start_file(SHAPED, "--link-delay 20ms", |_| {});
    meshbench.expect_exit(Some(0));
    let [link] = &meshbench.summary("links")[..] else {
        panic!("{}", meshbench.printed())
    };
    let seen = link["passed"].to_string();
    for words in ["round trip took 4", "packets were lost", "it carried"] {
        assert!(seen.contains(words), "{link}");
    }
    assert!(value(&meshbench, ["bulk", "culvert", "bitsPerSecond"]) < 1e7);
    assert!(value(&meshbench, ["latency", "culvert", "p50"]) >= 0.04);

    let report = meshbench.read("report.html");
    assert!(report.contains("A link with 10 Mbit/s, a round trip of 40 ms and 1% loss"));
    meshbench.again("report out", 0);
    assert_eq!(meshbench.read("report.html"), report);
}

#[test]
fn each_kind_of_load_of_the_network_study_gives_its_figures() {
    let mut meshbench = Meshbench::start(
        "network --measures 10mbit-16-uploads,outage,slow-readers --variants culvert --rounds 1 --duration 1s",
    );
    meshbench.expect_exit(Some(0));
    for trial in ["none", "culvert"] {
        let sharing = |figure| value(&meshbench, ["10mbit-16-uploads", trial, figure]);
        assert!(sharing("p50") > 0.0 && sharing("p90") >= sharing("p50"));
        assert!(sharing("newConnectionP50") > 0.0);
        assert!((0.0..=1.0).contains(&sharing("unanswered")));
        assert!((1.0..5e7).contains(&sharing("bitsPerSecond")));
        assert_eq!(value(&meshbench, ["outage", trial, "survivors"]), 1.0);
        assert!(value(&meshbench, ["outage", trial, "recovery"]) > 0.0);
        assert!(value(&meshbench, ["slow-readers", trial, "bitsPerSecond"]) > 0.0);
    }
    assert_eq!(
        value(&meshbench, ["slow-readers", "none", "survivors"]),
        1.0
    );
    let log = meshbench.read("logs/culvert-ceiling/client-proxy.log");
    assert!(
        log.contains("CULVERT_MAX_BUFFERED_BYTES=\"128Mi\""),
        "{log}"
    );
    assert_eq!(meshbench.summary("comparisons").len(), 5);
    assert!(meshbench.printed().contains("≤2× or +10 ms"));
}

#[test]
fn the_upgrade_study_replaces_each_proxy_and_counts_the_survivors() {
    let mut meshbench = Meshbench::start(
        "upgrade --variants culvert,culvert-plaintext --rounds 1 --duration 100ms",
    );
    meshbench.expect_exit(Some(0));
    for [measure, trial] in [["tunnelled", "culvert"], ["plaintext", "culvert-plaintext"]] {
        let figure = |figure| value(&meshbench, [measure, trial, figure]);
        assert_eq!(figure("survivors"), 1.0);
        assert!(figure("longestPause") >= figure("p99") && figure("upgradeTime") > 0.0);
        assert!(value(&meshbench, [measure, "none", "p99"]) > 0.0);
        for side in ["client", "server"] {
            let log = meshbench.read(&format!("logs/{trial}/{side}-proxy.log"));
            assert_eq!(log.matches("the successor has taken over").count(), 2);
        }
    }
}
