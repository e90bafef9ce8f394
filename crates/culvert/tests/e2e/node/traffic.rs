//! Where connections and DNS queries go.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::thread;

use culvert_identity::Credentials;
use culvert_testkit::api::workload::{LoadBalancing, Locality, Mode, Scope, Service, Workload};
use culvert_testkit::api::workload::{TunnelProtocol, WorkloadStatus};
use culvert_testkit::istiod::resources::{behind, pod, service, waypoint};
use rustix::io::retry_on_intr;
use rustix::net::{RecvFlags, recv};
use tokio_rustls::TlsAcceptor;

use super::{OPENED, TwoNodes};
use crate::harness::cluster::{Cluster, ConnectionEnds, PORT, VIP, api};
use crate::harness::wire::{Application, Wire, converse, dial, exchange_bulk};
use crate::harness::{DEADLINE, eventually};

#[test]
fn a_pod_is_reached_by_address_and_by_service_and_sees_its_caller() {
    let mesh = TwoNodes::start();
    let (web, httpbin) = (&mesh.web, &mesh.httpbin);
    mesh.cluster
        .istiod
        .push([httpbin.behind_api(), api().into()]);
    mesh.cluster.istiod.settle(2);

    assert_eq!(web.visit(httpbin).source(), web.pod.ipv4());
    let by_ipv6 = web.reach((httpbin.pod.ipv6(), PORT), httpbin);
    assert_eq!(by_ipv6.source(), web.pod.ipv6());
    let mut by_service = web.reach(VIP, httpbin);
    assert_eq!(by_service.source(), web.pod.ipv4());
    exchange_bulk(&mut by_service.client, &mut by_service.server, 1 << 20);

    for (node, reporter) in [(&mesh.near, "source"), (&mesh.far, "destination")] {
        let reporter = format!(r#"reporter="{reporter}""#);
        let mut labels = vec![
            reporter.as_str(),
            r#"connection_security_policy="mutual_tls""#,
            r#"source_principal="spiffe://cluster.local/ns/shop/sa/web""#,
            r#"destination_workload="httpbin""#,
        ];
        assert_eq!(node.metric(OPENED, &labels), 3.0);
        labels.push(r#"destination_service="api.foo.svc.cluster.local""#);
        assert!(node.metric(OPENED, &labels) >= 1.0);
    }
}

#[test]
fn pods_of_one_node_keep_their_own_identities() {
    let cluster = Cluster::new();
    let [a, b, c] =
        [("a", 1), ("b", 2), ("c", 3)].map(|(name, host)| cluster.member("shop", name, host));
    let node = cluster.node(101, &[&a, &b, &c]);
    for caller in [&a, &b] {
        assert_eq!(caller.visit(&c).source(), caller.pod.ipv4());
        let name = &caller.workload.name;
        let identity = format!(r#""src.identity":"spiffe://cluster.local/ns/shop/sa/{name}""#);
        let address = format!(r#""src.addr":"{}:"#, caller.pod.ipv4());
        let inbound = r#""direction":"inbound""#;
        node.proxy.wait_for_log(&[&identity, &address, inbound]);
    }
}

#[test]
fn a_failed_dial_tries_another_endpoint() {
    let mesh = TwoNodes::start();
    // One pod has no proxy, and the other has a proxy but no application.
    let unserved = mesh.cluster.unannounced("foo", "unserved", 3);
    let mut hollow = mesh.cluster.unannounced("foo", "hollow", 4);
    hollow.application = hollow.pod.enter(|| Application::bind(("::", PORT + 1)));
    let endpoints = [&mesh.httpbin, &unserved, &hollow].map(|it| it.behind_api());
    mesh.cluster.istiod.push(endpoints);
    mesh.cluster.istiod.push([api().into()]);
    mesh.cluster.istiod.settle(2);
    mesh.far.session.add(&hollow.workload, &hollow.pod).unwrap();
    for _ in 0..30 {
        mesh.web.reach(VIP, &mesh.httpbin);
    }
}

#[test]
fn a_service_prefers_its_callers_zone_until_that_has_no_healthy_endpoint() {
    let mesh = TwoNodes::start();
    let (istiod, close) = (&mesh.cluster.istiod, mesh.cluster.member("foo", "close", 3));
    let in_zone = |workload: &Workload, zone: &str| Workload {
        locality: Some(Locality {
            zone: zone.into(),
            ..Locality::default()
        }),
        ..workload.clone()
    };
    let load_balancing = Some(LoadBalancing {
        routing_preference: vec![Scope::Zone.into()],
        mode: Mode::Failover.into(),
        ..LoadBalancing::default()
    });
    let mut endpoint = behind(&api(), in_zone(&close.workload, "a"));
    istiod.push([
        Service {
            load_balancing,
            ..api()
        }
        .into(),
        in_zone(&mesh.web.workload, "a").into(),
        endpoint.clone().into(),
        behind(&api(), in_zone(&mesh.httpbin.workload, "b")).into(),
    ]);
    istiod.settle(2);
    mesh.far.session.add(&close.workload, &close.pod).unwrap();
    for _ in 0..10 {
        mesh.web.reach(VIP, &close);
    }
    endpoint.status = WorkloadStatus::Unhealthy.into();
    istiod.push([endpoint.into()]);
    istiod.settle(2);
    mesh.web.reach(VIP, &mesh.httpbin);
}

/// Plays a waypoint for one tunnel: it answers each CONNECT with `CALLER to AUTHORITY`.
async fn play_waypoint(listener: TcpListener, credentials: &Credentials) {
    listener.set_nonblocking(true).unwrap();
    let listener = tokio::net::TcpListener::from_std(listener).unwrap();
    let (tcp, _) = listener.accept().await.unwrap();
    let acceptor = TlsAcceptor::from(credentials.server_config());
    let tls = acceptor.accept(tcp).await.unwrap();
    let chain = tls.get_ref().1.peer_certificates().unwrap();
    let caller = credentials.peer_identity(chain, &[]).unwrap();
    let mut tunnel = h2::server::handshake(tls).await.unwrap();
    let mut streams = Vec::new();
    while let Some(Ok((request, mut respond))) = tunnel.accept().await {
        let text = format!("{} to {}", caller.service_account(), request.uri());
        let mut stream = respond.send_response(Default::default(), false).unwrap();
        stream.send_data(text.into(), true).unwrap();
        streams.push((request, stream));
    }
}

#[test]
fn a_waypoint_gets_the_address_that_was_dialled_and_is_never_bypassed() {
    let mesh = TwoNodes::start();
    let (istiod, host) = (&mesh.cluster.istiod, mesh.cluster.lan.join(3).unwrap());
    let gateway = service("foo", "waypoint", [198, 51, 100, 2].into(), 15008, 15008);
    let mut httpbin = behind(&api(), mesh.httpbin.workload.clone());
    let mut api = api();
    (httpbin.waypoint, api.waypoint) = (Some(waypoint(&gateway)), Some(waypoint(&gateway)));
    istiod.push([httpbin.into(), api.into()]);
    istiod.settle(2);
    mesh.web.call(VIP).expect_nothing();
    mesh.web.expect_refusal_by(&mesh.httpbin);
    mesh.near
        .proxy
        .wait_for_log(&["waypoint.foo.svc.cluster.local is unknown"]);

    let listener = host.enter(|| TcpListener::bind("0.0.0.0:15008")).unwrap();
    let credentials = mesh
        .cluster
        .ca
        .credentials("cluster.local/ns/foo/sa/waypoint");
    thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        runtime
            .unwrap()
            .block_on(play_waypoint(listener, &credentials));
    });
    // istiod does not mark a waypoint as taking HBONE.
    let mut proxy = behind(&gateway, pod("foo", "waypoint", &[host.ipv4().into()]));
    proxy.tunnel_protocol = TunnelProtocol::None.into();
    istiod.push([proxy.into(), gateway.into()]);
    istiod.settle(2);
    mesh.web.call(VIP).expect("web to 198.51.100.1:80");
    let mut direct = mesh.web.call(mesh.httpbin.address());
    direct.expect("web to 192.0.2.2:8080");
    mesh.httpbin.application.expect_no_connection();
}

#[test]
fn a_workload_outside_the_mesh_gets_plaintext_and_a_rejected_one_gets_nothing() {
    let mesh = TwoNodes::start();
    let (istiod, host) = (&mesh.cluster.istiod, mesh.cluster.lan.join(3).unwrap());
    let application = host.enter(|| Application::bind((host.ipv4(), PORT)));
    let announce = |protocol: TunnelProtocol| {
        let mut workload = pod("foo", "outsider", &[host.ipv4().into()]);
        workload.tunnel_protocol = protocol.into();
        istiod.push([workload.into()]);
        istiod.settle(2);
        mesh.web.call(application.address())
    };
    converse(
        &mut announce(TunnelProtocol::None),
        &mut application.accept(),
    );

    announce(TunnelProtocol::LegacyIstioMtls).expect_nothing();
    application.expect_no_connection();
    let refusal = ["outsider was rejected", "LEGACY_ISTIO_MTLS"];
    mesh.near.proxy.wait_for_log(&refusal);
    // The rejected workload is in a new proxy's first response.
    mesh.cluster.node(103, &[]);
}

#[test]
fn a_new_pod_that_is_dialled_before_istiod_has_sent_it_gets_no_plaintext() {
    let mesh = TwoNodes::start();
    let new = mesh.cluster.unannounced("foo", "new", 3);
    mesh.far.session.add(&new.workload, &new.pod).unwrap();
    let mut caller = mesh.web.call(new.address());
    mesh.cluster.istiod.push([new.resource()]);
    converse(&mut caller, &mut new.application.accept());
    let mutual = [r#"connection_security_policy="mutual_tls""#];
    assert_eq!(mesh.far.metric(OPENED, &mutual), 1.0);

    // A host that istiod never sends is reached all the same.
    let host = mesh.cluster.lan.join(4).unwrap();
    let application = host.enter(|| Application::bind((host.ipv4(), PORT)));
    converse(
        &mut mesh.web.call(application.address()),
        &mut application.accept(),
    );
}

#[test]
fn the_dial_to_an_application_avoids_a_plaintext_callers_own_port() {
    let mesh = TwoNodes::start();
    let (outsider, httpbin) = (mesh.cluster.lan.join(3).unwrap(), &mesh.httpbin);
    for first in (20_001..20_200).step_by(10) {
        // Of these two ports, `bind` prefers the odd one, which is also the caller's.
        let range = format!("{} {first}", first - 1);
        httpbin
            .pod
            .sysctl("net.ipv4.ip_local_port_range", &range)
            .unwrap();
        let source = SocketAddr::from((outsider.ipv4(), first));
        let call = || dial(httpbin.address(), |socket| socket.bind(&source.into()));
        let mut flow = ConnectionEnds {
            client: Wire::new(outsider.enter(call)),
            server: httpbin.application.accept(),
        };
        flow.converse();
        assert_eq!(flow.source(), source.ip());
    }
}

#[test]
fn the_series_of_a_departed_workload_expire() {
    let mesh = TwoNodes::with(&[("CULVERT_SERIES_EXPIRY", "1s")]);
    let guest = mesh.cluster.member("shop", "guest", 3);
    mesh.cluster.istiod.settle(2);
    mesh.near.session.add(&guest.workload, &guest.pod).unwrap();
    drop([mesh.web.visit(&mesh.httpbin), guest.visit(&mesh.httpbin)]);
    let opened = |name| {
        mesh.far
            .metric(OPENED, &[&format!(r#"source_workload="{name}""#)])
    };
    assert_eq!(opened("guest"), 1.0);

    mesh.near.session.delete(&guest.workload).unwrap();
    mesh.cluster.istiod.remove(&guest.workload.uid);
    eventually("the series to go", || {
        (opened("guest") == 0.0).then_some(())
    });
    assert_eq!(opened("web"), 1.0);
}

#[test]
fn dns_answers_with_a_services_address_and_follows_a_change() {
    let mesh = TwoNodes::start();
    let socket = mesh
        .web
        .pod
        .enter(|| UdpSocket::bind("127.0.0.1:0"))
        .unwrap();
    socket.connect("127.0.0.1:15053").unwrap();
    socket.set_read_timeout(Some(DEADLINE)).unwrap();
    for vip in [VIP.0, Ipv4Addr::new(240, 240, 0, 1)] {
        let api = service("foo", "api", IpAddr::V4(vip), 80, PORT);
        mesh.cluster.istiod.push([api.into()]);
        mesh.cluster.istiod.settle(2);
        let header = b"\x12\x34\x01\0\0\x01\0\0\0\0\0\0";
        let question = b"\x03api\x03foo\x03svc\x07cluster\x05local\0\0\x01\0\x01";
        socket.send(&[&header[..], question].concat()).unwrap();
        let mut answer = [0; 512];
        let (length, _) = retry_on_intr(|| recv(&socket, &mut answer, RecvFlags::empty())).unwrap();
        // The id, the response code, the number of answers, and the end of the only one.
        assert_eq!(
            (
                &answer[..2],
                answer[3] & 0xf,
                answer[7],
                &answer[length - 4..length]
            ),
            (&header[..2], 0, 1, &vip.octets()[..])
        );
    }
}
