//! One served workload, and the channels that tell the data path about it.

use std::sync::Arc;
use std::time::Duration;

use culvert_identity::{Credentials, InvalidSpiffeId, SpiffeId};
use culvert_mesh::{Awaited, Exposure, Registry, Snapshot, View, Workload};
use culvert_policy::Engine;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use super::recipe::{Recipe, deny_all};
use crate::issuer::{Issuer, Urgency};
use crate::kube::PodPolicies;
use crate::world::World;
use crate::{Sources, WorkloadInfo};

/// istiod sends a workload and the policies that it names in separate responses, a moment apart.
/// For this long, open connections are not closed over the gap.
const POLICY_GRACE: Duration = Duration::from_secs(5);

/// The latest good version of everything that one workload is served by.
#[derive(Clone)]
pub struct Receivers {
    /// Its certificate and roots; `None` until the CA has first answered.
    pub credentials: watch::Receiver<Option<Arc<Credentials>>>,
    /// The workload and its policy. This changes only when they do.
    pub snapshot: watch::Receiver<Arc<Snapshot>>,
    /// The rest of the mesh.
    pub registry: watch::Receiver<Arc<Registry>>,
}

impl Receivers {
    /// The mesh as the workload sees it now.
    pub fn view(&self) -> View {
        let snapshot = self.snapshot.borrow().clone();
        View::new(self.registry.borrow().clone(), snapshot)
    }
}

pub(crate) struct Tenant {
    /// `None` stands for the only workload that there is.
    info: Option<WorkloadInfo>,
    exposure: Arc<Exposure>,
    snapshot: watch::Sender<Arc<Snapshot>>,
    pub(super) credentials: watch::Sender<Option<Arc<Credentials>>>,
    /// The identity that the CA is asked for, and the task that passes its certificates on.
    subscription: Option<(SpiffeId, AbortOnDropHandle<()>)>,
    /// What was last worked out. It outlasts the workload's removal, as a terminating pod does.
    pub(super) wanted: Option<Wanted>,
    /// What open connections are judged by.
    pub(super) in_force: Option<Arc<Recipe>>,
    /// Since when something has been missing.
    missing_since: Option<Instant>,
}

#[derive(Clone)]
pub(crate) struct Wanted {
    pub(super) workload: Arc<Workload>,
    pub(super) recipe: Arc<Recipe>,
    /// What the Kubernetes API last said of the pod.
    pod: Option<PodPolicies>,
    missing: Option<Awaited>,
}

impl Tenant {
    /// Starts with a snapshot that lets nobody in and has connections wait.
    pub(crate) fn new(
        info: Option<WorkloadInfo>,
        exposure: Arc<Exposure>,
    ) -> Result<Self, InvalidSpiffeId> {
        const DOMAIN: &str = "cluster.local";
        let (namespace, name, account) = match &info {
            Some(info) => (&*info.namespace, &*info.name, &*info.service_account),
            None => ("unknown", "unknown", "unknown"),
        };
        let local = Workload::new(name, SpiffeId::new(DOMAIN, namespace, account)?);
        let policy = deny_all("unknown-workload", DOMAIN);
        let snapshot = Snapshot::new(Arc::new(local), exposure.clone(), policy);
        Ok(Self {
            info,
            exposure,
            snapshot: watch::Sender::new(Arc::new(snapshot.awaiting(Some(Awaited::Workload)))),
            credentials: watch::Sender::new(None),
            subscription: None,
            wanted: None,
            in_force: None,
            missing_since: None,
        })
    }

    pub(crate) fn receivers(&self, registry: watch::Receiver<Arc<Registry>>) -> Receivers {
        Receivers {
            credentials: self.credentials.subscribe(),
            snapshot: self.snapshot.subscribe(),
            registry,
        }
    }

    /// Whether the data path has let go of it.
    pub(super) fn has_left(&self) -> bool {
        self.snapshot.is_closed()
    }

    /// What `world` means for it. Unless `policies_changed`, a workload that is the same keeps its
    /// recipe, so that most pushes cost one look-up.
    pub(super) fn plan(
        &self,
        world: &World,
        sources: &Sources,
        policies_changed: bool,
    ) -> Option<Wanted> {
        let known = self.wanted.as_ref();
        let found = self
            .find(&world.registry, sources)
            .filter(|_| world.is_synced());
        let workload = found.or(known.map(|known| &known.workload))?.clone();
        if !policies_changed && known.is_some_and(|it| Arc::ptr_eq(&it.workload, &workload)) {
            return known.cloned();
        }

        // A pod can outlive its API object. istiod's copy of an HTTP DENY rule often denies nothing,
        // so going back to that would open the pod.
        let (namespace, root) = (
            workload.identity.namespace(),
            sources.policy.root_namespace(),
        );
        let pod = (world.cluster.as_ref())
            .and_then(|cluster| cluster.for_pod(namespace, &workload.name, &root))
            .or_else(|| known?.pod.clone());
        let recipe = Recipe::new(&workload, pod.as_ref(), world, sources);
        let lacks_labels = world.cluster.is_some() && pod.is_none();
        let missing = recipe.missing(world).cloned().map(Awaited::Policy);
        Some(Wanted {
            missing: missing.or(lacks_labels.then_some(Awaited::Labels)),
            pod,
            recipe: Arc::new(recipe),
            workload,
        })
    }

    /// By its names and never by address, which another pod may have had a moment ago.
    fn find<'a>(&self, registry: &'a Registry, sources: &Sources) -> Option<&'a Arc<Workload>> {
        let Some(info) = &self.info else {
            return registry.workloads().next();
        };
        let named = registry.workloads_named(&info.name).iter();
        let matching = named.filter(|workload| {
            let id = &workload.identity;
            id.namespace() == info.namespace && id.service_account() == info.service_account
        });
        // A WorkloadEntry, or another cluster's pod, can have the same names.
        (matching.filter(|workload| sources.may_serve(workload)))
            .max_by_key(|workload| workload.uid.contains("//Pod/"))
    }

    /// Publishes what is wanted, if that is news. `engine` gives a recipe's engine.
    pub(super) fn publish(&mut self, keys_changed: bool, engine: impl Fn(&Arc<Recipe>) -> Engine) {
        let Some(wanted) = &self.wanted else { return };
        self.missing_since = match wanted.missing {
            Some(_) => self.missing_since.or_else(|| Some(Instant::now())),
            None => None,
        };
        let is_in_grace = (self.missing_since).is_some_and(|since| since.elapsed() < POLICY_GRACE);
        let recipe = match &self.in_force {
            Some(in_force) if is_in_grace => in_force.clone(),
            _ => wanted.recipe.clone(),
        };

        let old = self.snapshot.borrow().clone();
        let awaited = wanted.missing.clone();
        let is_same_recipe = (self.in_force.as_ref()).is_some_and(|it| Arc::ptr_eq(it, &recipe));
        if let (Some(Awaited::Policy(name)), false) =
            (&wanted.missing, is_in_grace || is_same_recipe)
        {
            warn!(target: "policy", workload = wanted.workload.name, policy = name, "a policy that the workload names is missing, so every caller is refused");
        }
        if !is_same_recipe
            || (keys_changed && !old.policy().remote_keys().is_empty())
            || !Arc::ptr_eq(old.local(), &wanted.workload)
            || old.awaited() != awaited.as_ref()
        {
            let (local, exposure) = (wanted.workload.clone(), self.exposure.clone());
            let snapshot = Snapshot::new(local, exposure, engine(&recipe)).awaiting(awaited);
            self.snapshot.send_replace(Arc::new(snapshot));
        }
        self.in_force = Some(recipe);
    }

    /// Follows the certificate of the workload's identity, which only the mesh gives in full.
    pub(super) fn subscribe(&mut self, issuer: &Issuer) {
        let Some(id) = self.wanted.as_ref().map(|it| &it.workload.identity) else {
            return;
        };
        if self.subscription.as_ref().is_some_and(|(old, _)| old == id) {
            return;
        }
        let mut issued = issuer.subscribe(id, Urgency::Waiting);
        let credentials = self.credentials.clone();
        let task = tokio::spawn(async move {
            loop {
                credentials.send_replace(issued.borrow_and_update().clone());
                if issued.changed().await.is_err() {
                    return;
                }
            }
        });
        self.subscription = Some((id.clone(), AbortOnDropHandle::new(task)));
    }
}
