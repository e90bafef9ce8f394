//! A connection that the local workload makes: find its route, open the way, relay.

use std::fmt::Display;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use culvert_hbone::{ClientTunnel, FlowError, Request, Response, Stream, TunnelError};
use culvert_identity::SpiffeId;
use culvert_mesh::{OUTBOUND_PORT, Route, RouteError, Tunnel, View, canonical, forwarded};
use http::header::FORWARDED;
use http::{HeaderMap, StatusCode};
use tokio::net::TcpStream;

use super::metered::Metered;
use super::sockets::original_destination;
use super::tunnels::{BAGGAGE, classify, header, lifetime};
use super::worker::Worker;
use crate::config::Role;
use crate::inspect;
use crate::telemetry::{Flag, Flow, Reporter};

/// What two connections must have in common to share a tunnel. Our own identity is not part of it,
/// because a change of certificate retires every tunnel.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct PoolKey {
    next_hop: SocketAddr,
    identities: Arc<[SpiffeId]>,
}

/// The way to the destination, once it is open.
enum Way {
    Tunnel(Stream),
    Plain(TcpStream),
}

/// Until the way is open, dropping `socket` resets it, which is all that a caller whose TCP connect
/// has already succeeded can be told.
pub(super) async fn serve(
    worker: Rc<Worker>,
    socket: TcpStream,
    source: SocketAddr,
    role: Arc<Role>,
) {
    // Boxed, so that an open connection does not keep the memory that setting it up took.
    let Some((flow, way)) = Box::pin(open(&worker, &socket, source, &role)).await else {
        return;
    };
    let flow = Rc::new(flow);
    let client = Metered::client(socket, &flow);
    match way {
        Way::Tunnel(stream) => {
            let outcome = stream.relay(client).await;
            flow.close(Flag::None, outcome.as_ref().err().map(|error| error as _));
        }
        Way::Plain(server) => {
            let outcome = Box::pin(inspect::relay(client, server)).await;
            flow.close(Flag::None, outcome.as_ref().err().map(|error| error as _));
        }
    }
}

async fn open(
    worker: &Worker,
    socket: &TcpStream,
    source: SocketAddr,
    role: &Role,
) -> Option<(Flow, Way)> {
    let (started, view, telemetry) = (Instant::now(), worker.view(), &worker.shared.telemetry);
    let route = match role {
        Role::Forward(route) => route.clone(),
        _ => {
            let fail = |to, error: &dyn Display| {
                telemetry.failed(Reporter::Source, (source, to), Flag::Connect, error)
            };
            let destination = original_destination(socket, source)
                .inspect_err(|error| fail(source, error))
                .ok()?;
            route(&view, socket, source, destination)
                .await
                .inspect_err(|error| fail(destination, error))
                .ok()?
        }
    };

    let flow = |baggage| telemetry.outbound(&view, source, &route, baggage, started);
    match &route.tunnel {
        Some(tunnel) => match connect(worker, &view, source, &route, tunnel).await {
            Ok((response, stream)) => {
                return Some((
                    flow(header(&response.headers, BAGGAGE)),
                    Way::Tunnel(stream),
                ));
            }
            Err(error) => {
                let (flag, cause) = match &error {
                    FlowError::Tunnel(cause) => classify(cause),
                    FlowError::Rejected(StatusCode::UNAUTHORIZED) => (Flag::Deny, &error as _),
                    _ => (Flag::Connect, &error as _),
                };
                flow(None).close(flag, Some(cause));
            }
        },
        None => match worker.shared.dialler.dial(route.next_hop, None).await {
            Ok(server) => return Some((flow(None), Way::Plain(server))),
            Err(error) => flow(None).close(Flag::Connect, Some(&error)),
        },
    }
    None
}

async fn route(
    view: &View,
    socket: &TcpStream,
    source: SocketAddr,
    destination: SocketAddr,
) -> Result<Route, RouteError> {
    // A connection that was made to this listener, and not redirected to it, would loop.
    if destination.port() == OUTBOUND_PORT
        && socket.local_addr().map(canonical).ok() == Some(destination)
    {
        return Err(RouteError::OwnPort(destination));
    }
    culvert_control::route(view, source.ip(), destination).await
}

/// Sends the CONNECT request, on a pooled tunnel or a new one.
async fn connect(
    worker: &Worker,
    view: &View,
    source: SocketAddr,
    route: &Route,
    tunnel: &Tunnel,
) -> Result<(Response, Stream), FlowError> {
    let mut headers = HeaderMap::with_capacity(2);
    headers.extend(view.baggage().parse().ok().map(|value| (BAGGAGE, value)));
    headers.extend(
        forwarded(source, route.service.as_deref())
            .try_into()
            .ok()
            .map(|value| (FORWARDED, value)),
    );
    let request = Request {
        authority: tunnel.authority.to_string(),
        headers,
    };

    let key = PoolKey {
        next_hop: route.next_hop,
        identities: tunnel.identities.clone(),
    };
    let dial = || {
        let (
            shared,
            PoolKey {
                next_hop,
                identities,
            },
        ) = (worker.shared.clone(), key.clone());
        async move {
            let socket = shared
                .dialler
                .dial(next_hop, None)
                .await
                .map_err(|error| TunnelError::Dial(error.into()))?;
            let mut latest = shared.receivers.credentials.clone();
            let credentials = latest.borrow_and_update().clone();
            let config = credentials.client_config(&identities);
            let tunnel = ClientTunnel::connect(socket, config, shared.settings.clone()).await?;
            tunnel.retire_after(match latest.has_changed() {
                Ok(true) => Duration::ZERO,
                _ => lifetime(&credentials, tunnel.peer_certificates()),
            });
            Ok(tunnel)
        }
    };
    worker.pool.open(&key, &request, dial).await
}
