//! One connection to the CNI agent.

use std::collections::HashSet;
use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use culvert_control::WorkloadInfo;
use culvert_istio_api::zds::{Add, Payload};
use culvert_proxy::{NetworkNamespace, PodRequest};
use tokio::time::{MissedTickBehavior, interval, timeout};
use tracing::{info, warn};

use super::PodTable;
use super::missed::MissedPods;
use super::predecessor::Predecessor;
use super::socket::{Agent, Packet};
use crate::readiness::Readiness;

/// How often pods that are not served are looked at again.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// The longest that a second list of pods may take. The agent waits 5 s for each answer here.
const LIST_TIME: Duration = Duration::from_secs(3);

/// The most offered pods that one list looks for. The others are offered again.
const MAX_OFFERED: usize = 1024;

pub(super) struct Session<'a> {
    path: &'a Path,
    pod_table: &'a mut PodTable,
    home: &'a Arc<File>,
    /// The pods that the agent has named, until it has named them all.
    named: Option<HashSet<String>>,
    /// Until then too, if the pods are to be left to a proxy that serves them already.
    predecessor: Option<&'a mut Predecessor>,
    /// The unknown pods that have been offered since the last list for such pods, and its end.
    offered: Vec<WorkloadInfo>,
    listed_at: Option<Instant>,
}

pub(super) enum Ended {
    /// There is a predecessor, or may be. Hanging up in mid-list has the agent forget us at once.
    Deferred,
    Io(io::Error),
}

impl From<io::Error> for Ended {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl<'a> Session<'a> {
    pub(super) fn new(
        path: &'a Path,
        pod_table: &'a mut PodTable,
        home: &'a Arc<File>,
        mut predecessor: Option<&'a mut Predecessor>,
    ) -> Self {
        predecessor.iter_mut().for_each(|it| it.start_list());
        Self {
            path,
            pod_table,
            home,
            named: Some(HashSet::new()),
            predecessor,
            offered: Vec::new(),
            listed_at: None,
        }
    }

    pub(super) fn has_snapshot(&self) -> bool {
        self.named.is_none()
    }

    pub(super) async fn run(&mut self, readiness: &Readiness) -> Result<Infallible, Ended> {
        let agent = Agent::connect(self.path).await?;
        if self.predecessor.is_some() {
            self.take_unless_served(&agent).await?;
        }
        let (mut retries, mut missed) = (interval(RETRY_INTERVAL), MissedPods::default());
        retries.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            match &self.named {
                Some(_) => {}
                None if self.pod_table.is_failing() => {
                    readiness.wait_for("pods, of which none can be served")
                }
                None => readiness.set_ready(),
            }
            tokio::select! {
                packet = agent.receive() => agent.ack(self.handle_request(packet?).await).await?,
                Some(request) = self.pod_table.offered.recv() => self.find_offered(request).await,
                _ = retries.tick() => {
                    self.pod_table.retry().await;
                    if self.has_snapshot() {
                        self.recover(&mut missed).await;
                    }
                }
            }
        }
    }

    /// Reads the whole list before it listens in any pod, since that would take its connections.
    async fn take_unless_served(&mut self, agent: &Agent) -> Result<(), Ended> {
        let mut held = Vec::new();
        while let Some(predecessor) = &mut self.predecessor {
            let (request, descriptors) = match agent.receive().await? {
                Ok(packet) => packet,
                Err(problem) => {
                    agent.ack(refuse(&problem)).await?;
                    continue;
                }
            };
            match request.payload {
                Some(Payload::Add(add)) => {
                    let pod = pod(add, descriptors, self.home);
                    if pod
                        .as_ref()
                        .is_ok_and(|it| predecessor.serves(&it.0, &it.2))
                    {
                        return Err(Ended::Deferred);
                    }
                    agent.ack(pod.map(|pod| held.push(pod))).await?;
                }
                Some(Payload::Keep(keep)) => {
                    self.pod_table.keep(&keep.uid);
                    agent.ack(Ok(())).await?;
                }
                Some(Payload::SnapshotSent(())) if predecessor.is_absent() => {
                    self.predecessor = None;
                }
                Some(Payload::SnapshotSent(())) => return Err(Ended::Deferred),
                _ => agent.ack(Ok(())).await?,
            }
        }
        self.named = None;
        info!(target: "zds", pods = held.len(), "received the node's pods");
        for (uid, info, netns) in held {
            // It is logged, listed and tried again.
            let _ = self.pod_table.add(uid, info, netns).await;
        }
        Ok(agent.ack(Ok(())).await?)
    }

    /// Asks for the pods that went to another proxy, in case that one goes first.
    async fn recover(&mut self, missed: &mut MissedPods) {
        let due = missed.look(self.pod_table);
        if due.is_empty() {
            return;
        }
        let wanted = Vec::from_iter(due.iter().map(|pod| &pod.info));
        let listed = timeout(LIST_TIME, self.list(&wanted)).await;
        match listed.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(()) => missed.mark_asked(due),
            Err(error) => {
                warn!(target: "zds", %error, "cannot ask the CNI agent for missed pods; will try again")
            }
        }
        self.pod_table.retry().await;
    }

    /// Serves a pod that a predecessor offers, if the agent has it too.
    async fn find_offered(&mut self, request: PodRequest) {
        let PodRequest {
            uid,
            info,
            namespace,
            reply,
        } = request;
        match (self.pod_table.claim(&uid, &info).await, namespace) {
            (Some(receivers), None) => drop(reply.send(receivers)),
            (Some(_), Some(namespace)) => {
                let (inside, home) = (Arc::new(namespace), self.home.clone());
                // It is logged, listed and tried again.
                let _ = (self
                    .pod_table
                    .add(uid, info, NetworkNamespace::Pod { inside, home }))
                .await;
            }
            (None, _) if self.has_snapshot() => {
                if self.offered.len() < MAX_OFFERED && !self.offered.contains(&info) {
                    self.offered.push(info);
                }
                // The predecessor asks again, even about a pod that has been deleted.
                if (self.listed_at).is_some_and(|it| it.elapsed() < RETRY_INTERVAL) {
                    return;
                }
                let offered = std::mem::take(&mut self.offered);
                let _ = timeout(LIST_TIME, self.list(&Vec::from_iter(&offered))).await;
                self.listed_at = Some(Instant::now());
                self.pod_table.retry().await;
            }
            (None, _) => {}
        }
    }

    /// On a connection of its own, which ends before the agent would send it any new pod.
    async fn list(&mut self, wanted: &[&WorkloadInfo]) -> io::Result<()> {
        let agent = Agent::connect(self.path).await?;
        loop {
            match agent.receive().await?.map(|(it, fds)| (it.payload, fds)) {
                Ok((Some(Payload::SnapshotSent(())), _)) => return Ok(()),
                Ok((Some(Payload::Add(add)), descriptors)) => {
                    if let Ok((uid, info, netns)) = pod(add, descriptors, self.home)
                        && wanted.contains(&&info)
                    {
                        self.pod_table.stand_by(uid, info, netns);
                    }
                }
                _ => {}
            }
            agent.ack(Ok(())).await?;
        }
    }

    async fn handle_request(&mut self, packet: Packet) -> Result<(), String> {
        let (request, descriptors) = packet.or_else(|problem| refuse(&problem))?;
        match request.payload {
            Some(Payload::Add(add)) => {
                // If the pod is being served, it goes on so, whatever is wrong with the request.
                let (uid, pod) = (add.uid.clone(), pod(add, descriptors, self.home));
                if let Some(named) = &mut self.named
                    && (pod.is_ok() || self.pod_table.contains(&uid))
                {
                    named.insert(uid);
                }
                let (uid, info, netns) = pod?;
                self.pod_table.add(uid, info, netns).await
            }
            Some(Payload::Del(del)) => {
                self.pod_table.remove(&del.uid);
                Ok(())
            }
            Some(Payload::Keep(keep)) => {
                let Some(named) = &mut self.named else {
                    return refuse("a keep came after the snapshot");
                };
                self.pod_table.keep(&keep.uid);
                named.insert(keep.uid);
                Ok(())
            }
            Some(Payload::SnapshotSent(())) => {
                let Some(named) = self.named.take() else {
                    return refuse("a second snapshot came");
                };
                self.pod_table.retain(&named);
                info!(target: "zds", pods = named.len(), "received the node's pods");
                Ok(())
            }
            None => refuse("the request is of an unknown kind"),
        }
    }
}

/// The uid, names and network namespace of the pod that a request adds.
fn pod(
    add: Add,
    descriptors: Vec<OwnedFd>,
    home: &Arc<File>,
) -> Result<(String, WorkloadInfo, NetworkNamespace), String> {
    let Ok([namespace]) = <[OwnedFd; 1]>::try_from(descriptors) else {
        return refuse("an add must carry one descriptor; the proxy may be out of descriptors");
    };
    let Some(info) = add.workload_info else {
        return refuse("an add has no workload_info");
    };
    let info = WorkloadInfo {
        namespace: info.namespace,
        name: info.name,
        service_account: match info.service_account {
            account if account.is_empty() => "default".to_owned(),
            account => account,
        },
    };
    let netns = NetworkNamespace::Pod {
        inside: Arc::new(namespace),
        home: home.clone(),
    };
    Ok((add.uid, info, netns))
}

/// Exiting, as ztunnel does, would take every pod on the node along.
fn refuse<T>(problem: &str) -> Result<T, String> {
    warn!(target: "zds", error = problem, "refused a request of the CNI agent");
    Err(problem.to_owned())
}
