//! Which endpoint gets each request.

use culvert_testkit::api::workload::AppProtocol;

use super::{Fixture, Served};
use crate::harness::eventually;
use crate::harness::frames::{Event, Frames, PREFACE};

#[test]
fn the_calls_of_one_http2_connection_reach_every_endpoint() {
    let fixture = Fixture::with(AppProtocol::Http11, |_| {});
    fixture.scale_up();
    let served = [&fixture.httpbin, &fixture.spare].map(|pod| Served::by(pod, 200));
    let (mut caller, mut streams) = (Frames::client(fixture.call()), (1..).step_by(2));
    eventually("both endpoints to be used", || {
        caller.request(streams.next().unwrap(), "GET", "/", &[], true);
        assert_eq!(caller.next().field(":status"), Some("200"));
        while !matches!(caller.next(), Event::Data { end: true, .. }) {}
        served.iter().all(|it| it.count() > 0).then_some(())
    });
}

#[test]
fn an_endpoint_that_refuses_connections_fails_no_request_while_another_is_left() {
    let fixture = Fixture::new();
    fixture.scale_up();
    Served::by(&fixture.httpbin, 200);
    let mut caller = fixture.call();
    drop(fixture.spare.application);
    for _ in 0..30 {
        caller.send("POST / HTTP/1.1\r\nHost: app\r\nContent-Length: 4\r\n\r\nbody");
        assert_eq!(caller.message().body, "httpbin");
    }

    fixture.cluster.istiod.remove(&fixture.httpbin.workload.uid);
    eventually("503", || (caller.get("/").status() == 503).then_some(()));
    fixture.cluster.istiod.remove(&fixture.spare.workload.uid);
    eventually("no endpoint", || {
        (caller.get("/").body == "no healthy upstream").then_some(())
    });
}

#[test]
fn an_endpoint_that_keeps_failing_is_ejected() {
    let fixture = Fixture::with(AppProtocol::Http11, |kube| {
        kube.apply(
            "{apiVersion: networking.istio.io/v1, kind: DestinationRule, metadata: {namespace: foo, name: api},
              spec: {host: api, trafficPolicy: {outlierDetection:
                {consecutive5xxErrors: 3, baseEjectionTime: 5m, maxEjectionPercent: 50}}}}",
        );
    });
    fixture.scale_up();
    Served::by(&fixture.httpbin, 200);
    let (failing, mut caller) = (Served::by(&fixture.spare, 500), fixture.call());
    eventually("three errors", || {
        caller.get("/");
        (failing.count() == 3).then_some(())
    });
    assert!((0..40).all(|_| fixture.call().get("/").status() == 200));
    fixture.waypoint.wait_for_log(&["ejected", "foo/spare"]);
}

#[test]
fn only_an_endpoints_own_failures_eject_it_and_those_of_grpc_count() {
    let fixture = Fixture::with(AppProtocol::Grpc, |kube| {
        kube.apply(
            "{apiVersion: networking.istio.io/v1, kind: DestinationRule, metadata: {namespace: foo, name: api},
              spec: {host: api, trafficPolicy: {outlierDetection: {consecutive5xxErrors: 1, maxEjectionPercent: 100}}}}",
        );
    });
    let mut caller = fixture.call();
    caller.send("GET / HTTP/1.1\r\nHost: a:1:2\r\n\r\n");
    let mut server = Frames::server(fixture.httpbin.application.accept());
    server.wire.expect(PREFACE);
    assert_eq!(caller.message().status(), 400);
    caller.send_get("/?q=<");
    assert_eq!(server.next().field(":path"), Some("/?q=%3C"));
    server.headers(1, &[(":status", "200"), ("grpc-status", "14")], true);
    assert_eq!(caller.message().status(), 200);
    assert_eq!(caller.get("/").body, "no healthy upstream");
}
