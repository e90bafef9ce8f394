//! The outcome of a call, as its trailers carry it.

use std::fmt;

use http::{HeaderMap, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, utf8_percent_encode};

const NAMES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

/// A status code and its explanation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    pub(crate) code: u32,
    pub(crate) message: String,
}

impl Status {
    pub(crate) const OK: u32 = 0;
    pub(crate) const UNKNOWN: u32 = 2;
    pub(crate) const NOT_FOUND: u32 = 5;
    pub(crate) const RESOURCE_EXHAUSTED: u32 = 8;
    pub(crate) const UNIMPLEMENTED: u32 = 12;
    pub(crate) const INTERNAL: u32 = 13;

    pub(crate) fn new(code: u32, message: impl Into<String>) -> Self {
        Self {
            code,
            message: message.into(),
        }
    }

    /// Reads the status from trailers, or from the headers of a reply that has nothing else.
    pub(crate) fn from_headers(headers: &HeaderMap) -> Option<Self> {
        let code = headers
            .get("grpc-status")?
            .to_str()
            .ok()
            .and_then(|code| code.parse().ok());
        let message = headers
            .get("grpc-message")
            .map(|text| percent_decode(text.as_bytes()).decode_utf8_lossy());
        Some(Self::new(
            code.unwrap_or(Self::UNKNOWN),
            message.unwrap_or_default(),
        ))
    }

    pub(crate) fn to_headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::with_capacity(2);
        headers.insert("grpc-status", self.code.into());
        if !self.message.is_empty()
            && let Ok(message) =
                HeaderValue::try_from(utf8_percent_encode(&self.message, ESCAPED).to_string())
        {
            headers.insert("grpc-message", message);
        }
        headers
    }

    /// The code's name in the gRPC specification, such as `UNAVAILABLE`.
    pub(crate) fn code_name(&self) -> &'static str {
        NAMES.get(self.code as usize).unwrap_or(&"UNKNOWN")
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "gRPC status {}", self.code_name())?;
        if !self.message.is_empty() {
            write!(f, ": {}", self.message)?;
        }
        Ok(())
    }
}

impl std::error::Error for Status {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_message_survives_the_trailers() {
        let status = Status::new(Status::NOT_FOUND, "100% Φ\n");
        assert_eq!(status.to_headers()["grpc-message"], "100%25 %CE%A6%0A");
        assert_eq!(Status::from_headers(&status.to_headers()), Some(status));
    }
}
