//! A Service's policies at its pods' node, for callers that skip the waypoint.

use culvert_testkit::api::workload::AppProtocol;
use culvert_testkit::istiod::resources::{behind, waypoint};
use culvert_testkit::kube::AUTHORIZATIONS;

use super::{Fixture, Served, bound, for_api, front};
use crate::harness::cluster::api;
use crate::harness::wire::Wire;
use crate::harness::{CLIENT, authorization, eventually};

const DENY: &str = "action: DENY, rules: [to: [operation: {paths: [/admin], ports: ['80']}]]";

#[test]
fn they_hold_by_pod_address_in_plaintext_and_with_no_waypoint() {
    let fixture = Fixture::with(AppProtocol::Http11, |kube| {
        kube.apply(&for_api("admin", DENY))
    });
    Served::by(&fixture.httpbin, 200);
    Served::by(&fixture.canary, 200);
    let (outsider, pod) = (
        fixture.cluster.lan.join(20).unwrap(),
        fixture.httpbin.address(),
    );
    let expect = |statuses: [u16; 2]| {
        for mut caller in [
            fixture.call(),
            fixture.web.call(pod),
            outsider.enter(|| Wire::connect(pod)),
        ] {
            assert_eq!(["/", "/admin"].map(|it| caller.get(it).status()), statuses);
        }
    };
    expect([200, 403]);
    let mut other = fixture.web.call(fixture.canary.address());
    assert_eq!(other.get("/admin").status(), 200);

    fixture.cluster.istiod.push([api().into()]);
    fixture.cluster.istiod.settle(2);
    expect([200, 403]);
    fixture.kube.delete(AUTHORIZATIONS, "foo/admin");
    fixture.becomes(&fixture.web, "/admin", 200);
}

#[test]
fn the_waypoint_is_not_judged_again_and_no_header_stands_in_for_it() {
    let only = for_api(
        "web",
        &format!("rules: [from: [source: {{principals: [{CLIENT}]}}]]"),
    );
    let fixture = Fixture::with(AppProtocol::Http11, |kube| kube.apply(&only));
    let served = Served::by(&fixture.httpbin, 200);
    assert_eq!(fixture.call().get("/").status(), 200);
    let mut caller = fixture.stranger.call(fixture.httpbin.address());
    caller.offer(format!(
        "GET / HTTP/1.1\r\nHost: app\r\nX-Forwarded-Client-Cert: URI=spiffe://{CLIENT}\r\n\r\n"
    ));
    caller.expect_nothing();
    assert_eq!(served.count(), 1);
    fixture
        .node
        .proxy
        .wait_for_log(&["policy rejection", "sandbox"]);
}

#[test]
fn a_pod_that_joins_the_service_comes_under_them() {
    let fixture = Fixture::with(AppProtocol::Http11, |kube| {
        kube.apply(&for_api("admin", DENY))
    });
    Served::by(&fixture.spare, 200);
    let answer = || {
        let mut caller = fixture.web.call(fixture.spare.address());
        caller.offer("GET /admin HTTP/1.1\r\nHost: app\r\nConnection: close\r\n\r\n");
        caller.has_more().then(|| caller.message().status())
    };
    assert_eq!(answer(), Some(200));
    fixture.scale_up();
    eventually("403", || answer().filter(|&status| status == 403));
}

#[test]
fn they_hold_for_a_caller_that_dials_the_pod_through_the_same_waypoint() {
    let fixture = Fixture::with(AppProtocol::Http11, |kube| {
        kube.apply(&for_api("admin", DENY))
    });
    Served::by(&fixture.httpbin, 200);
    let mut workload = behind(&api(), fixture.httpbin.workload.clone());
    workload.waypoint = Some(waypoint(&front()));
    fixture.cluster.istiod.push([workload.into()]);
    let mut caller = eventually("the waypoint to serve the pod", || {
        let mut caller = fixture.web.call(fixture.httpbin.address());
        assert_eq!(caller.get("/").status(), 200);
        let counted = fixture
            .own
            .enter(|| fixture.waypoint.metric("istio_requests_total", &[]));
        (counted > 0.0).then_some(caller)
    });
    assert_eq!(caller.get("/admin").status(), 403);
}

#[test]
fn a_gateways_policies_follow_its_name_and_spare_a_headless_service() {
    let fixture = Fixture::with(AppProtocol::Http11, |kube| {
        kube.apply(
            "{kind: Service, metadata: {namespace: foo, name: waypoint,
              labels: {gateway.networking.k8s.io/gateway-name: front}}}",
        );
        let target = "{group: gateway.networking.k8s.io, kind: Gateway, name: front}";
        kube.apply(&authorization(
            "admin",
            &format!("{{targetRefs: [{target}], {DENY}}}"),
        ));
    });
    Served::by(&fixture.httpbin, 200);
    let status = || {
        fixture
            .web
            .call(fixture.httpbin.address())
            .get("/admin")
            .status()
    };
    assert_eq!(status(), 403);
    let mut headless = bound(AppProtocol::Http11);
    headless.addresses.clear();
    fixture.cluster.istiod.push([headless.into()]);
    eventually("200", || (status() == 200).then_some(()));
}

#[test]
fn a_setting_leaves_them_to_the_waypoint() {
    let fixture = Fixture::with(AppProtocol::Http11, |kube| {
        kube.apply(&for_api("admin", DENY))
    });
    let Fixture { cluster, kube, .. } = &fixture;
    let pod = cluster.member("foo", "other", 6);
    kube.label(102, "foo", "other", "{}");
    cluster.istiod.push([pod.behind_api()]);
    Served::by(&pod, 200);
    let _node = kube
        .launch(cluster, 102, &[("CULVERT_ALLOW_WAYPOINT_BYPASS", "true")])
        .serve(&[&pod]);
    assert_eq!(fixture.web.call(pod.address()).get("/admin").status(), 200);
    assert_eq!(fixture.call().get("/admin").status(), 403);
}
