//! Studies in namespaces. They need root, iproute2, iptables, iperf3, wrk, nginx with its stream
//! module, Envoy, mongod, wireguard-go and Chromium.

#[path = "../support/mod.rs"]
mod support;

mod browser;
mod examples;
mod network;

use std::env;

use culvert_results::RunResult;
use rustix::process::Signal;
use support::{Meshbench, eventually, signal};

#[test]
fn every_target_is_measured_or_says_why_not() {
    let mut meshbench = Meshbench::start("efficiency --rounds 1 --duration 300ms");
    meshbench.expect_exit(Some(0));
    let is_installed = |name: &str| {
        env::split_paths(&env::var_os("PATH").unwrap()).any(|dir| dir.join(name).exists())
    };

    let (figures, runs) = (meshbench.summary("figures"), meshbench.summary("runs"));
    for figure in &figures {
        let trial = figure["trial"].as_str().unwrap();
        let is_its_run =
            |run: &&serde_json::Value| run["measure"] == figure["measure"] && run["trial"] == trial;
        let peer = (trial.trim_start_matches("node-")).replace("grpc-first", "first-culvert");
        if ["ztunnel", "fortio", "first-culvert"].contains(&&*peer) && !is_installed(&peer) {
            let reason = format!("not run: {peer} is not on PATH; give --{peer} PATH");
            assert_eq!(figure["missing"], reason);
            assert!(meshbench.printed().contains(&reason));
            continue;
        }
        let run = runs
            .iter()
            .find(is_its_run)
            .unwrap_or_else(|| panic!("{figure}"));
        // On a busy machine a paced run may fall short, and be flagged.
        let value = &run["values"][figure["figure"].as_str().unwrap()];
        assert!(value.is_number() || run["flag"].is_string(), "{run}");
        let result = RunResult::read(meshbench.out(run["file"].as_str().unwrap())).unwrap();
        assert_eq!(result.unfinished, None);
    }

    let comparisons = meshbench.summary("comparisons");
    assert_eq!(comparisons.len(), 24);
    for comparison in comparisons {
        assert!(comparison["must"].is_number() && comparison["aim"].is_number());
        assert_ne!(
            comparison["ratio"].is_null(),
            comparison["missing"].is_null()
        );
    }
    let proofs = meshbench.summary("proofs");
    for variant in ["culvert", "envoy", "paths-10000", "issuers-100"] {
        let proof = proofs
            .iter()
            .find(|proof| proof["variant"] == variant)
            .unwrap();
        let seen = proof["passed"].to_string();
        assert!(
            seen.contains("unreadable") && seen.contains("refused"),
            "{proof}"
        );
    }
    let node = proofs.iter().find(|it| it["variant"] == "node-culvert");
    let seen = node.unwrap()["passed"].to_string();
    assert!(seen.contains("payload not encrypted") && seen.contains("refused"));
    assert!(
        meshbench
            .read("report.html")
            .contains("Efficiency against the targets")
    );
}

#[test]
fn every_plane_is_proved_and_carries_load() {
    let mut meshbench = Meshbench::start_file(include_str!("planes.yaml"), "--seed 1", |_| {});
    meshbench.expect_exit(Some(0));
    let proofs = meshbench.summary("proofs");
    let (open, sealed) = ("\"readable", "unreadable");
    let expected: [(_, &[_]); _] = [
        ("culvert-server", &[open, "no rule allows"]),
        ("envoy-plaintext", &[open, "no rule allows"]),
        ("wireguard-go", &[sealed]),
        ("relay", &[open]),
        ("envoy-quiet.across-nodes", &[sealed, "no rule allows"]),
        ("wireguard-go.across-nodes", &[sealed]),
        ("culvert.paths.3", &[sealed, "403"]),
        ("envoy-http.paths.3", &[sealed, "403"]),
        ("envoy-http.issuers.3", &[sealed, "401"]),
        ("culvert.users.3", &[sealed, "403"]),
        ("envoy-http.users.3", &[sealed, "403"]),
        ("culvert.sources.3", &[sealed, "refused"]),
        ("envoy-http.sources.3", &[sealed, "403"]),
        ("bypass", &[open, "from the client"]),
        (
            "culvert-gateway",
            &[open, "from the gateway", "not declared"],
        ),
        (
            "culvert-wildcard",
            &[sealed, "from the gateway", "does not allow"],
        ),
        (
            "envoy-wildcard",
            &[sealed, "from the gateway", "does not allow"],
        ),
    ];
    for (proof, (variant, words)) in proofs.iter().zip(expected) {
        let seen = proof["passed"].to_string();
        assert_eq!(proof["variant"], variant);
        assert!(words.iter().all(|it| seen.contains(it)), "{proof}");
    }
    assert_eq!(meshbench.summary("runs").len(), expected.len());
    assert!(
        meshbench
            .again("doctor", 0)
            .contains("egress           ready")
    );
}

#[test]
fn each_waypoint_is_proved_and_carries_load() {
    let mut meshbench =
        Meshbench::start("waypoint --measures requests --rounds 1 --duration 200ms");
    meshbench.expect_exit(Some(0));
    let proofs = meshbench.summary("proofs");
    assert_eq!(proofs.len(), 2);
    for proof in proofs {
        let seen = proof["passed"].to_string();
        let words = ["unreadable", "over 3 endpoints", "403"];
        assert!(words.iter().all(|it| seen.contains(it)), "{proof}");
    }
    let runs = meshbench.summary("runs");
    assert_eq!(runs.len(), 2);
    for run in runs {
        assert!(
            run["values"]["proxyCpuPerRequest"].as_f64() > Some(0.0),
            "{run}"
        );
    }
}

#[test]
fn egress_can_call_mongodb() {
    let mut meshbench = Meshbench::start(
        "egress --target mongodb --measures twenty --variants culvert-4 --rounds 1 --duration 300ms",
    );
    meshbench.expect_exit(Some(0));
    let result = RunResult::read(meshbench.out("runs/twenty-clients_culvert-4_01.json")).unwrap();
    assert!(result.target().starts_with("mongodb://"));
    assert!(result.calls() > 0 && result.errors() == 0);
}

#[test]
fn a_kernel_tunnel_is_proved_or_says_what_the_kernel_lacks() {
    let mut meshbench =
        Meshbench::start("throughput --measures same-node --variants wireguard,ipsec --rounds 1");
    meshbench.expect_exit(Some(0));
    let proofs = meshbench.summary("proofs");
    for (id, module) in [("wireguard", "module wireguard"), ("ipsec", "modules esp4")] {
        let proof = proofs.iter().find(|proof| proof["variant"] == id);
        let is_proved = proof.is_some_and(|it| it["passed"].to_string().contains("unreadable"));
        let printed = meshbench.printed();
        assert_ne!(is_proved, printed.contains(module), "{printed}");
    }
}

#[test]
fn sigkill_ends_everything_in_the_namespaces() {
    let mut meshbench = Meshbench::start("efficiency --measures jwt --duration 10m");
    let children = meshbench.children_under_load("wrk -t");
    let in_pods = children
        .iter()
        .filter(|child| !child.command.contains("reaper"));
    let namespace = |id: u32| std::fs::read_link(format!("/proc/{id}/ns/net")).unwrap();
    for child in in_pods {
        assert_ne!(namespace(child.id), namespace(meshbench.id()));
    }
    signal(meshbench.id(), Signal::KILL);
    meshbench.expect_exit(None);
    eventually("all is gone", || {
        meshbench.has_cleaned_up(&children).then_some(())
    });
}
