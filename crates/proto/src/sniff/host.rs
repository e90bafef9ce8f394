//! Reads the host from the first bytes of an HTTP/1 connection.

use crate::h1::MAX_HEADERS;

/// The largest head that is searched.
const MAX_HEAD_BYTES: usize = 16 * 1024;

/// The bytes are not a request head that names exactly one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("not an HTTP/1 request that names one host")]
pub struct InvalidHost;

/// The `Host` of the request that `bytes` start with, less its port. `None` asks for more bytes.
pub fn http_host(bytes: &[u8]) -> Result<Option<&str>, InvalidHost> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    match request.parse(&bytes[..bytes.len().min(MAX_HEAD_BYTES)]) {
        Ok(httparse::Status::Complete(_)) => {}
        Ok(httparse::Status::Partial) if bytes.len() < MAX_HEAD_BYTES => return Ok(None),
        _ => return Err(InvalidHost),
    }
    // A server believes a target in absolute form over the header.
    let has_plain_target = request
        .path
        .is_some_and(|path| path.starts_with('/') || path == "*");
    let mut hosts = request
        .headers
        .iter()
        .filter(|it| it.name.eq_ignore_ascii_case("host"));
    let host = hosts
        .next()
        .filter(|_| hosts.next().is_none() && has_plain_target);
    let host = host.and_then(|host| str::from_utf8(host.value).ok()?.split(':').next());
    host.map(Some).ok_or(InvalidHost)
}
