//! Test certificates, scripted peers and network namespaces.

pub use culvert_netns as netns;

pub mod certs;
pub mod kube;
