//! Workloads and services, from the wire through to routes.

use std::sync::Arc;

use culvert_istio_api::workload::{
    GatewayAddress, HealthPolicy, IpFamilies, LoadBalancing, Locality, Mode, NetworkAddress, Scope,
    Service, TunnelProtocol, Visibility, Workload, WorkloadStatus, WorkloadType,
};
use culvert_mesh::{self as mesh, Balancing, Family, OutboundRoute, Registry, View};
use culvert_testkit::istiod::resources::{Resource, behind, octets, pod, service, waypoint};

use super::{Client, ip};

fn api() -> Service {
    service("shop", "api", ip("10.96.0.1"), 80, 8080)
}

#[test]
fn a_workload_keeps_its_fields_and_gets_istios_defaults() {
    let full = Workload {
        trust_domain: "td".into(),
        cluster_id: "east".into(),
        node: "n1".into(),
        network: "blue".into(),
        hostname: "a.example".into(),
        capacity: Some(0),
        status: WorkloadStatus::Unhealthy.into(),
        workload_type: WorkloadType::Job.into(),
        authorization_policies: vec!["shop/p".into()],
        waypoint: Some(waypoint(&api())),
        locality: Some(Locality {
            region: "r".into(),
            zone: "z".into(),
            subzone: "s".into(),
        }),
        ..pod("shop", "a", &[ip("::ffff:10.0.0.1"), ip("fd00::1")])
    };
    let bare = Workload {
        uid: "NetworkGateway/red".into(),
        ..Workload::default()
    };
    let (mut client, _istiod) = Client::of([behind(&api(), full).into(), bare.into()]);
    let [full, bare] = &client.addresses().0[..] else {
        panic!()
    };
    assert_eq!(full.identity.as_str(), "spiffe://td/ns/shop/sa/a");
    assert_eq!(full.addresses, [ip("10.0.0.1"), ip("fd00::1")]);
    let at = &full.locality;
    assert_eq!(
        [
            &at.network,
            &at.cluster,
            &at.region,
            &at.zone,
            &at.subzone,
            &at.node
        ],
        ["blue", "east", "r", "z", "s", "n1"]
    );
    assert_eq!((full.hbone, full.healthy, full.capacity), (true, false, 0));
    assert_eq!((&*full.kind, full.metadata.fields().app), ("job", "a"));
    assert_eq!(full.policies, ["shop/p"]);
    assert_eq!(full.services[0].1, [(80, 8080)].into());
    let waypoint = full.waypoint.as_ref().unwrap().target.to_string();
    assert_eq!(waypoint, "shop/api.shop.svc.cluster.local");

    assert_eq!(bare.identity.principal(), "cluster.local/ns/-/sa/default");
    assert_eq!((bare.hbone, bare.healthy, bare.capacity), (false, true, 1));
    assert_eq!(
        (&*bare.locality.cluster, &bare.hostname),
        ("Kubernetes", &None)
    );
    assert_eq!((&full.rejected, &bare.rejected), (&None, &None));
}

#[test]
fn a_service_keeps_its_fields() {
    let range = |address, length| NetworkAddress {
        network: String::new(),
        address: octets(ip(address)),
        length: Some(length),
    };
    let (mut client, _istiod) = Client::of([Resource::from(Service {
        addresses: vec![range("10.96.0.1", 32), range("10.97.0.0", 16)],
        subject_alt_names: vec!["spiffe://td/ns/a/sa/b".into(), "a.example".into()],
        ip_families: IpFamilies::Ipv6Only.into(),
        visibility: Visibility::Namespace.into(),
        canonical: true,
        load_balancing: Some(LoadBalancing {
            routing_preference: vec![Scope::Network.into(), Scope::Zone.into()],
            mode: Mode::Failover.into(),
            health_policy: HealthPolicy::AllowAll.into(),
        }),
        ..api()
    })]);
    let read = client.addresses().1.remove(0);
    assert_eq!(read.vips, [(String::new(), ip("10.96.0.1"))]);
    assert_eq!(read.cidr_vips[0].1.to_string(), "10.97.0.0/16");
    assert_eq!(read.subject_alt_names.len(), 1);
    let scopes = vec![mesh::Scope::Network, mesh::Scope::Zone];
    assert_eq!(read.balancing, Balancing::Failover(scopes));
    assert_eq!((read.family, read.rejected), (Some(Family::V6), None));
    assert!(read.allow_unhealthy && read.canonical);
    assert_eq!(read.export_to, Some(vec![read.name.namespace.clone()]));
}

/// Where a connection to `destination` goes once `resources` are pushed, and the NACK.
fn route(resources: Vec<Resource>, destination: &str) -> (String, String) {
    let (mut client, istiod) = Client::of(resources);
    let (workloads, services, _) = client.addresses();
    let mut registry = Registry::default();
    for workload in workloads {
        registry.insert_workload(Arc::new(workload));
    }
    for service in services {
        registry.insert_service(service);
    }
    let local = crate::snapshot(&crate::Fixture::new().load().unwrap());
    let (view, rng) = (View::new(Arc::new(registry), local), &mut rand::rng());
    let outcome = match view.outbound(ip("10.0.0.9"), destination.parse().unwrap(), &[], rng) {
        Ok(OutboundRoute::Ready(route)) => route.next_hop.to_string(),
        Ok(lookup) => panic!("{lookup:?}"),
        Err(error) => error.to_string(),
    };
    let mut record = istiod.wait_for("a NACK", |record| !record.nacks.is_empty());
    (outcome, record.nacks.remove(0))
}

#[test]
fn a_rejected_workload_is_not_dialled_at_all() {
    type Fault = fn(&mut Workload);
    let faults: [(Fault, &str); 7] = [
        (|it| it.tunnel_protocol = 2, "LEGACY_ISTIO_MTLS"),
        (
            |it| it.tunnel_protocol = 7,
            "tunnel_protocol has the unknown",
        ),
        (|it| it.network_mode = 7, "network_mode has the unknown"),
        (|it| it.service_account = "a/b".into(), "not an identity"),
        (|it| it.addresses.push("abc".into()), "has 3 bytes"),
        (
            |it| it.waypoint = Some(GatewayAddress::default()),
            "waypoint or gateway has no address",
        ),
        (
            |it| it.services.values_mut().next().unwrap().ports[0].target_port = 65536,
            "65536 is not a port",
        ),
    ];
    for (spoil, cause) in faults {
        let mut bad = behind(&api(), pod("shop", "bad", &[ip("10.0.0.1")]));
        bad.tunnel_protocol = TunnelProtocol::None.into();
        spoil(&mut bad);
        let good = behind(&api(), pod("shop", "good", &[ip("10.0.0.2")]));
        let resources = vec![bad.into(), good.into(), api().into()];

        let (outcome, nack) = route(resources.clone(), "10.0.0.1:8080");
        assert!(outcome.contains("of bad was rejected"), "{outcome}");
        assert!(outcome.contains(cause) && nack.contains(cause), "{nack}");
        assert_eq!(route(resources, "10.96.0.1:80").0, "10.0.0.2:15008");
    }
}

#[test]
fn a_rejected_service_does_not_pass_through() {
    let faults: [fn(&mut Service); 4] = [
        |it| it.ip_families = 7,
        |it| it.load_balancing.get_or_insert_default().mode = 7,
        |it| it.ports[0].service_port = 65536 + 80,
        |it| it.waypoint = Some(GatewayAddress::default()),
    ];
    for spoil in faults {
        let mut bad = api();
        spoil(&mut bad);
        let (outcome, nack) = route(vec![bad.into()], "10.96.0.1:80");
        assert!(outcome.contains("cluster.local was rejected"), "{outcome}");
        assert!(nack.starts_with("shop/api.shop.svc.cluster.local: "));
    }
}

#[test]
fn a_rejected_range_closes_only_its_own_ports() {
    let mut bad = Service {
        addresses: vec![NetworkAddress {
            network: String::new(),
            address: octets(ip("0.0.0.0")),
            length: Some(0),
        }],
        ..api()
    };
    bad.ports.push(bad.ports[0].clone());
    bad.ports[1].service_port = 65536 + 443;
    let (outcome, _) = route(vec![bad.clone().into()], "192.0.2.1:80");
    assert!(outcome.contains("was rejected"), "{outcome}");
    assert_eq!(route(vec![bad.into()], "192.0.2.1:443").0, "192.0.2.1:443");
}
