//! A connection to the local workload, through a tunnel or in plaintext: find its port, ask policy,
//! dial the application.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use culvert_http::{ConnectionInfo, Observer};
use culvert_mesh::{Route, Snapshot, View};
use culvert_policy::{Admission, Traffic};
use futures_util::FutureExt;
use http::HeaderMap;
use tokio::sync::watch;

use crate::accounts::Resource;
use crate::connection::{
    BAGGAGE, ConnectRequest, Downstream, Error, Grant, HttpRelay, Mode, PeerInfo, Role, Target,
    Upstream,
};
use crate::metrics::Reporter;
use crate::sockets::Dial;
use crate::workload::{ConnectionGuard, WorkloadState};

pub(crate) struct Inbound {
    /// Whether the firewall redirected the connection to us.
    pub(crate) is_captured: bool,
}

/// One port of the local application.
pub(crate) struct InboundTarget {
    view: View,
    /// Opened before policy is asked, so that a connection is listed while it is dialled.
    guard: ConnectionGuard,
    grant: InboundGrant,
    is_inspected: bool,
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
        let log = workload.proxy.telemetry.inbound(
            &view,
            (peer.source, dialled),
            &inbound,
            peer.identity(),
            baggage.filter(|_| workload.proxy.response_baggage),
        );
        let target = InboundTarget {
            view,
            guard: workload.register(log),
            grant: InboundGrant {
                destination: inbound.destination,
                snapshots: local.receivers.snapshot.clone(),
            },
            is_inspected: false,
        };
        Ok((target, Route::plain(inbound.application)))
    }
}

impl Target for InboundTarget {
    type Grant = Option<InboundGrant>;

    fn authorize(
        &mut self,
        workload: &Rc<WorkloadState>,
        peer: &PeerInfo,
        route: &Route,
    ) -> Result<Mode, Error> {
        let snapshot = self.grant.snapshots.borrow_and_update().clone();
        let (destination, observer) = (self.grant.destination, self.observer(&snapshot, peer));
        let connection = peer.connection(destination);
        let admission = (snapshot.policy()).admit(&connection, &mut workload.scratch.borrow_mut());
        let Admission::Decided(verdict) = admission else {
            self.is_inspected = true;
            let http = self.http_relay(peer, connection, route.next_hop, observer.is_some());
            return Ok(Mode::Http(http, observer));
        };
        // An observer reports for itself, once it has seen what the connection carries.
        if !verdict.is_allowed() || observer.is_none() {
            let metrics = &workload.proxy.http_metrics;
            metrics.observe_connection(peer.source.0, destination, peer.identity(), &verdict);
        }
        match verdict.is_allowed() {
            true => Ok(Mode::Tcp(observer)),
            false => Err(Error::Denied(verdict.to_string())),
        }
    }

    async fn dial(
        &self,
        workload: &Rc<WorkloadState>,
        peer: &PeerInfo,
        route: &Route,
    ) -> Result<Upstream, Error> {
        let kind = Dial::Application(peer.source.ip());
        match workload.dial(route.next_hop, kind).await {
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
        (self.guard, (!self.is_inspected).then_some(self.grant))
    }
}

impl InboundTarget {
    /// An observer, if dry-run or AUDIT rules test what the connection carries and it is not inspected.
    fn observer(&self, snapshot: &Snapshot, peer: &PeerInfo) -> Option<Box<Observer>> {
        let destination = self.grant.destination;
        let (policy, port) = (snapshot.policy(), destination.port());
        let is_reported =
            policy.reports_requests(port) || (peer.tunnel.is_none() && policy.reports_sni(port));
        (is_reported && !policy.inspects(port)).then(|| {
            let info = self.info(peer, peer.connection(destination));
            Observer::new(info, self.grant.snapshots.clone(), peer.limits().clone())
        })
    }

    fn info(&self, peer: &PeerInfo, connection: culvert_policy::Connection) -> ConnectionInfo {
        ConnectionInfo {
            connection,
            source: peer.source.0,
            destination: self.grant.destination,
            identity: peer.identity().cloned(),
            metrics: self.guard.workload.proxy.http_metrics.clone(),
        }
    }

    fn http_relay(
        &self,
        peer: &PeerInfo,
        connection: culvert_policy::Connection,
        application: SocketAddr,
        is_observed: bool,
    ) -> HttpRelay {
        let (workload, account) = (self.guard.workload.clone(), peer.permit.account.clone());
        let kind = Dial::Application(peer.source.ip());
        let context = culvert_http::Context {
            info: self.info(peer, connection),
            is_observed,
            drain: workload.drain.clone(),
            dial: Box::new(move || {
                let workload = workload.clone();
                async move { workload.dial(application, kind).await }.boxed_local()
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

impl Grant for InboundGrant {
    async fn revoked(&mut self, workload: &WorkloadState, peer: &PeerInfo) -> Error {
        while self.snapshots.changed().await.is_ok() {
            let snapshot = self.snapshots.borrow_and_update().clone();
            // There is no telling where in its protocol the connection is, so it stays unread.
            let traffic = Traffic::Uninspected {
                is_sni_known: peer.tunnel.is_some(),
            };
            let connection = peer.connection(self.destination);
            let scratch = &mut workload.scratch.borrow_mut();
            if let Err(verdict) = snapshot.policy().recheck(&connection, traffic, scratch) {
                return Error::Revoked(verdict.to_string());
            }
        }
        std::future::pending().await
    }
}
