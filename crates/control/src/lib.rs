//! Files and certificate sources, turned into snapshots.
//!
//! [`Control`] loads the [`Sources`] once, then follows them and publishes each good version whole.

pub mod ca_service;
mod certificates;
mod configuration;
mod control;
mod health;
pub mod issuer;
pub mod istiod;
pub mod jwks;
pub mod kube;
mod local;
mod route;
mod sources;
mod watch;
pub mod xds;

pub use control::{Control, LoadError, Receivers};
pub use health::{Health, KeyHealth, ReloadHealth};
pub use route::route;
pub use sources::{LocalYaml, MeshSource, PolicySource, Sources, WorkloadInfo};
