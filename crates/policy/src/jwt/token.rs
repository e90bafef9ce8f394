//! A JWT, taken apart but not yet trusted.

use base64::Engine as _;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use serde_json::{Map, Value as Json};

use super::TokenError;
use super::algorithm::Algorithm;

const MAX_BYTES: usize = 64 << 10;
/// Envoy's allowance for clocks that disagree.
const LEEWAY_SECONDS: u64 = 60;

pub(super) struct Token {
    pub text: Box<[u8]>,
    pub algorithm: Algorithm,
    /// Empty if there is none.
    pub key_id: Box<str>,
    pub claims: Map<String, Json>,
    /// Empty if there is none.
    pub issuer: Box<str>,
    pub signature: Vec<u8>,
    /// Where the payload starts and ends in `text`.
    payload: (usize, usize),
    /// 0 if there is none, as for `not_before`.
    expires: u64,
    not_before: u64,
}

impl Token {
    pub(super) fn parse(text: &[u8]) -> Option<Self> {
        if text.len() > MAX_BYTES {
            return None;
        }
        let mut parts = text.split(|&byte| byte == b'.');
        let (header, payload, signature, None) =
            (parts.next()?, parts.next()?, parts.next()?, parts.next())
        else {
            return None;
        };
        let object =
            |part| serde_json::from_slice::<Map<String, Json>>(&decode_base64url(part)?).ok();
        let (parameters, claims) = (object(header)?, object(payload)?);

        string(&claims, "sub")?;
        string(&claims, "jti")?;
        seconds(&claims, "iat")?;
        let is_audience_valid = match claims.get("aud") {
            Some(Json::Array(items)) => items.iter().all(Json::is_string),
            other => other.is_none_or(Json::is_string),
        };
        is_audience_valid.then_some(())?;
        Some(Self {
            algorithm: Algorithm::named(string(&parameters, "alg")?)?,
            key_id: string(&parameters, "kid")?.into(),
            issuer: string(&claims, "iss")?.into(),
            signature: decode_base64url(signature).filter(|bytes| !bytes.is_empty())?,
            payload: (header.len() + 1, header.len() + 1 + payload.len()),
            expires: seconds(&claims, "exp")?,
            not_before: seconds(&claims, "nbf")?,
            text: text.into(),
            claims,
        })
    }

    /// The header and payload, as they were signed.
    pub(super) fn signed(&self) -> &[u8] {
        &self.text[..self.payload.1]
    }

    /// The payload, still in base64url.
    pub(super) fn payload(&self) -> &[u8] {
        &self.text[self.payload.0..self.payload.1]
    }

    /// `now` is in seconds since the Unix epoch.
    pub(super) fn check_time(&self, now: u64) -> Result<(), TokenError> {
        if now.saturating_add(LEEWAY_SECONDS) < self.not_before {
            return Err(TokenError::NotYetValid);
        }
        if self.expires != 0 && now > self.expires.saturating_add(LEEWAY_SECONDS) {
            return Err(TokenError::Expired);
        }
        Ok(())
    }
}

/// A member that must be a string if it is there. It is empty if it is not.
fn string<'j>(object: &'j Map<String, Json>, name: &str) -> Option<&'j str> {
    object.get(name).map_or(Some(""), Json::as_str)
}

/// A member that must be a time if it is there. It is 0 if it is not.
fn seconds(object: &Map<String, Json>, name: &str) -> Option<u64> {
    let seconds = object.get(name).map_or(Some(0.0), Json::as_f64)?;
    (0.0..u64::MAX as f64)
        .contains(&seconds)
        .then_some(seconds as u64)
}

/// Padding may be absent, but not wrong.
pub(super) fn decode_base64url(text: &[u8]) -> Option<Vec<u8>> {
    const LENIENT: GeneralPurpose = GeneralPurpose::new(
        &base64::alphabet::URL_SAFE,
        GeneralPurposeConfig::new()
            .with_decode_padding_mode(DecodePaddingMode::Indifferent)
            .with_decode_allow_trailing_bits(true),
    );
    if text.ends_with(b"=") && !text.len().is_multiple_of(4) {
        return None;
    }
    LENIENT.decode(text).ok()
}
