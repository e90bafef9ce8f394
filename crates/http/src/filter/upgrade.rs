//! Lets a connection be upgraded to WebSocket, and to what else the operator has listed.
//!
//! The other protocols (h2c, TLS, SPDY) carry further requests, which no filter would see.

use culvert_policy::Engine;
use culvert_proto::head::Head;
use http::Version;

const UPGRADE: &str = "upgrade";

/// What has become of a request's offer to upgrade.
pub(super) enum Upgrade {
    None,
    Offered,
    Removed(Vec<u8>),
}

#[derive(Debug, thiserror::Error)]
#[error("it switched to a protocol that was not offered")]
pub(super) struct NotOffered;

/// Withdraws every offer to upgrade but one to a single protocol that is allowed.
pub(super) fn keep_if_allowed(head: &mut Head, has_body: bool, engine: &Engine) -> Upgrade {
    let Some(protocol) = head.get(UPGRADE) else {
        return Upgrade::None;
    };
    let can_upgrade = (!has_body && head.version == Version::HTTP_11) || head.protocol().is_some();
    let listed = engine.upgrades().iter().map(String::as_str);
    if can_upgrade && (["websocket"].into_iter().chain(listed)).any(|it| head.has_only(UPGRADE, it))
    {
        return Upgrade::Offered;
    }
    let protocol = protocol.to_vec();
    head.remove(UPGRADE);
    head.remove("http2-settings");
    Upgrade::Removed(protocol)
}

/// Makes HTTP/2's request for a WebSocket (RFC 8441) look like HTTP/1's, as Envoy does, so that one
/// rule covers both. Any other CONNECT is left as it is, to be refused.
pub(super) fn from_extended_connect(head: &mut Head) {
    if (head.protocol()).is_some_and(|protocol| protocol.eq_ignore_ascii_case(b"websocket")) {
        let _ = head.set_method(b"GET");
        let _ = head.append(UPGRADE.as_bytes(), b"websocket");
        let _ = head.append(b"connection", b"upgrade");
    }
}

/// Undoes that, once the request has been judged.
pub(super) fn to_extended_connect(head: &mut Head) {
    if head.protocol().is_some() {
        let _ = head.set_method(b"CONNECT");
        head.remove(UPGRADE);
        head.remove("connection");
    }
}

/// Refuses a 101, unless it accepts the protocol that the request `offer` names.
pub(super) fn check_response(head: &Head, offer: Option<&Head>) -> Result<(), NotOffered> {
    let offered = || str::from_utf8(offer?.get(UPGRADE)?).ok();
    let is_fine = head.status != 101 || offered().is_some_and(|it| head.has_only(UPGRADE, it));
    is_fine.then_some(()).ok_or(NotOffered)
}
