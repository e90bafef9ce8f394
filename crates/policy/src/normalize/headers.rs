//! The headers that a sidecar adds, removes and joins before policies see them.

use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Version, header};

use super::{BadRequest, RequestIds};
use crate::Connection;

pub(crate) const X_FORWARDED_CLIENT_CERT: HeaderName =
    HeaderName::from_static("x-forwarded-client-cert");
pub(crate) const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
pub(crate) const X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const X_REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

/// Far enough below the size at which a `HeaderMap` refuses more.
const MAX_HEADERS: usize = 4096;

pub(super) fn clean(
    request: &mut Parts,
    connection: &Connection,
    ids: &mut RequestIds,
) -> Result<(), BadRequest> {
    let headers = &mut request.headers;
    if headers.len() > MAX_HEADERS {
        return Err(BadRequest::TooManyHeaders);
    }
    if headers.contains_key(header::CONNECTION) {
        remove_nominated(headers)?;
    }
    if headers.len() > headers.keys_len() {
        join_repeats(headers, request.version)?;
    }

    // One pass over the names costs less than hashing each of the names looked for.
    let (mut has_id, mut has_proto, mut has_cert, mut has_unwanted) = (false, false, false, false);
    for (name, value) in headers.iter() {
        match name.as_str() {
            "x-request-id" => has_id = !value.is_empty(),
            "x-forwarded-proto" => has_proto = true,
            "x-forwarded-client-cert" => has_cert = true,
            name => has_unwanted |= UNWANTED.contains(&name),
        }
    }
    if has_unwanted {
        UNWANTED.iter().for_each(|name| _ = headers.remove(*name));
    }
    if !has_id && let Some(id) = ids.take() {
        set(headers, X_REQUEST_ID, id)?;
    }
    if !has_proto {
        const HTTP: HeaderValue = HeaderValue::from_static("http");
        const HTTPS: HeaderValue = HeaderValue::from_static("https");
        set(
            headers,
            X_FORWARDED_PROTO,
            if connection.principal.is_some() {
                HTTPS
            } else {
                HTTP
            },
        )?;
    }
    match connection
        .client_cert
        .as_ref()
        .filter(|_| connection.principal.is_some())
    {
        Some(element) if has_cert => {
            let chain = join(
                headers
                    .get_all(X_FORWARDED_CLIENT_CERT)
                    .iter()
                    .chain([element]),
                b",",
            );
            set(headers, X_FORWARDED_CLIENT_CERT, chain)?;
        }
        Some(element) => set(headers, X_FORWARDED_CLIENT_CERT, element.clone())?,
        None if has_cert => _ = headers.remove(X_FORWARDED_CLIENT_CERT),
        None => {}
    }
    Ok(())
}

const UNWANTED: [&str; 3] = ["x-envoy-internal", "keep-alive", "proxy-connection"];

/// Adds a value beside any that the header has, or joined to it if it is that kind of header.
pub(crate) fn add_header(
    headers: &mut HeaderMap,
    name: &HeaderName,
    value: HeaderValue,
) -> Result<(), BadRequest> {
    if is_joined(name) {
        let joined = join(headers.get_all(name).iter().chain([&value]), b",");
        return set(headers, name.clone(), joined);
    }
    headers
        .try_append(name, value)
        .map(drop)
        .map_err(|_| BadRequest::TooManyHeaders)
}

/// Removes the headers that `Connection` names, and their names with them. Otherwise a client
/// could have a later hop drop a header that a policy relied on, or that the proxy wrote.
fn remove_nominated(headers: &mut HeaderMap) -> Result<(), BadRequest> {
    const OPTIONS: [&str; 4] = ["close", "keep-alive", "upgrade", "te"];
    let is_option = |token: &[u8]| {
        OPTIONS
            .iter()
            .any(|option| token.eq_ignore_ascii_case(option.as_bytes()))
    };
    let tokens = || {
        let values = headers.get_all(header::CONNECTION).into_iter();
        let tokens = values.flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
        tokens
            .map(<[u8]>::trim_ascii)
            .filter(|token| !token.is_empty())
    };
    if tokens().all(is_option) {
        return Ok(());
    }
    let (options, names): (Vec<_>, Vec<_>) = tokens().partition(|token| is_option(token));
    let options =
        HeaderValue::from_bytes(&options.join(&b',')).map_err(|_| BadRequest::ConnectionHeader)?;
    let names: Result<Vec<_>, _> = names.into_iter().map(HeaderName::from_bytes).collect();
    for name in names.map_err(|_| BadRequest::ConnectionHeader)? {
        let must_stay = matches!(
            name.as_str(),
            "host" | "content-length" | "transfer-encoding"
        );
        if must_stay || name.as_str().starts_with("x-forwarded-") {
            return Err(BadRequest::ConnectionHeader);
        }
        headers.remove(name);
    }
    headers.remove(header::CONNECTION);
    if options.is_empty() {
        Ok(())
    } else {
        set(headers, header::CONNECTION, options)
    }
}

fn join_repeats(headers: &mut HeaderMap, version: Version) -> Result<(), BadRequest> {
    let separator = |name: &HeaderName| match name {
        _ if is_joined(name) => Some(&b","[..]),
        _ if name == header::COOKIE && version >= Version::HTTP_2 => Some(&b"; "[..]),
        _ => None,
    };
    let joined: Vec<_> = headers
        .keys()
        .filter_map(|name| Some((name, separator(name)?, headers.get_all(name))))
        .filter(|(_, _, values)| values.iter().nth(1).is_some())
        .map(|(name, separator, values)| (name.clone(), join(values.iter(), separator)))
        .collect();
    joined
        .into_iter()
        .try_for_each(|(name, value)| set(headers, name, value))
}

/// The headers of which Envoy keeps a single value.
fn is_joined(name: &HeaderName) -> bool {
    matches!(
        name.as_str(),
        "accept"
            | "accept-encoding"
            | "authorization"
            | "cache-control"
            | "content-encoding"
            | "content-type"
            | "if-none-match"
            | "origin"
            | "pragma"
            | "referer"
            | "user-agent"
            | "via"
            | "x-forwarded-for"
            | "x-forwarded-host"
            | "x-forwarded-proto"
            | "x-request-id"
    )
}

fn join<'v>(values: impl Iterator<Item = &'v HeaderValue>, separator: &[u8]) -> HeaderValue {
    let parts: Vec<_> = values
        .map(HeaderValue::as_bytes)
        .filter(|part| !part.is_empty())
        .collect();
    HeaderValue::from_bytes(&parts.join(separator)).expect("header values stay valid when joined")
}

fn set(headers: &mut HeaderMap, name: HeaderName, value: HeaderValue) -> Result<(), BadRequest> {
    headers
        .try_insert(name, value)
        .map(drop)
        .map_err(|_| BadRequest::TooManyHeaders)
}
