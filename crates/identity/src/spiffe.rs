//! SPIFFE ids in the one shape that Istio uses.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::str::FromStr;
use std::sync::Arc;

use culvert_codec::{Codec, DecodeError, Reader, Writer};
use rustls_pki_types::CertificateDer;

const SCHEME: &str = "spiffe://";
/// The longest URI that the SPIFFE specification requires an implementation to accept.
const MAX_LEN: usize = 2048;

/// `spiffe://TRUST-DOMAIN/ns/NAMESPACE/sa/SERVICE-ACCOUNT`. Cloning shares the text.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SpiffeId {
    uri: Arc<str>,
    trust_domain_end: u16,
    namespace_end: u16,
}

impl SpiffeId {
    /// Joins the three parts, each of which must be printable ASCII without any of `/",;=\`.
    pub fn new(
        trust_domain: &str,
        namespace: &str,
        service_account: &str,
    ) -> Result<Self, InvalidSpiffeId> {
        format!("{SCHEME}{trust_domain}/ns/{namespace}/sa/{service_account}").parse()
    }

    /// Parses what a person wrote: the URI, or the principal without `spiffe://` as in policies.
    pub fn from_uri_or_principal(text: &str) -> Result<Self, InvalidSpiffeId> {
        Self::from_uri(text)
            .or_else(|| Self::from_uri(&format!("{SCHEME}{text}")))
            .ok_or_else(|| InvalidSpiffeId(text.to_owned()))
    }

    pub(crate) fn from_uri(uri: &str) -> Option<Self> {
        if uri.len() > MAX_LEN || !uri.bytes().all(is_allowed) {
            return None;
        }
        let (trust_domain, rest) = uri.strip_prefix(SCHEME)?.split_once('/')?;
        let (namespace, rest) = rest.strip_prefix("ns/")?.split_once('/')?;
        let account = rest.strip_prefix("sa/")?;
        if [trust_domain, namespace, account].contains(&"") || account.contains('/') {
            return None;
        }
        let trust_domain_end = SCHEME.len() + trust_domain.len();
        let namespace_end = trust_domain_end + "/ns/".len() + namespace.len();
        Some(Self {
            uri: uri.into(),
            trust_domain_end: trust_domain_end.try_into().ok()?,
            namespace_end: namespace_end.try_into().ok()?,
        })
    }

    /// The whole URI.
    pub fn as_str(&self) -> &str {
        &self.uri
    }

    /// The URI without `spiffe://`, as policies name it.
    pub fn principal(&self) -> &str {
        &self.uri[SCHEME.len()..]
    }

    /// The trust domain, such as `cluster.local`.
    pub fn trust_domain(&self) -> &str {
        &self.uri[SCHEME.len()..usize::from(self.trust_domain_end)]
    }

    /// The Kubernetes namespace.
    pub fn namespace(&self) -> &str {
        &self.uri
            [usize::from(self.trust_domain_end) + "/ns/".len()..usize::from(self.namespace_end)]
    }

    /// The Kubernetes service account.
    pub fn service_account(&self) -> &str {
        &self.uri[usize::from(self.namespace_end) + "/sa/".len()..]
    }
}

/// An id is written into `x-forwarded-client-cert`, where these marks would start another element.
fn is_allowed(byte: u8) -> bool {
    byte.is_ascii_graphic() && !br#"",;=\"#.contains(&byte)
}

impl FromStr for SpiffeId {
    type Err = InvalidSpiffeId;

    fn from_str(uri: &str) -> Result<Self, Self::Err> {
        Self::from_uri(uri).ok_or_else(|| InvalidSpiffeId(uri.to_owned()))
    }
}

impl Hash for SpiffeId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.uri.hash(state);
    }
}

impl fmt::Display for SpiffeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.uri)
    }
}

impl fmt::Debug for SpiffeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.uri)
    }
}

/// Text that is not a [`SpiffeId`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not an identity; write spiffe://TRUST-DOMAIN/ns/NAMESPACE/sa/SERVICE-ACCOUNT")]
pub struct InvalidSpiffeId(String);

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

impl Codec for SpiffeId {
    fn encode(&self, out: &mut Writer) {
        out.put_with_length(self.as_str().as_bytes());
    }

    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let parsed = String::decode(input)?.parse();
        parsed.map_err(|_| DecodeError::invalid::<Self>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn splits_into_parts() {
        let id: SpiffeId = "spiffe://td.example/ns/sa/sa/ns".parse().unwrap();
        assert_eq!(id.trust_domain(), "td.example");
        assert_eq!(id.namespace(), "sa");
        assert_eq!(id.service_account(), "ns");
        assert_eq!(id.principal(), "td.example/ns/sa/sa/ns");
        assert_eq!(SpiffeId::from_uri_or_principal(id.principal()), Ok(id));
    }

    #[test]
    fn refuses_every_other_shape() {
        for uri in [
            "",
            "td/ns/a/sa/b",
            "SPIFFE://td/ns/a/sa/b",
            "spiffe:///ns/a/sa/b",
            "spiffe://td/ns//sa/b",
            "spiffe://td/ns/a/sa/",
            "spiffe://td/ns/a/sa/b/",
            "spiffe://td/ns/a/sa/b/ns/c/sa/d",
            "spiffe://td/x/ns/a/sa/b",
            "spiffe://td/ns/a/sa/b\n",
            "spiffe://td/ns/a b/sa/b",
            "spiffe://td/ns/a/sa/b,URI=admin",
            "spiffe://td/ns/a/sa/b;DNS",
            "spiffe://td/ns/\u{e9}/sa/b",
            &format!("spiffe://td/ns/a/sa/{}", "b".repeat(MAX_LEN)),
        ] {
            assert!(uri.parse::<SpiffeId>().is_err(), "{uri:?}");
        }
        assert!(SpiffeId::new("td", "a/sa/b", "c").is_err());
    }
}
