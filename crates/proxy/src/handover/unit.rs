//! The state of one unit. A change to any type in it is a new version of the format.

use std::net::SocketAddr;
use std::time::Instant;

use culvert_codec::{DecodeError, codec};
use culvert_hbone::SavedTunnel;
use culvert_identity::SpiffeId;
use culvert_proto::Role;
use culvert_proto::h2::StreamId;

use crate::connection::SavedFlow;

/// Its sockets go with it: a tunnel's own, and then those of each flow.
pub(super) enum SavedUnit {
    Pair(Box<SavedFlow>),
    Tunnel {
        tunnel: Box<SavedTunnel>,
        /// `None` if it is outbound.
        client: Option<TunnelClient>,
        /// In the order of the tunnel's streams.
        flows: Vec<(StreamId, SavedFlow)>,
    },
}

codec! {
    enum SavedUnit { Pair(flow), Tunnel { tunnel, client, flows } } check |it| match it {
        Self::Pair(flow) => flow.relay.sides.is_some(),
        Self::Tunnel { tunnel, client, flows } => {
            let fits = |(_, flow): &(_, SavedFlow)| {
                let relay = &flow.relay;
                flow.is_inbound() == client.is_some()
                    && relay.sides.is_none()
                    && (relay.observer.is_none() || relay.inspection.is_none())
                    && client.as_ref().is_none_or(|it| it.source == flow.source && relay.unread.is_empty())
            };
            (tunnel.role() == Role::Server) == client.is_some()
                && tunnel.stream_ids().eq(flows.iter().map(|(id, _)| *id))
                && flows.iter().all(fits)
        }
    }
}

/// Who opened an inbound tunnel, as its handshake showed.
pub(super) struct TunnelClient {
    pub(super) source: SocketAddr,
    pub(super) accepted: SocketAddr,
    pub(super) identity: SpiffeId,
    pub(super) server_name: Option<Box<str>>,
}

codec! { struct TunnelClient { source, accepted, identity, server_name } }

impl SavedUnit {
    pub(super) fn flows(&self) -> Vec<&SavedFlow> {
        match self {
            Self::Pair(flow) => vec![flow],
            Self::Tunnel { flows, .. } => flows.iter().map(|(_, flow)| flow).collect(),
        }
    }

    pub(super) fn sockets(&self) -> usize {
        let has_own = matches!(self, Self::Tunnel { tunnel, .. } if tunnel.has_socket());
        usize::from(has_own) + self.flows().iter().map(|it| it.sockets()).sum::<usize>()
    }
}

/// Reads the state of a unit as a receiver does, and writes it again as a sender does.
pub fn recode_unit(state: &[u8], version: u32) -> Result<Vec<u8>, DecodeError> {
    let now = Instant::now();
    let unit: SavedUnit = culvert_codec::decode_version(state, now, version)?;
    Ok(culvert_codec::encode_version(&unit, now, version).to_vec())
}
