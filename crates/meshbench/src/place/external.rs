//! A network with a gateway or a waypoint between client and server.

use std::net::Ipv4Addr;

use anyhow::Result;
use culvert_netns::{Lan, Link, NameServer, Pod, Shape};

use super::Side;

/// The server's name. Only the network's own name server is asked for it.
pub(crate) const EXTERNAL_HOST: &str = "orders.db.example.com";
/// The server's addresses as the endpoints of a Service. The first is its own.
pub(crate) const ENDPOINTS: [Ipv4Addr; 3] = [
    Ipv4Addr::new(192, 0, 2, 2),
    Ipv4Addr::new(192, 0, 2, 12),
    Ipv4Addr::new(192, 0, 2, 22),
];

/// In seconds.
const TTL: u32 = 300;

/// The client, the server and an egress gateway or a waypoint, on one bridge.
pub(super) struct ExternalNetwork {
    client: Pod,
    server: Pod,
    gateway: Pod,
    pub(super) names: NameServer,
    _lan: Lan,
}

impl ExternalNetwork {
    /// With a `shape`, the server is at the far end of such a link.
    pub(super) fn new(shape: Option<Shape>) -> Result<(Self, Option<Link>)> {
        let lan = Lan::new()?;
        let (server, link) = match shape {
            Some(shape) => lan
                .join_shaped(2, shape)
                .map(|(pod, link)| (pod, Some(link)))?,
            None => (lan.join(2)?, None),
        };
        for address in &ENDPOINTS[1..] {
            server.add_address((*address).into())?;
        }
        let names = NameServer::start(&lan.gateway)?;
        names.set(EXTERNAL_HOST, &[server.ipv4().into()], TTL);
        let network = Self {
            client: lan.join(1)?,
            server,
            gateway: lan.join(3)?,
            names,
            _lan: lan,
        };
        Ok((network, link))
    }

    pub(super) fn pod(&self, side: Side) -> &Pod {
        match side {
            Side::Client => &self.client,
            Side::Server => &self.server,
            Side::Gateway => &self.gateway,
        }
    }
}
