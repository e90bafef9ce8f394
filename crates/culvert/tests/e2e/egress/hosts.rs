//! Several hosts on one port, and several entries for one host: each client reaches its own.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use culvert_testkit::netns::NameServer;

use super::{
    Fixture, HOST, OPENED, OTHER_HOST, PORT, Running, TLS, arrive, entry, for_entry, hello, only,
    policy,
};
use crate::harness::proxy::Proxy;
use crate::harness::tunnel::client_hello;
use crate::harness::{CLIENT, DEADLINE, eventually, with_resolv_conf};

const OPEN: &str = "version: 1\negress: {nameservers: [192.0.2.254]}";

/// `label.db.example.com` in plain TCP, with no `addresses`.
fn database(label: &str, gateway: &str) -> String {
    let spec =
        format!("hosts: [{label}.db.example.com], resolution: DNS, ports: [{{number: {PORT}}}]");
    entry(label, gateway, &spec)
}

fn opened(proxy: &Running, label: &str) -> f64 {
    proxy.metric(
        OPENED,
        &[&format!("destination_service=\"{label}.db.example.com\"")],
    )
}

#[test]
fn a_second_database_is_refused_until_it_is_declared_and_never_taken_for_the_first() {
    let fixture = Fixture::new();
    let [orders, stock] = [HOST, OTHER_HOST].map(|ip| fixture.listen(ip, PORT));
    fixture
        .names
        .set("stock.db.example.com", &[OTHER_HOST], 300);
    let first = database("orders", "none");
    let sidecar = fixture.sidecar(fixture.declare(&[&first]));
    let mut flow = fixture.reach((HOST, PORT), b"", &orders);
    fixture.call((OTHER_HOST, PORT), b"").expect_nothing();
    assert_eq!((sidecar.refusals("undeclared"), sidecar.syns()), (1.0, 1));

    sidecar.reload(|| _ = fixture.declare(&[&first, &database("stock", "none")]));
    let second = fixture.reach((OTHER_HOST, PORT), b"", &stock);
    fixture.reach((HOST, PORT), b"", &orders);
    assert_eq!(
        ["orders", "stock"].map(|it| opened(&sidecar, it)),
        [2.0, 1.0]
    );

    sidecar.reload(|| _ = fixture.declare(&[&first]));
    second.expect_cut();
    flow.converse();
    drop(sidecar);

    let command = fixture.sidecar_command(fixture.write("open.yaml", OPEN), "resources.yaml");
    let open = Running::start(&fixture.web, command);
    fixture.reach((OTHER_HOST, PORT), b"", &stock);
    fixture.reach((HOST, PORT), b"", &orders);
    assert_eq!(opened(&open, "orders"), 1.0);
}

#[test]
fn a_host_that_moves_is_reached_at_either_address() {
    let fixture = Fixture::new();
    let [before, _after] = [HOST, OTHER_HOST].map(|ip| fixture.listen(ip, PORT));
    let sidecar = fixture.sidecar(fixture.declare(&[&database("orders", "none")]));
    fixture.reach((HOST, PORT), b"", &before);

    // Within the TTL, as when an application gets another of several answers.
    fixture
        .names
        .set("orders.db.example.com", &[OTHER_HOST], 300);
    let mut calls = Vec::new();
    eventually("the new address to be learnt", || {
        calls.push(fixture.call((OTHER_HOST, PORT), b""));
        (opened(&sidecar, "orders") > 1.0).then_some(())
    });
    before.expect_no_connection();
    fixture.reach((HOST, PORT), b"", &before);
}

#[test]
fn an_unseen_address_of_a_pool_does_not_go_round_the_gateway() {
    let fixture = Fixture::new();
    let other = fixture.listen(OTHER_HOST, PORT);
    let resources = fixture.declare(&[&database("orders", "egress")]);
    let _gateway = fixture.gateway("gateway.yaml", resources);
    let config = std::fs::read_to_string(fixture.path("sidecar.yaml")).unwrap();
    let open = config.replace("registryOnly: true", "registryOnly: false");
    fixture.write("sidecar.yaml", &open);
    let sidecar = fixture.sidecar(resources);
    // While the name has one address, this is plainly another host.
    fixture.reach((OTHER_HOST, PORT), b"", &other);

    let (mut calls, mut pool) = (Vec::new(), (100..200).cycle());
    eventually("the name to be seen as a pool", || {
        let address = IpAddr::from([192, 0, 2, pool.next()?]);
        fixture.names.set("orders.db.example.com", &[address], 300);
        calls.push(fixture.call((IpAddr::from([192, 0, 2, 99]), PORT), b""));
        (sidecar.refusals("undeclared") > 0.0).then_some(())
    });
    fixture.call((OTHER_HOST, PORT), b"").expect_nothing();
    sidecar.wait_for_log(&["it may be orders.db.example.com", "capture DNS"]);
    other.expect_no_connection();
}

#[test]
fn the_answer_that_the_application_got_counts_under_dns_capture() {
    let fixture = Fixture::new();
    let host = fixture.listen(OTHER_HOST, PORT);
    let theirs = NameServer::start(&fixture.gateway).unwrap();
    theirs.set("orders.db.example.com", &[OTHER_HOST], 300);
    fixture.web.capture().unwrap();
    fixture.web.capture_dns().unwrap();
    let resolv_conf = fixture.path(fixture.write("resolv.conf", "nameserver 192.0.2.2"));
    let mut command = fixture.sidecar_command(
        "sidecar.yaml",
        fixture.declare(&[&database("orders", "none")]),
    );
    command.env("ISTIO_META_DNS_CAPTURE", "true");
    let _sidecar = Running::start(&fixture.web, with_resolv_conf(&command, &resolv_conf));
    fixture.call((OTHER_HOST, PORT), b"").expect_nothing();

    let query = b"\0\x01\x01\0\0\x01\0\0\0\0\0\0\x06orders\x02db\x07example\x03com\0\0\x01\0\x01";
    let socket = fixture.web.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    socket.send_to(query, theirs.address()).unwrap();
    socket.recv(&mut [0; 512]).unwrap();
    fixture.reach((OTHER_HOST, PORT), b"", &host);
}

#[test]
fn a_gateway_tells_databases_apart_even_if_its_name_server_differs() {
    let fixture = Fixture::new();
    let [orders, stock] = [HOST, OTHER_HOST].map(|ip| fixture.listen(ip, PORT));
    fixture
        .names
        .set("stock.db.example.com", &[OTHER_HOST], 300);
    let resources = fixture.declare(&[&database("orders", "egress"), &database("stock", "egress")]);
    let gateway = fixture.gateway("gateway.yaml", resources);

    // With only the address to go by.
    let (tunnel, unknown) = (fixture.tunnel("web"), IpAddr::from([192, 0, 2, 99]));
    let connect = |ip| tunnel.connect(SocketAddr::new(ip, PORT), b"");
    arrive(&mut connect(OTHER_HOST).unwrap(), b"", &stock);
    arrive(&mut connect(HOST).unwrap(), b"", &orders);
    assert_eq!(connect(unknown).err(), Some(Some(401)));

    let inner = NameServer::start(&fixture.outside).unwrap();
    inner.set("orders.db.example.com", &[HOST], 300);
    inner.set("stock.db.example.com", &[unknown], 300);
    let config = std::fs::read_to_string(fixture.path("sidecar.yaml")).unwrap();
    fixture.write("sidecar.yaml", &config.replace("192.0.2.254", "192.0.2.20"));
    let _sidecar = fixture.sidecar(resources);
    assert_eq!(
        fixture.reach((unknown, PORT), b"", &stock).source(),
        fixture.gateway.ipv4()
    );
    fixture.reach((HOST, PORT), b"", &orders);
    assert_eq!(
        ["orders", "stock"].map(|it| opened(&gateway, it)),
        [2.0, 2.0]
    );
}

#[test]
fn a_declared_name_opens_no_other_address_under_registry_only() {
    let fixture = Fixture::new();
    let [host, other] = [HOST, OTHER_HOST].map(|ip| fixture.listen(ip, PORT));
    fixture
        .names
        .set("both.db.example.com", &[HOST, OTHER_HOST], 300);
    let none = entry(
        "none",
        "none",
        &format!("hosts: ['*.db.example.com'], {TLS}"),
    );
    let sidecar = fixture.sidecar(fixture.declare(&[&none]));
    fixture.reach((OTHER_HOST, PORT), &hello("orders"), &host);
    fixture
        .call((OTHER_HOST, PORT), &hello("missing"))
        .expect_nothing();
    other.expect_no_connection();
    // Among a name's own addresses, the client's choice stands.
    for _ in 0..8 {
        fixture.reach((OTHER_HOST, PORT), &hello("both"), &other);
    }
    drop(sidecar);

    let command = fixture.sidecar_command(fixture.write("open.yaml", OPEN), "resources.yaml");
    let _open = Running::start(&fixture.web, command);
    fixture.reach((OTHER_HOST, PORT), &hello("orders"), &other);
}

#[test]
fn another_namespaces_range_does_not_take_a_declared_host() {
    let fixture = Fixture::new();
    let [host, other] = [HOST, OTHER_HOST].map(|ip| fixture.listen(ip, PORT));
    let mesh = std::fs::read_to_string(fixture.path("mesh.yaml")).unwrap();
    let theirs = "  - {name: waypoint, namespace: staff, workloadIps: [192.0.2.2]}
services:
  - {name: all, namespace: staff, hostname: all.test, vips: [], cidrVips: [/0.0.0.0/0],
     ports: {27017: 27017}, waypoint: {destination: /192.0.2.2, hboneMtlsPort: 15008}}";
    fixture.write("mesh.yaml", &(mesh + theirs));
    let sidecar = fixture.sidecar(fixture.declare(&[&database("orders", "none")]));
    fixture.reach((HOST, PORT), b"", &host);

    fixture.call((OTHER_HOST, PORT), b"").expect_nothing();
    sidecar.wait_for_log(&["all.test", "192.0.2.2:15008"]);
    other.expect_no_connection();
}

/// `rates.example.com` at `address`, as `namespace` declares it.
fn rates(namespace: &str, address: IpAddr) -> String {
    let spec = format!(
        "hosts: [rates.example.com], resolution: STATIC, endpoints: [{{address: {address}}}], {TLS}"
    );
    entry("rates", "egress", &spec).replace("namespace: shop", &format!("namespace: {namespace}"))
}

#[test]
fn several_namespaces_may_declare_one_host() {
    let fixture = Fixture::new();
    let [host, other] = [HOST, OTHER_HOST].map(|ip| fixture.listen(ip, PORT));
    let first = client_hello("rates.example.com");
    let (staff, shop) = (rates("staff", OTHER_HOST), rates("shop", HOST));
    let resources = fixture.declare(&[&staff, &shop]);
    let gateway = fixture.gateway("gateway.yaml", resources);
    let _sidecar = fixture.sidecar(resources);
    fixture.reach((OTHER_HOST, PORT), &first, &host);

    // A third namespace cannot choose, and where the two agree, it must pass the policies of both.
    let stranger = fixture.tunnel("stranger");
    let call = || {
        stranger
            .connect(SocketAddr::new(HOST, PORT), &first)
            .unwrap()
    };
    call().expect_nothing();
    gateway.wait_for_log(&["it could be for staff/rates or for shop/rates"]);
    let staff = rates("staff", HOST);
    gateway.reload(|| _ = fixture.declare(&[&staff, &shop]));
    arrive(&mut call(), &first, &host);
    let closed = policy(
        "rates",
        &format!("{}, {}", for_entry("rates"), only(CLIENT)),
    );
    gateway.reload(|| _ = fixture.declare(&[&staff, &shop, &closed]));
    call().expect_nothing();
    host.expect_no_connection();
    other.expect_no_connection();
}

#[test]
fn validate_fails_on_the_conflicts_that_stop_a_sidecar_and_warns_of_the_rest() {
    let fixture = Fixture::new();
    let second = |address| rates("shop", address).replace("name: rates", "name: second");
    for (other, status, summary) in [
        (rates("staff", HOST), 0, "0 errors, 0 warnings"),
        (second(HOST), 0, "0 errors, 0 warnings"),
        (rates("staff", OTHER_HOST), 0, "0 errors, 1 warning"),
        (second(OTHER_HOST), 1, "1 error, 0 warnings"),
    ] {
        let file = fixture.declare(&[&rates("shop", HOST), &other]);
        let mut validate = std::process::Command::new(env!("CARGO_BIN_EXE_culvert"));
        let output = validate
            .args(["policy", "validate"])
            .arg(fixture.path(file))
            .output()
            .unwrap();
        assert_eq!(
            (
                output.status.code(),
                String::from_utf8(output.stdout).unwrap()
            ),
            (Some(status), format!("2 resources in 1 file: {summary}\n"))
        );
        let mut command = fixture.sidecar_command("sidecar.yaml", file);
        fixture.web.enter(|| match status {
            0 => drop(Proxy::start(&mut command)),
            _ => assert_eq!(Proxy::spawn(&mut command).wait_for_exit().code(), Some(1)),
        });
    }
}
