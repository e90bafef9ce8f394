//! A proxy that cannot reach the Kubernetes API from its start.

use culvert_testkit::kube::{AUTHORIZATIONS, PODS};

use super::{Fixture, Via};
use crate::harness::cluster::NodeProcess;
use crate::harness::eventually;

impl Fixture {
    fn launch_unsynced(&self, host: u8) -> NodeProcess {
        let is_refused = |it: &str| it == AUTHORIZATIONS;
        (self.kube).refuse(move |request| is_refused(&request.collection).then_some(403));
        let variables = [("CULVERT_WORKLOAD_WAIT", "1s"), ("NODE_NAME", "node-101")];
        self.kube.launch(&self.cluster, host, &variables)
    }
}

#[test]
fn with_no_predecessor_pods_are_served_outbound_only() {
    let fixture = Fixture::new();
    fixture.deny("/admin");
    let node = fixture.launch_unsynced(101);
    let session = node.agent.accept();
    for member in [&fixture.web, &fixture.httpbin] {
        session.add(&member.workload, &member.pod).unwrap();
    }
    session.snapshot_sent().unwrap();
    node.proxy
        .wait_for_log(&["authorizationpolicies", "403", "a role that allows"]);
    for way in [Via::Service, Via::PodIp, Via::Plaintext] {
        assert_eq!(fixture.attempt(way, "/admin", None), None);
    }
    let outside = fixture
        .outsider
        .enter(|| std::net::TcpListener::bind("0.0.0.0:80"))
        .unwrap();
    let _caller = fixture.web.call((fixture.outsider.ipv4(), 80));
    outside.accept().unwrap();
    assert!(node.wait_for_readiness(500).contains("Kubernetes API"));
    fixture.wait_for_closed(&node, 2);

    fixture.kube.relent();
    node.wait_for_readiness(200);
    fixture.expect("/public", None, [200; 3]);
    fixture.expect("/admin", None, [403; 3]);
    fixture.wait_for_closed(&node, 0);
}

#[test]
fn pods_are_left_to_a_predecessor_for_as_long_as_it_lives() {
    let fixture = Fixture::new();
    fixture.deny("/admin");
    let old = fixture.node();
    let is_watching = |it: &str| fixture.kube.requests(it).iter().any(|it| it.is_watch());
    eventually("both watches", || {
        (is_watching(AUTHORIZATIONS) && is_watching(PODS)).then_some(())
    });
    let new = fixture.launch_unsynced(102);
    let (workload, pod) = (&fixture.httpbin.workload, &fixture.httpbin.pod);
    // The agent would send a new pod to a proxy that stayed connected.
    new.agent.accept().offer(workload, pod).expect_hang_up();
    new.proxy.wait_for_log(&["leaving the node's pods"]);
    fixture.expect("/admin", None, [403; 3]);
    fixture.expect("/public", None, [200; 3]);
    new.wait_for_readiness(500);

    // The first list in which nobody serves the pod could be from just before its hand-over.
    drop(old);
    let session = new.agent.accept();
    session.add(workload, pod).unwrap();
    session.offer_snapshot().expect_hang_up();
    let session = new.agent.accept();
    session.add(workload, pod).unwrap();
    session.snapshot_sent().unwrap();
    assert_eq!(fixture.attempt(Via::Plaintext, "/admin", None), None);
    new.proxy.wait_for_log(&["serving a pod", "httpbin"]);
}

#[test]
fn a_node_with_no_pod_may_have_a_predecessor() {
    let fixture = Fixture::new();
    let node = fixture.launch_unsynced(101);
    node.agent.accept().offer_snapshot().expect_hang_up();
    let session = node.agent.accept();
    fixture.kube.relent();
    eventually("the watch to sync", || {
        (node.metric("culvert_kube_watch_current", &[]) == 1.0).then_some(())
    });
    drop(session);
    node.serve(&[&fixture.httpbin]);
}
