//! Outbound routing, with the one step of it that needs I/O.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use culvert_mesh::{OutboundRoute, Route, RouteError, View, Workload};
use tokio::time::timeout;

use crate::lookups;

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// Routes a captured connection from `source` to `destination`, passing over the endpoints in
/// `avoid`.
///
/// This is ready at once, unless the chosen workload has a DNS name in place of an address.
pub async fn route(
    view: &View,
    source: IpAddr,
    destination: SocketAddr,
    avoid: &[Arc<Workload>],
) -> Result<Route, RouteError> {
    let route = one_hop(view, source, destination, avoid).await?;
    match view.is_alias(&route) {
        true => Box::pin(one_hop(view, source, route.next_hop, avoid)).await,
        false => Ok(route),
    }
}

async fn one_hop(
    view: &View,
    source: IpAddr,
    destination: SocketAddr,
    avoid: &[Arc<Workload>],
) -> Result<Route, RouteError> {
    let outbound = view.outbound(source, destination, avoid, &mut rand::rng())?;
    let lookup = match outbound {
        OutboundRoute::Ready(route) => return Ok(route),
        OutboundRoute::Lookup(lookup) => lookup,
    };
    // Boxed, so that the rare case does not enlarge every connection's task.
    Box::pin(async move {
        let found = lookups::SYSTEM.resolve(&lookup.hostname, view.local().identity.namespace());
        let addresses = (timeout(LOOKUP_TIMEOUT, found).await)
            .unwrap_or_else(|_| Err(format!("no answer in {LOOKUP_TIMEOUT:?}")))
            .map_err(|cause| RouteError::Unresolved(lookup.hostname.clone(), cause))?;
        view.resolved(lookup, &addresses, &mut rand::rng())
    })
    .await
}
