//! Files, istiod and the Kubernetes API, turned into snapshots.
//!
//! [`Control`] loads the [`Sources`] once, then follows them and publishes each good version whole.

mod background;
mod backoff;
pub mod ca_service;
mod certificates;
mod client;
mod config_files;
mod control;
mod health;
pub mod issuer;
pub mod istiod;
pub mod jwks;
pub mod kube;
mod local;
mod lookups;
mod policy_files;
mod prefetch;
mod retired;
mod revocations;
mod route;
mod sources;
mod state;
mod stripped;
mod watch;
mod waypoint;
mod workloads;
pub mod xds;

pub use background::{in_background, lower_priority};
pub use control::{Control, LoadError, WorkloadManager};
pub use health::{Health, KeyHealth, KubeHealth, ReloadHealth, Status};
pub use policy_files::{check_policy_files, read_routes};
pub use prefetch::NodePod;
pub use route::{Resolve, route, route_to_endpoint, route_to_service};
pub use sources::{
    CertificateSource, LocalYaml, MeshSource, PolicySource, Sources, WaypointSource, WorkloadInfo,
};
pub use state::Policies;
pub use workloads::Receivers;
