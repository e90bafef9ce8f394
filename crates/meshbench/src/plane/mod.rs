//! Data planes: what stands between the load generator and the application.
//!
//! Each proxy has one adapter, which configures and starts it on one side.

mod adapter;
mod command;
mod context;
mod culvert;
mod deploy;
mod egress;
pub(crate) mod envoy;
pub(crate) mod istio;
mod jwt;
mod node;
mod overrides;
mod policy;
mod policy_files;
mod proxy;
mod relay;
pub(crate) mod tunnel;
pub(crate) mod tunnel_end;
mod variant;
mod waypoint;
mod wireguard_go;
pub(crate) mod ztunnel;

pub(crate) use adapter::{cert_dir, spiffe_id};
pub(crate) use context::PolicyContext;
pub(crate) use deploy::Deployment;
pub(crate) use egress::{Egress, EgressMode};
pub(crate) use jwt::Issuer;
pub(crate) use overrides::Overrides;
pub(crate) use policy::{Action, Policy, Rule, Shape};
pub(crate) use policy_files::PolicyFiles;
pub(crate) use proxy::{Pair, Proxy};
pub(crate) use variant::{Commands, Plane, Tunnel, Variant};
pub(crate) use waypoint::Waypoint;

/// Data-path threads of every proxy.
pub(crate) const WORKERS: usize = 2;
/// The path of every request, which path rules allow.
pub(crate) const PATH: &str = "/echo";
pub(crate) const HBONE_PORT: u16 = 15008;
pub(crate) const INBOUND_PORT: u16 = 15006;
pub(crate) const OUTBOUND_PORT: u16 = 15001;
pub(crate) const NEEDS_A_CLUSTER: &str = "it runs only in Kubernetes; give --context";

pub(crate) fn principal(service_account: &str) -> String {
    format!("cluster.local/ns/default/sa/{service_account}")
}
