//! What stops `culvert proxy` from starting, and what it then says.

use std::fs;
use std::net::TcpListener;
use std::process::{Command, Stdio};

use culvert_testkit::certs::TestCa;
use tempfile::TempDir;

use crate::harness::proxy::Proxy;
use crate::harness::{SERVER, authorization, eventually};

pub(crate) const GOOD: &str =
    "version: 1\ncertDir: certs\ninbound: {listen: 127.0.0.1:0, ports: [port: 80]}\n";

/// A folder with good certificates, and `config` as `culvert.yaml`.
pub(crate) fn proxy_in_temp_dir(config: &str) -> (TempDir, Command) {
    let dir = tempfile::tempdir().unwrap();
    TestCa::new().write_dir(SERVER, dir.path().join("certs"));
    fs::write(dir.path().join("culvert.yaml"), config).unwrap();
    let mut command = Proxy::command();
    command.arg("--config").arg(dir.path().join("culvert.yaml"));
    (dir, command)
}

/// Checks that `command` fails without having been ready, with all of `parts` in its message.
#[track_caller]
pub(crate) fn assert_stops(command: &mut Command, parts: &[&str]) {
    struct Running(std::process::Child);
    impl Drop for Running {
        fn drop(&mut self) {
            let _ = self.0.kill();
            let _ = self.0.wait();
        }
    }
    let mut running = Running(
        command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    let status = eventually("the proxy to stop", || running.0.try_wait().unwrap());
    let log = std::io::read_to_string(running.0.stdout.take().unwrap()).unwrap();
    let message = std::io::read_to_string(running.0.stderr.take().unwrap()).unwrap();
    assert_eq!(status.code(), Some(1), "{message}");
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
    assert_eq!(message.matches("error:").count(), 1, "{message}");
    assert!(!log.contains("\"ready\""), "{log}");
}

#[test]
fn a_bad_configuration_is_named_with_its_line() {
    let (dir, mut command) = proxy_in_temp_dir(&format!("{GOOD}polices: rules\n"));
    assert_stops(&mut command, &["culvert.yaml:4:", "polices"]);
    fs::remove_file(dir.path().join("culvert.yaml")).unwrap();
    assert_stops(&mut command, &["culvert.yaml", "cannot be read"]);
}

#[test]
fn a_bad_or_missing_policy_is_named() {
    let (dir, mut command) = proxy_in_temp_dir(&format!("{GOOD}policies: rules.yaml\n"));
    assert_stops(&mut command, &["rules.yaml", "cannot be read"]);
    fs::write(
        dir.path().join("rules.yaml"),
        authorization("p", "{action: PERMIT}"),
    )
    .unwrap();
    assert_stops(&mut command, &["rules.yaml:5:", "PERMIT"]);
}

#[test]
fn an_unusable_key_is_named() {
    let (dir, mut command) = proxy_in_temp_dir(GOOD);
    let key = dir.path().join("certs/key.pem");
    fs::write(&key, TestCa::new().issue_for_names(&["other"]).key).unwrap();
    assert_stops(&mut command, &[key.to_str().unwrap(), "does not belong"]);
    // Unlike a file without permissions, a folder is unreadable for root too.
    fs::remove_file(&key).unwrap();
    fs::create_dir(&key).unwrap();
    assert_stops(&mut command, &[key.to_str().unwrap(), "cannot read"]);
}

#[test]
fn a_busy_port_is_named() {
    let holder = TcpListener::bind("127.0.0.1:0").unwrap();
    let busy = holder.local_addr().unwrap().to_string();
    for (listener, config) in [
        ("metrics", format!("{GOOD}metrics: {busy}")),
        ("inbound", GOOD.replace("127.0.0.1:0", &busy)),
        (
            "forward",
            format!("{GOOD}forwards: [{{listen: {busy}, to: 127.0.0.1:80, identity: {SERVER}}}]"),
        ),
    ] {
        let (_dir, mut command) = proxy_in_temp_dir(&config);
        assert_stops(&mut command, &[&busy, listener, "in use"]);
    }
}

#[test]
fn a_second_proxy_cannot_share_the_first_ones_port() {
    let (_dir, mut command) = proxy_in_temp_dir(GOOD);
    let first = Proxy::start(&mut command);
    let busy = first.listener("inbound").to_string();
    let (_dir, mut second) = proxy_in_temp_dir(&GOOD.replace("127.0.0.1:0", &busy));
    assert_stops(&mut second, &[&busy, "in use"]);
}

#[test]
fn istios_chart_is_told_what_is_missing() {
    assert_stops(
        Proxy::command().arg("ztunnel"),
        &["--config", "PROXY_MODE=dedicated"],
    );
    assert_stops(
        Proxy::command()
            .arg("ztunnel")
            .env("XDS_ADDRESS", "http://localhost:15010"),
        &["CA_ADDRESS"],
    );
}

#[test]
fn flags_override_the_file() {
    let (dir, mut command) = proxy_in_temp_dir(&format!(
        "{}policies: absent\n",
        GOOD.replace("certs", "absent")
    ));
    fs::write(dir.path().join("rules.yaml"), authorization("p", "{}")).unwrap();
    command
        .current_dir(&dir)
        .args(["--cert-dir", "certs", "--policies", "rules.yaml"]);
    let mut proxy = Proxy::start(&mut command);
    proxy.terminate();
    assert!(proxy.wait_for_exit().success());
}

#[test]
fn a_misspelt_variable_and_a_door_with_no_policy_are_warned_of() {
    let dir = tempfile::tempdir().unwrap();
    culvert_testkit::certs::TestCa::new().write_dir(crate::harness::SERVER, dir.path());
    let config = "version: 1\ncertDir: .\ninbound: {listen: '127.0.0.1:0', ports: [80]}";
    let mut command = Proxy::configured(&dir.path().join("culvert.yaml"), config);
    let proxy = Proxy::start(command.envs([
        ("CULVERT_MAX_CONECTIONS", "9"),
        ("CULVERT_SERVICE_PORT", "80"),
    ]));
    proxy.wait_for_log(&[
        "CULVERT_MAX_CONECTIONS",
        "did you mean CULVERT_MAX_CONNECTIONS?",
    ]);
    proxy.wait_for_log(&["there are no policies"]);
    assert_eq!(proxy.logged(&[r#""level":"warn""#]).len(), 2);
}
