//! What routes do to requests on the wire. The order of their matches is tested in `culvert-routes`.

use culvert_testkit::api::workload::AppProtocol;
use culvert_testkit::kube::HTTP_ROUTES;

use super::{Fixture, Served, route};
use crate::harness::eventually;
use crate::harness::frames::{Event, Frames, PREFACE};

#[test]
fn each_request_of_a_connection_takes_its_own_route_and_is_counted_there() {
    let fixture = Fixture::routed(
        "[{matches: [path: {value: /old}], backendRefs: [{name: api, port: 80}]},
          {matches: [path: {value: /new}], backendRefs: [{name: canary, port: 80}]},
          {matches: [path: {value: /gone}], backendRefs: [{name: absent, port: 80}]}]",
    );
    Served::by(&fixture.httpbin, 200);
    Served::by(&fixture.canary, 200);
    let mut caller = fixture.call();
    for (path, status, body) in [
        ("/old/a", 200, "httpbin"),
        ("/new", 200, "canary"),
        ("/newer", 404, "no route matches"),
        ("/gone", 500, "the route has no valid backend"),
        ("/old/../new", 200, "canary"),
    ] {
        let response = caller.get(path);
        assert_eq!((response.status(), &*response.body), (status, body));
    }
    for (labels, count) in [
        (
            [
                r#"destination_service_name="canary""#,
                r#"destination_workload="canary""#,
            ],
            2.0,
        ),
        (
            [
                r#"destination_service_name="api""#,
                r#"destination_workload="httpbin""#,
            ],
            1.0,
        ),
        ([r#"response_code="404""#, r#"response_flags="NR""#], 1.0),
        ([r#"response_code="500""#, r#"response_flags="NC""#], 1.0),
        ([r#"reporter="waypoint""#, r#"source_workload="web""#], 5.0),
    ] {
        fixture.wait_for_metric("istio_requests_total", &labels, count);
    }

    fixture.kube.delete(HTTP_ROUTES, "foo/api");
    eventually("the open connection to lose its routes", || {
        (caller.get("/new").body == "httpbin").then_some(())
    });
}

#[test]
fn weights_split_the_requests_of_one_connection() {
    let fixture = Fixture::routed(
        "[backendRefs: [{name: api, port: 80, weight: 90}, {name: canary, port: 80, weight: 10},
                        {name: absent, port: 80, weight: 0}]]",
    );
    let [_, canary] = [&fixture.httpbin, &fixture.canary].map(|pod| Served::by(pod, 200));
    let mut caller = fixture.call();
    assert!((0..600).all(|_| caller.get("/").status() == 200));
    // Six standard deviations either side of 60.
    assert!((16..=104).contains(&canary.count()), "{}", canary.count());
}

#[test]
fn filters_edit_both_messages_and_a_mirror_gets_the_body() {
    let fixture = Fixture::routed(
        "[{matches: [path: {value: /v1}], backendRefs: [{name: api, port: 80}], filters: [
            {type: URLRewrite, urlRewrite: {hostname: inner, path: {type: ReplacePrefixMatch, replacePrefixMatch: /v2}}},
            {type: RequestHeaderModifier, requestHeaderModifier: {set: [{name: a, value: new}], remove: [b]}},
            {type: ResponseHeaderModifier, responseHeaderModifier: {add: [{name: c, value: added}]}},
            {type: RequestMirror, requestMirror: {backendRef: {name: canary, port: 80}}}]},
          {filters: [{type: RequestRedirect, requestRedirect: {scheme: https, statusCode: 308}}]}]",
    );
    let mut caller = fixture.call();
    caller.send(
        "POST /v1/x?y HTTP/1.1\r\nHost: app\r\nA: old\r\nB: b\r\nContent-Length: 4\r\n\r\nbody",
    );
    let request = fixture.httpbin.application.accept().serve();
    assert_eq!(request.start_line(), "POST /v2/x?y HTTP/1.1");
    assert_eq!(
        ["host", "a", "b"].map(|it| request.header(it)),
        [Some("inner"), Some("new"), None]
    );
    // The mirror has not answered.
    assert_eq!(caller.message().header("c"), Some("added"));
    let copy = fixture.canary.application.accept().message();
    assert_eq!(
        (copy.start_line(), &*copy.body),
        (request.start_line(), "body")
    );

    let redirect = caller.get("/other?q");
    assert_eq!(
        (redirect.status(), redirect.header("location")),
        (308, Some("https://app/other?q"))
    );
}

#[test]
fn a_timeout_answers_504_and_the_late_response_reaches_nobody() {
    let fixture = Fixture::routed(
        "[{matches: [path: {value: /slow}], backendRefs: [{name: api, port: 80}], timeouts: {request: 1s}},
          {backendRefs: [{name: api, port: 80}]}]",
    );
    let mut caller = fixture.call();
    caller.send_get("/warm");
    let mut slow = fixture.httpbin.application.accept();
    slow.serve();
    caller.message();

    assert_eq!(caller.get("/slow").status(), 504);
    slow.message();
    slow.offer("HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\nlate");
    caller.send_get("/next");
    fixture.httpbin.application.accept().serve();
    assert_eq!(caller.message().body, "GET /next HTTP/1.1");
    fixture.wait_for_metric("istio_requests_total", &[r#"response_flags="UT""#], 1.0);
}

#[test]
fn a_retry_sends_the_body_again_until_its_attempts_are_spent() {
    let fixture = Fixture::routed(
        "[{backendRefs: [{name: api, port: 80}], retry: {attempts: 2, codes: [503]}}]",
    );
    let mut caller = fixture.call();
    for statuses in [&[503, 200][..], &[503, 503, 503], &[500]] {
        caller.send("POST / HTTP/1.1\r\nHost: app\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nbody\r\n0\r\n\r\n");
        for status in statuses {
            let mut server = fixture.httpbin.application.accept();
            assert_eq!(server.message().body, "body");
            server.send(format!(
                "HTTP/1.1 {status} -\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
            ));
        }
        assert_eq!(Some(&caller.message().status()), statuses.last());
    }
    fixture.httpbin.application.expect_no_connection();
}

#[test]
fn a_grpc_route_goes_by_method_and_trailers_pass() {
    let rules = "[{matches: [method: {service: shop.Cart, method: Add}], backendRefs: [{name: canary, port: 80}]}]";
    let fixture = Fixture::with(AppProtocol::Grpc, |kube| {
        kube.apply(&route("GRPCRoute", rules))
    });
    let grpc = [("content-type", "application/grpc"), ("te", "trailers")];
    let mut caller = Frames::client(fixture.call());
    caller.request(1, "POST", "/shop.Cart/Add", &grpc, true);
    let mut server = Frames::server(fixture.canary.application.accept());
    server.wire.expect(PREFACE);
    assert_eq!(server.next().field("te"), Some("trailers"));
    server.headers(1, &[(":status", "200"), grpc[0]], false);
    server.data(1, "reply", false);
    server.headers(1, &[("grpc-status", "5")], true);
    assert_eq!(caller.next().field(":status"), Some("200"));
    assert_eq!(caller.next(), Event::data(1, "reply", false));
    assert_eq!(caller.next().field("grpc-status"), Some("5"));

    caller.request(3, "POST", "/shop.Cart/Remove", &grpc, true);
    assert_eq!(caller.next().field("grpc-status"), Some("12"));
    let labels = [r#"request_protocol="grpc""#, r#"grpc_response_status="5""#];
    fixture.wait_for_metric("istio_requests_total", &labels, 1.0);
}
