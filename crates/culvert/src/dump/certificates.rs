//! The certificates in use. Keys are never shown.

use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use culvert_control::Receivers;
use culvert_control::issuer::{CertificateState, Issuer};
use culvert_identity::{serial_number_of, validity_of};
use jiff::Timestamp;
use rustls::pki_types::CertificateDer;
use serde_json::{Value, json};

use super::json::present;

/// Those of the CA, or else the one from a folder.
pub(super) fn all(issuer: Option<&Issuer>, single: Option<&Receivers>) -> Vec<Value> {
    let from_folder = || {
        let credentials = single?.credentials.borrow().clone()?;
        Some(vec![CertificateState {
            identity: credentials.id().clone(),
            credentials: Some(credentials),
            problem: None,
        }])
    };
    let states = issuer.map(Issuer::certificates).or_else(from_folder);
    states.iter().flatten().map(identity).collect()
}

fn identity(held: &CertificateState) -> Value {
    let credentials = held.credentials.as_deref();
    let state = match (credentials, &held.problem) {
        (Some(it), _) if SystemTime::now() <= it.validity().not_after => "Available".to_owned(),
        (_, Some(problem)) => format!("Unavailable: {problem}"),
        (Some(_), None) => "Unavailable: the certificate has expired".to_owned(),
        (None, None) => "Initializing".to_owned(),
    };
    let (chain, roots) = credentials
        .map(|it| (it.chain(), it.roots()))
        .unwrap_or_default();
    present(json!({
        "identity": held.identity.as_str(),
        "state": state,
        "lastError": held.problem,
        "certChain": Vec::from_iter(chain.iter().map(certificate)),
        "rootCerts": Vec::from_iter(roots.iter().map(certificate)),
    }))
}

fn certificate(der: &CertificateDer<'_>) -> Value {
    let validity = validity_of(std::slice::from_ref(der));
    let date = |time: SystemTime| Timestamp::try_from(time).unwrap_or(Timestamp::MAX);
    // 48 bytes make a line of 64 characters.
    let lines = der
        .chunks(48)
        .map(|line| BASE64_STANDARD.encode(line) + "\n");
    let lines = String::from_iter(lines);
    let pem = format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n");
    present(json!({
        "pem": BASE64_STANDARD.encode(pem),
        "serialNumber": serial_number_of(der),
        "validFrom": validity.map(|it| date(it.not_before)),
        "expirationTime": validity.map(|it| date(it.not_after)),
    }))
}
