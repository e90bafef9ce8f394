//! One connection from accept to close: route, authorize, dial, relay, log.

use std::future::poll_fn;
use std::pin::Pin;
use std::rc::Rc;
use std::task::Poll;

use culvert_mesh::Route;
use culvert_net::OrigDstAddr;
use futures_util::FutureExt;
use tracing::debug;

use super::downstream::{Downstream, PeerInfo};
use super::error::{Error, log_end};
use super::movable;
use super::relay::{Mode, Relay, relay};
use super::role::{Grant, Role, Target};
use super::upstream::Upstream;
use crate::metrics::Reporter;
use crate::workload::{ConnectionGuard, WorkloadState};

/// Serves one connection. Dropping the future resets it.
pub(crate) fn serve<R: Role>(
    workload: Rc<WorkloadState>,
    role: R,
    mut downstream: Downstream,
) -> impl Future<Output = ()> {
    // Boxed, so that an open connection does not keep the memory that setting it up took.
    let setup = Box::pin(async move {
        debug!(target: "proxy", "accepted");
        let (mut target, route) = match role.route(&workload, &mut downstream).await {
            Ok(routed) => routed,
            Err(error) => {
                log_unrouted(&workload, R::REPORTER, &downstream, &error);
                downstream.reject(&error).await;
                return None;
            }
        };
        match connect(&workload, &downstream, &mut target, route).await {
            (route, Ok((upstream, mode))) => {
                let (peer, io) = downstream.accept(|| target.response_headers(&workload));
                let (guard, grant) = target.finish(&workload, &peer, &route, Some(&upstream));
                let relay = relay(io, upstream, mode, peer.limits(), &guard.log);
                Some((peer, guard, grant, relay))
            }
            (route, Err(error)) => {
                let (guard, _) = target.finish(&workload, &downstream.peer, &route, None);
                log_end(&guard.log, Err(&error));
                downstream.reject(&error).await;
                None
            }
        }
    });

    serve_open::<R::Target>(setup)
}

/// The parts of a connection that is being relayed.
type Open<G> = (PeerInfo, ConnectionGuard, G, Relay);

/// Serves the connection that `setup` opens, if it opens one.
#[expect(
    clippy::manual_async_fn,
    reason = "an `async fn` would hold its argument twice"
)]
pub(crate) fn serve_open<T: Target>(
    setup: Pin<Box<impl Future<Output = Option<Open<T::Grant>>>>>,
) -> impl Future<Output = ()> {
    async move {
        let Some((peer, guard, mut grant, mut relay)) = setup.await else {
            return;
        };
        {
            // `None` is for a workload that has started to leave.
            let relayed = poll_fn(|cx| match guard.poll_leaving(cx) {
                Poll::Ready(()) => Poll::Ready(None),
                Poll::Pending => relay.poll_unpin(cx).map(Some),
            });
            let result = tokio::select! {
                biased;
                error = grant.revoked(&guard.workload, &peer) => Some(Err(error)),
                result = relayed => result,
            };
            if let Some(result) = result {
                return log_end(&guard.log, result.as_ref().copied());
            }
        }
        let movable = {
            let saved = T::save(&grant, &guard.log);
            Box::pin(movable::serve(peer, guard, (grant, saved), relay))
        };
        movable.await
    }
}

/// Tries `route`, and then the target's others, until one is both allowed and open. No route is
/// dialled before it is authorized. Gives the route that worked, or the failure that says most.
async fn connect(
    workload: &Rc<WorkloadState>,
    downstream: &Downstream,
    target: &mut impl Target,
    mut route: Route,
) -> (Route, Result<(Upstream, Mode), Error>) {
    let peer = &downstream.peer;
    let mut earlier = None;
    loop {
        debug!(
            target: "proxy",
            next_hop = %route.next_hop,
            authority = route.tunnel.as_ref().map(|tunnel| display(tunnel.authority)),
            "routed"
        );
        let attempt = async {
            let mode = target.authorize(workload, peer, &route)?;
            debug!(target: "proxy", mode = mode.name(), "authorized");
            let upstream = target.dial(workload, peer, &route).await?;
            debug!(target: "proxy", "connected");
            Ok((upstream, mode))
        };
        let error = match downstream.unless_cancelled(attempt).await {
            Err(error) if error.is_retryable() => error,
            result => return (route, result),
        };

        let next = target.next_route(workload, peer, &route).await;
        if let Some(next) = &next {
            debug!(target: "proxy", failed = %route.next_hop, next = %next.next_hop, %error, "trying another endpoint");
        }
        // A caller that some address allows was not denied, so a failed dial outranks a denial.
        let (failed, error) = match earlier {
            Some(earlier) if matches!(error, Error::Denied(_)) => earlier,
            _ => (route, error),
        };
        match next {
            Some(next) => (route, earlier) = (next, Some((failed, error))),
            None => return (failed, Err(error)),
        }
    }
}

/// Counts and logs a connection that failed before it had a route, and so a log of its own.
fn log_unrouted(
    workload: &WorkloadState,
    reporter: Reporter,
    downstream: &Downstream,
    error: &Error,
) {
    let (telemetry, flag) = (&workload.proxy.telemetry, error.flag());
    let peer = &downstream.peer;
    match error {
        Error::Egress { asked, cause } => {
            let ends = (peer.source, OrigDstAddr(*asked));
            telemetry.refused_egress(reporter, ends, peer.identity(), cause.reason(), flag, error)
        }
        _ => telemetry.failed(reporter, (peer.source, downstream.destination), flag, error),
    }
}
