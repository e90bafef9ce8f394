//! Finds the addresses of hosts outside the mesh, for a sidecar and for a gateway.

use std::net::{IpAddr, SocketAddr};

use culvert_mesh::View;
use culvert_mesh::egress::{Destination, ExternalRoute, ForbiddenAddress, Host, HostTable, Target};
use rand::RngExt;

use crate::connection::{ATTEMPTS, EgressError};
use crate::workload::WorkloadState;

/// Finds the declared names that the dialled address stands for, on a port whose entries need that.
pub(super) async fn reverse_lookup(
    workload: &WorkloadState,
    table: &HostTable,
    destination: &mut Destination,
) {
    let names = table.lookups(destination);
    if let (Some(ip), false) = (destination.ip, names.is_empty()) {
        destination.reverse = Box::pin(workload.proxy.hosts.reverse(workload, &names, ip)).await;
    }
}

/// The first few addresses of `external` that may be dialled; never none.
pub(super) async fn addresses(
    workload: &WorkloadState,
    view: &View,
    external: &ExternalRoute,
    destination: &Destination,
) -> Result<Vec<SocketAddr>, EgressError> {
    let hostname = || external.host.service.hostname.clone();
    let (mut usable, mut refusal) = (Vec::new(), None);
    for Target { host, port } in external.targets.iter().take(ATTEMPTS) {
        let resolved = resolve(workload, host).await;
        let mut resolved = resolved
            .map_err(|error| refusal = Some(error))
            .unwrap_or_default();
        // The client's own choice among a name's addresses stands. If it did not send the name,
        // that address is all that it is known to have meant.
        if let Some(dialled) = resolved.iter().position(|&ip| Some(ip) == destination.ip) {
            resolved.swap(0, dialled);
            if destination.name.is_none() {
                resolved.truncate(1);
            }
        }
        for ip in resolved {
            let (address, netns) = (SocketAddr::new(ip, *port), &workload.local.netns);
            match view.check_external(external, address, |ip| netns.may_have_address(ip)) {
                Ok(()) => usable.push(address),
                Err(reason) if external.declares(ip) && reason != ForbiddenAddress::InMesh => {
                    refusal = Some(EgressError::NotAllowed(hostname(), address, reason));
                }
                Err(reason) => refusal = Some(EgressError::Forbidden(hostname(), ip, reason)),
            }
            if usable.len() == ATTEMPTS {
                return Ok(usable);
            }
        }
    }
    match usable.is_empty() {
        true => Err(refusal.unwrap_or_else(|| EgressError::NoEndpoint(hostname()))),
        false => Ok(usable),
    }
}

/// The addresses of `host`, in [`dial_order`].
pub(super) async fn resolve(
    workload: &WorkloadState,
    host: &Host,
) -> Result<Vec<IpAddr>, EgressError> {
    let name = match host {
        Host::Address(ip) => return Ok(vec![*ip]),
        Host::Name(name) => name,
    };
    let resolved = workload.proxy.hosts.resolve(workload, name).await;
    let resolved = resolved.map_err(|cause| EgressError::Unresolved(name.clone(), cause))?;
    Ok(dial_order(&resolved))
}

/// Starts at a random IPv4 address, and has the first IPv6 one second, in case that is the family
/// which works.
pub(super) fn dial_order(resolved: &[IpAddr]) -> Vec<IpAddr> {
    let mut all = Vec::from_iter(resolved.iter().map(IpAddr::to_canonical));
    let v4 = resolved.partition_point(IpAddr::is_ipv4);
    let (first, second) = all.split_at_mut(v4);
    for family in [first, second]
        .into_iter()
        .filter(|family| !family.is_empty())
    {
        family.rotate_left(rand::rng().random_range(0..family.len()));
    }
    if (2..all.len()).contains(&v4) {
        all.swap(1, v4);
    }
    all
}
