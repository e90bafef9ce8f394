//! One JWT rule: what it demands of a token, and what it passes on.

use std::sync::Arc;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use culvert_proto::head::Head;
use foldhash::HashSet;
use http::{HeaderName, HeaderValue};
use serde_json::Value as Json;

use super::token::Token;
use super::{KeySet, RemoteKeys, TokenError, TokenLocation};
use crate::index::facts::claim_strings;
use crate::normalize::add_header;

#[derive(Debug)]
pub(crate) struct JwtRule {
    /// `None`, which Istio allows beside a `jwksUri`, accepts any issuer.
    pub issuer: Option<Box<str>>,
    /// Already trimmed. Empty to accept any audience.
    pub audiences: HashSet<Box<str>>,
    pub keys: Keys,
    /// In the order in which their tokens are checked.
    pub locations: Vec<TokenLocation>,
    pub forward_token: bool,
    pub payload_header: Option<HeaderName>,
    /// Each with the dotted name of its claim.
    pub claim_headers: Vec<(HeaderName, Box<str>)>,
    pub spaced_claims: Vec<Box<str>>,
}

#[derive(Debug)]
pub(crate) enum Keys {
    Inline(Arc<KeySet>),
    Remote(RemoteKeys),
}

impl JwtRule {
    /// Everything but the signature, in Envoy's order.
    pub(super) fn check_claims(&self, token: &Token, now: u64) -> Result<(), TokenError> {
        if self
            .issuer
            .as_ref()
            .is_some_and(|issuer| *issuer != token.issuer)
        {
            return Err(TokenError::Issuer);
        }
        token.check_time(now)?;
        let mut is_for_us = self.audiences.is_empty();
        if !is_for_us && let Some(claim) = token.claims.get("aud") {
            claim_strings(claim, false, |audience| {
                is_for_us |= self.audiences.contains(trim_audience(audience))
            });
        }
        if is_for_us {
            Ok(())
        } else {
            Err(TokenError::Audience)
        }
    }

    pub(super) fn output_headers(&self) -> impl Iterator<Item = &HeaderName> {
        self.payload_header
            .iter()
            .chain(self.claim_headers.iter().map(|(name, _)| name))
    }

    /// Writes the output headers. A claim that is absent, or that no header can hold, gives none.
    pub(super) fn write_headers(&self, token: &Token, request: &mut Head) {
        let payload = self
            .payload_header
            .iter()
            .map(|name| (name, HeaderValue::from_bytes(token.payload()).ok()));
        let claims = self
            .claim_headers
            .iter()
            .map(|(name, path)| (name, claim_header(token, path)));
        for (name, value) in payload.chain(claims) {
            if value.is_some_and(|value| add_header(request, name, value.as_bytes()).is_err()) {
                return;
            }
        }
    }
}

fn claim_header(token: &Token, path: &str) -> Option<HeaderValue> {
    let mut names = path.split('.');
    let top = token.claims.get(names.next()?)?;
    let text = match names.try_fold(top, |claim, name| claim.as_object()?.get(name))? {
        Json::Null => return None,
        Json::String(text) => {
            return HeaderValue::from_bytes(text.as_bytes())
                .ok()
                .filter(|value| !value.is_empty());
        }
        Json::Bool(flag) => flag.to_string(),
        Json::Number(number) => match (number.as_u64(), number.as_f64()?) {
            (Some(whole), _) => whole.to_string(),
            (None, real) if real >= 0.0 && real.fract() == 0.0 => format!("{real:.0}"),
            (None, real) => format!("{real:.6}"),
        },
        nested => STANDARD.encode(nested.to_string()),
    };
    HeaderValue::try_from(text).ok()
}

/// Audiences are compared without a leading scheme or a trailing slash.
pub(crate) fn trim_audience(audience: &str) -> &str {
    let rest = audience
        .strip_prefix("http://")
        .or(audience.strip_prefix("https://"))
        .unwrap_or(audience);
    rest.strip_suffix('/').unwrap_or(rest)
}
