//! Sources of keys, without the secrets that their URIs may hold.

use culvert_policy::KeySource;

/// The source as logs and metrics name it.
pub(super) fn name(source: &KeySource) -> String {
    let (KeySource::Uri(text) | KeySource::Discovery { issuer: text }) = source;
    without_secrets(text)
}

/// `uri` less its password and its query, and no longer than a message needs.
pub(super) fn without_secrets(uri: &str) -> String {
    let uri = uri.split(['?', '#']).next().unwrap_or(uri);
    let (scheme, rest) = uri.split_at(uri.find("://").map_or(0, |at| at + 3));
    let authority = rest.split('/').next().unwrap_or(rest);
    let host = authority
        .rfind('@')
        .filter(|_| !scheme.is_empty())
        .map_or(0, |at| at + 1);
    scheme
        .chars()
        .chain(rest[host..].chars())
        .take(500)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_has_no_password_and_no_query() {
        for (uri, name) in [
            ("https://me:p@ss@host:1/a@b?key=1", "https://host:1/a@b"),
            ("ftp://me:secret@host#key", "ftp://host"),
            ("robot@issuer.example", "robot@issuer.example"),
        ] {
            assert_eq!(without_secrets(uri), name);
        }
    }
}
