//! Finds the entry that a connection is for.
//!
//! An entry's port is found by the name in the connection's first bytes if its protocol has one,
//! and otherwise by the address that was dialled: one that the entry lists, or that its hosts
//! resolve to. A connection that could be meant for two places goes to neither.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use ipnet::IpNet;
use rand::Rng;

use super::candidate::{Binding, Candidate, Match, Resolution, is_single};
use super::{Destination, Evidence, ExternalRoute, Host, HostSource, Name, Settings};
use crate::service_index::ServiceIndex;
use crate::{Protocol, Service};

/// The declared hosts that a connection can be for.
pub struct HostTable {
    pub(super) settings: Arc<Settings>,
    source: Source,
}

enum Source {
    Files(FileEntries),
    Istiod(Binding),
}

/// The entries of the policy files that one workload may use.
#[derive(Default)]
pub(super) struct FileEntries {
    services: ServiceIndex,
    ports: HashMap<u16, PortEntries>,
}

/// What only entries from files need: istiod gives every entry an address to be found by.
#[derive(Default)]
struct PortEntries {
    all: Vec<Arc<Service>>,
    host_source: Option<HostSource>,
    /// Those with neither a name to read nor `addresses`, by the names of their hosts and endpoints.
    by_lookup: HashMap<String, Vec<Arc<Service>>>,
    /// The same, by their endpoints' addresses.
    by_endpoint: HashMap<IpAddr, Vec<Arc<Service>>>,
    /// Whether sidecars also send this gateway the connections of an entry that it may not serve.
    is_shared: bool,
}

/// A search among the entries of the port that a connection dialled.
#[derive(Clone, Copy)]
struct Search<'a> {
    destination: &'a Destination,
    settings: &'a Settings,
    services: &'a ServiceIndex,
    host_source: Option<HostSource>,
    files: Option<&'a PortEntries>,
    binding: Option<&'a Binding>,
}

/// Why no entry takes a connection.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum MatchError {
    /// None declares it.
    Undeclared,
    /// One may, but it is not certain which host is meant, for this reason.
    Ambiguous(String),
    /// It may be for this host, which must go through a gateway and whose look-up failed.
    Unresolved(String, Arc<str>),
}

impl Default for HostTable {
    fn default() -> Self {
        Self::of_files(Arc::default(), FileEntries::default())
    }
}

impl HostTable {
    pub(super) fn of_files(settings: Arc<Settings>, entries: FileEntries) -> Self {
        let source = Source::Files(entries);
        Self { settings, source }
    }

    /// A table with the same settings, and one of istiod's entries in place of the files'.
    pub(super) fn with_binding(&self, binding: Binding) -> Self {
        Self {
            settings: self.settings.clone(),
            source: Source::Istiod(binding),
        }
    }

    /// The names to look up before a connection can be [found](Self::find). Most ports have none.
    pub fn lookups(&self, destination: &Destination) -> Vec<&str> {
        let Source::Files(files) = &self.source else {
            return Vec::new();
        };
        let Some((entries, ip)) = files.ports.get(&destination.port).zip(destination.ip) else {
            return Vec::new();
        };
        let mut listing = files.services.with_vip(ip).iter();
        match listing.any(|it| it.service.protocols.get(&destination.port) == Some(&Protocol::Tcp))
        {
            true => Vec::new(),
            false => entries.by_lookup.keys().map(String::as_str).collect(),
        }
    }

    /// Whether `name` is among the [`lookups`](Self::lookups) of any port.
    pub fn looks_up(&self, name: &str) -> bool {
        match &self.source {
            Source::Files(files) => files
                .ports
                .values()
                .any(|it| it.by_lookup.contains_key(name)),
            Source::Istiod(_) => false,
        }
    }

    /// What to read from a connection, after its look-ups, before it can be [found](Self::find).
    pub fn host_source(&self, destination: &Destination) -> Option<HostSource> {
        let search = self.search(destination)?;
        let is_unsettled = || search.unnamed().is_ok_and(|it| it.is_empty());
        search.host_source.filter(|_| is_unsettled())
    }

    /// Where a connection goes.
    pub fn find(
        &self,
        destination: &Destination,
        rng: &mut impl Rng,
    ) -> Result<ExternalRoute, MatchError> {
        let search = self.search(destination).ok_or(MatchError::Undeclared)?;
        let mut matches = search.unnamed()?;
        if matches.is_empty() {
            matches = search.named();
        }
        let Some((first, others)) = matches.split_first() else {
            let pooled = || search.pooled().filter(|_| !self.settings.registry_only);
            let doubt = search.unresolved().or_else(pooled);
            return Err(doubt.unwrap_or(MatchError::Undeclared));
        };
        if let Some(other) = others.iter().find(|it| !it.agrees_with(first)) {
            return Err(rivals(first.candidate, other.candidate));
        }
        if let Some(other) = search.rival_at_gateway(first.candidate) {
            return Err(rivals(first.candidate, other));
        }
        Ok(first.route(others, rng))
    }

    /// `None` if no entry has the port.
    fn search<'a>(&'a self, destination: &'a Destination) -> Option<Search<'a>> {
        let settings = &self.settings;
        match &self.source {
            Source::Files(files) => files.ports.get(&destination.port).map(|entries| Search {
                destination,
                settings,
                services: &files.services,
                host_source: entries.host_source,
                files: Some(entries),
                binding: None,
            }),
            Source::Istiod(binding) => (binding.port == destination.port).then(|| Search {
                destination,
                settings,
                services: &binding.registry.services,
                host_source: binding.host_source(),
                files: None,
                binding: Some(binding),
            }),
        }
    }
}

impl FileEntries {
    pub(super) fn add(&mut self, service: &Arc<Service>) {
        self.services.insert(service.clone(), None);
        for (&port, &protocol) in &service.protocols {
            let entries = self.ports.entry(port).or_default();
            entries.add(service, port, HostSource::of(protocol));
        }
    }

    /// Keeps the connections of `service`, which is not served, from being taken for another's.
    pub(super) fn reserve(&mut self, service: &Service) {
        for &port in service.ports.keys() {
            self.ports.entry(port).or_default().is_shared = true;
        }
    }
}

impl PortEntries {
    fn add(&mut self, service: &Arc<Service>, port: u16, host_source: Option<HostSource>) {
        self.all.push(service.clone());
        if let Some(host_source) = host_source {
            self.host_source = Some(match self.host_source {
                Some(other) if other != host_source => HostSource::Either,
                _ => host_source,
            });
        } else if service.addresses().next().is_none() {
            for host in service.hosts().filter(|host| !host.starts_with('*')) {
                self.by_lookup
                    .entry(host.clone())
                    .or_default()
                    .push(service.clone());
            }
            // Whoever dials the entry's port at an endpoint that listens on another means something else.
            for endpoint in service
                .listed_endpoints(port)
                .iter()
                .filter(|it| it.port == port)
            {
                let services = match &endpoint.host {
                    Host::Name(name) => self.by_lookup.entry(name.clone()).or_default(),
                    Host::Address(ip) => self.by_endpoint.entry(*ip).or_default(),
                };
                services.push(service.clone());
            }
        }
    }
}

impl<'a> Search<'a> {
    /// The entries whose protocol names no host: by a listed address, else by look-up, else by range.
    fn unnamed(self) -> Result<Vec<Match<'a>>, MatchError> {
        let Some(ip) = self.destination.ip else {
            return self.by_port_alone();
        };
        let (range, candidates) = self.around(ip).unzip();
        let addressed = candidates.into_iter().flatten();
        let mut addressed = self.preferred(addressed.filter_map(|it| it.by_address(Some(ip))));
        addressed.retain(|it| it.candidate.host_source().is_none());
        if !addressed.is_empty() && range.is_some_and(is_single) {
            return Ok(addressed);
        }
        let resolved = self.resolved(ip)?;
        Ok(if resolved.is_empty() {
            addressed
        } else {
            resolved
        })
    }

    /// The entries whose protocol names a host.
    fn named(self) -> Vec<Match<'a>> {
        let (ip, name) = (self.destination.ip, self.destination.name.as_ref());
        // A gateway's callers choose the address that they ask for, so it proves nothing.
        let is_gateway = self.settings.gateway_name.is_some();
        if let Some(Name { host, host_source }) = name
            && let Some((pattern, candidates)) = self.covering(host)
        {
            let trusts_address = !is_gateway && !self.settings.registry_only;
            let spoken = [Some(*host_source), Some(HostSource::Either)];
            let candidates = candidates
                .into_iter()
                .filter(|it| spoken.contains(&it.host_source()));
            let matches =
                candidates.filter_map(|it| it.by_name((pattern, host), ip, trusts_address));
            let matches = self.preferred(matches);
            if !matches.is_empty() {
                return matches;
            }
        }
        // A client that dials a declared address need not send a name. One that names another host
        // is not led away from it by a mere range.
        let addressed = ip.filter(|_| !is_gateway).and_then(|ip| self.around(ip));
        let Some((range, candidates)) = addressed else {
            return Vec::new();
        };
        let candidates = candidates.into_iter().filter(|it| {
            name.is_none() || is_single(range) || it.resolution() == Resolution::Original
        });
        self.preferred(candidates.filter_map(|it| it.by_address(ip)))
    }

    /// With the address lost, the connection may have been for any entry of the port.
    fn by_port_alone(self) -> Result<Vec<Match<'a>>, MatchError> {
        let Some(files) = self
            .files
            .filter(|it| it.host_source.is_none() && !it.all.is_empty())
        else {
            return Ok(Vec::new());
        };
        let all = self.candidates(&files.all).into_iter();
        let matches: Option<Vec<_>> = all.map(|it| it.by_address(None)).collect();
        matches.filter(|_| !files.is_shared).ok_or_else(|| {
            MatchError::Ambiguous(
                "plain TCP has lost its address, and the port is that of several hosts".into(),
            )
        })
    }

    /// The entries of the names that resolve to `ip`, or else those that have it as an endpoint.
    fn resolved(self, ip: IpAddr) -> Result<Vec<Match<'a>>, MatchError> {
        let Some(files) = self.files else {
            return Ok(Vec::new());
        };
        let (destination, reverse) = (self.destination, &self.destination.reverse);
        let names = reverse.names.iter();
        let named = names.filter_map(|it| Some((Some(it.as_str()), files.by_lookup.get(it)?)));
        let mut keys = Vec::from_iter(named);
        if keys.is_empty() {
            keys.extend(files.by_endpoint.get(&ip).map(|services| (None, services)));
        }

        let mut matches = Vec::new();
        for (name, services) in keys {
            let candidates = self.candidates(services).into_iter();
            let found =
                self.preferred(candidates.filter_map(|it| it.by_lookup(name, ip, destination)));
            if found.is_empty() {
                let reason = "it is for one of several endpoints, and plain TCP to a gateway cannot say which";
                return Err(MatchError::Ambiguous(reason.into()));
            }
            if let (Some(name), Evidence::Expired) = (name, reverse.evidence)
                && !found.iter().all(|it| it.is_direct(destination))
            {
                return Err(MatchError::Ambiguous(format!(
                    "{name} had that address, but has it no more"
                )));
            }
            matches.extend(found);
        }
        Ok(matches)
    }

    /// Another entry whose connections reach the gateway looking like those of `chosen`.
    fn rival_at_gateway(self, chosen: Candidate<'a>) -> Option<Candidate<'a>> {
        let is_blind = |it: Candidate<'_>| it.loses_address() && it.host_source().is_none();
        let own = is_blind(chosen).then(|| chosen.by_address(None))?;
        let others = self
            .files?
            .all
            .iter()
            .filter(|it| !Arc::ptr_eq(it, chosen.service));
        let mut others = (self.candidates(others).into_iter())
            .filter(|it| is_blind(*it) && it.gateway == chosen.gateway);
        others.find(|it| {
            !(own.as_ref().zip(it.by_address(None))).is_some_and(|(a, b)| a.agrees_with(&b))
        })
    }

    /// A failed look-up must not let a host's traffic go round its gateway.
    fn unresolved(self) -> Option<MatchError> {
        let mut failures = self.destination.reverse.failures.iter();
        let (name, cause) = failures.find(|(name, _)| self.needs_gateway(name))?;
        Some(MatchError::Unresolved(name.clone(), cause.clone()))
    }

    /// Nor must an answer that only the application got.
    fn pooled(self) -> Option<MatchError> {
        let mut pools = self.destination.reverse.pools.iter();
        let name = pools.find(|name| self.needs_gateway(name))?;
        Some(MatchError::Ambiguous(format!(
            "it may be {name}, which must go through a gateway and whose addresses keep changing; \
             capture DNS, or list them in its entry's `addresses`"
        )))
    }

    fn needs_gateway(self, name: &str) -> bool {
        let services = self.files.and_then(|it| it.by_lookup.get(name));
        let candidates = self.candidates(services.into_iter().flatten());
        candidates.iter().any(|it| it.gateway.is_some())
    }

    /// The narrowest range that holds `ip`, and its entries.
    fn around(self, ip: IpAddr) -> Option<(IpNet, Vec<Candidate<'a>>)> {
        let network = self.binding.map_or("", Binding::network);
        let holders = || {
            let holders = self.services.holding(network, ip);
            holders.filter(move |(_, it)| self.admits(&it.service))
        };
        let narrowest = holders()
            .map(|(range, _)| range)
            .max_by_key(IpNet::prefix_len)?;
        let holders = holders().filter(|(range, _)| *range == narrowest);
        Some((
            narrowest,
            self.candidates(holders.map(|(_, it)| &it.service)),
        ))
    }

    /// `host` itself, or else the longest wildcard that covers it; and the entries that go by that name.
    fn covering(self, host: &str) -> Option<(&'a str, Vec<Candidate<'a>>)> {
        let get = |pattern: &str| {
            let named = self.services.named(pattern).iter().map(|it| &it.service);
            let mut candidates = self.candidates(named);
            candidates.retain(|it| it.host_source().is_some());
            let pattern = candidates
                .first()?
                .service
                .hosts()
                .find(|it| *it == pattern)?;
            Some((pattern.as_str(), candidates))
        };
        let mut dots = host.match_indices('.');
        get(host).or_else(|| dots.find_map(|(at, _)| get(&format!("*{}", &host[at..]))))
    }

    /// Those of the caller's namespace, or else those that are exported to it, or else all.
    fn preferred(self, matches: impl Iterator<Item = Match<'a>>) -> Vec<Match<'a>> {
        let rank = |it: &Match<'_>| {
            let (service, namespace) = (
                it.candidate.service,
                self.destination.caller.as_ref()?.namespace(),
            );
            Some((
                service.name.namespace == namespace,
                service.is_exported_to(namespace),
            ))
        };
        let mut matches = Vec::from_iter(matches);
        let best = matches.iter().map(rank).max();
        matches.retain(|it| Some(rank(it)) == best);
        matches
    }

    /// Those of `services` that the connection can be for.
    fn candidates(
        self,
        services: impl IntoIterator<Item = &'a Arc<Service>>,
    ) -> Vec<Candidate<'a>> {
        // A gateway dials for itself.
        let gateways = self
            .settings
            .gateway_name
            .is_none()
            .then_some(&self.settings.gateways);
        let admitted = services.into_iter().filter(|it| self.admits(it));
        let mut candidates = Vec::from_iter(admitted.map(|service| {
            Candidate {
                service,
                port: self.destination.port,
                gateway: (gateways.zip(service.egress_gateway.as_ref()))
                    .and_then(|(all, name)| all.get(name)),
                binding: self.binding,
            }
        }));
        // An entry may give one host or address twice.
        candidates.dedup_by(|a, b| Arc::ptr_eq(a.service, b.service));
        candidates
    }

    fn admits(self, service: &Arc<Service>) -> bool {
        match self.binding {
            Some(binding) => binding.services.iter().any(|it| Arc::ptr_eq(it, service)),
            None => service.ports.contains_key(&self.destination.port),
        }
    }
}

fn rivals(one: Candidate<'_>, other: Candidate<'_>) -> MatchError {
    let names = [one, other].map(|it| &it.service.name);
    let [one, other] = names.map(|it| format!("{}/{}", it.namespace, it.name));
    MatchError::Ambiguous(format!("it could be for {one} or for {other}"))
}
