//! Peers that keep within flow control, and try to make the proxy hold their bytes.

use std::io::Write;
use std::net::TcpStream;

use super::Fixture;
use super::offender::{CEILING, INGRESSES, Ingress, RawClient, ids};
use crate::harness::eventually;
use crate::harness::frames::{
    CONTINUATION, DATA, Event, Frames, HEADERS, PING, PREFACE, SETTINGS, WINDOW_UPDATE, block,
    frame,
};
use crate::harness::pair::call;
use crate::harness::usage::MIB;
use crate::harness::wire::{Wire, fill};

/// Sets the window of every stream to nothing.
fn close_windows() -> Vec<u8> {
    frame(SETTINGS, 0, 0, &[0, 4, 0, 0, 0, 0])
}

fn expect_shed(fixture: &mut Fixture, offenders: [RawClient; 6]) {
    for mut offender in offenders {
        offender.expect_cut();
    }
    fixture.server.proxy.wait_for_hits("buffered_bytes", 6);
    fixture.expect_neighbour_served();
    fixture.server.proxy.wait_for_use("buffered_bytes", 0);
}

#[test]
fn a_tunnel_reads_no_more_of_a_response_than_its_peer_has_credit_for() {
    // Together the responses are four times what the proxy may grow by.
    let download = |mut stream: TcpStream| drop(stream.write_all(&vec![b'x'; 4 * MIB]));
    let mut fixture = Fixture::with_application("", CEILING, download);
    let mut offender = Ingress::Tunnel.enter(&fixture);
    offender.send([close_windows()]);
    for id in ids(48) {
        offender.send([offender.open(id), frame(DATA, 0, id, b"more")]);
        assert_eq!(offender.status_of(id), "200");
        for _ in 0..3 {
            offender.send([frame(WINDOW_UPDATE, 0, id, &1u32.to_be_bytes())]);
            assert_eq!(offender.frames.next(), Event::data(id, "x", false));
        }
    }
    assert_eq!(
        fixture.server.proxy.limit_metric("used", "buffered_bytes"),
        0
    );
    fixture.expect_neighbour_served();
}

#[test]
fn responses_that_get_no_credit_are_shed_at_the_memory_ceiling() {
    let download = |stream| {
        let mut frames = Frames::server(Wire::over(stream));
        frames.wire.receive(PREFACE.len());
        loop {
            match frames.next() {
                Event::Headers { stream, .. } => {
                    frames.headers(stream, &[(":status", "200")], false);
                    (0..7).for_each(|_| frames.send(DATA, 0, stream, &[0; 16 * 1024]));
                }
                Event::Closed => return,
                _ => {}
            }
        }
    };
    let mut fixture = Fixture::with_application(&Ingress::Inspected.policies(), CEILING, download);
    // Together they ask for 84 MiB.
    let offenders = [(); 6].map(|()| {
        let mut offender = Ingress::Inspected.enter(&fixture);
        offender.send([close_windows()]);
        offender.send(Vec::from_iter(ids(128).map(|id| offender.open(id))));
        offender
    });
    expect_shed(&mut fixture, offenders);
}

#[test]
fn single_bytes_for_a_stalled_application_cost_only_themselves() {
    for ingress in INGRESSES {
        let mut fixture = ingress.fixture();
        let mut caller = ingress.enter(&fixture);
        caller.send([caller.open(1)]);
        caller.expect_alive(3);
        // Twice what h2 would keep as frames.
        caller.send(std::iter::repeat_n(frame(DATA, 0, 1, b"x"), 128 * 1024));
        caller.expect_alive(5);
        let proxy = &fixture.server.proxy;
        assert!(proxy.limit_metric("used", "buffered_bytes") <= MIB / 4);
        assert_eq!(proxy.metric("culvert_limit_hits_total", &[]), 0.0);
        fixture.expect_neighbour_served();
    }
}

#[test]
fn unread_requests_are_shed_at_the_memory_ceiling() {
    let mut fixture = Ingress::Inspected.fixture();
    // Together they offer 96 MiB, all within their windows.
    let offenders = [(); 6].map(|()| {
        let mut offender = Ingress::Inspected.enter(&fixture);
        offender.fill_windows(128);
        offender
    });
    expect_shed(&mut fixture, offenders);
}

#[test]
fn unread_tunnels_are_shed_at_the_memory_ceiling() {
    // Windows shrink so far that the usual ceiling would take hundreds of flows.
    let mut fixture = Fixture::start("", &[("CULVERT_MAX_BUFFERED_BYTES", "4Mi")]);
    let client = fixture.server.client_with_variables(&[]);
    let mut stalled = Vec::new();
    let proxy = &fixture.server.proxy;
    while stalled.len() < 200 && proxy.limit_metric("hits_total", "buffered_bytes") == 0 {
        let callers = [(); 8].map(|()| call(&client));
        fill(&callers.each_ref());
        stalled.extend(callers);
        assert!(proxy.limit_metric("used", "buffered_bytes") <= 4 * MIB);
    }
    // A reader gets a few seconds to move first.
    proxy.wait_for_hit("buffered_bytes");
    fixture.expect_neighbour_served();
    stalled.into_iter().for_each(Wire::reset);
    fixture.server.proxy.wait_for_use("buffered_bytes", 0);
}

#[test]
fn unfinished_heads_count_against_the_memory_ceiling() {
    let (mut fixture, field) = (
        Ingress::Inspected.fixture(),
        block(&[("a", &"b".repeat(15_000))]),
    );
    let _offenders = [(); 160].map(|()| {
        let mut offender = Ingress::Inspected.enter(&fixture);
        offender.send([frame(HEADERS, 0, 1, &offender.request)]);
        offender.send([(); 4].map(|()| frame(CONTINUATION, 0, 1, &field)));
        offender
    });
    fixture.server.proxy.wait_for_hit("buffered_bytes");
    fixture.expect_neighbour_served();
}

#[test]
fn pings_do_not_save_stalled_requests_when_memory_is_tight() {
    let variables = [CEILING[0], ("CULVERT_STALL_TIMEOUT", "2s")];
    let fixture = Fixture::start(&Ingress::Inspected.policies(), &variables);
    let mut offender = Ingress::Inspected.enter(&fixture);
    // Six sevenths of its share.
    offender.fill_windows(48);
    eventually("the connection to be shed", || {
        offender.send([frame(PING, 0, 0, &[0; 8])]);
        (fixture
            .server
            .proxy
            .limit_metric("hits_total", "buffered_bytes")
            == 1)
            .then_some(())
    });
}
