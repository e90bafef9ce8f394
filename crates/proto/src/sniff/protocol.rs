//! Tells from a connection's first bytes what it speaks.
//!
//! Doubt counts as HTTP, where a strict parser answers 400 to whatever is not quite right.

use culvert_codec::codec;

use super::client_hello::{ClientHelloReader, InvalidClientHello, TLS_HANDSHAKE};
use super::line::{LineMatcher, Match};
use crate::h2::PREFACE;

/// A request line shows what it is within a method and a host name.
const UNDECIDED_BYTES: usize = 1024;

/// One full TLS record, some ten times what clients send.
const CLIENT_HELLO_BYTES: usize = 16 * 1024;

const TLS_ALERT: u8 = 21;

/// What a client speaks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Protocol {
    /// HTTP/1, or something that a lenient server might take for it.
    Http1,
    /// HTTP/2 without an upgrade.
    Http2,
    /// The application's own TLS, with its server name.
    Tls(Option<String>),
    /// A TLS handshake or alert, from which no ClientHello can be read.
    UnreadableTls,
    /// Any other protocol.
    Other,
}

/// Classifies the client's first bytes, or asks for more with `None`.
pub fn detect(bytes: &[u8]) -> Option<Protocol> {
    if bytes.starts_with(PREFACE) {
        return Some(Protocol::Http2);
    }
    if PREFACE.starts_with(bytes) {
        return None;
    }
    if starts_tls(bytes) {
        // The sixth byte may yet show that this is another protocol.
        return bytes.get(5).and_then(|_| client_hello(bytes));
    }
    // Servers skip empty records and warnings, and some take any version.
    if matches!(bytes, [TLS_ALERT | TLS_HANDSHAKE, ..]) {
        return Some(Protocol::UnreadableTls);
    }
    let mut line = LineMatcher::default();
    for &byte in bytes.iter().take(UNDECIDED_BYTES) {
        match line.push(byte) {
            Some(Match::Target | Match::Version) => return Some(Protocol::Http1),
            None if line.is_plausible() => {}
            _ => return Some(Protocol::Other),
        }
    }
    (bytes.len() >= UNDECIDED_BYTES).then_some(Protocol::Other)
}

/// Whether `bytes` agree, as far as they go, with a TLS record that holds a ClientHello.
pub fn starts_tls(bytes: &[u8]) -> bool {
    matches!(bytes, [TLS_HANDSHAKE] | [TLS_HANDSHAKE, 3, ..])
        && bytes.get(5).is_none_or(|&message| message == 1)
}

fn client_hello(bytes: &[u8]) -> Option<Protocol> {
    match ClientHelloReader::new(CLIENT_HELLO_BYTES).read(bytes) {
        Ok(hello) => hello.map(|hello| Protocol::Tls(hello.server_name)),
        Err(InvalidClientHello) => Some(Protocol::UnreadableTls),
    }
}

/// Whether the application's first bytes could come from an HTTP server: a status line, the page
/// that answers a request taken for HTTP/0.9, or the SETTINGS that HTTP/2 servers send unasked.
pub(super) fn could_be_http_server(bytes: &[u8]) -> bool {
    let agrees = |start: &[u8]| {
        bytes
            .iter()
            .zip(start)
            .all(|(a, b)| a.eq_ignore_ascii_case(b))
    };
    let settings = bytes
        .iter()
        .take(9)
        .enumerate()
        .all(|(at, &byte)| match at {
            2 => byte % 6 == 0,
            3 => byte == 4,
            _ => byte == 0,
        });
    settings || agrees(b"HTTP/") || agrees(b"<html") || agrees(b"<!doctype")
}

/// Whether what the application said unasked is the greeting of some other protocol. An HTTP server
/// writes at least a frame header or a status line at once.
pub fn is_greeting(bytes: &[u8]) -> bool {
    !bytes.is_empty() && (bytes.len() < 9 || !could_be_http_server(bytes))
}

codec! { enum Protocol { Http1, Http2, Tls(server_name), UnreadableTls, Other } }

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn whatever_a_lenient_server_would_serve_counts_as_http() {
        for bytes in [
            &b"GET /"[..],
            b"\r\n\n\r\nGET / HTTP/1.1\r\n",
            b"  get\t/admin",
            b"GET\x0b/admin",
            b"M-SEARCH * HTTP/1",
            b"FROBNICATE /",
            b"GET /admin\r\n",
            b"GET http://a/admin\r\n",
            b"GET admin http/1.0\r\n",
            b"CONNECT a:443 HTTP/1.1\r\n",
            b"PRI * HTTP/2.0\r\n\r\nXX",
        ] {
            assert_eq!(
                detect(bytes),
                Some(Protocol::Http1),
                "{}",
                bytes.escape_ascii()
            );
        }
    }

    #[test]
    fn other_protocols_are_opaque() {
        for bytes in [
            &b"\0\0\0\x08\x04\xd2\x16\x2f"[..],
            b"*1\r\n",
            b"PING\r\n",
            b"get key\r\n",
            b"SSH-2.0-OpenSSH_9.2\r\n",
            b"AMQP\0",
            b"{\"json\"",
            &[b'a'; UNDECIDED_BYTES],
        ] {
            assert_eq!(
                detect(bytes),
                Some(Protocol::Other),
                "{}",
                bytes.escape_ascii()
            );
        }
    }

    #[test]
    fn no_prefix_gets_another_verdict_than_the_whole() {
        for request in [
            PREFACE,
            b"\r\nPOST /a HTTP/1.1\r\n",
            b"OPTIONS * HTTP/1.1\r\n",
            // MongoDB's message of 790 bytes starts as a TLS record does.
            b"\x16\x03\0\0\xff\xff\0\0",
        ] {
            let whole = detect(request);
            for end in 0..request.len() {
                let sniffed = detect(&request[..end]);
                assert!(sniffed.is_none() || sniffed == whole, "{end}: {sniffed:?}");
            }
        }
    }

    #[test]
    fn the_server_name_comes_from_a_whole_client_hello() {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let mut config = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(rustls::RootCertStore::empty())
            .with_no_client_auth();
        config.max_fragment_size = Some(64);
        let name = "DB.example.com".try_into().unwrap();
        let mut connection = rustls::ClientConnection::new(Arc::new(config), name).unwrap();
        let mut hello = Vec::new();
        while connection.wants_write() {
            connection.write_tls(&mut hello).unwrap();
        }
        assert!((0..hello.len()).all(|end| detect(&hello[..end]).is_none()));
        assert_eq!(
            detect(&hello),
            Some(Protocol::Tls(Some("db.example.com".into())))
        );
        assert_eq!(
            detect(b"\x16\x03\x01\0\x05\x01\0\0\x01\0"),
            Some(Protocol::UnreadableTls)
        );
    }

    #[test]
    fn greetings_differ_from_what_http_servers_say() {
        assert!(could_be_http_server(b"HTTP/1.1 408 Request Timeout\r\n"));
        assert!(could_be_http_server(b"\0\0\x12\x04\0\0\0\0\0\0\x03"));
        assert!(could_be_http_server(b"HT"));
        assert!(!could_be_http_server(b"220 mail ESMTP\r\n"));
        assert!(!could_be_http_server(b"J\0\0\0\n8.0.36\0"));
    }
}
