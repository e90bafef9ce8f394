//! The connections at a waypoint's two sides: shared ones, opaque ones, and those open at its end.

use culvert_testkit::api::workload::{AppProtocol, WorkloadStatus};

use super::{Fixture, Served, replica, route, spawn};
use crate::harness::cluster::VIP;
use crate::harness::wire::{End, converse, exchange_bulk, fill};
use crate::harness::{CLIENT, under_load};

#[test]
fn a_pooled_connection_carries_each_callers_own_identity() {
    let fixture = Fixture::new();
    let mut caller = fixture.call();
    caller.send(
        "GET / HTTP/1.1\r\nHost: app\r\nX-Forwarded-Client-Cert: URI=spiffe://forged\r\n\r\n",
    );
    let mut server = fixture.httpbin.application.accept();
    let first = server.serve();
    caller.message();
    let named = first.header("x-forwarded-client-cert").unwrap();
    assert!(
        named.ends_with(&format!("URI=spiffe://{CLIENT}")),
        "{named}"
    );
    let source = server.stream().peer_addr().unwrap().ip().to_canonical();
    assert_eq!(source, fixture.waypoint_ip());

    caller.send_get("/again");
    assert_eq!(server.serve().start_line(), "GET /again HTTP/1.1");
    fixture.httpbin.application.expect_no_connection();
}

#[test]
fn what_an_endpoint_sends_unasked_reaches_no_caller() {
    let fixture = Fixture::new();
    let mut caller = fixture.call();
    caller.send_get("/first");
    let mut server = fixture.httpbin.application.accept();
    server.message();
    server.send("HTTP/1.1 204 -\r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nextra");
    assert_eq!(caller.message().status(), 204);
    caller.send_get("/second");
    fixture.httpbin.application.accept().serve();
    assert_eq!(caller.message().body, "GET /second HTTP/1.1");
}

#[test]
fn a_cut_message_is_never_passed_on_as_whole() {
    let fixture = Fixture::new();
    let mut caller = fixture.call();
    caller.send_get("/");
    let mut server = fixture.httpbin.application.accept();
    server.message();
    server.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\npart\r\n");
    caller.head();
    caller.chunk();
    drop(server);
    caller.expect_end(End::Reset);

    let mut caller = fixture.call();
    caller.send("POST / HTTP/1.1\r\nHost: app\r\nTransfer-Encoding: chunked\r\n\r\n4\r\npart\r\n");
    let mut server = fixture.httpbin.application.accept();
    server.head();
    server.chunk();
    drop(caller);
    server.expect_end(End::Reset);
}

#[test]
fn a_request_that_an_endpoint_may_have_seen_is_sent_again_only_if_it_is_idempotent() {
    let fixture = Fixture::new();
    let (mut caller, application) = (fixture.call(), &fixture.httpbin.application);
    caller.send_get("/");
    let mut server = application.accept();
    server.serve();
    caller.message();

    caller.send_get("/again");
    server.message();
    drop(server);
    let mut server = application.accept();
    server.serve();
    assert_eq!(caller.message().status(), 200);

    caller.send("POST / HTTP/1.1\r\nHost: app\r\nContent-Length: 0\r\n\r\n");
    server.message();
    drop(server);
    assert_eq!(caller.message().status(), 503);
    application.expect_no_connection();
}

#[test]
fn other_protocols_pass_byte_for_byte_whoever_speaks_first() {
    for protocol in [AppProtocol::Tcp, AppProtocol::Unknown] {
        let fixture = Fixture::with(protocol, |_| {});
        let mut caller = fixture.call();
        let mut server = fixture.httpbin.application.accept();
        server.send("220 ready\r\n");
        caller.expect("220 ready\r\n");
        exchange_bulk(&mut caller, &mut server, 1 << 20);
        caller.finish();
        server.expect_end(End::Fin);
        server.reset();
        caller.expect_end(End::Reset);
    }
}

#[test]
fn an_upgraded_connection_carries_bytes_both_ways() {
    let fixture = Fixture::new();
    let mut caller = fixture.call();
    caller.send("GET / HTTP/1.1\r\nHost: app\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
    let mut server = fixture.httpbin.application.accept();
    assert_eq!(server.head().header("upgrade"), Some("websocket"));
    server.send("HTTP/1.1 101 -\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
    assert_eq!(caller.head().status(), 101);
    converse(&mut caller, &mut server);
    exchange_bulk(&mut caller, &mut server, 1 << 20);
}

#[test]
fn replacing_the_waypoint_fails_no_request() {
    let mut fixture = Fixture::new();
    Served::by(&fixture.httpbin, 200);
    let mut held = fixture.call();
    assert_eq!(held.get("/").header("connection"), None);
    let (web, istiod, old) = (&fixture.web, &fixture.cluster.istiod, &mut fixture.waypoint);
    let next = fixture.cluster.lan.join(10).unwrap();
    let mut successor = None;
    under_load(
        || assert_eq!(web.call(VIP).get("/").status(), 200),
        |progress| {
            let mut unready = replica(&next);
            unready.set_status(WorkloadStatus::Unhealthy);
            istiod.push([unready.into()]);
            let started = successor.insert(spawn(&fixture.cluster, &fixture.kube, &next));
            started.wait_for_log(&[r#""message":"ready""#]);
            istiod.push([replica(&next).into()]);
            progress();
            istiod.remove(&replica(&fixture.own).uid);
            istiod.settle(3);
            progress();
            old.terminate();
            // A caller learns of the end from a response, which no request can cross.
            while held.get("/").header("connection") != Some("close") {}
            held.finish();
            assert!(old.wait_for_exit().success());
        },
    );
}

/// istiod calls such a port's protocol unknown.
#[test]
fn a_database_may_speak_first_beside_routes() {
    let fixture = Fixture::with(AppProtocol::Unknown, |kube| {
        kube.apply("{kind: Service, metadata: {namespace: foo, name: api}, spec: {ports: [{name: mysql, port: 80}]}}");
        kube.apply(&route("HTTPRoute", "[{}]"));
    });
    let mut caller = fixture.call();
    fixture.httpbin.application.accept().send("greeting");
    caller.expect("greeting");
}

#[test]
fn a_reset_is_passed_on_behind_an_upload_that_nobody_reads() {
    let fixture = Fixture::new();
    let mut caller = fixture.call();
    caller.send("POST / HTTP/1.1\r\nHost: app\r\nContent-Length: 999999999\r\n\r\n");
    let _server = fixture.httpbin.application.accept();
    fill(&[&caller]);
    caller.reset();
    fixture.wait_for_metric("istio_requests_total", &[r#"response_flags="DC""#], 1.0);
}
