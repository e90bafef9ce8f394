//! What all sources have said, before it is worked out for any one workload.

use std::collections::BTreeMap;
use std::sync::Arc;

use culvert_mesh::Registry;
use culvert_policy::input::File;
use culvert_policy::ztunnel::Policy;

use crate::kube::Cluster;
use crate::xds::Push;

/// Connection-level policies by `namespace/name`.
pub type Policies = BTreeMap<String, Arc<Policy>>;

/// Cheap to clone, so that a change can be tried before it is made.
#[derive(Clone, Default)]
pub(crate) struct World {
    pub(crate) registry: Arc<Registry>,
    pub(crate) policies: Arc<Policies>,
    /// The policy files.
    pub(crate) documents: Vec<Arc<File>>,
    /// The Kubernetes API's policies and labels, once they have synced.
    pub(crate) cluster: Option<Arc<Cluster>>,
    /// Whether xDS has yet to answer with addresses, and with policies. Until it has sent both, a
    /// workload could lack a policy that applies to everything.
    pub(crate) lacks_addresses: bool,
    pub(crate) lacks_policies: bool,
}

impl World {
    pub(crate) fn is_synced(&self) -> bool {
        !self.lacks_addresses && !self.lacks_policies
    }

    pub(crate) fn apply(&mut self, push: Push) {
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
                let held = Arc::make_mut(&mut self.policies);
                for policy in policies {
                    held.insert(key(&policy), Arc::new(policy));
                }
                // The last good version is closer to what was meant than a stand-in.
                for policy in unreadable {
                    held.entry(key(&policy)).or_insert_with(|| Arc::new(policy));
                }
                for name in removed {
                    held.remove(&name);
                }
                self.lacks_policies = false;
            }
        }
    }
}

pub(crate) fn key(policy: &Policy) -> String {
    format!("{}/{}", policy.namespace, policy.name)
}
