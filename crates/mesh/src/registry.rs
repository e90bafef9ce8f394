//! Workloads and services, indexed as one workload sees them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::{GatewayTarget, NamespacedHost, Ports, Service, Workload};

/// The mesh from the local workload's point of view: addresses are those of its network, and where
/// several resources share a key, the one that it would choose is kept.
#[derive(Debug)]
pub struct Registry {
    pub(crate) local: Arc<Workload>,
    /// The services that the local workload is an endpoint of.
    pub(crate) local_services: Vec<(Arc<Service>, Ports)>,
    workloads_by_ip: HashMap<IpAddr, Arc<Workload>>,
    workloads_by_host: HashMap<NamespacedHost, Arc<Workload>>,
    services_by_key: HashMap<NamespacedHost, Arc<Backends>>,
    services_by_vip: HashMap<IpAddr, Arc<Backends>>,
    services_by_hostname: HashMap<String, Arc<Backends>>,
    ranges: Vec<(IpNet, Arc<Service>)>,
}

/// A service with its endpoints.
#[derive(Debug)]
pub(crate) struct Backends {
    pub(crate) service: Arc<Service>,
    pub(crate) endpoints: Vec<Endpoint>,
}

#[derive(Debug)]
pub(crate) struct Endpoint {
    pub(crate) workload: Arc<Workload>,
    pub(crate) ports: Ports,
}

/// What an address or a hostname stands for.
pub(crate) enum Named<'a> {
    Service(&'a Backends),
    Workload(&'a Arc<Workload>),
}

impl Registry {
    /// Indexes `workloads` and `services` for `local`, which may be among the workloads.
    pub fn new(local: Arc<Workload>, workloads: &[Arc<Workload>], services: Vec<Service>) -> Self {
        let mut registry = Self {
            local,
            local_services: Vec::new(),
            workloads_by_ip: HashMap::new(),
            workloads_by_host: HashMap::new(),
            services_by_key: HashMap::new(),
            services_by_vip: HashMap::new(),
            services_by_hostname: HashMap::new(),
            ranges: Vec::new(),
        };
        let mut endpoints = HashMap::<_, Vec<_>>::new();
        for workload in workloads {
            registry.add_workload(workload);
            for (key, ports) in &workload.services {
                let endpoint = Endpoint {
                    workload: workload.clone(),
                    ports: ports.clone(),
                };
                endpoints.entry(key).or_default().push(endpoint);
            }
        }
        for service in services {
            let key = NamespacedHost {
                namespace: service.name.namespace.clone(),
                hostname: service.name.hostname.clone(),
            };
            let endpoints = endpoints.remove(&key).unwrap_or_default();
            registry.add_service(
                key,
                Arc::new(Backends {
                    service: Arc::new(service),
                    endpoints,
                }),
            );
        }
        registry
    }

    fn add_workload(&mut self, workload: &Arc<Workload>) {
        if let Some(hostname) = workload.hostname.clone() {
            let key = NamespacedHost {
                namespace: workload.identity.namespace().to_owned(),
                hostname,
            };
            self.workloads_by_host
                .entry(key)
                .or_insert_with(|| workload.clone());
        }
        if workload.host_network || workload.place.network != self.local.place.network {
            return;
        }
        let rank = |workload: &Workload| (workload.uid.contains("//Pod/"), workload.hbone);
        for &ip in &workload.addresses {
            let held = self
                .workloads_by_ip
                .entry(ip)
                .or_insert_with(|| workload.clone());
            if rank(workload) > rank(held) {
                *held = workload.clone();
            }
        }
    }

    fn add_service(&mut self, key: NamespacedHost, backends: Arc<Backends>) {
        let service = &backends.service;
        let (namespace, network) = (self.local.identity.namespace(), &self.local.place.network);
        if let Some(ports) = self.local.services.get(&key) {
            self.local_services.push((service.clone(), ports.clone()));
        }
        if !service.namespace_only || key.namespace == namespace {
            let rank = |service: &Service| (service.name.namespace == namespace, service.canonical);
            let prefer = |held: &mut Arc<Backends>| {
                if rank(service) > rank(&held.service) {
                    *held = backends.clone();
                }
            };
            for &(_, vip) in service.vips.iter().filter(|(on, _)| on == network) {
                prefer(
                    self.services_by_vip
                        .entry(vip)
                        .or_insert_with(|| backends.clone()),
                );
            }
            prefer(
                self.services_by_hostname
                    .entry(key.hostname.clone())
                    .or_insert_with(|| backends.clone()),
            );
            for &(_, range) in service.cidr_vips.iter().filter(|(on, _)| on == network) {
                self.ranges.push((range, service.clone()));
            }
        }
        self.services_by_key.insert(key, backends);
    }

    pub(crate) fn workload_at(&self, ip: IpAddr) -> Option<&Arc<Workload>> {
        self.workloads_by_ip.get(&ip)
    }

    pub(crate) fn at(&self, ip: IpAddr) -> Option<Named<'_>> {
        match self.services_by_vip.get(&ip) {
            Some(backends) => Some(Named::Service(backends)),
            None => self.workload_at(ip).map(Named::Workload),
        }
    }

    pub(crate) fn service_named(&self, hostname: &str) -> Option<&Arc<Service>> {
        self.services_by_hostname
            .get(hostname)
            .map(|backends| &backends.service)
    }

    pub(crate) fn service_with_range(&self, ip: IpAddr) -> Option<&Service> {
        self.ranges
            .iter()
            .find(|(range, _)| range.contains(&ip))
            .map(|(_, service)| &**service)
    }

    pub(crate) fn gateway(&self, target: &GatewayTarget) -> Option<Named<'_>> {
        match target {
            GatewayTarget::Address(network, ip) if *network == self.local.place.network => {
                self.at(*ip)
            }
            GatewayTarget::Address(..) => None,
            GatewayTarget::Host(key) => match self.services_by_key.get(key) {
                Some(backends) => Some(Named::Service(backends)),
                None => self.workloads_by_host.get(key).map(Named::Workload),
            },
        }
    }
}

/// The port that an endpoint with `own` mappings serves `port` of `service` on.
pub(crate) fn target_port(service: &Service, own: Option<&Ports>, port: u16) -> Option<u16> {
    let usable = |ports: &Ports| ports.get(&port).copied().filter(|&target| target != 0);
    own.and_then(usable).or_else(|| usable(&service.ports))
}
