//! One served workload, as all workers share it.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use culvert_control::Receivers;
use culvert_identity::Credentials;
use culvert_mesh::{Awaited, View};
use culvert_net::Limit;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::accounts::WorkloadAccounts;
use crate::netns::NetworkNamespace;

/// Connections of one pod that may wait for the control plane at once.
const MAX_WAITING: usize = 1024;

/// The least wait for a first certificate: at start-up, a node's pods queue for theirs.
const CERTIFICATE_WAIT: Duration = Duration::from_secs(10);

pub(crate) struct LocalWorkload {
    /// Unique in the process, unlike `uid`, which a restarted pod keeps.
    pub(crate) serial: u64,
    pub(crate) uid: Arc<str>,
    pub(crate) netns: NetworkNamespace,
    pub(crate) receivers: Receivers,
    pub(crate) accounts: WorkloadAccounts,
    /// Cancelled when the pod is gone.
    pub(crate) removed: CancellationToken,
    /// Whether the log has said that its HTTP rules also judge its waypoint.
    pub(crate) has_waypoint_warning: AtomicBool,
    workload_wait: Duration,
    waiting: Semaphore,
    /// Where its open plaintext connections come from.
    plaintext_sources: Mutex<HashSet<SocketAddr>>,
}

/// Why a connection could not wait for the control plane any longer.
#[derive(Debug, thiserror::Error)]
pub(crate) enum NotReady {
    #[error("the control plane has not sent {0} in {1:?}; CULVERT_WORKLOAD_WAIT sets the wait")]
    Mesh(Awaited, Duration),
    #[error("the CA has not issued this workload's certificate; see the identity log")]
    Certificate,
    #[error("{MAX_WAITING} connections are waiting for the control plane already")]
    TooManyWaiting,
}

impl LocalWorkload {
    pub(crate) fn new(
        serial: u64,
        uid: &str,
        netns: NetworkNamespace,
        receivers: Receivers,
        accounts: WorkloadAccounts,
        workload_wait: Duration,
    ) -> Self {
        Self {
            serial,
            uid: uid.into(),
            netns,
            receivers,
            accounts,
            removed: CancellationToken::new(),
            has_waypoint_warning: AtomicBool::new(false),
            workload_wait,
            waiting: Semaphore::new(MAX_WAITING),
            plaintext_sources: Mutex::default(),
        }
    }

    /// The view for a connection that the workload makes.
    pub(crate) async fn outbound_view(&self) -> Result<View, NotReady> {
        self.view(|awaited| *awaited == Awaited::Workload).await
    }

    /// The view for a connection to the workload, which has all of its policies.
    pub(crate) async fn inbound_view(&self) -> Result<View, NotReady> {
        self.view(|_| true).await
    }

    /// The same for a caller that has proved an identity.
    pub(crate) async fn mtls_view(&self) -> Result<View, NotReady> {
        self.view(|awaited| !matches!(awaited, Awaited::PeerAuthentication(_)))
            .await
    }

    async fn view(&self, matters: fn(&Awaited) -> bool) -> Result<View, NotReady> {
        let view = self.receivers.view();
        if !view.awaited().is_some_and(matters) {
            return Ok(view);
        }
        drop(view);
        // Boxed, so that the rare case does not enlarge every connection's task.
        Box::pin(async {
            let _permit = self.waiting_permit()?;
            let mut snapshots = self.receivers.snapshot.clone();
            let sent = snapshots.wait_for(|snapshot| !snapshot.awaited().is_some_and(matters));
            drop(timeout(self.workload_wait, sent).await);
            let view = self.receivers.view();
            match view.awaited().filter(|awaited| matters(awaited)) {
                Some(awaited) => Err(NotReady::Mesh(awaited.clone(), self.workload_wait)),
                None => Ok(view),
            }
        })
        .await
    }

    /// Waits for a view that passes `test`, for as long as a connection may wait for the control plane.
    pub(crate) async fn wait_until(&self, test: impl Fn(View) -> bool) -> Result<(), NotReady> {
        let _permit = self.waiting_permit()?;
        let Receivers {
            mut snapshot,
            mut registry,
            ..
        } = self.receivers.clone();
        let passed = async {
            while !test(self.receivers.view()) {
                tokio::select! {
                    Ok(()) = snapshot.changed() => {}
                    Ok(()) = registry.changed() => {}
                    else => return,
                }
            }
        };
        drop(timeout(self.workload_wait, passed).await);
        Ok(())
    }

    /// The workload's certificate, and a future that ends when it is replaced.
    pub(crate) async fn credentials(
        &self,
    ) -> Result<(Arc<Credentials>, impl Future<Output = ()> + use<>), NotReady> {
        let mut latest = self.receivers.credentials.clone();
        if latest.borrow().is_none() {
            let _permit = self.waiting_permit()?;
            let issued = latest.wait_for(Option::is_some);
            drop(Box::pin(timeout(self.workload_wait.max(CERTIFICATE_WAIT), issued)).await);
        }
        let credentials = latest.borrow_and_update().clone();
        let replaced = async move {
            if latest.changed().await.is_err() {
                std::future::pending().await
            }
        };
        Ok((credentials.ok_or(NotReady::Certificate)?, replaced))
    }

    fn waiting_permit(&self) -> Result<SemaphorePermit<'_>, NotReady> {
        self.waiting.try_acquire().map_err(|_| {
            self.accounts
                .outbound
                .settings
                .limits
                .hits
                .record(Limit::Waiting);
            NotReady::TooManyWaiting
        })
    }

    /// Notes a plaintext connection from `source` until the result is dropped.
    pub(crate) fn note_plaintext(self: &Arc<Self>, source: SocketAddr) -> PlaintextSource {
        let is_first = self.sources().insert(source);
        PlaintextSource(self.clone(), is_first.then_some(source))
    }

    /// Whether a dial from `source` could have the addresses of an open plaintext connection. The
    /// firewall would take it for that connection, and send it back to the proxy.
    pub(crate) fn has_plaintext_from(&self, source: impl FnOnce() -> Option<SocketAddr>) -> bool {
        // Usually there is none, and the system call for `source` is saved.
        let is_empty = self.sources().is_empty();
        !is_empty && source().is_some_and(|source| self.sources().contains(&source))
    }

    fn sources(&self) -> MutexGuard<'_, HashSet<SocketAddr>> {
        (self.plaintext_sources.lock()).unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct PlaintextSource(Arc<LocalWorkload>, Option<SocketAddr>);

impl Drop for PlaintextSource {
    fn drop(&mut self) {
        if let Some(source) = &self.1 {
            self.0.sources().remove(source);
        }
    }
}
