//! Certificate chains of any shape, sound or not.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationList,
    CertificateRevocationListParams, DistinguishedName, DnType, IsCa, Issuer, KeyIdMethod, KeyPair,
    RevokedCertParams, SanType, date_time_ymd,
};

use crate::harness::tunnel::Certificate;

pub(crate) struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// Its own certificate and those above it, up to the root.
    pub(crate) chain: Vec<Vec<u8>>,
}

impl Authority {
    pub(crate) fn root(edit: impl FnOnce(&mut CertificateParams)) -> Self {
        Self::new(None, edit)
    }

    pub(crate) fn intermediate(&self, edit: impl FnOnce(&mut CertificateParams)) -> Self {
        Self::new(Some(self), edit)
    }

    fn new(parent: Option<&Self>, edit: impl FnOnce(&mut CertificateParams)) -> Self {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        params.distinguished_name = name(&format!("CA {serial}"));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        edit(&mut params);
        let own = match parent {
            Some(parent) => params.signed_by(&key, &parent.issuer),
            None => params.self_signed(&key),
        };
        let mut chain = vec![own.unwrap().der().to_vec()];
        chain.extend(parent.iter().flat_map(|parent| parent.chain.clone()));
        let issuer = Issuer::new(params, key);
        Self { issuer, chain }
    }

    pub(crate) fn root_pem(&self) -> String {
        pem(self.chain.last().unwrap())
    }

    /// A list that revokes these serial numbers, and that expired long ago.
    pub(crate) fn revoke(&self, serials: &[u64]) -> CertificateRevocationList {
        let entry = |&serial: &u64| RevokedCertParams {
            serial_number: serial.into(),
            revocation_time: date_time_ymd(2020, 1, 1),
            reason_code: None,
            invalidity_date: None,
        };
        let list = CertificateRevocationListParams {
            this_update: date_time_ymd(2020, 1, 1),
            next_update: date_time_ymd(2020, 2, 1),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: serials.iter().map(entry).collect(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        list.signed_by(&self.issuer).unwrap()
    }

    /// A workload's certificate, followed by its intermediates.
    pub(crate) fn issue(
        &self,
        identity: &str,
        edit: impl FnOnce(&mut CertificateParams),
    ) -> Certificate {
        let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
        params.distinguished_name = name("workload");
        params.subject_alt_names = vec![uri(&format!("spiffe://{identity}"))];
        edit(&mut params);
        let mut chain = pem(params.signed_by(&key, &self.issuer).unwrap().der());
        chain.extend(self.chain[..self.chain.len() - 1].iter().map(|it| pem(it)));
        let key = key.serialize_pem();
        Certificate { chain, key }
    }
}

pub(crate) fn name(common_name: &str) -> DistinguishedName {
    let mut name = DistinguishedName::new();
    name.push(DnType::CommonName, common_name);
    name
}

pub(crate) fn uri(text: &str) -> SanType {
    SanType::URI(text.try_into().unwrap())
}

pub(crate) fn pem(der: &[u8]) -> String {
    let text = BASE64_STANDARD.encode(der);
    format!("-----BEGIN CERTIFICATE-----\n{text}\n-----END CERTIFICATE-----\n")
}

/// `certificate` with no intermediate.
pub(crate) fn leaf_alone(mut certificate: Certificate) -> Certificate {
    certificate.chain = certificate.chain.split_inclusive('\n').take(3).collect();
    certificate
}

/// Writes a folder for `--cert-dir`.
pub(crate) fn write_dir(dir: &Path, certificate: &Certificate, roots: &str) {
    fs::create_dir_all(dir).unwrap();
    fs::write(dir.join("cert-chain.pem"), &certificate.chain).unwrap();
    fs::write(dir.join("key.pem"), &certificate.key).unwrap();
    fs::write(dir.join("root-cert.pem"), roots).unwrap();
}
