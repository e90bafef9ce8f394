//! A throw-away signer of RS256 tokens. As in Istio's own benchmark, all issuers share its key.

use std::sync::OnceLock;

use anyhow::{Context, Result};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::{KeyPair, KeySize, PublicKeyComponents};
use aws_lc_rs::signature::{KeyPair as _, RSA_PKCS1_SHA256};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use serde_json::json;

pub(super) const SUBJECT: &str = "subject";

pub(super) fn name(index: u16) -> String {
    format!("issuer-{index}")
}

/// A key that exists only in memory, and is made on first use.
#[derive(Default)]
pub(crate) struct Issuer(OnceLock<Option<KeyPair>>);

impl Issuer {
    fn key(&self) -> Result<&KeyPair> {
        let key = self
            .0
            .get_or_init(|| KeyPair::generate(KeySize::Rsa2048).ok());
        key.as_ref().context("cannot generate an RSA key")
    }

    pub(super) fn jwks(&self) -> Result<String> {
        let PublicKeyComponents::<Vec<u8>> { n, e } = self.key()?.public_key().into();
        Ok(
            json!({"keys": [{"kty": "RSA", "n": BASE64.encode(n), "e": BASE64.encode(e)}]})
                .to_string(),
        )
    }

    /// A token from the issuer with this `index`. A forged one has a wrong signature.
    pub(super) fn token(&self, index: u16, is_forged: bool) -> Result<String> {
        let header = json!({"alg": "RS256", "typ": "JWT"});
        let claims = json!({"iss": name(index), "sub": SUBJECT});
        let parts = [header, claims].map(|part| BASE64.encode(part.to_string()));
        let message = parts.join(".");
        let signed = if is_forged { "" } else { &message };
        let mut signature = vec![0; self.key()?.public_modulus_len()];
        let random = SystemRandom::new();
        self.key()?
            .sign(
                &RSA_PKCS1_SHA256,
                &random,
                signed.as_bytes(),
                &mut signature,
            )
            .context("cannot sign a token")?;
        Ok(format!("{message}.{}", BASE64.encode(signature)))
    }
}
