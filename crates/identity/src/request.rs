//! Asking a CA for a certificate.

use rcgen::{
    CertificateParams, CertificateSigningRequestParams, DistinguishedName, KeyPair,
    PKCS_ECDSA_P256_SHA256, SanType,
};
use zeroize::Zeroizing;

use crate::{CaError, SpiffeId};

/// A new P-256 key, and a request to certify it.
pub struct SigningRequest {
    /// The PKCS #10 request, as PEM: an empty subject and one URI SAN.
    pub request: String,
    /// The PKCS #8 key, as PEM.
    pub key: Zeroizing<String>,
}

impl SigningRequest {
    /// Asks for `id`.
    pub fn generate(id: &SpiffeId) -> Result<Self, CaError> {
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params.subject_alt_names = vec![SanType::URI(id.as_str().try_into()?)];
        Ok(Self {
            request: params.serialize_request(&key)?.pem()?,
            key: Zeroizing::new(key.serialize_pem()),
        })
    }
}

/// The SPIFFE id that a PEM signing request asks for.
pub fn requested_identity(request: &str) -> Result<SpiffeId, CaError> {
    let names = parse(request)?.params.subject_alt_names;
    let asked = names.iter().find_map(|name| match name {
        SanType::URI(uri) => SpiffeId::from_uri(uri.as_str()),
        _ => None,
    });
    asked.ok_or(CaError::NoIdentity)
}

pub(crate) fn parse(request: &str) -> Result<CertificateSigningRequestParams, CaError> {
    CertificateSigningRequestParams::from_pem(request).map_err(CaError::Request)
}
