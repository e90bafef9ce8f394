//! Compiles a workload's policy inputs into an engine and the rules for external hosts.

use std::slice;
use std::sync::Arc;

use culvert_mesh::egress::{Egress, Settings};
use culvert_mesh::service_entry::{PolicyFile, ServiceEntry};
use culvert_policy::ztunnel::{Action, Policy, Scope};
use culvert_policy::{Engine, Others, RemoteKeys, Resources, Target};
use culvert_yaml::Diagnostics;
use tracing::{error, warn};

use super::inputs::{ENTRY, PolicyInputs};
use crate::config_files::summary;
use crate::kube::is_only_reported;
use crate::{MeshSource, PolicySource, Sources};

/// What one set of inputs has been compiled to.
pub(super) struct Compiled {
    pub(super) inputs: Arc<PolicyInputs>,
    pub(super) engine: Engine,
    pub(super) egress: Arc<Egress>,
    pub(super) remote_keys: Vec<RemoteKeys>,
    /// Why `engine` refuses everybody.
    pub(super) problem: Option<Diagnostics>,
    /// Whether it, or the engine for some ServiceEntry, fails closed for at least some callers.
    pub(super) is_closed: bool,
}

impl PolicyInputs {
    /// Also tells whether they refuse some callers for want of a policy or an authorizer.
    pub(super) fn compile(
        &self,
        sources: &Sources,
        earlier: &[Engine],
    ) -> Result<(Engine, Egress, bool), Diagnostics> {
        // One namespace's policy must not close the gateway to every other.
        let (mut files, mut closed) = (self.documents.clone(), Vec::new());
        for (document, entries) in &self.for_entries {
            match self.parse(slice::from_ref(document)) {
                Ok(_) => files.push(document.clone()),
                Err(_) if self.is_left_out(document) => {}
                Err(problem) => {
                    closed.extend(entries.iter().map(|it| (it, self.deny_entry(&problem))))
                }
            }
        }
        let (resources, entries) = self.parse(&files).or_else(|_| {
            let from_cluster = files.split_off(self.files);
            files.extend(from_cluster.into_iter().filter(|it| !self.is_left_out(it)));
            self.parse(&files)
        })?;
        for warning in resources.warnings().iter() {
            warn!(target: "policy", "{}", warning.one_line());
        }
        if sources.policy.path.is_some()
            && let Some(miss) = resources.miss(&self.workload)
        {
            warn!(target: "policy", "{miss}");
        }
        let policies = Vec::from_iter(self.policies.iter().map(|policy| Policy::clone(policy)));
        let engine = Engine::recompile(&resources, &policies, &self.workload, earlier);
        let mut egress = self.egress(&resources, entries, &policies, sources, earlier)?;
        if let Some(error) = engine.provider_problem() {
            warn!(target: "policy", namespace = self.workload.namespace, error, "what a workload's CUSTOM policies match is denied");
        }
        // A gateway reads no requests, so it has none to ask a provider about.
        let is_gateway = sources.egress.gateway_name.is_some();
        let lacks_provider = |it: &Engine| {
            it.provider_problem().is_some() || (is_gateway && it.provider().is_some())
        };
        let is_closed = !closed.is_empty()
            || !self.evicted.is_empty()
            || !self.unconfirmed.is_empty()
            || (egress.engines().chain([&engine])).any(lacks_provider);
        for namespace in &self.evicted {
            let engine = deny_all("too-large-to-hold", &self.options.trust_domain);
            egress.set_namespace_policy(namespace, engine);
        }
        for (namespace, name) in &self.unconfirmed {
            let engine = deny_all("newer-than-the-watch", &self.options.trust_domain);
            egress.set_policy(namespace, name, engine);
        }
        for (entry, engine) in closed {
            egress.set_policy(&entry.namespace, &entry.name, engine);
        }
        Ok((engine, egress, is_closed))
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

    /// The engine for a ServiceEntry whose policy has this `problem`.
    fn deny_entry(&self, problem: &Diagnostics) -> Engine {
        error!(target: "policy", error = summary(problem), "a policy cannot be enforced, so its ServiceEntry refuses every caller");
        deny_all("unusable-policy", &self.options.trust_domain)
    }

    /// The rules for external hosts, for a workload whose policy did not compile. Without them, it
    /// would go round its gateways. If they cannot be had either, nothing external is let out.
    pub(super) fn egress_alone(&self, sources: &Sources) -> Egress {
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
        policies: &[Policy],
        sources: &Sources,
        earlier: &[Engine],
    ) -> Result<Egress, Diagnostics> {
        let (settings, is_gateway) = (
            sources.egress.clone(),
            sources.egress.gateway_name.is_some(),
        );
        if !sources.reads_entries() {
            return Ok(Egress::empty(settings));
        }
        let entries = entries?;
        let mut egress = Egress::new(settings, &entries, &self.workload.namespace)?;
        for target in resources.targets() {
            if !is_gateway || target.kind != ENTRY {
                continue;
            }
            let Target {
                namespace, name, ..
            } = &target;
            let mut names = entries.iter().map(|it| &it.service.name);
            let is_declared = names.any(|it| (&it.namespace, &it.name) == (namespace, name));
            // A mesh may have entries of its own.
            if !is_declared && matches!(sources.mesh, MeshSource::Standalone { .. }) {
                warn!(target: "policy", "a policy targets the ServiceEntry {namespace}/{name}, which no file declares");
            }
            let mut workload = self.workload.clone();
            workload.targets.push(target.clone());
            let engine = Engine::recompile(resources, policies, &workload, earlier);
            egress.set_policy(&target.namespace, &target.name, engine);
        }
        Ok(egress)
    }
}

/// An engine that refuses everybody. Its verdicts name the policy `culvert/{reason}`.
pub(super) fn deny_all(reason: &str, trust_domain: &str) -> Engine {
    let policy = Policy {
        name: reason.to_owned(),
        namespace: "culvert".to_owned(),
        scope: Scope::Global,
        action: Action::Deny,
        dry_run: false,
        rules: vec![Vec::new()],
    };
    let resources = Resources::empty(&PolicySource::default().options("culvert", trust_domain));
    Engine::compile(&resources, &[policy], &Default::default())
}
