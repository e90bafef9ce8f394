//! The URLs that a server is asked to call.

use anyhow::{Context, ensure};
use http::Uri;

use crate::client::Url;

/// Parses an http or https URL; one with no scheme is http.
pub(super) fn parse_url(text: &str) -> anyhow::Result<Uri> {
    let text = text.trim();
    let scheme = if Url::lacks_scheme(text) {
        "http://"
    } else {
        ""
    };
    let url: Uri = format!("{scheme}{text}")
        .parse()
        .with_context(|| format!("{text:?} is not a URL"))?;
    ensure!(
        matches!(url.scheme_str(), Some("http" | "https")),
        "{text:?} is not an http or https URL"
    );
    let plain_host = url
        .authority()
        .is_some_and(|authority| !authority.as_str().contains('@'));
    ensure!(
        plain_host,
        "the URL has a user's name in it; send an Authorization header instead"
    );
    Ok(url)
}
