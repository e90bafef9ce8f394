//! Starts a unit that has been committed to us. Each of its flows is judged before any task runs,
//! and so before it moves a byte.

use std::future::{pending, ready};
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use culvert_hbone::{RestoredTunnel, Stream};
use culvert_http::Application;
use culvert_net::{ClientAddr, Io, OrigDstAddr};
use futures_util::FutureExt;
use tokio::net::TcpStream;
use tracing::{Span, debug_span, error};

use super::unit::SavedUnit;
use crate::accounts::Resource;
use crate::connection::{
    DownstreamIo, Error, InboundTunnel, Mode, PeerInfo, SavedFlow, SavedGrant, SavedRelay,
    Upstream, log_end, relay, relay_inspected, serve_open,
};
use crate::handshake::follow_revocations;
use crate::listener::serve_streams;
use crate::metrics::Reporter;
use crate::role::{InboundTarget, OutboundTarget};
use crate::workload::{WorkloadState, next_span_id};

/// The unit and its sockets must have been checked against each other.
pub(super) fn adopt(
    workload: &Rc<WorkloadState>,
    unit: SavedUnit,
    sockets: Vec<OwnedFd>,
    secrets: &[u8],
) {
    if let Err(error) = start_unit(workload, unit, sockets, secrets) {
        error!(target: "handover", %error, "cannot serve what was handed over, which is reset");
    }
}

fn start_unit(
    workload: &Rc<WorkloadState>,
    unit: SavedUnit,
    sockets: Vec<OwnedFd>,
    secrets: &[u8],
) -> io::Result<()> {
    let sockets = sockets.into_iter().map(|it| TcpStream::from_std(it.into()));
    let mut sockets = sockets.collect::<io::Result<Vec<_>>>()?.into_iter();
    let (tunnel, client, flows) = match unit {
        SavedUnit::Pair(flow) => return start_flow(workload, *flow, sockets.collect(), None, None),
        SavedUnit::Tunnel {
            tunnel,
            client,
            flows,
        } => (tunnel, client, flows),
    };

    let accounts = &workload.local.accounts;
    let account = match &client {
        Some(client) => accounts.caller(client.source.ip()),
        None => accounts.outbound.clone(),
    };
    let socket = tunnel.has_socket().then(|| sockets.next()).flatten();
    let restored = tunnel.restore(socket, secrets, account.settings.clone());
    let (tunnel, streams) = restored.map_err(io::Error::other)?;
    let [tunnel_permit, permit] =
        [Resource::Tunnel, Resource::Connection].map(|it| account.charge(it, 1));
    let inbound = match (tunnel, client) {
        (RestoredTunnel::Server(tunnel), Some(client)) => {
            follow_revocations(&workload.proxy, Reporter::Destination, &tunnel.tunnel());
            let ends = (ClientAddr(client.source), OrigDstAddr(client.accepted));
            let shared = Rc::new(InboundTunnel {
                identity: client.identity,
                server_name: client.server_name,
                accepted: ends.1,
                permit,
            });
            let (state, inbound) = (workload.clone(), shared.clone());
            workload.tasks.spawn(async move {
                serve_streams(&state, tunnel, shared, ends, pending()).await;
                drop(tunnel_permit);
            });
            Some(inbound)
        }
        (RestoredTunnel::Client(mut tunnel), None) => {
            follow_revocations(&workload.proxy, Reporter::Source, &tunnel.tunnel());
            tunnel.keep((tunnel_permit, permit));
            workload.tasks.spawn(tunnel.start().1.map(drop));
            None
        }
        _ => return Err(io::ErrorKind::InvalidData.into()),
    };
    for ((_, flow), stream) in flows.into_iter().zip(streams) {
        let sockets = sockets.by_ref().take(flow.sockets()).collect();
        start_flow(workload, flow, sockets, Some(stream), inbound.clone())?;
    }
    Ok(())
}

/// Counts a flow, judges it, and either starts its task or resets and logs it.
fn start_flow(
    workload: &Rc<WorkloadState>,
    flow: SavedFlow,
    mut sockets: Vec<TcpStream>,
    stream: Option<Stream>,
    tunnel: Option<Rc<InboundTunnel>>,
) -> io::Result<()> {
    let (is_inbound, is_pair) = (flow.is_inbound(), stream.is_none());
    let SavedFlow {
        source,
        grant,
        log,
        relay: saved,
    } = flow;
    let SavedRelay {
        unread,
        sides,
        observer,
        inspection,
    } = saved;
    let (local, view) = (&workload.local, workload.local.receivers.view());
    let account = match is_inbound {
        true => local.accounts.caller(source.ip()),
        false => local.accounts.outbound.clone(),
    };
    let peer = PeerInfo {
        source: ClientAddr(source),
        tunnel,
        permit: account.charge(Resource::Connection, 1 + u8::from(is_pair)),
    };
    let guard = workload.register(workload.proxy.telemetry.adopted(&view, log));
    let span = adopted_span(&peer);
    let refuse = |log, mut sockets: Vec<TcpStream>, error: Error| {
        sockets.iter_mut().for_each(Io::reset_on_drop);
        log_end(log, Err(&error));
        Ok(())
    };
    let first = |sockets: &mut Vec<TcpStream>| match sockets.is_empty() {
        true => Err(io::Error::from(io::ErrorKind::InvalidData)),
        false => Ok(sockets.remove(0)),
    };

    let SavedGrant::Inbound { destination } = grant else {
        let grant = match OutboundTarget::adopt(&view, grant) {
            Ok(grant) => grant,
            Err(error) => return refuse(&guard.log, sockets, error),
        };
        let downstream = DownstreamIo::Socket(first(&mut sockets)?, unread);
        let upstream = match stream {
            Some(stream) => Upstream::Stream(stream, Default::default()),
            None => Upstream::Socket(first(&mut sockets)?, None),
        };
        let relay = relay(
            downstream,
            upstream,
            Mode::Tcp(None),
            peer.limits(),
            &guard.log,
        );
        sides.into_iter().for_each(|sides| relay.restore(sides));
        let open = Box::pin(ready(Some((peer, guard, grant, relay))));
        workload.spawn(span, serve_open::<OutboundTarget>(open));
        return Ok(());
    };

    let (guard, judged) =
        InboundTarget::adopt(guard, &peer, destination, inspection.is_some(), observer);
    let (mode, grant) = match judged {
        Ok(allowed) => allowed,
        Err(error) => return refuse(&guard.log, sockets, error),
    };
    let downstream = match stream {
        Some(stream) => DownstreamIo::Stream(stream),
        None => DownstreamIo::Socket(first(&mut sockets)?, unread),
    };
    let relay = match (mode, inspection) {
        (Mode::Http(http, observer), Some(saved)) => {
            let application = Application::Saved(saved, sockets);
            relay_inspected(
                downstream,
                application,
                (http, observer),
                peer.limits(),
                &guard.log,
            )
        }
        (mode, _) => {
            let upstream = Upstream::Socket(first(&mut sockets)?, None);
            relay(downstream, upstream, mode, peer.limits(), &guard.log)
        }
    };
    sides.into_iter().for_each(|sides| relay.restore(sides));
    let task = serve_open::<InboundTarget>(Box::pin(ready(Some((peer, guard, grant, relay)))));
    match is_pair.then(|| local.note_plaintext(source)) {
        Some(noted) => workload.spawn(span, task.map(|()| drop(noted))),
        None => workload.spawn(span, task),
    }
    Ok(())
}

fn adopted_span(peer: &PeerInfo) -> Span {
    debug_span!(target: "proxy", "connection", id = next_span_id(), src.addr = %peer.source, adopted = true)
}
