//! What a peer may not do, although the protocol lets it; and the honest traffic that resembles it.

use super::*;

/// Sends `frames(n)` for n from 1, reading the answers, and returns the n that is refused.
fn flood(mut peer: Dialogue, frames: impl Fn(u32) -> Vec<u8>) -> Option<(u32, Violation)> {
    (1..=3000).find_map(|n| {
        let result = peer.feed(&frames(n));
        peer.connection.close(2 * n + 1, ErrorCode::CANCEL);
        result.err().map(|violation| (n, violation))
    })
}

#[test]
fn floods_of_useless_frames_are_cut_off() {
    type Frames = fn(u32) -> Vec<u8>;
    let floods: [(&str, Frames); 13] = [
        ("PING", |_| frame(kind::PING, 0, 0, &[0; 8])),
        ("PING answers", |_| frame(kind::PING, flag::ACK, 0, &[0; 8])),
        ("SETTINGS", |_| settings(&[])),
        ("GOAWAY", |_| go_away(0, ErrorCode::NO_ERROR)),
        ("PRIORITY", |n| frame(kind::PRIORITY, 0, n, &[0; 5])),
        ("unknown frames", |_| frame(0x77, 0, 0, &[])),
        ("empty DATA", |_| data(1, 0)),
        ("DATA of padding", |_| {
            frame(kind::DATA, flag::PADDED, 1, &[0])
        }),
        ("credit by the byte", |_| window_update(1, 1)),
        ("repeated resets", |_| reset(1, ErrorCode::CANCEL)),
        ("rapid reset", |n| {
            [connect(2 * n + 1), reset(2 * n + 1, ErrorCode::CANCEL)].concat()
        }),
        ("provoked resets", |n| {
            [connect(2 * n + 1), window_update(2 * n + 1, 0)].concat()
        }),
        ("other methods", |n| {
            headers(2 * n + 1, flag::END_STREAM, &[(":method", "GET")])
        }),
    ];
    for (what, frames) in floods {
        let (n, violation) = flood(Dialogue::open(Role::Server), frames).expect(what);
        assert!(
            (400..1100).contains(&n) && violation == Violation::Flood,
            "{what}: {n} {violation}"
        );
    }
}

#[test]
fn honest_cancellations_never_add_up() {
    let mut server = Dialogue::new(Role::Server);
    let mut ids = (1..).step_by(2);
    for _ in 0..50 {
        let burst: Vec<StreamId> = ids.by_ref().take(200).collect();
        server
            .feed(&burst.iter().flat_map(|&id| connect(id)).collect::<Vec<_>>())
            .unwrap();
        for id in burst {
            assert_eq!(server.feed(&reset(id, ErrorCode::CANCEL)).unwrap().len(), 1);
            server.connection.close(id, ErrorCode::CANCEL);
        }
        server.wait(1);
    }
    assert_eq!(server.sent(), []);
}

#[test]
fn resets_of_served_streams_and_credit_for_sent_data_are_free() {
    let mut server = Dialogue::new(Role::Server);
    let mut out = Buffer::new();
    for id in (1..20_000).step_by(2) {
        server.feed(&connect(id)).unwrap();
        connect::respond(&mut server.connection, id, &StatusCode::OK.into());
        server.connection.send(id, 1, &mut out);
        server
            .feed(
                &[
                    window_update(id, 1),
                    window_update(0, 1),
                    reset(id, ErrorCode::CANCEL),
                ]
                .concat(),
            )
            .unwrap();
        server.connection.close(id, ErrorCode::CANCEL);
        server.connection.take_queued(&mut out, BATCH);
        out.clear();
    }
    assert!(server.connection.is_admitting());
}

#[test]
fn streams_past_the_limit_are_refused_and_cancelled_ones_count_until_their_work_ends() {
    let mut server = Dialogue::new(Role::Server);
    let mut ids = (1..).step_by(2);
    for _ in 0..2 {
        let open: Vec<StreamId> = ids.by_ref().take(200).collect();
        for &id in &open {
            assert_eq!(server.feed(&connect(id)).unwrap().len(), 1);
        }
        let extra = ids.next().unwrap();
        assert_eq!(server.feed(&connect(extra)).unwrap(), []);
        assert_eq!(
            server.sent(),
            parse(&reset(extra, ErrorCode::REFUSED_STREAM))
        );
        for id in open {
            server.feed(&reset(id, ErrorCode::CANCEL)).unwrap();
        }
    }

    assert_eq!(server.feed(&connect(ids.next().unwrap())).unwrap(), []);
    server.connection.close(1, ErrorCode::CANCEL);
    assert_eq!(server.feed(&connect(ids.next().unwrap())).unwrap().len(), 1);
    assert_eq!(server.connection.take_refusals(), 3);

    server.connection.go_away(None);
    assert_eq!(server.feed(&connect(ids.next().unwrap())).unwrap(), []);
    assert_eq!(server.connection.take_refusals(), 0, "a drain is no limit");
}

#[test]
fn a_client_keeps_to_the_lower_of_the_two_stream_limits() {
    for (advertised, expected) in [(7, 7), (1000, 100)] {
        let mut client = Dialogue::new(Role::Client);
        client
            .feed(&settings(&[(setting::MAX_CONCURRENT_STREAMS, advertised)]))
            .unwrap();
        assert_eq!(std::iter::from_fn(|| client.request()).count(), expected);
    }
}

#[test]
fn header_blocks_are_bounded_in_bytes_and_in_pieces() {
    let request = |len| {
        headers(
            1,
            0,
            &[CONNECT[0], CONNECT[1], ("baggage", &"a".repeat(len))],
        )
    };
    assert_eq!(
        Dialogue::new(Role::Server)
            .feed(&request(65_000))
            .unwrap()
            .len(),
        1
    );
    assert_eq!(
        Dialogue::new(Role::Server).feed(&request(65_536)),
        Err(Violation::HeadersTooLarge)
    );

    let one_frame = Head {
        len: 65_537,
        kind: kind::HEADERS,
        flags: 0,
        stream: 1,
    }
    .encode();
    assert_eq!(
        Dialogue::new(Role::Server).feed(&one_frame),
        Err(Violation::HeadersTooLarge)
    );

    let pieces = |n| {
        frame(
            if n == 1 {
                kind::HEADERS
            } else {
                kind::CONTINUATION
            },
            0,
            1,
            &[],
        )
    };
    assert_eq!(
        flood(Dialogue::new(Role::Server), pieces),
        Some((18, Violation::HeadersTooLarge))
    );
}

#[test]
fn an_unfinished_header_block_cannot_answer_a_ping() {
    let mut server = Dialogue::new(Role::Server);
    server.feed(&frame(kind::HEADERS, 0, 1, &[])).unwrap();
    server.wait(10);
    server.connection.handle_timeout(server.now).unwrap();
    let ping = server.sent().pop().unwrap();
    assert_eq!(
        server.feed(&frame(kind::PING, flag::ACK, 0, &ping.payload)),
        Err(Violation::Continuation)
    );
}

#[test]
fn answers_that_are_never_read_are_bounded() {
    let mut server = Dialogue::new(Role::Server);
    let pings = frame(kind::PING, 0, 0, &[0; 8]).repeat(100);
    let violation = (0..1000).find_map(|_| {
        server.wait(1);
        server.feed(&pings).err()
    });
    assert_eq!(violation, Some(Violation::Unread));
}

#[test]
fn a_window_of_single_bytes_is_fine() {
    let mut server = Dialogue::open(Role::Server);
    let len = FIRST_STREAM_WINDOW as usize;
    assert_eq!(
        server.feed(&data(1, 1).repeat(len)).unwrap(),
        [Seen::Data(1, vec![7; len], false)]
    );
}

#[test]
fn unread_streams_take_none_of_the_connections_credit() {
    let mut server = Dialogue::new(Role::Server);
    for id in (1..400).step_by(2) {
        server
            .feed(&[connect(id), data(id, FIRST_STREAM_WINDOW as usize)].concat())
            .unwrap();
    }
    let credit = window_update(0, 4 << 20).repeat(12);
    assert_eq!(server.sent(), parse(&credit));
}
