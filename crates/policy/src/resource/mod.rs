//! Istio's three security resources, read from files and checked as Istio's admission checks them,
//! and the policies that istiod has already converted for ztunnel.

mod authorization;
mod cache;
mod document;
mod lints;
mod merge;
mod metadata;
mod options;
mod other_kind;
mod parse;
mod peer;
mod peer_modes;
mod request_authentication;
pub(crate) mod rule;
mod scope;
mod set;
pub(crate) mod trust_domain;
mod value;
mod workload;
pub mod ztunnel;

pub use cache::CachedFile;
pub use document::source;
pub use merge::NO_POLICIES_HELP;
pub use metadata::{HAS_TARGETS, Metadata};
pub use options::{Options, Strictness, TrustedProxies};
pub use other_kind::{OtherKind, Others};
pub(crate) use peer::{Mode, PeerAuthentication};
pub(crate) use peer_modes::PeerModes;
pub(crate) use set::Resource;
pub use set::Resources;
pub use workload::{Target, Workload};
