//! A [`Connection`] in the hand-over's format, and what must hold between its parts.

use culvert_codec::codec;

use super::connection::{Admission, Block, Connection, PeerSettings, Stream};
use super::frame::{MAX_31_BITS, MAX_FRAME_SIZE, MIN_FRAME_SIZE, StreamId};
use super::receive::MAX_CONTINUATIONS;
use crate::Role;

codec! {
    struct Connection {
        role, deframer, decoder, block, queue, streams, last_id, last_accepted, last_reset, max_streams,
        max_header_list, send_window, receive_window, window_sizes, peer, preface_deadline,
        unfinished_since, go_away_at, probe_at, ping_timeout, peer_timeout, keepalive, tokens, admission,
        refusals,
    } skip { window_growth } then(|it: &mut Self| {
        it.window_growth = it.streams.values().map(|it| it.window.growth()).sum();
    }) check |it| {
        let has_ids_left = it.last_id < MAX_31_BITS || it.role == Role::Server || !it.is_admitting();
        it.last_id <= MAX_31_BITS
            && has_ids_left
            && it.max_header_list <= MAX_FRAME_SIZE as usize
            && (0..=MAX_31_BITS.into()).contains(&it.send_window)
            && it.streams.keys().all(|&id| id % 2 == 1 && id <= it.last_id && it.can_hold(id, 0))
    }
}

codec! {
    struct Block { head, bytes, continuations } check |it| {
        it.continuations <= MAX_CONTINUATIONS
    }
}

codec! {
    struct Stream { send_window, window, answered, sending, receiving } check |it| {
        it.send_window.unsigned_abs() <= 1 << 32
    }
}

codec! {
    struct PeerSettings { max_streams, initial_window, max_frame_size } check |it| {
        it.initial_window <= MAX_31_BITS
            && (MIN_FRAME_SIZE..=MAX_FRAME_SIZE).contains(&it.max_frame_size)
    }
}

codec! { enum Admission { Open, Warned, Closed } }

impl Connection {
    /// Which end of the connection this is.
    pub fn role(&self) -> Role {
        self.role
    }

    /// How many streams it has not been told to [forget](Self::close).
    pub fn stream_count(&self) -> usize {
        self.streams.len()
    }

    /// Whether it has this stream, and can have received `len` bytes on it that are not consumed.
    pub fn can_hold(&self, id: StreamId, len: usize) -> bool {
        (self.streams.get(&id)).is_some_and(|it| it.window.is_within(self.window_sizes, len))
    }
}
