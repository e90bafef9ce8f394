//! What the commands for Kubernetes do before, or without, a cluster.
//! `deploy/cluster/bench-check.sh` tries them against a real one.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::mpsc;
use std::{fs, thread};

use culvert_results::RunResult;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{Meshbench, PROGRAMS, eventually};

#[test]
fn a_dry_run_needs_no_kubectl_and_stays_in_labelled_namespaces() {
    let arguments =
        "encryption --dry-run --repository registry.example/x --tag 7 --envoy-image envoy:1";
    let mut meshbench = Meshbench::start_with(arguments, |command| {
        command.env("PATH", "");
    });
    meshbench.expect_exit(Some(0));
    assert!(!meshbench.out("").exists());
    let printed = meshbench.printed() + &meshbench.again("load --dry-run --pods 3", 0);
    let mut namespace = Value::Null;
    for object in serde_saphyr::from_multiple::<Value>(&printed).unwrap() {
        let metadata = &object["metadata"];
        if object["kind"] == "Namespace" {
            assert_eq!(
                metadata["labels"]["app.kubernetes.io/managed-by"],
                "meshbench"
            );
            namespace = metadata["name"].clone();
        } else {
            assert_eq!(metadata["namespace"], namespace, "{object}");
        }
    }
    for expected in [
        "registry.example/x/culvert:7",
        "envoy:1",
        "# Linkerd, across nodes",
        "completions: 3",
    ] {
        assert!(printed.contains(expected), "{expected}");
    }
}

#[test]
fn the_targets_are_not_judged_in_a_cluster() {
    let mut meshbench = Meshbench::start("efficiency --dry-run");
    meshbench.expect_exit(Some(1));
    assert!(meshbench.printed().contains("run `encryption`"));
}

#[test]
fn the_current_context_is_never_assumed() {
    let mut meshbench = Meshbench::start("encryption");
    meshbench.expect_exit(Some(1));
    assert!(meshbench.printed().contains("never assumed"));
    assert!(meshbench.again("load", 1).contains("never assumed"));
    for command in [
        "run encryption --context=",
        "load --context=",
        "cleanup --context=",
        "cleanup",
    ] {
        assert!(meshbench.again(command, 2).contains("--context"));
    }
}

/// Keeps what it is asked to create, starts no pod, and deletes nothing. The pods that it lists and
/// what their agents print are in files beside it, unless one of those names a real agent to run.
const KUBECTL: &str = r#"#!/bin/sh
case "$*" in
*" create "*) cat >"$0.new" && mv "$0.new" "$0.created" && echo '{"status": {"allowed": true}}' ;;
*" delete "*) for word; do case $word in meshbench-*) echo "namespace/$word" ;; esac; done ;;
*" namespaces "*) cat "$0.namespaces" ;;
*" pods,events "*) cat "$0.pods" 2>/dev/null || echo '{"items": []}' ;;
*" exec "*) [ -e "$0.agent" ] && cd / && unset TOKEN && exec "$(cat "$0.agent")" agent load
    echo ready; read -r arguments; echo 0; read -r start; cat "$0.result" ;;
*) echo '{"items": []}' ;;
esac
"#;

/// A folder that holds [`KUBECTL`].
fn mock_cluster() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let file = |name: &str| dir.path().join(name);
    fs::write(file("script"), KUBECTL).unwrap();
    // A program that this process had written could still be open in another test's child.
    let mut install = Command::new("install");
    assert!(
        install
            .args([file("script"), file("kubectl")])
            .status()
            .unwrap()
            .success()
    );
    dir
}

fn meshbench_in(dir: &TempDir, arguments: &str) -> Command {
    let mut command = Command::new(PROGRAMS.join("meshbench"));
    command.args(arguments.split(' ')).arg("--context=test");
    command
        .current_dir(dir)
        .env("PATH", format!("{}:/usr/bin:/bin", dir.path().display()));
    command
}

#[test]
fn load_fails_if_a_pod_did_not_finish_or_missed_the_start_of_a_judged_run() {
    let dir = mock_cluster();
    let pod = json!({
        "kind": "Pod",
        "metadata": {"name": "client-0", "namespace": "n", "labels": {"app": "client"}},
        "status": {"phase": "Running", "podIP": "127.0.0.1", "podIPs": [{"ip": "127.0.0.1"}]},
    });
    fs::write(
        dir.path().join("kubectl.pods"),
        json!({"items": [pod]}).to_string(),
    )
    .unwrap();
    let whole: Value = serde_json::from_str(&RunResult::default().to_json()).unwrap();
    let (passed, late) = (
        json!([{"Rule": "p99<1s", "Measured": 0.1, "Passed": true}]),
        "2000-01-01T00:00:00Z",
    );
    for (changes, code, expected) in [
        (json!({"Thresholds": passed}), 0, ""),
        (json!({"StartTime": late}), 0, ""),
        (
            json!({"Unfinished": "It was stopped."}),
            1,
            "did not finish",
        ),
        (
            json!({"Thresholds": passed, "StartTime": late}),
            1,
            "missed the start",
        ),
    ] {
        let mut result = whole.as_object().unwrap().clone();
        result.extend(changes.as_object().unwrap().clone());
        fs::write(dir.path().join("kubectl.result"), json!(result).to_string()).unwrap();
        let mut load = meshbench_in(&dir, "load --pods=1 http://127.0.0.1:1/");
        let output = load.output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(code), "{changes}: {log}");
        assert!(log.contains(expected), "{changes}: {log}");
    }
}

#[test]
fn a_mix_and_its_files_reach_every_pod_and_each_row_is_sent_once() {
    let (dir, server) = (mock_cluster(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = server.local_addr().unwrap();
    let (sender, requests) = mpsc::channel();
    thread::spawn(move || {
        for mut stream in server.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            sender
                .send(String::from_iter(lines.take_while(|line| line != "END")))
                .unwrap();
            let _ = stream.write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\ndata: a\n\n");
        }
    });
    let pods = [0, 1].map(|index| {
        json!({
            "kind": "Pod",
            "metadata": {"name": format!("client-{index}"), "namespace": "n", "labels": {"app": "client"}},
            "status": {"phase": "Running", "podIP": "127.0.0.1", "podIPs": [{"ip": "127.0.0.1"}]},
        })
    });
    fs::create_dir(dir.path().join("api")).unwrap();
    for (name, text) in [
        ("kubectl.pods", json!({"items": pods}).to_string()),
        (
            "kubectl.agent",
            PROGRAMS.join("meshbench").display().to_string(),
        ),
        (
            "api/mix",
            format!("# @name put\nPUT http://{address}/{{id}}\n@body"),
        ),
        ("api/body", "{env:TOKEN}\nEND\n".into()),
        ("ids.csv", "id\n1\n2\n3\n4".into()),
    ] {
        fs::write(dir.path().join(name), text).unwrap();
    }
    let mut load = meshbench_in(&dir, "load --pods=2 --connections=2 --env=TOKEN --out=out");
    load.args(["--", "-n=2", "-sse", "-targets", "api/mix", "-data"])
        .arg(dir.path().join("ids.csv"));
    let path = format!(
        "{}:{}:/usr/bin:/bin",
        dir.path().display(),
        PROGRAMS.display()
    );
    let output = load
        .env("TOKEN", "hunter2")
        .env("PATH", path)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stdout).contains("put: 4 calls, 0 failed"));

    let mut requests = Vec::from_iter(requests.try_iter());
    requests.sort();
    assert_eq!(
        Vec::from_iter(requests.iter().map(|it| &it[4..6])),
        ["/1", "/2", "/3", "/4"]
    );
    assert!(requests.iter().all(|it| it.ends_with("hunter2")));
    let merged = RunResult::read(dir.path().join("out/result.json")).unwrap();
    assert!(merged.streams.unwrap().events == 4 && !merged.to_json().contains("hunter2"));
}

#[test]
fn cleanup_leaves_a_run_alone_until_it_is_known_to_have_ended() {
    let dir = mock_cluster();
    let file = |name: &str| dir.path().join(name);
    let meshbench = |arguments: &str| meshbench_in(&dir, arguments);
    let cleanup = |flags: &str| {
        let output = meshbench(format!("cleanup {flags}").trim())
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };

    let mut running = meshbench("load").spawn().unwrap();
    let ours = eventually("a namespace is made", || {
        assert_eq!(running.try_wait().unwrap(), None);
        let list: Value = serde_json::from_slice(&fs::read(file("kubectl.created")).ok()?).unwrap();
        Some(list["items"][0].clone()).filter(|first| first["kind"] == "Namespace")
    });
    let name = ours["metadata"]["name"].as_str().unwrap();
    let theirs = json!({"metadata": {
        "name": "meshbench-far-1",
        "labels": {"meshbench-run": "far"},
        "annotations": {"meshbench-owner": "another-boot/pid:[1] 1 1"},
    }});
    let list = |items: &[&Value]| {
        fs::write(
            file("kubectl.namespaces"),
            json!({"items": items}).to_string(),
        )
        .unwrap()
    };
    list(&[&ours, &theirs]);
    let printed = [cleanup(""), cleanup("--all")];
    running.kill().unwrap();
    running.wait().unwrap();
    for expected in [
        "nothing to remove",
        "it is running",
        "Left run far: it was started elsewhere",
    ] {
        assert!(printed[0].contains(expected), "{}", printed[0]);
    }
    assert_eq!(printed[1], format!("Removed {name}, meshbench-far-1\n"));
    assert!(cleanup("").starts_with(&format!("Removed {name}\nLeft run far")));
    list(&[&theirs]);
    assert_eq!(cleanup("--run far"), "Removed meshbench-far-1\n");
}
