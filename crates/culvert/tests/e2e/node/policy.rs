//! Policies that arrive over xDS, and what they do to new and open connections.

use culvert_testkit::api::security::{Action, Match, Scope, StringKind, StringMatch};
use culvert_testkit::api::workload::Workload;
use culvert_testkit::istiod::resources::{Resource, from_principal, policy};

use super::TwoNodes;
use crate::harness::cluster::AppPod;
use crate::harness::wire::{Wire, converse};
use crate::harness::{CLIENT, STRANGER, eventually};

const CLOSED: &str = "culvert_failed_closed_workloads";

fn selected(member: &AppPod, policy: &str) -> Resource {
    let mut workload: Workload = member.workload.clone();
    workload.authorization_policies = vec![policy.to_owned()];
    workload.into()
}

fn allow(key: &str, scope: Scope, principal: &str) -> Resource {
    policy(key, scope, Action::Allow, from_principal(principal)).into()
}

#[test]
fn a_push_closes_the_flows_that_it_denies_and_no_others() {
    let mesh = TwoNodes::start();
    let (istiod, httpbin) = (&mesh.cluster.istiod, &mesh.httpbin);
    let stranger = mesh.cluster.member("sandbox", "default", 3);
    istiod.settle(2);
    mesh.near
        .session
        .add(&stranger.workload, &stranger.pod)
        .unwrap();
    let (mut wanted, unwanted) = (mesh.web.visit(httpbin), stranger.visit(httpbin));
    let mut elsewhere = stranger.visit(&mesh.web);

    istiod.push([allow("foo/callers", Scope::Namespace, CLIENT)]);
    unwanted.expect_cut();
    wanted.converse();
    elsewhere.converse();
    stranger.expect_refusal_by(httpbin);

    let deny = from_principal(STRANGER);
    istiod.push([policy("istio-system/all", Scope::Global, Action::Deny, deny).into()]);
    elsewhere.expect_cut();
    istiod.remove("istio-system/all");
    istiod.remove("foo/callers");
    istiod.settle(2);
    stranger.visit(httpbin);
}

#[test]
fn a_selector_policy_attached_later_closes_open_flows() {
    let mesh = TwoNodes::start();
    let istiod = &mesh.cluster.istiod;
    istiod.push([allow("foo/picky", Scope::WorkloadSelector, STRANGER)]);
    istiod.settle(2);
    let flow = mesh.web.visit(&mesh.httpbin);
    istiod.push([selected(&mesh.httpbin, "foo/picky")]);
    flow.expect_cut();
    mesh.web.expect_refusal_by(&mesh.httpbin);
}

#[test]
fn a_named_policy_that_has_not_arrived_lets_nobody_new_in() {
    let mesh = TwoNodes::start();
    let (istiod, httpbin) = (&mesh.cluster.istiod, &mesh.httpbin);
    let mut open = mesh.web.visit(httpbin);
    istiod.push([selected(httpbin, "foo/slow")]);
    istiod.settle(2);
    let mut waiting = mesh.web.call(httpbin.address());
    open.converse();
    httpbin.application.expect_no_connection();
    istiod.push([allow("foo/slow", Scope::WorkloadSelector, CLIENT)]);
    converse(&mut waiting, &mut httpbin.application.accept());
    open.converse();

    istiod.push([selected(httpbin, "foo/never")]);
    istiod.settle(2);
    mesh.web.expect_refusal_by(httpbin);
    open.expect_cut();
    mesh.far.proxy.wait_for_log(&["foo/never"]);
    eventually("a closed workload", || {
        (mesh.far.metric(CLOSED, &[]) == 1.0).then_some(())
    });
}

#[test]
fn strict_mtls_refuses_a_caller_outside_the_mesh() {
    let mesh = TwoNodes::start();
    let (outsider, httpbin) = (mesh.cluster.lan.join(3).unwrap(), &mesh.httpbin);
    let call = || outsider.enter(|| Wire::connect(httpbin.address()));
    let (mut caller, mut callee) = (call(), httpbin.application.accept());
    converse(&mut caller, &mut callee);

    let kind = Some(StringKind::Presence(()));
    let anonymous = Match {
        not_principals: vec![StringMatch { kind }],
        ..Match::default()
    };
    let key = "istio-system/istio_converted_static_strict";
    let strict = policy(key, Scope::WorkloadSelector, Action::Deny, anonymous);
    mesh.cluster
        .istiod
        .push([selected(httpbin, key), strict.into()]);
    caller.expect_nothing();
    call().expect_nothing();
    httpbin.application.expect_no_connection();
    mesh.web.visit(httpbin);
}

#[test]
fn an_unreadable_policy_fails_closed_unless_a_good_version_is_held() {
    let mesh = TwoNodes::start();
    let istiod = &mesh.cluster.istiod;
    let deny_port = |port| {
        let conditions = Match {
            destination_ports: vec![port],
            ..Match::default()
        };
        istiod.push([policy("foo/ports", Scope::Namespace, Action::Deny, conditions).into()]);
        istiod.settle(2);
    };
    deny_port(70_000);
    mesh.web.expect_refusal_by(&mesh.httpbin);
    mesh.httpbin.visit(&mesh.web);
    assert_eq!(mesh.far.metric(CLOSED, &[]), 1.0);
    deny_port(22);
    assert_eq!(mesh.far.metric(CLOSED, &[]), 0.0);
    mesh.web.visit(&mesh.httpbin);
    deny_port(70_000);
    mesh.web.visit(&mesh.httpbin);
    assert_eq!(istiod.record().nacks.len(), 4);
}

#[test]
fn a_deny_policy_that_istiod_has_stripped_is_logged_and_counted() {
    let mesh = TwoNodes::start();
    let istiod = &mesh.cluster.istiod;
    let deny = |key, conditions| policy(key, Scope::Namespace, Action::Deny, conditions).into();
    istiod.push([
        deny("foo/paths", Match::default()),
        deny("foo/whole", from_principal(STRANGER)),
    ]);
    mesh.far.proxy.wait_for_log(&["foo/paths", "stripped"]);
    istiod.settle(2);
    assert_eq!(mesh.far.metric("culvert_stripped_policies", &[]), 1.0);
}
