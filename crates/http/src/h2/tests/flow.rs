//! Windows and credit, and the bounds on what they do not cover.

use culvert_proto::h2::{HEAD_LEN, Queue, flag, kind, setting};

use super::{APP, Client, NOTHING, Rig};
use crate::h2::limits::MAX_BACKLOG;
use crate::machine::Side;

const WINDOW: usize = 128 * 1024;

/// The credit that these lines give stream 1.
fn credit(lines: Vec<String>) -> usize {
    let amounts = lines.iter().map(|it| it.strip_prefix("1 credit ").unwrap());
    amounts.map(|amount| amount.parse::<usize>().unwrap()).sum()
}

#[test]
fn credit_returns_only_as_the_other_side_takes_the_bytes() {
    for (from, to) in [(Client, APP), (APP, Client)] {
        let mut rig = Rig::streaming();
        rig.credit(to, 0, 1 << 20);
        rig.send(to, |out| out.settings(&[(setting::INITIAL_WINDOW_SIZE, 0)]));
        rig.data(from, 1, WINDOW, false);
        assert_eq!(rig.take(to), NOTHING);
        assert_eq!(rig.take(from), NOTHING);
        assert!((WINDOW..WINDOW + 16_384).contains(&rig.relay.held_bytes()));

        rig.credit(to, 1, 40_000);
        assert_eq!(rig.take(to), ["1 data 40000"]);
        let first = credit(rig.take(from));
        assert!((1..=40_000).contains(&first));
        rig.credit(to, 1, 1 << 20);
        assert_eq!(rig.take(to), [format!("1 data {}", WINDOW - 40_000)]);
        // Less than a quarter of a window is not worth a frame.
        assert!((WINDOW / 4 * 3..=WINDOW).contains(&(first + credit(rig.take(from)))));
        assert!(rig.relay.held_bytes() < 16_384);
    }
}

#[test]
fn a_byte_past_the_window_resets_the_stream() {
    for (from, to) in [(Client, APP), (APP, Client)] {
        let mut rig = Rig::streaming();
        rig.send(to, |out| out.settings(&[(setting::INITIAL_WINDOW_SIZE, 0)]));
        rig.data(from, 1, WINDOW + 1, false);
        assert_eq!(rig.take(from), ["1 reset FLOW_CONTROL_ERROR"]);
        assert_eq!(rig.take(to), ["1 reset INTERNAL_ERROR"]);
        assert_eq!(rig.relay.held_bytes(), 0);
    }
}

#[test]
fn padding_is_dropped_and_its_credit_returned() {
    let mut rig = Rig::streaming();
    let payload = [&[254, b'x'][..], &[0; 254]].concat();
    rig.send(Client, |out| {
        (0..256).for_each(|_| out.frame(kind::DATA, flag::PADDED, 1, &payload));
    });
    assert_eq!(rig.take(APP), ["1 data 256"]);
    assert!(credit(rig.take(Client)) > 65_000);
}

#[test]
fn streams_take_turns_at_the_connections_window_and_trailers_follow_their_data() {
    let mut rig = Rig::streaming();
    rig.send(Client, |out| {
        out.settings(&[(setting::INITIAL_WINDOW_SIZE, 1 << 20)])
    });
    rig.data(APP, 1, 65_535 + 20_000, false);
    rig.head(APP, 1, "sum=1", true);
    rig.request(3, "GET /", true);
    rig.head(APP, 3, ":status=200", false);
    rig.data(APP, 3, 10, true);
    assert_eq!(rig.take(Client), ["1 data 65535", "3 200"]);
    rig.credit(Client, 0, 1 << 20);
    let turns = [
        "1 data 16384",
        "3 data 10 end",
        "1 data 3616",
        "1 sum=1 end",
    ];
    assert_eq!(rig.take(Client), turns);
}

#[test]
fn a_window_that_settings_made_negative_must_be_repaid() {
    let mut rig = Rig::streaming();
    rig.data(APP, 1, 100, false);
    rig.send(Client, |out| {
        out.settings(&[(setting::INITIAL_WINDOW_SIZE, 60)])
    });
    rig.data(APP, 1, 100, true);
    rig.credit(Client, 1, 41);
    assert_eq!(rig.take(Client), ["1 data 101"]);
    rig.send(Client, |out| {
        out.settings(&[(setting::INITIAL_WINDOW_SIZE, 200)])
    });
    assert_eq!(rig.take(Client), ["1 data 99 end"]);
}

#[test]
fn heads_that_hpack_makes_tiny_stop_at_the_bound_of_the_backlog() {
    let entry = [&b"\x40\x01a\x7f\xa1\x1e"[..], &[b'x'; 4000]].concat();
    let (client, app) = (Side::Client, Side::Upstream(0));
    for (from, to, receiver) in [(client, app, APP), (app, client, Client)] {
        let mut rig = Rig::streaming();
        rig.request(3, "GET /", true);
        rig.take(APP);
        let mut frames = Queue::default();
        for n in 0..30 {
            let (id, start) = match from {
                Side::Client => (5 + 2 * n, &b"\x82\x86\x84\x01\x01a"[..]),
                Side::Upstream(_) => (3, &b"\x08\x03103"[..]),
            };
            let entry = if n == 0 { &entry[..] } else { &[] };
            frames.headers(id, 0, &[start, entry, &[0xbe; 14]].concat());
        }
        let backlog = rig.relay.backlog_after_one_turn(from, &frames.0, to);
        assert!(backlog < MAX_BACKLOG + 65_536, "{backlog}");
        assert_eq!(rig.take(receiver).len(), 30);
    }
}

#[test]
fn a_turn_takes_only_so_many_frames_that_touch_every_stream() {
    for side in [Side::Client, Side::Upstream(0)] {
        let (mut rig, mut frames) = (Rig::streaming(), Queue::default());
        (0..500).for_each(|n| frames.settings(&[(setting::INITIAL_WINDOW_SIZE, n)]));
        let acks = rig.relay.backlog_after_one_turn(side, &frames.0, side) / HEAD_LEN;
        assert!(acks < 100, "{acks}");
        let sent = rig.relay.client.bytes.len() + rig.relay.upstreams[0].bytes.len();
        assert_eq!(sent, 500 * HEAD_LEN);
    }
}
