//! Peers that fall silent, come back, or stop reading.

use culvert_net::{Io, Limit};
use culvert_proto::buffer::Buffer;

use super::*;
use crate::ErrorCode;

impl Pair {
    /// Leaves the client with more to send than its socket takes, and no turn for the server.
    fn clog(&mut self, apps: &mut Apps) {
        for _ in 0..4 {
            write(&mut apps.client, &[7; 1 << 16]);
            self.turn(Role::Client);
        }
    }
}

#[test]
fn a_stream_outlasts_a_pause_of_either_end() {
    for running in BOTH {
        let mut pair = Pair::new(Settings::default);
        let mut apps = pair.open();
        write(&mut apps.client, b"up");
        write(&mut apps.server, b"down");
        pair.turn(*running);
        pair.wait(590, &[*running]);
        pair.exchange();
        pair.wait(3600, BOTH);

        let mut got = Vec::new();
        read(&mut apps.server, 100, &mut got);
        read(&mut apps.client, 100, &mut got);
        assert_eq!(got, b"updown");
        assert!(pair.client.can_open() && error(&pair.server).is_none());
    }
}

#[test]
fn a_tunnel_takes_no_stream_from_three_seconds_after_an_ignored_one_until_its_peer_is_back() {
    let mut pair = Pair::new(Settings::default);
    let _apps = pair.open();
    pair.request().unwrap();
    pair.wait(2, &[Role::Client]);
    assert!(pair.client.can_open());
    pair.wait(1, &[Role::Client]);
    assert!(!pair.client.can_open() && pair.client.is_admitting());
    pair.exchange();
    assert!(pair.client.can_open());
}

#[test]
fn a_server_that_is_slow_to_answer_is_not_silent() {
    let mut pair = Pair::new(Settings::default);
    pair.request().unwrap();
    pair.exchange();
    for _ in 0..14 {
        pair.wait(1, BOTH);
        assert!(pair.client.can_open());
    }
}

#[test]
fn part_of_a_record_counts_as_life() {
    let mut pair = Pair::new(Settings::default);
    let _apps = pair.open();
    for byte in [23, 3, 3, 1, 0, 9, 9] {
        pair.wait(500, &[Role::Client]);
        let socket = &mut pair.server.transport.as_mut().unwrap().socket;
        assert!(Pin::new(socket).poll_write(&mut cx(), &[byte]).is_ready());
    }
    assert!(error(&pair.client).is_none());
}

#[test]
fn a_peer_that_is_gone_is_given_up_and_its_memory_freed() {
    let mut pair = Pair::new(Settings::default);
    let mut apps = pair.open();
    pair.clog(&mut apps);
    pair.wait(609, &[Role::Client]);
    assert!(error(&pair.client).is_none());
    pair.wait(2, &[Role::Client]);
    assert!(apps.client.take_error().is_some() && pair.client.transport.is_none());
    assert_eq!(pair.client.settings.limits.memory.held(), 0);
}

#[test]
fn a_peer_that_sends_and_never_reads_is_given_up_too() {
    let mut pair = Pair::new(Settings::default);
    let mut apps = pair.open();
    pair.clog(&mut apps);
    for _ in 0..7 {
        assert!(error(&pair.client).is_none());
        let mut unknown_frame = Buffer::new();
        unknown_frame.extend(&[0, 0, 0, 0x77, 0, 0, 0, 0, 0]);
        let (transport, memory) = (&mut pair.server.transport, &mut pair.server.memory);
        let transport = transport.as_mut().unwrap();
        transport
            .send(&mut cx(), &mut unknown_frame, memory, pair.now)
            .unwrap();
        pair.wait(100, &[Role::Client]);
    }
    assert!(matches!(
        error(&pair.client),
        Some(TunnelError::SendTimeout)
    ));
}

#[test]
fn a_peer_that_does_not_read_holds_scarce_memory_for_half_a_minute() {
    let mut pair = Pair::new(Settings::default);
    let mut apps = pair.open();
    pair.clog(&mut apps);
    let limits = pair.client.settings.limits.clone();
    limits.memory.hold(850 << 20);
    pair.wait(30, &[Role::Client]);
    assert!(error(&pair.client).is_none());
    pair.wait(2, &[Role::Client]);
    assert!(matches!(error(&pair.client), Some(TunnelError::Shed)));
    assert_eq!(limits.hits.count(Limit::BufferedBytes), 1);
    assert_eq!(limits.memory.held(), 850 << 20);
}

#[test]
fn a_drained_tunnel_lingers_for_long_only_if_data_may_be_lost() {
    for (ends_cleanly, linger) in [(false, 20), (true, 600)] {
        let mut pair = Pair::new(Settings::default);
        let mut apps = pair.open();
        pair.server.drain(pair.now);
        pair.exchange();
        if ends_cleanly {
            shut_down(&mut apps.client);
            pair.exchange();
            shut_down(&mut apps.server);
            pair.turn(Role::Server);
        }
        pair.server.remove(apps.id, ErrorCode::CANCEL);
        pair.turn(Role::Server);
        assert!(matches!(error(&pair.server), Some(TunnelError::Closed)));

        pair.wait(linger - 1, &[Role::Server]);
        assert!(pair.server.transport.is_some());
        pair.wait(1, &[Role::Server]);
        assert!(pair.server.transport.is_none());
    }
}
