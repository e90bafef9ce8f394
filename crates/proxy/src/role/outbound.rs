//! A connection that the local workload makes: find its route, and open a tunnel or a socket.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;
use std::vec;

use culvert_mesh::egress::{Destination, MatchError};
use culvert_mesh::{
    HboneTarget, OUTBOUND_PORT, Route, RouteError, Service, Snapshot, View, Workload,
};
use culvert_net::OrigDstAddr;
use http::HeaderValue;
use tokio::time::timeout;
use tracing::debug;

use super::connect::open_stream;
use super::failover::Failover;
use super::{egress, socks5};
use crate::accounts::Resource;
use crate::connection::{
    ATTEMPTS, Downstream, EgressError, Error, Grant, Mode, PeerInfo, Role, SavedGrant, Target,
    Upstream,
};
use crate::forward::Forward;
use crate::metrics::{ConnectionLog, Reporter};
use crate::sockets::Dial;
use crate::workload::{ConnectionGuard, NonMeshCache, WorkloadState};

/// By how a connection says where it is going.
pub(crate) enum Outbound {
    Captured,
    Socks5,
    /// It has come to the listener of this forward.
    Forward(Arc<Forward>),
}

/// A service, a workload or an external host.
pub(crate) struct OutboundTarget {
    view: View,
    /// The address that the workload connected to.
    dialled: SocketAddr,
    started: Instant,
    /// Whether the destination [may be new](may_be_new), and did not arrive in time.
    is_unlisted: bool,
    /// The endpoints of a service that have failed.
    tried: Vec<Arc<Workload>>,
    /// The routes to an external host that have not been tried.
    untried: vec::IntoIter<Route>,
    /// For a forward that has a name or several hosts.
    failover: Option<Box<Failover>>,
    grant: Option<Box<EgressGrant>>,
}

/// Lets a connection out in registry-only mode, for as long as an entry declares its host.
pub(crate) struct EgressGrant {
    dialled: SocketAddr,
    destination: Destination,
    hostname: String,
}

impl Role for Outbound {
    const REPORTER: Reporter = Reporter::Source;

    type Target = OutboundTarget;

    async fn route(
        self,
        workload: &Rc<WorkloadState>,
        downstream: &mut Downstream,
    ) -> Result<(OutboundTarget, Route), Error> {
        if let Self::Socks5 = self {
            // Boxed, so that the rare case does not enlarge every connection's set-up.
            downstream.destination = Box::pin(socks5::negotiate(workload, downstream)).await?;
        }
        let (started, dialled) = (Instant::now(), downstream.destination.0);
        let mut failover = None;
        let (view, mut route, is_unlisted) = match self {
            Self::Forward(forward) => {
                let route = match forward.only_route() {
                    Some(route) => route,
                    None => {
                        let (rest, first) = Box::pin(Failover::start(workload, forward)).await?;
                        failover = Some(rest);
                        first
                    }
                };
                (workload.local.receivers.view(), route, false)
            }
            Self::Captured | Self::Socks5 => mesh_route(workload, downstream).await?,
        };

        let (mut untried, mut grant) = (Vec::new().into_iter(), None);
        // The workload's own entries come before another namespace's range, wherever that leads.
        let is_foreign_range = |it: &Service| !it.cidr_vips.is_empty() && !view.owns(it);
        let may_be_external =
            route.tunnel.is_none() || route.service.as_deref().is_some_and(is_foreign_range);
        if may_be_external && !view.knows(dialled) {
            let found = external_routes(workload, &view, downstream).await;
            let (routes, granted) = found.map_err(|error| error.at(dialled))?;
            (untried, grant) = (routes.into_iter(), granted);
            route = untried.next().unwrap_or(route);
        }
        let target = OutboundTarget {
            view,
            dialled,
            started,
            is_unlisted,
            tried: Vec::new(),
            untried,
            failover,
            grant,
        };
        Ok((target, route))
    }
}

impl Target for OutboundTarget {
    type Grant = Option<Box<EgressGrant>>;

    /// Policy is enforced by the destination's proxy.
    fn authorize(&mut self, _: &Rc<WorkloadState>, _: &PeerInfo, _: &Route) -> Result<Mode, Error> {
        Ok(Mode::Tcp(None))
    }

    async fn dial(
        &self,
        workload: &Rc<WorkloadState>,
        peer: &PeerInfo,
        route: &Route,
    ) -> Result<Upstream, Error> {
        if let Some(tunnel) = &route.tunnel {
            let opened = open_stream(workload, &self.view, peer.source, route, tunnel).await;
            if self.failover.is_some() {
                Failover::record(workload, route, opened.as_ref().err());
            }
            return opened;
        }
        let permit = peer.permit.account.acquire(Resource::Connection, 1)?;
        let socket = workload.dial(route.next_hop, Dial::Remote).await;
        Ok(Upstream::Socket(
            socket.map_err(Error::DialOutbound)?,
            Some(permit),
        ))
    }

    async fn next_route(
        &mut self,
        workload: &WorkloadState,
        peer: &PeerInfo,
        failed: &Route,
    ) -> Option<Route> {
        let next = match failed.endpoint() {
            Some(endpoint) if self.tried.len() + 1 < ATTEMPTS => {
                self.tried.push(endpoint.clone());
                let (source, dialled) = (peer.source.ip(), self.dialled);
                let next =
                    culvert_control::route((&self.view, workload), source, dialled, &self.tried)
                        .await;
                next.ok().filter(|next| next.next_hop != failed.next_hop)
            }
            _ => match &mut self.failover {
                Some(failover) => Box::pin(failover.retry(workload)).await,
                None => self.untried.next(),
            },
        };
        next.inspect(|_| workload.proxy.telemetry.retried())
    }

    fn finish(
        self,
        workload: &Rc<WorkloadState>,
        peer: &PeerInfo,
        route: &Route,
        upstream: Option<&Upstream>,
    ) -> (ConnectionGuard, Self::Grant) {
        if self.is_unlisted {
            (workload.non_mesh).record(self.dialled.ip(), upstream.is_some(), Instant::now());
        }
        let dialled = self.failover.map_or(self.dialled, |_| route.next_hop);
        let answer = match upstream {
            Some(Upstream::Stream(_, server)) => (
                server.baggage.as_ref().map(HeaderValue::as_bytes),
                server.identity.as_ref(),
            ),
            _ => (None, None),
        };
        let log = workload.proxy.telemetry.outbound(
            &self.view,
            peer.source,
            OrigDstAddr(dialled),
            route,
            answer,
            self.started,
        );
        (workload.register(log), self.grant)
    }

    fn save(grant: &Self::Grant, _: &ConnectionLog) -> Option<SavedGrant> {
        Some(
            grant
                .as_ref()
                .map_or(SavedGrant::Outbound, |grant| SavedGrant::Egress {
                    dialled: grant.dialled,
                    destination: grant.destination.clone().into(),
                    hostname: grant.hostname.clone(),
                }),
        )
    }
}

impl OutboundTarget {
    /// Judges a connection that another process has relayed so far, as after a change of policy.
    pub(crate) fn adopt(view: &View, saved: SavedGrant) -> Result<Option<Box<EgressGrant>>, Error> {
        let SavedGrant::Egress {
            dialled,
            destination,
            hostname,
        } = saved
        else {
            return Ok(None);
        };
        let grant = EgressGrant {
            dialled,
            destination: *destination,
            hostname,
        };
        match view.egress().settings().registry_only {
            true if grant.is_withdrawn(view) => Err(grant.revocation()),
            registry_only => Ok(registry_only.then(|| grant.into())),
        }
    }
}

impl EgressGrant {
    fn is_withdrawn(&self, snapshot: &Snapshot) -> bool {
        match (snapshot.egress().table()).find(&self.destination, &mut rand::rng()) {
            Ok(found) => !found.is_for(&self.hostname),
            // A rival entry does not undo a connection that has reached its host.
            Err(error) => !matches!(error, MatchError::Ambiguous(_)),
        }
    }

    fn revocation(&self) -> Error {
        let cause = EgressError::unmatched(MatchError::Undeclared, self.dialled, &self.destination);
        Error::Revoked(cause.to_string())
    }
}

impl Grant for Box<EgressGrant> {
    fn revoked(&mut self, workload: &WorkloadState, _: &PeerInfo) -> impl Future<Output = Error> {
        // Boxed, so that the rare case does not enlarge every connection's task.
        Box::pin(async move {
            let mut snapshots = workload.local.receivers.snapshot.clone();
            let withdrawn = snapshots.wait_for(|snapshot| self.is_withdrawn(snapshot));
            if withdrawn.await.is_err() {
                std::future::pending::<()>().await;
            }
            self.revocation()
        })
    }
}

/// Routes a captured connection by what the mesh knows. Also tells whether its destination
/// [may be new](may_be_new).
async fn mesh_route(
    workload: &WorkloadState,
    downstream: &Downstream,
) -> Result<(View, Route, bool), Error> {
    let (local, source, dialled) = (
        &workload.local,
        downstream.peer.source,
        downstream.destination.0,
    );
    // A connection that was made to this listener, and not redirected to it, would loop.
    if dialled.port() == OUTBOUND_PORT && downstream.local_addr() == Some(dialled) {
        return Err(RouteError::OwnPort(dialled).into());
    }
    let (mut view, ip) = (local.outbound_view().await?, dialled.ip());
    let may_be_new = may_be_new(workload, &view, ip);
    if may_be_new && !workload.non_mesh.contains(ip, Instant::now()) {
        debug!(target: "proxy", "waiting for the control plane to list the destination");
        let mut registry = local.receivers.registry.clone();
        let delivered = registry.wait_for(|registry| registry.lists(ip));
        drop(Box::pin(timeout(NonMeshCache::WAIT, delivered)).await);
        view = local.outbound_view().await?;
    }
    let route = culvert_control::route((&view, workload), source.ip(), dialled, &[]).await?;
    let is_unlisted = may_be_new && !view.registry().lists(ip);
    Ok((view, route, is_unlisted))
}

/// Whether `ip` may be that of a pod which the control plane has yet to send.
fn may_be_new(workload: &WorkloadState, view: &View, ip: IpAddr) -> bool {
    workload.proxy.follows_xds && !view.registry().lists(ip) && view.registry().is_near_mesh(ip)
}

/// The routes to try for a connection to an address that the mesh does not know. With none, it goes
/// where it was going.
async fn external_routes(
    workload: &WorkloadState,
    view: &View,
    downstream: &mut Downstream,
) -> Result<(Vec<Route>, Option<Box<EgressGrant>>), EgressError> {
    let dialled = downstream.destination.0;
    let (table, port) = (view.egress().table(), dialled.port());
    let caller = view.local().identity.clone();
    let mut destination = Destination::new(Some(caller), Some(dialled.ip()), port);
    egress::reverse_lookup(workload, table, &mut destination).await;
    let mut peek_error = None;
    if let Some(source) = table.host_source(&destination) {
        let name = downstream.peek_host(source).await;
        destination.name = name.map_err(|error| peek_error = Some(error)).ok();
    }
    let registry_only = view.egress().settings().registry_only;
    let external = match (table.find(&destination, &mut rand::rng()), peek_error) {
        (Ok(external), _) => external,
        (Err(MatchError::Undeclared), _) if !registry_only || view.has_range_for(dialled) => {
            return Ok((Vec::new(), None));
        }
        (Err(MatchError::Undeclared), Some(error)) => return Err(error.into()),
        (Err(error), _) => return Err(EgressError::unmatched(error, dialled, &destination)),
    };

    let (next_hops, tunnel) = match &external.gateway {
        None => {
            let addresses = egress::addresses(workload, view, &external, &destination).await?;
            (addresses, None)
        }
        Some(gateway) => {
            let port = gateway.tunnel.as_ref().map_or(port, |(port, _)| *port);
            let ips = egress::resolve(workload, &gateway.host).await?;
            let next_hops = ips.into_iter().map(|ip| SocketAddr::new(ip, port));
            let tunnel = gateway.tunnel.as_ref().map(|(_, identity)| HboneTarget {
                authority: dialled,
                identities: Arc::new([identity.clone()]),
            });
            (next_hops.take(ATTEMPTS).collect(), tunnel)
        }
    };
    let route = |next_hop| Route {
        tunnel: tunnel.clone(),
        external: Some(external.host.clone()),
        ..Route::plain(next_hop)
    };
    let grant = registry_only.then(|| {
        Box::new(EgressGrant {
            dialled,
            destination,
            hostname: external.host.service.hostname.clone(),
        })
    });
    Ok((next_hops.into_iter().map(route).collect(), grant))
}
