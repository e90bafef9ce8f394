use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use culvert_identity::SpiffeId;
use culvert_policy::{Options, Resources};
use culvert_yaml::File;
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

use culvert_policy::Engine;

use super::*;
use crate::{
    Balancing, GatewayAddress, GatewayTarget, InboundPorts, NamespacedHost, Registry, Service,
    ServiceName, Snapshot, View, Workload,
};

const ENTRIES: &[(&str, &str)] = &[
    (
        "db",
        "hosts: [DB.example.com], resolution: DNS, ports: [{number: 443, protocol: TLS}]",
    ),
    (
        "any",
        "hosts: ['*.example.com'], resolution: DNS, ports: [{number: 443, protocol: HTTPS, targetPort: 8443}]",
    ),
    (
        "deep",
        "hosts: ['*.eu.example.com'], ports: [{number: 443, protocol: TLS}]",
    ),
    (
        "web",
        "hosts: [web.test], resolution: DNS, ports: [{number: 443, protocol: HTTP}]",
    ),
    (
        "range",
        "hosts: [range.test], addresses: [192.0.2.0/24], ports: [{number: 443}]",
    ),
    (
        "vip",
        "hosts: [vip.test], addresses: [192.0.2.7], resolution: STATIC, ports: [{number: 443, name: p}], endpoints: [{address: 127.0.0.1, ports: {p: 1}}]",
    ),
    (
        "inside",
        "hosts: [inside.test], addresses: [192.0.2.8], resolution: STATIC, ports: [{number: 443}], endpoints: [{address: 169.254.169.254}, {address: 10.0.0.3}]",
    ),
    (
        "pinned",
        "hosts: [pinned.test], addresses: [203.0.113.1], ports: [{number: 443, protocol: TLS}]",
    ),
    (
        "mail",
        "hosts: [mail.test], resolution: DNS, ports: [{number: 25, protocol: TCP}]",
    ),
    ("open", "hosts: ['*.open.test'], ports: [{number: 26}]"),
    (
        "private",
        "hosts: [private.test], exportTo: [other], ports: [{number: 27}]",
    ),
];

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Sidecar,
    RegistryOnly,
    Gateway,
}

/// An entry's name may be `NAMESPACE/NAME`, and end in `@GATEWAY`.
fn egress(entries: &[(&str, &str)], role: Role) -> Result<Egress, String> {
    let document = |(name, spec): &(&str, &str)| {
        let (namespace, name) = name.split_once('/').unwrap_or(("shop", name));
        let (name, gateway) = name.split_once('@').unwrap_or((name, "none"));
        format!(
            "---\napiVersion: networking.istio.io/v1\nkind: ServiceEntry\nspec: {{{spec}}}\n\
             metadata: {{name: {name}, namespace: {namespace}, labels: {{istio.io/use-waypoint: {gateway}}}}}\n"
        )
    };
    let file = File::new(
        "entries.yaml",
        String::from_iter(entries.iter().map(document)),
    );
    let (_, entries) = Resources::parse_with(&[file], &Options::default()).unwrap();
    let plain = EgressGateway {
        host: Host::Name("gateway.test".into()),
        tunnel: None,
    };
    let settings = Settings {
        registry_only: role == Role::RegistryOnly,
        gateways: [("egress".to_owned(), plain.into())].into(),
        gateway_name: (role == Role::Gateway).then(|| "egress".to_owned()),
        own_addresses: vec![[198, 51, 100, 1].into()],
        allowed_addresses: vec![([127, 0, 0, 1], 1).into(), ([127, 0, 0, 2], 1).into()],
    };
    let entries = entries.map_err(|it| it.to_string())?;
    Egress::new(settings.into(), &entries, "shop").map_err(|it| it.to_string())
}

/// `IP PORT WORD...`, where the IP may be `-`. A word is a name as `tls:`, `http:`, `dns:`,
/// `expired:` or `forwarded:` gives it, a name that `failed:` or is a `pool:`, or the namespace
/// that it is `from:`.
fn destination(connection: &str) -> Destination {
    let mut words = connection.split(' ');
    let (ip, port) = (words.next().unwrap(), words.next().unwrap());
    let mut it = Destination::new(None, ip.parse().ok(), port.parse().unwrap());
    for word in words.filter(|word| *word != "-") {
        let (kind, value) = word.split_once(':').unwrap_or(("tls", word));
        let (host, reverse) = (value.to_owned(), &mut it.reverse);
        match kind {
            "tls" | "http" => {
                let host_source = if kind == "tls" {
                    HostSource::Tls
                } else {
                    HostSource::Http
                };
                it.name = Some(Name { host, host_source });
            }
            "from" => it.caller = SpiffeId::new("cluster.local", value, "web").ok(),
            "pool" => reverse.pools.push(host),
            "failed" => reverse.failures.push((host, "no answer".into())),
            _ => {
                reverse.names.push(host);
                reverse.evidence = match kind {
                    "expired" => Evidence::Expired,
                    "forwarded" => Evidence::Forwarded,
                    _ => Evidence::Current,
                };
            }
        }
    }
    it
}

fn find(egress: &Egress, connection: &str, seed: u64) -> Result<ExternalRoute, MatchError> {
    let rng = &mut Xoshiro256PlusPlus::seed_from_u64(seed);
    egress.table().find(&destination(connection), rng)
}

#[track_caller]
fn check(entries: &[(&str, &str)], role: Role, cases: &[(&str, &str)]) {
    let egress = egress(entries, role).unwrap();
    for (connection, target) in cases {
        for seed in 0..10 {
            assert_eq!(
                first_target(find(&egress, connection, seed)),
                *target,
                "{connection}"
            );
        }
    }
}

fn first_target(found: Result<ExternalRoute, MatchError>) -> String {
    match found.map(|mut it| it.targets.remove(0)) {
        Ok(Target {
            host: Host::Address(ip),
            port,
        }) => format!("{ip}:{port}"),
        Ok(Target {
            host: Host::Name(name),
            port,
        }) => format!("{name}:{port}"),
        Err(MatchError::Undeclared) => "refused".to_owned(),
        Err(MatchError::Ambiguous(_)) => "ambiguous".to_owned(),
        Err(MatchError::Unresolved(..)) => "unresolved".to_owned(),
    }
}

#[test]
fn a_sidecar_and_a_gateway_find_each_entry() {
    let [sidecar, gateway] =
        [Role::Sidecar, Role::Gateway].map(|role| egress(ENTRIES, role).unwrap());
    for (connection, at_sidecar, at_gateway) in [
        (
            "10.0.0.1 443 db.example.com",
            "db.example.com:443",
            "db.example.com:443",
        ),
        (
            "10.0.0.1 443 a.b.example.com",
            "a.b.example.com:8443",
            "a.b.example.com:8443",
        ),
        (
            "10.0.0.1 443 a.eu.example.com",
            "10.0.0.1:443",
            "a.eu.example.com:443",
        ),
        ("10.0.0.1 443 example.com", "refused", "refused"),
        ("10.0.0.1 443 badexample.com", "refused", "refused"),
        (
            "10.0.0.1 443 db.example.com.evil.test",
            "refused",
            "refused",
        ),
        ("10.0.0.1 443 -", "refused", "refused"),
        ("10.0.0.1 444 db.example.com", "refused", "refused"),
        ("10.0.0.1 443 http:db.example.com", "refused", "refused"),
        ("10.0.0.1 443 http:web.test", "web.test:443", "web.test:443"),
        (
            "192.0.2.9 443 db.example.com",
            "192.0.2.9:443",
            "192.0.2.9:443",
        ),
        ("192.0.2.7 443 -", "127.0.0.1:1", "127.0.0.1:1"),
        (
            "203.0.113.1 443 pinned.test",
            "203.0.113.1:443",
            "203.0.113.1:443",
        ),
        ("203.0.113.1 443 -", "203.0.113.1:443", "refused"),
        ("10.0.0.1 443 pinned.test", "refused", "pinned.test:443"),
        ("10.0.0.1 25 -", "refused", "refused"),
        ("10.0.0.1 25 dns:mail.test", "10.0.0.1:25", "10.0.0.1:25"),
        ("- 25 -", "mail.test:25", "mail.test:25"),
        ("10.0.0.1 26 -", "refused", "refused"),
        ("10.0.0.1 27 -", "refused", "refused"),
    ] {
        let found = [&sidecar, &gateway].map(|egress| first_target(find(egress, connection, 0)));
        assert_eq!(found, [at_sidecar, at_gateway], "{connection}");
    }
    let host_source = |connection| gateway.table().host_source(&destination(connection));
    assert_eq!(
        ["- 443", "192.0.2.9 443", "- 25"].map(host_source),
        [Some(HostSource::Either), None, None]
    );
}

const ORDERS: &str = "hosts: [orders.test], resolution: DNS, ports: [{number: 1}]";
const STOCK: &str = "hosts: [stock.test], resolution: DNS, ports: [{number: 1}]";

#[test]
fn an_entry_without_addresses_takes_only_its_own_hosts() {
    let entries = [
        ("orders", ORDERS),
        ("stock", STOCK),
        (
            "moved",
            "hosts: [old.test], resolution: STATIC, ports: [{number: 1, name: p}], endpoints: [{address: 10.0.1.1, ports: {p: 2}}]",
        ),
        (
            "set",
            "hosts: [a.test, b.test], resolution: DNS, ports: [{number: 1}], endpoints: [{address: a.test}, {address: 10.0.2.2}]",
        ),
        (
            "tls",
            "hosts: [tls.test], resolution: DNS, ports: [{number: 1, protocol: TLS}]",
        ),
        (
            "range",
            "hosts: [range.test], addresses: [10.9.0.0/16], resolution: DNS, ports: [{number: 1}]",
        ),
    ];
    for role in [Role::Sidecar, Role::RegistryOnly, Role::Gateway] {
        check(
            &entries,
            role,
            &[
                ("10.0.0.1 1", "refused"),
                ("10.0.0.1 1 dns:stock.test", "10.0.0.1:1"),
                ("10.0.0.1 1 dns:orders.test dns:stock.test", "10.0.0.1:1"),
                ("10.0.0.1 1 expired:stock.test", "10.0.0.1:1"),
                ("10.0.0.1 1 forwarded:stock.test", "stock.test:1"),
                ("10.0.0.1 1 forwarded:other.test", "refused"),
                ("10.0.0.1 1 failed:stock.test", "refused"),
                ("10.0.0.1 1 pool:stock.test", "refused"),
                ("10.0.0.1 1 tls.test", "tls.test:1"),
                ("10.0.0.1 1 dns:old.test", "10.0.1.1:2"),
                ("10.0.0.1 1 expired:old.test", "ambiguous"),
                ("10.0.0.1 1 dns:old.test dns:stock.test", "ambiguous"),
                ("10.0.1.1 1", "refused"),
                ("10.0.2.1 1 dns:a.test", "10.0.2.1:1"),
                ("10.0.2.2 1", "10.0.2.2:1"),
                ("10.0.2.2 1 dns:b.test", "10.0.2.2:1"),
                ("10.9.0.1 1", "range.test:1"),
                ("10.9.0.1 1 dns:stock.test", "10.9.0.1:1"),
            ],
        );
    }
}

#[test]
fn plain_tcp_without_a_name_needs_a_port_of_its_own() {
    let range = "hosts: [b.test], addresses: [192.0.2.0/24], ports: [{number: 1}]";
    let one = "hosts: [b.test], addresses: [192.0.2.1], ports: [{number: 1}]";
    let hidden = format!("{STOCK}, exportTo: ['.']");
    for (entries, target) in [
        (&[("a", ORDERS)][..], "orders.test:1"),
        (&[("a", ORDERS), ("staff/a", ORDERS)], "orders.test:1"),
        (&[("a", one)], "192.0.2.1:1"),
        (&[("a", range)], "ambiguous"),
        (&[("a", ORDERS), ("b", STOCK)], "ambiguous"),
        (&[("a", ORDERS), ("staff/b@egress", &hidden)], "ambiguous"),
    ] {
        check(entries, Role::Gateway, &[("- 1", target)]);
    }

    // The gateway may not have heard of the second yet.
    let both = [("a@egress", ORDERS), ("b@egress", STOCK)];
    check(
        &both,
        Role::Sidecar,
        &[("10.0.0.1 1 dns:stock.test", "ambiguous")],
    );
    check(
        &both[..1],
        Role::Sidecar,
        &[
            ("10.0.0.1 1 dns:orders.test", "10.0.0.1:1"),
            ("10.0.0.1 1 expired:orders.test", "ambiguous"),
            ("10.0.0.1 1 failed:orders.test", "unresolved"),
            ("10.0.0.1 1 pool:orders.test", "ambiguous"),
            ("10.0.0.1 1", "refused"),
        ],
    );
}

#[test]
fn a_name_is_never_led_to_another_host() {
    let entries = [
        (
            "two",
            "hosts: [a.test, b.test], addresses: [192.0.2.1], resolution: DNS, ports: [{number: 1, protocol: TLS}]",
        ),
        (
            "wide",
            "hosts: [c.test], addresses: [10.0.0.0/8], resolution: DNS, ports: [{number: 1, protocol: TLS}]",
        ),
        (
            "none",
            "hosts: ['*.d.test'], ports: [{number: 1, protocol: TLS}]",
        ),
    ];
    check(
        &entries,
        Role::RegistryOnly,
        &[
            ("192.0.2.1 1 b.test", "b.test:1"),
            ("192.0.2.1 1", "refused"),
            ("10.0.0.1 1", "c.test:1"),
            ("10.0.0.1 1 other.test", "refused"),
            ("203.0.113.1 1 x.d.test", "x.d.test:1"),
        ],
    );
    check(
        &entries,
        Role::Sidecar,
        &[("203.0.113.1 1 x.d.test", "203.0.113.1:1")],
    );
}

#[test]
fn each_namespace_gets_its_own_entry_for_a_host() {
    let at = |last: u8, more: &str| {
        format!(
            "hosts: [a.test], resolution: STATIC, ports: [{{number: 1, protocol: TLS}}], endpoints: [{{address: 10.0.0.{last}}}], {more}"
        )
    };
    let (books, staff) = (
        at(1, "exportTo: ['*']"),
        at(2, "exportTo: ['.', shop, sales]"),
    );
    for role in [Role::Sidecar, Role::Gateway] {
        check(
            &[("books/a", &books), ("staff/a", &staff)],
            role,
            &[
                ("192.0.2.1 1 a.test from:books", "10.0.0.1:1"),
                ("192.0.2.1 1 a.test from:staff", "10.0.0.2:1"),
                ("192.0.2.1 1 a.test from:other", "10.0.0.1:1"),
                ("192.0.2.1 1 a.test from:sales", "ambiguous"),
                ("- 1 a.test", "ambiguous"),
            ],
        );
        let same = egress(
            &[
                ("books/a", &books),
                ("books/b", &books),
                ("staff/a", &books),
            ],
            role,
        );
        let found = find(&same.unwrap(), "192.0.2.1 1 a.test from:sales", 0);
        assert_eq!(found.unwrap().duplicates.len(), 2);
    }
}

#[test]
fn endpoints_come_first_by_weight() {
    let spec = "hosts: [a.test], resolution: STATIC, ports: [{number: 1}], endpoints: [{address: 10.0.0.1, weight: 3}, {address: 10.0.0.2}]";
    let egress = egress(&[("a", spec)], Role::Gateway).unwrap();
    let heavy =
        (0..2000).filter(|&seed| first_target(find(&egress, "- 1 -", seed)) == "10.0.0.1:1");
    assert!((1420..1580).contains(&heavy.count()));
}

#[test]
fn mistakes_name_their_line() {
    const TLS: &str = "ports: [{number: 1, protocol: TLS}]";
    for (spec, message) in [
        (
            format!("hosts: [a.test], resolution: DNS, {TLS}"),
            "cannot be told from shop/first",
        ),
        (
            "hosts: [a.test], ports: [{number: 1}]".into(),
            "cannot be told from shop/first",
        ),
        (format!("hosts: ['*'], {TLS}"), "is not a host"),
        (format!("hosts: ['127.0.0.1'], {TLS}"), "is not a host"),
        (
            format!("hosts: [b.test], resolution: STATIC, {TLS}"),
            "needs endpoints",
        ),
        (format!("hosts: [b.test], resolution: dns, {TLS}"), "`DNS`"),
        (
            format!("hosts: [b.test], adresses: [], {TLS}"),
            "did you mean `addresses`",
        ),
        (
            "hosts: ['*.test'], resolution: DNS, ports: [{number: 2}]".into(),
            "must name",
        ),
        (
            "hosts: [b.test], ports: [{number: 70000}]".into(),
            "from 1 to 65535",
        ),
    ] {
        let first = format!("hosts: [a.test], {TLS}");
        let error = egress(&[("first", &first), ("second", &spec)], Role::Sidecar)
            .err()
            .unwrap();
        assert!(
            error.contains(message) && error.contains("entries.yaml"),
            "{spec}: {error}"
        );
    }
}

#[test]
fn only_the_operator_lets_a_gateway_dial_back_inside() {
    let id = || "spiffe://cluster.local/ns/shop/sa/web".parse().unwrap();
    let mut registry = Registry::default();
    registry.insert_workload(Arc::new(Workload {
        addresses: vec![[10, 0, 0, 2].into()],
        ..Workload::new("pod", id())
    }));
    let policy = Engine::compile(
        &Resources::empty(&Options::default()),
        &[],
        &Default::default(),
    );
    let (local, inbound_ports) = (
        Workload::new("gateway", id()),
        InboundPorts::Listed(BTreeMap::new()),
    );
    let snapshot = Snapshot::new(local.into(), inbound_ports.into(), policy);
    let snapshot = snapshot.with_egress(egress(ENTRIES, Role::Gateway).unwrap().into());
    let view = View::new(registry.into(), snapshot.into());
    let check = |connection, ip: &str, port| {
        let external = find(view.egress(), connection, 0).unwrap();
        view.check_external(
            &external,
            SocketAddr::new(ip.parse().unwrap(), port),
            |ip| ip == IpAddr::from([10, 0, 0, 3]),
        )
        .err()
    };

    for (addresses, reason) in [
        (
            "127.0.0.1 127.9.9.9 ::1 ::ffff:127.0.0.1 64:ff9b::7f00:1 ::7f00:1",
            Some(ForbiddenAddress::Loopback),
        ),
        (
            "169.254.169.254 ::ffff:169.254.0.1 fe80::1 fd00:ec2::254 64:ff9b::a9fe:a9fe",
            Some(ForbiddenAddress::LinkLocal),
        ),
        (
            "100.100.100.200 ::ffff:100.100.100.200 168.63.129.16 fd00:ec2::23 fd00:ec2:ffff::1 fd20:ce::254",
            Some(ForbiddenAddress::LinkLocal),
        ),
        ("100.100.100.201 fd00:ec3::254", None),
        (
            "0.0.0.0 0.1.2.3 :: 224.0.0.1 ff02::1 255.255.255.255",
            Some(ForbiddenAddress::NotUnicast),
        ),
        (
            "10.0.0.3 ::ffff:10.0.0.3 198.51.100.1",
            Some(ForbiddenAddress::Own),
        ),
        ("10.0.0.2", Some(ForbiddenAddress::InMesh)),
        ("10.0.0.4 203.0.113.9 2001:db8::1 64:ff9b::cb00:7109", None),
    ] {
        for ip in addresses.split(' ') {
            assert_eq!(check("- 443 a.example.com", ip, 1), reason, "{ip}");
        }
    }
    // The entry lists 127.0.0.1, and the operator allows port 1 of that and of 127.0.0.2.
    assert_eq!(check("192.0.2.7 443", "127.0.0.1", 1), None);
    for (ip, port) in [("127.0.0.1", 15000), ("127.0.0.2", 1)] {
        assert_eq!(
            check("192.0.2.7 443", ip, port),
            Some(ForbiddenAddress::Loopback)
        );
    }
    for (ip, reason) in [
        ("169.254.169.254", ForbiddenAddress::LinkLocal),
        ("10.0.0.3", ForbiddenAddress::Own),
    ] {
        assert_eq!(check("192.0.2.8 443", ip, 443), Some(reason));
    }
}

#[test]
fn a_host_or_an_address_that_is_given_twice_counts_once() {
    let spec = "hosts: [a.test, A.test], addresses: [192.0.2.1, 192.0.2.1/32], \
                ports: [{number: 1, protocol: TLS}, {number: 2}]";
    let egress = egress(&[("a", spec)], Role::Sidecar).unwrap();
    for connection in ["192.0.2.1 1 a.test", "192.0.2.1 2"] {
        assert!(find(&egress, connection, 0).unwrap().duplicates.is_empty());
    }
}

const GATEWAY_IP: [u8; 4] = [10, 0, 0, 9];

/// One host of the entry `NAMESPACE/NAME` on port 443, which istiod has bound to the gateway.
fn bound(entry: &str, hostname: &str, addresses: &[&str]) -> Service {
    let (namespace, name) = entry.split_once('/').unwrap();
    let mut service = Service::new(ServiceName {
        name: name.into(),
        namespace: namespace.into(),
        hostname: hostname.into(),
    });
    for address in addresses {
        match address.parse() {
            Ok(ip) => service.vips.push((String::new(), ip)),
            Err(_) => (service.cidr_vips).push((String::new(), address.parse().unwrap())),
        }
    }
    service.ports.insert(443, 8443);
    service.waypoint = Some(GatewayAddress {
        target: GatewayTarget::Address(String::new(), GATEWAY_IP.into()),
        port: 15008,
    });
    service
}

/// A gateway's view of `services`, each with its endpoints' addresses or names.
fn gateway_view(services: Vec<(Service, &[&str])>) -> View {
    let id = SpiffeId::new("cluster.local", "shop", "egress").unwrap();
    let local = Arc::new(Workload {
        addresses: vec![GATEWAY_IP.into()],
        ..Workload::new("gateway", id.clone())
    });
    let mut registry = Registry::default();
    registry.insert_workload(local.clone());
    for (service, endpoints) in services {
        let key = NamespacedHost {
            namespace: service.name.namespace.clone(),
            hostname: service.name.hostname.clone(),
        };
        for &endpoint in endpoints {
            let ip = endpoint.parse::<IpAddr>().ok();
            registry.insert_workload(Arc::new(Workload {
                uid: format!("{key:?}/{endpoint}").into(),
                addresses: Vec::from_iter(ip),
                hostname: ip.is_none().then(|| endpoint.to_owned()),
                hbone: false,
                healthy: !endpoint.starts_with("sick"),
                services: vec![(key.clone(), Default::default())],
                ..Workload::new(endpoint, id.clone())
            }));
        }
        registry.insert_service(service);
    }
    let resources = Resources::empty(&Options::default());
    let policy = Engine::compile(&resources, &[], &Default::default());
    let snapshot = Snapshot::new(local, InboundPorts::Listed(BTreeMap::new()).into(), policy);
    let snapshot = snapshot.with_egress(egress(ENTRIES, Role::Gateway).unwrap().into());
    View::new(registry.into(), snapshot.into())
}

#[test]
fn a_gateway_finds_the_entries_that_istiod_has_bound_to_it() {
    let passthrough = Service {
        balancing: Balancing::Passthrough,
        ..bound("shop/range", "range.test", &["198.51.100.0/24"])
    };
    let private = Service {
        export_to: Some(vec!["staff".into()]),
        ..bound("staff/one", "one.test", &["240.240.0.1"])
    };
    let unbound = Service {
        waypoint: None,
        ..bound("shop/free", "free.test", &["240.240.0.4"])
    };
    let view = gateway_view(vec![
        (
            bound("shop/one", "one.test", &["240.240.0.1", "240.240.9.1"]),
            &["sick.test", "192.0.2.1"],
        ),
        (private, &["192.0.2.2"]),
        (bound("shop/two", "a.test", &["240.240.0.2"]), &["a.test"]),
        (bound("shop/two", "b.test", &["240.240.0.2"]), &["b.test"]),
        (
            bound("shop/any", "*.any.test", &["240.240.0.3"]),
            &["*.any.test"],
        ),
        (passthrough, &[]),
        (unbound, &["192.0.2.3"]),
    ]);
    let lookup = |connection: &str| {
        let destination = destination(connection);
        let (ip, caller) = (destination.ip?, destination.caller.as_ref()?);
        let asked = (ip, destination.port).into();
        let table = view.bound_entries(asked, GATEWAY_IP.into(), caller.namespace())?;
        assert!(table.lookups(&destination).is_empty());
        let found = table.find(&destination, &mut rand::rng());
        Some((table.host_source(&destination), found))
    };
    for (connection, reads_name, target) in [
        ("240.240.0.1 443 from:shop", false, "192.0.2.1:8443"),
        ("240.240.0.1 443 from:sales", false, "192.0.2.1:8443"),
        ("240.240.0.1 443 from:staff", false, "192.0.2.2:8443"),
        ("240.240.0.2 443 from:shop b.test", true, "b.test:8443"),
        ("240.240.0.2 443 from:shop http:a.test", true, "a.test:8443"),
        ("240.240.0.2 443 from:shop", true, "refused"),
        ("240.240.0.2 443 from:shop one.test", true, "refused"),
        ("240.240.0.2 443 from:shop x.any.test", true, "refused"),
        ("240.240.0.2 443 from:shop db.example.com", true, "refused"),
        (
            "240.240.0.3 443 from:shop x.any.test",
            true,
            "x.any.test:8443",
        ),
        ("198.51.100.7 443 from:shop", false, "198.51.100.7:8443"),
    ] {
        let (host_source, found) = lookup(connection).unwrap();
        let outcome = (host_source.is_some(), first_target(found));
        assert_eq!(outcome, (reads_name, target.to_owned()), "{connection}");
    }
    assert!(lookup("240.240.0.4 443 from:shop").is_none());
    assert!(lookup("240.240.0.1 444 from:shop").is_none());

    let route = |connection| lookup(connection).unwrap().1.unwrap();
    let one = route("240.240.0.1 443 from:shop");
    assert_eq!(one.targets.len(), 1);
    let addresses = ["240.240.0.1", "192.0.2.1", "240.240.9.1", "192.0.2.2"];
    let declared = addresses.map(|ip| one.declares(ip.parse().unwrap()));
    assert_eq!(declared, [true, true, false, false]);
    assert!(!route("198.51.100.7 443 from:shop").declares([198, 51, 100, 7].into()));
}
