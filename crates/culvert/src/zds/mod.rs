//! ZDS: Istio's CNI agent hands over the network namespace of each pod on the node.
//!
//! The agent sends a new pod only to the proxy that connected last, and does not send it again when
//! that proxy goes. So a proxy that cannot enforce policy yet stays away while another one serves
//! the node, and a proxy that serves it asks for the pods that it has missed.

mod missed;
mod pod_table;
mod predecessor;
mod session;
mod socket;

use std::convert::Infallible;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use culvert_control::{Health, KubeHealth};
use culvert_proxy::NetworkNamespace;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::warn;

pub(crate) use self::pod_table::{PODS_STARTED, PodStatuses, PodTable};
use self::predecessor::Predecessor;
use self::session::{Ended, Session};
use crate::readiness::Readiness;

const FIRST_REDIAL: Duration = Duration::from_millis(10);
/// A dial costs nothing, and no pod can start on the node until one succeeds.
const LAST_REDIAL: Duration = Duration::from_secs(1);

const AGENT: &str = "the CNI agent's list of pods";

/// Follows the agent at `path`. Pods go on being served while it is away.
pub(crate) async fn follow(
    path: &Path,
    pod_table: &mut PodTable,
    readiness: &Readiness,
    mut health: watch::Receiver<Health>,
) -> Result<Infallible> {
    let home = NetworkNamespace::home()
        .context("cannot open the proxy's own network namespace in /proc")?;
    let can_enforce = |health: &Health| health.kube != Some(KubeHealth::Unsynced);
    let (mut pause, mut last_error) = (FIRST_REDIAL, None);
    let mut predecessor = Some(Predecessor::default());
    loop {
        predecessor.take_if(|_| can_enforce(&health.borrow()));
        if predecessor.is_none() {
            readiness.wait_for(AGENT);
        }
        let mut session = Session::new(path, pod_table, &home, predecessor.as_mut());
        let Err(ended) = session.run(readiness).await;
        if session.has_snapshot() {
            (pause, last_error, predecessor) = (FIRST_REDIAL, None, None);
            readiness.wait_for(AGENT);
        }
        match (ended, &predecessor) {
            (Ended::Deferred, Some(predecessor)) => tokio::select! {
                () = predecessor.may_have_gone() => {}
                Ok(_) = health.wait_for(can_enforce) => {}
            },
            (Ended::Deferred, None) => {}
            (Ended::Io(error), _) => {
                if last_error.replace(error.kind()) != Some(error.kind()) {
                    warn!(target: "zds", path = %path.display(), %error, "no connection to the CNI agent; will try again");
                }
                sleep(pause).await;
                pause = LAST_REDIAL.min(pause * 2);
            }
        }
    }
}
