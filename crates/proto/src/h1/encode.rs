//! Writes heads, chunks and trailers, in the one form that every recipient reads alike.

use http::{StatusCode, Version};

use crate::head::Head;

/// Appends a request head to `out`, with its target in origin form.
pub fn encode_request(head: &Head, out: &mut Vec<u8>) {
    out.extend_from_slice(head.method());
    out.push(b' ');
    out.extend_from_slice(head.target());
    out.extend_from_slice(match head.version {
        Version::HTTP_10 => b" HTTP/1.0\r\n",
        _ => b" HTTP/1.1\r\n",
    });
    encode_fields(head, out);
}

/// Appends a response head to `out`. One with no reason phrase gets the usual one.
pub fn encode_response(head: &Head, out: &mut Vec<u8>) {
    out.extend_from_slice(match head.version {
        Version::HTTP_10 => b"HTTP/1.0 ",
        _ => b"HTTP/1.1 ",
    });
    let digit = |unit: u16| b'0' + (head.status / unit % 10) as u8;
    out.extend_from_slice(&[digit(100), digit(10), digit(1), b' ']);
    let usual = || StatusCode::from_u16(head.status).ok()?.canonical_reason();
    out.extend_from_slice(match head.reason() {
        [] => usual().unwrap_or_default().as_bytes(),
        reason => reason,
    });
    out.extend_from_slice(b"\r\n");
    encode_fields(head, out);
}

/// Appends `data` to `out` as one chunk. No data makes no chunk, since that would be the last.
pub fn encode_chunk(data: &[u8], out: &mut Vec<u8>) {
    let Some(bits) = data.len().checked_ilog2() else {
        return;
    };
    let digit = |place: u32| b"0123456789abcdef"[(data.len() >> (4 * place)) & 0xf];
    out.extend((0..=bits / 4).rev().map(digit));
    out.extend_from_slice(b"\r\n");
    out.extend_from_slice(data);
    out.extend_from_slice(b"\r\n");
}

/// Appends the last chunk and `trailers` to `out`.
pub fn encode_last_chunk(trailers: &Head, out: &mut Vec<u8>) {
    out.extend_from_slice(b"0\r\n");
    encode_fields(trailers, out);
}

fn encode_fields(head: &Head, out: &mut Vec<u8>) {
    for field in head.fields() {
        out.extend_from_slice(field.name);
        out.extend_from_slice(b": ");
        out.extend_from_slice(field.value);
        out.extend_from_slice(b"\r\n");
    }
    out.extend_from_slice(b"\r\n");
}
