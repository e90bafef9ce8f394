//! What a running proxy says of the rules that it enforces.

use std::net::Ipv4Addr;
use std::process::Command;

use serde_json::{Value, json};

use crate::harness::pair::Server;
use crate::harness::wire::{Message, Wire};
use crate::harness::{CLIENT, authorization};
use crate::rules::{check_tokens, deny_path, expired_bearer};

fn with_api_key() -> String {
    let rule = "{to: [operation: {paths: ['/api/*']}], \
                when: [{key: 'request.headers[x-api-key]', values: [sesame]}]}";
    authorization("keyed", &format!("{{rules: [{rule}]}}"))
}

fn ask(server: &Server, start: &str, body: &str) -> Message {
    let mut wire = Wire::connect(server.proxy.listener("admin"));
    let length = body.len();
    wire.offer(format!(
        "{start} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n{body}"
    ));
    wire.message()
}

/// The exit code and all the output of `culvert policy explain`.
fn explain(server: &Server, args: &[&str]) -> (i32, String) {
    let admin = server.proxy.listener("admin").to_string();
    let output = Command::new(env!("CARGO_BIN_EXE_culvert"))
        .args(["policy", "explain", "--admin", &admin])
        .args(args)
        .output()
        .unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat());
    (output.status.code().unwrap(), text.unwrap())
}

#[test]
fn the_dump_has_the_rules_in_force_and_not_those_of_a_rejected_edit() {
    let server = Server::start(&[with_api_key(), check_tokens()].join("\n---\n"));
    let in_force = || {
        let text = ask(&server, "GET /config_dump", "").body;
        assert!(
            !text.contains("sesame") && !text.contains("\"k\""),
            "{text}"
        );
        serde_json::from_str::<Value>(&text).unwrap()["rulesInForce"][0].take()
    };
    let rules = in_force();
    assert_eq!(rules["workloads"], json!(["foo/httpbin"]));
    assert_eq!(rules["authorizationPolicies"][0]["name"], "keyed");
    assert_eq!(rules["jwtRules"][0]["issuer"], "test");

    std::fs::write(server.path("policies/rules.yaml"), "kind: [").unwrap();
    let policies = [r#"files="policies""#];
    (server.proxy).wait_for_metric("culvert_reload_failing", &policies, 1.0);
    assert_eq!(in_force(), rules);
    server.set_policies(&deny_path("/admin"));
    assert_eq!(in_force()["authorizationPolicies"][0]["action"], "DENY");
}

#[test]
fn a_verdict_is_explained_under_the_rules_in_force_and_no_key_shows() {
    let server = Server::start(&[with_api_key(), check_tokens()].join("\n---\n"));
    let request = [
        "--port",
        "8080",
        "--principal",
        CLIENT,
        "--path",
        "/api/./a",
    ];
    let with = |more: &[&str]| explain(&server, &[&request, more].concat());

    let (code, text) = with(&["-H", "x-api-key: guess", "--expect", "allow"]);
    assert_eq!(code, 1, "{text}");
    assert!(text.starts_with("deny: no ALLOW rule matched"), "{text}");
    assert!(text.contains("header x-api-key does not meet"), "{text}");
    assert!(!text.contains("sesame"), "{text}");
    let (code, text) = with(&["-H", "x-api-key: sesame", "--pod", "foo/httpbin"]);
    assert_eq!(code, 0, "{text}");
    assert!(text.starts_with("allow: allowed by foo/keyed"), "{text}");
    assert!(text.contains("receives: GET /api/a\n"), "{text}");
    let expired = format!("authorization: {}", expired_bearer());
    assert!(with(&["-H", &expired]).1.starts_with("unauthenticated:"));
    assert_eq!(server.proxy.metric("culvert_http_requests_total", &[]), 0.0);

    // What would get 400 on an inspected port passes on any other.
    let odd = ["--port", "8080", "--path", "/%00"];
    assert!(explain(&server, &odd).1.starts_with("bad_request:"));
    server.set_policies("");
    let (_, text) = explain(&server, &odd);
    assert!(text.starts_with("allow:") && text.contains("not inspected"));
}

#[test]
fn the_filters_that_come_before_policy_count_too() {
    let rule = "{when: [{key: 'request.headers[upgrade]', values: ['*']}]}";
    let server = Server::start(&authorization("upgrades", &format!("{{rules: [{rule}]}}")));
    for (method, path, header, decision) in [
        ("GET", "/", "upgrade: websocket", "allow"),
        ("GET", "/", "upgrade: h2c", "deny"),
        ("CONNECT", "/", "upgrade: websocket", "bad_request"),
        ("GET", "/é", "upgrade: websocket", "bad_request"),
        ("GET", "/", "content-length: -1", "bad_request"),
    ] {
        let request = ["--port", "8080", "-X", method, "--path", path, "-H", header];
        let (_, text) = explain(&server, &request);
        assert!(text.starts_with(decision), "{request:?}: {text}");
    }
}

#[test]
fn the_verdict_behind_a_provider_can_be_explained() {
    let custom = "{action: CUSTOM, provider: {name: gate}, rules: [{}]}";
    let server = Server::start_with(
        Ipv4Addr::LOCALHOST.into(),
        &(authorization("external", custom) + &deny_path("/admin")),
        "extensionProviders: [{name: gate, envoyExtAuthzGrpc: {service: 127.0.0.1, port: 9}}]",
    );
    let with = |more: &[&str]| explain(&server, &[&["--port", "8080"], more].concat()).1;
    assert!(with(&["--path", "/"]).contains("--provider-allows"));
    assert!(with(&["--path", "/", "--provider-allows"]).starts_with("allow"));
    let text = with(&["--path", "/admin", "--provider-allows"]);
    assert!(
        text.starts_with("deny") && !text.contains("external"),
        "{text}"
    );
}

#[test]
fn a_bad_question_is_told_what_is_wrong() {
    let server = Server::start("");
    let huge = format!(r#"{{"port": 8080, "path": "/{}"}}"#, "a".repeat(300_000));
    for (body, status, hint) in [
        (r#"{"port": 8080}"#, 200, r#""decision": "allow""#),
        ("{}", 400, "missing field `port`"),
        (r#"{"port": 8080, "paht": "/"}"#, 400, "unknown field"),
        (r#"{"port": 9}"#, 400, "port 9 is not exposed"),
        (r#"{"port": 8080, "pod": "a/b"}"#, 400, "does not serve"),
        (r#"{"port": 8080, "method": "G T"}"#, 400, "valid method"),
        (&huge, 400, "limit"),
    ] {
        let answer = ask(&server, "POST /explain", body);
        assert_eq!(answer.status(), status, "{}", answer.body);
        assert!(answer.body.contains(hint), "{}", answer.body);
    }
    assert_eq!(ask(&server, "GET /explain", "").status(), 405);
    assert_eq!(explain(&server, &["--port", "9"]).0, 2);
}
