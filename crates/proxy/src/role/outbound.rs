//! A connection that the local workload makes: find its route, and open a tunnel or a socket.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;
use std::vec;

use culvert_hbone::{ClientTunnel, Request, StreamError, TunnelError};
use culvert_identity::Usage;
use culvert_mesh::egress::{Destination, MatchError};
use culvert_mesh::{
    HboneTarget, OUTBOUND_PORT, Route, RouteError, Service, Snapshot, View, Workload, forwarded,
};
use culvert_net::{ClientAddr, OrigDstAddr};
use futures_util::FutureExt;
use http::header::FORWARDED;
use http::{HeaderMap, HeaderValue};
use tokio::time::timeout;
use tracing::{Instrument, debug, debug_span};

use super::egress;
use crate::accounts::Resource;
use crate::connection::{
    ATTEMPTS, BAGGAGE, Downstream, EgressError, Error, Grant, Mode, PeerInfo, Role, SavedGrant,
    Target, Upstream,
};
use crate::handshake::{self, TunnelFailure};
use crate::metrics::{ConnectionLog, Reporter};
use crate::sockets::Dial;
use crate::workload::{ConnectionGuard, NonMeshCache, PoolKey, WorkloadState};

pub(crate) struct Outbound {
    /// The route of an explicit forward. Without one, the connection was captured.
    pub(crate) forward: Option<Route>,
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
        let (started, dialled) = (Instant::now(), downstream.destination.0);
        let (view, mut route, is_unlisted) = match self.forward {
            Some(route) => (workload.local.receivers.view(), route, false),
            None => mesh_route(workload, downstream).await?,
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
            return open_stream(workload, &self.view, peer.source, route, tunnel).await;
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
        let next = match &failed.workload {
            Some(endpoint) if self.tried.len() + 1 < ATTEMPTS => {
                self.tried.push(endpoint.clone());
                let (source, dialled) = (peer.source.ip(), self.dialled);
                let next = culvert_control::route(&self.view, source, dialled, &self.tried).await;
                next.ok().filter(|next| next.next_hop != failed.next_hop)
            }
            _ => self.untried.next(),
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
        let baggage = match upstream {
            Some(Upstream::Stream(_, response)) => response.headers.get(BAGGAGE),
            _ => None,
        };
        let log = workload.proxy.telemetry.outbound(
            &self.view,
            peer.source,
            OrigDstAddr(self.dialled),
            route,
            baggage.map(HeaderValue::as_bytes),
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
    let route = culvert_control::route(&view, source.ip(), dialled, &[]).await?;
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

/// Sends the CONNECT request, on a pooled tunnel or a new one.
pub(super) async fn open_stream(
    workload: &Rc<WorkloadState>,
    view: &View,
    ClientAddr(source): ClientAddr,
    route: &Route,
    tunnel: &HboneTarget,
) -> Result<Upstream, Error> {
    let mut headers = HeaderMap::with_capacity(2);
    headers.extend(view.baggage().parse().ok().map(|value| (BAGGAGE, value)));
    let forwarded = forwarded(source, route.hostname()).try_into();
    headers.extend(forwarded.ok().map(|value| (FORWARDED, value)));
    let request = Request {
        authority: tunnel.authority.to_string(),
        headers,
    };
    let key = PoolKey::new(route, tunnel);
    let is_on_node =
        (route.workload.as_ref()).is_some_and(|it| it.locality.node == view.local().locality.node);
    // The pool dials in a task of its own, which this puts inside the connection's span.
    let dial = || {
        let span = debug_span!(target: "proxy", "outbound_tunnel", dst.addr = %key.next_hop);
        dial_tunnel(workload.clone(), key.clone(), is_on_node).instrument(span)
    };
    match workload.pool.open(&key, &request, dial).await {
        Ok((response, stream)) => {
            if stream.has_shortcut() {
                workload.proxy.telemetry.took_shortcut();
            }
            Ok(Upstream::Stream(stream, response))
        }
        Err(StreamError::Tunnel(error)) => {
            let failure = TunnelFailure::new(error, &workload.local, Usage::ClientAuth);
            Err(Error::Tunnel(failure))
        }
        Err(error) => Err(Error::Connect(error)),
    }
}

async fn dial_tunnel(
    workload: Rc<WorkloadState>,
    key: PoolKey,
    is_on_node: bool,
) -> Result<ClientTunnel, TunnelError> {
    let failed = |error: io::Error| TunnelError::Dial(error.into());
    let account = &workload.local.accounts.outbound;
    let acquire = |resource| {
        let permit = account.acquire(resource, 1);
        permit.map_err(io::Error::other).map_err(failed)
    };
    let permits = (acquire(Resource::Tunnel)?, acquire(Resource::Connection)?);
    let issued = workload.local.credentials().await;
    let (credentials, replaced) = issued.map_err(io::Error::other).map_err(failed)?;
    debug!(target: "proxy", "dialling a new tunnel");
    let (dialer, local) = (workload.proxy.dialer, &workload.local);
    let dialled = match workload.proxy.local_dials.as_ref().filter(|_| is_on_node) {
        Some(dials) => (dialer
            .dial_on_node(local, key.next_hop, (dials, workload.worker))
            .await)
            .map(|(socket, noted)| (socket, Some(noted))),
        None => (workload.dial(key.next_hop, Dial::Remote).await).map(|socket| (socket, None)),
    };
    let (socket, _noted) = dialled.map_err(|error| {
        let port = key.next_hop.port();
        let cause = format!("{error}; is its proxy running, and port {port} open?");
        failed(io::Error::new(error.kind(), cause))
    })?;
    let settings = account.settings.clone();
    let mut tunnel = handshake::connect(socket, &credentials, &key.identities, settings).await?;
    debug!(target: "proxy", "TLS handshake complete");
    tunnel.keep(permits);
    match replaced.now_or_never() {
        // The pool dials again, under the new roots.
        Some(()) => tunnel.drain(),
        None => tunnel.retire_after(handshake::lifetime(
            &credentials,
            tunnel.peer_certificates(),
        )),
    }
    Ok(tunnel)
}
