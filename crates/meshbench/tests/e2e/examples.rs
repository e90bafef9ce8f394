//! The example studies, with the real nginx and HAProxy.

use std::fs;

use serde_json::Value;

use crate::support::Meshbench;

const NGINX: &str = include_str!("../../studies/examples/nginx.yaml");
const HAPROXY: &str = include_str!("../../studies/examples/haproxy.yaml");

fn run(study: &str, code: i32) -> Meshbench {
    let mut meshbench = Meshbench::start_file(study, "--rounds 1 --duration 300ms", |_| {});
    meshbench.expect_exit(Some(code));
    meshbench
}

fn values(meshbench: &Meshbench, trial: &str) -> Value {
    let runs = meshbench.summary("runs");
    let run = runs.iter().find(|run| run["trial"] == trial).unwrap();
    run["values"].clone()
}

/// Whether a process still works in one of the study's throw-away folders.
fn has_left_a_process(meshbench: &Meshbench) -> bool {
    let scratch = meshbench.out("../tmp").canonicalize().unwrap();
    let mut processes = fs::read_dir("/proc").unwrap().flatten();
    processes
        .any(|it| fs::read_link(it.path().join("cwd")).is_ok_and(|it| it.starts_with(&scratch)))
}

#[test]
fn nginx_is_measured_with_its_workers() {
    for place in ["loopback", "namespaces"] {
        let meshbench = run(&NGINX.replace("loopback", place), 0);
        assert!(
            meshbench
                .printed()
                .contains("nginx: carried 16 KiB each way, byte for byte; readable on the wire")
        );
        // The master, which meshbench starts, touches no request.
        let cpu = values(&meshbench, "nginx")["proxyCpuPerRequest"].as_f64();
        assert!(cpu.unwrap() > 1e-6, "{cpu:?}");
        assert!(
            meshbench
                .read("report.md")
                .contains("The command nginx at the server only")
        );
        assert!(!has_left_a_process(&meshbench));
    }
}

#[test]
fn a_daemon_is_refused_and_ended() {
    let meshbench = run(&NGINX.replace("daemon off;", ""), 1);
    assert!(
        meshbench
            .printed()
            .contains("it must stay in the foreground")
    );
    crate::support::eventually("the daemon ends", || {
        (!has_left_a_process(&meshbench)).then_some(())
    });
}

#[test]
fn a_pair_of_haproxies_is_shown_to_encrypt() {
    for place in ["loopback", "namespaces"] {
        let meshbench = run(&HAPROXY.replace("loopback", place), 0);
        assert!(
            meshbench.printed().contains(
                "HAProxy: carried 16 KiB each way, byte for byte; unreadable on the wire"
            )
        );
        let values = values(&meshbench, "haproxy");
        let [both, server] = ["proxyCpuPerRequest", "serverProxyCpuPerRequest"]
            .map(|it| values[it].as_f64().unwrap());
        assert!(0.0 < server && server < both, "{values}");
    }
}

#[test]
fn envoy_and_a_node_proxy_take_a_studys_settings() {
    let study = "version: 1
name: settings
place: namespaces
variants:
  - {id: culvert, plane: culvert, env: {RUST_LOG: info}, config: {workers: 1}}
  - {id: envoy, plane: envoy-tcp, program: envoy, config: {no_such_key: 1}}
loads: [{id: few, connections: 2, nodeProxy: true}]
measures: [{id: rate, loads: [few], figures: [requestsPerSecond]}]
";
    let meshbench = run(study, 1);
    assert!(
        meshbench
            .read("logs/culvert.node-proxy/server-proxy.log")
            .contains("workers=1")
    );
    assert!(
        meshbench
            .read("logs/envoy/proof/server-proxy.log")
            .contains("Protobuf message")
    );
    assert_eq!(meshbench.summary("runs").len(), 1);
}
