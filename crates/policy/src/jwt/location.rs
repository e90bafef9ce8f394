//! The locations in a request where a token may be.

use std::borrow::Cow;

use http::request::Parts;
use http::{HeaderName, header};
use percent_encoding::percent_decode;

use crate::normalize::with_target;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum TokenLocation {
    Header { name: HeaderName, prefix: Box<str> },
    Parameter(Box<str>),
    Cookie(Box<str>),
}

impl TokenLocation {
    /// Calls `found` with each token here, last first.
    pub(super) fn find(&self, request: &Parts, mut found: impl FnMut(&[u8])) {
        match self {
            Self::Header { name, prefix } => {
                let values = request.headers.get_all(name).iter().rev();
                values
                    .filter_map(|value| after_prefix(value.as_bytes(), prefix.as_bytes()))
                    .for_each(found);
            }
            Self::Parameter(wanted) => {
                if let Some((_, value)) =
                    parameters(request).find(|(name, _)| **name == *wanted.as_bytes())
                {
                    found(&Cow::from(percent_decode(value)));
                }
            }
            Self::Cookie(wanted) => {
                if let Some((_, value)) =
                    cookies(request).find(|(name, _)| *name == wanted.as_bytes())
                {
                    found(
                        value
                            .strip_prefix(b"\"")
                            .and_then(|rest| rest.strip_suffix(b"\""))
                            .unwrap_or(value),
                    );
                }
            }
        }
    }

    /// Removes the whole header, or every parameter of the name. Cookies are left.
    pub(super) fn remove(&self, request: &mut Parts) {
        match self {
            Self::Header { name, .. } => _ = request.headers.remove(name),
            Self::Parameter(unwanted) => {
                let pairs = request.uri.query().unwrap_or_default().split('&');
                let kept: Vec<_> = pairs
                    .filter(|pair| *parameter(pair).0 != *unwanted.as_bytes())
                    .collect();
                let query = Some(kept.join("&")).filter(|query| !query.is_empty());
                if let Some(uri) = with_target(
                    &request.uri,
                    request.uri.path().to_owned(),
                    query.as_deref(),
                ) {
                    request.uri = uri;
                }
            }
            Self::Cookie(_) => {}
        }
    }
}

/// The query's names, decoded, each with its value as written.
pub(super) fn parameters(request: &Parts) -> impl Iterator<Item = (Cow<'_, [u8]>, &[u8])> {
    request
        .uri
        .query()
        .into_iter()
        .flat_map(|query| query.split('&'))
        .map(parameter)
}

fn parameter(pair: &str) -> (Cow<'_, [u8]>, &[u8]) {
    let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
    (percent_decode(name.as_bytes()).into(), value.as_bytes())
}

pub(super) fn cookies(request: &Parts) -> impl Iterator<Item = (&[u8], &[u8])> {
    let values = request.headers.get_all(header::COOKIE).into_iter();
    values
        .flat_map(|value| value.as_bytes().split(|&byte| byte == b';'))
        .filter_map(|pair| {
            let equals = pair.iter().position(|&byte| byte == b'=')?;
            Some((pair[..equals].trim_ascii_start(), &pair[equals + 1..]))
        })
}

/// As in Envoy, the prefix may be anywhere in the value, and punctuation after it is skipped.
fn after_prefix<'v>(value: &'v [u8], prefix: &[u8]) -> Option<&'v [u8]> {
    if prefix.is_empty() {
        return Some(value);
    }
    let start = value
        .windows(prefix.len())
        .position(|window| window == prefix)?;
    let rest = &value[start + prefix.len()..];
    let is_token_byte = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
    Some(&rest[rest.iter().position(is_token_byte).unwrap_or(rest.len())..])
}
