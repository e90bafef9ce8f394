//! Compiles a workload's policy inputs into engines and the rules for external hosts.

use std::slice;
use std::sync::Arc;

use culvert_mesh::TargetPolicies;
use culvert_mesh::egress::{Egress, Settings};
use culvert_mesh::service_entry::{PolicyFile, ServiceEntry};
use culvert_policy::ztunnel::Policy;
use culvert_policy::{Engine, HAS_TARGETS, Others, RemoteKeys, Resources, Target};
use culvert_yaml::Diagnostics;
use tracing::{error, warn};

use super::deny_all::deny_all;
use super::inputs::PolicyInputs;
use crate::config_files::summary;
use crate::kube::is_only_reported;
use crate::{MeshSource, Sources};

/// What one set of inputs has been compiled to.
pub(super) struct Compiled {
    pub(super) inputs: Arc<PolicyInputs>,
    pub(super) engine: Engine,
    pub(super) targets: TargetPolicies,
    pub(super) egress: Arc<Egress>,
    pub(super) remote_keys: Vec<RemoteKeys>,
    /// Why `engine` refuses everybody.
    pub(super) problem: Option<Diagnostics>,
    /// Whether it, or the engine for some service, fails closed for at least some callers.
    pub(super) is_closed: bool,
}

impl Compiled {
    /// If the workload's own policy does not compile, the result refuses everybody.
    pub(super) fn new(inputs: Arc<PolicyInputs>, sources: &Sources, earlier: &[Engine]) -> Self {
        PolicyInputs::compile(&inputs, sources, earlier).unwrap_or_else(|problem| Self {
            engine: deny_all("unusable-policy", &inputs.options.trust_domain),
            targets: TargetPolicies::default(),
            egress: inputs.egress_alone(sources).into(),
            remote_keys: Vec::new(),
            problem: Some(problem),
            is_closed: true,
            inputs,
        })
    }

    /// Every engine whose index another may share.
    pub(super) fn engines(&self) -> impl Iterator<Item = &Engine> {
        let of_services = self.engine.services().iter().map(|it| &it.engine);
        (of_services.chain(self.targets.engines())).chain([&self.engine])
    }
}

impl PolicyInputs {
    fn compile(
        self: &Arc<Self>,
        sources: &Sources,
        earlier: &[Engine],
    ) -> Result<Compiled, Diagnostics> {
        // One namespace's policy must not close the gateway to every other.
        let (mut files, mut closed) = (self.documents.clone(), self.closed.clone());
        for (document, targets) in &self.for_targets {
            match self.parse(slice::from_ref(document)) {
                Ok(_) => files.push(document.clone()),
                Err(_) if self.is_left_out(document) => {}
                Err(problem) => closed.extend(targets.iter().map(|target| {
                    error!(target: "policy", error = summary(&problem), "a policy cannot be enforced, so its {} refuses every caller", target.kind);
                    (target.clone(), "unusable-policy")
                })),
            }
        }
        let (resources, entries) = self.parse(&files).or_else(|_| {
            let from_cluster = files.split_off(self.files);
            files.extend(from_cluster.into_iter().filter(|it| !self.is_left_out(it)));
            self.parse(&files)
        })?;
        self.warn(&resources, sources);
        let egress = self.egress(&resources, entries, sources)?;

        let policies = Vec::from_iter(self.policies.iter().map(|policy| Policy::clone(policy)));
        let compile = |workload: &_| Engine::recompile(&resources, &policies, workload, earlier);
        let mut targets = TargetPolicies::default();
        for target in resources
            .targets()
            .into_iter()
            .filter(|it| self.may_serve(it))
        {
            let mut workload = self.workload.clone();
            workload.targets.push(target.clone());
            targets.set(target.clone(), compile(&workload));
        }
        let mut is_closed = !closed.is_empty() || !self.evicted.is_empty();
        let deny = |reason| deny_all(reason, &self.options.trust_domain);
        for namespace in &self.evicted {
            targets.set_namespace(namespace, deny("too-large-to-hold"));
        }
        for (target, reason) in closed {
            targets.set(target, deny(reason));
        }
        if self.workload.is_waypoint {
            targets.set_unbound(deny("not-bound-to-this-waypoint"));
            targets.hold_for_workloads = !sources.policy.allows_waypoint_bypass;
        }
        let mut services = Vec::new();
        for service in &self.services {
            let (ports, refuses_all) = service.compile(&self.options, earlier);
            services.extend(ports);
            is_closed |= refuses_all;
        }

        let engine = compile(&self.workload).with_services(services);
        let all = targets.engines().chain([&engine]);
        let mut compiled = Compiled {
            inputs: self.clone(),
            remote_keys: all.flat_map(Engine::remote_keys).collect(),
            engine,
            targets,
            egress: egress.into(),
            problem: None,
            is_closed,
        };
        let problem = compiled.engines().find_map(Engine::provider_problem);
        if let Some(error) = problem {
            warn!(target: "policy", namespace = self.workload.namespace, error, "what a workload's CUSTOM policies match is denied");
        }
        // A gateway reads no requests, so it has none to ask a provider about.
        let cannot_ask = sources.egress.gateway_name.is_some() && !self.workload.is_waypoint;
        let lacks_provider = problem.is_some()
            || (cannot_ask && compiled.engines().any(|it| it.provider().is_some()));
        compiled.is_closed |= lacks_provider;
        Ok(compiled)
    }

    /// Logs what is valid, and probably not meant.
    fn warn(&self, resources: &Resources, sources: &Sources) {
        let has_targets = !self.workload.targets.is_empty();
        let warnings = resources.warnings().iter();
        for warning in warnings.filter(|it| !(has_targets && it.message == HAS_TARGETS)) {
            warn!(target: "policy", "{}", warning.one_line());
        }
        let serves_some = || resources.targets().iter().any(|it| self.may_serve(it));
        if sources.policy.path.is_some()
            && let Some(miss) = resources.miss(&self.workload)
            && !(self.workload.is_waypoint && serves_some())
        {
            warn!(target: "policy", "{miss}");
        }
    }

    fn parse(
        &self,
        files: &[Arc<PolicyFile>],
    ) -> Result<(Resources, Others<ServiceEntry>), Diagnostics> {
        Resources::parse_for(files, &self.options, &self.workload)
    }

    /// A cluster's policy that could refuse nobody closes nothing when it cannot be read.
    fn is_left_out(&self, document: &Arc<PolicyFile>) -> bool {
        if !is_only_reported(document) {
            return false;
        }
        let Err(problem) = self.parse(slice::from_ref(document)) else {
            return false;
        };
        warn!(target: "policy", error = summary(&problem), "a dry-run or AUDIT policy cannot be read, so it is not reported");
        true
    }

    /// The rules for external hosts, for a workload whose policy did not compile. Without them, it
    /// would go round its gateways. If they cannot be had either, nothing external is let out.
    fn egress_alone(&self, sources: &Sources) -> Egress {
        let settings = &sources.egress;
        if !sources.reads_entries() {
            return Egress::empty(settings.clone());
        }
        let declared = || {
            let (_, entries) = self.parse(&self.documents[..self.files])?;
            Egress::new(settings.clone(), &entries?, &self.workload.namespace)
        };
        declared().unwrap_or_else(|_| {
            Egress::empty(Arc::new(Settings {
                registry_only: true,
                ..Settings::clone(settings)
            }))
        })
    }

    fn egress(
        &self,
        resources: &Resources,
        entries: Others<ServiceEntry>,
        sources: &Sources,
    ) -> Result<Egress, Diagnostics> {
        let settings = sources.egress.clone();
        if !sources.reads_entries() {
            return Ok(Egress::empty(settings));
        }
        let entries = entries?;
        // A mesh may have entries of its own.
        let has_no_others = matches!(sources.mesh, MeshSource::Standalone { .. });
        for Target {
            namespace, name, ..
        } in (resources.targets().into_iter()).filter(|it| has_no_others && self.may_serve(it))
        {
            let mut names = entries.iter().map(|it| &it.service.name);
            if !names.any(|it| (&it.namespace, &it.name) == (namespace, name)) {
                warn!(target: "policy", "a policy targets the ServiceEntry {namespace}/{name}, which no file declares");
            }
        }
        Egress::new(settings, &entries, &self.workload.namespace)
    }
}
