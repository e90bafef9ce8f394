//! The headers that a sidecar adds, removes and joins before policies see them.

use culvert_proto::head::Head;
use foldhash::HashSet;
use http::{HeaderName, HeaderValue, Version};
use smallvec::SmallVec;

use super::{BadRequest, RequestIds};
use crate::Connection;

pub(crate) const X_FORWARDED_CLIENT_CERT: &str = "x-forwarded-client-cert";
pub(crate) const X_FORWARDED_FOR: &str = "x-forwarded-for";
pub(crate) const X_FORWARDED_PROTO: &str = "x-forwarded-proto";
const X_REQUEST_ID: &str = "x-request-id";

const MAX_HEADERS: usize = 4096;

const UNWANTED: [&str; 3] = ["x-envoy-internal", "keep-alive", "proxy-connection"];

/// The headers of which Envoy keeps a single value.
const JOINED: [&str; 16] = [
    "accept",
    "accept-encoding",
    "authorization",
    "cache-control",
    "content-encoding",
    "content-type",
    "if-none-match",
    "origin",
    "pragma",
    "referer",
    "user-agent",
    "via",
    X_FORWARDED_FOR,
    "x-forwarded-host",
    X_FORWARDED_PROTO,
    X_REQUEST_ID,
];

pub(super) fn clean(
    request: &mut Head,
    connection: &Connection,
    ids: &mut RequestIds,
) -> Result<(), BadRequest> {
    if request.len() > MAX_HEADERS {
        return Err(BadRequest::TooManyHeaders);
    }
    remove_nominated(request)?;
    if request.may_repeat_a_name() {
        join_repeats(request)?;
    }
    for name in UNWANTED {
        request.remove(name);
    }
    if request.get(X_REQUEST_ID).is_none_or(<[u8]>::is_empty)
        && let Some(id) = ids.take()
    {
        set(request, X_REQUEST_ID, &id)?;
    }
    let is_mtls = connection.principal.is_some();
    if !request.contains(X_FORWARDED_PROTO) {
        let scheme = if is_mtls { "https" } else { "http" };
        set(request, X_FORWARDED_PROTO, scheme.as_bytes())?;
    }
    let element = connection.client_cert.as_ref().filter(|_| is_mtls);
    match element.map(HeaderValue::as_bytes) {
        Some(element) => extend(request, X_FORWARDED_CLIENT_CERT, element)?,
        None => _ = request.remove(X_FORWARDED_CLIENT_CERT),
    }
    Ok(())
}

/// Adds a value beside any that the header has, or joined to it if it is that kind of header.
pub(crate) fn add_header(
    request: &mut Head,
    name: &HeaderName,
    value: &[u8],
) -> Result<(), BadRequest> {
    if JOINED.contains(&name.as_str()) {
        return extend(request, name.as_str(), value);
    }
    if request.len() > 2 * MAX_HEADERS {
        return Err(BadRequest::TooManyHeaders);
    }
    (request.append(name.as_ref(), value)).map_err(|_| BadRequest::TooManyHeaders)
}

/// A header's name as the rules keep it.
pub(crate) fn lower_case(name: &[u8]) -> SmallVec<[u8; 64]> {
    let mut name = SmallVec::from_slice(name);
    name.make_ascii_lowercase();
    name
}

/// Removes the headers that `Connection` names, and their names with them. Otherwise a client
/// could have a later hop drop a header that a policy relied on, or that the proxy wrote.
fn remove_nominated(request: &mut Head) -> Result<(), BadRequest> {
    const OPTIONS: [&str; 4] = ["close", "keep-alive", "upgrade", "te"];
    let is_option = |token: &[u8]| {
        OPTIONS
            .iter()
            .any(|option| token.eq_ignore_ascii_case(option.as_bytes()))
    };
    if request.tokens("connection").all(is_option) {
        return Ok(());
    }
    let (options, names): (Vec<_>, Vec<_>) =
        (request.tokens("connection")).partition(|token| is_option(token));
    let options = options.join(&b',');
    let names = names.into_iter().map(|name| {
        let name = HeaderName::from_bytes(name).ok()?;
        let must_stay = matches!(
            name.as_str(),
            "host" | "content-length" | "transfer-encoding"
        ) || name.as_str().starts_with("x-forwarded-");
        (!must_stay).then(|| name.as_str().as_bytes().to_vec())
    });
    let names: Option<HashSet<_>> = names.collect();
    let names = names.ok_or(BadRequest::ConnectionHeader)?;
    request.retain(|field| !names.contains(&*lower_case(field.name)));
    if options.is_empty() {
        request.remove("connection");
        return Ok(());
    }
    set(request, "connection", &options)
}

fn join_repeats(request: &mut Head) -> Result<(), BadRequest> {
    let cookie = (request.version >= Version::HTTP_2).then_some(("cookie", "; "));
    for (name, separator) in JOINED.into_iter().map(|name| (name, ",")).chain(cookie) {
        if request.get_all(name).nth(1).is_some() {
            let joined = join(request.get_all(name), separator);
            set(request, name, &joined)?;
        }
    }
    Ok(())
}

/// Puts `value` at the end of the one line that the header is to have.
fn extend(request: &mut Head, name: &str, value: &[u8]) -> Result<(), BadRequest> {
    if !request.contains(name) {
        return set(request, name, value);
    }
    let joined = join(request.get_all(name).chain([value]), ",");
    set(request, name, &joined)
}

fn join<'v>(values: impl Iterator<Item = &'v [u8]>, separator: &str) -> Vec<u8> {
    Vec::from_iter(values.filter(|value| !value.is_empty())).join(separator.as_bytes())
}

/// Every value here is valid, so only the size of the head can be at fault.
fn set(request: &mut Head, name: &str, value: &[u8]) -> Result<(), BadRequest> {
    (request.set(name.as_bytes(), value)).map_err(|_| BadRequest::TooManyHeaders)
}
