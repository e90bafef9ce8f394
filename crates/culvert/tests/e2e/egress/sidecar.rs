//! A sidecar that dials external hosts itself.

use std::net::IpAddr;

use super::{Fixture, HOST, OPENED, OTHER_HOST, PORT, Running, TLS, entry, hello, wildcard};
use crate::harness::eventually;
use crate::harness::tunnel::client_hello;

#[test]
fn each_resolution_leads_where_it_says() {
    let fixture = Fixture::new();
    let [host, other] = [HOST, OTHER_HOST].map(|ip| fixture.listen(ip, PORT));
    let (mail, web) = (fixture.listen(OTHER_HOST, 2525), fixture.listen(HOST, 80));
    let over_ipv6 = fixture.listen(fixture.outside.ipv6().into(), PORT);
    fixture
        .names
        .set("v6.db.example.com", &[fixture.outside.ipv6().into()], 300);
    fixture.names.set("web.example.com", &[HOST], 300);
    let fixed = format!(
        "hosts: [mail.example.com], addresses: [192.0.2.99], resolution: STATIC, ports: [{{number: 25, name: smtp}}], \
         endpoints: [{{address: {HOST}}}, {{address: {OTHER_HOST}, ports: {{smtp: 2525}}}}]"
    );
    let http = "hosts: [web.example.com], resolution: DNS, ports: [{number: 80, protocol: HTTP}]";
    let sidecar = fixture.sidecar(fixture.declare(&[
        &wildcard("none"),
        &entry("fixed", "none", &fixed),
        &entry("http", "none", http),
        &entry(
            "original",
            "none",
            &format!("hosts: [any.example.com], {TLS}"),
        ),
    ]));

    // DNS: the name decides, whatever was dialled.
    let flow = fixture.reach((OTHER_HOST, PORT), &hello("orders"), &host);
    assert_eq!(flow.source(), fixture.web.ipv4());
    fixture.reach((HOST, PORT), &hello("v6"), &over_ipv6);
    let request = b"GET / HTTP/1.1\r\nHost: web.example.com\r\n\r\n";
    fixture.reach((OTHER_HOST, 80), request, &web);
    // NONE: the address does, if it is the name's.
    fixture
        .names
        .set("any.example.com", &[HOST, OTHER_HOST], 300);
    fixture.reach((OTHER_HOST, PORT), &client_hello("any.example.com"), &other);
    // STATIC: the endpoints do, and a dead one is passed over. The client need not speak first.
    for _ in 0..8 {
        fixture.reach(([192, 0, 2, 99], 25), b"", &mail);
    }

    let labels = [
        r#"destination_service="mail.example.com""#,
        r#"destination_service_name="fixed""#,
    ];
    assert_eq!(sidecar.metric(OPENED, &labels), 8.0);
    drop(flow);
    let line = sidecar.wait_for_log(&["connection complete", "orders.db.example.com"]);
    assert_eq!(line["dst.service"], "orders.db.example.com");
    assert_eq!(line["dst.addr"], format!("{HOST}:{PORT}"));
}

#[test]
fn registry_only_sends_no_syn_to_what_is_not_declared() {
    let fixture = Fixture::new();
    let host = fixture.listen(HOST, PORT);
    let sidecar = fixture.sidecar(fixture.declare(&[&wildcard("none")]));
    for (port, first) in [
        (443, hello("orders")),
        (PORT, client_hello("db.example.com")),
        (PORT, client_hello("192.0.2.20")),
        (
            PORT,
            b"GET / HTTP/1.1\r\nHost: orders.db.example.com\r\n\r\n".to_vec(),
        ),
        (PORT, hello("missing")),
    ] {
        fixture.call((HOST, port), &first).expect_nothing();
    }
    fixture
        .call((fixture.outside.ipv6(), 443), b"")
        .expect_nothing();

    assert_eq!(sidecar.syns(), 0);
    let refusals = ["undeclared", "no_name", "unresolved"].map(|reason| sidecar.refusals(reason));
    assert_eq!(refusals, [3.0, 2.0, 1.0]);
    sidecar.wait_for_log(&["no ServiceEntry declares 192.0.2.20:443"]);
    sidecar.wait_for_log(&["no ServiceEntry declares db.example.com:27017"]);
    sidecar.wait_for_log(&["cannot resolve missing.db.example.com: there is no such name"]);

    let flow = fixture.reach((HOST, PORT), &hello("orders"), &host);
    assert_eq!(sidecar.syns(), 1);
    sidecar.reload(|| _ = fixture.declare(&[]));
    flow.expect_cut();
    sidecar.wait_for_log(&["closed after a change of policy", "orders.db.example.com"]);
}

#[test]
fn the_rest_passes_unchanged_unless_the_environment_says_registry_only() {
    let fixture = Fixture::new();
    let host = fixture.listen(HOST, PORT);
    fixture.web.capture().unwrap();
    let config = fixture.write(
        "open.yaml",
        "version: 1\negress: {nameservers: [192.0.2.254]}",
    );
    let command = || fixture.sidecar_command(config, fixture.declare(&[&wildcard("none")]));

    let open = Running::start(&fixture.web, command());
    fixture.reach((HOST, PORT), &client_hello("example.org"), &host);
    fixture.reach((HOST, PORT), b"not TLS", &host);
    drop(open);

    let mut command = command();
    command.env("CULVERT_REGISTRY_ONLY", "true");
    let _closed = Running::start(&fixture.web, command);
    fixture.call((HOST, PORT), b"not TLS").expect_nothing();
    host.expect_no_connection();
}

#[test]
fn answers_are_kept_for_their_ttl_and_long_ones_come_over_tcp() {
    let fixture = Fixture::new();
    let host = fixture.listen([0, 0, 0, 0].into(), PORT);
    let _sidecar = fixture.sidecar(fixture.declare(&[&wildcard("none")]));
    let reached = |label| {
        let flow = fixture.reach((HOST, PORT), &hello(label), &host);
        flow.server.stream().local_addr().unwrap().ip()
    };

    for (label, ttl, queries) in [("kept", 300, 1), ("fleeting", 0, 5)] {
        let name = format!("{label}.db.example.com");
        fixture.names.set(&name, &[OTHER_HOST], ttl);
        assert_eq!([label; 5].map(reached), [OTHER_HOST; 5]);
        assert_eq!(fixture.names.queries(&name), [queries, 0], "{name}");
    }

    fixture.names.set("moving.db.example.com", &[OTHER_HOST], 1);
    assert_eq!(reached("moving"), OTHER_HOST);
    for name in ["moving.db.example.com", "kept.db.example.com"] {
        fixture.names.set(name, &[HOST], 300);
    }
    eventually("the answer to expire", || {
        (reached("moving") == HOST).then_some(())
    });
    assert_eq!(reached("kept"), OTHER_HOST);

    let many: [IpAddr; 40] = [OTHER_HOST; 40];
    fixture.names.set("many.db.example.com", &many, 300);
    assert_eq!(reached("many"), OTHER_HOST);
    assert_eq!(fixture.names.queries("many.db.example.com"), [1, 1]);
}
