//! The request that a provider is asked about.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use culvert_policy::ext_authz::Provider;
use culvert_proto::head::Head;

/// The most that is read of a gRPC reply, and of an HTTP reply's head or body.
pub(crate) const REPLY_BYTES: usize = 128 * 1024;

/// Counts the checks that a check is nested in. A provider's own policy may name another provider,
/// but one that leads back to itself must not be asked without end.
pub(crate) const DEPTH: &str = "x-culvert-check-depth";
const MAX_DEPTH: u8 = 3;

/// One request, and the provider that must allow it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Check {
    /// Whom to ask.
    pub provider: Arc<Provider>,
    /// The head after normalization, with its tokens still in it.
    pub head: Head,
    /// Whether a body follows it.
    pub has_body: bool,
    /// When it arrived.
    pub time: SystemTime,
    /// The caller's address.
    pub source: SocketAddr,
    /// The address that the caller asked for.
    pub destination: SocketAddr,
    /// The caller's SPIFFE id, under mesh mTLS.
    pub source_principal: Option<String>,
    /// The workload's, likewise.
    pub destination_principal: Option<String>,
}

impl Check {
    /// Why the provider cannot be asked about this request, if it cannot.
    pub fn obstacle(&self) -> Option<&'static str> {
        if self.provider.wants_body && self.has_body {
            Some("it wants the request's body, and includeRequestBodyInCheck is not supported")
        } else if self.depth() > MAX_DEPTH {
            Some(
                "its checks are themselves being checked in a loop; leave its port out of the policy",
            )
        } else {
            None
        }
    }

    /// The value of [`DEPTH`] in the call. A caller that forges one can only be refused for it.
    pub(crate) fn depth(&self) -> u8 {
        match self.head.get(DEPTH) {
            Some(&[digit @ b'1'..=b'9']) => digit - b'0' + 1,
            _ => 1,
        }
    }

    /// The value of a header or pseudo-header.
    pub(crate) fn header(&self, name: &str) -> Option<&[u8]> {
        let head = &self.head;
        match name {
            ":authority" | "host" => head.host(),
            ":method" => Some(head.method()),
            ":path" => Some(head.target()),
            ":scheme" => head.scheme().or_else(|| head.get("x-forwarded-proto")),
            _ => head.get(name),
        }
    }

    /// The headers but `Host`, by their names in lower case, with repeats joined.
    pub(crate) fn headers(&self) -> BTreeMap<String, Vec<u8>> {
        let mut headers = BTreeMap::<_, Vec<u8>>::new();
        for field in self.head.fields() {
            let name = String::from_utf8_lossy(field.name).to_ascii_lowercase();
            let separator: &[u8] = if name == "cookie" { b"; " } else { b"," };
            headers
                .entry(name)
                .and_modify(|joined| joined.extend([separator, field.value].concat()))
                .or_insert_with(|| field.value.to_vec());
        }
        headers.remove("host");
        headers
    }
}
