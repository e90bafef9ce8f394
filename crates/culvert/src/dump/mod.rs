//! `/config_dump`, in the shape that `istioctl ztunnel-config` reads.

mod certificates;
mod config;
mod json;
mod mesh;
mod pods;
mod rules;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;

use culvert_control::{Policies, Receivers, Status};
use culvert_mesh::{Registry, View};
use culvert_proxy::ProxyHandle;
use culvert_proxy::metrics::OpenConnection;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};
use tokio::sync::watch;

pub(crate) use self::config::config;
use self::json::List;
pub(crate) use self::rules::pod_name;
use crate::zds::PodStatuses;

/// All that a dump shows.
pub(crate) struct Sources {
    pub(crate) status: Status,
    /// The one workload of a proxy that is not a node's. Its uid is empty.
    pub(crate) single: Option<Receivers>,
    /// A node's pods.
    pub(crate) statuses: watch::Receiver<PodStatuses>,
    pub(crate) proxy: Arc<ProxyHandle>,
    pub(crate) config: Arc<Value>,
}

/// The state at one moment. The mesh and the policies are shared, and not copied.
pub(crate) struct Dump {
    config: Arc<Value>,
    registry: Arc<Registry>,
    policies: Arc<Policies>,
    views: Vec<View>,
    certificates: Vec<Value>,
    statuses: PodStatuses,
    connections: BTreeMap<Arc<str>, Vec<OpenConnection>>,
}

impl Sources {
    pub(crate) async fn capture(&self) -> Dump {
        let connections = self.proxy.connections().await;
        let mut statuses = self.statuses.borrow().clone();
        statuses.extend(self.single.as_ref().map(pods::single));
        Dump {
            config: self.config.clone(),
            registry: self.status.registry.borrow().clone(),
            policies: self.status.policies.borrow().clone(),
            views: self.proxy.views(),
            certificates: certificates::all(self.status.issuer.as_ref(), self.single.as_ref()),
            statuses,
            connections,
        }
    }
}

impl Dump {
    pub(crate) fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        Ok(serde_json::to_writer_pretty(out, self)?)
    }
}

impl Serialize for Dump {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut workloads = Vec::from_iter(self.registry.workloads());
        workloads.sort_unstable_by_key(|it| &it.uid);
        let workloads = workloads.iter().map(|it| mesh::workload(it));
        let mut services = Vec::from_iter(self.registry.services());
        services.sort_unstable_by_key(|it| (&it.name.namespace, &it.name.hostname));
        let services = services.iter().map(|it| mesh::service(it, &self.registry));
        let policies = Vec::from_iter(self.policies.values());
        let policies = policies.iter().map(|it| mesh::policy(it));

        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("version", &json!({"version": env!("CARGO_PKG_VERSION")}))?;
        map.serialize_entry("config", &*self.config)?;
        map.serialize_entry("workloads", &List(workloads))?;
        map.serialize_entry("services", &List(services))?;
        map.serialize_entry("policies", &List(policies))?;
        map.serialize_entry("rulesInForce", &rules::in_force(&self.views))?;
        map.serialize_entry("certificates", &self.certificates)?;
        map.serialize_entry(
            "workloadState",
            &pods::states(&self.statuses, &self.connections),
        )?;
        map.end()
    }
}
