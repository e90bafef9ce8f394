//! The answers that the proxy gives in the application's place, shaped as an Istio sidecar's are.

use bytes::Bytes;
use culvert_codec::codec;
use culvert_policy::{CustomRefusal, Engine, Reason, Verdict};
use culvert_proto::head::Head;
use culvert_proto::stats::ResponseFlag;
use http::{HeaderName, HeaderValue, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

/// What a `grpc-message` must escape, besides bytes that are not ASCII.
const GRPC_ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
/// How much of a body becomes a `grpc-message`. gRPC clients take 8 KiB of metadata.
const GRPC_MESSAGE_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct LocalReply {
    pub(crate) status: StatusCode,
    body: Bytes,
    /// Present if the reply is on behalf of an external authorizer.
    providers_headers: Option<Vec<(HeaderName, HeaderValue)>>,
}

impl LocalReply {
    pub(crate) const BAD_REQUEST: Self = Self::new(StatusCode::BAD_REQUEST, "Bad Request");

    pub(crate) const HEAD_TOO_LARGE: Self =
        Self::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, "");

    pub(crate) const BAD_GATEWAY: Self =
        Self::new(StatusCode::BAD_GATEWAY, "upstream protocol error");

    pub(crate) const UNAVAILABLE: Self = Self::new(
        StatusCode::SERVICE_UNAVAILABLE,
        "upstream connect error or disconnect/reset before headers",
    );

    pub(crate) const NOT_FOUND: Self = Self::new(StatusCode::NOT_FOUND, "no route matches");
    pub(crate) const NO_BACKEND: Self = Self::new(
        StatusCode::INTERNAL_SERVER_ERROR,
        "the route has no valid backend",
    );
    pub(crate) const NO_ENDPOINT: Self =
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "no healthy upstream");
    pub(crate) const TIMEOUT: Self =
        Self::new(StatusCode::GATEWAY_TIMEOUT, "upstream request timeout");

    const fn new(status: StatusCode, body: &'static str) -> Self {
        Self {
            status,
            body: Bytes::from_static(body.as_bytes()),
            providers_headers: None,
        }
    }

    /// The answer to a request that `engine` has refused.
    pub(crate) fn refusal(verdict: &Verdict<'_>, engine: &Engine) -> Self {
        match (verdict.reason, engine.provider()) {
            (Reason::Custom(_, CustomRefusal::Denied(denial)), _) => Self {
                status: denial.status,
                body: denial.body.clone(),
                providers_headers: Some(denial.headers.clone()),
            },
            (Reason::Custom(_, CustomRefusal::Failed(_)), Some(provider)) => Self {
                status: provider.status_on_error,
                body: Bytes::new(),
                providers_headers: Some(Vec::new()),
            },
            _ => Self::new(verdict.decision().status(), verdict.client_message()),
        }
    }

    /// Writes the head of this answer to `request` into `head`, and returns its body.
    pub(crate) fn write(self, request: &Head, head: &mut Head) -> Bytes {
        let content_type = request.get("content-type");
        let subtype = content_type.and_then(|value| value.strip_prefix(b"application/grpc"));
        let is_grpc = matches!(subtype, Some([] | [b'+' | b';', ..]));

        head.clear();
        head.status = if is_grpc { 200 } else { self.status.as_u16() };
        for (name, value) in self.providers_headers.iter().flatten() {
            _ = head.append(name.as_ref(), value.as_bytes());
        }
        let has_type = head.contains("content-type");
        let mut set = |name: &str, value: &str| _ = head.set(name.as_bytes(), value.as_bytes());
        if self.status == StatusCode::UNAUTHORIZED && self.providers_headers.is_none() {
            set("www-authenticate", r#"Bearer error="invalid_token""#);
        }
        if is_grpc {
            let message = self.body[..self.body.len().min(GRPC_MESSAGE_BYTES)].trim_ascii();
            set("content-type", "application/grpc");
            set("grpc-status", &self.grpc_status().to_string());
            set(
                "grpc-message",
                &percent_encode(message, GRPC_ESCAPED).to_string(),
            );
            return Bytes::new();
        }
        if matches!(
            self.status,
            StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED
        ) {
            return Bytes::new();
        }
        set("content-length", &self.body.len().to_string());
        if !has_type {
            set("content-type", "text/plain");
        }
        match request.method() {
            b"HEAD" => Bytes::new(),
            _ => self.body,
        }
    }

    /// What it is put down to, unless the cause is known better.
    pub(crate) fn flag(&self) -> Option<ResponseFlag> {
        match self.status {
            _ if self.providers_headers.is_some() => Some(ResponseFlag::ExternalAuthorization),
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
        match self.status.as_u16() {
            // As GRPCRoute requires.
            _ if *self == Self::NO_BACKEND => 14,
            403 => 7,
            404 => 12,
            400 | 431 => 13,
            429 | 502..=504 => 14,
            401 => 16,
            _ => 2,
        }
    }
}

codec! { struct LocalReply { status, body, providers_headers } }
