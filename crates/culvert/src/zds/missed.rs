//! The node's pods that istiod knows, and that the CNI agent has handed to some other proxy.

use std::collections::HashSet;

use culvert_control::NodePod;

use super::PodTable;

#[derive(Default)]
pub(super) struct MissedPods {
    /// Those that were missing at the last look.
    missing: HashSet<NodePod>,
    /// Those of them that the agent has been asked for. It may not know them at all.
    asked: HashSet<NodePod>,
}

impl MissedPods {
    /// The pods that were missing at the last look too, unless they have been asked for.
    pub(super) fn look(&mut self, pod_table: &PodTable) -> Vec<NodePod> {
        let missing = pod_table.missing();
        self.asked.retain(|pod| missing.contains(pod));
        let before = std::mem::replace(&mut self.missing, missing);
        let due = before.intersection(&self.missing);
        Vec::from_iter(due.filter(|pod| !self.asked.contains(pod)).cloned())
    }

    pub(super) fn mark_asked(&mut self, pods: Vec<NodePod>) {
        self.asked.extend(pods);
    }
}
