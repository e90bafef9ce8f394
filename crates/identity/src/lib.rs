//! SPIFFE identities, certificates, TLS configuration and a development CA.
//!
//! [`Credentials`] hold one workload's certificate and give the rustls configurations of both ends
//! of an HBONE tunnel. [`Ca`] issues such certificates for development and tests.

mod ca;
mod ca_error;
mod chain;
mod chain_error;
mod constraints;
mod credentials;
mod pem;
mod request;
mod revocation;
mod secp521r1;
mod settings;
mod spiffe;
mod tls;
mod verify;

pub use ca::{Ca, Issued, Validity};
pub use ca_error::CaError;
pub use chain::Usage;
pub use chain_error::{ChainError, ChainReport};
pub use credentials::{
    CHAIN_FILE, Credentials, CredentialsError, KEY_FILE, PemFiles, ROOTS_FILE, serial_number_of,
    validity_of,
};
pub use pem::{PemError, certificates};
pub use request::{SigningRequest, requested_identity};
pub use revocation::{CertificateId, CrlError, Revocations};
pub use secp521r1::provider_with_p521;
pub use settings::{IS_FIPS, TlsSettings};
pub use spiffe::{InvalidSpiffeId, SpiffeId};
pub use verify::{IdentityError, hostname_verifier, server_identity};
