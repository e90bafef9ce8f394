//! Queries that the mesh cannot answer, under Istio's DNS capture.

use std::net::UdpSocket;

use culvert_testkit::api::workload::Workload;
use culvert_testkit::istiod::resources::{behind, pod};
use culvert_testkit::netns::NameServer;

use crate::harness::cluster::{Cluster, VIP, api};
use crate::harness::wire::Application;
use crate::harness::{DEADLINE, with_resolv_conf};

/// `_db._tcp.example.` SRV, after the two bytes of its id.
const QUERY: &[u8] = b"\x01\x00\0\x01\0\0\0\0\0\0\x03_db\x04_tcp\x07example\0\0\x21\0\x01";

/// Authoritative and authenticated, with the target's address as an additional record.
const REPLY: &[u8] = b"\x85\xa0\0\x01\0\x01\0\0\0\x01\x03_db\x04_tcp\x07example\0\0\x21\0\x01\
    \xc0\x0c\0\x21\0\x01\0\0\0\x3c\0\x08\0\x01\0\x02\x15\x38\xc0\x15\
    \xc0\x15\0\x01\0\x01\0\0\0\x3c\0\x04\xc6\x33\x64\x07";

fn framed(id: &[u8], message: &[u8]) -> Vec<u8> {
    [&(message.len() as u16 + 2).to_be_bytes(), id, message].concat()
}

#[test]
fn a_forwarded_reply_keeps_its_sections_and_flags_over_udp_and_tcp() {
    let cluster = Cluster::new();
    let (web, upstream) = (
        cluster.member("shop", "web", 1),
        cluster.lan.join(53).unwrap(),
    );
    web.pod.capture_dns().unwrap();
    let address = (upstream.ipv4(), 53);
    let (udp, tcp) = upstream.enter(|| {
        (
            UdpSocket::bind(address).unwrap(),
            Application::bind(address),
        )
    });

    let resolv_conf = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&resolv_conf, format!("nameserver {}\n", address.0)).unwrap();
    let command = with_resolv_conf(&cluster.command(), resolv_conf.path());
    let node = cluster.launch_with(101, command).serve(&[&web]);

    let (caller, mut datagram) = (
        web.pod.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap(),
        [0; 512],
    );
    for socket in [&caller, &udp] {
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
    }
    caller.send_to(&[b"id", QUERY].concat(), address).unwrap();
    let (length, from) = udp.recv_from(&mut datagram).unwrap();
    assert_eq!(&datagram[2..length], QUERY);
    udp.send_to(&[&datagram[..2], REPLY].concat(), from)
        .unwrap();
    let length = caller.recv(&mut datagram).unwrap();
    assert_eq!(datagram[..length], [b"id", REPLY].concat());

    let mut caller = web.call(address);
    caller.send(framed(b"id", QUERY));
    let mut server = tcp.accept();
    let head = server.receive(4);
    server.expect(QUERY);
    server.send(framed(&head[2..], REPLY));
    caller.expect(framed(b"id", REPLY));
    assert_eq!(node.metric("istio_dns_upstream_requests_total", &[]), 2.0);

    let mut again = web.call(address);
    again.send(framed(b"ID", QUERY));
    again.expect(&framed(b"ID", REPLY)[..12]);
    tcp.expect_no_connection();
    let labels = [
        r#"request_query_type="SRV""#,
        r#"request_protocol="tcp""#,
        r#"source_canonical_service="web""#,
    ];
    assert_eq!(node.metric("istio_dns_requests_total", &labels), 2.0);
    assert_eq!(
        node.metric("istio_dns_upstream_request_duration_seconds_count", &labels),
        1.0
    );
}

#[test]
fn a_workloads_hostname_is_searched_for_and_kept_for_its_ttl() {
    let cluster = Cluster::new();
    let (web, httpbin) = (
        cluster.member("shop", "web", 1),
        cluster.member("foo", "httpbin", 2),
    );
    let upstream = cluster.lan.join(53).unwrap();
    let names = NameServer::start(&upstream).unwrap();
    names.set("db.corp.test", &[httpbin.pod.ipv4().into()], 600);
    let named = Workload {
        hostname: "db".into(),
        tunnel_protocol: 0,
        ..pod("foo", "named", &[])
    };
    cluster
        .istiod
        .push([api().into(), behind(&api(), named).into()]);

    let resolv_conf = tempfile::NamedTempFile::new().unwrap();
    let text = format!(
        "nameserver {}\nsearch other.test corp.test\n",
        upstream.ipv4()
    );
    std::fs::write(&resolv_conf, text).unwrap();
    let command = with_resolv_conf(&cluster.command(), resolv_conf.path());
    let node = cluster.launch_with(101, command).serve(&[&web, &httpbin]);
    (0..3).for_each(|_| drop(web.reach(VIP, &httpbin)));
    assert_eq!(names.queries("db.corp.test"), [1, 0]);
    assert_eq!(node.metric("istio_on_demand_dns_total", &[]), 3.0);
}
