//! The pods that the CNI agent has handed over.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::Result;
use culvert_control::{Enrolment, WorkloadInfo};
use tokio::sync::watch;
use tracing::{info, warn};

use crate::proxy::{Network, Pods, Served};

/// Each pod's names, and why it is not served if it is not, by its uid.
pub(crate) type Listing = BTreeMap<String, (WorkloadInfo, Option<String>)>;

pub(crate) struct Roster {
    pods: Arc<Pods>,
    enrolment: Enrolment,
    entries: BTreeMap<String, Entry>,
    listing: watch::Sender<Listing>,
}

struct Entry {
    info: WorkloadInfo,
    network: Network,
    state: Result<Served, String>,
}

impl Roster {
    pub(crate) fn new(
        pods: Arc<Pods>,
        enrolment: Enrolment,
        listing: watch::Sender<Listing>,
    ) -> Self {
        Self {
            pods,
            enrolment,
            entries: BTreeMap::new(),
            listing,
        }
    }

    /// Serves a pod, unless it is being served in that namespace already.
    pub(super) async fn add(
        &mut self,
        uid: String,
        info: WorkloadInfo,
        network: Network,
    ) -> Result<(), String> {
        let old = self.entries.get(&uid);
        if old.is_some_and(|old| {
            old.state.is_ok() && old.info == info && old.network.id() == network.id()
        }) {
            return Ok(());
        }
        let old_problem = self.entries.remove(&uid).and_then(|old| old.state.err());

        let state = self.start(&uid, &info, &network).await;
        let state = state.map_err(|error| format!("{error:#}"));
        let (
            problem,
            WorkloadInfo {
                namespace, name, ..
            },
        ) = (state.as_ref().err().cloned(), &info);
        match &problem {
            None => info!(target: "zds", uid, namespace, name, "serving a pod"),
            Some(_) if problem == old_problem => {}
            Some(error) => {
                warn!(target: "zds", uid, namespace, name, error, "cannot serve a pod; will try again")
            }
        }
        self.listing.send_modify(|listing| {
            listing.insert(uid.clone(), (info.clone(), problem.clone()));
        });
        self.entries.insert(
            uid,
            Entry {
                info,
                network,
                state,
            },
        );
        problem.map_or(Ok(()), Err)
    }

    async fn start(&self, uid: &str, info: &WorkloadInfo, network: &Network) -> Result<Served> {
        let receivers = self.enrolment.enrol(info.clone()).await?;
        self.pods.serve(uid, network.clone(), receivers).await
    }

    /// Cuts a pod's connections and lets go of its namespace.
    pub(super) fn remove(&mut self, uid: &str) {
        if let Some(Entry { info, .. }) = self.entries.remove(uid) {
            info!(target: "zds", uid, namespace = info.namespace, name = info.name, "a pod has left");
            self.listing
                .send_modify(|listing| drop(listing.remove(uid)));
        }
    }

    pub(super) fn retain(&mut self, uids: &HashSet<String>) {
        let gone = self.entries.keys().filter(|uid| !uids.contains(*uid));
        for uid in Vec::from_iter(gone.cloned()) {
            self.remove(&uid);
        }
    }

    pub(super) fn contains(&self, uid: &str) -> bool {
        self.entries.contains_key(uid)
    }

    /// Tries the pods that failed again.
    pub(super) async fn retry(&mut self) {
        let failed = self.entries.iter().filter(|(_, it)| it.state.is_err());
        let failed = failed.map(|(uid, it)| (uid.clone(), it.info.clone(), it.network.clone()));
        for (uid, info, network) in Vec::from_iter(failed) {
            // It is logged and listed.
            let _ = self.add(uid, info, network).await;
        }
    }

    /// One broken pod is the pod's fault. If there are several and none works, it is the proxy's.
    pub(super) fn is_failing(&self) -> bool {
        self.entries.len() > 1 && self.entries.values().all(|it| it.state.is_err())
    }
}
