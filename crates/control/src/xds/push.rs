//! What one response changes.

use culvert_mesh::{Service, Workload};
use culvert_policy::ztunnel;

/// One response, or one part of a large one. Every response gives one, even if it is empty or partly rejected.
#[derive(Debug)]
pub enum Push {
    /// Workloads and services. One that could not be read in full is here too, marked as rejected.
    Addresses {
        /// New and changed workloads.
        workloads: Vec<Workload>,
        /// New and changed services.
        services: Vec<Service>,
        /// Uids and `namespace/hostname`s, to be removed after the above are applied.
        removed: Vec<String>,
    },
    /// Authorization policies.
    Policies {
        /// New and changed policies.
        policies: Vec<ztunnel::Policy>,
        /// For each rejected policy, one that allows nothing that it might have refused.
        unreadable: Vec<ztunnel::Policy>,
        /// `namespace/name`s, to be removed after the above are applied.
        removed: Vec<String>,
    },
}
