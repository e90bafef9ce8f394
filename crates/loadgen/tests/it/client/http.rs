//! What the HTTP client sends, and how it reads replies and keeps connections.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::Stdio;

use serde_json::json;
use tempfile::TempDir;

use super::mock::{Mock, OK};
use super::{assert_contains, calls, load, run};
use crate::harness::{Server, loadgen};

#[test]
fn requests_are_what_the_flags_say() {
    let agent = format!(
        "User-Agent: fortio.org/fortio-{}\r\n",
        env!("CARGO_PKG_VERSION")
    );
    let bare = "-H Host:h -H User-Agent:";
    for (flags, expected) in [
        ("-H Host:h".to_owned(), format!("GET / HTTP/1.1\r\nHost: h\r\n{agent}\r\n")),
        (
            format!("{bare} -payload hi"),
            "POST / HTTP/1.1\r\nHost: h\r\nContent-Type: application/octet-stream\r\nContent-Length: 2\r\n\r\nhi".into(),
        ),
        (
            format!("{bare} -H content-type:a/b"),
            "POST / HTTP/1.1\r\nHost: h\r\nContent-Type: a/b\r\nContent-Length: 0\r\n\r\n".into(),
        ),
        (
            format!("{bare} -X DELETE -H x-a:1 -H x-a:{{uuid}} -user u:p -keepalive=false"),
            "DELETE / HTTP/1.1\r\nHost: h\r\nX-A: 1\r\nX-A: {uuid}\r\nAuthorization: Basic dTpw\r\nConnection: close\r\n\r\n".into(),
        ),
        (format!("{bare} -http1.0 -halfclose"), "GET / HTTP/1.0\r\nHost: h\r\n\r\n".into()),
    ] {
        let mock = Mock::answering(OK);
        calls(1, &format!("{flags} {}", mock.url()));
        assert_eq!(mock.requests(), [expected]);
    }
}

#[test]
fn every_uuid_is_new() {
    let mock = Mock::answering(OK);
    calls(
        3,
        &format!("-payload ,{{uuid}}, {},{{uuid}},?a=,{{uuid}},", mock.url()),
    );
    let sent = mock.requests().concat();
    let uuids = BTreeSet::from_iter(sent.split(',').skip(1).step_by(2));
    assert_eq!(uuids.len(), 9, "{sent}");
    assert!(
        uuids
            .iter()
            .all(|uuid| uuid.len() == 36 && &uuid[13..15] == "-4")
    );

    let server = Server::start(&[]);
    let (echo, _) = run(
        &format!("curl -h2 -timeout 60s {}", server.url("/debug?a={uuid}")),
        0,
    );
    assert!(!echo.contains("uuid"), "{echo}");
}

/// Fortio misreads each of these.
#[test]
fn unusual_replies_are_read_whole_on_one_connection() {
    let large = format!(
        "HTTP/1.1 200 OK\r\nContent-Length: 200000\r\n\r\n{}",
        "x".repeat(200_000)
    );
    for (flags, reply, code) in [
        ("-X GET", &*large, "200"),
        ("-X GET", "HTTP/1.1 204 No Content\r\n\r\n", "204"),
        (
            "-X GET",
            &format!("HTTP/1.1 103 Early Hints\r\nLink: a\r\n\r\n{OK}"),
            "200",
        ),
        (
            "-X GET",
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
            "200",
        ),
        (
            "-X HEAD",
            "HTTP/1.1 200 OK\r\nContent-Length: 50\r\n\r\n",
            "200",
        ),
    ] {
        let result = calls(4, &format!("{flags} {}", Mock::answering(reply).url()));
        assert_eq!(result["RetCodes"], json!({code: 4}));
        assert_eq!(result["Sizes"]["Avg"], reply.len());
        assert_eq!(result["SocketCount"], 1);
    }
    let mock = Mock::answering("HTTP/1.0 503 No\r\nContent-Length: 0\r\n\r\n");
    assert_eq!(
        calls(2, &format!("-http1.0 {}", mock.url()))["RetCodes"],
        json!({"503": 2})
    );
}

#[test]
fn connections_last_as_long_as_asked() {
    let server = Server::start(&[]);
    for (flags, query, sockets) in [
        ("-keepalive=false", "", 12),
        ("-connection-reuse 5", "", 3),
        ("-connection-reuse 0:0", "", 1),
        ("-h2 -connection-reuse 4:4", "", 3),
        ("-keepalive", "close=true", 12),
        ("-keepalive", "status=503", 1),
        ("-stdclient", "status=503", 1),
    ] {
        let result = calls(12, &format!("{flags} {}?{query}", server.url("/")));
        assert_eq!(result["SocketCount"], sockets, "{flags} {query}");
        assert_eq!(result["RetCodes"].get("-1"), None);
    }
    let shared = load(&format!("-h2 -c 2 -s 8 -qps 0 -n 64 {}", server.url("/")));
    assert_eq!(
        (&shared["NumThreads"], &shared["Sockets"]),
        (&json!(16), &json!([1, 1]))
    );
    assert_eq!(shared["RetCodes"], json!({"200": 64}));
}

#[test]
fn a_connection_closed_while_idle_is_replaced_before_the_call() {
    let mock = Mock::start(|peer| {
        peer.receive();
        // Corked, so that the close arrives with the reply however the threads are scheduled.
        socket2::SockRef::from(peer.stream.get_ref())
            .set_tcp_cork(true)
            .unwrap();
        peer.send(OK);
    });
    let result = calls(3, &mock.url());
    assert_eq!(result["RetCodes"], json!({"200": 3}));
    assert_eq!(mock.requests().len(), 3);
}

#[test]
fn large_and_zipped_bodies_are_counted() {
    let server = Server::start(&["-maxpayloadsizekb", "8192"]);
    for version in ["-stdclient", "-h2"] {
        let flags = format!("{version} -maxpayloadsizekb 8192 -payload-size 6000000");
        assert_eq!(
            calls(2, &format!("{flags} {}", server.url("/")))["Sizes"]["Min"],
            6_000_000
        );
        let zipped = server.url("/?size=5000&gzip=true");
        assert_eq!(
            calls(2, &format!("{version} -compression {zipped}"))["Sizes"]["Max"],
            5000
        );
    }
}

#[test]
fn redirects_are_followed_without_leaking_credentials() {
    let far = Mock::answering(OK);
    let elsewhere = format!("http://localhost:{}/end", far.address.port());
    let near = Mock::start(move |peer| {
        while let Some((_, request)) = peer.receive() {
            let (status, to) = match request.split(' ').nth(1).unwrap() {
                "/" => (307, "next"),
                "/next" => (302, &*elsewhere),
                _ => (301, "/loop"),
            };
            peer.send(format!(
                "HTTP/1.1 {status} Go\r\nLocation: {to}\r\nContent-Length: 1\r\n\r\nx"
            ));
        }
    });
    let (body, _) = run(
        &format!("curl -L -timeout 60s -user u:p -payload hi {}", near.url()),
        0,
    );
    assert_eq!(body, "ok");
    let (second, last) = (&near.requests()[1], &far.requests()[0]);
    assert!(
        second.starts_with("POST /next") && second.ends_with("hi"),
        "{second}"
    );
    assert_contains(second, "Authorization");
    assert!(
        last.starts_with("GET /end") && !last.contains("Authorization"),
        "{last}"
    );

    assert_eq!(calls(1, &near.url())["RetCodes"], json!({"307": 1}));
    assert_eq!(
        calls(1, &format!("-L {}loop", near.url()))["ErrorCauses"],
        json!({"redirect": 1})
    );
}

#[test]
fn the_dialled_address_can_differ_from_the_urls() {
    let mock = Mock::answering(OK);
    let port = mock.address.port();
    let result = calls(1, &format!("-resolve 127.0.0.1 http://svc.invalid:{port}/"));
    assert_eq!(result["IPCountMap"], json!({mock.address.to_string(): 1}));
    assert_contains(
        &mock.requests()[0],
        &format!("Host: svc.invalid:{port}\r\n"),
    );

    let directory = TempDir::new().unwrap();
    let socket = directory.path().join("http").display().to_string();
    let _server = Server::start(&["-http-port", &socket]);
    let result = calls(2, &format!("-unix-socket {socket} http://svc.invalid/"));
    assert_eq!(result["RetCodes"], json!({"200": 2}));
}

#[test]
fn curl_streams_standard_input() {
    let server = Server::start(&[]);
    let mut command = loadgen(&["curl", "-stream", &server.url("/")]);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(b"streamed").unwrap();
    assert_eq!(child.wait_with_output().unwrap().stdout, b"streamed");
}

#[test]
fn an_h2_reply_that_ends_with_its_head_is_timed_once() {
    let server = crate::harness::Server::start(&[]);
    let result = super::calls(1, &format!("-h2 {}", server.url("/?status=204")));
    let [first_byte, whole] = [&result["Times"]["ttfb"], &result["DurationHistogram"]];
    assert!(whole["Max"].as_f64() > Some(0.0));
    assert_eq!(first_byte["Max"], whole["Max"]);
}
