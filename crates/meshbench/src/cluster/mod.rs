//! Kubernetes as the place of a study, and as the source of load from many pods.
//!
//! [`discovery`] finds what the cluster has. Each variant's [`manifests`] become a [`deployment`]
//! in one of the run's [`namespaces`], and an [`agent`] in its pods does what meshbench does itself
//! on one machine.

mod agent;
mod api;
mod backend;
mod bundle;
mod deploy;
mod deployment;
mod discovery;
mod distributed;
mod dry_run;
mod error;
mod flags;
mod kubectl;
mod labels;
mod linkerd;
mod load_command;
mod manifests;
mod namespaces;
mod owner;
mod pods;
mod probe;
mod proof;
mod run;
mod sidecar;
#[cfg(test)]
mod tests;
mod usage;

pub(crate) use agent::Agent;
pub(crate) use backend::Cluster;
pub(crate) use discovery::ClusterInfo;
pub(crate) use dry_run::dry_run;
pub(crate) use error::ClusterError;
pub(crate) use flags::StudyFlags;
pub(crate) use kubectl::Kubectl;
pub(crate) use load_command::LoadCommand;
pub(crate) use namespaces::clean_up;
pub(crate) use pods::MAX_CLIENTS;
