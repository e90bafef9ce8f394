//! The gateway, behind a sidecar and with callers that have none.

use std::net::SocketAddr;
use std::sync::Arc;

use rustls::ClientConnection;
use rustls::crypto::aws_lc_rs::kx_group::X25519MLKEM768;

use super::{
    HOST, OPENED, OTHER_HOST, PORT, Scene, TLS, arrive, entry, for_entry, hello, only, policy,
    wildcard,
};
use crate::harness::tunnel::client_hello;
use crate::harness::wire::{Application, converse, exchange_bulk};
use crate::harness::{CLIENT, STRANGER, resource};

/// A gateway that takes plain TCP as well, and has a label.
fn both_ways(scene: &Scene) -> &'static str {
    scene.write(
        "both.yaml",
        "version: 1\ncertDir: certs/egress\nmetrics: 127.0.0.1:15020\nworkload: {labels: {app: egress}}\n\
         egress: {nameservers: [192.0.2.254]}\n\
         gateway: {name: egress, plaintext: [{port: 27017}, {port: 25}], ownAddresses: [192.0.2.21]}",
    )
}

#[test]
fn plain_tcp_goes_by_name_or_by_port() {
    let scene = Scene::new();
    let (host, mail) = (scene.listen(HOST, PORT), scene.listen(HOST, 25));
    let by_port = "hosts: [orders.db.example.com], resolution: DNS, ports: [{number: 25}]";
    let resources = [&*wildcard("none"), &entry("mail", "none", by_port)];
    let gateway = scene.gateway(both_ways(&scene), scene.declare(&resources));
    let front = scene.gateway.ipv4();

    let mut named = scene.reach((front, PORT), &hello("orders"), &host);
    exchange_bulk(&mut named.client, &mut named.server, 1 << 20);
    assert_eq!(named.source(), front);
    assert_eq!(scene.reach((front, 25), b"", &mail).source(), front);

    let strict = resource("PeerAuthentication", "strict", "{mtls: {mode: STRICT}}");
    let strict = strict.replace("namespace: foo", "namespace: shop");
    gateway.reload(|| _ = scene.declare(&[resources[0], &strict]));
    named.expect_cut();
    scene.call((front, PORT), &hello("orders")).expect_nothing();
    assert_eq!(gateway.syns(), 2);
}

#[test]
fn neither_a_name_nor_an_address_makes_it_an_open_relay() {
    let scene = Scene::new();
    let [host, other] = [HOST, OTHER_HOST].map(|ip| scene.listen(ip, PORT));
    let inside = scene
        .gateway
        .enter(|| Application::bind(("127.0.0.1", 8000)));
    let declared = "hosts: [local.example.com], resolution: STATIC, endpoints: [{address: 127.0.0.1}], \
         addresses: [192.0.2.99], ports: [{number: 8000}]";
    let gateway = scene.gateway(
        both_ways(&scene),
        scene.declare(&[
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
        ]),
    );
    let (tunnel, front) = (scene.tunnel("web"), scene.gateway.ipv4());
    let connect = |port, first: &[u8]| tunnel.connect(SocketAddr::new(OTHER_HOST, port), first);
    scene.names.set("any.example.com", &[HOST], 300);
    scene.names.set("theirs.example.com", &[HOST], 300);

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
        scene
            .names
            .set(&format!("{label}.db.example.com"), &[ip], 300);
        names.push(hello(label));
    }
    for first in names {
        connect(PORT, &first).unwrap().expect_nothing();
        scene.call((front, PORT), &first).expect_nothing();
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
fn a_caller_that_names_no_host_is_refused_with_the_reason() {
    let scene = Scene::new();
    let gateway = scene.gateway(both_ways(&scene), scene.declare(&[&wildcard("egress")]));
    let (tunnel, front) = (scene.tunnel("web"), scene.gateway.ipv4());
    for (first, reason) in [
        (client_hello("192.0.2.20"), "has no server name (SNI)"),
        (b"SSH-2.0-client\r\n".to_vec(), "not a TLS ClientHello"),
        (Vec::new(), "named no host in 3s"),
    ] {
        let mut plain = scene.call((front, PORT), &first);
        tunnel
            .connect(SocketAddr::new(HOST, PORT), &first)
            .unwrap()
            .expect_nothing();
        plain.expect_nothing();
        gateway.wait_for_log(&[reason, CLIENT]);
    }
    let mut cut_short = scene.call((front, PORT), &hello("orders")[..50]);
    cut_short.finish();
    cut_short.expect_nothing();
    gateway.wait_for_log(&["it ended before it named a host"]);
    assert_eq!((gateway.refusals("no_name"), gateway.syns()), (7.0, 0));
}

#[test]
fn a_client_hello_may_be_large_and_split() {
    let scene = Scene::new();
    let host = scene.listen(HOST, PORT);
    let resources = scene.declare(&[&wildcard("egress")]);
    let _gateway = scene.gateway("gateway.yaml", resources);
    let tunnel = scene.tunnel("web");
    let _sidecar = scene.sidecar(resources);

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

        let mut captured = scene.call((HOST, PORT), b"");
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
    let scene = Scene::new();
    let host = scene.listen([0, 0, 0, 0].into(), PORT);
    scene.outside.add_address([192, 0, 2, 22].into()).unwrap();
    scene
        .names
        .set("payroll.db.example.com", &[[192, 0, 2, 22].into()], 300);
    let opaque = format!(
        "hosts: [mail.example.com], resolution: STATIC, endpoints: [{{address: {HOST}}}], \
         ports: [{{number: 25, targetPort: {PORT}}}]"
    );
    let entries = wildcard("egress") + &entry("mail", "egress", &opaque);
    let gateway = scene.gateway(both_ways(&scene), scene.declare(&[&entries]));
    let (web, stranger) = (scene.tunnel("web"), scene.tunnel("stranger"));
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
        gateway.reload(|| _ = scene.declare(&[&entries, &policy]));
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
fn open_connections_end_when_their_policy_or_their_entry_does() {
    let scene = Scene::new();
    let host = scene.listen(HOST, PORT);
    let (any, spec) = (
        wildcard("egress"),
        format!("hosts: [orders.db.example.com], resolution: DNS, {TLS}"),
    );
    let orders = entry("orders", "egress", &spec);
    scene.names.set("users.db.example.com", &[HOST], 300);
    let gateway = scene.gateway("gateway.yaml", scene.declare(&[&any, &orders]));
    let _sidecar = scene.sidecar(scene.write("routes.yaml", &any));
    let open = |label| scene.reach((HOST, PORT), &hello(label), &host);
    let (mut to_orders, to_users) = (open("orders"), open("users"));

    let closed = policy(
        "closed",
        &format!("{}, {}", for_entry("databases"), only(STRANGER)),
    );
    gateway.reload(|| _ = scene.declare(&[&any, &orders, &closed]));
    to_users.expect_cut();
    converse(&mut to_orders.client, &mut to_orders.server);
    // Its host now falls to the wildcard, and so to the wildcard's policy.
    gateway.reload(|| _ = scene.declare(&[&any, &closed]));
    to_orders.expect_cut();

    gateway.reload(|| _ = scene.declare(&[&any]));
    let flow = open("users");
    gateway.reload(|| _ = scene.declare(&[&closed]));
    flow.expect_cut();
    gateway.wait_for_log(&["closed after a change of policy: no ServiceEntry declares users.db"]);
    gateway.wait_for_log(&["targets the ServiceEntry shop/databases, which no file declares"]);
}

#[test]
fn a_sidecar_trusts_only_the_gateways_identity_and_never_goes_round_it() {
    let scene = Scene::new();
    let host = scene.listen(HOST, PORT);
    let resources = scene.declare(&[&wildcard("egress")]);
    let sidecar = scene.sidecar(resources);
    scene.call((HOST, PORT), &hello("orders")).expect_nothing();
    scene
        .ca
        .write_dir("cluster.local/ns/shop/sa/other", scene.path("certs/egress"));
    let _gateway = scene.gateway("gateway.yaml", resources);
    scene.call((HOST, PORT), &hello("orders")).expect_nothing();

    host.expect_no_connection();
    let failed = |flag| sidecar.metric("istio_tcp_connections_failed_total", &[flag]);
    assert_eq!(["CONNECT", "IDENTITY_ERROR"].map(failed), [1.0, 1.0]);
}

#[test]
fn names_under_a_wildcard_make_a_bounded_number_of_series() {
    let scene = Scene::new();
    let host = scene.listen(HOST, PORT);
    let gateway = scene.gateway(both_ways(&scene), scene.declare(&[&wildcard("egress")]));
    for label in (0..520).map(|number| format!("n{number}")) {
        scene
            .names
            .set(&format!("{label}.db.example.com"), &[HOST], 300);
        scene.reach((scene.gateway.ipv4(), PORT), &hello(&label), &host);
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
