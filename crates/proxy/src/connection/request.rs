//! What the proxy keeps of a CONNECT request while it opens the way.
//!
//! HPACK lets a few dozen bytes stand for 64 KiB of headers, and a dial can take seconds, so a
//! request is cut down as soon as it arrives.

use culvert_hbone::Request;
use http::header::FORWARDED;
use http::{HeaderName, HeaderValue};

pub(crate) const BAGGAGE: HeaderName = HeaderName::from_static("baggage");

/// Twice what the longest Kubernetes names can fill.
const VALUE_BYTES: usize = 2048;

pub(crate) struct ConnectRequest {
    pub(crate) authority: String,
    baggage: Option<HeaderValue>,
    forwarded: Option<HeaderValue>,
}

#[derive(Debug, thiserror::Error)]
#[error("the CONNECT authority is longer than {VALUE_BYTES} bytes")]
pub(crate) struct LongAuthority;

impl ConnectRequest {
    /// A header that is too long is dropped, since both only describe the caller.
    pub(crate) fn new(mut request: Request) -> Result<Self, LongAuthority> {
        if request.authority.len() > VALUE_BYTES {
            return Err(LongAuthority);
        }
        let mut take = |name| (request.headers.remove(name)).filter(|it| it.len() <= VALUE_BYTES);
        Ok(Self {
            baggage: take(BAGGAGE),
            forwarded: take(FORWARDED),
            authority: request.authority,
        })
    }

    pub(crate) fn baggage(&self) -> Option<&[u8]> {
        self.baggage.as_ref().map(HeaderValue::as_bytes)
    }

    pub(crate) fn forwarded(&self) -> Option<&[u8]> {
        self.forwarded.as_ref().map(HeaderValue::as_bytes)
    }
}
