//! What istiod has sent, and the watch on AuthorizationPolicies may be behind on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use culvert_mesh::{Registry, Service};
use culvert_policy::ztunnel::Policy;
use tokio::time::Instant;

use super::Cluster;

/// The watch usually has an edit first, and istiod's copy follows within this time.
const PUSH_DELAY: Duration = Duration::from_secs(5);

/// The maps are by `namespace/name`. They hold a name only until the watch is next confirmed.
#[derive(Clone, Default)]
pub(crate) struct Unconfirmed {
    pushed: BTreeMap<String, Pushed>,
    /// The edits that the watch has had and istiod has yet to send.
    watched: BTreeMap<String, Instant>,
    /// At a gateway, the services that have gained a waypoint. istiod shows nothing of their policies.
    entries: BTreeMap<(String, String), Instant>,
}

#[derive(Clone)]
struct Pushed {
    /// istiod's copy of the version that the watch has.
    before: Option<Arc<Policy>>,
    at: Instant,
}

impl Unconfirmed {
    /// Notes that istiod has added, changed or removed its copy of a policy.
    pub(crate) fn pushed(&mut self, name: &str, before: Option<Arc<Policy>>) {
        // What istiod makes up has a name that Kubernetes would refuse.
        let is_a_resource = !name.contains('_');
        let watched = self.watched.remove(name);
        if is_a_resource && watched.is_none_or(|at| at.elapsed() > PUSH_DELAY) {
            let at = Instant::now();
            let pushed = self.pushed.entry(name.to_owned());
            pushed.or_insert(Pushed { before, at }).at = at;
        }
    }

    /// Notes those of `services` that had no waypoint in `registry`, and tells whether there are any.
    pub(crate) fn bound(&mut self, services: &[Service], registry: &Registry) -> bool {
        let mut new = BTreeSet::from_iter(services.iter().filter_map(bound_name));
        if !new.is_empty() {
            // An entry is one service for each of its hosts, and they share its policies.
            for known in registry.services().filter_map(|it| bound_name(it)) {
                new.remove(&known);
            }
        }
        for &(namespace, name) in &new {
            (self.entries).insert((namespace.to_owned(), name.to_owned()), Instant::now());
        }
        !new.is_empty()
    }

    /// The namespace and name of each ServiceEntry whose policies a lost watch may have missed.
    pub(crate) fn entries(&self, cluster: &Cluster) -> impl Iterator<Item = &(String, String)> {
        (self.entries.keys()).filter(|(namespace, _)| cluster.has_lost(namespace))
    }

    /// Notes that the watch has gone from `old` to `new`.
    pub(crate) fn watched(&mut self, old: &Cluster, new: &Cluster) {
        let (old, new) = (&old.authorizations, &new.authorizations);
        self.pushed.retain(|_, it| it.at > new.confirmed);
        self.entries.retain(|_, at| *at > new.confirmed);
        self.watched.retain(|_, at| at.elapsed() <= PUSH_DELAY);
        if !new.is_current {
            return self.watched.clear();
        }
        for name in new.store.changed_since(&old.store) {
            let (namespace, own_name) = name.split_once('/').unwrap_or_default();
            let [before, after] =
                [old, new].map(|it| it.store.get(namespace, own_name)?.copy_digest);
            // An edit that istiod sends nothing for must not pass for the cause of its next push.
            if before != after && self.pushed.remove(&name).is_none() {
                self.watched.insert(name, Instant::now());
            }
        }
    }

    /// If istiod's copy has changed since the watch last had the policy, the copy from before.
    pub(super) fn before(&self, name: &str) -> Option<Option<&Policy>> {
        self.pushed.get(name).map(|it| it.before.as_deref())
    }

    /// When each change came.
    pub(crate) fn times(&self) -> impl Iterator<Item = Instant> {
        let pushed = self.pushed.values().map(|it| it.at);
        pushed.chain(self.entries.values().copied())
    }
}

fn bound_name(service: &Service) -> Option<(&str, &str)> {
    let is_bound = service.waypoint.is_some() || !service.weighted_waypoints.is_empty();
    is_bound.then_some((&service.name.namespace, &service.name.name))
}
