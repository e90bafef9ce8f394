//! The mesh as one local workload sees it.

use std::cmp::Reverse;
use std::net::IpAddr;
use std::ops::Deref;
use std::sync::Arc;

use culvert_identity::SpiffeId;

use crate::service_index::IndexedService;
use crate::{GatewayAddress, GatewayTarget, Ports, Registry, Service, Snapshot, Workload};

/// All that one connection is routed by.
///
/// Addresses are those of the local workload's network. Where several resources share a key, the
/// one that it would choose is found.
#[derive(Clone)]
pub struct View {
    pub(crate) registry: Arc<Registry>,
    snapshot: Arc<Snapshot>,
}

/// What an address or a hostname stands for.
pub(crate) enum Address<'a> {
    Service(&'a Arc<Service>),
    Workload(&'a Arc<Workload>),
}

impl View {
    /// Looks at `registry` from the workload of `snapshot`.
    pub fn new(registry: Arc<Registry>, snapshot: Arc<Snapshot>) -> Self {
        Self { registry, snapshot }
    }

    /// The whole mesh.
    pub fn registry(&self) -> &Registry {
        &self.registry
    }

    /// The workload that has `ip`. Of several, a pod wins, then one that takes HBONE, then one that
    /// could be read, then our namespace's, then a healthy one, then the latest.
    pub fn workload_at(&self, ip: IpAddr) -> Option<&Arc<Workload>> {
        self.workload_among(ip, |_| true)
    }

    /// The same, of the workloads that pass `test`.
    pub(crate) fn workload_among(
        &self,
        ip: IpAddr,
        test: impl Fn(&Workload) -> bool,
    ) -> Option<&Arc<Workload>> {
        let holders = self.registry.workloads_by_ip.get(&ip.to_canonical());
        holders
            .iter()
            .filter(|workload| workload.locality.network == self.network() && test(workload))
            .max_by_key(|it| {
                let is_ours = it.identity.namespace() == self.local().identity.namespace();
                (
                    it.is_pod(),
                    it.hbone,
                    it.rejected.is_none(),
                    is_ours,
                    it.healthy,
                )
            })
    }

    /// The service that `hostname` means here.
    pub fn service_named(&self, hostname: &str) -> Option<&Arc<Service>> {
        self.service_named_among(hostname, |_| true)
    }

    /// The same, of the services that pass `test`.
    pub fn service_named_among(
        &self,
        hostname: &str,
        test: impl Fn(&Service) -> bool,
    ) -> Option<&Arc<Service>> {
        let named = self.registry.services.named(hostname).iter();
        self.preferred(named.filter(|it| test(&it.service)))
    }

    /// The workloads behind `service`, healthy or not.
    pub fn endpoints<'a>(
        &'a self,
        service: &'a Service,
    ) -> impl Iterator<Item = &'a Arc<Workload>> {
        self.registry
            .endpoints(service)
            .map(|(workload, _)| workload)
    }

    /// A waypoint on another network is found only if there is none on ours.
    pub(crate) fn gateway(&self, gateway: &GatewayAddress) -> Option<Address<'_>> {
        match &gateway.target {
            GatewayTarget::Address(network, ip) if network == self.network() => {
                self.at((*ip, gateway.port).into())
            }
            GatewayTarget::Address(..) => None,
            GatewayTarget::Host(key) => {
                let service = self.registry.service(&key.namespace, &key.hostname);
                service.map(Address::Service).or_else(|| {
                    let named = self.registry.workloads_by_hostname.get(&key.hostname);
                    (named.iter())
                        .filter(|workload| workload.identity.namespace() == key.namespace)
                        .min_by_key(|workload| workload.locality.network != self.network())
                        .map(Address::Workload)
                })
            }
        }
    }

    /// Whether the workload that has `identity` and `ip` is `gateway`, or one of its endpoints.
    pub(crate) fn belongs_to(
        &self,
        gateway: &GatewayAddress,
        identity: &SpiffeId,
        ip: IpAddr,
    ) -> bool {
        let is_it = |it: &Arc<Workload>| it.identity == *identity && it.addresses.contains(&ip);
        match self.gateway(gateway) {
            Some(Address::Service(service)) => self.endpoints(service).any(is_it),
            Some(Address::Workload(workload)) => is_it(workload),
            None => false,
        }
    }

    /// The services that the local workload is an endpoint of, with its own target ports.
    pub(crate) fn local_services(&self) -> impl Iterator<Item = (&IndexedService, &Ports)> + Clone {
        self.local().services.iter().filter_map(|(key, ports)| {
            Some((self.registry.listed(&key.namespace, &key.hostname)?, ports))
        })
    }

    pub(crate) fn network(&self) -> &str {
        &self.local().locality.network
    }

    /// Whether `service` is in the local workload's namespace.
    pub fn owns(&self, service: &Service) -> bool {
        service.name.namespace == self.local().identity.namespace()
    }

    pub(crate) fn sees(&self, service: &Service) -> bool {
        service.is_exported_to(self.local().identity.namespace())
    }

    /// Of the services that are visible here: our namespace's, else the canonical, else the first.
    pub(crate) fn preferred<'a>(
        &self,
        listed: impl Iterator<Item = &'a IndexedService>,
    ) -> Option<&'a Arc<Service>> {
        listed
            .filter(|it| self.sees(&it.service))
            .max_by_key(|it| {
                (
                    self.owns(&it.service),
                    it.service.canonical,
                    Reverse(it.order),
                )
            })
            .map(|it| &it.service)
    }
}

impl Deref for View {
    type Target = Snapshot;

    fn deref(&self) -> &Snapshot {
        &self.snapshot
    }
}
