//! Metrics over HBONE: a node proxy as the proxy of its own pod.

use std::convert::Infallible;
use std::future::pending;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Result;
use culvert_control::WorkloadManager;
use culvert_mesh::{InboundPorts, Registry};
use culvert_proxy::{ProxyHandle, WorkloadGuard};
use tokio::sync::watch;
use tracing::warn;

use crate::config::OwnPod;
use crate::log;

/// Takes tunnels to the metrics port until it is dropped, under the pod's own identity and policies.
///
/// It starts once the mesh says that the pod takes HBONE. Until then no caller would send any, and it
/// costs no certificate.
pub(crate) async fn serve(
    pod: Option<&OwnPod>,
    mut registry: watch::Receiver<Arc<Registry>>,
    workloads: WorkloadManager,
    proxy: Arc<ProxyHandle>,
) -> Infallible {
    let Some(pod) = pod else {
        return pending().await;
    };
    let takes_hbone = |mesh: &Arc<Registry>| {
        let mut named = mesh.workloads_named(&pod.info.name).iter();
        named.any(|it| it.hbone && it.identity.namespace() == pod.info.namespace)
    };
    drop(registry.wait_for(takes_hbone).await);
    let _served = start(pod, workloads, &proxy).await.inspect_err(|error| {
        warn!(target: "startup", error = format!("{error:#}"), "cannot serve metrics over HBONE");
    });
    pending().await
}

async fn start(
    pod: &OwnPod,
    workloads: WorkloadManager,
    proxy: &ProxyHandle,
) -> Result<WorkloadGuard> {
    let mut metrics = pod.metrics;
    if metrics.ip().is_unspecified() {
        metrics.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    let ports = InboundPorts::Listed([(metrics.port(), Some(metrics))].into());
    let receivers = (workloads.add_with(pod.uid.clone(), pod.info.clone(), ports.into())).await?;
    let served = proxy.serve_own_pod(pod.hbone, receivers).await?;
    for &(name, address) in &served.listeners {
        log::listening(name, address);
    }
    Ok(served)
}
