//! What all workers have in common.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use culvert_dns::{Hosts, Resolver, SearchList};
use culvert_handover::SharedListeners;
use culvert_identity::Revocations;
use culvert_net::{Limit, Throttle};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::warn;

use crate::accounts::ProcessLimits;
use crate::config::{ListenerKind, StreamRole};
use crate::forward::{Forward, ForwardHealth};
use crate::local_dials::LocalDials;
use crate::metrics::{HandoverMetrics, Telemetry};
use crate::sockets::Dialer;

/// The process's settings, counters and limits.
pub(crate) struct ProxyState {
    pub(crate) telemetry: Arc<Telemetry>,
    pub(crate) http_metrics: Arc<culvert_http::Metrics>,
    pub(crate) check_metrics: culvert_ext_authz::Metrics,
    pub(crate) failed_open_lines: Throttle,
    pub(crate) forwards: Vec<Arc<Forward>>,
    pub(crate) forward_health: Mutex<ForwardHealth>,
    pub(crate) limits: Arc<ProcessLimits>,
    pub(crate) dialer: Dialer,
    /// `None` if tunnels have no shortcut.
    pub(crate) local_dials: Option<LocalDials>,
    pub(crate) resolver: Option<Arc<Resolver>>,
    pub(crate) hosts: Hosts,
    /// The same for workloads' hostnames, which may be relative.
    pub(crate) workload_hosts: (Hosts, SearchList),
    pub(crate) revocations: Option<watch::Receiver<Arc<Revocations>>>,
    pub(crate) localhost_app_tunnel: bool,
    pub(crate) logs_verdicts: bool,
    pub(crate) stream_role: StreamRole,
    /// How many of the workers listen, and take connections even when the load is light.
    pub(crate) active_workers: usize,
    pub(crate) shortages: Throttle,
    pub(crate) response_baggage: bool,
    /// Whether workloads can appear after their addresses are in use.
    pub(crate) follows_xds: bool,
    pub(crate) drain_deadline: Duration,
    /// Cancelled when the proxy begins to drain.
    pub(crate) drain: CancellationToken,
    /// Cancelled when no successor will take the inspected connections.
    pub(crate) http_drain: CancellationToken,
    pub(crate) listeners: Arc<SharedListeners>,
    /// Hand-overs that are under way, in either direction. The workers outlast them.
    pub(crate) handovers: TaskTracker,
    pub(crate) handover_metrics: HandoverMetrics,
}

impl ProxyState {
    /// Reports that the process lacks the descriptors or the memory to take a connection.
    pub(crate) fn accept_failed(&self, kind: &ListenerKind, error: &io::Error) {
        self.limits
            .process
            .settings
            .limits
            .hits
            .record(Limit::Descriptors);
        if let Some(suppressed) = self.shortages.admit() {
            warn!(target: "proxy", listener = kind.name(), %error, suppressed, "cannot accept a connection");
        }
    }
}
