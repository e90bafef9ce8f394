//! Path normalisation, step for step as Envoy does it for Istio.

use std::borrow::Cow;
use std::str::FromStr;

use serde::Deserialize;

use super::BadRequest;
use super::byte_set::byte_set;

/// How far paths are cleaned. These are the modes of Istio's `meshConfig.pathNormalization`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub enum PathNormalization {
    /// Resolves dot segments, turns backslashes into slashes and decodes needless escapes.
    #[default]
    Base,
    /// Also merges runs of slashes.
    MergeSlashes,
    /// Also decodes `%2F` and `%5C`, before all else.
    DecodeAndMergeSlashes,
}

impl FromStr for PathNormalization {
    type Err = &'static str;

    /// Accepts Istio's spelling too, such as `MERGE_SLASHES`.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().replace('_', "-").as_str() {
            "base" | "default" => Ok(Self::Base),
            "merge-slashes" => Ok(Self::MergeSlashes),
            "decode-and-merge-slashes" => Ok(Self::DecodeAndMergeSlashes),
            _ => Err("expected base, merge-slashes or decode-and-merge-slashes"),
        }
    }
}

impl TryFrom<String> for PathNormalization {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

/// The bytes that stand for themselves. `%` and `\` need a closer look, and the rest are escaped.
static PLAIN: [bool; 256] = byte_set(b"-._~!$&'()*+,;=:@/[]");
/// [`PLAIN`] without `;`, which some servers read as the start of a parameter.
static ORDINARY: [bool; 256] = byte_set(b"-._~!$&'()*+,=:@/[]");
static UNRESERVED: [bool; 256] = byte_set(b"-._~");

/// Cleans a path that has no query. Borrows it only if it is plainly clean already, and every
/// server reads it alike.
pub(crate) fn normalize_path(
    path: &str,
    mode: PathNormalization,
) -> Result<Cow<'_, str>, BadRequest> {
    if !path.starts_with('/') {
        return Err(BadRequest::Target);
    }
    let is_clean = path.as_bytes().windows(2).fold(true, |is_clean, pair| {
        let starts_odd_segment = (pair[0] == b'/') & ((pair[1] == b'.') | (pair[1] == b'/'));
        is_clean & ORDINARY[usize::from(pair[1])] & !starts_odd_segment
    });
    if is_clean {
        return Ok(path.into());
    }

    let mut path = Cow::from(path);
    if mode == PathNormalization::DecodeAndMergeSlashes {
        let decoded = decode_slashes(&path);
        path = decoded.replace("%5C", "\\").replace("%5c", "\\").into();
    }
    let path = respell(strip_dot_parameters(&path).as_bytes())?;
    let merges = mode != PathNormalization::Base;
    Ok(resolve_dots(&escape_dot_parameters(&path), merges).into())
}

pub(crate) fn decode_slashes(path: &str) -> String {
    path.replace("%2F", "/").replace("%2f", "/")
}

pub(crate) fn merge_slashes(path: &str) -> String {
    let mut merged = String::with_capacity(path.len());
    for next in path.chars() {
        if next != '/' || !merged.ends_with('/') {
            merged.push(next);
        }
    }
    merged
}

/// Ends each segment at its first `;`, as servlet containers do.
pub(crate) fn strip_parameters(path: &str) -> String {
    let names = path
        .split('/')
        .map(|segment| segment.split_once(';').map_or(segment, |(name, _)| name));
    names.collect::<Vec<_>>().join("/")
}

/// Some servers read `/..;x/` as `/../`, so it must be resolved as one.
fn strip_dot_parameters(path: &str) -> String {
    let segments = path
        .split('/')
        .map(|segment| match segment.split_once(';') {
            Some((dots @ ("." | ".."), _)) => dots,
            _ => segment,
        });
    segments.collect::<Vec<_>>().join("/")
}

/// Respelling makes `/..;` of `/%2e%2e;`. Envoy takes that for an ordinary segment, so it must
/// reach the application as one.
fn escape_dot_parameters(path: &str) -> String {
    path.replace("/..;", "/..%3B").replace("/.;", "/.%3B")
}

/// Gives each character its one canonical spelling.
fn respell(mut rest: &[u8]) -> Result<String, BadRequest> {
    let mut path = String::with_capacity(rest.len());
    while let Some((byte, after)) = next_decoded(rest) {
        match byte {
            b'%' if rest.starts_with(b"%00") => return Err(BadRequest::NulInPath),
            b'%' if decode_escape(rest).is_none() && starts_with_hex_pair(after) => {
                path.push_str("%25")
            }
            b'\\' => path.push('/'),
            _ if byte == b'%' || PLAIN[usize::from(byte)] => path.push(byte.into()),
            _ => path.push_str(&format!("%{byte:02X}")),
        }
        rest = after;
    }
    Ok(path)
}

/// The first byte and what follows it, where an escaped unreserved character counts as that byte.
fn next_decoded(text: &[u8]) -> Option<(u8, &[u8])> {
    match decode_escape(text) {
        Some(byte) if UNRESERVED[usize::from(byte)] => Some((byte, &text[3..])),
        _ => text.split_first().map(|(byte, rest)| (*byte, rest)),
    }
}

/// Whether decoding would leave two hex digits here, making a new escape of a stray `%` before them.
fn starts_with_hex_pair(text: &[u8]) -> bool {
    let hex = |text| {
        next_decoded(text)
            .filter(|(byte, _)| byte.is_ascii_hexdigit())
            .map(|(_, rest)| rest)
    };
    hex(text).and_then(hex).is_some()
}

/// The byte that `text` starts with an escape of.
fn decode_escape(text: &[u8]) -> Option<u8> {
    let [b'%', high, low, ..] = *text else {
        return None;
    };
    let digit = |byte: u8| char::from(byte).to_digit(16);
    Some((digit(high)? * 16 + digit(low)?) as u8)
}

/// Slashes are merged only afterwards, so an empty segment counts for `..` in every mode.
pub(crate) fn resolve_dots(path: &str, merges: bool) -> String {
    let mut kept = Vec::new();
    let mut segments = path.split('/').skip(1).peekable();
    while let Some(segment) = segments.next() {
        if segment == ".." {
            kept.pop();
        }
        if !matches!(segment, "." | "..") {
            kept.push(segment);
        } else if segments.peek().is_none() {
            kept.push("");
        }
    }
    let mut resolved = String::with_capacity(path.len());
    for segment in kept {
        if !(merges && resolved.ends_with('/')) {
            resolved.push('/');
        }
        resolved.push_str(segment);
    }
    resolved
}

#[cfg(test)]
mod tests {
    use super::PathNormalization::{Base, DecodeAndMergeSlashes, MergeSlashes};
    use super::*;

    #[test]
    fn paths_are_cleaned_as_each_mode_says() {
        let cases = [
            (Base, "/", "/"),
            (Base, "/a/..;x/b", "/b"),
            (Base, "/admin;x", "/admin;x"),
            (Base, "/a/%2e%2e;x/%2e;/b", "/a/..%3Bx/.%3B/b"),
            (Base, "/a\\..;\\b", "/a/..%3B/b"),
            (Base, "/a/%2e%2E/b", "/b"),
            (Base, "/a\\..\\b", "/b"),
            (Base, "/%61%2f%2F%2541", "/a%2f%2F%2541"),
            (Base, "/a//../b", "/a/b"),
            (Base, "/../../a/.", "/a/"),
            (Base, "/a/b/..", "/a/"),
            (Base, "/.hidden/...", "/.hidden/..."),
            (Base, "/\"<>^`{|}é[]", "/%22%3C%3E%5E%60%7B%7C%7D%C3%A9[]"),
            (Base, "/%%361", "/%2561"),
            (Base, "/%2%65%2%65/x", "/%252e%252e/x"),
            (Base, "/100%/%zz", "/100%/%zz"),
            (MergeSlashes, "//a///b//", "/a/b/"),
            (MergeSlashes, "/a//../b", "/a/b"),
            (MergeSlashes, "/a%2fb", "/a%2fb"),
            (DecodeAndMergeSlashes, "/a%2f%2F%5cb", "/a/b"),
            (DecodeAndMergeSlashes, "/public%2f..%2fadmin", "/admin"),
            (DecodeAndMergeSlashes, "/a%252fb", "/a%252fb"),
        ];
        for (mode, raw, clean) in cases {
            assert_eq!(
                normalize_path(raw, mode).as_deref(),
                Ok(clean),
                "{raw} under {mode:?}"
            );
        }
    }

    #[test]
    fn unusable_paths_are_refused() {
        assert_eq!(normalize_path("/a%00", Base), Err(BadRequest::NulInPath));
        assert_eq!(normalize_path("*", Base), Err(BadRequest::Target));
        assert_eq!(normalize_path("", Base), Err(BadRequest::Target));
    }
}
