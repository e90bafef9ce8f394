//! One local workload and its policy, frozen.

use std::fmt;
use std::sync::Arc;

use culvert_policy::{Engine, Target};
use culvert_routes::Routes;

use crate::egress::{Egress, ExternalHost};
use crate::{InboundPorts, ServiceBinding, TargetPolicies, Workload};

/// A local workload and its policy at one moment. A change makes a new snapshot.
///
/// The rest of the mesh is kept apart, because each new snapshot has every open connection to the
/// workload authorized again.
#[derive(Clone)]
pub struct Snapshot {
    local: Arc<Workload>,
    pub(crate) inbound_ports: Arc<InboundPorts>,
    policy: Engine,
    target_policies: Arc<TargetPolicies>,
    routes: Option<Arc<Routes>>,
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
            target_policies: Arc::default(),
            routes: None,
            egress: Arc::default(),
            awaited: None,
        }
    }

    /// The same, with these rules for external hosts.
    pub fn with_egress(self, egress: Arc<Egress>) -> Self {
        Self { egress, ..self }
    }

    /// The same, for a gateway or a waypoint with these policies for its services.
    pub fn with_target_policies(self, policies: TargetPolicies) -> Self {
        Self {
            target_policies: policies.into(),
            ..self
        }
    }

    /// The same, with a waypoint's routes.
    pub fn with_routes(self, routes: Option<Arc<Routes>>) -> Self {
        Self { routes, ..self }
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

    /// At a gateway or a waypoint, the policy for one of its services.
    pub fn policy_for(&self, target: &Target) -> &Engine {
        let own = match &self.routes {
            Some(routes) if !routes.serves(target) => self.target_policies.unbound.as_ref(),
            _ => self.target_policies.get(target),
        };
        own.unwrap_or(&self.policy)
    }

    /// The same for the ServiceEntry that declares `host`.
    pub fn policy_for_host(&self, host: &ExternalHost) -> &Engine {
        let entry = &host.service;
        self.policy_for(&Target::new("ServiceEntry", &entry.namespace, &entry.name))
    }

    /// At a waypoint, the policy for a workload of these services. Its node takes the waypoint's
    /// connections as judged, so their policies must hold here.
    pub fn policy_for_workload(&self, bindings: &[ServiceBinding]) -> Engine {
        let bindings = bindings
            .iter()
            .filter(|_| self.target_policies.hold_for_workloads);
        let ports = bindings.flat_map(|binding| {
            let own = Some(self.policy_for(&binding.target))
                .filter(|it| !std::ptr::eq(*it, &self.policy));
            own.into_iter()
                .flat_map(|engine| binding.policies(engine, Arc::default()))
        });
        self.policy.clone().with_services(ports.collect())
    }

    /// The policies that take the place of its own.
    pub fn target_policies(&self) -> &TargetPolicies {
        &self.target_policies
    }

    /// `None` unless it is a waypoint.
    pub fn routes(&self) -> Option<&Arc<Routes>> {
        self.routes.as_ref()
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
