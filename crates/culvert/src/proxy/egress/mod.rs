//! Connections to hosts outside the mesh, at a sidecar and at a [gateway].

pub(super) mod gateway;
mod name;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use culvert_mesh::egress::{External, Forbidden, Name, Target};
use culvert_mesh::{Route, Tunnel, View};
use culvert_policy::entry::Host;
use rand::RngExt;
use tokio::net::TcpStream;

use self::name::Nameless;
use super::outbound::ATTEMPTS;
use super::site::Site;
use crate::telemetry::EgressRefusal;

/// Why a connection to an external host is not made. None of them has sent a SYN.
#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("no ServiceEntry declares {0}")]
    Undeclared(String),
    #[error("the connection cannot be matched to a ServiceEntry: {0}")]
    Nameless(#[from] Nameless),
    #[error("cannot resolve {0}: {1}")]
    Unresolved(String, Arc<str>),
    #[error("{0} leads to {1}, which is {2}")]
    Forbidden(String, IpAddr, Forbidden),
    #[error("{0} has no endpoint")]
    NoEndpoint(String),
}

impl Refusal {
    fn undeclared(destination: SocketAddr, name: Option<&Name>) -> Self {
        Self::Undeclared(match name {
            Some(name) => format!("{}:{}", name.host, destination.port()),
            None => destination.to_string(),
        })
    }

    pub(super) fn kind(&self) -> EgressRefusal {
        match self {
            Self::Undeclared(_) => EgressRefusal::Undeclared,
            Self::Nameless(_) => EgressRefusal::NoName,
            Self::Unresolved(..) | Self::NoEndpoint(_) => EgressRefusal::Unresolved,
            Self::Forbidden(..) => EgressRefusal::ForbiddenAddress,
        }
    }
}

/// What lets a connection out in registry-only mode, for as long as an entry declares it.
pub(super) struct Permit {
    destination: SocketAddr,
    name: Option<Name>,
    hostname: String,
}

impl Permit {
    /// Waits until the host is no longer declared.
    pub(super) async fn lapse(&self, site: &Site) -> Refusal {
        let (destination, name) = (self.destination, self.name.as_ref());
        let mut snapshots = site.pod.receivers.snapshot.clone();
        let withdrawn = snapshots.wait_for(|snapshot| {
            let (table, rng) = (snapshot.egress().table(), &mut rand::rng());
            let found = table.find(Some(destination.ip()), destination.port(), name, rng);
            found.is_none_or(|it| it.host.service.hostname != self.hostname)
        });
        if withdrawn.await.is_err() {
            std::future::pending::<()>().await;
        }
        Refusal::undeclared(destination, name)
    }
}

/// The routes to try for a workload's connection to an address that the mesh does not know. With
/// none, it goes where it was going. What has been read from `socket` is left in `unread`.
pub(super) async fn routes(
    site: &Site,
    view: &View,
    socket: &mut TcpStream,
    destination: SocketAddr,
    unread: &mut Vec<u8>,
) -> Result<(Vec<Route>, Option<Box<Permit>>), Refusal> {
    let (table, ip, port) = (
        view.egress().table(),
        Some(destination.ip()),
        destination.port(),
    );
    let name = match table.naming(ip, port) {
        Some(naming) => Some(name::read(socket, naming, unread).await),
        None => None,
    };
    let known = name.as_ref().and_then(|name| name.as_ref().ok());
    let registry_only = view.egress().settings().registry_only;
    let Some(external) = table.find(ip, port, known, &mut rand::rng()) else {
        return match registry_only {
            true => Err(Refusal::undeclared(destination, name.transpose()?.as_ref())),
            false => Ok((Vec::new(), None)),
        };
    };

    let (next_hops, tunnel) = match &external.relay {
        None => (addresses(site, view, &external).await?, None),
        Some(relay) => {
            let port = relay.tunnel.as_ref().map_or(port, |(port, _)| *port);
            let next_hops = resolve(site, &relay.host).await?.into_iter().take(ATTEMPTS);
            let tunnel = relay.tunnel.as_ref().map(|(_, identity)| Tunnel {
                authority: destination,
                identities: Arc::new([identity.clone()]),
            });
            (
                next_hops.map(|ip| SocketAddr::new(ip, port)).collect(),
                tunnel,
            )
        }
    };
    let route = |next_hop| Route {
        tunnel: tunnel.clone(),
        external: Some(external.host.clone()),
        ..Route::plain(next_hop)
    };
    let permit = registry_only.then(|| {
        Box::new(Permit {
            destination,
            name: known.cloned(),
            hostname: external.host.service.hostname.clone(),
        })
    });
    Ok((next_hops.into_iter().map(route).collect(), permit))
}

/// The first few addresses of `external` that may be dialled; never none.
async fn addresses(
    site: &Site,
    view: &View,
    external: &External,
) -> Result<Vec<SocketAddr>, Refusal> {
    let hostname = || external.host.service.hostname.clone();
    let (mut usable, mut refusal) = (Vec::new(), None);
    for Target { host, port } in external.targets.iter().take(ATTEMPTS) {
        let resolved = resolve(site, host).await;
        for ip in resolved
            .map_err(|error| refusal = Some(error))
            .unwrap_or_default()
        {
            match view.check_external(external, ip, |ip| site.pod.network.may_have_address(ip)) {
                Ok(()) => usable.push(SocketAddr::new(ip, *port)),
                Err(reason) => refusal = Some(Refusal::Forbidden(hostname(), ip, reason)),
            }
            if usable.len() == ATTEMPTS {
                return Ok(usable);
            }
        }
    }
    match usable.is_empty() {
        true => Err(refusal.unwrap_or_else(|| Refusal::NoEndpoint(hostname()))),
        false => Ok(usable),
    }
}

/// Starts at a random IPv4 address, and has the first IPv6 one second, in case that is the family
/// which works.
async fn resolve(site: &Site, host: &Host) -> Result<Vec<IpAddr>, Refusal> {
    let name = match host {
        Host::Address(ip) => return Ok(vec![*ip]),
        Host::Name(name) => name,
    };
    let resolved = site.shared.hosts.resolve(site, name).await;
    let resolved = resolved.map_err(|cause| Refusal::Unresolved(name.clone(), cause))?;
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
    Ok(all)
}
