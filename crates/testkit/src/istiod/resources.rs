//! Resources as istiod makes them from Kubernetes objects.

use std::net::IpAddr;

use bytes::Bytes;
use culvert_istio_api::security::{self, Action, Authorization, Match, Scope, StringKind};
use culvert_istio_api::workload::{
    self, Address, AddressKind, Destination, GatewayAddress, NamespacedHostname, NetworkAddress,
    Port, PortList, Service, TunnelProtocol, Workload,
};
use prost::Message;

/// An encoded resource of either type.
#[derive(Debug, Clone)]
pub struct Resource {
    /// Its xDS type.
    pub type_url: &'static str,
    /// The name that it is pushed and removed under.
    pub name: String,
    /// The message.
    pub value: Bytes,
}

impl Resource {
    fn address(name: String, kind: AddressKind) -> Self {
        Self {
            type_url: workload::TYPE_URL,
            name,
            value: Address { kind: Some(kind) }.encode_to_vec().into(),
        }
    }
}

impl From<Workload> for Resource {
    fn from(workload: Workload) -> Self {
        Self::address(workload.uid.clone(), AddressKind::Workload(workload.into()))
    }
}

impl From<Service> for Resource {
    fn from(service: Service) -> Self {
        Self::address(key(&service), AddressKind::Service(service.into()))
    }
}

impl From<Authorization> for Resource {
    fn from(policy: Authorization) -> Self {
        Self {
            type_url: security::TYPE_URL,
            name: format!("{}/{}", policy.namespace, policy.name),
            value: policy.encode_to_vec().into(),
        }
    }
}

/// A pod in the mesh, whose service account has its name.
pub fn pod(namespace: &str, name: &str, addresses: &[IpAddr]) -> Workload {
    Workload {
        uid: format!("Kubernetes//Pod/{namespace}/{name}"),
        name: name.to_owned(),
        namespace: namespace.to_owned(),
        addresses: addresses.iter().copied().map(octets).collect(),
        tunnel_protocol: TunnelProtocol::Hbone.into(),
        service_account: name.to_owned(),
        workload_name: name.to_owned(),
        canonical_name: name.to_owned(),
        canonical_revision: "latest".to_owned(),
        ..Workload::default()
    }
}

/// A Service with one port.
pub fn service(namespace: &str, name: &str, vip: IpAddr, port: u16, target: u16) -> Service {
    Service {
        name: name.to_owned(),
        namespace: namespace.to_owned(),
        hostname: format!("{name}.{namespace}.svc.cluster.local"),
        addresses: vec![NetworkAddress {
            address: octets(vip),
            ..NetworkAddress::default()
        }],
        ports: vec![Port {
            service_port: port.into(),
            target_port: target.into(),
            ..Port::default()
        }],
        ..Service::default()
    }
}

/// `workload` as an endpoint of `service`.
pub fn behind(service: &Service, mut workload: Workload) -> Workload {
    let ports = service.ports.clone();
    workload.services.insert(key(service), PortList { ports });
    workload
}

/// A reference to the waypoint that `service` leads to.
pub fn waypoint(service: &Service) -> GatewayAddress {
    GatewayAddress {
        destination: Some(Destination::Hostname(NamespacedHostname {
            namespace: service.namespace.clone(),
            hostname: service.hostname.clone(),
        })),
        hbone_mtls_port: 15008,
    }
}

/// A policy with one rule of one match. `key` is `namespace/name`.
pub fn policy(key: &str, scope: Scope, action: Action, conditions: Match) -> Authorization {
    let (namespace, name) = key.split_once('/').expect("NAMESPACE/NAME");
    let matches = vec![conditions];
    Authorization {
        name: name.to_owned(),
        namespace: namespace.to_owned(),
        scope: scope.into(),
        action: action.into(),
        rules: vec![security::Rule {
            clauses: vec![security::Clause { matches }],
        }],
        dry_run: false,
    }
}

/// Matches callers that prove `principal`.
pub fn from_principal(principal: &str) -> Match {
    let kind = Some(StringKind::Exact(principal.to_owned()));
    Match {
        principals: vec![security::StringMatch { kind }],
        ..Match::default()
    }
}

/// An address as the protocol carries it.
pub fn octets(ip: IpAddr) -> Bytes {
    match ip {
        IpAddr::V4(ip) => Bytes::copy_from_slice(&ip.octets()),
        IpAddr::V6(ip) => Bytes::copy_from_slice(&ip.octets()),
    }
}

fn key(service: &Service) -> String {
    format!("{}/{}", service.namespace, service.hostname)
}
