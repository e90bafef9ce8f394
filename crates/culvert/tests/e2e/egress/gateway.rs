//! The gateway, behind a sidecar and with callers that have none.

use std::net::SocketAddr;
use std::sync::Arc;

use rustls::ClientConnection;
use rustls::crypto::aws_lc_rs::kx_group::X25519MLKEM768;

use super::{
    Fixture, HOST, OPENED, OTHER_HOST, PORT, TLS, arrive, entry, for_entry, hello, only, policy,
    wildcard,
};
use crate::harness::frames::Frames;
use crate::harness::tunnel::{Certificate, client_hello, raw};
use crate::harness::wire::{Application, End, Wire, converse, exchange_bulk};
use crate::harness::{CLIENT, STRANGER, eventually, resource};

/// A gateway that takes plain TCP as well, and has a label.
fn both_ways(fixture: &Fixture) -> &'static str {
    fixture.write(
        "both.yaml",
        "version: 1\ncertDir: certs/egress\nmetrics: 127.0.0.1:15020\nworkload: {labels: {app: egress}}\n\
         egress: {nameservers: [192.0.2.254]}\n\
         gateway: {name: egress, plaintext: [{port: 27017}, {port: 25}], ownAddresses: [192.0.2.21], \
         allowedAddresses: ['127.0.0.1:8000']}",
    )
}

/// Lets the web pod through a gateway's plaintext ports.
fn from_web() -> String {
    policy(
        "web",
        "rules: [{from: [{source: {ipBlocks: [192.0.2.1]}}]}]",
    )
}

#[test]
fn plain_tcp_goes_by_name_or_by_port() {
    let fixture = Fixture::new();
    let (host, mail) = (fixture.listen(HOST, PORT), fixture.listen(HOST, 25));
    let by_port = "hosts: [orders.db.example.com], resolution: DNS, ports: [{number: 25}]";
    let resources = [&*wildcard("none"), &entry("mail", "none", by_port)];
    let gateway = fixture.gateway(both_ways(&fixture), fixture.declare(&resources));
    let front = fixture.gateway.ipv4();

    fixture
        .call((front, PORT), &hello("orders"))
        .expect_nothing();
    fixture.call((front, 25), b"").expect_nothing();
    gateway.wait_for_log(&["policy rejection", "a plaintext port needs one"]);
    gateway.reload(|| _ = fixture.declare(&[resources[0], resources[1], &from_web()]));
    let mut named = fixture.reach((front, PORT), &hello("orders"), &host);
    exchange_bulk(&mut named.client, &mut named.server, 1 << 20);
    assert_eq!(named.source(), front);
    assert_eq!(fixture.reach((front, 25), b"", &mail).source(), front);

    let strict = resource("PeerAuthentication", "strict", "{mtls: {mode: STRICT}}");
    let strict = strict.replace("namespace: foo", "namespace: shop");
    gateway.reload(|| _ = fixture.declare(&[resources[0], &from_web(), &strict]));
    named.expect_cut();
    fixture
        .call((front, PORT), &hello("orders"))
        .expect_nothing();
    assert_eq!(gateway.syns(), 2);
}

#[test]
fn neither_a_name_nor_an_address_makes_it_an_open_relay() {
    let fixture = Fixture::new();
    let [host, other] = [HOST, OTHER_HOST].map(|ip| fixture.listen(ip, PORT));
    let inside = fixture
        .gateway
        .enter(|| Application::bind(("127.0.0.1", 8000)));
    let declared = "hosts: [local.example.com], resolution: STATIC, endpoints: [{address: 127.0.0.1}], \
         addresses: [192.0.2.99], ports: [{number: 8000}]";
    let gateway = fixture.gateway(
        both_ways(&fixture),
        fixture.declare(&[
            &wildcard("egress"),
            &entry(
                "original",
                "egress",
                &format!("hosts: [any.example.com], {TLS}"),
            ),
            &entry(
                "elsewhere",
                "another",
                &format!("hosts: [theirs.example.com], {TLS}"),
            ),
            &entry("local", "egress", declared),
            &policy("anybody", "rules: [{}]"),
        ]),
    );
    let (tunnel, front) = (fixture.tunnel("web"), fixture.gateway.ipv4());
    let connect = |port, first: &[u8]| tunnel.connect(SocketAddr::new(OTHER_HOST, port), first);
    fixture.names.set("any.example.com", &[HOST], 300);
    fixture.names.set("theirs.example.com", &[HOST], 300);

    assert_eq!(connect(443, b"").err(), Some(Some(401)));
    assert_eq!(connect(8000, b"").err(), Some(Some(401)));
    assert_eq!(
        tunnel.connect("example.org:443", b"").err(),
        Some(Some(400))
    );
    let mut names = Vec::from(["example.org", "theirs.example.com"].map(client_hello));
    for (label, ip) in [
        ("loop", [127, 0, 0, 1].into()),
        ("own", front.into()),
        ("front", OTHER_HOST),
    ] {
        fixture
            .names
            .set(&format!("{label}.db.example.com"), &[ip], 300);
        names.push(hello(label));
    }
    for first in names {
        connect(PORT, &first).unwrap().expect_nothing();
        fixture.call((front, PORT), &first).expect_nothing();
    }
    assert_eq!(gateway.syns(), 0);
    assert_eq!(
        ["undeclared", "forbidden_address"].map(|it| gateway.refusals(it)),
        [6.0, 6.0]
    );
    gateway.wait_for_log(&["no ServiceEntry declares 192.0.2.21:443", CLIENT]);

    for first in [hello("orders"), client_hello("any.example.com")] {
        arrive(&mut connect(PORT, &first).unwrap(), &first, &host);
    }
    other.expect_no_connection();
    arrive(
        &mut tunnel.connect("192.0.2.99:8000", b"").unwrap(),
        b"",
        &inside,
    );
}

#[test]
fn an_entry_cannot_lead_to_what_only_the_gateway_can_reach() {
    let fixture = Fixture::new();
    let inside = fixture
        .gateway
        .enter(|| Application::bind(("0.0.0.0", 8001)));
    let to = |last: u8, address: &str| {
        let spec = format!(
            "hosts: [n{last}.test], addresses: [192.0.2.{last}], resolution: STATIC, \
             ports: [{{number: 8001}}], endpoints: [{{address: {address}}}]"
        );
        entry(&format!("n{last}"), "egress", &spec)
    };
    let original = "hosts: [own.test], addresses: [127.0.0.1, 192.0.2.2], ports: [{number: 8001}]";
    let entries = to(98, "127.0.0.1") + &to(99, "192.0.2.2") + &entry("own", "egress", original);
    let gateway = fixture.gateway(both_ways(&fixture), fixture.declare(&[&entries]));
    let tunnel = fixture.tunnel("web");
    for address in ["192.0.2.98", "192.0.2.99", "127.0.0.1", "192.0.2.2"] {
        let refused = tunnel.connect(format!("{address}:8001"), b"");
        assert_eq!(refused.err(), Some(Some(401)), "{address}");
    }
    inside.expect_no_connection();
    assert_eq!(gateway.refusals("forbidden_address"), 4.0);
    gateway.wait_for_log(&["127.0.0.1:8001", "gateway.allowedAddresses"]);
}

#[test]
fn a_caller_that_names_no_host_is_refused_with_the_reason() {
    let fixture = Fixture::new();
    let gateway = fixture.gateway(both_ways(&fixture), fixture.declare(&[&wildcard("egress")]));
    let (tunnel, front) = (fixture.tunnel("web"), fixture.gateway.ipv4());
    for (first, reason) in [
        (client_hello("192.0.2.20"), "has no server name (SNI)"),
        (b"SSH-2.0-client\r\n".to_vec(), "not a TLS ClientHello"),
        (Vec::new(), "named no host in 3s"),
    ] {
        let mut plain = fixture.call((front, PORT), &first);
        tunnel
            .connect(SocketAddr::new(HOST, PORT), &first)
            .unwrap()
            .expect_nothing();
        plain.expect_nothing();
        gateway.wait_for_log(&[reason, CLIENT]);
    }
    let mut cut_short = fixture.call((front, PORT), &hello("orders")[..50]);
    cut_short.finish();
    cut_short.expect_nothing();
    gateway.wait_for_log(&["it ended before it named a host"]);
    assert_eq!((gateway.refusals("no_name"), gateway.syns()), (7.0, 0));
}

#[test]
fn a_client_hello_may_be_large_and_split() {
    let fixture = Fixture::new();
    let host = fixture.listen(HOST, PORT);
    let resources = fixture.declare(&[&wildcard("egress")]);
    let _gateway = fixture.gateway("gateway.yaml", resources);
    let tunnel = fixture.tunnel("web");
    let _sidecar = fixture.sidecar(resources);

    for (record_size, padding, piece) in [
        (Some(32), 0, 131),
        (None, 60_000, 4001),
        (Some(64), 30_000, 1 << 16),
    ] {
        let mut provider = rustls::crypto::aws_lc_rs::default_provider();
        provider.kx_groups = vec![X25519MLKEM768];
        let mut config = rustls::ClientConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .unwrap()
            .with_root_certificates(rustls::RootCertStore::empty())
            .with_no_client_auth();
        config.max_fragment_size = record_size;
        config.alpn_protocols = vec![vec![b'p'; 250]; padding / 250];
        let name = "orders.db.example.com".try_into().unwrap();
        let (mut tls, mut first) = (
            ClientConnection::new(Arc::new(config), name).unwrap(),
            Vec::new(),
        );
        while tls.wants_write() {
            tls.write_tls(&mut first).unwrap();
        }

        let mut captured = fixture.call((HOST, PORT), b"");
        first.chunks(piece).for_each(|piece| captured.send(piece));
        arrive(&mut captured, &first, &host);

        // A sidecar sends the hello in one piece, but ztunnel passes it on as it comes.
        let mut direct = tunnel.connect(SocketAddr::new(HOST, PORT), b"").unwrap();
        first.chunks(piece).for_each(|piece| direct.send(piece));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let mut server = host.accept();
                server.expect(&first);
                server.send("whole");
            });
            direct.expect("whole");
        });
    }
}

#[test]
fn policy_sees_the_principal_the_name_the_address_and_the_port() {
    let fixture = Fixture::new();
    let host = fixture.listen([0, 0, 0, 0].into(), PORT);
    fixture.outside.add_address([192, 0, 2, 22].into()).unwrap();
    fixture
        .names
        .set("payroll.db.example.com", &[[192, 0, 2, 22].into()], 300);
    let opaque = format!(
        "hosts: [mail.example.com], resolution: STATIC, endpoints: [{{address: {HOST}}}], \
         ports: [{{number: 25, targetPort: {PORT}}}]"
    );
    fixture.names.set("mail.example.com", &[HOST], 300);
    let entries = wildcard("egress") + &entry("mail", "egress", &opaque);
    let gateway = fixture.gateway(both_ways(&fixture), fixture.declare(&[&entries]));
    let (web, stranger) = (fixture.tunnel("web"), fixture.tunnel("stranger"));
    // Each asks for the address of `orders`.
    let calls = [
        (&web, PORT, hello("orders")),
        (&stranger, PORT, hello("orders")),
        (&web, PORT, hello("payroll")),
        (&web, 25, Vec::new()),
    ];

    let selector = "selector: {matchLabels: {app: egress}}";
    let for_gateway = |name| {
        format!("targetRefs: [{{group: gateway.networking.k8s.io, kind: Gateway, name: {name}}}]")
    };
    let deny = |key, value| {
        format!("action: DENY, rules: [{{when: [{{key: {key}, values: ['{value}']}}]}}]")
    };
    let by_path = "action: DENY, rules: [{to: [{operation: {paths: [/admin]}}]}]".to_owned();
    for (scope, rules, expected) in [
        (selector.to_owned(), only(CLIENT), "yes no yes yes"),
        (
            selector.to_owned(),
            deny("destination.ip", "192.0.2.22"),
            "yes yes no yes",
        ),
        (
            for_gateway("egress"),
            deny("connection.sni", "orders.*"),
            "no no yes yes",
        ),
        (
            for_gateway("egress"),
            deny("destination.port", "25"),
            "yes yes yes no",
        ),
        (for_gateway("another"), only(STRANGER), "yes yes yes yes"),
        (for_entry("databases"), only(STRANGER), "no yes no yes"),
        (for_entry("mail"), by_path, "yes yes yes no"),
    ] {
        let policy = policy("rules", &format!("{scope}, {rules}"));
        gateway.reload(|| _ = fixture.declare(&[&entries, &policy]));
        let before = gateway.syns();
        for ((tunnel, port, first), verdict) in calls.iter().zip(expected.split(' ')) {
            match (tunnel.connect(SocketAddr::new(HOST, *port), first), verdict) {
                (Ok(mut client), "yes") => drop(arrive(&mut client, first, &host)),
                (Ok(mut client), _) => client.expect_nothing(),
                (Err(status), _) => assert_eq!((status, verdict), (Some(401), "no"), "{policy}"),
            }
        }
        assert_eq!(
            gateway.syns() - before,
            expected.matches("yes").count(),
            "{policy}"
        );
    }
    let labels = [
        r#"response_flags="DENY""#,
        r#"destination_service="payroll.db.example.com""#,
        CLIENT,
    ];
    assert_eq!(
        gateway.metric("istio_tcp_connections_closed_total", &labels),
        2.0
    );
    let line = gateway.wait_for_log(&["policy rejection", STRANGER]);
    assert_eq!(line["dst.service"], "orders.db.example.com");
}

#[test]
fn a_refused_caller_causes_no_look_up() {
    let fixture = Fixture::new();
    let host = fixture.listen(HOST, PORT);
    let rule = policy(
        "web",
        &format!("{}, {}", for_entry("databases"), only(CLIENT)),
    );
    let gateway = fixture.gateway(
        "gateway.yaml",
        fixture.declare(&[&wildcard("egress"), &rule]),
    );
    let first = hello("orders");
    let call = |name| {
        let tunnel = fixture.tunnel(name);
        (
            tunnel.connect(SocketAddr::new(HOST, PORT), &first).unwrap(),
            tunnel,
        )
    };
    call("stranger").0.expect_nothing();
    gateway.wait_for_log(&["policy rejection", STRANGER, "orders.db.example.com"]);
    assert_eq!(fixture.names.queries("orders.db.example.com"), [0, 0]);
    arrive(&mut call("web").0, &first, &host);
    assert_eq!(fixture.names.queries("orders.db.example.com"), [1, 0]);
}

#[test]
fn a_connect_that_is_cancelled_during_its_dial_resets_the_host() {
    const CANCEL: u32 = 8;
    const DROP_SYNS: &str = "INPUT -p tcp --dport 25 --syn -j DROP";

    let fixture = Fixture::new();
    let host = fixture.listen(HOST, 25);
    let by_port = "hosts: [orders.db.example.com], resolution: DNS, ports: [{number: 25}]";
    let mail = entry("mail", "none", by_port);
    let gateway = fixture.gateway(both_ways(&fixture), fixture.declare(&[&mail]));
    let firewall = |action| {
        fixture
            .outside
            .run("iptables", &format!("{action} {DROP_SYNS}"))
    };

    firewall("-A").unwrap();
    let certificate = Certificate::read(&fixture.path("certs/web"));
    let front = (fixture.gateway.ipv4(), 15008).into();
    let mut caller = Frames::client(Wire::over(fixture.web.enter(|| raw(front, &certificate))));
    let authority = format!("{HOST}:25");
    caller.headers(
        1,
        &[(":method", "CONNECT"), (":authority", &authority)],
        false,
    );
    eventually("the dial", || (gateway.syns() > 0).then_some(()));

    // The kernel finishes the dial while the gateway is stopped, with the cancellation unread.
    let mut server = gateway.paused(|| {
        caller.reset(1, CANCEL);
        firewall("-D").unwrap();
        host.accept()
    });
    server.expect_end(End::Reset);
    gateway.wait_for_log(&["connection complete", "reset with"]);
}

#[test]
fn open_connections_end_when_their_policy_or_their_entry_does() {
    let fixture = Fixture::new();
    let host = fixture.listen(HOST, PORT);
    let (any, spec) = (
        wildcard("egress"),
        format!("hosts: [orders.db.example.com], resolution: DNS, {TLS}"),
    );
    let orders = entry("orders", "egress", &spec);
    fixture.names.set("users.db.example.com", &[HOST], 300);
    let gateway = fixture.gateway("gateway.yaml", fixture.declare(&[&any, &orders]));
    let _sidecar = fixture.sidecar(fixture.write("routes.yaml", &any));
    let open = |label| fixture.reach((HOST, PORT), &hello(label), &host);
    let (mut to_orders, to_users) = (open("orders"), open("users"));

    let closed = policy(
        "closed",
        &format!("{}, {}", for_entry("databases"), only(STRANGER)),
    );
    gateway.reload(|| _ = fixture.declare(&[&any, &orders, &closed]));
    to_users.expect_cut();
    converse(&mut to_orders.client, &mut to_orders.server);
    // Its host now falls to the wildcard, and so to the wildcard's policy.
    gateway.reload(|| _ = fixture.declare(&[&any, &closed]));
    to_orders.expect_cut();

    gateway.reload(|| _ = fixture.declare(&[&any]));
    let flow = open("users");
    gateway.reload(|| _ = fixture.declare(&[&closed]));
    flow.expect_cut();
    gateway.wait_for_log(&["closed after a change of policy: no ServiceEntry declares users.db"]);
    gateway.wait_for_log(&["targets the ServiceEntry shop/databases, which no file declares"]);
}

#[test]
fn a_sidecar_trusts_only_the_gateways_identity_and_never_goes_round_it() {
    let fixture = Fixture::new();
    let host = fixture.listen(HOST, PORT);
    let resources = fixture.declare(&[&wildcard("egress")]);
    let sidecar = fixture.sidecar(resources);
    fixture
        .call((HOST, PORT), &hello("orders"))
        .expect_nothing();
    fixture.ca.write_dir(
        "cluster.local/ns/shop/sa/other",
        fixture.path("certs/egress"),
    );
    let _gateway = fixture.gateway("gateway.yaml", resources);
    fixture
        .call((HOST, PORT), &hello("orders"))
        .expect_nothing();

    host.expect_no_connection();
    let failed = |flag| sidecar.metric("istio_tcp_connections_failed_total", &[flag]);
    assert_eq!(["CONNECT", "IDENTITY_ERROR"].map(failed), [1.0, 1.0]);
}

#[test]
fn names_under_a_wildcard_make_a_bounded_number_of_series() {
    let fixture = Fixture::new();
    let host = fixture.listen(HOST, PORT);
    let gateway = fixture.gateway(
        both_ways(&fixture),
        fixture.declare(&[&wildcard("egress"), &from_web()]),
    );
    for label in (0..520).map(|number| format!("n{number}")) {
        fixture
            .names
            .set(&format!("{label}.db.example.com"), &[HOST], 300);
        fixture.reach((fixture.gateway.ipv4(), PORT), &hello(&label), &host);
    }
    let opened = |host| {
        gateway.metric(
            OPENED,
            &[&format!("destination_service=\"{host}.db.example.com\"")],
        )
    };
    assert_eq!(
        ["n0", "n499", "n500", "*"].map(opened),
        [1.0, 1.0, 0.0, 20.0]
    );
    gateway.wait_for_log(&["connection complete", "n519.db.example.com"]);
}
