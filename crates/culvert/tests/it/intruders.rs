//! Callers that must get no byte through, each beside one that differs in that point and does.

use std::net::{SocketAddr, TcpStream};

use crate::harness::pair::{Pair, Server, call};
use crate::harness::tunnel::{Certificate, Tunnel};
use crate::harness::wire::{Application, Wire, converse};
use crate::harness::{CLIENT, SERVER, STRANGER, authorization};
use crate::rules::{STRICT, deny_principal};

fn certificate(server: &Server, identity: &str) -> Certificate {
    server.ca.write_dir(identity, server.path("caller"));
    Certificate::read(&server.path("caller"))
}

/// Sends a CONNECT with bytes right behind it, and returns the status that refused it, if any.
#[track_caller]
fn refused(
    server: &Server,
    certificate: Option<&Certificate>,
    authority: impl ToString,
) -> Option<u16> {
    let stream = TcpStream::connect(server.proxy.listener("inbound")).unwrap();
    let tunnel = Tunnel::open(stream, certificate, None).ok()?;
    tunnel
        .connect(authority, b"intruder")
        .err()
        .expect("a refusal")
}

/// Shows that the application's first connection is that of a proper caller.
#[track_caller]
fn only_the_control_gets_through(server: &Server) {
    let stream = TcpStream::connect(server.proxy.listener("inbound")).unwrap();
    let tunnel = Tunnel::open(stream, Some(&certificate(server, CLIENT)), None).unwrap();
    let _caller = tunnel.connect(server.authority(), b"control").unwrap();
    server.application.accept().expect("control");
    server.application.expect_no_connection();
}

#[test]
fn no_client_certificate() {
    let server = Server::start("");
    assert_eq!(refused(&server, None, server.authority()), None);
    server
        .proxy
        .wait_for_log(&["no certificates", "only HBONE"]);
    only_the_control_gets_through(&server);
}

#[test]
fn an_expired_client_certificate() {
    let server = Server::start("");
    server.ca.write_expired_dir(CLIENT, server.path("expired"));
    let expired = Certificate::read(&server.path("expired"));
    assert_eq!(refused(&server, Some(&expired), server.authority()), None);
    server.proxy.wait_for_log(&[CLIENT, "it expired at"]);
    only_the_control_gets_through(&server);
}

#[test]
fn a_client_under_a_foreign_root() {
    let server = Server::start("");
    server.ca.write_foreign_dir(CLIENT, server.path("foreign"));
    let foreign = Certificate::read(&server.path("foreign"));
    assert_eq!(refused(&server, Some(&foreign), server.authority()), None);
    server.proxy.wait_for_log(&[CLIENT, "UnknownIssuer"]);
    only_the_control_gets_through(&server);
}

#[test]
fn a_client_of_another_trust_domain() {
    let server = Server::start("");
    let partner = certificate(&server, "partner.test/ns/shop/sa/web");
    assert_eq!(refused(&server, Some(&partner), server.authority()), None);
    server.proxy.wait_for_log(&["is not in the trust domain"]);
    only_the_control_gets_through(&server);
}

#[test]
fn a_server_with_the_wrong_identity() {
    let server = Server::start("");
    server.ca.write_dir(CLIENT, server.path("client"));
    let client = server.client_with("client", STRANGER, server.proxy.listener("inbound"), "");
    let mut caller = call(&client);
    caller.offer("secret");
    caller.expect_nothing();
    client.wait_for_log(&[STRANGER, SERVER]);
    only_the_control_gets_through(&server);
}

#[test]
fn a_server_under_a_foreign_root() {
    let (server, impostor) = (Server::start(""), Server::start(""));
    // The impostor would accept this caller, so only the caller's own check stands in the way.
    impostor.ca.write_dir(CLIENT, server.path("client"));
    let roots = server.path("client/root-cert.pem");
    for (root, trusted) in [
        (server.ca.root_pem(), false),
        (impostor.ca.root_pem(), true),
    ] {
        std::fs::write(&roots, root).unwrap();
        let client = server.client_with("client", SERVER, impostor.proxy.listener("inbound"), "");
        let mut caller = call(&client);
        caller.offer(trusted.to_string());
        match trusted {
            true => impostor.application.accept().expect("true"),
            false => caller.expect_nothing(),
        }
    }
}

#[test]
fn a_denied_principal() {
    let server = Server::start(&deny_principal(STRANGER));
    assert_eq!(
        refused(
            &server,
            Some(&certificate(&server, STRANGER)),
            server.authority()
        ),
        Some(401)
    );
    server.proxy.wait_for_log(&[
        r#""scope":"access""#,
        STRANGER,
        "foo/banned",
        "rules.yaml:5",
    ]);

    let client = server.client(STRANGER);
    let mut caller = call(&client);
    caller.offer("intruder");
    caller.expect_nothing();
    only_the_control_gets_through(&server);
}

#[test]
fn a_principal_that_no_rule_allows() {
    let rule = format!("{{rules: [{{from: [{{source: {{principals: [{CLIENT}]}}}}]}}]}}");
    let server = Server::start(&authorization("web-only", &rule));
    assert_eq!(
        refused(
            &server,
            Some(&certificate(&server, STRANGER)),
            server.authority()
        ),
        Some(401)
    );
    only_the_control_gets_through(&server);
}

#[test]
fn a_connect_to_another_host() {
    let server = Server::start("");
    let neighbour = Application::bind("127.0.0.2:0");
    let certificate = certificate(&server, CLIENT);
    let exposed_port_there = SocketAddr::new(neighbour.address().ip(), server.authority().port());
    for authority in [neighbour.address(), exposed_port_there] {
        assert_eq!(refused(&server, Some(&certificate), authority), Some(400));
    }
    assert_eq!(
        refused(&server, Some(&certificate), "neighbour.test:8080"),
        Some(503)
    );
    neighbour.expect_no_connection();
    only_the_control_gets_through(&server);
}

#[test]
fn a_connect_to_the_proxys_own_ports_or_an_unlisted_one() {
    let server = Server::start("");
    let certificate = certificate(&server, CLIENT);
    let own = ["inbound", "plaintext", "admin", "metrics", "readiness"]
        .map(|kind| server.proxy.listener(kind));
    for authority in own.into_iter().chain([server.application.address()]) {
        assert_eq!(
            refused(&server, Some(&certificate), authority),
            Some(503),
            "{authority}"
        );
    }
    only_the_control_gets_through(&server);
}

#[test]
fn plaintext_on_the_hbone_port() {
    let server = Server::start(STRICT);
    let mut caller = Wire::connect(server.proxy.listener("inbound"));
    caller.offer(format!(
        "CONNECT {} HTTP/1.1\r\n\r\nintruder",
        server.authority()
    ));
    assert!(!caller.rest().0.contains("HTTP"));
    only_the_control_gets_through(&server);
}

#[test]
fn plaintext_under_strict() {
    let pair = Pair::start("");
    let (mut permitted, mut application) = (
        pair.server.call_in_plaintext(),
        pair.server.application.accept(),
    );
    converse(&mut permitted, &mut application);

    pair.server.set_policies(STRICT);
    permitted.expect_nothing();
    let mut caller = pair.server.call_in_plaintext();
    caller.offer("intruder");
    caller.expect_nothing();
    only_the_control_gets_through(&pair.server);
}
