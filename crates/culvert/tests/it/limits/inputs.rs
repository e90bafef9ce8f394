//! Tokens, key sets and policy files that are too large.

use std::fs;

use super::Fixture;
use crate::harness::pair::Server;
use crate::harness::resource;
use crate::harness::usage::MIB;
use crate::harness::wire::Application;
use crate::rules::{bearer, check_tokens, deny_path};

#[test]
fn a_token_is_refused_past_the_size_of_a_head() {
    let mut fixture = Fixture::start(&check_tokens(), &[]);
    for (subject, status) in [(10_000, 200), (50_000, 431)] {
        let mut caller = fixture.server.call_in_plaintext();
        let token = bearer(&"a".repeat(subject));
        caller.offer(format!(
            "GET / HTTP/1.1\r\nHost: a\r\nAuthorization: {token}\r\n\r\n"
        ));
        assert_eq!(caller.message().status(), status);
    }
    fixture.server.proxy.wait_for_hit("header_size");
    fixture.expect_neighbour_served();
}

#[test]
fn a_key_set_past_its_limits_admits_no_token() {
    let (mut fixture, issuer) = (
        Fixture::start(&check_tokens(), &[]),
        Application::bind("127.0.0.1:0"),
    );
    let rule = format!(
        "{{issuer: test, jwksUri: 'http://{}/', timeout: 30s}}",
        issuer.address()
    );
    fixture.server.set_policies(&resource(
        "RequestAuthentication",
        "jwt",
        &format!("{{jwtRules: [{rule}]}}"),
    ));

    let key = format!(r#"{{"kty":"oct","k":"{}"}}"#, "A".repeat(44));
    let sets = [
        vec![key.as_str(); 257].join(","),
        key.clone() + &" ".repeat(MIB),
    ];
    for (keys, failures) in sets.into_iter().zip([1.0, 2.0]) {
        let mut wire = issuer.accept();
        wire.head();
        wire.offer(format!("HTTP/1.0 200 OK\r\n\r\n{{\"keys\":[{keys}]}}"));
        drop(wire);
        fixture
            .server
            .proxy
            .wait_for_metric("culvert_jwks_fetches_total", &["failure"], failures);
    }
    let mut caller = fixture.server.call_in_plaintext();
    caller.send(format!(
        "GET / HTTP/1.1\r\nHost: a\r\nAuthorization: {}\r\n\r\n",
        bearer("a")
    ));
    assert_eq!(caller.message().status(), 401);
    fixture.expect_neighbour_served();
}

#[test]
fn a_policy_file_past_its_limit_leaves_the_last_one_in_force() {
    let server = Server::start(&deny_path("/admin"));
    let file = fs::File::create(server.path("policies/huge.yaml")).unwrap();
    file.set_len(65 * MIB as u64).unwrap();
    server.proxy.wait_for_log(&["reload failed", "64 MiB"]);
    server
        .proxy
        .wait_for_metric("culvert_reload_failing", &[], 1.0);
    assert_eq!(server.call_in_plaintext().get("/admin").status(), 403);
}
