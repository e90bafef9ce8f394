//! Services by hostname and by address. It holds istiod's services, or the entries of the files.

use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;

use crate::Service;
use crate::index::{Index, Multiset};

#[derive(Clone, Default)]
pub(crate) struct ServiceIndex {
    by_hostname: Index<String, IndexedService>,
    by_vip: Index<IpAddr, IndexedService>,
    by_range: Index<IpNet, IndexedService>,
    /// The lengths of those ranges. An address is looked up once for each, however many ranges there are.
    prefix_lengths: Multiset<u8>,
    inserted: u64,
}

#[derive(Clone)]
pub(crate) struct IndexedService {
    pub(crate) service: Arc<Service>,
    /// Lower for a service that came earlier. An update does not change it.
    pub(crate) order: u64,
}

impl ServiceIndex {
    /// Adds `service`. It inherits the age of the one that it has `replaced`.
    pub(crate) fn insert(&mut self, service: Arc<Service>, replaced: Option<&IndexedService>) {
        self.inserted += 1;
        let order = replaced.map_or(self.inserted, |old| old.order);
        let indexed = IndexedService { service, order };
        for host in indexed.service.hosts() {
            self.by_hostname.add(host, indexed.clone());
        }
        for (_, vip) in &indexed.service.vips {
            self.by_vip.add(vip, indexed.clone());
        }
        for (_, range) in &indexed.service.cidr_vips {
            self.by_range.add(&range.trunc(), indexed.clone());
            self.prefix_lengths.add(&range.prefix_len());
        }
    }

    pub(crate) fn remove(&mut self, indexed: &IndexedService) {
        let is_it = |other: &IndexedService| other.order == indexed.order;
        for host in indexed.service.hosts() {
            self.by_hostname.remove(host, is_it);
        }
        for (_, vip) in &indexed.service.vips {
            self.by_vip.remove(vip, is_it);
        }
        for (_, range) in &indexed.service.cidr_vips {
            self.by_range.remove(&range.trunc(), is_it);
            self.prefix_lengths.remove(&range.prefix_len());
        }
    }

    /// Every service, once for each of its hosts, in no order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &IndexedService> {
        self.by_hostname.values()
    }

    /// The services that have this very host or wildcard, oldest first.
    pub(crate) fn named(&self, host: &str) -> &[IndexedService] {
        self.by_hostname.get(host)
    }

    /// The services that have the address `ip` on any network.
    pub(crate) fn with_vip(&self, ip: IpAddr) -> &[IndexedService] {
        self.by_vip.get(&ip)
    }

    /// The services that have the address `ip` on `network`.
    pub(crate) fn at(&self, network: &str, ip: IpAddr) -> impl Iterator<Item = &IndexedService> {
        self.with_vip(ip).iter().filter(move |indexed| {
            let mut vips = indexed.service.vips.iter();
            vips.any(|(theirs, vip)| *vip == ip && theirs == network)
        })
    }

    /// The services that have a range around `ip` on `network`, each with that range.
    pub(crate) fn around(
        &self,
        network: &str,
        ip: IpAddr,
    ) -> impl Iterator<Item = (IpNet, &IndexedService)> {
        let lengths = self.prefix_lengths.keys();
        let ranges = lengths.filter_map(move |&length| Some(IpNet::new(ip, length).ok()?.trunc()));
        let holders = ranges.flat_map(|range| {
            let indexed = self.by_range.get(&range).iter();
            indexed.map(move |indexed| (range, indexed))
        });
        holders.filter(move |(range, indexed)| {
            let mut own = indexed.service.cidr_vips.iter();
            own.any(|(theirs, own)| own.trunc() == *range && theirs == network)
        })
    }

    /// Those [`at`](Self::at) `ip`, for which it is a range of one, and then those [`around`](Self::around) it.
    pub(crate) fn holding(
        &self,
        network: &str,
        ip: IpAddr,
    ) -> impl Iterator<Item = (IpNet, &IndexedService)> {
        let exact = self.at(network, ip).map(move |it| (IpNet::from(ip), it));
        exact.chain(self.around(network, ip))
    }
}
