//! What a gRPC call's failure means for retries and for outlier detection, as in Envoy.
//!
//! Only a status in the response's head counts, since one in the trailers comes too late for either.

use culvert_proto::head::Head;

/// The response's HTTP status, or the one that stands for its `grpc-status` if that is a server's error.
pub(super) fn http_status(response: &Head) -> u16 {
    match response.get("grpc-status") {
        Some(b"2" | b"13" | b"15") => 500,
        Some(b"12") => 501,
        Some(b"14") => 503,
        Some(b"4") => 504,
        _ => response.status,
    }
}

/// Whether it is `CANCELLED` or `UNAVAILABLE`, which Istio retries under any rule that has `retry`.
pub(super) fn is_retriable(response: &Head) -> bool {
    matches!(response.get("grpc-status"), Some(b"1" | b"14"))
}
