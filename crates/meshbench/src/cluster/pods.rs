//! Pods and Jobs as API objects, and as names that commands are run in.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::api::{items, text};
use super::error;
use super::flags::Flags;
use super::kubectl::{Call, Kubectl};
use super::labels::PULL_SECRET;
use crate::process::TIMEOUT;

/// The container that has meshbench and loadgen, in every pod.
pub(super) const APP: &str = "app";
/// Out of the way of what a node itself serves, for pods on its network.
pub(super) const HTTP_PORT: u16 = 18080;
pub(super) const BULK_PORT: u16 = 18081;
/// Each takes a kubectl process on the user's machine.
pub(crate) const MAX_CLIENTS: u32 = 100;

/// Whom a container runs as.
#[derive(Clone, Copy)]
pub(super) enum User {
    Plain,
    /// The one whose traffic is not captured.
    Proxy,
    /// With these capabilities and no other.
    Root(&'static [&'static str]),
}

pub(super) fn container(name: &str, image: &str, command: &[impl AsRef<str>], user: User) -> Value {
    let (id, capabilities) = match user {
        User::Plain => (1000, &[][..]),
        User::Proxy => (1337, &[][..]),
        User::Root(capabilities) => (0, capabilities),
    };
    json!({
        "name": name,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": Vec::from_iter(command.iter().map(AsRef::as_ref)),
        // No limit, which would throttle what is measured.
        "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsUser": id,
            "runAsNonRoot": id != 0,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"], "add": capabilities},
        },
    })
}

/// A container that waits for commands.
pub(super) fn idle_container(flags: &Flags, user: User) -> Value {
    container(
        APP,
        &flags.image("meshbench"),
        &["meshbench", "agent", "idle"],
        user,
    )
}

pub(super) fn echo_server(flags: &Flags) -> Value {
    let command = format!(
        "loadgen server -http-port={HTTP_PORT} -discard-port={BULK_PORT} -ui-path= \
         -grpc-port=disabled -tcp-port=disabled -udp-port=disabled -redirect-port=disabled"
    );
    container(
        APP,
        &flags.image("meshbench"),
        &Vec::from_iter(command.split(' ')),
        User::Plain,
    )
}

/// A pod's `spec`. It is pinned by affinity, so that the scheduler says if it does not fit.
pub(super) fn spec(flags: &Flags, account: &str, node: Option<&str>, app: Value) -> Value {
    let mut spec = json!({
        "serviceAccountName": account,
        "enableServiceLinks": false,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [app],
    });
    if let Some(node) = node {
        let term =
            json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]});
        spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] =
            json!({"nodeSelectorTerms": [term]});
    }
    if flags.pull_secret.is_some() {
        spec["imagePullSecrets"] = json!([{"name": PULL_SECRET}]);
    }
    spec
}

pub(super) fn pod(namespace: &str, name: &str, spec: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "labels": {"app": name}},
        "spec": spec,
    })
}

/// The Indexed Job of the pods that send load. One that is lost is not replaced, and ends no other.
pub(super) fn clients(namespace: &str, count: u32, mut spec: Value) -> Value {
    let labels = json!({"app": "client"});
    if spec["affinity"].is_null() {
        spec["topologySpreadConstraints"] = json!([{
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": labels},
        }]);
    }
    json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": "client", "namespace": namespace},
        "spec": {
            "completionMode": "Indexed",
            "completions": count,
            "parallelism": count,
            "backoffLimitPerIndex": 0,
            "template": {"metadata": {"labels": labels}, "spec": spec},
        },
    })
}

pub(super) fn is_running(pod: &Value) -> bool {
    let mut containers = items(&pod["status"]["containerStatuses"]);
    pod["status"]["phase"] == "Running"
        && containers.all(|it| it["ready"] == true)
        && pod["status"]["podIP"].is_string()
}

pub(super) fn is_in(pod: &Value, container: &str) -> bool {
    let mut all = error::container_statuses(pod);
    all.any(|it| it["name"] == container && it["state"]["running"].is_object())
}

/// A pod that has started.
#[derive(Clone)]
pub(super) struct Pod {
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) node: String,
    pub(super) ip: std::net::Ipv4Addr,
}

impl Pod {
    pub(super) fn of(pod: &Value) -> Result<Self> {
        let name = text(&pod["metadata"]["name"]).to_owned();
        let mut addresses = items(&pod["status"]["podIPs"]);
        let ip = addresses.find_map(|it| text(&it["ip"]).parse().ok());
        Ok(Self {
            ip: ip.with_context(|| {
                format!("the pod {name} has no IPv4 address, which meshbench needs")
            })?,
            namespace: text(&pod["metadata"]["namespace"]).to_owned(),
            node: text(&pod["spec"]["nodeName"]).to_owned(),
            name,
        })
    }

    /// Those whose label `app` is this, in the order of their index.
    pub(super) fn all(pods: &[Value], app: &str) -> Result<Vec<Self>> {
        let mut own = Vec::from_iter(
            pods.iter()
                .filter(|pod| pod["metadata"]["labels"]["app"] == app),
        );
        own.sort_by_key(|pod| {
            text(&pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"])
                .parse::<u32>()
                .ok()
        });
        own.into_iter().map(Self::of).collect()
    }

    pub(super) fn named(pods: &[Value], app: &str) -> Result<Self> {
        Self::all(pods, app)?
            .pop()
            .with_context(|| format!("there is no pod {app}"))
    }

    /// Starts `meshbench agent ARGUMENTS` in the pod.
    pub(super) fn agent(&self, kubectl: &Kubectl, arguments: &[&str]) -> Result<Call> {
        let exec = [
            "exec",
            "--stdin",
            "--namespace",
            &self.namespace,
            &self.name,
            "--container",
            APP,
        ];
        kubectl.start(&[&exec[..], &["--", "meshbench", "agent"], arguments].concat())
    }

    /// Runs it to its end, and returns its answer.
    pub(super) fn ask<T: DeserializeOwned>(
        &self,
        kubectl: &Kubectl,
        arguments: &[&str],
    ) -> Result<T> {
        let printed = self.agent(kubectl, arguments)?.finish(2 * TIMEOUT);
        let printed = printed.with_context(|| format!("in the pod {}", self.name))?;
        Ok(serde_json::from_str(&printed)?)
    }
}

pub(super) const SETUP_DIR: &str = "/setup";

/// The digest of the image that these pods' `container` runs. There are several if the nodes differ.
pub(super) fn image_id(pods: &[Value], container: &str) -> String {
    let own =
        (pods.iter().flat_map(error::container_statuses)).filter(|it| it["name"] == container);
    let digests = own.filter_map(|it| text(&it["imageID"]).rsplit('@').next());
    Vec::from_iter(BTreeSet::from_iter(digests)).join(" and ")
}
