//! The workloads that this proxy serves: one as a sidecar, all of a node's as a node proxy.
//!
//! A change has three steps. It is planned for every workload, the policies that are new are
//! compiled, which may take seconds and may fail, and only then is anything published.

mod compile;
mod deny_all;
mod desired;
mod inputs;
mod peer_authentication;
mod services;
mod watch;

use std::iter;
use std::sync::Arc;

use culvert_identity::Credentials;
use culvert_policy::{Engine, RemoteKeys};
use culvert_yaml::Diagnostics;
use tokio::time::Instant;
use tracing::error;

use self::compile::Compiled;
use self::desired::DesiredState;
use self::inputs::PolicyInputs;
pub use self::watch::Receivers;
pub(crate) use self::watch::WorkloadWatch;
use crate::Sources;
use crate::config_files::summary;
use crate::issuer::Issuer;
use crate::jwks::Refresher;
use crate::state::ConfigState;

#[derive(Default)]
pub(crate) struct WorkloadWatches {
    all: Vec<WorkloadWatch>,
    /// One for each set of inputs in use, without remote JWT keys.
    engines: Vec<Compiled>,
    engines_changed: bool,
}

/// A change that has not been published.
pub(crate) struct Plan {
    /// For each workload.
    desired: Vec<Option<DesiredState>>,
    /// The inputs that have no engine yet.
    pending: Vec<Arc<PolicyInputs>>,
    compiled: Vec<Compiled>,
    /// The engines whose indexes the new ones may share.
    earlier: Vec<Engine>,
}

impl Plan {
    pub(crate) fn is_small(&self) -> bool {
        self.pending.iter().all(|inputs| inputs.is_small())
    }

    pub(crate) fn compile(mut self, sources: &Sources) -> Self {
        for inputs in self.pending.drain(..) {
            let compiled = Compiled::new(inputs, sources, &self.earlier);
            self.earlier.extend(compiled.engines().cloned());
            self.compiled.push(compiled);
        }
        self
    }

    /// Fails if some workload's policy did not compile.
    pub(crate) fn check(mut self) -> Result<Self, Diagnostics> {
        let mut problems = self.compiled.iter_mut().filter_map(|it| it.problem.take());
        problems.next().map_or(Ok(self), Err)
    }
}

impl WorkloadWatches {
    pub(crate) fn add(&mut self, watch: WorkloadWatch) {
        self.all.push(watch);
    }

    pub(crate) fn first(&self) -> Option<&WorkloadWatch> {
        self.all.first()
    }

    /// Forgets those that the data path has let go of, and with them their certificates.
    pub(crate) fn remove_departed(&mut self) {
        self.all.retain(|watch| !watch.has_left());
    }

    /// Whether time alone calls for a new plan.
    pub(crate) fn is_overdue(&self) -> bool {
        let mut desired = self.all.iter().flat_map(|watch| &watch.desired);
        desired.any(DesiredState::is_overdue)
    }

    /// Since when the watch on the Kubernetes API has seemed to lag, for each workload where it does.
    pub(crate) fn lags(&self) -> impl Iterator<Item = Instant> {
        let desired = self.all.iter().flat_map(|watch| &watch.desired);
        desired.filter_map(DesiredState::lags_since)
    }

    pub(crate) fn plan(
        &self,
        state: &ConfigState,
        sources: &Sources,
        policies_changed: bool,
    ) -> Plan {
        let mut pending = Vec::new();
        let plan = |watch: &WorkloadWatch| {
            let mut desired = watch.plan(state, sources, policies_changed)?;
            let is_held = |old: &DesiredState| Arc::ptr_eq(&old.inputs, &desired.inputs);
            if !watch.desired.as_ref().is_some_and(is_held) {
                let compiled = self.engines.iter().map(|it| &it.inputs);
                let mut known = compiled.chain(&pending);
                match known.find(|&known| *known == desired.inputs).cloned() {
                    Some(known) => desired.inputs = known,
                    None => pending.push(desired.inputs.clone()),
                }
            }
            Some(desired)
        };
        let desired = self.all.iter().map(plan).collect();
        let in_use = self.engines.iter().filter(|_| !pending.is_empty());
        let earlier = in_use.flat_map(Compiled::engines);
        Plan {
            desired,
            earlier: earlier.cloned().collect(),
            pending,
            compiled: Vec::new(),
        }
    }

    /// Takes on a compiled plan.
    pub(crate) fn adopt(&mut self, plan: Plan) {
        for (watch, desired) in self.all.iter_mut().zip(plan.desired) {
            watch.desired = desired;
        }
        for problem in plan.compiled.iter().filter_map(|it| it.problem.as_ref()) {
            error!(target: "policy", error = summary(problem), "a policy cannot be enforced, so the workloads that it selects refuse every caller");
        }
        self.engines_changed |= !plan.compiled.is_empty();
        self.engines.extend(plan.compiled);
    }

    /// The remote JWT keys to follow, each with the namespace of a workload that needs them, if they
    /// may have changed since the last call.
    pub(crate) fn take_remote_keys(&mut self) -> Option<Vec<(&str, &RemoteKeys)>> {
        let keys = (self.engines.iter())
            .flat_map(|it| iter::repeat(it.inputs.namespace()).zip(&it.remote_keys));
        std::mem::take(&mut self.engines_changed).then(|| keys.collect())
    }

    pub(crate) fn publish(&mut self, keys: &Refresher, keys_changed: bool) {
        for watch in &mut self.all {
            watch.publish(keys, keys_changed, &self.engines);
        }
        // A watch holds the inputs that it desires, and those still in force.
        let unused = (self.engines).extract_if(.., |it| Arc::strong_count(&it.inputs) == 1);
        self.engines_changed |= unused.count() > 0;
    }

    /// The workloads that refuse callers because some of their policy is not known, or cannot be
    /// enforced.
    pub(crate) fn closed(&self) -> usize {
        let failed = Vec::from_iter(self.engines.iter().filter(|it| it.is_closed));
        let has_failed =
            |inputs: &Arc<PolicyInputs>| failed.iter().any(|it| Arc::ptr_eq(inputs, &it.inputs));
        let is_closed =
            |it: &&WorkloadWatch| it.fails_closed() || it.in_force.iter().any(has_failed);
        self.all.iter().filter(is_closed).count()
    }

    pub(crate) fn set_credentials(&self, credentials: &Arc<Credentials>) {
        for watch in &self.all {
            watch.credentials.send_replace(Some(credentials.clone()));
        }
    }

    pub(crate) fn subscribe(&mut self, issuer: &Issuer) {
        for watch in &mut self.all {
            watch.subscribe(issuer);
        }
    }
}
