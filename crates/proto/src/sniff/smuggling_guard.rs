//! Keeps HTTP requests out of a flow that was let through as opaque TCP.
//!
//! A server may skip a preamble that the sniffer did not, or wait out a pause that it did not. What
//! followed would reach the application with its token unchecked and its claim headers forged.
//!
//! Until the application has answered in some other protocol, anything like a request ends the
//! flow. From then on only a request line that opens the client's turn does, since a database or a
//! queue may well be given HTTP messages to store.

use super::line::{LineMatcher, Match};
use super::protocol::could_be_http_server;

/// Follows both directions of an opaque flow, and says when the client must be stopped.
#[derive(Debug, Default)]
pub struct SmugglingGuard {
    server: Server,
    line: LineMatcher,
    /// The line before began with a method, so a header line now would make it a request.
    after_method: bool,
    /// Some line was no request line. Until then any word counts as a method, as for the sniffer.
    /// From then on only the everyday ones do, or random bytes would often look like a request.
    has_seen_other_line: bool,
    /// The client's turn began with something other than a request line.
    is_turn_allowed: bool,
}

#[derive(Debug, Default, PartialEq, Eq)]
enum Server {
    #[default]
    Silent,
    MaybeHttp,
    NotHttp,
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
        if self.server == Server::NotHttp {
            self.line = LineMatcher::default();
            self.is_turn_allowed = false;
        }
    }

    /// Whether these next bytes from the client may pass. No request is ever complete before the
    /// byte that gives it away, so those that passed earlier do no harm.
    pub fn allows(&mut self, bytes: &[u8]) -> bool {
        match self.server {
            Server::NotHttp => self.allows_turn(bytes),
            _ => bytes.iter().all(|&byte| self.allows_byte(byte)),
        }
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
            if self.is_turn_allowed {
                break;
            }
            match self.line.push(byte) {
                Some(Match::Version) => return false,
                Some(Match::End) => self.is_turn_allowed = true,
                _ => self.is_turn_allowed = !self.line.is_plausible(),
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
}
