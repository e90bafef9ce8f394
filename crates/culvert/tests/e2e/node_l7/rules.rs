//! Rules from a watch that works.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::thread;

use culvert_policy::Signer;
use culvert_testkit::kube::{AUTHORIZATIONS, PODS};
use serde_json::json;

use super::{Fixture, PUBLIC, SIGNED_IN, Via, WEB, request, token};
use crate::harness::cluster::{AppPod, PORT};
use crate::harness::wire::{Application, Wire, converse};
use crate::harness::{authorization, eventually, resource};

impl Fixture {
    /// Has the API hold an earlier pod of `httpbin`'s name, with no labels.
    fn keep_the_pod_before(&self) {
        let metadata = "namespace: foo, name: httpbin, uid: the-pod-before";
        let pod = format!("{{kind: Pod, metadata: {{{metadata}}}, spec: {{nodeName: node-101}}}}");
        self.kube.apply(&pod);
    }
}

#[test]
fn a_path_rule_and_a_jwt_rule_give_the_same_verdicts_by_every_way() {
    let (fixture, signer) = (Fixture::new(), Signer::generate().unwrap());
    let issuer = format!(
        "{{jwtRules: [{{issuer: shop, jwks: '{}'}}]}}",
        signer.jwks()
    );
    fixture
        .kube
        .apply(&resource("RequestAuthentication", "jwt", &issuer));
    fixture.allow(&format!(
        "[{{to: [{{operation: {{paths: [/public]}}}}]}}, \
          {{to: [{{operation: {{paths: [/account]}}}}], from: [{{source: {{requestPrincipals: [shop/ann]}}}}]}}, \
          {{to: [{{operation: {{paths: [/orders]}}}}], from: [{{source: {{principals: [{WEB}]}}}}]}}]"
    ));
    let _node = fixture.node();

    let (good, foreign) = (token(&signer), token(&Signer::generate().unwrap()));
    fixture.expect("/public", None, [200; 3]);
    fixture.expect("/admin", None, [403; 3]);
    fixture.expect("/admin", Some(&good), [403; 3]);
    fixture.expect("/account", None, [403; 3]);
    fixture.expect("/account", Some(&good), [200; 3]);
    fixture.expect("/account", Some(&foreign), [401; 3]);
    // The identity is the real caller's, and plaintext has none.
    fixture.expect("/orders", None, [200, 200, 403]);
    // Nothing selects the other pod, so its bytes are not even read as HTTP.
    fixture.httpbin.visit(&fixture.web);
}

#[test]
fn edits_reach_open_connections_and_outlast_the_watch_and_the_pods_object() {
    let fixture = Fixture::new();
    let deny = |paths| {
        let rule = format!("{{to: [{{operation: {{paths: {paths}}}}}]}}");
        format!("selector: {{matchLabels: {{tier: guarded}}}}, action: DENY, rules: [{rule}]")
    };
    fixture.allow("[{to: [{operation: {methods: [GET]}}]}]");
    fixture
        .kube
        .apply(&authorization("deny", &format!("{{{}}}", deny("[/admin]"))));
    let node = fixture.node();
    fixture.expect("/admin", None, [200; 3]);

    fixture.forbids("/admin", || {
        fixture.label("foo", "httpbin", "{app: httpbin, tier: guarded}");
    });
    fixture.forbids("/debug", || {
        fixture.kube.apply(&authorization(
            "deny",
            &format!("{{{}}}", deny("[/admin, /debug]")),
        ));
    });

    fixture.kube.delete(PODS, "foo/httpbin");
    fixture.kube.refuse(|_| Some(503));
    fixture.kube.end_watches();
    eventually("the watch to be lost", || {
        (node.metric("culvert_kube_watch_current", &[]) == 0.0).then_some(())
    });
    fixture.expect("/debug", None, [403; 3]);
    fixture.expect("/public", None, [200; 3]);
    node.wait_for_readiness(200);
}

#[test]
fn a_new_pods_callers_wait_for_its_labels() {
    let fixture = Fixture::new();
    fixture.kube.delete(PODS, "foo/httpbin");
    fixture.deny("/admin");
    let _node = fixture.node();
    let mut caller = fixture.call(Via::Plaintext);
    request(&mut caller, "/admin", None);
    fixture.httpbin.visit(&fixture.web);
    fixture.httpbin.application.expect_no_connection();

    fixture.label("foo", "httpbin", "{app: httpbin}");
    assert_eq!(caller.message().status(), 403);
}

#[test]
fn a_new_pod_does_not_inherit_the_labels_that_a_lost_watch_has_for_its_name() {
    let fixture = Fixture::new();
    let rule = "{to: [{operation: {paths: [/admin]}}]}";
    let deny =
        format!("{{selector: {{matchLabels: {{tier: guarded}}}}, action: DENY, rules: [{rule}]}}");
    fixture.kube.apply(&authorization("deny", &deny));
    fixture.keep_the_pod_before();
    let node = fixture.launch().serve(&[]);
    fixture.kube.refuse(|_| Some(503));
    fixture.kube.end_watches();
    node.proxy.wait_for_log(&["pods", "503"]);
    fixture.label("foo", "httpbin", "{app: httpbin, tier: guarded}");
    let AppPod { workload, pod, .. } = &fixture.httpbin;
    node.session.add(workload, pod).unwrap();

    let mut caller = fixture.call(Via::Plaintext);
    request(&mut caller, "/admin", None);
    fixture.kube.relent();
    assert_eq!(caller.message().status(), 403);
}

#[test]
fn a_new_pods_callers_wait_for_its_issuers_keys() {
    let (fixture, signer) = (Fixture::new(), Signer::generate().unwrap());
    let gateway = &fixture.cluster.lan.gateway;
    let issuer = gateway.enter(|| Application::bind((gateway.ipv4(), 0)));
    let rule = format!(
        "{{issuer: shop, jwksUri: 'http://{}/keys'}}",
        issuer.address()
    );
    fixture.kube.apply(&resource(
        "RequestAuthentication",
        "jwt",
        &format!("{{jwtRules: [{rule}]}}"),
    ));
    fixture.allow(SIGNED_IN);
    let (node, token) = (fixture.launch().serve(&[]), token(&signer));
    node.session
        .add(&fixture.httpbin.workload, &fixture.httpbin.pod)
        .unwrap();

    let mut fetch = issuer.accept();
    let mut caller = fixture.call(Via::Plaintext);
    request(&mut caller, "/", Some(&token));
    fetch.head();
    thread::sleep(std::time::Duration::from_millis(100));
    fetch.send(format!("HTTP/1.0 200 OK\r\n\r\n{}", signer.jwks()));
    drop(fetch);
    fixture.httpbin.application.accept().serve();
    assert_eq!(caller.message().status(), 200);
}

#[test]
fn a_resource_cannot_make_the_node_fetch_from_its_own_ports() {
    let fixture = Fixture::new();
    let rules = "{jwtRules: [{issuer: shop, jwksUri: 'http://127.0.0.1:15000/config_dump'}]}";
    (fixture.kube).apply(&resource("RequestAuthentication", "jwt", rules));
    let node = fixture.node();
    (node.proxy).wait_for_log(&["cannot fetch JWT keys", "127.0.0.1 is a loopback address"]);
    fixture.wait_for_closed(&node, 1);

    let signer = Signer::generate().unwrap();
    let rules = format!(
        "{{jwtRules: [{{issuer: shop, jwks: '{}'}}]}}",
        signer.jwks()
    );
    fixture.expect("/", Some(&token(&signer)), [401; 3]);
    (fixture.kube).apply(&resource("RequestAuthentication", "jwt", &rules));
    fixture.wait_for_closed(&node, 0);
    fixture.expect("/", Some(&token(&signer)), [200; 3]);
}

#[test]
fn a_deleted_policys_stripped_copy_does_not_return_while_istiod_is_away() {
    let fixture = Fixture::new();
    fixture.allow(PUBLIC);
    let _node = fixture.node();
    let (mut caller, mut application) = fixture.open();
    fixture.cluster.istiod.stop();
    fixture.kube.delete(AUTHORIZATIONS, "foo/rules");
    fixture.becomes("/orders", None, Some(200));

    // Longer than an istiod that can be reached is given.
    thread::sleep(std::time::Duration::from_secs(17));
    caller.send_get("/orders");
    application.serve();
    assert_eq!(caller.message().status(), 200);
}

#[test]
fn a_deleted_policys_stripped_copy_returns_only_if_istiod_keeps_it() {
    let fixture = Fixture::new();
    fixture.allow("[{to: [{operation: {methods: [GET]}}]}]");
    fixture.deny("/admin");
    let _node = fixture.node();
    fixture.forbids("/debug", || {
        // One watch brings both, in order, so the refusal shows that the deletion is in.
        fixture.kube.delete(AUTHORIZATIONS, "foo/rules");
        fixture.deny("/debug");
    });
    let (mut caller, _application) = fixture.open();

    caller.expect_nothing();
    assert_eq!(fixture.call(Via::PodIp).get("/public").status(), 403);
}

#[test]
fn a_policy_that_cannot_be_enforced_closes_only_the_pods_that_it_selects() {
    let fixture = Fixture::new();
    let node = fixture.node();
    let flow = fixture.web.visit(&fixture.httpbin);
    let spec = "{action: DENY, rules: [{to: [{operation: {verbs: [GET]}}]}]}";
    fixture.kube.apply(&authorization("odd", spec));
    flow.expect_cut();
    fixture.wait_until_closed(&node);
    fixture.httpbin.visit(&fixture.web);
}

#[test]
fn an_unreadable_policy_that_is_only_reported_cuts_nothing() {
    let fixture = Fixture::new();
    let node = fixture.node();
    let (mut caller, mut application) = fixture.open();
    let rules = "rules: [{to: [{operation: {verbs: [GET]}}]}]";
    let audit = authorization("watched", &format!("{{action: AUDIT, {rules}}}"));
    let dry_run = authorization("trial", &format!("{{action: DENY, {rules}}}")).replace(
        "name: trial",
        "name: trial, annotations: {istio.io/dry-run: 'true'}",
    );
    for (name, policy) in [("foo/watched", audit), ("foo/trial", dry_run)] {
        fixture.kube.apply(&policy);
        node.proxy.wait_for_log(&["so it is not reported", name]);
        converse(&mut caller, &mut application);
        fixture.open();
    }
    fixture.deny("/admin");
    caller.expect_nothing();
    fixture.open();
    assert_eq!(fixture.call(Via::PodIp).get("/admin").status(), 403);
}

#[test]
fn a_pod_is_no_relay_for_packets_that_are_not_its_own() {
    let fixture = Fixture::new();
    // From the pod's own address, as an unprivileged sidecar dials, such a relay would get replies.
    let process = fixture.cluster.launch(101, &[("ENABLE_ORIG_SRC", "false")]);
    let node = process.serve(&[&fixture.web, &fixture.httpbin]);
    let (pod, outsider) = (&fixture.httpbin.pod, &fixture.outsider);
    let second: IpAddr = "192.0.2.77".parse().unwrap();
    pod.add_address(second).unwrap();
    let _caller = outsider.enter(|| Wire::connect((second, PORT)));
    fixture.httpbin.application.accept();

    outsider
        .sysctl("net.ipv4.conf.all.route_localnet", "1")
        .unwrap();
    outsider
        .run("ip", "route del local 127.0.0.0/8 table local")
        .unwrap();
    for ip in [[127, 0, 0, 2].into(), fixture.web.pod.ipv4()] {
        outsider
            .run("ip", &format!("route add {ip} via {}", pod.ipv4()))
            .unwrap();
        let destination = SocketAddr::from((ip, PORT));
        outsider
            .enter(|| Wire::connect(destination))
            .expect_nothing();
        node.proxy
            .wait_for_log(&[&destination.to_string(), "not an address of this pod"]);
    }
    fixture.httpbin.application.expect_no_connection();
    fixture.web.application.expect_no_connection();
}

#[test]
fn the_dashboard_names_only_metrics_and_labels_that_a_node_exports() {
    let fixture = Fixture::new();
    fixture.allow(PUBLIC);
    let node = fixture.node();
    fixture.expect("/public", None, [200; 3]);
    // A failure, since that metric has no series until there is one.
    let closed = (fixture.web.pod.ipv4(), PORT + 1);
    fixture.httpbin.call(closed).expect_nothing();
    // The same holds for DNS.
    let query =
        b"id\x01\0\0\x01\0\0\0\0\0\0\x03api\x03foo\x03svc\x07cluster\x05local\0\0\x01\0\x01";
    let asker = fixture.web.pod.enter(|| UdpSocket::bind("127.0.0.1:0"));
    asker.unwrap().send_to(query, "127.0.0.1:15053").unwrap();
    let exported = eventually("a failed connection and a query to be counted", || {
        let text = node.get(15020, "/metrics").body;
        (text.contains("connections_failed_total{") && text.contains("dns_requests_total{"))
            .then_some(text)
    });

    let dashboard = include_str!("../../../../../deploy/grafana/culvert.json");
    let dashboard: serde_json::Value = serde_json::from_str(dashboard).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let queries = Vec::from_iter(panels.filter_map(|it| it["targets"].as_array()).flatten());
    assert!(!queries.is_empty());
    for query in queries {
        let query = query["expr"].as_str().unwrap();
        let words = || query.split(|c: char| !c.is_ascii_lowercase() && c != '_');
        let is_metric = |word: &&str| word.starts_with("culvert_") || word.starts_with("istio_");
        let groups = query.split(" by (").skip(1);
        let labels = groups.flat_map(|rest| rest.split(')').next().unwrap().split(", "));
        assert!(words().any(|word| is_metric(&word)), "{query}");
        for metric in words().filter(is_metric) {
            let mut lines = exported.lines();
            let series = lines.find(|line| line.split(['{', ' ']).next() == Some(metric));
            let series = series.unwrap_or_else(|| panic!("no series of {metric}"));
            for label in labels.clone() {
                let has_it = ['{', ',']
                    .iter()
                    .any(|c| series.contains(&format!("{c}{label}=")));
                assert!(has_it, "{metric} has no label {label}");
            }
        }
    }
}

#[test]
fn a_pod_that_returns_under_its_name_waits_for_its_own_labels() {
    let fixture = Fixture::new();
    let rule = "{to: [{operation: {paths: [/admin]}}]}";
    let deny =
        format!("{{selector: {{matchLabels: {{tier: guarded}}}}, action: DENY, rules: [{rule}]}}");
    fixture.kube.apply(&authorization("deny", &deny));
    fixture.keep_the_pod_before();
    let node = fixture.node();
    fixture.wait_for_closed(&node, 1);
    let mut caller = fixture.call(Via::Plaintext);
    request(&mut caller, "/admin", None);
    fixture.httpbin.visit(&fixture.web);
    fixture.httpbin.application.expect_no_connection();

    fixture.label("foo", "httpbin", "{app: httpbin, tier: guarded}");
    assert_eq!(caller.message().status(), 403);
    fixture.wait_for_closed(&node, 0);
}

#[test]
fn a_request_authentication_leaves_alone_a_port_that_its_service_declares_tcp() {
    let (fixture, signer) = (Fixture::new(), Signer::generate().unwrap());
    let issuer = format!(
        "{{jwtRules: [{{issuer: shop, jwks: '{}'}}]}}",
        signer.jwks()
    );
    (fixture.kube).apply(&resource("RequestAuthentication", "jwt", &issuer));
    let declare = |name: &str| {
        let (service, port) = (
            "namespace: foo, name: api",
            format!("port: 80, name: {name}"),
        );
        let yaml =
            format!("{{kind: Service, metadata: {{{service}}}, spec: {{ports: [{{{port}}}]}}}}");
        fixture.kube.apply(&yaml);
    };
    declare("tcp-db");
    let _node = fixture.node();
    let forged = token(&Signer::generate().unwrap());
    fixture.expect("/", Some(&forged), [200; 3]);

    declare("http");
    fixture.becomes("/", Some(&forged), Some(401));
}

#[test]
fn a_namespace_with_too_much_policy_closes_only_its_own_pods_until_it_has_less() {
    let fixture = Fixture::new();
    let node = fixture.node();
    let rules = json!([{"to": [{"operation": {"paths": [format!("/{}", "a".repeat(1 << 20))]}}]}]);
    let names = Vec::from_iter((0..33).map(|index| format!("large-{index}")));
    for name in &names {
        fixture.kube.apply_json(json!({
            "kind": "AuthorizationPolicy",
            "metadata": {"namespace": "shop", "name": name},
            "spec": {"selector": {"matchLabels": {"app": "none"}}, "rules": rules},
        }));
    }
    node.proxy.wait_for_log(&["shop", "too large to hold"]);
    fixture.wait_for_closed(&node, 1);
    fixture.httpbin.expect_refusal_by(&fixture.web);
    fixture.deny("/admin");
    fixture.becomes("/admin", None, Some(403));
    assert_eq!(node.metric("culvert_kube_watch_current", &[]), 1.0);

    for name in &names[1..] {
        fixture.kube.delete(AUTHORIZATIONS, &format!("shop/{name}"));
    }
    fixture.wait_for_closed(&node, 0);
    fixture.httpbin.visit(&fixture.web);
}

#[test]
fn the_mesh_config_gives_the_root_namespace_the_path_normalization_and_the_aliases() {
    let fixture = Fixture::new();
    let configure = |mesh: &str| {
        let metadata = json!({"namespace": "istio-system", "name": "istio"});
        let object = json!({"kind": "ConfigMap", "metadata": metadata, "data": {"mesh": mesh}});
        fixture.kube.apply_json(object);
    };
    let deny = |namespace: &str, rules: &str| {
        let (metadata, spec) = (
            format!("namespace: {namespace}, name: deny"),
            format!("action: DENY, rules: {rules}"),
        );
        (fixture.kube).apply(&format!(
            "{{kind: AuthorizationPolicy, metadata: {{{metadata}}}, spec: {{{spec}}}}}"
        ));
    };
    configure("rootNamespace: mesh-root");
    deny("istio-system", "[{}]");
    deny(
        "mesh-root",
        "[{to: [{operation: {paths: [/admin]}}]}, \
          {to: [{operation: {paths: [/old]}}], from: [{source: {principals: [old.test/ns/shop/sa/web]}}]}]",
    );
    let process = (fixture.kube).launch(&fixture.cluster, 101, &[("CULVERT_STRICTNESS", "istio")]);
    let _node = process.serve(&[&fixture.web, &fixture.httpbin]);
    fixture.expect("/admin", None, [403; 3]);
    fixture.expect("//admin", None, [200; 3]);
    fixture.expect("/old", None, [200; 3]);

    configure(
        "rootNamespace: mesh-root\npathNormalization: {normalization: MERGE_SLASHES}\n\
         trustDomainAliases: [old.test]",
    );
    fixture.becomes("//admin", None, Some(403));
    fixture.expect("/old", None, [403, 403, 200]);
}
