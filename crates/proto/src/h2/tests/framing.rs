//! The rules of RFC 9113.

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::*;
use crate::h2::frame::MAX_31_BITS;

/// A client's side of a conversation that uses every optional part of the framing.
fn conversation() -> Vec<u8> {
    let block = block(&CONNECT);
    let padded_with_priority = [&[2, 0, 0, 0, 0, 16], &block[..9], &[0, 0]].concat();
    [
        PREFACE.to_vec(),
        settings(&[(0x99, 1), (setting::INITIAL_WINDOW_SIZE, 10)]),
        frame(kind::PRIORITY, 0, 9, &[0; 5]),
        frame(
            kind::HEADERS,
            flag::PADDED | flag::PRIORITY,
            3,
            &padded_with_priority,
        ),
        frame(kind::CONTINUATION, 0, 3, &[]),
        frame(kind::CONTINUATION, flag::END_HEADERS, 3, &block[9..]),
        frame(0x77, 0xff, 3, b"an extension"),
        frame(kind::DATA, flag::PADDED, 3 | 1 << 31, b"\x03hello\0\0\0"),
        frame(kind::PING, 0, 0, b"12345678"),
        frame(
            kind::DATA,
            flag::PADDED | flag::END_STREAM,
            3,
            b"\x00 world",
        ),
        connect(5),
        frame(kind::DATA, flag::END_STREAM, 5, b""),
        reset(5, ErrorCode::CANCEL),
    ]
    .concat()
}

#[test]
fn input_may_be_cut_anywhere() {
    let input = conversation();
    for step in 1..=input.len() {
        let mut server = Dialogue::unstarted(Role::Server);
        let expected = [
            Seen::Request(3, "a:1".into()),
            Seen::Data(3, b"hello world".to_vec(), true),
            Seen::Request(5, "a:1".into()),
            Seen::Data(5, vec![], true),
            was_reset(5, ErrorCode::CANCEL),
        ];
        assert_eq!(
            server.feed_in_steps(&input, step).unwrap(),
            expected,
            "step {step}"
        );
        let answers = [
            frame(kind::SETTINGS, flag::ACK, 0, b""),
            frame(kind::PING, flag::ACK, 0, b"12345678"),
        ];
        assert_eq!(server.sent()[2..], parse(&answers.concat()));
    }
}

#[test]
fn damaged_input_has_the_same_result_however_it_is_cut() {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(9113);
    let mut refused = 0;
    for _ in 0..5000 {
        let mut input = conversation();
        for _ in 0..rng.random_range(1..4) {
            let at = rng.random_range(PREFACE.len()..input.len());
            input[at] = if rng.random() {
                rng.random()
            } else {
                rng.random_range(0..10)
            };
        }
        let whole = Dialogue::unstarted(Role::Server).feed(&input);
        assert_eq!(
            Dialogue::unstarted(Role::Server).feed_in_steps(&input, rng.random_range(1..20)),
            whole
        );
        refused += usize::from(whole.is_err());
    }
    assert!((1000..4500).contains(&refused), "{refused}");
}

#[test]
fn a_connection_starts_with_the_preface_and_settings() {
    let ping = frame(kind::PING, 0, 0, &[0; 8]);
    assert_eq!(
        Dialogue::unstarted(Role::Server).feed(b"GET "),
        Err(Violation::Preface)
    );
    assert_eq!(
        Dialogue::unstarted(Role::Server).feed(&[PREFACE, &ping].concat()),
        Err(Violation::Preface)
    );
    assert_eq!(
        Dialogue::unstarted(Role::Client).feed(&ping),
        Err(Violation::Preface)
    );
}

#[test]
fn connection_errors() {
    use Violation::*;
    let unfinished = frame(kind::HEADERS, 0, 1, &[]);
    let cases = [
        (data(0, 1), WrongStream),
        (data(2, 1), WrongStream),
        (data(7, 1), WrongStream),
        (connect(0), WrongStream),
        (connect(2), WrongStream),
        (reset(0, ErrorCode::CANCEL), WrongStream),
        (reset(7, ErrorCode::CANCEL), WrongStream),
        (window_update(7, 1), WrongStream),
        (frame(kind::PRIORITY, 0, 0, &[0; 5]), WrongStream),
        (frame(kind::PRIORITY, 0, 1, &[0, 0, 0, 1, 9]), WrongStream),
        (
            frame(kind::HEADERS, flag::PRIORITY, 3, &[0x80, 0, 0, 3, 9]),
            WrongStream,
        ),
        (frame(kind::SETTINGS, 0, 1, &[]), WrongStream),
        (frame(kind::PING, 0, 1, &[0; 8]), WrongStream),
        (frame(kind::GOAWAY, 0, 1, &[0; 8]), WrongStream),
        (data(1, (1 << 20) + 1)[..HEAD_LEN].to_vec(), FrameSize),
        (frame(kind::DATA, flag::PADDED, 1, &[]), FrameSize),
        (frame(kind::HEADERS, flag::PRIORITY, 1, &[0; 4]), FrameSize),
        (frame(kind::PRIORITY, 0, 1, &[0; 4]), FrameSize),
        (frame(kind::RST_STREAM, 0, 1, &[0; 3]), FrameSize),
        (frame(kind::SETTINGS, 0, 0, &[0; 5]), FrameSize),
        (frame(kind::SETTINGS, flag::ACK, 0, &[0; 6]), FrameSize),
        (frame(kind::PING, 0, 0, &[0; 7]), FrameSize),
        (frame(kind::GOAWAY, 0, 0, &[0; 7]), FrameSize),
        (frame(kind::WINDOW_UPDATE, 0, 0, &[0; 5]), FrameSize),
        (frame(kind::DATA, flag::PADDED, 1, &[2, 0]), Padding),
        (frame(kind::HEADERS, flag::PADDED, 1, &[2, 0]), Padding),
        (
            frame(kind::CONTINUATION, flag::END_HEADERS, 1, &[]),
            Continuation,
        ),
        ([unfinished.clone(), data(1, 1)].concat(), Continuation),
        (
            [unfinished.clone(), frame(0x77, 0, 1, &[])].concat(),
            Continuation,
        ),
        (
            [unfinished, frame(kind::CONTINUATION, 0, 3, &[])].concat(),
            Continuation,
        ),
        (
            frame(kind::PUSH_PROMISE, flag::END_HEADERS, 1, &[0, 0, 0, 2]),
            Push,
        ),
        (settings(&[(setting::ENABLE_PUSH, 2)]), Setting),
        (settings(&[(setting::MAX_FRAME_SIZE, 16_383)]), Setting),
        (settings(&[(setting::MAX_FRAME_SIZE, 1 << 24)]), Setting),
        (
            settings(&[(setting::INITIAL_WINDOW_SIZE, 1 << 31)]),
            FlowControl,
        ),
        (
            [
                window_update(1, 1),
                settings(&[(setting::INITIAL_WINDOW_SIZE, MAX_31_BITS)]),
            ]
            .concat(),
            FlowControl,
        ),
        (window_update(0, MAX_31_BITS), FlowControl),
        (window_update(0, 0), ZeroIncrement),
        (
            frame(kind::HEADERS, flag::END_HEADERS, 1, &[0x80]),
            Compression,
        ),
    ];
    for role in [Role::Client, Role::Server] {
        for (input, violation) in &cases {
            let mut peer = Dialogue::open(role);
            assert_eq!(
                peer.feed(input),
                Err(*violation),
                "{role:?} {:?}",
                &input[..HEAD_LEN]
            );
            peer.connection.go_away(Some(*violation));
            let last = StreamId::from(role == Role::Server);
            assert_eq!(
                peer.sent().pop(),
                parse(&go_away(last, violation.code())).pop()
            );
        }
    }

    let mut server = Dialogue::new(Role::Server);
    assert_eq!(
        server.feed(&[connect(5), connect(3)].concat()),
        Err(WrongStream)
    );
}

#[test]
fn stream_errors() {
    let cases = [
        (window_update(1, 0), ErrorCode::PROTOCOL_ERROR),
        (window_update(1, MAX_31_BITS), ErrorCode::FLOW_CONTROL_ERROR),
        (
            data(1, FIRST_STREAM_WINDOW as usize + 1),
            ErrorCode::FLOW_CONTROL_ERROR,
        ),
        (
            headers(1, flag::END_STREAM, &[("trailer", "x")]),
            ErrorCode::PROTOCOL_ERROR,
        ),
        (
            [frame(kind::DATA, flag::END_STREAM, 1, &[]), data(1, 1)].concat(),
            ErrorCode::STREAM_CLOSED,
        ),
    ];
    for role in [Role::Client, Role::Server] {
        for (input, code) in &cases {
            let mut peer = Dialogue::open(role);
            assert_eq!(peer.feed(input).unwrap().pop(), Some(was_reset(1, *code)));
            // What was in flight is dropped, and the reset is not repeated.
            assert_eq!(
                peer.feed(&[data(1, 5), window_update(1, 5)].concat())
                    .unwrap(),
                []
            );
            peer.connection.close(1, ErrorCode::CANCEL);
            assert_eq!(peer.sent(), parse(&reset(1, *code)));
        }
    }
}

#[test]
fn only_a_well_formed_connect_reaches_the_owner() {
    let [method, authority] = CONNECT;
    let malformed: &[&[(&str, &str)]] = &[
        &[authority],
        &[method, method, authority],
        &[method, authority, (":authority", "b:2")],
        &[method, authority, (":path", "/")],
        &[method, authority, (":scheme", "https")],
        &[method, authority, (":protocol", "websocket")],
        &[method, authority, (":status", "200")],
        &[method, ("a", "b"), authority],
        &[method, (":authority", "a:1\n")],
        &[method, authority, ("Capital", "b")],
        &[method, authority, ("a", "b\r\nc")],
        &[method, authority, ("connection", "close")],
        &[method, authority, ("te", "gzip")],
    ];
    for fields in malformed {
        let mut server = Dialogue::new(Role::Server);
        assert_eq!(
            server.feed(&headers(1, 0, fields)).unwrap(),
            [],
            "{fields:?}"
        );
        assert_eq!(
            server.sent(),
            parse(&reset(1, ErrorCode::PROTOCOL_ERROR)),
            "{fields:?}"
        );
    }

    for fields in [
        &[(":method", "GET"), (":scheme", "https"), (":path", "/")][..],
        &[method],
    ] {
        let mut server = Dialogue::new(Role::Server);
        assert_eq!(
            server.feed(&headers(1, flag::END_STREAM, fields)).unwrap(),
            []
        );
        let block = [&[0x20], &block(&[(":status", "400")])[..]].concat();
        assert_eq!(
            server.sent(),
            parse(&frame(
                kind::HEADERS,
                flag::END_STREAM | flag::END_HEADERS,
                1,
                &block
            ))
        );
    }
}

#[test]
fn a_client_waits_for_a_final_well_formed_response() {
    let mut client = Dialogue::new(Role::Client);
    assert_eq!([(); 3].map(|()| client.request().unwrap()), [1, 3, 5]);
    let input = [
        headers(1, 0, &[(":status", "100")]),
        headers(1, 0, &[(":status", "200")]),
        data(3, 1),
        headers(5, 0, &[("status", "200")]),
    ];
    let expected = [
        Seen::Response(1, StatusCode::OK),
        was_reset(3, ErrorCode::PROTOCOL_ERROR),
        was_reset(5, ErrorCode::PROTOCOL_ERROR),
    ];
    assert_eq!(client.feed(&input.concat()).unwrap(), expected);
}

#[test]
fn sending_obeys_both_windows_and_the_frame_size() {
    let mut peer = Dialogue::open(Role::Client);
    let mut out = Buffer::new();
    let payload: Vec<u8> = (0..65_535).map(|i| (i % 251) as u8).collect();
    peer.connection
        .payload_space(1, &mut out, BATCH)
        .copy_from_slice(&payload);
    peer.connection.send(1, payload.len(), &mut out);
    let frames: Vec<u8> = payload
        .chunks(16_384)
        .flat_map(|chunk| frame(kind::DATA, 0, 1, chunk))
        .collect();
    assert!(out.filled() == frames);

    // A lower initial window leaves the stream in debt.
    let input = [
        settings(&[(setting::INITIAL_WINDOW_SIZE, 65_435)]),
        window_update(0, 1000),
        window_update(1, 100),
    ];
    peer.feed(&input.concat()).unwrap();
    assert_eq!(peer.connection.credit(1), 0);
    assert_eq!(
        peer.feed(&window_update(1, 30)).unwrap(),
        [Seen::Other(Event::Credit { id: 1 })]
    );
    assert_eq!(peer.connection.credit(1), 30);
    peer.feed(&window_update(1, 5000)).unwrap();
    assert_eq!(peer.connection.credit(1), 1000);
}

#[test]
fn a_drain_serves_what_crosses_the_warning_and_refuses_the_rest() {
    let mut server = Dialogue::open(Role::Server);
    server.connection.drain(server.now);
    let [warning, ping] = &server.sent()[..] else {
        panic!("expected GOAWAY and PING")
    };
    assert_eq!(
        *warning,
        parse(&go_away(MAX_31_BITS, ErrorCode::NO_ERROR))[0]
    );

    let input = [
        connect(3),
        frame(kind::PING, flag::ACK, 0, &ping.payload),
        connect(5),
    ];
    assert_eq!(
        server.feed(&input.concat()).unwrap(),
        [Seen::Request(3, "a:1".into())]
    );
    let expected = [
        go_away(3, ErrorCode::NO_ERROR),
        reset(5, ErrorCode::REFUSED_STREAM),
    ];
    assert_eq!(server.sent(), parse(&expected.concat()));
}

#[test]
fn a_client_opens_nothing_after_goaway() {
    let mut client = Dialogue::open(Role::Client);
    assert_eq!(
        client.feed(&go_away(1, ErrorCode::NO_ERROR)).unwrap(),
        [Seen::Other(Event::GoAway { last: 1 })]
    );
    assert_eq!(client.request(), None);
    let code = ErrorCode::ENHANCE_YOUR_CALM;
    assert_eq!(
        client.feed(&go_away(1, code)).unwrap(),
        [Seen::Other(Event::Aborted { code })]
    );
}

#[test]
fn pings_go_every_ten_seconds_and_only_their_own_answer_counts() {
    let mut peer = Dialogue::open(Role::Server);
    for answer_rightly in [true, true, false] {
        peer.wait(10);
        assert_eq!(peer.connection.deadline(), peer.now);
        peer.connection.handle_timeout(peer.now).unwrap();
        let mut ping = peer.sent().pop().unwrap();
        ping.payload[0] ^= u8::from(!answer_rightly);
        peer.wait(19);
        peer.connection.handle_timeout(peer.now).unwrap();
        peer.feed(&frame(kind::PING, flag::ACK, 0, &ping.payload))
            .unwrap();
        assert_eq!(peer.connection.silence(peer.now).is_none(), answer_rightly);
    }
}

#[test]
fn trailers_that_cross_our_reset_are_discarded() {
    let mut server = Dialogue::open(Role::Server);
    let post = [(":method", "POST"), (":scheme", "https"), (":path", "/")];
    let request = [
        headers(3, 0, &post),
        data(3, 5),
        headers(3, flag::END_STREAM, &[("trailer", "x")]),
    ];
    assert_eq!(server.feed(&request.concat()).unwrap(), []);
    assert_eq!(server.feed(&data(1, 1)).unwrap().len(), 1);

    let reused = headers(3, flag::END_STREAM, &post);
    assert_eq!(server.feed(&reused), Err(Violation::WrongStream));
}

#[test]
fn data_on_a_stream_that_the_peer_closed_is_answered_once() {
    let mut server = Dialogue::open(Role::Server);
    server.feed(&reset(1, ErrorCode::CANCEL)).unwrap();
    server.connection.close(1, ErrorCode::CANCEL);
    assert_eq!(server.feed(&[data(1, 5), data(1, 5)].concat()).unwrap(), []);
    assert_eq!(server.sent(), parse(&reset(1, ErrorCode::STREAM_CLOSED)));
}

#[test]
fn headers_after_the_end_of_a_stream_find_it_closed() {
    let mut server = Dialogue::open(Role::Server);
    server
        .feed(&frame(kind::DATA, flag::END_STREAM, 1, &[]))
        .unwrap();
    let closed = was_reset(1, ErrorCode::STREAM_CLOSED);
    assert_eq!(server.feed(&connect(1)).unwrap(), [closed]);
}

#[test]
fn a_request_of_another_method_is_malformed_without_its_scheme_or_path() {
    let (method, scheme) = ((":method", "GET"), (":scheme", "https"));
    for fields in [
        &[method, scheme][..],
        &[method, (":path", "/")],
        &[method, scheme, (":path", "")],
    ] {
        let mut server = Dialogue::new(Role::Server);
        assert_eq!(server.feed(&headers(1, 0, fields)).unwrap(), []);
        assert_eq!(server.sent(), parse(&reset(1, ErrorCode::PROTOCOL_ERROR)));
    }
}
