//! Lets a connection be upgraded to WebSocket and to nothing else.
//!
//! The other protocols (h2c, TLS, SPDY) carry further requests, which no filter would see.

use http::header::UPGRADE;
use http::{HeaderValue, StatusCode, Version, request, response};

use crate::headers::has_only;

/// What has become of a request's offer to upgrade.
pub(super) enum Upgrade {
    None,
    WebSocket,
    Removed(HeaderValue),
}

#[derive(Debug, thiserror::Error)]
#[error("it switched to a protocol that was not offered")]
pub(super) struct NotOffered;

/// Withdraws every offer to upgrade but WebSocket's.
pub(super) fn keep_only_websocket(head: &mut request::Parts, can_upgrade: bool) -> Upgrade {
    if !head.headers.contains_key(UPGRADE) {
        return Upgrade::None;
    }
    if can_upgrade
        && head.version == Version::HTTP_11
        && has_only(&head.headers, UPGRADE, "websocket")
    {
        return Upgrade::WebSocket;
    }
    let protocol = head.headers.remove(UPGRADE);
    head.headers.remove("http2-settings");
    protocol.map_or(Upgrade::None, Upgrade::Removed)
}

/// Refuses a 101, unless it accepts an offer of WebSocket.
pub(super) fn check_response(
    head: &response::Parts,
    offers_websocket: bool,
) -> Result<(), NotOffered> {
    let is_fine = head.status != StatusCode::SWITCHING_PROTOCOLS
        || (offers_websocket && has_only(&head.headers, UPGRADE, "websocket"));
    is_fine.then_some(()).ok_or(NotOffered)
}
