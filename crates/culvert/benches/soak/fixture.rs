//! `shop/web` on one node, and `foo/store` with its applications on another.

use std::net::SocketAddr;
use std::time::Duration;

use tokio_util::sync::DropGuard;

use crate::applications::{self, HTTP_PORTS};
use crate::harness::authorization;
use crate::harness::cluster::{AppPod, Cluster, Node};
use crate::harness::kube::Kube;

pub(crate) const HOSTS: [u8; 2] = [101, 102];

pub(crate) struct Fixture {
    /// The client's, and the server's.
    pub(crate) nodes: [Node; 2],
    pub(crate) web: AppPod,
    pub(crate) store: AppPod,
    pub(crate) kube: Kube,
    pub(crate) cluster: Cluster,
    _applications: DropGuard,
}

impl Fixture {
    pub(crate) fn start(variables: &[(&str, &str)]) -> Self {
        let cluster = Cluster::new();
        let kube = Kube::start(&cluster);
        let (web, store) = (
            cluster.member("shop", "web", 1),
            cluster.member("foo", "store", 2),
        );
        kube.label(HOSTS[0], "shop", "web", "{app: web}");
        kube.label(HOSTS[1], "foo", "store", "{app: store}");
        kube.apply(&http_rule(0));
        let _applications = store.pod.enter(applications::start);
        let nodes = [(HOSTS[0], &web), (HOSTS[1], &store)]
            .map(|(host, member)| kube.launch(&cluster, host, variables).serve(&[member]));
        Self {
            nodes,
            web,
            store,
            kube,
            cluster,
            _applications,
        }
    }

    pub(crate) fn address(&self, port: u16) -> SocketAddr {
        (self.store.pod.ipv4(), port).into()
    }

    /// Runs `load` in the client's pod.
    pub(crate) fn as_client<T: Send>(&self, load: impl AsyncFnOnce() -> T + Send) -> T {
        self.web.pod.enter(|| applications::block_on(load()))
    }

    /// Of both proxies' workers.
    pub(crate) fn cpu_time(&self) -> Duration {
        self.nodes
            .iter()
            .flat_map(|node| node.proxy.cpu_times("worker").into_values())
            .sum()
    }
}

/// Denies `/admin` on the HTTP ports, and a path that differs with each `version`.
pub(crate) fn http_rule(version: u64) -> String {
    let [one, two] = HTTP_PORTS;
    let operation = format!("{{ports: ['{one}', '{two}'], paths: [/admin, /v{version}]}}");
    authorization(
        "deny",
        &format!("{{action: DENY, rules: [{{to: [{{operation: {operation}}}]}}]}}"),
    )
}
