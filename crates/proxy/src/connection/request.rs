//! What the proxy keeps of a CONNECT request while it opens the way.
//!
//! HPACK lets a few dozen bytes stand for 64 KiB of headers, and a dial can take seconds, so a
//! request is cut down as soon as it arrives.

use culvert_hbone::Request;
use http::header::FORWARDED;
use http::{HeaderName, HeaderValue};

pub(crate) const BAGGAGE: HeaderName = HeaderName::from_static("baggage");
pub(crate) const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
pub(crate) const FORWARDED_NETWORK: HeaderName = HeaderName::from_static("x-forwarded-network");

/// Twice what the longest Kubernetes names can fill.
const VALUE_BYTES: usize = 2048;

pub(crate) struct ConnectRequest {
    pub(crate) authority: String,
    baggage: Option<HeaderValue>,
    forwarded: Option<HeaderValue>,
    network: Option<HeaderValue>,
    traceparent: Option<HeaderValue>,
}

#[derive(Debug, thiserror::Error)]
#[error("the CONNECT authority is longer than {VALUE_BYTES} bytes")]
pub(crate) struct LongAuthority;

impl ConnectRequest {
    /// A header that is too long is dropped, since these only describe the caller.
    pub(crate) fn new(mut request: Request) -> Result<Self, LongAuthority> {
        if request.authority.len() > VALUE_BYTES {
            return Err(LongAuthority);
        }
        let mut take = |name| (request.headers.remove(name)).filter(|it| it.len() <= VALUE_BYTES);
        Ok(Self {
            baggage: take(BAGGAGE),
            forwarded: take(FORWARDED),
            network: take(FORWARDED_NETWORK),
            traceparent: take(TRACEPARENT),
            authority: request.authority,
        })
    }

    pub(crate) fn baggage(&self) -> Option<&[u8]> {
        self.baggage.as_ref().map(HeaderValue::as_bytes)
    }

    pub(crate) fn traceparent(&self) -> Option<&[u8]> {
        self.traceparent.as_ref().map(HeaderValue::as_bytes)
    }

    /// Whether the caller says that it is on another network than `ours`.
    pub(crate) fn is_from_outside(&self, ours: &str) -> bool {
        (self.network.iter()).any(|it| !it.as_bytes().eq_ignore_ascii_case(ours.as_bytes()))
    }

    pub(crate) fn forwarded(&self) -> Option<&[u8]> {
        self.forwarded.as_ref().map(HeaderValue::as_bytes)
    }
}
