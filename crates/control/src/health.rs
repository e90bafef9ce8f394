//! How following the sources has gone, for metrics.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use culvert_mesh::Registry;
use culvert_routes::Routes;
use tokio::sync::watch;
use tracing::{error, info};

use crate::Policies;
use crate::issuer::Issuer;
use crate::xds::XdsHealth;

/// Read access to all that [`Control`](crate::Control) holds.
#[derive(Clone)]
pub struct Status {
    /// The state of the sources.
    pub health: watch::Receiver<Health>,
    /// Workloads and services.
    pub registry: watch::Receiver<Arc<Registry>>,
    /// The policies of xDS or of the local YAML.
    pub policies: watch::Receiver<Arc<Policies>>,
    /// The stream from istiod, if that is followed.
    pub xds: Option<watch::Receiver<XdsHealth>>,
    /// The certificates from a CA, if they come from one.
    pub issuer: Option<Issuer>,
}

/// The state of the sources.
#[derive(Debug, Clone, Default)]
pub struct Health {
    /// The certificate folder.
    pub certificates: ReloadHealth,
    /// The revocation lists, if there is a path for them.
    pub revocations: Option<ReloadHealth>,
    /// When the folder's certificate expires.
    pub certificate_expiry: Option<SystemTime>,
    /// The policies and the local YAML, which are swapped together.
    pub configuration: ReloadHealth,
    /// Each source of remote JWT keys, by its URI or issuer.
    pub keys: BTreeMap<String, KeyHealth>,
    /// Whether the mesh has been received once. It stays true while istiod is away.
    pub is_synced: bool,
    /// The Kubernetes API, if that is watched.
    pub kube: Option<KubeHealth>,
    /// Workloads that refuse callers, because some of their policy is unknown or cannot be enforced.
    pub closed_workloads: usize,
    /// DENY policies whose HTTP fields istiod can be seen to have stripped, and nothing supplies.
    pub stripped_policies: usize,
    /// A waypoint's routes.
    pub routes: Option<Arc<Routes>>,
    /// The namespaces that a waypoint must read, and has yet to.
    pub awaited_namespaces: usize,
}

impl Health {
    /// Whether every source of JWT keys has been asked at least once, whatever it answered.
    pub fn keys_tried(&self) -> bool {
        self.keys
            .values()
            .all(|source| source.fetched + source.failed > 0)
    }
}

/// The state of the watch on the Kubernetes API.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KubeHealth {
    /// It has never synced, so no caller is served.
    Unsynced,
    /// It is up to date.
    Current,
    /// It is lost, and what it last said is in force.
    Stale,
}

/// The reloads of one set of files.
#[derive(Debug, Clone, Default)]
pub struct ReloadHealth {
    /// Edits that took effect.
    pub applied: u64,
    /// Edits that were refused.
    pub refused: u64,
    /// Why the files as they are now are not in force.
    pub problem: Option<String>,
}

impl ReloadHealth {
    pub(crate) fn record(&mut self, source: &str, outcome: Result<Reload, String>) {
        match outcome {
            Ok(Reload::Applied) => {
                self.applied += 1;
                self.problem = None;
                info!(target: "reload", source, "reloaded");
            }
            Ok(Reload::Same) if self.problem.take().is_some() => {
                info!(target: "reload", source, "the files are back to the version in force");
            }
            Ok(Reload::Same) => {}
            Err(problem) if self.problem.as_ref() == Some(&problem) => {}
            Err(problem) => {
                self.refused += 1;
                error!(target: "reload", source, error = problem, "reload failed; keeping the last good version");
                self.problem = Some(problem);
            }
        }
    }
}

/// What came of reading good files again.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Reload {
    Applied,
    Same,
}

/// The fetches from one source of JWT keys.
#[derive(Debug, Clone, Default)]
pub struct KeyHealth {
    /// Fetches that gave keys. While there is none, the issuer's tokens are refused.
    pub fetched: u64,
    /// Fetches that did not.
    pub failed: u64,
    /// When the keys in force were last confirmed.
    pub last_success: Option<SystemTime>,
}
