//! A pod's policies while the watch is lost.
//!
//! istiod goes on sending its copies, and naming those that select the pod. A resource stays in
//! force while istiod shows no change to it. Once it does, the resource lets nobody in, and what
//! istiod has stripped from a DENY rule is taken to match.

use std::sync::Arc;

use culvert_mesh::Workload;
use culvert_policy::ztunnel::{Action, Policy, Scope};

use super::kind::Labels;
use super::{Cluster, PodPolicies, Unconfirmed};
use crate::{Policies, state, stripped};

impl Cluster {
    /// Like [`Self::select`]. `None` if the answer depends on labels that are not known.
    pub(crate) fn select_stale(
        &self,
        workload: &Workload,
        root_namespace: &str,
        labels: Option<&Labels>,
        copies: &Policies,
        changes: &Unconfirmed,
    ) -> Option<PodPolicies> {
        let namespace = workload.identity.namespace();
        let copy_in_force = |name: &String| {
            let copy = &**copies.get(name)?;
            (state::covers(copy, namespace) || workload.policies.contains(name)).then_some(copy)
        };
        let mut found = PodPolicies {
            labels: labels.cloned().unwrap_or_default(),
            ..PodPolicies::default()
        };
        let mut kept = Vec::new();

        for (name, resource) in self.authorizations(namespace, root_namespace) {
            let (copy, before) = (copy_in_force(&name), changes.before(&name));
            let had_copy = copies.contains_key(&name) || before.flatten().is_some();
            let can_refuse = resource.action.is_some();
            if labels.is_none() && resource.policy.depends_on_labels() && can_refuse && !had_copy {
                return None;
            }
            let is_named = resource.policy.depends_on_labels() && workload.policies.contains(&name);
            let by_labels = resource.policy.selects(labels.unwrap_or(&Labels::new()));
            if !by_labels && !is_named {
                continue;
            }
            // A policy that gains a selector comes a moment before the workloads that it selects.
            let is_elsewhere = copy.is_none() && copies.contains_key(&name);
            let is_deselected = resource.policy.depends_on_labels() && is_elsewhere;
            let is_out_of_date = before.is_some() || is_deselected;
            let copy_says_all = !resource.has_http_fields && !is_elsewhere;

            match resource.action {
                _ if !is_out_of_date => {}
                None => continue,
                Some(Action::Allow) => {
                    if copy.is_none() && !copy_says_all {
                        found.stand_ins.push(allow_nobody(&name));
                    }
                    found.fails_closed |= !copy_says_all;
                    continue;
                }
                Some(Action::Deny) if copy_says_all && !copy.is_some_and(stripped::shows) => {
                    continue;
                }
                Some(Action::Deny) => {
                    found.fails_closed = true;
                    (found.stand_ins).extend(copy.map(|it| new_rules(it, before.flatten())));
                }
            }
            kept.push(&resource.policy);
            found.replaces.insert(name);
        }

        for name in copies.keys() {
            if changes.before(name).is_some()
                && !found.replaces.contains(name)
                && let Some(copy) = copy_in_force(name).filter(|it| stripped::shows(it))
            {
                found.stand_ins.push(new_rules(copy, None));
                found.replaces.insert(name.clone());
                found.fails_closed = true;
            }
        }

        for resource in self.authentications(namespace, root_namespace) {
            if labels.is_none() && resource.depends_on_labels() {
                return None;
            }
            kept.extend(resource.selects(&found.labels).then_some(resource));
        }

        // The pod has the labels of every selector that istiod has matched.
        let selectors = kept.iter().flat_map(|it| it.selector.iter().flatten());
        (found.labels).extend(selectors.map(|(key, value)| (key.clone(), value.clone())));
        found.documents = kept.iter().map(|it| it.document.clone()).collect();
        (kept.iter().all(|it| it.selects(&found.labels))).then_some(found)
    }

    /// Whether istiod and the watch differ on which selectors match a pod, as one of them does for
    /// a moment after a change.
    pub(crate) fn disagrees(
        &self,
        workload: &Workload,
        root_namespace: &str,
        labels: &Labels,
        copies: &Policies,
    ) -> bool {
        let mut all = self.authorizations(workload.identity.namespace(), root_namespace);
        all.any(|(name, resource)| {
            resource.policy.depends_on_labels()
                && copies.contains_key(&name)
                && resource.policy.selects(labels) != workload.policies.contains(&name)
        })
    }
}

fn allow_nobody(key: &str) -> Arc<Policy> {
    let (namespace, name) = key.split_once('/').unwrap_or_default();
    Arc::new(Policy {
        name: name.to_owned(),
        namespace: namespace.to_owned(),
        scope: Scope::Global,
        action: Action::Allow,
        dry_run: false,
        rules: Vec::new(),
    })
}

/// `copy`, less the DENY rules that it had `before`, and with what was stripped taken to match.
fn new_rules(copy: &Policy, before: Option<&Policy>) -> Arc<Policy> {
    let mut policy = Policy {
        scope: Scope::Global,
        ..copy.clone()
    };
    if policy.action == Action::Deny {
        let known = before.filter(|it| it.action == Action::Deny && !it.dry_run);
        // Two stripped rules look alike, so each known one accounts for only one.
        for rule in known.iter().flat_map(|it| &it.rules) {
            if let Some(index) = policy.rules.iter().position(|it| it == rule) {
                policy.rules.remove(index);
            }
        }
        stripped::assume_match(&mut policy);
    }
    Arc::new(policy)
}
