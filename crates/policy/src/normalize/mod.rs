//! Cleans a request, so that the policies and the application read the same thing.

mod byte_set;
mod error;
mod headers;
mod id;
mod path;
pub(crate) mod readings;

use std::borrow::Cow;

use culvert_proto::head::Head;
use http::Version;
use http::uri::Authority;

pub use error::BadRequest;
pub(crate) use headers::{
    X_FORWARDED_CLIENT_CERT, X_FORWARDED_FOR, X_FORWARDED_PROTO, add_header, lower_case,
};
pub(crate) use id::RequestIds;
pub use path::PathNormalization;
pub(crate) use path::{
    decode_slashes, merge_slashes, normalize_path, resolve_dots, strip_parameters,
};

use self::byte_set::byte_set;
use crate::Connection;

/// The longest target that escaping may make.
const MAX_TARGET_BYTES: usize = 64 * 1024;

/// What cleaning found a request's path to be.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PathKind {
    /// Every server reads it alike.
    Ordinary,
    /// It has an escape, a parameter, or an empty or dot segment.
    Unusual,
}

pub(crate) fn clean(
    request: &mut Head,
    connection: &Connection,
    normalization: PathNormalization,
    is_host_tested: bool,
    ids: &mut RequestIds,
) -> Result<PathKind, BadRequest> {
    if request.method().iter().any(u8::is_ascii_lowercase) {
        return Err(BadRequest::Method);
    }
    // A fragment is no part of a request, and servers differ on what to make of one.
    if let Some(end) = request.target().iter().position(|&byte| byte == b'#') {
        let target = request.target()[..end].to_vec();
        set_target(request, target, None)?;
    }
    let path = str::from_utf8(request.path()).map_err(|_| BadRequest::Target)?;
    let kind = match normalize_path(path, normalization)? {
        Cow::Borrowed(_) => PathKind::Ordinary,
        Cow::Owned(path) => {
            let query = request.query().map(<[u8]>::to_vec);
            set_target(request, path.into(), query.as_deref())?;
            PathKind::Unusual
        }
    };
    headers::clean(request, connection, ids)?;
    // HTTP/1.0 needs no host. The application then picks one, which no rule on hosts could check.
    let may_lack_host =
        request.version == Version::HTTP_10 && request.host().is_none() && !is_host_tested;
    if !may_lack_host {
        settle_host(request)?;
    }
    // gRPC gives a list of addresses as its authority. An application could read any one of them as
    // the host, so such a list passes only where no rule could be evaded by it.
    if let (Version::HTTP_2, Some(host)) = (request.version, request.host())
        && is_host_tested
    {
        Authority::try_from(host).map_err(|_| BadRequest::Host)?;
    }
    Ok(kind)
}

pub(crate) fn join_target(mut path: Vec<u8>, query: Option<&[u8]>) -> Vec<u8> {
    if let Some(query) = query {
        path.push(b'?');
        path.extend_from_slice(query);
    }
    path
}

/// Gives `request` another path and query.
pub(crate) fn set_target(
    request: &mut Head,
    path: Vec<u8>,
    query: Option<&[u8]>,
) -> Result<(), BadRequest> {
    let target = join_target(path, query);
    if target.len() > MAX_TARGET_BYTES {
        return Err(BadRequest::Target);
    }
    request.set_target(&target).map_err(|_| BadRequest::Target)
}

/// An authority in the target overrides `Host`, which is rewritten so that the two cannot differ.
fn settle_host(request: &mut Head) -> Result<(), BadRequest> {
    let (host, None) = ({
        let mut hosts = request.get_all("host");
        (hosts.next(), hosts.next())
    }) else {
        return Err(BadRequest::Host);
    };
    let effective = request.authority().or(host).ok_or(BadRequest::Host)?;
    if !effective.iter().fold(true, |is_valid, &byte| {
        is_valid & HOST_BYTES[usize::from(byte)]
    }) {
        return Err(BadRequest::Host);
    }
    // HTTP/1 is passed on in origin form, where only `Host` can name the host.
    let needs_host = host.is_some() || request.version < Version::HTTP_2;
    if needs_host && host != Some(effective) {
        let value = effective.to_vec();
        request.set(b"host", &value).map_err(|_| BadRequest::Host)?;
    }
    Ok(())
}

/// RFC 3986's bytes for a host and port. `@` is left out, since user information has no place here.
static HOST_BYTES: [bool; 256] = byte_set(b"-._~%!$&'()*+,;=:[]");
