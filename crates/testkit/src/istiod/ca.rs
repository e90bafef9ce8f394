//! The certificate service, and the ways in which it can be made to go wrong.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use culvert_identity::{SigningRequest, SpiffeId, Validity};

use super::call::Code;
use crate::certs::{self, TestCa};

/// What a certificate request gets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    /// What it asked for.
    Sign,
    /// What istiod says when it has not seen the pod yet.
    Refuse,
    /// A certificate for the request's key, but for another identity.
    OtherIdentity,
    /// A certificate for another key.
    OtherKey,
    /// A certificate that does not lead to the roots sent with it.
    OtherRoot,
    /// A certificate that has expired.
    Expired,
    /// A certificate and nothing after it.
    NoRoot,
}

/// One certificate request.
#[derive(Debug, Clone)]
pub struct Signing {
    /// The identity in the CSR.
    pub identity: SpiffeId,
    /// The identity in the metadata.
    pub impersonated: Option<String>,
    /// The lifetime asked for.
    pub lifetime: Duration,
}

pub(super) struct Signer {
    pub(super) signer: Arc<TestCa>,
    pub(super) roots: String,
    pub(super) answer: Answer,
}

impl Signer {
    pub(super) fn new(ca: &Arc<TestCa>) -> Self {
        Self {
            signer: ca.clone(),
            roots: ca.root_pem().to_owned(),
            answer: Answer::Sign,
        }
    }

    pub(super) fn sign(&self, csr: &str, signing: Signing) -> Result<Vec<String>, Code> {
        let (mut signer, mut csr) = (self.signer.clone(), csr.to_owned());
        let (mut identity, mut roots) = (signing.identity, Some(self.roots.clone()));
        let mut validity = Validity::starting_now(signing.lifetime);
        match self.answer {
            Answer::Sign => {}
            Answer::Refuse => return Err(Code::Unauthenticated),
            Answer::OtherIdentity => identity = certs::id("cluster.local/ns/other/sa/other"),
            Answer::OtherKey => csr = SigningRequest::generate(&identity).expect("a key").request,
            Answer::OtherRoot => signer = Arc::default(),
            Answer::Expired => validity.not_after = SystemTime::now() - Duration::from_secs(60),
            Answer::NoRoot => roots = None,
        }
        let leaf = signer.sign(&csr, &identity, validity);
        Ok([leaf].into_iter().chain(roots).collect())
    }
}
