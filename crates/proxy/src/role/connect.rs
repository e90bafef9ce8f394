//! Opens a CONNECT stream along a route: in a pooled tunnel, and for another network in a second
//! tunnel inside that.

use std::io;
use std::rc::Rc;

use culvert_hbone::{ClientTunnel, Request, Response, Stream, StreamError, TunnelError};
use culvert_identity::{Usage, server_identity};
use culvert_mesh::{HboneTarget, InnerTunnel, Route, View, forwarded};
use culvert_net::{ClientAddr, Pipe};
use futures_util::FutureExt;
use http::header::FORWARDED;
use http::{HeaderMap, HeaderValue};
use rand::RngExt;
use tracing::{Instrument, debug, debug_span};

use crate::accounts::Resource;
use crate::connection::{BAGGAGE, Error, FORWARDED_NETWORK, ServerInfo, TRACEPARENT, Upstream};
use crate::handshake::{self, TunnelFailure};
use crate::sockets::Dial;
use crate::workload::{PoolKey, WorkloadState};

/// Sends the CONNECT request, on a pooled tunnel or a new one.
pub(super) async fn open_stream(
    workload: &Rc<WorkloadState>,
    view: &View,
    ClientAddr(source): ClientAddr,
    route: &Route,
    tunnel: &HboneTarget,
) -> Result<Upstream, Error> {
    let mut headers = HeaderMap::with_capacity(3);
    headers.extend(view.baggage().parse().ok().map(|value| (BAGGAGE, value)));
    let forwarded = forwarded(source, route.hostname()).try_into();
    headers.extend(forwarded.ok().map(|value| (FORWARDED, value)));
    let traceparent = traceparent();
    debug!(target: "proxy", traceparent, "sending CONNECT");
    headers.extend(
        traceparent
            .try_into()
            .ok()
            .map(|value| (TRACEPARENT, value)),
    );
    // The other network's gateway then sends it to an endpoint, and not through a waypoint again.
    if route.inner.is_some() && view.routes().is_some() {
        headers.insert("x-istio-source", HeaderValue::from_static("waypoint"));
    }
    let authority = route.authority().map(|it| it.to_string());
    let request = Request {
        authority: authority.unwrap_or_default(),
        headers,
    };
    let key = PoolKey::new(route, tunnel);
    let is_on_node = route.inner.is_none()
        && (route.workload.as_ref())
            .is_some_and(|it| it.locality.node == view.local().locality.node);
    // The pool dials in a task of its own, which this puts inside the connection's span.
    let dial = || {
        let span = debug_span!(target: "proxy", "outbound_tunnel", dst.addr = %key.next_hop);
        dial_tunnel(workload.clone(), key.clone(), is_on_node).instrument(span)
    };
    let opened = match (workload.pool.open(&key, &request, dial).await, &route.inner) {
        // Boxed, so that the rare case does not enlarge every connection's set-up.
        (Ok((_, outer)), Some(inner)) => {
            Box::pin(open_inner(workload, view, outer, inner, request)).await
        }
        (opened, _) => opened.map(|(response, stream)| (stream, describe(response))),
    };
    match opened {
        Ok((stream, server)) => {
            if stream.has_shortcut() {
                workload.proxy.telemetry.took_shortcut();
            }
            Ok(Upstream::Stream(stream, server))
        }
        Err(StreamError::Tunnel(error)) => {
            let failure = TunnelFailure::new(error, &workload.local, Usage::ClientAuth);
            Err(Error::Tunnel(failure))
        }
        Err(error) => Err(Error::Connect(error)),
    }
}

/// Starts a trace that is not sampled (W3C Trace Context, section 3.2).
fn traceparent() -> String {
    let (trace, parent): (u128, u64) = rand::rng().random();
    format!("00-{trace:032x}-{parent:016x}-00")
}

fn describe(mut response: Response) -> ServerInfo {
    ServerInfo {
        baggage: response.headers.remove(BAGGAGE),
        identity: None,
    }
}

/// Runs a tunnel of one stream inside `outer`. It is not pooled, since the gateway chooses an endpoint
/// for each tunnel.
async fn open_inner(
    workload: &WorkloadState,
    view: &View,
    outer: Stream,
    inner: &InnerTunnel,
    mut request: Request,
) -> Result<(Stream, ServerInfo), StreamError> {
    let failed = |error: io::Error| TunnelError::Dial(error.into());
    let issued = workload.local.credentials().await;
    let (credentials, _) = issued.map_err(io::Error::other).map_err(failed)?;
    let permit = (workload.local.accounts.outbound).acquire(Resource::Tunnel, 1);
    let permit = permit.map_err(io::Error::other).map_err(failed)?;
    let (near, far) = Pipe::pair();
    let outer = outer.relay(far);
    let mut settings = (*workload.local.accounts.outbound.settings).clone();
    // The bytes must pass the gateway, whoever is beyond it.
    settings.shortcut = false;
    let trust = (&*credentials, &*inner.identities);
    let tunnel = handshake::connect(&workload.proxy, near, trust, settings.into()).await?;
    let identity = server_identity(tunnel.peer_certificates(), &inner.identities).ok();
    let (client, driver) = tunnel.start();
    workload.tasks.spawn(async move {
        // Dropping the outer relay too soon would reset what it has yet to send.
        drop((tokio::join!(driver, outer), permit));
    });

    let network = view.local().locality.network.parse();
    (request.headers).extend(network.ok().map(|value| (FORWARDED_NETWORK, value)));
    let closing = CloseWithLastStream(client);
    let (response, stream) = closing.0.open(&request).await?;
    Ok((
        stream,
        ServerInfo {
            identity,
            ..describe(response)
        },
    ))
}

/// Drains a tunnel, however the wait for its stream's answer ends.
struct CloseWithLastStream(culvert_hbone::Client);

impl Drop for CloseWithLastStream {
    fn drop(&mut self) {
        self.0.drain();
    }
}

async fn dial_tunnel(
    workload: Rc<WorkloadState>,
    key: PoolKey,
    is_on_node: bool,
) -> Result<ClientTunnel, TunnelError> {
    let failed = |error: io::Error| TunnelError::Dial(error.into());
    let account = &workload.local.accounts.outbound;
    let acquire = |resource| {
        let permit = account.acquire(resource, 1);
        permit.map_err(io::Error::other).map_err(failed)
    };
    let permits = (acquire(Resource::Tunnel)?, acquire(Resource::Connection)?);
    let issued = workload.local.credentials().await;
    let (credentials, replaced) = issued.map_err(io::Error::other).map_err(failed)?;
    debug!(target: "proxy", "dialling a new tunnel");
    let (dialer, local) = (workload.proxy.dialer, &workload.local);
    let dialled = match workload.proxy.local_dials.as_ref().filter(|_| is_on_node) {
        Some(dials) => (dialer
            .dial_on_node(local, key.next_hop, (dials, workload.worker))
            .await)
            .map(|(socket, noted)| (socket, Some(noted))),
        None => (workload.dial(key.next_hop, Dial::Remote).await).map(|socket| (socket, None)),
    };
    let (socket, _noted) = dialled.map_err(|error| {
        let port = key.next_hop.port();
        let cause = format!("{error}; is its proxy running, and port {port} open?");
        failed(io::Error::new(error.kind(), cause))
    })?;
    let settings = account.settings.clone();
    let trust = (&*credentials, &*key.identities);
    let mut tunnel = handshake::connect(&workload.proxy, socket, trust, settings).await?;
    debug!(target: "proxy", "TLS handshake complete");
    tunnel.keep(permits);
    match replaced.now_or_never() {
        // The pool dials again, under the new roots.
        Some(()) => tunnel.drain(),
        None => tunnel.retire_after(handshake::lifetime(
            &credentials,
            tunnel.peer_certificates(),
        )),
    }
    Ok(tunnel)
}
