//! What another process needs of a tunnel, but for its sockets and its secrets.
//!
//! Each conversion names every field, so a new one must be saved or shown not to matter. Estimates
//! of the link and the order in which streams send are left out, and are soon learned again.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use culvert_codec::{Codec, DecodeError, Reader, Writer, codec};
use culvert_proto::Role;
use culvert_proto::buffer::BATCH;
use culvert_proto::h2::{self, StreamId};
use culvert_proto::tls::{MAX_RECORD, Records};

use super::pressure::PressureState;
use super::{
    Liveness, RecvState, SendState, StreamState, TransportState, TunnelState, WriteBuffer,
};
use crate::{ErrorCode, StreamError, TunnelError};

/// A tunnel as plain data. It opens no more streams, and each that it has is being relayed.
pub struct SavedTunnel {
    h2: h2::Connection,
    peer_is_leaving: bool,
    /// Why it has ended. It then has no transport, and its streams have data left to deliver.
    error: Option<Arc<TunnelError>>,
    liveness: Liveness,
    pressure: PressureState,
    peer_path: Vec<[u8; 16]>,
    sweep_at: Option<Instant>,
    pub(crate) transport: Option<SavedTransport>,
    /// In order of their ids.
    pub(crate) streams: Vec<(StreamId, SavedStream)>,
}

codec! {
    struct SavedTunnel {
        h2, peer_is_leaving, error, liveness, pressure, peer_path, sweep_at, transport, streams,
    } check |it| {
        it.error.is_some() == it.transport.is_none()
            && it.streams.is_sorted_by(|a, b| a.0 < b.0)
            && it.streams.len() == it.h2.stream_count()
            && (it.streams.iter()).all(|(id, stream)| it.h2.can_hold(*id, stream.credited()))
    }
}

impl SavedTunnel {
    /// Which end of the tunnel it is.
    pub fn role(&self) -> Role {
        self.h2.role()
    }

    /// Whether it still has its own socket.
    pub fn has_socket(&self) -> bool {
        self.transport.is_some()
    }

    /// Its streams, in order.
    pub fn stream_ids(&self) -> impl Iterator<Item = StreamId> {
        self.streams.iter().map(|(id, _)| *id)
    }

    #[cold]
    pub(crate) fn new(
        state: &TunnelState,
        transport: Option<SavedTransport>,
        streams: Vec<(StreamId, SavedStream)>,
    ) -> Self {
        let TunnelState {
            h2,
            peer_is_leaving,
            error,
            liveness,
            pressure,
            peer_path,
            sweep_at,
            role: _,
            scheduler: _,
            // These are for a tunnel that takes new streams.
            new_streams: _,
            idle_until: _,
            retire_at: _,
            // A tunnel that lingers is not saved.
            linger_until: _,
        } = state;
        Self {
            h2: h2.clone(),
            peer_is_leaving: *peer_is_leaving,
            error: error.clone(),
            liveness: liveness.clone(),
            pressure: pressure.clone(),
            peer_path: peer_path.clone(),
            sweep_at: *sweep_at,
            transport,
            streams,
        }
    }

    #[cold]
    pub(crate) fn into_state(self, now: Instant) -> TunnelState {
        TunnelState {
            role: self.h2.role(),
            h2: self.h2,
            peer_is_leaving: self.peer_is_leaving,
            error: self.error,
            liveness: self.liveness,
            pressure: self.pressure,
            peer_path: self.peer_path,
            sweep_at: self.sweep_at,
            scheduler: Default::default(),
            new_streams: (0, now),
            idle_until: None,
            retire_at: None,
            linger_until: None,
        }
    }
}

#[derive(Clone)]
pub(crate) struct SavedTransport {
    unread: Vec<u8>,
    /// Sealed already, and never sealed again.
    unsent: WriteBuffer,
    /// The socket keeps this value.
    low_water: usize,
    is_accepted: bool,
}

codec! {
    struct SavedTransport { unread, unsent, low_water, is_accepted } check |it| {
        it.unread.len() <= MAX_RECORD && (1..=BATCH).contains(&it.low_water)
    }
}

impl SavedTransport {
    /// Takes the record layer out of a transport that is not closing.
    #[cold]
    pub(crate) fn split(state: TransportState) -> (Records, Self) {
        let TransportState {
            records,
            unread,
            unsent,
            low_water,
            is_accepted,
            is_shut_down: _,
            is_refused: _,
            send_rate: _,
            receive_rate: _,
            min_rtt: _,
            sending: _,
            receiving: _,
        } = state;
        (
            records,
            Self {
                unread,
                unsent,
                low_water,
                is_accepted,
            },
        )
    }

    #[cold]
    pub(crate) fn join(self, records: Records) -> TransportState {
        let mut state = TransportState::new(records, self.unread);
        (state.unsent, state.low_water) = (self.unsent, self.low_water);
        state.is_accepted = self.is_accepted;
        state
    }
}

pub(crate) struct SavedStream {
    has_sent_end: bool,
    recv: RecvState,
    buffer: WriteBuffer,
    uncredited: u32,
    peer_gone: Option<PeerGone>,
    idle_sweeps: u32,
    delivered: u32,
}

codec! { struct SavedStream { has_sent_end, recv, buffer, uncredited, peer_gone, idle_sweeps, delivered } }

codec! { enum RecvState { Open, Ending, Ended, Failed(kind) } }

/// The values that [`StreamState::peer_gone`] can have.
enum PeerGone {
    Reset(ErrorCode),
    Tunnel(Arc<TunnelError>),
}

codec! { enum PeerGone { Reset(code), Tunnel(error) } }

impl SavedStream {
    /// The bytes that it holds against its window.
    fn credited(&self) -> usize {
        self.buffer.len().saturating_sub(self.uncredited as usize)
    }

    /// For a stream that is being relayed.
    #[cold]
    pub(crate) fn new(state: &StreamState) -> Self {
        let StreamState {
            send,
            recv,
            buffer,
            uncredited,
            peer_gone,
            idle_sweeps,
            delivered,
            stage: _,
            response: _,
            finish: _,
        } = state;
        Self {
            // The next turn finds out again whether it has data and credit.
            has_sent_end: *send == SendState::Ended,
            recv: *recv,
            buffer: buffer.clone(),
            uncredited: *uncredited,
            peer_gone: peer_gone.as_ref().map(|error| match error {
                StreamError::Tunnel(error) => PeerGone::Tunnel(error.clone()),
                StreamError::Reset(code) => PeerGone::Reset(*code),
                _ => PeerGone::Reset(ErrorCode::REFUSED_STREAM),
            }),
            idle_sweeps: *idle_sweeps,
            delivered: *delivered,
        }
    }

    /// The state of a stream that waits for its socket.
    #[cold]
    pub(crate) fn into_state(self) -> StreamState {
        StreamState {
            send: match self.has_sent_end {
                true => SendState::Ended,
                false => SendState::Idle,
            },
            recv: self.recv,
            buffer: self.buffer,
            uncredited: self.uncredited,
            peer_gone: self.peer_gone.map(|gone| match gone {
                PeerGone::Tunnel(error) => StreamError::Tunnel(error),
                PeerGone::Reset(code) => StreamError::Reset(code),
            }),
            idle_sweeps: self.idle_sweeps,
            delivered: self.delivered,
            ..StreamState::default()
        }
    }
}

/// It has been counted, and is left only to be logged. So it is its text, or none for a hang-up.
impl Codec for TunnelError {
    #[cold]
    fn encode(&self, out: &mut Writer) {
        match self {
            Self::Io(error) => Some(error.to_string()),
            _ => (!self.is_hang_up()).then(|| self.to_string()),
        }
        .encode(out);
    }

    #[cold]
    fn decode(input: &mut Reader<'_>) -> Result<Self, DecodeError> {
        let text = Option::<String>::decode(input)?;
        Ok(text.map_or(Self::Disconnected, |text| io::Error::other(text).into()))
    }
}
