//! The policies of the services that a gateway or a waypoint stands in front of.

use std::collections::{BTreeMap, HashMap};

use culvert_policy::{Engine, KeyStore, Target};

/// The engines that take the place of a gateway's or a waypoint's own, for some of its services.
#[derive(Clone, Default)]
pub struct TargetPolicies {
    by_target: HashMap<Target, Engine>,
    /// For every service of a namespace whose policies are not known.
    by_namespace: HashMap<String, Engine>,
    /// At a waypoint, for every service that it is not known to serve.
    pub(crate) unbound: Option<Engine>,
    /// There, whether a service's also holds for callers that dial one of its workloads.
    pub hold_for_workloads: bool,
}

impl TargetPolicies {
    /// Applies `policy` to one service.
    pub fn set(&mut self, target: Target, policy: Engine) {
        self.by_target.insert(target, policy);
    }

    /// Applies `policy` to every service of `namespace`, whatever else is set.
    pub fn set_namespace(&mut self, namespace: &str, policy: Engine) {
        self.by_namespace.insert(namespace.to_owned(), policy);
    }

    /// Applies `policy` to whatever a waypoint's routes were not compiled for.
    pub fn set_unbound(&mut self, policy: Engine) {
        self.unbound = Some(policy);
    }

    pub(crate) fn get(&self, target: &Target) -> Option<&Engine> {
        (self.by_namespace.get(&target.namespace)).or_else(|| self.by_target.get(target))
    }

    /// Those that are set for one service.
    pub fn engines(&self) -> impl Iterator<Item = &Engine> {
        self.by_target.values()
    }

    /// Each that is in force, under its target. The name `*` stands for all of a namespace's.
    pub fn in_force(&self) -> BTreeMap<Target, &Engine> {
        let own = (self.by_target.iter())
            .filter(|(target, _)| !self.by_namespace.contains_key(&target.namespace))
            .map(|(target, engine)| (target.clone(), engine));
        let for_all = (self.by_namespace.iter())
            .map(|(namespace, engine)| (Target::new("ServiceEntry", namespace, "*"), engine));
        own.chain(for_all).collect()
    }

    /// The same, with these fetched JWT keys.
    pub fn with_keys(&self, store: &KeyStore) -> Self {
        let mut all = self.clone();
        (all.by_target.values_mut()).for_each(|engine| *engine = engine.with_keys(store));
        all
    }
}
