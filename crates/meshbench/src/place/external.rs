//! A network whose server is outside the mesh, and has a name.

use anyhow::Result;
use culvert_netns::{Lan, Link, NameServer, Pod, Shape};

use super::Side;

/// The server's name. Only the network's own name server is asked for it.
pub(crate) const EXTERNAL_HOST: &str = "orders.db.example.com";
/// In seconds.
const TTL: u32 = 300;

/// The client, the server and an egress gateway, on one bridge.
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
