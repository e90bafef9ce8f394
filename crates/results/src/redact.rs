//! Keeping passwords and tokens out of results, which get shared, and out of logs.

use percent_encoding::percent_decode_str;

use crate::RunResult;

/// What stands in place of a secret.
pub const REDACTED: &str = "REDACTED";

/// Parts of the names under which secrets are passed.
const HINTS: &[&str] = &[
    "accesskey",
    "access_key",
    "apikey",
    "api_key",
    "api-key",
    "authorization",
    "bearer",
    "cookie",
    "credential",
    "jwt",
    "passphrase",
    "passw",
    "private key",
    "private_key",
    "privatekey",
    "pwd",
    "secret",
    "token",
];
/// These count only as whole words of a parameter's name.
const WORDS: &[&str] = &["auth", "key", "pass", "pw", "sas", "sig", "signature"];

/// `url` without its credentials, and without the values of parameters that look secret.
pub fn url(url: &str) -> String {
    let url = url.split('#').next().unwrap_or(url);
    let (base, query) = url.split_at(url.find('?').unwrap_or(url.len()));
    let (scheme, rest) = base.split_at(base.find("://").map_or(0, |at| at + 3));
    let authority = &rest[..rest.find('/').unwrap_or(rest.len())];
    let rest = &rest[authority.rfind('@').map_or(0, |at| at + 1)..];
    let segments = rest
        .split('/')
        .map(|part| if has_jwt(part) { REDACTED } else { part });
    let mut safe = scheme.to_owned() + &segments.collect::<Vec<_>>().join("/");
    for pair in query.split_inclusive('&') {
        let name = pair.split('=').next().unwrap_or(pair);
        let decoded = percent_decode_str(pair).decode_utf8_lossy();
        // The value is searched too: the echo server's `header=Authorization:...` has its name there.
        if name.len() < pair.len() && (names_secret(name) || holds_secret(decoded.as_bytes())) {
            let separator = if pair.ends_with('&') { "&" } else { "" };
            safe += &format!("{name}={REDACTED}{separator}");
        } else {
            safe += pair;
        }
    }
    safe
}

/// Whether a body or a value seems to carry a secret: by a telling name, or by a JWT's shape.
pub fn holds_secret(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let lower = text.to_ascii_lowercase();
    let fields = ["pass=", "\"pass\"", "auth=", "\"auth\""];
    has_jwt(&text) || HINTS.iter().chain(&fields).any(|hint| lower.contains(hint))
}

impl RunResult {
    /// Fortio saves a target as it was given, and makes the labels and the `ID` from it. A report
    /// or an export would pass their secrets on.
    pub(crate) fn redact(&mut self) {
        let target = self.details.target_mut();
        let given = std::mem::take(target);
        *target = url(&given);
        let given = without_scheme(&given);
        if without_scheme(target) != given && self.labels.contains(given) {
            self.labels = self.labels.replace(given, without_scheme(target));
            self.id = Self::make_id(self.start_time, self.run_id, &self.labels);
        }
        if let Some((method, payload)) = self.run_type.split_once(" and Payload ")
            && holds_secret(payload.as_bytes())
        {
            self.run_type = format!("{method} and Payload {REDACTED}");
        }
    }
}

fn without_scheme(url: &str) -> &str {
    url.split_once("://").map_or(url, |(_, rest)| rest)
}

fn names_secret(name: &str) -> bool {
    let lower = name.to_ascii_lowercase();
    let mut words = lower.split(|c: char| !c.is_ascii_alphanumeric());
    words.any(|word| WORDS.contains(&word) || word.starts_with("session"))
}

fn has_jwt(text: &str) -> bool {
    text.split_once("eyJ")
        .is_some_and(|(_, rest)| rest.matches('.').count() >= 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_lose_their_secrets_and_nothing_else() {
        for (given, kept) in [
            (
                "http://a/auth/b@c?size=1&delay=5ms:20",
                "http://a/auth/b@c?size=1&delay=5ms:20",
            ),
            ("https://me:p@ss@a:1/b#access_token=x", "https://a:1/b"),
            ("me:pw@a", "a"),
            (
                "a?access_token=x&n=1&X-Amz-Signature=y",
                "a?access_token=REDACTED&n=1&X-Amz-Signature=REDACTED",
            ),
            ("a?key=x&design=1", "a?key=REDACTED&design=1"),
            ("a?header=%41uthorization:x", "a?header=REDACTED"),
            ("a/eyJa.b.c/d?t=eyJa.b.c", "a/REDACTED/d?t=REDACTED"),
        ] {
            assert_eq!(url(given), kept);
        }
    }

    #[test]
    fn bodies_are_judged_by_their_field_names() {
        assert!(holds_secret(br#"{"user":"a","Password":"b"}"#));
        assert!(holds_secret(b"user=a&pass=b"));
        assert!(!holds_secret(br#"{"key":"passenger","author":1}"#));
    }
}
