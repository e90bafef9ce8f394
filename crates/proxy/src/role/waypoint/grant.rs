//! What an open connection through a waypoint is judged and routed by, as that changes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use culvert_http::router::Config;
use culvert_mesh::{ServiceBinding, Snapshot};
use culvert_policy::{Connection, Target, Traffic};
use futures_util::StreamExt;
use futures_util::stream::{self, LocalBoxStream};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::connection::{Error, Grant, PeerInfo};
use crate::workload::WorkloadState;

/// How long a connection may go on once its service has another waypoint, or none. Its policies are
/// not followed meanwhile.
const UNBOUND_GRACE: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(super) struct WaypointGrant {
    /// `None` for a workload.
    pub(super) service: Option<Target>,
    /// A workload's services, of those that have this waypoint.
    pub(super) bindings: Vec<ServiceBinding>,
    /// The destination as policy sees it.
    pub(super) destination: SocketAddr,
    /// A ServiceEntry's host, which is its `connection.sni` as at a gateway.
    pub(super) server_name: Option<String>,
    /// `None` while each request is judged.
    pub(super) traffic: Option<Traffic>,
    /// Has seen the snapshot that the connection was last checked under, so no later one is missed.
    pub(super) snapshots: watch::Receiver<Arc<Snapshot>>,
}

impl WaypointGrant {
    /// The latest configuration. `None` if its service is not this waypoint's.
    pub(super) fn config(&mut self) -> Option<Config> {
        let snapshot = self.snapshots.borrow_and_update();
        let routes = snapshot.routes()?;
        match &self.service {
            None => Some(Config {
                engine: snapshot.policy_for_workload(&self.bindings),
                routes: None,
            }),
            Some(service) => routes.serves(service).then(|| Config {
                engine: snapshot.policy_for(service).clone(),
                routes: routes.table(service, self.destination.port()).cloned(),
            }),
        }
    }

    /// Each later one.
    pub(super) fn updates(self) -> LocalBoxStream<'static, Option<Config>> {
        let next = async |mut grant: Self| {
            grant.snapshots.changed().await.ok()?;
            Some((grant.config(), grant))
        };
        stream::unfold(self, next).boxed_local()
    }

    pub(super) fn connection(&self, peer: &PeerInfo) -> Connection {
        let connection = peer.connection(self.destination);
        match &self.server_name {
            Some(name) => connection.with_sni(name),
            None => connection,
        }
    }
}

impl Grant for Box<WaypointGrant> {
    async fn revoked(&mut self, workload: &WorkloadState, peer: &PeerInfo) -> Error {
        while self.snapshots.changed().await.is_ok() {
            let bound = async {
                loop {
                    match self.config() {
                        Some(config) => return Some(config),
                        None => self.snapshots.changed().await.ok()?,
                    }
                }
            };
            let Ok(Some(Config { engine, .. })) = Box::pin(timeout(UNBOUND_GRACE, bound)).await
            else {
                return Error::Revoked("its service no longer uses this waypoint".to_owned());
            };
            let (connection, scratch) =
                (self.connection(peer), &mut *workload.scratch.borrow_mut());
            if let Some(Err(verdict)) = self
                .traffic
                .map(|it| engine.recheck(&connection, it, scratch))
            {
                return Error::Revoked(verdict.to_string());
            }
        }
        std::future::pending().await
    }
}
