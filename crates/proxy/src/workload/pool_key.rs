//! Which connections may share an outbound tunnel.

use std::net::SocketAddr;
use std::sync::Arc;

use culvert_identity::SpiffeId;
use culvert_mesh::{HboneTarget, Registry, Route};

/// What two connections of one workload must have in common to share a tunnel. Our own identity is
/// not part of it, because a change of certificate retires every tunnel.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct PoolKey {
    pub(crate) next_hop: SocketAddr,
    pub(crate) identities: Arc<[SpiffeId]>,
    /// The workload there. One that inherits an address must not inherit its dead tunnels.
    uid: Option<Arc<str>>,
}

impl PoolKey {
    pub(crate) fn new(route: &Route, tunnel: &HboneTarget) -> Self {
        Self {
            next_hop: route.next_hop,
            identities: tunnel.identities.clone(),
            uid: route.workload.as_ref().map(|it| it.uid.clone()),
        }
    }

    /// Whether the workload has been removed, or has moved to another address.
    pub(crate) fn has_left(&self, registry: &Registry) -> bool {
        self.uid.as_ref().is_some_and(|uid| {
            registry.workload(uid).is_none_or(|workload| {
                workload.hostname.is_none() && !workload.addresses.contains(&self.next_hop.ip())
            })
        })
    }
}
