use std::net::IpAddr;
use std::sync::Arc;

use culvert_control::{LocalYaml, Resolve};
use culvert_mesh::{OutboundRoute, Route, View};
use rand::SeedableRng;
use rand::rngs::Xoshiro256PlusPlus;

use crate::{Fixture, mesh};

/// Gives every name the same address.
struct Loopback;

impl Resolve for Loopback {
    async fn resolve(&self, _: &str) -> Result<Arc<[IpAddr]>, Arc<str>> {
        Ok([[127, 0, 0, 1].into()].into())
    }
}

/// `NEXT-HOP [AUTHORITY as ACCOUNTS][, then INNER-AUTHORITY as ACCOUNT] [for SERVICE]`.
fn describe(route: &Route) -> String {
    let mut text = route.next_hop.to_string();
    if let Some(tunnel) = &route.tunnel {
        let accounts: Vec<_> = tunnel
            .identities
            .iter()
            .map(|id| id.service_account())
            .collect();
        text += &format!(" {} as {}", tunnel.authority, accounts.join(","));
    }
    if let Some(inner) = &route.inner {
        let account = inner.identities[0].service_account();
        text += &format!(", then {} as {account}", route.authority().unwrap());
    }
    if let Some(service) = &route.service {
        text += &format!(" for {}", service.name.name);
    }
    text
}

fn route(mesh: &View, destination: &str, seed: u64) -> String {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
    match mesh.outbound(
        "10.0.0.1".parse().unwrap(),
        destination.parse().unwrap(),
        &[],
        &mut rng,
    ) {
        Ok(OutboundRoute::Ready(route)) => describe(&route),
        Ok(OutboundRoute::Lookup(lookup)) => format!("look up {}", lookup.hostname),
        Err(error) => error.to_string(),
    }
}

fn check(cases: &[(&str, &str)]) {
    let mesh = mesh();
    for (destination, wanted) in cases {
        for seed in 0..20 {
            assert_eq!(route(&mesh, destination, seed), *wanted, "{destination}");
        }
    }
}

#[test]
fn workloads_by_address() {
    check(&[
        ("10.0.0.2:80", "10.0.0.2:15008 10.0.0.2:80 as api"),
        ("[::ffff:10.0.0.2]:80", "10.0.0.2:15008 10.0.0.2:80 as api"),
        ("[fd00::2]:80", "[fd00::2]:15008 [fd00::2]:80 as api"),
        ("10.0.0.4:80", "10.0.0.4:15008 10.0.0.4:80 as sick"),
        ("10.0.0.6:80", "10.0.0.6:15008 10.0.0.6:80 as pod"),
        ("10.0.0.3:80", "10.0.0.3:80"),
        ("10.0.0.5:80", "10.0.0.5:80"),
        ("10.9.0.1:80", "10.9.0.1:80"),
        ("192.0.2.9:443", "192.0.2.9:443"),
    ]);
    assert!(route(&mesh(), "127.0.0.1:15001", 0).contains("own port"));
}

#[test]
fn services_and_their_ports() {
    check(&[
        (
            "10.1.0.2:80",
            "10.0.0.2:15008 10.0.0.2:8080 as api,canary for api",
        ),
        (
            "10.1.0.2:81",
            "10.0.0.2:15008 10.0.0.2:9091 as api,canary for api",
        ),
        (
            "[fd01::2]:80",
            "[fd00::2]:15008 [fd00::2]:8080 as api,canary for api",
        ),
        ("10.1.0.3:80", "[fd00::2]:15008 [fd00::2]:80 as api for v6"),
        (
            "10.1.0.2:82",
            "service api.shop has no usable endpoint for port 82",
        ),
        ("10.1.0.2:99", "service api.shop has no port 99"),
        (
            "10.1.0.4:80",
            "service down.shop has no usable endpoint for port 80",
        ),
        ("10.1.0.5:80", "10.0.0.4:15008 10.0.0.4:80 as sick for any"),
        ("10.1.0.7:80", "10.1.0.7:80"),
        ("10.1.0.8:80", "10.0.0.3:80 for shared"),
        ("10.1.0.9:80", "10.1.0.9:80"),
        ("10.1.0.10:80", "look up localhost"),
    ]);
}

#[test]
fn a_mesh_peer_is_never_dialled_in_plaintext() {
    check(&[
        ("10.1.0.6:80", "10.0.0.2:15008 10.0.0.2:80 as api for entry"),
        ("10.0.2.1:80", "10.0.2.1:15008 10.0.2.1:80 as near for pass"),
    ]);
    let (mesh, mut rng) = (mesh(), Xoshiro256PlusPlus::seed_from_u64(0));
    let outbound = mesh.outbound(
        "10.0.0.1".parse().unwrap(),
        "10.1.0.10:80".parse().unwrap(),
        &[],
        &mut rng,
    );
    let Ok(OutboundRoute::Lookup(lookup)) = outbound else {
        panic!("{outbound:?}")
    };
    let found = ["fd00::9", "10.0.0.2"].map(|ip| ip.parse().unwrap());
    let route = mesh.resolved(lookup, &found, &mut rng).unwrap();
    assert_eq!(
        describe(&route),
        "10.0.0.2:15008 10.0.0.2:8080 as api for dns"
    );
}

#[tokio::test]
async fn an_entry_that_points_at_a_service_is_routed_as_that_service() {
    for last in [12, 17, 18] {
        let (source, entry) = ([10, 0, 0, 1].into(), ([10, 1, 0, last], 80).into());
        let route = culvert_control::route((&mesh(), &Loopback), source, entry, &[]).await;
        assert_eq!(
            describe(&route.unwrap()),
            "10.0.0.2:15008 10.0.0.2:82 as api for db"
        );
    }
}

#[tokio::test]
async fn another_namespaces_entry_does_not_take_over_a_services_endpoint() {
    for (last, wanted) in [
        (14, "10.0.3.1:80 for bare"),
        (15, "10.0.3.2:80 for lone"),
        (16, "10.0.3.3:15008 10.0.3.3:80 as holder for held"),
    ] {
        let (source, service) = ([10, 0, 0, 1].into(), ([10, 1, 0, last], 80).into());
        let route = culvert_control::route((&mesh(), &Loopback), source, service, &[]).await;
        assert_eq!(describe(&route.unwrap()), wanted);
    }
}

#[test]
fn waypoints() {
    check(&[
        (
            "10.1.1.2:80",
            "10.0.1.1:15009 10.1.1.2:80 as waypoint for fronted",
        ),
        ("10.0.1.2:80", "10.0.1.1:15008 10.0.1.2:80 as waypoint"),
        (
            "10.1.1.3:80",
            "10.0.1.2:15008 10.0.1.2:80 as guarded for direct",
        ),
        ("10.0.1.4:80", "10.0.1.4:15008 10.0.1.4:80 as ward"),
        ("10.0.1.3:80", "the waypoint shop/gone is unknown"),
    ]);
}

#[test]
fn only_endpoints_that_can_be_reached_are_picked() {
    check(&[
        (
            "10.1.3.1:80",
            "10.0.2.2:15008 10.0.2.2:80 as distant for spread",
        ),
        (
            "10.1.3.2:80",
            "[fd00::2]:15008 [fd00::2]:80 as api for mixed",
        ),
        (
            "10.1.3.3:80",
            "10.0.2.2:15008 10.1.3.3:80 as distant for behind",
        ),
        (
            "10.1.0.11:80",
            "far.shop is on another network, and that has no east-west gateway",
        ),
    ]);
}

#[test]
fn waypoints_are_drawn_by_weight() {
    check(&[(
        "10.1.1.5:80",
        "10.0.1.1:15008 10.1.1.5:80 as waypoint for unweighted",
    )]);
    let mesh = mesh();
    let routes = Vec::from_iter((0..2000).map(|seed| route(&mesh, "10.1.1.4:80", seed)));
    let [main, canary] =
        ["as waypoint", "as near"].map(|id| routes.iter().filter(|it| it.contains(id)).count());
    assert!(
        main + canary == 2000 && (420..580).contains(&canary),
        "{main} and {canary}"
    );
}

#[test]
fn ranges_rank_by_namespace_then_length_then_canonical() {
    check(&[
        ("10.2.3.4:80", "10.0.0.3:80 for range"),
        ("[::ffff:10.2.3.4]:80", "10.0.0.3:80 for range"),
        ("[fd02::9]:80", "10.0.0.3:80 for range"),
        ("10.2.3.4:81", "10.0.0.3:81 for narrow"),
        ("10.2.4.4:81", "10.0.0.3:81 for wide"),
        ("10.2.4.4:82", "10.0.0.3:82 for chosen"),
        (
            "10.3.0.1:443",
            "10.0.1.1:15008 10.3.0.1:443 as waypoint for out",
        ),
    ]);
}

#[test]
fn a_range_takes_nothing_else() {
    check(&[
        // Other ports, hidden services and other networks.
        ("10.2.3.4:83", "10.2.3.4:83"),
        ("10.3.0.1:80", "10.3.0.1:80"),
        ("10.4.0.1:80", "10.4.0.1:80"),
        ("10.5.0.1:80", "10.5.0.1:80"),
        // 0.0.0.0/0 on this port.
        ("192.0.2.9:5432", "192.0.2.9:5432"),
        ("10.0.0.2:5432", "10.0.0.2:15008 10.0.0.2:5432 as api"),
        (
            "10.1.0.13:5432",
            "service db.shop.svc.cluster.local has no port 5432",
        ),
    ]);
}

#[test]
fn another_namespaces_address_takes_only_its_own_ports_and_nothing_of_the_cluster() {
    check(&[
        ("192.0.2.50:81", "10.0.0.3:81 for claim"),
        ("192.0.2.50:82", "192.0.2.50:82"),
        ("192.0.2.51:81", "10.0.1.1:15008 192.0.2.51:81 as waypoint"),
        ("192.0.2.51:82", "192.0.2.51:82"),
        ("240.240.0.1:82", "service claim has no port 82"),
        ("10.0.0.6:81", "10.0.0.6:15008 10.0.0.6:81 as pod"),
        ("10.1.3.4:81", "10.0.0.2:15008 10.0.0.2:81 as api for bank"),
    ]);
}

#[test]
fn locality_and_capacity() {
    check(&[
        (
            "10.1.2.1:80",
            "10.0.2.1:15008 10.0.2.1:80 as near for failover",
        ),
        (
            "10.1.2.2:80",
            "service strict.shop has no usable endpoint for port 80",
        ),
    ]);
    let mesh = mesh();
    let near = (0..2000)
        .filter(|&seed| route(&mesh, "10.1.2.3:80", seed).contains("near"))
        .count();
    assert!(
        (420..580).contains(&near),
        "{near} of 2000 went to the endpoint with a quarter of the capacity"
    );
}

#[tokio::test]
async fn a_hostname_is_resolved_when_the_connection_is_made() {
    let route = culvert_control::route(
        (&mesh(), &Loopback),
        "10.0.0.1".parse().unwrap(),
        "10.1.0.10:80".parse().unwrap(),
        &[],
    )
    .await;
    assert_eq!(describe(&route.unwrap()), "127.0.0.1:8080 for dns");
}

#[test]
fn a_bad_local_yaml_is_refused_with_its_line() {
    let web = "workloads:\n- {name: web, serviceAccount: web, namespace: shop, workloadIps: [], uid: a}\n";
    let service = "{name: s, namespace: shop, hostname: s, ports: {}, vips: ";
    for (rest, line, cause) in [
        (
            "- {namespace: shop, workloadIps: [], protocl: HBONE}".to_owned(),
            3,
            "protocl",
        ),
        (
            "- {namespace: shop, workloadIps: [10.0.0.256]}".to_owned(),
            3,
            "IP address",
        ),
        (
            "- {namespace: shop, workloadIps: [], uid: a}".to_owned(),
            3,
            "used twice",
        ),
        (
            "- {namespace: a/b, workloadIps: []}".to_owned(),
            3,
            "not an identity",
        ),
        (
            format!("services:\n- {service}[10.0.0.1]}}"),
            4,
            "NETWORK/ADDRESS",
        ),
        (
            format!("services:\n- {service}[]}}\n- {service}[]}}"),
            5,
            "listed twice",
        ),
    ] {
        let error = Fixture::new()
            .with_mesh(LocalYaml::Inline(format!("{web}{rest}")))
            .load()
            .err()
            .unwrap()
            .to_string();
        assert!(
            error.contains(&format!("LOCAL_XDS:{line}:")) && error.contains(cause),
            "{error}"
        );
    }
    let error = Fixture::new()
        .with_mesh(LocalYaml::Inline("workloads: []".into()))
        .load()
        .err()
        .unwrap()
        .to_string();
    assert!(error.contains("PROXY_WORKLOAD_INFO"), "{error}");
}

#[test]
fn another_network_is_reached_through_its_gateway_when_ours_has_no_endpoint() {
    let remote = |name, region, service| {
        format!(
            "- {{name: {name}, uid: {name}, namespace: shop, workloadIps: [], network: {name}, locality: {{region: {region}}},
               networkGateway: {{destination: {name}/10.9.0.9, hboneMtlsPort: 15009}}, services: {{{service}}}}}
- {{name: to-{name}, uid: to-{name}, namespace: gateways, serviceAccount: {name}, workloadIps: [10.9.0.9], network: {name}}}\n"
        )
    };
    let service = |name, last, more| {
        format!(
            "- {{name: {name}, namespace: shop, hostname: {name}, vips: [/10.1.0.{last}], ports: {{80: 8080}}, {more}}}\n"
        )
    };
    let listed = "subjectAltNames: ['spiffe://cluster.local/ns/shop/sa/api'],
        loadBalancer: {mode: Failover, routingPreferences: [Network, Region], healthPolicy: OnlyHealthy}";
    let yaml = [
        "workloads:
- {name: web, serviceAccount: web, namespace: shop, workloadIps: [10.0.0.1], locality: {region: eu}}
- {name: near, uid: near, namespace: shop, workloadIps: [10.0.0.2], locality: {region: us}, services: {shop/both: {}}}\n",
        &remote("west", "eu", "shop/both: {}, shop/abroad: {}, shop/nameless: {}"),
        &remote("south", "us", "shop/abroad: {}"),
        "services:\n",
        &service("both", 1, listed),
        &service("abroad", 2, listed),
        &service("nameless", 3, ""),
        &service("guarded", 4, "waypoint: {destination: shop/abroad, hboneMtlsPort: 80}"),
    ];
    let mesh = Fixture::new()
        .with_mesh(LocalYaml::Inline(yaml.concat()))
        .view();
    for (destination, wanted) in [
        ("10.1.0.1:80", "10.0.0.2:8080 for both"),
        (
            "10.1.0.2:80",
            "10.9.0.9:15009 10.1.0.2:80 as west, then abroad:80 as api for abroad",
        ),
        (
            "10.1.0.3:80",
            "nameless is on another network, and lists no identity for its endpoints to prove",
        ),
        (
            "10.1.0.4:80",
            "10.9.0.9:15009 10.1.0.4:80 as west, then guarded:80 as api for guarded",
        ),
    ] {
        (0..20).for_each(|seed| assert_eq!(route(&mesh, destination, seed), wanted));
    }
}
