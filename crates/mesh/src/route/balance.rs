//! Choosing one of a service's endpoints.

use std::net::IpAddr;
use std::sync::Arc;

use rand::{Rng, RngExt};

use crate::view::Address;
use crate::{Balancing, Family, Locality, Scope, Service, View, Workload};

/// The chance in a choice of endpoint, and the endpoints that are out of the running.
pub(crate) struct Draw<'a, R> {
    pub(crate) avoid: &'a [Arc<Workload>],
    pub(crate) rng: &'a mut R,
}

/// Picks among the best-placed usable endpoints, by capacity. Gives the workload and its port.
pub(crate) fn pick<'a>(
    view: &'a View,
    service: &'a Service,
    port: u16,
    Draw { avoid, rng }: Draw<'_, impl Rng>,
) -> Option<(&'a Arc<Workload>, u16)> {
    let candidates = candidates(view, service, port, avoid);
    // Two passes, so that a connection costs no allocation however many endpoints there are.
    let (mut best, mut total) = (0, 0);
    for (rank, workload, _) in candidates.clone() {
        if rank > best {
            (best, total) = (rank, 0);
        }
        if rank == best {
            total += u64::from(workload.capacity);
        }
    }
    if total == 0 {
        return None;
    }
    let drawn = rng.random_range(0..total);
    let mut passed = 0;
    candidates
        .filter(|&(rank, ..)| rank == best)
        .find_map(|(_, workload, port)| {
            passed += u64::from(workload.capacity);
            (drawn < passed).then_some((workload, port))
        })
}

/// The usable endpoints, each with its [rank] and its port.
pub(crate) fn candidates<'a>(
    view: &'a View,
    service: &'a Service,
    port: u16,
    avoid: &[Arc<Workload>],
) -> impl Iterator<Item = (usize, &'a Arc<Workload>, u16)> + Clone {
    let caller = &view.local().locality;
    let endpoints = view.registry().endpoints(service);
    // All of another network is behind one gateway.
    let is_same =
        move |failed: &Workload, it: &Workload| match failed.locality.network == caller.network {
            true => failed.uid == it.uid,
            false => failed.locality.network == it.locality.network,
        };
    let endpoints =
        endpoints.filter(move |(it, _)| !avoid.iter().any(|failed| is_same(failed, it)));
    endpoints.filter_map(move |(workload, ports)| {
        let reachable = is_reachable(view, service, workload);
        if !reachable || workload.capacity == 0 || !(workload.healthy || service.allow_unhealthy) {
            return None;
        }
        if workload.rejected.is_some() {
            return None;
        }
        // Its own proxy knows where to send a tunnel's streams.
        let is_sandwiched = || {
            workload
                .application_tunnel
                .is_some_and(|it| it.port.is_some())
        };
        let port = (service.target_port(Some(ports), port)).or(is_sandwiched().then_some(port))?;
        Some((
            rank(&service.balancing, caller, &workload.locality)?,
            workload,
            port,
        ))
    })
}

/// Another network is reached through its gateway, and there only the service says who may answer.
pub(crate) fn is_reachable(view: &View, service: &Service, endpoint: &Workload) -> bool {
    let fits = |&ip: &IpAddr| service.family.is_none_or(|only| Family::of(ip) == only);
    match endpoint.locality.network == view.network() {
        true => endpoint.addresses.iter().any(fits) || endpoint.hostname.is_some(),
        false => !service.subject_alt_names.is_empty() && has_gateway(view, endpoint),
    }
}

fn has_gateway(view: &View, endpoint: &Workload) -> bool {
    let is_local = |it: &Workload| it.healthy && it.locality.network == view.network();
    match (endpoint.network_gateway.as_ref()).and_then(|it| view.network_gateway(it)) {
        Some(Address::Workload(gateway)) => gateway.rejected.is_none(),
        Some(Address::Service(service)) => view.endpoints(service).any(|it| is_local(it)),
        None => false,
    }
}

/// How close `endpoint` is to `caller`; `None` if it may not be used at all.
fn rank(balancing: &Balancing, caller: &Locality, endpoint: &Locality) -> Option<usize> {
    let shared = |scopes: &[Scope]| {
        scopes
            .iter()
            .take_while(|&&scope| caller.get(scope) == endpoint.get(scope))
            .count()
    };
    match balancing {
        Balancing::Random | Balancing::Passthrough => Some(0),
        Balancing::Strict(scopes) => (shared(scopes) == scopes.len()).then_some(0),
        // Other networks come last, and are still ranked among themselves.
        Balancing::Failover(scopes) if let [Scope::Network, rest @ ..] = &scopes[..] => {
            Some(shared(rest) + scopes.len() * shared(&scopes[..1]))
        }
        Balancing::Failover(scopes) => Some(shared(scopes)),
    }
}
