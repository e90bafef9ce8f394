//! Heads and bodies, read and written again.

use super::*;
use crate::head::Head;

type Parse = fn(&[u8], &mut Head) -> Result<Option<usize>, Malformed>;

/// Parses a whole head, and checks that each of its prefixes only asks for more.
fn read(parse: Parse, bytes: &[u8]) -> Result<Head, Malformed> {
    let mut head = Head::default();
    assert_eq!(parse(bytes, &mut head)?, Some(bytes.len()));
    for end in 0..bytes.len() {
        assert_eq!(parse(&bytes[..end], &mut Head::default()), Ok(None));
    }
    Ok(head)
}

fn rewrite_request(text: &str) -> Result<(Framing, String), Malformed> {
    let (mut head, mut out) = (read(parse_request, text.as_bytes())?, Vec::new());
    let framing = Framing::of_request(&head)?;
    framing.declare(&mut head)?;
    encode_request(&head, &mut out);
    Ok((framing, String::from_utf8(out).unwrap()))
}

fn rewrite_response(text: &str) -> Result<(Framing, String), Malformed> {
    let (mut head, mut out) = (read(parse_response, text.as_bytes())?, Vec::new());
    let framing = Framing::of_response(&head, false)?;
    framing.declare(&mut head)?;
    encode_response(&head, &mut out);
    Ok((framing, String::from_utf8(out).unwrap()))
}

#[test]
fn a_request_has_one_framing_or_is_refused() {
    use Framing::{Done, SizeStart};
    use Malformed::*;
    const CHUNKED: &str = "Transfer-Encoding: chunked";
    let five = Ok((Framing::Length(5), "Content-Length: 5"));
    for (headers, expected) in [
        ("Host: a", Ok((Done, "Host: a"))),
        ("Content-Length: 5 \r\ncontent-length: 5", five),
        ("Content-Length: 005", five),
        ("Content-Length: 00", Ok((Done, "Content-Length: 0"))),
        ("Transfer-Encoding:\r\n chunked", Ok((SizeStart, CHUNKED))),
        ("Transfer-Encoding: cHuNkEd", Ok((SizeStart, CHUNKED))),
        ("A: b\r\n Transfer-Encoding: chunked", Err(Head)),
        (
            &format!("Content-Length: 5\r\n{CHUNKED}"),
            Err(LengthAndChunks),
        ),
        (
            &format!("{CHUNKED}\r\nContent-Length: 0"),
            Err(LengthAndChunks),
        ),
        ("Content-Length: 5\r\nContent-Length: 6", Err(Length)),
        ("Content-Length: 5, 5", Err(Length)),
        ("Content-Length: 5\r\n 5", Err(Length)),
        ("Content-Length: +5", Err(Length)),
        ("Content-Length:", Err(Length)),
        ("Content-Length: 9223372036854775808", Err(Length)),
        ("Transfer-Encoding: gzip, chunked", Err(Encoding)),
        ("Transfer-Encoding: identity", Err(Encoding)),
        (&format!("{CHUNKED}\r\n{CHUNKED}"), Err(Encoding)),
        ("Transfer-Encoding : chunked", Err(Head)),
        (" Transfer-Encoding: chunked", Err(Head)),
        ("A: b\rTransfer-Encoding: chunked", Err(Head)),
    ] {
        let head = |headers| format!("POST / HTTP/1.1\r\n{headers}\r\n\r\n");
        let expected = expected.map(|(framing, headers)| (framing, head(headers)));
        assert_eq!(rewrite_request(&head(headers)), expected, "{headers:?}");
    }
    let old = format!("POST / HTTP/1.0\r\n{CHUNKED}\r\n\r\n");
    assert_eq!(rewrite_request(&old), Err(Encoding));
}

#[test]
fn a_response_says_plainly_how_its_body_is_sent() {
    use Framing::{SizeStart, UntilClose};
    let chunked = Ok((SizeStart, "Transfer-Encoding: chunked\r\n"));
    let four = Ok((Framing::Length(4), "Content-Length: 4\r\n"));
    for (codings, length, expected) in [
        (&["chunked", "chunked"][..], None, chunked),
        (&["identity, chunked"], None, chunked),
        (&["chunked"], Some("4"), chunked),
        (&["identity"], None, Ok((UntilClose, ""))),
        (&["identity"], Some("4"), four),
        (&[], Some("4, 4"), four),
        (
            &["gzip", "chunked"],
            None,
            Ok((SizeStart, "Transfer-Encoding: gzip, chunked\r\n")),
        ),
        (
            &["gzip"],
            None,
            Ok((UntilClose, "Transfer-Encoding: gzip\r\n")),
        ),
        (&["gzip"], Some("4"), Err(Malformed::LengthAndChunks)),
        (&["chunked, gzip"], None, Err(Malformed::Encoding)),
        (&[], Some("4, 5"), Err(Malformed::Length)),
    ] {
        let codings = codings
            .iter()
            .map(|it| format!("Transfer-Encoding: {it}\r\n"));
        let lines =
            String::from_iter(codings.chain(length.map(|it| format!("Content-Length: {it}\r\n"))));
        let head = |lines: &str| format!("HTTP/1.1 200 OK\r\n{lines}\r\n");
        let expected = expected.map(|(framing, lines)| (framing, head(lines)));
        assert_eq!(rewrite_response(&head(&lines)), expected, "{lines:?}");
    }
}

#[test]
fn loose_heads_are_written_strictly() {
    let request = rewrite_request("\r\n\nGET /<é>?\"# HTTP/1.1\nA:b \n\t c\r\n \r\nd:\n\n");
    let strict = "GET /<é>?\"# HTTP/1.1\r\nA: b c\r\nd: \r\n\r\n";
    assert_eq!(request.unwrap().1, strict);
    let response = rewrite_response("HTTP/1.0  404\nX-A : 1;\r\n  2\n\n");
    let strict = "HTTP/1.0 404 Not Found\r\nX-A: 1; 2\r\n\r\n";
    assert_eq!(response.unwrap().1, strict);
}

#[test]
fn a_target_in_absolute_form_is_taken_apart() {
    for (target, authority, rest) in [
        ("http://a:80/b?c", Some("a:80"), "/b?c"),
        ("http://a?/b", Some("a"), "/?/b"),
        ("HTTPS://u@a", Some("u@a"), "/"),
        ("/http://a/b", None, "/http://a/b"),
        ("a:443", None, "a:443"),
    ] {
        let text = format!("GET {target} HTTP/1.1\r\n\r\n");
        let head = read(parse_request, text.as_bytes()).unwrap();
        assert_eq!(
            (head.authority(), head.target()),
            (authority.map(str::as_bytes), rest.as_bytes())
        );
    }
}

#[test]
fn an_endless_head_is_refused() {
    let head = &mut Head::default();
    for filler in [b'\n', b'a'] {
        let bytes = vec![filler; MAX_HEAD_BYTES];
        assert_eq!(parse_request(&bytes[1..], head), Ok(None));
        assert!(is_worth_parsing(&bytes, bytes.len() - 1));
        assert_eq!(parse_request(&bytes, head), Err(Malformed::HeadTooLarge));
    }
    let lines = "a: b\r\n".repeat(MAX_HEADERS);
    assert!(rewrite_request(&format!("GET / HTTP/1.1\r\n{lines}\r\n")).is_ok());
    let longer = format!("GET / HTTP/1.1\r\n{lines} c\r\n\r\n");
    assert_eq!(rewrite_request(&longer), Err(Malformed::HeadTooLarge));
    assert!(rewrite_response(&format!("HTTP/1.1 200 OK\r\n{lines}{lines}\r\n")).is_ok());
}

#[test]
fn a_long_head_is_parsed_again_only_at_its_end() {
    for end in ["\r\n\r\n", "\n\n"] {
        let head = format!("GET / HTTP/1.1\r\na: {}\r\nb: c{end}", "x".repeat(2000));
        let lengths =
            (1500..=head.len()).filter(|&len| is_worth_parsing(&head.as_bytes()[..len], len - 1));
        assert!(lengths.eq([head.len()]));
    }
}

#[test]
fn chunks_decode_to_what_was_encoded() {
    let (mut body, mut data) = (Vec::new(), Vec::new());
    let sizes = [1, 15, 0, 16, 255, 4096];
    for size in sizes {
        encode_chunk(&vec![b'x'; size], &mut body);
    }
    encode_last_chunk(&Head::default(), &mut body);
    let (mut framing, mut rest) = (Framing::SizeStart, &*body);
    while framing != Framing::TrailerStart {
        data.extend(framing.decode(&mut rest).unwrap());
    }
    assert_eq!((data, rest), (vec![b'x'; sizes.iter().sum()], &b"\r\n"[..]));
}

#[test]
fn a_chunked_body_ends_in_the_same_place_however_it_is_split() {
    let body = b"5 ;a=b\r\n0\r\n\r\n\r\n00A\r\n0123456789\r\n0\r\nSum: 1\r\n\r\n";
    let bytes = [&body[..], b"GET / HTTP/1.1\r\n\r\n"].concat();
    for size in 1..=bytes.len() {
        let mut framing = Framing::SizeStart;
        let used: usize = bytes
            .chunks(size)
            .map(|part| framing.advance(part).unwrap())
            .sum();
        assert_eq!((used, framing), (body.len(), Framing::Done));
    }
}

#[test]
fn malformed_chunks_are_refused() {
    for body in [
        "\r\n",
        "0x1\r\n",
        "-1\r\n",
        "1 1\r\n",
        "1\nx",
        "1;a\nx",
        "1\r\nxy",
        "1\r\nx\n",
        "0\r\n\n",
        "0\r\na: b\n\r\n",
        "10000000000000000\r\n",
    ] {
        let result = Framing::SizeStart.advance(body.as_bytes());
        assert_eq!(result, Err(Malformed::Chunk), "{body:?}");
    }
}
