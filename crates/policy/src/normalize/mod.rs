//! Cleans a request, so that the policies and the application read the same thing.

mod byte_set;
mod error;
mod headers;
mod id;
mod path;
pub(crate) mod readings;

use std::borrow::Cow;

use http::request::Parts;
use http::uri::{PathAndQuery, Uri};
use http::{HeaderValue, Version, header};

pub use error::BadRequest;
pub(crate) use headers::{X_FORWARDED_CLIENT_CERT, X_FORWARDED_FOR, X_FORWARDED_PROTO, add_header};
pub(crate) use id::RequestIds;
pub use path::PathNormalization;
pub(crate) use path::{
    decode_slashes, merge_slashes, normalize_path, resolve_dots, strip_parameters,
};

use self::byte_set::byte_set;
use crate::Connection;
use crate::index::ports::PortSet;

/// What cleaning found a request's path to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PathKind {
    /// Every server reads it alike.
    Ordinary,
    /// It has an escape, a parameter, or an empty or dot segment.
    Unusual,
}

pub(crate) fn clean(
    request: &mut Parts,
    connection: &Connection,
    normalization: PathNormalization,
    host_ports: &PortSet,
    ids: &mut RequestIds,
) -> Result<PathKind, BadRequest> {
    if request
        .method
        .as_str()
        .bytes()
        .any(|byte| byte.is_ascii_lowercase())
    {
        return Err(BadRequest::Method);
    }
    let kind = match normalize_path(request.uri.path(), normalization)? {
        Cow::Borrowed(_) => PathKind::Ordinary,
        Cow::Owned(path) => {
            request.uri =
                with_target(&request.uri, path, request.uri.query()).ok_or(BadRequest::Target)?;
            PathKind::Unusual
        }
    };
    headers::clean(request, connection, ids)?;
    // HTTP/1.0 needs no host. The application then picks one, which no rule on hosts could check.
    let may_lack_host = request.version == Version::HTTP_10
        && authority(request).is_none()
        && !host_ports.contains(connection.destination.port());
    if !may_lack_host {
        settle_host(request)?;
    }
    Ok(kind)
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
    let effective = in_target.or(host).ok_or(BadRequest::Host)?;
    if !effective.iter().fold(true, |is_valid, &byte| {
        is_valid & HOST_BYTES[usize::from(byte)]
    }) {
        return Err(BadRequest::Host);
    }
    if host.is_some_and(|host| host != effective) {
        let value = HeaderValue::from_bytes(effective).map_err(|_| BadRequest::Host)?;
        request.headers.insert(header::HOST, value);
    }
    Ok(())
}

/// RFC 3986's bytes for a host and port. `@` is left out, since user information has no place here.
static HOST_BYTES: [bool; 256] = byte_set(b"-._~%!$&'()*+,;=:[]");
