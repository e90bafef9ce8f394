//! What DestinationRules and BackendTLSPolicies say of the services that requests are sent to.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde_json::Value;

use crate::outlier::OutlierDetection;
use crate::resource::{Problem, Resource, items, part};
use crate::waypoint::{Waypoint, covers, target};

const NEVER_PLAINTEXT: &str = "is not supported, so requests get 503 in place of plaintext";

/// How one port of a service is to be reached.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TrafficPolicy {
    /// `None` is off.
    pub outlier_detection: Option<OutlierDetection>,
    /// Whether the waypoint is to start TLS of its own. It cannot, so it must send nothing.
    pub originates_tls: bool,
}

#[derive(Debug, Default)]
pub(crate) struct DestinationRules {
    /// By namespace, the oldest first.
    rules: HashMap<String, Vec<DestinationRule>>,
    /// The hostnames that a BackendTLSPolicy names.
    tls_hosts: HashSet<String>,
}

#[derive(Debug)]
struct DestinationRule {
    host: String,
    /// `None` is every namespace.
    export_to: Option<Vec<String>>,
    policy: TrafficPolicy,
    ports: Vec<(u64, TrafficPolicy)>,
}

impl DestinationRules {
    /// Keeps `resource` if it is a DestinationRule for one of `hosts`, which the waypoint sends to.
    pub(crate) fn add_rule(
        &mut self,
        resource: &Arc<Resource>,
        (waypoint, hosts): (&Waypoint, &BTreeSet<String>),
        problems: &mut Vec<Problem>,
    ) {
        let (namespace, spec) = (&resource.metadata.namespace, &resource.spec);
        let host = waypoint.qualify(namespace, spec["host"].as_str().unwrap_or_default());
        if !hosts.iter().any(|it| covers(&host, it)) {
            return;
        }
        let (mut ignored, mut faults) = (BTreeSet::new(), BTreeSet::new());
        ignored.extend(others(spec, &["host", "exportTo", "trafficPolicy"]));
        let mut read = |policy: &Value| traffic_policy(policy, &mut ignored, &mut faults);
        let ports = items(&spec["trafficPolicy"]["portLevelSettings"]);
        let ports = ports.map(|it| (it["port"]["number"].as_u64().unwrap_or(0), read(it)));
        let names = items(&spec["exportTo"]).filter_map(Value::as_str);
        let names = Vec::from_iter(names.map(|it| if it == "." { namespace } else { it }));
        let rule = DestinationRule {
            host,
            ports: ports.collect(),
            policy: read(&spec["trafficPolicy"]),
            export_to: (!names.is_empty() && !names.contains(&"*"))
                .then(|| names.into_iter().map(str::to_owned).collect()),
        };
        if !ignored.is_empty() {
            let fields = Vec::from_iter(ignored).join(", ");
            faults.insert(format!("requests are served without its {fields}"));
        }
        problems.extend(faults.into_iter().map(|it| resource.problem(it)));
        self.rules.entry(namespace.clone()).or_default().push(rule);
    }

    /// The same for a BackendTLSPolicy. It counts for every port of its services.
    pub(crate) fn add_tls_policy(
        &mut self,
        resource: &Arc<Resource>,
        (waypoint, hosts): (&Waypoint, &BTreeSet<String>),
        problems: &mut Vec<Problem>,
    ) {
        let references = items(&resource.spec["targetRefs"]);
        for named in references.filter_map(|it| target(it, "", &resource.metadata.namespace)) {
            let entry = (waypoint.services.iter()).filter(|it| it.target == named);
            let mut hostnames = BTreeSet::from_iter(entry.map(|it| it.hostname.clone()));
            if named.kind == "Service" {
                hostnames.insert(waypoint.hostname(&named.namespace, &named.name));
            }
            for hostname in hostnames.intersection(hosts) {
                problems.push(resource.problem(format!("TLS to {hostname} {NEVER_PLAINTEXT}")));
                self.tls_hosts.insert(hostname.clone());
            }
        }
    }

    /// As in Istio, the rule comes from the waypoint's namespace, or else the service's, or else the
    /// root namespace. Within one, the most specific host wins.
    pub(crate) fn find(
        &self,
        waypoint: &Waypoint,
        (namespace, hostname): (&str, &str),
        port: u16,
    ) -> TrafficPolicy {
        let is_visible = |rule: &DestinationRule| {
            (rule.export_to.iter()).all(|names| names.contains(&waypoint.namespace))
        };
        let places = [&waypoint.namespace, namespace, &waypoint.root_namespace];
        let rule = places.into_iter().find_map(|place| {
            let rules = self.rules.get(place)?.iter().rev();
            (rules.filter(|it| covers(&it.host, hostname) && is_visible(it)))
                .max_by_key(|it| (it.host == hostname, it.host.len()))
        });
        let mut policy = rule.map_or_else(TrafficPolicy::default, |rule| {
            let own = rule.ports.iter().find(|(it, _)| *it == u64::from(port));
            own.map_or(rule.policy, |(_, policy)| *policy)
        });
        policy.originates_tls |= self.tls_hosts.contains(hostname);
        policy
    }
}

/// Adds the fields that have no effect to `ignored`, and what else is wrong to `faults`.
fn traffic_policy(
    spec: &Value,
    ignored: &mut BTreeSet<String>,
    faults: &mut BTreeSet<String>,
) -> TrafficPolicy {
    let mut known = vec!["outlierDetection", "tls", "portLevelSettings", "port"];
    if spec["loadBalancer"] == serde_json::json!({"simple": "LEAST_REQUEST"}) {
        known.push("loadBalancer");
    }
    ignored.extend(others(spec, &known));
    ignored.extend(others(&spec["outlierDetection"], &OutlierDetection::FIELDS));
    let originates_tls = !matches!(
        spec["tls"]["mode"].as_str(),
        None | Some("DISABLE" | "ISTIO_MUTUAL")
    );
    if originates_tls {
        faults.insert(format!("originating TLS {NEVER_PLAINTEXT}"));
    }
    TrafficPolicy {
        originates_tls,
        outlier_detection: part(&spec["outlierDetection"]).unwrap_or_else(|why| {
            faults.insert(format!("outlierDetection is off: {why}"));
            None
        }),
    }
}

/// The keys of `object` that are not `known`.
fn others<'a>(object: &'a Value, known: &'a [&str]) -> impl Iterator<Item = String> {
    let keys = object.as_object().into_iter().flat_map(|it| it.keys());
    keys.filter(|key| !known.contains(&key.as_str())).cloned()
}
