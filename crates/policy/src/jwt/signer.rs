//! Makes tokens for benchmarks and tests.

use aws_lc_rs::error::Unspecified;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::{KeyPair, KeySize, PublicKeyComponents};
use aws_lc_rs::signature::{KeyPair as _, RSA_PKCS1_SHA256};
use base64::Engine as _;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::{Value as Json, json};

/// A throw-away RSA-2048 key that signs RS256 tokens.
#[derive(Debug)]
pub struct Signer(KeyPair);

impl Signer {
    /// Generates a key, which lives only in memory.
    pub fn generate() -> Result<Self, Unspecified> {
        KeyPair::generate(KeySize::Rsa2048).map(Self)
    }

    /// The public key, as the text of a key set.
    pub fn jwks(&self) -> String {
        let PublicKeyComponents::<Vec<u8>> { n, e } = self.0.public_key().into();
        let [n, e] = [n, e].map(|number| URL_SAFE_NO_PAD.encode(number));
        json!({"keys": [{"kty": "RSA", "e": e, "n": n}]}).to_string()
    }

    /// A token with these claims.
    pub fn sign(&self, claims: &Json) -> Result<String, Unspecified> {
        let parts = [&json!({"alg": "RS256", "typ": "JWT"}), claims];
        let signed = parts
            .map(|part| URL_SAFE_NO_PAD.encode(part.to_string()))
            .join(".");
        let mut signature = vec![0; self.0.public_modulus_len()];
        self.0.sign(
            &RSA_PKCS1_SHA256,
            &SystemRandom::new(),
            signed.as_bytes(),
            &mut signature,
        )?;
        Ok(format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature)))
    }
}
