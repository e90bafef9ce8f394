//! One certificate from the CA, checked before it is used.

use std::time::{Duration, SystemTime};

use culvert_identity::{
    CaError, ChainError, Credentials, CredentialsError, SigningRequest, SpiffeId, Usage,
};
use culvert_istio_api::ca::{
    CREATE_CERTIFICATE, CertificateRequest, CertificateResponse, IMPERSONATED_IDENTITY,
};
use tokio::time::timeout;

use super::CaSource;
use crate::istiod::{self, CallError};

/// A CA that never answers must not keep one of the few slots.
const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_RESPONSE: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub(super) enum FetchError {
    #[error(transparent)]
    Request(#[from] CaError),
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("the CA sent no root after the certificate")]
    NoRoot,
    #[error("the CA's answer is unusable: {0}")]
    Unusable(#[from] CredentialsError),
    #[error("the CA issued a certificate for {0} instead; check the trust domain and the token")]
    WrongIdentity(SpiffeId),
    #[error("the CA issued a certificate that has already expired; check the clocks")]
    Expired,
    #[error("the CA's certificate does not lead to the roots sent with it: {0}")]
    Untrusted(ChainError),
}

pub(super) async fn fetch(source: &CaSource, id: &SpiffeId) -> Result<Credentials, FetchError> {
    let SigningRequest { request, key } = SigningRequest::generate(id)?;
    let impersonation = [(IMPERSONATED_IDENTITY.to_owned(), id.as_str().into())];
    let request = CertificateRequest {
        csr: request,
        validity_duration: source.lifetime.as_secs().try_into().unwrap_or(i64::MAX),
        metadata: source.impersonate.then(|| istiod::structure(impersonation)),
    };
    let call = source
        .endpoint
        .unary(CREATE_CERTIFICATE, &request, MAX_RESPONSE);
    let response: CertificateResponse = timeout(TIMEOUT, call)
        .await
        .map_err(|_| CallError::Timeout(TIMEOUT))??;

    let Some((roots, chain @ [_, ..])) = response.cert_chain.split_last() else {
        return Err(FetchError::NoRoot);
    };
    let chain = chain.join("\n");
    let credentials = Credentials::from_pem(chain.as_bytes(), key.as_bytes(), roots.as_bytes())?;
    if credentials.id() != id {
        return Err(FetchError::WrongIdentity(credentials.id().clone()));
    }
    let (now, validity) = (SystemTime::now(), credentials.validity());
    if validity.not_after <= now {
        return Err(FetchError::Expired);
    }
    // The CA's clock may be ahead of ours.
    credentials
        .verify_chain(now.max(validity.not_before), Usage::ServerAuth)
        .map_err(FetchError::Untrusted)?;
    Ok(credentials)
}
