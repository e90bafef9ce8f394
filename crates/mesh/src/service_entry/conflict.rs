//! Entries that take the same connections, and send them to different places.

use std::collections::HashMap;
use std::mem::discriminant;

use culvert_yaml::{Diagnostics, Severity};
use ipnet::IpNet;

use super::ServiceEntry;
use crate::egress::Endpoint;
use crate::{EndpointSource, Protocol, Service};

/// What a port of an entry is found by.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Key<'a> {
    Host(&'a str),
    Range(IpNet),
}

/// Fails if two entries of one namespace disagree.
pub(crate) fn check_conflicts<'a>(
    entries: impl IntoIterator<Item = &'a ServiceEntry>,
) -> Result<(), Diagnostics> {
    let found = conflicts(entries);
    match found.errors() {
        0 => Ok(()),
        _ => Err(found.without_warnings()),
    }
}

/// Those errors, and a warning where entries of two namespaces disagree: each namespace uses its
/// own, but a third cannot choose.
pub(super) fn conflicts<'a>(entries: impl IntoIterator<Item = &'a ServiceEntry>) -> Diagnostics {
    let mut claims = HashMap::<(u16, Key<'_>), Vec<&Service>>::new();
    let mut found = Diagnostics::default();
    for entry in entries {
        let (service, mut worst) = (&*entry.service, None);
        for (port, key) in service.ports.keys().flat_map(|&port| keys(service, port)) {
            let earlier = claims.entry((port, key)).or_default();
            for &rival in earlier.iter().filter(|it| !agree(key, port, it, service)) {
                match severity(rival, service) {
                    Some(severity) if worst.is_none() || severity == Severity::Error => {
                        worst = Some((severity, rival, port));
                    }
                    _ => {}
                }
            }
            earlier.push(service);
        }
        if let Some((severity, rival, port)) = worst {
            let outcome = match severity {
                Severity::Error => "make them agree, or give them different hosts or addresses",
                Severity::Warning => "other namespaces get neither, so limit one with `exportTo`",
            };
            let (namespace, name) = (&rival.name.namespace, &rival.name.name);
            let problem = format!(
                "on port {port} it cannot be told from {namespace}/{name}, which leads elsewhere; {outcome}"
            );
            found.push(entry.diagnostic(severity, &problem));
        }
    }
    found
}

fn keys(service: &Service, port: u16) -> impl Iterator<Item = (u16, Key<'_>)> {
    let is_by_host = names_host(service, port) || service.addresses().next().is_none();
    let hosts = service.hosts().filter(move |_| is_by_host);
    let ranges = service.addresses().map(Key::Range);
    (hosts.map(|host| Key::Host(host)).chain(ranges)).map(move |key| (port, key))
}

fn names_host(service: &Service, port: u16) -> bool {
    (service.protocols.get(&port)).is_some_and(|&it| it != Protocol::Tcp)
}

fn agree(key: Key<'_>, port: u16, one: &Service, other: &Service) -> bool {
    let covers = |a: &[Endpoint], b: &[Endpoint]| b.iter().all(|it| a.contains(it));
    let (its, theirs) = (one.listed_endpoints(port), other.listed_endpoints(port));
    let resolves_hosts = matches!(one.endpoints, EndpointSource::Dns);
    match key {
        // Their names tell them apart.
        Key::Range(_) if names_host(one, port) && names_host(other, port) => true,
        Key::Range(_) if resolves_hosts && one.hosts().ne(other.hosts()) => false,
        _ => {
            // Of the resolutions, only NONE leaves the source of endpoints at its default.
            discriminant(&one.endpoints) == discriminant(&other.endpoints)
                && one.egress_gateway == other.egress_gateway
                && one.protocols.get(&port) == other.protocols.get(&port)
                && one.ports.get(&port) == other.ports.get(&port)
                && covers(its, theirs)
                && covers(theirs, its)
        }
    }
}

/// `None` if no workload has to choose between the two.
fn severity(one: &Service, other: &Service) -> Option<Severity> {
    let is_torn = |namespace: &String| {
        let is_settled = [one, other]
            .iter()
            .any(|it| it.name.namespace == *namespace);
        one.is_exported_to(namespace)
            && other.is_exported_to(namespace)
            && (one.name.namespace == other.name.namespace || !is_settled)
    };
    let listed = one.export_to.as_ref().or(other.export_to.as_ref());
    let severity = match one.name.namespace == other.name.namespace {
        true => Severity::Error,
        false => Severity::Warning,
    };
    listed
        .is_none_or(|namespaces| namespaces.iter().any(is_torn))
        .then_some(severity)
}
