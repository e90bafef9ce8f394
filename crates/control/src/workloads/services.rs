//! The policies of a workload's Services, which hold for callers that have not passed a waypoint.

use std::sync::Arc;

use culvert_mesh::service_entry::PolicyFile;
use culvert_mesh::{ServiceBinding, Workload};
use culvert_policy::{Engine, Options, Resources, ServicePolicy, Target};
use culvert_routes::Waypoint;
use tracing::error;

use super::deny_all::deny_all;
use crate::Sources;
use crate::config_files::summary;
use crate::kube::{Cluster, is_only_reported};
use crate::state::ConfigState;

/// All that one Service's policy is compiled from.
#[derive(PartialEq, Eq)]
pub(super) struct ServiceInputs {
    binding: ServiceBinding,
    /// The Service, and its waypoints' Gateways and class.
    targets: Vec<Target>,
    /// `None` if some are too large to hold.
    documents: Option<Vec<Arc<PolicyFile>>>,
}

/// The Services whose policies `workload` may have to enforce. Most meshes need no look at them.
pub(super) fn bindings(
    workload: &Workload,
    state: &ConfigState,
    sources: &Sources,
) -> Vec<ServiceBinding> {
    let may_have_any =
        |it: &Arc<Cluster>| !it.targeted().is_empty() || it.evicted().next().is_some();
    let is_wanted = !sources.policy.allows_waypoint_bypass
        && sources.egress.gateway_name.is_none()
        && state.cluster.as_ref().is_some_and(may_have_any);
    match is_wanted {
        true => state.registry.bindings_of(workload),
        false => Vec::new(),
    }
}

impl ServiceInputs {
    /// `None` if no policy is aimed at the Service or at its waypoints.
    pub(super) fn new(
        binding: &ServiceBinding,
        cluster: &Cluster,
        root_namespace: &str,
    ) -> Option<Self> {
        let class = Target::new("GatewayClass", root_namespace, Waypoint::CLASS);
        let mut targets = vec![binding.target.clone()];
        targets.extend(
            binding
                .gateways
                .iter()
                .flat_map(|it| [cluster.gateway_behind(it), class.clone()]),
        );
        let aimed = targets.iter().filter_map(|it| cluster.targeted().get(it));
        let mut documents = Vec::from_iter(aimed.flatten().cloned());
        documents.sort_by(|a, b| a.name.cmp(&b.name));
        documents.dedup_by(|a, b| Arc::ptr_eq(a, b));
        let is_known =
            !(cluster.evicted()).any(|name| targets.iter().any(|it| it.namespace == name));
        (!documents.is_empty() || !is_known).then(|| Self {
            binding: binding.clone(),
            targets,
            documents: is_known.then_some(documents),
        })
    }

    /// One for each of its ports. Also tells whether they refuse everybody for want of a policy.
    pub(super) fn compile(
        &self,
        options: &Options,
        earlier: &[Engine],
    ) -> (Vec<ServicePolicy>, bool) {
        let (engine, is_closed) = match self.engine(options, earlier) {
            Ok(engine) => (engine, false),
            Err(reason) => (deny_all(reason, &options.trust_domain), true),
        };
        let waypoints = Arc::from_iter(self.binding.identities.iter().cloned());
        (
            self.binding.policies(&engine, waypoints).collect(),
            is_closed,
        )
    }

    fn engine(&self, options: &Options, earlier: &[Engine]) -> Result<Engine, &'static str> {
        let workload = culvert_policy::Workload {
            namespace: self.binding.target.namespace.clone(),
            targets: self.targets.clone(),
            is_waypoint: true,
            tcp_ports: self.binding.tcp_ports.clone(),
            ..Default::default()
        };
        // Only the waypoint reports dry runs and audits, so they need no port inspected here.
        let mut documents = self.documents.clone().ok_or("too-large-to-hold")?;
        documents.retain(|it| !is_only_reported(it));
        match Resources::parse_for(&documents, options, &workload) {
            Ok((resources, _)) => Ok(Engine::recompile(&resources, &[], &workload, earlier)),
            Err(problem) => {
                error!(target: "policy", service = %self.binding.target, error = summary(&problem), "a policy cannot be enforced, so only its waypoint may reach this service's pods");
                Err("unusable-policy")
            }
        }
    }
}
