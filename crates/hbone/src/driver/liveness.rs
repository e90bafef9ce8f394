//! Watches a peer that has yet to answer a ping, and helps the socket through an outage.

use std::time::Instant;

use culvert_proto::h2::StreamId;
use foldhash::HashMap;
use tracing::debug;

use super::stream_relay::StreamRelay;
use super::transport::Transport;
use crate::state::{CHECK_INTERVAL, Liveness, SILENCE, TunnelState};
use crate::{Settings, TunnelError};

/// Does what the peer's deadlines ask for, or reports one that it has missed.
pub(super) fn handle_timeout(
    state: &mut TunnelState,
    transport: &mut Transport,
    streams: &mut HashMap<StreamId, StreamRelay>,
    settings: &Settings,
    now: Instant,
) -> Result<(), TunnelError> {
    let is_check_due = state.liveness.check_at.take_if(|at| *at <= now).is_some();
    if is_check_due {
        check(state, transport, settings, now)?;
    }
    state.h2.handle_timeout(now)?;

    let silence = state.h2.silence(now);
    let is_silent = silence.is_some_and(|silence| silence >= SILENCE);
    match (state.liveness.is_silent, is_silent) {
        (false, true) => {
            debug!(target: "tunnel", "the peer is silent");
            let opening = streams.values_mut().filter(|it| it.state.is_opening());
            opening.for_each(StreamRelay::wake_owner);
        }
        (true, false) => {
            debug!(target: "tunnel", "the peer is back");
            transport.socket.persist(None);
        }
        _ => {}
    }
    if is_silent && is_check_due {
        // The kernel's clock may have started an interval before ours, which should end first.
        let patience = settings.peer_timeout + settings.ping_interval + SILENCE;
        transport.socket.persist(Some(patience));
    }

    match silence {
        Some(_) => {
            state.liveness.is_silent = is_silent;
            state.liveness.check_at.get_or_insert(now + CHECK_INTERVAL);
        }
        None => state.liveness = Liveness::default(),
    }
    Ok(())
}

/// Asks the socket for the signs of life that wake nobody.
fn check(
    state: &mut TunnelState,
    transport: &Transport,
    settings: &Settings,
    now: Instant,
) -> Result<(), TunnelError> {
    // Bytes wait below the low-water mark, or in part of a record. And in a process that has been
    // paused, timers fire before the runtime learns which sockets are readable.
    let arrived = transport.socket.unread() + transport.state.unread.len();
    if state.liveness.note_arrived(arrived) {
        state.h2.note_heard(now);
    }

    let holds_memory = !transport.state.unsent.is_empty();
    let has_more = holds_memory || state.h2.has_queued();
    let stall = (state.liveness).note_delivered(transport.socket.delivered(), has_more);
    if stall >= state.h2.patience() {
        Err(TunnelError::SendTimeout)
    } else if stall >= settings.ping_timeout && holds_memory && settings.limits.memory.is_tight() {
        Err(TunnelError::Shed)
    } else {
        Ok(())
    }
}
