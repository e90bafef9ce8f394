//! Everything that one workload's policy is compiled from.

use std::collections::BTreeSet;
use std::sync::Arc;

use culvert_mesh::Workload;
use culvert_mesh::service_entry::PolicyFile;
use culvert_policy::ztunnel::{Action, Policy, Scope};
use culvert_policy::{Options, Target};

use crate::kube::PodPolicies;
use crate::state::{self, ConfigState};
use crate::{MeshSource, Sources};

/// Workloads with equal inputs, as replicas have, share one engine.
#[derive(PartialEq, Eq)]
pub(crate) struct PolicyInputs {
    pub(super) workload: culvert_policy::Workload,
    pub(super) options: Options,
    pub(super) policies: Vec<Arc<Policy>>,
    pub(super) documents: Vec<Arc<PolicyFile>>,
    /// How many of the documents, from the first, are the operator's files.
    pub(super) files: usize,
    /// The cluster's policies that concern a gateway only through these ServiceEntries.
    pub(super) for_entries: Vec<(Arc<PolicyFile>, Vec<Target>)>,
    /// At a gateway, the namespaces whose policies for their ServiceEntries are not known.
    pub(super) evicted: Vec<String>,
    /// Likewise, the ServiceEntries that are newer than the watch, by namespace and name.
    pub(super) unconfirmed: Vec<(String, String)>,
}

pub(super) const ENTRY: &str = "ServiceEntry";

impl PolicyInputs {
    pub(super) fn new(
        local: &Workload,
        pod: Option<PodPolicies>,
        state: &ConfigState,
        sources: &Sources,
    ) -> Self {
        let namespace = match &sources.mesh {
            MeshSource::Standalone {
                namespace: Some(namespace),
                ..
            } => namespace,
            _ => local.identity.namespace(),
        };
        let mut options = sources
            .policy
            .options(namespace, local.identity.trust_domain());
        let mut tcp_ports = sources.policy.tcp_ports.clone();
        let mut stand_ins = Vec::new();
        if let Some(cluster) = &state.cluster {
            cluster.configure(&mut options);
            tcp_ports.extend(cluster.tcp_ports(local));
            let governs = |evicted: &&str| [namespace, &options.root_namespace].contains(evicted);
            let evicted = cluster.evicted().filter(governs);
            stand_ins.extend(evicted.map(|it| deny_everybody(it, "too-large-to-hold")));
        }

        let (mut labels, mut documents) = (sources.policy.labels.clone(), state.documents.clone());
        let mut replaced = BTreeSet::new();
        if let Some(pod) = pod {
            (labels, replaced) = (pod.labels, pod.replaces);
            documents.extend(pod.documents);
            stand_ins.extend(pod.stand_ins);
        } else if sources.policy.kube.is_some() {
            // istiod's copy of an HTTP DENY rule often denies nothing, so it is no fallback.
            stand_ins.push(deny_everybody("culvert", "unknown-labels"));
        }

        let (mut targets, mut for_entries, mut evicted) = (Vec::new(), Vec::new(), Vec::new());
        let entries = (state.cluster.iter()).flat_map(|it| state.unconfirmed.entries(it));
        let unconfirmed = entries.cloned().collect();
        if let Some(name) = &sources.egress.gateway_name {
            let target = |kind: &str, namespace: &str, name: &str| Target {
                kind: kind.to_owned(),
                namespace: namespace.to_owned(),
                name: name.to_owned(),
            };
            targets.push(target("Gateway", namespace, name));
            targets.push(target(
                "GatewayClass",
                &options.root_namespace,
                "istio-waypoint",
            ));
            let namespaces = state.cluster.iter().flat_map(|cluster| cluster.evicted());
            evicted.extend(namespaces.map(str::to_owned));
            for (document, named) in state.cluster.iter().flat_map(|all| all.for_gateways()) {
                let entries = Vec::from_iter(named.iter().filter(|it| it.kind == ENTRY).cloned());
                if named.iter().any(|it| targets.contains(it)) {
                    documents.push(document.clone());
                } else if !entries.is_empty() {
                    for_entries.push((document.clone(), entries));
                }
            }
        }

        let mut named = local.policies.clone();
        named.retain(|name| !replaced.contains(name));
        let applies = |name: &String, policy: &Policy| {
            !replaced.contains(name) && (state::covers(policy, namespace) || named.contains(name))
        };
        let policies = state.policies.iter();
        let policies = policies.filter(|(name, policy)| applies(name, policy));
        let policies = policies.map(|(_, policy)| policy.clone());
        Self {
            policies: policies.chain(stand_ins).collect(),
            workload: culvert_policy::Workload {
                namespace: namespace.to_owned(),
                labels,
                authorization_policies: named,
                targets,
                tcp_ports,
            },
            options,
            documents,
            files: state.documents.len(),
            for_entries,
            evicted,
            unconfirmed,
        }
    }

    pub(super) fn namespace(&self) -> &str {
        &self.workload.namespace
    }

    /// The policies that the workload names, and that have not arrived.
    pub(super) fn missing<'a>(&'a self, state: &ConfigState) -> impl Iterator<Item = &'a String> {
        let named = self.workload.authorization_policies.iter();
        named.filter(|name| !state.policies.contains_key(*name))
    }

    /// Puts `policy`, or nothing, in the place of a missing one.
    pub(super) fn substitute(&mut self, name: &str, policy: Option<Policy>) {
        (self.workload.authorization_policies).retain(|it| it != name);
        self.policies.extend(policy.map(Arc::new));
    }

    /// Whether compiling takes so little time that it need not leave the control thread.
    pub(super) fn is_small(&self) -> bool {
        let rules = self.policies.iter().map(|policy| policy.rules.len());
        self.documents.is_empty() && self.for_entries.is_empty() && rules.sum::<usize>() < 100
    }
}

/// Stands in for policies that are not known. Its name says why.
fn deny_everybody(namespace: &str, name: &str) -> Arc<Policy> {
    Arc::new(Policy {
        name: name.to_owned(),
        namespace: namespace.to_owned(),
        scope: Scope::Global,
        action: Action::Deny,
        dry_run: false,
        rules: vec![Vec::new()],
    })
}
