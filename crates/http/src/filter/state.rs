//! What the filters remember of one request.

use std::time::SystemTime;

use http::request::Parts;
use http::{HeaderMap, Method, Request, Uri, Version};

use crate::local_reply::ReplyFormat;

/// What a driver knows of a request, besides its parsed head.
pub(crate) enum Received {
    Http1 {
        /// The bytes that the head was parsed from.
        raw_head: Vec<u8>,
        has_body: bool,
    },
    Http2,
}

/// One request in progress, as plain data.
pub(crate) struct RequestState {
    /// Its number on its connection, which ties its `debug` events together.
    pub(super) id: u32,
    /// It is checked again as of this time, so that an unrelated change of policy does not cut a
    /// long request whose token has since expired.
    pub(super) started: SystemTime,
    pub(super) reply_format: ReplyFormat,
    /// Whether the application is offered an upgrade to WebSocket.
    pub(super) offers_websocket: bool,
    original: OriginalHead,
}

/// The head as the client sent it. The filters remove tokens and rewrite the path, so the head that
/// is forwarded could not be checked again.
enum OriginalHead {
    /// The driver's own buffer, which is parsed only if policy changes.
    Http1 { raw_head: Vec<u8>, has_body: bool },
    /// h2 gives out no bytes, and takes the head that it sends. This shares that head's strings.
    Http2 {
        method: Method,
        uri: Uri,
        headers: HeaderMap,
    },
}

impl RequestState {
    pub(crate) fn new(id: u32, head: &Parts, received: Received, now: SystemTime) -> Self {
        Self {
            id,
            started: now,
            reply_format: ReplyFormat::of(head),
            offers_websocket: false,
            original: match received {
                Received::Http1 { raw_head, has_body } => {
                    OriginalHead::Http1 { raw_head, has_body }
                }
                Received::Http2 => OriginalHead::Http2 {
                    method: head.method.clone(),
                    uri: head.uri.clone(),
                    headers: head.headers.clone(),
                },
            },
        }
    }

    /// Whether it can be cut alone. Only closing the connection cuts an HTTP/1 request.
    pub(crate) fn is_multiplexed(&self) -> bool {
        matches!(self.original, OriginalHead::Http2 { .. })
    }

    /// Whether the bytes that follow its head could belong to another protocol.
    pub(super) fn can_upgrade(&self) -> bool {
        matches!(
            self.original,
            OriginalHead::Http1 {
                has_body: false,
                ..
            }
        )
    }

    /// The head as it was before any filter ran.
    pub(super) fn original_head(&self) -> Option<Parts> {
        match &self.original {
            OriginalHead::Http1 { raw_head, .. } => culvert_proto::h1::parse_head(raw_head),
            OriginalHead::Http2 {
                method,
                uri,
                headers,
            } => {
                let (mut head, ()) = Request::new(()).into_parts();
                head.method = method.clone();
                head.uri = uri.clone();
                head.version = Version::HTTP_2;
                head.headers = headers.clone();
                Some(head)
            }
        }
    }
}
