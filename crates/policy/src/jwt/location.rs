//! The locations in a request where a token may be.

use std::borrow::Cow;

use culvert_proto::head::Head;
use http::HeaderName;
use percent_encoding::percent_decode;

use crate::normalize::set_target;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum TokenLocation {
    Header { name: HeaderName, prefix: Box<str> },
    Parameter(Box<str>),
    Cookie(Box<str>),
}

impl TokenLocation {
    /// Calls `found` with each token here, last first.
    pub(super) fn find(&self, request: &Head, mut found: impl FnMut(&[u8])) {
        match self {
            Self::Header { name, prefix } => {
                let values = request.get_all(name.as_str()).rev();
                values
                    .filter_map(|value| after_prefix(value, prefix.as_bytes()))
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
    pub(super) fn remove(&self, request: &mut Head) {
        match self {
            Self::Header { name, .. } => _ = request.remove(name.as_str()),
            Self::Parameter(unwanted) => {
                let pairs = request
                    .query()
                    .unwrap_or_default()
                    .split(|&byte| byte == b'&');
                let kept: Vec<_> = pairs
                    .filter(|pair| *parameter(pair).0 != *unwanted.as_bytes())
                    .collect();
                let query = Some(kept.join(&b'&')).filter(|query| !query.is_empty());
                // A part of a valid target is valid.
                let _ = set_target(request, request.path().to_vec(), query.as_deref());
            }
            Self::Cookie(_) => {}
        }
    }
}

/// The query's names, decoded, each with its value as written.
pub(super) fn parameters(request: &Head) -> impl Iterator<Item = (Cow<'_, [u8]>, &[u8])> {
    request
        .query()
        .into_iter()
        .flat_map(|query| query.split(|&byte| byte == b'&'))
        .map(parameter)
}

fn parameter(pair: &[u8]) -> (Cow<'_, [u8]>, &[u8]) {
    let mut parts = pair.splitn(2, |&byte| byte == b'=');
    let mut next = || parts.next().unwrap_or_default();
    (percent_decode(next()).into(), next())
}

pub(super) fn cookies(request: &Head) -> impl Iterator<Item = (&[u8], &[u8])> {
    request
        .get_all("cookie")
        .flat_map(|value| value.split(|&byte| byte == b';'))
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
