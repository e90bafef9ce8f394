//! A variant as Kubernetes objects, and whether this cluster can have it.

use std::net::Ipv4Addr;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::discovery::Node;
use super::namespaces::MeshLabels;
use super::pods::{self, BULK_PORT, HTTP_PORT, SETUP_DIR, User};
use super::{ClusterInfo, StudyFlags, sidecar};
use crate::load::{Generator, Load, Protocol};
use crate::place::Side;
use crate::plane::{
    Issuer, Overrides, Pair, Plane, Policy, PolicyContext, Proxy, Rule, Tunnel, Variant, istio,
};

/// The init container that holds a pod back until both ends' addresses are known.
pub(super) const SETUP: &str = "setup";

#[derive(Clone, Copy)]
pub(super) struct Manifests<'a> {
    pub(super) flags: &'a StudyFlags,
    pub(super) cluster_info: &'a ClusterInfo,
    pub(super) variant: &'a Variant,
}

impl Manifests<'_> {
    /// Fails, saying why, unless the variant can carry `load` here.
    pub(super) fn check(self, load: Load) -> Result<()> {
        let (variant, cluster_info) = (self.variant, self.cluster_info);
        let is_ours = match load {
            Load::Requests(it) => {
                it.generator == Generator::Loadgen
                    && it.protocol == Protocol::Http1
                    && !it.pinned
                    && it.is_built_in()
            }
            Load::Bulk(_) => true,
            _ => false,
        };
        ensure!(
            is_ours,
            "in a cluster, loads are loadgen's plain HTTP and bulk, to its own server; run this one on a machine"
        );
        ensure!(
            !variant.across_nodes || cluster_info.nodes.len() > 1,
            "only one node is in use; it needs two that take pods"
        );
        match variant.plane {
            Plane::None => {}
            Plane::Egress(_)
            | Plane::Waypoint(_)
            | Plane::Relay
            | Plane::Command(_)
            | Plane::Url(_)
            | Plane::Tunnel(Tunnel::WireguardGo) => {
                bail!("this plane runs only on one machine")
            }
            Plane::Tunnel(Tunnel::Cni) => {
                ensure!(
                    cluster_info.cni_encryption.is_some(),
                    "none of Cilium, Calico and kindnet is installed with WireGuard or IPsec on"
                );
                ensure!(variant.across_nodes, "a CNI encrypts only between nodes");
            }
            Plane::Tunnel(_) => ensure!(
                variant.clients == 1,
                "a tunnel joins two pods, so it takes no `pods`"
            ),
            Plane::Proxies(pair) => self.check_proxies(pair)?,
        }
        Ok(())
    }

    fn check_proxies(self, pair: Pair) -> Result<()> {
        ensure!(
            pair.overrides == Overrides::none() && pair.policy_files.is_none(),
            "`program`, `env`, `config` and policy files are for one machine"
        );
        ensure!(
            self.variant.clients == 1 || pair.policy.rule != Rule::SourceIp,
            "a source-IP rule admits one client, so it takes no `pods`"
        );
        let (is_installed, name) = match pair.server {
            Proxy::Culvert => return Ok(()),
            Proxy::FirstCulvert => bail!("this plane runs only on one machine"),
            Proxy::EnvoyHttp | Proxy::EnvoyTcp => {
                ensure!(
                    self.flags.envoy_image.is_some(),
                    "there is no image of Envoy; give --envoy-image"
                );
                return Ok(());
            }
            Proxy::Ztunnel => (self.cluster_info.ambient.is_some(), "Istio ambient"),
            Proxy::IstioSidecar => (
                self.cluster_info.istio_injection.is_some(),
                "Istio's sidecar injector",
            ),
            Proxy::Linkerd => (self.cluster_info.linkerd, "Linkerd"),
        };
        ensure!(is_installed, "{name} is not installed");
        ensure!(
            pair.mtls && !pair.access_log,
            "an installed mesh keeps its own settings, so it takes no `proxies`, `mtls` or `accessLog`"
        );
        let policy = Policy {
            admits_client: true,
            ..pair.policy
        };
        ensure!(
            pair.server != Proxy::Linkerd || policy == Policy::CLIENT_ONLY,
            "meshbench writes no Linkerd policy"
        );
        Ok(())
    }

    /// The pair of proxies, if they are those of an installed mesh.
    pub(super) fn installed(self) -> Option<Pair> {
        match self.variant.plane {
            Plane::Proxies(
                pair @ Pair {
                    server: Proxy::Ztunnel | Proxy::IstioSidecar | Proxy::Linkerd,
                    ..
                },
            ) => Some(pair),
            _ => None,
        }
    }

    /// The pair, if `side` has a sidecar that meshbench adds itself.
    pub(super) fn sidecar(self, side: Side) -> Option<Pair> {
        match self.variant.plane {
            Plane::Proxies(pair)
                if self.installed().is_none()
                    && (side == Side::Server || pair.client.is_some()) =>
            {
                Some(pair)
            }
            _ => None,
        }
    }

    pub(super) fn tunnel(self) -> Option<Tunnel> {
        match self.variant.plane {
            Plane::Tunnel(tunnel @ (Tunnel::Wireguard | Tunnel::Ipsec)) => Some(tunnel),
            _ => None,
        }
    }

    pub(super) fn node(&self, side: Side) -> &Node {
        &self.cluster_info.nodes[usize::from(side == Side::Server && self.variant.across_nodes)]
    }

    /// Where a CNI encrypts between nodes, only the nodes' own network gives a plain baseline.
    fn is_on_host_network(self) -> bool {
        self.variant.plane == Plane::None
            && self.variant.across_nodes
            && self.cluster_info.cni_encryption.is_some()
    }

    /// Whether the wire to watch is the node's, and not the pod's.
    pub(super) fn is_tapped_at_node(self) -> bool {
        self.is_on_host_network() || self.variant.plane == Plane::Tunnel(Tunnel::Cni)
    }

    /// Sidecar meshes tell their own traffic by its Service.
    pub(super) fn has_service(self) -> bool {
        self.installed()
            .is_some_and(|pair| pair.server != Proxy::Ztunnel)
    }

    /// Joins the variant's mesh, and stays out of the others even where they take every namespace.
    pub(super) fn mesh_labels(self) -> MeshLabels {
        let mut mesh_labels = no_mesh();
        let MeshLabels {
            labels,
            annotations,
        } = &mut mesh_labels;
        match self.installed() {
            Some(Pair {
                server: Proxy::Ztunnel,
                ..
            }) => {
                labels.insert("istio.io/dataplane-mode".into(), "ambient".into());
            }
            Some(Pair {
                server: Proxy::IstioSidecar,
                ..
            }) => {
                labels.remove("istio-injection");
                labels.extend(self.cluster_info.istio_injection.clone());
            }
            Some(Pair { policy, .. }) => {
                let inbound = if policy.admits_client {
                    "all-authenticated"
                } else {
                    "deny"
                };
                annotations.insert("linkerd.io/inject".into(), "enabled".into());
                annotations.insert(
                    "config.linkerd.io/default-inbound-policy".into(),
                    inbound.into(),
                );
                // As the Service's port name tells Istio, this one is not HTTP.
                annotations.insert(
                    "config.linkerd.io/opaque-ports".into(),
                    BULK_PORT.to_string(),
                );
            }
            None => {}
        }
        mesh_labels
    }

    pub(super) fn objects(self, namespace: &str) -> Vec<Value> {
        let flags = &self.flags.common;
        let watcher = || pods::idle_container(flags, User::Root(&["NET_RAW"]));
        let mut objects = vec![
            pods::pod(
                namespace,
                "server",
                self.spec(Side::Server, pods::echo_server(flags)),
            ),
            pods::clients(
                namespace,
                self.variant.clients,
                self.spec(Side::Client, watcher()),
            ),
        ];
        if self.is_tapped_at_node() {
            let mut spec = pods::spec(
                flags,
                "client",
                Some(&self.node(Side::Client).name),
                watcher(),
            );
            spec["hostNetwork"] = true.into();
            objects.push(pods::pod(namespace, "tap", spec));
        }
        if self.has_service() {
            objects.push(json!({
                "apiVersion": "v1",
                "kind": "Service",
                "metadata": {"name": "server", "namespace": namespace},
                "spec": {
                    "selector": {"app": "server"},
                    "ports": [{"name": "http", "port": HTTP_PORT}, {"name": "tcp", "port": BULK_PORT}],
                },
            }));
        }
        objects
    }

    fn spec(self, side: Side, app: Value) -> Value {
        let flags = &self.flags.common;
        let mut spec = pods::spec(flags, side.name(), Some(&self.node(side).name), app.clone());
        // Injected proxies prove their identity with the token.
        spec["automountServiceAccountToken"] = self.has_service().into();
        if self.is_on_host_network() {
            spec["hostNetwork"] = true.into();
        }
        let mounts = json!([{"name": SETUP, "mountPath": SETUP_DIR}]);
        let setup = |user| {
            let mut setup = pods::container(
                SETUP,
                &flags.image("meshbench"),
                &["meshbench", "agent", "setup"],
                user,
            );
            setup["stdin"] = true.into();
            setup["stdinOnce"] = true.into();
            setup
        };
        if self.tunnel().is_some() {
            spec["initContainers"] = json!([setup(User::Root(&["NET_ADMIN"]))]);
        } else if let Some(pair) = self.sidecar(side) {
            let (mut setup, mut proxy) = (
                setup(User::Proxy),
                sidecar::container(self.flags, side, pair),
            );
            setup["volumeMounts"] = mounts.clone();
            proxy["volumeMounts"] = mounts;
            spec["initContainers"] = json!([setup, sidecar::capture(flags)]);
            spec["containers"] = json!([app, proxy]);
            spec["volumes"] = json!([{"name": SETUP, "emptyDir": {"medium": "Memory"}}]);
        }
        spec
    }

    /// Istio's resources, for the variants that are Istio's.
    pub(super) fn policies(
        self,
        issuer: &Issuer,
        namespace: &str,
        client: Ipv4Addr,
    ) -> Result<Vec<Value>> {
        match self
            .installed()
            .filter(|pair| pair.server != Proxy::Linkerd)
        {
            Some(pair) => {
                let policy_context = PolicyContext {
                    client,
                    namespace,
                    issuer,
                };
                Ok(serde_saphyr::from_multiple(&istio::resources(
                    policy_context,
                    pair,
                )?)?)
            }
            None => Ok(Vec::new()),
        }
    }
}

pub(super) fn no_mesh() -> MeshLabels {
    let owned = |(key, value): (&str, &str)| (key.to_owned(), value.to_owned());
    MeshLabels {
        labels: [
            ("istio.io/dataplane-mode", "none"),
            ("istio-injection", "disabled"),
        ]
        .map(owned)
        .into(),
        annotations: [("linkerd.io/inject", "disabled")].map(owned).into(),
    }
}
