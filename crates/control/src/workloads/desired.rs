//! What the sources mean for one workload, before it is compiled and published.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use culvert_mesh::{Awaited, ServiceBinding, Workload};
use culvert_routes::Routes;
use tokio::time::Instant;
use tracing::warn;

use super::inputs::PolicyInputs;
use super::peer_authentication;
use crate::Sources;
use crate::kube::{Cluster, Labels, PodPolicies};
use crate::state::{ConfigState, key};

/// istiod sends a workload and the policies that it names in separate responses, a moment apart.
/// For this long, open connections are not closed over the gap.
pub(super) const POLICY_GRACE: Duration = Duration::from_secs(5);

/// How long istiod has, while it can be reached, to withdraw its copy of a policy that has ended. In
/// a busy mesh it holds a push back for up to 10 s.
const WITHDRAWAL_GRACE: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub(crate) struct DesiredState {
    pub(super) workload: Arc<Workload>,
    pub(super) bindings: Vec<ServiceBinding>,
    pub(super) inputs: Arc<PolicyInputs>,
    /// A waypoint's.
    pub(super) routes: Option<Arc<Routes>>,
    /// What no caller can be authorized without.
    pub(super) missing: Option<Awaited>,
    /// Whether the inputs refuse callers in the place of a policy that is not known.
    pub(super) fails_closed: bool,
    kube: KubeState,
    peer_authentication: Option<UnsentPolicy>,
}

/// What is remembered of the Kubernetes API from one plan to the next.
#[derive(Clone, Default)]
struct KubeState {
    /// They outlast the pod's object, as a terminating pod does.
    labels: Option<Arc<Labels>>,
    /// The policies that selected the pod, by `namespace/name`.
    selected: Vec<String>,
    /// Those that have stopped, and since when istiod could have followed. Its copy of an HTTP ALLOW
    /// rule would refuse everybody meanwhile.
    withdrawn: BTreeMap<String, Instant>,
    /// Since when istiod or the CNI agent has known something of the pod that the watch does not.
    lags_since: Option<Instant>,
}

/// A converted PeerAuthentication that the workload names, and that nothing has supplied.
#[derive(Clone)]
struct UnsentPolicy {
    name: String,
    since: Instant,
    is_awaited: bool,
}

impl DesiredState {
    /// `uid` is the pod's in Kubernetes, and `known` what was last worked out for it.
    pub(super) fn new(
        (workload, bindings): (Arc<Workload>, Vec<ServiceBinding>),
        uid: Option<&str>,
        known: Option<&Self>,
        state: &ConfigState,
        sources: &Sources,
    ) -> Self {
        let root = state.root_namespace(sources);
        let (kube, pod) = match &state.cluster {
            // No selector applies to a waypoint, so its labels do not matter.
            Some(cluster) if sources.waypoint.is_some() => {
                let is_known =
                    cluster.covers(&root) && cluster.covers(workload.identity.namespace());
                (KubeState::default(), is_known.then(PodPolicies::default))
            }
            Some(cluster) => KubeState::new(&workload, uid, known, cluster, &root, state),
            None => (KubeState::default(), None),
        };
        let lacks_labels = sources.policy.kube.is_some() && pod.is_none();
        let mut fails_closed = pod.as_ref().is_some_and(|pod| pod.fails_closed);
        let mut evicted = state.cluster.iter().flat_map(|cluster| cluster.evicted());
        fails_closed |= evicted.any(|it| it == root || it == workload.identity.namespace());
        let mut inputs = PolicyInputs::new((&workload, &bindings), pod, state, sources);
        fails_closed |= (inputs.policies.iter()).any(|it| state.unreadable.contains(&key(it)));

        let mut unsent = None;
        let is_converted = |name: &&String| peer_authentication::is_converted(name);
        for name in Vec::from_iter(inputs.missing(state).filter(is_converted).cloned()) {
            let cluster = state.cluster.as_deref();
            let mut policy = cluster.and_then(|it| peer_authentication::read(&name, it, &root));
            if policy.is_none() {
                let before = known.and_then(|it| it.peer_authentication.as_ref());
                let now = UnsentPolicy::new(&name, before, &workload);
                policy = (!now.is_awaited).then(|| peer_authentication::strict(&name));
                fails_closed |= !now.is_awaited;
                unsent = Some(now);
            }
            inputs.substitute(&name, policy);
        }

        let missing = inputs.missing(state).next().cloned().map(Awaited::Policy);
        Self {
            missing: lacks_labels.then_some(Awaited::Labels).or(missing),
            inputs: Arc::new(inputs),
            peer_authentication: unsent,
            fails_closed,
            kube,
            routes: (sources.waypoint.as_ref()).map(|_| state.waypoint.routes.clone()),
            bindings,
            workload,
        }
    }

    /// What only callers in plaintext must wait for.
    pub(super) fn awaited_by_plaintext(&self) -> Option<Awaited> {
        let unsent = self.peer_authentication.as_ref().filter(|it| it.is_awaited);
        unsent.map(|it| Awaited::PeerAuthentication(it.name.clone()))
    }

    /// Whether time alone calls for a new plan.
    pub(super) fn is_overdue(&self) -> bool {
        let mut unsent = self.peer_authentication.iter().filter(|it| it.is_awaited);
        unsent.any(|it| it.since.elapsed() >= POLICY_GRACE)
            || (self.kube.withdrawn.values()).any(|since| since.elapsed() >= WITHDRAWAL_GRACE)
    }

    /// Since when the watch has seemed to lag.
    pub(super) fn lags_since(&self) -> Option<Instant> {
        self.kube.lags_since
    }
}

impl KubeState {
    /// The policies are `None` while they depend on labels that have not come.
    fn new(
        workload: &Arc<Workload>,
        uid: Option<&str>,
        known: Option<&DesiredState>,
        cluster: &Cluster,
        root: &str,
        state: &ConfigState,
    ) -> (Self, Option<PodPolicies>) {
        let (namespace, before) = (workload.identity.namespace(), known.map(|it| &it.kube));
        let labels = cluster.labels(namespace, &workload.name, uid);
        let labels = labels.or_else(|| before?.labels.as_ref()).cloned();
        let lags = (labels.as_deref())
            .is_none_or(|labels| cluster.disagrees(workload, root, labels, &state.policies));
        let unchanged = known.filter(|it| Arc::ptr_eq(&it.workload, workload));
        let since = unchanged.and_then(DesiredState::lags_since);
        let mut kube = Self {
            lags_since: lags.then(|| since.unwrap_or_else(Instant::now)),
            labels,
            ..before.cloned().unwrap_or_default()
        };
        kube.withdrawn.retain(|_, since| {
            *since = state.istiod_away.map_or(*since, |away| away.max(*since));
            since.elapsed() < WITHDRAWAL_GRACE
        });

        let labels = kube.labels.as_deref();
        if !cluster.can_select() {
            let (copies, changes) = (&state.policies, &state.unconfirmed);
            let pod = cluster.select_stale(workload, root, labels, copies, changes);
            return (kube, pod);
        }
        let Some(labels) = labels else {
            return (kube, None);
        };
        let mut pod = cluster.select(namespace, root, labels);
        let gone = (kube.selected.iter()).filter(|name| !pod.replaces.contains(*name));
        (kube.withdrawn).extend(gone.map(|name| (name.clone(), Instant::now())));
        kube.selected = pod.replaces.iter().cloned().collect();
        pod.replaces.extend(kube.withdrawn.keys().cloned());
        (kube, Some(pod))
    }
}

impl UnsentPolicy {
    fn new(name: &str, before: Option<&Self>, workload: &Workload) -> Self {
        let since = before.map_or_else(Instant::now, |it| it.since);
        let is_awaited = since.elapsed() < POLICY_GRACE;
        if !is_awaited && before.is_some_and(|it| it.is_awaited) {
            warn!(target: "policy", workload = workload.name, policy = name, "istiod names a PeerAuthentication and has not sent it, so the workload is taken to be STRICT on every port");
        }
        Self {
            name: name.to_owned(),
            since,
            is_awaited,
        }
    }
}
