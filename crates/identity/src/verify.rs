//! Certificate checks: webpki's for the chain, dates and usage, then ours for the identity.

use std::error::Error as StdError;
use std::sync::Arc;
use std::{fmt, io};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, RootCertStore,
    SignatureScheme,
};
use rustls_pki_types::{CertificateDer, ServerName, UnixTime};

use crate::SpiffeId;

/// A peer whose certificate is sound, but whose identity is not the one wanted.
#[derive(Clone, PartialEq, Eq, thiserror::Error)]
pub enum IdentityError {
    /// No URI SAN is a SPIFFE id in Istio's shape.
    #[error("the peer's certificate has no SPIFFE identity")]
    Missing,
    /// The server is somebody else.
    #[error(
        "wrong server identity: expected {}, but it proved {presented}",
        any_of(expected)
    )]
    WrongServer {
        /// The identities that would have been accepted.
        expected: Vec<SpiffeId>,
        /// The first identity in the server's certificate.
        presented: SpiffeId,
    },
    /// The client belongs to another trust domain.
    #[error("the client {presented} is not in the trust domain {trust_domain}")]
    ForeignClient {
        /// Our trust domain.
        trust_domain: String,
        /// The first identity in the client's certificate.
        presented: SpiffeId,
    },
}

impl IdentityError {
    /// Finds the identity error behind a failed handshake, through I/O, rustls and `source` wrappers.
    pub fn find<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a Self> {
        if let Some(found) = error.downcast_ref() {
            return Some(found);
        }
        if let Some(Error::InvalidCertificate(CertificateError::Other(other))) =
            error.downcast_ref()
        {
            return other.0.downcast_ref();
        }
        match error.downcast_ref::<io::Error>() {
            Some(io) => Self::find(io.get_ref()?),
            None => Self::find(error.source()?),
        }
    }
}

// rustls prints a verifier's own error with `Debug`, and that text reaches the log.
impl fmt::Debug for IdentityError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<IdentityError> for Error {
    fn from(error: IdentityError) -> Self {
        CertificateError::Other(OtherError(Arc::new(error))).into()
    }
}

fn any_of(ids: &[SpiffeId]) -> String {
    match ids {
        [] => "no identity at all".to_owned(),
        _ => ids
            .iter()
            .map(SpiffeId::as_str)
            .collect::<Vec<_>>()
            .join(" or "),
    }
}

/// The SPIFFE ids among the URI SANs of `leaf`, in order.
pub(crate) fn identities(leaf: &CertificateDer<'_>) -> Vec<SpiffeId> {
    match webpki::EndEntityCert::try_from(leaf) {
        Ok(cert) => cert
            .valid_uri_names()
            .filter_map(SpiffeId::from_uri)
            .collect(),
        Err(_) => Vec::new(),
    }
}

/// The identity on which a client configuration for `expected` accepted the server's `chain`.
pub fn server_identity(
    chain: &[CertificateDer<'_>],
    expected: &[SpiffeId],
) -> Result<SpiffeId, IdentityError> {
    let leaf = chain.first().ok_or(IdentityError::Missing)?;
    select(
        leaf,
        |id| expected.contains(id),
        |presented| IdentityError::WrongServer {
            expected: expected.to_vec(),
            presented,
        },
    )
}

/// Both the handshake and policy take the client's identity from here, so that a second SAN
/// cannot pass the one and be judged by the other.
pub(crate) fn client_identity(
    leaf: &CertificateDer<'_>,
    trust_domain: &str,
) -> Result<SpiffeId, IdentityError> {
    select(
        leaf,
        |id| id.trust_domain() == trust_domain,
        |presented| IdentityError::ForeignClient {
            trust_domain: trust_domain.to_owned(),
            presented,
        },
    )
}

fn select(
    leaf: &CertificateDer<'_>,
    wanted: impl Fn(&SpiffeId) -> bool,
    refusal: impl FnOnce(SpiffeId) -> IdentityError,
) -> Result<SpiffeId, IdentityError> {
    let ids = identities(leaf);
    match ids.iter().find(|id| wanted(id)) {
        Some(id) => Ok(id.clone()),
        None => Err(ids
            .into_iter()
            .next()
            .map_or(IdentityError::Missing, refusal)),
    }
}

#[derive(Debug)]
pub(crate) struct ServerVerifier {
    roots: Arc<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
    expected: Vec<SpiffeId>,
}

impl ServerVerifier {
    pub(crate) fn new(
        provider: &CryptoProvider,
        roots: Arc<RootCertStore>,
        expected: &[SpiffeId],
    ) -> Self {
        Self {
            roots,
            algorithms: provider.signature_verification_algorithms,
            expected: expected.to_vec(),
        }
    }
}

impl ServerCertVerifier for ServerVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(leaf)?;
        verify_server_cert_signed_by_trust_anchor(
            &parsed,
            &self.roots,
            intermediates,
            now,
            self.algorithms.all,
        )?;
        server_identity(std::slice::from_ref(leaf), &self.expected)?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, cert, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, cert, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

#[derive(Debug)]
pub(crate) struct ClientVerifier {
    chain: Arc<dyn ClientCertVerifier>,
    own: SpiffeId,
}

impl ClientVerifier {
    pub(crate) fn new(
        provider: &Arc<CryptoProvider>,
        roots: Arc<RootCertStore>,
        own: SpiffeId,
    ) -> Result<Self, Error> {
        let chain = WebPkiClientVerifier::builder_with_provider(roots, provider.clone())
            .build()
            .map_err(|error| Error::General(error.to_string()))?;
        Ok(Self { chain, own })
    }
}

impl ClientCertVerifier for ClientVerifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        // A workload has one certificate, so it needs no help in choosing.
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let verified = self.chain.verify_client_cert(leaf, intermediates, now)?;
        client_identity(leaf, self.own.trust_domain())?;
        Ok(verified)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chain.verify_tls12_signature(message, cert, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chain.verify_tls13_signature(message, cert, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chain.supported_verify_schemes()
    }
}
