//! What all sources have said, before it is worked out for any one workload.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use culvert_mesh::Registry;
use culvert_mesh::service_entry::PolicyFile;
use culvert_policy::ztunnel::{Policy, Scope};
use tokio::time::Instant;
use tracing::warn;

use crate::kube::{Cluster, Unconfirmed};
use crate::waypoint::WaypointState;
use crate::xds::Push;
use crate::{Sources, stripped};

/// Connection-level policies by `namespace/name`.
pub type Policies = BTreeMap<String, Arc<Policy>>;

/// Cheap to clone, so that a change can be tried before it is made.
#[derive(Clone, Default)]
pub(crate) struct ConfigState {
    pub(crate) registry: Arc<Registry>,
    pub(crate) policies: Arc<Policies>,
    /// Those of them that stand in for one which istiod sent and that could not be read.
    pub(crate) unreadable: Arc<BTreeSet<String>>,
    /// The policy files.
    pub(crate) documents: Vec<Arc<PolicyFile>>,
    /// The Kubernetes API's policies and labels, once they have synced.
    pub(crate) cluster: Option<Arc<Cluster>>,
    /// Where istiod is ahead of them.
    pub(crate) unconfirmed: Arc<Unconfirmed>,
    /// A waypoint's routes. It is empty for any other proxy.
    pub(crate) waypoint: WaypointState,
    /// When istiod was last seen to be out of reach.
    pub(crate) istiod_away: Option<Instant>,
    /// Whether xDS has yet to answer with addresses, and with policies. Until it has sent both, a
    /// workload could lack a policy that applies to everything.
    pub(crate) lacks_addresses: bool,
    pub(crate) lacks_policies: bool,
}

impl ConfigState {
    pub(crate) fn is_synced(&self) -> bool {
        !self.lacks_addresses && !self.lacks_policies
    }

    pub(crate) fn root_namespace(&self, sources: &Sources) -> String {
        let mesh = self.cluster.as_ref().and_then(|it| it.root_namespace());
        mesh.unwrap_or_else(|| sources.policy.root_namespace())
    }

    /// Brings a waypoint's routes up to date with the rest, and tells whether they have changed.
    pub(crate) fn update_routes(&mut self, sources: &Sources) -> bool {
        let Some(source) = &sources.waypoint else {
            return false;
        };
        let root = self.root_namespace(sources);
        let mesh = (&*self.registry, self.cluster.as_deref());
        self.waypoint.update(mesh, root, (sources, source))
    }

    /// istiod's copies that can be seen to deny less than was written.
    pub(crate) fn stripped(&self) -> impl Iterator<Item = (&String, &Arc<Policy>)> {
        self.policies.iter().filter(|(_, it)| stripped::shows(it))
    }

    /// Warns of each stripped copy that `old` did not have.
    pub(crate) fn warn_of_stripped(&self, old: &Self) {
        for (name, policy) in self.stripped() {
            if old.policies.get(name) != Some(policy) {
                warn!(target: "policy", policy = name, "istiod has stripped the HTTP fields from a DENY policy, so it is not enforced as written; CULVERT_L7_POLICY=true enforces them");
            }
        }
    }

    pub(crate) fn set_cluster(&mut self, cluster: Option<Arc<Cluster>>) {
        if let (Some(old), Some(new)) = (&self.cluster, &cluster) {
            Arc::make_mut(&mut self.unconfirmed).watched(old, new);
        }
        // Until there is a cluster, nothing notes istiod's changes, which a lost watch is checked against.
        self.cluster = cluster.filter(|new| self.cluster.is_some() || new.can_select());
    }

    /// For a gateway, before `push` is applied. Tells whether it brings new ServiceEntries.
    pub(crate) fn note_entries(&mut self, push: &Push) -> bool {
        let Push::Addresses { services, .. } = push else {
            return false;
        };
        self.cluster.is_some()
            && !self.lacks_addresses
            && Arc::make_mut(&mut self.unconfirmed).bound(services, &self.registry)
    }

    /// `None` removes it.
    fn set_policy(&mut self, name: String, policy: Option<Policy>) {
        if self.policies.get(&name).map(Arc::as_ref) == policy.as_ref() {
            return;
        }
        let held = Arc::make_mut(&mut self.policies);
        let before = match policy {
            Some(policy) => held.insert(name.clone(), Arc::new(policy)),
            None => held.remove(&name),
        };
        if self.cluster.is_some() && !self.lacks_policies {
            Arc::make_mut(&mut self.unconfirmed).pushed(&name, before);
        }
    }

    pub(crate) fn apply(&mut self, push: Push) {
        // istiod's first answers do not show what has changed since the watch was lost.
        if !self.is_synced() {
            self.cluster.take_if(|cluster| !cluster.can_select());
        }
        match push {
            Push::Addresses {
                workloads,
                services,
                removed,
            } => {
                let registry = Arc::make_mut(&mut self.registry);
                for workload in workloads {
                    registry.insert_workload(Arc::new(workload));
                }
                for service in services {
                    registry.insert_service(service);
                }
                for name in removed {
                    registry.remove(&name);
                }
                self.lacks_addresses = false;
            }
            Push::Policies {
                policies,
                unreadable,
                removed,
            } => {
                let changed = policies.into_iter().map(|it| (key(&it), Some(it)));
                for (name, policy) in changed.chain(removed.into_iter().map(|it| (it, None))) {
                    Arc::make_mut(&mut self.unreadable).remove(&name);
                    self.set_policy(name, policy);
                }
                for policy in unreadable {
                    // The last good version is closer to what was meant than a stand-in.
                    let name = key(&policy);
                    if !self.policies.contains_key(&name) {
                        Arc::make_mut(&mut self.unreadable).insert(name.clone());
                        self.set_policy(name, Some(policy));
                    }
                }
                self.lacks_policies = false;
            }
        }
    }
}

pub(crate) fn key(policy: &Policy) -> String {
    format!("{}/{}", policy.namespace, policy.name)
}

/// Whether `policy` applies to the workloads of `namespace` that do not name it.
pub(crate) fn covers(policy: &Policy, namespace: &str) -> bool {
    match policy.scope {
        Scope::Global => true,
        Scope::Namespace => policy.namespace == namespace,
        Scope::WorkloadSelector => false,
    }
}
