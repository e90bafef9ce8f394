//! istiod, the agent and the proxy itself going away and coming back.

use std::net::TcpStream;

use culvert_testkit::api::security::{Action, Scope};
use culvert_testkit::istiod::resources::{from_principal, policy};

use super::{TwoNodes, under_load};
use crate::harness::cluster::{Cluster, Node, VIP, api};
use crate::harness::{CLIENT, eventually};

#[test]
fn a_proxy_is_ready_only_after_istiod_and_the_agent_have_both_spoken() {
    let cluster = Cluster::new();
    cluster.istiod.stop();
    let node = cluster.launch(101, &[]);
    node.proxy.wait_for_log(&["no stream from istiod"]);
    let without_istiod = node.wait_for_readiness(500);
    cluster.istiod.resume();
    let session = node.agent.accept();
    assert_ne!(node.wait_for_readiness(500), without_istiod);
    session.snapshot_sent().unwrap();
    assert_eq!(node.wait_for_readiness(200).trim(), "ready");
}

#[test]
fn losing_istiod_interrupts_nothing_and_what_was_missed_is_caught_up() {
    let mesh = TwoNodes::start();
    let (istiod, web, httpbin) = (&mesh.cluster.istiod, &mesh.web, &mesh.httpbin);
    let deny = policy(
        "shop/no",
        Scope::Namespace,
        Action::Allow,
        from_principal(CLIENT),
    );
    istiod.push([deny.into()]);
    let mut open = web.visit(httpbin);
    under_load(web, httpbin, |progress| {
        istiod.recycle_streams();
        istiod.settle(2);
        istiod.stop();
        progress();
        mesh.near.wait_for_readiness(200);
        httpbin.expect_refusal_by(web);
        istiod.push([api().into(), httpbin.behind_api()]);
        istiod.remove("shop/no");
        istiod.set_token("second-token");
        istiod.resume();
        istiod.settle(2);
    });
    open.converse();
    web.reach(VIP, httpbin);
    httpbin.visit(web);
    assert!(
        mesh.near
            .metric("istio_xds_connection_terminations_total", &[])
            >= 2.0
    );
}

#[test]
fn a_new_agent_keeps_the_pods_that_it_names_and_drops_the_rest() {
    let mesh = TwoNodes::start();
    let (web, httpbin) = (&mesh.web, &mesh.httpbin);
    let [kept, unnamed] = [("kept", 3), ("unnamed", 4)].map(|(name, host)| {
        let member = mesh.cluster.member("foo", name, host);
        mesh.far.session.add(&member.workload, &member.pod).unwrap();
        member
    });
    mesh.cluster.istiod.settle(2);
    let [mut to_added, mut to_kept, mut to_unnamed] =
        [httpbin, &kept, &unnamed].map(|it| web.visit(it));
    let Node { session, process } = mesh.far;
    under_load(web, httpbin, |progress| {
        drop(session);
        process.wait_for_readiness(500);
        progress();
        let session = process.agent.accept();
        session.add(&httpbin.workload, &httpbin.pod).unwrap();
        session.keep(&kept.workload).unwrap();
        to_unnamed.converse();
        session.snapshot_sent().unwrap();
        process.wait_for_readiness(200);
    });
    to_added.converse();
    to_kept.converse();
    to_unnamed.expect_cut();
}

#[test]
fn a_rollout_of_both_nodes_fails_no_connection() {
    let mesh = TwoNodes::start();
    let (web, httpbin) = (&mesh.web, &mesh.httpbin);
    let (mut nodes, mut hosts) = ([mesh.near, mesh.far], 103..);
    under_load(web, httpbin, |progress| {
        for _ in 0..2 {
            for (node, member) in nodes.iter_mut().zip([web, httpbin]) {
                let new = mesh.cluster.node(hosts.next().unwrap(), &[member]);
                let mut old = std::mem::replace(node, new);
                progress();
                old.proxy.terminate();
                assert!(old.process.proxy.wait_for_exit().success());
                progress();
            }
        }
    });
}

#[test]
fn a_draining_proxy_relays_open_flows_until_they_end() {
    let mut mesh = TwoNodes::with(&[("CONNECTION_TERMINATION_DEADLINE", "10m")]);
    let mut flow = mesh.web.visit(&mesh.httpbin);
    for (node, member, port) in [
        (&mesh.near, &mesh.web, 15001),
        (&mesh.far, &mesh.httpbin, 15008),
    ] {
        node.proxy.terminate();
        eventually("the listener to close", || {
            member
                .pod
                .enter(|| TcpStream::connect(("127.0.0.1", port)))
                .err()
        });
    }
    flow.converse();
    drop(flow);
    for node in [&mut mesh.near, &mut mesh.far] {
        assert!(node.process.proxy.wait_for_exit().success());
    }
}

#[test]
fn a_pod_that_went_to_an_abandoned_successor_is_taken_when_that_goes() {
    let cluster = Cluster::new();
    let web = cluster.member("shop", "web", 1);
    let survivor = cluster.node(101, &[&web]);
    let mut late = cluster.unannounced("foo", "late", 2);
    late.workload.node = "node-101".into();
    let successor = cluster.launch(102, &[("NODE_NAME", "node-101")]);
    let successor = successor.serve(&[&late]);
    cluster.istiod.push([late.resource()]);

    let list = survivor.agent.accept();
    for member in [&web, &late] {
        list.add(&member.workload, &member.pod).unwrap();
    }
    list.offer_snapshot().expect_hang_up();
    web.visit(&late);
    assert_eq!(survivor.metric("culvert_pods", &["served"]), 1.0);

    drop(successor);
    survivor.proxy.wait_for_log(&["serving a pod", "late"]);
    web.visit(&late);
    late.visit(&web);
}
