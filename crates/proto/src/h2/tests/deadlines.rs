//! What a peer may take how long over.

use super::*;
use crate::h2::keepalive::ZTUNNEL_PING;

impl Dialogue {
    /// Lets `seconds` pass, and acts on each deadline as it comes.
    fn run(&mut self, seconds: u64) -> Result<(), Timeout> {
        let until = self.now + Duration::from_secs(seconds);
        while self.connection.deadline() <= until {
            self.now = self.connection.deadline();
            self.connection.handle_timeout(self.now)?;
            assert!(self.connection.deadline() > self.now);
        }
        self.now = until;
        Ok(())
    }

    #[track_caller]
    fn expect_timeout(&mut self, seconds: u64, timeout: Timeout) {
        assert_eq!(self.run(seconds - 1), Ok(()));
        assert_eq!(self.run(1), Err(timeout));
    }

    fn answer_ping(&mut self) {
        let ping = self.sent().pop().filter(|it| it.kind == kind::PING);
        let answer = frame(kind::PING, flag::ACK, 0, &ping.unwrap().payload);
        self.feed(&answer).unwrap();
    }
}

#[test]
fn silence_is_borne_for_long_only_while_a_stream_is_open() {
    for role in [Role::Client, Role::Server] {
        Dialogue::new(role).expect_timeout(30, Timeout::Ping);
        Dialogue::open(role).expect_timeout(610, Timeout::Ping);
    }
}

#[test]
fn a_stream_is_at_stake_until_the_peer_has_read_its_end() {
    let ended = || {
        let mut server = Dialogue::open(Role::Server);
        server.run(10).unwrap();
        let ping = server.sent().pop().unwrap();
        server.connection.finish(1);
        server.connection.close(1, ErrorCode::NO_ERROR);
        // This answers a ping from before the end.
        let answer = frame(kind::PING, flag::ACK, 0, &ping.payload);
        server.feed(&answer).unwrap();
        server
    };
    ended().expect_timeout(610, Timeout::Ping);

    let mut server = ended();
    server.run(10).unwrap();
    server.answer_ping();
    server.expect_timeout(30, Timeout::Ping);
}

#[test]
fn any_byte_counts_as_life() {
    let mut client = Dialogue::open(Role::Client);
    for byte in data(1, 20) {
        client.run(500).unwrap();
        client.feed(&[byte]).unwrap();
    }
    let pings = client.sent().into_iter().filter(|it| it.flags == 0);
    assert_eq!(pings.count(), 1, "one ping waits for its answer");
    client.expect_timeout(600, Timeout::Ping);
}

#[test]
fn a_client_pings_every_second_while_a_request_is_unanswered() {
    let mut client = Dialogue::open(Role::Client);
    let id = client.request().unwrap();
    for _ in 0..3 {
        client.run(1).unwrap();
        client.answer_ping();
    }
    client.feed(&headers(id, 0, &[(":status", "200")])).unwrap();
    client.run(9).unwrap();
    assert_eq!(client.sent(), []);
}

#[test]
fn withholding_the_answer_after_goaway_gains_twenty_seconds() {
    let mut server = Dialogue::open(Role::Server);
    server.connection.drain(server.now);
    server.feed(&frame(kind::PING, 0, 0, &[0; 8])).unwrap();
    server.sent();
    server.run(19).unwrap();
    assert_eq!(server.feed(&connect(3)).unwrap().len(), 1);

    server.run(1).unwrap();
    assert_eq!(server.feed(&connect(5)).unwrap(), []);
    let refusal = [
        go_away(3, ErrorCode::NO_ERROR),
        reset(5, ErrorCode::REFUSED_STREAM),
    ];
    assert_eq!(server.sent(), parse(&refusal.concat()));
    assert_eq!(server.feed(&data(1, 1)).unwrap().len(), 1);
}

#[test]
fn a_long_header_block_has_twenty_seconds_however_it_drips() {
    let in_pieces = [
        frame(kind::HEADERS, 0, 3, &[]),
        frame(kind::CONTINUATION, 0, 3, &[]),
        frame(kind::CONTINUATION, 0, 3, &[0; 100]),
    ];
    let large = frame(kind::HEADERS, flag::END_HEADERS, 3, &[0; 20_000]);
    for bytes in [in_pieces.concat(), large] {
        let mut server = Dialogue::open(Role::Server);
        for piece in bytes[..HEAD_LEN * 4].chunks(HEAD_LEN) {
            server.feed(piece).unwrap();
            server.run(4).unwrap();
        }
        server.expect_timeout(4, Timeout::Frame);
    }
}

#[test]
fn an_outage_may_cut_an_ordinary_frame_in_two_but_dripping_does_not_prolong_it() {
    let mut server = Dialogue::open(Role::Server);
    server.feed(&connect(3)[..12]).unwrap();
    server.run(500).unwrap();
    let rest_and_next = [&connect(3)[12..], &connect(5)[..12]].concat();
    assert_eq!(server.feed(&rest_and_next).unwrap().len(), 1);

    server.run(500).unwrap();
    server.feed(&connect(5)[12..13]).unwrap();
    server.expect_timeout(100, Timeout::Frame);
}

#[test]
fn frames_that_an_outage_held_up_are_allowed_their_usual_rate() {
    let pings = |count| frame(kind::PING, 0, 0, &[0; 8]).repeat(count);
    let after_outage = || {
        let mut server = Dialogue::open(Role::Server);
        server.run(60).unwrap();
        server
    };
    let mut server = after_outage();
    server.feed(&pings(1000 + 60 * 200)).unwrap();
    assert_eq!(server.feed(&pings(1)), Err(Violation::Flood));

    // The allowance cannot be saved up.
    let mut server = after_outage();
    for _ in 0..2 {
        server.feed(&pings(1)).unwrap();
        server.run(10).unwrap();
    }
    assert_eq!(server.feed(&pings(1001)), Err(Violation::Flood));
}

#[test]
fn ztunnels_ping_is_answered_in_advance_while_ours_is_held_up() {
    for (first_ping, answers) in [(None, 4), (Some(ZTUNNEL_PING), 4), (Some([1; 8]), 0)] {
        let mut server = Dialogue::open(Role::Server);
        if let Some(payload) = first_ping {
            server.feed(&frame(kind::PING, 0, 0, &payload)).unwrap();
        }
        server.run(10).unwrap();
        let ping = server.sent().pop().unwrap();
        server.run(20).unwrap();
        let answer = frame(kind::PING, flag::ACK, 0, &ZTUNNEL_PING);
        assert_eq!(server.sent(), parse(&answer.repeat(answers)));

        let answer = frame(kind::PING, flag::ACK, 0, &ping.payload);
        server.feed(&answer).unwrap();
        server.run(9).unwrap();
        assert_eq!(server.sent(), []);
    }
}
