//! SPIFFE identities, certificates, TLS configuration and a development CA.
//!
//! [`Credentials`] hold one workload's certificate and give the rustls configurations of both ends
//! of an HBONE tunnel. [`Ca`] issues such certificates for development and tests.

mod ca;
mod credentials;
mod pem;
mod request;
mod spiffe;
mod tls;
mod verify;

pub use ca::{Ca, CaError, Issued, Validity};
pub use credentials::{
    CHAIN_FILE, Credentials, CredentialsError, KEY_FILE, PemFiles, ROOTS_FILE, serial_number_of,
    validity_of,
};
pub use pem::{PemError, certificates};
pub use request::{SigningRequest, requested_identity};
pub use spiffe::{InvalidSpiffeId, SpiffeId};
pub use verify::{IdentityError, server_identity};
