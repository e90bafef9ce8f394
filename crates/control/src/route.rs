//! Outbound routing, with the one step of it that needs I/O.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use culvert_mesh::{OutboundRoute, Route, RouteError, Service, View, Workload};

/// Looks up the DNS name of a workload that has no address.
pub trait Resolve {
    /// The name's addresses, or why it has none.
    fn resolve(&self, name: &str) -> impl Future<Output = Result<Arc<[IpAddr]>, Arc<str>>>;
}

/// Routes a captured connection from `source` to `destination`, passing over the endpoints in
/// `avoid`.
///
/// This is ready at once, unless the chosen workload has a DNS name in place of an address.
pub async fn route(
    (view, dns): (&View, &impl Resolve),
    source: IpAddr,
    destination: SocketAddr,
    avoid: &[Arc<Workload>],
) -> Result<Route, RouteError> {
    let outbound = view.outbound(source, destination, avoid, &mut rand::rng())?;
    follow((view, dns), source, outbound, avoid).await
}

/// The same for a connection that the proxy itself makes to a port of `service`.
pub async fn route_to_service(
    (view, dns): (&View, &impl Resolve),
    source: IpAddr,
    (service, port): (&Arc<Service>, u16),
    avoid: &[Arc<Workload>],
) -> Result<Route, RouteError> {
    let outbound = view.outbound_to(source, service, port, avoid, &mut rand::rng())?;
    follow((view, dns), source, outbound, avoid).await
}

/// The same for a waypoint's connection to an endpoint that it has chosen. See
/// [`View::outbound_to_endpoint`].
pub async fn route_to_endpoint(
    (view, dns): (&View, &impl Resolve),
    source: IpAddr,
    endpoint: (&Arc<Workload>, u16),
    addressed: Option<(&Arc<Service>, u16)>,
) -> Result<Route, RouteError> {
    let outbound = view.outbound_to_endpoint(endpoint, addressed, source, &mut rand::rng())?;
    follow((view, dns), source, outbound, &[]).await
}

/// Completes a route, and routes it once more if it leads to a Service's address.
async fn follow(
    (view, dns): (&View, &impl Resolve),
    source: IpAddr,
    outbound: OutboundRoute,
    avoid: &[Arc<Workload>],
) -> Result<Route, RouteError> {
    let route = resolve(view, dns, outbound).await?;
    if !view.is_alias(&route) {
        return Ok(route);
    }
    let outbound = view.outbound(source, route.next_hop, avoid, &mut rand::rng())?;
    Box::pin(resolve(view, dns, outbound)).await
}

async fn resolve(
    view: &View,
    dns: &impl Resolve,
    outbound: OutboundRoute,
) -> Result<Route, RouteError> {
    let lookup = match outbound {
        OutboundRoute::Ready(route) => return Ok(route),
        OutboundRoute::Lookup(lookup) => lookup,
    };
    // Boxed, so that the rare case does not enlarge every connection's task.
    Box::pin(async move {
        let addresses = (dns.resolve(&lookup.hostname).await)
            .map_err(|cause| RouteError::Unresolved(lookup.hostname.clone(), cause.to_string()))?;
        view.resolved(lookup, &addresses, &mut rand::rng())
    })
    .await
}
