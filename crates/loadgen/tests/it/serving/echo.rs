//! The HTTP/1.1 echo and `/debug`.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::time::{Duration, Instant};

use flate2::read::GzDecoder;

use crate::harness::{Server, call, connect};

#[test]
fn the_body_and_its_type_come_back() {
    let server = Server::start(&[]);
    let body: Vec<u8> = (0..3_000_000_u32)
        .map(|index| (index % 251) as u8)
        .collect();
    let reply = server.post("/any/path", &["Content-Type: a/b"], &body);
    assert_eq!(
        (reply.status, reply.header("Content-Type")),
        (200, Some("a/b"))
    );
    assert!(reply.body == body);
}

#[test]
fn parameters_shape_the_reply() {
    let server = Server::start(&["-maxpayloadsizekb=2"]);
    let reply = server.post("/?status=503&size=100&header=X-A:b", &[], b"ignored");
    assert_eq!(
        (reply.status, reply.body.len(), reply.header("X-A")),
        (503, 100, Some("b"))
    );
    assert_eq!(
        reply.header("Content-Type"),
        Some("application/octet-stream")
    );
    assert_eq!(server.get("/?size=999999").body.len(), 2048);
    assert_eq!(server.get("/?status=503:60,404:60").status, 400);

    assert_eq!(server.post("/?gzip=true", &[], b"plain").text(), "plain");
    let zipped = server.post("/?gzip=true", &["Accept-Encoding: gzip"], b"plain");
    assert_eq!(zipped.header("Content-Encoding"), Some("gzip"));
    assert_eq!(
        std::io::read_to_string(GzDecoder::new(&zipped.body[..])).unwrap(),
        "plain"
    );
}

#[test]
fn a_connection_lasts_until_close_is_asked_for() {
    let server = Server::start(&[]);
    let mut stream = connect(server.http());
    assert_eq!(
        call(&stream, "HEAD /?size=10", &[], b"").header("Content-Length"),
        Some("10")
    );
    assert_eq!(call(&stream, "POST /?status=204", &[], b"body").status, 204);
    assert_eq!(
        call(&stream, "GET /?close=true", &[], b"").header("Connection"),
        Some("close")
    );
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_delay_is_capped_and_outlasts_a_half_close_and_the_idle_timeout() {
    let server = Server::start(&["-max-echo-delay=1500ms", "-server-idle-timeout=500ms"]);
    let (mut stream, start) = (connect(server.http()), Instant::now());
    stream
        .write_all(b"GET /?delay=1h HTTP/1.0\r\n\r\n")
        .unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
    assert!(
        std::io::read_to_string(stream)
            .unwrap()
            .starts_with("HTTP/1.0 200")
    );
    assert!(start.elapsed() >= Duration::from_millis(1500));
}

#[test]
fn silent_and_garbled_connections_are_closed() {
    let server = Server::start(&["-server-idle-timeout=100ms"]);
    for sent in [
        "",
        "PRI * HT",
        "GET / HTTP/1.1\r\nHost",
        "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        "\0\0\0\r\n\r\n",
    ] {
        let mut stream = connect(server.http());
        stream.write_all(sent.as_bytes()).unwrap();
        let end = stream
            .read_to_end(&mut Vec::new())
            .map_err(|error| error.kind());
        assert!(
            matches!(end, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)),
            "{sent:?}: {end:?}"
        );
    }
}

#[test]
fn default_parameters_apply_only_without_a_question_mark() {
    let server = Server::start(&["-echo-server-default-params=status=418"]);
    assert_eq!(
        ["/x", "/x?", "/x?size=1"].map(|target| server.get(target).status),
        [418, 200, 200]
    );
}

#[test]
fn debug_shows_the_request() {
    let server = Server::start(&["-echo-debug-path=/seen"]);
    let reply = server.post(
        "/seen?status=500&header=A:b",
        &["foo: 1", "Accept: x", "FOO: 2"],
        b"hi\n",
    );
    assert_eq!((reply.status, reply.header("A")), (200, Some("b")));
    let (banner, rest) = reply.text().split_once('\n').unwrap();
    assert!(
        banner.contains("echo debug server up for") && banner.contains("request from 127.0.0.1:")
    );
    assert_eq!(
        rest,
        "\nPOST /seen?status=500&header=A:b HTTP/1.1\n\nheaders:\n\n\
         Host: localhost\nAccept: x\nContent-Length: 3\nFoo: 1,2\n\nbody:\n\nhi\\n\n"
    );
    assert_eq!(server.get("/debug").text(), "");
    assert!(
        server
            .get("/seen/metrics")
            .text()
            .contains("\nfortio_runs_total 0\n")
    );
}
