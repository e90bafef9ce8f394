//! No trick of framing, upgrade or preamble gets a request past a rule.

use std::time::Duration;

use crate::harness::frames::PREFACE;
use crate::harness::pair::{Pair, Server};
use crate::harness::tunnel;
use crate::harness::wire::{End, Wire, converse};
use crate::harness::{CLIENT, STRANGER, authorization};
use crate::http1::{WEBSOCKET_REQUEST, WEBSOCKET_RESPONSE};
use crate::rules::{bearer, check_tokens, deny_path};

const ADMIN: &str = "GET /admin HTTP/1.1\r\nHost: app\r\n\r\n";
const FORGED: &str = "GET / HTTP/1.1\r\nHost: app\r\nx-user: root\r\n\r\n";

#[test]
fn ambiguous_or_malformed_requests_get_400_and_nothing_gets_through() {
    let pair = Pair::start(&deny_path("/admin"));
    let post =
        |headers: &str| format!("POST / HTTP/1.1\r\nHost: app\r\n{headers}\r\n\r\n0\r\n\r\n");
    let get = |line: &str, headers: &str| format!("{line}\r\n{headers}Connection: close\r\n\r\n");
    for request in [
        post("Content-Length: 5\r\nTransfer-Encoding: chunked"),
        post("Transfer-Encoding: chunked\r\nContent-Length: 5"),
        post("Content-Length: 5\r\nContent-Length: 0"),
        post("Content-Length: 5, 0"),
        post("Content-Length: -5"),
        post("Transfer-Encoding: chunked, identity"),
        post("Transfer-Encoding: xchunked"),
        post("Transfer-Encoding : chunked"),
        post("A: b\r\n\tTransfer-Encoding: chunked"),
        post("A: b\rTransfer-Encoding: chunked"),
        post("Transfer-Encoding: chunked").replace("1.1", "1.0"),
        "GET /admin\r\n".into(),
        get("GET  /admin HTTP/1.1", "Host: app\r\n"),
        get("GET\t/admin\tHTTP/1.1", "Host: app\r\n"),
        get(" GET /admin HTTP/1.1", "Host: app\r\n"),
        get("GET /admin http/1.1", "Host: app\r\n"),
        get("GET /admin HTTP/1.2", "Host: app\r\n"),
        get("GET admin HTTP/1.1", "Host: app\r\n"),
        get("get / HTTP/1.1", "Host: app\r\n"),
        get("GET /caf\u{e9} HTTP/1.1", "Host: app\r\n"),
        get("GET /%00 HTTP/1.1", "Host: app\r\n"),
        get(
            "GET / HTTP/1.1",
            "Host: app\r\nConnection: content-length\r\n",
        ),
        get("GET / HTTP/1.1", ""),
        get("GET / HTTP/1.1", "Host: app\r\nHost: other\r\n"),
        get("GET http://user@app/ HTTP/1.1", "Host: app\r\n"),
        get("CONNECT app:80 HTTP/1.1", "Host: app:80\r\n"),
        get("CONNECT / HTTP/1.1", "Host: app\r\n"),
    ] {
        let (mut caller, mut application) = pair.connect();
        caller.send(format!("{request}{ADMIN}"));
        assert_eq!(caller.message().status(), 400, "{request:?}");
        caller.expect_end(End::Fin);
        assert_eq!(application.rest().0, "", "{request:?}");
    }
}

#[test]
fn framing_is_checked_on_later_requests_too() {
    let pair = Pair::start(&deny_path("/admin"));
    let (mut caller, mut application) = pair.connect();
    let chunked = "POST / HTTP/1.1\r\nHost: app\r\nTransfer-Encoding: chunked\r\n";
    caller.send(format!(
        "{chunked}\r\n2\r\nok\r\n0\r\n\r\n{chunked}Content-Length: 5\r\n\r\n0\r\n\r\n"
    ));
    assert_eq!(application.serve().body, "ok");
    assert_eq!(
        [caller.message().status(), caller.message().status()],
        [200, 400]
    );
    application.expect_nothing();

    let (mut caller, mut application) = pair.connect();
    caller.send(format!("{chunked}\r\n"));
    application.head();
    caller.send(format!("0\n\n{ADMIN}"));
    assert_eq!(caller.message().status(), 400);
    application.expect_end(End::Reset);
}

#[test]
fn oversized_heads_get_431() {
    let pair = Pair::start(&deny_path("/admin"));
    for (headers, status) in [
        (format!("a: {}\r\n", "b".repeat(60_000)), 200),
        (format!("a: {}\r\n", "b".repeat(70_000)), 431),
        ("a: b\r\n".repeat(99), 200),
        ("a: b\r\n".repeat(100), 431),
    ] {
        let (mut caller, mut application) = pair.connect();
        caller.send(format!("GET / HTTP/1.1\r\nHost: app\r\n{headers}\r\n"));
        if status == 200 {
            application.serve();
        }
        assert_eq!(caller.message().status(), status);
    }
}

#[test]
fn the_application_gets_the_path_and_host_that_were_checked() {
    let hosts = authorization(
        "hosts",
        "{action: DENY, rules: [{to: [{operation: {hosts: [internal]}}]}]}",
    );
    let pair = Pair::start(&(deny_path("/admin") + &hosts));
    let (mut caller, mut application) = pair.connect();
    for target in [
        "/x/../admin",
        "/%61dmin",
        "/x\\..\\admin",
        "/x/..;y/admin",
        "http://app/admin",
        "http://internal/",
    ] {
        assert_eq!(caller.get(target).status(), 403, "{target}");
    }
    caller.send("GET http://app/admin/../a/%62<c>?d=/../#e HTTP/1.1\r\nHost: internal\r\n\r\n");
    let request = application.serve();
    assert_eq!(
        (request.start_line(), request.header("host")),
        ("GET /a/b%3Cc%3E?d=/../ HTTP/1.1", Some("app"))
    );
}

#[test]
fn http_1_0_needs_a_host_only_where_a_rule_tests_it() {
    let pair = Pair::start(&deny_path("/admin"));
    let probe = |path: &str| {
        let (mut caller, application) = pair.connect();
        caller.send(format!("GET {path} HTTP/1.0\r\n\r\n"));
        (caller, application)
    };
    let (mut caller, mut application) = probe("/ping");
    assert_eq!(application.serve().header("host"), None);
    assert_eq!(caller.message().status(), 200);
    assert_eq!(probe("/admin").0.message().status(), 403);

    let hosts = "{action: DENY, rules: [{to: [{operation: {hosts: [internal]}}]}]}";
    pair.server.set_policies(&authorization("hosts", hosts));
    assert_eq!(probe("/ping").0.message().status(), 400);
}

#[test]
fn naming_a_header_in_connection_neither_hides_it_from_policy_nor_strips_a_claim() {
    let rule =
        "{action: DENY, rules: [{when: [{key: 'request.headers[x-debug]', values: ['*']}]}]}";
    let pair = Pair::start(&(authorization("no-debug", rule) + &check_tokens()));
    let (mut caller, mut application) = pair.connect();
    caller.send(format!(
        "POST / HTTP/1.1\r\nHost: app\r\nConnection: x-debug, x-user\r\nx-debug: 1\r\n\
         Authorization: {}\r\nContent-Length: {}\r\n\r\n{ADMIN}",
        bearer("ann"),
        ADMIN.len()
    ));
    let request = application.serve();
    assert_eq!(
        ["x-debug", "connection", "x-user"].map(|name| request.header(name)),
        [None, None, Some("ann")]
    );
    assert_eq!(request.body, ADMIN);
}

#[test]
fn claim_headers_cannot_be_forged_in_the_head_or_the_trailers() {
    let pair = Pair::start(&check_tokens());
    let (mut caller, mut application) = pair.connect();
    caller.send(
        "POST / HTTP/1.1\r\nHost: app\r\nX-User: root\r\nTransfer-Encoding: chunked\r\nTrailer: x-user, sum\r\n\r\n\
         0\r\nx-user: root\r\nsum: 0\r\n\r\n",
    );
    let request = application.serve();
    assert_eq!(
        (request.header("x-user"), &*request.trailers),
        (None, "sum: 0\r\n")
    );
}

#[test]
fn an_upgrade_to_h2c_or_tls_is_not_offered_to_the_application() {
    let pair = Pair::start(&deny_path("/admin"));
    for protocol in [
        "h2c",
        "TLS/1.2",
        "websocket, h2c",
        "websocket\r\nUpgrade: h2c",
    ] {
        let (mut caller, mut application) = pair.connect();
        caller.send(format!(
            "GET / HTTP/1.1\r\nHost: app\r\nConnection: Upgrade, HTTP2-Settings\r\n\
             Upgrade: {protocol}\r\nHTTP2-Settings: AAMAAABk\r\n\r\n"
        ));
        caller.send(PREFACE);
        let request = application.serve();
        assert_eq!(
            ["upgrade", "http2-settings"].map(|name| request.header(name)),
            [None, None]
        );
        assert_eq!(
            [caller.message().status(), caller.message().status()],
            [200, 400]
        );
        application.expect_nothing();
    }
    let line = ["upgrade removed", CLIENT, r#""protocol":"h2c""#];
    pair.server.proxy.wait_for_log(&line);
}

#[test]
fn a_listed_upgrade_is_judged_and_may_lead_only_to_its_own_protocol() {
    let pair = Pair::with_variables(
        &deny_path("/admin"),
        &[("CULVERT_HTTP_UPGRADES", "SPDY/3.1")],
    );
    let spdy = |message: &str| message.replace("websocket", "spdy/3.1");
    let (mut caller, mut application) = pair.connect();
    caller.send(spdy(WEBSOCKET_REQUEST).replace("/chat", "/admin"));
    assert_eq!(caller.message().status(), 403);
    caller.send(spdy(WEBSOCKET_REQUEST));
    assert_eq!(application.head().header("upgrade"), Some("spdy/3.1"));
    application.send(spdy(WEBSOCKET_RESPONSE));
    assert_eq!(caller.head().status(), 101);
    converse(&mut caller, &mut application);

    let (mut caller, mut application) = pair.connect();
    caller.send(spdy(WEBSOCKET_REQUEST));
    application.head();
    application.send(WEBSOCKET_RESPONSE);
    assert_eq!(caller.message().status(), 502);
}

#[test]
fn an_application_cannot_switch_to_what_was_not_offered() {
    let pair = Pair::start(&deny_path("/admin"));
    for (request, response) in [
        (
            "GET / HTTP/1.1\r\nHost: app\r\n\r\n",
            WEBSOCKET_RESPONSE.to_owned(),
        ),
        (
            WEBSOCKET_REQUEST,
            WEBSOCKET_RESPONSE.replace("websocket", "h2c"),
        ),
    ] {
        let (mut caller, mut application) = pair.connect();
        caller.send(format!("{request}{ADMIN}"));
        application.head();
        application.send(response);
        assert_eq!(caller.message().status(), 502);
        application.expect_nothing();
    }
}

#[test]
fn what_follows_a_refused_websocket_upgrade_is_checked() {
    let pair = Pair::start(&deny_path("/admin"));
    let (mut caller, mut application) = pair.connect();
    let denied_upgrade = WEBSOCKET_REQUEST.replace("/chat", "/admin");
    caller.send(format!("{WEBSOCKET_REQUEST}{ADMIN}{denied_upgrade}{ADMIN}"));
    application.head();
    application.send("HTTP/1.1 426 Upgrade Required\r\nContent-Length: 0\r\n\r\n");
    assert_eq!(
        [(); 4].map(|()| caller.message().status()),
        [426, 403, 403, 403]
    );
    caller.send_get("/next");
    assert_eq!(application.serve().start_line(), "GET /next HTTP/1.1");
}

#[test]
fn blank_lines_silence_and_dripping_do_not_make_a_request_opaque() {
    let pair = Pair::start(&check_tokens());
    let mut connections = [(); 3].map(|()| pair.connect());
    let [(blank_lines, _), (dripping, _), (silent, _)] = &mut connections;
    blank_lines.send(format!("\r\n\n\r\n{FORGED}"));
    dripping.send("GET /");
    // Longer than the proxy waits for a first word to be finished.
    std::thread::sleep(Duration::from_millis(1200));
    FORGED.as_bytes()[5..]
        .chunks(1)
        .for_each(|byte| dripping.send(byte));
    silent.send(FORGED);
    for (_, application) in &mut connections {
        assert_eq!(application.serve().header("x-user"), None);
    }
}

#[test]
fn a_request_behind_bytes_that_passed_as_opaque_ends_the_flow() {
    let pair = Pair::start(&check_tokens());
    for (preamble, answer, request) in [
        ("junk\r\n", "", FORGED.as_bytes()),
        (
            "junk\r\n",
            "HTTP/1.1 400 Bad Request\r\n\r\n",
            FORGED.as_bytes(),
        ),
        ("junk\r\n", "what?\r\n", FORGED.as_bytes()),
        ("", "a greeting\r\n", FORGED.as_bytes()),
        ("PROXY TCP4 192.0.2.1 192.0.2.2 1 2\r\n", "", PREFACE),
        ("G", "", &FORGED.as_bytes()[1..]),
        (
            &"\r\n".repeat(512),
            "",
            b"PROPFIND /\r\nx-user: root\r\n\r\n",
        ),
        ("PURGE *\r\n", "", b"x-user: root\r\n\r\n"),
    ] {
        let (mut caller, mut application) = pair.connect();
        caller.send(preamble);
        application.expect(preamble);
        application.send(answer);
        caller.expect(answer);
        caller.send(request);
        application.expect_end(End::Reset);
        caller.expect_end(End::Reset);
    }
    pair.server
        .proxy
        .wait_for_log(&[r#""scope":"access""#, "followed bytes that were not HTTP"]);
}

#[test]
fn a_store_can_be_sent_http_as_data_without_waiting_for_its_answers() {
    let pair = Pair::start(&check_tokens());
    let (mut caller, mut application) = pair.connect();
    let set = format!("*3\r\n$3\r\nSET\r\n$1\r\nk\r\n${}\r\n", ADMIN.len());
    let value = format!("{ADMIN}\r\n{set}");
    caller.send(format!("PING\r\n{set}{value}"));
    application.expect(format!("PING\r\n{set}"));
    // Each answer comes just as a value is about to begin.
    for later in ["", &value] {
        application.send("+OK\r\n");
        caller.expect("+OK\r\n");
        caller.send(later);
        application.expect(&value);
    }
}

#[test]
fn other_protocols_get_the_verdict_for_tcp() {
    let rules = format!(
        "{{rules: [{{from: [{{source: {{principals: [{CLIENT}]}}}}]}}, {{to: [{{operation: {{methods: [GET]}}}}]}}]}}"
    );
    let pair = Pair::start(&authorization("web-or-get", &rules));
    let (mut caller, mut application) = pair.connect();
    converse(&mut caller, &mut application);
    let (mut caller, mut application) = pair.connect();
    application.send("220 ready\r\n");
    caller.expect("220 ready\r\n");
    converse(&mut caller, &mut application);

    let stranger = pair.server.client(STRANGER);
    let (mut caller, mut application) = pair.server.connect_through(&stranger);
    caller.send("\0ping");
    application.expect_nothing();
    caller.expect_nothing();
    let (mut caller, mut application) = pair.server.connect_through(&stranger);
    application.send("220 ready\r\n");
    caller.expect_nothing();
    let (mut caller, mut application) = pair.server.connect_through(&stranger);
    caller.send_get("/");
    application.serve();
    assert_eq!(caller.message().status(), 200);
}

#[test]
fn a_port_that_no_http_rule_names_is_left_untouched() {
    let rule = "{action: DENY, rules: [{to: [{operation: {ports: ['9090'], paths: [/admin]}}]}]}";
    let pair = Pair::start(&authorization("other-port", rule));
    let (mut caller, mut application) = pair.connect();
    application.send("HTTP/1.1 would be held back on an inspected port");
    caller.expect("HTTP/1.1 would be held back on an inspected port");
    caller.send(ADMIN);
    application.expect(ADMIN);
}

#[test]
fn the_name_in_the_applications_own_tls_is_checked() {
    let rule = "{action: DENY, rules: [{when: [{key: connection.sni, values: [admin.test]}]}]}";
    let server = Server::start(&authorization("no-admin", rule));
    let connect = || -> (Wire, Wire) { (server.call_in_plaintext(), server.application.accept()) };
    let admin = tunnel::client_hello("admin.test");
    for hello in [
        tunnel::client_hello("ADMIN.test"),
        b"\x16\x03\x01\0\x05\x01\0\0\x01\0".to_vec(),
        // Some servers skip an empty record or a warning, or take any version.
        [b"\x16\x03\x01\0\0", &admin[..]].concat(),
        [b"\x15\x03\x01\0\x02\x01\x5a", &admin[..]].concat(),
        [b"\x16\0", &admin[2..]].concat(),
    ] {
        let (mut caller, mut application) = connect();
        hello.chunks(100).for_each(|part| caller.offer(part));
        application.expect_nothing();
    }
    for allowed in [tunnel::client_hello("www.test"), ADMIN.into()] {
        let (mut caller, mut application) = connect();
        caller.send(&allowed);
        application.expect(&allowed);
    }
}
