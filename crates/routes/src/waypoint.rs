//! The waypoint that routes are compiled for.

use std::collections::BTreeSet;

use culvert_policy::Target;
use serde_json::Value;

use crate::resource::{Resource, items};

/// A waypoint, and the services that send their traffic to it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Waypoint {
    /// The namespace of its Gateway.
    pub namespace: String,
    /// The name of its Gateway.
    pub name: String,
    /// The namespace whose resources apply everywhere.
    pub root_namespace: String,
    /// The cluster's domain, such as `cluster.local`.
    pub domain: String,
    /// Sorted.
    pub services: Vec<BoundService>,
}

/// One host of a Service or a ServiceEntry whose waypoint this is.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct BoundService {
    /// The resource that declares it.
    pub target: Target,
    /// Its DNS name.
    pub hostname: String,
    /// False if its connections go where the caller says, and so are never read.
    pub has_endpoints: bool,
    /// The ports that its resource declares to be something other than HTTP.
    pub tcp_ports: BTreeSet<u16>,
}

impl BoundService {
    /// Corrects its kind and its ports by the ServiceEntry of its name, if `entry` declares its host.
    pub fn take_entry(&mut self, entry: &Resource) {
        if !items(&entry.spec["hosts"]).any(|host| *host == self.hostname) {
            return;
        }
        self.target.kind.clone_from(&entry.kind);
        let is_database = |port: &&Value| {
            let protocol = port["protocol"].as_str().unwrap_or_default();
            ["mongo", "mysql", "redis"].contains(&&*protocol.to_ascii_lowercase())
        };
        let ports = items(&entry.spec["ports"]).filter(is_database);
        self.tcp_ports = ports
            .filter_map(|it| it["number"].as_u64()?.try_into().ok())
            .collect();
    }
}

impl Waypoint {
    /// The class that istiod deploys waypoints for.
    pub const CLASS: &str = "istio-waypoint";

    /// What a resource can name to mean all of its traffic.
    pub fn targets(&self) -> [Target; 2] {
        [
            Target::new("Gateway", &self.namespace, &self.name),
            Target::new("GatewayClass", &self.root_namespace, Self::CLASS),
        ]
    }

    /// The first host of `target`, if that is one of its services.
    pub fn service(&self, target: &Target) -> Option<&BoundService> {
        let first = self.services.partition_point(|it| it.target < *target);
        self.services.get(first).filter(|it| it.target == *target)
    }

    /// Whether `hostname` is one of its services, and `target` the resource that declares it.
    pub fn declares(&self, target: &Target, hostname: &str) -> bool {
        let key = (target, hostname);
        (self
            .services
            .binary_search_by(|it| (&it.target, &*it.hostname).cmp(&key)))
        .is_ok()
    }

    /// Whether `target` is the waypoint, its class or one of its services.
    pub fn answers_for(&self, target: &Target) -> bool {
        self.service(target).is_some() || self.targets().contains(target)
    }

    /// Those of the resource's `targetRefs` that it answers for.
    pub(crate) fn targets_of(&self, resource: &Resource) -> Vec<Target> {
        let spec = &resource.spec;
        let references = items(&spec["targetRefs"]).chain([&spec["targetRef"]]);
        let targets = references.filter_map(|it| target(it, "", &resource.metadata.namespace));
        targets.filter(|it| self.answers_for(it)).collect()
    }

    /// The hostname of a Kubernetes Service.
    pub(crate) fn hostname(&self, namespace: &str, name: &str) -> String {
        format!("{name}.{namespace}.svc.{}", self.domain)
    }

    /// What an Istio resource of `namespace` means by `host`.
    pub(crate) fn qualify(&self, namespace: &str, host: &str) -> String {
        match host.contains(['.', '*']) {
            true => host.to_ascii_lowercase(),
            false => self.hostname(namespace, host),
        }
    }
}

/// What a reference in a resource of `namespace` names.
pub(crate) fn target(reference: &Value, default_kind: &str, namespace: &str) -> Option<Target> {
    let text = |key| reference[key].as_str().filter(|it| !it.is_empty());
    Some(Target::new(
        text("kind").unwrap_or(default_kind),
        text("namespace").unwrap_or(namespace),
        text("name")?,
    ))
}

/// Whether `hostname` is `host`, or is under that wildcard.
pub(crate) fn covers(host: &str, hostname: &str) -> bool {
    (host.strip_prefix('*')).map_or(host == hostname, |suffix| hostname.ends_with(suffix))
}
