//! Heads and trailers, as a relay reads and writes them.

use crate::Role;
use crate::h2::hpack::{self, Decoder, Encoder};
use crate::h2::{Frame, FrameReader, ListLimits, Malformed, Queue, Section, read_head, write_head};
use crate::head::{Head, Invalid};

const LIMITS: ListLimits = ListLimits {
    message: 100_000,
    connection: 200_000,
};

const GET: &str = ":method GET|:scheme http|:authority app|:path /";

/// Reads fields that are written as `name value|name value`.
fn read(section: Section, fields: &str) -> (Head, Result<Option<u64>, Malformed>) {
    let (mut block, mut head) = (Vec::new(), Head::default());
    for field in fields.split_terminator('|') {
        let (name, value) = field.split_once(' ').unwrap();
        hpack::encode(name.as_bytes(), value.as_bytes(), &mut block);
    }
    let outcome = read_head(&mut Decoder::new(), &block, section, LIMITS, &mut head);
    (head, outcome.unwrap())
}

#[test]
fn a_request_needs_exactly_the_pseudo_headers_of_its_method() {
    for (fields, is_valid) in [
        (GET, true),
        (":method GET|:scheme http|:path /", true),
        (":method OPTIONS|:scheme http|:path *", true),
        (":method CONNECT|:authority app:80", true),
        (
            ":method CONNECT|:protocol websocket|:scheme http|:authority a|:path /",
            true,
        ),
        ("", false),
        (":scheme http|:path /", false),
        (":method GET|:path /", false),
        (":method GET|:scheme http", false),
        (":method GET|:scheme http|:path ", false),
        (":method GET|:scheme http|:path admin", false),
        (":method GET|:scheme http|:path http://app/admin", false),
        (":method GET|:scheme http://app/admin?|:path /", false),
        (":method GET|:scheme http|:path /|:path /admin", false),
        (":method GET|:scheme http|a b|:path /", false),
        (":method GET|:scheme http|:path /|:status 200", false),
        (":method GET|:scheme http|:path /|:other 1", false),
        (
            ":method GET|:scheme http|:path /|:protocol websocket",
            false,
        ),
        (":method CONNECT|:authority app:80|:path /", false),
        (":method CONNECT|:protocol websocket|:authority app", false),
    ] {
        let expected = is_valid.then_some(None).ok_or(Malformed::PseudoHeader);
        assert_eq!(read(Section::Request, fields).1, expected, "{fields}");
    }
}

#[test]
fn a_field_that_could_be_read_as_another_is_malformed() {
    for (field, expected) in [
        ("te trailers", Ok(None)),
        ("content-length 5|content-length 5", Ok(Some(5))),
        ("Big 1", Err(Malformed::Capitals)),
        ("a:b 1", Err(Invalid::Name.into())),
        (" 1", Err(Invalid::Name.into())),
        ("a 1\r\nb: 2", Err(Invalid::Value.into())),
        ("a 1\0", Err(Invalid::Value.into())),
        ("te gzip", Err(Malformed::ConnectionField)),
        ("connection close", Err(Malformed::ConnectionField)),
        ("transfer-encoding chunked", Err(Malformed::ConnectionField)),
        ("upgrade websocket", Err(Malformed::ConnectionField)),
        (
            "content-length 5|content-length 6",
            Err(Malformed::ContentLength),
        ),
        ("content-length +5", Err(Malformed::ContentLength)),
        ("content-length 5, 5", Err(Malformed::ContentLength)),
    ] {
        let outcome = read(Section::Request, &format!("{GET}|{field}")).1;
        assert_eq!(outcome, expected, "{field}");
    }
    let outcome = read(
        Section::Request,
        ":method GET|:scheme http|:path / HTTP/1.1",
    )
    .1;
    assert_eq!(outcome, Err(Invalid::Target.into()));
}

#[test]
fn a_response_has_one_status_and_loses_the_fields_of_http1() {
    for fields in [
        "",
        ":status 20",
        ":status 099",
        ":status 2x0",
        ":status 101",
        GET,
    ] {
        let outcome = read(Section::Response, fields).1;
        assert_eq!(outcome, Err(Malformed::PseudoHeader), "{fields}");
    }
    let (head, outcome) = read(Section::Response, ":status 404|connection close|a 1");
    assert_eq!((head.status, head.len(), outcome), (404, 1, Ok(None)));
    let outcome = read(Section::ResponseTrailers, ":status 200").1;
    assert_eq!(outcome, Err(Malformed::PseudoHeader));
}

#[test]
fn a_head_past_the_limit_keeps_the_fields_that_fit() {
    let fields = format!("{GET}|big {}|content-type a", "x".repeat(LIMITS.message));
    let (head, outcome) = read(Section::Request, &fields);
    assert_eq!((head.len(), outcome), (1, Err(Malformed::TooLarge)));
    assert!(head.contains("content-type"));
}

#[test]
fn what_is_written_reads_back_the_same_in_frames_of_any_number() {
    let (mut encoder, mut decoder) = (Encoder::new(), Decoder::new());
    let mut reader = FrameReader::new(Role::Client, LIMITS.connection);
    let mut settings = Queue::default();
    settings.settings(&[]);
    reader.read(&mut &settings.0[..]).unwrap();

    for len in (16_340..16_400).chain([0, 70_000]) {
        let (mut head, _) = read(Section::Request, &format!("{GET}|a {}", "x".repeat(len)));
        head.append_sensitive(b"secret", b"1").unwrap();
        let mut bytes = Vec::new();
        write_head(&mut encoder, 3, &head, true, &mut bytes);
        let Some(Frame::Headers(block)) = reader.read(&mut &bytes[..]).unwrap() else {
            panic!("no block of {len} bytes");
        };
        assert_eq!(
            (block.id, block.end, block.wire_len),
            (3, true, bytes.len())
        );
        let mut copy = Head::default();
        let outcome = read_head(
            &mut decoder,
            &block.bytes,
            Section::Request,
            LIMITS,
            &mut copy,
        );
        assert_eq!((copy, outcome), (head, Ok(Ok(None))));
    }
}
