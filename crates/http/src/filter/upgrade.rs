//! Lets a connection be upgraded to WebSocket and to nothing else.
//!
//! The other protocols (h2c, TLS, SPDY) carry further requests, which no filter would see.

use culvert_proto::head::Head;
use http::Version;

const UPGRADE: &str = "upgrade";

/// What has become of a request's offer to upgrade.
pub(super) enum Upgrade {
    None,
    WebSocket,
    Removed(Vec<u8>),
}

#[derive(Debug, thiserror::Error)]
#[error("it switched to a protocol that was not offered")]
pub(super) struct NotOffered;

/// Withdraws every offer to upgrade but WebSocket's.
pub(super) fn keep_only_websocket(head: &mut Head, has_body: bool) -> Upgrade {
    let Some(protocol) = head.get(UPGRADE) else {
        return Upgrade::None;
    };
    if !has_body && head.version == Version::HTTP_11 && head.has_only(UPGRADE, "websocket") {
        return Upgrade::WebSocket;
    }
    let protocol = protocol.to_vec();
    head.remove(UPGRADE);
    head.remove("http2-settings");
    Upgrade::Removed(protocol)
}

/// Refuses a 101, unless it accepts an offer of WebSocket.
pub(super) fn check_response(head: &Head, offers_websocket: bool) -> Result<(), NotOffered> {
    let is_fine = head.status != 101 || (offers_websocket && head.has_only(UPGRADE, "websocket"));
    is_fine.then_some(()).ok_or(NotOffered)
}
