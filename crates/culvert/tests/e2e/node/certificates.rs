//! Certificates from the CA, through renewals, outages and a change of root.

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use culvert_testkit::certs::TestCa;
use culvert_testkit::istiod::Answer;
use serde_json::Value;

use super::{TwoNodes, under_load};
use crate::harness::cluster::{AppPod, Cluster, Node};
use crate::harness::wire::converse;
use crate::harness::{CLIENT, eventually};

/// Waits until the first of the node's certificates is as `wanted`.
#[track_caller]
fn certificate(node: &Node, wanted: impl Fn(&Value) -> bool) -> Value {
    eventually("a certificate to change", || {
        Some(node.config_dump()["certificates"][0].clone()).filter(&wanted)
    })
}

/// Hands `member` over afresh, so that its next connection needs a handshake.
fn drop_tunnels(node: &Node, member: &AppPod) {
    node.session.delete(&member.workload).unwrap();
    node.session.add(&member.workload, &member.pod).unwrap();
}

#[test]
fn a_certificate_is_fetched_ahead_of_its_pod_and_forgotten_after_it() {
    let cluster = Cluster::new();
    let _elsewhere = cluster.member("foo", "httpbin", 2);
    let mut web = cluster.unannounced("shop", "web", 1);
    web.workload.node = "node-101".into();
    cluster.istiod.push([web.resource()]);
    let node = cluster.node(101, &[]);
    certificate(&node, |it| it["state"] == "Available");
    node.session.add(&web.workload, &web.pod).unwrap();
    node.session.delete(&web.workload).unwrap();
    cluster.istiod.remove(&web.workload.uid);
    certificate(&node, Value::is_null);

    let signings = cluster.istiod.record().signings;
    let asked = Vec::from_iter(signings.into_iter().map(|it| it.impersonated));
    assert_eq!(asked, [Some(format!("spiffe://{CLIENT}"))]);
}

#[test]
fn a_connection_waits_while_the_ca_has_not_seen_its_pod() {
    let mesh = TwoNodes::start();
    let istiod = &mesh.cluster.istiod;
    mesh.web.visit(&mesh.httpbin);
    istiod.answer_with(Answer::Refuse);
    let new = mesh.cluster.member("shop", "new", 3);
    mesh.near.session.add(&new.workload, &new.pod).unwrap();
    let mut caller = new.call(mesh.httpbin.address());
    mesh.near
        .proxy
        .wait_for_log(&["cannot obtain a certificate"]);
    istiod.answer_with(Answer::Sign);
    converse(&mut caller, &mut mesh.httpbin.application.accept());
}

#[test]
fn without_a_ca_new_tunnels_fail_from_expiry_and_recover_unaided() {
    let mesh = TwoNodes::with(&[("SECRET_TTL", "8s")]);
    let (istiod, web, httpbin) = (&mesh.cluster.istiod, &mesh.web, &mesh.httpbin);
    let mut open = web.visit(httpbin);
    let first = certificate(&mesh.near, |it| it["state"] == "Available");
    let expiry = || (mesh.near).metric("culvert_certificate_expiry_timestamp_seconds", &[]);
    let first_expiry = expiry();
    let now = UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    assert!((first_expiry - now).abs() < 60.0, "{first_expiry}");
    certificate(&mesh.near, |it| it["certChain"] != first["certChain"]);
    eventually("a later expiry", || (expiry() > first_expiry).then_some(()));

    istiod.answer_with(Answer::Refuse);
    let is_expired = |it: &Value| it["state"].as_str().unwrap().starts_with("Unavailable");
    for node in [&mesh.near, &mesh.far] {
        certificate(node, is_expired);
    }
    open.converse();
    httpbin.expect_refusal_by(web);

    istiod.answer_with(Answer::Sign);
    for node in [&mesh.near, &mesh.far] {
        certificate(node, |it| it["state"] == "Available");
    }
    httpbin.visit(web);
    open.converse();
}

#[test]
fn the_root_changes_under_load_without_a_failure() {
    let mesh = TwoNodes::start();
    let (istiod, old) = (&mesh.cluster.istiod, &mesh.cluster.ca);
    let new = Arc::new(TestCa::new());
    let probe = mesh.cluster.member("zoo", "probe", 3);
    let witness = mesh.cluster.node(103, &[&probe]);
    // The order of the roots makes the second step a change to the file, which hastens renewal.
    let steps: [(_, &[&TestCa]); 3] = [(old, &[old, &new]), (&new, &[&new, old]), (&new, &[&new])];
    under_load(&mesh.web, &mesh.httpbin, |_| {
        for (signer, trusted) in steps {
            let nodes = [&mesh.near, &mesh.far, &witness];
            let before = nodes.map(|node| certificate(node, |it| it["state"] == "Available"));
            istiod.set_roots(signer, trusted);
            for (node, before) in nodes.into_iter().zip(before) {
                let now = certificate(node, |it| it["rootCerts"] != before["rootCerts"]);
                assert_eq!(now["rootCerts"].as_array().unwrap().len(), trusted.len());
            }
            drop_tunnels(&witness, &probe);
            probe.visit(&mesh.web);
        }
    });
    istiod.recycle_streams();
    istiod.settle(3);
}
