//! Studies of a user's own programs, policies and requests.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use crate::support::{Meshbench, PROGRAMS};

const TWO_BUILDS: &str = include_str!("../../studies/examples/two-builds.yaml");
const SHORT: &str = "--rounds 1 --duration 100ms";

const POLICY: &str = "apiVersion: security.istio.io/v1
kind: AuthorizationPolicy
metadata: {name: orders, namespace: shop}
spec:
  selector: {matchLabels: {app: orders}}
  rules:
  - from: [{source: {principals: [cluster.local/ns/shop/sa/web]}}]
    to: [{operation: {paths: [/orders/*], ports: ['80']}}]
    when: [{key: 'request.headers[authorization]', values: [Bearer hush-hush]}]
";

fn study(variants: &str, load: &str, rest: &str) -> String {
    format!(
        "version: 1\nname: mine\nplace: loopback\nvariants: [{variants}]\n\
         loads: [{{id: few, connections: 2, {load}}}]\n\
         measures: [{{id: rate, loads: [few], figures: [requestsPerSecond]}}]\n{rest}"
    )
}

fn dir(command: &Command) -> &Path {
    command.get_current_dir().unwrap()
}

fn two_builds(command: &mut Command) {
    for name in ["culvert-old", "culvert-new"] {
        symlink(PROGRAMS.join("culvert"), dir(command).join(name)).unwrap();
    }
}

#[test]
fn two_builds_get_a_ratio_and_a_gate() {
    let own = "culvert-new, env: {CULVERT_SHORTCUT: false}, config: {workers: 1}";
    let study = (TWO_BUILDS.replace("culvert-new", own)).replace("1.05", "1000");
    let flags = "--rounds 3 --duration 100ms --fail-on-miss";
    let mut meshbench = Meshbench::start_file(&study, flags, two_builds);
    meshbench.expect_exit(Some(0));
    let comparison = &meshbench.summary("comparisons")[0];
    assert_eq!(comparison["verdict"], "mustMet");
    assert_eq!(comparison["ratio"]["rounds"], 3);
    let log = |id| meshbench.read(&format!("logs/{id}/server-proxy.log"));
    assert!(log("old").contains("/culvert-old\"") && log("old").contains("workers=2"));
    assert!(log("new").contains("CULVERT_SHORTCUT=\"false\"") && log("new").contains("workers=1"));
    let report = meshbench.read("report.html");
    assert!(
        report.contains("from the program culvert-new; with its own CULVERT_SHORTCUT, workers")
    );
    assert!(report.contains("culvert-old of old") && report.contains("SHA-256 "));

    let path = meshbench.out("../study.yaml");
    fs::write(&path, study.replace("1000", "0.001")).unwrap();
    let printed = meshbench.again(&format!("run study.yaml --out out {flags}"), 3);
    assert!(
        printed.contains("where the must is 0.001×: must missed"),
        "{printed}"
    );

    fs::write(&path, study.replace(", must: 1000", "")).unwrap();
    let printed = meshbench.again("run study.yaml --out out --fail-on-miss", 1);
    assert!(printed.contains("has a `must`"), "{printed}");

    // A bare name is not the program beside meshbench.
    let installed = TWO_BUILDS.replace("./culvert-old", "culvert");
    let mut lacking =
        Meshbench::start_file(&installed, SHORT, |command| _ = command.env("PATH", ""));
    lacking.expect_exit(Some(1));
    assert!(lacking.printed().contains("culvert is not on PATH"));

    // The report needs none of the programs.
    fs::remove_file(meshbench.out("../culvert-old")).unwrap();
    let printed = meshbench.again("run study.yaml --out out", 1);
    assert!(
        printed.contains("culvert-old is not an executable"),
        "{printed}"
    );
    meshbench.again("report out", 0);
}

#[test]
fn a_users_policy_judges_a_users_requests_to_a_users_backend() {
    let run = |labels: &str, token: &str| {
        let variant = format!(
            "{{id: own, plane: culvert, policy: {{files: [rules], namespace: shop, labels: {labels}, \
             port: 80, principal: cluster.local/ns/shop/sa/web}}}}"
        );
        let load =
            "targets: api.txt, data: ids.csv, headers: {Authorization: 'Bearer {env:TOKEN}'}";
        let off = ["grpc", "tcp", "udp", "redirect"].map(|it| format!("-{it}-port=disabled"));
        let loadgen = PROGRAMS.join("loadgen");
        let backend = format!(
            "backend:\n  command: '\"{}\" server -http-port {{listen}} {}'",
            loadgen.display(),
            off.join(" ")
        );
        Meshbench::start_file(&study(&variant, load, &backend), SHORT, |command| {
            let dir = dir(command).to_owned();
            fs::create_dir(dir.join("rules")).unwrap();
            fs::write(dir.join("rules/orders.yaml"), POLICY).unwrap();
            // The host does not exist, so that request succeeds only through the variant.
            let targets = "GET /orders/{id}\n\nGET http://orders.invalid:81/orders/new\n";
            fs::write(dir.join("api.txt"), targets).unwrap();
            fs::write(dir.join("ids.csv"), "id\n7\n").unwrap();
            command.env("TOKEN", token);
        })
    };
    let mut allowed = run("{app: orders}", "hush-hush");
    allowed.expect_exit(Some(0));
    assert!(
        allowed
            .printed()
            .contains("its policy files apply to the server")
    );
    let report = allowed.read("report.html");
    assert!(report.contains("…/loadgen") && !report.contains(PROGRAMS.to_str().unwrap()));
    for file in [
        "report.html",
        "logs/own/load-generator.log",
        "runs/rate_own_01.json",
    ] {
        assert!(!allowed.read(file).contains("hush-hush"), "{file}");
    }

    let mut denied = run("{app: orders}", "other");
    denied.expect_exit(Some(1));
    assert!(denied.printed().contains("403"), "{}", denied.printed());

    let mut passed_by = run("{app: stock}", "hush-hush");
    passed_by.expect_exit(Some(1));
    assert!(passed_by.printed().contains("`namespace` and `labels`"));
    assert!(passed_by.summary("runs").is_empty());
}

#[test]
fn a_url_gets_the_loads_requests() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/base/", listener.local_addr().unwrap());
    let seen = Arc::new(Mutex::new(std::collections::BTreeSet::new()));
    let lines = seen.clone();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let lines = lines.clone();
            thread::spawn(move || {
                for line in BufReader::new(&stream).lines().map_while(Result::ok) {
                    if line.is_empty() {
                        let _ =
                            (&stream).write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n");
                    }
                    lines.lock().unwrap().insert(line);
                }
            });
        }
    });
    let variant = format!("{{id: live, plane: url, url: '{url}'}}");
    let study = study(&variant, "path: /a/b, headers: {X-Team: 7}", "");
    let mut meshbench = Meshbench::start_file(&study, SHORT, |_| {});
    meshbench.expect_exit(Some(0));
    let seen = seen.lock().unwrap();
    assert!(
        seen.contains("GET /base/a/b HTTP/1.1") && seen.contains("X-Team: 7"),
        "{seen:?}"
    );
    assert!(
        meshbench
            .printed()
            .contains("what is behind the URL is not checked")
    );
    assert!(meshbench.read("report.html").contains("path: /a/b"));
    assert!(!meshbench.out("logs/live/application.log").exists());
}

#[test]
fn a_command_that_drops_the_request_or_exits_is_not_measured() {
    for (command, cause) in [
        ("true {listen} {backend}", "it must stay in the foreground"),
        (
            r#"sh -c "(loadgen proxies -P \"{listen} {backend}\" &); exec sleep 60""#,
            "has left its command",
        ),
        (
            "loadgen server -http-port {listen} -grpc-port=disabled -tcp-port=disabled \
             -udp-port=disabled -redirect-port=disabled -labels {backend}",
            "something other than the application answered",
        ),
    ] {
        let variant = format!("{{id: bad, plane: command, command: '{command}'}}");
        let mut meshbench = Meshbench::start_file(&study(&variant, "", ""), SHORT, |command| {
            command.env("PATH", format!("{}:/usr/bin:/bin", PROGRAMS.display()));
        });
        meshbench.expect_exit(Some(1));
        assert!(
            meshbench.printed().contains(cause),
            "{}",
            meshbench.printed()
        );
        assert!(meshbench.summary("runs").is_empty());
    }
}
