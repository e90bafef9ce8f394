//! Whether another proxy serves the node. The only sign of one is its listeners in the pods.

use std::collections::HashSet;
use std::time::Duration;

use culvert_proxy::NetworkNamespace;
use tokio::time::sleep;
use tracing::warn;

/// How often a listener is looked for, and the agent asked while the node has no pod.
const INTERVAL: Duration = Duration::from_secs(1);

/// What the agent's lists of pods have shown so far.
#[derive(Default)]
pub(super) struct Predecessor {
    /// A pod that it serves.
    served_pod: Option<NetworkNamespace>,
    /// The pods that nobody served in the list before this one, if there was one.
    unserved_before: Option<HashSet<String>>,
    unserved: HashSet<String>,
    is_logged: bool,
}

impl Predecessor {
    pub(super) fn start_list(&mut self) {
        self.served_pod = None;
    }

    /// Whether this pod of the list shows that there is one.
    pub(super) fn serves(&mut self, uid: &str, netns: &NetworkNamespace) -> bool {
        if !netns.has_proxy() {
            self.unserved.insert(uid.to_owned());
            return false;
        }
        if !std::mem::replace(&mut self.is_logged, true) {
            warn!(target: "zds", "leaving the node's pods to the proxy that serves them, until the watch on the Kubernetes API has synced");
        }
        self.served_pod = Some(netns.clone());
        self.unserved.clear();
        self.unserved_before = Some(HashSet::new());
        true
    }

    /// Whether the list that has ended shows that there is none. The agent lists a new pod before
    /// it hands it over, so one that has appeared since the last list shows nothing yet.
    pub(super) fn is_absent(&mut self) -> bool {
        let unserved = std::mem::take(&mut self.unserved);
        let is_absent = match &self.unserved_before {
            Some(before) => !before.is_disjoint(&unserved),
            None => !unserved.is_empty(),
        };
        self.unserved_before = Some(unserved);
        is_absent
    }

    /// Resolves when the agent should be asked again.
    pub(super) async fn may_have_gone(&self) {
        sleep(INTERVAL).await;
        while self
            .served_pod
            .as_ref()
            .is_some_and(NetworkNamespace::has_proxy)
        {
            sleep(INTERVAL).await;
        }
    }
}
