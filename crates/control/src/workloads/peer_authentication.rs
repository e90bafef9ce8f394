//! The PeerAuthentications that istiod names in a workload, converted as it would have.
//!
//! It sends none for some that it names, such as a PERMISSIVE one with a STRICT port in a STRICT mesh.

use culvert_policy::ztunnel::{Action, Match, Policy, Scope, StringMatch};

use crate::kube::Cluster;

const PORT_LEVEL: &str = "converted_peer_authentication_";
const STATIC_STRICT: &str = "istio_converted_static_strict";

/// Whether `key`, a `namespace/name`, can only refuse plaintext.
pub(super) fn is_converted(key: &str) -> bool {
    let (_, name) = split(key);
    name == STATIC_STRICT || name.starts_with(PORT_LEVEL)
}

/// What `key` stands for, by the resources themselves.
pub(super) fn read(key: &str, cluster: &Cluster, root_namespace: &str) -> Option<Policy> {
    let (namespace, name) = split(key);
    let name = name.strip_prefix(PORT_LEVEL)?;
    let (is_strict, exceptions) = cluster.peer_authentication(namespace, name, root_namespace)?;
    let mut policy = strict(key);
    let plaintext = &mut policy.rules[0][0][0];
    match is_strict {
        true => plaintext.not_destination_ports = exceptions,
        false if exceptions.is_empty() => policy.rules.clear(),
        false => plaintext.destination_ports = exceptions,
    }
    Some(policy)
}

/// The most that `key` could refuse.
pub(super) fn strict(key: &str) -> Policy {
    let (namespace, name) = split(key);
    let plaintext = Match {
        not_principals: vec![StringMatch::Presence()],
        ..Match::default()
    };
    Policy {
        name: name.to_owned(),
        namespace: namespace.to_owned(),
        scope: Scope::Global,
        action: Action::Deny,
        dry_run: false,
        rules: vec![vec![vec![plaintext]]],
    }
}

fn split(key: &str) -> (&str, &str) {
    key.split_once('/').unwrap_or_default()
}
