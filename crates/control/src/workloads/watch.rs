//! One served workload, and the channels that tell the data path about it.

use std::sync::Arc;
use std::time::Duration;

use culvert_identity::{Credentials, InvalidSpiffeId, SpiffeId};
use culvert_mesh::{Awaited, InboundPorts, Registry, Snapshot, View, Workload};
use culvert_policy::Engine;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;
use tracing::warn;

use super::compile::Compiled;
use super::deny_all::deny_all;
use super::desired::{DesiredState, POLICY_GRACE};
use super::inputs::PolicyInputs;
use super::services;
use crate::issuer::{Issuer, Urgency};
use crate::jwks::{KeyRequests, Refresher};
use crate::state::ConfigState;
use crate::{Sources, WorkloadInfo};

/// The longest that new connections wait for a first fetch of JWT keys. After that, only callers
/// with that issuer's tokens suffer from a source that does not answer.
const KEY_GRACE: Duration = Duration::from_secs(2);

/// The latest good version of everything that one workload is served by.
#[derive(Clone)]
pub struct Receivers {
    /// Its certificate and roots; `None` until the CA has first answered.
    pub credentials: watch::Receiver<Option<Arc<Credentials>>>,
    /// The workload and its policy. This changes only when they do.
    pub snapshot: watch::Receiver<Arc<Snapshot>>,
    /// The rest of the mesh.
    pub registry: watch::Receiver<Arc<Registry>>,
    /// For waiting until an issuer's keys have been fetched again.
    pub keys: KeyRequests,
}

impl Receivers {
    /// The mesh as the workload sees it now.
    pub fn view(&self) -> View {
        let snapshot = self.snapshot.borrow().clone();
        View::new(self.registry.borrow().clone(), snapshot)
    }
}

pub(crate) struct WorkloadWatch {
    /// `None` stands for the only workload that there is.
    info: Option<WorkloadInfo>,
    /// The pod's `metadata.uid`.
    uid: Option<String>,
    inbound_ports: Arc<InboundPorts>,
    snapshot: watch::Sender<Arc<Snapshot>>,
    pub(super) credentials: watch::Sender<Option<Arc<Credentials>>>,
    /// The identity that the CA is asked for, and the task that passes its certificates on.
    subscription: Option<(SpiffeId, AbortOnDropHandle<()>)>,
    /// What was last worked out. It outlasts the workload's removal, as a terminating pod does.
    pub(super) desired: Option<DesiredState>,
    /// What open connections are authorized by.
    pub(super) in_force: Option<Arc<PolicyInputs>>,
    /// Since when something has been missing.
    missing_since: Option<Instant>,
    /// Since when a source of JWT keys has been untried.
    keyless_since: Option<Instant>,
}

impl WorkloadWatch {
    /// Starts with a snapshot that lets nobody in and has connections wait.
    pub(crate) fn new(
        info: Option<WorkloadInfo>,
        uid: Option<String>,
        inbound_ports: Arc<InboundPorts>,
    ) -> Result<Self, InvalidSpiffeId> {
        const DOMAIN: &str = "cluster.local";
        let (namespace, name, account) = match &info {
            Some(info) => (&*info.namespace, &*info.name, &*info.service_account),
            None => ("unknown", "unknown", "unknown"),
        };
        let local = Workload::new(name, SpiffeId::new(DOMAIN, namespace, account)?);
        let policy = deny_all("unknown-workload", DOMAIN);
        let snapshot = Snapshot::new(Arc::new(local), inbound_ports.clone(), policy);
        Ok(Self {
            info,
            uid,
            inbound_ports,
            snapshot: watch::Sender::new(Arc::new(snapshot.awaiting(Some(Awaited::Workload)))),
            credentials: watch::Sender::new(None),
            subscription: None,
            desired: None,
            in_force: None,
            missing_since: Some(Instant::now()),
            keyless_since: None,
        })
    }

    pub(crate) fn receivers(
        &self,
        registry: watch::Receiver<Arc<Registry>>,
        keys: KeyRequests,
    ) -> Receivers {
        Receivers {
            credentials: self.credentials.subscribe(),
            snapshot: self.snapshot.subscribe(),
            registry,
            keys,
        }
    }

    /// Whether the data path has let go of it.
    pub(super) fn has_left(&self) -> bool {
        self.snapshot.is_closed()
    }

    /// What `state` means for it. Unless `policies_changed`, a workload that is the same keeps its
    /// inputs, so that most pushes cost one look-up.
    pub(super) fn plan(
        &self,
        state: &ConfigState,
        sources: &Sources,
        policies_changed: bool,
    ) -> Option<DesiredState> {
        let known = self.desired.as_ref();
        let found = self
            .find(&state.registry, sources)
            .filter(|_| state.is_synced());
        let workload = found.or(known.map(|known| &known.workload))?.clone();
        let bindings = services::bindings(&workload, state, sources);
        let is_same =
            |it: &DesiredState| Arc::ptr_eq(&it.workload, &workload) && it.bindings == bindings;
        if !policies_changed && known.is_some_and(is_same) {
            return known.cloned();
        }

        let uid = self.uid.as_deref();
        Some(DesiredState::new(
            (workload, bindings),
            uid,
            known,
            state,
            sources,
        ))
    }

    /// Whether callers are refused for lack of something that has had time to arrive.
    pub(super) fn fails_closed(&self) -> bool {
        let snapshot = self.snapshot.borrow();
        let mut engines = snapshot
            .target_policies()
            .engines()
            .chain([snapshot.policy()]);
        (self.missing_since).is_some_and(|since| since.elapsed() >= POLICY_GRACE)
            || (snapshot.awaited().is_none() && engines.any(Engine::lacks_keys))
            || self.desired.as_ref().is_some_and(|it| it.fails_closed)
    }

    fn find<'a>(&self, registry: &'a Registry, sources: &Sources) -> Option<&'a Arc<Workload>> {
        match &self.info {
            Some(info) => sources.find(info, registry),
            None => registry.workloads().next(),
        }
    }

    /// Publishes the desired state, if it has changed.
    pub(super) fn publish(&mut self, keys: &Refresher, keys_changed: bool, engines: &[Compiled]) {
        let Some(desired) = &self.desired else { return };
        self.missing_since = match desired.missing {
            Some(_) => self.missing_since.or_else(|| Some(Instant::now())),
            None => None,
        };
        let is_in_grace = (self.missing_since).is_some_and(|since| since.elapsed() < POLICY_GRACE);
        let inputs = match &self.in_force {
            Some(in_force) if is_in_grace => in_force.clone(),
            _ => desired.inputs.clone(),
        };

        let compiled = engines.iter().find(|it| Arc::ptr_eq(&it.inputs, &inputs));
        let compiled = compiled.expect("an engine is kept while its inputs are held");
        let is_keyless = (compiled.remote_keys.iter()).any(|it| !keys.has_tried(&it.source));
        self.keyless_since = is_keyless.then(|| self.keyless_since.unwrap_or_else(Instant::now));
        let awaits_keys = (self.keyless_since).is_some_and(|since| since.elapsed() < KEY_GRACE);

        let old = self.snapshot.borrow().clone();
        let awaited = desired.missing.clone();
        let awaited = awaited.or(awaits_keys.then_some(Awaited::Keys));
        let awaited = awaited.or_else(|| desired.awaited_by_plaintext());
        // Routes say which services' policies are known, so the two change together.
        let routes = match Arc::ptr_eq(&inputs, &desired.inputs) {
            true => desired.routes.clone(),
            false => old.routes().cloned(),
        };
        let has_same_inputs = (self.in_force.as_ref()).is_some_and(|it| Arc::ptr_eq(it, &inputs));
        if let (Some(Awaited::Policy(name)), false) =
            (&desired.missing, is_in_grace || has_same_inputs)
        {
            warn!(target: "policy", workload = desired.workload.name, policy = name, "a policy that the workload names is missing, so every caller is refused");
        }
        if !has_same_inputs
            || (keys_changed && !compiled.remote_keys.is_empty())
            || !Arc::ptr_eq(old.local(), &desired.workload)
            || old.awaited() != awaited.as_ref()
            || old.routes().map(Arc::as_ptr) != routes.as_ref().map(Arc::as_ptr)
        {
            let (local, inbound_ports) = (desired.workload.clone(), self.inbound_ports.clone());
            let engine = compiled.engine.with_keys(keys.store());
            let snapshot = Snapshot::new(local, inbound_ports, engine)
                .with_egress(compiled.egress.clone())
                .with_target_policies(compiled.targets.with_keys(keys.store()))
                .with_routes(routes)
                .awaiting(awaited);
            self.snapshot.send_replace(Arc::new(snapshot));
        }
        self.in_force = Some(inputs);
    }

    /// Follows the certificate of the workload's identity, which only the mesh gives in full.
    pub(super) fn subscribe(&mut self, issuer: &Issuer) {
        let Some(id) = self.desired.as_ref().map(|it| &it.workload.identity) else {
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
