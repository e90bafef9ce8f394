//! Pings, deadlines, and the ways in which a connection ends.

use culvert_proto::h2::{ErrorCode, PREFACE, Queue, kind, setting};

use super::{APP, Client, DENY_ADMIN, End, MS, NOTHING, Rig, engine};
use crate::limits::HEAD_TIME;
use crate::{Error, Simulation};

const WARNING: [&str; 2] = ["goaway 2147483647 NO_ERROR", "ping"];

#[test]
fn a_ping_is_answered_only_while_the_other_side_shows_life() {
    for (from, other) in [(Client, APP), (APP, Client)] {
        let mut rig = Rig::streaming();
        rig.ping(from);
        assert_eq!(rig.take(from), ["pong are you?"]);
        assert_eq!(rig.take(other), NOTHING);

        rig.relay.wait(1000 * MS);
        rig.ping(from);
        rig.ping(from);
        rig.relay.wait(5000 * MS);
        assert_eq!(rig.take(from), NOTHING);
        assert_eq!(rig.take(other), ["ping"]);
        rig.answer_ping(other, b"culvert?");
        assert_eq!(rig.take(from), ["pong are you?"; 2]);
    }
}

/// gRPC pings on data, and its servers close the connection at the third ping that follows none.
#[test]
fn a_ping_that_follows_data_stays_local_however_long_that_data_had_waited() {
    for (from, to) in [(APP, Client), (Client, APP)] {
        let mut rig = Rig::streaming();
        rig.send(to, |out| out.settings(&[(setting::INITIAL_WINDOW_SIZE, 0)]));
        rig.data(from, 1, 100, true);
        rig.relay.wait(1000 * MS);
        rig.credit(to, 1, 10);
        rig.ping(to);
        assert_eq!(rig.take(to), ["1 data 10", "pong are you?"]);
        assert_eq!(rig.take(from), NOTHING);
    }
}

#[test]
fn only_so_many_pings_wait() {
    let mut rig = Rig::streaming();
    rig.relay.wait(1000 * MS);
    (0..20).for_each(|_| rig.ping(Client));
    assert_eq!(rig.take(Client).len(), 4);
}

#[test]
fn only_an_unfinished_preface_or_header_block_has_a_deadline() {
    let frame = |kind, flags, payload: &[u8]| {
        let mut frames = Queue::default();
        frames.frame(kind, flags, u32::from(kind != kind::SETTINGS), payload);
        frames.0
    };
    let settings = frame(kind::SETTINGS, 0, &[0; 6]);
    let open = frame(kind::HEADERS, 0, b"\x83\x86\x84");
    let close = frame(kind::CONTINUATION, 4, b"\x01\x03app");
    let data = frame(kind::DATA, 0, &[0; 9]);
    for (frames, is_unfinished) in [
        (vec![], true),
        (vec![&settings[..10]], true),
        (vec![&settings], false),
        (vec![&settings, &open[..10]], true),
        (vec![&settings, &open], true),
        (vec![&settings, &open, &close[..12]], true),
        (vec![&settings, &open, &close], false),
        (vec![&settings, &open, &close, &data[..12]], false),
    ] {
        let mut relay = Simulation::new(&engine(DENY_ADMIN));
        relay.client_sends(&[PREFACE, &frames.concat()].concat());
        relay.wait(HEAD_TIME - MS);
        assert!(relay.error.is_none());
        relay.wait(MS);
        let has_timed_out = matches!(relay.error, Some(Error::HeadTimeout));
        assert_eq!(has_timed_out, is_unfinished, "{frames:?}");
    }
}

#[test]
fn dripping_does_not_put_off_the_deadline_of_a_block() {
    let mut rig = Rig::open(DENY_ADMIN, &[]);
    rig.send(Client, |out| out.frame(kind::HEADERS, 0, 1, b"\x82"));
    rig.relay.wait(HEAD_TIME - MS);
    rig.send(Client, |out| out.frame(kind::CONTINUATION, 0, 1, b"\x86"));
    rig.relay.wait(MS);
    assert!(matches!(rig.relay.error, Some(Error::HeadTimeout)));
}

#[test]
fn a_burst_is_1000_frames_at_any_age_and_then_200_a_second() {
    let mut rig = Rig::open(DENY_ADMIN, &[]);
    for (wait, count) in [(60_000, 1000), (1000, 200)] {
        rig.relay.wait(wait * MS);
        rig.send(Client, |out| {
            (0..count).for_each(|_| out.frame(0xf0, 0, 0, &[]))
        });
        assert_eq!(rig.take(Client), NOTHING);
    }
    rig.ping(Client);
    assert_eq!(rig.take(Client), ["goaway 0 ENHANCE_YOUR_CALM"]);
    assert!(rig.relay.client.is_finished && rig.relay.upstreams[0].is_reset);
}

#[test]
fn a_drain_serves_what_crossed_the_warning_and_refuses_what_follows() {
    for answers in [true, false] {
        let mut rig = Rig::open(DENY_ADMIN, &[]);
        rig.relay.drain();
        assert_eq!(rig.take(Client), WARNING);
        rig.request(1, "GET /crossed", true);
        match answers {
            true => rig.answer_ping(Client, b"shutdown"),
            false => rig.relay.wait(10_000 * MS),
        }
        rig.request(3, "GET /late", true);
        rig.head(APP, 1, ":status=204", true);
        let told = ["goaway 1 NO_ERROR", "3 reset REFUSED_STREAM", "1 204 end"];
        assert_eq!(rig.take(Client), told);
        assert_eq!(rig.take(APP), ["1 GET /crossed end", "goaway 0 NO_ERROR"]);
        assert!(rig.relay.client.is_finished && rig.relay.upstreams[0].is_finished);
    }
}

#[test]
fn after_the_applications_goaway_what_it_never_saw_goes_to_another_connection() {
    let mut rig = Rig::open(DENY_ADMIN, &[(setting::MAX_CONCURRENT_STREAMS, 2)]);
    for (id, path) in [(1, "/begun"), (3, "/ignored"), (5, "/queued")] {
        rig.request(id, &format!("GET {path}"), true);
    }
    rig.send(APP, |out| out.go_away(1, ErrorCode::NO_ERROR));
    let told = ["3 reset REFUSED_STREAM", WARNING[0], WARNING[1]];
    assert_eq!(rig.take(Client), told);
    assert_eq!(rig.take(End::App(1)), ["settings", "1 GET /queued end"]);

    rig.head(APP, 1, ":status=204", true);
    assert_eq!(rig.take(Client), ["1 204 end"]);
    assert!(rig.relay.upstreams[0].is_finished && !rig.relay.upstreams[1].is_finished);
}

#[test]
fn an_application_that_leaves_before_it_takes_a_stream_is_not_dialled_again_and_again() {
    for says_go_away in [true, false] {
        let mut rig = Rig::open(DENY_ADMIN, &[(setting::MAX_CONCURRENT_STREAMS, 0)]);
        rig.request(1, "HEAD /", true);
        match says_go_away {
            true => rig.send(APP, |out| out.go_away(0, ErrorCode::NO_ERROR)),
            false => rig.relay.upstream_sends(0, &[]),
        }
        assert_eq!(rig.relay.upstreams.len(), 1);
        let told = ["1 503", "1 reset REFUSED_STREAM"][usize::from(says_go_away)];
        assert!(rig.take(Client)[0].starts_with(told));
    }
}

#[test]
fn the_applications_reason_for_going_away_reaches_the_client() {
    let mut rig = Rig::streaming();
    let code = ErrorCode::ENHANCE_YOUR_CALM;
    rig.send(APP, |out| out.go_away_with(1, code, b"too_many_pings"));
    assert_eq!(
        rig.take(Client),
        ["goaway 1 ENHANCE_YOUR_CALM too_many_pings"]
    );
}

#[test]
fn an_application_that_closes_spares_only_the_responses_that_it_finished() {
    let mut rig = Rig::streaming();
    rig.send(Client, |out| {
        out.settings(&[(setting::INITIAL_WINDOW_SIZE, 0)])
    });
    rig.request(3, "GET /finished", true);
    rig.request(5, "HEAD /unanswered", true);
    rig.head(APP, 3, ":status=200", false);
    rig.data(APP, 3, 9, true);
    rig.take(Client);
    rig.relay.upstream_sends(0, &[]);
    let told = rig.take(Client);
    assert_eq!(told[0], "1 reset INTERNAL_ERROR");
    assert!(told[1].starts_with("5 503"));
    assert_eq!(told[2..], WARNING);
    rig.credit(Client, 3, 9);
    assert_eq!(rig.take(Client), ["3 data 9 end"]);
}

#[test]
fn a_client_that_closes_cancels_its_streams() {
    let mut rig = Rig::streaming();
    rig.relay.client_sends(&[]);
    assert_eq!(rig.take(APP), ["1 reset CANCEL", "goaway 0 NO_ERROR"]);
    assert!(rig.relay.upstreams[0].is_finished && rig.relay.error.is_none());
}
