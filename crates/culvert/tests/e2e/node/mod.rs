//! The node proxy against a scripted istiod and scripted CNI agents.

mod certificates;
mod dns;
mod dump;
mod entries;
mod networks;
mod outages;
mod own_pod;
mod pods;
mod policy;
mod request_metrics;
mod restarts;
mod sandwich;
mod secrets;
mod shortcut;
mod sidecar;
mod socks5;
mod strain;
mod traffic;

use crate::harness::cluster::{AppPod, Cluster, Node};

const OPENED: &str = "istio_tcp_connections_opened_total";

/// `shop/web` on one node, and `foo/httpbin` on another.
struct TwoNodes {
    near: Node,
    far: Node,
    web: AppPod,
    httpbin: AppPod,
    cluster: Cluster,
}

impl TwoNodes {
    fn start() -> Self {
        Self::with(&[])
    }

    fn with(variables: &[(&str, &str)]) -> Self {
        let cluster = Cluster::new();
        let web = cluster.member("shop", "web", 1);
        let httpbin = cluster.member("foo", "httpbin", 2);
        Self {
            near: cluster.launch(101, variables).serve(&[&web]),
            far: cluster.launch(102, variables).serve(&[&httpbin]),
            web,
            httpbin,
            cluster,
        }
    }
}

/// Runs `disturbance` while `client` makes one connection after another to `server`.
fn under_load(client: &AppPod, server: &AppPod, disturbance: impl FnOnce(&dyn Fn())) {
    crate::harness::under_load(|| drop(client.visit(server)), disturbance);
}
