//! The egress gateway: find the declared host, ask policy, resolve it, dial.
//!
//! A caller chooses both the address that it asks for and the name that it sends. Neither is dialled
//! unless an entry declares it, and policy sees the address that really is.

use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::vec;

use culvert_mesh::egress::{
    Destination, Evidence, ExternalHost, ExternalRoute, HostSource, HostTable,
};
use culvert_mesh::{
    Authority, InboundRoute, Registry, Route, Snapshot, View, canonical, forwarded_host,
};
use culvert_policy::{Reason, Verdict};
use tokio::sync::watch;
use tokio::time::sleep;

use super::egress;
use crate::connection::{
    ConnectRequest, Downstream, EgressError, Error, Grant, Mode, PeerInfo, Role, Target, Upstream,
};
use crate::metrics::Reporter;
use crate::sockets::Dial;
use crate::workload::{ConnectionGuard, WorkloadState};

/// The least time between two looks at an open connection's entry, however often the mesh changes.
const MESH_PAUSE: Duration = Duration::from_millis(500);

pub(crate) struct Gateway;

/// A declared external host.
pub(crate) struct GatewayTarget {
    view: View,
    request: Option<ConnectRequest>,
    query: HostQuery,
    external: ExternalRoute,
    /// Why the caller is denied whichever address the host has. The host is then not looked up, and
    /// the only route is the address that the caller asked for, which must never be dialled.
    denial: Option<String>,
    untried: vec::IntoIter<SocketAddr>,
    changes: Changes,
}

/// Lets a connection go on for as long as its host is declared, and its caller allowed.
pub(crate) struct GatewayGrant {
    query: HostQuery,
    host: ExternalHost,
    /// The address that was dialled, with the port that was asked for.
    destination: SocketAddr,
    changes: Changes,
}

/// What a caller asks for.
struct HostQuery {
    /// Its address is the authority of the CONNECT. Plain TCP has only a port.
    destination: Destination,
    /// That address, or the gateway's own in its place.
    asked: SocketAddr,
    /// The address of ours at which it arrived.
    gateway: IpAddr,
}

/// Everything whose change has a connection checked again.
struct Changes {
    snapshots: watch::Receiver<Arc<Snapshot>>,
    /// istiod's entries are part of the mesh, and not of the snapshot.
    registries: watch::Receiver<Arc<Registry>>,
}

impl Role for Gateway {
    const REPORTER: Reporter = Reporter::Destination;

    type Target = GatewayTarget;

    async fn route(
        self,
        workload: &Rc<WorkloadState>,
        downstream: &mut Downstream,
    ) -> Result<(GatewayTarget, Route), Error> {
        let request = downstream.request.take();
        let mut query = HostQuery::new(downstream, request.as_ref())?;
        let asked = query.asked;
        let forwarded = request.as_ref().and_then(ConnectRequest::forwarded);
        if let Some(source) = query
            .identify(workload, &downstream.peer, forwarded)
            .await?
        {
            let name = downstream.peek_host(source).await;
            query.destination.name = Some(name.map_err(|why| EgressError::from(why).at(asked))?);
        }

        // Subscribed before the view is taken, so that no change is missed.
        let (peer, changes) = (&downstream.peer, Changes::subscribe(workload));
        let view = workload.local.inbound_view().await?;
        let external = query.find(&view, peer).map_err(|why| why.at(asked))?;
        // A denied caller causes no look-up, by which a name under a wildcard could carry data out.
        let denial = denial_at_any_address(workload, &view, peer, &external, asked);
        let mut untried = match denial {
            Some(_) => Vec::new().into_iter(),
            None => {
                let lookup = egress::addresses(workload, &view, &external, &query.destination);
                let lookup = async { lookup.await.map_err(|why| why.at(asked)) };
                downstream.unless_cancelled(lookup).await?.into_iter()
            }
        };
        let first = match (&denial, untried.next()) {
            (Some(_), _) => asked,
            (None, Some(address)) => address,
            (None, None) => {
                let hostname = external.host.service.hostname.clone();
                return Err(EgressError::NoEndpoint(hostname).at(asked));
            }
        };
        let target = GatewayTarget {
            view,
            request,
            query,
            external,
            denial,
            untried,
            changes,
        };
        Ok((target, Route::plain(first)))
    }
}

impl Target for GatewayTarget {
    type Grant = GatewayGrant;

    fn authorize(
        &mut self,
        workload: &Rc<WorkloadState>,
        peer: &PeerInfo,
        route: &Route,
    ) -> Result<Mode, Error> {
        if let Some(denial) = &self.denial {
            return Err(Error::Denied(denial.clone()));
        }
        let destination = self.policy_destination(route);
        let verdict = check(workload, &self.view, peer, &self.external, destination);
        observe(workload, peer, destination, &verdict);
        match verdict.is_allowed() {
            true => Ok(Mode::Tcp(None)),
            false => Err(Error::Denied(explain(peer, &verdict))),
        }
    }

    async fn dial(
        &self,
        workload: &Rc<WorkloadState>,
        peer: &PeerInfo,
        route: &Route,
    ) -> Result<Upstream, Error> {
        let kind = match peer.tunnel {
            Some(_) => Dial::RemoteForStream,
            None => Dial::Remote,
        };
        match workload.dial(route.next_hop, kind).await {
            Ok(socket) => Ok(Upstream::Socket(socket, None)),
            Err(error) => Err(Error::DialExternal(route.next_hop, error)),
        }
    }

    async fn next_route(&mut self, _: &WorkloadState, _: &PeerInfo, _: &Route) -> Option<Route> {
        self.untried.next().map(Route::plain)
    }

    fn finish(
        self,
        workload: &Rc<WorkloadState>,
        peer: &PeerInfo,
        route: &Route,
        _: Option<&Upstream>,
    ) -> (ConnectionGuard, GatewayGrant) {
        let (asked, destination) = (self.query.asked, self.policy_destination(route));
        let inbound = InboundRoute {
            destination: asked,
            application: route.next_hop,
            proxy_protocol: None,
            authority: self.request.as_ref().map(|_| Authority::Address(asked)),
            service: None,
            external: Some(self.external.host.clone()),
        };
        let baggage = self.request.as_ref().and_then(ConnectRequest::baggage);
        let log = workload.proxy.telemetry.inbound(
            &self.view,
            (peer.source, route.next_hop),
            &inbound,
            peer.identity(),
            (baggage.filter(|_| workload.proxy.response_baggage), false),
        );
        let grant = GatewayGrant {
            query: self.query,
            host: self.external.host,
            destination,
            changes: self.changes,
        };
        (workload.register(log), grant)
    }
}

impl GatewayTarget {
    /// Policy sees the address that is dialled, with the port that was asked for.
    fn policy_destination(&self, route: &Route) -> SocketAddr {
        SocketAddr::new(route.next_hop.ip(), self.query.asked.port())
    }
}

impl Grant for GatewayGrant {
    async fn revoked(&mut self, workload: &WorkloadState, peer: &PeerInfo) -> Error {
        loop {
            self.changes.next().await;
            let (view, hostname) = (workload.local.receivers.view(), &self.host.service.hostname);
            return Error::Revoked(match self.query.find(&view, peer) {
                Err(error) => error.to_string(),
                Ok(now) if !now.is_for(hostname) => format!("{hostname} is no longer declared"),
                // The host may have passed to another entry, which has other policies.
                Ok(now) => match check(workload, &view, peer, &now, self.destination) {
                    verdict if verdict.is_allowed() => continue,
                    verdict => explain(peer, &verdict),
                },
            });
        }
    }
}

impl HostQuery {
    fn new(downstream: &Downstream, request: Option<&ConnectRequest>) -> Result<Self, Error> {
        let authority = request.map(|request| request.authority.parse().map(canonical));
        let authority = (authority.transpose()).map_err(|_| Error::AuthorityNotAnAddress)?;
        let asked = authority.unwrap_or(downstream.destination.0);
        let ip = authority.map(|authority| authority.ip());
        Ok(Self {
            destination: Destination::new(downstream.peer.identity().cloned(), ip, asked.port()),
            asked,
            gateway: downstream.destination.0.ip(),
        })
    }

    /// istiod's entries for the address, if it has bound any to us. They count in place of the files'.
    fn bound(&self, view: &View, peer: &PeerInfo) -> Option<HostTable> {
        view.bound_entries(self.asked, self.gateway, peer.identity()?.namespace())
    }

    /// Learns what the address stands for, and tells what must still be read from the client.
    async fn identify(
        &mut self,
        workload: &WorkloadState,
        peer: &PeerInfo,
        forwarded: Option<&[u8]>,
    ) -> Result<Option<HostSource>, Error> {
        let view = workload.local.inbound_view().await?;
        let bound = self.bound(&view, peer);
        let table = bound.as_ref().unwrap_or(view.egress().table());
        let destination = &mut self.destination;
        match forwarded.and_then(forwarded_host) {
            Some(host) if table.lookups(destination).contains(&host) => {
                destination.reverse.names = vec![host.to_owned()];
                destination.reverse.evidence = Evidence::Forwarded;
            }
            _ => egress::reverse_lookup(workload, table, destination).await,
        }
        Ok(table.host_source(destination))
    }

    fn find(&self, view: &View, peer: &PeerInfo) -> Result<ExternalRoute, EgressError> {
        let bound = self.bound(view, peer);
        let table = bound.as_ref().unwrap_or(view.egress().table());
        (table.find(&self.destination, &mut rand::rng()))
            .map_err(|error| EgressError::unmatched(error, self.asked, &self.destination))
    }
}

impl Changes {
    fn subscribe(workload: &WorkloadState) -> Self {
        let receivers = &workload.local.receivers;
        let (mut snapshots, mut registries) =
            (receivers.snapshot.clone(), receivers.registry.clone());
        snapshots.mark_unchanged();
        registries.mark_unchanged();
        Self {
            snapshots,
            registries,
        }
    }

    async fn next(&mut self) {
        let mesh_changed = async {
            self.registries.changed().await.ok()?;
            Box::pin(sleep(MESH_PAUSE)).await;
            self.registries.mark_unchanged();
            Some(())
        };
        tokio::select! {
            biased;
            Ok(()) = self.snapshots.changed() => {}
            Some(()) = mesh_changed => {}
            else => std::future::pending().await,
        }
    }
}

/// The policy of each entry that declares the host must allow the caller. Its `connection.sni` is
/// that host, however it was found.
fn check<'a>(
    workload: &WorkloadState,
    snapshot: &'a Snapshot,
    peer: &PeerInfo,
    external: &ExternalRoute,
    destination: SocketAddr,
) -> Verdict<'a> {
    let check = |host: &ExternalHost| {
        let connection = peer
            .connection(destination)
            .with_sni(&host.service.hostname);
        let mut verdict = snapshot
            .policy_for_host(host)
            .check_tcp(&connection, &mut workload.scratch.borrow_mut());
        // Anybody may be behind plain TCP, so the lack of a policy lets nobody through.
        if peer.tunnel.is_none() && verdict.reason == Reason::Open {
            verdict.reason = Reason::NotAllowed;
        }
        verdict
    };
    let mut others = external.duplicates.iter().map(check);
    (others.find(|it| !it.is_allowed())).unwrap_or_else(|| check(&external.host))
}

/// Why the caller is denied, if it is whichever address the host turns out to have.
fn denial_at_any_address(
    workload: &WorkloadState,
    snapshot: &Snapshot,
    peer: &PeerInfo,
    external: &ExternalRoute,
    asked: SocketAddr,
) -> Option<String> {
    if (external.hosts()).any(|host| {
        snapshot
            .policy_for_host(host)
            .reads_destination_ip(asked.port())
    }) {
        return None;
    }
    let verdict = check(workload, snapshot, peer, external, asked);
    (!verdict.is_allowed()).then(|| {
        observe(workload, peer, asked, &verdict);
        explain(peer, &verdict)
    })
}

/// Reports the dry-run and AUDIT rules that the connection met.
fn observe(
    workload: &WorkloadState,
    peer: &PeerInfo,
    destination: SocketAddr,
    verdict: &Verdict<'_>,
) {
    let metrics = &workload.proxy.http_metrics;
    metrics.observe_connection(peer.source.0, destination, peer.identity(), verdict);
}

fn explain(peer: &PeerInfo, verdict: &Verdict<'_>) -> String {
    match (verdict.reason, &peer.tunnel) {
        (Reason::NotAllowed, None) => {
            format!("{verdict}, and a plaintext port needs one, such as for the caller's ipBlocks")
        }
        _ => verdict.to_string(),
    }
}
