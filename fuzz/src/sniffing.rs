//! The protocol sniffer, the smuggling guard that watches what it took for opaque, and SOCKS5.

use culvert_proto::sniff::{self, Protocol, SmugglingGuard};
use culvert_proto::socks5;

use crate::wire::pieces;

/// Returns the server name, if the input starts with a ClientHello that has one.
pub(crate) fn check(input: &[u8]) -> Option<String> {
    check_socks5(input, socks5::greeting);
    check_socks5(input, socks5::request);
    let protocol = sniff::detect(input);
    let mut end = 0;
    let first = pieces(input).find_map(|piece| {
        end += piece.len();
        sniff::detect(&input[..end])
    });
    assert_eq!(first, protocol, "later bytes change the verdict");

    // The input may also be what the application said first.
    for said in [&b""[..], b"220 ready\r\n", input] {
        let guard = || {
            let mut guard = SmugglingGuard::default();
            if !said.is_empty() {
                guard.on_server_data(said);
            }
            guard
        };
        let (is_allowed, mut cut) = (allows(&mut guard(), input), guard());
        assert_eq!(
            pieces(input).all(|piece| allows(&mut cut, piece)),
            is_allowed
        );
        assert!(!(is_allowed && is_request(input)), "a request got past");
    }
    if is_request(input) && input.len() < 1024 {
        assert_eq!(protocol, Some(Protocol::Http1), "a request is opaque");
    }
    // A server may skip lines that it does not understand.
    let mut later_lines = (0..input.len()).filter(|&at| input[at] == b'\n').take(16);
    if later_lines.any(|at| is_request(&input[at + 1..])) {
        assert!(
            !allows(&mut SmugglingGuard::default(), input),
            "a request was hidden"
        );
    }

    match protocol {
        Some(Protocol::Tls(name)) => name,
        _ => None,
    }
}

/// A message is the same whatever follows it, and is not taken before its last byte.
fn check_socks5<T: PartialEq>(input: &[u8], parse: fn(&[u8]) -> socks5::Parsed<T>) {
    if let Ok(Some((_, length))) = parse(input) {
        assert!(parse(&input[..length]) == parse(input));
        assert!(parse(&input[..length - 1]) == Ok(None));
    }
}

fn allows(guard: &mut SmugglingGuard, bytes: &[u8]) -> bool {
    guard.admit(bytes) == Some(bytes.len())
}

fn is_request(bytes: &[u8]) -> bool {
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let parsed = httparse::Request::new(&mut headers).parse(bytes);
    parsed.is_ok_and(|status| status.is_complete())
}
