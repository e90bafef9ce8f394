//! Why a certificate chain was refused, in words that say what to do.

use std::fmt;
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use rustls::{CertificateError, OtherError};
use rustls_pki_types::{CertificateDer, UnixTime};
use x509_parser::prelude::{FromDer, X509Certificate};

use crate::{CertificateId, Revocations, SpiffeId, Usage, spiffe};

/// The longest chain that is searched for its end. webpki follows no more than six intermediates.
const MAX_CHAIN: usize = 8;

/// A certificate chain that did not verify. It displays as a clause about "the certificate".
#[derive(Debug, Clone)]
pub struct ChainError {
    cause: webpki::Error,
    usage: Usage,
    claimed: Option<SpiffeId>,
    /// Whether the date in `cause` is the leaf's.
    is_of_leaf: bool,
    /// The last issuer that the chain names, and whether that is a root which it includes.
    last_issuer: Option<(String, bool)>,
}

impl ChainError {
    pub(crate) fn new(
        cause: webpki::Error,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        usage: Usage,
    ) -> Self {
        let chain = std::iter::once(leaf.as_ref()).chain(intermediates.iter().map(AsRef::as_ref));
        let chain = chain.take(MAX_CHAIN).map(X509Certificate::from_der);
        let chain = Vec::from_iter(chain.map_while(|parsed| Some(parsed.ok()?.1)));
        let is_of_leaf = chain.first().is_none_or(|leaf| {
            let (own, refused) = match cause {
                webpki::Error::CertExpired { not_after, .. } => {
                    (leaf.validity().not_after, not_after)
                }
                webpki::Error::CertNotValidYet { not_before, .. } => {
                    (leaf.validity().not_before, not_before)
                }
                _ => return true,
            };
            u64::try_from(own.timestamp()) == Ok(refused.as_secs())
        });
        Self {
            cause,
            usage,
            claimed: spiffe::identities(leaf).into_iter().next(),
            is_of_leaf,
            last_issuer: last_issuer(&chain),
        }
    }

    /// The identity in the leaf. Nothing vouches for it.
    pub fn claimed_identity(&self) -> Option<&SpiffeId> {
        self.claimed.as_ref()
    }

    /// Whether a certificate has expired, or is not valid yet.
    pub fn is_out_of_date(&self) -> bool {
        use webpki::Error::{CertExpired, CertNotValidYet};
        matches!(self.cause, CertExpired { .. } | CertNotValidYet { .. })
    }

    /// Whether a revocation list names a certificate of it.
    pub fn is_revoked(&self) -> bool {
        self.cause == webpki::Error::CertRevoked
    }

    pub(crate) fn is_expiry(&self) -> bool {
        matches!(self.cause, webpki::Error::CertExpired { .. })
    }

    /// The error that has rustls send the fitting alert.
    pub(crate) fn to_rustls(&self) -> rustls::Error {
        use webpki::Error::*;
        rustls::Error::InvalidCertificate(match self.cause.clone() {
            BadDer | BadDerTime | TrailingData(_) => CertificateError::BadEncoding,
            CertExpired { time, not_after } => CertificateError::ExpiredContext { time, not_after },
            CertNotValidYet { time, not_before } => {
                CertificateError::NotValidYetContext { time, not_before }
            }
            InvalidCertValidity => CertificateError::Expired,
            CertRevoked => CertificateError::Revoked,
            UnknownIssuer => CertificateError::UnknownIssuer,
            InvalidSignatureForPublicKey | UnsupportedSignatureAlgorithmForPublicKeyContext(_) => {
                CertificateError::BadSignature
            }
            RequiredEkuNotFoundContext(_) => CertificateError::InvalidPurpose,
            other => CertificateError::Other(OtherError(Arc::new(other))),
        })
    }
}

impl fmt::Display for ChainError {
    // webpki's names for the causes are kept, for searches.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        use webpki::Error::*;
        let which = match self.is_of_leaf {
            true => "it",
            false => "an intermediate in its chain",
        };
        let (issuer, is_root) = match &self.last_issuer {
            Some((name, is_root)) => (name.as_str(), *is_root),
            None => ("", false),
        };
        match &self.cause {
            CertExpired { time, not_after } => write!(
                f,
                "{which} expired at {}, and the time here is {}; renew it, or check the clocks",
                date(*not_after),
                date(*time)
            ),
            CertNotValidYet { time, not_before } => write!(
                f,
                "{which} is not valid until {}, and the time here is {}; check the clocks",
                date(*not_before),
                date(*time)
            ),
            CertRevoked => f.write_str(
                "CertRevoked: a list in CRL_PATH revokes it, or an intermediate in its chain",
            ),
            UnknownIssuer if is_root => write!(
                f,
                "UnknownIssuer: its root '{issuer}' is not among our roots; \
                 add that root, or issue both sides' certificates from one CA"
            ),
            UnknownIssuer => write!(
                f,
                "UnknownIssuer: its chain stops at the issuer '{issuer}', which is not among our roots; \
                 if that is an intermediate CA, add it to the chain, and if a root, to the roots"
            ),
            InvalidSignatureForPublicKey | UnsupportedSignatureAlgorithmForPublicKeyContext(_) => {
                write!(
                    f,
                    "BadSignature: its chain leads to '{issuer}' by name but not by key; \
                     most likely two CAs have the same name, as when one is made anew"
                )
            }
            RequiredEkuNotFoundContext(_) => write!(
                f,
                "its extended key usage, or an intermediate's, lacks {}; \
                 a workload needs both serverAuth and clientAuth",
                match self.usage {
                    Usage::ClientAuth => "clientAuth",
                    Usage::ServerAuth => "serverAuth",
                }
            ),
            CaUsedAsEndEntity => f.write_str(
                "CaUsedAsEndEntity: its chain starts with a CA; \
                 put the workload's certificate first, and then the intermediates",
            ),
            EndEntityUsedAsCa => f.write_str(
                "EndEntityUsedAsCa: an issuer in its chain is not a CA; \
                 issue that one with basicConstraints CA:TRUE",
            ),
            PathLenConstraintViolated => f.write_str(
                "PathLenConstraintViolated: its chain has more intermediates than a CA in it allows",
            ),
            NameConstraintViolation => f.write_str(
                "NameConstraintViolation: a CA above it may not issue for its names; \
                 a URI constraint must be a bare trust domain, and directoryName constraints are not supported",
            ),
            UnsupportedSignatureAlgorithmContext(_) => f.write_str(
                "UnsupportedSignatureAlgorithm: its chain has a signature such as SHA-1's; \
                 issue it again with SHA-256 or better",
            ),
            other => other.fmt(f),
        }
    }
}

impl std::error::Error for ChainError {}

/// Where one handshake's verifier leaves what it made of the peer's chain.
///
/// rustls chooses the alert by the error, so the error itself cannot carry the reason.
#[derive(Debug, Clone, Default)]
pub struct ChainReport {
    pub(crate) revoked: Option<Arc<Revocations>>,
    outcome: Arc<OnceLock<Result<Vec<CertificateId>, ChainError>>>,
}

impl ChainReport {
    /// For a handshake that refuses what is `revoked`.
    pub fn under(revoked: Option<Arc<Revocations>>) -> Self {
        Self {
            revoked,
            outcome: Arc::default(),
        }
    }

    /// The certificates from the peer's up to a root, if the chain was accepted.
    pub fn path(&self) -> &[CertificateId] {
        match self.outcome.get() {
            Some(Ok(path)) => path,
            _ => &[],
        }
    }

    /// The reason, if the chain was refused.
    pub fn error(&self) -> Option<&ChainError> {
        self.outcome.get()?.as_ref().err()
    }

    pub(crate) fn record(
        &self,
        outcome: Result<Vec<CertificateId>, ChainError>,
    ) -> Result<(), rustls::Error> {
        let verdict = outcome.as_ref().map(drop).map_err(ChainError::to_rustls);
        let _ = self.outcome.set(outcome);
        verdict
    }
}

/// Follows issuers' names up from the leaf, for as long as `chain` has them.
fn last_issuer(chain: &[X509Certificate<'_>]) -> Option<(String, bool)> {
    let is_root = |it: &X509Certificate<'_>| it.issuer().as_raw() == it.subject().as_raw();
    let path = std::iter::successors(chain.first(), |below| {
        let mut issuers = chain.iter();
        issuers.find(|it| it.subject().as_raw() == below.issuer().as_raw())
    });
    let last = path.take(MAX_CHAIN).last()?;
    Some((last.issuer().to_string(), is_root(last)))
}

fn date(time: UnixTime) -> Timestamp {
    let seconds = i64::try_from(time.as_secs()).unwrap_or(i64::MAX);
    Timestamp::from_second(seconds).unwrap_or(Timestamp::MAX)
}
