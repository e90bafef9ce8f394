//! What resources select.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

/// The workload that receives the traffic.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Workload {
    /// Its namespace.
    pub namespace: String,
    /// The labels that selectors are tried on.
    pub labels: BTreeMap<String, String>,
    /// The [`ztunnel::Policy`](crate::ztunnel::Policy)s that select it, each as `namespace/name`. While one of them is
    /// missing, everything is denied.
    pub authorization_policies: Vec<String>,
    /// What a gateway stands for, and so the `targetRefs` that select it.
    pub targets: Vec<Target>,
    /// Whether nothing else selects it, not even a resource for its whole namespace.
    pub is_waypoint: bool,
    /// The ports that are declared TCP. A RequestAuthentication alone does not have them inspected.
    pub tcp_ports: BTreeSet<u16>,
}

/// A resource that a policy's `targetRefs` can name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Target {
    /// Such as `Gateway` or `ServiceEntry`.
    pub kind: String,
    /// The namespace of the policies that can name it.
    pub namespace: String,
    /// Its name.
    pub name: String,
}

impl Target {
    /// The resource of this kind, namespace and name.
    pub fn new(kind: &str, namespace: &str, name: &str) -> Self {
        Self {
            kind: kind.to_owned(),
            namespace: namespace.to_owned(),
            name: name.to_owned(),
        }
    }
}

/// `KIND NAMESPACE/NAME`.
impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}/{}", self.kind, self.namespace, self.name)
    }
}
