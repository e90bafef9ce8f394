//! The loop that follows the sources and publishes what they say.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use culvert_identity::{CredentialsError, InvalidSpiffeId, Revocations};
use culvert_mesh::{InboundPorts, Registry};
use culvert_routes::Problem;
use culvert_yaml::Diagnostics;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{self, Instant};
use tracing::warn;

use crate::background::in_background;
use crate::certificates::Certificates;
use crate::config_files::{ConfigFiles, summary};
use crate::health::Reload;
use crate::issuer::Issuer;
use crate::jwks::{Fetcher, InvalidCidr, KeyRequests, Refresher};
use crate::prefetch::{NodePod, Prefetch};
use crate::retired::RetiredRegistries;
use crate::revocations::RevocationFile;
use crate::state::{ConfigState, Policies};
use crate::waypoint::WaypointState;
use crate::workloads::{Plan, Receivers, WorkloadWatch, WorkloadWatches};
use crate::xds::{self, Push, XdsHealth};
use crate::{
    CertificateSource, Health, KubeHealth, MeshSource, Sources, Status, WorkloadInfo, kube,
};

/// An edit is read once it has lain still this long, so it takes effect within twice this.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The watch on the Kubernetes API is probed once it has been behind istiod for this long.
const WATCH_LAG: Duration = Duration::from_millis(250);

/// Resources in a push that is applied on the control thread, which also answers probes.
const SMALL_PUSH: usize = 256;

/// Resources in a push that leaves some megabytes of free heap behind it.
const HUGE_PUSH: usize = 4096;

/// Pods that have been handed over and wait for a policy to finish compiling.
const ADDITIONS: usize = 1024;
/// Problems that wait to be written as Events. Any more show only in the log and the metrics.
const EVENTS: usize = 4096;

/// The owner of a proxy's certificates and configuration.
pub struct Control {
    sources: Arc<Sources>,
    certificates: Option<Certificates>,
    revocations: Option<RevocationFile>,
    issuer: Option<Issuer>,
    files: ConfigFiles,
    keys: Refresher,
    state: ConfigState,
    workloads: WorkloadWatches,
    prefetch: Prefetch,
    retired: RetiredRegistries,
    additions: (mpsc::Sender<WorkloadWatch>, mpsc::Receiver<WorkloadWatch>),
    reload_requests: Arc<Notify>,
    registry: watch::Sender<Arc<Registry>>,
    policies: watch::Sender<Arc<Policies>>,
    health: watch::Sender<Health>,
    xds_health: watch::Sender<XdsHealth>,
    /// Has the watch on the Kubernetes API renewed, and holds when it last did.
    probes: (watch::Sender<()>, Instant),
    /// The namespaces that a waypoint watches.
    namespaces: watch::Sender<BTreeSet<String>>,
    /// Where a waypoint's problems become Events, once it runs.
    events: Option<mpsc::Sender<Problem>>,
}

/// Adds workloads to a node proxy.
#[derive(Clone)]
pub struct WorkloadManager {
    additions: mpsc::Sender<WorkloadWatch>,
    inbound_ports: Arc<InboundPorts>,
    registry: watch::Receiver<Arc<Registry>>,
    keys: KeyRequests,
    node_pods: watch::Receiver<HashMap<Arc<str>, NodePod>>,
}

impl WorkloadManager {
    /// Serves a pod for as long as the receivers, or any clone of them, are kept. It does not wait
    /// for the mesh to know the pod.
    pub async fn add(&self, uid: &str, info: WorkloadInfo) -> Result<Receivers, InvalidSpiffeId> {
        (self.add_with(Some(uid.to_owned()), info, self.inbound_ports.clone())).await
    }

    /// The same for a pod that exposes other ports than the rest, and whose uid may be unknown.
    pub async fn add_with(
        &self,
        uid: Option<String>,
        info: WorkloadInfo,
        inbound_ports: Arc<InboundPorts>,
    ) -> Result<Receivers, InvalidSpiffeId> {
        let workload = WorkloadWatch::new(Some(info), uid, inbound_ports)?;
        let receivers = workload.receivers(self.registry.clone(), self.keys.clone());
        // If the loop has ended, so will the process.
        let _ = self.additions.send(workload).await;
        Ok(receivers)
    }

    /// The pods that istiod says are in the mesh and on this node.
    pub fn node_pods(&self) -> Vec<NodePod> {
        self.node_pods.borrow().values().cloned().collect()
    }
}

/// Why the sources could not be loaded. The message names the file.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// The certificate folder is unusable.
    #[error(transparent)]
    Certificates(#[from] CredentialsError),
    /// The revocation lists are unusable.
    #[error("{0}")]
    Revocations(String),
    /// The policies or the local YAML are unusable.
    #[error(transparent)]
    Configuration(#[from] Diagnostics),
    /// The workload's names make no identity.
    #[error("PROXY_WORKLOAD_INFO is invalid: {0}")]
    Workload(#[from] InvalidSpiffeId),
    /// The ranges that JWT keys may not come from are unreadable.
    #[error(transparent)]
    BlockedCidrs(#[from] InvalidCidr),
}

impl Control {
    /// Reads all files once. Whatever needs the network follows in [`run`](Self::run).
    pub fn load(sources: Sources) -> Result<Self, LoadError> {
        let sources = Arc::new(sources);
        let (certificates, issuer) = match &sources.certificates {
            CertificateSource::Folder(dir) => (Some(Certificates::load(dir)?), None),
            CertificateSource::Ca(source) => (None, Some(Issuer::new(source.clone()))),
        };
        let revocations = sources.revocations.as_deref().map(RevocationFile::load);
        let revocations = revocations.transpose().map_err(LoadError::Revocations)?;
        let credentials = certificates.as_ref().map(|folder| &folder.current);
        let follows_xds = matches!(sources.mesh, MeshSource::Xds(_));
        let mut state = ConfigState {
            lacks_addresses: follows_xds,
            lacks_policies: follows_xds,
            ..ConfigState::default()
        };
        let id = credentials.map(|credentials| credentials.id());
        let files = ConfigFiles::load(sources.clone(), id, &mut state)?;

        let mut workloads = WorkloadWatches::default();
        if sources.node.is_none() {
            let inbound_ports = Arc::new(sources.inbound_ports.clone());
            let uid = (sources.policy.kube.as_ref()).and_then(|kube| kube.pod_uid.clone());
            workloads.add(WorkloadWatch::new(
                sources.workload.clone(),
                uid,
                inbound_ports,
            )?);
        }
        credentials.inspect(|credentials| workloads.set_credentials(credentials));
        let plan = workloads.plan(&state, &sources, true);
        let plan = plan.compile(&sources).check()?;

        let mut control = Self {
            keys: Refresher::new(Fetcher::from_env()?, sources.policy.jwks_refresh),
            state: ConfigState::default(),
            prefetch: Prefetch::default(),
            retired: RetiredRegistries::default(),
            additions: mpsc::channel(ADDITIONS),
            reload_requests: Arc::default(),
            registry: Default::default(),
            policies: Default::default(),
            xds_health: Default::default(),
            namespaces: Default::default(),
            events: None,
            probes: (watch::Sender::default(), Instant::now()),
            health: watch::Sender::new(Health {
                certificate_expiry: credentials.map(|it| it.validity().not_after),
                revocations: revocations.as_ref().map(|_| Default::default()),
                ..Health::default()
            }),
            sources,
            certificates,
            revocations,
            issuer,
            files,
            workloads,
        };
        control.commit(state, plan);
        Ok(control)
    }

    /// Channels for the data path of the one workload; `None` for a node proxy.
    pub fn receivers(&self) -> Option<Receivers> {
        let workload = self
            .workloads
            .first()
            .filter(|_| self.sources.node.is_none());
        workload.map(|workload| workload.receivers(self.registry.subscribe(), self.keys.requests()))
    }

    /// The certificates that peers may not use, if there is a path for revocation lists.
    pub fn revocations(&self) -> Option<watch::Receiver<Arc<Revocations>>> {
        self.revocations.as_ref().map(|it| it.current.subscribe())
    }

    /// The way to add a node's pods.
    pub fn workload_manager(&self) -> WorkloadManager {
        WorkloadManager {
            keys: self.keys.requests(),
            additions: self.additions.0.clone(),
            inbound_ports: Arc::new(self.sources.inbound_ports.clone()),
            node_pods: self.prefetch.pods.subscribe(),
            registry: self.registry.subscribe(),
        }
    }

    /// Each `notify_one` has [`run`](Self::run) make a [`reload`](Self::reload).
    pub fn reload_requests(&self) -> Arc<Notify> {
        self.reload_requests.clone()
    }

    /// Channels for metrics, readiness and the configuration dump.
    pub fn status(&self) -> Status {
        let follows_xds = matches!(self.sources.mesh, MeshSource::Xds(_));
        Status {
            health: self.health.subscribe(),
            registry: self.registry.subscribe(),
            policies: self.policies.subscribe(),
            xds: follows_xds.then(|| self.xds_health.subscribe()),
            issuer: self.issuer.clone(),
        }
    }

    /// Follows the sources until the future is dropped.
    pub async fn run(mut self) {
        let (pusher, mut pushes) = mpsc::channel(1);
        let (publisher, mut clusters) = watch::channel(None);
        let (sources, xds_health) = (self.sources.clone(), self.xds_health.clone());
        let (probes, namespaces) = (self.probes.0.subscribe(), self.namespaces.subscribe());
        let (reporter, problems) = mpsc::channel(EVENTS);
        self.events = Some(reporter);
        // Boxed, so that a proxy without these sources does not pay for their state.
        let xds = async {
            if let MeshSource::Xds(source) = &sources.mesh {
                Box::pin(xds::follow((**source).clone(), pusher, xds_health)).await;
            }
        };
        let kube = async {
            match (&sources.policy.kube, &sources.waypoint) {
                (Some(source), None) => {
                    Box::pin(kube::follow(source.clone(), probes, publisher)).await
                }
                (Some(source), Some(waypoint)) => {
                    let name = format!("{}/{}", waypoint.namespace, waypoint.name);
                    let follow =
                        kube::follow_namespaces(source.clone(), namespaces, probes, publisher);
                    let report = kube::events::report(source, &name, problems);
                    tokio::join!(Box::pin(follow), Box::pin(report));
                }
                (None, _) => {}
            }
        };

        let events = async {
            let mut next_poll = Instant::now() + POLL_INTERVAL;
            loop {
                if let Some(issuer) = &self.issuer {
                    self.workloads.subscribe(issuer);
                }
                tokio::select! {
                    () = time::sleep_until(next_poll) => {
                        self.poll().await;
                        next_poll = Instant::now() + POLL_INTERVAL;
                    }
                    () = self.reload_requests.notified() => self.reload().await,
                    changed = self.keys.next() => self.publish(changed),
                    Some((push, applied)) = pushes.recv() => {
                        self.apply(push).await;
                        let _ = applied.send(());
                    }
                    Ok(()) = clusters.changed(), if sources.policy.kube.is_some() => {
                        let mut state = self.state.clone();
                        state.set_cluster(clusters.borrow_and_update().clone());
                        self.change(state, true).await;
                    }
                    Some(workload) = self.additions.1.recv() => {
                        self.workloads.add(workload);
                        self.change(self.state.clone(), false).await;
                    }
                }
            }
        };
        tokio::join!(xds, kube, events);
    }

    /// Reads all files at once, taking it that their writer has finished.
    pub async fn reload(&mut self) {
        if let Some(certificates) = &mut self.certificates {
            certificates.force();
        }
        self.revocations.iter_mut().for_each(RevocationFile::force);
        self.files.force();
        self.poll().await;
    }

    /// Looks at the files and the clock once. [`run`](Self::run) does this twice a second.
    pub async fn poll(&mut self) {
        self.free_retired().await;
        self.poll_certificates();
        if let Some(file) = &mut self.revocations
            && let Some(outcome) = file.poll().await
        {
            self.health.send_modify(|health| {
                (health.revocations.get_or_insert_default()).record("revocation lists", outcome);
            });
        }
        if let Some(outcome) = self.poll_configuration().await {
            self.health
                .send_modify(|health| health.configuration.record("policies", outcome));
        }
        if self.sources.node.is_some() {
            self.workloads.remove_departed();
        }
        if !self.xds_health.borrow().connected {
            self.state.istiod_away = Some(Instant::now());
        }
        if self.workloads.is_overdue() {
            self.change(self.state.clone(), true).await;
        }
        self.probe_watch();
        self.publish(false);
    }

    /// A watch whose packets are dropped looks like a quiet one, until istiod sends what it has not.
    fn probe_watch(&mut self) {
        let (probes, last) = &mut self.probes;
        let mut lags = self.state.unconfirmed.times().chain(self.workloads.lags());
        if lags.any(|since| since > *last && since.elapsed() >= WATCH_LAG) {
            *last = Instant::now();
            probes.send_replace(());
        }
    }

    fn poll_certificates(&mut self) {
        let Some(certificates) = &mut self.certificates else {
            return;
        };
        let before = certificates.current.clone();
        let Some(outcome) = certificates.poll() else {
            return;
        };
        let current = &certificates.current;
        if outcome == Ok(Reload::Applied) {
            self.workloads.set_credentials(current);
            if before.id() != current.id() {
                self.files.invalidate();
            }
        }
        self.health.send_modify(|health| {
            health.certificate_expiry = Some(current.validity().not_after);
            health.certificates.record("certificates", outcome);
        });
    }

    /// `None` if there was nothing to read. Files that somebody can mend keep their last good version.
    async fn poll_configuration(&mut self) -> Option<Result<Reload, String>> {
        let id = self.certificates.as_ref().map(|it| it.current.id());
        let update = match self.files.poll(id, &self.state)? {
            Ok(Some(update)) => update,
            Ok(None) => return Some(Ok(Reload::Same)),
            Err(problem) => return Some(Err(problem)),
        };
        let reload = async {
            let (digests, mut state) = (update.digests, self.state.clone());
            let state = in_background(move || update.apply(&mut state).map(|()| state)).await?;
            let plan = self.compile(&state, true).await.check()?;
            self.files.accept(digests);
            self.commit(state, plan);
            Ok(Reload::Applied)
        };
        Some(reload.await.map_err(|problems| summary(&problems)))
    }

    async fn apply(&mut self, mut push: Push) {
        // istiod sends only the policies that select pods, and none of those applies to a waypoint.
        if let (
            Some(_),
            Push::Policies {
                policies,
                unreadable,
                ..
            },
        ) = (&self.sources.waypoint, &mut push)
        {
            policies.clear();
            unreadable.clear();
        }
        if let (Some(node), Some(issuer)) = (&self.sources.node, &self.issuer) {
            self.prefetch.follow(&push, node, issuer);
        }
        let (size, policies_changed) = match &push {
            Push::Addresses {
                workloads,
                services,
                removed,
            } => (workloads.len() + services.len() + removed.len(), false),
            Push::Policies { policies, .. } => (policies.len(), true),
        };
        let mut state = self.state.clone();
        let has_new_entries =
            self.sources.egress.gateway_name.is_some() && state.note_entries(&push);
        let apply = move || {
            state.apply(push);
            state
        };
        let state = match size {
            ..=SMALL_PUSH => apply(),
            _ => in_background(apply).await,
        };
        if policies_changed && self.sources.policy.kube.is_none() {
            state.warn_of_stripped(&self.state);
            let count = state.stripped().count();
            (self.health).send_modify(|health| health.stripped_policies = count);
        }
        self.change(state, policies_changed || has_new_entries)
            .await;
        self.retired.note_change(size);
        self.free_retired().await;
    }

    async fn free_retired(&mut self) {
        let (unread, size) = self.retired.take_unread();
        if size > SMALL_PUSH {
            in_background(move || {
                drop(unread);
                if size > HUGE_PUSH {
                    culvert_sys::release_free_memory();
                }
            })
            .await;
        }
    }

    /// Makes a change that cannot be refused. A workload whose policy does not compile is closed.
    async fn change(&mut self, mut state: ConfigState, mut policies_changed: bool) {
        if self.sources.waypoint.is_some() {
            let sources = self.sources.clone();
            (policies_changed, state) =
                in_background(move || (state.update_routes(&sources) || policies_changed, state))
                    .await;
        }
        let plan = self.compile(&state, policies_changed).await;
        self.commit(state, plan);
    }

    async fn compile(&self, state: &ConfigState, policies_changed: bool) -> Plan {
        let plan = self.workloads.plan(state, &self.sources, policies_changed);
        let sources = self.sources.clone();
        match plan.is_small() {
            true => plan.compile(&sources),
            false => in_background(move || plan.compile(&sources)).await,
        }
    }

    fn commit(&mut self, state: ConfigState, plan: Plan) {
        self.workloads.adopt(plan);
        self.follow_waypoint(&state.waypoint);
        let old = std::mem::replace(&mut self.state, state).registry;
        let is_new = !Arc::ptr_eq(&old, &self.state.registry);
        if is_new {
            self.registry.send_replace(self.state.registry.clone());
        }
        self.policies.send_replace(self.state.policies.clone());
        self.publish(false);
        if is_new {
            self.retired.add(old);
        }
    }

    /// Watches the namespaces that a waypoint will need, and reports what it will not do.
    fn follow_waypoint(&self, next: &WaypointState) {
        if *self.namespaces.borrow() != *next.namespaces {
            self.namespaces.send_replace((*next.namespaces).clone());
        }
        for stray in next.strays.difference(&self.state.waypoint.strays) {
            warn!(target: "routes", "{stray}");
        }
        for problem in next.problems_since(&self.state.waypoint) {
            warn!(target: "routes", resource = %problem.resource, "{}", problem.message);
            // One from a file has no uid.
            if let (Some(events), false) = (&self.events, problem.resource.metadata.uid.is_empty())
            {
                let _ = events.try_send(problem.clone());
            }
        }
    }

    fn publish(&mut self, keys_changed: bool) {
        self.workloads.publish(&self.keys, keys_changed);
        if let Some(desired) = self.workloads.take_remote_keys() {
            self.keys.want(&desired, &self.state.documents);
        }
        self.health.send_modify(|health| {
            health.keys = self.keys.health();
            health.is_synced = self.state.is_synced();
            health.closed_workloads = self.workloads.closed();
            let waypoint = self.sources.waypoint.as_ref();
            health.routes = waypoint.map(|_| self.state.waypoint.routes.clone());
            health.awaited_namespaces = self.state.waypoint.awaited;
            let lacks_own = |cluster: &kube::Cluster| {
                let root = || self.state.root_namespace(&self.sources);
                waypoint
                    .is_some_and(|it| !(cluster.covers(&it.namespace) && cluster.covers(&root())))
            };
            health.kube = (self.sources.policy.kube.as_ref()).map(|_| match &self.state.cluster {
                None => KubeHealth::Unsynced,
                Some(cluster) if lacks_own(cluster) => KubeHealth::Unsynced,
                Some(cluster) if cluster.is_current() => KubeHealth::Current,
                Some(_) => KubeHealth::Stale,
            });
        });
    }
}
