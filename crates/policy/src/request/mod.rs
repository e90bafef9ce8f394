//! Cleans a request, so that the policies and the application read the same thing.

mod headers;
mod id;
mod path;

use http::request::Parts;
use http::uri::{PathAndQuery, Uri};
use http::{HeaderValue, header};

pub(crate) use headers::{X_FORWARDED_CLIENT_CERT, X_FORWARDED_FOR, X_FORWARDED_PROTO, add_header};
pub(crate) use id::RequestIds;
pub use path::PathNormalization;
pub(crate) use path::{decode_escape, normalize_path};

use crate::Connection;

/// Why a request cannot be judged safely.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadRequest {
    /// The target is `*`, an authority alone, or too long once escaped.
    #[error("the request target is not a usable path")]
    Target,
    /// An application might end the path there.
    #[error("the path contains %00")]
    NulInPath,
    /// An application might take `post` for `POST`.
    #[error("the method is not in upper case")]
    Method,
    /// There is no host, more than one, or one that is not a host and port.
    #[error("the request does not have exactly one valid host")]
    Host,
    /// Removing the header would change where the request goes, or whom it seems to come from.
    #[error("the Connection header names a header that must stay")]
    ConnectionHeader,
    /// Far more than any HTTP server accepts.
    #[error("the request has too many headers")]
    TooManyHeaders,
}

pub(crate) fn clean(
    request: &mut Parts,
    connection: &Connection,
    normalization: PathNormalization,
    ids: &mut RequestIds,
) -> Result<(), BadRequest> {
    if request
        .method
        .as_str()
        .bytes()
        .any(|byte| byte.is_ascii_lowercase())
    {
        return Err(BadRequest::Method);
    }
    let path = normalize_path(request.uri.path(), normalization)?;
    if let std::borrow::Cow::Owned(path) = path {
        request.uri =
            with_target(&request.uri, path, request.uri.query()).ok_or(BadRequest::Target)?;
    }
    headers::clean(request, connection, ids)?;
    settle_host(request)
}

/// The host and port that the request is for.
pub(crate) fn authority(request: &Parts) -> Option<&[u8]> {
    match request.uri.authority() {
        Some(authority) => Some(authority.as_str().as_bytes()),
        None => request.headers.get(header::HOST).map(HeaderValue::as_bytes),
    }
}

/// `uri` with another path and query.
pub(crate) fn with_target(uri: &Uri, mut path: String, query: Option<&str>) -> Option<Uri> {
    if let Some(query) = query {
        path.push('?');
        path.push_str(query);
    }
    let mut parts = uri.clone().into_parts();
    parts.path_and_query = Some(PathAndQuery::try_from(path).ok()?);
    Uri::from_parts(parts).ok()
}

/// An authority in the target overrides `Host`, which is rewritten so that the two cannot differ.
fn settle_host(request: &mut Parts) -> Result<(), BadRequest> {
    let mut hosts = request.headers.get_all(header::HOST).iter();
    let (host, None) = (hosts.next(), hosts.next()) else {
        return Err(BadRequest::Host);
    };
    let host = host.map(HeaderValue::as_bytes);
    let in_target = request
        .uri
        .authority()
        .map(|authority| authority.as_str().as_bytes());
    let judged = in_target.or(host).ok_or(BadRequest::Host)?;
    if !judged.iter().fold(true, |is_valid, &byte| {
        is_valid & HOST_BYTES[usize::from(byte)]
    }) {
        return Err(BadRequest::Host);
    }
    if host.is_some_and(|host| host != judged) {
        let value = HeaderValue::from_bytes(judged).map_err(|_| BadRequest::Host)?;
        request.headers.insert(header::HOST, value);
    }
    Ok(())
}

/// RFC 3986's bytes for a host and port. `@` is left out, since user information has no place here.
static HOST_BYTES: [bool; 256] = byte_set(b"-._~%!$&'()*+,;=:[]");

/// A table of the letters, the digits and `marks`.
const fn byte_set(marks: &[u8]) -> [bool; 256] {
    let mut table = [false; 256];
    let mut i = 0;
    while i < table.len() {
        table[i] = (i as u8).is_ascii_alphanumeric();
        i += 1;
    }
    i = 0;
    while i < marks.len() {
        table[marks[i] as usize] = true;
        i += 1;
    }
    table
}
