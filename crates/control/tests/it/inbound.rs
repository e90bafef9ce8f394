use culvert_control::LocalYaml;
use culvert_mesh::{InboundError, InboundPorts, InboundRoute, View};

use crate::{Fixture, mesh};

/// `DESTINATION APPLICATION [SERVICE]`, or the status of the refusal.
fn describe(outcome: Result<InboundRoute, InboundError>) -> String {
    match outcome {
        Ok(inbound) => {
            let service = inbound
                .service
                .map(|service| format!(" {}", service.name.name));
            format!(
                "{} {}{}",
                inbound.destination,
                inbound.application,
                service.unwrap_or_default()
            )
        }
        Err(error) => error.status().to_string(),
    }
}

fn connect(mesh: &View, dialled: &str, authority: &str) -> String {
    describe(mesh.inbound_hbone(dialled.parse().unwrap(), authority.as_bytes(), None))
}

#[test]
fn the_authority_gives_only_the_port() {
    let mesh = mesh();
    for (authority, wanted) in [
        ("10.0.0.1:9000", "10.0.0.1:9000 10.0.0.1:9000"),
        ("[::ffff:10.0.0.1]:8080", "10.0.0.1:8080 10.0.0.1:8080 web"),
        ("web.shop:80", "10.0.0.1:8080 10.0.0.1:8080 web"),
        ("web.shop:82", "10.0.0.1:8082 10.0.0.1:8082 web"),
        ("api.shop:80", "10.0.0.1:8080 10.0.0.1:8080 api"),
        ("10.0.0.2:80", "400"),
        ("127.0.0.1:80", "400"),
        ("[fd00::1]:80", "400"),
        ("10.0.0.1", "400"),
        ("10.0.0.1:0", "400"),
        ("10.0.0.1:65536", "400"),
        ("web.shop:+80", "400"),
        ("user@10.0.0.1:80", "400"),
        (":80", "400"),
        ("", "400"),
        ("nobody.shop:80", "503"),
        ("web.shop:83", "503"),
        ("web.shop:84", "503"),
        ("10.0.0.1:15001", "503"),
        ("10.0.0.1:15006", "503"),
        ("10.0.0.1:15008", "503"),
        ("10.0.0.1:15020", "503"),
    ] {
        assert_eq!(
            connect(&mesh, "::ffff:10.0.0.1", authority),
            wanted,
            "{authority}"
        );
    }
    assert_eq!(
        connect(&mesh, "fd00::1", "[fd00::1]:80"),
        "[fd00::1]:80 [fd00::1]:80"
    );
    assert_eq!(connect(&mesh, "127.0.0.1", "127.0.0.1:15000"), "503");
}

#[test]
fn forwarded_can_name_only_a_service_of_this_workload() {
    let mesh = mesh();
    for (host, wanted) in [("alias.shop", "alias"), ("api.shop", "web")] {
        let header = format!("for=\"10.0.0.9:1\";host={host}");
        let inbound = mesh.inbound_hbone(
            "10.0.0.1".parse().unwrap(),
            b"10.0.0.1:8080",
            Some(header.as_bytes()),
        );
        assert_eq!(inbound.unwrap().service.unwrap().name.name, wanted);
    }
}

#[test]
fn plaintext_reaches_the_status_ports_but_not_the_capture_ports() {
    let mesh = mesh();
    let plaintext =
        |destination: &str| describe(mesh.inbound_plaintext(destination.parse().unwrap()));
    assert_eq!(
        plaintext("[::ffff:10.0.0.1]:8080"),
        "10.0.0.1:8080 10.0.0.1:8080 web"
    );
    assert_eq!(plaintext("10.0.0.1:15020"), "10.0.0.1:15020 10.0.0.1:15020");
    assert_eq!(plaintext("10.0.0.1:15006"), "503");
}

#[test]
fn only_listed_ports_are_exposed() {
    let mut fixture = Fixture::new();
    fixture.sources.inbound_ports =
        InboundPorts::Listed([(80, "127.0.0.1:8080".parse().ok()), (81, None)].into());
    let view = fixture.view();
    assert_eq!(
        connect(&view, "10.0.0.1", "10.0.0.1:80"),
        "10.0.0.1:80 127.0.0.1:8080"
    );
    assert_eq!(
        connect(&view, "10.0.0.1", "10.0.0.1:81"),
        "10.0.0.1:81 10.0.0.1:81"
    );
    assert_eq!(connect(&view, "10.0.0.1", "10.0.0.1:8080"), "503");
}

fn sandwiched(more: &str) -> View {
    let yaml = format!(
        "workloads:
- {{name: web, serviceAccount: web, namespace: shop, workloadIps: [10.0.0.1], services: {{shop/waypoint: {{}}}}, {more}}}
services:
- {{name: waypoint, namespace: shop, hostname: waypoint, vips: [/10.1.0.1], ports: {{15008: 15008}}}}
- {{name: ours, namespace: shop, hostname: ours, vips: [/10.1.0.2], ports: {{80: 8080}},
    waypoint: {{destination: shop/waypoint, hboneMtlsPort: 15008}}}}
- {{name: other, namespace: shop, hostname: other, vips: [/10.1.0.3], ports: {{80: 8080}}}}"
    );
    Fixture::new().with_mesh(LocalYaml::Inline(yaml)).view()
}

#[test]
fn a_sandwiched_waypoint_takes_only_the_targets_that_name_it() {
    let view = sandwiched("");
    assert_eq!(
        connect(&view, "10.0.0.1", "10.1.0.2:80"),
        "10.0.0.1:80 10.0.0.1:80 ours"
    );
    assert_eq!(connect(&view, "10.0.0.1", "10.1.0.3:80"), "400");
}

#[test]
fn an_application_tunnel_takes_any_target_on_its_one_port_and_no_plaintext() {
    let view = sandwiched("applicationTunnel: {protocol: PROXY, port: 15088}");
    for (authority, named) in [("10.1.0.3:80", "10.1.0.3:80"), ("ours:80", "10.1.0.2:80")] {
        let route = view.inbound_hbone([10, 0, 0, 1].into(), authority.as_bytes(), None);
        let route = route.unwrap();
        assert_eq!(route.destination.to_string(), "10.0.0.1:15088");
        assert_eq!(route.proxy_protocol.unwrap().to_string(), named);
    }
    let plaintext = |port| describe(view.inbound_plaintext(([10, 0, 0, 1], port).into()));
    assert_eq!(plaintext(15088), "503");
    assert_eq!(plaintext(80), "10.0.0.1:80 10.0.0.1:80");
}
