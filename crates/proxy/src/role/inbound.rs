//! A connection to the local workload, through a tunnel or in plaintext: find its port, ask policy,
//! dial the application.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use culvert_http::{ConnectionInfo, CurrentPolicy, Observer};
use culvert_mesh::{InboundRoute, Route, Snapshot, View};
use culvert_policy::{Admission, Engine, Traffic};
use culvert_proto::observe::Parser;
use futures_util::FutureExt;
use http::HeaderMap;
use tokio::sync::watch;
use tracing::{info, warn};

use super::application::Application;
use super::calls;
use crate::accounts::Resource;
use crate::connection::{
    BAGGAGE, ConnectRequest, Downstream, Error, Grant, HttpRelay, Mode, PeerInfo, Role, SavedGrant,
    Target, Upstream,
};
use crate::metrics::{ConnectionLog, Reporter, Reporting};
use crate::workload::{ConnectionGuard, WorkloadState};

pub(crate) struct Inbound {
    /// Whether the firewall redirected the connection to us.
    pub(crate) is_captured: bool,
}

/// One port of the local application.
pub(crate) struct InboundTarget {
    view: View,
    application: Application,
    /// Opened before policy is asked, so that a connection is listed while it is dialled.
    guard: ConnectionGuard,
    grant: InboundGrant,
    is_inspected: bool,
    /// Whether the settings ask for its requests to be reported even if it is not inspected.
    is_watched: bool,
}

/// Lets a connection go on unread, for as long as policy allows that.
pub(crate) struct InboundGrant {
    /// The destination as policy sees it.
    destination: SocketAddr,
    /// Has seen the snapshot that the connection was last checked under, so no later one is missed.
    snapshots: watch::Receiver<Arc<Snapshot>>,
}

impl Role for Inbound {
    const REPORTER: Reporter = Reporter::Destination;

    type Target = InboundTarget;

    async fn route(
        self,
        workload: &Rc<WorkloadState>,
        downstream: &mut Downstream,
    ) -> Result<(InboundTarget, Route), Error> {
        let (local, peer, request) = (&workload.local, &downstream.peer, &downstream.request);
        let dialled = downstream.destination.0;
        let (inbound, view) = match request {
            Some(request) => {
                let view = local.mtls_view().await?;
                let (authority, forwarded) = (request.authority.as_bytes(), request.forwarded());
                (
                    view.inbound_hbone(dialled.ip(), authority, forwarded)?,
                    view,
                )
            }
            None => {
                let view = local.inbound_view().await?;
                (view.inbound_plaintext(dialled)?, view)
            }
        };
        // Redirection comes before routing, so a neighbour can send us packets for any address.
        if self.is_captured
            && !view.local().addresses.contains(&dialled.ip())
            && !local.netns.has_address(dialled)
        {
            return Err(Error::ForeignDestination);
        }

        let baggage = request.as_ref().and_then(ConnectRequest::baggage);
        let network = &view.local().locality.network;
        let is_remote = request.iter().any(|it| it.is_from_outside(network));
        let log = workload.proxy.telemetry.inbound(
            &view,
            (peer.source, dialled),
            &inbound,
            peer.identity(),
            (
                baggage.filter(|_| workload.proxy.response_baggage),
                is_remote,
            ),
        );
        let is_watched = is_watched(workload, &view, peer, &inbound);
        let application = Application::new(workload, peer, &inbound);
        let route = Route::plain(application.address);
        let target = InboundTarget {
            view,
            application,
            guard: workload.register(log),
            grant: InboundGrant {
                destination: inbound.destination,
                snapshots: local.receivers.snapshot.clone(),
            },
            is_inspected: false,
            is_watched,
        };
        Ok((target, route))
    }
}

impl Target for InboundTarget {
    type Grant = Option<InboundGrant>;

    fn authorize(
        &mut self,
        workload: &Rc<WorkloadState>,
        peer: &PeerInfo,
        _: &Route,
    ) -> Result<Mode, Error> {
        let snapshot = self.grant.snapshots.borrow_and_update().clone();
        let destination = self.grant.destination;
        let is_audited = is_audited(snapshot.policy(), peer, destination.port());
        let connection = peer.connection(destination);
        let admission = (snapshot.policy()).admit(&connection, &mut workload.scratch.borrow_mut());
        let Admission::Decided(verdict) = admission else {
            self.is_inspected = true;
            let observer = self.observer(snapshot.policy(), peer, is_audited);
            let http = self.http_relay(peer, connection, observer.is_some(), is_audited);
            self.warn_if_from_waypoint(peer);
            return Ok(Mode::Http(http, observer));
        };
        if workload.proxy.logs_verdicts {
            let identity = peer.identity().map(|it| it.as_str());
            info!(target: "policy", { src.addr = %peer.source, src.identity = identity, dst.addr = %destination, %verdict }, "judged a connection");
        }
        // An observer reports for itself, once it has seen what the connection carries.
        if !verdict.is_allowed() || !is_audited {
            let metrics = &workload.proxy.http_metrics;
            metrics.observe_connection(peer.source.0, destination, peer.identity(), &verdict);
        }
        match verdict.is_allowed() {
            true => Ok(Mode::Tcp(self.observer(
                snapshot.policy(),
                peer,
                is_audited,
            ))),
            false => Err(Error::Denied(verdict.to_string())),
        }
    }

    async fn dial(
        &self,
        workload: &Rc<WorkloadState>,
        _: &PeerInfo,
        route: &Route,
    ) -> Result<Upstream, Error> {
        match self.application.dial(workload).await {
            Ok(socket) => Ok(Upstream::Socket(socket, None)),
            Err(error) => Err(Error::DialApplication(route.next_hop, error)),
        }
    }

    fn response_headers(&self, workload: &WorkloadState) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if workload.proxy.response_baggage
            && let Ok(baggage) = self.view.baggage().parse()
        {
            headers.insert(BAGGAGE, baggage);
        }
        headers
    }

    fn finish(
        self,
        _: &Rc<WorkloadState>,
        _: &PeerInfo,
        _: &Route,
        _: Option<&Upstream>,
    ) -> (ConnectionGuard, Option<InboundGrant>) {
        self.into_parts()
    }

    fn save(_: &Option<InboundGrant>, log: &ConnectionLog) -> Option<SavedGrant> {
        let destination = log.original();
        Some(SavedGrant::Inbound { destination })
    }
}

impl InboundTarget {
    /// Judges a connection that another process has relayed so far, as after a change of policy.
    /// One that `is_inspected` stays so, and the filter chain judges it.
    pub(crate) fn adopt(
        guard: ConnectionGuard,
        peer: &PeerInfo,
        destination: SocketAddr,
        is_inspected: bool,
        observed: Option<Box<Parser>>,
    ) -> (ConnectionGuard, Result<(Mode, Option<InboundGrant>), Error>) {
        let workload = guard.workload.clone();
        let mut snapshots = workload.local.receivers.snapshot.clone();
        let snapshot = snapshots.borrow_and_update().clone();
        let (view, policy) = (workload.local.receivers.view(), snapshot.policy());
        let grant = InboundGrant {
            destination,
            snapshots,
        };
        let routed = match (guard.log.authority(), view.local().application_tunnel) {
            (Some(authority), Some(_)) => {
                view.inbound_hbone(destination.ip(), authority.to_string().as_bytes(), None)
            }
            _ => view.inbound_plaintext(destination),
        };
        let routed = routed.map_err(Error::from);
        let inbound = match routed.and_then(|inbound| match is_inspected {
            true => Ok(inbound),
            false => grant.check(policy, &workload, peer).map(|()| inbound),
        }) {
            Ok(inbound) => inbound,
            Err(error) => return (guard, Err(error)),
        };
        let is_watched = is_watched(&workload, &view, peer, &inbound);
        let target = Self {
            view,
            application: Application::new(&workload, peer, &inbound),
            guard,
            grant,
            is_inspected,
            is_watched,
        };
        let is_audited = is_audited(policy, peer, destination.port());
        // An observer cannot start in the middle of a connection.
        let observer = observed.and_then(|parser| {
            let mut observer = target.observer(policy, peer, is_audited)?;
            observer.restore(*parser);
            Some(observer)
        });
        let mode = match is_inspected {
            false => Mode::Tcp(observer),
            true => {
                let (connection, has_observer) = (peer.connection(destination), observer.is_some());
                let is_observed = is_audited && has_observer;
                let http = target.http_relay(peer, connection, has_observer, is_observed);
                Mode::Http(http, observer)
            }
        };
        let (guard, grant) = target.into_parts();
        (guard, Ok((mode, grant)))
    }

    /// Istio leaves a selector's HTTP rules out here, so they may be older than the waypoint.
    fn warn_if_from_waypoint(&self, peer: &PeerInfo) {
        let (warned, local) = (
            &self.guard.workload.local.has_waypoint_warning,
            self.view.local(),
        );
        if !warned.load(Relaxed)
            && (peer.identity()).is_some_and(|id| self.view.is_from_waypoint(peer.source.ip(), id))
            && !warned.swap(true, Relaxed)
        {
            warn!(
                target: "policy",
                workload = local.name,
                namespace = local.identity.namespace(),
                "HTTP or JWT rules select a pod behind a waypoint; they see the waypoint as the caller, and no token that it removed; aim them at the Service with targetRefs"
            );
        }
    }

    fn into_parts(self) -> (ConnectionGuard, Option<InboundGrant>) {
        (self.guard, (!self.is_inspected).then_some(self.grant))
    }

    /// An observer, if something wants to know of requests that are not inspected.
    fn observer(
        &self,
        policy: &Engine,
        peer: &PeerInfo,
        is_audited: bool,
    ) -> Option<Box<Observer>> {
        let destination = self.grant.destination;
        let is_wanted = is_audited || (self.is_watched && !policy.inspects(destination.port()));
        is_wanted.then(|| {
            let Reporting {
                http_metrics,
                http_access_log,
                ..
            } = self.guard.workload.proxy.telemetry.reporting;
            let (counts, logs) = (
                self.is_watched && http_metrics,
                self.is_watched && http_access_log,
            );
            let info = self.info(peer, peer.connection(destination), counts, logs);
            let policy = is_audited.then(|| {
                let snapshots = self.grant.snapshots.clone();
                Box::new(move || snapshots.borrow().policy().clone()) as CurrentPolicy
            });
            Observer::new(info, policy, peer.limits().clone())
        })
    }

    fn info(
        &self,
        peer: &PeerInfo,
        connection: culvert_policy::Connection,
        counts_requests: bool,
        logs_requests: bool,
    ) -> ConnectionInfo {
        let ConnectionGuard { workload, log, .. } = &self.guard;
        ConnectionInfo {
            connection,
            source: peer.source.0,
            destination: self.grant.destination,
            identity: peer.identity().cloned(),
            metrics: workload.proxy.http_metrics.clone(),
            reporter: (workload.proxy.telemetry).requests(log, counts_requests, logs_requests),
        }
    }

    fn http_relay(
        &self,
        peer: &PeerInfo,
        connection: culvert_policy::Connection,
        has_observer: bool,
        is_observed: bool,
    ) -> HttpRelay {
        let (workload, account) = (self.guard.workload.clone(), peer.permit.account.clone());
        let application = self.application.clone();
        // A port that is read only for its server name may gain HTTP rules before the first byte.
        let reporting = workload.proxy.telemetry.reporting;
        let is_watched = has_observer && self.is_watched;
        let counts = !(is_watched && reporting.http_metrics);
        let logs = reporting.http_access_log && !is_watched;
        let context = culvert_http::Context {
            info: self.info(peer, connection, counts, logs),
            is_observed,
            drain: workload.http_drain.clone(),
            call: calls::for_caller(workload.clone(), account.clone()),
            dial: Box::new(move || {
                let (workload, application) = (workload.clone(), application.clone());
                async move { application.dial(&workload).await }.boxed_local()
            }),
            count_connection: Box::new(move || {
                let permit = account.acquire(Resource::Connection, 1);
                Ok(Box::new(permit.map_err(io::Error::other)?))
            }),
        };
        let policy = self.grant.snapshots.clone();
        HttpRelay { policy, context }
    }
}

/// Whether the settings ask for a connection's requests to be reported even if it is not inspected.
fn is_watched(
    workload: &WorkloadState,
    view: &View,
    peer: &PeerInfo,
    inbound: &InboundRoute,
) -> bool {
    let reporting = workload.proxy.telemetry.reporting;
    // A waypoint reports the requests that it passes on.
    (reporting.http_metrics || reporting.http_access_log)
        && !view.is_declared_tcp(inbound.destination.port(), inbound.service.as_ref())
        && !(peer.identity()).is_some_and(|id| view.is_from_waypoint(peer.source.ip(), id))
}

/// Whether dry-run or AUDIT rules test what a connection to `port` carries, and it is not inspected.
fn is_audited(policy: &Engine, peer: &PeerInfo, port: u16) -> bool {
    let is_reported =
        policy.reports_requests(port) || (peer.tunnel.is_none() && policy.reports_sni(port));
    is_reported && !policy.inspects(port)
}

impl InboundGrant {
    fn check(
        &self,
        policy: &Engine,
        workload: &WorkloadState,
        peer: &PeerInfo,
    ) -> Result<(), Error> {
        // There is no telling where in its protocol the connection is, so it stays unread.
        let traffic = Traffic::Uninspected {
            is_sni_known: peer.tunnel.is_some(),
        };
        let connection = peer.connection(self.destination);
        let verdict = policy.recheck(&connection, traffic, &mut workload.scratch.borrow_mut());
        verdict.map_err(|verdict| Error::Revoked(verdict.to_string()))
    }
}

impl Grant for InboundGrant {
    async fn revoked(&mut self, workload: &WorkloadState, peer: &PeerInfo) -> Error {
        while self.snapshots.changed().await.is_ok() {
            let snapshot = self.snapshots.borrow_and_update().clone();
            if let Err(error) = self.check(snapshot.policy(), workload, peer) {
                return error;
            }
        }
        std::future::pending().await
    }
}
