//! One workload on one worker: its connections and its tunnels.

use std::cell::{Cell, RefCell};
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use culvert_hbone::Pool;
use culvert_mesh::{Awaited, HboneTarget, ServiceName, View};
use culvert_net::Tasks;
use culvert_net::waker::park;
use culvert_policy::Scratch;
use futures_util::FutureExt;
use slab::Slab;
use socket2::{Domain, Socket, Type};
use tokio::net::TcpStream;
use tokio::task::yield_now;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span};

use super::local::LocalWorkload;
use super::non_mesh::NonMeshCache;
use super::pool_key::PoolKey;
use crate::metrics::{ConnectionLog, OpenConnection};
use crate::sockets::Dial;
use crate::state::ProxyState;

/// A next hop, the tunnel to it, and the service and port beyond another network's gateway.
type ProviderKey = (
    SocketAddr,
    Option<HboneTarget>,
    Option<(Arc<ServiceName>, u16)>,
);

/// The pause between two looks for tunnels to departed workloads, however often the mesh changes.
const EVICTION_PAUSE: Duration = Duration::from_millis(500);

/// One workload's part of one worker.
pub(crate) struct WorkloadState {
    pub(crate) proxy: Arc<ProxyState>,
    pub(crate) local: Arc<LocalWorkload>,
    /// The worker's index.
    pub(crate) worker: usize,
    pub(crate) pool: Pool<PoolKey>,
    /// Its connections to its external authorizer, by their next hop and their tunnel.
    pub(crate) provider_pool: culvert_ext_authz::Pool<ProviderKey>,
    /// For authorizing connections, which have no tokens to remember.
    pub(crate) scratch: RefCell<Scratch>,
    pub(crate) non_mesh: NonMeshCache,
    dns_cache: RefCell<culvert_dns::Cache>,
    /// Cancelled when the proxy begins to drain.
    pub(crate) drain: CancellationToken,
    /// Cancelled when inspected connections are to end, since no successor will take them.
    pub(crate) http_drain: CancellationToken,
    /// What a drain waits for, and the pod's removal ends.
    pub(crate) tasks: Tasks,
    /// Each with its task, for [`Self::start_leaving`] to wake.
    connections: RefCell<Slab<(Rc<ConnectionLog>, Option<Waker>)>>,
    is_leaving: Cell<bool>,
}

impl WorkloadState {
    pub(crate) fn new(
        proxy: Arc<ProxyState>,
        local: Arc<LocalWorkload>,
        worker: usize,
        drain: CancellationToken,
    ) -> Self {
        Self {
            http_drain: proxy.http_drain.child_token(),
            proxy,
            local,
            worker,
            pool: Pool::default(),
            provider_pool: Default::default(),
            scratch: Scratch::with_token_cache(0).into(),
            non_mesh: NonMeshCache::default(),
            dns_cache: RefCell::default(),
            drain,
            tasks: Tasks::default(),
            connections: RefCell::default(),
            is_leaving: Cell::new(false),
        }
    }

    /// Starts one of the workload's tasks, whose log lines belong to `span`.
    pub(crate) fn spawn(&self, span: Span, task: impl Future<Output = ()> + 'static) {
        // Even a disabled span takes room, which an idle connection should not pay for.
        match span.is_disabled() {
            true => self.tasks.spawn(task),
            false => self.tasks.spawn(task.boxed_local().instrument(span)),
        }
    }

    /// Connects to `destination` from the workload's network namespace.
    pub(crate) async fn dial(&self, destination: SocketAddr, kind: Dial) -> io::Result<TcpStream> {
        let dialer = self.proxy.dialer;
        dialer.dial(&self.local, destination, kind).await
    }

    /// Lists `log` among the open connections until the result is dropped.
    pub(crate) fn register(self: &Rc<Self>, log: ConnectionLog) -> ConnectionGuard {
        let log = Rc::new(log);
        ConnectionGuard {
            key: self.connections.borrow_mut().insert((log.clone(), None)),
            workload: self.clone(),
            log,
        }
    }

    pub(crate) fn connection_count(&self) -> usize {
        self.connections.borrow().len()
    }

    pub(crate) fn connections(&self) -> Vec<OpenConnection> {
        let connections = self.connections.borrow();
        connections
            .iter()
            .map(|(_, (log, _))| log.describe())
            .collect()
    }

    /// Has each connection, open or to come, make itself ready to be handed over.
    pub(crate) async fn start_leaving(&self) {
        /// Tasks that are woken in one go. Traffic waits behind them.
        const AT_ONCE: usize = 128;
        if !self.is_leaving.replace(true) {
            let tasks = Vec::from_iter(
                (self.connections.borrow_mut().iter_mut()).filter_map(|(_, (_, task))| task.take()),
            );
            for tasks in tasks.chunks(AT_ONCE) {
                tasks.iter().for_each(Waker::wake_by_ref);
                // Tasks run in the order in which they were woken.
                yield_now().await;
            }
        }
        // A stream to an authorizer cannot move, and would hold its tunnel back.
        self.provider_pool.clear();
    }

    /// Keeps the pool fresh until the pod is removed, and then cuts everything.
    pub(crate) async fn maintain_pool(&self) {
        let receivers = &self.local.receivers;
        let (mut credentials, mut registry) =
            (receivers.credentials.clone(), receivers.registry.clone());
        credentials.mark_unchanged();
        // New connections use new certificates and roots at once.
        let renewals = async {
            while credentials.changed().await.is_ok() {
                self.pool.retire(|_| true);
                self.provider_pool.clear();
            }
        };
        // A deleted pod cannot say goodbye.
        let evictions = async {
            while registry.changed().await.is_ok() {
                let mesh = registry.borrow_and_update().clone();
                self.pool.retire(|key| key.has_left(&mesh));
                drop(mesh);
                sleep(EVICTION_PAUSE).await;
            }
        };
        let upkeep = async { tokio::join!(renewals, evictions, std::future::pending::<()>()) };
        self.local.removed.run_until_cancelled(upkeep).await;
        self.tasks.abort();
        self.provider_pool.clear();
        self.pool.abort();
    }
}

impl culvert_dns::PodContext for WorkloadState {
    fn view(&self) -> Option<View> {
        Some(self.local.receivers.view()).filter(|view| view.awaited() != Some(&Awaited::Workload))
    }

    fn hosts(&self) -> Option<&culvert_dns::Hosts> {
        Some(&self.proxy.hosts)
    }

    fn cache(&self) -> Option<&RefCell<culvert_dns::Cache>> {
        Some(&self.dns_cache)
    }

    fn shares_sockets(&self) -> bool {
        self.proxy.listeners.are_shared()
    }
}

impl culvert_dns::SocketFactory for WorkloadState {
    fn socket(&self, domain: Domain, kind: Type) -> io::Result<Socket> {
        self.proxy.dialer.marked(&self.local.netns, domain, kind)
    }
}

/// An open connection's log, and its place in the list.
pub(crate) struct ConnectionGuard {
    pub(crate) workload: Rc<WorkloadState>,
    pub(crate) log: Rc<ConnectionLog>,
    /// No other open connection of the workload has it.
    pub(crate) key: usize,
}

impl ConnectionGuard {
    /// Ready once the workload [has started to leave](WorkloadState::start_leaving).
    pub(crate) fn poll_leaving(&self, cx: &Context<'_>) -> Poll<()> {
        if self.workload.is_leaving.get() {
            return Poll::Ready(());
        }
        park(&mut self.workload.connections.borrow_mut()[self.key].1, cx);
        Poll::Pending
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        self.workload.connections.borrow_mut().remove(self.key);
    }
}

/// A number that no other span of this process has. A span's fields are computed only if it is
/// enabled, so workers share this counter only at `debug`.
pub(crate) fn next_span_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
