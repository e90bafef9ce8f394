//! A Service's waypoint, between a Culvert beside the client and one beside the server.

mod culvert;
mod envoy;
mod mesh;
mod start;

use std::net::{Ipv4Addr, SocketAddrV4};

use super::{PATH, Proxy};

/// What the client dials.
pub(super) const SERVICE: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(198, 51, 100, 1), 80);

const ROUTES: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Waypoint {
    pub(crate) proxy: Proxy,
    /// False in the copy that a proof expects to refuse the client.
    pub(crate) admits_client: bool,
}

impl Waypoint {
    fn allowed_principal(self) -> String {
        super::principal(match self.admits_client {
            true => "client",
            false => "nobody",
        })
    }
}

/// The path prefix of each route. The load matches only the last.
fn prefixes() -> impl Iterator<Item = String> {
    let others = (1..ROUTES).map(|number| format!("/api/v{number}"));
    others.chain([PATH.to_owned()])
}
