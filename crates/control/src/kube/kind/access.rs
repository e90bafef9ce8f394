//! What decides which waypoints may read which namespaces.

use std::collections::BTreeSet;

use culvert_routes::Waypoint;

use super::{Kind, Object, items, value_of};
use crate::kube::store::Item;

/// A namespace and a name.
pub(crate) type Name = (String, String);

/// Each label that names a waypoint, with the one that gives its namespace.
pub(crate) const WAYPOINT_LABELS: [(&str, &str); 2] = [
    ("istio.io/use-waypoint", "istio.io/use-waypoint-namespace"),
    (
        "istio.io/use-waypoint-canary",
        "istio.io/use-waypoint-canary-namespace",
    ),
];

/// A Gateway that istiod deploys a waypoint for.
#[derive(Debug, PartialEq)]
pub(crate) struct Gateway {
    pub(crate) service_account: String,
}

impl Kind for Gateway {
    const NAME: &str = "gateways.gateway.networking.k8s.io";

    /// Of any revision, since its label may name a tag.
    fn keep(gateway: &Object, _revision: &str) -> Option<Self> {
        let annotation = |key| value_of(&gateway.metadata.annotations, key);
        let account = annotation("gateway.istio.io/service-account");
        let account = account
            .filter(|it| !it.is_empty())
            .unwrap_or(&gateway.metadata.name);
        // The API server would refuse the binding that all waypoints share.
        (gateway.spec["gatewayClassName"] == Waypoint::CLASS && is_subdomain(account)).then(|| {
            Self {
                service_account: account.to_owned(),
            }
        })
    }
}

/// Whether Kubernetes takes `name` for a service account's.
fn is_subdomain(name: &str) -> bool {
    let is_label = |label: &str| {
        label
            .bytes()
            .all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'-'))
            && !(label.is_empty() || label.starts_with('-') || label.ends_with('-'))
    };
    name.len() <= NAME_BYTES && name.split('.').all(is_label)
}

/// A Namespace, a Service or a ServiceEntry that uses waypoints of other namespaces.
#[derive(Debug, PartialEq)]
pub(crate) struct User {
    pub(crate) gateways: Vec<Name>,
}

impl Kind for User {
    const NAME: &str = "users of waypoints";
    const IS_METADATA_ONLY: bool = true;

    fn keep(object: &Object, _revision: &str) -> Option<Self> {
        let label = |key| value_of(&object.metadata.labels, key).map(str::to_owned);
        let gateway = |&(name, namespace)| label(namespace).zip(label(name));
        let gateways = WAYPOINT_LABELS.iter().filter_map(gateway).collect();
        Some(Self { gateways })
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct RoleBinding {
    pub(crate) subjects: BTreeSet<Name>,
}

impl Kind for RoleBinding {
    const NAME: &str = "rolebindings.rbac.authorization.k8s.io";

    fn keep(binding: &Object, _revision: &str) -> Option<Self> {
        let subjects = items(&binding.subjects).map(|subject| {
            let text = |key| subject[key].as_str().unwrap_or_default().to_owned();
            (text("namespace"), text("name"))
        });
        Some(Self {
            subjects: subjects.collect(),
        })
    }
}

/// Kubernetes holds a name to this.
const NAME_BYTES: usize = 253;

impl Item for Gateway {
    fn bytes(&self) -> usize {
        self.service_account.len()
    }
}

impl Item for User {
    fn bytes(&self) -> usize {
        self.gateways.len() * NAME_BYTES
    }
}

impl Item for RoleBinding {
    fn bytes(&self) -> usize {
        self.subjects.len() * NAME_BYTES
    }
}
