//! One local workload and its policy, frozen.

use std::fmt;
use std::sync::Arc;

use culvert_policy::Engine;

use crate::egress::Egress;
use crate::{InboundPorts, Workload};

/// A local workload and its policy at one moment. A change makes a new snapshot.
///
/// The rest of the mesh is kept apart, because each new snapshot has every open connection to the
/// workload authorized again.
#[derive(Clone)]
pub struct Snapshot {
    local: Arc<Workload>,
    pub(crate) inbound_ports: Arc<InboundPorts>,
    policy: Engine,
    egress: Arc<Egress>,
    baggage: Arc<str>,
    awaited: Option<Awaited>,
}

/// What the control plane has yet to send. New connections wait for it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Awaited {
    /// The local workload itself, without which nothing can be routed.
    Workload,
    /// A policy that the workload names, without which no caller can be authorized.
    Policy(String),
    /// A PeerAuthentication that the workload names, without which no caller in plaintext can be.
    PeerAuthentication(String),
    /// The pod's labels, which decide the HTTP rules that apply to it.
    Labels,
    /// The first answer from a source of JWT keys, without which good tokens would be refused.
    Keys,
}

impl Snapshot {
    /// `policy` must have been compiled for `local`.
    pub fn new(local: Arc<Workload>, inbound_ports: Arc<InboundPorts>, policy: Engine) -> Self {
        Self {
            baggage: local.metadata.baggage(&local.kind).into(),
            local,
            inbound_ports,
            policy,
            egress: Arc::default(),
            awaited: None,
        }
    }

    /// The same, with these rules for external hosts.
    pub fn with_egress(self, egress: Arc<Egress>) -> Self {
        Self { egress, ..self }
    }

    /// The same, but not to be used for new connections if something is awaited.
    pub fn awaiting(self, awaited: Option<Awaited>) -> Self {
        Self { awaited, ..self }
    }

    /// The workload that is served.
    pub fn local(&self) -> &Arc<Workload> {
        &self.local
    }

    /// Its `baggage` header, for CONNECT requests and their responses.
    pub fn baggage(&self) -> &str {
        &self.baggage
    }

    /// The policy that guards it.
    pub fn policy(&self) -> &Engine {
        &self.policy
    }

    /// Its rules for external hosts.
    pub fn egress(&self) -> &Egress {
        &self.egress
    }

    /// What is missing, if anything.
    pub fn awaited(&self) -> Option<&Awaited> {
        self.awaited.as_ref()
    }
}

impl AsRef<Engine> for Snapshot {
    fn as_ref(&self) -> &Engine {
        &self.policy
    }
}

impl fmt::Display for Awaited {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Workload => f.write_str("this workload"),
            Self::Policy(name) | Self::PeerAuthentication(name) => write!(f, "the policy {name}"),
            Self::Labels => f.write_str("this pod's labels and policies, from the Kubernetes API"),
            Self::Keys => f.write_str("an issuer's JWT keys"),
        }
    }
}
