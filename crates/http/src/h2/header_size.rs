//! How large a head or a set of trailers is, for the limits and for the memory budget.

use http::HeaderMap;
use http::request::Parts;
use http::uri::Authority;

/// About the memory that a field takes beyond its [size in a list](list_size).
pub(super) const FIELD_OVERHEAD: usize = 96;

/// The size of a request head, with its pseudo-headers.
pub(super) fn head_size(head: &Parts) -> usize {
    let target = head.uri.path_and_query().map_or("", |it| it.as_str());
    let authority = head.uri.authority().map_or("", Authority::as_str);
    head.method.as_str().len() + authority.len() + target.len() + list_size(&head.headers)
}

/// The size of a set of fields, as RFC 9113 counts it.
pub(super) fn list_size(fields: &HeaderMap) -> usize {
    let sizes = fields
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len() + 32);
    sizes.sum()
}

/// About the memory that a set of fields takes.
pub(super) fn memory_size(fields: &HeaderMap) -> usize {
    list_size(fields) + FIELD_OVERHEAD * fields.len()
}
