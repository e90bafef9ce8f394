//! What an operator does and sees: new certificates, metrics, readiness, logs and shutdown.

use std::net::{Ipv4Addr, TcpStream};

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use crate::harness::pair::{Pair, Server, call};
use crate::harness::proxy::Proxy;
use crate::harness::tunnel::{Certificate, Tunnel};
use crate::harness::wire::{End, Wire, converse};
use crate::harness::{CLIENT, SERVER, STRANGER, eventually};
use crate::rules::{deny_path, deny_principal};

fn with_drain_deadline(policies: &str, deadline: &str) -> Pair {
    let settings = format!("drainDeadline: {deadline}");
    Pair::around(Server::start_with(
        Ipv4Addr::LOCALHOST.into(),
        policies,
        &settings,
    ))
}

fn wait_until_draining(server: &Server) {
    let readiness = server.proxy.listener("readiness");
    eventually("readiness to fail", || {
        (Wire::connect(readiness).get("/healthz/ready").status() != 200).then_some(())
    });
}

#[test]
fn a_new_certificate_serves_new_tunnels_and_spares_open_flows() {
    let pair = Pair::start("");
    let server = &pair.server;
    let (mut caller, mut application) = pair.connect();
    server.ca.write_dir(CLIENT, server.path("caller"));
    let presented = || {
        let stream = TcpStream::connect(server.proxy.listener("inbound")).unwrap();
        let certificate = Certificate::read(&server.path("caller"));
        Tunnel::open(stream, Some(&certificate), None)
            .unwrap()
            .server_certificate
    };
    let on_disk = || CertificateDer::from_pem_file(server.path("server/cert-chain.pem")).unwrap();
    let first = presented();
    assert_eq!(first, on_disk());

    server
        .proxy
        .reload(|| server.ca.write_dir(SERVER, server.path("server")));
    let second = presented();
    assert_eq!(second, on_disk());
    assert_ne!(second, first);

    std::fs::write(server.path("server/key.pem"), "half written").unwrap();
    server.proxy.wait_for_log(&["reload failed", "key.pem"]);
    assert_eq!(presented(), second);
    converse(&mut caller, &mut application);
}

#[test]
fn both_proxies_count_connections_and_bytes_under_istios_names() {
    let pair = Pair::start("");
    let (mut caller, mut application) = pair.connect();
    caller.send("12345");
    application.expect("12345");
    application.send("123");
    caller.expect("123");

    let source = format!(r#"source_principal="spiffe://{CLIENT}""#);
    let destination = format!(r#"destination_principal="spiffe://{SERVER}""#);
    let reporters = [
        (&pair.client, r#"reporter="source""#),
        (&pair.server.proxy, r#"reporter="destination""#),
    ];
    for (proxy, reporter) in reporters {
        let labels = [
            reporter,
            &source,
            &destination,
            r#"connection_security_policy="mutual_tls""#,
        ];
        proxy.wait_for_metric("istio_tcp_connections_opened_total", &labels, 1.0);
        proxy.wait_for_metric("istio_tcp_received_bytes_total", &labels, 5.0);
        proxy.wait_for_metric("istio_tcp_sent_bytes_total", &labels, 3.0);
        assert_eq!(proxy.metric("istio_tcp_connections_closed_total", &[]), 0.0);
    }
    drop((caller, application));
    for (proxy, reporter) in reporters {
        proxy.wait_for_metric("istio_tcp_connections_closed_total", &[reporter], 1.0);
    }
    let line =
        pair.server
            .proxy
            .wait_for_log(&[r#""scope":"access""#, "connection complete", CLIENT]);
    assert_eq!(
        (&line["bytes_recv"], &line["bytes_sent"]),
        (&5.into(), &3.into())
    );
}

#[test]
fn a_denied_connection_is_counted() {
    let server = Server::start(&deny_principal(STRANGER));
    let client = server.client(STRANGER);
    call(&client).expect_nothing();
    server.proxy.wait_for_metric(
        "istio_tcp_connections_closed_total",
        &[r#"response_flags="DENY""#],
        1.0,
    );
}

#[test]
fn sigterm_lets_open_flows_finish_and_takes_no_new_ones() {
    let mut pair = with_drain_deadline("", "60s");
    let ready = Wire::connect(pair.server.proxy.listener("readiness")).get("/healthz/ready");
    assert_eq!((ready.status(), ready.body.trim()), (200, "ready"));
    let (mut caller, mut application) = pair.connect();

    pair.server.proxy.terminate();
    wait_until_draining(&pair.server);
    converse(&mut caller, &mut application);
    let hbone = pair.server.proxy.listener("inbound");
    eventually("the listener to close", || TcpStream::connect(hbone).err());
    converse(&mut caller, &mut application);

    caller.finish();
    application.expect_end(End::Fin);
    application.send("last words");
    drop(application);
    assert_eq!(caller.rest(), ("last words".into(), End::Fin));
    assert!(pair.server.proxy.wait_for_exit().success());
}

#[test]
fn flows_left_at_the_deadline_are_reset() {
    for policies in [String::new(), deny_path("/admin")] {
        let mut pair = with_drain_deadline(&policies, "100ms");
        let (mut caller, mut application) = pair.connect();
        caller.send("GET / HTTP/1.0\r\nHost: app\r\n\r\n");
        application.head();
        application.send("HTTP/1.0 200 OK\r\n\r\nends at the close");
        caller.head();
        caller.expect("ends at the close");

        pair.server.proxy.terminate();
        caller.expect_end(End::Reset);
        application.expect_end(End::Reset);
        assert!(pair.server.proxy.wait_for_exit().success());
    }
}

#[test]
fn a_drain_closes_idle_http_connections_and_finishes_busy_ones() {
    let mut pair = with_drain_deadline(&deny_path("/admin"), "60s");
    let (mut idle, mut its_application) = pair.connect();
    idle.send_get("/");
    its_application.serve();
    idle.message();
    let (mut busy, mut application) = pair.connect();
    busy.send_get("/slow");
    application.message();

    pair.server.proxy.terminate();
    idle.expect_end(End::Fin);
    application.send("HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\ndone");
    let response = busy.message();
    assert_eq!(
        (response.header("connection"), &*response.body),
        (Some("close"), "done")
    );
    busy.expect_end(End::Fin);
    drop((idle, busy));
    assert!(pair.server.proxy.wait_for_exit().success());
}

#[test]
fn a_successor_takes_every_port_of_a_draining_proxy_and_none_of_a_live_one() {
    let mut pair = with_drain_deadline("", "60s");
    let (mut caller, mut application) = pair.connect();
    let server = &pair.server;
    let [inbound, admin, metrics, readiness] =
        ["inbound", "admin", "metrics", "readiness"].map(|kind| server.proxy.listener(kind));
    let command = |inbound, endpoints: &str| {
        let ports = format!("[{{port: 8080, to: '{}'}}]", server.application.address());
        let config = format!(
            "version: 1\ncertDir: server\ninbound: {{listen: '{inbound}', ports: {ports}}}\n{endpoints}\n"
        );
        Proxy::configured(&server.path("successor.yaml"), &config)
    };
    let refuses = |inbound, endpoints: &str| {
        let mut rival = Proxy::spawn(&mut command(inbound, endpoints));
        assert!(!rival.wait_for_exit().success());
        rival.wait_for_log(&["Address already in use"]);
    };
    let (free, only_metrics) = (
        (Ipv4Addr::LOCALHOST, 0).into(),
        format!("metrics: '{metrics}'"),
    );
    refuses(inbound, "");
    refuses(free, &only_metrics);

    server.proxy.terminate();
    let endpoints = format!("admin: '{admin}'\nmetrics: '{metrics}'\nreadiness: '{readiness}'");
    let successor = Proxy::start(&mut command(inbound, &endpoints));
    assert_eq!(Wire::connect(readiness).get("/healthz/ready").status(), 200);
    let (mut new_caller, mut new_application) = pair.connect();
    converse(&mut new_caller, &mut new_application);
    assert_eq!(
        successor.metric("istio_tcp_connections_opened_total", &[]),
        1.0
    );
    refuses(free, &only_metrics);

    converse(&mut caller, &mut application);
    drop((caller, application));
    assert!(pair.server.proxy.wait_for_exit().success());
}
