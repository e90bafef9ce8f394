//! The policies that a waypoint enforces.

use std::net::IpAddr;

use culvert_policy::Signer;
use culvert_testkit::api::workload::AppProtocol;
use culvert_testkit::istiod::resources::{behind, service, waypoint};
use culvert_testkit::kube::AUTHORIZATIONS;
use serde_json::json;

use super::{API, Fixture, Served, bound, for_api, front};
use crate::harness::cluster::{PORT, VIP, api};
use crate::harness::wire::End;
use crate::harness::{CLIENT, authorization, eventually, resource};

#[test]
fn the_policies_of_the_service_the_gateway_and_the_class_form_one_set() {
    let fixture = Fixture::new();
    let served = Served::by(&fixture.httpbin, 200);
    let paths = |path| format!("rules: [to: [operation: {{paths: [{path}]}}]]");
    let gateway = "{group: gateway.networking.k8s.io, kind: Gateway, name: waypoint}";
    let class = "{group: gateway.networking.k8s.io, kind: GatewayClass, name: istio-waypoint}";
    let aimed = |target, spec| format!("{{targetRefs: [{target}], {spec}}}");
    for policy in [
        for_api(
            "web",
            &format!("rules: [from: [source: {{principals: [{CLIENT}]}}]]"),
        ),
        authorization("public", &aimed(gateway, paths("/public"))),
        authorization(
            "admin",
            &aimed(class, format!("action: DENY, {}", paths("/admin"))),
        )
        .replace("namespace: foo", "namespace: istio-system"),
    ] {
        fixture.kube.apply(&policy);
    }
    fixture.becomes(&fixture.web, "/admin", 403);
    fixture.becomes(&fixture.stranger, "/private", 403);
    fixture.becomes(&fixture.stranger, "/public", 200);
    fixture.becomes(&fixture.web, "/private", 200);

    let (before, mut caller) = (served.count(), fixture.call());
    for path in ["/admin", "//admin", "/x/../admin", "/%61dmin", "/admin;x"] {
        assert_eq!(caller.get(path).status(), 403, "{path}");
    }
    assert_eq!(served.count(), before);
}

#[test]
fn a_new_policy_cuts_the_request_that_it_forbids() {
    let fixture = Fixture::new();
    let mut caller = fixture.call();
    caller.send_get("/stream");
    let mut server = fixture.httpbin.application.accept();
    server.message();
    server.send("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n");
    caller.head();
    (fixture.kube).apply(&for_api(
        "deny",
        "action: DENY, rules: [to: [operation: {paths: [/stream]}]]",
    ));
    caller.expect_end(End::Reset);
    server.expect_nothing();
}

#[test]
fn tokens_are_checked_for_the_service() {
    let signer = Signer::generate().unwrap();
    let rule = json!({"issuer": "shop", "jwks": signer.jwks()});
    let fixture = Fixture::with(AppProtocol::Http11, |kube| {
        let spec = format!("{{targetRefs: [{API}], jwtRules: [{rule}]}}");
        kube.apply(&resource("RequestAuthentication", "shop", &spec));
        kube.apply(&for_api(
            "ann",
            "rules: [from: [source: {requestPrincipals: [shop/ann]}]]",
        ));
    });
    Served::by(&fixture.httpbin, 200);
    let token = |signer: &Signer, name| signer.sign(&json!({"iss": "shop", "sub": name})).unwrap();
    let forged = token(&Signer::generate().unwrap(), "ann");
    // The pod's node enforces the same on a caller that goes round the waypoint.
    for address in [VIP.into(), fixture.httpbin.address()] {
        let mut caller = fixture.web.call(address);
        assert_eq!(caller.get("/").status(), 403);
        for (token, status) in [
            (token(&signer, "ann"), 200),
            (token(&signer, "bob"), 403),
            (forged.clone(), 401),
        ] {
            caller.send(format!(
                "GET / HTTP/1.1\r\nHost: app\r\nAuthorization: Bearer {token}\r\n\r\n"
            ));
            assert_eq!(caller.message().status(), status, "{address}");
        }
    }
}

#[test]
fn a_custom_policy_asks_its_provider() {
    let fixture = Fixture::with(AppProtocol::Http11, |kube| {
        let mesh = "extensionProviders: [{name: gate, envoyExtAuthzHttp: {service: canary.foo.svc.cluster.local, port: 80}}]";
        let metadata = json!({"namespace": "istio-system", "name": "istio"});
        kube.apply_json(json!({"kind": "ConfigMap", "metadata": metadata, "data": {"mesh": mesh}}));
        let spec =
            "action: CUSTOM, provider: {name: gate}, rules: [to: [operation: {paths: [/private]}]]";
        kube.apply(&for_api("external", spec));
    });
    let served = Served::by(&fixture.httpbin, 200);
    let mut caller = fixture.call();
    assert_eq!(caller.get("/public").status(), 200);
    caller.send_get("/private");
    let mut check = fixture.canary.application.accept();
    assert_eq!(check.serve().start_line(), "GET /private HTTP/1.1");
    assert_eq!(caller.message().body, "httpbin");
    caller.send_get("/private");
    check.head();
    check.send("HTTP/1.1 401 No\r\nContent-Length: 0\r\n\r\n");
    assert_eq!((caller.message().status(), served.count()), (401, 2));
}

#[test]
fn a_tcp_port_gets_one_verdict_which_a_later_policy_can_take_back() {
    let only = |principal| {
        for_api(
            "only",
            &format!("rules: [from: [source: {{principals: [{principal}]}}]]"),
        )
    };
    let fixture = Fixture::with(AppProtocol::Tcp, |kube| kube.apply(&only(CLIENT)));
    fixture.stranger.call(VIP).expect_nothing();
    fixture.httpbin.application.expect_no_connection();
    let flow = fixture.web.reach(VIP, &fixture.httpbin);
    fixture.kube.apply(&only("nobody"));
    flow.expect_cut();
}

#[test]
fn a_request_cannot_hide_behind_other_bytes() {
    let deny = for_api(
        "deny",
        "action: DENY, rules: [to: [operation: {paths: [/admin]}]]",
    );
    let fixture = Fixture::with(AppProtocol::Unknown, |kube| kube.apply(&deny));
    let served = Served::by(&fixture.httpbin, 200);
    for start in ["\r\n", "\0\r\n", " "] {
        let mut caller = fixture.call();
        caller.offer(format!(
            "{start}GET /admin HTTP/1.1\r\nHost: app\r\nConnection: close\r\n\r\n"
        ));
        assert!(!caller.rest().0.contains("httpbin"), "{start:?}");
    }
    assert_eq!(served.count(), 0);
}

#[test]
fn it_serves_nothing_of_a_namespace_that_it_cannot_read() {
    let fixture = Fixture::new();
    Served::by(&fixture.httpbin, 200);
    Served::by(&fixture.stranger, 200);
    (fixture.kube).refuse(|it| it.path.contains("/sandbox/").then_some(403));
    let vip = IpAddr::from([198, 51, 100, 3]);
    let mut other = service("sandbox", "other", vip, 80, PORT);
    other.waypoint = Some(waypoint(&front()));
    let endpoint = behind(&other, fixture.stranger.workload.clone());
    fixture.cluster.istiod.push([other.into(), endpoint.into()]);
    fixture.wait_for_metric("culvert_waypoint_unread_namespaces", &[], 1.0);
    let call = || {
        let mut caller = fixture.web.call((vip, 80));
        caller.offer("GET / HTTP/1.1\r\nHost: app\r\nConnection: close\r\n\r\n");
        caller.rest().0
    };
    assert_eq!(call(), "");
    assert_eq!(fixture.call().get("/").status(), 200);
    let lists = fixture.kube.requests(AUTHORIZATIONS);
    assert!(lists.iter().all(|it| !it.path.contains("/shop/")));

    fixture.kube.relent();
    eventually("the namespace to be served", || {
        call().ends_with("default").then_some(())
    });
}

#[test]
fn a_service_entry_keeps_its_policies_under_a_host_like_a_services() {
    let fixture = Fixture::with(AppProtocol::Http11, |kube| {
        kube.apply("{kind: ServiceEntry, metadata: {namespace: foo, name: api}, spec: {hosts: [api.foo.svc.cluster.local]}}");
        let target = "{group: networking.istio.io, kind: ServiceEntry, name: api}";
        kube.apply(&authorization(
            "nobody",
            &format!("{{targetRefs: [{target}]}}"),
        ));
    });
    assert_eq!(fixture.call().get("/").status(), 403);
}

#[test]
fn an_open_request_follows_policy_after_its_service_has_left_and_come_back() {
    let fixture = Fixture::new();
    let (mut busy, mut idle) = (fixture.call(), fixture.call());
    busy.send_get("/stream");
    let mut server = fixture.httpbin.application.accept();
    server.message();
    Served::by(&fixture.httpbin, 200);
    idle.get("/");
    fixture.cluster.istiod.push([api().into()]);
    eventually("a drain", || idle.get("/").header("connection").map(drop));
    fixture
        .cluster
        .istiod
        .push([bound(AppProtocol::Unknown).into()]);
    (fixture.kube).apply(&for_api(
        "deny",
        "action: DENY, rules: [to: [operation: {paths: [/stream]}]]",
    ));
    busy.expect_end(End::Reset);
    fixture.waypoint.wait_for_log(&["foo/deny"]);
}
