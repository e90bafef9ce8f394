//! Finds out what a waypoint's caller speaks.

use std::time::Duration;

use culvert_mesh::AppProtocol;
use culvert_proto::sniff::{self, Protocol};
use http::Version;
use tokio::time::sleep;

use crate::connection::Downstream;

/// How long a caller may be silent before it is taken to wait for its server to speak first.
const SILENCE: Duration = Duration::from_secs(1);

/// What a connection carries.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Carried {
    Http(Version),
    /// Its port is declared to be something else.
    Declared,
    /// Its first bytes are something else, or have not come.
    Opaque,
}

/// Goes by what the port is `declared` to be, and by the first bytes only where that leaves a choice.
///
/// With `must_know`, the port has routes or HTTP rules, which a caller must not escape by waiting.
pub(super) async fn detect(
    downstream: &mut Downstream,
    declared: Option<AppProtocol>,
    must_know: bool,
) -> Carried {
    if declared == Some(AppProtocol::Tcp) {
        return Carried::Declared;
    }
    let may_guess = declared.is_none() && !must_know;
    let read = async {
        let mut bytes = Vec::new();
        while downstream.peek(&mut bytes).await {
            if let Some(protocol) = sniff::detect(&bytes) {
                return Some(protocol);
            }
        }
        None
    };
    let protocol = tokio::select! {
        protocol = read => protocol,
        () = sleep(SILENCE), if may_guess => None,
    };
    match protocol {
        Some(Protocol::Http2) => Carried::Http(Version::HTTP_2),
        Some(Protocol::Http1) => Carried::Http(Version::HTTP_11),
        Some(_) if declared.is_none() => Carried::Opaque,
        None if may_guess => Carried::Opaque,
        // It gets 400, if it has sent anything.
        _ => Carried::Http(Version::HTTP_11),
    }
}
