//! `/config_dump`, in the shape that `istioctl ztunnel-config` reads.

mod certificates;
mod mesh;
mod pods;

use std::sync::Arc;

use anyhow::Result;
use culvert_control::{Receivers, Status};
use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use tokio::sync::{Mutex, watch};
use tokio::task::spawn_blocking;

use crate::proxy::Pods;
use crate::zds::Listing;

/// A large mesh takes tens of megabytes to print, so dumps are made one at a time.
static TURN: Mutex<()> = Mutex::const_new(());

/// All that a dump shows.
pub(crate) struct Sources {
    pub(crate) status: Status,
    /// The one workload of a proxy that is not a node's. Its uid is empty.
    pub(crate) single: Option<Receivers>,
    /// A node's pods.
    pub(crate) listing: watch::Receiver<Listing>,
    pub(crate) pods: Arc<Pods>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Dump<'a> {
    version: Value,
    workloads: List<'a, culvert_mesh::Workload>,
    services: List<'a, culvert_mesh::Service>,
    policies: List<'a, culvert_policy::ztunnel::Policy>,
    certificates: Vec<Value>,
    workload_state: Value,
}

impl Sources {
    pub(crate) async fn render(&self) -> Result<String> {
        let turn = TURN.lock().await;
        let connections = self.pods.connections().await;
        let mut listing = self.listing.borrow().clone();
        listing.extend(self.single.as_ref().map(pods::single));
        let certificates = certificates::all(self.status.issuer.as_ref(), self.single.as_ref());
        let registry = self.status.registry.borrow().clone();
        let policies = self.status.policies.borrow().clone();

        let print = move || {
            let _turn = turn;
            let mut workloads = Vec::from_iter(registry.workloads().map(Arc::as_ref));
            workloads.sort_unstable_by_key(|it| &it.uid);
            let mut services = Vec::from_iter(registry.services().map(Arc::as_ref));
            services.sort_unstable_by_key(|it| (&it.name.namespace, &it.name.hostname));
            serde_json::to_string_pretty(&Dump {
                version: json!({"version": env!("CARGO_PKG_VERSION")}),
                workloads: List(workloads, &mesh::workload),
                services: List(services, &|service| mesh::service(service, &registry)),
                policies: List(policies.values().map(Arc::as_ref).collect(), &mesh::policy),
                certificates,
                workload_state: pods::states(&listing, &connections),
            })
        };
        Ok(spawn_blocking(print).await??)
    }
}

/// Describes each item only when its turn comes, so that the whole mesh is never held as a tree.
struct List<'a, T>(Vec<&'a T>, &'a dyn Fn(&T) -> Value);

impl<T> Serialize for List<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.iter().map(|item| self.1(item)))
    }
}

/// `object` without the fields that are null.
fn present(mut object: Value) -> Value {
    if let Value::Object(fields) = &mut object {
        fields.retain(|_, value| !value.is_null());
    }
    object
}
