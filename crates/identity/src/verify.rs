//! rustls's verifiers: they check the peer's chain, and then its identity.

use std::error::Error as StdError;
use std::sync::Arc;
use std::{fmt, io};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_name;
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::server::ParsedCertificate;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, RootCertStore,
    SignatureScheme,
};
use rustls_pki_types::{CertificateDer, ServerName, UnixTime};

use crate::chain::ChainVerifier;
use crate::spiffe::identities;
use crate::{ChainError, ChainReport, SpiffeId, Usage};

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
/// cannot pass the one and be authorized as the other.
pub(crate) fn client_identity(
    leaf: &CertificateDer<'_>,
    trust_domain: &str,
    aliases: &[String],
) -> Result<SpiffeId, IdentityError> {
    select(
        leaf,
        |id| id.trust_domain() == trust_domain || aliases.iter().any(|it| it == id.trust_domain()),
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

/// Verifies a server that is known by its hostname, as istiod is, under the rules for a peer's chain.
pub fn hostname_verifier(
    provider: &CryptoProvider,
    roots: RootCertStore,
    report: &ChainReport,
) -> Arc<dyn ServerCertVerifier> {
    let algorithms = provider.signature_verification_algorithms;
    Arc::new(Verifier {
        chains: Arc::new(ChainVerifier::new(roots, algorithms.all)),
        algorithms,
        report: report.clone(),
        expected: Server::Hostname,
    })
}

/// The verifier of one handshake. `E` says who the peer must be.
#[derive(Debug)]
pub(crate) struct Verifier<E> {
    pub(crate) chains: Arc<ChainVerifier>,
    pub(crate) algorithms: WebPkiSupportedAlgorithms,
    pub(crate) report: ChainReport,
    pub(crate) expected: E,
}

#[derive(Debug)]
pub(crate) enum Server {
    AnyOf(Vec<SpiffeId>),
    /// The one that rustls was given.
    Hostname,
}

#[derive(Debug)]
pub(crate) struct Client {
    pub(crate) in_trust_domain_of: SpiffeId,
    pub(crate) aliases: Vec<String>,
}

impl<E> Verifier<E> {
    fn verify_chain(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
        usage: Usage,
    ) -> Result<(), Error> {
        let revoked = self.report.revoked.as_deref();
        let verified = (self.chains).verify(leaf, intermediates, now, usage, revoked);
        let explain = |cause| ChainError::new(cause, leaf, intermediates, usage);
        self.report.record(verified.map_err(explain))
    }
}

impl ServerCertVerifier for Verifier<Server> {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify_chain(leaf, intermediates, now, Usage::ServerAuth)?;
        match &self.expected {
            Server::AnyOf(ids) => drop(server_identity(std::slice::from_ref(leaf), ids)?),
            Server::Hostname => verify_server_name(&ParsedCertificate::try_from(leaf)?, name)?,
        }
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

impl ClientCertVerifier for Verifier<Client> {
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
        self.verify_chain(leaf, intermediates, now, Usage::ClientAuth)?;
        let Client {
            in_trust_domain_of,
            aliases,
        } = &self.expected;
        client_identity(leaf, in_trust_domain_of.trust_domain(), aliases)?;
        Ok(ClientCertVerified::assertion())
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
