//! JSON Web Key Sets, parsed once into keys that are ready to verify with.

use std::fmt;

use aws_lc_rs::signature::{
    self, ParsedPublicKey, RsaParameters, RsaPublicKeyComponents, VerificationAlgorithm,
};
use aws_lc_rs::{digest, hmac};
use serde_json::Value as Json;

use super::TokenError;
use super::token::{Token, decode_base64url};

/// A token without a `kid` is tried on every key, so their number bounds the work it can cause.
const MAX_KEYS: usize = 256;
const MAX_BYTES: usize = 1 << 20;

/// The SHA-256 of a key set's text. A cached token is good only under the set that verified it.
pub(super) type Fingerprint = [u8; 32];

/// The JWS name of a signature algorithm that is supported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Algorithm(&'static str);

static RSA: [(&str, &RsaParameters); 6] = [
    ("RS256", &signature::RSA_PKCS1_2048_8192_SHA256),
    ("RS384", &signature::RSA_PKCS1_2048_8192_SHA384),
    ("RS512", &signature::RSA_PKCS1_2048_8192_SHA512),
    ("PS256", &signature::RSA_PSS_2048_8192_SHA256),
    ("PS384", &signature::RSA_PSS_2048_8192_SHA384),
    ("PS512", &signature::RSA_PSS_2048_8192_SHA512),
];
/// With each one's curve, and the bytes in a coordinate.
static ECDSA: [(&str, &str, usize, &dyn VerificationAlgorithm); 3] = [
    ("ES256", "P-256", 32, &signature::ECDSA_P256_SHA256_FIXED),
    ("ES384", "P-384", 48, &signature::ECDSA_P384_SHA384_FIXED),
    ("ES512", "P-521", 66, &signature::ECDSA_P521_SHA512_FIXED),
];
static HMAC: [(&str, &hmac::Algorithm); 3] = [
    ("HS256", &hmac::HMAC_SHA256),
    ("HS384", &hmac::HMAC_SHA384),
    ("HS512", &hmac::HMAC_SHA512),
];
const EDDSA: &str = "EdDSA";

impl Algorithm {
    pub(super) fn named(name: &str) -> Option<Self> {
        let names = RSA
            .iter()
            .map(|row| row.0)
            .chain(ECDSA.iter().map(|row| row.0));
        names
            .chain(HMAC.iter().map(|row| row.0))
            .chain([EDDSA])
            .find(|known| *known == name)
            .map(Self)
    }
}

/// An issuer's keys. Two sets are equal if they were parsed from the same text.
pub struct KeySet {
    verifiers: Vec<Verifier>,
    pub(super) fingerprint: Fingerprint,
}

/// One key, for one algorithm. A key that names no `alg` gives one for each that it suits.
struct Verifier {
    key_id: Box<str>,
    algorithm: Algorithm,
    key: Key,
}

enum Key {
    Public(ParsedPublicKey),
    Secret(Box<hmac::Key>),
}

/// Why a key set cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeySetError {
    /// It is not JSON. The parser's message gives the place.
    #[error("it is not JSON: {0}")]
    Json(String),
    /// It is not an object with a list of keys.
    #[error("it has no `keys` list")]
    NoKeyList,
    /// It is too long, or has too many keys.
    #[error("it is past the limit of {MAX_KEYS} keys and {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    /// It has no key that can verify a signature, for this reason among others.
    #[error("it has no usable key: {0}")]
    NoUsableKey(&'static str),
}

impl KeySet {
    /// Parses a JWKS. Keys that cannot be used are skipped, as long as one is left.
    pub fn parse(text: &[u8]) -> Result<Self, KeySetError> {
        if text.len() > MAX_BYTES {
            return Err(KeySetError::TooLarge);
        }
        let text = text.strip_prefix(b"\xEF\xBB\xBF").unwrap_or(text);
        let set: Json =
            serde_json::from_slice(text).map_err(|error| KeySetError::Json(error.to_string()))?;
        let jwks = set["keys"].as_array().ok_or(KeySetError::NoKeyList)?;
        if jwks.len() > MAX_KEYS {
            return Err(KeySetError::TooLarge);
        }

        let mut verifiers = Vec::new();
        let mut problem = "the list is empty";
        for jwk in jwks {
            match read_key(jwk) {
                Ok(keys) => verifiers.extend(keys.into_iter().map(|(name, key)| Verifier {
                    key_id: jwk["kid"].as_str().unwrap_or_default().into(),
                    algorithm: Algorithm(name),
                    key,
                })),
                Err(reason) => problem = reason,
            }
        }
        if verifiers.is_empty() {
            return Err(KeySetError::NoUsableKey(problem));
        }
        let mut fingerprint = Fingerprint::default();
        fingerprint.copy_from_slice(digest::digest(&digest::SHA256, text).as_ref());
        Ok(Self {
            verifiers,
            fingerprint,
        })
    }

    pub(super) fn verify(&self, token: &Token) -> Result<(), TokenError> {
        let mut error = TokenError::UnknownKey;
        for Verifier {
            key_id,
            algorithm,
            key,
        } in &self.verifiers
        {
            let is_other_key =
                !key_id.is_empty() && !token.key_id.is_empty() && *key_id != token.key_id;
            if is_other_key || *algorithm != token.algorithm {
                continue;
            }
            let outcome = match key {
                Key::Public(key) => key.verify_sig(token.signed(), &token.signature),
                Key::Secret(key) => hmac::verify(key, token.signed(), &token.signature),
            };
            match outcome {
                Ok(()) => return Ok(()),
                Err(_) => error = TokenError::Signature,
            }
        }
        Err(error)
    }
}

impl PartialEq for KeySet {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
    }
}

impl Eq for KeySet {}

/// Shows no key material, since some keys are shared secrets.
impl fmt::Debug for KeySet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.verifiers.iter().map(|v| (&v.key_id, v.algorithm.0)))
            .finish()
    }
}

/// The key, prepared for each algorithm that it may be used with.
fn read_key(jwk: &Json) -> Result<Vec<(&'static str, Key)>, &'static str> {
    const INVALID: &str = "a key's numbers are not valid";
    let permits = |name: &str| {
        jwk["alg"]
            .as_str()
            .is_none_or(|alg| alg.is_empty() || alg == name)
    };
    let bytes = |name: &str| {
        let decoded = jwk[name]
            .as_str()
            .and_then(|text| decode_base64url(text.as_bytes()));
        decoded
            .filter(|bytes| !bytes.is_empty())
            .ok_or("a key lacks a member, or has one that is not base64url")
    };
    let mut keys = Vec::new();
    match jwk["kty"].as_str() {
        Some("RSA") => {
            let (n, e) = (bytes("n")?, bytes("e")?);
            let components = RsaPublicKeyComponents {
                n: significant(&n),
                e: significant(&e),
            };
            if !(256..=1024).contains(&components.n.len()) {
                return Err("an RSA key must have 2048 to 8192 bits");
            }
            for (name, parameters) in RSA.iter().filter(|row| permits(row.0)) {
                keys.push((
                    *name,
                    Key::Public(
                        components
                            .to_parsed_public_key(parameters)
                            .map_err(|_| INVALID)?,
                    ),
                ));
            }
        }
        Some("EC") => {
            let on_curve = |curve: &str| jwk["crv"].as_str().is_none_or(|named| named == curve);
            if let Some((name, _, size, algorithm)) =
                ECDSA.iter().find(|row| permits(row.0) && on_curve(row.1))
            {
                let point = uncompressed_point(&bytes("x")?, &bytes("y")?, *size).ok_or(INVALID)?;
                keys.push((
                    *name,
                    Key::Public(ParsedPublicKey::new(*algorithm, point).map_err(|_| INVALID)?),
                ));
            }
        }
        Some("OKP") if jwk["crv"] == "Ed25519" && permits(EDDSA) => {
            let key =
                ParsedPublicKey::new(&signature::ED25519, bytes("x")?).map_err(|_| INVALID)?;
            keys.push((EDDSA, Key::Public(key)));
        }
        Some("oct") => {
            let secret = bytes("k")?;
            for (name, algorithm) in HMAC.iter().filter(|row| permits(row.0)) {
                keys.push((
                    *name,
                    Key::Secret(Box::new(hmac::Key::new(**algorithm, &secret))),
                ));
            }
        }
        _ => {}
    }
    if keys.is_empty() {
        Err("a key's `kty`, `crv` or `alg` is not supported")
    } else {
        Ok(keys)
    }
}

/// Some issuers keep a sign byte in front of a number, and some drop a coordinate's leading zero.
fn significant(number: &[u8]) -> &[u8] {
    &number[number.iter().take_while(|&&byte| byte == 0).count()..]
}

fn uncompressed_point(x: &[u8], y: &[u8], size: usize) -> Option<Vec<u8>> {
    let mut point = vec![4];
    for coordinate in [significant(x), significant(y)] {
        point.resize(point.len() + size.checked_sub(coordinate.len())?, 0);
        point.extend_from_slice(coordinate);
    }
    Some(point)
}
