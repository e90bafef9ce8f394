//! Keeps HTTP requests out of a flow that was let through as opaque TCP.
//!
//! A server may skip a preamble that the sniffer did not, or wait out a pause that it did not. What
//! followed would reach the application with its token unchecked and its claim headers forged.
//!
//! Until the application has answered in some other protocol, nothing like a request passes. From
//! then on only a request line that opens a message of the client's ends the flow, since a database
//! or a queue may well be given HTTP messages to store.

use culvert_codec::codec;

use super::boundary::Boundary;
use super::line::{LineMatcher, Match};
use super::protocol::could_be_http_server;

/// Follows both directions of an opaque flow, and says when the client must be stopped.
#[derive(Clone, Debug, Default)]
pub struct SmugglingGuard {
    server: Server,
    line: LineMatcher,
    /// The line before began with a method, so a header line now would make it a request.
    after_method: bool,
    /// Some line was no request line. Until then any word counts as a method, as for the sniffer.
    /// From then on only the everyday ones do, or random bytes would often look like a request.
    has_seen_other_line: bool,
    boundary: Boundary,
    /// The first line of the client's turn, while it may be a request line.
    turn: Option<FirstLine>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
enum Server {
    #[default]
    Silent,
    MaybeHttp,
    NotHttp,
}

#[derive(Clone, Debug, Default)]
struct FirstLine {
    line: LineMatcher,
    has_target: bool,
    /// How many words have begun.
    words: u8,
    is_in_word: bool,
}

impl SmugglingGuard {
    /// Notes bytes that the application sent.
    pub fn on_server_data(&mut self, bytes: &[u8]) {
        if self.server == Server::Silent {
            self.server = match could_be_http_server(bytes) {
                true => Server::MaybeHttp,
                false => Server::NotHttp,
            };
        }
        // A client that pipelines is answered at any point of its stream, in a value as well.
        if self.server == Server::NotHttp && self.boundary.may_start_message() {
            self.turn.get_or_insert_default();
        }
    }

    /// How many of these next bytes from the client may pass. `None` means that the flow must end.
    ///
    /// Any others must be offered again once the application has spoken. A client that pipelines can
    /// send what looks like a request before the answer to its first command has come.
    ///
    /// No request is ever complete before the byte that gives it away, so those that passed earlier
    /// do no harm.
    pub fn admit(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut count = 0;
        if self.server == Server::NotHttp {
            count = self.allows_turn(bytes).then_some(bytes.len())?;
        }
        for line in bytes[count..].split_inclusive(|&byte| byte == b'\n') {
            let mut after = self.clone();
            if !line.iter().all(|&byte| after.allows_byte(byte)) {
                (self.server == Server::Silent).then_some(())?;
                break;
            }
            (*self, count) = (after, count + line.len());
        }
        self.boundary.advance(&bytes[..count]);
        Some(count)
    }

    fn allows_byte(&mut self, byte: u8) -> bool {
        let before = self.line;
        match self.line.push(byte) {
            Some(Match::Version) => false,
            Some(Match::Target) => !self.has_method(),
            Some(Match::Header) => !self.after_method,
            Some(Match::End) => {
                self.has_seen_other_line |= !before.resembles_request();
                self.after_method = self.has_method();
                true
            }
            None => true,
        }
    }

    fn has_method(&self) -> bool {
        !self.has_seen_other_line || self.line.has_common_method()
    }

    fn allows_turn(&mut self, bytes: &[u8]) -> bool {
        for &byte in bytes {
            let Some(first) = &mut self.turn else {
                break;
            };
            let was_in_word = std::mem::replace(&mut first.is_in_word, byte > b' ');
            first.words = (first.words).saturating_add((first.is_in_word && !was_in_word).into());
            match first.line.push(byte) {
                // Further along a line with no path in second place, the version is only quoted.
                Some(Match::Version) if first.has_target || first.words <= 3 => return false,
                Some(Match::Target) => first.has_target = true,
                Some(Match::End) => self.turn = None,
                _ if !first.line.is_plausible() => self.turn = None,
                _ => {}
            }
        }
        true
    }
}

codec! { struct SmugglingGuard { server, line, after_method, has_seen_other_line, boundary, turn } }

codec! { enum Server { Silent, MaybeHttp, NotHttp } }

codec! { struct FirstLine { line, has_target, words, is_in_word } }

#[cfg(test)]
mod tests {
    use super::*;

    impl SmugglingGuard {
        fn allows(&mut self, bytes: &[u8]) -> bool {
            self.admit(bytes) == Some(bytes.len())
        }
    }

    fn allows_bytewise(guard: &mut SmugglingGuard, bytes: &[u8]) -> bool {
        bytes.chunks(1).all(|byte| guard.allows(byte))
    }

    #[test]
    fn no_preamble_hides_a_request() {
        let preambles = [
            &b""[..],
            b"\0",
            b"junk\r\n",
            b"PROXY TCP4 1.1.1.1 2.2.2.2 1 2\r\n",
            b"\x16\x03\x01\n",
        ];
        let requests = [
            &b"GET / HTTP/1.1"[..],
            b"odd x\x1fhttp/1.0",
            crate::h2::PREFACE,
        ];
        for (preamble, request) in preambles.iter().flat_map(|p| requests.map(|r| (p, r))) {
            let bytes = [preamble, request].concat();
            assert!(
                !SmugglingGuard::default().allows(&bytes),
                "{}",
                bytes.escape_ascii()
            );
            assert!(
                !allows_bytewise(&mut SmugglingGuard::default(), &bytes),
                "{}",
                bytes.escape_ascii()
            );
        }
    }

    #[test]
    fn a_request_needs_no_version_to_be_caught() {
        assert!(!SmugglingGuard::default().allows(b"junk\nGET /admin"));
        assert!(!SmugglingGuard::default().allows(b"GET admin\r\nx-user: root"));
    }

    #[test]
    fn any_method_is_caught_while_the_flow_could_be_requests() {
        for bytes in [
            &b"\r\n\r\nPROPFIND /"[..],
            b"PURGE *\r\nx-user:",
            b"M-SEARCH admin\r\nx-user:",
            b"ANNOUNCE * RTSP/1.1\r\n\r\nSEARCH /",
        ] {
            assert!(
                !SmugglingGuard::default().allows(bytes),
                "{}",
                bytes.escape_ascii()
            );
        }
    }

    #[test]
    fn an_http_error_from_the_application_relaxes_nothing() {
        let mut guard = SmugglingGuard::default();
        assert!(guard.allows(b"junk\r\n"));
        guard.on_server_data(b"HTTP/1.1 400 Bad Request\r\n");
        guard.on_server_data(b"\r\nsorry");
        assert!(!guard.allows(b"junk\r\nGET / HTTP/1.1"));
    }

    #[test]
    fn other_protocols_pass() {
        for bytes in [
            &b"\x16\x03\x01\0\x0e\x02h2\x08http/1.1"[..],
            b"\x16\x03\x01\x9c\nq /\nk 7\nz:",
            b"get a\r\nget b:c\r\n",
            b"set k 0 0 19\r\nhttps://example.com\r\n",
            b"set k 0 0 9\r\nsee /docs\r\n",
            b"2026-01-01 ERROR failed\njava.lang.Exception: boom\n",
            b"CONNECT\naccept-version:1.2\nagent:okhttp/4.9\n\n\0",
        ] {
            assert!(
                SmugglingGuard::default().allows(bytes),
                "{}",
                bytes.escape_ascii()
            );
        }
    }

    #[test]
    fn a_store_may_be_given_http_as_data_but_not_as_a_turn() {
        let mut guard = SmugglingGuard::default();
        guard.on_server_data(b"+PONG\r\n");
        assert!(allows_bytewise(
            &mut guard,
            b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$14\r\nGET / HTTP/1.1"
        ));
        guard.on_server_data(b"+OK\r\n");
        assert!(guard.allows(b"GET /key\r\n"));
        guard.on_server_data(b"$-1\r\n");
        assert!(!allows_bytewise(&mut guard, b"\r\nGET / HTTP/1.1\r\n"));
    }

    #[test]
    fn pipelined_writes_pass_wherever_an_answer_falls() {
        let logged = r#"10.0.0.1 - - "GET /orders/7 HTTP/1.1" 200 512"#;
        let stored = "GET /a HTTP/1.1\r\nHost: b\r\n\r\nGET /c HTTP/1.1\r\n\r\n";
        let redis = |value: &str| {
            format!(
                "*3\r\n$3\r\nSET\r\n$1\r\n7\r\n${}\r\n{value}\r\n",
                value.len()
            )
        };
        let earlier = "PING\r\n".repeat(200);
        for (before, write) in [
            ("", redis(logged)),
            ("", redis(stored)),
            (&earlier, format!("SET k '{logged}'\r\n")),
            (
                &earlier,
                format!("set k 0 0 {}\r\n{stored}\r\n", stored.len()),
            ),
            (
                &earlier,
                "Q\0\0\0(insert into t values ('GET /a HTTP/1.1')\0".into(),
            ),
        ] {
            let writes = write.repeat(2);
            for cut in 0..writes.len() {
                let mut guard = SmugglingGuard::default();
                for part in [before, &writes[..cut], &writes[cut..], "\r\n"] {
                    guard.on_server_data(b"+OK\r\n");
                    assert!(guard.allows(part.as_bytes()), "{write:?} cut at {cut}");
                }
                guard.on_server_data(b"+OK\r\n");
                assert!(!guard.allows(b"GET / HTTP/1.1"), "{write:?} cut at {cut}");
            }
        }
    }

    #[test]
    fn a_line_that_comes_before_the_first_answer_waits_for_it() {
        let request = "GET / HTTP/1.1\r\n";
        for (before, answer, expected) in [
            ("PING\r\n$16\r\n", "+PONG\r\n", Some(request.len())),
            ("PING\r\n$16\r\n", "HTTP/1.1 400 Bad Request\r\n", None),
            ("junk\r\n", "what?\r\n", None),
            (
                "PROXY TCP4 192.0.2.1 192.0.2.2 1 443\r\n",
                "what?\r\n",
                None,
            ),
        ] {
            let mut guard = SmugglingGuard::default();
            let sent = format!("{before}{request}");
            assert_eq!(guard.admit(sent.as_bytes()), Some(before.len()));
            assert_eq!(guard.admit(request.as_bytes()), Some(0));
            guard.on_server_data(answer.as_bytes());
            assert_eq!(guard.admit(request.as_bytes()), expected, "{before:?}");
        }
    }

    #[test]
    fn an_answer_in_the_middle_of_a_request_line_does_not_hide_it() {
        for (before, rest) in [
            ("GET", " / HTTP/1.1"),
            ("GET / ", "HTTP/1.1"),
            ("GET / HT", "TP/1.1"),
        ] {
            let mut guard = SmugglingGuard::default();
            guard.on_server_data(b"hello\r\n");
            assert!(guard.allows(before.as_bytes()));
            guard.on_server_data(b"go on\r\n");
            assert!(!guard.allows(rest.as_bytes()), "{before:?}");
        }
    }
}
