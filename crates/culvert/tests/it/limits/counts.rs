//! Connections, tunnels, handshakes and descriptors.

use std::time::Instant;

use rustix::process::Resource;

use super::{Fixture, expect_served};
use crate::harness::eventually;
use crate::harness::pair::{Pair, Server, call};
use crate::harness::wire::{End, Wire, converse};

#[test]
fn a_caller_gets_503_past_its_share_of_connections() {
    let mut fixture = Fixture::start("", &[("CULVERT_MAX_CONNECTIONS", "66")]);
    let (tunnel, authority) = (fixture.tunnel().unwrap(), fixture.server.authority());
    // Seven eighths of the 64 that the neighbour leaves, less the tunnel.
    let mut streams = Vec::from_iter((0..55).map(|_| tunnel.connect(authority, b"").unwrap()));
    assert_eq!(tunnel.connect(authority, b"").err(), Some(Some(503)));
    fixture.server.call_in_plaintext().expect_nothing();

    let proxy = &fixture.server.proxy;
    proxy.wait_for_log(&["this caller has 56 connections", "CULVERT_MAX_CONNECTIONS"]);
    proxy.wait_for_hits("connections", 2);
    proxy.wait_for_use("connections", 58);
    assert_eq!(proxy.limit_metric("maximum", "connections"), 66);
    streams.iter_mut().for_each(expect_served);
    fixture.expect_neighbour_served();

    drop((streams, tunnel));
    fixture.server.proxy.wait_for_use("connections", 2);
    expect_served(&mut fixture.server.call_in_plaintext());
}

#[test]
fn an_application_is_reset_past_its_share_of_connections() {
    let server = Server::start("");
    let client = server.client_with_variables(&[("CULVERT_MAX_CONNECTIONS", "16")]);
    // The tunnel is the fourteenth.
    let mut flows = Vec::from_iter((0..13).map(|_| server.connect_through(&client)));
    call(&client).expect_nothing();
    client.wait_for_hit("connections");
    for (caller, application) in &mut flows {
        converse(caller, application);
    }
    drop(flows);
    client.wait_for_use("connections", 1);
    assert_eq!(client.limit_metric("used", "tunnels"), 1);
}

#[test]
fn a_caller_is_closed_past_its_share_of_tunnels() {
    let mut fixture = Fixture::start("", &[("CULVERT_MAX_TUNNELS", "17")]);
    let tunnels = Vec::from_iter(std::iter::from_fn(|| fixture.tunnel()).take(100));
    assert_eq!(tunnels.len(), 14);
    fixture.server.proxy.wait_for_hit("tunnels");
    fixture.expect_neighbour_served();
    drop(tunnels);
    fixture.server.proxy.wait_for_use("tunnels", 1);
}

#[test]
fn unfinished_handshakes_leave_room_for_another_callers() {
    let mut fixture = Fixture::start("", &[("CULVERT_MAX_HANDSHAKES", "16")]);
    let hbone = fixture.server.proxy.listener("inbound");
    let silent = Vec::from_iter((0..14).map(|_| Wire::connect(hbone)));
    fixture.server.proxy.wait_for_use("handshakes", 14);
    Wire::connect(hbone).expect_nothing();
    fixture.server.proxy.wait_for_hit("handshakes");
    fixture.expect_neighbour_served();
    drop(silent);
    fixture.server.proxy.wait_for_use("handshakes", 0);
}

#[test]
fn out_of_descriptors_the_proxy_pauses_keeps_its_flows_and_resumes() {
    let pair = Pair::start("");
    let proxy = &pair.server.proxy;
    let (mut caller, mut application) = pair.connect();
    let before = proxy.descriptors();
    // The proxy has sized its own limits for far more.
    proxy.restrict(Resource::Nofile, before + 10);

    let started = Instant::now();
    let flood = Vec::from_iter((0..50).map(|_| Wire::connect(proxy.listener("inbound"))));
    let complaint = ["cannot accept a connection", "Too many open files"];
    eventually("three attempts", || {
        (proxy.logged(&complaint).len() >= 3).then_some(())
    });
    converse(&mut caller, &mut application);
    call(&pair.client).expect_end(End::Reset);

    drop(flood);
    let (mut caller, mut application) = eventually("the queue to empty", || {
        (proxy.limit_metric("used", "connections") == 2).then(|| pair.connect())
    });
    converse(&mut caller, &mut application);
    // A busy loop would have tried thousands of times.
    let attempts = proxy.limit_metric("hits_total", "descriptors");
    assert!(
        attempts as u128 <= 1 + started.elapsed().as_millis() / 100,
        "{attempts}"
    );
}
