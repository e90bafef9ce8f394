//! Gives each waypoint the right to read the namespaces that it serves, and no others.
//!
//! istiod makes a waypoint's service account and grants it nothing. A binding for the whole cluster
//! would show every namespace's policies to whoever can create a Gateway.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::{info, warn};

use super::collection::Collection;
use super::kind::access::{Gateway, Name, RoleBinding, User, WAYPOINT_LABELS};
use super::reflector::{Mirror, Reflectors};
use super::{KubeSource, client};
use crate::backoff::Backoff;

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
/// The wait after a pass in which a write failed. It doubles with each such pass.
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(30);
/// Lets a burst of changes, and the echo of our own, become one pass.
const SETTLE: Duration = Duration::from_millis(100);

/// The accounts that each namespace's binding names.
type Subjects = BTreeMap<String, BTreeSet<Name>>;

/// Keeps a RoleBinding called `role`, to the ClusterRole of that name, in each namespace that some
/// waypoint must read: its own, those whose services use it, and all of `shared`.
pub async fn bind_waypoints(source: KubeSource, role: &str, shared: &[String]) -> Infallible {
    let (_probes, probed) = watch::channel(());
    let (mut reflectors, mut changes) = Reflectors::new(&source, probed);
    let gateways = ("gateways", "gateway.networking.k8s.io");
    let gateways = reflectors.add(Collection::optional(gateways, &["v1"], None));
    let mut users = Vec::new();
    for path in [
        "/api/v1/namespaces",
        "/api/v1/services",
        "/apis/networking.istio.io/v1/serviceentries",
    ] {
        let labelled = |(_, label)| Collection::at(path.to_owned()).with_label(label);
        users.extend(WAYPOINT_LABELS.map(|it| reflectors.add(labelled(it))));
    }
    let bindings = Collection::at(format!("{RBAC}/rolebindings"));
    let bindings = reflectors.add::<RoleBinding>(bindings.with_field("metadata.name", role));

    let reconcile = async {
        let mut retry = Backoff::new(FIRST_RETRY);
        loop {
            sleep(SETTLE).await;
            changes.mark_unchanged();
            let is_done = match (wanted(&gateways, &users, shared), present(&bindings)) {
                (Some(wanted), Some(present)) => write(&source, role, &wanted, &present).await,
                _ => true,
            };
            if is_done {
                retry.reset();
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = sleep(retry.next(LAST_RETRY)), if !is_done => {}
            }
        }
    };
    tokio::select! {
        never = reflectors.run() => never,
        never = reconcile => never,
    }
}

/// `None` until everything has been listed.
fn wanted(
    gateways: &Mirror<Gateway>,
    users: &[Mirror<User>],
    shared: &[String],
) -> Option<Subjects> {
    let (gateways, mut wanted) = (gateways.borrow().clone()?.store, Subjects::new());
    let mut grant = |place: &str, namespace: &str, gateway: &Gateway| {
        let account = (namespace.to_owned(), gateway.service_account.clone());
        wanted.entry(place.to_owned()).or_default().insert(account);
    };
    for (namespace, _, gateway) in gateways.entries() {
        for place in shared.iter().map(String::as_str).chain([namespace]) {
            grant(place, namespace, gateway);
        }
    }
    for users in users {
        for (namespace, name, user) in users.borrow().as_ref()?.store.entries() {
            // A Namespace is in none.
            let place = if namespace.is_empty() {
                name
            } else {
                namespace
            };
            for (namespace, name) in &user.gateways {
                if let Some(gateway) = gateways.get(namespace, name) {
                    grant(place, namespace, gateway);
                }
            }
        }
    }
    Some(wanted)
}

fn present(bindings: &Mirror<RoleBinding>) -> Option<Subjects> {
    let store = bindings.borrow().clone()?.store;
    let all = store.entries();
    Some(
        all.map(|(place, _, it)| (place.to_owned(), it.subjects.clone()))
            .collect(),
    )
}

/// Returns whether every write succeeded.
async fn write(source: &KubeSource, role: &str, wanted: &Subjects, present: &Subjects) -> bool {
    let mut is_done = true;
    for namespace in BTreeSet::from_iter(wanted.keys().chain(present.keys())) {
        let path = format!("{RBAC}/namespaces/{namespace}/rolebindings/{role}");
        let written = match wanted.get(namespace) {
            subjects if subjects == present.get(namespace) => continue,
            Some(subjects) => {
                let path = format!("{path}?fieldManager=culvert&force=true");
                client::write(source, Method::PATCH, &path, &binding(role, subjects)).await
            }
            None => client::write(source, Method::DELETE, &path, &json!({})).await,
        };
        let waypoints = wanted.get(namespace).map_or(0, BTreeSet::len);
        match &written {
            Ok(()) => {
                info!(target: "kube", namespace, waypoints, "set the waypoints that may read a namespace")
            }
            Err(error) => {
                warn!(target: "kube", namespace, %error, "cannot set the waypoints that may read a namespace")
            }
        }
        is_done &= written.is_ok();
    }
    is_done
}

fn binding(role: &str, subjects: &BTreeSet<Name>) -> Value {
    let subject = |(namespace, name): &Name| json!({"kind": "ServiceAccount", "namespace": namespace, "name": name});
    json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "RoleBinding",
        "metadata": {"name": role, "labels": {"app.kubernetes.io/managed-by": "culvert"}},
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": role},
        "subjects": Vec::from_iter(subjects.iter().map(subject)),
    })
}
