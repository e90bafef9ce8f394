//! Everything that one workload's policy is compiled from.

use std::collections::BTreeSet;
use std::sync::Arc;

use culvert_mesh::service_entry::PolicyFile;
use culvert_mesh::{ServiceBinding, Workload};
use culvert_policy::ztunnel::Policy;
use culvert_policy::{Options, Target};
use culvert_routes::Waypoint;

use super::deny_all::deny_everybody;
use super::services::ServiceInputs;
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
    /// The cluster's policies that concern a gateway or a waypoint only through these services.
    pub(super) for_targets: Vec<(Arc<PolicyFile>, Vec<Target>)>,
    /// There, the namespaces whose policies for their services are not known.
    pub(super) evicted: Vec<String>,
    /// The services that refuse everybody there, each with the reason.
    pub(super) closed: Vec<(Target, &'static str)>,
    /// Anywhere else, the workload's own services that have policies.
    pub(super) services: Vec<ServiceInputs>,
}

const ENTRY: &str = "ServiceEntry";
const SERVICE: &str = "Service";
const EXTENSION: &str = "unsupported-extension";

impl PolicyInputs {
    pub(super) fn new(
        (local, bindings): (&Workload, &[ServiceBinding]),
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
            stand_ins.extend(evicted.map(|it| deny_everybody(it, "too-large-to-hold").into()));
        }

        let (mut labels, mut documents) = (sources.policy.labels.clone(), state.documents.clone());
        let mut replaced = BTreeSet::new();
        if let Some(pod) = pod {
            (labels, replaced) = (pod.labels, pod.replaces);
            documents.extend(pod.documents);
            stand_ins.extend(pod.stand_ins);
        } else if sources.policy.kube.is_some() {
            // istiod's copy of an HTTP DENY rule often denies nothing, so it is no fallback.
            stand_ins.push(deny_everybody("culvert", "unknown-labels").into());
        }

        let mut named = local.policies.clone();
        named.retain(|name| !replaced.contains(name) && sources.waypoint.is_none());
        let applies = |name: &String, policy: &Policy| {
            !replaced.contains(name) && (state::covers(policy, namespace) || named.contains(name))
        };
        let policies = state.policies.iter().filter(|_| sources.waypoint.is_none());
        let policies = policies.filter(|(name, policy)| applies(name, policy));
        let policies = policies.map(|(_, policy)| policy.clone());
        let cluster = state.cluster.as_deref();
        let service = |it| ServiceInputs::new(it, cluster?, &options.root_namespace);
        let mut inputs = Self {
            policies: policies.chain(stand_ins).collect(),
            workload: culvert_policy::Workload {
                namespace: namespace.to_owned(),
                labels,
                authorization_policies: named,
                targets: Vec::new(),
                is_waypoint: sources.waypoint.is_some(),
                tcp_ports,
            },
            services: bindings.iter().filter_map(service).collect(),
            options,
            documents,
            files: state.documents.len(),
            for_targets: Vec::new(),
            evicted: Vec::new(),
            closed: Vec::new(),
        };
        if let Some(name) = &sources.egress.gateway_name {
            inputs.add_targeted(name, state);
        }
        inputs
    }

    /// Adds what is aimed at the gateway or waypoint called `name`, and at its services.
    fn add_targeted(&mut self, name: &str, state: &ConfigState) {
        let own = [
            Target::new("Gateway", &self.workload.namespace, name),
            Target::new(
                "GatewayClass",
                &self.options.root_namespace,
                Waypoint::CLASS,
            ),
        ];
        self.workload.targets = own.to_vec();
        let (is_waypoint, routes) = (self.workload.is_waypoint, &state.waypoint.routes);
        for target in routes.closed() {
            self.closed.push((target.clone(), EXTENSION));
        }
        if own.iter().any(|it| routes.closed().contains(it)) {
            (self.policies).push(deny_everybody("culvert", EXTENSION).into());
        }
        let Some(cluster) = &state.cluster else {
            return;
        };
        self.evicted.extend(cluster.evicted().map(str::to_owned));
        let is_served = |target: &Target| match is_waypoint {
            true => routes.serves(target),
            false => target.kind == ENTRY,
        };
        for (namespace, name) in state.unconfirmed.entries(cluster) {
            let both = [ENTRY, SERVICE].map(|kind| Target::new(kind, namespace, name));
            let served = both.into_iter().filter(is_served);
            (self.closed).extend(served.map(|it| (it, "newer-than-the-watch")));
        }
        let tokens = (cluster.authentications_for_waypoints()).filter(|_| is_waypoint);
        for (document, named) in cluster.for_gateways().chain(tokens) {
            let served = Vec::from_iter(named.iter().filter(|it| is_served(it)).cloned());
            if named.iter().any(|it| own.contains(it)) {
                self.documents.push(document.clone());
            } else if !served.is_empty() {
                self.for_targets.push((document.clone(), served));
            }
        }
    }

    /// Whether `target` is of a kind that gets an engine of its own here.
    pub(super) fn may_serve(&self, target: &Target) -> bool {
        match &*target.kind {
            ENTRY => !self.workload.targets.is_empty(),
            SERVICE => self.workload.is_waypoint,
            _ => false,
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
        self.documents.is_empty()
            && self.for_targets.is_empty()
            && self.services.is_empty()
            && rules.sum::<usize>() < 100
    }
}
