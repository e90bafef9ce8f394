//! Inbound tunnels: their handshake, the streams that they bring, and for how long they take more.

use std::fmt::Display;
use std::rc::Rc;

use culvert_hbone::{Request, Responder, ServerTunnel, TunnelError};
use culvert_identity::Usage;
use culvert_net::{ClientAddr, OrigDstAddr};
use tokio::net::TcpStream;
use tracing::{debug, debug_span};

use crate::accounts::{Permit, Resource};
use crate::config::StreamRole;
use crate::connection::{ConnectRequest, Downstream, Error, InboundTunnel, PeerInfo, serve};
use crate::handshake::{self, TunnelFailure};
use crate::metrics::{Reporter, ResponseFlag};
use crate::netns::NetworkNamespace;
use crate::role::{Gateway, Inbound, waypoint};
use crate::workload::{WorkloadState, next_span_id};

/// Serves a tunnel until it ends.
pub(super) async fn serve_tunnel(
    workload: Rc<WorkloadState>,
    socket: TcpStream,
    ends: (ClientAddr, OrigDstAddr),
    permit: Permit,
) {
    debug!(target: "proxy", "accepted");
    let fail = |flag, error: &dyn Display| {
        (workload.proxy.telemetry).failed(Reporter::Destination, ends, flag, error)
    };
    let diagnose =
        |error: TunnelError| TunnelFailure::new(error.into(), &workload.local, Usage::ServerAuth);
    let account = &permit.account;
    let permits = (account.acquire(Resource::Tunnel, 1))
        .and_then(|tunnel| Ok((tunnel, account.acquire(Resource::Handshake, 1)?)));
    let (_tunnel_permit, handshake_permit) = match permits {
        Ok(permits) => permits,
        Err(error) => return fail(ResponseFlag::Connect, &error),
    };

    let (credentials, replaced) = match workload.local.credentials().await {
        Ok(issued) => issued,
        Err(error) => return fail(ResponseFlag::TlsFailure, &error),
    };
    let aliases = trust_domain_aliases(&workload);
    let settings = account.settings.clone();
    let handshake = handshake::accept(&workload.proxy, socket, (&credentials, &aliases), settings);
    let tunnel = match Box::pin(handshake).await.map_err(diagnose) {
        Ok(tunnel) => tunnel,
        Err(failure) => {
            return match failure.flag() {
                // Whatever went wrong, it did so in the handshake.
                ResponseFlag::Connect => fail(ResponseFlag::TlsFailure, &failure),
                flag => fail(flag, &failure),
            };
        }
    };
    let identity = match credentials.peer_identity(tunnel.peer_certificates(), &aliases) {
        Ok(identity) => identity,
        Err(error) => return fail(ResponseFlag::IdentityError, &error),
    };
    debug!(target: "proxy", { src.identity = identity.as_str() }, "TLS handshake complete");
    drop(handshake_permit);
    tunnel.retire_after(handshake::lifetime(
        &credentials,
        tunnel.peer_certificates(),
    ));
    drop((credentials, aliases));

    let shared = Rc::new(InboundTunnel {
        identity,
        server_name: tunnel.server_name().map(Into::into),
        accepted: ends.1,
        permit,
    });
    // New roots may not trust this caller, so it must shake hands again for any new stream.
    serve_streams(&workload, tunnel, shared, ends, replaced).await
}

/// Serves the streams of a tunnel until it ends. It takes no more once `retired` has resolved.
pub(crate) async fn serve_streams(
    workload: &Rc<WorkloadState>,
    tunnel: ServerTunnel,
    shared: Rc<InboundTunnel>,
    ends: (ClientAddr, OrigDstAddr),
    retired: impl Future<Output = ()>,
) {
    let fail = |flag, error: &dyn Display| {
        (workload.proxy.telemetry).failed(Reporter::Destination, ends, flag, error)
    };
    let on_request = |request, responder: Responder| match admit_stream(&shared, ends.0, request) {
        Ok((peer, request)) => spawn_stream(workload, peer, ends.1, request, responder),
        Err(error) => {
            fail(error.flag(), &error);
            responder.reject(error.status());
        }
    };
    let drain = async {
        tokio::select! {
            () = workload.drain.cancelled() => {}
            () = retired => {}
        }
    };
    match tunnel.serve(on_request, drain).await {
        end if end.is_hang_up() || matches!(end, TunnelError::Io(_)) => {
            debug!(target: "proxy", source = %ends.0, "an inbound tunnel ended: {end}");
        }
        end => {
            let failure = TunnelFailure::new(end.into(), &workload.local, Usage::ServerAuth);
            fail(failure.flag(), &failure)
        }
    }
}

/// Cuts a CONNECT request down, and counts its stream in the tunnel's account.
fn admit_stream(
    tunnel: &Rc<InboundTunnel>,
    source: ClientAddr,
    request: Request,
) -> Result<(PeerInfo, ConnectRequest), Error> {
    let request = ConnectRequest::new(request)?;
    let peer = PeerInfo {
        source,
        permit: tunnel.permit.account.acquire(Resource::Connection, 1)?,
        tunnel: Some(tunnel.clone()),
    };
    Ok((peer, request))
}

fn spawn_stream(
    workload: &Rc<WorkloadState>,
    peer: PeerInfo,
    destination: OrigDstAddr,
    request: ConnectRequest,
    responder: Responder,
) {
    // `forwarded` has the address that the span of the client's proxy has, which links the two.
    let span = debug_span!(
        target: "proxy",
        "connection",
        id = next_span_id(),
        direction = Reporter::Destination.direction(),
        authority = %request.authority,
        forwarded = request.forwarded().map(String::from_utf8_lossy).as_deref(),
        traceparent = request.traceparent().map(String::from_utf8_lossy).as_deref(),
    );
    let (state, downstream) = (
        workload.clone(),
        Downstream::stream(peer, destination, request, responder),
    );
    match workload.proxy.stream_role {
        StreamRole::Gateway => workload.spawn(span, serve(state, Gateway, downstream)),
        StreamRole::Waypoint => workload.spawn(span, waypoint::serve_stream(state, downstream)),
        StreamRole::Inbound => workload.spawn(
            span,
            serve(state, Inbound { is_captured: false }, downstream),
        ),
    }
}

/// The other trust domains whose callers may open a tunnel. Istio's sidecars and waypoints accept
/// them. ztunnel does not, and so neither does a node proxy.
fn trust_domain_aliases(workload: &WorkloadState) -> Vec<String> {
    match workload.local.netns {
        NetworkNamespace::Own => {
            let snapshot = workload.local.receivers.snapshot.borrow();
            snapshot.policy().trust_domain_aliases().to_vec()
        }
        NetworkNamespace::Pod { .. } => Vec::new(),
    }
}
