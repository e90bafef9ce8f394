//! The replies that the proxy writes itself.

use std::net::UdpSocket;

use culvert_dns::Resolver;
use culvert_mesh::{Family, Registry, Service, ServiceName, Workload};
use domain::base::iana::{OptRcode, Rcode};

use crate::wire::{A, AAAA, SRV, Tcp, Udp, parse, query, records, with_edns};
use crate::{Proxy, endpoint, registry, service};

const WEB: &str = "web.shop.svc.cluster.local";
const HEADLESS: &str = "db.shop.svc.cluster.local";

fn mesh() -> Registry {
    let hidden = Service {
        name: ServiceName {
            name: "hidden".into(),
            namespace: "other".into(),
            hostname: "hidden.test".into(),
        }
        .into(),
        export_to: Some(vec!["other".into()]),
        ..service("hidden.test", &["240.240.0.9"])
    };
    registry([
        service(WEB, &["192.0.2.1", "2001:db8::1", "far/192.0.2.99"]),
        service("api.other.svc.cluster.local", &["192.0.2.2"]),
        service("pay.example.test", &["240.240.0.1"]),
        service("*.example.test", &["240.240.0.2"]),
        service("*.deep.example.test", &["240.240.0.3"]),
        service("real.test", &[]),
        service("empty.shop.svc.cluster.local", &[]),
        hidden,
    ])
}

fn ask(proxy: &Proxy, name: &str, kind: u16) -> Vec<String> {
    let reply = Udp::new().ask(&query(name, kind), proxy.udp);
    let header = parse(&reply).header();
    assert_eq!(
        (header.id(), header.rcode()),
        (0x1234, Rcode::NOERROR),
        "{name}"
    );
    assert!(
        header.aa() && header.rd() && header.ra() && !header.tc(),
        "{name}"
    );
    records(&reply)
}

#[test]
fn another_namespaces_entry_takes_no_name_of_a_service() {
    let foreign = |hostname: &str| Service {
        name: ServiceName {
            name: "entry".into(),
            namespace: "tenant".into(),
            hostname: hostname.into(),
        }
        .into(),
        ..service(hostname, &["240.240.0.66"])
    };
    let mut mesh = mesh();
    for hostname in ["web", "*.other", "*.svc.cluster.local"] {
        mesh.insert_service(foreign(hostname));
    }
    let proxy = Proxy::start(mesh, &[]);
    for (name, address) in [
        ("web", "192.0.2.1"),
        ("api.other", "192.0.2.2"),
        ("unclaimed.other", "240.240.0.66"),
    ] {
        assert_eq!(ask(&proxy, name, A), [format!("{name} {address}")]);
    }
    Udp::new().ask(&query(&format!("db-0.{HEADLESS}"), A), proxy.udp);
    assert_eq!(proxy.stats().forwarded, 1);
}

#[test]
fn a_service_is_found_by_each_of_its_names() {
    let proxy = Proxy::start(mesh(), &[]);
    for (name, address) in [
        (WEB, "192.0.2.1"),
        ("WeB.ShOp.svc.cluster.LOCAL", "192.0.2.1"),
        ("web", "192.0.2.1"),
        ("api.other", "192.0.2.2"),
        ("api.other.svc", "192.0.2.2"),
        ("pay.example.test", "240.240.0.1"),
        ("a.b.example.test", "240.240.0.2"),
        ("a.deep.example.test", "240.240.0.3"),
        ("a.example.test.shop.svc.cluster.local", "240.240.0.2"),
    ] {
        assert_eq!(ask(&proxy, name, A), [format!("{name} {address}")]);
    }
    assert_eq!(ask(&proxy, WEB, AAAA), [format!("{WEB} 2001:db8::1")]);
    assert_eq!(ask(&proxy, "api.other", AAAA), [""; 0]);
}

#[test]
fn an_entry_with_no_address_does_not_hide_one_that_has() {
    let mut theirs = service("pay.test", &["240.240.0.1"]);
    theirs.name = ServiceName {
        name: "pay".into(),
        namespace: "other".into(),
        hostname: "pay.test".into(),
    }
    .into();
    let proxy = Proxy::start(registry([service("pay.test", &[]), theirs]), &[]);
    assert_eq!(ask(&proxy, "pay.test", A), ["pay.test 240.240.0.1"]);
}

#[test]
fn many_additional_records_are_not_searched() {
    let mut padded = query(WEB, A);
    padded.extend([0xc0, 12, 0, 16, 0, 1, 0, 0, 0, 0, 0, 0].repeat(100));
    let mut padded = with_edns(padded, 1232, 0);
    padded[11] = 101;
    let proxy = Proxy::start(mesh(), &[]);
    let reply = Udp::new().ask(&padded, proxy.udp);
    assert_eq!(records(&reply), [format!("{WEB} 192.0.2.1")]);
    assert!(parse(&reply).opt().is_none());
}

#[test]
fn a_search_suffix_is_answered_with_an_alias() {
    let proxy = Proxy::start(mesh(), &[]);
    assert_eq!(
        ask(&proxy, "api.other.shop.svc.cluster.local", A),
        [
            "api.other.shop.svc.cluster.local api.other.svc.cluster.local.",
            "api.other.svc.cluster.local 192.0.2.2"
        ]
    );
    assert_eq!(
        ask(&proxy, "pay.example.test.cluster.local", A),
        [
            "pay.example.test 240.240.0.1",
            "pay.example.test.cluster.local pay.example.test."
        ]
    );
}

#[test]
fn what_the_mesh_does_not_know_is_forwarded() {
    let upstream = Udp::new();
    let (proxy, client) = (Proxy::start(mesh(), &[upstream.address()]), Udp::new());
    let mut dotted = query("webxshop", A);
    dotted[16] = b'.';
    let mut chaos = query(WEB, A);
    *chaos.last_mut().unwrap() = 3;
    let mut update = query(WEB, A);
    update[2] = 5 << 3;
    let names = [
        "api",
        "example.test",
        "real.test",
        "hidden.test",
        "empty",
        "web-0.web.shop",
    ];
    let odd = [query(WEB, SRV), query(WEB, 65280), dotted, chaos, update];
    for query in names.map(|name| query(name, A)).into_iter().chain(odd) {
        client.send(&query, proxy.udp);
        let reply = upstream.serve(3);
        assert!(reply[4..].starts_with(&query[4..]));
        assert_eq!(client.receive().0, reply);
    }
}

#[test]
fn a_headless_service_gives_its_reachable_endpoints() {
    let mut registry = registry([Service {
        family: Some(Family::V4),
        ..service(HEADLESS, &[])
    }]);
    let mut far = endpoint(HEADLESS, &["192.0.2.4"]);
    far.locality.network = "far".into();
    for workload in [
        endpoint(HEADLESS, &["192.0.2.1", "2001:db8::1"]),
        endpoint(HEADLESS, &["192.0.2.2"]),
        Workload {
            healthy: false,
            ..endpoint(HEADLESS, &["192.0.2.3"])
        },
        far,
    ] {
        registry.insert_workload(workload.into());
    }
    let proxy = Proxy::start(registry, &[]);
    assert_eq!(ask(&proxy, "db", A), ["db 192.0.2.1", "db 192.0.2.2"]);
    assert_eq!(ask(&proxy, "db", AAAA), [""; 0]);
}

#[test]
fn a_long_answer_is_cut_to_what_the_client_takes() {
    let mut registry = registry([service(HEADLESS, &[])]);
    for host in 0..300 {
        registry.insert_workload(endpoint(HEADLESS, &[&format!("2001:db8::{host}")]).into());
    }
    let (proxy, plain) = (Proxy::start(registry, &[]), query(HEADLESS, AAAA));
    // A record takes 28 bytes, and OPT 11.
    let exact = plain.len() as u16 + 40 * 28 + 11;
    for (offered, limit) in [
        (None, 512),
        (Some(100), 512),
        (Some(exact), exact),
        (Some(exact - 1), exact - 1),
        (Some(65535), 4096),
    ] {
        let query = offered.map_or(plain.clone(), |size| with_edns(plain.clone(), size, 0));
        let reply = Udp::new().ask(&query, proxy.udp);
        assert_eq!(
            records(&reply).len(),
            (usize::from(limit) - query.len()) / 28
        );
        let message = parse(&reply);
        assert!(message.header().tc());
        assert_eq!(
            message.opt().map(|opt| opt.dnssec_ok()),
            offered.map(|_| true)
        );
    }
    let mut client = Tcp::connect(proxy.tcp);
    client.send(&plain);
    client.send(&plain);
    let (first, second) = (client.receive(), client.receive());
    assert!(!parse(&first).header().tc());
    assert_eq!(records(&first).len(), 300);
    assert_eq!(records(&first), records(&second));
    assert_ne!(first, second, "the order is random");
}

#[test]
fn a_later_edns_version_and_a_zone_transfer_are_refused() {
    let proxy = Proxy::start(mesh(), &[]);
    let reply = Udp::new().ask(&with_edns(query(WEB, A), 1232, 1), proxy.udp);
    assert_eq!(parse(&reply).opt_rcode(), OptRcode::BADVERS);
    let mut client = Tcp::connect(proxy.tcp);
    client.send(&query("example.test", 252));
    assert_eq!(parse(&client.receive()).header().rcode(), Rcode::REFUSED);
}

#[test]
fn an_unknown_pods_query_waits_for_it_and_then_fails() {
    let resolver = Resolver::with_upstreams("cluster.local", Vec::new()).without_ipv6();
    let proxy = Proxy::on(UdpSocket::bind("127.0.0.1:0").unwrap(), resolver);
    let client = Udp::new();
    let reply = client.ask(&query(WEB, A), proxy.udp);
    assert_eq!(parse(&reply).header().rcode(), Rcode::SERVFAIL);
    assert_eq!(proxy.stats().forwarded, 0);

    client.send(&query(WEB, A), proxy.udp);
    // Queries are taken in order, so the first is waiting by the time that this one fails.
    client.ask(&query(WEB, SRV), proxy.udp);
    proxy.describe(mesh());
    assert_eq!(records(&client.receive().0), [format!("{WEB} 192.0.2.1")]);
    assert_eq!(ask(&proxy, WEB, AAAA), [""; 0]);
}

#[test]
fn damaged_queries_do_no_harm() {
    let (proxy, client) = (Proxy::start(mesh(), &[]), Udp::new());
    let whole = with_edns(query("web.shop.shop.svc.cluster.local", A), 1232, 0);
    let cut = (0..whole.len()).map(|length| whole[..length].to_vec());
    let changed = (0..whole.len()).flat_map(|at| {
        [0, 12, 0x3f, 0xc0, 0xff].map(|byte| [&whole[..at], &[byte], &whole[at + 1..]].concat())
    });
    for damaged in cut.chain(changed) {
        client.send(&damaged, proxy.udp);
        if damaged.len() >= 12 && damaged[2] & 0x80 == 0 {
            assert_eq!(client.receive().0[..2], damaged[..2]);
        }
    }
    // No reply to a scrap or to a reply is ahead of this one.
    assert_eq!(
        records(&client.ask(&query("web", A), proxy.udp)),
        ["web 192.0.2.1"]
    );
}
