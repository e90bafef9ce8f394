//! The known ways to abuse HTTP/2, each on a tunnel and on an inspected connection.

use socket2::{SockFilter, SockRef};

use super::expect_served;
use super::offender::{END_HEADERS, INGRESSES, Ingress, RawClient, ids};
use crate::harness::frames::{
    CONTINUATION, DATA, Event, HEADERS, PING, PRIORITY, RST_STREAM, SETTINGS, WINDOW_UPDATE, block,
    frame,
};
use crate::harness::usage::MIB;

const BPF_RETURN: u16 = 6;
const REFUSED_STREAM: u32 = 7;
const CANCEL: [u8; 4] = 8u32.to_be_bytes();

/// Sends `piece` for 20,000 stream ids at each ingress. `limits` are those that end it there.
#[track_caller]
fn flood_is_cut(limits: [&str; 2], piece: impl Fn(&RawClient, u32) -> Vec<u8>) {
    for (ingress, limit) in INGRESSES.into_iter().zip(limits) {
        let mut fixture = ingress.fixture();
        let mut offender = ingress.enter(&fixture);
        let flood = Vec::from_iter(ids(20_000).map(|id| piece(&offender, id)));
        offender.send(flood);
        offender.expect_cut();
        drop(offender);
        fixture.server.proxy.wait_for_hit(limit);
        fixture.expect_neighbour_served();
        fixture.server.proxy.wait_for_use("connections", 2);
    }
}

const RATE: [&str; 2] = ["frame_rate"; 2];

#[test]
fn streams_past_the_limit_are_refused() {
    for (ingress, limit) in INGRESSES.into_iter().zip([200, 256]) {
        let mut fixture = ingress.fixture();
        let mut offender = ingress.enter(&fixture);
        offender.send(Vec::from_iter(ids(limit).map(|id| offender.open(id))));
        let proxy = &fixture.server.proxy;
        match ingress {
            Ingress::Tunnel => proxy.wait_for_use("connections", 3 + limit),
            Ingress::Inspected => {
                proxy.wait_for_metric("culvert_http_requests_total", &[], 1.0 + limit as f64)
            }
        }
        let extra = 2 * limit as u32 + 1;
        offender.send([offender.open(extra)]);
        let refusal = offender.wait_for(|event| match *event {
            Event::Reset { stream, code } => Some((stream, code)),
            _ => None,
        });
        assert_eq!(refusal, (extra, REFUSED_STREAM), "{ingress:?}");
        proxy.wait_for_hits("streams", 1);
        fixture.expect_neighbour_served();
    }
}

#[test]
fn rapid_resets_are_cut() {
    flood_is_cut(RATE, |offender, id| {
        [offender.open(id), frame(RST_STREAM, 0, id, &CANCEL)].concat()
    });
}

#[test]
fn cancelling_every_stream_at_once_is_no_offence() {
    for ingress in INGRESSES {
        let fixture = ingress.fixture();
        let mut caller = ingress.enter(&fixture);
        let opens = Vec::from_iter(ids(200).map(|id| caller.open(id)));
        caller.send(
            opens
                .into_iter()
                .chain(ids(200).map(|id| frame(RST_STREAM, 0, id, &CANCEL))),
        );
        caller.expect_alive(401);
        assert_eq!(
            fixture.server.proxy.metric("culvert_limit_hits_total", &[]),
            0.0
        );
    }
}

#[test]
fn provoked_resets_are_cut() {
    let malformed = block(&[(":method", "GET"), ("connection", "close")]);
    flood_is_cut(RATE, |_, id| frame(HEADERS, END_HEADERS, id, &malformed));
}

#[test]
fn endless_continuations_are_cut() {
    flood_is_cut(["header_size", "frame_rate"], |_, id| {
        frame(if id == 1 { HEADERS } else { CONTINUATION }, 0, 1, &[])
    });
}

#[test]
fn a_large_header_block_is_refused() {
    let field = block(&[("a", &"b".repeat(15_000))]);
    for ingress in INGRESSES {
        let mut fixture = ingress.fixture();
        let mut offender = ingress.enter(&fixture);
        offender.send([frame(HEADERS, 0, 1, &offender.request)]);
        offender.send([0, 0, 0, 0, END_HEADERS].map(|flags| frame(CONTINUATION, flags, 1, &field)));
        let proxy = &fixture.server.proxy;
        match ingress {
            Ingress::Tunnel => {
                offender.expect_cut();
                proxy.wait_for_hit("header_size");
            }
            Ingress::Inspected => {
                assert_eq!(offender.status_of(1), "431");
                proxy.wait_for_metric(
                    "culvert_http_requests_total",
                    &[r#"decision="bad_request""#],
                    1.0,
                );
            }
        }
        fixture.expect_neighbour_served();
    }
}

#[test]
fn a_header_block_that_expands_is_cut() {
    // One entry of 4,000 bytes in the table, and 12,000 one-byte references to it.
    let mut bomb = block(&[("a", &"b".repeat(4000))]);
    bomb[0] = 0x40;
    bomb.extend([0x80 | 62; 12_000]);
    flood_is_cut(["header_size", "frame_rate"], |offender, id| match id {
        ..100 => frame(
            HEADERS,
            END_HEADERS,
            id,
            &[&offender.request[..], &bomb].concat(),
        ),
        _ => Vec::new(),
    });
}

#[test]
fn headers_that_expand_within_the_limit_are_not_held_through_a_dial() {
    // The application's listener drops every packet, so each of these requests waits for its dial.
    let mut fixture = Ingress::Tunnel.fixture();
    let application = fixture.server.application.listener();
    let accept_nothing = [SockFilter::new(BPF_RETURN, 0, 0, 0)];
    SockRef::from(application)
        .attach_filter(&accept_nothing)
        .unwrap();

    // One entry in the table, and then 15 one-byte references to it in each request.
    let mut entry = block(&[("baggage", &"b".repeat(3900))]);
    entry[0] = 0x40;
    let _offenders = [(); 6].map(|()| {
        let mut offender = Ingress::Tunnel.enter(&fixture);
        let requests = Vec::from_iter(ids(190).map(|id| {
            let headers: &[u8] = if id == 1 { &entry } else { &[0x80 | 62; 15] };
            let fields = [&offender.request, headers].concat();
            frame(HEADERS, END_HEADERS, id, &fields)
        }));
        offender.send(requests);
        offender.expect_alive(999);
        offender
    });
    SockRef::from(application).detach_filter().unwrap();
    expect_served(&mut fixture.neighbour);
}

#[test]
fn a_long_authority_is_refused() {
    let fixture = Ingress::Tunnel.fixture();
    let mut offender = Ingress::Tunnel.enter(&fixture);
    let fields = block(&[(":method", "CONNECT"), (":authority", &"a".repeat(3000))]);
    offender.send([frame(HEADERS, END_HEADERS, 1, &fields)]);
    assert_eq!(offender.status_of(1), "400");
    fixture
        .server
        .proxy
        .wait_for_log(&["longer than 2048 bytes"]);
}

#[test]
fn pings_and_settings_are_cut() {
    flood_is_cut(RATE, |_, _| frame(PING, 0, 0, &[0; 8]));
    flood_is_cut(RATE, |_, _| frame(SETTINGS, 0, 0, &[]));
}

#[test]
fn empty_data_is_cut() {
    flood_is_cut(RATE, |offender, id| {
        if id == 1 {
            offender.open(1)
        } else {
            frame(DATA, 0, 1, &[])
        }
    });
}

#[test]
fn priority_and_unknown_frames_are_cut() {
    flood_is_cut(RATE, |_, id| frame(PRIORITY, 0, id, &[0; 5]));
    flood_is_cut(RATE, |_, _| frame(0xf0, 0, 0, &[]));
}

#[test]
fn credit_that_nothing_called_for_is_cut() {
    flood_is_cut(RATE, |_, _| frame(WINDOW_UPDATE, 0, 0, &1u32.to_be_bytes()));
}

#[test]
fn a_frame_past_the_size_limit_is_cut_at_its_head() {
    flood_is_cut(["frame_size"; 2], |offender, id| match id {
        1 => offender.open(1),
        3 => frame(DATA, 0, 1, &vec![0; 2 * MIB])[..100].to_vec(),
        _ => Vec::new(),
    });
}
