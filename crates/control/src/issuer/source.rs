//! Where certificates come from.

use std::time::Duration;

use crate::istiod::Endpoint;

/// The CA, and what to ask of it.
#[derive(Debug, Clone)]
pub struct CaSource {
    /// The server.
    pub endpoint: Endpoint,
    /// The lifetime to ask for.
    pub lifetime: Duration,
    /// Whether the identities are those of the node's pods, and not the token's own.
    pub impersonate: bool,
}
