//! Reads what a request head says.

use std::mem::{self, MaybeUninit};

use http::request::Parts;
use http::{Request, Version};

use httparse::Status;

use super::{Framing, MAX_HEAD_BYTES, MAX_HEADERS, Malformed};

/// Parses a head that [`read_head`](super::read_head) wrote, to the same result as hyper.
pub fn parse_head(head: &[u8]) -> Option<Parts> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut parsed = httparse::Request::new(&mut headers);
    parsed.parse(head).ok()?;
    let start = Request::builder()
        .method(parsed.method?)
        .uri(parsed.path?)
        .version(match parsed.version? {
            0 => Version::HTTP_10,
            _ => Version::HTTP_11,
        });
    // Repeats of the length are all equal, and count as one.
    let mut has_length = false;
    let headers = parsed.headers.iter().filter(|header| {
        !header.name.eq_ignore_ascii_case("content-length") || !mem::replace(&mut has_length, true)
    });
    let request = headers.fold(start, |request, it| request.header(it.name, it.value));
    Some(request.body(()).ok()?.into_parts().0)
}

/// If `bytes` start with a whole head, writes it to `out` as hyper should see it, and returns its
/// length in `bytes` and the framing of its body.
pub fn read_head(bytes: &[u8], out: &mut Vec<u8>) -> Result<Option<(usize, Framing)>, Malformed> {
    let mut headers = [const { MaybeUninit::uninit() }; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut []);
    let bounded = &bytes[..bytes.len().min(MAX_HEAD_BYTES)];
    let length = match request.parse_with_uninit_headers(bounded, &mut headers) {
        Ok(Status::Complete(length)) => length,
        Ok(Status::Partial) if bounded.len() < MAX_HEAD_BYTES => return Ok(None),
        Ok(Status::Partial) | Err(httparse::Error::TooManyHeaders) => {
            return Err(Malformed::HeadTooLarge);
        }
        Err(_) => return Err(Malformed::Head),
    };
    let mut parsed = crate::head::Head::default();
    super::parse_request(&bytes[..length], &mut parsed)?;
    let framing = Framing::of_request(&parsed)?;

    let head = bytes[..length].trim_ascii_start();
    let (method, rest) = head.split_at(request.method.map_or(0, str::len) + 1);
    let (target, rest) = rest.split_at(request.path.map_or(0, str::len));
    out.reserve(head.len());
    out.extend_from_slice(method);
    escape_target(target, out);
    out.extend_from_slice(rest);
    Ok(Some((length, framing)))
}

/// Escapes the characters that Envoy accepts in a target and hyper does not.
fn escape_target(target: &[u8], out: &mut Vec<u8>) {
    let mut in_query = false;
    for &byte in target {
        in_query |= byte == b'?';
        match byte {
            b'<' => out.extend_from_slice(b"%3C"),
            b'>' => out.extend_from_slice(b"%3E"),
            b'`' if !in_query => out.extend_from_slice(b"%60"),
            b'"' if in_query => out.extend_from_slice(b"%22"),
            _ => out.push(byte),
        }
    }
}
