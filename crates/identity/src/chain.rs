//! Whether a certificate chain leads to a trusted root.

use std::{iter, ptr};

use rustls::RootCertStore;
use rustls_pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, SignatureVerificationAlgorithm,
    TrustAnchor, UnixTime,
};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};

use crate::constraints::UriConstraints;
use crate::revocation::{CertificateId, Revocations, certificate_id};

/// The end of a TLS connection that a certificate is presented by.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Usage {
    /// The one that dials.
    ClientAuth,
    /// The one that accepts.
    ServerAuth,
}

/// Trusted roots, and the signature algorithms that chains may use.
#[derive(Debug)]
pub(crate) struct ChainVerifier {
    /// With their URI subtrees masked.
    anchors: Vec<TrustAnchor<'static>>,
    /// What was masked, by position in `anchors`.
    constraints: Vec<(usize, UriConstraints)>,
    algorithms: &'static [&'static dyn SignatureVerificationAlgorithm],
}

/// An intermediate that has URI subtrees.
struct Constrained<'a> {
    original: &'a [u8],
    masked: Vec<u8>,
    constraints: UriConstraints,
}

impl ChainVerifier {
    pub(crate) fn new(
        roots: RootCertStore,
        algorithms: &'static [&'static dyn SignatureVerificationAlgorithm],
    ) -> Self {
        let (mut anchors, mut constraints) = (roots.roots, Vec::new());
        for (index, anchor) in anchors.iter_mut().enumerate() {
            let fields = anchor.name_constraints.as_deref();
            if let Some((found, masked)) = fields.and_then(UriConstraints::mask_anchor) {
                anchor.name_constraints = Some(masked.into());
                constraints.push((index, found));
            }
        }
        Self {
            anchors,
            constraints,
            algorithms,
        }
    }

    /// Checks the signatures, dates, usage and constraints of a path from `leaf` to a root, none of
    /// whose certificates is `revoked`. Gives that path, without the root.
    pub(crate) fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
        usage: Usage,
        revoked: Option<&Revocations>,
    ) -> Result<Vec<CertificateId>, webpki::Error> {
        let constrained = Vec::from_iter(intermediates.iter().map(|original| {
            let (constraints, masked) = UriConstraints::mask_certificate(original)?;
            Some(Constrained {
                original,
                masked,
                constraints,
            })
        }));
        let shown = intermediates.iter().zip(&constrained);
        let shown = Vec::from_iter(shown.map(|(original, constrained)| {
            CertificateDer::from(constrained.as_ref().map_or(&**original, |it| &it.masked))
        }));
        let constrained = Vec::from_iter(constrained.iter().flatten());
        let algorithms = Vec::from_iter(self.algorithms.iter().map(|&algorithm| Unmasking {
            algorithm,
            constrained: &constrained,
        }));
        let algorithms = Vec::from_iter(algorithms.iter().map(|it| it as _));
        let usage = match usage {
            Usage::ClientAuth => KeyUsage::client_auth(),
            Usage::ServerAuth => KeyUsage::server_auth(),
        };
        let check = |path: &VerifiedPath<'_>| match self.permits(path, &constrained) {
            true if revoked.is_some_and(|it| it.any(&ids(path))) => Err(webpki::Error::CertRevoked),
            true => Ok(()),
            false => Err(webpki::Error::NameConstraintViolation),
        };
        EndEntityCert::try_from(leaf)?
            .verify_for_usage(
                &algorithms,
                &self.anchors,
                &shown,
                now,
                usage,
                None,
                Some(&check),
            )
            .map(|path| ids(&path))
    }

    /// Holds each certificate of `path` to the URI constraints of every CA above it.
    ///
    /// webpki has by now compared the same names with the same subtrees, within its budget.
    fn permits(&self, path: &VerifiedPath<'_>, constrained: &[&Constrained<'_>]) -> bool {
        let of_root = self.constraints.iter();
        let of_root = of_root.filter(|(index, _)| self.anchors[*index] == *path.anchor());
        let mut in_force = Vec::from_iter(of_root.map(|(_, constraints)| constraints));
        for issuer in path.intermediate_certificates().rev() {
            if !in_force.iter().all(|it| it.permit(issuer)) {
                return false;
            }
            let own = constrained.iter().filter(|it| it.masked == *issuer.der());
            in_force.extend(own.map(|it| &it.constraints));
        }
        in_force.iter().all(|it| it.permit(path.end_entity()))
    }
}

fn ids(path: &VerifiedPath<'_>) -> Vec<CertificateId> {
    let certificates = iter::once(&**path.end_entity()).chain(path.intermediate_certificates());
    Vec::from_iter(certificates.map(|it| certificate_id(it.issuer(), it.serial())))
}

/// Checks a masked intermediate's signature against the bytes that the peer sent.
struct Unmasking<'a> {
    algorithm: &'static dyn SignatureVerificationAlgorithm,
    constrained: &'a [&'a Constrained<'a>],
}

impl Constrained<'_> {
    /// The original of `part`, if that lies in our own masked copy.
    ///
    /// This goes by address. By content, a peer could send a copy that it had masked itself, and
    /// have it pass under the original's signature.
    fn unmask(&self, part: &[u8]) -> Option<&[u8]> {
        let start = self.masked.element_offset(part.first()?)?;
        let range = start..start + part.len();
        ptr::eq(self.masked.get(range.clone())?, part).then(|| &self.original[range])
    }
}

impl SignatureVerificationAlgorithm for Unmasking<'_> {
    fn verify_signature(
        &self,
        public_key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let original = self.constrained.iter().find_map(|it| it.unmask(message));
        self.algorithm
            .verify_signature(public_key, original.unwrap_or(message), signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.signature_alg_id()
    }
}

impl std::fmt::Debug for Unmasking<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.algorithm.fmt(f)
    }
}
