//! Mistakes stop start-up, and name their line.

use std::process::Command;

use super::{Fixture, HOST, PORT, TLS, entry, hello, wildcard};
use crate::harness::proxy::Proxy;

#[track_caller]
fn expect_error(fixture: &Fixture, mut command: Command, parts: [&str; 2]) {
    let mut proxy = fixture.gateway.enter(|| Proxy::spawn(&mut command));
    assert_eq!(proxy.wait_for_exit().code(), Some(1), "{parts:?}");
    parts
        .iter()
        .for_each(|part| _ = proxy.wait_for_log(&[part]));
}

#[test]
fn in_the_configuration() {
    let fixture = Fixture::new();
    let known = "egress:\n  gateways:\n  - {name: a, address: 192.0.2.2";
    for (text, line, message) in [
        (format!("{known}}}"), 5, "either the `identity`"),
        (
            format!("{known}, plaintext: true, port: 1}}"),
            5,
            "remove `port`",
        ),
        (
            format!("{known}:15008, plaintext: true}}"),
            5,
            "192.0.2.2:15008",
        ),
        (
            format!(
                "{known}, plaintext: true}}\n  - {{name: a, address: b.test, plaintext: true}}"
            ),
            6,
            "listed twice",
        ),
        (
            format!("{known}, plaintext: true}}\ngateway: {{name: b}}"),
            5,
            "remove `egress.gateways`",
        ),
        ("egress:\n  registryonly: true".into(), 4, "registryOnly"),
        ("egress:\n  nameservers: [dns.test]".into(), 4, "dns.test"),
        (
            "gateway:\n  name: a\n  plaintext: [{port: 0}]".into(),
            5,
            "not a port",
        ),
        (
            "gateway: {name: a}\ninbound: {ports: [80]}".into(),
            3,
            "a gateway has no",
        ),
    ] {
        let config = fixture.write(
            "bad.yaml",
            &format!("version: 1\ncertDir: certs/web\n{text}\n"),
        );
        let command = fixture.sidecar_command(config, "2-sidecar.yaml");
        expect_error(&fixture, command, [&format!("bad.yaml:{line}"), message]);
    }
}

#[test]
fn in_an_entry() {
    let fixture = Fixture::new();
    let (first, spec) = (wildcard("none"), format!("hosts: [a.test], {TLS}"));
    for (second, line, message) in [
        (
            entry("b", "egres", &spec),
            7,
            "the gateway \"egres\" is unknown",
        ),
        (
            entry("b", "none", &format!("hosts: ['*.db.example.com'], {TLS}")),
            7,
            "cannot be told from shop/databases",
        ),
        (
            entry("b", "none", &format!("{spec}, resolution: STATIC")),
            10,
            "needs endpoints",
        ),
        (
            entry("b", "egress", &spec).replace("ServiceEntry", "serviceentry"),
            8,
            "`ServiceEntry`",
        ),
        (
            entry("b", "egress", &spec).replace("networking", "network"),
            7,
            "`networking.istio.io/v1`",
        ),
        (
            entry("b", "egress", &spec).replace("use-way", "use_way"),
            9,
            "`istio.io/use-waypoint`",
        ),
    ] {
        let command = fixture.sidecar_command("sidecar.yaml", fixture.declare(&[&first, &second]));
        expect_error(
            &fixture,
            command,
            [&format!("resources.yaml:{line}"), message],
        );
    }
}

#[test]
fn a_bad_edit_keeps_the_last_entries() {
    let fixture = Fixture::new();
    let host = fixture.listen(HOST, PORT);
    let sidecar = fixture.sidecar(fixture.declare(&[&wildcard("none")]));
    fixture.declare(&[&wildcard("egres")]);
    sidecar.wait_for_log(&["resources.yaml:2", "is unknown"]);
    fixture.reach((HOST, PORT), &hello("orders"), &host);
    fixture.call((HOST, 443), b"").expect_nothing();
    assert_eq!(sidecar.syns(), 1);
}
