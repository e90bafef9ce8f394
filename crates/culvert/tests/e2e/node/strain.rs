//! A node proxy under greedy pods, large pushes and dead peers.

use std::io::ErrorKind::{ConnectionRefused, ConnectionReset};
use std::net::{Ipv4Addr, TcpStream};

use culvert_testkit::istiod::resources;

use super::{TwoNodes, under_load};
use crate::harness::cluster::{Cluster, ConnectionEnds, Node, api};
use crate::harness::eventually;
use crate::harness::usage::raise_descriptor_limit;
use crate::harness::wire::{End, Wire};

fn hits(node: &Node, limit: &str) -> f64 {
    node.metric(
        "culvert_limit_hits_total",
        &[&format!(r#"limit="{limit}""#)],
    )
}

#[test]
fn a_pod_that_takes_all_that_it_can_leaves_room_for_its_neighbour() {
    for (variable, most) in [
        ("CULVERT_MAX_CONNECTIONS", 49),
        ("CULVERT_MAX_POD_CONNECTIONS", 56),
    ] {
        let cluster = Cluster::new();
        let [greedy, modest, httpbin] = [("greedy", 1), ("modest", 2), ("httpbin", 3)]
            .map(|(name, host)| cluster.member("shop", name, host));
        let node = cluster
            .launch(101, &[(variable, "64")])
            .serve(&[&greedy, &modest]);
        let _far = cluster.node(102, &[&httpbin]);

        // One is the tunnel.
        let mut flows = Vec::from_iter((1..most).map(|_| greedy.visit(&httpbin)));
        for _ in 0..100 {
            greedy.expect_refusal_by(&httpbin);
        }
        assert_eq!(hits(&node, "connections"), 100.0);
        flows.extend([
            modest.visit(&httpbin),
            httpbin.visit(&modest),
            httpbin.visit(&greedy),
        ]);
        flows.iter_mut().for_each(ConnectionEnds::converse);

        drop(flows);
        let used = || node.metric("culvert_limit_used", &[r#"limit="connections""#]);
        eventually("only tunnels to be left", || (used() <= 8.0).then_some(()));
        greedy.visit(&httpbin);
        for member in [&greedy, &modest] {
            node.session.delete(&member.workload).unwrap();
        }
        eventually("the pods' places to be free", || {
            (used() == 0.0).then_some(())
        });
    }
}

#[test]
fn a_bounded_number_of_connections_wait_for_their_workload() {
    raise_descriptor_limit();
    let mesh = TwoNodes::with(&[("CULVERT_WORKLOAD_WAIT", "5m")]);
    let late = mesh.cluster.unannounced("shop", "late", 3);
    mesh.near.session.add(&late.workload, &late.pod).unwrap();
    let waiting = Vec::from_iter((0..1024 + 6).map(|_| late.call(mesh.httpbin.address())));
    eventually("the last six to be refused", || {
        (hits(&mesh.near, "waiting") == 6.0).then_some(())
    });
    mesh.web.visit(&mesh.httpbin);

    mesh.cluster.istiod.push([late.resource()]);
    let _served = Vec::from_iter((0..1024).map(|_| mesh.httpbin.application.accept()));
    assert_eq!(hits(&mesh.near, "waiting"), 6.0);
    drop(waiting);
}

#[test]
fn traffic_goes_on_through_a_push_of_100_000_workloads() {
    let cluster = Cluster::new();
    let (web, httpbin) = (
        cluster.member("shop", "web", 1),
        cluster.member("foo", "httpbin", 2),
    );
    let node = cluster.node(101, &[&web, &httpbin]);
    let service = api();
    let workloads = Vec::from_iter((0..100_000).map(|number| {
        let address = Ipv4Addr::from_bits(0x0a00_0000 + number).into();
        match resources::pod("many", &format!("pod-{number}"), &[address]) {
            workload if number < 3000 => resources::behind(&service, workload).into(),
            workload => workload.into(),
        }
    }));
    let mut open = web.visit(&httpbin);
    under_load(&web, &httpbin, |_| {
        cluster
            .istiod
            .push(workloads.into_iter().chain([service.clone().into()]));
        cluster.istiod.settle(1);
    });
    open.converse();
    assert_eq!(node.metric("culvert_xds_rejected_total", &[]), 0.0);
}

#[test]
fn killing_either_proxy_resets_both_ends_and_its_successor_serves() {
    let TwoNodes {
        near,
        far,
        web,
        httpbin,
        cluster,
    } = TwoNodes::start();
    let mut nodes = vec![near, far];
    for (host, member) in [(103, &web), (104, &httpbin)] {
        let mut flow = web.visit(&httpbin);
        drop(nodes.remove(0));
        flow.client.expect_end(End::Reset);
        flow.server.expect_end(End::Reset);
        // With no proxy in its own pod, a caller cannot even connect.
        match web.pod.enter(|| TcpStream::connect(httpbin.address())) {
            Ok(stream) => Wire::new(stream).expect_nothing(),
            Err(error) => assert!(matches!(error.kind(), ConnectionRefused | ConnectionReset)),
        }
        httpbin.application.expect_no_connection();
        nodes.push(cluster.node(host, &[member]));
        web.visit(&httpbin);
    }
}
