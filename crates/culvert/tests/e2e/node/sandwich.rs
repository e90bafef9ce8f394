//! A waypoint that leaves HBONE to the node proxy, and takes the PROXY protocol.

use std::net::{Ipv4Addr, SocketAddr};

use culvert_testkit::api::workload::{ApplicationProtocol, ApplicationTunnel, Service};
use culvert_testkit::istiod::resources::{behind, service, waypoint};

use super::TwoNodes;
use crate::harness::CLIENT;
use crate::harness::cluster::{VIP, api};
use crate::harness::wire::{Application, Wire, converse};

const TUNNEL_PORT: u16 = 15088;

/// Makes `httpbin` the waypoint of `foo/api`. Its own service does not list the HBONE port.
fn sandwich(variables: &[(&str, &str)]) -> TwoNodes {
    let mesh = TwoNodes::with(variables);
    let own = service("foo", "waypoint", [198, 51, 100, 9].into(), 80, 80);
    let mut workload = behind(&own, mesh.httpbin.workload.clone());
    workload.application_tunnel = Some(ApplicationTunnel {
        protocol: ApplicationProtocol::Proxy.into(),
        port: TUNNEL_PORT.into(),
    });
    let guarded = Service {
        waypoint: Some(waypoint(&own)),
        ..api()
    };
    (mesh.cluster.istiod).push([workload.into(), own.into(), guarded.into()]);
    mesh.cluster.istiod.settle(2);
    mesh
}

fn expect_header(mesh: &TwoNodes, address: SocketAddr) {
    let application = mesh.httpbin.pod.enter(|| Application::bind(address));
    let mut near = mesh.web.call(VIP);
    let (mut far, identity) = (application.accept(), format!("spiffe://{CLIENT}"));
    far.expect(b"\r\n\r\n\0\r\nQUIT\n\x21\x11");
    far.expect((15 + identity.len() as u16).to_be_bytes());
    far.expect([mesh.web.pod.ipv4().octets(), VIP.0.octets()].concat());
    // The port is the tunnel's.
    far.receive(2);
    far.expect([0, 80, 0xd0, 0, identity.len() as u8]);
    far.expect(identity);
    converse(&mut near, &mut far);

    let forged = (mesh.httpbin.pod.ipv4(), TUNNEL_PORT);
    (mesh.cluster.lan.gateway.enter(|| Wire::connect(forged))).expect_nothing();
    application.expect_no_connection();
}

#[test]
fn the_header_names_the_caller_and_the_service_and_goes_to_loopback() {
    expect_header(&sandwich(&[]), (Ipv4Addr::LOCALHOST, TUNNEL_PORT).into());
}

#[test]
fn it_can_go_to_the_pods_address_and_still_cannot_be_forged() {
    let mesh = sandwich(&[("LOCALHOST_APP_TUNNEL", "false")]);
    expect_header(&mesh, (mesh.httpbin.pod.ipv4(), TUNNEL_PORT).into());
}
