//! Reads what a request head says.

use std::mem;

use http::request::Parts;
use http::{Request, Version};

use super::MAX_HEADERS;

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
