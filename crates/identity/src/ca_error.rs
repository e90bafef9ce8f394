//! Why the development CA, or a request to any CA, failed.

use crate::PemError;

/// Why a root could not be loaded or a certificate issued.
#[derive(Debug, thiserror::Error)]
pub enum CaError {
    /// The root's certificate file is unusable.
    #[error("the root certificate: {0}")]
    Root(PemError),
    /// The root's key file is unusable.
    #[error("the root key: {0}")]
    Key(PemError),
    /// The certificate may not sign others.
    #[error("the root certificate is not a CA certificate; make one with `culvert ca init`")]
    NotCa,
    /// The key belongs to another certificate.
    #[error("the root key does not belong to the root certificate; replace both together")]
    KeyMismatch,
    /// The root is outside its dates.
    #[error(
        "the root certificate has expired or is not valid yet; make a new one with `culvert ca init`"
    )]
    Expired,
    /// The signing request is malformed, or its signature is wrong.
    #[error("invalid certificate signing request: {0}")]
    Request(rcgen::Error),
    /// The signing request names nobody.
    #[error("the certificate signing request has no SPIFFE id among its URI SANs")]
    NoIdentity,
    /// The system gave no random bytes.
    #[error("the system's random number generator failed")]
    NoRandomness,
    /// Making a key or a certificate failed.
    #[error("cannot make the certificate: {0}")]
    Signing(#[from] rcgen::Error),
}
