//! Where the process is in its life.

use culvert_control::{Health, KubeHealth};
use tokio::sync::watch;
use tracing::{info, warn};

pub(crate) const KUBE_WATCH: &str = "policies and pods, from the Kubernetes API";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Not ready, for lack of this.
    Pending(&'static str),
    Ready,
    /// The last phase.
    Draining,
}

/// Clones share the phase.
#[derive(Clone)]
pub(crate) struct Readiness {
    phase: watch::Sender<Phase>,
    workers: usize,
    health: watch::Receiver<Health>,
}

impl Readiness {
    pub(crate) fn new(workers: usize, health: watch::Receiver<Health>) -> Self {
        let phase = watch::Sender::new(Phase::Pending("listeners"));
        Self {
            phase,
            workers,
            health,
        }
    }

    pub(crate) fn phase(&self) -> Phase {
        match *self.phase.borrow() {
            // Pods are served, but a rollout must not go on to take the next node's HTTP rules away.
            Phase::Ready if self.health.borrow().kube == Some(KubeHealth::Unsynced) => {
                Phase::Pending(KUBE_WATCH)
            }
            phase => phase,
        }
    }

    pub(crate) fn wait_for(&self, what: &'static str) {
        self.enter(Phase::Pending(what));
    }

    pub(crate) fn set_ready(&self) {
        match (self.enter(Phase::Ready), self.phase()) {
            (true, Phase::Ready) => {
                info!(target: "startup", version = env!("CARGO_PKG_VERSION"), workers = self.workers, "ready")
            }
            (true, Phase::Pending(pending)) => {
                warn!(target: "startup", pending, "serving, but not ready")
            }
            _ => {}
        }
    }

    pub(crate) fn start_drain(&self) {
        self.enter(Phase::Draining);
    }

    /// Resolves once somebody has asked for a drain.
    pub(crate) async fn draining(&self) {
        let mut phases = self.phase.subscribe();
        drop(phases.wait_for(|phase| *phase == Phase::Draining).await);
    }

    fn enter(&self, next: Phase) -> bool {
        self.phase.send_if_modified(|phase| {
            *phase != Phase::Draining && std::mem::replace(phase, next) != next
        })
    }
}
