//! Lists of header names, as a provider's settings give them.

use http::HeaderName;
use serde::Serialize;

/// Header names in any case, each of which may start or end with `*`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct HeaderNames(Vec<String>);

impl HeaderNames {
    pub(super) fn new(patterns: Vec<String>) -> Result<Self, String> {
        match patterns.iter().any(|it| it == "*") {
            true => Err("`*` alone is not a name; write a prefix such as `x-auth-*`".to_owned()),
            false => Ok(Self(patterns)),
        }
    }

    pub(crate) fn extend(&mut self, other: &Self) {
        self.0.extend_from_slice(&other.0);
    }

    /// An item that matches no header, such as two names in one string. Istio accepts those.
    pub(super) fn first_invalid(&self) -> Option<&str> {
        self.0.iter().map(String::as_str).find(|pattern| {
            let name = (pattern
                .strip_prefix(['*', ':'])
                .or(pattern.strip_suffix('*')))
            .unwrap_or(pattern);
            name.contains('*') || HeaderName::try_from(name).is_err()
        })
    }

    /// Whether the list is empty.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the list has `name`.
    pub fn contains(&self, name: &[u8]) -> bool {
        self.any(name, u8::to_ascii_lowercase)
    }

    /// The same for a server that, like those that follow CGI, cannot tell `_` from `-`.
    pub(crate) fn contains_lookalike(&self, name: &[u8]) -> bool {
        self.any(name, |byte| match byte {
            b'_' => b'-',
            _ => byte.to_ascii_lowercase(),
        })
    }

    fn any(&self, name: &[u8], fold: fn(&u8) -> u8) -> bool {
        self.0.iter().any(|pattern| {
            let (part, wanted) = match pattern.as_bytes() {
                [b'*', end @ ..] => (&name[name.len().saturating_sub(end.len())..], end),
                [start @ .., b'*'] => (&name[..name.len().min(start.len())], start),
                whole => (name, whole),
            };
            part.len() == wanted.len() && part.iter().map(fold).eq(wanted.iter().map(fold))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_matches_whole_by_prefix_or_by_suffix() {
        let names = HeaderNames::new(["X-User", "x-auth-*", "*-id"].map(String::from).into());
        let names = names.unwrap();
        for name in ["x-user", "X-AUTH-email", "x-auth-", "tenant-ID"] {
            assert!(names.contains(name.as_bytes()), "{name}");
        }
        for name in ["", "x-users", "x-auth", "id", "x_user"] {
            assert!(!names.contains(name.as_bytes()), "{name}");
        }
        assert!(names.contains_lookalike(b"X_Auth_Email"));
    }
}
