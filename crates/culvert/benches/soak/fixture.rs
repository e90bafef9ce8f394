//! `shop/web` on one node, and `foo/store` with its applications on another.

use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio_util::sync::DropGuard;

use crate::applications::{self, HTTP_PORTS};
use crate::harness::authorization;
use crate::harness::cluster::{AppPod, Cluster, Node};
use crate::harness::kube::Kube;

pub(crate) const HOSTS: [u8; 2] = [101, 102];

type Variables = &'static [(&'static str, &'static str)];

pub(crate) struct Fixture {
    nodes: Mutex<[Node; 2]>,
    variables: Variables,
    pub(crate) web: AppPod,
    pub(crate) store: AppPod,
    pub(crate) kube: Kube,
    pub(crate) cluster: Cluster,
    _applications: DropGuard,
}

impl Fixture {
    pub(crate) fn start(variables: Variables) -> Self {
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
            nodes: Mutex::new(nodes),
            variables,
            web,
            store,
            kube,
            cluster,
            _applications,
        }
    }

    /// The client's, and the server's.
    pub(crate) fn nodes(&self) -> MutexGuard<'_, [Node; 2]> {
        self.nodes.lock().unwrap()
    }

    /// Starts a successor to a node's proxy in the pod at `host`, and returns the one that it is to replace.
    pub(crate) fn start_successor(&self, index: usize, host: u8) -> Node {
        let name = format!("node-{}", HOSTS[index]);
        let variables = [self.variables, &[("NODE_NAME", name.as_str())]].concat();
        let successor = self.kube.launch(&self.cluster, host, &variables);
        let successor = successor.serve(&[[&self.web, &self.store][index]]);
        std::mem::replace(&mut self.nodes()[index], successor)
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
        self.nodes()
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
