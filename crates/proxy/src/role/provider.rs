//! Reaches a workload's external authorizer, as the workload itself would.
//!
//! Each check is routed anew, and uses only a connection that was made by that same route. So a
//! provider that has joined the mesh gets nothing more in plaintext, and one that has left gets nothing.

use std::cell::Cell;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;

use culvert_ext_authz::{Check, Transport};
use culvert_mesh::egress::Host;
use culvert_mesh::{Route, Service, View};
use culvert_net::{ClientAddr, Pipe};
use culvert_policy::ext_authz::{Outcome, Provider};
use futures_util::FutureExt;
use tokio::time::{Instant, timeout_at};

use super::connect::open_stream;
use super::egress;
use crate::accounts::{Permit, Resource};
use crate::connection::{ATTEMPTS, Error, Upstream};
use crate::sockets::Dial;
use crate::workload::WorkloadState;

/// Asks the provider, at up to [`ATTEMPTS`] of its endpoints within its timeout.
pub(super) async fn ask(workload: &Rc<WorkloadState>, check: &mut Check) -> Outcome {
    let deadline = Instant::now() + check.provider.timeout;
    if check.source_principal.is_some() {
        let snapshot = workload.local.receivers.snapshot.borrow();
        check.destination_principal = Some(snapshot.local().identity.as_str().to_owned());
    }
    let source = check.destination.ip();
    let (mut tried, mut failure) = (Vec::new(), None);
    while tried.len() < ATTEMPTS && (tried.is_empty() || Instant::now() < deadline) {
        let routed = timeout_at(deadline, route(workload, &check.provider, source, &tried)).await;
        let route = match routed {
            Ok(Ok(route)) if tried.iter().all(|it: &Route| it.next_hop != route.next_hop) => route,
            Ok(Err(outcome)) if failure.is_none() => return outcome,
            _ => break,
        };
        let beyond = (route.inner.as_ref()).map(|it| (it.service.name.clone(), it.port));
        let key = (route.next_hop, route.tunnel.clone(), beyond);
        let is_at_limit = Cell::new(false);
        let dial = || match (workload.local.accounts.outbound).acquire(Resource::Connection, 1) {
            Ok(permit) => connect(workload.clone(), source, route.clone(), permit).boxed_local(),
            Err(exceeded) => {
                is_at_limit.set(true);
                std::future::ready(Err(exceeded.to_string())).boxed_local()
            }
        };
        match workload
            .provider_pool
            .ask(&key, &dial, check, deadline)
            .await
        {
            Ok(outcome) => return outcome,
            // A caller can use up the pod's connections, which must not let it past the provider.
            Err(why) if is_at_limit.get() => return Outcome::Unusable(why),
            Err(why) => failure = Some(format!("at {}: {why}", route.next_hop)),
        }
        tried.push(route);
    }
    Outcome::Failed(failure.unwrap_or_else(|| "its name was not resolved in time".to_owned()))
}

async fn route(
    workload: &WorkloadState,
    provider: &Provider,
    source: IpAddr,
    tried: &[Route],
) -> Result<Route, Outcome> {
    let (view, port) = (workload.local.receivers.view(), provider.port);
    let avoid = Vec::from_iter(tried.iter().filter_map(|it| it.endpoint().cloned()));
    let routed = match service(&view, provider).map_err(Outcome::Unusable)? {
        Some(service) => {
            culvert_control::route_to_service((&view, workload), source, (service, port), &avoid)
                .await
        }
        None => {
            let addresses = addresses(workload, &view, provider).await?;
            let addresses = || addresses.iter().map(|&ip| SocketAddr::new(ip, port));
            let forwarded = Vec::from_iter(addresses().filter_map(|address| {
                let mut forwards = workload.proxy.forwards.iter();
                let forward = forwards.find(|it| it.lists(&provider.host, address))?;
                Some(forward.route(address))
            }));
            let is_untried = |it: &&Route| tried.iter().all(|old| old.next_hop != it.next_hop);
            if let Some(route) = forwarded.iter().find(is_untried).or(forwarded.first()) {
                return Ok(route.clone());
            }
            let untried = addresses().find(|it| tried.iter().all(|old| old.next_hop != *it));
            let address = untried.ok_or_else(|| Outcome::Failed("it has no address".to_owned()))?;
            culvert_control::route((&view, workload), source, address, &avoid).await
        }
    };
    routed.map_err(|error| Outcome::Failed(error.to_string()))
}

/// The mesh's service that the provider names, if it has one.
fn service<'v>(view: &'v View, provider: &Provider) -> Result<Option<&'v Arc<Service>>, String> {
    let (registry, host) = (view.registry(), &provider.host);
    let found = match &provider.namespace {
        Some(namespace) => Vec::from_iter(registry.service(namespace, host)),
        None => registry.claimants(host),
    };
    match found[..] {
        [] => Ok(None),
        [service] => Ok(Some(service)),
        _ => Err(format!(
            "several namespaces declare {host}; write its service as NAMESPACE/{host}"
        )),
    }
}

/// The addresses of a provider that is not a service of the mesh.
async fn addresses(
    workload: &WorkloadState,
    view: &View,
    provider: &Provider,
) -> Result<Vec<IpAddr>, Outcome> {
    let (host, follows_xds) = (&provider.host, workload.proxy.follows_xds);
    match host.parse::<IpAddr>() {
        Ok(ip) if !follows_xds || ip.is_loopback() || view.registry().lists(ip) => Ok(vec![ip]),
        Err(_) if !follows_xds => (egress::resolve(workload, &Host::Name(host.clone())).await)
            .map_err(|error| Outcome::Failed(error.to_string())),
        // Istio denies too. What istiod has yet to send may well be in the mesh, so it is not dialled.
        _ => Err(Outcome::Unusable(format!("the mesh has no service {host}"))),
    }
}

async fn connect(
    workload: Rc<WorkloadState>,
    source: IpAddr,
    route: Route,
    permit: Permit,
) -> Result<Transport, String> {
    let opened = match &route.tunnel {
        Some(tunnel) => {
            let (view, source) = (workload.local.receivers.view(), (source, 0).into());
            open_stream(&workload, &view, ClientAddr(source), &route, tunnel).await
        }
        None => (workload.dial(route.next_hop, Dial::Remote).await)
            .map(|socket| Upstream::Socket(socket, None))
            .map_err(Error::DialOutbound),
    };
    Ok(match opened.map_err(|error| error.to_string())? {
        Upstream::Socket(socket, _) => Transport {
            io: Box::new(socket),
            closed: async move { drop(permit) }.boxed_local(),
        },
        Upstream::Stream(stream, _) => {
            let (near, far) = Pipe::pair();
            Transport {
                io: Box::new(near),
                closed: stream.relay(far).map(|_| drop(permit)).boxed_local(),
            }
        }
        Upstream::Pooled => return Err(Error::Unrelayable.to_string()),
    })
}
