//! JSON Web Key Sets, parsed once into keys that are ready to verify with.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

use aws_lc_rs::signature::{self, ParsedPublicKey, RsaPublicKeyComponents};
use aws_lc_rs::{digest, hmac};
use serde_json::Value as Json;

use super::TokenError;
use super::algorithm::{Algorithm, ECDSA, EDDSA, HMAC, RSA};
use super::token::{Token, decode_base64url};

/// A token without a `kid` is tried on every key, so their number bounds the work it can cause.
const MAX_KEYS: usize = 256;
const MAX_BYTES: usize = 1 << 20;

/// The SHA-256 of a key set's text. A cached token is good only under the set that verified it.
pub(super) type Fingerprint = [u8; 32];

/// An issuer's keys. Two sets are equal if they were parsed from the same text.
pub struct KeySet {
    verifiers: Vec<Verifier>,
    pub(super) fingerprint: Fingerprint,
    missed: AtomicBool,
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
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(text);
        if is_malformed {
            return Err(KeySetError::Json("not UTF-8 or UTF-16 text".into()));
        }
        let text = text.as_bytes();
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
            missed: AtomicBool::new(false),
        })
    }

    /// Whether a request has been refused, since the last call, for a token that none of these keys
    /// verifies. The issuer may then have a newer set.
    pub fn take_miss(&self) -> bool {
        self.missed.swap(false, Ordering::Relaxed)
    }

    /// The `kid` of each key, some more than once.
    pub(crate) fn ids(&self) -> impl Iterator<Item = &str> {
        self.verifiers.iter().map(|it| &*it.key_id)
    }

    pub(super) fn note_miss(&self) {
        // Every worker reads this set, and a store would take its cache line from them.
        if !self.missed.load(Ordering::Relaxed) {
            self.missed.store(true, Ordering::Relaxed);
        }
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
