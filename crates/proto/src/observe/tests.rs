//! Dialogues, each followed whole and then with a copy of the parser made at every byte.

use std::time::{Duration, Instant};

use super::*;
use crate::Role::{self, Client, Server};
use crate::h2::{PREFACE, flag, kind};
use crate::head::Head;
use crate::sniff::Protocol;
use crate::stats::ResponseFlag;

const GET: &str = "GET /a HTTP/1.1\r\nHost: h\r\n\r\n";
const OK: &str = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi";
const END: u8 = flag::END_HEADERS | flag::END_STREAM;

/// Each request as `PATH STATUS GRPC-STATUS FLAG REQUEST-BYTES RESPONSE-BYTES`, and then any stop.
/// An empty step ends its side.
fn follow(steps: &[(Role, impl AsRef<[u8]>)]) -> Vec<String> {
    let run = |size: usize| {
        let (mut parser, mut lines) = (Parser::new(Detail::OutcomesWithHeads), Vec::new());
        let turn = &mut Turn {
            now: Instant::now(),
            head: &mut Head::default(),
            on_event: &mut |event| lines.extend(describe(&event)),
        };
        let result = steps.iter().try_for_each(|(from, bytes)| {
            if bytes.as_ref().is_empty() {
                parser.handle_end(*from, turn);
            }
            bytes.as_ref().chunks(size).try_for_each(|piece| {
                let now = Instant::now();
                parser = culvert_codec::decode(&culvert_codec::encode(&parser, now), now).unwrap();
                parser.handle_data(*from, piece, turn)
            })
        });
        parser.close(Server, turn);
        assert_eq!(parser.held_bytes(), 0);
        lines.extend(result.err().map(|stop| format!("{stop:?}")));
        lines
    };
    let whole = run(usize::MAX);
    // A server's first write is taken for a greeting unless a frame's head comes at once.
    let least = if steps[0].0 == Server { 9 } else { 1 };
    for size in least..20 {
        assert_eq!(run(size), whole, "in pieces of {size}");
    }
    whole
}

fn describe(event: &Event<'_>) -> Option<String> {
    let Event::Complete(stats, head) = event else {
        return None;
    };
    Some(format!(
        "{} {} {} {} {} {}",
        head.unwrap().path().escape_ascii(),
        stats.status,
        stats.grpc_outcome().map_or("-".into(), |it| it.to_string()),
        stats.flag.map_or("-", ResponseFlag::as_str),
        stats.request_bytes,
        stats.response_bytes
    ))
}

fn line(start: &str, request: &[impl AsRef<[u8]>], response: &[impl AsRef<[u8]>]) -> String {
    let request: usize = request.iter().map(|it| it.as_ref().len()).sum();
    let response: usize = response.iter().map(|it| it.as_ref().len()).sum();
    format!("{start} {request} {response}")
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let len = (payload.len() as u32).to_be_bytes();
    [&len[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Another encoder's blocks, which use its dynamic table.
fn encoder() -> impl FnMut(&[(&str, &str)]) -> Vec<u8> {
    let mut encoder = loona_hpack::Encoder::new();
    move |fields| encoder.encode(fields.iter().map(|it| (it.0.as_bytes(), it.1.as_bytes())))
}

#[test]
fn pipelined_responses_of_every_framing_find_their_requests() {
    let head = "HEAD /b HTTP/1.1\r\n\r\n";
    let post = "POST /c HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\nA: b\r\n\r\n";
    let bodiless = "HTTP/1.1 404 Not Found\r\nContent-Length: 9\r\n\r\n";
    let chunked = "HTTP/1.1 100 Continue\r\n\r\n\
                   HTTP/1.1 201 Created\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n";
    let until_close = "HTTP/1.0 500 Oops\r\n\r\nHTTP/1.1 200 OK\r\n\r\n";
    let requests = [GET, head, post, "\r\n", GET].concat();
    let responses = [OK, bodiless, chunked, until_close].concat();
    assert_eq!(
        follow(&[(Client, &*requests), (Server, &responses), (Server, "")]),
        [
            line("/a 200 - -", &[GET], &[OK]),
            line("/b 404 - -", &[head], &[bodiless]),
            line("/c 201 - -", &[post], &[chunked]),
            line("/a 500 - -", &[GET], &[until_close]),
        ]
    );
}

#[test]
fn an_upload_may_outlast_its_response() {
    let put = "PUT /u HTTP/1.1\r\nContent-Length: 4\r\n\r\nab";
    let steps = [(Client, put), (Server, OK), (Client, "cd")];
    assert_eq!(
        follow(&[&steps[..], &[(Client, GET), (Server, OK)]].concat()),
        [
            line("/u 200 - -", &[put], &[OK]),
            line("/a 200 - -", &[GET], &[OK])
        ]
    );
}

#[test]
fn a_cut_request_is_put_down_to_the_side_that_ended_first() {
    let cut = &OK[..OK.len() - 1];
    assert_eq!(
        follow(&[(Client, GET), (Server, cut), (Server, "")]),
        [line("/a 200 - UC", &[GET], &[cut])]
    );
    assert_eq!(
        follow(&[(Client, GET), (Client, ""), (Server, "")]),
        [line("/a 0 - DC", &[GET], &[""])]
    );
    assert_eq!(
        follow(&[(Client, GET), (Client, ""), (Server, OK)]),
        [line("/a 200 - -", &[GET], &[OK])]
    );
}

#[test]
fn an_upgraded_connection_is_one_request_however_its_bytes_look() {
    let switch = "HTTP/1.1 101 Switching\r\nUpgrade: websocket\r\n\r\n";
    assert_eq!(
        follow(&[(Client, GET), (Server, switch), (Client, GET), (Server, OK)]),
        [line("/a 101 - -", &[GET, GET], &[switch, OK])]
    );
}

#[test]
fn http2_is_followed_after_an_upgrade_to_it() {
    let switch = b"HTTP/1.1 101 Switching\r\nUpgrade: h2c\r\n\r\n".to_vec();
    let ok = |stream| frame(kind::HEADERS, END, stream, b"\x88");
    let next = frame(kind::HEADERS, END, 3, b"\x82\x84");
    let steps = [
        (Client, GET.into()),
        (Server, [switch.clone(), ok(1)].concat()),
        (Client, [PREFACE, &next].concat()),
        (Server, ok(3)),
    ];
    assert_eq!(
        follow(&steps),
        [
            line("/a 200 - -", &[GET], &[switch, ok(1)]),
            line("/ 200 - -", &[next], &[ok(3)])
        ]
    );
}

#[test]
fn upgrades_are_followed_where_only_requests_are_wanted() {
    let http2 = [PREFACE, &frame(kind::HEADERS, END, 3, b"\x82\x84")].concat();
    for (protocol, then, expected) in [("h2c", &http2[..], 2), ("websocket", b"\x81\0", 1)] {
        let (mut parser, mut requests) = (Parser::new(Detail::Requests), 0);
        let turn = &mut Turn {
            now: Instant::now(),
            head: &mut Head::default(),
            on_event: &mut |event| requests += usize::from(matches!(event, Event::Request(_))),
        };
        let switch = format!("HTTP/1.1 101 Switching\r\nUpgrade: {protocol}\r\n\r\n");
        let (get, switch) = (GET.as_bytes(), switch.as_bytes());
        for (from, bytes) in [(Client, get), (Server, switch), (Client, then)] {
            assert_eq!(parser.handle_data(from, bytes, turn), Ok(()), "{protocol}");
        }
        assert_eq!(requests, expected);
    }
}

#[test]
fn streams_end_in_any_order_with_their_own_statuses_and_sizes() {
    let (mut client, mut server) = (encoder(), encoder());
    let mut call = |path| client(&[(":path", path), ("content-type", "application/grpc")]);
    let [one, three, five, seven] = ["/1", "/3", "/5", "/7"].map(&mut call);
    let one = [
        frame(kind::HEADERS, flag::END_HEADERS, 1, &one),
        frame(kind::DATA, flag::END_STREAM, 1, b"hello"),
    ];
    let padded = [&[2, 0, 0, 0, 0, 9], &three[..3], &[0, 0]].concat();
    let three = [
        frame(kind::HEADERS, flag::PADDED | flag::PRIORITY, 3, &padded),
        frame(kind::CONTINUATION, flag::END_HEADERS, 3, &three[3..]),
    ];
    let five = [frame(kind::HEADERS, END, 5, &five)];
    let seven = [frame(kind::HEADERS, END, 7, &seven)];

    // The promise fills the table that later blocks refer to.
    let promise = [vec![0, 0, 0, 2], server(&[("grpc-status", "5")])].concat();
    let promise = frame(kind::PUSH_PROMISE, flag::END_HEADERS, 1, &promise);
    let mut headers = |flags, stream, fields| frame(kind::HEADERS, flags, stream, &server(fields));
    let to_three = [headers(END, 3, &[(":status", "200"), ("grpc-status", "5")])];
    let to_one = [
        headers(flag::END_HEADERS, 1, &[(":status", "103")]),
        headers(flag::END_HEADERS, 1, &[(":status", "200")]),
        frame(kind::DATA, 0, 1, b"world!"),
        headers(END, 1, &[("grpc-status", "0")]),
    ];
    let reset = |stream| frame(kind::RST_STREAM, 0, stream, &[0, 0, 0, 8]);
    let steps = [
        (Server, frame(kind::SETTINGS, 0, 0, b"")),
        (Client, PREFACE.to_vec()),
        (Client, [&one[..], &three, &five, &seven].concat().concat()),
        (
            Server,
            [promise, to_three.concat(), to_one.concat()].concat(),
        ),
        (Client, reset(7)),
        (Server, [reset(5), reset(1)].concat()),
    ];
    assert_eq!(
        follow(&steps),
        [
            line("/3 200 5 -", &three, &to_three),
            line("/1 200 0 -", &one, &to_one),
            line("/7 0 - DR", &seven, &[""]),
            line("/5 0 - UR", &five, &[""]),
        ]
    );
}

#[test]
fn what_cannot_be_followed_is_not_reported() {
    let not_http = format!("{:?}", Stop::NotHttp(Protocol::Other));
    let smuggled = "POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n";
    assert_eq!(follow(&[(Client, "*1\r\n$4\r\nPING\r\n")]), [&*not_http]);
    assert_eq!(follow(&[(Server, "220 mail ready\r\n")]), [&*not_http]);
    assert_eq!(follow(&[(Client, smuggled), (Server, OK)]), ["Malformed"]);
    assert_eq!(follow(&[(Client, GET), (Server, "hello\n")]), ["Malformed"]);
    let stray = frame(kind::CONTINUATION, END, 1, b"\x82");
    assert_eq!(
        follow(&[(Client, PREFACE), (Client, &stray)]),
        ["Malformed"]
    );
    let value = "x".repeat(1000);
    let large = frame(kind::HEADERS, END, 1, &encoder()(&[("a", &*value); 70]));
    assert_eq!(
        follow(&[(Client, PREFACE), (Client, &large)]),
        ["HeadTooLarge"]
    );
}

#[test]
fn memory_is_bounded_and_given_back_between_requests() {
    let (start, mut waits) = (Instant::now(), Vec::new());
    let mut feed = |parser: &mut Parser, from, text: &str, seconds| {
        let now = start + Duration::from_secs(seconds);
        let on_event = &mut |event: Event<'_>| {
            if let Event::Complete(stats, _) = event {
                waits.push((now - stats.started).as_secs());
            }
        };
        let head = &mut Head::default();
        parser.handle_data(
            from,
            text.as_bytes(),
            &mut Turn {
                now,
                head,
                on_event,
            },
        )
    };
    let parser = &mut Parser::new(Detail::Outcomes);
    let steps = [
        (Client, GET, 0),
        (Server, OK, 1),
        (Client, "\r\n", 1),
        (Client, &GET[..5], 10),
        (Client, &GET[5..], 11),
        (Server, OK, 13),
    ];
    for (from, text, seconds) in steps {
        feed(parser, from, text, seconds).unwrap();
    }
    assert_eq!(parser.held_bytes(), 0);

    let endless = format!("GET / HTTP/1.1\r\nA: {}", "a".repeat(70_000));
    let stop = feed(&mut parser.clone(), Client, &endless, 20);
    assert_eq!(stop, Err(Stop::HeadTooLarge));
    feed(parser, Client, &GET.repeat(30_000), 20).unwrap();
    let stop = feed(parser, Client, &GET.repeat(100_000), 20);
    assert_eq!((stop, parser.held_bytes()), (Err(Stop::TooManyRequests), 0));
    assert_eq!(waits, [1, 3]);
}
