//! Policy files that would widen access by accident, at start-up, on a reload and in `validate`.

use std::fs;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use rustix::fs::{CWD, Mode, mkfifoat};

use crate::harness::authorization;
use crate::harness::pair::{NO_POLICIES, Pair};
use crate::harness::proxy::Proxy;
use crate::startup::{GOOD, assert_stops, proxy_in_temp_dir};

const SERVICE: &str = "apiVersion: v1\nkind: Service\nmetadata: {name: a}\n";

/// What failed commands, templates and disks leave in a file.
const BLANKS: [&[u8]; 15] = [
    b"",
    b" \r\n\t\n",
    b"\xEF\xBB\xBF",
    b"\xFF\xFE\r\0\n\0",
    b"---\n",
    b"null\n",
    b"{}",
    b"[]",
    b"\0\0\0\0",
    b"# Generated. Do not edit.\n---\n# Source: policy.yaml\n",
    b"apiVersion: v1\nitems: []\nkind: List\nmetadata:\n  resourceVersion: \"\"\n",
    br#"{"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": 403}"#,
    br#"{"error": "unauthorized"}"#,
    br#"[{"message": "rate limit exceeded"}]"#,
    b"404: Not Found",
];

fn deny(name: &str, path: &str) -> String {
    let rule = format!("{{to: [operation: {{ports: ['8080'], paths: [{path}]}}]}}");
    authorization(name, &format!("{{action: DENY, rules: [{rule}]}}"))
}

/// The exit code and standard error of `culvert policy validate`.
fn validate(dir: &Path, arguments: &str) -> (i32, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_culvert"));
    command.env_clear().current_dir(dir);
    command
        .args(["policy", "validate"])
        .args(arguments.split(' '));
    let output = command.output().unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    (output.status.code().unwrap(), errors)
}

#[track_caller]
fn assert_invalid(dir: &Path, arguments: &str, part: &str) {
    let (code, errors) = validate(dir, arguments);
    assert!(code == 1 && errors.contains(part), "{code}: {errors}");
}

#[test]
fn a_blank_file_stops_the_proxy_alone_or_among_others() {
    let (dir, mut command) = proxy_in_temp_dir(&format!("{GOOD}policies: rules\n"));
    let path = |name| dir.path().join("rules").join(name);
    fs::create_dir(path("")).unwrap();
    for has_company in [false, true] {
        if has_company {
            fs::write(path("a.yaml"), deny("a", "/a")).unwrap();
        }
        for blank in BLANKS {
            fs::write(path("b.yaml"), blank).unwrap();
            assert_stops(&mut command, &["b.yaml"]);
            assert_invalid(dir.path(), "rules", "b.yaml");
        }
    }
    fs::write(path("b.yaml"), "").unwrap();
    assert_stops(command.arg("--policies").arg(path("b.yaml")), &["b.yaml"]);
}

#[test]
fn a_folder_needs_a_policy_or_the_statement_that_there_is_none() {
    let (dir, mut command) = proxy_in_temp_dir(&format!("{GOOD}policies: rules\n"));
    let path = |name| dir.path().join("rules").join(name);
    fs::create_dir(path("")).unwrap();
    let mut is_refused = |part| {
        assert_stops(&mut command, &["rules", part, "# no policies"]);
        assert_invalid(dir.path(), "rules", part);
    };
    is_refused("the folder holds no");
    fs::write(path("deny.txt"), deny("a", "/a")).unwrap();
    is_refused("the folder holds no");
    fs::write(path("service.yaml"), SERVICE).unwrap();
    is_refused("service.yaml");
    fs::write(path("kustomization.yaml"), "resources: [service.yaml]").unwrap();
    is_refused("nor any other holds");

    fs::write(
        path("none.yaml"),
        "\u{feff}# No policies: it is public.\r\n",
    )
    .unwrap();
    assert_eq!(validate(dir.path(), "--strict rules"), (0, String::new()));
    Proxy::start(&mut command);
}

#[test]
fn an_emptied_file_or_folder_keeps_the_last_good_rules() {
    let pair = Pair::start(&deny("a", "/admin"));
    let (proxy, rules) = (&pair.server.proxy, pair.server.path("policies/rules.yaml"));
    let (mut caller, mut application) = pair.connect();
    fs::write(&rules, "---\n").unwrap();
    proxy.wait_for_log(&["reload failed", "rules.yaml: the file holds no resource"]);
    assert_eq!(caller.get("/admin").status(), 403);
    fs::write(&rules, deny("b", "/b") + "\n---\n404: Not Found").unwrap();
    proxy.wait_for_log(&["reload failed", "not a Kubernetes resource"]);
    assert_eq!(caller.get("/admin").status(), 403);
    fs::remove_file(&rules).unwrap();
    proxy.wait_for_log(&["reload failed", "policies: the folder holds no"]);
    assert_eq!(caller.get("/admin").status(), 403);
    assert_eq!(proxy.metric("culvert_reload_failing", &[]), 1.0);

    pair.server.set_policies(NO_POLICIES);
    caller.send_get("/admin");
    application.serve();
    assert_eq!(caller.message().status(), 200);
}

#[test]
fn a_selector_needs_the_workloads_labels() {
    let selector = "{selector: {matchLabels: {app: web}}}";
    let policy = authorization("p", selector);
    let (dir, mut command) = proxy_in_temp_dir(&format!("{GOOD}policies: rules.yaml\n"));
    let write = |name, text: &str| fs::write(dir.path().join(name), text).unwrap();
    for enforced in [
        policy.clone(),
        policy.replace("foo", "istio-system"),
        policy.replace("AuthorizationPolicy", "PeerAuthentication"),
        policy.replace("AuthorizationPolicy", "RequestAuthentication"),
    ] {
        write("rules.yaml", &enforced);
        command.env("ISTIO_METAJSON_LABELS", "");
        assert_stops(&mut command, &["rules.yaml", "workload.labels"]);
        assert_invalid(
            dir.path(),
            "--config culvert.yaml -n foo",
            "workload.labels",
        );
    }
    drop(Proxy::start(command.env("ISTIO_METAJSON_LABELS", "{}")));
    command.env_remove("ISTIO_METAJSON_LABELS");

    let audit = authorization("q", &selector.replacen('{', "{action: AUDIT, ", 1));
    write("rules.yaml", &(policy.replace("foo", "other") + &audit));
    let proxy = Proxy::start(&mut command);
    write("rules.yaml", &policy);
    proxy.wait_for_log(&["reload failed", "foo/p has a selector"]);

    let stated = "workload: {namespace: foo, labels: {}}";
    write(
        "culvert.yaml",
        &format!("{GOOD}policies: rules.yaml\n{stated}"),
    );
    assert_eq!(validate(dir.path(), "--config culvert.yaml").0, 0);
    Proxy::start(&mut command);
}

#[test]
fn validate_fails_on_an_entry_that_would_stop_a_sidecar() {
    let dir = tempfile::tempdir().unwrap();
    let write = |name, text: &str| fs::write(dir.path().join(name), text).unwrap();
    let entry = "apiVersion: networking.istio.io/v1\nkind: ServiceEntry\n\
        metadata: {name: api, namespace: foo, labels: {istio.io/use-waypoint: out}}\n\
        spec: {hosts: [api.example.com], resolution: DNS, ports: [{number: 443, name: tls, protocol: TLS}]}\n";
    write("entry.yaml", entry);
    assert_eq!(validate(dir.path(), "--strict entry.yaml").0, 0);

    let with_config = "--config sidecar.yaml -n foo entry.yaml";
    write("sidecar.yaml", "version: 1");
    assert_invalid(dir.path(), with_config, "egress.gateways");
    let gateways = "[{name: out, address: 192.0.2.1, plaintext: true}]";
    write(
        "sidecar.yaml",
        &format!("version: 1\negress: {{gateways: {gateways}}}"),
    );
    assert_eq!(validate(dir.path(), with_config).0, 0);
    assert_invalid(
        dir.path(),
        "--config sidecar.yaml entry.yaml",
        "--namespace",
    );

    write("entry.yaml", &entry.replace("hosts", "host"));
    assert_invalid(dir.path(), "entry.yaml", "did you mean `hosts`?");
}

#[test]
fn an_invisible_character_is_named() {
    let (dir, mut command) = proxy_in_temp_dir(&GOOD.replace("certDir: ", "certDir:\u{a0}"));
    assert_stops(&mut command, &["culvert.yaml:2:", "no-break space"]);
    let pasted = deny("a", "/admin\u{200b}");
    fs::write(dir.path().join("rules.yaml"), pasted).unwrap();
    assert_invalid(dir.path(), "rules.yaml", "U+200B (zero-width space)");
}

#[test]
fn sighup_reloads_and_keeps_connections() {
    let pair = Pair::start(&deny("a", "/a"));
    let proxy = &pair.server.proxy;
    let (mut caller, _application) = pair.connect();
    proxy.reload(|| {
        let both = deny("a", "/a") + &deny("b", "/b");
        fs::write(pair.server.path("policies/rules.yaml"), both).unwrap();
        proxy.hang_up();
    });
    proxy.wait_for_log(&["SIGHUP"]);
    assert_eq!(caller.get("/b").status(), 403);
}

#[test]
fn sighup_does_not_end_a_proxy_that_is_still_reading_its_configuration() {
    let (dir, mut command) = proxy_in_temp_dir("");
    let config = dir.path().join("culvert.yaml");
    fs::remove_file(&config).unwrap();
    mkfifoat(CWD, &config, Mode::RWXU).unwrap();
    let proxy = Proxy::spawn(&mut command);
    // This returns once the proxy has opened the other end.
    let mut pipe = fs::File::create(&config).unwrap();
    proxy.hang_up();
    pipe.write_all(GOOD.as_bytes()).unwrap();
    drop(pipe);
    proxy.wait_for_log(&[r#""message":"ready""#]);
    proxy.wait_for_log(&["SIGHUP"]);
}
