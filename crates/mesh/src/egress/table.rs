//! Finds the entry that a connection is for.
//!
//! An entry's port is found by the name in the connection's first bytes if its protocol has one,
//! and otherwise by the address that was dialled, or failing that by the port alone.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use culvert_policy::entry::{Host, Naming, Port, Resolution, ServiceEntry};
use rand::{Rng, RngExt};

use super::Relay;
use crate::ServiceName;

/// Declared hosts, by port.
#[derive(Default)]
pub struct Table {
    ports: HashMap<u16, Declared>,
    /// A gateway's callers choose the address that they ask for, so it proves nothing.
    is_gateway: bool,
}

/// What is declared on one port.
#[derive(Default)]
struct Declared {
    all: Vec<Slot>,
    /// Positions in `all`, by host or wildcard.
    by_name: HashMap<String, usize>,
    naming: Option<Naming>,
    /// The one that has neither an address nor a name to be found by.
    by_port: Option<usize>,
}

struct Slot {
    entry: Arc<ServiceEntry>,
    /// The position among the entry's ports.
    port: usize,
    relay: Option<Arc<Relay>>,
}

/// The host that a connection's first bytes ask for, as [`dns_name`](culvert_policy::entry::dns_name) gives it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Name {
    /// The host.
    pub host: String,
    /// Where it was found: [`Naming::Tls`] or [`Naming::Http`].
    pub naming: Naming,
}

/// Where a declared connection goes.
#[derive(Debug)]
pub struct External {
    /// What it is for.
    pub host: ExternalHost,
    /// The places to try, in order.
    pub targets: Vec<Target>,
    /// The gateway that does so in this proxy's place.
    pub relay: Option<Arc<Relay>>,
    entry: Arc<ServiceEntry>,
}

/// An external host, as metrics and logs name it.
#[derive(Debug, Clone)]
pub struct ExternalHost {
    /// The entry, and the host in full.
    pub service: Arc<ServiceName>,
    /// The same with the wildcard that matched, if one did.
    pub wildcard: Option<Arc<ServiceName>>,
}

/// A place to dial.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Target {
    /// Its address or name.
    pub host: Host,
    /// Its port.
    pub port: u16,
}

impl Table {
    pub(super) fn new(is_gateway: bool) -> Self {
        Self {
            ports: HashMap::new(),
            is_gateway,
        }
    }

    /// Fails if some of the entry's connections could not be told from another's.
    pub(super) fn add(
        &mut self,
        entry: ServiceEntry,
        relay: Option<Arc<Relay>>,
    ) -> Result<(), String> {
        let entry = Arc::new(entry);
        for (position, port) in entry.ports.iter().enumerate() {
            let declared = self.ports.entry(port.number).or_default();
            let is_by_port = port.naming.is_none() && entry.addresses.is_empty();
            if let Some(rival) = declared.rival(&entry, port, is_by_port) {
                let (
                    ServiceEntry {
                        namespace, name, ..
                    },
                    number,
                ) = (&*rival.entry, port.number);
                return Err(format!(
                    "on port {number} it cannot be told from {namespace}/{name}; give them different \
                     addresses, or different hosts and the protocol TLS or HTTP"
                ));
            }
            let index = declared.all.len();
            if let Some(naming) = port.naming {
                let hosts = entry.hosts.iter().map(|host| (host.clone(), index));
                declared.by_name.extend(hosts);
                declared.naming = Some(match declared.naming {
                    Some(other) if other != naming => Naming::Either,
                    _ => naming,
                });
            }
            declared.by_port = declared.by_port.or(is_by_port.then_some(index));
            declared.all.push(Slot {
                entry: entry.clone(),
                port: position,
                relay: relay.clone(),
            });
        }
        Ok(())
    }

    /// What to read from a connection before it can be [found](Self::find), if anything.
    ///
    /// `ip` is the address that was dialled. Plain TCP to a gateway has lost it.
    pub fn naming(&self, ip: Option<IpAddr>, port: u16) -> Option<Naming> {
        let declared = self.ports.get(&port)?;
        match declared.at(ip) {
            Some(slot) if slot.port().naming.is_none() => None,
            _ => declared.naming,
        }
    }

    /// Where a connection goes; `None` if it is not declared.
    pub fn find(
        &self,
        ip: Option<IpAddr>,
        port: u16,
        name: Option<&Name>,
        rng: &mut impl Rng,
    ) -> Option<External> {
        let declared = self.ports.get(&port)?;
        let addressed = declared.at(ip);
        if let Some(slot) = addressed.filter(|slot| slot.port().naming.is_none()) {
            return self.external(slot, slot.entry.hosts.first()?, None, ip, rng);
        }
        if let Some(name) = name
            && let Some((pattern, slot)) = declared.named(name)
        {
            return self.external(slot, pattern, Some(&name.host), ip, rng);
        }
        let slot = match (addressed, declared.by_port, &declared.all[..]) {
            // A client that dials a declared address need not send a name.
            (Some(slot), ..) if !self.is_gateway => slot,
            (None, Some(index), all) if ip.is_some() => &all[index],
            // With the address lost, the connection may have been for any entry of the port.
            (None, _, [only]) if ip.is_none() && declared.naming.is_none() => only,
            _ => return None,
        };
        self.external(slot, slot.entry.hosts.first()?, None, ip, rng)
    }

    fn external(
        &self,
        slot: &Slot,
        pattern: &str,
        named: Option<&str>,
        ip: Option<IpAddr>,
        rng: &mut impl Rng,
    ) -> Option<External> {
        let (entry, port) = (&slot.entry, slot.port());
        let host = named.unwrap_or(pattern);
        let at = |host| {
            vec![Target {
                host,
                port: port.target,
            }]
        };
        let by_name = || (!host.starts_with('*')).then(|| at(Host::Name(host.to_owned())));
        let is_inside = |ip: &IpAddr| entry.addresses.iter().any(|range| range.contains(ip));
        let targets = match (entry.resolution, ip) {
            (Resolution::Endpoints, _) => shuffled(port, rng),
            (Resolution::Host, _) => by_name()?,
            (Resolution::Original, Some(ip)) if !self.is_gateway => {
                (entry.addresses.is_empty() || is_inside(&ip)).then(|| at(Host::Address(ip)))?
            }
            (Resolution::Original, Some(ip)) if is_inside(&ip) => at(Host::Address(ip)),
            (Resolution::Original, _) => by_name()?,
        };

        let service = |hostname: &str| {
            Arc::new(ServiceName {
                name: entry.name.clone(),
                namespace: entry.namespace.clone(),
                hostname: hostname.to_owned(),
            })
        };
        Some(External {
            host: ExternalHost {
                service: service(host),
                wildcard: (host != pattern).then(|| service(pattern)),
            },
            targets,
            relay: slot.relay.clone(),
            entry: entry.clone(),
        })
    }
}

impl Declared {
    /// An entry that some connection to `port` of `entry` could equally be for.
    fn rival(&self, entry: &ServiceEntry, port: &Port, is_by_port: bool) -> Option<&Slot> {
        let is_named = |slot: &&Slot| slot.port().naming.is_some();
        let by_port = self.by_port.map(|index| &self.all[index]);
        let shares_address = |slot: &&Slot| {
            (port.naming.is_none() || !is_named(slot))
                && (entry.addresses.iter()).any(|range| slot.entry.addresses.contains(range))
        };
        let rival = match port.naming {
            Some(_) => by_port.or_else(|| {
                let same = entry.hosts.iter().find_map(|host| self.by_name.get(host));
                same.map(|&index| &self.all[index])
            }),
            None if is_by_port => by_port.or_else(|| self.all.iter().find(is_named)),
            None => None,
        };
        rival.or_else(|| self.all.iter().find(shares_address))
    }

    /// The entry with the narrowest range that holds `ip`.
    fn at(&self, ip: Option<IpAddr>) -> Option<&Slot> {
        let ip = ip?;
        let ranges = self
            .all
            .iter()
            .flat_map(|slot| slot.entry.addresses.iter().map(move |range| (range, slot)));
        let holding = ranges.filter(|(range, _)| range.contains(&ip));
        holding
            .max_by_key(|(range, _)| range.prefix_len())
            .map(|(_, slot)| slot)
    }

    /// The entry with `name` itself, or else with the longest wildcard that covers it.
    fn named(&self, Name { host, naming }: &Name) -> Option<(&str, &Slot)> {
        let get = |key: &str| self.by_name.get_key_value(key);
        let mut dots = host.match_indices('.');
        let (pattern, &index) =
            get(host).or_else(|| dots.find_map(|(at, _)| get(&format!("*{}", &host[at..]))))?;
        let slot = &self.all[index];
        let speaks_it = [Some(*naming), Some(Naming::Either)].contains(&slot.port().naming);
        speaks_it.then_some((pattern.as_str(), slot))
    }
}

impl Slot {
    fn port(&self) -> &Port {
        &self.entry.ports[self.port]
    }
}

impl External {
    /// Whether the entry gives this very address, as one of its own or as an endpoint's.
    pub fn declares(&self, ip: IpAddr) -> bool {
        let mut endpoints = self.entry.ports.iter().flat_map(|port| &port.endpoints);
        self.entry.addresses.contains(&ip.into())
            || endpoints.any(|it| it.host == Host::Address(ip))
    }
}

/// Each endpoint comes first as often as its weight says (Efraimidis and Spirakis, 2006).
fn shuffled(port: &Port, rng: &mut impl Rng) -> Vec<Target> {
    let draws = port
        .endpoints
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
