//! Where one port of one service sends a connection.

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use rand::{Rng, RngExt};
use smallvec::SmallVec;

use super::target::DeclaredAddresses;
use super::{
    Destination, EgressGateway, Endpoint, Evidence, ExternalHost, ExternalRoute, Host, HostSource,
    Target,
};
use crate::{Balancing, EndpointSource, Ports, Registry, Service, ServiceName, Workload};

/// One port of a service that a connection may be for.
#[derive(Clone, Copy)]
pub(super) struct Candidate<'a> {
    pub(super) service: &'a Arc<Service>,
    pub(super) port: u16,
    /// The gateway that dials in this proxy's place.
    pub(super) gateway: Option<&'a Arc<EgressGateway>>,
    /// `None` for an entry from a file.
    pub(super) binding: Option<&'a Binding>,
}

/// The services of the one entry that istiod has bound to a gateway at some address and port.
pub(super) struct Binding {
    pub(super) registry: Arc<Registry>,
    pub(super) gateway: Arc<Workload>,
    /// One for each host; never empty.
    pub(super) services: SmallVec<[Arc<Service>; 2]>,
    /// The entry's address or range that was dialled. Its others count for nothing.
    pub(super) range: IpNet,
    pub(super) port: u16,
}

/// A candidate that takes a connection.
pub(super) struct Match<'a> {
    pub(super) candidate: Candidate<'a>,
    /// The entry's host or wildcard, and the host in full.
    hosts: (&'a str, &'a str),
    resolved: Option<&'a str>,
    endpoints: Cow<'a, [Endpoint]>,
}

/// Where a service's connections go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Resolution {
    /// To the address that the caller dialled.
    Original,
    /// To the port's endpoints.
    Endpoints,
    /// To the addresses that DNS gives for the host.
    Host,
}

impl Binding {
    /// istiod sends no protocols, so a name is read only where the address cannot tell the host.
    pub(super) fn host_source(&self) -> Option<HostSource> {
        let is_told = matches!(&self.services[..], [only] if !only.name.hostname.starts_with('*'));
        (!is_told).then_some(HostSource::Either)
    }

    pub(super) fn network(&self) -> &str {
        &self.gateway.locality.network
    }
}

impl<'a> Candidate<'a> {
    pub(super) fn host_source(self) -> Option<HostSource> {
        match self.binding {
            Some(binding) => binding.host_source(),
            None => HostSource::of(*self.service.protocols.get(&self.port)?),
        }
    }

    pub(super) fn resolution(self) -> Resolution {
        let hostname = &self.service.name.hostname;
        // istiod gives a wildcard that is to be resolved an endpoint of the same name.
        let is_dynamic = || {
            hostname.starts_with('*')
                && (self.workloads()).any(|(it, _)| it.hostname.as_ref() == Some(hostname))
        };
        match self.service.endpoints {
            _ if self.service.balancing == Balancing::Passthrough => Resolution::Original,
            EndpointSource::Dns => Resolution::Host,
            EndpointSource::Workloads if is_dynamic() => Resolution::Host,
            EndpointSource::Workloads | EndpointSource::Listed(_) => Resolution::Endpoints,
        }
    }

    /// Whether it hands connections to a gateway that will not learn the dialled address.
    pub(super) fn loses_address(self) -> bool {
        self.gateway.is_some_and(|it| it.tunnel.is_none())
    }

    /// For a connection that names `host`, which `pattern` covers. Unless `trusts_address`, the
    /// dialled address counts only if the entry lists it.
    pub(super) fn by_name(
        self,
        (pattern, host): (&'a str, &'a str),
        ip: Option<IpAddr>,
        trusts_address: bool,
    ) -> Option<Match<'a>> {
        let is_inside = |ip| self.addresses().any(|range| range.contains(&ip));
        let endpoints = match (self.resolution(), ip) {
            (Resolution::Endpoints, _) => self.endpoints(),
            (Resolution::Original, Some(ip))
                if is_inside(ip) || (trusts_address && self.addresses().next().is_none()) =>
            {
                self.at(Host::Address(ip))
            }
            (Resolution::Original, _) if trusts_address => return None,
            _ => self.at(Host::Name(host.to_owned())),
        };
        Some(self.matched((pattern, host), endpoints))
    }

    /// For a connection to one of the entry's `addresses`, or with `None`, to one that is not known.
    pub(super) fn by_address(self, ip: Option<IpAddr>) -> Option<Match<'a>> {
        let host = &self.service.name.hostname;
        let is_only_host = self.service.aliases.is_empty() && !host.starts_with('*');
        let mut addresses = self.addresses();
        let endpoints = match (self.resolution(), ip, [addresses.next(), addresses.next()]) {
            (Resolution::Endpoints, ..) => self.endpoints(),
            (Resolution::Original, Some(ip), _) => self.at(Host::Address(ip)),
            (Resolution::Original, None, [Some(one), None]) if is_single(one) => {
                self.at(Host::Address(one.addr()))
            }
            (Resolution::Original, None, [Some(_), _]) => return None,
            _ if is_only_host => self.at(Host::Name(host.clone())),
            _ => return None,
        };
        Some(self.matched((host, host), endpoints))
    }

    /// For a connection to `ip`, which is an endpoint's, or else what `name` resolves to.
    pub(super) fn by_lookup(
        self,
        name: Option<&'a str>,
        ip: IpAddr,
        destination: &Destination,
    ) -> Option<Match<'a>> {
        let (service, endpoints, reverse) = (self.service, self.endpoints(), &destination.reverse);
        let is_listed = endpoints.iter().any(|it| it.host == Host::Address(ip));
        let dialled = match (name, reverse.evidence) {
            (Some(name), Evidence::Forwarded) if !is_listed => Host::Name(name.to_owned()),
            _ => Host::Address(ip),
        };
        let is_resolved = |name: &String| reverse.names.contains(name);
        let is_dialled = |it: &Endpoint| match &it.host {
            _ if it.port != self.port => false,
            Host::Address(theirs) => *theirs == ip,
            Host::Name(theirs) => is_resolved(theirs),
        };
        let host = service.hosts().find(|host| is_resolved(host));
        let is_endpoint = endpoints.iter().any(is_dialled);
        let endpoints = match self.resolution() {
            Resolution::Original | Resolution::Host => self.at(dialled),
            Resolution::Endpoints
                if host.is_some() && (service.aliases.is_empty() || !is_endpoint) =>
            {
                endpoints
            }
            // The client has chosen one of them, as that of a replica set does.
            Resolution::Endpoints if self.loses_address() && endpoints.len() > 1 => return None,
            Resolution::Endpoints => only(dialled, self.port),
        };
        let host = host.unwrap_or(&service.name.hostname);
        Some(Match {
            resolved: name.filter(|_| reverse.evidence == Evidence::Current),
            ..self.matched((host, host), endpoints)
        })
    }

    fn addresses(self) -> impl Iterator<Item = IpNet> {
        let all = self.binding.is_none().then(|| self.service.addresses());
        (self.binding.map(|it| it.range).into_iter()).chain(all.into_iter().flatten())
    }

    /// The workloads that istiod has put behind the service, and that may be dialled.
    fn workloads(self) -> impl Iterator<Item = (&'a Arc<Workload>, &'a Ports)> {
        let service = self.service;
        self.binding.into_iter().flat_map(move |binding| {
            binding.registry.endpoints(service).filter(move |(it, _)| {
                // An address on another network means another machine here.
                let is_near = it.locality.network == binding.network();
                is_near && (it.healthy || service.allow_unhealthy) && it.rejected.is_none()
            })
        })
    }

    fn endpoints(self) -> Cow<'a, [Endpoint]> {
        if self.binding.is_none() {
            return self.service.listed_endpoints(self.port).into();
        }
        let mut endpoints = Vec::new();
        for (workload, ports) in self.workloads() {
            let Some(port) = self.service.target_port(Some(ports), self.port) else {
                continue;
            };
            let name = workload.hostname.as_deref().and_then(Host::parse);
            let hosts = workload.addresses.iter().map(|&ip| Host::Address(ip));
            let weight = workload.capacity.max(1);
            endpoints.extend(
                hosts
                    .chain(name)
                    .map(|host| Endpoint { host, port, weight }),
            );
        }
        endpoints.into()
    }

    fn declared_addresses(self) -> DeclaredAddresses {
        let Some(Binding { range, .. }) = self.binding else {
            return DeclaredAddresses::Of(self.service.clone());
        };
        let endpoints = self.endpoints();
        let of_endpoints = endpoints.iter().filter_map(|it| match it.host {
            Host::Address(ip) => Some(ip),
            Host::Name(_) => None,
        });
        let own = is_single(*range).then(|| range.addr());
        DeclaredAddresses::Only(of_endpoints.chain(own).collect())
    }

    /// `host`, on the service's target port.
    fn at(self, host: Host) -> Cow<'a, [Endpoint]> {
        only(
            host,
            self.service
                .target_port(None, self.port)
                .unwrap_or(self.port),
        )
    }

    fn matched(self, hosts: (&'a str, &'a str), endpoints: Cow<'a, [Endpoint]>) -> Match<'a> {
        Match {
            candidate: self,
            hosts,
            resolved: None,
            endpoints,
        }
    }
}

impl Match<'_> {
    /// Whether the two send a connection to the same places, by the same way.
    pub(super) fn agrees_with(&self, other: &Self) -> bool {
        let covers = |a: &[Endpoint], b: &[Endpoint]| b.iter().all(|it| a.contains(it));
        self.candidate.gateway == other.candidate.gateway
            && covers(&self.endpoints, &other.endpoints)
            && covers(&other.endpoints, &self.endpoints)
    }

    /// Whether the connection arrives where it would without a proxy.
    pub(super) fn is_direct(&self, destination: &Destination) -> bool {
        let is_dialled = |it: &Endpoint| {
            Some(&it.host) == destination.ip.map(Host::Address).as_ref()
                && it.port == destination.port
        };
        !self.candidate.loses_address() && self.endpoints.iter().all(is_dialled)
    }

    pub(super) fn route(&self, duplicates: &[Self], rng: &mut impl Rng) -> ExternalRoute {
        ExternalRoute {
            host: self.host(),
            duplicates: duplicates.iter().map(Self::host).collect(),
            targets: shuffled(&self.endpoints, rng),
            gateway: self.candidate.gateway.cloned(),
            declared: self.candidate.declared_addresses(),
        }
    }

    fn host(&self) -> ExternalHost {
        let (own, (pattern, host)) = (&self.candidate.service.name, self.hosts);
        let service = |hostname: &str| match hostname == own.hostname {
            true => own.clone(),
            false => Arc::new(ServiceName {
                name: own.name.clone(),
                namespace: own.namespace.clone(),
                hostname: hostname.to_owned(),
            }),
        };
        ExternalHost {
            service: service(host),
            wildcard: (host != pattern).then(|| service(pattern)),
            resolved: self.resolved.map(str::to_owned),
        }
    }
}

pub(super) fn is_single(range: IpNet) -> bool {
    range.prefix_len() == range.max_prefix_len()
}

fn only<'a>(host: Host, port: u16) -> Cow<'a, [Endpoint]> {
    vec![Endpoint {
        host,
        port,
        weight: 1,
    }]
    .into()
}

/// Each endpoint comes first as often as its weight says (Efraimidis and Spirakis, 2006).
fn shuffled(endpoints: &[Endpoint], rng: &mut impl Rng) -> Vec<Target> {
    let draws = endpoints
        .iter()
        .map(|it| (rng.random::<f64>().ln() / f64::from(it.weight), it));
    let mut draws = Vec::from_iter(draws);
    draws.sort_by(|(a, _), (b, _)| b.total_cmp(a));
    let targets = draws.into_iter().map(|(_, it)| Target {
        host: it.host.clone(),
        port: it.port,
    });
    targets.collect()
}
