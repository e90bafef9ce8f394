//! Keeps a tunnel within the memory budget.
//!
//! As the budget fills, windows shrink. What the peer had sent under the old ones may still fill
//! it, and then the rest waits in the socket while readers catch up. Streams whose readers have
//! stopped are reset to make room, and others only if the budget is exceeded after all.

use std::time::Instant;

use culvert_net::{Limit, RelayLimits};
use culvert_proto::h2::StreamId;
use foldhash::HashMap;
use tracing::debug;

use super::memory::MemoryAccount;
use super::stream_relay::{StreamRelay, TunnelMut};
use crate::StreamError;
use crate::state::TunnelState;

/// Whether the peer should be left unread in this turn. A tunnel whose readers all keep up goes on.
pub(super) fn should_pause(
    state: &mut TunnelState,
    streams: &HashMap<StreamId, StreamRelay>,
    limits: &RelayLimits,
    now: Instant,
) -> bool {
    let is_full = limits.memory.is_full() && streams.values().any(|it| !it.state.buffer.is_empty());
    state.pressure.pause(is_full, now)
}

/// Gives every stream, open or to come, the window that the budget has room for.
pub(super) fn resize_windows(
    state: &mut TunnelState,
    memory: &mut MemoryAccount,
    limits: &RelayLimits,
    now: Instant,
) {
    let window = limits.memory.window_after(state.pressure.window);
    // Changes would pile up for a silent peer.
    let may_change = window < state.pressure.window || !state.liveness.is_silent;
    if may_change && state.pressure.resize(window, now) {
        debug!(target: "tunnel", window, "windows resized");
        state.h2.set_initial_window(window as u32, now);
        memory.shrink_reservation_to(state.h2.window_growth());
    }
}

/// Resets the streams that have stood still for longer than memory allows, the longest first.
pub(super) fn shed(
    streams: &mut HashMap<StreamId, StreamRelay>,
    tunnel: &mut TunnelMut<'_>,
    limits: &RelayLimits,
) {
    while let Some(patience) = limits.patience() {
        let holders = (streams.values_mut()).filter(|it| !it.state.buffer.is_empty());
        let worst = holders.max_by_key(|it| (it.state.idle(), it.state.buffer.size()));
        let Some(stream) = worst.filter(|it| it.state.idle() >= patience) else {
            return;
        };
        stream.reset(StreamError::Shed, tunnel);
        limits.hits.record(Limit::BufferedBytes);
    }
}
