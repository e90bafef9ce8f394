//! How verdicts on requests show: to the caller, in the log and in metrics.

use crate::harness::frames::{PREFACE, SETTINGS, block, frame};
use crate::harness::pair::{Pair, Server};
use crate::harness::tunnel::client_hello;
use crate::harness::wire::{Wire, converse};
use crate::harness::{CLIENT, authorization};
use crate::rules::{audit_path, check_tokens, deny_path, dry_run, expired_bearer};

#[test]
fn denials_look_like_istios_and_are_logged_with_their_rule() {
    let pair = Pair::start(&(deny_path("/admin") + &check_tokens()));
    let proxy = &pair.server.proxy;
    let (mut caller, mut application) = pair.connect();

    caller.send_get("/admin?key=hunter2");
    caller.expect("HTTP/1.1 403 Forbidden\r\ncontent-length: 19\r\ncontent-type: text/plain\r\n\r\nRBAC: access denied");
    let line = proxy.wait_for_log(&["request refused", CLIENT, "foo/closed", "rules.yaml:5"]);
    assert_eq!(
        [&line["method"], &line["path"], &line["decision"]],
        ["GET", "/admin", "deny"]
    );

    let token = expired_bearer();
    caller.send(format!(
        "GET / HTTP/1.1\r\nHost: app\r\nAuthorization: {token}\r\n\r\n"
    ));
    let response = caller.message();
    assert_eq!(
        (response.status(), &*response.body),
        (401, "Jwt is expired")
    );
    assert!(
        response
            .header("www-authenticate")
            .unwrap()
            .starts_with("Bearer")
    );
    proxy.wait_for_log(&["request refused", "unauthenticated"]);
    assert!(proxy.logged(&["hunter2"]).is_empty() && proxy.logged(&[&token[7..]]).is_empty());

    caller.send_get("/");
    application.serve();
    caller.message();
    assert_eq!(caller.get("/ /").status(), 400);
    for decision in ["allow", "deny", "unauthenticated", "bad_request"] {
        proxy.wait_for_metric(
            "culvert_http_requests_total",
            &[&format!(r#"decision="{decision}""#)],
            1.0,
        );
    }
}

#[test]
fn a_custom_policy_refuses_only_what_it_covers_and_says_why() {
    let spec =
        "{action: CUSTOM, provider: {name: opa}, rules: [{to: [{operation: {paths: [/admin]}}]}]}";
    let pair = Pair::start(&authorization("external", spec));
    let (mut caller, mut application) = pair.connect();
    caller.send_get("/");
    application.serve();
    assert_eq!(caller.message().status(), 200);
    assert_eq!(caller.get("/admin").status(), 403);
    let proxy = &pair.server.proxy;
    proxy.wait_for_log(&["request refused", "foo/external", "external authorizer"]);
    proxy.wait_for_log(&["warn", "CUSTOM policy matches is denied"]);
}

fn reported_rules() -> String {
    audit_path("/audited") + &dry_run(&deny_path("/tried"))
}

#[track_caller]
fn pass(from: &mut Wire, to: &mut Wire, bytes: impl AsRef<[u8]>) {
    from.send(&bytes);
    to.expect(bytes);
}

#[test]
fn audit_and_dry_run_rules_are_logged_and_counted_but_stop_nothing() {
    for enforced in [String::new(), deny_path("/admin")] {
        let pair = Pair::start(&(reported_rules() + &enforced));
        let proxy = &pair.server.proxy;
        let (mut caller, mut application) = pair.connect();
        for path in ["/other", "/audited", "/tried"] {
            caller.send_get(path);
            application.serve();
            assert_eq!(caller.message().status(), 200);
        }
        proxy.wait_for_log(&["/audited", "foo/watched", CLIENT]);
        proxy.wait_for_log(&["/tried", "foo/trial", CLIENT]);
        proxy.wait_for_metric("culvert_policy_audit_total", &[], 1.0);
        proxy.wait_for_metric("culvert_policy_dry_run_total", &[r#"decision="deny""#], 1.0);
        assert!(proxy.logged(&["/other"]).is_empty());
    }
}

#[test]
fn audit_and_dry_run_rules_change_and_hold_no_byte() {
    let pair = Pair::start(&reported_rules());
    let in_plaintext = || {
        (
            pair.server.call_in_plaintext(),
            pair.server.application.accept(),
        )
    };
    for opening in [
        "G",
        "GET /tried/../x HTTP/1.1\r\nHost: app\r\nUpgrade: h2c\r\nKeep-Alive: 1\r\n\r\n",
        "GET / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
        "get /index.html\r\n",
        "*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$15\r\nGET /a HTTP/1.1\r\n",
        &format!("GET /{} HTTP/1.1\r\n\r\n", "a".repeat(70_000)),
    ] {
        for connect in [&in_plaintext as &dyn Fn() -> _, &|| pair.connect()] {
            let (mut caller, mut application) = connect();
            pass(&mut caller, &mut application, opening);
            converse(&mut caller, &mut application);
        }
    }
    let (mut caller, mut application) = pair.connect();
    pass(
        &mut application,
        &mut caller,
        "HTTP/1.1 is how this greeting starts",
    );
}

#[test]
fn requests_are_reported_from_behind_bodies_that_look_like_requests() {
    let pair = Pair::start(&reported_rules());
    let (mut caller, mut application) = (
        pair.server.call_in_plaintext(),
        pair.server.application.accept(),
    );
    let decoy = "GET /audited/decoy HTTP/1.1\r\nHost: app\r\n\r\n";
    let (length, post) = (decoy.len(), "POST / HTTP/1.1\r\nHost: app\r\n");
    let requests = format!(
        "{post}Content-Length: {length}\r\n\r\n{decoy}\
         {post}Transfer-Encoding: chunked\r\n\r\n{length:x}\r\n{decoy}\r\n0\r\n\r\n\
         GET //audited/real HTTP/1.1\r\nHost: app\r\n\r\n"
    );
    for piece in requests.as_bytes().chunks(50) {
        pass(&mut caller, &mut application, piece);
    }
    pair.server
        .proxy
        .wait_for_log(&["//audited/real", "foo/watched"]);
    assert_eq!(pair.server.proxy.logged(&["foo/watched"]).len(), 1);
}

#[test]
fn http2_requests_are_reported_and_their_frames_pass_as_they_are() {
    const HEADERS: u8 = 1;
    const WINDOW_UPDATE: u8 = 8;
    const CONTINUATION: u8 = 9;
    let pair = Pair::start(&reported_rules());
    let (mut caller, mut application) = pair.connect();
    pass(&mut application, &mut caller, frame(SETTINGS, 0, 0, &[]));
    pass(
        &mut application,
        &mut caller,
        frame(WINDOW_UPDATE, 0, 0, &[0, 0, 1, 0]),
    );

    let mut encoder = loona_hpack::Encoder::new();
    let mut head = |path: &str| {
        let fields = [
            (":method", "POST"),
            (":scheme", "http"),
            (":authority", "app"),
            (":path", path),
        ];
        encoder.encode(fields.map(|(name, value)| (name.as_bytes(), value.as_bytes())))
    };
    let (first, second) = (head("/audited"), head("/tried"));
    // Padded, with a priority, and continued.
    let start = [&[2, 0, 0, 0, 0, 16], &first[..5], &[0, 0]].concat();
    for bytes in [
        [PREFACE, &frame(SETTINGS, 0, 0, &[])].concat(),
        frame(HEADERS, 0x28, 1, &start),
        frame(CONTINUATION, 0x04, 1, &first[5..]),
        frame(0, 0, 1, b"body"),
        frame(HEADERS, 0x05, 1, &block(&[("sum", "1")])),
        frame(HEADERS, 0x05, 3, &second),
    ] {
        pass(&mut caller, &mut application, bytes);
    }
    let proxy = &pair.server.proxy;
    proxy.wait_for_log(&["/audited", "POST", "foo/watched"]);
    proxy.wait_for_log(&["/tried", "foo/trial"]);
    assert_eq!(proxy.logged(&["foo/trial"]).len(), 1);
}

#[test]
fn other_protocols_are_reported_once_with_the_verdict_for_tcp() {
    let pair = Pair::start(&dry_run(&deny_path("/tried")));
    let (mut caller, mut application) = pair.connect();
    pass(&mut caller, &mut application, "\0binary");
    converse(&mut caller, &mut application);
    let (mut caller, mut application) = pair.connect();
    pass(&mut application, &mut caller, "220 mail\r\n");
    converse(&mut caller, &mut application);
    let proxy = &pair.server.proxy;
    proxy.wait_for_metric("culvert_policy_dry_run_total", &[r#"decision="deny""#], 2.0);
}

#[test]
fn a_dry_run_on_the_server_name_is_reported_and_refuses_no_hello() {
    let rule = "{action: DENY, rules: [{when: [{key: connection.sni, values: [admin.test]}]}]}";
    let server = Server::start(&dry_run(&authorization("no-admin", rule)));
    for hello in [
        b"\x16\x03\x01\0\0".to_vec(),
        client_hello("www.test"),
        client_hello("admin.test"),
    ] {
        pass(
            &mut server.call_in_plaintext(),
            &mut server.application.accept(),
            hello,
        );
    }
    server
        .proxy
        .wait_for_metric("culvert_policy_dry_run_total", &[r#"decision="deny""#], 1.0);
}
