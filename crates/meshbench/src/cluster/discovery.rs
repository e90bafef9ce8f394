//! What a cluster offers: its nodes, and the meshes and encryption that are installed. Only reads.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::api::{items, text};
use super::kubectl::Kubectl;
use super::pods::image_id;
use crate::plane::{Pair, Plane, Proxy, Tunnel};

/// A verb, an API group and a resource.
type Permission = (&'static str, &'static str, &'static str);

/// To make pods, drive them and remove them.
pub(super) const POD_PERMISSIONS: &[Permission] = &[
    ("create", "", "namespaces"),
    ("get", "", "namespaces"),
    ("list", "", "namespaces"),
    ("watch", "", "namespaces"),
    ("delete", "", "namespaces"),
    ("create", "", "serviceaccounts"),
    ("create", "", "pods"),
    ("get", "", "pods"),
    ("list", "", "pods"),
    ("create", "", "pods/exec"),
    ("list", "", "events"),
    ("create", "batch", "jobs"),
];
const STUDY_PERMISSIONS: &[Permission] = &[
    ("create", "", "pods/attach"),
    ("list", "", "nodes"),
    ("get", "", "nodes/proxy"),
    ("list", "", "configmaps"),
    ("list", "apps", "daemonsets"),
    (
        "list",
        "admissionregistration.k8s.io",
        "mutatingwebhookconfigurations",
    ),
];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct ClusterInfo {
    pub(crate) context: String,
    pub(crate) version: String,
    /// The client's, and then the server's when it is on another.
    pub(crate) nodes: Vec<Node>,
    pub(crate) ambient: Option<NodeProxy>,
    /// The label that has Istio inject sidecars into a namespace.
    pub(super) istio_injection: Option<(String, String)>,
    pub(super) linkerd: bool,
    /// Which network plugin encrypts between nodes, and how.
    pub(crate) cni_encryption: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Node {
    pub(crate) name: String,
    pub(super) address: String,
    pub(crate) kernel: String,
    pub(crate) cores: usize,
    /// Nodes that are containers on one machine share this value.
    boot_id: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct NodeProxy {
    name: String,
    pub(crate) image: String,
    pub(super) image_id: String,
}

/// Fails unless the cluster answers and grants `permissions` in every namespace. Returns its version.
pub(super) fn check_access(kubectl: &Kubectl, permissions: &[Permission]) -> Result<String> {
    let version: Value = serde_json::from_str(&kubectl.raw("/version")?)?;
    let question = |(verb, group, resource): &Permission| {
        let (resource, subresource) = resource.split_once('/').unwrap_or((resource, ""));
        json!({
            "apiVersion": "authorization.k8s.io/v1",
            "kind": "SelfSubjectAccessReview",
            "spec": {"resourceAttributes": {"verb": verb, "group": group, "resource": resource, "subresource": subresource}},
        })
    };
    let answers = kubectl.create(&Vec::from_iter(permissions.iter().map(question)))?;
    let missing = (permissions.iter().zip(answers))
        .filter(|(_, answer)| answer["status"]["allowed"] != true)
        .map(|((verb, _, resource), _)| format!("{verb} {resource}"));
    let missing = Vec::from_iter(missing).join(", ");
    ensure!(
        missing.is_empty(),
        "the user of the context {:?} lacks these rights: {missing}. \
         Ask the cluster's administrator for a ClusterRole that has them, such as deploy/meshbench/clusterrole.yaml",
        kubectl.context
    );
    Ok(text(&version["gitVersion"]).to_owned())
}

impl ClusterInfo {
    /// `wanted` names the nodes, or is empty.
    pub(crate) fn discover(kubectl: &Kubectl, wanted: &[String]) -> Result<Self> {
        let version = check_access(kubectl, &[POD_PERMISSIONS, STUDY_PERMISSIONS].concat())?;
        let objects = [
            kubectl.list(&[
                "nodes,daemonsets,mutatingwebhookconfigurations",
                "--all-namespaces",
            ])?,
            kubectl.list(&[
                "configmaps",
                "--all-namespaces",
                "--field-selector=metadata.name=cilium-config",
            ])?,
        ];
        let mut cluster_info = Self::of(&objects.concat(), wanted)?;
        cluster_info.ambient = node_proxy(kubectl, &cluster_info.nodes)?;
        Ok(Self {
            context: kubectl.context.clone(),
            version,
            ..cluster_info
        })
    }

    /// A cluster with everything, for a dry run.
    pub(crate) fn placeholder(wanted: &[String]) -> Self {
        let placeholders = ["NODE-1", "NODE-2"].map(str::to_owned);
        let names = if wanted.is_empty() {
            &placeholders
        } else {
            wanted
        };
        let node = |name: &String| Node {
            name: name.clone(),
            ..Node::default()
        };
        Self {
            nodes: names.iter().map(node).collect(),
            ambient: Some(NodeProxy {
                name: "if installed".to_owned(),
                ..NodeProxy::default()
            }),
            istio_injection: Some(("istio-injection".to_owned(), "enabled".to_owned())),
            linkerd: true,
            ..Self::default()
        }
    }

    /// All but the node proxy, from API objects.
    pub(super) fn of(objects: &[Value], wanted: &[String]) -> Result<Self> {
        let kind = |kind: &'static str| objects.iter().filter(move |it| it["kind"] == kind);
        let nodes = choose(&Vec::from_iter(kind("Node")), wanted)?;
        let webhooks =
            || kind("MutatingWebhookConfiguration").flat_map(|it| items(&it["webhooks"]));
        // The default revision's hook comes first. Each demands one label, in its first expression.
        let hooks = [
            "namespace.sidecar-injector.istio.io",
            "rev.namespace.sidecar-injector.istio.io",
        ];
        let istio_injection = hooks.into_iter().find_map(|name| {
            let mut demands = (webhooks().filter(|hook| hook["name"] == name))
                .map(|hook| &hook["namespaceSelector"]["matchExpressions"][0]);
            let demand = demands.find(|demand| demand["operator"] == "In")?;
            Some((
                text(&demand["key"]).to_owned(),
                text(&demand["values"][0]).to_owned(),
            ))
        });

        let cilium = |key| kind("ConfigMap").any(|it| it["data"][key] == "true");
        let has_key = |node: &&Value| {
            !text(&node["metadata"]["annotations"]["projectcalico.org/WireguardPublicKey"])
                .is_empty()
        };
        let mut kindnet = (kind("DaemonSet")
            .filter(|it| it["metadata"]["labels"]["k8s-app"] == "kindnet"))
        .flat_map(|it| items(&it["spec"]["template"]["spec"]["containers"]))
        .flat_map(|it| items(&it["command"]).chain(items(&it["args"])))
        .map(|word| text(word).trim_start_matches('-'));
        let encryption = [
            (cilium("enable-wireguard"), "Cilium, WireGuard"),
            (cilium("enable-ipsec"), "Cilium, IPsec"),
            (nodes.iter().all(has_key), "Calico, WireGuard"),
            (
                kindnet.any(|flag| matches!(flag, "ipsec-overlay" | "ipsec-overlay=true")),
                "kindnet, IPsec",
            ),
        ];
        Ok(Self {
            istio_injection,
            linkerd: webhooks().any(|hook| hook["name"] == "linkerd-proxy-injector.linkerd.io"),
            cni_encryption: encryption
                .into_iter()
                .find(|(is_on, _)| *is_on)
                .map(|(_, name)| name.to_owned()),
            nodes: nodes.into_iter().map(Node::of).collect(),
            ..Self::default()
        })
    }

    pub(crate) fn nodes_share_a_machine(&self) -> bool {
        matches!(&self.nodes[..], [one, other] if one.boot_id == other.boot_id && !one.boot_id.is_empty())
    }

    /// A variant's label, with what stands behind it here.
    pub(crate) fn label(&self, label: &str, plane: Plane) -> String {
        match (plane, &self.ambient, &self.cni_encryption) {
            (
                Plane::Proxies(Pair {
                    server: Proxy::Ztunnel,
                    ..
                }),
                Some(NodeProxy { name, .. }),
                _,
            ) => match label.contains("ztunnel") {
                true => label.replacen("ztunnel", &format!("Istio ambient ({name})"), 1),
                false => format!("{label} ({name})"),
            },
            (Plane::Tunnel(Tunnel::Cni), _, Some(name)) => format!("{label} ({name})"),
            _ => label.to_owned(),
        }
    }
}

impl Node {
    fn of(node: &Value) -> Self {
        let status = &node["status"];
        let address = items(&status["addresses"]).find(|it| it["type"] == "InternalIP");
        Self {
            name: text(&node["metadata"]["name"]).to_owned(),
            address: address.map_or("", |it| text(&it["address"])).to_owned(),
            kernel: format!("Linux {}", text(&status["nodeInfo"]["kernelVersion"])),
            cores: text(&status["capacity"]["cpu"]).parse().unwrap_or_default(),
            boot_id: text(&status["nodeInfo"]["bootID"]).to_owned(),
        }
    }
}

fn choose<'a>(nodes: &[&'a Value], wanted: &[String]) -> Result<Vec<&'a Value>> {
    if !wanted.is_empty() {
        let is_pair = matches!(wanted, [one, other] if one != other);
        ensure!(
            wanted.len() == 1 || is_pair,
            "--nodes takes one node, or two that differ"
        );
        let find = |name: &String| {
            let node = nodes.iter().find(|node| node["metadata"]["name"] == **name);
            node.copied().with_context(|| {
                format!("--nodes: there is no node {name:?}; `kubectl get nodes` lists them")
            })
        };
        return wanted.iter().map(find).collect();
    }
    let takes_pods = |node: &&Value| {
        items(&node["status"]["conditions"])
            .any(|it| it["type"] == "Ready" && it["status"] == "True")
            && node["status"]["nodeInfo"]["operatingSystem"] == "linux"
            && node["spec"]["unschedulable"] != true
            && items(&node["spec"]["taints"]).all(|it| it["effect"] == "PreferNoSchedule")
    };
    let chosen = Vec::from_iter(nodes.iter().copied().filter(takes_pods).take(2));
    if chosen.is_empty() {
        bail!(
            "no Linux node is ready and free of taints, so no pod can be scheduled. Uncordon or add one"
        );
    }
    Ok(chosen)
}

/// The running node proxy of each node, if all have one. Culvert's pods carry ztunnel's label.
pub(super) fn node_proxies(kubectl: &Kubectl, nodes: &[Node]) -> Result<Option<Vec<Value>>> {
    let pods = kubectl.list(&["pods", "--all-namespaces", "--selector=app=ztunnel"])?;
    let on = |node: &Node| {
        let mut running = (pods.iter()).filter(|pod| {
            pod["status"]["phase"] == "Running" && pod["metadata"]["deletionTimestamp"].is_null()
        });
        running
            .find(|pod| pod["spec"]["nodeName"] == *node.name)
            .cloned()
    };
    Ok(nodes.iter().map(on).collect())
}

/// Asks each proxy what it is, since an image can have any name.
fn node_proxy(kubectl: &Kubectl, nodes: &[Node]) -> Result<Option<NodeProxy>> {
    let Some(pods) = node_proxies(kubectl, nodes)? else {
        return Ok(None);
    };
    let image = |pod: &Value| text(&pod["spec"]["containers"][0]["image"]).to_owned();
    let name = |pod: &Value| {
        let [namespace, name] = ["namespace", "name"].map(|key| text(&pod["metadata"][key]));
        let metrics = kubectl.raw(&format!(
            "/api/v1/namespaces/{namespace}/pods/{name}:15020/proxy/metrics"
        ));
        let metrics = metrics.unwrap_or_default();
        match metrics
            .lines()
            .find(|line| line.starts_with("istio_build{"))
        {
            Some(build) if build.contains("tag=\"culvert-") => "Culvert".to_owned(),
            Some(_) => "ztunnel".to_owned(),
            None => image(pod),
        }
    };
    let all = |each: BTreeSet<String>| Vec::from_iter(each).join(" and ");
    Ok(Some(NodeProxy {
        name: all(pods.iter().map(name).collect()),
        image: all(pods.iter().map(image).collect()),
        image_id: image_id(&pods, "istio-proxy"),
    }))
}
