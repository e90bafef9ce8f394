//! The answers that the proxy gives in the application's place, shaped as an Istio sidecar's are.

use bytes::Bytes;
use culvert_policy::Verdict;
use culvert_proto::head::Head;
use culvert_proto::stats::ResponseFlag;
use http::StatusCode;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct LocalReply {
    pub(crate) status: StatusCode,
    message: &'static str,
}

impl From<&Verdict<'_>> for LocalReply {
    fn from(verdict: &Verdict<'_>) -> Self {
        Self {
            status: verdict.decision().status(),
            message: verdict.client_message(),
        }
    }
}

impl LocalReply {
    pub(crate) const BAD_REQUEST: Self = Self {
        status: StatusCode::BAD_REQUEST,
        message: "Bad Request",
    };

    pub(crate) const HEAD_TOO_LARGE: Self = Self {
        status: StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
        message: "",
    };

    pub(crate) const BAD_GATEWAY: Self = Self {
        status: StatusCode::BAD_GATEWAY,
        message: "upstream protocol error",
    };

    pub(crate) const UNAVAILABLE: Self = Self {
        status: StatusCode::SERVICE_UNAVAILABLE,
        message: "upstream connect error or disconnect/reset before headers",
    };

    /// Writes the head of this answer to `request` into `head`, and returns its body.
    pub(crate) fn write(self, request: &Head, head: &mut Head) -> Bytes {
        let content_type = request.get("content-type");
        let subtype = content_type.and_then(|value| value.strip_prefix(b"application/grpc"));
        let is_grpc = matches!(subtype, Some([] | [b'+' | b';', ..]));

        head.clear();
        head.status = if is_grpc { 200 } else { self.status.as_u16() };
        let mut add = |name: &str, value: &str| _ = head.append(name.as_bytes(), value.as_bytes());
        if self.status == StatusCode::UNAUTHORIZED {
            add("www-authenticate", r#"Bearer error="invalid_token""#);
        }
        if is_grpc {
            add("content-type", "application/grpc");
            add("grpc-status", &self.grpc_status().to_string());
            add("grpc-message", self.message);
            return Bytes::new();
        }
        add("content-length", &self.message.len().to_string());
        add("content-type", "text/plain");
        match request.method() {
            b"HEAD" => Bytes::new(),
            _ => Bytes::from_static(self.message.as_bytes()),
        }
    }

    /// What it is put down to, unless the cause is known better.
    pub(crate) fn flag(&self) -> Option<ResponseFlag> {
        match self.status {
            StatusCode::BAD_REQUEST | StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE => {
                Some(ResponseFlag::DownstreamProtocolError)
            }
            StatusCode::BAD_GATEWAY => Some(ResponseFlag::UpstreamProtocolError),
            StatusCode::SERVICE_UNAVAILABLE => Some(ResponseFlag::UpstreamTermination),
            _ => None,
        }
    }

    /// gRPC's own mapping from HTTP statuses.
    fn grpc_status(&self) -> u16 {
        match self.status {
            StatusCode::FORBIDDEN => 7,
            StatusCode::BAD_REQUEST | StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE => 13,
            StatusCode::UNAUTHORIZED => 16,
            _ => 14,
        }
    }
}
