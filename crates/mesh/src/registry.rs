//! Every workload and service of the mesh, indexed.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use rpds::HashTrieMapSync;

use crate::index::{Index, Multiset};
use crate::service_index::{IndexedService, ServiceIndex};
use crate::{Ports, Service, Workload, WorkloadMetadata};

/// The mesh at one moment.
///
/// A clone shares everything, and a change costs about the same however large the mesh is. So the
/// control plane changes its own copy and publishes clones, and readers never wait for it.
#[derive(Clone, Default)]
pub struct Registry {
    workloads: HashTrieMapSync<Arc<str>, Arc<Workload>>,
    workloads_by_name: Index<String, Arc<Workload>>,
    pub(crate) workloads_by_ip: Index<IpAddr, Arc<Workload>>,
    pub(crate) workloads_by_hostname: Index<String, Arc<Workload>>,
    /// By the service's hostname. A workload may arrive before its services.
    endpoints: Index<String, Endpoint>,
    metadata: Multiset<WorkloadMetadata>,
    /// The [`subnet`]s of workloads that take HBONE, and the [`service_range`]s of Kubernetes Services.
    subnets: Multiset<IpNet>,

    pub(crate) services: ServiceIndex,
}

#[derive(Clone)]
struct Endpoint {
    workload: Arc<Workload>,
    /// Where the service is among the workload's.
    position: usize,
}

impl Registry {
    /// Adds a workload, in place of any with its uid.
    pub fn insert_workload(&mut self, workload: Arc<Workload>) {
        self.remove_workload(&workload.uid);
        self.workloads_by_name.add(&workload.name, workload.clone());
        if let Some(hostname) = &workload.hostname {
            self.workloads_by_hostname.add(hostname, workload.clone());
        }
        for ip in workload.own_addresses() {
            self.workloads_by_ip.add(ip, workload.clone());
            if workload.hbone {
                self.subnets.add(&subnet(*ip));
            }
        }
        for (position, (service, _)) in workload.services.iter().enumerate() {
            let workload = workload.clone();
            self.endpoints
                .add(&service.hostname, Endpoint { workload, position });
        }
        self.metadata.add(&workload.metadata);
        self.workloads.insert_mut(workload.uid.clone(), workload);
    }

    /// Adds a service, in place of any with its namespace and hostname.
    pub fn insert_service(&mut self, service: Service) {
        let replaced = self.remove_service(&service.name.namespace, &service.name.hostname);
        for (_, vip) in service.vips.iter().filter(|_| service.is_kubernetes()) {
            self.subnets.add(&service_range(*vip));
        }
        self.services.insert(Arc::new(service), replaced.as_ref());
    }

    /// Removes the workload with this uid, or else the service `namespace/hostname`.
    pub fn remove(&mut self, name: &str) {
        if self.remove_workload(name).is_none()
            && let Some((namespace, hostname)) = name.split_once('/')
        {
            self.remove_service(namespace, hostname);
        }
    }

    fn remove_workload(&mut self, uid: &str) -> Option<Arc<Workload>> {
        let workload = self.workloads.get(uid)?.clone();
        let is_it = |other: &Arc<Workload>| Arc::ptr_eq(other, &workload);
        self.workloads.remove_mut(uid);
        self.workloads_by_name.remove(&workload.name, is_it);
        if let Some(hostname) = &workload.hostname {
            self.workloads_by_hostname.remove(hostname, is_it);
        }
        for ip in workload.own_addresses() {
            self.workloads_by_ip.remove(ip, is_it);
            if workload.hbone {
                self.subnets.remove(&subnet(*ip));
            }
        }
        for (service, _) in &workload.services {
            self.endpoints
                .remove(&service.hostname, |endpoint| is_it(&endpoint.workload));
        }
        self.metadata.remove(&workload.metadata);
        Some(workload)
    }

    fn remove_service(&mut self, namespace: &str, hostname: &str) -> Option<IndexedService> {
        let listed = self.listed(namespace, hostname)?.clone();
        let service = &listed.service;
        for (_, vip) in service.vips.iter().filter(|_| service.is_kubernetes()) {
            self.subnets.remove(&service_range(*vip));
        }
        self.services.remove(&listed);
        Some(listed)
    }

    /// Every workload, in no order.
    pub fn workloads(&self) -> impl Iterator<Item = &Arc<Workload>> {
        self.workloads.values()
    }

    /// Every service, in no order.
    pub fn services(&self) -> impl Iterator<Item = &Arc<Service>> {
        self.services.iter().map(|listed| &listed.service)
    }

    /// The workload with this uid.
    pub fn workload(&self, uid: &str) -> Option<&Arc<Workload>> {
        self.workloads.get(uid)
    }

    /// The workloads called `name`, in any namespace, the latest last.
    pub fn workloads_named(&self, name: &str) -> &[Arc<Workload>] {
        self.workloads_by_name.get(name)
    }

    /// The service with this namespace and hostname.
    pub fn service(&self, namespace: &str, hostname: &str) -> Option<&Arc<Service>> {
        self.listed(namespace, hostname)
            .map(|listed| &listed.service)
    }

    /// The services that `hostname` can mean in the mesh's own settings, which no namespace may bend
    /// to itself: the Kubernetes Service of that name if there is one, and otherwise all that have it.
    pub fn claimants(&self, hostname: &str) -> Vec<&Arc<Service>> {
        let mut named = Vec::from_iter(self.services.named(hostname).iter().map(|it| &it.service));
        if named.iter().any(|it| it.is_kubernetes()) {
            named.retain(|it| it.has_cluster_hostname());
        }
        named
    }

    pub(crate) fn listed(&self, namespace: &str, hostname: &str) -> Option<&IndexedService> {
        let named = self.services.named(hostname);
        named
            .iter()
            .find(|listed| listed.service.name.namespace == namespace)
    }

    /// The workloads behind `service`, each with its own target ports.
    pub fn endpoints<'a>(
        &'a self,
        service: &'a Service,
    ) -> impl Iterator<Item = (&'a Arc<Workload>, &'a Ports)> + Clone {
        let endpoints = self.endpoints.get(&service.name.hostname);
        endpoints
            .iter()
            .filter_map(|Endpoint { workload, position }| {
                let (key, ports) = &workload.services[*position];
                (key.namespace == service.name.namespace).then_some((workload, ports))
            })
    }

    /// Whether a workload or a service has `ip`, on any network.
    pub fn lists(&self, ip: IpAddr) -> bool {
        !self.workloads_by_ip.get(&ip).is_empty() || !self.services.with_vip(ip).is_empty()
    }

    /// Whether any workload has these labels.
    pub fn has_metadata(&self, metadata: &WorkloadMetadata) -> bool {
        self.metadata.contains(metadata)
    }

    /// Whether `ip` is so close to a pod or a Service of the mesh that it may be a new one's.
    pub fn is_near_mesh(&self, ip: IpAddr) -> bool {
        let ip = ip.to_canonical();
        self.subnets.contains(&subnet(ip)) || self.subnets.contains(&service_range(ip))
    }
}

/// The range that Kubernetes gives to a node's pods by default.
fn subnet(ip: IpAddr) -> IpNet {
    IpNet::new_assert(ip, if ip.is_ipv4() { 24 } else { 64 }).trunc()
}

/// A usual size for a cluster's range of Service addresses.
fn service_range(ip: IpAddr) -> IpNet {
    IpNet::new_assert(ip, if ip.is_ipv4() { 16 } else { 108 }).trunc()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::rngs::Xoshiro256PlusPlus;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::NamespacedHost;

    fn workload(uid: u8, rng: &mut Xoshiro256PlusPlus) -> Workload {
        let id = "spiffe://cluster.local/ns/shop/sa/web".parse().unwrap();
        let mut small = || rng.random_range(0..3u8);
        let host = NamespacedHost {
            namespace: "shop".into(),
            hostname: small().to_string(),
        };
        Workload {
            uid: uid.to_string().into(),
            addresses: (0..small()).map(|_| [10, 0, small(), 1].into()).collect(),
            hostname: Some(small().to_string()),
            hbone: small() > 0,
            host_network: small() == 0,
            services: vec![(host, Ports::new())],
            ..Workload::new(&small().to_string(), id)
        }
    }

    /// What each index holds under each key that `workload` can make.
    fn contents(registry: &Registry) -> Vec<String> {
        let mut lines = Vec::new();
        for n in 0..3u8 {
            let (name, ip) = (n.to_string(), IpAddr::from([10, 0, n, 1]));
            let endpoints = registry.endpoints.get(&name).iter();
            let endpoints: Vec<_> = endpoints.map(|e| e.workload.clone()).collect();
            let lists = [
                registry.workloads_named(&name),
                registry.workloads_by_ip.get(&ip),
                registry.workloads_by_hostname.get(&name),
                &endpoints,
            ];
            for (index, list) in lists.iter().enumerate() {
                lines.extend(list.iter().map(|w| format!("{n} {index} {w:?}")));
            }
            let id = "spiffe://cluster.local/ns/shop/sa/web".parse().unwrap();
            let has_metadata = registry.has_metadata(&Workload::new(&name, id).metadata);
            lines.push(format!("{n} {has_metadata} {}", registry.is_near_mesh(ip)));
        }
        lines.sort();
        lines
    }

    #[test]
    fn any_history_gives_the_indexes_of_its_end_state_and_spares_earlier_copies() {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(5);
        let (mut registry, mut held) = (Registry::default(), BTreeMap::new());
        for _ in 0..300 {
            let (copy, before) = (registry.clone(), contents(&registry));
            let uid = rng.random_range(0..5);
            if rng.random_bool(0.5) {
                let workload = Arc::new(workload(uid, &mut rng));
                held.insert(uid, workload.clone());
                registry.insert_workload(workload);
            } else {
                held.remove(&uid);
                registry.remove(&uid.to_string());
            }

            let mut fresh = Registry::default();
            held.values()
                .for_each(|workload| fresh.insert_workload(workload.clone()));
            assert_eq!(contents(&registry), contents(&fresh));
            assert_eq!(contents(&copy), before);
        }
    }
}
