use culvert_policy::entry::Naming;
use culvert_policy::input::File;
use culvert_policy::{Options, Resources};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

use super::*;
use crate::{Exposure, Registry, Snapshot, View, Workload};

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

fn egress(entries: &[(&str, &str)], is_gateway: bool) -> Result<Egress, String> {
    let document = |(name, spec): &(&str, &str)| {
        format!(
            "---\napiVersion: networking.istio.io/v1\nkind: ServiceEntry\nmetadata: {{name: {name}, namespace: shop}}\nspec: {{{spec}}}\n"
        )
    };
    let file = File::new(
        "entries.yaml",
        String::from_iter(entries.iter().map(document)),
    );
    let resources = Resources::parse(&[file], &Options::default()).unwrap();
    let settings = Settings {
        gateway_name: is_gateway.then(|| "egress".to_owned()),
        own_addresses: vec![[198, 51, 100, 1].into()],
        ..Settings::default()
    };
    let entries = resources.service_entries().map_err(|it| it.to_string())?;
    Egress::new(settings.into(), entries, "shop").map_err(|it| it.to_string())
}

/// `IP PORT NAME`, where `-` is none and a name may start with `http:`.
fn find(egress: &Egress, connection: &str, seed: u64) -> Option<External> {
    let [ip, port, name] = Vec::from_iter(connection.split(' '))[..] else {
        panic!("{connection}");
    };
    let (host, naming) = name
        .strip_prefix("http:")
        .map_or((name, Naming::Tls), |host| (host, Naming::Http));
    let name = (name != "-").then(|| Name {
        host: host.to_owned(),
        naming,
    });
    let rng = &mut Xoshiro256PlusPlus::seed_from_u64(seed);
    egress
        .table()
        .find(ip.parse().ok(), port.parse().unwrap(), name.as_ref(), rng)
}

fn first_target(external: Option<External>) -> String {
    external.map_or("refused".to_owned(), |it| match &it.targets[0] {
        Target {
            host: Host::Address(ip),
            port,
        } => format!("{ip}:{port}"),
        Target {
            host: Host::Name(name),
            port,
        } => format!("{name}:{port}"),
    })
}

#[test]
fn a_sidecar_and_a_gateway_find_each_entry() {
    let [sidecar, gateway] = [false, true].map(|is_gateway| egress(ENTRIES, is_gateway).unwrap());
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
        ("10.0.0.1 25 -", "mail.test:25", "mail.test:25"),
        ("- 25 -", "mail.test:25", "mail.test:25"),
        ("10.0.0.1 26 -", "10.0.0.1:26", "refused"),
        ("10.0.0.1 27 -", "refused", "refused"),
    ] {
        let found = [&sidecar, &gateway].map(|egress| first_target(find(egress, connection, 0)));
        assert_eq!(found, [at_sidecar, at_gateway], "{connection}");
    }
    let naming = |ip: &str, port| gateway.table().naming(ip.parse().ok(), port);
    assert_eq!(
        [naming("-", 443), naming("192.0.2.9", 443), naming("-", 25)],
        [Some(Naming::Either), None, None]
    );
}

#[test]
fn plain_tcp_without_a_name_needs_a_port_of_its_own() {
    let by_port = "hosts: [a.test], resolution: DNS, ports: [{number: 1}]";
    let by_address =
        "hosts: [b.test], addresses: [192.0.2.1], resolution: DNS, ports: [{number: 1}]";
    let both = egress(&[("a", by_port), ("b", by_address)], true).unwrap();
    assert_eq!(first_target(find(&both, "- 1 -", 0)), "refused");
    assert_eq!(first_target(find(&both, "192.0.2.2 1 -", 0)), "a.test:1");
    let alone = egress(&[("b", by_address)], true).unwrap();
    assert_eq!(first_target(find(&alone, "- 1 -", 0)), "b.test:1");
}

#[test]
fn endpoints_come_first_by_weight() {
    let spec = "hosts: [a.test], resolution: STATIC, ports: [{number: 1}], endpoints: [{address: 10.0.0.1, weight: 3}, {address: 10.0.0.2}]";
    let egress = egress(&[("a", spec)], true).unwrap();
    let heavy =
        (0..2000).filter(|&seed| first_target(find(&egress, "- 1 -", seed)) == "10.0.0.1:1");
    assert!((1420..1580).contains(&heavy.count()));
}

#[test]
fn mistakes_name_their_line() {
    const TLS: &str = "ports: [{number: 1, protocol: TLS}]";
    for (spec, message) in [
        (
            format!("hosts: [a.test], {TLS}"),
            "cannot be told from shop/first",
        ),
        (
            "hosts: [b.test], ports: [{number: 1}]".into(),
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
        let error = egress(&[("first", &first), ("second", &spec)], false)
            .err()
            .unwrap();
        assert!(
            error.contains(message) && error.contains("entries.yaml"),
            "{spec}: {error}"
        );
    }
}

#[test]
fn a_name_may_not_lead_back_inside_unless_its_entry_says_so() {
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
    let (local, exposure) = (
        Workload::new("gateway", id()),
        Exposure::Listed(BTreeMap::new()),
    );
    let snapshot = Snapshot::new(local.into(), exposure.into(), policy.unwrap());
    let snapshot = snapshot.with_egress(egress(ENTRIES, true).unwrap().into());
    let view = View::new(registry.into(), snapshot.into());
    let check = |connection, ip: &str| {
        let external = find(view.egress(), connection, 0).unwrap();
        view.check_external(&external, ip.parse().unwrap(), |ip| {
            ip == IpAddr::from([10, 0, 0, 3])
        })
        .err()
    };

    for (addresses, reason) in [
        (
            "127.0.0.1 127.9.9.9 ::1 ::ffff:127.0.0.1 64:ff9b::7f00:1 ::7f00:1",
            Some(Forbidden::Loopback),
        ),
        (
            "169.254.169.254 ::ffff:169.254.0.1 fe80::1 fd00:ec2::254 64:ff9b::a9fe:a9fe",
            Some(Forbidden::LinkLocal),
        ),
        (
            "0.0.0.0 0.1.2.3 :: 224.0.0.1 ff02::1 255.255.255.255",
            Some(Forbidden::NotUnicast),
        ),
        (
            "10.0.0.3 ::ffff:10.0.0.3 198.51.100.1",
            Some(Forbidden::Own),
        ),
        ("10.0.0.2", Some(Forbidden::InMesh)),
        ("10.0.0.4 203.0.113.9 2001:db8::1 64:ff9b::cb00:7109", None),
    ] {
        for ip in addresses.split(' ') {
            assert_eq!(check("- 443 a.example.com", ip), reason, "{ip}");
        }
    }
    assert_eq!(check("192.0.2.7 443 -", "127.0.0.1"), None);
    assert_eq!(
        check("192.0.2.7 443 -", "127.0.0.2"),
        Some(Forbidden::Loopback)
    );
}
