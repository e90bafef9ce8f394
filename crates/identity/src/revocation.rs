//! Certificate revocation lists (RFC 5280, section 5).
//!
//! The operator supplies them, as with roots, and they can only refuse a peer. So their signatures
//! and dates are not checked: a stale list still revokes, and a damaged signature closes nothing else.

use std::collections::HashSet;

use aws_lc_rs::digest::{Context, SHA256};
use x509_parser::asn1_rs::Any;
use x509_parser::oid_registry::OID_X509_EXT_ISSUER;
use x509_parser::prelude::{CertificateRevocationList, FromDer, ReasonCode};

use crate::{PemError, pem};

/// What a revocation list calls a certificate: its issuer's name and its serial number, hashed.
pub type CertificateId = [u8; 16];

/// Both are without their DER tag and length.
pub(crate) fn certificate_id(issuer: &[u8], serial: &[u8]) -> CertificateId {
    let padding = serial.iter().take_while(|&&byte| byte == 0).count();
    let mut hash = Context::new(&SHA256);
    hash.update(&(issuer.len() as u64).to_be_bytes());
    hash.update(issuer);
    hash.update(&serial[padding..]);
    let digest = hash.finish();
    std::array::from_fn(|index| digest.as_ref()[index])
}

/// The certificates that some list revokes.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Revocations(HashSet<CertificateId>);

/// Why a file of revocation lists is of no use.
#[derive(Debug, thiserror::Error)]
pub enum CrlError {
    /// It holds something else.
    #[error("no revocation list found; expected DER, or PEM text with a BEGIN X509 CRL line")]
    NoList,
    /// Its PEM does not decode.
    #[error(transparent)]
    Pem(#[from] PemError),
    /// A block does not parse.
    #[error("a block is not a revocation list; copy the file again")]
    Damaged,
    /// A list speaks for other issuers than its own.
    #[error("a list is indirect; give each CA a list of its own")]
    Indirect,
}

impl Revocations {
    /// Reads any number of lists in PEM, or one in DER. A blank file revokes nothing, as for Istio.
    pub fn parse(file: &[u8]) -> Result<Self, CrlError> {
        let mut all = Self::default();
        if CertificateRevocationList::from_der(file).is_ok() {
            all.add(file)?;
        } else {
            let lists = pem::revocation_lists(file)?.ok_or(CrlError::NoList)?;
            lists.iter().try_for_each(|list| all.add(list))?;
        }
        Ok(all)
    }

    /// Whether any of these certificates is revoked.
    pub fn any(&self, path: &[CertificateId]) -> bool {
        path.iter().any(|id| self.0.contains(id))
    }

    fn add(&mut self, der: &[u8]) -> Result<(), CrlError> {
        let Ok(([], list)) = CertificateRevocationList::from_der(der) else {
            return Err(CrlError::Damaged);
        };
        let (_, issuer) = Any::from_der(list.issuer().as_raw()).map_err(|_| CrlError::Damaged)?;
        for entry in list.iter_revoked_certificates() {
            if (entry.extensions().iter()).any(|it| it.oid == OID_X509_EXT_ISSUER) {
                return Err(CrlError::Indirect);
            }
            if !matches!(entry.reason_code(), Some((_, ReasonCode::RemoveFromCRL))) {
                (self.0).insert(certificate_id(issuer.data, entry.raw_serial()));
            }
        }
        Ok(())
    }
}
