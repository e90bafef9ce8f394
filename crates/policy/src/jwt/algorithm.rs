//! The signature algorithms that a token may use.

use aws_lc_rs::hmac;
use aws_lc_rs::signature::{self, RsaParameters, VerificationAlgorithm};

/// The JWS name of a signature algorithm that is supported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Algorithm(pub(super) &'static str);

pub(super) static RSA: [(&str, &RsaParameters); 6] = [
    ("RS256", &signature::RSA_PKCS1_2048_8192_SHA256),
    ("RS384", &signature::RSA_PKCS1_2048_8192_SHA384),
    ("RS512", &signature::RSA_PKCS1_2048_8192_SHA512),
    ("PS256", &signature::RSA_PSS_2048_8192_SHA256),
    ("PS384", &signature::RSA_PSS_2048_8192_SHA384),
    ("PS512", &signature::RSA_PSS_2048_8192_SHA512),
];
/// With each one's curve, and the bytes in a coordinate.
pub(super) static ECDSA: [(&str, &str, usize, &dyn VerificationAlgorithm); 3] = [
    ("ES256", "P-256", 32, &signature::ECDSA_P256_SHA256_FIXED),
    ("ES384", "P-384", 48, &signature::ECDSA_P384_SHA384_FIXED),
    ("ES512", "P-521", 66, &signature::ECDSA_P521_SHA512_FIXED),
];
pub(super) static HMAC: [(&str, &hmac::Algorithm); 3] = [
    ("HS256", &hmac::HMAC_SHA256),
    ("HS384", &hmac::HMAC_SHA384),
    ("HS512", &hmac::HMAC_SHA512),
];
pub(super) const EDDSA: &str = "EdDSA";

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
