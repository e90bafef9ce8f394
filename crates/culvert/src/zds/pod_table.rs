//! The pods that the CNI agent has handed over.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::Result;
use culvert_control::{NodePod, Receivers, WorkloadInfo, WorkloadManager};
use culvert_proxy::{NetworkNamespace, PodRequest, ProxyHandle, WorkloadGuard};
use tokio::sync::{mpsc, watch};
use tracing::{info, warn};

/// Each pod's names, and why it is not served if it is not, by its uid.
pub(crate) type PodStatuses = BTreeMap<String, (WorkloadInfo, Option<String>)>;

/// How often a pod has begun to be served.
pub(crate) static PODS_STARTED: AtomicUsize = AtomicUsize::new(0);

pub(crate) struct PodTable {
    proxy: Arc<ProxyHandle>,
    workloads: WorkloadManager,
    entries: BTreeMap<String, Entry>,
    /// The pods that went to another proxy. Each is served once that one stops listening in it.
    standby: BTreeMap<String, (WorkloadInfo, NetworkNamespace)>,
    /// The pods whose namespace the agent has lost, and so only a predecessor can give us. With
    /// what the control plane has for the names that one has claimed.
    kept: BTreeMap<String, Option<(WorkloadInfo, Receivers)>>,
    statuses: watch::Sender<PodStatuses>,
    /// The pods that a predecessor offers and we do not serve.
    pub(super) offered: mpsc::Receiver<PodRequest>,
}

struct Entry {
    info: WorkloadInfo,
    netns: NetworkNamespace,
    state: Result<WorkloadGuard, String>,
}

impl PodTable {
    pub(crate) fn new(
        proxy: Arc<ProxyHandle>,
        workloads: WorkloadManager,
        statuses: watch::Sender<PodStatuses>,
        offered: mpsc::Receiver<PodRequest>,
    ) -> Self {
        Self {
            proxy,
            workloads,
            entries: BTreeMap::new(),
            standby: BTreeMap::new(),
            kept: BTreeMap::new(),
            statuses,
            offered,
        }
    }

    /// Serves a pod, unless it is being served in that namespace already.
    pub(super) async fn add(
        &mut self,
        uid: String,
        info: WorkloadInfo,
        netns: NetworkNamespace,
    ) -> Result<(), String> {
        self.standby.remove(&uid);
        // Its certificate is held until the pod has it too.
        let _claimed = self.kept.remove(&uid);
        let old = self.entries.get(&uid);
        if old.is_some_and(|old| {
            old.state.is_ok() && old.info == info && old.netns.id() == netns.id()
        }) {
            return Ok(());
        }
        let old_problem = self.entries.remove(&uid).and_then(|old| old.state.err());

        let state = self.start(&uid, &info, &netns).await;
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
        PODS_STARTED.fetch_add(state.is_ok().into(), Ordering::Relaxed);
        self.statuses.send_modify(|statuses| {
            statuses.insert(uid.clone(), (info.clone(), problem.clone()));
        });
        self.entries.insert(uid, Entry { info, netns, state });
        problem.map_or(Ok(()), Err)
    }

    async fn start(
        &self,
        uid: &str,
        info: &WorkloadInfo,
        netns: &NetworkNamespace,
    ) -> Result<WorkloadGuard> {
        let receivers = self.workloads.add(uid, info.clone()).await?;
        self.proxy.serve(uid, netns.clone(), receivers).await
    }

    /// Keeps a pod that the agent has handed to another proxy.
    pub(super) fn stand_by(&mut self, uid: String, info: WorkloadInfo, netns: NetworkNamespace) {
        if (self.entries.get(&uid)).is_none_or(|old| old.netns.id() != netns.id()) {
            self.standby.insert(uid, (info, netns));
        }
    }

    /// Notes a pod that the agent names without its namespace.
    pub(super) fn keep(&mut self, uid: &str) {
        if !self.contains(uid) {
            self.kept.entry(uid.to_owned()).or_default();
        }
    }

    /// For a pod that is [kept](Self::keep), what the control plane has for the names `info`.
    pub(super) async fn claim(&mut self, uid: &str, info: &WorkloadInfo) -> Option<Receivers> {
        let claimed = self.kept.get_mut(uid)?;
        if claimed.as_ref().is_none_or(|(names, _)| names != info) {
            *claimed = Some((
                info.clone(),
                self.workloads.add(uid, info.clone()).await.ok()?,
            ));
        }
        claimed.as_ref().map(|(_, receivers)| receivers.clone())
    }

    /// The pods that istiod places on this node, and whose network namespace is not held.
    pub(super) fn missing(&self) -> HashSet<NodePod> {
        let served = self.entries.values().map(|it| (&it.info, &it.netns));
        let standby = self.standby.values().map(|(info, netns)| (info, netns));
        let held = Vec::from_iter(served.chain(standby));
        let mut pods = self.workloads.node_pods();
        // A pod whose sandbox is made again keeps its names, and gets another address.
        pods.retain(|pod| {
            let mut named = held.iter().filter(|(info, _)| **info == pod.info);
            !named.any(|(_, netns)| netns.may_have_address(pod.address))
        });
        HashSet::from_iter(pods)
    }

    /// Cuts a pod's connections and lets go of its namespace.
    pub(super) fn remove(&mut self, uid: &str) {
        self.standby.remove(uid);
        self.kept.remove(uid);
        if let Some(Entry { info, .. }) = self.entries.remove(uid) {
            info!(target: "zds", uid, namespace = info.namespace, name = info.name, "a pod has left");
            self.statuses
                .send_modify(|statuses| drop(statuses.remove(uid)));
        }
    }

    pub(super) fn retain(&mut self, uids: &HashSet<String>) {
        self.standby.clear();
        self.kept.retain(|uid, _| uids.contains(uid));
        let gone = self.entries.keys().filter(|uid| !uids.contains(*uid));
        for uid in Vec::from_iter(gone.cloned()) {
            self.remove(&uid);
        }
    }

    pub(super) fn contains(&self, uid: &str) -> bool {
        self.entries.contains_key(uid)
    }

    /// Tries the pods that failed again, and takes those that another proxy has left.
    pub(super) async fn retry(&mut self) {
        let left = self.standby.extract_if(.., |_, (_, it)| !it.has_proxy());
        let mut due = Vec::from_iter(left.map(|(uid, (info, netns))| (uid, info, netns)));
        for (
            uid,
            WorkloadInfo {
                namespace, name, ..
            },
            _,
        ) in &due
        {
            warn!(target: "zds", uid, namespace, name, "taking a pod that was handed to a proxy which has gone");
        }
        let failed = self.entries.iter().filter(|(_, it)| it.state.is_err());
        let failed = failed.map(|(uid, it)| (uid.clone(), it.info.clone(), it.netns.clone()));
        due.splice(..0, failed);
        for (uid, info, netns) in due {
            // It is logged and listed.
            let _ = self.add(uid, info, netns).await;
        }
    }

    /// One broken pod is the pod's fault. If there are several and none works, it is the proxy's.
    pub(super) fn is_failing(&self) -> bool {
        self.entries.len() > 1 && self.entries.values().all(|it| it.state.is_err())
    }
}
