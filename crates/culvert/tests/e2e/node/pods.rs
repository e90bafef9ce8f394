//! Pods coming and going over ZDS.

use std::collections::BTreeSet;
use std::fs;
use std::net::TcpListener;
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

use super::{OPENED, TwoNodes};
use crate::harness::cluster::{AppPod, Cluster, ConnectionEnds, Node};
use crate::harness::eventually;

/// What the proxy's descriptors refer to, such as `socket:[123]` and `net:[456]`.
fn descriptors(node: &Node) -> BTreeSet<PathBuf> {
    let entries = fs::read_dir(format!("/proc/{}/fd", node.proxy.pid())).unwrap();
    let targets = entries.flat_map(|entry| fs::read_link(entry.unwrap().path()));
    targets.collect()
}

/// The proxy's descriptors that keep `member`'s namespace alive: its sockets there, and itself.
fn held(node: &Node, member: &AppPod) -> Vec<PathBuf> {
    let own = format!("/proc/self/fd/{}", member.pod.as_fd().as_raw_fd());
    let mut inside = vec![fs::read_link(own).unwrap()];
    for table in ["tcp", "tcp6", "udp", "udp6"] {
        let read = || fs::read_to_string(format!("/proc/thread-self/net/{table}"));
        let table = member.pod.enter(read).unwrap();
        let inodes = table.lines().flat_map(|row| row.split_whitespace().nth(9));
        inside.extend(inodes.map(|inode| PathBuf::from(format!("socket:[{inode}]"))));
    }
    let open = descriptors(node);
    inside.retain(|target| open.contains(target));
    inside
}

#[track_caller]
fn wait_for_release(node: &Node, member: &AppPod) {
    eventually("the pod's descriptors to be closed", || {
        held(node, member).is_empty().then_some(())
    });
}

#[test]
fn a_deleted_pod_is_cut_off_and_leaves_no_descriptor() {
    let mesh = TwoNodes::start();
    let mut bystander = mesh.web.visit(&mesh.httpbin);
    let before = descriptors(&mesh.near).len();

    let guest = mesh.cluster.member("shop", "guest", 3);
    mesh.cluster.istiod.settle(2);
    mesh.near.session.add(&guest.workload, &guest.pod).unwrap();
    let flows = [guest.visit(&mesh.httpbin), mesh.httpbin.visit(&guest)];
    assert!(held(&mesh.near, &guest).len() > 4);

    mesh.near.session.delete(&guest.workload).unwrap();
    wait_for_release(&mesh.near, &guest);
    flows.into_iter().for_each(ConnectionEnds::expect_cut);
    eventually("the descriptors to be as before", || {
        (descriptors(&mesh.near).len() <= before).then_some(())
    });
    bystander.converse();
    // The agent tells every proxy of a deletion, also those that never had the pod.
    mesh.far.session.delete(&guest.workload).unwrap();
}

#[test]
fn adding_a_pod_again_changes_nothing_unless_its_namespace_is_new() {
    let mesh = TwoNodes::start();
    let (session, web) = (&mesh.near.session, &mesh.web);
    let mut flow = web.visit(&mesh.httpbin);
    session.add(&web.workload, &web.pod).unwrap();
    flow.converse();

    web.pod.run("ip", "link delete eth0").unwrap();
    let sandbox = mesh.cluster.unannounced("shop", "web", 1);
    session.add(&sandbox.workload, &sandbox.pod).unwrap();
    sandbox.visit(&mesh.httpbin);
    wait_for_release(&mesh.near, web);
}

#[test]
fn connections_wait_for_a_workload_that_comes_after_its_pod() {
    let mesh = TwoNodes::start();
    let late = mesh.cluster.unannounced("shop", "late", 3);
    mesh.near.session.add(&late.workload, &late.pod).unwrap();
    let mut outbound = late.call(mesh.httpbin.address());
    let mut inbound = mesh.web.call(late.address());
    outbound.send("out");
    inbound.send("in");
    late.application.expect_no_connection();

    mesh.cluster.istiod.push([late.resource()]);
    mesh.httpbin.application.accept().expect("out");
    late.application.accept().expect("in");
    let plaintext = [r#"connection_security_policy="unknown""#];
    assert_eq!(mesh.near.metric(OPENED, &plaintext), 0.0);
}

#[test]
fn one_broken_pod_holds_up_no_other_and_is_served_once_it_can_be() {
    let cluster = Cluster::new();
    let [web, broken, httpbin] = [("web", 1), ("broken", 2), ("httpbin", 3)]
        .map(|(name, host)| cluster.member("shop", name, host));
    let squatter = broken.pod.enter(|| TcpListener::bind("[::]:15008"));
    let node = cluster.launch(101, &[]);
    let session = node.agent.accept();
    session.add(&web.workload, &web.pod).unwrap();
    let error = session.add(&broken.workload, &broken.pod).unwrap_err();
    assert!(error.contains("15008"), "{error}");
    let not_a_namespace = fs::File::open("/dev/null").unwrap();
    let mut stray = web.workload.clone();
    stray.name = "stray".into();
    session.add(&stray, not_a_namespace).unwrap_err();
    session.add(&httpbin.workload, &httpbin.pod).unwrap();
    node.wait_for_readiness(500);
    session.snapshot_sent().unwrap();
    node.wait_for_readiness(200);
    web.visit(&httpbin);

    drop(squatter.unwrap());
    eventually("the pod to be retried", || {
        let state = &node.config_dump()["workloadState"]["uid-of-shop-broken"];
        (state["state"] == "Up").then_some(())
    });
    web.visit(&broken);
}

#[test]
fn a_pod_without_ipv6_is_served() {
    let mesh = TwoNodes::start();
    let old = mesh.cluster.member("shop", "old", 3);
    old.pod
        .sysctl("net.ipv6.conf.all.disable_ipv6", "1")
        .unwrap();
    mesh.cluster.istiod.settle(2);
    mesh.near.session.add(&old.workload, &old.pod).unwrap();
    old.visit(&mesh.httpbin);
    mesh.httpbin.visit(&old);
}

#[test]
fn an_address_that_passes_to_another_pod_works_at_once() {
    for successor in ["httpbin", "other"] {
        let mesh = TwoNodes::start();
        let (istiod, old) = (&mesh.cluster.istiod, &mesh.httpbin);
        drop(mesh.web.visit(old));
        // With its link gone, the old pod cannot tell its callers that their tunnels are dead.
        old.pod.run("ip", "link delete eth0").unwrap();
        mesh.far.session.delete(&old.workload).unwrap();
        istiod.remove(&old.workload.uid);

        let mut new = mesh.cluster.unannounced("foo", "successor", 2);
        new.workload.service_account = successor.into();
        istiod.push([new.resource()]);
        istiod.settle(2);
        mesh.far.session.add(&new.workload, &new.pod).unwrap();
        mesh.web.visit(&new);
    }
}

#[test]
fn the_tunnel_to_a_removed_workload_closes_with_its_last_flow() {
    let mesh = TwoNodes::start();
    let tunnels = || {
        let open = mesh
            .web
            .pod
            .run("ss", "-Htn state established dport = 15008");
        open.unwrap().lines().count()
    };
    let mut flow = mesh.web.visit(&mesh.httpbin);
    mesh.cluster.istiod.remove(&mesh.httpbin.workload.uid);
    mesh.cluster.istiod.settle(2);
    flow.converse();
    assert_eq!(tunnels(), 1);
    drop(flow);
    eventually("the tunnel to close", || (tunnels() == 0).then_some(()));
}
