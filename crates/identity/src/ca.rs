//! A certificate authority for development and tests.

use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, PublicKeyData, SanType, SerialNumber,
};
use x509_parser::prelude::{FromDer, X509Certificate};
use zeroize::Zeroizing;

use crate::{CaError, PemError, SpiffeId, pem, request};

/// How far back a new certificate is dated, for peers whose clocks run behind.
const CLOCK_SKEW: Duration = Duration::from_secs(120);
/// The last second of the year 9999, which is the latest that X.509 can say.
const LATEST: Duration = Duration::from_secs(253_402_300_799);

/// The time during which a certificate is valid.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Validity {
    /// The first valid moment.
    pub not_before: SystemTime,
    /// The last valid moment.
    pub not_after: SystemTime,
}

impl Validity {
    /// From a little before now until `lifetime` has passed.
    pub fn starting_now(lifetime: Duration) -> Self {
        let now = SystemTime::now();
        Self {
            not_before: now - CLOCK_SKEW,
            not_after: now + lifetime.min(LATEST),
        }
    }

    /// Whether a peer would accept these dates at `time`.
    pub fn contains(&self, time: SystemTime) -> bool {
        (self.not_before..=self.not_after).contains(&time)
    }
}

/// A root certificate and its key.
pub struct Ca {
    issuer: Issuer<'static, KeyPair>,
    root_pem: String,
}

/// A new certificate and its new key.
pub struct Issued {
    /// The certificate, as PEM.
    pub certificate: String,
    /// The PKCS #8 key, as PEM.
    pub key: Zeroizing<String>,
}

impl Ca {
    /// Makes a new P-256 root.
    pub fn generate(validity: Validity) -> Result<Self, CaError> {
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let mut params = params(validity)?;
        // A name of its own, so that a certificate from another root fails as "unknown issuer".
        let name = format!(
            "Culvert development root {:016x}",
            u64::from_be_bytes(random()?)
        );
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let root_pem = params.self_signed(&key)?.pem();
        Ok(Self {
            issuer: Issuer::new(params, key),
            root_pem,
        })
    }

    /// Loads a root from the contents of its two PEM files.
    pub fn from_pem(root: &[u8], key: &[u8]) -> Result<Self, CaError> {
        let roots = pem::certificates(root).map_err(CaError::Root)?;
        let key = KeyPair::try_from(&pem::private_key(key).map_err(CaError::Key)?)?;
        let (_, parsed) =
            X509Certificate::from_der(&roots[0]).map_err(|_| CaError::Root(PemError::Damaged))?;
        if !parsed.is_ca() {
            return Err(CaError::NotCa);
        }
        if parsed.public_key().subject_public_key.data != key.public_key_raw() {
            return Err(CaError::KeyMismatch);
        }
        if !parsed.validity().is_valid() {
            return Err(CaError::Expired);
        }
        Ok(Self {
            issuer: Issuer::from_ca_cert_der(&roots[0], key)?,
            root_pem: pem::only_certificates(root),
        })
    }

    /// The root certificate, as PEM.
    pub fn root_pem(&self) -> &str {
        &self.root_pem
    }

    /// The root's key, as PEM.
    pub fn key_pem(&self) -> Zeroizing<String> {
        Zeroizing::new(self.issuer.key().serialize_pem())
    }

    /// Issues a workload certificate, good for both ends of a tunnel.
    pub fn issue(&self, id: &SpiffeId, validity: Validity) -> Result<Issued, CaError> {
        self.issue_for_names(&[id.as_str()], validity)
    }

    /// Issues a certificate for any `names`: IP addresses, URIs (with `://`) and DNS names.
    pub fn issue_for_names(&self, names: &[&str], validity: Validity) -> Result<Issued, CaError> {
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        Ok(Issued {
            certificate: self.sign(&key, names, validity)?,
            key: Zeroizing::new(key.serialize_pem()),
        })
    }

    /// Certifies the key of a PEM signing request, as `id`.
    ///
    /// Nothing else is taken from the request, so it cannot obtain a CA certificate.
    pub fn sign_request(
        &self,
        request: &str,
        id: &SpiffeId,
        validity: Validity,
    ) -> Result<String, CaError> {
        self.sign(
            &request::parse(request)?.public_key,
            &[id.as_str()],
            validity,
        )
    }

    fn sign(
        &self,
        key: &impl PublicKeyData,
        names: &[&str],
        validity: Validity,
    ) -> Result<String, CaError> {
        let mut params = params(validity)?;
        for &name in names {
            params.subject_alt_names.push(match name.parse() {
                Ok(ip) => SanType::IpAddress(ip),
                Err(_) if name.contains("://") => SanType::URI(name.try_into()?),
                Err(_) => SanType::DnsName(name.try_into()?),
            });
        }
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![
            ExtendedKeyUsagePurpose::ServerAuth,
            ExtendedKeyUsagePurpose::ClientAuth,
        ];
        Ok(params.signed_by(key, &self.issuer)?.pem())
    }
}

fn params(validity: Validity) -> Result<CertificateParams, CaError> {
    let date = |time: SystemTime| {
        let since_epoch = time
            .duration_since(SystemTime::UNIX_EPOCH)
            .unwrap_or_default();
        rcgen::date_time_ymd(1970, 1, 1) + since_epoch.min(LATEST)
    };
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.serial_number = Some(SerialNumber::from_slice(&random::<16>()?));
    params.not_before = date(validity.not_before);
    params.not_after = date(validity.not_after);
    Ok(params)
}

fn random<const N: usize>() -> Result<[u8; N], CaError> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| CaError::NoRandomness)?;
    Ok(bytes)
}
