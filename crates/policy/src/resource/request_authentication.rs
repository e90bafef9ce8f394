//! Reads a RequestAuthentication's JWT rules.

use std::sync::Arc;
use std::time::Duration;

use culvert_yaml::{Node, Reader, quoted};
use http::{HeaderName, Uri, header};
use jiff::SignedDuration;

use super::value::header_name;
use crate::jwt::{JwtRule, KeySet, KeySource, Keys, RemoteKeys, TokenLocation, trim_audience};

/// Istio's default time limit for fetching keys.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
const FIELDS: [&str; 14] = [
    "issuer",
    "audiences",
    "jwks",
    "jwksUri",
    "jwks_uri",
    "fromHeaders",
    "fromParams",
    "fromCookies",
    "forwardOriginalToken",
    "outputPayloadToHeader",
    "outputClaimToHeaders",
    "spaceDelimitedClaims",
    "presence",
    "timeout",
];

pub(super) fn read(reader: &mut Reader<'_>, spec: &Node<'_>) -> Vec<Arc<JwtRule>> {
    reader.fields(
        spec,
        "`spec`",
        &["selector", "targetRef", "targetRefs", "jwtRules"],
    );
    let nodes = reader.list(spec, "jwtRules");
    nodes
        .iter()
        .filter_map(|node| rule(reader, node))
        .map(Arc::new)
        .collect()
}

fn rule(reader: &mut Reader<'_>, node: &Node<'_>) -> Option<JwtRule> {
    let is_sound = reader.fields(node, "a JWT rule", &FIELDS);
    if reader.choice(node, "presence", &[("OPTIONAL", false), ("REQUIRED", true)]) == Some(true) {
        let help =
            "to require a token, write an AuthorizationPolicy with `requestPrincipals: [\"*\"]`";
        reader.warn(
            node.get("presence")?,
            "`presence` has no effect on a workload",
            help,
        );
    }
    let issuer = node
        .get("issuer")
        .and_then(|issuer| reader.word(issuer, "issuer"));
    let audiences = reader.words(node, "audiences");
    let spaced = reader.words(node, "spaceDelimitedClaims");
    let spaced = spaced
        .iter()
        .map(|(name, _)| *name)
        .chain(["scope", "permission"]);
    let payload_header = node
        .get("outputPayloadToHeader")
        .filter(|name| name.text() != Some(""));
    Some(JwtRule {
        issuer: issuer.map(Box::from),
        audiences: audiences
            .iter()
            .map(|(text, _)| trim_audience(text).into())
            .collect(),
        locations: locations(reader, node),
        forward_token: reader
            .boolean(node, "forwardOriginalToken")
            .unwrap_or(false),
        payload_header: payload_header.and_then(|name| output_header(reader, name)),
        claim_headers: claim_headers(reader, node),
        spaced_claims: spaced.map(Box::from).collect(),
        keys: keys(reader, node, issuer, is_sound)?,
    })
}

fn keys(
    reader: &mut Reader<'_>,
    node: &Node<'_>,
    issuer: Option<&str>,
    is_sound: bool,
) -> Option<Keys> {
    let timeout = node
        .get("timeout")
        .and_then(|node| timeout(reader, node))
        .unwrap_or(DEFAULT_TIMEOUT);
    let inline = node.get("jwks").filter(|jwks| jwks.text() != Some(""));
    let uris: Vec<_> = ["jwksUri", "jwks_uri"]
        .iter()
        .filter_map(|key| node.get(key))
        .collect();
    if uris.len() + usize::from(inline.is_some()) > 1 {
        reader.error(
            uris[0],
            "only one of `jwks` and `jwksUri` may be set",
            "remove one",
        );
    }
    if uris.is_empty() && node.get("issuer").is_none() && is_sound {
        reader.error(
            node,
            "a JWT rule without `jwksUri` needs an `issuer`",
            "add the tokens' `iss` value",
        );
    }

    if let Some(node) = inline {
        return match KeySet::parse(reader.string(node, "jwks")?.as_bytes()) {
            Ok(keys) => Some(Keys::Inline(Arc::new(keys))),
            Err(error) => {
                let help = "give the issuer's key set as JSON text: {\"keys\": [...]}";
                reader.error(node, format!("`jwks` cannot be used: {error}"), help);
                None
            }
        };
    }
    let source = if let Some(node) = uris.first() {
        let uri = reader.word(node, "jwksUri")?;
        if !is_http_url(uri) {
            reader.error(
                node,
                format!("{} is not a URL", quoted(uri)),
                "start it with https:// or http://",
            );
        }
        KeySource::Uri(uri.to_owned())
    } else {
        let issuer = issuer?;
        if !is_http_url(issuer) && is_sound {
            let message = "keys cannot be discovered for this issuer, so its tokens are refused";
            reader.warn(node.get("issuer")?, message, "add `jwksUri` or `jwks`");
        }
        KeySource::Discovery {
            issuer: issuer.to_owned(),
        }
    };
    Some(Keys::Remote(RemoteKeys {
        source,
        timeout,
        files: [reader.file.clone()].into(),
    }))
}

fn is_http_url(text: &str) -> bool {
    text.parse::<Uri>().is_ok_and(|uri| {
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.host().is_some_and(|host| !host.is_empty())
    })
}

fn timeout(reader: &mut Reader<'_>, node: &Node<'_>) -> Option<Duration> {
    let text = reader.string(node, "timeout")?;
    let parsed = text
        .parse::<SignedDuration>()
        .ok()
        .and_then(|signed| Duration::try_from(signed).ok());
    let parsed = parsed.filter(|timeout| *timeout >= Duration::from_millis(1));
    if parsed.is_none() {
        reader.error(
            node,
            format!("{} is not a timeout", quoted(text)),
            "write at least 1ms, like `5s`",
        );
    }
    parsed
}

/// The places to look for tokens, in the order in which Envoy checks them.
fn locations(reader: &mut Reader<'_>, node: &Node<'_>) -> Vec<TokenLocation> {
    let mut locations = Vec::new();
    for item in reader.list(node, "fromHeaders") {
        if reader.fields(item, "a token header", &["name", "prefix"])
            && reader.required(item, "name").is_some()
        {
            let prefix = reader.optional(item, "prefix").unwrap_or_default().into();
            let name = item.get("name").and_then(|name| any_header(reader, name));
            locations.extend(name.map(|name| TokenLocation::Header { name, prefix }));
        }
    }
    locations.extend(
        reader
            .words(node, "fromParams")
            .iter()
            .map(|(name, _)| TokenLocation::Parameter((*name).into())),
    );
    locations.extend(
        reader
            .words(node, "fromCookies")
            .iter()
            .map(|(name, _)| TokenLocation::Cookie((*name).into())),
    );
    if locations.is_empty() {
        locations.push(TokenLocation::Header {
            name: header::AUTHORIZATION,
            prefix: "Bearer ".into(),
        });
        locations.push(TokenLocation::Parameter("access_token".into()));
    }
    locations.sort_by_cached_key(|location| match location {
        TokenLocation::Header { name, prefix } => (0, format!("{name}{prefix}")),
        TokenLocation::Parameter(name) => (1, name.to_string()),
        TokenLocation::Cookie(name) => (2, name.to_string()),
    });
    locations.dedup();
    locations.reverse();
    locations
}

fn claim_headers(reader: &mut Reader<'_>, node: &Node<'_>) -> Vec<(HeaderName, Box<str>)> {
    let items = reader.list(node, "outputClaimToHeaders");
    let mut read = |item: &Node<'_>| {
        reader
            .fields(item, "a claim header", &["header", "claim"])
            .then_some(())?;
        let claim = reader.required(item, "claim");
        let name = reader.required(item, "header")?;
        if !name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        {
            let message = format!("{} is not a name for a claim's header", quoted(name));
            reader.error(
                item.get("header")?,
                message,
                "use letters, digits, `-` and `_`",
            );
            return None;
        }
        Some((output_header(reader, item.get("header")?)?, claim?.into()))
    };
    items.iter().filter_map(&mut read).collect()
}

/// A claim must not decide where a request goes, or where it ends.
fn output_header(reader: &mut Reader<'_>, node: &Node<'_>) -> Option<HeaderName> {
    let name = any_header(reader, node)?;
    if matches!(
        name.as_str(),
        "host" | "content-length" | "transfer-encoding" | "connection" | "upgrade" | "te"
    ) {
        reader.error(
            node,
            format!("`{name}` cannot be written from a token"),
            "choose another header",
        );
    }
    Some(name)
}

fn any_header(reader: &mut Reader<'_>, node: &Node<'_>) -> Option<HeaderName> {
    header_name(reader.word(node, "header")?)
        .map_err(|problem| reader.error(node, problem.message, problem.help))
        .ok()
}
