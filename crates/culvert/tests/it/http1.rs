//! An inspected port carries what HTTP/1 applications do.

use std::io::{ErrorKind, Write};
use std::time::Duration;

use crate::harness::pair::{Pair, Server};
use crate::harness::wire::{End, Wire, converse, exchange_bulk};
use crate::harness::{CLIENT, eventually, pattern};
use crate::rules::deny_path;

pub(crate) const WEBSOCKET_REQUEST: &str = "GET /chat HTTP/1.1\r\nHost: app\r\nConnection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n\r\n";
pub(crate) const WEBSOCKET_RESPONSE: &str =
    "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";

fn inspected() -> (Pair, Wire, Wire) {
    let pair = Pair::start(&deny_path("/admin"));
    let (caller, application) = pair.connect();
    (pair, caller, application)
}

/// Returns how many mebibytes were taken before the writer had to wait.
fn write_until_stalled(wire: &mut Wire) -> usize {
    let patience = Some(Duration::from_millis(300));
    wire.stream().set_write_timeout(patience).unwrap();
    let block = vec![0; 1 << 20];
    (0..256)
        .take_while(|_| wire.write_all(&block).is_ok())
        .count()
}

#[test]
fn heads_keep_their_case_and_order_and_gain_only_istios_headers() {
    let (_pair, mut caller, mut application) = inspected();
    let request = "GET /a?b=%2f HTTP/1.1\r\nX-Zebra: 1\r\nHOST: app\r\nTE: trailers\r\nx-Ant: 2\r\nx-ANT: 3\r\n";
    caller.send(format!("{request}\r\n"));
    let received = application.head();
    let added = received
        .head
        .strip_prefix(request)
        .unwrap_or_else(|| panic!("{received:?}"));
    let mut added: Vec<_> = added
        .lines()
        .map(|line| line.split(':').next().unwrap())
        .collect();
    added.sort();
    assert_eq!(
        added,
        [
            "x-forwarded-client-cert",
            "x-forwarded-proto",
            "x-request-id"
        ]
    );
    assert!(
        received
            .header("x-forwarded-client-cert")
            .unwrap()
            .contains(CLIENT)
    );

    let response = "HTTP/1.1 200 Fine\r\nX-Zebra: 1\r\nCONTENT-length: 2\r\nx-Ant: 2\r\n\r\nok";
    application.send(response);
    caller.expect(response);
}

#[test]
fn pipelined_requests_are_each_checked_and_answered_in_order() {
    let (_pair, mut caller, mut application) = inspected();
    caller.send(
        "POST /1 HTTP/1.1\r\nHost: app\r\nContent-Length: 3\r\n\r\none\
         GET /admin HTTP/1.1\r\nHost: app\r\n\r\n\
         POST /2 HTTP/1.1\r\nHost: app\r\nTransfer-Encoding: chunked\r\n\r\n3\r\ntwo\r\n0\r\n\r\n\
         \r\nGET /admin/2 HTTP/1.1\r\nHost: app\r\n\r\n\
         GET /3 HTTP/1.1\r\nHost: app\r\n\r\n",
    );
    caller.finish();
    assert_eq!(
        [(); 3].map(|()| application.serve().body),
        ["one", "two", ""]
    );
    let denied = "RBAC: access denied";
    assert_eq!(
        [(); 5].map(|()| caller.message().body),
        [
            "POST /1 HTTP/1.1",
            denied,
            "POST /2 HTTP/1.1",
            denied,
            "GET /3 HTTP/1.1"
        ]
    );
    caller.expect_end(End::Fin);
    application.expect_end(End::Fin);
}

#[test]
fn a_connection_is_kept_across_a_pause_and_closes_when_the_application_does() {
    let (_pair, mut caller, mut application) = inspected();
    // The pauses are long enough for the proxy to give up its buffers, between and within heads.
    for pause in [0, 700] {
        caller.send("GET / HTTP/1.1\r\nHo");
        std::thread::sleep(Duration::from_millis(pause));
        caller.send("st: app\r\n\r\n");
        application.serve();
        assert_eq!(caller.message().status(), 200);
    }
    drop(application);
    caller.expect_end(End::Fin);
}

#[test]
fn a_request_that_crosses_the_applications_close_gets_a_new_connection() {
    let (pair, mut caller, mut application) = inspected();
    caller.send("GET /1 HTTP/1.1\r\nHost: app\r\n\r\nGET /2 HTTP/1.1\r\n");
    application.serve();
    caller.message();
    application.finish();
    // An answer in between shows that the proxy has had a turn since the close.
    assert_eq!(pair.server.call_in_plaintext().get("/admin").status(), 403);
    pair.server.application.accept().expect_nothing();

    caller.send("Host: app\r\n\r\n");
    pair.server.application.accept().serve();
    assert_eq!(caller.message().body, "GET /2 HTTP/1.1");
}

#[test]
fn responses_without_a_body_keep_the_connection_in_step() {
    let (_pair, mut caller, mut application) = inspected();
    for (method, response) in [
        ("HEAD", "HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n"),
        ("GET", "HTTP/1.1 204 No Content\r\n\r\n"),
        ("GET", "HTTP/1.1 304 Not Modified\r\nETag: \"a\"\r\n\r\n"),
    ] {
        caller.send(format!("{method} / HTTP/1.1\r\nHost: app\r\n\r\n"));
        application.message();
        application.send(response);
        caller.expect(response);
    }
    caller.send("HEAD /admin HTTP/1.1\r\nHost: app\r\n\r\n");
    assert_eq!(caller.head().status(), 403);
    assert_eq!(caller.get("/admin").status(), 403);
}

#[test]
fn an_http_1_0_application_is_still_sent_whole_bodies() {
    let (_pair, mut caller, mut application) = inspected();
    caller.send_get("/");
    application.message();
    application.send("HTTP/1.0 200 OK\r\nConnection: keep-alive\r\nContent-Length: 0\r\n\r\n");
    caller.message();
    caller.send(
        "POST / HTTP/1.1\r\nHost: app\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n",
    );
    assert_eq!(application.message().body, "hi");
}

#[test]
fn chunks_stream_both_ways_at_once_and_end_with_trailers() {
    let (_pair, mut caller, mut application) = inspected();
    caller
        .send("POST / HTTP/1.1\r\nHost: app\r\nTransfer-Encoding: chunked\r\nTrailer: sum\r\n\r\n");
    assert_eq!(application.head().header("te"), None);
    application.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\nTrailer: result\r\n\r\n");
    caller.head();
    for _ in 0..3 {
        caller.send("1;ext=1\r\n?\r\n");
        application.expect("1\r\n?\r\n");
        application.send("1\r\n!\r\n");
        caller.expect("1\r\n!\r\n");
    }
    caller.send("0\r\nsum: 3\r\n\r\n");
    application.expect("0\r\nsum: 3\r\n\r\n");
    application.send("0\r\nresult: good\r\n\r\n");
    caller.expect("0\r\nresult: good\r\n\r\n");
    assert_eq!(caller.get("/admin").status(), 403);
}

#[test]
fn trailers_need_no_announcement() {
    let (_pair, mut caller, mut application) = inspected();
    let body = "x".repeat(30_000);
    let chunks = format!("{:x}\r\n{body}\r\n0\r\n", body.len());
    for _ in 0..2 {
        caller.send(format!(
            "POST / HTTP/1.1\r\nHost: app\r\nTransfer-Encoding: chunked\r\n\r\n\
             {chunks}sum: 3\r\nhost: other\r\nx-forwarded-client-cert: forged\r\n\r\n"
        ));
        let request = application.message();
        assert_eq!((&request.body, &*request.trailers), (&body, "sum: 3\r\n"));
        application.send(format!(
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n{chunks}result: good\r\n\r\n"
        ));
        let response = caller.message();
        assert_eq!(
            (&response.body, &*response.trailers),
            (&body, "result: good\r\n")
        );
    }
    assert_eq!(caller.get("/admin").status(), 403);
}

#[test]
fn informational_responses_are_passed_on_as_they_come() {
    let (_pair, mut caller, mut application) = inspected();
    let processing = "HTTP/1.1 102 Processing\r\n\r\n";
    let hints = "HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n";
    caller.send_get("/");
    application.head();
    application.send(processing);
    caller.expect(processing);
    application.send(format!("{hints}HTTP/1.1 204 No Content\r\n\r\n"));
    caller.expect(hints);
    assert_eq!(caller.message().status(), 204);
}

#[test]
fn an_http_1_0_client_gets_no_informational_response_and_no_trailers() {
    let (_pair, mut caller, mut application) = inspected();
    caller.send("GET / HTTP/1.0\r\nHost: app\r\n\r\n");
    application.head();
    application.send(
        "HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n\
         4\r\nbody\r\n0\r\nsum: 1\r\n\r\n",
    );
    assert_eq!(caller.head().status(), 200);
    assert_eq!(caller.rest(), ("body".into(), End::Fin));
}

#[test]
fn a_folded_response_header_arrives_on_one_line() {
    let (_pair, mut caller, mut application) = inspected();
    caller.send_get("/");
    application.head();
    application.send("HTTP/1.1 200 OK\r\nPolicy: a;\r\n  b\r\nContent-Length: 0\r\n\r\n");
    assert_eq!(caller.message().header("policy"), Some("a; b"));
}

#[test]
fn a_folded_request_header_and_a_raw_byte_in_a_query_pass() {
    let (_pair, mut caller, mut application) = inspected();
    caller.send(b"GET /?q=caf\xe9 HTTP/1.1\r\nPolicy: a;\r\n\tb\r\nHost: app\r\n\r\n");
    application.expect(b"GET /?q=caf\xe9 HTTP/1.1\r\nPolicy: a; b\r\nHost: app\r\n");
}

#[test]
fn a_response_head_may_have_many_lines_and_many_bytes() {
    let (_pair, mut caller, mut application) = inspected();
    caller.send_get("/");
    application.head();
    let cookies = format!("Set-Cookie: a={}\r\n", "b".repeat(100)).repeat(700);
    let response = format!("HTTP/1.1 200 OK\r\n{cookies}Content-Length: 2\r\n\r\nok");
    application.send(&response);
    caller.expect(&response);
}

#[test]
fn large_bodies_arrive_intact() {
    let (_pair, mut caller, mut application) = inspected();
    let length = 12 * 1024 * 1024 + 17;
    caller.send(format!(
        "PUT / HTTP/1.1\r\nHost: app\r\nContent-Length: {length}\r\n\r\n"
    ));
    application.head();
    application.send(format!(
        "HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n"
    ));
    caller.head();
    exchange_bulk(&mut caller, &mut application, length);
    assert_eq!(caller.get("/admin").status(), 403);
}

#[test]
fn a_reader_that_stops_holds_up_the_sender_and_its_reset_frees_both() {
    let (_pair, mut caller, mut application) = inspected();
    caller.send_get("/endless");
    application.message();
    application.send("HTTP/1.1 200 OK\r\nContent-Length: 1000000000000\r\n\r\n");
    let mebibytes = write_until_stalled(&mut application);
    assert!(mebibytes < 64, "{mebibytes} MiB were buffered");
    caller.reset();
    eventually("the application to be cut off", || {
        application
            .write(b"more")
            .err()
            .filter(|error| error.kind() != ErrorKind::WouldBlock)
    });
}

#[test]
fn the_application_decides_on_100_continue() {
    let (pair, mut caller, mut application) = inspected();
    let head =
        "PUT /file HTTP/1.1\r\nHost: app\r\nExpect: 100-continue\r\nContent-Length: 4\r\n\r\n";
    caller.send(head);
    assert_eq!(application.head().header("expect"), Some("100-continue"));
    application.send("HTTP/1.1 100 Continue\r\n\r\n");
    assert_eq!(caller.head().status(), 100);
    caller.send("body");
    application.expect("body");
    application.send("HTTP/1.1 204 No Content\r\n\r\n");
    assert_eq!(caller.head().status(), 204);

    caller.send(head);
    application.head();
    application.send("HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n");
    assert_eq!(caller.head().status(), 413);
    caller.expect_end(End::Fin);

    let (mut impatient, mut application) = pair.connect();
    impatient.send(head);
    application.head();
    impatient.send("body");
    application.expect("body");

    let (mut denied, mut application) = pair.connect();
    denied.send(head.replace("/file", "/admin"));
    assert_eq!(denied.message().status(), 403);
    application.expect_nothing();
}

#[test]
fn a_denial_reaches_a_caller_that_is_still_uploading() {
    let (_pair, mut caller, mut application) = inspected();
    caller.send("PUT /admin HTTP/1.1\r\nHost: app\r\nContent-Length: 1000000\r\n\r\n");
    caller.offer(pattern(1_000_000, 0));
    let response = caller.message();
    assert_eq!(
        (response.status(), response.header("connection")),
        (403, Some("close"))
    );
    application.expect_nothing();
}

#[test]
fn an_early_answer_is_not_lost_to_the_reset_that_follows_it() {
    let answer = "HTTP/1.1 413 Too Large\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";
    for policies in [deny_path("/admin"), String::new()] {
        let server = Server::start(&policies);
        let (mut caller, mut application) =
            (server.call_in_plaintext(), server.application.accept());
        caller.send("PUT / HTTP/1.1\r\nHost: app\r\nContent-Length: 1000000000000\r\n\r\n");
        application.head();
        write_until_stalled(&mut caller);
        application.send(answer);
        // Closing with unread data is a reset.
        drop(application);
        caller.expect(answer);
    }
}

#[test]
fn an_early_answer_does_not_cut_the_end_off_an_upload() {
    let server = Server::start(&deny_path("/admin"));
    let next = "GET /next HTTP/1.1\r\nHost: app\r\n\r\n";
    for (connection, then) in [("keep-alive", next), ("keep-alive", ""), ("close", "")] {
        let (mut caller, mut application) =
            (server.call_in_plaintext(), server.application.accept());
        caller.send(format!(
            "PUT / HTTP/1.1\r\nHost: app\r\nConnection: {connection}\r\nTransfer-Encoding: chunked\r\n\r\n"
        ));
        application.head();
        application.send("HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n");
        assert_eq!(caller.message().status(), 202);

        // Until the sockets are full, so that the proxy has read the body's end and still holds it.
        let (chunk, mut sent) = ("x".repeat(0x8000), 0);
        while application.comes_to_hold(sent) {
            caller.send(format!("8000\r\n{chunk}\r\n"));
            sent += chunk.len();
        }
        caller.send(format!("0\r\n\r\n{then}"));
        if then.is_empty() {
            caller.finish();
        }
        // Longer than the proxy keeps its buffers for a quiet connection.
        std::thread::sleep(Duration::from_millis(600));

        let chunks = std::iter::from_fn(|| application.chunk());
        assert_eq!(chunks.map(|chunk| chunk.len()).sum::<usize>(), sent);
        application.expect("\r\n");
        match then {
            "" => application.expect_end(End::Fin),
            _ => assert_eq!(application.serve().start_line(), "GET /next HTTP/1.1"),
        }
    }
}

#[test]
fn a_websocket_carries_bytes_sent_right_behind_its_handshake() {
    let (_pair, mut caller, mut application) = inspected();
    caller.send(format!("{WEBSOCKET_REQUEST}early"));
    let request = application.head();
    assert_eq!(request.header("upgrade"), Some("websocket"));
    assert!(
        request
            .header("connection")
            .unwrap()
            .to_lowercase()
            .contains("upgrade")
    );
    application.send(format!("{WEBSOCKET_RESPONSE}hello"));
    caller.expect(format!("{WEBSOCKET_RESPONSE}hello"));
    application.expect("early");
    exchange_bulk(&mut caller, &mut application, 3_000_001);
    converse(&mut caller, &mut application);
    caller.finish();
    application.expect_end(End::Fin);
    application.send("bye");
    caller.expect("bye");
    application.reset();
    caller.expect_end(End::Reset);
}

#[test]
fn a_cut_response_never_looks_complete() {
    let pair = Pair::start(&deny_path("/admin"));
    for (version, start, with_reset) in [
        (
            "1.1",
            "HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\npart",
            false,
        ),
        (
            "1.1",
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\npart\r\n",
            false,
        ),
        (
            "1.0",
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\npart\r\n",
            false,
        ),
        ("1.1", "HTTP/1.1 200 OK\r\n\r\npart", true),
        ("1.0", "HTTP/1.0 200 OK\r\n\r\npart", true),
    ] {
        let (mut caller, mut application) = pair.connect();
        caller.send(format!("GET / HTTP/{version}\r\nHost: app\r\n\r\n"));
        application.message();
        application.send(start);
        caller.head();
        if with_reset {
            application.reset()
        } else {
            drop(application)
        }
        let (body, end) = caller.rest();
        assert!(
            end == End::Reset && !body.ends_with("0\r\n\r\n"),
            "{start:?} gave {body:?}, {end:?}"
        );
    }
}

#[test]
fn a_body_that_ends_at_the_close_arrives_whole() {
    let (_pair, mut caller, mut application) = inspected();
    caller.send("GET / HTTP/1.0\r\nHost: app\r\n\r\n");
    application.message();
    application.send("HTTP/1.0 200 OK\r\n\r\nall of it");
    drop(application);
    assert_eq!(
        caller.rest(),
        ("HTTP/1.0 200 OK\r\n\r\nall of it".into(), End::Fin)
    );
}

#[test]
fn a_caller_that_leaves_is_noticed_by_the_application() {
    let pair = Pair::start(&deny_path("/admin"));
    for (request, end) in [
        ("GET /poll HTTP/1.1\r\nHost: app\r\n\r\n", End::Fin),
        ("GET /poll HTTP/1.1\r\nHost: app\r\n\r\n", End::Reset),
        (
            "PUT / HTTP/1.1\r\nHost: app\r\nTransfer-Encoding: chunked\r\n\r\n",
            End::Reset,
        ),
    ] {
        let (mut caller, mut application) = pair.connect();
        caller.send(request);
        application.head();
        if end == End::Reset {
            caller.reset()
        } else {
            drop(caller)
        }
        application.expect_end(end);
    }
}

#[test]
fn an_application_that_fails_gives_a_gateway_error() {
    let pair = Pair::start(&deny_path("/admin"));
    for (answer, status) in [("", 503), ("gibberish\r\n\r\n", 502)] {
        let (mut caller, mut application) = pair.connect();
        caller.send_get("/");
        application.message();
        application.send(answer);
        drop(application);
        assert_eq!(caller.message().status(), status);
    }
}

#[test]
fn each_stage_of_a_request_is_logged_at_debug() {
    let server = Server::with_variables(&deny_path("/a"), &[("RUST_LOG", "info,http=debug")]);
    let (mut caller, mut application) = (server.call_in_plaintext(), server.application.accept());
    caller.send_get("/b?key=secret");
    application.serve();
    assert_eq!(caller.message().status(), 200);
    assert_eq!(caller.get("/a").status(), 403);
    for line in [
        ["local reply", r#""status":403"#],
        ["request ended", r#""request":2"#],
    ] {
        server.proxy.wait_for_log(&line);
    }
    let stages = |request: u32| -> Vec<_> {
        let lines = server.proxy.logged(&[&format!(r#""request":{request}"#)]);
        lines.iter().map(|line| line["message"].clone()).collect()
    };
    let forwarded = [
        "request received",
        "request checked",
        "response received",
        "request ended",
    ];
    assert_eq!(stages(1), forwarded);
    let refused = forwarded.map(|stage| stage.replace("response received", "local reply"));
    assert_eq!(stages(2), refused);
    assert!(server.proxy.logged(&["secret"]).is_empty());
}
