//! The admin endpoint.

use std::collections::HashSet;
use std::net::{SocketAddr, TcpStream};

use serde_json::Value;

use crate::harness::pair::Server;
use crate::harness::tunnel::{Certificate, Tunnel};
use crate::harness::wire::{Message, Wire, dial};
use crate::harness::{CLIENT, STRANGER};

fn ask(server: &Server, request: &str, headers: &str) -> Message {
    let mut wire = Wire::connect(server.proxy.listener("admin"));
    wire.send(format!("{request} HTTP/1.1\r\n{headers}\r\n\r\n"));
    wire.message()
}

#[test]
fn only_a_local_tool_can_stop_the_proxy() {
    let mut server = Server::start("");
    for headers in [
        "host: localhost\r\norigin: https://example.com",
        "host: localhost\r\norigin: null",
        "host: localhost\r\nsec-fetch-site: same-site",
        "host: rebound.example.com:15000",
        "host: localhost.example.com",
    ] {
        assert_eq!(
            ask(&server, "POST /quitquitquit", headers).status(),
            403,
            "{headers}"
        );
    }
    assert_eq!(
        ask(&server, "GET /quitquitquit", "host: localhost").status(),
        405
    );
    for endpoint in ["metrics", "readiness"] {
        let mut wire = Wire::connect(server.proxy.listener(endpoint));
        wire.send("POST /quitquitquit HTTP/1.1\r\nhost: localhost\r\n\r\n");
        assert_eq!(wire.message().status(), 404);
    }
    assert_eq!(
        Wire::connect(server.proxy.listener("readiness"))
            .get("/healthz/ready")
            .status(),
        200
    );

    assert_eq!(
        ask(&server, "POST /quitquitquit", "host: [::1]:15000").status(),
        200
    );
    assert!(server.proxy.wait_for_exit().success());
}

#[test]
fn silent_connections_cost_only_their_own_address_its_place() {
    let server = Server::start("");
    for (endpoint, path) in [("readiness", "/healthz/ready"), ("metrics", "/metrics")] {
        let address = server.proxy.listener(endpoint);
        let from = SocketAddr::from(([127, 0, 0, 2], 0)).into();
        let mut probe = Wire::new(dial(address, |socket| socket.bind(&from)));
        let mut silent = Vec::from_iter((0..100).map(|_| Wire::connect(address)));
        silent[0].expect_nothing();
        // Had that waited for its deadline, the probe's would have passed too.
        assert_eq!(probe.get(path).status(), 200);
        assert_eq!(Wire::connect(address).get(path).status(), 200);
    }
}

#[test]
fn the_log_filter_can_be_changed_and_reset() {
    let mut server = Server::start("");
    let change = |query: &str| {
        let response = ask(&server, &format!("POST /logging{query}"), "host: 127.0.0.1");
        (
            response.status(),
            response
                .body
                .trim()
                .trim_start_matches("current log level is ")
                .to_owned(),
        )
    };
    assert_eq!(
        change("?level=access:off%2Cdebug"),
        (200, "access=off,debug".into())
    );
    assert_eq!(change("?level=loud").0, 400);
    assert_eq!(change(""), (200, "access=off,debug".into()));
    assert_eq!(change("?reset"), (200, "info".into()));

    assert_eq!(
        change("?level=error,shutdown=info"),
        (200, "shutdown=info,error".into())
    );
    server
        .proxy
        .wait_for_metric("culvert_reloads_total", &[], 0.0);
    std::fs::write(server.path("policies/rules.yaml"), "# no policies, edited").unwrap();
    server
        .proxy
        .wait_for_metric("culvert_reloads_total", &[], 1.0);
    server.proxy.terminate();
    server.proxy.wait_for_exit();
    server.proxy.wait_for_log(&["stopped"]);
    assert!(server.proxy.logged(&["reloaded"]).is_empty());
}

fn tunnel(server: &Server, identity: &str) -> Tunnel {
    server.ca.write_dir(identity, server.path("caller"));
    let stream = TcpStream::connect(server.proxy.listener("inbound")).unwrap();
    Tunnel::open(
        stream,
        Some(&Certificate::read(&server.path("caller"))),
        None,
    )
    .unwrap()
}

/// Asks for `path` several times, and reads no more than the heads.
fn unread(address: SocketAddr, path: &str, count: usize) -> Vec<Wire> {
    let stall = |_| {
        let mut wire = Wire::new(dial(address, |socket| socket.set_recv_buffer_size(4096)));
        wire.send(format!("GET {path} HTTP/1.1\r\nhost: localhost\r\n\r\n"));
        assert_eq!(wire.head().header("transfer-encoding"), Some("chunked"));
        wire
    };
    (0..count).map(stall).collect()
}

#[test]
fn one_callers_baggage_leaves_room_for_others_and_a_large_scrape_is_streamed_whole() {
    let server = Server::start(&crate::rules::deny_principal(STRANGER));
    let greedy = tunnel(&server, STRANGER);
    for index in 0..1100 {
        let baggage = format!("k8s.deployment.name=d{index}");
        let outcome = greedy.connect_with(server.authority(), &[("baggage", &baggage)], b"");
        assert_eq!(outcome.err(), Some(Some(401)));
    }
    let honest = tunnel(&server, CLIENT);
    let baggage = [("baggage", "k8s.deployment.name=web")];
    let _open = honest
        .connect_with(server.authority(), &baggage, b"")
        .unwrap();

    let _stalled = unread(server.proxy.listener("metrics"), "/metrics", 15);
    let text = Wire::connect(server.proxy.listener("metrics"))
        .get("/metrics")
        .body;
    let opened = |labels: &[&str]| {
        let lines = text.lines().filter(|line| {
            line.starts_with("istio_tcp_connections_opened_total{")
                && labels.iter().all(|label| line.contains(label))
        });
        Vec::from_iter(lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()))
    };
    assert_eq!(opened(&[STRANGER]).len(), 1001);
    assert_eq!(opened(&[STRANGER, r#"source_workload="unknown""#]), [100]);
    assert_eq!(opened(&[CLIENT, r#"source_workload="web""#]), [1]);
    assert!(text.contains("\nculvert_label_overflow_connections_total 100\n"));

    // Each family is in one piece, under one heading, and no series comes twice.
    let (mut family, mut seen) = ("", HashSet::new());
    for line in text.lines().filter(|line| !line.starts_with("# HELP")) {
        let key = line.rsplit_once(' ').unwrap().0;
        family = key.strip_prefix("# TYPE ").unwrap_or(family);
        assert!(seen.insert(key) && key.contains(family), "{line}");
    }
}

#[test]
fn a_large_dump_is_streamed_whole_beside_unread_ones() {
    const OPEN: usize = 400;
    let server = Server::start("");
    let tunnels = [(); 4].map(|()| tunnel(&server, CLIENT));
    let _open = Vec::from_iter((0..OPEN).map(|index| {
        let caller = tunnels[index % tunnels.len()].connect(server.authority(), b"");
        (caller.unwrap(), server.application.accept())
    }));
    let _stalled = unread(server.proxy.listener("admin"), "/config_dump", 3);
    let dump = ask(&server, "GET /config_dump", "host: localhost").body;
    let dump: Value = serde_json::from_str(&dump).unwrap();
    let inbound = dump["workloadState"][""]["connections"]["inbound"].as_array();
    assert_eq!(inbound.unwrap().len(), OPEN);
}
