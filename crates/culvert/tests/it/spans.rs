//! Following one connection through both proxies' logs.

use serde_json::Value;

use crate::harness::authorization;
use crate::harness::pair::{Pair, Server, call};
use crate::harness::proxy::Proxy;
use crate::harness::wire::Wire;

const STAGES: [&str; 6] = [
    "accepted",
    "routed",
    "authorized",
    "connected",
    "closed",
    "connection complete",
];

/// Sends a byte each way, and closes both ends cleanly.
fn finish((mut caller, mut application): (Wire, Wire)) {
    caller.send("a");
    application.expect("a");
    application.send("b");
    caller.expect("b");
}

/// What follows the caller's address where the spans of its two connections name it.
fn json_marks(caller: &Wire) -> [String; 2] {
    let address = caller.stream().local_addr().unwrap();
    [
        format!(r#""direction":"outbound","src.addr":"{address}""#),
        format!(r#""forwarded":"for=\"{address}\"""#),
    ]
}

/// The lines with `mark`, once the connection has ended, but for those about its tunnel.
fn trace(proxy: &Proxy, mark: &str) -> Vec<Value> {
    proxy.wait_for_log(&[mark, "connection complete"]);
    let mut lines = proxy.logged(&[mark]);
    lines.retain(|line| line["scope"] != "tunnel" && line["outbound_tunnel"].is_null());
    lines
}

fn messages(lines: &[Value]) -> Vec<&str> {
    Vec::from_iter(lines.iter().map(|line| line["message"].as_str().unwrap()))
}

fn set_level(server: &Server, level: &str) {
    let mut wire = Wire::connect(server.proxy.listener("admin"));
    wire.send(format!(
        "POST /logging?level={level} HTTP/1.1\r\nhost: localhost\r\n\r\n"
    ));
    assert_eq!(wire.message().status(), 200);
}

#[test]
fn connections_that_share_a_tunnel_are_told_apart_from_accept_to_close() {
    let pair = Pair::with_variables("", &[("RUST_LOG", "debug")]);
    let connections = [pair.connect(), pair.connect()];
    let marks = connections.each_ref().map(|(caller, _)| json_marks(caller));
    connections.into_iter().for_each(finish);

    for (side, proxy) in [&pair.client, &pair.server.proxy].into_iter().enumerate() {
        let traces = marks.each_ref().map(|marks| trace(proxy, &marks[side]));
        for lines in &traces {
            let mut stages = STAGES.to_vec();
            stages.splice(3..3, (side == 0).then_some("sending CONNECT"));
            assert_eq!(messages(lines), stages);
            let span = &lines[0]["connection"];
            assert!(span["id"].is_u64() && lines.iter().all(|it| it["connection"] == *span));
        }
        let [first, second] = traces.each_ref().map(|lines| &lines[0]);
        assert_ne!(first["connection"]["id"], second["connection"]["id"]);
        assert_eq!(first["inbound_tunnel"], second["inbound_tunnel"]);
    }

    // The first connection dialled the tunnel, and the server's streams name the one they came in.
    (pair.client).wait_for_log(&[&marks[0][0], "TLS handshake complete"]);
    let server = &pair.server.proxy;
    let tunnel = &server.wait_for_log(&["TLS handshake complete"])["inbound_tunnel"];
    assert!(tunnel["id"].is_u64());
    assert_eq!(
        server.wait_for_log(&[&marks[1][1]])["inbound_tunnel"],
        *tunnel
    );
}

#[test]
fn a_denial_ends_the_trace_with_its_rule() {
    let policy = authorization("nobody", "{action: DENY, rules: [{}]}");
    let pair = Pair::with_variables(&policy, &[("RUST_LOG", "info,proxy=debug")]);
    let [outbound, inbound] = json_marks(&call(&pair.client));

    let lines = trace(&pair.server.proxy, &inbound);
    let stages = ["accepted", "routed", "closed", "connection complete"];
    assert_eq!(messages(&lines), stages);
    assert_eq!(lines[2]["response_flags"], "DENY");
    assert!(lines[2]["error"].as_str().unwrap().contains("nobody"));
    (pair.client).wait_for_log(&[&outbound, r#""closed""#, "DENY", "401"]);
}

#[test]
fn plain_lines_have_their_spans_after_the_scope() {
    let variables = [("RUST_LOG", "debug"), ("LOG_FORMAT", "plain")];
    let pair = Pair::with_variables("", &variables);
    let connection = pair.connect();
    let (caller, hbone) = (
        connection.0.stream().local_addr().unwrap(),
        pair.server.proxy.listener("inbound"),
    );
    finish(connection);

    let outbound =
        format!(r#":connection{{id=1 direction="outbound" src.addr={caller} dst.addr={hbone}}}"#);
    let sent = pair.client.wait_for_log(&["sending CONNECT"]);
    let (_, traceparent) = sent.as_str().unwrap().rsplit_once('\t').unwrap();
    let inbound = format!(
        r#"}}:connection{{id=2 direction="inbound" authority={} forwarded="for=\"{caller}\"" {traceparent}}}"#,
        pair.server.authority()
    );
    for stage in STAGES {
        let scope = match stage {
            "connection complete" => "\tinfo\taccess",
            _ => "\tdebug\tproxy",
        };
        (pair.client).wait_for_log(&[&format!("{scope}{outbound}\t{stage}")]);
        pair.server.proxy.wait_for_log(&[
            &format!("{scope}:inbound_tunnel{{id=1 src.addr=127.0.0.1:"),
            &format!("{inbound}\t{stage}"),
        ]);
    }
}

#[test]
fn no_span_is_made_until_the_level_is_raised() {
    let server = Server::start("");
    let connect = || (server.call_in_plaintext(), server.application.accept());
    let before = connect();
    let source = format!(
        r#""src.addr":"{}""#,
        before.0.stream().local_addr().unwrap()
    );
    set_level(&server, "proxy=debug");
    finish(before);
    let line = server.proxy.wait_for_log(&[&source, "connection complete"]);
    assert_eq!(line["connection"], Value::Null);

    let after = connect();
    let source = format!(r#""src.addr":"{}""#, after.0.stream().local_addr().unwrap());
    finish(after);
    let lines = trace(&server.proxy, &source);
    assert_eq!(messages(&lines), STAGES);
    // The connection before it drew no number.
    assert_eq!(lines[0]["connection"]["id"], 1);
}
