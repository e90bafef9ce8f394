//! Test certificates, scripted peers and network namespaces.

pub use culvert_istio_api as api;
pub use culvert_netns as netns;

pub mod certs;
pub mod cni;
pub mod istiod;
pub mod kube;
