//! An open connection as plain data, for another process to go on with.

use std::net::SocketAddr;

use culvert_codec::codec;
use culvert_http::SavedInspection;
use culvert_mesh::egress::Destination;
use culvert_net::SavedSide;
use culvert_proto::observe::Parser;

use crate::metrics::SavedLog;

pub(crate) struct SavedFlow {
    pub(crate) source: SocketAddr,
    pub(crate) grant: SavedGrant,
    pub(crate) log: SavedLog,
    pub(crate) relay: SavedRelay,
}

codec! {
    struct SavedFlow { source, grant, log, relay } check |it| {
        it.is_inbound() || (it.relay.observer.is_none() && it.relay.inspection.is_none())
    }
}

/// What the other process needs to judge a connection for itself.
#[derive(Clone)]
pub(crate) enum SavedGrant {
    Outbound,
    /// An outbound one that may last only as long as an entry declares its host.
    Egress {
        dialled: SocketAddr,
        destination: Box<Destination>,
        hostname: String,
    },
    /// With the destination as policy sees it.
    Inbound {
        destination: SocketAddr,
    },
}

codec! {
    enum SavedGrant { Outbound, Egress { dialled, destination, hostname }, Inbound { destination } }
}

/// All of a relay but what its tunnel holds. Its sockets go with it: the client's, and then those of
/// the server.
#[derive(Default)]
pub(crate) struct SavedRelay {
    /// What peeking took from the client.
    pub(crate) unread: Vec<u8>,
    /// The client's and the server's, unless one of them is a stream.
    pub(crate) sides: Option<(SavedSide, SavedSide)>,
    pub(crate) observer: Option<Box<Parser>>,
    pub(crate) inspection: Option<Box<SavedInspection>>,
}

codec! { struct SavedRelay { unread, sides, observer, inspection } }

impl SavedFlow {
    pub(crate) fn is_inbound(&self) -> bool {
        matches!(self.grant, SavedGrant::Inbound { .. })
    }

    pub(crate) fn sockets(&self) -> usize {
        let SavedRelay {
            sides, inspection, ..
        } = &self.relay;
        usize::from(sides.is_some()) + inspection.as_ref().map_or(1, |it| it.sockets())
    }
}
