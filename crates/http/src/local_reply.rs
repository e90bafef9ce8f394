//! The answers that the proxy gives in the application's place, shaped as an Istio sidecar's are.

use bytes::Bytes;
use culvert_policy::Verdict;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, WWW_AUTHENTICATE};
use http::request::Parts;
use http::{HeaderValue, Method, Response, StatusCode};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LocalReply {
    pub(crate) status: StatusCode,
    message: &'static str,
}

/// What the form of a local reply depends on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReplyFormat {
    is_grpc: bool,
    is_head: bool,
}

impl ReplyFormat {
    pub(crate) fn of(request: &Parts) -> Self {
        let content_type = request.headers.get(CONTENT_TYPE).map(HeaderValue::as_bytes);
        let subtype = content_type.and_then(|value| value.strip_prefix(b"application/grpc"));
        Self {
            is_grpc: matches!(subtype, Some([] | [b'+' | b';', ..])),
            is_head: request.method == Method::HEAD,
        }
    }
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

    pub(crate) fn response(self, format: ReplyFormat) -> Response<Bytes> {
        let mut response = Response::new(Bytes::new());
        let headers = response.headers_mut();
        if self.status == StatusCode::UNAUTHORIZED {
            let challenge = HeaderValue::from_static(r#"Bearer error="invalid_token""#);
            headers.insert(WWW_AUTHENTICATE, challenge);
        }
        if format.is_grpc {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
            headers.insert("grpc-status", self.grpc_status().into());
            if let Ok(message) = HeaderValue::from_str(self.message) {
                headers.insert("grpc-message", message);
            }
            return response;
        }
        headers.insert(CONTENT_LENGTH, self.message.len().into());
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        *response.status_mut() = self.status;
        if !format.is_head {
            *response.body_mut() = Bytes::from_static(self.message.as_bytes());
        }
        response
    }

    /// gRPC's own mapping from HTTP statuses.
    fn grpc_status(self) -> u16 {
        match self.status {
            StatusCode::FORBIDDEN => 7,
            StatusCode::BAD_REQUEST | StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE => 13,
            StatusCode::UNAUTHORIZED => 16,
            _ => 14,
        }
    }
}
