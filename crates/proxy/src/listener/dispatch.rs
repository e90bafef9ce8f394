//! Counts an accepted connection, chooses its role, and starts its task.

use std::rc::Rc;

use culvert_net::{ClientAddr, OrigDstAddr};
use futures_util::FutureExt;
use tokio::net::TcpStream;
use tracing::debug_span;

use super::hbone;
use crate::accounts::Resource;
use crate::config::ListenerKind;
use crate::connection::{Downstream, PeerInfo, serve};
use crate::metrics::{Reporter, ResponseFlag};
use crate::role::{Gateway, Inbound, Outbound};
use crate::workload::{WorkloadState, next_span_id};

/// Starts to serve a connection, or closes it if its caller may have no more.
pub(crate) fn dispatch(
    workload: &Rc<WorkloadState>,
    socket: TcpStream,
    (source, destination): (ClientAddr, OrigDstAddr),
    kind: &ListenerKind,
) {
    let accounts = &workload.local.accounts;
    let caller = |count| (accounts.caller(source.ip())).acquire(Resource::Connection, count);
    let (reporter, permit) = match kind {
        ListenerKind::Forward(_) | ListenerKind::Outbound | ListenerKind::Socks5 => (
            Reporter::Source,
            accounts.outbound.acquire(Resource::Connection, 1),
        ),
        ListenerKind::Hbone => (Reporter::Destination, caller(1)),
        // With the one that will be dialled for it.
        ListenerKind::CapturedPlaintext
        | ListenerKind::Plaintext(_)
        | ListenerKind::GatewayPlaintext(_) => (Reporter::Destination, caller(2)),
    };
    let permit = match permit {
        Ok(permit) => permit,
        Err(error) => {
            let (telemetry, ends) = (&workload.proxy.telemetry, (source, destination));
            return telemetry.failed(reporter, ends, ResponseFlag::Connect, &error);
        }
    };

    let span = || {
        debug_span!(
            target: "proxy",
            "connection",
            id = next_span_id(),
            direction = reporter.direction(),
            src.addr = %source,
            dst.addr = %destination,
        )
    };
    let downstream = |socket, permit| {
        let peer = PeerInfo {
            source,
            tunnel: None,
            permit,
        };
        Downstream::socket(peer, destination, socket)
    };
    let state = workload.clone();
    match kind {
        ListenerKind::Hbone => {
            let span = debug_span!(target: "proxy", "inbound_tunnel", id = next_span_id(), src.addr = %source);
            workload.spawn(
                span,
                hbone::serve_tunnel(state, socket, (source, destination), permit),
            );
        }
        ListenerKind::Forward(_) | ListenerKind::Outbound | ListenerKind::Socks5 => {
            let role = match kind {
                ListenerKind::Forward(forward) => Outbound::Forward(forward.clone()),
                ListenerKind::Socks5 => Outbound::Socks5,
                _ => Outbound::Captured,
            };
            workload.spawn(span(), serve(state, role, downstream(socket, permit)));
        }
        ListenerKind::CapturedPlaintext | ListenerKind::Plaintext(_) => {
            let is_captured = matches!(kind, ListenerKind::CapturedPlaintext);
            let noted = workload.local.note_plaintext(source.0);
            let task = serve(state, Inbound { is_captured }, downstream(socket, permit));
            workload.spawn(span(), task.map(|()| drop(noted)));
        }
        ListenerKind::GatewayPlaintext(_) => {
            workload.spawn(span(), serve(state, Gateway, downstream(socket, permit)));
        }
    }
}
