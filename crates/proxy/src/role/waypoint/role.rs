//! A waypoint's part in the connection pipeline.

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use culvert_http::ConnectionInfo;
use culvert_http::router::{self, Config};
use culvert_mesh::{BoundDestination, InboundError, Route, RouteError, Service, View, Workload};
use culvert_policy::Traffic;
use culvert_routes::ServicePort;
use futures_util::FutureExt;
use http::Version;
use rand::seq::IndexedRandom;
use tokio::time::sleep;

use super::clusters::{self, Clusters};
use super::grant::WaypointGrant;
use super::host::{self, Host};
use super::protocol::{self, Carried};
use super::resolver::{Dialled, Resolver};
use crate::connection::{
    ATTEMPTS, ConnectRequest, Downstream, Error, Mode, PeerInfo, Role, Router, Target, Upstream,
    serve,
};
use crate::metrics::{ConnectionLog, Reporter, WaypointEnds};
use crate::role::calls;
use crate::role::gateway::Gateway;
use crate::workload::{ConnectionGuard, WorkloadState};

/// How long a draining waypoint waits for the first bytes of a connection.
const SILENCE_AT_DRAIN: Duration = Duration::from_secs(5);

/// With what its caller has asked for.
struct Waypoint(Result<Destination, Error>);

enum Destination {
    Service(Arc<Service>, SocketAddr),
    Workload(Arc<Workload>, SocketAddr),
}

struct WaypointTarget {
    view: View,
    request: Option<ConnectRequest>,
    destination: Destination,
    carried: Carried,
    grant: WaypointGrant,
    started: Instant,
    /// The endpoints that a connection which is not HTTP has yet to try, and how many it has.
    untried: Vec<Host>,
    tries: usize,
    /// Why it has none, which only a caller that policy allows is told.
    obstacle: Option<Error>,
    /// Opened early for HTTP, whose requests are counted under its labels.
    guard: Option<ConnectionGuard>,
}

/// Serves one CONNECT stream. A ServiceEntry that has no endpoints is served as by a gateway.
pub(crate) async fn serve_stream(waypoint: Rc<WorkloadState>, downstream: Downstream) {
    let found = Box::pin(downstream.unless_cancelled(find(&waypoint, &downstream))).await;
    match found.transpose() {
        Some(found) => serve(waypoint, Waypoint(found), downstream).await,
        None => Box::pin(serve(waypoint, Gateway, downstream)).await,
    }
}

/// `None` is such an entry. The caller's proxy may have heard of a binding before we have, so this waits
/// a while for it.
async fn find(
    waypoint: &WorkloadState,
    downstream: &Downstream,
) -> Result<Option<Destination>, Error> {
    let authority = downstream.request.as_ref().map_or("", |it| &it.authority);
    let namespace = downstream.peer.identity().map_or("", |it| it.namespace());
    let look = |view: View| {
        let (service, destination) =
            match view.bound_destination(authority.as_bytes(), namespace)? {
                BoundDestination::Workload(workload, address) => {
                    (None, Some(Destination::Workload(workload, address)))
                }
                BoundDestination::Passthrough(service) => (Some(service), None),
                BoundDestination::Service(service, address) => (
                    Some(service.clone()),
                    Some(Destination::Service(service, address)),
                ),
            };
        let is_known = |it: &Service| {
            view.routes()
                .is_some_and(|routes| routes.serves(&view.target_of(it)))
        };
        match service.filter(|it| !is_known(it)) {
            Some(service) => Err(InboundError::Unread(service.name.namespace.clone())),
            None => Ok(destination),
        }
    };
    let may_change = |found: &Result<_, _>| {
        matches!(
            found,
            Err(InboundError::NotBound(_) | InboundError::Unread(_))
        )
    };
    match look(waypoint.local.inbound_view().await?) {
        found if may_change(&found) => {
            (waypoint
                .local
                .wait_until(|view| !may_change(&look(view)))
                .await)?;
            Ok(look(waypoint.local.inbound_view().await?)?)
        }
        found => Ok(found?),
    }
}

impl Role for Waypoint {
    const REPORTER: Reporter = Reporter::Destination;

    type Target = WaypointTarget;

    async fn route(
        self,
        waypoint: &Rc<WorkloadState>,
        downstream: &mut Downstream,
    ) -> Result<(WaypointTarget, Route), Error> {
        let (started, destination) = (Instant::now(), self.0?);
        let (address, service) = (destination.address(), destination.service());
        let view = waypoint.local.receivers.view();
        let target = service.map(|it| view.target_of(it));
        let mut grant = WaypointGrant {
            server_name: (service.zip(target.as_ref()))
                .filter(|(_, target)| target.kind != "Service")
                .map(|(service, _)| service.name.hostname.clone()),
            service: target,
            bindings: match &destination {
                Destination::Workload(workload, _) => view.served_bindings(workload),
                Destination::Service(..) => Vec::new(),
            },
            destination: address,
            traffic: None,
            snapshots: waypoint.local.receivers.snapshot.clone(),
        };
        let reads_requests = |it: Config| it.routes.is_some() || it.engine.inspects(address.port());
        let declared = service.and_then(|it| view.app_protocol(it, address.port()));
        drop(view);
        let detect = protocol::detect(
            downstream,
            declared,
            grant.config().is_none_or(reads_requests),
        );
        let carried = tokio::select! {
            biased;
            carried = detect => carried,
            () = waypoint.drain.cancelled().then(|()| sleep(SILENCE_AT_DRAIN)) => return Err(Error::Draining),
        };

        let mut target = WaypointTarget {
            view: waypoint.local.receivers.view(),
            request: downstream.request.take(),
            destination,
            carried,
            grant,
            started,
            untried: Vec::new(),
            tries: 0,
            obstacle: None,
            guard: None,
        };
        let first = match carried {
            Carried::Http(_) => None,
            Carried::Declared | Carried::Opaque => {
                target.first_route(waypoint, &downstream.peer).await
            }
        };
        Ok((target, first.unwrap_or(Route::plain(address))))
    }
}

impl Destination {
    fn address(&self) -> SocketAddr {
        let (Self::Service(_, address) | Self::Workload(_, address)) = self;
        *address
    }

    fn service(&self) -> Option<&Arc<Service>> {
        match self {
            Self::Service(service, _) => Some(service),
            Self::Workload(..) => None,
        }
    }
}

impl WaypointTarget {
    /// `None` leaves the reason in `obstacle`.
    async fn first_route(
        &mut self,
        waypoint: &Rc<WorkloadState>,
        peer: &PeerInfo,
    ) -> Option<Route> {
        // A denied caller causes no look-up.
        self.judge(waypoint, peer, false).ok()?;
        let hosts = match &self.destination {
            Destination::Service(service, address) => {
                let (name, port) = (&service.name.hostname, address.port());
                self.obstacle = Some(RouteError::NoEndpoint(name.clone(), port).into());
                clusters::hosts(waypoint, &self.view, service, port)
                    .map_err(|why| RouteError::Rejected(name.clone(), why.to_string()))
            }
            Destination::Workload(workload, address) => Ok(vec![Host {
                waypoint: waypoint.clone(),
                endpoint: workload.clone(),
                port: address.port(),
                service: None,
                family_of: address.ip(),
            }]),
        };
        self.untried = hosts.map_err(|why| self.obstacle = Some(why.into())).ok()?;
        self.draw().await
    }

    /// The route to an endpoint that has not been tried.
    async fn draw(&mut self) -> Option<Route> {
        while self.tries < ATTEMPTS {
            let weight = |it: &Host| u64::from(it.endpoint.capacity.max(1));
            let host = self
                .untried
                .choose_weighted(&mut rand::rng(), weight)
                .ok()?
                .clone();
            self.untried
                .retain(|it| !Arc::ptr_eq(&it.endpoint, &host.endpoint));
            self.tries += 1;
            let route = host.route(&self.view).await;
            self.obstacle = None;
            if let Ok(route) = route.map_err(|why| self.obstacle = Some(why)) {
                return Some(route);
            }
        }
        None
    }

    fn config(&mut self) -> Result<Config, Error> {
        let unbound = InboundError::NotBound(self.grant.destination.to_string());
        Ok(self.grant.config().ok_or(unbound)?)
    }

    /// The one verdict on a connection that is not HTTP.
    fn judge(
        &mut self,
        waypoint: &WorkloadState,
        peer: &PeerInfo,
        is_reported: bool,
    ) -> Result<Mode, Error> {
        let (engine, destination) = (self.config()?.engine, self.grant.destination);
        let connection = self.grant.connection(peer);
        let verdict = engine.check_tcp(&connection, &mut waypoint.scratch.borrow_mut());
        if is_reported {
            let metrics = &waypoint.proxy.http_metrics;
            metrics.observe_connection(peer.source.0, destination, peer.identity(), &verdict);
        }
        let is_sni_known = true;
        let (mode, traffic) = match self.carried {
            _ if !verdict.is_allowed() => return Err(Error::Denied(verdict.to_string())),
            Carried::Declared => (Mode::Tcp(None), Traffic::Opaque { is_sni_known }),
            _ if engine.inspects(destination.port()) => {
                (Mode::Guarded, Traffic::Opaque { is_sni_known })
            }
            _ => (Mode::Tcp(None), Traffic::Uninspected { is_sni_known }),
        };
        self.grant.traffic = Some(traffic);
        Ok(mode)
    }

    /// `route` is that of a connection which is not HTTP.
    fn open_log(
        &self,
        waypoint: &WorkloadState,
        peer: &PeerInfo,
        route: Option<&Route>,
    ) -> ConnectionLog {
        let (request, network) = (self.request.as_ref(), &self.view.local().locality.network);
        let baggage = request.and_then(ConnectRequest::baggage);
        let ends = WaypointEnds {
            source: peer.source,
            identity: peer.identity(),
            baggage: baggage.filter(|_| waypoint.proxy.response_baggage),
            is_remote: request.is_some_and(|it| it.is_from_outside(network)),
            destination: self.grant.destination,
            service: self.destination.service(),
            next_hop: route.map(|it| it.next_hop),
            endpoint: match &self.destination {
                Destination::Workload(workload, _) => Some(workload),
                Destination::Service(..) => route.and_then(Route::endpoint),
            },
        };
        (waypoint.proxy.telemetry).waypoint(&self.view, ends, self.started)
    }

    fn router(
        &mut self,
        waypoint: &Rc<WorkloadState>,
        peer: &PeerInfo,
        version: Version,
    ) -> Result<Router, Error> {
        let (config, destination) = (self.config()?, self.grant.destination);
        let guard = waypoint.register(self.open_log(waypoint, peer, None));
        let log = &self.guard.insert(guard).log;
        let (dialled, default_host) = match &self.destination {
            Destination::Service(service, _) => {
                let port = ServicePort {
                    namespace: service.name.namespace.clone(),
                    hostname: service.name.hostname.clone(),
                    is_any_namespace: false,
                    port: destination.port(),
                };
                (Dialled::Service(port), service.name.hostname.clone())
            }
            Destination::Workload(it, _) => (
                Dialled::Workload((it.uid.clone(), destination)),
                destination.to_string(),
            ),
        };
        let telemetry = &waypoint.proxy.telemetry;
        let context = router::Context {
            info: ConnectionInfo {
                connection: self.grant.connection(peer),
                source: peer.source.0,
                destination,
                identity: peer.identity().cloned(),
                metrics: waypoint.proxy.http_metrics.clone(),
                reporter: telemetry.requests(log, true, telemetry.reporting.http_access_log),
            },
            resolver: Resolver::new(Clusters::of(waypoint), dialled, log.clone()),
            default_host,
            config,
            updates: self.grant.clone().updates(),
            call: calls::for_caller(waypoint.clone(), peer.permit.account.clone()),
            drain: waypoint.drain.clone(),
            limits: peer.limits().clone(),
        };
        Ok(Box::new(move |io| {
            router::route(io, version, context).boxed_local()
        }))
    }
}

impl Target for WaypointTarget {
    type Grant = Box<WaypointGrant>;

    fn authorize(
        &mut self,
        waypoint: &Rc<WorkloadState>,
        peer: &PeerInfo,
        _: &Route,
    ) -> Result<Mode, Error> {
        if let Carried::Http(version) = self.carried {
            return self.router(waypoint, peer, version).map(Mode::Routed);
        }
        let mode = self.judge(waypoint, peer, self.tries <= 1)?;
        match (self.obstacle.take(), self.tries) {
            (Some(obstacle), _) => Err(obstacle),
            // It was denied a moment ago, so its only route is the address that it asked for.
            (None, 0) => Err(Error::Denied(
                "policy changed while it was judged".to_owned(),
            )),
            (None, _) => Ok(mode),
        }
    }

    async fn dial(
        &self,
        waypoint: &Rc<WorkloadState>,
        peer: &PeerInfo,
        route: &Route,
    ) -> Result<Upstream, Error> {
        match self.carried {
            Carried::Http(_) => Ok(Upstream::Pooled),
            Carried::Declared | Carried::Opaque => {
                host::dial(waypoint, &self.view, peer.source, route).await
            }
        }
    }

    async fn next_route(
        &mut self,
        waypoint: &WorkloadState,
        _: &PeerInfo,
        _: &Route,
    ) -> Option<Route> {
        (self.draw().await).inspect(|_| waypoint.proxy.telemetry.retried())
    }

    fn finish(
        mut self,
        waypoint: &Rc<WorkloadState>,
        peer: &PeerInfo,
        route: &Route,
        _: Option<&Upstream>,
    ) -> (ConnectionGuard, Self::Grant) {
        let guard = self.guard.take();
        let guard =
            guard.unwrap_or_else(|| waypoint.register(self.open_log(waypoint, peer, Some(route))));
        (guard, self.grant.into())
    }
}
