//! ServiceEntries from istiod whose addresses are ranges.

use std::net::{IpAddr, Ipv4Addr};

use culvert_testkit::api::workload::{LoadBalancing, Mode, Service, TunnelProtocol, Workload};
use culvert_testkit::istiod::resources::{behind, pod, service};

use super::{OPENED, TwoNodes};
use crate::harness::wire::{Application, converse};

const DATABASE: u16 = 5432;

/// An entry of the namespace `tenant`, for every IPv4 address.
fn everything() -> Service {
    let any = Ipv4Addr::UNSPECIFIED.into();
    let mut entry = Service {
        hostname: "any.test".to_owned(),
        ..service("tenant", "any", any, DATABASE, DATABASE)
    };
    entry.addresses[0].length = Some(0);
    entry
}

#[test]
fn a_range_takes_its_own_port_and_no_pod() {
    let nodes = TwoNodes::start();
    let (istiod, web) = (&nodes.cluster.istiod, &nodes.web);
    let [outside, endpoint] = [20, 21].map(|host| nodes.cluster.lan.join(host).unwrap());
    let listen = |pod: &culvert_testkit::netns::Pod, port| {
        pod.enter(|| Application::bind((pod.ipv4(), port)))
    };
    let (dialled, other_port) = (listen(&outside, DATABASE), listen(&outside, 80));
    let (behind_entry, in_mesh) = (
        listen(&endpoint, DATABASE),
        listen(&nodes.httpbin.pod, DATABASE),
    );
    let reach = |to: &Application, at: &Application| {
        converse(&mut web.call(to.address()), &mut at.accept());
    };

    let passthrough = Service {
        load_balancing: Some(LoadBalancing {
            mode: Mode::Passthrough.into(),
            ..LoadBalancing::default()
        }),
        ..everything()
    };
    istiod.push([passthrough.into()]);
    istiod.settle(2);
    for host in [&dialled, &other_port, &in_mesh] {
        reach(host, host);
    }

    let workload = Workload {
        tunnel_protocol: TunnelProtocol::None.into(),
        ..pod("tenant", "any", &[IpAddr::from(endpoint.ipv4())])
    };
    istiod.push([everything().into(), behind(&everything(), workload).into()]);
    istiod.settle(2);
    reach(&dialled, &behind_entry);
    reach(&other_port, &other_port);
    reach(&in_mesh, &in_mesh);
    assert_eq!(nodes.far.metric(OPENED, &["mutual_tls"]), 2.0);

    istiod.remove("tenant/any.test");
    istiod.settle(2);
    reach(&dialled, &dialled);
}

#[test]
fn under_registry_only_a_range_opens_its_own_port() {
    let nodes = TwoNodes::with(&[("CULVERT_REGISTRY_ONLY", "true")]);
    let outside = nodes.cluster.lan.join(20).unwrap();
    let [declared, other] =
        [DATABASE, 80].map(|port| outside.enter(|| Application::bind((outside.ipv4(), port))));
    let mut entry = everything();
    entry.load_balancing.get_or_insert_default().mode = Mode::Passthrough.into();
    nodes.cluster.istiod.push([entry.into()]);
    nodes.cluster.istiod.settle(2);

    converse(
        &mut nodes.web.call(declared.address()),
        &mut declared.accept(),
    );
    nodes.web.call(other.address()).expect_nothing();
    other.expect_no_connection();
}
