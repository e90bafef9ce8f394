//! Everything that a connection is decided by, frozen.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use culvert_policy::Engine;

use crate::{Exposure, Inbound, InboundError, Registry, Workload};

/// The mesh and the local workload's policy at one moment. A change makes a new snapshot.
#[derive(Clone)]
pub struct Snapshot {
    registry: Arc<Registry>,
    exposure: Arc<Exposure>,
    policy: Engine,
    baggage: Arc<str>,
}

impl Snapshot {
    /// `policy` must have been compiled for the registry's local workload.
    pub fn new(registry: Registry, exposure: Exposure, policy: Engine) -> Self {
        let local = &registry.local;
        Self {
            baggage: local.profile.baggage(&local.kind).into(),
            registry: Arc::new(registry),
            exposure: Arc::new(exposure),
            policy,
        }
    }

    /// The same mesh under another policy.
    pub fn with_policy(&self, policy: Engine) -> Self {
        Self {
            policy,
            ..self.clone()
        }
    }

    /// The workload that this proxy serves.
    pub fn local(&self) -> &Arc<Workload> {
        &self.registry.local
    }

    /// Its `baggage` header, for CONNECT requests and their responses.
    pub fn baggage(&self) -> &str {
        &self.baggage
    }

    /// The policy that guards it.
    pub fn policy(&self) -> &Engine {
        &self.policy
    }

    /// The workloads and services, for outbound routing.
    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// The workload that has `ip` on the local network.
    pub fn workload_at(&self, ip: IpAddr) -> Option<&Arc<Workload>> {
        self.registry.workload_at(ip.to_canonical())
    }

    /// Routes a CONNECT request, given its `:authority` and `forwarded` header, that came through a
    /// tunnel accepted at the local IP `dialled`.
    pub fn inbound_hbone(
        &self,
        dialled: IpAddr,
        authority: &[u8],
        forwarded: Option<&[u8]>,
    ) -> Result<Inbound, InboundError> {
        self.registry
            .inbound_hbone(&self.exposure, dialled, authority, forwarded)
    }

    /// Routes a plaintext connection that was made to `destination`.
    pub fn inbound_plaintext(&self, destination: SocketAddr) -> Result<Inbound, InboundError> {
        self.registry.inbound_plaintext(&self.exposure, destination)
    }
}
