//! Istio's request metrics and the log of requests, on inspected ports and on observed ones.

use std::net::Ipv4Addr;

use crate::harness::frames::{Frames, PREFACE};
use crate::harness::pair::{PORT, Pair, Server};
use crate::harness::proxy::Proxy;
use crate::harness::wire::{Wire, converse, exchange_bulk};
use crate::harness::{CLIENT, SERVER};
use crate::rules::{audit_path, deny_path};

const REQUESTS: &str = "istio_requests_total";
const STOPS: &str = "culvert_http_observation_stops_total";
const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const GRPC: (&str, &str) = ("content-type", "application/grpc");

fn pair(policies: &str, settings: &str) -> Pair {
    let ip = Ipv4Addr::LOCALHOST.into();
    Pair::around(Server::start_with(ip, policies, settings))
}

/// An inspected port with no setting, and an uninspected one that is observed.
fn both_ways(settings: &str) -> [Pair; 2] {
    [
        pair(&deny_path("/admin"), settings),
        pair("", &format!("httpMetrics: true\n{settings}")),
    ]
}

/// Waits for `count` requests with `labels`, which are written `name=value`.
#[track_caller]
fn expect(proxy: &Proxy, labels: &str, count: u32) {
    let quoted = |label: &str| format!("{}\"", label.replacen('=', "=\"", 1));
    let labels = Vec::from_iter(labels.split_whitespace().map(quoted));
    let labels = Vec::from_iter(labels.iter().map(String::as_str));
    proxy.wait_for_metric(REQUESTS, &labels, count.into());
}

#[test]
fn http1_is_counted_with_its_caller_its_status_and_its_wire_sizes() {
    for pair in both_ways("") {
        let (proxy, server) = (&pair.server.proxy, &pair.server);
        let request = "POST /a HTTP/1.1\r\nHost: app\r\nContent-Length: 5\r\n\r\nhello";
        let response = "HTTP/1.1 418 Teapot\r\nContent-Length: 2\r\n\r\nno";
        let exchange = |(mut caller, mut application): (Wire, Wire), times| {
            for _ in 0..times {
                caller.send(request);
                application.message();
                application.send(response);
                caller.expect(response);
            }
        };
        exchange(pair.connect(), 3);
        exchange((server.call_in_plaintext(), server.application.accept()), 1);

        let common = "reporter=destination request_protocol=http response_code=418 \
                      grpc_response_status= response_flags=- destination_app=httpbin";
        let mesh = format!(
            "{common} connection_security_policy=mutual_tls source_workload_namespace=shop \
             source_principal=spiffe://{CLIENT} destination_principal=spiffe://{SERVER}"
        );
        expect(proxy, &mesh, 3);
        let outside = "connection_security_policy=none source_principal=unknown";
        expect(proxy, &format!("{common} {outside}"), 1);
        for (name, message) in [("request", request), ("response", response)] {
            let sum = proxy.metric(&format!("istio_{name}_bytes_sum"), &[]);
            assert_eq!(sum, 4.0 * message.len() as f64, "{name}");
        }
        assert_eq!(pair.client.metric(REQUESTS, &[]), 0.0);
    }
}

#[test]
fn grpc_is_counted_by_its_own_status_and_a_reset_by_its_flag() {
    for pair in both_ways("") {
        let (caller, application) = pair.connect();
        let (mut application, mut caller) = (Frames::server(application), Frames::client(caller));
        for stream in [1, 3, 5] {
            caller.request(stream, "POST", "/echo.Echo/Chat", &[GRPC], false);
        }
        application.wire.expect(PREFACE);
        (0..3).for_each(|_| drop(application.next()));
        application.headers(3, &[(":status", "200"), GRPC, ("grpc-status", "5")], true);
        application.headers(1, &[(":status", "200"), GRPC], false);
        application.data(1, "pong", false);
        application.headers(1, &[("grpc-status", "0")], true);
        caller.reset(5, 8);
        for labels in [
            "response_code=200 grpc_response_status=0 response_flags=-",
            "response_code=200 grpc_response_status=5 response_flags=-",
            "response_code=0 grpc_response_status= response_flags=DR",
        ] {
            let labels = format!("request_protocol=grpc {labels}");
            expect(&pair.server.proxy, &labels, 1);
        }
        expect(&pair.server.proxy, "", 3);
    }
}

#[test]
fn a_request_is_counted_once_when_its_response_ends_whatever_becomes_of_its_upload() {
    for pair in both_ways("") {
        let proxy = &pair.server.proxy;
        let request = "PUT /a HTTP/1.1\r\nHost: app\r\nContent-Length: 9\r\n\r\n";
        let (mut caller, mut application) = pair.connect();
        caller.send(request);
        application.head();
        application.send("HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n");
        expect(proxy, "response_code=202 response_flags=-", 1);
        caller.send("late");
        application.expect("late");
        caller.reset();

        let (caller, application) = pair.connect();
        let (mut application, mut caller) = (Frames::server(application), Frames::client(caller));
        caller.request(1, "PUT", "/a", &[], false);
        application.wire.expect(PREFACE);
        application.next();
        application.headers(1, &[(":status", "202")], true);
        expect(proxy, "response_code=202 response_flags=-", 2);
        let sums = || {
            ["request_bytes", "request_duration_milliseconds"]
                .map(|name| proxy.metric(&format!("istio_{name}_sum"), &[]))
        };
        let before = sums();
        caller.data(1, "late", false);
        caller.reset(1, 8);
        drop((caller, application));
        proxy.wait_for_metric("istio_tcp_connections_closed_total", &[], 2.0);
        assert_eq!((proxy.metric(REQUESTS, &[]), sums()), (2.0, before));
    }
}

#[test]
fn a_request_that_is_cut_says_by_whom() {
    for pair in both_ways("") {
        let (mut caller, mut application) = pair.connect();
        caller.send_get("/slow");
        application.message();
        caller.reset();
        expect(&pair.server.proxy, "response_code=0 response_flags=DC", 1);

        let (mut caller, mut application) = pair.connect();
        caller.send_get("/broken");
        application.message();
        application.send("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart");
        caller.head();
        application.reset();
        expect(&pair.server.proxy, "response_code=200 response_flags=UC", 1);
    }
}

#[test]
fn only_what_was_asked_for_is_observed() {
    let declared = Server::start("");
    let config = std::fs::read_to_string(declared.path("server.yaml")).unwrap();
    let config = config.replace("workload: {", &format!("workload: {{tcpPorts: [{PORT}], "));
    let config = format!("{config}httpMetrics: true\n");
    let tcp = Proxy::with_config(&declared.path("tcp.yaml"), &config);
    let audited = Server::start(&audit_path("/"));
    for (proxy, server) in [
        (&declared.proxy, &declared),
        (&tcp, &declared),
        (&audited.proxy, &audited),
    ] {
        let mut caller = Wire::connect(proxy.listener("plaintext"));
        caller.send_get("/");
        server.application.accept().serve();
        caller.message();
        drop(caller);
        proxy.wait_for_metric("istio_tcp_connections_closed_total", &[], 1.0);
        assert_eq!(proxy.metric(REQUESTS, &[]), 0.0);
    }
}

#[test]
fn what_cannot_be_followed_goes_on_unchanged_and_is_counted_by_cause() {
    let pair = Pair::with_variables("", &[("CULVERT_HTTP_METRICS", "true")]);
    let long = format!("GET / HTTP/1.1\r\nCookie: {}\r\n\r\n", "a".repeat(70_000));
    for (first, reason) in [
        ("*1\r\n$4\r\nPING\r\n", "not_http"),
        ("GET / HTTP/1.1\r\nContent-Length: x\r\n\r\n", "malformed"),
        (&long, "head_too_large"),
    ] {
        let (mut caller, mut application) = pair.connect();
        caller.send(first);
        application.expect(first);
        converse(&mut caller, &mut application);
        exchange_bulk(&mut caller, &mut application, 1 << 18);
        let label = format!("reason=\"{reason}\"");
        pair.server.proxy.wait_for_metric(STOPS, &[&label], 1.0);
    }
    assert_eq!(pair.server.proxy.metric(REQUESTS, &[]), 0.0);
}

#[test]
fn each_request_can_be_logged_without_its_query_or_its_credentials() {
    for pair in both_ways("httpAccessLog: true") {
        let (mut caller, mut application) = pair.connect();
        caller.send(format!(
            "GET /orders?key=sesame HTTP/1.1\r\nHost: app\r\nCookie: sesame\r\n\
             X-Request-Id: r-1\r\nTraceparent: 00-{TRACE}-00f067aa0ba902b7-01\r\n\r\n"
        ));
        application.serve();
        let line = pair.server.proxy.wait_for_log(&["request complete"]);
        assert!(!line.to_string().contains("sesame"), "{line}");
        for (field, value) in [
            ("method", "GET"),
            ("path", "/orders"),
            ("protocol", "HTTP/1.1"),
            ("request_id", "r-1"),
            ("trace_id", TRACE),
            ("src.namespace", "shop"),
        ] {
            assert_eq!(line[field], value, "{line}");
        }
        assert_eq!(line["status"], 200);
    }
}

#[test]
fn a_refusal_is_counted_and_names_its_workload_and_its_request() {
    let pair = pair(&deny_path("/admin"), "");
    let (mut caller, _application) = pair.connect();
    caller.send(format!(
        "GET /admin HTTP/1.1\r\nHost: app\r\nTraceparent: 00-{TRACE}-00f067aa0ba902b7-01\r\n\r\n"
    ));
    assert_eq!(caller.message().status(), 403);
    let proxy = &pair.server.proxy;
    let line = proxy.wait_for_log(&["request refused"]);
    assert_eq!(line["dst.workload"], "httpbin", "{line}");
    assert_eq!(line["dst.namespace"], "foo");
    assert_eq!(line["trace_id"], TRACE);
    assert!(line["request_id"].is_string(), "{line}");
    expect(proxy, "response_code=403 response_flags=-", 1);
    assert!(proxy.logged(&["request complete"]).is_empty());

    // So do one that is malformed, and one that the application fails.
    caller.send("PUT /a HTTP/1.1\r\nHost: app\r\nX-Request-Id: r-2\r\nContent-Length: x\r\n\r\n");
    proxy.wait_for_log(&["request refused", r#""request_id":"r-2""#]);
    let (mut caller, mut application) = pair.connect();
    caller.send("GET /a HTTP/1.1\r\nHost: app\r\nX-Request-Id: r-3\r\n\r\n");
    application.head();
    application.send("nonsense\r\n");
    proxy.wait_for_log(&["the application failed", r#""request_id":"r-3""#]);
}
