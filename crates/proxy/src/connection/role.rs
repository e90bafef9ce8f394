//! What differs between inbound, outbound, the gateway and the waypoint. [`serve`](super::serve()) calls these
//! methods in the order in which they are written here.

use std::future::pending;
use std::rc::Rc;

use culvert_mesh::Route;
use futures_util::FutureExt;
use http::HeaderMap;

use super::downstream::{Downstream, PeerInfo};
use super::error::Error;
use super::relay::Mode;
use super::saved::SavedGrant;
use super::upstream::Upstream;
use crate::metrics::{ConnectionLog, Reporter};
use crate::workload::{ConnectionGuard, WorkloadState};

/// The most routes that a target offers for one connection.
pub(crate) const ATTEMPTS: usize = 3;

/// What the proxy does with the connections of one kind of listener.
pub(crate) trait Role: 'static {
    /// Which end of the connection this proxy reports as.
    const REPORTER: Reporter;

    type Target: Target;

    /// Finds out what the connection is for, and the first route to try. It may wait for the
    /// control plane, look names up, and peek at the client's first bytes.
    async fn route(
        self,
        workload: &Rc<WorkloadState>,
        downstream: &mut Downstream,
    ) -> Result<(Self::Target, Route), Error>;
}

/// What one connection is for. It may hold a view of the mesh, so it ends before the relay starts.
pub(crate) trait Target {
    type Grant: Grant;

    /// Asks policy whether `peer` may use `route`, and how its bytes must be relayed.
    fn authorize(
        &mut self,
        workload: &Rc<WorkloadState>,
        peer: &PeerInfo,
        route: &Route,
    ) -> Result<Mode, Error>;

    /// Opens the upstream of a route that has been authorized.
    async fn dial(
        &self,
        workload: &Rc<WorkloadState>,
        peer: &PeerInfo,
        route: &Route,
    ) -> Result<Upstream, Error>;

    /// The route to try after `failed` was denied or could not be dialled.
    async fn next_route(
        &mut self,
        _workload: &WorkloadState,
        _peer: &PeerInfo,
        _failed: &Route,
    ) -> Option<Route> {
        None
    }

    /// The headers of the 200 that answers a CONNECT request.
    fn response_headers(&self, _workload: &WorkloadState) -> HeaderMap {
        HeaderMap::new()
    }

    /// Gives the connection's log and its grant, once the attempts have ended either way. `route`
    /// is the one that led to `upstream`, or the one whose failure is reported.
    fn finish(
        self,
        workload: &Rc<WorkloadState>,
        peer: &PeerInfo,
        route: &Route,
        upstream: Option<&Upstream>,
    ) -> (ConnectionGuard, Self::Grant);

    /// What another process needs to judge an open connection. `None` if it cannot be handed over.
    fn save(_grant: &Self::Grant, _log: &ConnectionLog) -> Option<SavedGrant> {
        None
    }
}

/// What lets an open connection stay open. An idle connection holds it, so it should be small.
pub(crate) trait Grant: 'static {
    /// Waits until the configuration no longer allows the connection. It must notice every change
    /// since the one that the connection was authorized under.
    async fn revoked(&mut self, workload: &WorkloadState, peer: &PeerInfo) -> Error;
}

/// `None` is never revoked.
impl<G: Grant> Grant for Option<G> {
    fn revoked(
        &mut self,
        workload: &WorkloadState,
        peer: &PeerInfo,
    ) -> impl Future<Output = Error> {
        // An `async` block would hold the arguments twice, in every idle connection.
        match self {
            Some(grant) => grant.revoked(workload, peer).left_future(),
            None => pending().right_future(),
        }
    }
}
