//! Questions about a set of header fields.

use http::{HeaderMap, HeaderName};

/// Whether `name` appears exactly once, with `expected` as its value in any case.
pub(crate) fn has_only(headers: &HeaderMap, name: HeaderName, expected: &str) -> bool {
    let mut values = headers.get_all(name).into_iter();
    values
        .next()
        .is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(expected.as_bytes()))
        && values.next().is_none()
}
