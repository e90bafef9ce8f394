//! One thread of the data path, and all that its connections share.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use culvert_control::Receivers;
use culvert_hbone::{Pool, Settings};
use culvert_mesh::View;
use culvert_policy::Scratch;
use tokio::net::TcpStream;
use tokio::task::spawn_local;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::warn;

use super::admissions::Admissions;
use super::sockets::Dialler;
use super::{inbound, outbound, tunnels};
use crate::config::Role;
use crate::inspect;
use crate::telemetry::{Telemetry, Throttle};

/// What all workers have in common.
pub(super) struct Shared {
    pub(super) receivers: Receivers,
    pub(super) telemetry: Arc<Telemetry>,
    pub(super) inspection: Arc<inspect::Metrics>,
    pub(super) settings: Arc<Settings>,
    pub(super) dialler: Dialler,
    pub(super) admissions: Admissions,
    pub(super) shortages: Throttle,
    pub(super) response_baggage: bool,
    pub(super) drain_deadline: Duration,
}

pub(super) struct Worker {
    pub(super) shared: Arc<Shared>,
    pub(super) pool: Pool<outbound::PoolKey>,
    /// For judging connections, which have no tokens to remember.
    pub(super) scratch: RefCell<Scratch>,
    /// Cancelled when the proxy begins to drain.
    pub(super) drain: CancellationToken,
    /// The connections that a drain waits for.
    tasks: TaskTracker,
}

impl Worker {
    /// Serves what `feed` brings until it returns, and then what is open until the drain deadline.
    pub(super) async fn run(
        shared: Arc<Shared>,
        drain: CancellationToken,
        feed: impl AsyncFnOnce(Rc<Self>),
    ) {
        let worker = Rc::new(Self {
            shared,
            pool: Pool::default(),
            scratch: Scratch::with_token_cache(0).into(),
            drain,
            tasks: TaskTracker::new(),
        });
        spawn_local(worker.clone().follow_credentials());
        feed(worker.clone()).await;

        worker.tasks.close();
        let finished = async {
            worker.tasks.wait().await;
            worker.pool.close().await;
        };
        let _ = timeout(worker.shared.drain_deadline, finished).await;
    }

    /// Starts to serve a connection.
    pub(super) fn take(self: &Rc<Self>, socket: TcpStream, source: SocketAddr, role: Arc<Role>) {
        let worker = self.clone();
        match *role {
            Role::Forward(_) | Role::Outbound => {
                self.spawn(outbound::serve(worker, socket, source, role))
            }
            Role::Hbone => self.spawn(tunnels::serve(worker, socket, source)),
            Role::CapturedPlaintext => {
                self.spawn(inbound::serve_plaintext(worker, socket, source, None))
            }
            Role::Plaintext(port) => {
                self.spawn(inbound::serve_plaintext(worker, socket, source, Some(port)))
            }
        }
    }

    /// Reports that the process lacks the descriptors or the memory to take a connection.
    pub(super) fn lost(&self, role: &Role, error: &io::Error) {
        if let Some(suppressed) = self.shared.shortages.admit() {
            warn!(target: "proxy", listener = role.name(), %error, suppressed, "cannot accept a connection");
        }
    }

    pub(super) fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        spawn_local(self.tasks.track_future(task));
    }

    pub(super) fn view(&self) -> View {
        self.shared.receivers.view()
    }

    /// Has new connections use new certificates and roots at once.
    async fn follow_credentials(self: Rc<Self>) {
        let mut credentials = self.shared.receivers.credentials.clone();
        while credentials.changed().await.is_ok() {
            self.pool.retire(|_| true);
        }
    }
}
