//! Which service a name means to a pod, and that service's addresses.

use std::iter;
use std::net::IpAddr;

use culvert_mesh::{Family, Service, View};
use rand::seq::SliceRandom;

use crate::message::Records;

/// `name` is in lower case, with no final dot. `None` leaves it to the upstream servers.
pub(crate) fn lookup<'a>(
    view: &'a View,
    (cluster_domain, preferred_namespace): (&str, Option<&str>),
    name: &str,
    family: Family,
) -> Option<Records<'a>> {
    let services = format!("svc.{cluster_domain}");
    let neighbours = format!("{}.{services}", view.local().identity.namespace());
    // The kubelet's search list. Answering its first guess saves the client the others.
    let search = [neighbours.as_str(), &services, cluster_domain];
    let stems = search.iter().filter_map(|suffix| under(name, suffix));

    for stem in iter::once(name).chain(stems) {
        let short_forms: &[&str] = match (stem.split('.').count(), stem.ends_with(".svc")) {
            (1, _) => &[&neighbours],
            (2, _) => &[&services, &neighbours],
            (3, true) => &[cluster_domain, &services],
            (3, false) => &[&services],
            (4, true) => &[cluster_domain],
            _ => &[],
        };
        let expanded = short_forms.iter().map(|suffix| format!("{stem}.{suffix}"));
        let aliases = iter::once(stem.to_owned()).chain(expanded);
        let mut matches =
            aliases.filter_map(|alias| service(view, &alias, &services, preferred_namespace));
        // Another namespace's entry does not take a Kubernetes Service's short name.
        let is_kubernetes = |it: &&Service| {
            let hostname = &it.name.hostname;
            !hostname.starts_with('*') && under(hostname, &services).is_some()
        };
        let found = matches
            .next()
            .map(|first| match view.owns(first) || is_kubernetes(&first) {
                true => first,
                false => matches.find(is_kubernetes).unwrap_or(first),
            });
        if let Some(service) = found {
            let hostname = service.name.hostname.as_str();
            let is_alias = stem != name && !hostname.starts_with('*');
            return Some(Records {
                canonical: is_alias.then_some(hostname),
                addresses: addresses(view, service, family)?,
            });
        }
    }
    None
}

/// What comes before `.suffix`.
fn under<'a>(name: &'a str, suffix: &str) -> Option<&'a str> {
    name.strip_suffix(suffix)?.strip_suffix('.')
}

/// The service called `name`, or else the one with the longest wildcard that covers it.
fn service<'a>(
    view: &'a View,
    name: &str,
    services: &str,
    preferred_namespace: Option<&str>,
) -> Option<&'a Service> {
    let usable = |hostname: &str| {
        // Outside the cluster's domain, one without addresses is a ServiceEntry for a real name.
        let is_ours = |it: &Service| !it.vips.is_empty() || under(hostname, services).is_some();
        // Nor does another namespace's wildcard take the names of the cluster's pods.
        let is_intruder = |it: &Service| {
            hostname.starts_with('*') && under(name, services).is_some() && !view.owns(it)
        };
        let is_usable = |it: &Service| is_ours(it) && !is_intruder(it);
        let found = view.service_named_among(hostname, is_usable)?;
        let namespace = preferred_namespace.filter(|_| !view.owns(found) && !found.canonical);
        let preferred = namespace.and_then(|namespace| {
            view.service_named_among(hostname, |it| {
                is_usable(it) && it.name.namespace == namespace
            })
        });
        Some(&**preferred.unwrap_or(found))
    };
    let mut wildcards = name.match_indices('.');
    usable(name).or_else(|| wildcards.find_map(|(dot, _)| usable(&format!("*{}", &name[dot..]))))
}

/// `None` for a headless service with nobody behind it: the cluster's DNS knows what to say.
fn addresses(view: &View, service: &Service, family: Family) -> Option<Vec<IpAddr>> {
    let network = &view.local().locality.network;
    let mut all: Vec<IpAddr> = if service.vips.is_empty() {
        let mut endpoints = view
            .endpoints(service)
            .filter(|it| (it.healthy || service.allow_unhealthy) && it.locality.network == *network)
            .flat_map(|workload| workload.addresses.iter().copied())
            .peekable();
        endpoints.peek()?;
        endpoints.collect()
    } else {
        let vips = service.vips.iter().filter(|(theirs, _)| theirs == network);
        vips.map(|&(_, ip)| ip).collect()
    };
    // The pods of a single-stack service may well have both families.
    let is_offered = service.family.is_none_or(|only| only == family);
    all.retain(|ip| is_offered && ip.is_ipv4() == (family == Family::V4));
    all.sort_unstable();
    all.dedup();
    all.shuffle(&mut rand::rng());
    Some(all)
}
