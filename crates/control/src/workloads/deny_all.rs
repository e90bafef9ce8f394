//! What stands in for policies that are not known, or cannot be enforced.

use culvert_policy::ztunnel::{Action, Policy, Scope};
use culvert_policy::{Engine, Resources};

use crate::PolicySource;

/// A policy that refuses everybody. Its name says why.
pub(super) fn deny_everybody(namespace: &str, name: &str) -> Policy {
    Policy {
        name: name.to_owned(),
        namespace: namespace.to_owned(),
        scope: Scope::Global,
        action: Action::Deny,
        dry_run: false,
        rules: vec![Vec::new()],
    }
}

/// An engine that refuses everybody. Its verdicts name the policy `culvert/{reason}`.
pub(super) fn deny_all(reason: &str, trust_domain: &str) -> Engine {
    let resources = Resources::empty(&PolicySource::default().options("culvert", trust_domain));
    let policy = deny_everybody("culvert", reason);
    Engine::compile(&resources, &[policy], &Default::default())
}
