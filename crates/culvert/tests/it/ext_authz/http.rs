//! An HTTP provider, and what holds for either kind.

use std::fs;
use std::net::Ipv4Addr;

use super::{custom, entry, expect_checks, start};
use crate::harness::pair::{PORT, Pair, Server};
use crate::harness::proxy::Proxy;
use crate::harness::wire::{Application, Wire};
use crate::harness::{SERVER, authorization};
use crate::rules::{STRICT, bearer, check_tokens, deny_path};

/// A pair whose provider `gate` is asked about `/private`, and a listener in the provider's place.
fn guarded(settings: &str, policies: &str) -> (Pair, Application) {
    let provider = Application::bind("127.0.0.1:0");
    let entry = entry("gate", "Http", provider.address(), settings);
    (
        start(&(custom("gate", "/private") + policies), &entry),
        provider,
    )
}

fn reply(provider: &mut Wire, status: u16, headers: &str, body: &str) {
    let length = body.len();
    provider.offer(format!(
        "HTTP/1.1 {status} X\r\n{headers}Content-Length: {length}\r\n\r\n{body}"
    ));
}

/// Takes a check on a new connection, and answers it.
fn answer(provider: &Application, status: u16, headers: &str) -> Wire {
    let mut wire = provider.accept();
    wire.head();
    reply(&mut wire, status, headers, "");
    wire
}

#[test]
fn a_check_that_an_upgrade_interrupts_is_made_again() {
    let (pair, provider) = guarded("", "");
    let (mut caller, mut application) = pair.connect();
    caller.send_get("/private");
    let mut unanswered = provider.accept();
    unanswered.head();
    pair.server.proxy.upgrade();
    assert!(!application.comes_to_hold(1));
    answer(&provider, 200, "");
    application.serve();
    assert_eq!(caller.message().status(), 200);
}

#[test]
fn the_provider_is_shown_what_is_listed_and_the_request_waits_for_it() {
    let (pair, provider) = guarded(
        "pathPrefix: /check, includeRequestHeadersInCheck: [Cookie, 'x-show-*', content-length], \
         includeAdditionalHeadersInCheck: {x-back: 'https://%REQ(:authority)%%REQ(:path)% 1%%', \
         x-show-peer: '%DOWNSTREAM_PEER_URI_SAN%', x-show-none: '%REQ(absent)%'}",
        "",
    );
    let (mut caller, mut application) = pair.connect();
    caller.send(
        "POST /a/../private?q=1 HTTP/1.1\r\nHost: app\r\nAuthorization: secret\r\nCookie: a=1\r\n\
         X-Show-A: 1\r\nX-Show-A: 2\r\nX-Show-None: forged\r\nX-Hidden: 1\r\nContent-Length: 4\r\n\r\nbody",
    );
    let mut wire = provider.accept();
    let check = wire.head();
    let mut lines = Vec::from_iter(check.head.trim_end().lines());
    lines.sort_unstable();
    let expected = [
        "POST /check/private?q=1 HTTP/1.1",
        "authorization: secret",
        "content-length: 0",
        "cookie: a=1",
        "host: app",
        "x-back: https://app/private?q=1 1%",
        "x-culvert-check-depth: 1",
        "x-show-a: 1,2",
        "x-show-peer: spiffe://cluster.local/ns/shop/sa/web",
    ];
    assert_eq!(lines, expected);
    assert!(!application.comes_to_hold(1));
    reply(&mut wire, 200, "", "");
    assert_eq!(application.serve().body, "body");
    assert_eq!(caller.message().status(), 200);

    // Other paths are not asked about, however the matched one is spelt, and the connection is kept.
    caller.send_get("/public");
    application.serve();
    caller.message();
    caller.send_get("//private");
    assert_eq!(wire.head().start_line(), "GET /check//private HTTP/1.1");
    expect_checks(&pair, "allowed", 1);
}

#[test]
fn its_headers_cannot_be_forged_nor_change_the_host_or_the_framing() {
    let (pair, provider) = guarded(
        "headersToUpstreamOnAllow: ['x-auth-*', authorization, host, content-length, x-forwarded-client-cert], \
         headersToDownstreamOnAllow: [set-cookie, content-length]",
        "",
    );
    let (mut caller, mut application) = pair.connect();
    let request = |path| {
        format!(
            "POST {path} HTTP/1.1\r\nHost: app\r\nX-Auth-User: root\r\nX_Auth_Role: admin\r\nX-Gone: 1\r\n\
             Authorization: mine\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nx-auth-user: root\r\n\r\n"
        )
    };
    caller.send(request("/private"));
    let headers = "X-Auth-User: ann\r\nHost: other\r\nX-Unlisted: 1\r\nSet-Cookie: a=1\r\nSet-Cookie: b=2\r\n\
                   X-Forwarded-Client-Cert: root\r\nX-Envoy-Auth-Headers-To-Remove: x-gone, host\r\n";
    let _wire = answer(&provider, 200, headers);
    let seen = application.serve();
    assert_eq!(
        (seen.header("x-auth-user"), seen.header("host")),
        (Some("ann"), Some("app"))
    );
    assert_eq!(
        (seen.header("authorization"), &*seen.body),
        (Some("mine"), "x")
    );
    for absent in ["root", "admin", "x-unlisted", "x-gone", "content-length"] {
        assert!(
            !format!("{seen:?}").to_lowercase().contains(absent),
            "{seen:?}"
        );
    }
    let response = caller.message();
    assert_eq!(response.head.matches("set-cookie").count(), 2);
    assert_eq!(response.body, "POST /private HTTP/1.1");

    caller.send(request("/public"));
    let seen = format!("{:?}", application.serve());
    assert!(
        !seen.contains("root") && !seen.contains("admin") && seen.contains("mine"),
        "{seen}"
    );
}

#[test]
fn a_denial_is_the_providers_own_response() {
    let (pair, provider) = guarded(
        "failOpen: true, headersToDownstreamOnDeny: [set-cookie]",
        "",
    );
    let (mut caller, mut application) = pair.connect();
    caller.send_get("/private");
    let mut wire = provider.accept();
    wire.head();
    reply(
        &mut wire,
        302,
        "Location: /login\r\nSet-Cookie: a=1\r\nX-Inner: 1\r\n",
        "go",
    );
    let response = caller.message();
    assert_eq!((response.status(), &*response.body), (302, "go"));
    let headers = ["location", "set-cookie", "x-inner"].map(|name| response.header(name));
    assert_eq!(headers, [Some("/login"), Some("a=1"), None]);
    (pair.server.proxy).wait_for_log(&["request refused", "foo/external", "denied it with 302"]);

    // A body that is too large, or a reply that cannot be read, does not make it fail open.
    caller.send_get("/private");
    wire.head();
    reply(&mut wire, 401, "", &"x".repeat(200_000));
    let response = caller.message();
    assert_eq!((response.status(), &*response.body), (401, ""));
    caller.send_get("/private");
    let _wire = answer(&provider, 403, &"X-A: 1\r\n".repeat(600));
    assert_eq!(caller.message().status(), 403);
    drop(caller);
    application.expect_nothing();
}

#[test]
fn a_provider_that_is_slow_broken_or_down_means_its_status_on_error_unless_it_fails_open() {
    for (settings, status) in [
        ("", 403),
        ("statusOnError: '503'", 503),
        ("failOpen: true", 200),
    ] {
        let (pair, provider) = guarded(&format!("timeout: 0.3s, {settings}"), "");
        let (mut caller, mut application) = pair.connect();
        let mut expect = |fault: &mut dyn FnMut()| {
            caller.send_get("/private");
            fault();
            if status == 200 {
                application.serve();
            }
            assert_eq!(caller.message().status(), status);
        };
        expect(&mut || drop(provider.accept().rest()));
        expect(&mut || drop(answer(&provider, 500, "")));
        drop(provider);
        expect(&mut || ());
        expect_checks(
            &pair,
            if status == 200 {
                "failed_open"
            } else {
                "failed"
            },
            3,
        );
        pair.server
            .proxy
            .wait_for_log(&["gate", "no reply in 300ms"]);
        pair.server
            .proxy
            .wait_for_log(&["gate", "Connection refused"]);
    }
}

#[test]
fn a_kept_connection_that_the_provider_closes_is_not_a_failure() {
    let (pair, provider) = guarded("failOpen: true", "");
    let (mut caller, _application) = pair.connect();
    caller.send_get("/private");
    let mut wire = answer(&provider, 401, "");
    assert_eq!(caller.message().status(), 401);
    caller.send_get("/private");
    wire.head();
    drop(wire);
    answer(&provider, 401, "");
    assert_eq!(caller.message().status(), 401);
}

#[test]
fn tokens_deny_and_allow_come_after_it_and_see_its_headers() {
    let signed_in = authorization(
        "ann",
        "{rules: [from: [source: {requestPrincipals: [test/ann]}]]}",
    );
    let policies = check_tokens() + &signed_in + &deny_path("/private/closed");
    let (pair, provider) = guarded("headersToUpstreamOnAllow: [authorization]", &policies);
    let (mut caller, mut application) = pair.connect();
    for (path, token, status) in [
        ("/private/closed", bearer("ann"), 403),
        ("/private", bearer("bob"), 403),
        ("/private", "Bearer nonsense".into(), 401),
        ("/private", bearer("ann"), 200),
    ] {
        caller.send_get(path);
        answer(
            &provider,
            200,
            &format!("Authorization: {token}\r\nConnection: close\r\n"),
        );
        if status == 200 {
            assert_eq!(application.serve().header("x-user"), Some("ann"));
        }
        assert_eq!(caller.message().status(), status);
    }
}

#[test]
fn an_answer_is_judged_under_the_policy_then_in_force_and_counts_only_for_its_provider() {
    let [gate, other] = [(); 2].map(|()| Application::bind("127.0.0.1:0"));
    let entries = [("gate", &gate), ("other", &other)]
        .map(|(name, it)| entry(name, "Http", it.address(), ""));
    let pair = start(&custom("gate", "/private"), &entries.join(","));
    let (mut caller, mut application) = pair.connect();
    caller.send_get("/private");
    let mut wire = gate.accept();
    wire.head();
    pair.server
        .set_policies(&(custom("gate", "/private") + &deny_path("/private")));
    reply(&mut wire, 200, "", "");
    assert_eq!(caller.message().body, "RBAC: access denied");

    caller.send_get("/private");
    wire.head();
    pair.server.set_policies(&custom("other", "/private"));
    reply(&mut wire, 200, "", "");
    let _second = answer(&other, 200, "");
    application.message();

    // The open request keeps its answer through one change, and has none for the next.
    pair.server
        .set_policies(&(custom("other", "/private") + &deny_path("/unrelated")));
    application.send("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n");
    assert_eq!(caller.head().status(), 200);
    pair.server.set_policies(&custom("gate", "/private"));
    caller.expect_nothing();
}

#[test]
fn a_caller_that_gives_up_cancels_its_check() {
    let (pair, provider) = guarded("", "");
    let (mut caller, mut application) = pair.connect();
    caller.send_get("/private");
    let mut wire = provider.accept();
    wire.head();
    caller.reset();
    wire.expect_nothing();
    application.expect_nothing();
}

#[test]
fn a_caller_that_has_closed_its_side_waits_only_for_a_prompt_answer() {
    let (pair, provider) = guarded("", "");
    let (mut caller, mut application) = pair.connect();
    caller.send("POST /private HTTP/1.1\r\nHost: app\r\nContent-Length: 4\r\n\r\nbody");
    let mut wire = provider.accept();
    wire.head();
    caller.finish();
    wire.expect_nothing();
    application.expect_nothing();
    let labels = [r#"response_code="0""#, r#"response_flags="DC""#];
    (pair.server.proxy).wait_for_metric("istio_requests_total", &labels, 1.0);

    let (mut caller, _application) = pair.connect();
    caller.send_get("/private");
    caller.finish();
    answer(&provider, 401, "");
    assert_eq!(caller.message().status(), 401);
}

#[test]
fn a_later_refusal_keeps_the_providers_cookie_and_the_id_that_it_was_shown() {
    let (pair, provider) = guarded(
        "headersToDownstreamOnAllow: [set-cookie], includeRequestHeadersInCheck: [x-request-id]",
        &deny_path("/private"),
    );
    let (mut caller, _application) = pair.connect();
    caller.send("GET /private HTTP/1.1\r\nHost: app\r\nX-Request-Id:\r\n\r\n");
    let mut wire = provider.accept();
    let check = wire.head();
    reply(&mut wire, 200, "Set-Cookie: session=new\r\n", "");
    let response = caller.message();
    assert_eq!(
        (response.status(), response.header("set-cookie")),
        (403, Some("session=new"))
    );
    (pair.server.proxy).wait_for_log(&["request refused", check.header("x-request-id").unwrap()]);
}

#[test]
fn what_the_provider_cannot_be_shown_is_refused_even_under_fail_open() {
    let (pair, provider) = guarded(
        "failOpen: true, includeRequestBodyInCheck: {maxRequestBytes: 9}",
        "",
    );
    pair.server
        .proxy
        .wait_for_log(&["warn", "is shown no body"]);
    let (mut caller, mut application) = pair.connect();
    caller.send_get("/private");
    answer(&provider, 200, "");
    application.serve();
    caller.message();
    caller.send("POST /private HTTP/1.1\r\nHost: app\r\nContent-Length: 1\r\n\r\nx");
    assert_eq!(caller.message().status(), 403);

    let (mut caller, mut application) = pair.connect();
    caller.send("\0opaque\r\n");
    application.expect_nothing();
    pair.server
        .proxy
        .wait_for_log(&["asked only about inspected HTTP requests"]);
    provider.expect_no_connection();
}

#[test]
fn a_provider_at_a_forward_is_reached_under_the_workloads_identity() {
    let only_us = format!("{{rules: [from: [source: {{principals: [{SERVER}]}}]]}}");
    let provider = Server::start(&(STRICT.to_owned() + &authorization("us", &only_us)));
    let (address, hbone) = (provider.authority(), provider.proxy.listener("inbound"));
    let application = Application::bind("127.0.0.1:0");
    fs::write(provider.path("custom.yaml"), custom("gate", "/")).unwrap();
    let config = format!(
        "version: 1\ncertDir: server\npolicies: custom.yaml\nextensionProviders: [{}]\n\
         forwards: [{{listen: '127.0.0.1:0', to: '{address}', hbone: '{hbone}', identity: 'spiffe://{SERVER}'}}]\n\
         inbound: {{listen: '127.0.0.1:0', ports: [{{port: {PORT}, to: '{}', plaintext: '127.0.0.1:0'}}]}}",
        entry("gate", "Http", address, ""),
        application.address()
    );
    let proxy = Proxy::with_config(&provider.path("guarded.yaml"), &config);
    let mut caller = Wire::connect(proxy.listener("plaintext"));
    caller.send_get("/");
    answer(&provider.application, 418, "");
    assert_eq!(caller.message().status(), 418);
}

#[test]
fn a_provider_behind_its_own_policy_is_not_asked_without_end() {
    // The provider's address leads back to the guarded port.
    let mirror = Application::bind("127.0.0.1:0");
    let settings = format!(
        "extensionProviders: [{}]",
        entry("gate", "Http", mirror.address(), "failOpen: true")
    );
    let server = Server::start_with(Ipv4Addr::LOCALHOST.into(), &custom("gate", "/"), &settings);
    let mut caller = server.call_in_plaintext();
    caller.send_get("/");
    let mut waiting = Vec::new();
    for _ in 0..3 {
        let mut check = mirror.accept();
        let head = check.head().head;
        waiting.extend([
            check,
            std::mem::replace(&mut caller, server.call_in_plaintext()),
        ]);
        caller.send(head + "\r\n");
    }
    assert_eq!(caller.message().status(), 403);
    server.proxy.wait_for_log(&["checked in a loop"]);
    mirror.expect_no_connection();
}
