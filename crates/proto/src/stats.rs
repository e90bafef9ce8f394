//! What the metrics and the access log say about one HTTP request, however it was carried.

use std::time::Instant;

use culvert_codec::codec;

/// gRPC's status for an outcome that it has no better word for.
const GRPC_UNKNOWN: u32 = 2;
/// The highest status that gRPC defines.
const GRPC_UNAUTHENTICATED: u32 = 16;

/// One request's outcome and sizes, filled in as it goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestStats {
    /// When it began.
    pub started: Instant,
    /// The status of its final response, or 0 while it has none.
    pub status: u16,
    /// Whether its content type is gRPC's.
    pub is_grpc: bool,
    /// The response's `grpc-status`, from its trailers or else its head.
    pub grpc_status: Option<u32>,
    /// What the client sent for it, with heads and framing.
    pub request_bytes: u64,
    /// What the client was sent for it, likewise.
    pub response_bytes: u64,
    /// What kept it from an ordinary end.
    pub flag: Option<ResponseFlag>,
}

impl RequestStats {
    /// A request of which only the start is known.
    pub fn new(started: Instant) -> Self {
        Self {
            started,
            status: 0,
            is_grpc: false,
            grpc_status: None,
            request_bytes: 0,
            response_bytes: 0,
            flag: None,
        }
    }

    /// Notes a failure, unless an earlier one explains it.
    pub fn set_flag(&mut self, flag: ResponseFlag) {
        self.flag.get_or_insert(flag);
    }

    /// Notes the value of the request's `content-type`. gRPC-Web does not count, as in Envoy.
    pub fn set_content_type(&mut self, value: &[u8]) {
        self.is_grpc = matches!(
            value.strip_prefix(b"application/grpc"),
            Some([] | [b'+', ..])
        );
    }

    /// Notes the value of a `grpc-status` in the response.
    pub fn set_grpc_status(&mut self, value: &[u8]) {
        self.grpc_status = Some(grpc_status(value));
    }

    /// The status that a gRPC client saw. A response with none gets the one that gRPC gives its HTTP
    /// status, as in Envoy. There is none for other requests, or without a response.
    pub fn grpc_outcome(&self) -> Option<u32> {
        let status = match (self.grpc_status, self.status) {
            (None, 0) => return None,
            (Some(known @ ..=GRPC_UNAUTHENTICATED), _) => known,
            (None, 400) => 13,
            (None, 401) => GRPC_UNAUTHENTICATED,
            (None, 403) => 7,
            (None, 404) => 12,
            (None, 429 | 502..=504) => 14,
            _ => GRPC_UNKNOWN,
        };
        self.is_grpc.then_some(status)
    }
}

/// The number in a `grpc-status` field.
pub(crate) fn grpc_status(value: &[u8]) -> u32 {
    let number = str::from_utf8(value).ok().and_then(|it| it.parse().ok());
    number.unwrap_or(GRPC_UNKNOWN)
}

/// Envoy's response flags, as far as they can arise here.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ResponseFlag {
    /// The client's connection ended.
    DownstreamTermination,
    /// The client reset the stream.
    DownstreamReset,
    /// The client broke the protocol.
    DownstreamProtocolError,
    /// The application could not be reached.
    UpstreamConnectionFailure,
    /// The application's connection ended.
    UpstreamTermination,
    /// The application reset the stream.
    UpstreamReset,
    /// The application broke the protocol.
    UpstreamProtocolError,
    /// The proxy cut the request.
    LocalReset,
    /// A deadline passed.
    StreamIdleTimeout,
    /// The proxy was short of memory.
    Overload,
    /// An external authorizer refused it, or could not be asked.
    ExternalAuthorization,
    /// No route matches it.
    NoRoute,
    /// Its route has no valid backend.
    NoCluster,
    /// Its backend has no usable endpoint.
    NoHealthyUpstream,
    /// One of its route's timeouts passed.
    UpstreamTimeout,
}

impl ResponseFlag {
    /// Envoy's code.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::DownstreamTermination => "DC",
            Self::DownstreamReset => "DR",
            Self::DownstreamProtocolError => "DPE",
            Self::UpstreamConnectionFailure => "UF",
            Self::UpstreamTermination => "UC",
            Self::UpstreamReset => "UR",
            Self::UpstreamProtocolError => "UPE",
            Self::LocalReset => "LR",
            Self::StreamIdleTimeout => "SI",
            Self::Overload => "OM",
            Self::ExternalAuthorization => "UAEX",
            Self::NoRoute => "NR",
            Self::NoCluster => "NC",
            Self::NoHealthyUpstream => "UH",
            Self::UpstreamTimeout => "UT",
        }
    }
}

codec! {
    struct RequestStats {
        started, status, is_grpc, grpc_status, request_bytes, response_bytes, flag,
    } check |it| it.request_bytes.max(it.response_bytes) < 1 << 62
}

codec! {
    enum ResponseFlag {
        DownstreamTermination, DownstreamReset, DownstreamProtocolError, UpstreamConnectionFailure,
        UpstreamTermination, UpstreamReset, UpstreamProtocolError, LocalReset, StreamIdleTimeout,
        Overload, ExternalAuthorization, NoRoute, NoCluster, NoHealthyUpstream, UpstreamTimeout,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_grpc_has_a_grpc_status_and_it_is_one_that_grpc_defines() {
        for (content_type, status, trailer, expected) in [
            ("application/grpc", 200, Some("0"), Some(0)),
            ("application/grpc+proto", 200, Some("16"), Some(16)),
            ("application/grpc", 200, Some("17"), Some(2)),
            ("application/grpc", 200, Some("ok"), Some(2)),
            ("application/grpc", 200, None, Some(2)),
            ("application/grpc", 503, None, Some(14)),
            ("application/grpc", 0, None, None),
            ("application/grpc-web", 200, Some("0"), None),
            ("text/plain", 404, None, None),
        ] {
            let mut stats = RequestStats::new(Instant::now());
            stats.set_content_type(content_type.as_bytes());
            stats.status = status;
            if let Some(value) = trailer {
                stats.set_grpc_status(value.as_bytes());
            }
            assert_eq!(stats.grpc_outcome(), expected, "{content_type} {trailer:?}");
        }
    }
}
