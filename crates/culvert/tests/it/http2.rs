//! An inspected port carries HTTP/2 and gRPC, stream by stream and within limits.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};

use crate::harness::frames::{self, Event, Frames, PREFACE, SETTINGS};
use crate::harness::pair::{Pair, Server};
use crate::harness::wire::{Wire, dial};
use crate::harness::{DEADLINE, pattern};
use crate::rules::{bearer, check_tokens, deny_path, expired_bearer};

pub(crate) const INTERNAL_ERROR: u32 = 2;
const REFUSED_STREAM: u32 = 7;
const CANCEL: u32 = 8;
const RST_STREAM: u8 = 3;

const GRPC: (&str, &str) = ("content-type", "application/grpc");

/// Connects, and gets a first request, stream 1 for both ends, as far as the application.
pub(crate) fn open(pair: &Pair, path: &str) -> (Frames, Frames) {
    let (caller, application) = pair.connect();
    let mut application = Frames::server(application);
    let mut caller = Frames::client(caller);
    caller.request(1, "POST", path, &[GRPC], false);
    application.wire.expect(PREFACE);
    assert_eq!(application.next().field(":path"), Some(path));
    (caller, application)
}

/// Shows that stream 1 is still open in both directions.
#[track_caller]
pub(crate) fn expect_alive(caller: &mut Frames, application: &mut Frames) {
    caller.data(1, "ping", false);
    assert_eq!(application.next(), Event::data(1, "ping", false));
}

#[test]
fn a_grpc_stream_flows_both_ways_and_ends_with_trailers() {
    let pair = Pair::start(&check_tokens());
    let (mut caller, mut application) = open(&pair, "/echo.Echo/Chat");
    application.headers(1, &[(":status", "103"), ("link", "</a>")], false);
    assert_eq!(caller.next().field("link"), Some("</a>"));
    application.headers(1, &[(":status", "200"), GRPC], false);
    let Event::Headers { fields, .. } = caller.next() else {
        panic!()
    };
    assert_eq!(fields.len(), 2, "{fields:?}");
    for _ in 0..3 {
        expect_alive(&mut caller, &mut application);
        application.data(1, "pong", false);
        assert_eq!(caller.next(), Event::data(1, "pong", false));
    }
    caller.headers(1, &[("sum", "3"), ("x-user", "root")], true);
    assert_eq!(
        application.next(),
        Event::Headers {
            stream: 1,
            fields: vec![("sum".into(), "3".into())],
            end: true
        }
    );
    application.headers(1, &[("grpc-status", "0")], true);
    assert_eq!(caller.next().field("grpc-status"), Some("0"));
}

/// Sends a header block that ends its stream, in as many frames as it needs.
fn send_large(frames: &mut Frames, stream: u32, block: &[u8]) {
    let pieces: Vec<_> = block.chunks(16 * 1024).collect();
    for (index, piece) in pieces.iter().enumerate() {
        let (kind, end_stream) = if index == 0 { (1, 1) } else { (9, 0) };
        let end_headers = if index + 1 == pieces.len() { 4 } else { 0 };
        frames.send(kind, end_stream | end_headers, stream, piece);
    }
}

#[test]
fn trailers_past_the_limit_reset_their_stream_alone() {
    let one_field = |size| frames::block(&[("grpc-status", "0"), ("details", &"x".repeat(size))]);
    // A field of 3 KB that enters the table, and a hundred references to it.
    let mut expanding = one_field(3000);
    expanding[frames::block(&[("grpc-status", "0")]).len()] = 0x40;
    let expanding = [expanding, vec![0x80 | 62; 100]].concat();
    let pair = Pair::start(&check_tokens());
    for block in [one_field(70_000), one_field(200_000), expanding] {
        for is_response in [true, false] {
            let (mut caller, mut application) = open(&pair, "/kept");
            caller.request(3, "POST", "/large", &[GRPC], false);
            application.next();
            application.headers(3, &[(":status", "200")], false);
            caller.next();
            let (from, to) = match is_response {
                true => (&mut application, &mut caller),
                false => (&mut caller, &mut application),
            };
            send_large(from, 3, &block);
            let reset = || Event::Reset {
                stream: 3,
                code: INTERNAL_ERROR,
            };
            assert_eq!((to.next(), from.next()), (reset(), reset()));
            expect_alive(&mut caller, &mut application);
        }
    }

    let (mut caller, mut application) = open(&pair, "/within");
    send_large(&mut caller, 1, &one_field(65_000));
    let mut received = 0;
    while received < 65_000 * 5 / 8 {
        let header = application.wire.receive(9);
        assert_ne!(header[3], RST_STREAM);
        let length = usize::from(u16::from_be_bytes([header[1], header[2]]));
        received += application.wire.receive(length).len();
    }
}

#[test]
fn a_head_past_the_limit_gets_431() {
    let pair = Pair::start(&check_tokens());
    let (mut caller, mut application) = open(&pair, "/kept");
    let fields = [
        (":method", "GET"),
        (":scheme", "http"),
        (":authority", "app"),
        (":path", "/"),
        ("large", &"x".repeat(70_000)),
    ];
    send_large(&mut caller, 3, &frames::block(&fields));
    assert_eq!(caller.next().field(":status"), Some("431"));
    expect_alive(&mut caller, &mut application);
}

#[test]
fn each_stream_is_checked_and_denials_look_like_istios() {
    let pair = Pair::start(&(deny_path("/admin") + &check_tokens()));
    let (mut caller, mut application) = open(&pair, "/open");
    let expired = expired_bearer();

    caller.request(3, "GET", "/x/../admin", &[], true);
    assert_eq!(caller.next().field(":status"), Some("403"));
    assert_eq!(caller.next(), Event::data(3, "RBAC: access denied", true));
    caller.request(5, "GET", "/", &[("authorization", &expired)], true);
    assert_eq!(caller.next().field(":status"), Some("401"));
    assert_eq!(caller.next(), Event::data(5, "Jwt is expired", true));
    for (stream, path, token, status, message) in [
        (7, "/admin.Admin/Do", "", "7", "RBAC: access denied"),
        (9, "/", &*expired, "16", "Jwt is expired"),
    ] {
        caller.request(
            stream,
            "POST",
            path,
            &[GRPC, ("authorization", token)],
            true,
        );
        let denial = caller.next();
        assert!(matches!(denial, Event::Headers { end: true, .. }));
        let fields =
            [":status", "grpc-status", "grpc-message"].map(|name| denial.field(name).unwrap());
        assert_eq!(fields, ["200", status, message]);
    }

    caller.request(
        11,
        "GET",
        "/a/./b",
        &[
            ("authorization", &bearer("ann")),
            ("x-user", "root"),
            ("x-team", " a "),
        ],
        true,
    );
    let request = application.next();
    let fields = [
        ":path",
        ":authority",
        "host",
        "x-user",
        "authorization",
        "x-team",
    ]
    .map(|name| request.field(name));
    assert_eq!(
        fields,
        [
            Some("/a/b"),
            Some("app"),
            None,
            Some("ann"),
            None,
            Some("a")
        ]
    );
}

#[test]
fn a_request_has_one_host_and_is_no_connect() {
    let pair = Pair::start(&deny_path("/admin"));
    let (mut caller, mut application) = open(&pair, "/open");
    caller.request(3, "HEAD", "/", &[("host", "internal")], true);
    assert_eq!(caller.next().field(":status"), Some("400"));
    caller.headers(
        5,
        &[
            (":method", "HEAD"),
            (":scheme", "http"),
            (":path", "/"),
            ("host", "only"),
        ],
        true,
    );
    assert_eq!(application.next().field(":authority"), Some("only"));
    caller.headers(7, &[(":method", "CONNECT"), (":authority", "app:80")], true);
    assert_eq!(caller.next().field(":status"), Some("400"));
    expect_alive(&mut caller, &mut application);
}

#[test]
fn resets_are_passed_on_with_their_codes() {
    let pair = Pair::start(&deny_path("/admin"));
    let (mut caller, mut application) = open(&pair, "/open");
    caller.request(3, "GET", "/poll", &[], true);
    application.next();
    caller.reset(3, CANCEL);
    assert_eq!(
        application.next(),
        Event::Reset {
            stream: 3,
            code: CANCEL
        }
    );

    caller.request(5, "GET", "/busy", &[], true);
    application.next();
    application.reset(5, REFUSED_STREAM);
    assert_eq!(
        caller.next(),
        Event::Reset {
            stream: 5,
            code: REFUSED_STREAM
        }
    );

    caller.request(7, "GET", "/cut", &[], true);
    application.next();
    application.headers(7, &[(":status", "200")], false);
    caller.next();
    application.reset(7, 0);
    assert_eq!(caller.next(), Event::Reset { stream: 7, code: 0 });

    application.headers(1, &[(":status", "200")], false);
    caller.next();
    drop(application);
    let reset = std::iter::repeat_with(|| caller.next())
        .find(|event| !matches!(event, Event::GoAway { .. }));
    assert_eq!(
        reset,
        Some(Event::Reset {
            stream: 1,
            code: INTERNAL_ERROR
        })
    );
}

#[test]
fn an_early_answer_arrives_whole_although_the_upload_is_stopped() {
    let pair = Pair::start(&deny_path("/admin"));
    let (mut caller, mut application) = open(&pair, "/upload");
    application.headers(1, &[(":status", "413")], false);
    application.data(1, "too large", true);
    application.reset(1, 0);
    assert_eq!(caller.next().field(":status"), Some("413"));
    assert_eq!(caller.next(), Event::data(1, "too large", true));
    assert_eq!(caller.next(), Event::Reset { stream: 1, code: 0 });
}

/// The bytes of stream 1 that arrive before its end, which must be a clean one.
#[track_caller]
fn count_data(frames: &mut Frames) -> usize {
    let mut total = 0;
    loop {
        match frames.next() {
            Event::Data { text, end, .. } => {
                total += text.len();
                if end {
                    return total;
                }
            }
            Event::Headers { .. } | Event::GoAway { .. } => {}
            cut => panic!("{cut:?} after {total} bytes"),
        }
    }
}

#[test]
fn an_upload_that_was_answered_early_arrives_whole_after_its_caller_has_left() {
    let pair = Pair::start(&deny_path("/admin"));
    let (mut caller, mut application) = open(&pair, "/upload");
    application.headers(1, &[(":status", "202")], true);
    assert_eq!(caller.next().field(":status"), Some("202"));
    // More than the application's window, and less than the proxy's.
    (1..=8).for_each(|piece| caller.data(1, &"x".repeat(15_000), piece == 8));
    caller.wire.finish();
    while caller.next() != Event::Closed {}

    for stream in [0, 1] {
        application.send(frames::WINDOW_UPDATE, 0, stream, &[0, 1, 0, 0]);
    }
    assert_eq!(count_data(&mut application), 120_000);
}

#[test]
fn a_slow_reader_gets_all_of_the_last_response_before_a_goaway() {
    let server = Server::start(&deny_path("/admin"));
    let address = server.proxy.listener("plaintext");
    let caller = Wire::new(dial(address, |socket| socket.set_recv_buffer_size(4096)));
    let mut caller = Frames::client(caller);
    let mut application = Frames::server(server.application.accept());
    caller.request(1, "GET", "/", &[], true);
    application.wire.expect(PREFACE);
    application.next();
    application.send(frames::GOAWAY, 0, 0, &[0, 0, 0, 1, 0, 0, 0, 0]);
    // The second GOAWAY follows the answer to a ping.
    for _ in 0..2 {
        assert_eq!(caller.next(), Event::GoAway { code: 0 });
    }
    application.headers(1, &[(":status", "200")], false);
    (1..=4).for_each(|piece| application.data(1, &"x".repeat(15_000), piece == 4));

    // Longer than a closing HTTP/1 connection is read for.
    std::thread::sleep(Duration::from_millis(2500));
    caller.send(frames::WINDOW_UPDATE, 0, 0, &[0, 0, 16, 0]);
    assert_eq!(count_data(&mut caller), 60_000);
}

#[test]
fn the_applications_goaway_is_passed_on_and_a_crossing_request_is_served() {
    let pair = Pair::start(&deny_path("/admin"));
    let (mut caller, mut application) = open(&pair, "/open");
    application.send(frames::GOAWAY, 0, 0, &[0, 0, 0, 1, 0, 0, 0, 0]);
    assert_eq!(caller.next(), Event::GoAway { code: 0 });
    caller.request(3, "GET", "/crossing", &[], true);
    let mut second = Frames::server(pair.server.application.accept());
    second.wire.expect(PREFACE);
    assert_eq!(second.next().field(":path"), Some("/crossing"));
    // The tunnel, and both connections to the application.
    assert_eq!(pair.server.proxy.limit_metric("used", "connections"), 3);
    expect_alive(&mut caller, &mut application);
}

#[test]
fn a_drain_says_goaway_and_lets_streams_finish() {
    let mut pair = Pair::start(&deny_path("/admin"));
    let (mut caller, mut application) = open(&pair, "/open");
    pair.server.proxy.terminate();
    assert_eq!(caller.next(), Event::GoAway { code: 0 });
    caller.data(1, "last", true);
    assert_eq!(application.next(), Event::data(1, "last", true));
    application.headers(1, &[(":status", "204")], true);
    let events: Vec<_> = std::iter::repeat_with(|| caller.next())
        .take_while(|event| *event != Event::Closed)
        .collect();
    assert!(
        events
            .iter()
            .any(|event| matches!(event, Event::Headers { end: true, .. })),
        "{events:?}"
    );
    drop((caller, application));
    assert!(pair.server.proxy.wait_for_exit().success());
}

#[test]
fn a_reset_is_passed_on_although_every_buffer_is_full() {
    for by_caller in [true, false] {
        let pair = Pair::start(&deny_path("/admin"));
        let (mut caller, mut application) = open(&pair, "/open");
        application.headers(1, &[(":status", "200")], false);
        caller.next();
        let (sender, receiver) = match by_caller {
            true => (&mut caller, &mut application),
            false => (&mut application, &mut caller),
        };
        // The receiver gives no credit, so half of this has to wait.
        (0..8).for_each(|_| sender.data(1, &"x".repeat(16_000), false));
        sender.reset(1, CANCEL);
        let end = std::iter::repeat_with(|| receiver.next())
            .find(|event| !matches!(event, Event::Data { .. }));
        assert_eq!(
            end,
            Some(Event::Reset {
                stream: 1,
                code: CANCEL
            })
        );
        pair.server.proxy.wait_for_use("buffered_bytes", 0);
    }
}

#[test]
fn requests_wait_for_the_applications_stream_limit_and_cancelled_ones_vanish() {
    let pair = Pair::start(&deny_path("/admin"));
    let (mut caller, mut application) = open(&pair, "/open");
    let one_stream_at_most = [0, 3, 0, 0, 0, 1];
    application.send(SETTINGS, 0, 0, &one_stream_at_most);
    application.headers(1, &[(":status", "200")], false);
    caller.next();

    for (stream, path) in [(3, "/cancelled"), (5, "/second"), (7, "/third")] {
        caller.request(stream, "GET", path, &[], true);
    }
    expect_alive(&mut caller, &mut application);
    caller.reset(3, CANCEL);
    caller.data(1, "last", true);
    assert_eq!(application.next(), Event::data(1, "last", true));
    application.data(1, "", true);
    for (stream, path) in [(3, "/second"), (5, "/third")] {
        assert_eq!(application.next().field(":path"), Some(path));
        application.headers(stream, &[(":status", "204")], true);
    }
}

#[tokio::test]
async fn large_bodies_pass_while_other_streams_are_stalled() {
    let pair = Pair::start(&deny_path("/admin"));
    let (caller, application) = pair.connect();
    let asynchronous = |wire: &Wire| {
        let stream = wire.stream().try_clone().unwrap();
        stream.set_nonblocking(true).unwrap();
        tokio::net::TcpStream::from_std(stream).unwrap()
    };
    let (caller, application) = (asynchronous(&caller), asynchronous(&application));
    let body = Bytes::from(pattern(3_000_001, 4));

    // Echoes `/echo`, and never reads any other request.
    tokio::spawn(async move {
        let mut builder = h2::server::Builder::new();
        let mut connection = builder
            .initial_connection_window_size(1 << 30)
            .handshake(application)
            .await
            .unwrap();
        let mut stalled = Vec::new();
        while let Some(Ok((request, mut respond))) = connection.accept().await {
            if request.uri().path() != "/echo" {
                stalled.push((request, respond));
                continue;
            }
            tokio::spawn(async move {
                let received = read_all(request.into_body()).await;
                respond
                    .send_response(Response::new(()), false)
                    .unwrap()
                    .send_data(Bytes::from(received), true)
                    .unwrap();
            });
        }
    });
    let exchange = async {
        let (mut sender, connection) = h2::client::handshake(caller).await.unwrap();
        tokio::spawn(connection);
        let mut open = Vec::new();
        for path in ["/stall"; 40].into_iter().chain(["/echo"]) {
            sender = sender.ready().await.unwrap();
            let request = Request::post(format!("http://app{path}")).body(()).unwrap();
            let (response, mut upload) = sender.send_request(request, false).unwrap();
            upload.send_data(body.clone(), true).unwrap();
            open.push((response, upload));
        }
        read_all(open.pop().unwrap().0.await.unwrap().into_body()).await
    };
    assert!(tokio::time::timeout(DEADLINE, exchange).await.unwrap() == body);
}

async fn read_all(mut body: h2::RecvStream) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let Some(data) = body.data().await {
        let data = data.unwrap();
        body.flow_control().release_capacity(data.len()).unwrap();
        bytes.extend_from_slice(&data);
    }
    bytes
}
