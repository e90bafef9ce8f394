//! What istiod sends while the watch is lost.

use culvert_testkit::api::security::{Action, Authorization, Match, Scope};
use culvert_testkit::istiod::resources::{from_principal, policy};
use culvert_testkit::kube::PODS;

use super::{Fixture, PUBLIC, Via, WEB};
use crate::harness::cluster::{AppPod, Node};
use crate::harness::{authorization, eventually};

const OTHER: &str = "cluster.local/ns/shop/sa/other";
const SELECTOR: &str = "selector: {matchLabels: {app: httpbin}}";

impl Fixture {
    /// The open connections go silent, as behind a firewall, so nothing tells the proxy.
    fn lose_watch(&self) {
        self.kube.refuse(|_| Some(503));
        self.kube.stall_watches();
    }

    fn push_copy(&self, name: &str, action: Action, conditions: Match) {
        let copy = policy(name, Scope::WorkloadSelector, action, conditions);
        self.cluster.istiod.push([copy.into()]);
    }

    /// Creates the policy `foo/rules` in both sources. istiod's copy has the rule on `principal`.
    fn create(&self, action: Action, principal: &str, http_rule: &str) {
        let rules = format!("[{{from: [{{source: {{principals: [{principal}]}}}}]}}, {http_rule}]");
        let name = if action == Action::Allow {
            "ALLOW"
        } else {
            "DENY"
        };
        let spec = format!("{{{SELECTOR}, action: {name}, rules: {rules}}}");
        self.kube.apply(&authorization("rules", &spec));
        self.push_copy("foo/rules", action, from_principal(principal));
        self.name_policies(&["foo/rules"]);
    }

    fn expect_closed(&self, node: &Node, count: u8) {
        assert_eq!(node.metric("culvert_kube_watch_current", &[]), 0.0);
        self.wait_for_closed(node, count);
    }
}

#[test]
fn a_revocation_takes_effect_and_outlasts_the_loss() {
    for (http_rule, closed) in [("", 0), ("{to: [{operation: {paths: [/public]}}]}", 1)] {
        let fixture = Fixture::new();
        fixture.create(Action::Allow, WEB, http_rule);
        let node = fixture.node();
        let (mut caller, _application) = fixture.open();
        fixture.lose_watch();
        fixture.create(Action::Allow, OTHER, http_rule);
        caller.expect_nothing();
        fixture.web.expect_refusal_by(&fixture.httpbin);
        fixture.expect_closed(&node, closed);

        fixture.kube.relent();
        fixture.wait_for_closed(&node, 0);
        assert_ne!(fixture.attempt(Via::PodIp, "/orders", None), Some(200));
        fixture.becomes("/public", None, (closed == 1).then_some(200));
    }
}

#[test]
fn an_edit_of_http_fields_just_before_the_loss_hides_no_revocation() {
    let rule = |path| format!("{{to: [{{operation: {{paths: [{path}]}}}}]}}");
    let fixture = Fixture::new();
    fixture.create(Action::Allow, WEB, &rule("/a"));
    let _node = fixture.node();
    fixture.create(Action::Allow, WEB, &rule("/b"));
    eventually("the edit", || {
        (fixture.attempt(Via::Plaintext, "/b", None) == Some(200)).then_some(())
    });
    fixture.lose_watch();
    fixture.create(Action::Allow, OTHER, &rule("/b"));
    fixture.becomes("/orders", None, None);
}

#[test]
fn a_removed_allow_policy_with_http_rules_admits_nobody_and_one_without_is_gone() {
    for (http_rule, status) in [
        ("", Some(200)),
        ("{to: [{operation: {paths: [/a]}}]}", None),
    ] {
        let fixture = Fixture::new();
        fixture.create(Action::Allow, OTHER, http_rule);
        let _node = fixture.node();
        fixture.lose_watch();
        fixture.cluster.istiod.remove("foo/rules");
        fixture.name_policies(&[]);
        fixture.becomes("/a", None, status);
    }
}

#[test]
fn a_changed_deny_policy_holds_in_both_versions() {
    let fixture = Fixture::new();
    fixture.create(
        Action::Deny,
        OTHER,
        "{to: [{operation: {paths: [/admin]}}]}",
    );
    let node = fixture.node();
    fixture.lose_watch();
    fixture.push_copy("foo/rules", Action::Deny, from_principal(WEB));
    fixture.becomes("/public", None, Some(403));
    assert_eq!(fixture.attempt(Via::Plaintext, "/admin", None), Some(403));
    assert_eq!(fixture.attempt(Via::Plaintext, "/public", None), Some(200));
    fixture.expect_closed(&node, 1);
}

#[test]
fn a_new_deny_policy_that_istiod_has_stripped_closes_what_it_could_govern() {
    let fixture = Fixture::new();
    let node = fixture.node();
    fixture.lose_watch();
    fixture.deny("/admin");
    let copy = policy("foo/deny", Scope::Namespace, Action::Deny, Match::default());
    fixture.cluster.istiod.push([copy.into()]);
    fixture.becomes("/admin", None, None);
    fixture.expect_closed(&node, 1);
    fixture.httpbin.visit(&fixture.web);

    fixture.kube.relent();
    fixture.becomes("/public", None, Some(200));
    fixture.expect("/admin", None, [403; 3]);
}

#[test]
fn a_change_that_only_istiod_makes_cuts_nothing_while_the_watch_works() {
    let fixture = Fixture::new();
    fixture.allow(PUBLIC);
    let node = fixture.node();
    let (mut caller, mut application) = fixture.open();
    let watches = || fixture.kube.requests(PODS).len();
    let before = watches();
    fixture.push_copy("foo/rules", Action::Allow, from_principal(OTHER));
    eventually("a new watch", || (watches() > before).then_some(()));
    caller.send_get("/public");
    application.serve();
    assert_eq!(caller.message().status(), 200);
    fixture.wait_for_closed(&node, 0);
}

#[test]
fn a_new_pod_gets_the_rules_that_istiod_names_for_it() {
    let fixture = Fixture::new();
    fixture.kube.delete(PODS, "foo/httpbin");
    fixture.kube.delete(PODS, "shop/web");
    fixture.allow(PUBLIC);
    let spec = "{selector: {matchLabels: {app: other}}, rules: []}";
    fixture.kube.apply(&authorization("others", spec));
    let copy = policy(
        "foo/others",
        Scope::WorkloadSelector,
        Action::Allow,
        Match::default(),
    );
    let rules = Vec::new();
    (fixture.cluster.istiod).push([Authorization { rules, ..copy }.into()]);
    let node = fixture.launch().serve(&[]);
    fixture.lose_watch();
    for AppPod { workload, pod, .. } in [&fixture.web, &fixture.httpbin] {
        node.session.add(workload, pod).unwrap();
    }

    fixture.expect("/public", None, [200; 3]);
    fixture.expect("/admin", None, [403; 3]);
    fixture.httpbin.visit(&fixture.web);
    fixture.expect_closed(&node, 0);
}

#[test]
fn a_policy_that_gains_a_selector_leaves_no_gap_before_istiod_names_it() {
    let fixture = Fixture::new();
    let spec = format!("{{rules: [{{from: [{{source: {{principals: [{OTHER}]}}}}]}}]}}");
    fixture.kube.apply(&authorization("rules", &spec));
    let copy = policy(
        "foo/rules",
        Scope::Namespace,
        Action::Allow,
        from_principal(OTHER),
    );
    fixture.cluster.istiod.push([copy.into()]);
    let node = fixture.node();
    fixture.lose_watch();
    fixture.push_copy("foo/rules", Action::Allow, from_principal(OTHER));
    fixture.wait_for_closed(&node, 1);
    fixture.web.expect_refusal_by(&fixture.httpbin);

    fixture.name_policies(&["foo/rules"]);
    fixture.expect_closed(&node, 0);
    fixture.web.expect_refusal_by(&fixture.httpbin);
}

#[test]
fn a_watch_that_is_lost_before_istiod_first_answers_has_not_synced() {
    let fixture = Fixture::new();
    fixture.create(Action::Allow, WEB, "");
    fixture.cluster.istiod.stop();
    let node = fixture.launch();
    let becomes_current = |value: f64| {
        eventually("the watch's state to change", || {
            (node.metric("culvert_kube_watch_current", &[]) == value).then_some(())
        });
    };
    node.wait_for_readiness(500);
    becomes_current(1.0);
    fixture.kube.refuse(|_| Some(503));
    fixture.kube.end_watches();
    (node.proxy).wait_for_log(&["authorizationpolicies", "503"]);
    becomes_current(0.0);
    fixture.create(Action::Allow, OTHER, "");
    fixture.cluster.istiod.resume();

    let session = node.agent.accept();
    for AppPod { workload, pod, .. } in [&fixture.web, &fixture.httpbin] {
        session.add(workload, pod).unwrap();
    }
    session.snapshot_sent().unwrap();
    assert!(node.wait_for_readiness(500).contains("Kubernetes API"));
    fixture.kube.relent();
    node.wait_for_readiness(200);
    fixture.web.expect_refusal_by(&fixture.httpbin);
}
