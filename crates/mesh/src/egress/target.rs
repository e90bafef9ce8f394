//! Where a connection to a declared host goes.

use std::net::IpAddr;
use std::sync::Arc;

use super::{EgressGateway, Host};
use crate::{Service, ServiceName};

/// Where a declared connection goes.
#[derive(Debug)]
pub struct ExternalRoute {
    /// What it is for.
    pub host: ExternalHost,
    /// The other entries that declare the same. Their policies hold too.
    pub duplicates: Vec<ExternalHost>,
    /// The places to try, in order.
    pub targets: Vec<Target>,
    /// The gateway that does so in this proxy's place.
    pub gateway: Option<Arc<EgressGateway>>,
    pub(super) declared: DeclaredAddresses,
}

/// The single addresses that an entry gives, as its own or as its endpoints'.
#[derive(Debug)]
pub(super) enum DeclaredAddresses {
    /// All those of an entry from a file.
    Of(Arc<Service>),
    /// Those by which one of istiod's entries took the connection, and where it leads.
    Only(Vec<IpAddr>),
}

/// An external host, as metrics and logs name it.
#[derive(Debug, Clone)]
pub struct ExternalHost {
    /// The entry, and the host in full.
    pub service: Arc<ServiceName>,
    /// The same with the wildcard that matched, if one did.
    pub wildcard: Option<Arc<ServiceName>>,
    /// The name that resolves to the dialled address here. A gateway is told, since its name
    /// servers may answer otherwise.
    pub resolved: Option<String>,
}

/// A place to dial.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Target {
    /// Its address or name.
    pub host: Host,
    /// Its port.
    pub port: u16,
}

impl ExternalRoute {
    /// The host, and then its duplicates.
    pub fn hosts(&self) -> impl Iterator<Item = &ExternalHost> {
        [&self.host].into_iter().chain(&self.duplicates)
    }

    /// Whether it, or a duplicate, goes by `hostname`.
    pub fn is_for(&self, hostname: &str) -> bool {
        self.hosts().any(|it| it.service.hostname == hostname)
    }

    /// Whether the entry gives this very address, as one of its own or as an endpoint's.
    pub fn declares(&self, ip: IpAddr) -> bool {
        match &self.declared {
            DeclaredAddresses::Only(addresses) => addresses.contains(&ip),
            DeclaredAddresses::Of(service) => {
                let ports = service.ports.keys();
                let mut endpoints = ports.flat_map(|&port| service.listed_endpoints(port));
                service.addresses().any(|it| it == ip.into())
                    || endpoints.any(|it| it.host == Host::Address(ip))
            }
        }
    }
}
