use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};

use super::*;

impl Events for Vec<u8> {
    fn head(&mut self, status: u16, _: &[Header<'_>], _: &[u8]) {
        self.extend(format!("{status} ").bytes());
    }

    fn body(&mut self, bytes: &[u8]) -> Result<(), Failure> {
        self.extend(bytes);
        Ok(())
    }
}

/// Feeds `reply` in pieces of `size`, then ends the connection.
fn parse(reply: &[u8], size: usize) -> Result<(String, bool), Cause> {
    let (mut parser, mut seen) = (Parser::new(false), Vec::new());
    for piece in reply.chunks(size) {
        parser
            .push(piece, &mut seen)
            .map_err(|failure| failure.cause)?;
    }
    if !parser.is_done() {
        parser
            .push(&[], &mut seen)
            .map_err(|failure| failure.cause)?;
    }
    Ok((String::from_utf8_lossy(&seen).into(), parser.keeps_alive()))
}

const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip, Chunked\r\n\r\n";

#[test]
fn every_split_gives_the_same_reading() {
    let ok = |text: &str, keep_alive| Ok((text.to_owned(), keep_alive));
    let chunked = |rest| format!("{CHUNKED}{rest}");
    let head = |rest| format!("HTTP/1.1 200 OK\r\n{rest}");
    for (reply, expected) in [
        (head("Content-Length: 2\r\n\r\nhi"), ok("200 hi", true)),
        (head("content-length: 2, 2\n\nhi"), ok("200 hi", true)),
        (head("Content-Length: 2\r\n\r\nhi!"), ok("200 hi", false)),
        (
            head("Connection: a, Close\r\nContent-Length: 0\r\n\r\n"),
            ok("200 ", false),
        ),
        (head("\r\nto the end"), ok("200 to the end", false)),
        (
            "HTTP/1.0 503 No\r\nContent-Length: 0\r\n\r\n".into(),
            ok("503 ", false),
        ),
        ("HTTP/1.1 204\r\n\r\n".into(), ok("204 ", true)),
        (
            "HTTP/1.1 103 Hints\r\n\r\nHTTP/1.1 304\r\nContent-Length: 9\r\n\r\n".into(),
            ok("304 ", true),
        ),
        (
            chunked("2;x=y\r\nhi\r\nA\r\n0123456789\r\n0\r\nA: b\r\n\r\n"),
            ok("200 hi0123456789", true),
        ),
        (String::new(), Err(Cause::Closed)),
        (head("Content-"), Err(Cause::Truncated)),
        (head("Content-Length: 3\r\n\r\nhi"), Err(Cause::Truncated)),
        (chunked("2\r\nhi\r\n"), Err(Cause::Truncated)),
        ("SSH-2.0\r\n".into(), Err(Cause::Protocol)),
        (head("Content-Length: -1\r\n\r\n"), Err(Cause::Protocol)),
        (
            head("Content-Length: 1\r\nContent-Length: 2\r\n\r\n"),
            Err(Cause::Protocol),
        ),
        (chunked("1\r\nhi\r\n"), Err(Cause::Protocol)),
        (chunked("\r\n"), Err(Cause::Protocol)),
        (chunked("10000000000000000\r\n"), Err(Cause::Protocol)),
    ] {
        for size in 1..=reply.len().max(1) {
            assert_eq!(
                parse(reply.as_bytes(), size),
                expected,
                "{reply:?} by {size}"
            );
        }
    }
}

#[test]
fn nothing_but_a_body_may_be_endless() {
    for (start, repeated) in [
        ("HTTP/1.1 200 OK\r\nA: ", "b"),
        ("", "HTTP/1.1 100 Continue\r\n\r\n"),
        (CHUNKED, "0"),
        (&format!("{CHUNKED}0\r\n"), "A: b\r\n"),
    ] {
        let reply = start.to_owned() + &repeated.repeat(2 * MAX_HEAD / repeated.len());
        assert_eq!(
            parse(reply.as_bytes(), 60_000),
            Err(Cause::Protocol),
            "{repeated:?}"
        );
    }
}

#[test]
fn damaged_replies_read_alike_whole_and_byte_by_byte() {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(1);
    let sound = format!("HTTP/1.1 100 \r\n\r\n{CHUNKED}2;x\r\nhi\r\n0\r\nA: b\r\n\r\n");
    for _ in 0..2_000 {
        let mut reply = sound.clone().into_bytes();
        for _ in 0..random.random_range(1..4) {
            let at = random.random_range(0..reply.len());
            reply[at] = b"\r\n 0f:;,\0\xff"[random.random_range(0..10)];
        }
        assert_eq!(
            parse(&reply, 1),
            parse(&reply, reply.len()),
            "{}",
            reply.escape_ascii()
        );
    }
}
